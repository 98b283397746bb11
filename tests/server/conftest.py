import contextlib

import pytest

from tests.server.support import stop_kernels_of
from tests.support.server import Server


@pytest.fixture
def serve(host, tmp_path):
    """Starts servers on the test's folder, and ends them and their kernels with the test."""
    with contextlib.ExitStack() as stack:
        stack.callback(stop_kernels_of, host, tmp_path)

        def serve(config="", root=tmp_path, env=None, **options):
            return stack.enter_context(Server(host.env | (env or {}), root, config, **options))

        yield serve


@pytest.fixture
def server(serve):
    return serve()
