"""The explorer in JupyterLab, in headless Chromium: `make test-browser`."""

import json
import os
import shutil
import subprocess
import sys
import time

import nbformat
import pytest

from helpers import files

pytestmark = pytest.mark.browser
SHOTS = files.ROOT / "results" / "browser"
CELLS = (
    "import helpers, helpers.files as f\nhelpers.explore(helpers.load('trees'), f.example('tree'))",
    "helpers.train('trees', 'smoke', steps=24)",
)


@pytest.fixture
def lab(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "try.ipynb")
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--LabApp.news_url="]
    options.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    own = {
        f"JUPYTER{name}_DIR": str(tmp_path) for name in ("_RUNTIME", "_CONFIG", "LAB_WORKSPACES")
    }
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | own) as server:
        while not (found := list(tmp_path.glob("jpserver-*-open.html"))):
            assert server.poll() is None
            time.sleep(0.5)
        info = json.loads(found[0].with_name(f"jpserver-{server.pid}.json").read_text())
        yield f"{info['url']}lab/tree/try.ipynb?token={info['token']}"
        server.terminate()


def test_the_explorer_in_jupyterlab(lab, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.goto(lab)
        page.get_by_text("| Idle").wait_for(timeout=120_000)
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        picture, comparison = (page.locator("img.widget-image").nth(i) for i in (0, 1))
        picture.wait_for(timeout=120_000)

        def changes(image, name, action):
            pixels = image.screenshot() if image.is_visible() else None
            before = image.get_attribute("src")
            action()
            expect(image).not_to_have_attribute("src", before, timeout=20_000)
            assert image.screenshot() != pixels
            page.screenshot(path=SHOTS / f"{name}.png")

        def choose(label, option):
            return lambda: page.get_by_label(label, exact=True).select_option(label=option)

        def type_prompt(text):
            page.get_by_label("prompt").fill(text)
            page.get_by_label("prompt").blur()

        layer = page.locator(".noUi-handle, .ui-slider-handle").first
        changes(picture, "1-layer", lambda: layer.press("ArrowRight"))
        changes(comparison, "2-other-goal", choose("other goal", "15"))
        changes(picture, "3-switched-off", choose("switch off", "layer 3 head 0"))
        changes(picture, "4-scc", choose("model", "shipped scc"))
        changes(picture, "5-typed", lambda: type_prompt("0 -> 1\n1 -> 2\n2 -> 0\n1 -> 0 | 2:0"))
        good = picture.get_attribute("src")
        type_prompt("0>1,1>x|1:0")
        page.get_by_text("Malformed prompt").wait_for()
        assert picture.get_attribute("src") == good
        page.screenshot(path=SHOTS / "6-bad-prompt.png")
        page.get_by_role("button", name="Save figure").click()
        page.get_by_text("explorer-1.png").wait_for()
        assert (tmp_path / "results" / "figures" / "explorer-1.pdf").exists()

        training = page.locator(".jp-Cell").nth(1)
        training.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        training.get_by_text("Planner(").wait_for(timeout=120_000)
        expect(training.locator(".progress-bar")).to_be_visible()
        expect(training.locator(".jp-RenderedImage img")).to_have_count(1)  # redrawn in place
        training.screenshot(path=SHOTS / "7-training.png")
