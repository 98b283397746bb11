"""Quotas, and a host that is full."""

import pytest

from space_kernels.errors import NotFound, NotPermitted
from tests.support.system import SHAPE

FOR_EVER = "import time; print('began', flush=True); time.sleep(3600)"


def keep_busy(kernel):
    kernel.submit(FOR_EVER)
    kernel.wait_for_output("began")


def test_a_user_has_only_their_quota_of_kernels(system, ada, bob):
    with system.also("[system.quota]\nkernels = 1\n[system.users.bin]\nkernels = 2"):
        first = ada.start()
        with pytest.raises(NotPermitted, match="quota is 1 kernel"):
            ada.start()
        assert [bob.start().value("1") for _ in range(2)] == [1, 1]
        first.do("stop")
        assert ada.start().value("1") == 1


def test_a_users_busy_kernels_cannot_pass_their_memory_quota(system, ada, bob):
    with system.also('[system.quota]\nmemory = "512MiB"'):
        keep_busy(ada.start())
        with pytest.raises(NotPermitted, match=r"needs 384MiB.*your memory quota is 512MiB"):
            ada.start()
        assert len(ada.call("list")) == 1
        assert bob.start().value("1") == 1


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_full_host_suspends_idle_kernels_and_only_then_refuses(system, ada, bob):
    with system.also('[system]\nmemory = "512MiB"'):
        idle = ada.start()
        idle.run("x = 41")

        busy = bob.start()
        keep_busy(busy)
        assert idle.state == "suspended"
        with pytest.raises(NotPermitted, match=r"this host's memory.*busy kernels hold 384MiB"):
            ada.start()
        assert idle.attempt("x").error == "KernelUnavailable"

        busy.do("stop")
        assert idle.value("x") == 41


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_full_store_takes_no_named_snapshot_and_a_withdrawn_profile_does_not_wake(system, ada):
    lent = f'[profiles.lent]\n{SHAPE}workspace = "none"\n'
    with system.also(lent + '[system.quota]\nsnapshots = "1MiB"'):
        kernel = ada.start("lent")
        kernel.run("x = 41")
        kernel.do("suspend")  # the only copy of its state is kept, quota or not
        with pytest.raises(NotPermitted, match="quota of 1MiB"):
            kernel.do("checkpoint", name="more")
    with system.also(lent + "users = []"), pytest.raises(NotFound, match="no profile named"):
        kernel.do("resume")
    with system.also(lent):
        assert kernel.value("x") == 41
