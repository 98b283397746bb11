"""What a client can tell without asking a daemon."""

import contextlib

from space_kernels.client.daemon import Client
from tests.support.host import Host, running_host
from tests.support.notebook import Notebook


def test_a_home_that_no_daemon_has_used_is_not_worth_starting_one_for():
    with contextlib.closing(Host("process")) as host:
        assert not Client(host.paths).may_have_kernels()


def test_only_a_kernel_that_has_not_ended_is_worth_starting_a_daemon_for():
    with running_host("process") as host:
        with contextlib.closing(Notebook("small", space={"lasting": True})):
            host.daemon.kill()
            host.daemon.wait()
            assert host.client.may_have_kernels()
            host.start_daemon()
        host.stop_daemon()

        assert not host.client.may_have_kernels()


def test_records_are_worth_a_daemon_until_one_has_found_no_kernel_in_them():
    with running_host("process") as host:
        host.stop_daemon()
        host.paths.records.touch()
        host.paths.no_kernels.unlink()  # as an earlier release, or a daemon that was killed
        assert host.client.may_have_kernels()

        host.start_daemon()
        host.stop_daemon()

        assert not host.client.may_have_kernels()
