"""Jupyter's own checks of the messaging protocol."""

import jupyter_kernel_test
import pytest

from tests.support.notebook import PATIENCE

pytestmark = pytest.mark.slow("qemu", "firecracker")


@pytest.fixture(scope="module", autouse=True)
def patient(host, tmp_path_factory):
    host.client.call("prepare", profile="python")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jupyter_kernel_test, "TIMEOUT", PATIENCE)
        patch.chdir(tmp_path_factory.mktemp("conformance"))
        yield


class TestProtocol(jupyter_kernel_test.KernelTests):
    kernel_name = "space-python"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello, world')", "def f(x):\n  return x*2\n\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError('oops')"
    code_execute_result = ({"code": "6*7", "result": "42"},)
    code_display_data = (
        {"code": "from IPython.display import *; display(HTML('<b>a</b>'))", "mime": "text/html"},
    )
    code_history_pattern = "6?7*"
    supported_history_operations = ("tail", "search")  # IPython itself fails the check of "range"
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


class TestWelcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name = "space-python"
    support_iopub_welcome = True
