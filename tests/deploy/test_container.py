"""The container's entry command, with the chart's config, Secrets, variables and mounts."""

import re

import pytest

from space_kernels.base.units import GIB
from tests.deploy.node import Cluster, Pod
from tests.support.machine import Machine

pytestmark = pytest.mark.native


def test_the_entry_command_passes_the_charts_probes_and_stops_cleanly():
    with Machine() as machine:
        pod = Pod(Cluster(machine), "node-a")
        pod.wait_until_listening()

        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert pod.probe(probe).status_code == 200
        limit = re.search(
            r"^space_kernels_memory_limit_bytes (.*)", pod.probe("livenessProbe").text, re.M
        )
        assert float(limit[1]) == 12 * GIB
        assert pod.terminate() == 0
        assert "Traceback" not in pod.log.read_text()
