"""Real JupyterLab in headless Chromium, used by what its page shows."""

import contextlib
import json
import re
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.cache import REPOSITORY
from tests.support.notebook import PATIENCE
from tests.support.server import Server

PATIENCE_MS = PATIENCE * 1000
BUNDLE = REPOSITORY / "lab/bundle"
COUNTED = re.compile(r"\[\d+\]")
LOOPBACK_ONLY = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *localhost",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
# An editable install holds a copy of the bundle, which may be older than the checkout's.
CONFIG = """
c.LabApp.extra_labextensions_path = [{extensions!r}]
c.LabApp.news_url = None
c.ServerApp.tornado_settings = dict(page_config_data=dict(buildCheck=False))
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.extension_manager = "readonly"
"""
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False, "renameUntitledFileOnSave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


def lab_server(host, root, **options):
    server = Server(host.env, root, lab=True, **options)
    shutil.copytree(BUNDLE, server.folder / "extensions/space-kernels")
    server.config += CONFIG.format(extensions=str(server.folder / "extensions"))
    for plugin, values in SETTINGS.items():
        file = server.folder / f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    return server


@contextlib.contextmanager
def browser_page(program="chromium"):
    chromium = shutil.which(program)
    assert chromium, "The browser tests need chromium on PATH."
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)
        with contextlib.closing(browser):
            context = browser.new_context(viewport={"width": 1500, "height": 900}, locale="en-GB")
            context.set_default_timeout(PATIENCE_MS)
            yield context.new_page()


@contextlib.contextmanager
def running_lab(host, root, **options):
    with lab_server(host, root, **options) as server, browser_page() as page:
        try:
            yield (lab := Lab(page, server))
            assert lab.errors == []
        finally:
            page.context.close()
            server.kill()
            for kernel in host.client.call("list"):
                host.client.call("stop", kernel=kernel["id"])


class Lab:
    def __init__(self, page, server):
        self.page, self.server, self.errors = page, server, []
        page.on("pageerror", self._note_error)
        # A tab in the background may keep its own box, and hide only what is in it.
        self.notebook = page.locator(".jp-NotebookPanel:has(.jp-Notebook:visible)")
        self.controls = self.notebook.get_by_role("group", name="MicroVM kernel")
        self.state = self.controls.locator(".sk-Status-label")
        self.panel = page.get_by_role("region", name="Kernel Snapshots and Network")
        self.snapshots = self.panel.get_by_role("list", name="Snapshots").get_by_role("listitem")
        self.blocked = self.panel.get_by_role("list", name="Blocked").get_by_role("listitem")
        self.folders = self.panel.get_by_role("list", name="Folders").get_by_role("listitem")
        self.secrets = self.panel.get_by_role("list", name="Secrets").get_by_role("listitem")
        self.dialog = page.locator(".jp-Dialog")

    def _note_error(self, error):
        if "extensions/space-kernels/" in (error.stack or ""):
            self.errors.append(error.stack)

    def visit(self, path=""):
        self.page.goto(f"{self.server.url}lab{path and '/tree/' + path}?token={self.server.token}")
        expect(self.page.locator("#jp-main-dock-panel")).to_be_visible()
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
        if path:  # until then, a tab of the last visit is the one in front
            expect(self.page.locator(".lm-TabBar-tab.jp-mod-current")).to_have_text(path)

    def open(self, path, kernel):
        self.server.open(path, kernel).close()
        self.visit(path)
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.get_by_role("contentinfo")).to_contain_text("| Idle")

    def run(self, code):
        """Type into the last cell and run it. Returns its output area, once it has finished."""
        cells = self.notebook.locator(".jp-CodeCell")
        cell = cells.nth(cells.count() - 1)
        expect(self.dialog).to_have_count(0)  # one that closes takes the focus with it
        cell.get_by_role("textbox").fill(code)
        cell.get_by_role("textbox").press("Shift+Enter")
        expect(cell.locator(".jp-InputPrompt")).to_have_text(COUNTED)
        return cell.locator(".jp-OutputArea")

    def value(self, expression):
        output = self.run(expression).locator(".jp-OutputArea-executeResult pre")
        expect(output).not_to_be_empty()
        return output.inner_text().strip()

    def button(self, name):
        return self.controls.get_by_role("button", name=f"{name} Kernel")

    def menu(self, menu, item):
        self.page.get_by_role("menubar").get_by_text(menu, exact=True).click()
        return self.page.get_by_role("menuitem", name=item)

    def palette(self, command):
        self.page.keyboard.press("Control+Shift+C")
        palette = self.page.locator(".lm-CommandPalette")
        palette.locator("input").fill(command)
        expect(palette.locator(".lm-mod-active .lm-CommandPalette-itemLabel")).to_have_text(command)
        self.page.keyboard.press("Enter")

    def answer(self, button):
        self.dialog.get_by_role("button", name=button, exact=True).click()

    def checkpoint(self, name):
        self.button("Checkpoint").click()
        self.dialog.get_by_role("textbox").fill(name)
        with self.posting("snapshots"):
            self.answer("Checkpoint")

    def roll_back(self, name):
        self.snapshots.filter(has_text=name).get_by_role("button", name="Roll back").click()
        with self.posting("rollback"):
            self.answer("Roll back")

    @contextlib.contextmanager
    def posting(self, route):
        """The block makes the page post to `route`. It ends once the page shows the outcome."""
        with self.page.expect_response(
            lambda it: it.request.method == "POST" and route in it.url
        ) as answered:
            yield
        assert answered.value.ok, answered.value.text()
        expect(self.state).not_to_contain_text("…")

    def show_panel(self):
        self.controls.locator(".sk-Controls-state").click()
        expect(self.panel).to_be_visible()

    def save(self):
        with self.page.expect_response(
            lambda response: response.request.method == "PUT" and "/api/contents/" in response.url
        ):
            self.page.keyboard.press("Control+s")
