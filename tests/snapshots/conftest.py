import pytest

from tests.snapshots.support import Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)
