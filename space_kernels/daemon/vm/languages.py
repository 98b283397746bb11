"""How to give a clone its own randomness, folder and variables in each kernel's language.

ipykernel has our launcher for this. A language that is in neither place cannot be cloned safely,
so its kernel starts afresh in each restored VM.
"""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from space_kernels.images.library import GuestKernel


@dataclass(frozen=True)
class Language:
    reseed: Callable[[int], str]
    enter: Callable[[str], str]
    export: Callable[[str, str], str]

    def claim(self, cwd: str, env: Mapping[str, str]) -> str:
        return "; ".join([self.enter(cwd), *(self.export(*pair) for pair in env.items())])


def _r_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _bash_text(text: str) -> str:
    # The kernel types into a terminal, so nothing but plain characters may reach it.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + "'"


_LANGUAGES = {
    "r": Language(
        reseed=lambda seed: f"set.seed({seed})",
        enter=lambda cwd: f"setwd({_r_text(cwd)})",
        export=lambda name, value: f"Sys.setenv({_r_text(name)} = {_r_text(value)})",
    ),
    "bash": Language(
        reseed=lambda seed: f"RANDOM={seed}",
        enter=lambda cwd: "cd" if cwd == "~" else f"cd {_bash_text(cwd)}",
        export=lambda name, value: f"export {shlex.quote(name)}={_bash_text(value)}",
    ),
}


def is_ipykernel(kernel: GuestKernel) -> bool:
    return any(word in ("ipykernel_launcher", "ipykernel") for word in kernel.argv[1:]) and (
        "-m" in kernel.argv
    )


def language_of(kernel: GuestKernel) -> Language | None:
    return None if is_ipykernel(kernel) else _LANGUAGES.get(kernel.language.lower())


def can_be_cloned(kernel: GuestKernel) -> bool:
    return is_ipykernel(kernel) or language_of(kernel) is not None


def command(kernel: GuestKernel, cwd: str) -> list[str]:
    argv = list(kernel.argv)
    if is_ipykernel(kernel):
        at = argv.index("-m")
        return [*argv[:at], "{launcher}", *argv[at + 2 :]]
    # The shell changes folder, since the agent would wait on its own file system if it did.
    return [
        "/bin/sh",
        "-c",
        'if [ "$0" = "~" ]; then cd; else cd "$0"; fi && exec "$@"',
        cwd,
        *argv,
    ]
