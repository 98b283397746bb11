"""Deep Agents' own suite for providers."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

import space_kernels
from space_kernels.integrations.deepagents import SpaceSandbox

pytestmark = [pytest.mark.native, pytest.mark.anyio]

# These methods are those of Deep Agents' own BaseSandbox, whose contract has changed since.
ABSOLUTE = "glob gives absolute paths, and the suite expects relative ones"
OUTDATED = {
    "test_write_existing_file_fails": "write replaces a file",
    "test_glob_with_directories": "glob never matches a directory",
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
}


@pytest.fixture(autouse=True)
def outdated(request):
    if reason := OUTDATED.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


@pytest.fixture(scope="module")
def backend(host):
    with space_kernels.start("small", workspace="none") as kernel:
        kernel.exec("chown nobody /root")
        yield SpaceSandbox(kernel, user="nobody")  # the suite's tests of permissions need one


class TestSpaceSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, backend):
        return backend


def test_glob_and_write_keep_todays_contract(backend):
    for name, text in (("a.txt", "old"), ("a.txt", "new"), ("b.py", ""), ("c.txt/d", "")):
        assert not backend.write(f"/tmp/today/{name}", text).error

    assert [each["path"] for each in backend.glob("*.txt", "/tmp/today").matches] == [
        "/tmp/today/a.txt"
    ]
    assert backend.execute("cat /tmp/today/a.txt").output == "new"
