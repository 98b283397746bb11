"""The kernels of one MCP client, and the cell or command that each is running."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from space_kernels.errors import BadInput, NotFound, NotPermitted
from space_kernels.sdk.kernel import AsyncKernel, async_attach, async_start
from space_kernels.sdk.limits import Workspace
from space_kernels.sdk.listing import async_kernels

MAIN = "main"
MOST_TEXT = 20_000
_MOST_KERNELS = 8


class Text:
    """Keeps the start and the end of what is added."""

    def __init__(self, text: str = "") -> None:
        self._head, self._tail, self._left_out = "", "", 0
        self.add(text)

    def add(self, text: str) -> None:
        room = MOST_TEXT // 2 - len(self._head)
        self._head, tail = self._head + text[:room], self._tail + text[room:]
        self._tail = tail[-(MOST_TEXT // 2) :]
        self._left_out += len(tail) - len(self._tail)

    def take(self) -> str:
        gap = f"\n[{self._left_out:,} characters left out]\n" if self._left_out else ""
        text, self._head, self._tail, self._left_out = self._head + gap + self._tail, "", "", 0
        return text.encode(errors="replace").decode()


class Running:
    """A cell or a command. `work` gives the line that says how it ended, and whether it failed."""

    def __init__(self, work: Callable[["Running"], Awaitable[tuple[str, bool]]], is_cell: bool):
        self.text, self.is_cell = Text(), is_cell
        self.images: list[bytes] = []
        self.task = asyncio.ensure_future(work(self))


class Sandboxes:
    def __init__(self, profile: str, workspace: Workspace | None, may_fork_notebooks: bool) -> None:
        self._profile, self._workspace = profile, workspace
        self.may_fork_notebooks = may_fork_notebooks
        self._kernels: dict[str, AsyncKernel] = {}
        self.running: dict[str, Running] = {}
        self._lock = asyncio.Lock()

    async def get(self, name: str) -> AsyncKernel:
        async with self._lock:
            if name == MAIN and name not in self._kernels:
                self._kernels[name] = await self._start()
        if name not in self._kernels:
            names = ", ".join(dict.fromkeys((MAIN, *self._kernels)))
            raise NotFound(f"There is no kernel {name!r}.", f"Use one of: {names}.")
        return self._kernels[name]

    async def _start(self) -> AsyncKernel:
        with contextlib.suppress(*() if self._workspace else (NotPermitted,)):
            return await async_start(self._profile, workspace=self._workspace or "draft", undo=True)
        return await async_start(self._profile, undo=True)  # its profile gives less than a draft

    async def idle(self, name: str) -> AsyncKernel:
        kernel = await self.get(name)
        if (running := self.running.get(name)) and not running.task.done():
            raise BadInput(f"Kernel {name!r} is still running.", "Call wait, or interrupt.")
        return kernel

    async def fork(self, source: str, checkpoint: str | None) -> str:
        if len(self._kernels) >= _MOST_KERNELS:
            raise NotPermitted(f"There can be {_MOST_KERNELS} kernels.", "Call close on one.")
        if source.endswith(".ipynb"):
            async with await self._notebook(source) as theirs:
                (fork,) = await theirs.fork(draft=True)
        else:
            (fork,) = await (await self.get(source)).fork(snapshot=checkpoint)
        name = next(n for i in range(1, 99) if (n := f"fork-{i}") not in self._kernels)
        self._kernels[name] = fork
        return name

    async def _notebook(self, path: str) -> AsyncKernel:
        if not self.may_fork_notebooks:
            raise NotPermitted(
                "This server may not fork the person's notebooks.",
                "They can allow that by starting it with --allow-notebooks.",
            )
        notebooks = [each for each in await async_kernels() if each.notebook]
        found = [each for each in notebooks if f"/{each.notebook}".endswith(f"/{path}")]
        if len(found) != 1:
            listed = ", ".join(str(each.notebook) for each in found or notebooks) or "none is open"
            raise NotFound(f"{path!r} does not name one notebook.", f"Choose from: {listed}.")
        return await async_attach(found[0].id)

    async def close(self, name: str) -> None:
        if running := self.running.pop(name, None):
            running.task.cancel()
            await asyncio.gather(running.task, return_exceptions=True)
        if kernel := self._kernels.pop(name, None):
            await kernel.close()

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, [*self._kernels]), return_exceptions=True)
