"""An event loop on a virtual clock, in which several processes run and any of them can be killed.

Sockets and files are real. Threads are not: their work runs on the loop, a random moment later.
Together with a seed, that makes each run repeat itself.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import random
import selectors
import socket
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

from tornado.ioloop import IOLoop

_PROCESS = contextvars.ContextVar("process", default=None)
jobs_under_way = []  # so it is true within what would be a thread
_TURN_SECONDS = 1e-5
_EPOCH = 1_800_000_000


def current_process():
    return _PROCESS.get()


class SimulatedProcess:
    """All that runs in its context: tasks, timers and readers."""

    def __init__(self):
        self.is_alive, self.signal_handlers = True, {}
        self.sockets, self.files = weakref.WeakSet(), {}
        self._context = contextvars.copy_context()
        self._context.run(_PROCESS.set, self)
        self._loop = asyncio.get_running_loop()
        self._frozen = []

    def run(self, work):
        return self._loop.create_task(work, context=self._context.copy())

    def send_signal(self, number):
        self._loop.call_soon(self.signal_handlers[number], context=self._context.copy())

    def kill(self):
        """None of its code runs again, not even a `finally`."""
        self.is_alive = False
        self._frozen = [asyncio.all_tasks(), *self._loop._scheduled, *self._loop._ready]
        for each in sorted((s for s in self.sockets if s.fileno() >= 0), key=socket.socket.fileno):
            self._frozen.append(IOLoop.current().handlers.get(each.fileno()))
            IOLoop.current().remove_handler(each.fileno())
            self._loop.remove_reader(each)
            self._loop.remove_writer(each)
            each.close()

    def leftovers(self):
        """What it still has. Any of these would pile up in a process that went on."""
        timers = [each for each in self._loop._scheduled if not each.cancelled()]
        # A thread's job cannot be cancelled, and ends by itself. A task that awaits it counts.
        timers = [each for each in timers if each._callback is not _settle]
        tasks = set(self._loop.tasks[self])
        return [
            *(each for each in tasks - {asyncio.current_task()} if not each.done()),
            *(each for each in timers if each._context.get(_PROCESS) is self),
            *(each for each in self.sockets if each.fileno() >= 0),
            *(path for fd, (path, inode) in self.files.items() if _inode(fd) == inode),
        ]


def _inode(fd):
    with contextlib.suppress(OSError):
        return os.fstat(fd)[1:3]


class _Selector(selectors.DefaultSelector):
    now, turns = 1000.0, 0

    def select(self, timeout=None):
        ready = super().select(0)
        assert ready or timeout is not None, "Every task waits, and nothing will wake one."
        self.now += _TURN_SECONDS + (0 if ready else timeout)
        self.turns += 1
        return ready


class SimulatedLoop(asyncio.SelectorEventLoop):
    """It patches the standard library for good, so it needs a real process of its own."""

    def __init__(self, seed):
        super().__init__(_Selector())
        self.random, self.tasks = random.Random(seed), {}
        self.before_callback = lambda process: None
        self.before_job = lambda job: None  # it may raise, or give the seconds that the job takes
        self._patch_clocks()
        self._patch_processes()
        random.seed(seed)
        os.urandom = random._urandom = random.Random(seed).randbytes
        os.fsync = lambda fd: None
        ThreadPoolExecutor.submit = lambda pool, *call: _settle(Future(), *call)

    @property
    def turns(self):
        return self._selector.turns

    def time(self):
        return self._selector.now

    def _patch_clocks(self):
        def wall_clock():
            self._selector.now += 1e-6  # no two snapshots are taken at one instant
            return _EPOCH + self.time()

        time.time, time.monotonic = wall_clock, self.time
        time.time_ns = lambda: int(wall_clock() * 1e9)
        time.clock_gettime = lambda clock: self.time()
        time.thread_time = time.sleep = lambda *_: 0

    def _patch_processes(self):
        run, make_socket = asyncio.Handle._run, socket.socket.__init__

        def run_if_alive(handle):
            process = handle._context.get(_PROCESS)
            if process and process.is_alive:
                self.before_callback(process)
            if process and not process.is_alive:
                process._frozen.append(handle)
            elif not handle.cancelled():
                run(handle)

        def make_own_socket(new, *arguments, **options):
            make_socket(new, *arguments, **options)
            if process := current_process():
                process.sockets.add(new)

        def noting(open_file):
            def open_own_file(path, *arguments, **options):
                fd = open_file(path, *arguments, **options)
                if process := current_process():
                    process.files[fd] = path, _inode(fd)
                return fd

            return open_own_file

        asyncio.Handle._run, socket.socket.__init__ = run_if_alive, make_own_socket
        os.open, os.memfd_create = noting(os.open), noting(os.memfd_create)

    def create_task(self, work, *, context=None, **options):
        task = super().create_task(work, context=context, **options)
        process = context.get(_PROCESS) if context else current_process()
        self.tasks.setdefault(process, weakref.WeakSet()).add(task)
        return task

    def add_signal_handler(self, number, callback):
        current_process().signal_handlers[number] = callback

    def run_in_executor(self, executor, function, *arguments):
        future = Future()
        future.set_running_or_notify_cancel()  # as in a thread, nothing can call it back
        job = function
        while isinstance(job, functools.partial):  # asyncio.to_thread wraps it in `Context.run`
            job = job.args[0] if job.func.__name__ == "run" else job.func
        try:
            seconds = self.before_job(job) or self.random.uniform(0, 0.003)
        except Exception as error:
            future.set_exception(error)
        else:
            when = self.time() + seconds
            if executor and executor._max_workers == 1:
                when = executor.last = max(when, getattr(executor, "last", 0) + 1e-6)
            self.call_at(when, _settle, future, function, *arguments)
        return asyncio.wrap_future(future)


def _settle(future, function, *arguments):
    jobs_under_way.append(function)
    try:
        settle = functools.partial(future.set_result, function(*arguments))
    except Exception as error:
        settle = functools.partial(future.set_exception, error)
    jobs_under_way.pop()
    settle()
    return future
