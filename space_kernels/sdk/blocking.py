"""The blocking twin of the asynchronous interface. Each call runs on an event loop of its own."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, Generic, ParamSpec, Self, TypeVar

from space_kernels.sdk.commands import AsyncJob
from space_kernels.sdk.files import AsyncFiles
from space_kernels.sdk.kernel import AsyncKernel, Snapshot, async_attach, async_start
from space_kernels.sdk.listing import KernelInfo, async_kernels
from space_kernels.sdk.managers import BorrowingManager

P = ParamSpec("P")
T = TypeVar("T")
Twin = TypeVar("Twin")


def _loop_is_running() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _wait_for(work: Awaitable[T]) -> T:
    """Ctrl-C cancels the work, and lets it tidy up."""
    loop = asyncio.new_event_loop()
    task = asyncio.ensure_future(work, loop=loop)

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(asyncio.wait_for(task, None))  # it takes only a coroutine

    if not _loop_is_running():
        return run()
    with ThreadPoolExecutor(1, "space-kernels") as thread:  # a thread can run only one loop
        try:
            return thread.submit(run).result()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the loop has ended by itself
                loop.call_soon_threadsafe(task.cancel)
            raise


class _Blocking(Generic[Twin]):
    def __init__(self, twin: Twin) -> None:
        self._twin = twin


def _method(
    method: Callable[Concatenate[Twin, P], Awaitable[T]],
) -> Callable[Concatenate[_Blocking[Twin], P], T]:
    @functools.wraps(method)
    def blocking(self: _Blocking[Twin], /, *arguments: P.args, **options: P.kwargs) -> T:
        return _wait_for(method(self._twin, *arguments, **options))

    return blocking


class Job(_Blocking[AsyncJob]):
    """A command that runs on by itself, until its kernel ends or is restarted."""

    wait = _method(AsyncJob.wait)
    kill = _method(AsyncJob.kill)


def _giving_job(
    method: Callable[Concatenate[AsyncKernel, P], Awaitable[AsyncJob]],
) -> Callable[Concatenate["Kernel", P], Job]:
    @functools.wraps(method)
    def blocking(self: "Kernel", /, *arguments: P.args, **options: P.kwargs) -> Job:
        return Job(_wait_for(method(self._twin, *arguments, **options)))

    return blocking


class Files(_Blocking[AsyncFiles]):
    """A kernel's files. Failures are Python's own OSErrors."""

    read = _method(AsyncFiles.read)
    write = _method(AsyncFiles.write)
    stat = _method(AsyncFiles.stat)
    list = _method(AsyncFiles.list)
    mkdir = _method(AsyncFiles.mkdir)
    remove = _method(AsyncFiles.remove)
    upload = _method(AsyncFiles.upload)
    download = _method(AsyncFiles.download)


class Kernel(_Blocking[AsyncKernel]):
    """Made by `start`, `attach` and `fork`."""

    def __init__(self, twin: AsyncKernel) -> None:
        super().__init__(twin)
        self.files = Files(twin.files)

    def __repr__(self) -> str:
        return f"<Kernel {self.id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    @property
    def id(self) -> str:
        """What `attach` and the command line know the kernel by."""
        return self._twin.id

    run = _method(AsyncKernel.run)
    exec = _method(AsyncKernel.exec)
    spawn = _giving_job(AsyncKernel.spawn)
    restart = _method(AsyncKernel.restart)
    usage = _method(AsyncKernel.usage)
    forward = _method(AsyncKernel.forward)
    allow = _method(AsyncKernel.allow)
    deny = _method(AsyncKernel.deny)
    blocked = _method(AsyncKernel.blocked)
    interrupt = _method(AsyncKernel.interrupt)
    state = _method(AsyncKernel.state)
    pause = _method(AsyncKernel.pause)
    suspend = _method(AsyncKernel.suspend)
    resume = _method(AsyncKernel.resume)
    share = _method(AsyncKernel.share)
    checkpoint = _method(AsyncKernel.checkpoint)
    snapshots = _method(AsyncKernel.snapshots)
    rollback = _method(AsyncKernel.rollback)
    forget = _method(AsyncKernel.forget)
    undo = _method(AsyncKernel.undo)
    redo = _method(AsyncKernel.redo)
    changes = _method(AsyncKernel.changes)
    apply = _method(AsyncKernel.apply)
    detach = _method(AsyncKernel.detach)
    close = _method(AsyncKernel.close)
    stop = _method(AsyncKernel.stop)

    def fork(
        self,
        count: int = 1,
        *,
        snapshot: Snapshot | str | None = None,
        lasting: bool = False,
        draft: bool = False,
    ) -> "list[Kernel]":
        """Independent copies, as of now or of `snapshot`. See `AsyncKernel.fork`."""
        twins = _wait_for(self._twin.fork(count, snapshot=snapshot, lasting=lasting, draft=draft))
        return [Kernel(twin) for twin in twins]

    def manager(self) -> BorrowingManager:
        """A kernel manager for nbclient's `km`. The kernel and its state outlast the notebook."""
        return self._twin.manager()


def _opener(function: Callable[P, Awaitable[AsyncKernel]]) -> Callable[P, Kernel]:
    @functools.wraps(function, assigned=["__doc__"])
    def blocking(*arguments: P.args, **options: P.kwargs) -> Kernel:
        return Kernel(_wait_for(function(*arguments, **options)))

    blocking.__name__ = blocking.__qualname__ = function.__name__.removeprefix("async_")
    return blocking


def kernels() -> list[KernelInfo]:
    """All of your kernels, oldest first. It wakes none."""
    return _wait_for(async_kernels())


start = _opener(async_start)
attach = _opener(async_attach)
