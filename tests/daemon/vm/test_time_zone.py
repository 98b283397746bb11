import pytest

from space_kernels.base.time_zone import Zone, named_zone
from space_kernels.config.settings import Profile
from space_kernels.daemon.storage.formats import AGENT, VmSpec
from space_kernels.daemon.vm.time_zone import guest_zone
from space_kernels.images.library import GuestKernel

TOKYO, LIMA, UTC = map(named_zone, ("Asia/Tokyo", "America/Lima", "UTC"))
NAMELESS = Zone(TOKYO.data)
IN_LIMA = {"TZ": "America/Lima"}


def spec(agent=AGENT, image=(), **profile):
    kernel = GuestKernel((), "python", dict(image))
    return VmSpec(Profile("a", "A", **profile), kernel, None, "", {}, {}, False, "", None, agent)


@pytest.mark.parametrize(
    ("vm", "client_tz", "sent", "tz", "file"),
    [
        (spec(), None, TOKYO, None, TOKYO),
        (spec(), None, None, None, UTC),
        (spec(), ":Asia/Tokyo", TOKYO, ":Asia/Tokyo", TOKYO),
        (spec(), "Asia/Tokyo", None, "Asia/Tokyo", TOKYO),  # from an older client
        (spec(), ":/etc/localtime", TOKYO, "Asia/Tokyo", TOKYO),
        (spec(), ":/home/zone", NAMELESS, ":/etc/localtime", NAMELESS),
        (spec(), "JST-9", None, "JST-9", None),
        (spec(), "", None, "", None),
        (spec(image=IN_LIMA), None, TOKYO, "Asia/Tokyo", TOKYO),
        (spec(env=IN_LIMA), "Asia/Tokyo", TOKYO, "America/Lima", LIMA),
        (spec(env=IN_LIMA, pass_env=("TZ",)), None, TOKYO, "America/Lima", LIMA),
        (spec(env=IN_LIMA, pass_env=("TZ",)), "Asia/Tokyo", TOKYO, "Asia/Tokyo", TOKYO),
        (spec(agent=1), None, TOKYO, "Asia/Tokyo", None),
        (spec(agent=1), ":/home/zone", NAMELESS, "JST-9", None),
        (spec(agent=1), None, UTC, None, None),
    ],
)
def test_the_profiles_zone_comes_first_and_then_the_clients(vm, client_tz, sent, tz, file):
    variables, zone = guest_zone(vm, client_tz, sent)

    assert (variables.get("TZ"), zone) == (tz, file)
