"""The agent as an ordinary process, for quick tests and for timing our own overhead.

It isolates nothing, and it leaves the real machine's clock, mounts and entropy alone.
"""

import ctypes
import os
import signal
import socket
import subprocess
from pathlib import Path

import guest
from guest.agent import Agent
from space_kernels.vmm.base import LINK_SOCKET

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


class PlainMachine:
    run_folder = Path.cwd()
    launcher = Path(guest.__file__).with_name("launcher.py")

    def spawn(self, argv, env, output, keep, as_standby):
        return subprocess.Popen(
            argv,
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[keep],
            start_new_session=True,
            preexec_fn=self.enter,
        )

    def environment(self, env):
        return {"HOME": str(self.run_folder), **env}

    def enter(self):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def _leave_the_host_alone(self, *arguments, **keywords):
        pass

    end_strays = watch_memory = set_clock = add_entropy = _leave_the_host_alone
    set_zone = take_as_kernel = watch = flush = release = stir = _leave_the_host_alone
    begin_epoch = wake = tend = show = _leave_the_host_alone  # it is in the real folder
    disk = freed_memory = property(lambda self: self)
    fd = os.eventfd(0)  # never readable

    def open_folders(self, loop, send):
        return self, self


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # as process 1 is
    agent = Agent(PlainMachine())
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(LINK_SOCKET)
    listener.listen()
    agent.transport.listen(listener)
    agent.run()
