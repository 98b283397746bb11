"""`space-kernels mcp`, driven by the official client."""

import base64
import contextlib
import io
import sys

import pytest
from mcp import Client, StdioServerParameters
from PIL import Image

import space_kernels
from space_kernels.mcp.sandboxes import MOST_TEXT
from tests.support.events import poll_until
from tests.support.server import Server

pytestmark = [pytest.mark.native, pytest.mark.anyio]
WAITING = "print('so far', flush=True)\nimport time\nwhile True: time.sleep(0.05)"
NOISE = """
import os, io
from PIL import Image
Image.frombytes("L", (1400, 200), os.urandom(280_000))
"""


@contextlib.asynccontextmanager
async def serving(host, folder, *flags):
    arguments = ["-m", "space_kernels", "mcp", "--profile", "small", *flags]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=host.env, cwd=folder)
    async with Client(server) as client:
        unused = {each.name for each in (await client.list_tools()).tools}

        async def call(tool, fails=False, **arguments):
            unused.discard(tool)
            call.result = result = await client.call_tool(tool, arguments)
            assert result.is_error == fails, result
            return getattr(result.content[0], "text", None)

        async def run(code, **arguments):
            return await call("run_code", code=code, wait=600, **arguments)

        call.client, call.unused, call.run = client, unused, run
        yield call


async def test_every_tool_does_its_job_on_a_draft(host, tmp_path):
    (file := tmp_path / "a.txt").write_text("one\n")
    before = space_kernels.kernels()
    async with serving(host, tmp_path) as call:
        tools = {each.name: each for each in (await call.client.list_tools()).tools}
        assert [name for name, it in tools.items() if it.annotations.destructive_hint] == ["apply"]
        assert tools["run_code"].input_schema["required"] == ["code"]
        assert not tools["undo"].input_schema.get("required")

        assert await call.run("x = 41; x + 1") == "42"
        assert "ZeroDivisionError" in await call.run("x = 0; 1 / 0", fails=True)
        assert await call("undo") == "Undone: x = 0; 1 / 0"
        assert "undo" in await call.run("import os; os._exit(1)", fails=True)
        await call("undo")
        await call("write_file", path="a.txt", content="two\n")
        await call("checkpoint", name="written")
        command = {"command": "cat a.txt; rm a.txt; exit 2", "wait": 600}
        assert await call("run_command", fails=True, **command) == "two\nExit code 2."
        assert "No such file" in await call("read_file", fails=True, path="a.txt")
        await call("undo", checkpoint="written")
        assert await call("list_files") == "a.txt\t4"

        assert "fork-1" in await call("fork")
        assert await call.run("open('a.txt', 'a').write(str(x))", kernel="fork-1") == "2"
        assert await call("read_file", path="a.txt", kernel="fork-1") == "two\n41"
        await call("undo", kernel="fork-1")
        assert await call("read_file", path="a.txt", kernel="fork-1") == "two\n"
        await call("close", kernel="fork-1")
        assert "main" in await call("changes", fails=True, kernel="fork-1")
        assert "--allow-notebooks" in await call("fork", fails=True, source="a.ipynb")

        assert "-one\n+two" in await call("changes")
        assert file.read_text() == "one\n"
        assert await call("apply") == "Applied: a.txt"
        assert file.read_text() == "two\n"

        told = await call("run_code", code=WAITING, wait=0)
        while "so far" not in told:
            told = await call("wait", wait=0.1)
        assert "Still running" in told
        assert "wait, or interrupt" in await call.run("x", fails=True)
        assert "KeyboardInterrupt" in await call("interrupt", fails=True)

        flood = await call.run("print('first', 'a' * 10**6, 'last')")
        assert flood.startswith("first") and flood.endswith("last") and len(flood) < MOST_TEXT + 99
        await call.run(NOISE)
        image = Image.open(io.BytesIO(base64.b64decode(call.result.content[1].data)))
        assert (image.format, image.width) == ("JPEG", 1024)
        assert not call.unused

    poll_until(lambda: len(space_kernels.kernels()) == len(before))


async def test_a_fork_of_the_persons_notebook_has_its_variables_and_harms_nothing(host, tmp_path):
    (file := tmp_path / "data.csv").write_text("an hour's work")
    with Server(host.env, tmp_path) as server:
        page = server.open("a.ipynb", "space-small")
        page.finish(page.submit("df = [1, 2]"))
        poll_until(lambda: any(each.notebook for each in space_kernels.kernels()))

        async with serving(host, tmp_path, "--allow-notebooks") as call:
            assert str(tmp_path / "a.ipynb") in await call("fork", fails=True, source="b.ipynb")
            await call("fork", source="a.ipynb")
            harm = "import os; os.remove('data.csv'); df.pop()"
            assert await call.run(harm, kernel="fork-1") == "2"
            assert "deleted data.csv" in await call("changes", kernel="fork-1")

        assert file.read_text() == "an hour's work"
        with space_kernels.attach("a.ipynb") as theirs:
            assert theirs.run("df").text == "[1, 2]"
            theirs.stop()
