"""The JSON of the REST API, as openapi.yaml describes it."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from space_kernels.egress.secret_store import LONGEST
from space_kernels.protocol.calls import Cell, Description, EgressDecision, Past, Rewound, SecretUse
from space_kernels.snapshots.manifest import Summary


class Request(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Checkpoint(Request):
    name: str | None = None


class Rename(Request):
    name: str


class Rollback(Request):
    snapshot: str
    files: bool = False
    interrupt: bool = False


class Apply(Request):
    paths: list[str] = []


class Saved(Request):
    runs: list[str]


class Fork(Request):
    snapshot: str | None = None
    path: str | None = None
    interrupt: bool = False


class Opening(Request):
    interrupt: bool = False


class RuleChange(Request):
    allow: str | None = None
    deny: str | None = None

    def __post_init__(self) -> None:
        if (self.allow is None) == (self.deny is None):
            raise ValueError("Expected either `allow` or `deny`")


class Share(Request):
    folder: str
    write: bool = False


class Port(Request):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Exec(Request):
    command: str | list[str]
    input: str = ""
    cwd: str | None = None
    env: dict[str, str] = {}
    user: str | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None


class SecretValue(Request):
    value: Annotated[str, msgspec.Meta(max_length=LONGEST)]


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _fields(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def kernel(described: Description) -> dict[str, Any]:
    flags = {name: getattr(described, name) is True for name in ("undo", "draft", "rewound_cell")}
    return _fields(described, "id", "profile", "state", "vmm", "emulated", "busy") | flags


def _cells(cells: Iterable[Cell]) -> list[dict[str, Any]]:
    return [_fields(each, "id", "line", "count") | {"time": _time(each.time)} for each in cells]


def timeline(past: Past) -> dict[str, Any]:
    names = "snapshot", "files", "file_count", "hosts"
    steps = [_fields(each, *names) | {"cells": _cells(each.cells)} for each in past.steps]
    return {"steps": steps, "forgotten": _cells(past.forgotten), "can_redo": past.can_redo}


def rewound(done: Rewound) -> dict[str, Any]:
    others = _fields(done, "files", "left", "warnings")
    return {"undo": done.before, "cells": _cells(done.cells), **others}


def snapshot(taken: Summary) -> dict[str, Any]:
    return _fields(taken, "id", "name") | {"created": _time(taken.created), "size": taken.stored}


def secrets(stored: list[str], uses: list[SecretUse]) -> list[dict[str, Any]]:
    """Those that are stored, and those that a profile is waiting for."""
    return [
        {
            "name": name,
            "stored": name in stored,
            "uses": [_fields(use, "profile", "hosts") for use in uses if use.name == name],
        }
        for name in sorted({*stored, *(use.name for use in uses)})
    ]


def blocked(decisions: Iterable[EgressDecision]) -> list[dict[str, Any]]:
    """What is still blocked, newest first, and each once."""
    found: dict[str, dict[str, Any]] = {}
    for each in sorted(decisions, key=lambda decision: decision.time):
        if each.is_refusal:
            count = found.pop(each.what, {}).get("count", 0) + 1
            details = _fields(each, "what", "reason", "rule", "allowable")
            found[each.what] = {"time": _time(each.time), **details, "count": count}
    return list(reversed(found.values()))
