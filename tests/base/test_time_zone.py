import os
import shutil
from pathlib import Path

import msgspec
import pytest

from space_kernels.base.time_zone import Zone, local_zone, named_zone

TOKYO = Path("/usr/share/zoneinfo/Asia/Tokyo")


@pytest.mark.parametrize("tz", ["Asia/Tokyo", ":Asia/Tokyo", str(TOKYO), f":{TOKYO}"])
def test_a_zone_is_found_however_tz_spells_it(tz):
    assert local_zone({"TZ": tz}) == Zone(TOKYO.read_bytes().hex(), "Asia/Tokyo")


def test_without_tz_it_is_localtime_whether_that_is_a_link_a_copy_or_mounted_over_utc(tmp_path):
    (tmp_path / "link").symlink_to(TOKYO)
    shutil.copy(TOKYO, tmp_path / "copy")
    (tmp_path / "zoneinfo").mkdir()
    (tmp_path / "mounted").symlink_to(shutil.copy(TOKYO, tmp_path / "zoneinfo/UTC"))

    zones = [local_zone({}, str(tmp_path / name)) for name in ("link", "copy", "mounted")]

    assert [zone.name for zone in zones] == ["Asia/Tokyo", "", ""]
    assert {zone.rule for zone in zones} == {"JST-9"}
    assert local_zone({"TZ": "copy", "TZDIR": str(tmp_path)}).rule == "JST-9"


@pytest.mark.parametrize("tz", ["", "JST-9", "Asia/Tokio", "Asia", ":{}/text", ":{}/pipe", ":{}/x"])
def test_nothing_but_a_zones_file_is_sent(tz, tmp_path):
    (tmp_path / "text").write_text("private")
    os.mkfifo(tmp_path / "pipe")

    assert local_zone({"TZ": tz.format(tmp_path)}) is None


@pytest.mark.parametrize("name", [str(TOKYO), "../zoneinfo/Asia/Tokyo"])
def test_a_name_cannot_be_a_path(name):
    assert named_zone(name) is None
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"data": "00", "name": name}, Zone)
