"""`doctor --full`: tries each feature once, with a daemon, a store and a server of its own."""

import contextlib
import http.server
import importlib.util
import json
import os
import secrets
import shutil
import socketserver
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from space_kernels.base.paths import SYSTEM_VARIABLE, Paths
from space_kernels.client.daemon import SOCKET_VARIABLE, Client
from space_kernels.config.settings import Config
from space_kernels.egress.authority import Authority
from space_kernels.errors import SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.sdk.blocking import Kernel, start

_SECONDS = 600
_STARTS = 3
_SERVER = "doctor.test"
_FETCH = """import os, urllib.request as web
def fetch(name, **headers):
    try:
        request = web.Request(f"https://{{name}}:{port}/", headers=headers)
        return web.urlopen(request).read().decode()
    except OSError:
        return "refused"
"""
# The state of the processor is in use on each of them while the VM is stored and restored.
_BUSY = """import math, os, subprocess, sys
watchers = [subprocess.Popen([sys.executable, "-c", '''
import math, os, select, sys, time
cpus, total = sorted(os.sched_getaffinity(0)), lambda: sum(math.sin(n) / n for n in range(1, 2000))
right, last, fault, turn = total(), time.monotonic(), "", int(sys.argv[1])
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    os.sched_setaffinity(0, [cpus[(turn := turn + 1) % len(cpus)]])
    before, last = last, time.monotonic()
    fault = "time went back" if last < before else "a sum changed" if total() != right else fault
print(fault or "ok")
''', str(n)], stdin=-1, stdout=-1, text=True) for n in range(os.cpu_count())]
for each in watchers:
    each.stdout.readline()
"""


class _Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        assert isinstance(self.server, _Server)
        body = b"known" if self.headers.get("Authorization") == self.server.secret else b"unknown"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, secret = True, secrets.token_hex(16)


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise SpaceKernelsError(
            f"Expected {wanted!r}, and got {found!r:.300}.", "Please report it."
        )


class Trials:
    """Each public method tries one feature, and says what it saw."""

    def __init__(self, folder: Path, port: int, stack: contextlib.ExitStack) -> None:
        self._folder, self._port, self._stack = folder, port, stack
        self.kernel: Kernel | None = None

    @property
    def _kernel(self) -> Kernel:
        assert self.kernel
        return self.kernel

    def _run(self, code: str, kernel: Kernel | None = None) -> str:
        result = (kernel or self._kernel).run(code, timeout=_SECONDS)
        _expect(result.error, None)
        return result.stdout.strip()

    def cells(self) -> str:
        self.kernel = self._stack.enter_context(start("doctor", cwd=self._folder, undo=True))
        _expect(self._run("x = 41; print(x + 1)"), "42")
        return f"A cell ran on Linux {self._run('import os; print(os.uname().release)')}."

    def files(self) -> str:
        (self._folder / "in").write_text("both ways")
        self._run("import shutil; shutil.copy('in', 'out')")
        _expect((self._folder / "out").read_text(), "both ways")
        return "The kernel read and wrote the host's folder."

    def exec(self) -> str:
        self._kernel.files.write("/tmp/own", "there")
        done = self._kernel.exec("cat /tmp/own; exit 3", timeout=_SECONDS)
        _expect((done.stdout, done.exit_code), ("there", 3))
        return "A command read a file that was sent in."

    def network(self) -> str:
        self._run(_FETCH.format(port=self._port))
        _expect(self._run(f"print(fetch({_SERVER!r}), fetch('other.test'))"), "unknown refused")
        return "An allowed server answered, and another name was refused."

    def secrets(self) -> str:
        _expect(self._run(f"print(fetch({_SERVER!r}, Authorization=os.environ['KEY']))"), "known")
        _expect(_Server.secret in self._run("print(os.environ)"), False)
        return "The server got a key that the kernel does not hold."

    def suspend(self) -> str:
        self._kernel.suspend()
        _expect((self._kernel.state(), self._run("print(x)")), ("suspended", "41"))
        return "The kernel was stored, and woke with its variables."

    def rollback(self) -> str:
        before = self._kernel.checkpoint()
        self._run("x = 0")
        self._kernel.rollback(before)
        _expect(self._run("print(x)"), "41")
        return "The kernel went back to a snapshot."

    def fork(self) -> str:
        with self._kernel.fork()[0] as fork:
            _expect((self._run("x += 1; print(x)", fork), self._run("print(x)")), ("42", "41"))
        return "A copy went its own way."

    def undo(self) -> str:
        (file := self._folder / "precious").write_text("kept")
        self._run("del x; os.remove('precious')")
        self._kernel.undo()
        _expect((self._run("print(x)"), file.exists()), ("41", True))
        return "A variable and a file came back."

    def clock(self) -> str:
        self._run(_BUSY)
        self._kernel.suspend()
        before = time.time()
        now, after = float(self._run("import time; print(time.time())")), time.time()
        faults = self._run("print(*(each.communicate('')[0] for each in watchers))").split()
        _expect(faults, ["ok"] * len(faults))
        _expect(min(max(now, before - 5), after + 5), now)
        return f"Time and floating point held on {len(faults)} vCPUs across a restore."

    def speed(self) -> str:
        self._kernel.suspend()
        ours = statistics.median(self._time_ours() for _ in range(_STARTS))
        text = f"From a start to the first reply took {1000 * ours:,.0f} ms"
        if not importlib.util.find_spec("ipykernel"):
            return f"{text}. Install ipykernel to compare a local kernel."
        local = statistics.median(self._time_local() for _ in range(_STARTS))
        return f"{text}, and {1000 * local:,.0f} ms for a local kernel (medians of {_STARTS})."

    def _time_ours(self) -> float:
        Client().ask(calls.Prepare("doctor"))
        began = time.perf_counter()
        with start("doctor", cwd=self._folder) as kernel:
            self._run("pass", kernel)
            return time.perf_counter() - began

    def _time_local(self) -> float:
        own = KernelSpecManager(kernel_dirs=[])  # which leaves this Python's ipykernel
        manager, began = KernelManager(kernel_spec_manager=own), time.perf_counter()
        env = os.environ | {"IPYTHONDIR": str(self._folder / "ipython")}
        manager.start_kernel(env=env, stderr=subprocess.DEVNULL)
        with contextlib.ExitStack() as stack:
            stack.callback(manager.shutdown_kernel, now=True)
            (client := manager.client()).start_channels()
            stack.callback(client.stop_channels)
            client.execute("pass", reply=True, timeout=_SECONDS)
            return time.perf_counter() - began


def _config(real: Config, port: int, *, has_network: bool) -> str:
    lines = [f'vmm = "{real.vmm}"', 'snapshots.store = "store"']
    if real.firecracker:
        lines.append(f"firecracker = {json.dumps(str(real.firecracker), ensure_ascii=False)}")
    lines += [
        f'network = {{ hosts."{_SERVER}" = "127.0.0.1", ca_file = "ca.pem" }}',
        "[profiles.doctor]",
        f'image = "{real.profile("python").image}"',
        'vcpus = 2\nmemory = "512m"\ndisk = "256m"\npreload = []\npool = 1',
    ]
    if has_network:
        hosts = f'["{_SERVER}:{port}"]'
        lines += [f"allow = {hosts}", f'secrets.KEY = {{ hosts = {hosts}, file = "key" }}']
    return "\n".join(lines)


@contextlib.contextmanager
def _environment_for(home: Path) -> Iterator[None]:
    before = dict(os.environ)
    for name in (SYSTEM_VARIABLE, SOCKET_VARIABLE):
        os.environ.pop(name, None)
    os.environ |= {"SPACE_KERNELS_HOME": str(home), "no_proxy": "*"}
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def trials(
    paths: Paths, config: Config, *, has_network: bool
) -> Generator[tuple[str, Callable[[], str]], None, None]:
    """Each trial with its name. None follows a first cell that has failed."""
    with contextlib.ExitStack() as stack:
        # Beside the real state, since VMs link to the images, and /tmp is often small.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=paths.data)))
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        own, authority = Paths.under(home), Authority(home / "authority")
        own.data.mkdir()
        own.images.symlink_to(paths.images)
        own.programs.symlink_to(paths.programs)
        server = stack.enter_context(_Server(("127.0.0.1", 0), _Echo))
        server.socket = authority.context(_SERVER).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        (home / "ca.pem").write_text(authority.certificate_pem)
        (home / "key").write_text(server.secret)
        port = server.server_address[1]
        own.config_file.write_text(_config(config, port, has_network=has_network))
        stack.enter_context(_environment_for(home))
        if not own.sockets.is_relative_to(home):
            stack.callback(shutil.rmtree, own.sockets, ignore_errors=True)
        stack.callback(Client().stop_daemon)
        tried = Trials(work, port, stack)
        for name in (each for each in vars(Trials) if not each.startswith("_")):
            if has_network or name not in ("network", "secrets"):
                yield name, getattr(tried, name)
            if not tried.kernel:
                return
