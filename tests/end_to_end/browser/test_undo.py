"""Undo, a draft, and the return to a cell that went on without its page."""

import re

import pytest
from playwright.sync_api import expect

from tests.end_to_end.browser.lab import COUNTED, running_lab
from tests.support.events import poll_until
from tests.support.host import SMALL

pytestmark = pytest.mark.native

PROFILES = f"""
[profiles.undoing]
{SMALL}pool = 0

[profiles.drafting]
{SMALL}pool = 0
workspace = "draft"
"""
MARKUP = "<img src=x onerror=alert(1)>"
UNDONE = re.compile("sk-mod-undone")
# It prints each word once the host has made a file of that name.
WAITING = (
    "import os, time; [print(w, [*iter(lambda: time.sleep(0.1) or os.path.exists(w), True)] * 0, "
    "flush=True) for w in {}]; 1 / 0"
)


@pytest.fixture(scope="module")
def lab(host, tmp_path_factory):
    with host.also(PROFILES), running_lab(host, tmp_path_factory.mktemp("undo")) as lab:
        lab.open("work.ipynb", "space-undoing")
        lab.show_panel()
        yield lab


def kernel_of(lab, path="work.ipynb"):
    return lab.server.sessions()[path]["kernel"]["id"]


def think_and_run(lab, host, code):
    host.client.call("point", kernel=kernel_of(lab))
    return lab.run(code)


def cell_with(lab, text):
    return lab.notebook.locator(".jp-CodeCell").filter(has_text=text)


def begin(lab, code):
    box = lab.notebook.locator(".jp-CodeCell").last.get_by_role("textbox")
    box.fill(code)
    box.press("Shift+Enter")


def test_one_key_takes_back_a_cell_and_its_files_and_the_cell_is_marked(lab, host):
    (file := lab.server.root / "data.csv").write_text("an hour's work")
    think_and_run(lab, host, "df = 'an hour'")
    think_and_run(lab, host, f"df = {MARKUP!r}; open('data.csv', 'w').close()")
    ruinous = cell_with(lab, "data.csv")
    expect(lab.snapshots.nth(1)).to_contain_text(MARKUP)
    expect(lab.snapshots.nth(1)).to_contain_text("Changed data.csv")

    with lab.posting("undo"):
        lab.page.keyboard.press("Control+Alt+z")

    assert file.read_text() == "an hour's work"
    expect(ruinous).to_have_class(UNDONE)
    expect(cell_with(lab, "an hour")).not_to_have_class(UNDONE)
    with lab.posting("redo"):
        lab.menu("Kernel", "Redo Cell Execution").click()
    assert file.read_text() == ""
    expect(ruinous).not_to_have_class(UNDONE)

    file.write_text("the user's")
    with lab.posting("undo"):
        lab.notebook.get_by_role("button", name="Undo Cell Execution").click()
    expect(lab.dialog).to_contain_text(f"someone else has changed it since: {file}")
    lab.answer("Ok")
    assert lab.value("df") == "'an hour'"
    expect(ruinous).to_have_class(UNDONE)
    expect(lab.page.locator("img[src=x]")).to_have_count(0)


def test_a_page_that_comes_back_shows_all_of_a_cells_output_once(lab, host):
    root, words = lab.server.root, ["one", "two", "three", "four", "five"]
    output = cell_with(lab, "1 / 0").locator(".jp-OutputArea")

    def shows(count):
        stream = output.locator(".jp-OutputArea-output").first
        expect(stream).to_have_text("".join(f"{word} []\n" for word in words[:count]))

    (root / "one").touch()
    begin(lab, WAITING.format(words))
    shows(1)
    lab.save()
    lab.page.goto("about:blank")
    (root / "two").touch()
    lab.visit("work.ipynb")
    shows(2)
    expect(cell_with(lab, "1 / 0").locator(".jp-InputPrompt")).to_have_text("[*]:")
    (root / "three").touch()
    shows(3)

    lab.server.stop()
    expect(lab.state).to_have_text("Not connected")
    for word in words[3:]:
        (root / word).touch()
    poll_until(lambda: all(each["state"] == "suspended" for each in host.client.call("list")))
    lab.server.start()

    expect(output).to_contain_text("ZeroDivisionError")
    shows(5)
    expect(cell_with(lab, "1 / 0").locator(".jp-InputPrompt")).to_have_text(COUNTED)
    if lab.dialog.count():  # JupyterLab polled meanwhile
        lab.answer("Close")
    expect(lab.state).to_have_text("Suspended")
    lab.save()
    poll_until(lambda: host.client.call("runs", kernel=kernel_of(lab)) == [])


def test_a_page_that_is_loaded_again_does_not_wake_its_kernel(lab, host):
    lab.run("x = 1")
    lab.save()
    host.client.call("suspend", kernel=kernel_of(lab))
    asked = []
    lab.page.on("websocket", lambda it: it.on("framereceived", asked.append))

    lab.visit("work.ipynb")

    for reply in (b"debug_reply", b"comm_info_reply"):
        while not any(reply in each for each in asked if isinstance(each, bytes)):
            lab.page.wait_for_timeout(100)
    assert host.describe(kernel_of(lab))["state"] == "suspended"
    assert lab.value("x") == "1"


def test_the_user_chooses_whether_a_cell_in_a_snapshot_runs_on_and_sees_it(lab, host):
    begin(lab, "print('began', flush=True); " + WAITING.format(["go"]).replace("1 / 0", "'end'"))
    expect(cell_with(lab, "began").locator(".jp-OutputArea")).to_contain_text("began")
    host.client.call("checkpoint", kernel=kernel_of(lab), name="midway")
    lab.show_panel()

    for choice, state in ("Let it run", "Running an earlier cell"), ("Interrupt it", "Running"):
        lab.snapshots.filter(has_text="midway").get_by_role("button", name="Roll back").click()
        lab.answer("Roll back")
        with lab.posting("rollback"):
            lab.answer(choice)
        expect(lab.state).to_have_text(state)


def test_a_named_snapshot_can_be_renamed_and_after_a_shutdown_opened_or_deleted(lab):
    lab.run("x = 'kept'")
    lab.checkpoint("first name")
    lab.snapshots.filter(has_text="first name").get_by_role("button", name="Rename").click()
    lab.dialog.get_by_role("textbox").fill("second name")
    lab.answer("Rename")
    expect(lab.snapshots.filter(has_text="second name")).to_be_visible()
    expect(lab.snapshots.filter(has_text="first name")).to_have_count(0)
    lab.save()

    lab.menu("Kernel", "Shut Down Kernel")
    lab.page.locator(".lm-Menu").get_by_text("Shut Down Kernel").click()

    earlier = lab.panel.get_by_role("list", name="Earlier kernels").get_by_role("listitem")
    earlier.filter(has_text="midway").get_by_role("button", name="Delete").click()
    lab.answer("Delete")
    expect(earlier).to_have_count(1)
    earlier.get_by_role("button", name="Open").click()
    expect(lab.panel.get_by_role("heading", level=2)).to_have_text("work-fork1.ipynb")
    lab.wait_until_idle()
    assert lab.value("x") == "'kept'"


def test_a_drafts_changes_are_read_and_applied_in_the_panel(lab):
    (file := lab.server.root / "code.py").write_text("old\n")
    lab.open("draft.ipynb", "space-drafting")
    lab.show_panel()
    lab.run(f"open('code.py', 'w').write({MARKUP!r}); open('other', 'w').close()")
    changes = lab.panel.get_by_role("list", name="Changes").get_by_role("listitem")

    lab.panel.get_by_role("button", name="Show the draft").click()

    expect(changes.first).to_contain_text(f"-old+{MARKUP}")
    assert file.read_text() == "old\n"
    changes.first.get_by_role("button", name="Apply").click()
    with lab.posting("apply"):
        lab.answer("Apply")
    assert file.read_text() == MARKUP
    expect(changes).to_have_text(["otheraddedApply"])
    expect(lab.page.locator("img[src=x]")).to_have_count(0)


def test_a_terminal_opens_in_the_notebooks_vm(lab):
    lab.open("shell.ipynb", "space-undoing")
    expect(lab.button("Suspend")).to_be_enabled()  # a menu that is open does not follow
    with lab.page.expect_websocket(lambda it: "terminals" in it.url) as opened:
        lab.menu("Kernel", "Open Terminal in Kernel").click()
    opened.value.wait_for_event("framereceived")

    lab.page.keyboard.type("hostname > a; mv a typed; exit\n")

    poll_until((lab.server.root / "typed").exists)
    assert (lab.server.root / "typed").read_text() == "space\n"
    expect(lab.page.locator(".jp-Terminal")).to_have_count(0)
