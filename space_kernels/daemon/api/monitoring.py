"""What an admin sees of a system daemon: the audit log, metrics and the health route."""

import datetime
import json
import logging
import logging.handlers
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from tornado import web

from space_kernels.config.system import STDOUT
from space_kernels.daemon.kernel.lifecycle import State
from space_kernels.errors import SpaceKernelsError

if TYPE_CHECKING:
    from space_kernels.daemon.daemon import Host

AUDIT_FORMAT = 1
# Only these arguments are logged: the others hold keys, secrets and environments.
_AUDITED = ("kernel", "profile", "name", "snapshot", "count", "rule", "allow", "number", "lasting")
_UNAUDITED = {"status", "list", "describe", "snapshots", "egress_decisions", "kernelspecs", "watch"}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Oversight(Collector):
    def __init__(self, host: "Host") -> None:
        self._host = host
        target = host.config().system.audit_log or host.paths.state / "audit.log"
        try:
            self._audit: logging.Handler = (
                logging.StreamHandler(sys.stdout)
                if target == STDOUT
                else logging.handlers.WatchedFileHandler(target)  # follows a rotation
            )
        except OSError as error:
            raise SpaceKernelsError(
                f"Cannot write the audit log {target}: {error.strerror}.",
                "Make its folder, or change system.audit_log.",
            ) from error
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self._calls = prometheus.Histogram(
            "space_kernels_call_seconds",
            "Calls to the daemon, and how long they took.",
            ["call", "outcome"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._events = prometheus.Counter(
            "space_kernels_events", "What has happened to kernels.", ["action"], registry=registry
        )

    def _write(self, **entry: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"format": AUDIT_FORMAT, "time": now, **entry})
        self._audit.handle(logging.makeLogRecord({"msg": line}))

    def called(
        self, name: str, arguments: dict[str, Any], outcome: str, seconds: float, **who: Any
    ) -> None:
        self._calls.labels(name, outcome).observe(seconds)
        if name not in _UNAUDITED or outcome == "refused":
            given = {key: arguments[key] for key in _AUDITED if key in arguments}
            given = {key: v[:300] if isinstance(v, str) else v for key, v in given.items()}
            self._write(**who, call=name, **given, outcome=outcome)

    def happened(self, user: str | None, kernel: str, action: str) -> None:
        self._events.labels(action).inc()
        if action != "checkpointed":  # one a minute would drown the rest
            self._write(user=user, kernel=kernel, event=action)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """No label names a user, since the route asks for no login."""
        kernels = list(self._host.kernels())
        counts = Counter(kernel.state for kernel in kernels)
        by_state = GaugeMetricFamily("space_kernels_kernels", "Kernels.", labels=["state"])
        for state in State:
            by_state.add_metric([state], counts[state])
        pooled = GaugeMetricFamily("space_kernels_pooled", "VMs that wait.", labels=["profile"])
        for name, pool in self._host.pools.items():
            pooled.add_metric([name], len(pool.ready))
        held = sum(kernel.record.blueprint.profile.memory for kernel in kernels if kernel.resident)
        yield from (
            by_state,
            pooled,
            GaugeMetricFamily("space_kernels_busy", "Busy kernels.", sum(k.busy for k in kernels)),
            GaugeMetricFamily("space_kernels_memory_bytes", "Memory given to kernels.", held),
            GaugeMetricFamily(
                "space_kernels_memory_limit_bytes", "The most.", self._host.memory_limit()
            ),
        )

    def application(self) -> web.Application:
        host, registry = self._host, self._registry

        class Health(web.RequestHandler):
            def get(self) -> None:
                problems = host.problems()
                self.set_status(503 if problems else 200)
                self.write({"healthy": not problems, "problems": problems})

        class Metrics(web.RequestHandler):
            def get(self) -> None:
                self.set_header("Content-Type", prometheus.CONTENT_TYPE_LATEST)
                self.write(prometheus.generate_latest(registry))

        routes: Any = [("/health", Health), ("/metrics", Metrics)]
        return web.Application(routes, log_function=lambda handler: None)

    def close(self) -> None:
        self._audit.close()
