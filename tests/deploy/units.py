"""Does what systemd would with the shipped units, as far as a Machine allows."""

import configparser
import shlex
import socket

from tests.support.cache import REPOSITORY
from tests.support.machine import SMALL_PROFILES
from tests.support.notebook import PATIENCE

UNITS = REPOSITORY / "deploy/systemd"


def command_of(unit):
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(UNITS / unit)
    service = settings["Service"]
    return ["env", *shlex.split(service["Environment"]), *shlex.split(service["ExecStart"])]


def install(machine):
    target = "/usr/local/libexec/space-kernels/supervise"
    machine.run("install", "-D", REPOSITORY / "deploy/supervise", target)


class Service:
    """space-kernels.service. It has started once it has told its manager so."""

    def __init__(self, machine, config=""):
        install(machine)
        machine.write("/etc/space-kernels/config.toml", f'vmm = "qemu"\n{SMALL_PROFILES}{config}')
        self.state = machine.state_folder("state")
        machine.run("mount", "--mkdir", "--bind", self.state, "/var/lib/space-kernels")
        self._manager = machine.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._manager.bind(str(machine.folder / "notify"))
        self._manager.settimeout(PATIENCE)
        self._machine = machine
        self.start()

    def start(self):
        env = {"NOTIFY_SOCKET": self._manager.getsockname()}
        self.process = self._machine.start("daemon", *command_of("space-kernels.service"), env=env)
        self.wait_until_ready()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0

    def wait_until_ready(self):
        while self._manager.recv(4096) != b"READY=1":
            pass
