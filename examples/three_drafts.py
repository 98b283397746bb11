"""Three forks each edit a draft of a project and run its tests. The one that passes is applied."""

import asyncio
import tempfile
from pathlib import Path

import space_kernels

TESTS = """
import unittest
from stats import median

class Median(unittest.TestCase):
    def test_an_even_count(self):
        self.assertEqual(median([7, 1, 4, 2]), 3)
"""
FIXES = {
    "sort first": "sorted(values)[len(values) // 2]",
    "take the mean": "sum(values) / len(values)",
    "use statistics": "__import__('statistics').median(values)",
}


def source(expression: str) -> str:
    return f"def median(values):\n    return {expression}\n"


async def passes(fork: space_kernels.AsyncKernel, name: str) -> bool:
    await fork.files.write("stats.py", source(FIXES[name]))
    done = await fork.exec("python -B -m unittest", timeout=300)
    print(f"{name}: {'failed' if done.exit_code else 'passed'}")
    return not done.exit_code


async def main(project: Path) -> None:
    (project / "stats.py").write_text(source("values[len(values) // 2]"))
    (project / "test_stats.py").write_text(TESTS)
    async with space_kernels.async_start(cwd=project, workspace="draft") as kernel:
        forks = await kernel.fork(len(FIXES))

    verdicts = await asyncio.gather(*map(passes, forks, FIXES))
    print("applied:", await forks[verdicts.index(True)].apply())
    await asyncio.gather(*(fork.close() for fork in forks))
    print((project / "stats.py").read_text(), end="")


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(Path(folder)))
