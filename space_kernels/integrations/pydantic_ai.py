"""A kernel as a Pydantic AI workspace: `Workspace(SpaceBackend())`."""

import asyncio
import contextlib
import math
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

import space_kernels

__all__ = ["SpaceBackend"]
_PROVIDER = "space-kernels"
_MOST_OUTPUT = 10_000_000


def _entry(info: space_kernels.FileInfo) -> FileEntry:
    size = None if info.is_dir or info.link else info.size
    return FileEntry(name=info.name, path=info.path, is_dir=info.is_dir, size=size)


class SpaceBackend:
    """Its first use starts a lasting kernel with the arguments of `start`, or attaches to `ref`.

    The kernel suspends once this process has gone, and ends only with `destroy`.
    """

    def __init__(
        self, *, ref: WorkspaceRef | None = None, user: str | None = None, **start: Any
    ) -> None:
        self._ref, self._user, self._start = ref, user, start
        self._opening: asyncio.Future[space_kernels.AsyncKernel] | None = None
        self._working_dir = ""

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def _open(self) -> space_kernels.AsyncKernel:
        if self._ref:
            return await space_kernels.async_attach(self._ref.id)
        kernel = await space_kernels.async_start(**self._start, lasting=True)
        self._ref = WorkspaceRef(provider=_PROVIDER, id=kernel.id)
        return kernel

    @contextlib.asynccontextmanager
    async def _kernel(self) -> AsyncIterator[space_kernels.AsyncKernel]:
        opening = self._opening
        if not opening or (opening.done() and (opening.cancelled() or opening.exception())):
            opening = self._opening = asyncio.ensure_future(self._open())
        try:
            yield opening.result() if opening.done() else await asyncio.shield(opening)
        except space_kernels.SpaceKernelsError as error:
            living = {each.id for each in await space_kernels.async_kernels()}
            if self._ref and self._ref.id not in living:
                raise WorkspaceUnavailableError(str(error)) from error
            raise

    async def destroy(self) -> None:
        """End the kernel."""
        if self._ref or self._opening:
            with contextlib.suppress(WorkspaceUnavailableError):
                async with self._kernel() as kernel:
                    await kernel.stop()

    async def working_dir(self) -> str:
        if not self._working_dir:
            self._working_dir = (await self.run("pwd -P", shell=True)).stdout.removesuffix("\n")
        return self._working_dir

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("A str needs shell=True, and a list of arguments shell=False.")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("A timeout is a positive number of seconds.")
        async with self._kernel() as kernel:
            done = await kernel.exec(
                command, env=env, user=self._user, timeout=timeout, max_output=_MOST_OUTPUT
            )
        printed = {"stdout": done.stdout, "stderr": done.stderr}
        if done.timed_out:
            raise WorkspaceTimeoutError(f"The command was ended after {timeout} s.", **printed)
        if done.truncated:
            text = "The command printed too much."
            raise WorkspaceOutputLimitError(text, limit=_MOST_OUTPUT, **printed)
        return CommandResult(exit_code=done.exit_code, **printed)

    async def read_bytes(self, path: str) -> bytes:
        async with self._kernel() as kernel:
            return await kernel.files.read(path, user=self._user)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._kernel() as kernel:
            await kernel.files.write(path, data, user=self._user)

    async def stat(self, path: str) -> FileEntry:
        async with self._kernel() as kernel:
            return _entry(await kernel.files.stat(path, user=self._user))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        async with self._kernel() as kernel:
            return [*map(_entry, await kernel.files.list(path, user=self._user))]

    async def make_dir(self, path: str) -> None:
        async with self._kernel() as kernel:
            await kernel.files.mkdir(path, user=self._user)

    async def remove(self, path: str) -> None:
        if f"{await self.working_dir()}/".startswith(posixpath.join(posixpath.normpath(path), "")):
            raise ValueError(f"{path} holds the working directory.")
        async with self._kernel() as kernel:
            await kernel.files.remove(path, user=self._user)

    async def realpath(self, path: str) -> str:
        return (await self.run(["realpath", "-m", "--", path])).stdout.removesuffix("\n")

    async def exists(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bool(await self.stat(path))
        return False
