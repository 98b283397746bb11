"""Seeded runs in which users, an admin and faults all act on the real daemon at once.

For more of them: SPACE_TEST_SEEDS=0:1000 pytest tests/daemon/test_random_runs.py
"""

import asyncio
import contextlib
import errno
import os
import signal

import pytest

from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.protocol import calls
from tests.simulation import checks
from tests.simulation.notebook import LAUNCH
from tests.simulation.world import ON_S3, PROFILE, Injected, simulated

SEEDS = range(*map(int, os.environ.get("SPACE_TEST_SEEDS", "0:24").split(":")))
GOOD = [
    f'{PROFILE}pool = 1\ncheckpoint_every = "20s"\nidle_suspend = "60s"\n',
    f'{PROFILE}pool = 0\ncheckpoint_every = "off"\nidle_suspend = "off"\n',
]
BAD = [f'{PROFILE}memroy = "2g"\n', "[profiles"]
ERRORS = [OSError(errno.ENOSPC, "injected"), Injected("injected"), TimeoutError("injected")]
USERS, STEPS, MOST_KERNELS = 3, 25, 8


class Run:
    def __init__(self, world, hosts, header):
        self.world, self.hosts, self.header = world, hosts, header
        self.random, self.history = world.random, checks.History(world)
        self.trouble = []  # spans in which a host could not hand over
        self.tasks = asyncio.TaskGroup()

    def log(self, *what):
        print(f"{self.world.loop.time():.3f}", *what)

    def beside(self, work):
        self.tasks.create_task(work)

    async def pause(self):
        await asyncio.sleep(
            self.random.choice([0, 0.002, 0.01, 0.05, 1, 30]) * self.random.random()
        )

    async def answer(self, what, work):
        """A call's result, or its error. It must not hang, nor meet anything unforeseen."""
        self.log(*what)
        try:
            async with asyncio.timeout(3600):
                result = await work
        except SpaceKernelsError as error:
            result = error
        self.log(*what, "->", str(result)[:200] if isinstance(result, Exception) else "done")
        checks.check_runs_once(self.world)
        return result

    # Faults, and the admin.

    def fail_now_and_then(self, step):
        if step != "rmtree" and self.random.random() < self.failure_rate:
            self.log("failing", step)
            raise self.random.choice(ERRORS).with_traceback(None)
        return 5 if self.random.random() < 0.01 else None

    def strike_now_and_then(self, daemon):
        if self.random.random() < self.failure_rate / 100:
            self.random.choice([self.crash, lambda: self.restart_daemon(daemon.host, "kill")])()

    def crash(self):
        if machines := self.world.vmm.machines:
            machine, only_its_kernel = self.random.choice(machines), self.random.random() < 0.5
            self.log("crashing", machine.pid, machine.guest.session, only_its_kernel)
            self.history.crash(machine, only_its_kernel=only_its_kernel)

    def restart_daemon(self, host, how):
        async def restart():
            if how == "terminate":
                await self.answer([host.name, how], host.terminate_daemon())
            elif how == "stop" and await self.answer([host.name, how], host.ask(calls.Shutdown())):
                return
            await asyncio.shield(ended)
            while not host.daemon:
                await self.pause()
                if not host.daemon:
                    self.log(host.name, "starts")
                    await host.start_daemon()
            self.history.end(span)

        ended, span = host.ended, checks.Span(self.world.loop.time())
        self.trouble.append(span)
        if how == "kill":
            self.log(host.name, how)
            host.kill_daemon()
        self.beside(restart())

    async def outage(self, host):
        self.trouble.append(span := checks.Span(self.world.loop.time()))
        self.log(host.name, "is cut off")
        host.is_cut_off = True
        await asyncio.sleep(self.random.choice([1, 22, 100]))
        self.log(host.name, "is back")
        host.is_cut_off = False
        self.history.end(span)

    async def admin(self):
        while True:
            await asyncio.sleep(self.random.expovariate(1 / 15))
            host = self.random.choice(self.hosts)
            match self.random.choice(
                ["edit", "edit", "kill", "terminate", "stop", "drain", "crash", "outage"]
            ):
                case "edit":
                    host.configure(self.header + (text := self.random.choice(GOOD + BAD)))
                    self.log(host.name, "config", text in GOOD)
                case "drain":
                    self.beside(self.answer([host.name, "drain"], host.ask(calls.Drain())))
                case "crash":
                    self.crash()
                case "outage":
                    self.beside(self.outage(host))
                case how:
                    self.restart_daemon(host, how)


class User:
    """Works with one kernel at a time, from a notebook and from a terminal beside it."""

    def __init__(self, run):
        self.run, self.random, self.history = run, run.random, run.history
        self.notebook, self.lasting, self.points = None, False, []

    async def work(self):
        steps = [self.cell] * 6 + [self.command] * 4 + [self.checkpoint, self.roll_back] * 2
        steps += [self.restart, self.fork, self.move, self.move, self.stop]
        for _ in range(STEPS):
            await self.run.pause()
            if not self.notebook or self.notebook.is_gone:
                await self.start()
            elif self.notebook.exit_code is not None:
                await self.random.choice([self.restart, self.roll_back])()
            else:
                await self.random.choice(steps)()

    async def ask(self, call, *arguments, **options):
        what = [self.notebook.id, call.__name__]
        return await self.run.answer(what, self.notebook.ask(call, *arguments, **options))

    async def ask_to_lose(self, call, *arguments):
        span = self.history.begin(self.history.asked, self.notebook.id)
        result = await self.ask(call, *arguments)
        self.history.end(span)
        return result

    @property
    def last_done(self):
        return next((c for c in self.notebook.answered[::-1] if c.reply["status"] == "ok"), None)

    async def start(self):
        notebook, self.lasting = self.random.choice(self.run.hosts).notebook(), self.coin()
        what = [notebook.id, "start", self.lasting]
        opened = await self.run.answer(what, notebook.start(lasting=self.lasting))
        self.notebook, self.points = notebook if opened is notebook else None, []

    def coin(self):
        return self.random.random() < 0.6

    async def cell(self):
        cell = self.notebook.run(self.random.choice([0, 0, 0, 0.01, 2, 90]))
        self.run.log(self.notebook.id, "runs", cell.word)
        if self.coin():
            await self.wait_for(cell)

    async def wait_for(self, cell):
        with contextlib.suppress(TimeoutError):  # it may have been paused or suspended
            await asyncio.wait_for(cell.ended.wait(), 100)
        self.run.log(self.notebook.id, cell.word, "->", cell.replies, cell.notices)
        return bool(cell.replies) and cell.reply["status"] == "ok"

    async def command(self):
        simple = [[calls.Suspend], [calls.Pause], [calls.Resume], [calls.Checkpoint]]
        call, *arguments = self.random.choice([*simple, [calls.Signal, signal.SIGINT, False]])
        what = [self.notebook.id, call.__name__]
        self.run.beside(self.run.answer(what, self.notebook.ask(call, *arguments)))

    async def checkpoint(self):
        last, name = self.last_done, f"point{len(self.points)}"
        if isinstance(saved := await self.ask(calls.Checkpoint, name), calls.Checkpointed):
            now = self.run.world.loop.time()
            is_current = last and self.is_undisturbed_since(last)
            self.points.append((saved.id, last if is_current else None, now))
            self.history.saved += [(now, last)] if is_current else []

    def is_undisturbed_since(self, cell):
        history, kernel = self.history, self.notebook.id
        spans = [*history.asked.get(kernel, ()), *history.cut_off.get(kernel, ())]
        return cell.reply["by"] not in history.crashed and all(s.ended < cell.sent for s in spans)

    async def roll_back(self):
        if not self.points:
            return await self.restart()
        snapshot, last, taken = self.random.choice(self.points)
        undone = {c.word for c in self.notebook.answered if c.sent > taken}
        if isinstance(await self.ask_to_lose(calls.Rollback, snapshot), str):
            await self.check_is_at(last, undone)
        return None

    async def check_is_at(self, last, undone):
        if await self.wait_for(cell := self.notebook.run()) and self.is_undisturbed_since(cell):
            assert not undone & {*cell.words, *cell.reply["disk"]}
            if last and last.reply["by"] not in self.history.crashed:
                assert last.word in cell.words and last.word in cell.reply["disk"]

    async def restart(self):
        if isinstance(await self.ask_to_lose(calls.Restart, LAUNCH), calls.Launched):
            self.notebook.exit_code = None

    async def fork(self):
        if len(self.run.world.vmm.machines) > MOST_KERNELS:
            return
        last = self.last_done
        self.history.forked.add(self.notebook.id)
        forks = await self.ask(calls.Fork, count=self.random.randint(1, 2))
        is_current = last and self.is_undisturbed_since(last)
        if isinstance(forks, list) and await self.open(self.notebook.host, forks[0]):
            self.lasting, self.points = True, []
            await self.check_is_at(last if is_current else None, set())

    async def open(self, host, kernel):
        notebook = host.notebook(kernel)
        what = [kernel, "attach", host.name]
        if (opened := await self.run.answer(what, notebook.attach())) is notebook:
            self.notebook = notebook
        else:
            self.run.world.notebooks.remove(notebook)
        return opened is notebook

    async def move(self):
        """Closes the notebook, and opens it again on any host."""
        if not self.lasting:
            return
        old, host = self.notebook, self.random.choice(self.run.hosts)
        old.close()
        self.notebook, began = None, self.run.world.loop.time()
        self.run.log(old.id, "is closed")
        await self.run.pause()
        if host is not old.host:
            span = self.history.begin(self.history.cut_off, old.id)
        await self.open(host, old.id) or await self.open(old.host, old.id)
        if host is not old.host:
            # The new host may take it only at its next cell.
            while self.notebook and not self.notebook.is_gone:
                if await self.wait_for(self.notebook.run()) or self.notebook.exit_code is not None:
                    break
                await asyncio.sleep(60)
                if self.run.world.loop.time() > began + 600:
                    return
            self.history.end(span)
            if self.run.failure_rate == 0 and all(s.ended < began - 60 for s in self.run.trouble):
                self.history.cut_off[old.id].remove(span)

    async def stop(self):
        if not isinstance(result := await self.ask_to_lose(calls.Stop), SpaceKernelsError):
            assert isinstance(await self.ask(calls.Describe), SpaceKernelsError)
        if not result or isinstance(result, NotFound):
            self.notebook.close()
            self.notebook = None


@pytest.mark.parametrize("seed", SEEDS)
@simulated
async def test_each_request_gets_one_answer_no_work_is_lost_in_silence_and_nothing_leaks(
    world, seed
):
    header = ON_S3 if seed % 2 else ""
    hosts = [await world.host(header + GOOD[0], name) for name in ("ab" if header else "a")]
    run = Run(world, hosts, header)
    run.failure_rate = world.random.choice([0, 0.01, 0.05])
    world.before_step = run.fail_now_and_then
    world.loop.before_callback = run.strike_now_and_then
    async with run.tasks:
        admin = run.tasks.create_task(run.admin())
        await asyncio.gather(*(User(run).work() for _ in range(USERS)))
        admin.cancel()
        run.failure_rate = 0
        for host in hosts:
            host.configure(header + GOOD[1])

    await asyncio.sleep(checks.SETTLING_SECONDS)
    for host in hosts:
        await checks.check_states(host)
    still_open = [each for each in world.notebooks if each.is_open]
    last_cells = [each.run() for each in still_open]  # which wake those that were suspended
    await asyncio.sleep(checks.SETTLING_SECONDS)
    for notebook, cell in zip(still_open, last_cells, strict=True):
        if notebook.exit_code is None and not notebook.is_gone:
            assert [each["status"] for each in cell.replies] == ["ok"], (notebook.id, cell)
    for kernel in {each.id for each in world.notebooks}:
        notebooks = [each for each in world.notebooks if each.id == kernel]
        for notebook in notebooks:
            checks.check_answers(notebook)
        run.history.check(notebooks)
    await checks.check_nothing_leaks(world, hosts, run.history.forked if header else ())
