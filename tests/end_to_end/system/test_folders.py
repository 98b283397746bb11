"""The cases of kernels/test_folders.py, for a user of a system daemon."""

import os
from unittest import mock

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.client.daemon import Client
from tests.end_to_end.kernels.test_folders import *  # noqa: F403
from tests.end_to_end.kernels.test_folders import share, step
from tests.support.host import SMALL
from tests.support.system import kill_file_servers

pytestmark = [pytest.mark.vm, pytest.mark.slow("firecracker")]


@pytest.fixture(scope="module")
def host(system):
    with mock.patch.dict(os.environ, system.user(os.getuid()).variables):
        yield system
    kill_file_servers(system)


def test_the_admins_profile_bounds_what_may_be_shared(host, start, project):
    bound = f'[profiles.bound]\n{SMALL}pool = 0\nmay_share = ["{project}/data"]'
    (project / "other").mkdir()
    with host.also(bound):
        notebook = start("bound", cwd=str(project / "notebooks"))

        share(notebook, project / "data")
        for folder, write in [("other", False), ("data", True)]:
            with pytest.raises(SpaceKernelsError, match=r"Ask your admin .*bound\.may_share"):
                share(notebook, project / folder, write=write)

        notice = notebook.attempt("open('../other/x')").stderr
        assert "Ask your admin" in notice
        assert step(notebook, project / "other") not in notice
        folders = Client().call("folders", kernel=notebook.id)
    assert [each["shared"] for each in folders] == [True, True, False]
