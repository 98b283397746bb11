"""Fixtures for tests that need a real S3 server."""

import secrets

import pytest

from space_kernels.snapshots.settings import S3
from tests.support.seaweed import BUCKET, CREDENTIALS, Seaweed


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def place(seaweed, monkeypatch):
    """Gives each host its own gate to one new part of the bucket."""
    for name, value in (CREDENTIALS | {"NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    prefix = secrets.token_hex(4)

    def place(lease=60):
        gate = seaweed.gate()
        return gate, S3(BUCKET, prefix, gate.endpoint, "us-east-1", lease)

    return place
