"""A system daemon's log of who did what."""

import datetime
import json
import logging
import logging.handlers
import sys
from pathlib import Path
from typing import Any

from space_kernels.config.system import STDOUT
from space_kernels.errors import SpaceKernelsError

AUDIT_FORMAT = 1
# Only these arguments are logged: the others hold keys, secrets and environments.
_AUDITED = ["kernel", "profile", "name", "snapshot", "count", "rule", "allow", "number", "lasting"]
_AUDITED += ["folder", "write"]
_UNAUDITED = {"status", "list", "describe", "snapshots", "egress_decisions", "kernelspecs", "watch"}
_UNAUDITED |= {"folders", "dial", "secret_uses", "point", "timeline", "was_busy", "ended_snapshots"}
_UNAUDITED |= {"changes", "runs", "output", "output_saved"}


class Audit:
    def __init__(self, target: Path | str) -> None:
        try:
            self._handler: logging.Handler = (
                logging.StreamHandler(sys.stdout)
                if target == STDOUT
                else logging.handlers.WatchedFileHandler(target)  # follows a rotation
            )
        except OSError as error:
            raise SpaceKernelsError(
                f"Cannot write the audit log {target}: {error.strerror}.",
                "Make its folder, or change system.audit_log.",
            ) from error

    def _write(self, **entry: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"format": AUDIT_FORMAT, "time": now, **entry})
        try:
            self._handler.handle(logging.makeLogRecord({"msg": line}))
        except OSError as error:  # which must not cut a kernel's change of state short
            logging.error("The audit log lacks %s: %s", line, error)

    def called(self, name: str, call: object, outcome: str, **who: Any) -> None:
        # Of a command or a transfer, only that one began.
        is_piece = name == "work" and not getattr(call, "step", "")
        if not (name in _UNAUDITED or is_piece) or outcome == "refused":
            given = {key: getattr(call, key) for key in _AUDITED if hasattr(call, key)}
            given = {key: v[:300] if isinstance(v, str) else v for key, v in given.items()}
            self._write(**who, call=name, **given, outcome=outcome)

    def happened(self, user: str | None, kernel: str, action: str) -> None:
        if action != "checkpointed":  # one a minute would drown the rest
            self._write(user=user, kernel=kernel, event=action)
