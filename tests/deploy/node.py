"""Runs the daemon's container as a kubelet would, from the Dockerfile and the rendered chart.

The programs are this host's, since there is no container engine to build the image.
"""

import json
import re
import secrets
import shlex
import tomllib

import psutil
import requests

from space_kernels.images.transfer import export_image
from tests.deploy.chart import render
from tests.support.cache import LIBRARY, REPOSITORY, build_images
from tests.support.machine import SMALL_PROFILES
from tests.support.notebook import PATIENCE
from tests.support.seaweed import CREDENTIALS, Seaweed

BIND = ("mount", "--mkdir", "--bind")
DOCKERFILE = (REPOSITORY / "deploy/container/Dockerfile").read_text()
STAGE = DOCKERFILE.partition(" AS daemon\n")[2].partition("\nFROM ")[0]


class Cluster:
    """What all nodes share: the image, S3, the Secrets and the chart's manifests."""

    def __init__(self, machine, **config):
        self.machine = machine
        (machine.folder / "s3").mkdir()
        self.s3 = machine.enter_context(Seaweed(machine.folder / "s3", machine.call))
        machine.append("/etc/hosts", "127.0.0.1 hub")
        snapshots = {"endpoint": self.s3.endpoint}
        config = {"vmm": "qemu", "snapshots": snapshots, **tomllib.loads(SMALL_PROFILES), **config}
        manifests = render(values={"config": config})
        self.pod = manifests["DaemonSet"]["spec"]["template"]["spec"]
        self.data = {
            "space-kernels": manifests["ConfigMap"]["data"],
            "space-kernels-key": {"snapshot.key": secrets.token_hex(32)},
            "space-kernels-s3": CREDENTIALS,
        }
        for source, target in re.findall(r"^COPY (deploy/\S+) (\S+)$", STAGE, re.MULTILINE):
            machine.run("install", "-D", REPOSITORY / source, target)
        images = machine.folder / "images"
        images.mkdir()
        build_images()
        export_image(LIBRARY.get("default"), images / "default.tar")
        machine.run(*BIND, images, re.search(r"/images/ (\S+)", STAGE)[1])


class Pod:
    def __init__(self, cluster, node):
        self._cluster, self._machine, self._node = cluster, cluster.machine, node
        (self._container,) = cluster.pod["containers"]
        self.log = self._machine.log(node)
        volumes = {volume["name"]: str(self._volume(volume)) for volume in cluster.pod["volumes"]}
        mounts = [
            [
                *BIND,
                "-r" if mount.get("readOnly") else "-w",
                volumes[mount["name"]],
                mount["mountPath"],
            ]
            for mount in self._container["volumeMounts"]
        ]
        hide_homes = ["mount", "--mkdir", "-t", "tmpfs", "none", str(self._machine.home(""))]
        entry = json.loads(re.search(r"^ENTRYPOINT (.*)", STAGE, re.MULTILINE)[1])
        script = " && ".join(map(shlex.join, (*mounts, hide_homes, ["exec", *entry])))
        container = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
        self.process = self._machine.start(node, *container, "sh", "-c", script, env=self._env())

    def _volume(self, volume):
        if volume["name"] == "state":
            return self._machine.state_folder(self._node)
        if "hostPath" in volume:
            self._machine.run("mkdir", "-p", volume["hostPath"]["path"])
            return volume["hostPath"]["path"]
        folder, projected = self._machine.folder / f"{self._node}-files", volume["projected"]
        for source in projected["sources"]:
            (reference,) = source.values()
            for name, text in self._cluster.data[reference["name"]].items():
                self._machine.write(folder / "..data" / name, text, projected["defaultMode"])
                (folder / name).symlink_to(f"..data/{name}")
        return folder

    def _env(self):
        fields = {"spec.nodeName": self._node}
        env = {
            each["name"]: fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            for each in self._container["env"]
        }
        for source in self._container["envFrom"]:
            env |= self._cluster.data[source["secretRef"]["name"]]
        return env

    def wait_until_listening(self):
        self._machine.wait_for(self.log, "Listening on /run/", writer=self.process)

    def probe(self, kind):
        action = self._container[kind]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        url = f"http://127.0.0.1:{ports[action['port']]}{action['path']}"
        return self._machine.call(requests.get, url, proxies={"http": ""}, timeout=PATIENCE)

    def terminate(self):
        """Returns the container's exit status."""
        (first,) = psutil.Process(self.process.pid).children()
        first.terminate()
        return self.process.wait(self._cluster.pod["terminationGracePeriodSeconds"])
