"""What the launcher changes in ipykernel."""

import pytest

LATE_FLUSH = """
import pathlib, sys, threading
def flush(output=sys.stdout.pub_thread.thread):
    if threading.current_thread().name == 'Control':
        output.join(0.5)
        pathlib.Path('served').write_text(str(output.is_alive()))
sys.stdout.flush = flush
"""


@pytest.mark.lanes("process")
def test_output_is_served_until_a_shutdown_request_has_been_flushed(host, start, tmp_path):
    """Or that flush would wait for ever, and the kernel would never exit."""
    notebook = start("small", cwd=str(tmp_path))
    notebook.run(LATE_FLUSH)

    notebook.manager.request_shutdown()
    notebook.manager.finish_shutdown(waittime=60)

    assert (tmp_path / "served").read_text() == "True"
