"""The toolbar, menu, palette and side panel, beyond the main journey."""

import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.end_to_end.browser import hostile_page
from tests.end_to_end.browser.lab import running_lab
from tests.support.host import SMALL

pytestmark = pytest.mark.native

GUARDED = f"""
[profiles.guarded]
{SMALL}
pool = 0
checkpoint_every = "off"
allow = ["twin.test"]
secrets.TWIN_KEY = {{ hosts = ["twin.test"] }}
may_allow = ["allowed.test"]
"""
FETCH = "import os; os.system('curl -sf -o /dev/null http://{}/') == 0"
MARKUP = "<img src=x onerror=alert(1)>"
ODD = f"{MARKUP}\u202e"


@pytest.fixture(scope="module")
def beside(tmp_path_factory):
    """Holds the server's root, and the folders that a kernel is not shown."""
    folder = tmp_path_factory.mktemp("lab")
    for name in ("root", "out", "closed", ODD):
        (folder / name).mkdir(parents=True)
    return folder


@pytest.fixture(scope="module")
def lab(host, beside):
    """One page for all, since it takes long to load. Each test leaves work.ipynb in front."""
    may_share = f'may_share = ["{beside}/{ODD}", {{ path = "{beside}/out", write = true }}]\n'
    with host.also(GUARDED + may_share):
        host.client.call("prepare", profile="guarded")
        with running_lab(host, beside / "root", base_url="/user/a/") as lab:
            lab.open("work.ipynb", "space-guarded")
            lab.show_panel()
            yield lab


def kernel_of(lab, path):
    return lab.server.sessions()[path]["kernel"]["id"]


def test_a_fork_opens_in_a_new_notebook_and_goes_its_own_way(lab):
    lab.run("x = 'then'")
    lab.checkpoint(MARKUP)
    lab.run("x = 'now'")
    heading = lab.panel.get_by_role("heading", level=2)

    lab.snapshots.filter(has_text=MARKUP).get_by_role("button", name="Fork").click()
    expect(heading).to_have_text("work-fork1.ipynb")
    lab.wait_until_idle()

    assert kernel_of(lab, "work-fork1.ipynb") != kernel_of(lab, "work.ipynb")
    expect(lab.notebook).to_contain_text("x = 'now'")  # it had not been saved
    assert lab.value("x") == "'then'"
    lab.page.get_by_role("tab", name="work.ipynb").click()
    expect(heading).to_have_text("work.ipynb")
    assert lab.value("x") == "'now'"
    expect(lab.page.locator("img[src=x]")).to_have_count(0)


def test_a_blocked_connection_can_be_allowed_only_where_the_profile_permits(lab):
    expect(lab.panel).to_contain_text("No blocked connections")

    assert lab.value(FETCH.format("allowed.test")) == "False"
    assert lab.value(FETCH.format("forbidden.test")) == "False"
    forbidden = lab.blocked.filter(has_text="forbidden.test")
    expect(forbidden.first).to_contain_text("does not let you allow it")
    expect(forbidden.get_by_role("button")).to_have_count(0)

    lab.blocked.get_by_role("button", name="Allow allowed.test").first.press("Enter")
    expect(lab.dialog).to_contain_text("allowed.test")
    lab.answer("Allow")

    expect(lab.blocked.filter(has_text="allowed.test")).to_have_count(0)
    expect(lab.panel.locator(":focus")).to_have_count(1)
    assert lab.value(FETCH.format("allowed.test")) == "True"


def test_a_notice_leads_to_sharing_a_folder_where_the_profile_permits(lab, beside):
    (beside / ODD / "x.csv").write_text("41")
    read = f"int(open({f'../{ODD}/x.csv'!a}).read())"
    shown = f"{beside}/{MARKUP}\\u{{202e}}"

    expect(lab.run("open('../closed/r.csv', 'w')")).to_contain_text("does not let you share")
    closed = lab.folders.filter(has_text="/closed")
    expect(closed).to_contain_text("does not let you share")
    expect(closed.get_by_role("button")).to_have_count(0)

    expect(lab.run(read)).to_contain_text("outside the folders that this kernel sees")
    lab.page.get_by_role("alert").get_by_role("button", name="Share…").click()
    expect(lab.dialog).to_contain_text("Let the kernel read this folder?")
    expect(lab.dialog.get_by_role("button", name="Cancel")).to_be_focused()
    lab.page.keyboard.press("Enter")
    lab.folders.get_by_role("button", name=f"Share {shown}").click()
    expect(lab.dialog.locator("code")).to_have_text(shown)
    with lab.posting("folders"):
        lab.answer("Share")
    expect(lab.folders.filter(has_text=shown)).to_contain_text("The kernel can read it.")
    assert lab.value(read) == "41"

    lab.menu("Kernel", "Share Folder with Kernel…").click()
    lab.dialog.get_by_label("Folder", exact=True).fill("../out")
    lab.dialog.get_by_text("Let it write there too").click()
    with lab.posting("folders"):
        lab.answer("Share")
    lab.run("open('../out/r.csv', 'w').close()")
    assert (beside / "out/r.csv").exists()
    expect(lab.page.locator("img[src=x]")).to_have_count(0)


def test_a_secret_is_set_used_and_removed_and_the_page_never_has_it_again(lab, host):
    value, row = "s3cr3t-from-the-page", lab.secrets.filter(has_text="TWIN_KEY")
    send = "print(os.popen('curl -s -H \"Key: $TWIN_KEY\" https://twin.test/echo').read())"
    expect(row).to_contain_text("You have not set it. Profile guarded sends it to twin.test.")
    expect(lab.run(f"import os; {send}")).to_contain_text("Set Kernel Secret")

    row.get_by_role("button", name="Set").click()
    expect(lab.dialog.get_by_label("Value")).to_be_focused()
    lab.page.keyboard.type(value)
    lab.answer("Set")
    expect(row).to_contain_text("Set. Profile")
    expect(lab.run(send)).to_contain_text("***")
    assert host.world.allowed.requests[-1].headers["Key"] == value

    lab.palette("Set Kernel Secret…")
    lab.dialog.get_by_label("Name").fill(value)
    lab.dialog.get_by_label("Value").fill("SWAPPED")
    lab.answer("Set")
    expect(lab.dialog).to_contain_text("That is not a variable")
    lab.answer("Close")
    row.get_by_role("button", name="Set").click()
    expect(lab.dialog.get_by_label("Value")).to_be_empty()
    lab.answer("Cancel")
    assert value not in lab.page.content() + lab.server.log

    row.get_by_role("button", name="Remove").click()
    lab.answer("Remove")
    expect(row).to_contain_text("You have not set it.")
    assert "TWIN_KEY" not in host.client.call("secret_list")


def test_a_guests_port_opens_behind_the_login_and_its_page_gets_nothing_of_the_server(lab, host):
    server, context = lab.server, lab.page.context
    kernel = server.open("work.ipynb")
    kernel.run(hostile_page.SERVE)

    def check(frame):
        hostile_page.check_confined(
            frame, server.url, lambda: kernel.value("str(heard)"), server.token
        )

    lab.panel.get_by_role("button", name="Open a port").click()
    lab.dialog.get_by_label("Port").fill("8050")
    with context.expect_page() as opened:
        lab.answer("Open")
    tab = opened.value
    assert ".localhost:" in hostile_page.guest_frame(tab).url
    check(hostile_page.guest_frame(tab))
    path = tab.url.removeprefix(server.url)
    stranger = server.request(
        "GET", path, token=False, allow_redirects=False, headers={"Cookie": ""}
    )
    assert "/login?" in stranger.headers["Location"]

    # As in a browser that does not know such names.
    tab.route("**/.space-kernels", lambda route: route.abort())
    tab.goto(f"{tab.url}?token={server.token}")
    frame = hostile_page.guest_frame(tab)
    expect(tab.get_by_text("it has no cookies")).to_be_visible()
    check(frame)
    alone = context.new_page()
    alone.goto(frame.url)
    check(alone.main_frame)

    host.do("suspend", kernel)
    assert "The kernel is suspended" in alone.reload().text()
    tab.get_by_role("button", name="Resume").click()
    expect(tab.get_by_role("alert")).to_be_empty()
    assert alone.reload().ok
    alone.close()
    kernel.run("served.stop()")
    tab.reload()
    expect(tab.frame_locator("iframe").locator("body")).to_contain_text("Nothing in the kernel")
    assert urlsplit(frame.url).path not in server.log and "Traceback" not in server.log
    tab.close()
    kernel.close()


def test_the_keyboard_is_enough(lab):
    press, focused = lab.page.keyboard.press, lab.page.locator(":focus").first
    lab.run("x = 1")

    lab.palette("Checkpoint Kernel…")
    expect(lab.dialog.get_by_role("textbox")).to_be_focused()
    with lab.posting("snapshots"):
        press("Enter")
    expect(lab.snapshots.nth(1)).to_contain_text("checkpoint-1")
    lab.run("x = 2")

    lab.palette("Show Kernel Snapshots and Network")
    expect(lab.panel).to_be_focused()
    for _ in ("Snapshots", "Checkpoint", "Fork", "Roll back"):
        press("Tab")
    expect(focused).to_have_text("Roll back")
    press("Enter")
    expect(lab.dialog.get_by_role("button", name="Roll back")).to_be_focused()
    with lab.posting("rollback"):
        press("Enter")
    expect(focused).to_have_text("Roll back")
    assert lab.value("x") == "1"

    toolbar = lab.notebook.get_by_role("toolbar", name="main area")
    toolbar.locator('[tabindex="0"]').first.focus()  # Tab lands on the button last used
    for key in ["ArrowRight"] * 20 + ["ArrowLeft"] * 20:
        if not lab.button("Suspend").evaluate("button => button.matches(':focus')"):
            press(key)
    press("Enter")
    expect(lab.state).to_have_text("Suspended")
    press("ArrowRight")
    press("Space")
    expect(lab.state).to_have_text("Running")


def test_a_rollback_can_be_undone(lab):
    lab.run("x = 'before'")
    lab.checkpoint("earlier")
    lab.run("x = 'after'")
    lab.roll_back("earlier")
    assert lab.value("x") == "'before'"

    lab.page.locator(".jp-Notification-Status").click()
    notice = lab.page.locator(".jp-Notification-List-Item", has_text="Rolled back to “earlier”")
    with lab.posting("rollback"):
        notice.get_by_role("button", name="Undo").click()
    lab.page.get_by_role("button", name="Hide notifications").click()

    assert lab.value("x") == "'after'"


def test_an_open_page_follows_changes_made_elsewhere_and_outlasts_the_server(lab, host):
    kernel = kernel_of(lab, "work.ipynb")
    lab.run("x = 1")

    host.client.call("checkpoint", kernel=kernel, name="from outside")
    expect(lab.snapshots.filter(has_text="from outside")).to_be_visible()
    host.client.call("pause", kernel=kernel)
    expect(lab.state).to_have_text("Paused")
    lab.menu("Kernel", "Resume Kernel").click()
    expect(lab.state).to_have_text("Running")

    lab.server.restart()
    expect(lab.state).to_have_text("Suspended")
    if lab.dialog.filter(has_text="Server Connection Error").count():  # JupyterLab polled meanwhile
        lab.answer("Close")
    lab.wait_until_idle()
    assert lab.value("x") == "1"
    expect(lab.state).to_have_text("Running")


def test_a_refusal_is_shown_whole_and_as_text(lab):
    message = f"The disk is full. {MARKUP} " + "Free some space. " * 20
    refusal = {"status": 500, "content_type": "application/json"}
    refusal["body"] = json.dumps({"message": message})
    lab.page.route(
        "**/space-kernels/api/kernels/*/suspend*", lambda it: it.fulfill(**refusal), times=1
    )

    lab.button("Suspend").click()

    expect(lab.dialog).to_contain_text(message.strip())
    lab.answer("Close")
    expect(lab.state).to_have_text("Running")


def test_the_controls_take_their_colours_from_the_theme(lab):
    button = lab.panel.get_by_role("button", name="Checkpoint the kernel")
    expect(button).to_have_css("background-color", "rgb(255, 255, 255)")

    lab.palette("Use Theme: JupyterLab Dark")

    expect(button).to_have_css("background-color", "rgb(33, 33, 33)")
    for text in (button, lab.state):
        expect(text).to_have_css("color", "rgba(255, 255, 255, 0.87)")


def test_a_local_kernel_has_no_controls(lab):
    asked = []
    lab.page.on("request", lambda request: asked.append(request.url))
    lab.server.open("local.ipynb", "python3").close()

    lab.page.get_by_role("region", name="File Browser").get_by_text("local.ipynb").dblclick()
    expect(lab.notebook.locator(".jp-Toolbar-kernelName")).to_contain_text("ipykernel")

    expect(lab.panel).to_contain_text("No microVM kernel")
    expect(lab.controls).to_have_count(0)
    expect(lab.menu("Kernel", "Suspend Kernel")).to_be_disabled()
    route = f"space-kernels/api/kernels/{kernel_of(lab, 'local.ipynb')}"
    assert [url for url in asked if route in url] == []
    lab.page.keyboard.press("Escape")
    lab.page.get_by_role("tab", name="work.ipynb").click()
