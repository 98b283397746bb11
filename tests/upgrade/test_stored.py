"""Today's code opens what the released commit stored.

`home/` is what its daemon left after running two kernels in QEMU, but for the templates, the disks,
the sockets and the proxy's authority. Each snapshot has its real description, and one line in place
of each of its files. The profile keeps snapshots for a century, so none of them expires.
"""

import contextlib
import json
import shutil
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest

from space_kernels.config.settings import load_config
from space_kernels.egress.secret_store import SecretStore
from space_kernels.images.library import Library
from space_kernels.snapshots.keys import open_key
from tests.support.host import Host
from tests.upgrade.released import STORED

MIB, GIB = 2**20, 2**30


@pytest.fixture
def home():
    with contextlib.closing(Host("process")) as host:
        shutil.copytree(STORED / "home", host.home, dirs_exist_ok=True)
        for path in (host.home, *host.home.rglob("*")):  # git keeps no such modes
            path.chmod(0o700 if path.is_dir() else 0o600)
        yield host


@pytest.fixture
def served(home):
    home.start_daemon()
    yield home
    assert "Traceback" not in home.paths.log.read_text()


def assert_has(settings, **expected):
    assert {name: getattr(settings, name) for name in expected} == expected


def test_a_config_with_every_key_means_what_it_did():
    config = load_config(STORED / "config.toml")

    assert_has(config, vmm="firecracker", firecracker=STORED / "bin/firecracker")
    assert_has(config.snapshots, key="vault:kernels-{user}", quota=5 * GIB)
    assert_has(
        config.snapshots.s3,
        bucket="kernels",
        prefix="team",
        endpoint="https://s3.example.org",
        region="eu-west-1",
        lease=90,
    )
    assert_has(
        config.network,
        hosts={"db.test": ip_address("192.0.2.7")},
        ca_file=STORED / "ca.pem",
        max_connections=64,
        bandwidth=10 * MIB,
        unsafe_public_ranges=(ip_network("192.0.2.0/24"),),
    )
    assert_has(config.network.proxy, host="proxy.example.org", port=3128, tls=False)
    assert_has(
        config.system,
        hub="http://127.0.0.1:8081/hub/api",
        socket=Path("/run/kernels/daemon.sock"),
        monitor=("127.0.0.1", 9464),
        memory=64 * GIB,
        first_uid=500_000,
        host="node-a",
        audit_log="-",
    )
    assert_has(config.system.quota, kernels=4, memory=8 * GIB, snapshots=2 * GIB)
    assert_has(config.system.groups["staff"], kernels=8, memory=None)
    assert_has(config.system.users["ada"], kernels=None, memory=16 * GIB)
    assert set(config.profiles) == {"python", "python-pip", "data"}
    assert_has(
        config.profiles["data"],
        display_name="Données",
        image="science",
        vcpus=4,
        memory=3 * GIB,
        disk=512 * MIB,
        preload=("numpy", "scipy.stats"),
        pool=3,
        env={"MODE": "dev"},
        pass_env=("TZ",),
        workspace="ro",
        workspace_root="project",
        workspace_show=(".git",),
        idle_suspend=2 * 3600,
        checkpoint_every=0,
        keep=30 * 86400,
        allow=("*.example.org", "api.test methods=GET paths=/open", "db.test:5432 pass-through"),
        deny=("admin.example.org",),
        package_index=True,
    )
    assert_has(config.access["data"], users=("ada",), groups=("staff",), may_allow=("*.test",))
    stored, from_env, from_file, from_command = config.secrets["data"]
    assert_has(stored, name="STORED", env=None, file=None, command=None)
    assert_has(from_env, name="FROM_ENV", env="API_TOKEN")
    assert [str(rule) for rule in from_env.hosts] == ["api.test:8443"]
    assert_has(from_file, name="FROM_FILE", file=STORED / "token.txt")
    assert_has(from_command, name="FROM_COMMAND", command=("pass", "show", "api"), cache=300)


def test_a_suspended_kernel_is_listed_and_can_be_connected_to(served):
    (kernel,) = served.cli_json("ps")

    expected = {
        "id": "suspended",
        "profile": "small",
        "state": "suspended",
        "vmm": "qemu",
        "lasting": True,
        "labels": {"path": "a.ipynb"},
    }
    assert {name: kernel[name] for name in expected} == expected
    connection = Path(served.client.call("connect", kernel="suspended"))
    assert json.loads(connection.read_text())["key"] == "not-a-real-key"


def test_snapshots_are_listed_and_their_disks_exported_even_of_a_kernel_that_ended(served):
    found = []
    for snapshot in served.cli_json("snapshots"):
        disk = served.home / snapshot["id"]
        done = served.cli("export-disk", snapshot["id"], disk)
        assert done.returncode == 0, done.stderr
        found.append((snapshot["kernel"], snapshot["name"], disk.read_text()))

    assert found == [
        ("ended", "kept", "The disk at kept.\n"),
        ("suspended", "baseline", "The disk at baseline.\n"),
        ("suspended", None, "The disk at the suspend.\n"),
    ]


def test_a_secret_keeps_its_value_even_through_a_rotation_of_the_key(served):
    def value():  # no call gives it
        key = open_key("file:snapshot.key", served.home)
        return SecretStore(served.home / "store", key).get("TOKEN")

    assert served.client.call("secret_list") == ["TOKEN"]
    assert value() == b"not-a-real-token"
    served.client.call("rotate_key")
    assert value() == b"not-a-real-token"


def test_an_exported_image_imports_under_the_id_that_it_had(home):
    done = home.cli("image", "import", "moved", STORED / "image.tar")

    assert done.returncode == 0, done.stderr
    (listed,) = home.cli_json("image", "list")
    assert (listed["name"], listed["id"], listed["language"]) == ("moved", "e87dba2b0c4bf82b", "R")
    image = Library(home.paths.images).get("moved")
    assert (image.folder / "root.disk").read_text() == "A stand-in for root.disk.\n"
    assert_has(
        image.manifest.kernel,
        argv=("R", "--slave", "{connection_file}"),
        env={"LANG": "C"},
        interrupt_mode="message",
    )
