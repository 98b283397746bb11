"""The record of what a kernel was allowed and refused, and the notices that its user sees."""

import datetime
import itertools
import logging
import re
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from space_kernels.egress.policy import Verdict
from space_kernels.egress.rules import Rule

OnBlocked = Callable[["Decision"], None]
WARNED, FAILED = "warned", "failed"

_KEPT = 2000
_NOTICE_SECONDS, _NOTICES_AT_MOST = 10, 5


class Remedy(NamedTuple):
    """The rule that would lift a refusal, as it stands for one kernel."""

    rule: str | None
    allowable: bool = False
    holds: bool = False


class Refusal(Exception):
    """Ends a connection. `status` is the answer if the guest is speaking HTTP."""

    def __init__(self, reason: str, remedy: Rule | None = None, status: int = 403) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.status = reason, remedy, status


def require(verdict: Verdict) -> Verdict:
    if not verdict.allowed:
        raise Refusal(verdict.reason, verdict.remedy)
    return verdict


def inert(text: str) -> str:
    """Text from a guest or a server, with nothing that a terminal or a shell would act on."""
    safe = re.sub(r"[^A-Za-z0-9 .,:/_%@+=*\[\]-]", lambda m: f"%{ord(m[0]):02X}", text[:300])
    return safe + "..." if len(text) > 300 else safe


@dataclass(frozen=True)
class Decision:
    time: float
    outcome: str
    what: str
    reason: str
    # The rule that would allow what was refused.
    remedy: str | None = None

    def __str__(self) -> str:
        moment = datetime.datetime.fromtimestamp(self.time, datetime.UTC)
        return f"{moment:%Y-%m-%dT%H:%M:%SZ} {self.outcome:7} {self.what} ({self.reason})"


class Decisions:
    def __init__(self, on_blocked: OnBlocked) -> None:
        self.log = deque[Decision](maxlen=_KEPT)
        self._on_blocked = on_blocked
        self._noticed: dict[str, float] = {}

    def allowed(self, what: str, reason: str) -> None:
        self.log.append(Decision(time.time(), "allowed", inert(what), reason))

    def allowed_since(self, moment: float, host: str) -> bool:
        recent = itertools.takewhile(lambda each: each.time >= moment, reversed(self.log))
        return any(each.outcome == "allowed" and host in each.what for each in recent)

    def refused(self, what: str, refusal: Refusal) -> None:
        outcome = FAILED if refusal.status >= 500 else "blocked"
        remedy = str(refusal.remedy) if refusal.remedy else None
        self._tell(Decision(time.time(), outcome, inert(what), refusal.reason, remedy))

    def warned(self, what: str, reason: str) -> None:
        """It was let through, but is not what its user meant."""
        self._tell(Decision(time.time(), WARNED, inert(what), reason))

    def _tell(self, decision: Decision) -> None:
        self.log.append(decision)
        now, notice = time.monotonic(), f"{decision.what} ({decision.reason})"
        self._noticed = {n: at for n, at in self._noticed.items() if now - at < _NOTICE_SECONDS}
        if notice not in self._noticed and len(self._noticed) < _NOTICES_AT_MOST:
            self._noticed[notice] = now
            try:
                self._on_blocked(decision)
            except Exception:
                logging.getLogger(__name__).exception("A notice of blocked traffic was lost")
