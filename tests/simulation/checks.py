"""What must hold after any run, whatever went wrong in it."""

import asyncio
import contextlib
import gc
import itertools
import math
from dataclasses import dataclass

from space_kernels.daemon.storage.user_storage import AUTOMATIC
from space_kernels.errors import NotFound
from space_kernels.protocol import calls

SETTLING_SECONDS = 400  # longer than the pause between two tries of a save


@dataclass
class Span:
    began: float
    ended: float = math.inf

    def lies_between(self, before, after):
        return self.began <= after.answered and self.ended >= before.sent


class History:
    """The only things that may cost a kernel its memory, and the points that they must respect."""

    def __init__(self, world):
        self._now = world.loop.time
        self.asked = {}  # restarts, rollbacks and shutdowns, by kernel
        self.cut_off = {}  # moves away from a host that could not hand over, by kernel
        self.crashed = {}  # by the session of the process
        self.forked = set()
        self.saved = []  # when a save was acknowledged, and the last cell answered before it began

    def begin(self, kind, key):
        kind.setdefault(key, []).append(span := Span(self._now()))
        return span

    def end(self, span):
        span.ended = self._now()

    def crash(self, machine, *, only_its_kernel):
        # A snapshot holds a dead process too, so a rollback can bring that back at any time.
        self.begin(self.crashed, machine.guest.session)
        machine.crash_kernel() if only_its_kernel else machine.end()

    def check(self, notebooks):
        """`notebooks` are the clients that one kernel has had, in order."""
        kernel = notebooks[0].id
        cells = [c for each in notebooks for c in each.answered if c.reply["status"] == "ok"]
        told = [time for each in notebooks for time in each.told]
        for before, after in itertools.pairwise(cells):

            def happened(kind, key, before=before, after=after):
                return any(span.lies_between(before, after) for span in kind.get(key, ()))

            kept = [*before.words, before.word]
            if after.words[: len(kept)] == kept or happened(self.asked, kernel):
                continue
            lost = f"{kernel} lost {set(kept) - set(after.words)} before {after.word}"
            was_cut_off = happened(self.cut_off, kernel)
            assert was_cut_off or happened(self.crashed, before.reply["by"]), f"{lost}, unharmed"
            assert any(before.sent <= t <= after.answered + 1 for t in told), f"{lost}, in silence"
            for when, cell in self.saved:
                if cell.word in kept and when < before.sent and not was_cut_off:
                    assert cell.word in after.words, f"{lost}, though {cell.word} was saved"
        if (last := notebooks[-1]).is_gone and cells and kernel not in self.asked:
            crashed = cells[-1].reply["by"] in self.crashed
            assert crashed or kernel in self.cut_off, f"{kernel} is gone: {last.why_gone}"


def check_answers(notebook):
    """Each cell has had one reply, unless its client has left or knows that the kernel is gone."""
    for cell in notebook.cells.values():
        assert len(cell.replies) <= 1, cell
        if not (cell.unread or notebook.is_gone or notebook.has_left):
            assert cell.replies and cell.idle, f"{notebook.id} still waits for {cell}"


def check_runs_once(world):
    hosts = {}
    for machine in world.vmm.machines:
        if machine.runs and machine.guest.cell:
            host = hosts.setdefault(machine.guest.session, machine.folder.parent)
            assert host == machine.folder.parent, "A kernel runs cells on two hosts."


async def check_states(host):
    """Each state is true, and each VM is somebody's."""
    listed, pools = await host.listed(), (await host.ask(calls.Status())).pools
    machines = {each.pid: each for each in host.machines}
    for kernel in listed.values():
        machine = machines.pop(kernel.pid, None)
        if kernel.host:  # another
            true = [kernel.state]
        elif not machine:
            true = ["suspended", "exited"]
        elif machine.runs:
            true = ["exited" if machine.guest.words is None else "running"]
        else:  # a guest that was frozen as its kernel died has had no chance to say so
            true = ["paused", "exited"] if machine.guest.words is None else ["paused"]
        assert kernel.state in true, kernel
    pooled = {pid for pool in pools.values() for pid in pool.pids}
    assert machines.keys() <= pooled
    crashed_in_pool = pooled - machines.keys()  # until the next start passes it over
    assert len(list(host.paths.vms.iterdir())) == len(host.machines) + len(crashed_in_pool)


async def check_nothing_leaks(world, hosts, forked=()):
    """Ends every kernel and daemon. In a bucket, what was `forked` from is left to expire."""
    for notebook in world.notebooks:
        notebook.close()
    for host in hosts:
        await asyncio.sleep(1)
        for kernel in await host.listed():
            with contextlib.suppress(NotFound):  # the other host has just stopped it
                await host.ask(calls.Stop(kernel))
    await asyncio.sleep(SETTLING_SECONDS)
    for host in hosts:
        assert await host.listed() == {}
        await check_states(host)
        automatic = [each for each in await host.ask(calls.Snapshots()) if each.name in AUTOMATIC]
        assert [each for each in automatic if each.kernel not in forked] == []
        assert list(host.paths.running.iterdir()) == []
        assert list(host.paths.sockets.iterdir()) == [host.paths.api_socket]
    for host in hosts:
        daemon, kill, left = host.daemon, host.daemon.kill, []

        def note_leftovers(daemon=daemon, kill=kill, left=left):
            gc.collect()
            left += daemon.leftovers()
            kill()

        daemon.kill = note_leftovers
        assert await host.terminate_daemon() is None
        assert not left, repr(left)
    assert world.vmm.machines == []
