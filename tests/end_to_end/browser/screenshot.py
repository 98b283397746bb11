"""Takes the manual's screenshot: python -m tests.end_to_end.browser.screenshot FILE [THEME]"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.end_to_end.browser.lab import running_lab
from tests.support.host import PROFILES, SMALL, running_host

LOAD = """import matplotlib.pyplot as plt
import numpy as np
walks = np.random.default_rng(3).normal(size=(3, 300)).cumsum(axis=1)
np.save("walks.npy", walks)"""
PLOT = """smooth = [np.convolve(walk, np.ones(12) / 12, "valid") for walk in walks]
plt.figure(figsize=(8, 2.2)).gca().plot(np.transpose(smooth));"""
MISTAKE = 'walks = walks[:0]; np.save("walks.npy", walks)'
FETCH = "!curl -s https://data.example.org/prices.csv"
PROFILE = f"""
[profiles.analysis]
{SMALL}
display_name = "Analysis (microVM)"
pool = 0
allow = ["allowed.test"]
"""


def main(file, theme=None):
    with (
        running_host("qemu", PROFILES + PROFILE) as host,
        tempfile.TemporaryDirectory() as folder,
        running_lab(host, Path(folder)) as lab,
    ):
        lab.page.set_viewport_size({"width": 1200, "height": 720})
        lab.open("walks.ipynb", "space-analysis")
        if theme:
            lab.palette(f"Use Theme: {theme}")
        lab.page.get_by_role("tab", name="File Browser").click()
        lab.show_panel()
        for section in ("Secrets", "Ports", "Folders"):
            lab.panel.locator(".lm-AccordionPanel-title").filter(has_text=section).click()
        kernel = lab.server.sessions()["walks.ipynb"]["kernel"]["id"]
        for cell in (LOAD, PLOT, MISTAKE):
            host.client.call("point", kernel=kernel)  # as while its user thinks
            lab.run(cell)
        with lab.posting("undo"):
            lab.page.keyboard.press("Control+Alt+z")
        lab.run(FETCH)
        expect(lab.blocked.first).to_be_visible()
        lab.save()
        expect(lab.page.locator(".Toastify__toast")).to_have_count(0)
        lab.page.screenshot(path=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
