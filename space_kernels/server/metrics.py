"""The extension's part of the server's /metrics."""

from prometheus_client import Counter, Gauge, Histogram

KERNELS = Gauge("space_kernels_server_kernels", "This server's microVM kernels.", ["state"])
ACTIONS = Counter("space_kernels_server_actions", "What has happened to them.", ["action"])
START_SECONDS = Histogram(
    "space_kernels_server_start_seconds",
    "The time that starting one took.",
    buckets=(0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
