"""One user's way through JupyterLab, over a real VM."""

import pytest
from playwright.sync_api import expect

from tests.end_to_end.browser.lab import running_lab

pytestmark = pytest.mark.native

PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 4, 9]);"
SLIDER = (
    "import ipywidgets; slider = ipywidgets.IntSlider(40); echo = ipywidgets.Label(); "
    "slider.observe(lambda change: setattr(echo, 'value', f'moved to {change.new}'), 'value'); "
    "display(slider, echo)"
)


@pytest.fixture
def lab(host, tmp_path):
    host.client.call("prepare", profile="python")  # as `setup` does
    with running_lab(host, tmp_path) as lab:
        yield lab


def test_a_notebook_keeps_its_state_over_a_suspend_and_a_server_restart_and_rolls_back(lab, host):
    lab.visit()
    cards = lab.page.locator(".jp-LauncherCard[data-category=Notebook]")
    icons = cards.locator("img[src*='/kernelspecs/space-']")
    expect(icons).to_have_count(len(host.profiles()))
    for icon in icons.all():
        icon.evaluate("image => image.decode()")  # fails unless the browser can draw it

    cards.filter(has=lab.page.locator("img[src*='/space-python/']")).click()
    expect(lab.state).to_have_text("Running")
    expect(lab.controls).to_contain_text("emulated")
    lab.wait_until_idle()
    expect(lab.run(PLOT).locator("img")).to_be_visible()

    widgets = lab.run(SLIDER)
    widgets.get_by_role("slider").press("ArrowRight")
    expect(widgets).to_contain_text("moved to 41")
    lab.run("answer = slider.value")
    lab.checkpoint("first try")
    lab.run("answer += 1")

    lab.button("Suspend").click()
    expect(lab.state).to_have_text("Suspended")
    [kernel] = host.client.call("list")
    assert (kernel["state"], kernel["pid"]) == ("suspended", None)

    lab.save()
    lab.page.goto("about:blank")
    lab.server.restart()
    lab.visit("Untitled.ipynb")
    lab.wait_until_idle()
    assert lab.value("answer") == "42"
    expect(lab.state).to_have_text("Running")

    lab.show_panel()
    lab.roll_back("first try")
    assert lab.value("answer") == "41"
