"""The client's time zone, in the kernel and in its children."""

import os
import shutil
from functools import partial

import pytest

from space_kernels import provisioner
from space_kernels.base.time_zone import local_zone

OFFSETS = "time.strftime('%z'), os.popen('date +%z').read().strip(), -time.timezone // 3600"
ZONES = "/usr/share/zoneinfo"


def offsets(notebook):
    return notebook.value(OFFSETS, "import os, time")


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_kernel_has_its_clients_zone_at_each_start_even_without_tzdata(
    start, tmp_path, monkeypatch
):
    monkeypatch.delenv("TZ", raising=False)
    (localtime := tmp_path / "localtime").symlink_to(f"{ZONES}/Asia/Tokyo")
    monkeypatch.setattr(provisioner, "local_zone", partial(local_zone, localtime=str(localtime)))
    notebook = start("small")

    assert offsets(notebook) == ("+0900", "+0900", 9)
    assert notebook.value("os.readlink('/etc/localtime')") == f"{ZONES}/Asia/Tokyo"

    notebook.run(f"!rm -r {ZONES}")
    notebook.manager.restart_kernel(now=True, env=os.environ | {"TZ": "America/Lima"})
    assert offsets(notebook) == ("-0500", "-0500", -5)


@pytest.mark.vm
def test_tz_may_name_a_file_that_the_guest_cannot_see(start, tmp_path_factory):
    file = shutil.copy(f"{ZONES}/Asia/Tokyo", tmp_path_factory.mktemp("zone"))

    assert offsets(start("small", env=os.environ | {"TZ": f":{file}"})) == ("+0900", "+0900", 9)
