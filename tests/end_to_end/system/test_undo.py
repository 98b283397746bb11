"""The cases of kernels/test_undo.py, for a user of a system daemon."""

import pytest

from tests.end_to_end.kernels.test_undo import *  # noqa: F403
from tests.end_to_end.system.test_folders import host  # noqa: F401

pytestmark = [pytest.mark.vm, pytest.mark.slow("firecracker")]
