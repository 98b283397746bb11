"""`share` and `kept` beside real kernels, on your own daemon and on a system daemon."""

import json
import sys

import pytest

import space_kernels
from space_kernels import BadInput, SpaceKernelsError
from tests.support.cli import refusal
from tests.support.system import SHAPE, kill_file_servers, running_system

BOUNDED = f'[profiles.python]\n{SHAPE}may_share = ["FOLDER"]\n[profiles.python-pip]\n{SHAPE}'
HOLDER = """
import space_kernels, subprocess, sys
with space_kernels.start() as kernel:
    for arguments in (["../data"], ["../data", "--write"], ["../other"]):
        command = [sys.executable, "-m", "space_kernels", "share", kernel.id, *arguments]
        print(subprocess.run(command).returncode, flush=True)
    print(kernel.share("../data"))
"""


@pytest.fixture
def work(tmp_path):
    for name in ("work", "data", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "data/x.csv").write_text("41")
    return tmp_path / "work"


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_shared_folder_is_read_only_unless_asked_and_what_is_kept_there_is_listed(host, work):
    data = work.parent / "data"
    with space_kernels.start("small", cwd=work) as kernel:
        assert kernel.run("open('../data/x.csv')").error

        assert host.cli("share", kernel.id[:8], "../data", cwd=work).stdout == f"{data}\n"
        assert kernel.run("print(open('../data/x.csv').read())").text == "41\n"
        assert kernel.run("open('../data/y', 'w')").error

        assert kernel.share(data, write=True) == str(data)
        assert not kernel.run("import os; os.symlink('/etc/passwd', '../data/link')").error
        [link] = json.loads(host.cli("kept", "list", data, "--json").stdout)
        assert (link["path"], link["target"]) == (f"{data}/link", "/etc/passwd")
        assert host.cli("kept", "delete", data / "link", "--yes").returncode == 0
        assert [each.name for each in data.iterdir()] == ["x.csv"]


@pytest.mark.lanes("process")
def test_what_is_not_a_folder_is_refused(host, work):
    with space_kernels.start("small", cwd=work) as kernel:
        assert "absent" in refusal(host.cli("share", kernel.id, "absent", cwd=work))
        with pytest.raises(SpaceKernelsError, match=r"x\.csv"):
            kernel.share(work.parent / "data/x.csv")
        for folder in ("", "a\0", None, b"/data"):
            with pytest.raises(BadInput):
                kernel.share(folder)


def test_on_a_system_daemon_a_user_shares_within_the_admins_bound(work):
    data = work.parent / "data"
    with running_system("process", BOUNDED.replace("FOLDER", str(data))) as system:
        env = system.env | system.user(0).variables
        done = system.run(sys.executable, "-c", HOLDER, env=env, cwd=work)
        kill_file_servers(system)
        shares = [each for each in system.audit_log() if each.get("call") == "share"]

    assert done.stdout.split() == [str(data), "0", "1", "1", str(data)], done.stderr
    assert done.stderr.count("Ask your admin to add it to profiles.python.may_share") == 2
    assert [(each["folder"], each["write"], each["outcome"]) for each in shares[:2]] == [
        ("../data", False, "done"),
        ("../data", True, "refused"),
    ]
