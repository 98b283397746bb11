import pytest

from space_kernels.base.paths import Paths, shipped
from space_kernels.workspace.host.off_limits import private_folders
from tests.support.cache import REPOSITORY


@pytest.mark.parametrize("name", ["guest", "images"])
def test_a_checkout_s_shipped_sources_are_found_and_kept_out_of_workspaces(tmp_path, name):
    assert shipped(name) == REPOSITORY / name
    assert str(REPOSITORY / name) in private_folders(Paths.under(tmp_path))
