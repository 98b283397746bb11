"""The JSON of the REST API, as openapi.yaml describes it."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec


class Request(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Checkpoint(Request):
    name: str | None = None


class Rollback(Request):
    snapshot: str


class Fork(Request):
    snapshot: str | None = None
    path: str | None = None


class RuleChange(Request):
    allow: str | None = None
    deny: str | None = None

    def __post_init__(self) -> None:
        if (self.allow is None) == (self.deny is None):
            raise ValueError("Expected either `allow` or `deny`")


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def kernel(described: Mapping[str, Any]) -> dict[str, Any]:
    return {key: described[key] for key in ("id", "profile", "state", "vmm", "emulated", "busy")}


def snapshot(summary: Mapping[str, Any]) -> dict[str, Any]:
    created = _time(summary["created"])
    return {
        "id": summary["id"],
        "name": summary["name"],
        "created": created,
        "size": summary["stored"],
    }


def blocked(decisions: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What is still blocked, newest first, and each once."""
    found: dict[str, dict[str, Any]] = {}
    for each in sorted(decisions, key=lambda decision: decision["time"]):
        if each["outcome"] == "blocked" and not each["allowed_now"]:
            count = found.pop(each["what"], {}).get("count", 0) + 1
            details = {key: each[key] for key in ("what", "reason", "rule", "allowable")}
            found[each["what"]] = {"time": _time(each["time"]), **details, "count": count}
    return list(reversed(found.values()))
