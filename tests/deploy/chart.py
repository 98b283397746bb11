"""Renders the chart with a real Helm."""

import json
import subprocess

import yaml

from tests.support.cache import REPOSITORY
from tests.support.tools import tool

CHART = REPOSITORY / "deploy/chart"
REQUIRED = ("image.repository=space-kernels", "config.snapshots.store=s3://kernels/hub")
HUB_VALUES = REPOSITORY / "deploy/zero-to-jupyterhub.yaml"


def helm_template(*settings, values=None):
    command = [tool("helm"), "template", "space-kernels", CHART, "--namespace=hub", "--values=-"]
    command += [f"--set={setting}" for setting in settings]
    given = json.dumps(values or {}, ensure_ascii=False)
    return subprocess.run(command, input=given, capture_output=True, text=True, check=False)


def render(*settings, values=None):
    """The manifests, by kind."""
    done = helm_template(*REQUIRED, *settings, values=values)
    assert done.returncode == 0, done.stderr
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(done.stdout)}


def singleuser():
    return yaml.safe_load(HUB_VALUES.read_text())["singleuser"]
