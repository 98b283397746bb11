"""Takes the manual's screenshot: python -m tests.browser.screenshot FILE [THEME]"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.end_to_end.browser.lab import running_lab
from tests.support.host import PROFILES, SMALL, running_host

LOAD = """import matplotlib.pyplot as plt
import numpy as np
walks = np.random.default_rng(3).normal(size=(3, 300)).cumsum(axis=1)"""
PLOT = """smooth = [np.convolve(walk, np.ones(12) / 12, "valid") for walk in walks]
plt.figure(figsize=(8, 2.2)).gca().plot(np.transpose(smooth));"""
FETCH = "!curl -s https://data.example.org/prices.csv"
PROFILE = f"""
[profiles.analysis]
{SMALL}
display_name = "Analysis (microVM)"
pool = 0
checkpoint_every = "off"
allow = ["allowed.test"]
"""


def main(file, theme=None):
    with (
        running_host("qemu", PROFILES + PROFILE) as host,
        tempfile.TemporaryDirectory() as folder,
        running_lab(host, Path(folder)) as lab,
    ):
        lab.page.set_viewport_size({"width": 1200, "height": 680})
        lab.open("walks.ipynb", "space-analysis")
        if theme:
            lab.palette(f"Use Theme: {theme}")
        lab.page.get_by_role("tab", name="File Browser").click()
        lab.show_panel()
        lab.run(LOAD)
        lab.checkpoint("data loaded")
        lab.run(PLOT)
        lab.checkpoint("smoothed")
        lab.run(FETCH)
        expect(lab.blocked.first).to_be_visible()
        lab.save()
        expect(lab.page.locator(".Toastify__toast")).to_have_count(0)
        lab.page.screenshot(path=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
