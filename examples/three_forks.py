"""Tries three fixes in three forks of one kernel, and keeps the fork whose fix passes."""

import asyncio

import space_kernels

SETUP = """
readings = [7, 1, 4, 2]  # stands for state that took an hour to make

def median(values):
    return values[len(values) // 2]
"""
TEST = "assert median(readings) == 3 and readings == [7, 1, 4, 2]"
FIXES = {
    "sort in place": """
def median(values):
    values.sort()
    return values[len(values) // 2]
""",
    "take the mean": """
def median(values):
    return sum(values) / len(values)
""",
    "average the middle two": """
def median(values):
    ordered = sorted(values)
    return (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2
""",
}


async def passes(fork: space_kernels.AsyncKernel, name: str) -> bool:
    result = await fork.run(f"{FIXES[name]}\n{TEST}", timeout=60)
    print(f"{name}: {result.error.name if result.error else 'passed'}")
    return not result.error


async def main() -> None:
    # Forks share the workspace, so it is read-only: no fix can spoil another's files.
    async with space_kernels.async_start(workspace="ro") as kernel:
        await kernel.run(SETUP)
        forks = await kernel.fork(len(FIXES))

    verdicts = await asyncio.gather(*map(passes, forks, FIXES))
    kept = forks.pop(verdicts.index(True))
    await asyncio.gather(*(fork.close() for fork in forks))

    async with kept:
        print("kept:", (await kept.run("readings, median(readings)")).text)


asyncio.run(main())
