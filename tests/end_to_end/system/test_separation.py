"""One user of a system daemon can reach nothing of another's, and nothing of the daemon's."""

import inspect
from pathlib import Path

import pytest

from space_kernels.daemon.api.handlers import Handlers
from space_kernels.errors import BadInput, NotFound, NotPermitted
from space_kernels.provisioner import launch_request
from tests.support.system import SHAPE, as_uid

EXAMPLES = {"snapshot": "any", "rule": "a.test", "allow": False, "port": 80}
EXAMPLES |= {"number": 9, "leaving": False, "folder": "/srv", "run": "any", "runs": []}
EXAMPLES |= {"request": {"op": "usage"}}
CALLS = {
    name.removeprefix("_call_"): call.__annotations__["call"].__struct_fields__
    for name, call in inspect.getmembers(Handlers)
    if name.startswith("_call_")
}


def aimed_at(kernel, call, user):
    examples = EXAMPLES | {"kernel": kernel.id, "launch": launch_request(user, "/", {})}
    return {name: examples[name] for name in CALLS[call] if name in examples}


@pytest.mark.lanes("process", "firecracker")
def test_no_call_reaches_another_users_kernel(ada, bob):
    kernel = ada.start()
    kernel.run("x = 41")

    assert [each["id"] for each in ada.call("list")] == [kernel.id]
    assert bob.call("list") == []
    assert bob.call("status")["kernels"] == 0
    for call in sorted(
        {c for c, parameters in CALLS.items() if "kernel" in parameters} - {"start"}
    ):
        if call in ("signal", "release"):  # these pass over a kernel that is gone
            bob.call(call, **aimed_at(kernel, call, bob))
            continue
        with pytest.raises(NotPermitted if call == "forward" else NotFound):
            bob.call(call, **aimed_at(kernel, call, bob))
    assert kernel.value("x") == 41


def test_a_kernel_id_names_a_different_kernel_for_each_user(ada, bob):
    hers = ada.start(kernel="same", lasting=True)
    hers.run("x = 41")
    hers.attachment.close()

    his = bob.start(kernel="same")

    assert his.attempt("x").error == "NameError"
    assert his.connection["ip"] != hers.connection["ip"]


@pytest.mark.lanes("process", "firecracker")
def test_only_its_user_can_open_a_kernels_sockets_or_read_its_key(system, ada, bob):
    kernel = ada.start()
    channels = [f"{kernel.connection['ip']}-{port}" for port in range(1, 6)]
    file = Path(kernel.do("connect"))

    assert all(map(ada.can_connect, channels))
    assert not any(map(bob.can_connect, channels))
    assert kernel.connection["key"] in as_uid(ada.uid, file.read_text)
    assert not bob.can_connect(system.paths.api_socket)
    private = (file, system.paths.log, system.paths.state / "audit.log")
    for read in (*(each.read_text for each in private), lambda: [*system.paths.sockets.iterdir()]):
        with pytest.raises(PermissionError):
            as_uid(bob.uid, read)


def test_secrets_are_each_users_own(ada, bob):
    ada.call("secret_set", name="TOKEN", value=b"hers".hex())

    assert (ada.call("secret_list"), bob.call("secret_list")) == (["TOKEN"], [])
    with pytest.raises(Exception, match="There is no secret"):
        bob.call("secret_remove", name="TOKEN")


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_snapshots_are_each_users_own_under_a_key_of_their_own(system, ada, bob):
    hers = ada.start()
    hers.run("x = 41")
    snapshot = hers.do("checkpoint", name="hers")["id"]
    his = bob.start()
    his.do("checkpoint")

    assert snapshot not in [each["id"] for each in bob.call("snapshots")]
    for call, arguments in {
        "rollback": {"kernel": his.id},
        "fork": {"kernel": hers.id},
        "export_disk": {},
    }.items():
        with pytest.raises(NotFound):
            bob.call(call, snapshot=snapshot, **arguments)
    # Both VMs began as one template, so under one key most of their chunks would have one name.
    stores = system.home / "store/users"
    chunks = [{each.name for each in (stores / u / "chunks").iterdir()} for u in ("daemon", "bin")]
    assert all(chunks) and not chunks[0] & chunks[1]
    hers.do("suspend")
    assert hers.value("x") == 41


def test_no_caller_can_make_the_daemon_run_a_command_or_stop(system, ada, tmp_path):
    for call, arguments in {
        "rotate_key": {"to": f"command:touch {tmp_path}/ran"},
        "shutdown": {},
        "drain": {},
        "prepare": {"profile": "small", "recheck_host": True},
    }.items():
        with pytest.raises(NotPermitted, match="only the admin"):
            ada.call(call, **arguments)
    with pytest.raises(BadInput):
        ada.call("export_disk", snapshot="any", file=str(tmp_path / "written"))

    assert not [*tmp_path.iterdir()]
    assert system.client.is_running()


def test_root_on_the_public_socket_is_only_a_user(system, ada):
    ada.start()

    assert system.user("root").call("list") == []
    with pytest.raises(NotPermitted):
        system.user("root").call("drain")


def test_the_admin_sees_and_can_stop_every_users_kernels(system, ada):
    kernel = ada.start()

    assert "daemon" in system.cli("ps").stdout.splitlines()[1].split()
    assert system.cli("stop", kernel.id[:8]).returncode == 0
    assert ada.call("list") == []


def test_a_uid_with_no_account_is_refused(system):
    with pytest.raises(NotPermitted, match="no account"):
        system.user(54321).call("list")


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "two\nlines"},
        {"kernel": "x" * 300},
        {"labels": {"path": 3}},
        {"lasting": "yes"},
        {"limits": {"memory": 1}},
        {"limits": {"allow": ["not a rule!"]}},
    ],
)
def test_arguments_that_make_no_sense_are_refused(ada, options):
    with pytest.raises(BadInput):
        ada.start(**options)
    assert ada.call("list") == []


def test_profiles_are_offered_by_user_and_by_group(system, ada, bob):
    profiles = f"""
[profiles.hers]\n{SHAPE}workspace = "none"\nusers = ["daemon"]
[profiles.theirs]\n{SHAPE}workspace = "none"\ngroups = ["bin"]
"""
    with system.also(profiles):
        assert {"hers", "theirs"} & {*ada.call("kernelspecs")} == {"hers"}
        assert {"hers", "theirs"} & {*bob.call("kernelspecs")} == {"theirs"}
        assert ada.start("hers").value("1 + 1") == 2
        with pytest.raises(NotFound, match="You have no profile named 'hers'"):
            bob.start("hers")


def test_a_user_is_told_when_the_daemon_is_down_and_starts_none(system, ada):
    env = system.env | ada.variables | {"SPACE_KERNELS_SOCKET": str(system.home / "absent.sock")}

    done = system.cli("ps", env=env)

    assert "No system daemon answers" in done.stderr
    assert not ada.paths.state.exists()
