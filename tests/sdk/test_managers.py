"""nbclient and its kin on our kernel managers, and clients that are ready without a wait."""

import contextlib
from queue import Empty

import nbformat
import papermill
import pytest
from jupyter_client import BlockingKernelClient, KernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

import space_kernels
from space_kernels.client import fast_ready
from tests.support.notebook import PATIENCE

pytestmark = pytest.mark.slow("qemu", "firecracker")

# Only the profile `small` sets it.
MODE = "import os; print(os.environ.get('MODE'))"


def notebook_of(*cells):
    spec = {"name": "python3", "display_name": "On the host", "language": "python"}
    cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec})


def printed(notebook):
    return [output.text for cell in notebook.cells for output in cell.outputs]


@pytest.fixture(autouse=True)
def in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_line_moves_a_notebook_into_a_sandbox_whatever_kernel_it_names(host):
    def note_kernels(**cell):
        seen.extend(each for each in host.client.call("list") if each not in before)

    before, seen = host.client.call("list"), []
    options = {"kernel_name": "python3", "on_cell_executed": note_kernels}
    client = NotebookClient(
        notebook_of("print(1)"), kernel_manager_class=space_kernels.KernelManager, **options
    )

    assert printed(client.execute()) == ["1\n"]
    assert [each["profile"] for each in seen] == ["python"]
    assert host.client.call("list") == before


def test_papermill_takes_a_manager_with_a_profile(host):
    nbformat.write(notebook_of(MODE), "in.ipynb")
    manager = space_kernels.KernelManager.using("small", allow=[])

    done = papermill.execute_notebook("in.ipynb", "out.ipynb", kernel_manager_class=manager)

    assert printed(done) == ["dev\n"]


def test_a_manager_cannot_widen_its_profile_or_lose_a_misspelt_limit(host):
    wide = space_kernels.KernelManager(allow=["a.test"])

    with pytest.raises(space_kernels.NotPermitted):
        NotebookClient(notebook_of("1"), km=wide).start_new_kernel()
    with pytest.raises(TypeError, match="workspce"):
        space_kernels.KernelManager(workspce="ro")


def test_a_kernel_that_is_lent_to_nbclient_keeps_its_state(kernel):
    kernel.run("x = 40")
    for cleanup in (False, True):
        NotebookClient(notebook_of("x += 1"), km=kernel.manager()).execute(cleanup_kc=cleanup)
    options = {"timeout": 1, "interrupt_on_timeout": True, "km": kernel.manager()}
    with pytest.raises(CellExecutionError, match="KeyboardInterrupt"):
        NotebookClient(notebook_of("while True: pass"), **options).execute()

    assert kernel.run("x").text == "42"
    with pytest.raises((CellExecutionError, DeadKernelError)):
        NotebookClient(notebook_of("import os; os._exit(1)"), km=kernel.manager()).execute()
    with pytest.raises(RuntimeError, match="died"):
        NotebookClient(notebook_of("1"), km=kernel.manager()).start_new_kernel_client()


@contextlib.contextmanager
def client_of(manager):
    client = manager.client()
    client.start_channels(hb=False)
    try:
        yield client
    finally:
        client.stop_channels()


def test_a_stock_managers_client_waits_out_no_timeout_and_loses_no_output(notebook, monkeypatch):
    def never_in_vain(get):
        def get_msg(timeout):
            try:
                return get(timeout=timeout)
            except Empty:
                pytest.fail("It waited for a message that never came")

        return get_msg

    monkeypatch.setattr(fast_ready, "_WELCOME_SECONDS", PATIENCE)
    monkeypatch.setattr(fast_ready, "_FIRST_PATIENCE", PATIENCE)
    for number in range(10):
        with client_of(notebook.manager) as client:
            client.iopub_channel.get_msg = never_in_vain(client.iopub_channel.get_msg)
            client.wait_for_ready()
            client.wait_for_ready()
            client.execute(f"print({number})")
            first = [client.get_iopub_msg(timeout=PATIENCE)["content"] for _ in range(3)]

            assert first[0] == {"execution_state": "busy"}
            assert first[2]["text"].startswith(str(number))


def test_a_client_whose_subscription_is_late_asks_again(notebook, monkeypatch):
    def subscribe_after_the_first_reply(reply):
        replies.append(reply)
        if len(replies) == 1:
            notebook.run("pass")  # by its end, the status after that reply has been missed
            client.iopub_channel.socket.subscribe(b"")

    replies = []
    with client_of(notebook.manager) as client:
        client.iopub_channel.socket.unsubscribe(b"")
        monkeypatch.setattr(client, "_handle_kernel_info_reply", subscribe_after_the_first_reply)
        client.wait_for_ready(timeout=PATIENCE)

    assert len(replies) > 1


def test_a_client_class_that_somebody_chose_is_kept():
    class Chosen(BlockingKernelClient):
        pass

    manager = KernelManager(client_factory=Chosen)
    fast_ready.use_fast_ready_clients(manager)

    assert manager.client_factory is Chosen
