"""Pydantic AI's own suite for providers."""

import pytest
from pydantic_ai.workspaces import WorkspaceRef
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

import space_kernels
from space_kernels.integrations.pydantic_ai import SpaceBackend

pytestmark = pytest.mark.native
USER = "nobody"  # the suite's test of permissions needs one


@pytest.fixture(scope="module")
def ref(host):
    with space_kernels.start("small", workspace="none") as kernel:
        kernel.exec(f"chown {USER} /root")
        yield WorkspaceRef(provider="space-kernels", id=kernel.id)


class TestSpaceBackend(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, ref):
        return SpaceBackend(ref=ref, user=USER)

    @pytest.fixture
    async def fresh_backend(self, host):
        made = []

        def fresh():
            made.append(SpaceBackend(profile="small", workspace="none"))
            return made[-1]

        yield fresh
        for each in made:
            await each.destroy()

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: SpaceBackend(ref=ref, user=USER)

    @pytest.fixture
    def destroy_environment(self):
        return SpaceBackend.destroy
