"""Whatever one kernel or its client does, its neighbour answers and the daemon stays small."""

import re
from pathlib import Path

import pytest
import zmq

from tests.support.notebook import PATIENCE

MIB = 2**20
# Root in the guest can take the agent's end of the link.
ON_THE_LINK = """
import ctypes, os, socket
agent = os.pidfd_open(1)
for name in os.listdir('/proc/1/fd'):
    fd = ctypes.CDLL(None).syscall(438, agent, int(name), 0)  # pidfd_getfd
    target = os.readlink(f'/proc/1/fd/{name}')
    if target.startswith('socket:'):
        found = socket.socket(fileno=os.dup(fd))
        listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if found.family != socket.AF_VSOCK or listens:
            continue
    elif 'vport' not in target:
        continue
    while True:
        try: os.write(fd, b'\\x01\\x05' + b'\\xff' * 1000)
        except BlockingIOError: pass
"""
CONSOLE_FLOOD = """
import subprocess, time
flood = subprocess.Popen(['yes'], stdout=open('/dev/ttyS0', 'w'))
while int(open(f'/proc/{flood.pid}/io').read().split()[3]) < 40_000: time.sleep(0.1)
"""
FORK_BOMB = """
import subprocess, time
bomb = ['nice', '-19', 'bash', '-c', 'f() { while :; do f & done; }; f']  # so that we can report
subprocess.Popen(bomb, stderr=subprocess.DEVNULL)
while int(open('/sys/fs/cgroup/kernel/pids.current').read()) < 100: time.sleep(0.1)
print('spreading', flush=True)
"""


@pytest.fixture
def neighbour(host, start):
    """Afterwards it must have its state, and the daemon's memory must not have peaked."""
    kernel, daemon = start("small"), Path(f"/proc/{host.daemon.pid}")
    kernel.run("x = 41")

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", (daemon / "status").read_text())[1]) * 1024

    (daemon / "clear_refs").write_text("5")
    before = peak()
    yield kernel
    assert kernel.value("x + 1") == 42
    assert peak() - before < 64 * MIB


@pytest.mark.slow("qemu", "firecracker")
def test_a_client_that_stops_reading_holds_up_nobody_for_long(start, neighbour):
    kernel = start("small")
    info = kernel.manager.get_connection_info()
    with zmq.Context.instance().socket(zmq.SUB) as stuck:
        stuck.rcvhwm = 1
        stuck.subscribe(b"")
        stuck.connect(f"ipc://{info['ip']}-{info['iopub_port']}")
        assert stuck.poll(PATIENCE * 1000)

        flood = kernel.submit("for _ in range(100): print('x' * 10**6, end='', flush=True)")

        assert neighbour.value("x") == 41
        assert len(kernel.finish(flood).stdout) == 10**8


@pytest.mark.slow("firecracker")
def test_endless_output_harms_only_its_kernel(start, neighbour):
    kernel = start("small")

    kernel.submit("while True: print('x' * 10_000, flush=True)")

    for _ in range(5):
        kernel.wait_for_output("x")
        assert neighbour.value("x") == 41


@pytest.mark.vm
def test_malformed_frames_end_only_their_vm(start, neighbour):
    result = start("small").attempt(ON_THE_LINK)

    assert result.error == "KernelDied"
    assert "broke the link's protocol" in result.reply["content"]["evalue"]


@pytest.mark.vm
def test_a_console_flood_reaches_neither_the_log_nor_a_neighbour(host, start, neighbour):
    start("small").run(CONSOLE_FLOOD)

    assert neighbour.value("x") == 41
    assert "y\n" * 2 not in host.paths.log.read_text()


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_fork_bomb_harms_only_its_kernel_and_a_restart_ends_it(start, neighbour):
    kernel = start("small")
    kernel.submit(FORK_BOMB)
    kernel.wait_for_output("spreading")

    assert neighbour.value("x") == 41
    kernel.manager.restart_kernel(now=True)

    assert kernel.value("int(open('/sys/fs/cgroup/kernel/pids.current').read())") < 50
