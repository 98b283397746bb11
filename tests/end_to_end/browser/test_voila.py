"""Real Voila, read with headless Chromium and as plain HTTP."""

import contextlib
import re
import shutil
import subprocess
import sys
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

from space_kernels.config.kernelspecs import PROVISIONER
from tests.end_to_end.browser.lab import LOOPBACK_ONLY, PATIENCE_MS
from tests.support.cli import write_notebook
from tests.support.notebook import PATIENCE

REQUEST = (
    "import os; names = 'QUERY_STRING', 'SERVER_NAME', 'HTTP_HOSTS_OWN', 'VOILA_HOSTS_OWN'; "
    "print('seen:', *map(os.getenv, names))"
)
WIDGETS = (
    "import ipywidgets; button = ipywidgets.Button(description='Ask'); "
    "button.on_click(lambda _: setattr(button, 'description', os.environ['VOILA_REQUEST_URL'])); "
    "button"
)


@contextlib.contextmanager
def running_voila(env, notebook):
    command = [sys.executable, "-m", "voila", notebook, "--no-browser", "--Voila.ip=127.0.0.1"]
    command += ["--token=sesame"]  # it finds a free port itself
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as voila:
        try:
            addresses = (re.search(r"http://[\w.]+:(\d+)/", line) for line in voila.stderr)
            yield f"http://127.0.0.1:{next(filter(None, addresses))[1]}/"
        finally:
            voila.terminate()
            print(voila.stderr.read())


@pytest.mark.native
def test_a_dashboard_sees_its_request_but_not_the_token_and_its_widgets_work(host, tmp_path):
    notebook = write_notebook(tmp_path / "app.ipynb", REQUEST, WIDGETS, kernel="space-python")
    env = host.env | {"HTTP_HOSTS_OWN": "1", "VOILA_HOSTS_OWN": "1"}
    expect.set_options(timeout=PATIENCE_MS)

    with running_voila(env, notebook) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=LOOPBACK_ONLY
        )
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"{url}?token=sesame&a=1")

        expect(page.get_by_text("seen:")).to_have_text("seen: a=1 127.0.0.1 None None")
        page.get_by_role("button", name="Ask").click()
        expect(page.get_by_role("button", name=f"{url}?a=1", exact=True)).to_be_visible()
        browser.close()

    assert host.leftovers() == []


@pytest.mark.lanes("process", "qemu")  # the KVM test host has no Voila
@pytest.mark.slow("qemu")
def test_a_notebook_that_names_a_host_kernel_can_be_given_a_vm_and_its_query(host, tmp_path):
    notebook = write_notebook(tmp_path / "app.ipynb", REQUEST, kernel="python3")
    env = host.env | {"HTTP_HOSTS_OWN": "1", "JUPYTER_DEFAULT_PROVISIONER_NAME": PROVISIONER}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with running_voila(env, notebook) as url:
        with direct.open(f"{url}?a=1&token=sesame", timeout=PATIENCE) as page:
            assert "seen: a=1 127.0.0.1 None None" in page.read().decode()
        assert len(host.client.call("list")) == 1

    assert host.leftovers() == []
