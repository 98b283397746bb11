"""Deep Agents' own suite for providers."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

import space_kernels
from space_kernels.integrations.deepagents import SpaceSandbox

pytestmark = [pytest.mark.native, pytest.mark.anyio]


class TestSpaceSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, host):
        with space_kernels.start("small", workspace="none") as kernel:
            kernel.exec("useradd --create-home agent; chmod 755 /root")
            yield SpaceSandbox(kernel, user="agent")  # the suite's tests of permissions need one
