"""Whatever a guest answers about commands and files, the caller gets a result or a known error."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import strategies as st

from space_kernels import SpaceKernelsError
from space_kernels.protocol.calls import Worked
from space_kernels.sdk import commands
from space_kernels.sdk.files import AsyncFiles
from tests.fuzz.inputs import altered, fuzzed
from tests.fuzz.test_wire import JSON

FAULTS = {"errno": 0, "path": "a", "lost": False, "error": ""}
ENDED = {"offset": 0, "pieces": [[1, 2], [2, 1]], "exit_code": 0, "timed_out": False, **FAULTS}


def entry(path, mode, link=None):
    return {"path": path, "mode": mode, "size": 3, "modified": 1.5, "is_dir": False, "link": link}


LISTING = [entry("/a/b", 0o100644), entry("/a/c", 0o120777, "b"), entry("/a/d", 0o100644)]
DOWNLOAD = [{"entries": [entry("/a", 0o40755)]}, {"entries": LISTING, "more": False}, FAULTS, {}]


class Guest:
    """Stands for the daemon, which passes answers on as they are."""

    id = "kernel"

    def __init__(self, answers):
        self._answers = iter(answers)

    async def work(self, call, data):
        answer = next(self._answers, None)
        answer = answer if isinstance(answer, dict) else {"lost": True}
        return Worked(answer, 3, []), b"a\xffc"


@fuzzed(altered([ENDED], JSON))
def test_a_spoilt_answer_about_a_command_is_refused_or_gives_text(answers):
    with contextlib.suppress(SpaceKernelsError, OSError):
        process = commands.Process(Guest(answers), "true")
        done = asyncio.run(commands.run(process, b"", 9, None))
        assert len(done.stdout + done.stderr) == 3 and -256 < done.exit_code < 256


@fuzzed(altered(DOWNLOAD, JSON | st.sampled_from(["../out", "/a/../../out", "/", 0o40755])))
def test_a_spoilt_download_stays_within_its_target(answers):
    guest = Guest(answers)
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(SpaceKernelsError, OSError):
            asyncio.run(AsyncFiles(lambda: guest).download("/a", target := Path(folder, "in")))

        assert os.listdir(folder) in ([], ["in"])
        assert all(
            Path(os.path.realpath(each)).is_relative_to(target) for each in target.rglob("*")
        )


@pytest.mark.parametrize(
    "spoilt", [entry("/a/\ud800", 0o100644), entry("/a/c", 0o120777, "\udd00")]
)
def test_a_name_that_no_file_can_have_is_refused(spoilt, tmp_path):
    guest = Guest([DOWNLOAD[0], {"entries": [spoilt]}])

    with pytest.raises(SpaceKernelsError):
        asyncio.run(AsyncFiles(lambda: guest).download("/a", tmp_path / "in"))
