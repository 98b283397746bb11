"""The units, and the supervisor that the service and the container share. No systemd runs here."""

import json

import psutil
import pytest

from tests.deploy import units
from tests.support.cli import refusal
from tests.support.machine import Machine


def test_systemd_finds_no_fault_in_the_units_and_does_in_a_misspelt_one():
    with Machine() as machine:
        units.install(machine)
        broken = machine.folder / "broken.service"
        text = (units.UNITS / "space-kernels.service").read_text()
        broken.write_text(text.replace("Delegate=", "Delegated="))

        def complaints(*paths):
            done = machine.run("systemd-analyze", "verify", *paths, check=False)
            return done.returncode, done.stderr

        assert complaints(*units.UNITS.glob("*.service")) == (0, "")
        assert "Delegated" in complaints(broken)[1]


def test_a_daemon_that_cannot_start_is_not_started_over_and_over():
    with Machine() as machine:
        units.install(machine)
        machine.write("/etc/space-kernels/config.toml", "vm = 1")

        done = machine.run(*units.command_of("space-kernels.service"), check=False)

        assert "config.toml" in refusal(done)


@pytest.mark.native
def test_kernels_run_on_through_a_crash_of_the_daemon_and_are_suspended_by_a_stop():
    with Machine() as machine:
        service = units.Service(machine)
        machine.add_user("alice", 1001)
        env = {"SPACE_KERNELS_SOCKET": "/run/space-kernels/daemon.sock"}

        def as_alice(*command):
            return machine.run(*command, user="alice", env=env).stdout

        start = "k = space_kernels.start('python', lasting=True); k.run('x = 41'); print(k.id)"
        kernel = as_alice("python", "-c", f"import space_kernels; {start}").strip()
        as_alice("space-kernels", "resume", kernel)
        (before,) = json.loads(as_alice("space-kernels", "ps", "--json"))

        (daemon,) = psutil.Process(service.process.pid).children()
        daemon.kill()
        service.wait_until_ready()

        (after,) = json.loads(as_alice("space-kernels", "ps", "--json"))
        assert (after["state"], after["pid"]) == ("running", before["pid"])
        service.stop()
        audit = (service.state / "state/audit.log").read_text().splitlines()
        assert json.loads(audit[-1])["event"] == "suspended"
