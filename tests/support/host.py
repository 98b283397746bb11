"""A space-kernels installation of a test's own, with its daemon."""

import contextlib
import json
import operator
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from space_kernels import SpaceKernelsError
from space_kernels.base.paths import Paths
from space_kernels.client.daemon import Client
from space_kernels.config import kernelspecs
from space_kernels.config.settings import load_config
from tests.egress.servers import INDEX_LOGIN
from tests.egress.world import World
from tests.support.cache import CACHE, REPOSITORY, link_images

# Every distinct shape costs a boot, so the suite makes do with two.
SMALL = 'vcpus = 1\nmemory = "384 MB"\ndisk = "128m"\npreload = []\nenv = { MODE = "dev" }\n'
VCPUS = f"vcpus = {min(2, os.cpu_count())}"


def _profiles(shape_of_python):
    return f"""
[profiles.python]
{shape_of_python}
pool = 1
checkpoint_every = "off"

[profiles.python-pip]
{SMALL}
pool = 0
checkpoint_every = "off"

[profiles.small]
{SMALL}
pool = 0
checkpoint_every = "off"
pass_env = ["WANTED", "TZ"]
"""


PROFILES = _profiles(VCPUS)
# Preloading pandas takes minutes in the KVM test host. Here `python` shares the small template.
ALL_SMALL = _profiles(SMALL)


def is_helper(process):
    return not {"space_kernels.netns.helper", "space_kernels.pager.main"}.isdisjoint(
        process.cmdline()
    )


class ClientOfOurDaemon(Client):
    def _start_daemon(self):
        raise SpaceKernelsError("The daemon under test is gone.", "See its log.")


class Host:
    paths_under = Paths.under

    def __init__(self, lane, world=None):
        """With a `world`, the daemon runs in it, and so can reach no real network."""
        self.lane, self.world = lane, world
        self.home = Path(tempfile.mkdtemp(prefix="sk-"))
        self.paths = self.paths_under(self.home)
        self.client = Client(self.paths)
        self.daemon = None
        self.variables = {
            "SPACE_KERNELS_HOME": str(self.home),
            "JUPYTER_DATA_DIR": str(self.home / "jupyter"),
        }
        if lane != "process":
            data = self.cached_data()
            link_images(data / "images")
            self.paths.data.symlink_to(data)

    def cached_data(self):
        """Templates outlive the run. Two daemons that run at once must not share them."""
        return CACHE / self.lane

    @property
    def env(self):
        return os.environ | self.variables

    def configure(self, profiles=PROFILES):
        vmm = "auto" if self.lane == "process" else self.lane
        # The data folder outlives the run, and the key does not.
        header = f'vmm = "{vmm}"\nsnapshots.store = "store"\n'
        self.paths.config_file.write_text(
            header + profiles + "\n" + (self.world.network_toml if self.world else "")
        )
        self._profiles = profiles
        specs = {
            name: kernelspecs.kernelspec(profile, "python", emulated=False)
            for name, profile in load_config(self.paths.config_file).profiles.items()
        }
        with self.activated():
            kernelspecs.install(specs)

    @contextlib.contextmanager
    def also(self, profiles):
        """More profiles, for the length of a block."""
        before = self._profiles
        try:
            self.configure(before + profiles)
            yield
        finally:
            self.configure(before)

    @contextlib.contextmanager
    def activated(self):
        before = dict(os.environ)
        os.environ.update(self.variables)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)

    @contextlib.contextmanager
    def pretending(self, cpu):
        real = self.client.call("rename_cpu", name=cpu)
        try:
            yield
        finally:
            self.client.call("rename_cpu", name=real)

    def python(self, *arguments, variables=(), **options):
        """Starts a Python where the daemon runs, and with its environment."""
        call, env = operator.call, self.env
        if self.world:
            call, env = self.world.host.call, self.world.environment() | self.variables
            env |= {"PIP_INDEX_URL": f"https://{INDEX_LOGIN}@index.test/private/"}
        command = [sys.executable, *arguments]
        return call(subprocess.Popen, command, cwd=REPOSITORY, env=env | dict(variables), **options)

    def spawn_daemon(self, **pipes):
        return self.python("-m", "tests.support.daemon", self.lane, **pipes)

    def start_daemon(self):
        self.paths.state.mkdir(exist_ok=True)
        self.client = ClientOfOurDaemon(self.paths)
        with self.paths.log.open("ab") as log:
            self.daemon = self.spawn_daemon(stdout=subprocess.PIPE, stderr=log)
        with self.daemon.stdout:
            assert self.daemon.stdout.readline() == b"ready\n", self.paths.log.read_text()

    def stop_daemon(self):
        self.client.stop_daemon()
        if self.daemon:
            self.daemon.wait()

    def close(self):
        for kernel in self.client.call("list") if self.client.is_running() else ():
            self.client.call("stop", kernel=kernel["id"])
        self.stop_daemon()
        shutil.rmtree(self.home)

    def run(self, *command, **options):
        options = {"env": self.env, "cwd": self.home} | options
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    def cli(self, *arguments, **options):
        return self.run(sys.executable, "-m", "space_kernels", *arguments, **options)

    def cli_json(self, *arguments):
        done = self.cli(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def do(self, call, notebook, **arguments):
        return self.client.call(call, kernel=notebook.id, **arguments)

    def state(self, notebook):
        return self.describe(notebook.id)["state"]

    def describe(self, kernel_id):
        return next(each for each in self.client.call("list") if each["id"] == kernel_id)

    def leftovers(self):
        """All that exists for kernels, once the pools are full and so stand still."""
        for profile in self.client.call("status")["pools"].keys() & self.profiles():
            self.client.call("prepare", profile=profile)
        status = self.client.call("status")
        pooled = {pid for pool in status["pools"].values() for pid in pool["pids"]}
        children = psutil.Process(status["pid"]).children()
        folders = {Path(psutil.Process(pid).cwd()) for pid in pooled}
        return [
            *(each for each in children if each.pid not in pooled and not is_helper(each)),
            *(each for each in self.paths.vms.iterdir() if each not in folders),
            *(each for each in self.paths.sockets.iterdir() if each != self.paths.api_socket),
            *self.paths.templates.glob("draft-*"),
            *self.client.call("list"),
        ]

    def profiles(self):
        return set(load_config(self.paths.config_file).profiles)


@contextlib.contextmanager
def running_host(lane, profiles=PROFILES, kind=Host):
    with contextlib.ExitStack() as stack:
        world = None
        if lane != "process":
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            world = stack.enter_context(World(folder))
        host = stack.enter_context(contextlib.closing(kind(lane, world)))
        stack.enter_context(host.activated())
        host.configure(profiles)
        host.start_daemon()
        yield host
