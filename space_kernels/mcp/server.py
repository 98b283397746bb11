"""The tools. None of them can widen a kernel's network or its folders."""

import asyncio
import base64
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ContentBlock, TextContent, ToolAnnotations
from nbformat import NotebookNode

from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.mcp.sandboxes import MAIN, Running, Sandboxes, Text
from space_kernels.protocol import calls
from space_kernels.sdk import commands
from space_kernels.sdk.kernel import AsyncKernel
from space_kernels.sdk.limits import Workspace
from space_kernels.sdk.results import Result

P = ParamSpec("P")
T = TypeVar("T")
INSTRUCTIONS = """A Python kernel in a microVM. Variables last between calls. It sees the person's \
current folder, usually as a draft: your writes stay in the kernel until you call apply. Only the \
person can open its network or share more folders, so pass on any notice that says how."""
_WAIT_SECONDS, _LONGEST_WAIT, _PROGRESS_SECONDS = 30.0, 600.0, 5.0
_MOST_IMAGES, _SMALL_IMAGE, _LARGEST_IMAGE = 4, 150_000, 10**6
_LARGEST_FILE = 2**25
_FORMATS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg"}
# It runs in the guest, so that the host parses no image that a guest has made.
_SCALE_DOWN = """import base64, io, sys; from PIL import Image
image, out = Image.open(io.BytesIO(sys.stdin.buffer.read())).convert("RGBA"), io.BytesIO()
image.thumbnail((1024, 1024))
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
image.convert("RGB").save(out, "jpeg")
print(base64.b64encode(out.getvalue()).decode())"""
READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
DESTROYS = ToolAnnotations(read_only_hint=False, destructive_hint=True)


def _format_of(data: bytes) -> str | None:
    return next((name for start, name in _FORMATS.items() if data.startswith(start)), None)


async def _image(kernel: AsyncKernel, data: bytes) -> ContentBlock:
    if len(data) > _SMALL_IMAGE:
        process = commands.Process(
            kernel._remote, ["python3", "-c", _SCALE_DOWN], timeout=60, is_step=False
        )
        done = await commands.run(process, data, 2 * _LARGEST_IMAGE, None)
        with contextlib.suppress(ValueError):
            data = data if done.exit_code else base64.b64decode(done.stdout)
    if len(data) > _LARGEST_IMAGE or not (format := _format_of(data)):
        return TextContent(type="text", text="[An image was left out. Draw it smaller, as a PNG.]")
    return Image(data=data, format=format).to_image_content()


def _explained(tool: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    @functools.wraps(tool)
    async def explained(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return await tool(*arguments, **options)
        except (SpaceKernelsError, OSError, ValueError) as error:
            raise ToolError(Text(str(error)).take()) from None

    return explained


class Tools:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def run_code(
        self, code: str, ctx: Context[Any, Any], kernel: str = MAIN, wait: float = _WAIT_SECONDS
    ) -> CallToolResult:
        """Run Python as a notebook cell, and return its output and plots. Variables last.

        After `wait` seconds it returns "still running" with the output so far. The cell goes on.
        """
        sandbox = await self._sandboxes.idle(kernel)

        async def work(running: Running) -> tuple[str, bool]:
            def keep(output: NotebookNode) -> None:
                shown = Result([output], None, False, None)
                running.text.add(shown.text + "\n" * (output["output_type"] != "stream"))
                running.images = [*running.images, *shown.images][-_MOST_IMAGES:]

            error = (await sandbox.run(code, on_output=keep, max_output=0)).error
            if error and error.name == "KernelDied":
                return f"{error} Call undo to get the kernel back as it was.", True
            return (f"The cell failed with {error.name}.", True) if error else ("", False)

        self._sandboxes.running[kernel] = Running(work, is_cell=True)
        return await self.wait(ctx, kernel, wait)

    async def run_command(
        self, command: str, ctx: Context[Any, Any], kernel: str = MAIN, wait: float = _WAIT_SECONDS
    ) -> CallToolResult:
        """Run a shell command in the kernel's VM, with no input. It waits as run_code does."""
        sandbox = await self._sandboxes.idle(kernel)

        async def work(running: Running) -> tuple[str, bool]:
            done = await sandbox.exec(
                command, on_output=lambda _, text: running.text.add(text), max_output=0
            )
            return "\n".join((*done.notices, f"Exit code {done.exit_code}.")), bool(done.exit_code)

        self._sandboxes.running[kernel] = Running(work, is_cell=False)
        return await self.wait(ctx, kernel, wait)

    async def wait(
        self, ctx: Context[Any, Any], kernel: str = MAIN, wait: float = _WAIT_SECONDS
    ) -> CallToolResult:
        """Wait up to `wait` seconds more for a cell or command, and return its new output."""
        if not (running := self._sandboxes.running.get(kernel)):
            raise NotFound(f"Nothing is running in kernel {kernel!r}.", "Call run_code.")
        began, task = time.monotonic(), running.task
        while not task.done() and (left := began + min(wait, _LONGEST_WAIT) - time.monotonic()) > 0:
            if not (await asyncio.wait([task], timeout=min(left, _PROGRESS_SECONDS)))[0]:
                await ctx.report_progress(time.monotonic() - began, message="Still running")
        ending, has_failed = "Still running. Call wait for more, or interrupt.", False
        if task.done():
            self._sandboxes.running.pop(kernel, None)
            try:
                ending, has_failed = ("Interrupted.", False) if task.cancelled() else task.result()
            except (SpaceKernelsError, OSError) as error:
                ending, has_failed = str(error), True
        text = "\n".join(filter(None, (running.text.take().rstrip("\n"), Text(ending).take())))
        content: list[ContentBlock] = [
            TextContent(type="text", text=text or "Done, with no output.")
        ]
        images, running.images = running.images, []
        content += [await _image(await self._sandboxes.get(kernel), each) for each in images]
        return CallToolResult(content=content, is_error=has_failed)

    async def interrupt(self, ctx: Context[Any, Any], kernel: str = MAIN) -> CallToolResult:
        """Stop the cell or command that is still running. Variables are kept."""
        if running := self._sandboxes.running.get(kernel):
            if running.is_cell:
                await (await self._sandboxes.get(kernel)).interrupt()
            else:
                running.task.cancel()
        return await self.wait(ctx, kernel)

    async def read_file(
        self, path: str, kernel: str = MAIN, first_line: int = 1, lines: int = 400
    ) -> CallToolResult:
        """Read some lines of a text file, or look at a PNG or JPEG, as the kernel sees it."""
        sandbox = await self._sandboxes.get(kernel)
        data = await sandbox.files.read(path, max_size=_LARGEST_FILE)
        if _format_of(data):
            return CallToolResult(content=[await _image(sandbox, data)])
        every, start = data.splitlines(keepends=True), max(first_line, 1) - 1
        text = Text(b"".join(every[start : start + lines]).decode(errors="replace")).take()
        text += f"\n[It has {len(every):,} lines.]" if start + lines < len(every) else ""
        return CallToolResult(content=[TextContent(type="text", text=text)])

    async def write_file(self, path: str, content: str, kernel: str = MAIN) -> str:
        """Make or replace a text file in the kernel, with the folders above it."""
        await (await self._sandboxes.get(kernel)).files.write(path, content)
        return "Written."

    async def list_files(self, path: str = ".", kernel: str = MAIN) -> str:
        """List a folder, with each file's size in bytes."""
        found = await (await self._sandboxes.get(kernel)).files.list(path)
        rows = (f"{each.name}/" if each.is_dir else f"{each.name}\t{each.size}" for each in found)
        return Text("\n".join(rows)).take() or "It is empty."

    async def _forget_running(self, kernel: str) -> None:
        if running := self._sandboxes.running.pop(kernel, None):
            await asyncio.gather(running.task, return_exceptions=True)

    async def undo(self, kernel: str = MAIN, checkpoint: str | None = None) -> str:
        """Take back the last cell, command or write: variables, processes and files. Repeatable.

        It also brings back a kernel that has died. With `checkpoint`, it goes back to that.
        """
        sandbox = await self._sandboxes.get(kernel)
        call = calls.Rewind(sandbox.id, checkpoint) if checkpoint else calls.Undo(sandbox.id)
        done = await sandbox._remote.ask(call)
        await self._forget_running(kernel)
        return Text(
            "\n".join((*(f"Undone: {each.line}" for each in done.cells), *done.warnings))
        ).take()

    async def checkpoint(self, name: str, kernel: str = MAIN) -> str:
        """Save the kernel under a name, for undo or fork to return to."""
        await (await self._sandboxes.get(kernel)).checkpoint(name)
        return f"Saved as {name!r}."

    async def fork(self, source: str = MAIN, checkpoint: str | None = None) -> str:
        """Copy a kernel, with its variables and its draft, to try something apart from it.

        Give the copy's name as `kernel` to the other tools. `source` is a kernel's name or, if the
        person has allowed that, the path of their running notebook, which the copy cannot harm.
        """
        return f"The copy is kernel {await self._sandboxes.fork(source, checkpoint)!r}."

    async def close(self, kernel: str) -> str:
        """End a kernel that is no longer needed. A new "main" starts at its next use."""
        await self._sandboxes.get(kernel)
        await self._sandboxes.close(kernel)
        return "Closed."

    async def changes(self, kernel: str = MAIN) -> str:
        """List how the kernel's draft differs from the person's folder, with diffs."""
        found = await (await self._sandboxes.get(kernel)).changes()
        rows = [
            f"{e.kind} {e.path}{' (the person has changed it since)' * e.conflict}" for e in found
        ]
        return (
            Text("\n".join((*rows, *(each.diff for each in found if each.diff)))).take() or "None."
        )

    async def apply(self, kernel: str = MAIN, paths: list[str] | None = None) -> str:
        """Write the draft, or just these paths, to the person's folder. Undo cannot reverse it."""
        sandbox = await self._sandboxes.get(kernel)
        applied = await sandbox._remote.ask(calls.Apply(sandbox.id, paths or []))
        if refusal := applied.refusal():
            raise refusal
        lines = (*(f"Applied: {each}" for each in applied.paths), applied.warning() or "")
        return Text("\n".join(lines).strip()).take() or "There was nothing to apply."


def build(profile: str, workspace: Workspace | None, may_fork_notebooks: bool) -> MCPServer[None]:
    sandboxes = Sandboxes(profile, workspace, may_fork_notebooks)

    @contextlib.asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.shield(sandboxes.close_all())

    server = MCPServer(
        "space-kernels", instructions=INSTRUCTIONS, lifespan=lifespan, log_level="WARNING"
    )
    tools, hints = (
        Tools(sandboxes),
        dict.fromkeys(("read_file", "list_files", "changes", "wait"), READS),
    )
    # Only with "rw" do these reach the person's own files.
    acts = ToolAnnotations(read_only_hint=False, destructive_hint=workspace == "rw")
    for name in (each for each in vars(Tools) if not each.startswith("_")):
        annotations = DESTROYS if name == "apply" else hints.get(name, acts)
        server.tool(annotations=annotations, structured_output=False)(
            _explained(getattr(tools, name))
        )
    return server


def serve(profile: str, workspace: Workspace | None, may_fork_notebooks: bool) -> None:
    build(profile, workspace, may_fork_notebooks).run("stdio")
