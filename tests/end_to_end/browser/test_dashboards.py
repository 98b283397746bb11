"""A real dashboard in a guest, started as its own manual says, and used in a real browser."""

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
DASH = """
from dash import Dash, Input, Output, dcc, html
app = Dash()
app.layout = [dcc.Input("a", id="word"), html.P(id="out")]
app.callback(Output("out", "children"), Input("word", "value"))(lambda word: "twice " + 2 * word)
app.run()
"""
START = """
import os, socket, subprocess, sys, time
env, log = os.environ | dict(PYTHONPATH={site!r}), open("app.log", "w")
app = subprocess.Popen([sys.executable, "app.py"], env=env, stdout=log, stderr=log)
while socket.socket().connect_ex(("127.0.0.1", 8050)):
    assert app.poll() is None, (app.returncode, open("app.log").read())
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
        libraries.on_host(f"{writing}; import dash", folder)
        stamp.touch()
    return str(folder)


@pytest.fixture(scope="module")
def lab(host, site, tmp_path_factory):
    with host.also(f'[profiles.apps]\n{SMALL}pool = 0\nmounts = ["{site}"]\n'):
        host.client.call("prepare", profile="apps")
        with running_lab(host, tmp_path_factory.mktemp("apps")) as lab:
            yield lab


def test_a_dashboard_works_on_its_own_host_and_under_the_servers(lab, site):
    page, server = lab.page.context.new_page(), lab.server
    (server.root / "app.py").write_text(DASH)
    kernel = server.open("a.ipynb", "space-apps")
    kernel.run(START.format(site=site))

    for host in (".localhost:", "127.0.0.1:"):
        page.goto(f"{server.url}space-kernels/ports/{kernel.id}/8050?token={server.token}")
        frame = page.frame_locator("iframe")
        expect(frame.get_by_text("twice aa")).to_be_visible()
        frame.get_by_role("textbox").fill("xy")
        frame.get_by_role("textbox").press("Tab")
        expect(frame.get_by_text("twice xyxy")).to_be_visible()
        assert host in page.main_frame.child_frames[0].url
        page.route("**/.space-kernels", lambda route: route.abort())  # as on a Hub

    page.close()
    kernel.run("app.kill()")
