"""A system daemon's metrics and its health route."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from tornado import web

from space_kernels.daemon.daemon import Daemon
from space_kernels.protocol.calls import State

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Monitoring(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self.calls = prometheus.Histogram(
            "space_kernels_call_seconds",
            "Calls to the daemon, and how long they took.",
            ["call", "outcome"],
            buckets=_SECONDS,
            registry=registry,
        )
        events = prometheus.Counter(
            "space_kernels_events", "What has happened to kernels.", ["action"], registry=registry
        )
        daemon.observers.append(lambda user, kernel, action: events.labels(action).inc())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """No label names a user, since the route asks for no login."""
        kernels = list(self._daemon.kernels())
        counts = Counter(kernel.state.public for kernel in kernels)
        by_state = GaugeMetricFamily("space_kernels_kernels", "Kernels.", labels=["state"])
        for state in get_args(State):
            by_state.add_metric([state], counts[state])
        pooled = GaugeMetricFamily("space_kernels_pooled", "VMs that wait.", labels=["profile"])
        for name, pool in self._daemon.pools.by_profile.items():
            pooled.add_metric([name], len(pool.ready))
        held = sum(kernel.record.spec.profile.memory for kernel in kernels if kernel.resident)
        limit = self._daemon.memory.limit()
        yield from (
            by_state,
            pooled,
            GaugeMetricFamily("space_kernels_busy", "Busy kernels.", sum(k.busy for k in kernels)),
            GaugeMetricFamily("space_kernels_memory_bytes", "Memory given to kernels.", held),
            GaugeMetricFamily("space_kernels_memory_limit_bytes", "The most.", limit),
        )

    def application(self) -> web.Application:
        daemon, registry = self._daemon, self._registry

        class Health(web.RequestHandler):
            def get(self) -> None:
                problems = daemon.problems()
                self.set_status(503 if problems else 200)
                self.write({"healthy": not problems, "problems": problems})

        class Metrics(web.RequestHandler):
            def get(self) -> None:
                self.set_header("Content-Type", prometheus.CONTENT_TYPE_LATEST)
                self.write(prometheus.generate_latest(registry))

        routes: Any = [("/health", Health), ("/metrics", Metrics)]
        return web.Application(routes, log_function=lambda handler: None)
