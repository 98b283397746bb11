import pytest

from tests.support.system import running_system


@pytest.fixture(scope="module")
def system(request):
    with running_system(request.config.getoption("lane")) as system:
        yield system
        assert "Traceback" not in system.paths.log.read_text(), system.paths.log.read_text()


@pytest.fixture
def ada(system):
    yield system.user("daemon")
    system.stop_kernels()


@pytest.fixture
def bob(system, ada):
    return system.user("bin")
