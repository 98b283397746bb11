"""Real dashboards in a guest, started as their own manuals say, and used in a real browser."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from space_kernels.images import host_settings
from tests.end_to_end.browser.lab import running_lab
from tests.support import libraries
from tests.support.cache import CACHE
from tests.support.host import SMALL

pytestmark = [pytest.mark.native, pytest.mark.slow]
STREAMLIT = """
import streamlit
streamlit.write("twice " + 2 * streamlit.text_input("Word", "a"))
"""
DASH = """
from dash import Dash, Input, Output, dcc, html
app = Dash()
app.layout = [dcc.Input("a", id="word"), html.P(id="out")]
app.callback(Output("out", "children"), Input("word", "value"))(lambda word: "twice " + 2 * word)
app.run()
"""
QUIETLY = "--server.headless=true --browser.gatherUsageStats=false --global.developmentMode=false"
START = """
import os, socket, subprocess, sys, time
app = subprocess.Popen([sys.executable, *{arguments!r}], env=os.environ | dict(PYTHONPATH={site!r}))
while socket.socket().connect_ex(("127.0.0.1", {port})):
    assert app.poll() is None
    time.sleep(0.5)
"""


@pytest.fixture(scope="module")
def site():
    wanted = Path(__file__).with_name("dashboards.txt")
    folder = CACHE / "dashboards"
    if not (stamp := folder / hashlib.sha256(wanted.read_bytes()).hexdigest()).exists():
        shutil.rmtree(folder, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
        pip += ["--only-binary=:all:", f"--python-version={host_settings.PYTHON}"]
        subprocess.run([*pip, "--target", folder, "--requirement", wanted], check=True)
        # A guest could not write their bytecode.
        writing = "sys.dont_write_bytecode = False; sys.path.insert(0, '.')"
        libraries.on_host(f"{writing}; import dash, streamlit.web.cli", folder)
        stamp.touch()
    return str(folder)


@pytest.fixture(scope="module")
def lab(host, site, tmp_path_factory):
    with host.also(f'[profiles.apps]\n{SMALL}pool = 0\nmounts = ["{site}"]\n'):
        host.client.call("prepare", profile="apps")
        with running_lab(host, tmp_path_factory.mktemp("apps")) as lab:
            yield lab


@pytest.mark.parametrize(
    ("code", "command", "port"),
    [
        (STREAMLIT, f"-m streamlit run app.py --server.address=127.0.0.1 {QUIETLY}", 8501),
        (DASH, "app.py", 8050),
    ],
    ids=["streamlit", "dash"],
)
def test_a_dashboard_works_on_its_own_host_and_under_the_servers(lab, site, code, command, port):
    page, server = lab.page.context.new_page(), lab.server
    (server.root / "app.py").write_text(code)
    kernel = server.open("a.ipynb", "space-apps")
    kernel.run(START.format(arguments=command.split(), site=site, port=port))

    for host in (".localhost:", "127.0.0.1:"):
        page.goto(f"{server.url}space-kernels/ports/{kernel.id}/{port}?token={server.token}")
        frame = page.frame_locator("iframe")
        expect(frame.get_by_text("twice aa")).to_be_visible()
        frame.get_by_role("textbox").fill("xy")
        frame.get_by_role("textbox").press("Tab")
        expect(frame.get_by_text("twice xyxy")).to_be_visible()
        assert host in page.main_frame.child_frames[0].url
        page.route("**/.space-kernels", lambda route: route.abort())  # as on a Hub

    page.close()
    kernel.run("app.kill()")
