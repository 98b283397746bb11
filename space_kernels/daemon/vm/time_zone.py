"""Whose time zone a kernel gets, and how it reaches the guest."""

from collections.abc import Mapping
from typing import NamedTuple

from space_kernels.base.time_zone import LOCALTIME, Zone, named_zone
from space_kernels.daemon.storage.formats import VmSpec


class GuestZone(NamedTuple):
    variables: Mapping[str, str]
    file: Zone | None  # for the guest's /etc/localtime


def guest_zone(spec: VmSpec, client_tz: str | None, sent: Zone | None) -> GuestZone:
    """`sent` is the file that the client found for its TZ, or else its /etc/localtime."""
    profile = spec.profile
    tz: str | None
    if "TZ" in profile.env and (client_tz is None or "TZ" not in profile.pass_env):
        tz, zone = profile.env["TZ"], named_zone(profile.env["TZ"])
    else:
        tz, zone = client_tz, sent or named_zone("UTC" if client_tz is None else client_tz)
    if spec.agent < 2:  # it takes no file
        if zone and (tz is not None or zone.rule != "UTC0"):
            tz = zone.name or zone.rule
        return GuestZone({} if tz is None else {"TZ": tz}, None)
    if tz is None and "TZ" not in spec.kernel.env:
        return GuestZone({}, zone)
    if zone and (tz is None or tz.removeprefix(":") != zone.name):  # the guest has no such path
        tz = zone.name or f":{LOCALTIME}"
    return GuestZone({"TZ": tz or ""}, zone)
