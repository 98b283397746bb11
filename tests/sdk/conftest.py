import contextlib

import pytest

import space_kernels


@pytest.fixture
def begin(host, tmp_path):
    """Starts kernels in the test's folder, and ends them with the test."""
    with contextlib.ExitStack() as stack:

        def begin(profile="python", **options):
            kernel = space_kernels.start(profile, cwd=tmp_path, **options)
            stack.callback(kernel.stop)
            return kernel

        yield begin


@pytest.fixture
def kernel(begin):
    return begin()


@pytest.fixture(scope="module")
def shared(host, tmp_path_factory):
    """One kernel, for tests that leave it well."""
    with space_kernels.start(cwd=tmp_path_factory.mktemp("shared")) as kernel:
        yield kernel
