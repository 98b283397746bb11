"""Names, variables, profiles made in code, restarts, and the network, through the Python API."""

import base64
import json
import logging

import pytest

import space_kernels
from space_kernels import BadInput, NotFound, NotPermitted, Profile, SpaceKernelsError
from tests.support.events import poll_until

not_on_firecracker = pytest.mark.slow("firecracker")
not_in_vms = pytest.mark.slow("qemu", "firecracker")
SMALL = {"vcpus": 1, "memory": "384m", "disk": "128m", "preload": [], "env": {"MODE": "dev"}}
WHERE = "import os; print(os.getcwd(), os.environ['GIVEN'], 'x' in dir())"


@not_in_vms
def test_a_kernel_is_listed_and_found_by_its_name(begin):
    kernel = begin("small", name="job-7")

    (listed,) = [each for each in space_kernels.kernels() if each.name == "job-7"]

    assert (listed.id, listed.profile, listed.state) == (kernel.id, "small", "running")
    assert (listed.notebook, listed.memory > 0) == (None, True)
    assert space_kernels.attach("job-7").id == kernel.id
    for name in ("job-7", "", "a:b", "a/b", "a.ipynb", "-a", "a\n"):
        with pytest.raises(BadInput):
            begin(name=name)
    kernel.stop()
    with pytest.raises(NotFound):
        space_kernels.attach("job-7")


@not_on_firecracker
def test_a_restart_brings_back_a_crashed_kernel_with_its_folder_and_variables(begin, tmp_path):
    kernel = begin("small", env={"GIVEN": "a b"})
    kernel.files.write("~/own", "kept")
    job = kernel.spawn("sleep 999")

    assert kernel.run("x = 1; import os; os._exit(3)").error.name == "KernelDied"
    assert kernel.files.read("~/own") == b"kept"
    kernel.restart()

    assert kernel.run(WHERE).stdout == f"{tmp_path} a b False\n"
    assert kernel.exec("echo $GIVEN; cat ~/own").stdout == "a b\nkept"
    with pytest.raises(SpaceKernelsError, match="restarted"):
        job.wait()


@not_in_vms
def test_a_result_has_its_streams_and_images_and_goes_into_json(shared):
    png = base64.b64encode(b"\x89PNG").decode()
    result = shared.run(
        f"import sys; print(1); display({{'image/png': {png!r}}}, {{'image/png': 'a'}}, raw=True)\n"
        "print(2); print(3, file=sys.stderr); 1 / 0"
    )

    assert (result.stdout, result.stderr, result.images) == ("1\n2\n", "3\n", [b"\x89PNG"])
    plain = json.loads(json.dumps(result.to_dict()))
    assert (plain["error"]["name"], plain["images"]) == ("ZeroDivisionError", [png])
    assert (plain["text"], plain["outputs"]) == (result.text, result.outputs)


@not_in_vms
def test_bad_settings_and_variables_are_named(host, begin, caplog):
    with pytest.raises(BadInput, match=r"Profile.*memroy.*memory"):
        begin(Profile(memroy="1g"))
    with pytest.raises(BadInput, match="cannot hold"):
        Profile(allow={"a.test"})
    for env in ({"A=": ""}, {"A": None}, {"A": "a" * 2**16}):
        with pytest.raises(BadInput):
            begin(env=env)

    with caplog.at_level(logging.WARNING):
        begin(Profile(**SMALL), env={"PYTHONPATH": "/a"})

    assert "Commands get PYTHONPATH" in caplog.text
    assert host.client.call("kernelspecs").keys() == host.profiles()


@pytest.mark.native
def test_a_profile_made_in_code_has_its_rules_and_secrets_also_under_the_next_daemon(host, begin):
    host.client.call("secret_set", name="IN_CODE", value=b"the-real-value".hex())
    secrets = {"IN_CODE": {"hosts": ["allowed.test"]}}
    profile = Profile(**SMALL, allow=["allowed.test"], secrets=secrets, may_allow=["twin.test"])
    kernel = begin(profile, lasting=True)

    def reaches(name):
        return not kernel.exec(f'curl -sf -H "Authorization: $IN_CODE" http{name}.test/').exit_code

    host.stop_daemon()
    host.start_daemon()

    assert reaches("s://allowed")
    assert host.world.allowed.requests[-1].headers["Authorization"] == "the-real-value"
    assert "twin.test" in kernel.exec("curl http://twin.test/").notices[0]
    assert [(each.rule, each.allowable) for each in kernel.blocked()][-1:] == [("twin.test", True)]
    kernel.allow("twin.test")
    assert reaches("://twin") and not kernel.blocked()
    kernel.deny("twin.test")
    assert not reaches("://twin")
    with pytest.raises(NotPermitted):
        kernel.allow("other.test")
    kernel.spawn("python -m http.server 8050")
    url = f"http://127.0.0.1:{kernel.forward(8050)}/"
    poll_until(
        lambda: not host.world.host.call(host.run, "curl", "-f", "--noproxy", "*", url).returncode
    )
    host.client.call("secret_remove", name="IN_CODE")


@pytest.mark.vm
@not_on_firecracker
def test_a_fork_as_a_draft_cannot_harm_its_parents_folders(begin, tmp_path, tmp_path_factory):
    kernel, other = begin("small"), tmp_path_factory.mktemp("other")
    kernel.share(other, write=True)
    kernel.run("log = open('log', 'w', buffering=1); print('parent', file=log)")

    with kernel.fork(draft=True)[0] as fork:
        assert not fork.run("print('fork', file=log); open('new', 'w').close()").error
        assert fork.exec(["touch", other / "new"]).exit_code == 1
        with pytest.raises(NotPermitted):
            fork.share(other, write=True)
        fork.restart()

        assert fork.files.read("log") == b"parent\nfork\n"
        assert [(each.path, each.kind) for each in fork.changes()] == [
            ("log", "modified"),
            ("new", "added"),
        ]
        assert [each.read_text() for each in tmp_path.iterdir()] == ["parent\n"]
        fork.apply()
    assert (tmp_path / "new").exists()
