"""What a user decides about their kernel's environment, and what the admin does."""

import pytest

from space_kernels.egress.package_index import default_host
from space_kernels.errors import NotPermitted
from tests.support.system import SHAPE


def test_each_user_has_their_own_time_zone(ada, bob):
    kernels = ada.start(env={"TZ": "Asia/Tokyo"}), bob.start(env={"TZ": "XXX+3"})

    offsets = [each.value("time.strftime('%z')", "import time") for each in kernels]

    assert offsets == ["+0900", "-0300"]


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_user_opens_the_package_index_only_if_the_admins_profile_lets_them(system, ada):
    closed = f'[profiles.closed]\n{SHAPE}workspace = "none"\n'
    look_up = "import socket; socket.gethostbyname({!r})".format
    with system.also(closed):
        kernel = ada.start("closed")
        assert "may not use the package index" in kernel.attempt(look_up(default_host())).stderr
        with pytest.raises(NotPermitted, match=r"profiles\.closed\.may_allow"):
            kernel.do("egress_rule", rule="package index", allow=True)
        assert kernel.attempt(look_up("index.test")).error == "gaierror"
    with system.also(closed + 'may_allow = ["package index"]'):
        kernel.do("egress_rule", rule="package index", allow=True)
        assert kernel.attempt(look_up("index.test")).error is None
