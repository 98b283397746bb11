"""A profile's secrets: where each comes from, where it may go, and what the guest holds instead."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from space_kernels.base import values
from space_kernels.egress.places import HEADER, PLACES
from space_kernels.egress.policy import Destination
from space_kernels.egress.rules import EVERYWHERE, PACKAGE_INDEX, Rule, read_rule
from space_kernels.errors import SpaceKernelsError

PLACEHOLDER_START = "space-secret-"
AWS_KEY, _AWS_KEY_ID, _AWS_TOKEN = "SECRET_ACCESS_KEY", "ACCESS_KEY_ID", "SESSION_TOKEN"


@dataclass(frozen=True)
class Secret:
    """With no `env`, `file` or `command`, the value is in the encrypted store."""

    name: str
    hosts: tuple[Rule, ...]
    folder: Path
    setting: str  # where the config has it
    env: str | None = None
    file: Path | None = None
    command: tuple[str, ...] | None = field(default=None, repr=False)
    cache: float = 0
    places: tuple[str, ...] = (HEADER,)
    sign: str | None = None

    @property
    def key_id_name(self) -> str:
        """The variable that AWS's clients read beside this one."""
        return self._beside(_AWS_KEY_ID)

    @property
    def aws_names(self) -> tuple[str, ...]:
        return (self.name, self.key_id_name, self._beside(_AWS_TOKEN)) if self.sign else ()

    def _beside(self, end: str) -> str:
        return self.name.replace(AWS_KEY, end) if AWS_KEY in self.name else f"{self.name}_{end}"

    def belongs_to(self, to: Destination) -> bool:
        return any(rule.covers_port(to.port) and rule.covers(to.host) for rule in self.hosts)


def placeholder(name: str) -> str:
    """Depends on the name alone, so that it holds through snapshots and rotations."""
    return PLACEHOLDER_START + hashlib.sha256(name.encode()).hexdigest()[:32]


def placeholders(secrets: Sequence[Secret]) -> dict[str, str]:
    """A guest's variables. A client signs nothing unless it has a key id too."""
    names = [each.name for each in secrets] + [each.key_id_name for each in secrets if each.sign]
    return {name: placeholder(name) for name in names}


def read_secrets(value: object, place: str, base: Path) -> tuple[Secret, ...]:
    """Reads a profile's `secrets` table. Files and commands start from the folder `base`."""
    return tuple(
        _secret(values.variable_name(name, f"A name in {place}"), item, place, base)
        for name, item in values.table(value, place).items()
    )


def _secret(name: str, value: object, parent: str, base: Path) -> Secret:
    place = f"{parent}.{name}"
    example = f'Write {name} = {{ hosts = ["api.example.org"] }}'
    if not isinstance(value, dict):
        # This is probably the secret itself, so it is not shown.
        raise SpaceKernelsError(
            f"{place} is not a table.", f"{example}, and run: space-kernels secret set {name}"
        )
    readers: dict[str, values.Reader] = {
        "hosts": values.list_of(_host),
        "env": values.variable_name,
        "file": lambda item, at: base / os.path.expanduser(values.text(item, at)),
        "command": _command,
        "cache": values.duration(can_be_off=True),
        "places": values.list_of(values.choice(*PLACES)),
        "sign": values.choice("aws"),
    }
    given = values.fields(value, place, readers)
    if not given.get("hosts"):
        raise SpaceKernelsError(f"{place} names no hosts.", f"{example}.")
    if len(given.keys() & {"env", "file", "command"}) > 1:
        raise SpaceKernelsError(f"{place} has several sources.", "Keep one of env, file, command.")
    if given.get("places") == ():
        raise values.wrong([], f"{place}.places", 'at least one place, as in ["query"]')
    if "sign" in given:
        if "places" in given:
            raise SpaceKernelsError(f"{place} signs, so it is never sent.", "Remove its places.")
        if name.endswith((_AWS_KEY_ID, _AWS_TOKEN)):
            raise SpaceKernelsError(
                f"{place} is not the key that signs.", f"Give sign only to AWS_{AWS_KEY}."
            )
        given["places"] = ()
    return Secret(name, folder=base, setting=place, **given)


def _host(value: object, place: str) -> Rule:
    rule = read_rule(value, place)
    if rule.host in (EVERYWHERE, PACKAGE_INDEX) or not isinstance(rule.host, str):
        raise values.wrong(value, place, "the name of a host that may see the secret")
    if rule.limits_requests or rule.pass_through:
        raise values.wrong(value, place, "only a name and ports; limit requests in `allow`")
    return rule


def _command(value: object, place: str) -> tuple[str, ...]:
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        words = None
    if not isinstance(words, list) or not words or not all(isinstance(w, str) for w in words):
        raise SpaceKernelsError(
            f"{place} is not a command.", 'Write it as "pass show api", with balanced quotes.'
        )
    return tuple(words)
