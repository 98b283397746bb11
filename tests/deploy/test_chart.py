"""The chart, before a real kube-apiserver. There is no kubelet, so no pod is run here."""

import os
import secrets
import tomllib
from unittest import mock

import pytest
import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from space_kernels.base.paths import Paths
from space_kernels.base.units import GIB
from space_kernels.config.settings import parse_config
from tests.deploy.chart import CHART, REQUIRED, helm_template, render, singleuser
from tests.support.machine import Machine
from tests.support.tools import tool

ADDRESS = "https://127.0.0.1:6443"
EVERY_VALUE = {
    "image": {"tag": "1.2", "pullPolicy": "Always", "pullSecrets": ["registry"]},
    "kernelMemoryGiB": 100,
    "cpuRequest": 2,
    "secrets": {"files": ["key", "tokens"], "env": []},
    "nodeSelector": {"pool": "metal"},
    "tolerations": [],
    "statePath": "/mnt/fast disk",
    "terminationGracePeriodSeconds": 1_200_000,
    "priority": 50_000_000,
    "monitor": {"port": 9000, "from": [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]},
    "podAnnotations": {"owner": "research"},
}


class Cluster:
    def __init__(self, machine):
        self.machine, self._token, folder = machine, secrets.token_hex(), machine.folder
        self._authority = folder / "certificates/apiserver.crt"
        (folder / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        pem = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL)
        key = ec.generate_private_key(ec.SECP256R1())
        (folder / "key").write_bytes(key.private_bytes(*pem, serialization.NoEncryption()))
        etcd = machine.start("etcd", tool("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        machine.wait_for(machine.log("etcd"), "ready to serve client requests", writer=etcd)
        server = machine.start(
            "apiserver",
            tool("kube-apiserver"),
            *("--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={self._authority.parent}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--allow-privileged", f"--token-auth-file={folder}/tokens"),
            *(f"--service-account-{use}-file={folder}/key" for use in ("key", "signing-key")),
            f"--service-account-issuer={ADDRESS}",
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
        )
        machine.wait_for(
            machine.log("apiserver"), "system priority classes are created", writer=server
        )
        made = self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "hub"}})
        assert made.ok, made.text

    def create(self, manifest, **query):
        version, kind = manifest["apiVersion"], manifest["kind"].lower()
        plural = {"networkpolicy": "networkpolicies", "priorityclass": "priorityclasses"}
        scope = "/namespaces/hub" * (kind not in ("namespace", "priorityclass"))
        api = "api" if version == "v1" else "apis"
        return self.machine.call(
            requests.post,
            f"{ADDRESS}/{api}/{version}{scope}/{plural.get(kind, kind + 's')}",
            json=manifest,
            params={"fieldValidation": "Strict", **query},
            headers={"Authorization": f"Bearer {self._token}"},
            verify=self._authority,
            proxies={"https": ""},
        )

    def judge(self, manifest):
        return self.create(manifest, dryRun="All")

    def helm(self, *arguments):
        env = {
            "HELM_KUBEAPISERVER": ADDRESS,
            "HELM_KUBETOKEN": self._token,
            "HELM_KUBECAFILE": str(self._authority),
            "HOME": str(self.machine.folder),
        }
        return self.machine.run(tool("helm"), "--namespace=hub", *arguments, env=env)


@pytest.fixture(scope="module")
def cluster():
    with Machine() as machine:
        yield Cluster(machine)


def pod_of(manifests):
    return manifests["DaemonSet"]["spec"]["template"]


def config_of(manifests):
    return manifests["ConfigMap"]["data"]["config.toml"]


@pytest.mark.parametrize("values", [{}, EVERY_VALUE], ids=["defaults", "every value set"])
def test_the_api_server_accepts_every_manifest_without_a_warning(cluster, values):
    manifests = render(values=values)

    assert manifests.keys() == {"ConfigMap", "DaemonSet", "NetworkPolicy", "PriorityClass"}
    for manifest in manifests.values():
        answer = cluster.judge(manifest)
        assert (answer.status_code, answer.headers.get("Warning")) == (201, None), answer.text


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [({"volumeMount": []}, "unknown field"), ({"name": "Daemon"}, "RFC 1123")],
)
def test_the_api_server_refuses_a_broken_manifest(cluster, damage, complaint):
    manifests = render()
    pod_of(manifests)["spec"]["containers"][0] |= damage

    answer = cluster.judge(manifests["DaemonSet"])

    assert not answer.ok
    assert complaint in answer.json()["message"]


def test_helm_installs_and_upgrades_it_and_its_pod_is_admitted(cluster):
    install = ["upgrade", "--install", "space-kernels", CHART, *(f"--set={s}" for s in REQUIRED)]
    cluster.helm(*install)
    cluster.helm(*install, "--set=image.tag=next")
    pod = {"apiVersion": "v1", "kind": "Pod", **pod_of(render())}
    pod["metadata"]["name"] = "daemon"

    answer = cluster.judge(pod)
    cluster.helm("uninstall", "space-kernels")

    assert answer.json()["spec"].get("priority") == 1_000_000, answer.text


def test_a_users_pod_is_accepted_and_lands_beside_the_daemons_socket(cluster):
    user, daemon = singleuser(), pod_of(render())["spec"]
    volumes, mounts = user["storage"]["extraVolumes"], user["storage"]["extraVolumeMounts"]
    container = {"name": "notebook", "image": "any", "args": user["cmd"], "volumeMounts": mounts}
    spec = {"nodeSelector": user["nodeSelector"], "volumes": volumes, "containers": [container]}
    with mock.patch.dict(os.environ, SPACE_KERNELS_HOME=""):
        socket = Paths.for_system().public_socket

    answer = cluster.judge(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "user"}, "spec": spec}
    )

    assert answer.ok, answer.text
    assert user["nodeSelector"] == daemon["nodeSelector"]
    assert volumes[0]["hostPath"] in [volume.get("hostPath") for volume in daemon["volumes"]]
    assert volumes[0]["hostPath"]["path"] == mounts[0]["mountPath"] == str(socket.parent)
    assert user["extraEnv"]["SPACE_KERNELS_SOCKET"] == str(socket)


def test_values_reach_the_daemons_config_as_they_were_written(tmp_path):
    name = 'R "4.3" <é>\\ \U0001f680 {{ x }}'
    profiles = {
        "r-4.3": {"display_name": name, "vcpus": 4, "package_index": True, "groups": ["a b"]},
        "plain": {},
    }
    system = {"first_uid": 2_000_000, "users": {"a.b@c.test": {"kernels": 3}}}

    text = config_of(render(values={"config": {"profiles": profiles, "system": system}}))

    assert tomllib.loads(text)["profiles"] == profiles
    config = parse_config(text.encode(), tmp_path)
    assert (config.system.first_uid, config.system.memory) == (2_000_000, 12 * GIB)
    assert config.system.users["a.b@c.test"].kernels == 3


@pytest.mark.parametrize(
    ("setting", "restarts"),
    [
        ("config.profiles.python.pool=4", False),
        ("config.system.quota.kernels=4", False),
        ("config.snapshots.region=north", True),
        ("config.system.first_uid=300000", True),
    ],
)
def test_a_change_restarts_the_daemons_only_if_they_need_it(setting, restarts):
    assert (pod_of(render(setting)) != pod_of(render())) == restarts


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("image.repository=", "set image.repository"),
        ("config.snapshots.store=/data", "Set config.snapshots.store"),
        ("config.system.hub=", "Set config.system.hub"),
        ("config.system.memory=4GiB", "Set kernelMemoryGiB"),
        ("kernelMemory=4", "kernelMemory"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_fix(setting, advice):
    done = helm_template(*REQUIRED, setting)

    assert done.returncode
    assert advice in done.stderr
