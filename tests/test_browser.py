"""The explorer in JupyterLab, and its picture in a plain page: `make test-browser`."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import nbformat
import networkx as nx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import helpers
from helpers import files
from helpers.analysis.interventions import activations
from helpers.explorer.picture import SCRIPT, STYLE, scene, standalone
from helpers.explorer.samples import sample
from helpers.explorer.views import PATH, View

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)
SHOTS = files.ROOT / "results" / "browser"
SCREEN = {"width": 1366, "height": 768}
WIDGETS_7 = Path(sys.prefix, "ipywidgets-7")  # the version on Colab, which the Makefile installs
EXPLORE = """import helpers, ipywidgets
print("ipywidgets", ipywidgets.__version__)
helpers.explore(helpers.load("trees"), helpers.files.example("tree"))"""
TRAIN = 'helpers.train("trees", "smoke", steps=24, layers=2, width=16)'
BUSY = "import time; time.sleep(4)"
MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport=SCREEN) as page:
        page.set_default_timeout(60_000)
        errors = []
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
        assert [stack for stack in errors if "Picture." in stack] == []


@contextmanager
def jupyterlab(folder, theme, packages=None):
    """A server of the test's own, and the address of a notebook in it."""
    cells = [nbformat.v4.new_code_cell(code) for code in (EXPLORE, BUSY, TRAIN)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "try.ipynb")
    settings = folder / "@jupyterlab" / "apputils-extension"
    files.write(settings / "themes.jupyterlab-settings", json.dumps({"theme": theme}))
    files.write(settings / "notification.jupyterlab-settings", '{"fetchNews": "false"}')

    kinds = ("_RUNTIME", "_CONFIG", "LAB_WORKSPACES", "LAB_SETTINGS")
    own = {f"JUPYTER{kind}_DIR": str(folder) for kind in kinds}
    if packages:
        first = os.pathsep.join([str(packages), str(files.ROOT)])
        own |= {"PYTHONPATH": first, "JUPYTER_PATH": str(packages / "share" / "jupyter")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--LabApp.news_url="]
    options.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    options.append("--LabApp.extension_manager=readonly")
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=folder, env=os.environ | own) as server:
        try:
            while not (found := list(folder.glob("jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.1)
            info = json.loads(found[0].with_name(f"jpserver-{server.pid}.json").read_text())
            yield f"{info['url']}lab/tree/try.ipynb?token={info['token']}"
        finally:
            server.terminate()


def run_cell(page, index):
    cell = page.locator(".jp-Cell").nth(index)
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell


def test_the_picture_in_a_plain_page(page, trees):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    problem = trees.check(files.example("tree"))
    page.set_content(f"<!doctype html>{standalone(trees, problem)}")
    batch = trees.encode(problem)
    attention = activations(trees, batch, "pattern", at=batch.answer)[0, :, 0]
    readout = page.get_by_role("status")

    # The search goes back from the goal, an edge a layer.
    for layer, source, target in ((1, 0, 4), (2, 3, 0)):
        page.get_by_role("slider", name="Layer").press("ArrowRight")
        expect(readout).to_contain_text(f"Most read: {source}>{target}")
        share = attention[layer, batch.into(target)[0]].sum()
        shown = re.search(r"\((\d+)%\)", readout.inner_text())[1]
        assert int(shown) == pytest.approx(100 * float(share), abs=1.5)

    page.locator('[data-edge="3>0"]').hover()
    expect(page.locator(".pc-token.pc-lit")).to_have_text(["3", ">0", ","])
    page.locator(".pc-token", has_text=">11").hover()
    expect(page.locator(".pc-link.pc-lit")).to_have_attribute("data-edge", "0>11")
    page.screenshot(path=SHOTS / "page.png")

    page.set_viewport_size({"width": 375, "height": 768})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.screenshot(path=SHOTS / "page-phone.png", full_page=True)
    assert requests == []


def test_labels_stay_text_in_a_plain_page(page, trees):
    labels = ["Rio de Janeiro", "東京", MARKUP]
    problem = helpers.Problem([(labels[0], label) for label in labels[1:]], labels[0], MARKUP)
    page.set_content(f"<!doctype html>{standalone(trees, problem)}")
    expect(page.locator(".pc-summary")).to_contain_text(f"Rio de Janeiro → {MARKUP}")
    expect(page.get_by_label("node 東京")).to_have_text("東京")
    assert page.locator("img").count() == 0


def show(page, view):
    """The picture as the explorer has it, with its tick boxes, but with no Python behind it."""
    if not page.locator(".pc-picture").count():
        start = """window.told = [];
        window.picture = new Picture(document.body, {
          ask() {}, moved: (place, isSettled) => isSettled && told.push(place) });"""
        page.set_content(f"<!doctype html><style>{STYLE}</style><body>")
        page.add_script_tag(content=SCRIPT + start, type="module")
        page.wait_for_function("window.picture")
    drawn = json.dumps([scene(view, wait=view.token is not None), [0, 0, 0, view.token]])
    page.evaluate("given => picture.show(...JSON.parse(given))", drawn)


def relabelled(problem, name):
    graph = nx.relabel_nodes(problem.graph, name)
    return helpers.Problem(graph, name(problem.start), name(problem.goal))


LEFT_EDGES = """(element, words) => words.map((word) => {
  const range = new Range(), text = element.firstChild, at = text.data.indexOf(word);
  range.setStart(text, at);
  range.setEnd(text, at + word.length);
  return range.getBoundingClientRect().x;
})"""


@pytest.mark.parametrize("words", [["בית", "פארק", "אגם"], ["منزل", "حديقة", "بحيرة"]])
def test_a_path_of_right_to_left_labels_runs_from_start_to_goal(page, trees, words):
    show(page, View(trees, helpers.Problem([words[:2], words[1:]], words[0], words[2]), 1))
    places = page.locator(".pc-summary span").evaluate(LEFT_EDGES, words)
    assert places == sorted(places)
    page.locator(".pc-link").first.dispatch_event("mouseenter")
    source, target = page.get_by_role("status").evaluate(LEFT_EDGES, words[:2])
    assert source < target


@pytest.mark.parametrize("width", [1000, 375])
def test_nothing_moves_under_the_pointer(page, trees, width):
    page.set_viewport_size({"width": width, "height": 768})

    def places(selector):
        boxes = "all => all.map((element) => element.getBoundingClientRect().toJSON())"
        return page.locator(selector).evaluate_all(boxes)

    view = View(trees, trees.check(files.example("tree")))
    show(page, view)
    clicked, tokens = places("input, .pc-node rect"), places(".pc-tokens")
    page.locator(".pc-token").nth(7).dispatch_event("mouseenter")
    assert places(".pc-tokens") == tokens
    for changed in (
        replace(view, off=((0, 0), (1, None), (3, 0))),
        replace(view, other=trees.check(files.example("tree, one edge changed"))),
    ):
        show(page, changed)
        assert places("input, .pc-node rect") == clicked


def test_a_head_that_reads_no_edge_or_node_has_a_blank_cell(page, trees):
    view = View(trees, trees.check(files.example("tree")))
    view.walk.attention[2] = view.walk.batch.colon[0] + 1e-4 * view.walk.batch.back(1)[0]
    show(page, view)
    expect(page.locator(".pc-cell button").nth(1)).to_have_text("0>4")
    expect(page.locator(".pc-cell button").nth(2)).to_have_text("")


def test_a_comparison_shows_the_other_answer_both_edges_and_every_column(page, trees):
    clean, other = (trees.check(files.example(f"tree{s}")) for s in ("", ", one edge changed"))
    show(page, View(trees, clean, other=other))
    expect(page.locator(".pc-summary")).to_contain_text(" → ".join(map(str, other.path)))
    expect(page.locator(".pc-link.pc-removed")).to_have_attribute("data-edge", "6>1")
    expect(page.locator(".pc-link.pc-changed")).to_have_attribute("data-edge", "10>1")
    edges = files.example("tree").split("|")[0].replace("6>1,", "6>1 / 10>1,").split(",")
    expect(page.locator(".pc-column")).to_have_text([*edges, "4", ":", "8"])
    page.screenshot(path=SHOTS / "page-compared.png")


@pytest.mark.parametrize(
    "model, family, name",
    [("trees", "deep", "a very long station name {} north".format), ("graphs", "dag", int)],
)
def test_a_large_graph_is_legible_and_zooms(page, model, family, name):
    planner = helpers.load(model)
    page.set_viewport_size({"width": 1000, "height": 768})
    show(page, View(planner, relabelled(planner.sample(family, 1)[0], name)))
    sizes = "texts => texts.map((t) => t.getAttribute('font-size') * t.getScreenCTM().a)"
    smallest = min(page.locator(".pc-node text").evaluate_all(sizes))
    assert smallest >= 9.5
    cut = "cells => cells.filter((cell) => cell.scrollWidth > cell.clientWidth).length"
    assert page.locator(".pc-cell button").evaluate_all(cut) == 0
    page.screenshot(path=SHOTS / f"page-{model}.png", full_page=True)
    page.get_by_role("slider", name="Zoom").fill("2")
    assert min(page.locator(".pc-node text").evaluate_all(sizes)) > 1.9 * smallest
    expect(page.locator(".pc-node.pc-here")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 1000


FILLS = """all => all.map((node) => [
  node.ariaLabel.slice(5), getComputedStyle(node.querySelector(".pc-fill")).fill])"""


def filled(page, least=0.4):
    """The nodes that the page paints purple."""
    fills = dict(page.locator(".pc-node").evaluate_all(FILLS))
    purple = re.compile(r"rgba?\(150, 112, 232,? ?([\d.]*)")
    found = {node: purple.match(fill) for node, fill in fills.items()}
    return {node for node, match in found.items() if match and float(match[1] or 1) >= least}


def test_a_token_is_painted_with_its_variable_key_leader_and_program(page, trees):
    problem = trees.check(files.example("tree"))
    show(page, View(trees, problem, token=PATH))
    words, caption = page.locator(".pc-words"), page.locator(".pc-graph .pc-caption")
    page.get_by_label("Layer 1, head 0").first.click()
    assert filled(page) == {"0"}
    expect(words).to_contain_text("0 (1 edge back from the goal)")
    name = page.get_by_label("Variable", exact=True).input_value()
    expect(page.locator(".pc-program mark")).to_contain_text(f"{name} =")
    expect(page.locator(".pc-lead").first).to_have_text("none")
    expect(page.locator(".pc-lead").last).to_have_text("5 ✓ 100%")
    page.screenshot(path=SHOTS / "page-knows.png", full_page=True)

    # An edge that is kept stays chosen, whatever is clicked in the grid.
    page.locator('[data-edge="10>2"]').dispatch_event("click")
    assert filled(page) == {"14"}
    expect(words).to_contain_text("14 (1 edge before this edge)")
    page.get_by_label("Layer 0, head 0").first.click()
    expect(caption).to_have_text("What the token of edge 10>2 knows, after layer 0.")
    assert filled(page) == {"10"}
    page.get_by_label("Paint").select_option(label="attention")
    expect(caption).to_contain_text("What layer 0, head 0 reads")
    assert filled(page) == set()


def test_with_many_layers_the_key_and_the_answer_stay_by_the_graph(page):
    planner = helpers.load("pruned", loops=30, nodes=13, edges=12)
    show(page, View(planner, sample(planner, "chains", 0, steps=6)))
    page.get_by_role("slider", name="Layer").press("End")
    expect(page.locator('[aria-pressed="true"]')).to_be_in_viewport(ratio=1)
    pane, key = (page.locator(part).bounding_box() for part in (".pc-pane", ".pc-key"))
    assert key["y"] - pane["y"] - pane["height"] < 50
    expect(page.locator(".pc-program")).to_contain_text("No program is stored")


FRAMES = """() => new Promise((done) => {
  const times = [];
  function tick(time) {
    times.push(time);
    if (picture.timer) requestAnimationFrame(tick);
    else done(times);
  }
  picture.play();
  requestAnimationFrame(tick);
})"""


def test_a_maze_of_30_by_30_plays_without_python(page):
    planner = helpers.load("graphs")
    maze = sample(planner, "maze", 1)
    show(page, View(planner, maze, token=PATH))
    page.get_by_role("slider", name="Layer").fill("40")
    near = nx.single_source_shortest_path_length(maze.graph, maze.goal, 40)
    assert filled(page) == set(map(str, near))
    corner, across = (
        page.get_by_label(f"node {cell}").bounding_box() for cell in [(0, 0), (0, 29)]
    )
    assert corner["y"] == pytest.approx(across["y"], abs=3) and across["x"] - corner["x"] > 450
    page.screenshot(path=SHOTS / "page-maze.png", full_page=True)

    page.evaluate("told.length = 0")
    gaps = np.diff(page.evaluate(FRAMES))
    assert np.median(gaps) < 50  # milliseconds
    assert len(page.evaluate("told")) == 1 and len(filled(page)) == 900


def drive(page, folder, version):
    """Use every kind of control, as a newcomer would."""
    cell = run_cell(page, 0)
    expect(cell.locator(".jp-OutputArea")).to_contain_text(f"ipywidgets {version}")
    picture = cell.locator(".pc-picture")
    caption, summary = picture.locator(".pc-graph .pc-caption"), picture.locator(".pc-summary")
    prompt = cell.get_by_label("Prompt")

    def shoot(name):
        expect(picture).not_to_have_attribute("aria-busy", "true")
        page.screenshot(path=SHOTS / f"{version}-{name}.png")

    def enter(text):
        prompt.fill(text)
        prompt.press("Enter")

    explorer = cell.locator(".pc-explorer")
    expect(picture).to_be_visible()
    explorer.evaluate("element => element.scrollIntoView()")
    expect(caption).to_contain_text("What the token of node 8 on the path knows")
    picture.get_by_label("A click", exact=True).select_option(label="re-aims the search")
    picture.get_by_label("node 15").click()
    expect(summary).to_contain_text(re.compile("right for the new goal.*→ 15 .*Re-aimed at: 15"))
    expect(prompt).to_have_value(files.example("tree"))
    assert filled(page) == {"15"}
    shoot("0-re-aimed")
    summary.get_by_role("button", name="15 ×").click()
    expect(summary).not_to_contain_text("Re-aimed")
    picture.get_by_label("A click", exact=True).select_option(label="changes the goal")
    picture.get_by_label("Paint").select_option(label="attention")

    picture.get_by_label("Layer 2, head 0").first.click()
    expect(caption).to_have_text("What layer 2, head 0 reads at node 8.")
    page.keyboard.press("ArrowUp")
    expect(caption).to_contain_text("layer 1")
    picture.get_by_role("slider", name="Position").press("ArrowRight")
    expect(caption).to_contain_text("at node 5")
    shoot("1-start")

    picture.get_by_label("node 15").click()
    expect(prompt).to_have_value(re.compile(r"\|15:8$"))
    expect(caption).to_have_text("What layer 1, head 0 reads at node 8.")
    picture.get_by_label("node 4", exact=True).press("Enter")
    expect(prompt).to_have_value(files.example("tree"))

    # What is typed while the kernel is busy outlasts the answer to an earlier click.
    run_cell(page, 1)
    picture.get_by_label("node 15").click()
    prompt.fill("a>b,")
    expect(summary).to_contain_text("→ 15")
    expect(prompt).to_have_value("a>b,")
    enter("")
    expect(prompt).to_have_value(re.compile(r"\|15:8$"))
    enter(files.example("tree"))
    expect(summary).to_contain_text("→ 4")
    explorer.evaluate("element => element.scrollIntoView()")

    cell.get_by_label("another goal").press("ArrowDown")
    expect(picture.locator(".pc-map")).to_be_in_viewport(ratio=0.99)
    expect(picture.locator(".pc-pane")).to_be_in_viewport(ratio=0.99)
    shoot("2-compared")
    cell.get_by_label("another goal").select_option(label="(none)")
    expect(picture.locator(".pc-map")).to_have_count(0)

    switch = picture.get_by_label("layer 3 head 0 is on")
    place = switch.bounding_box()
    switch.click()
    expect(summary).to_contain_text(re.compile("wrong.*Switched off: layer 3 head 0"))
    assert switch.bounding_box() == place
    shoot("3-switched-off")
    switch.click()
    expect(summary).not_to_contain_text("Switched off")

    enter("a>b, b>c, c>a | c:a")
    expect(cell.locator(".widget-html").first).to_contain_text("cycle")
    assert switch.bounding_box() == place
    picture.get_by_label("node 15").click()
    expect(summary).to_contain_text("→ 15")
    expect(prompt).to_have_value("a>b, b>c, c>a | c:a")
    cell.get_by_label("Model", exact=True).select_option(label="shipped scc")
    expect(summary).to_contain_text("Model: scc. Model's path (right): a → b")
    expect(caption).to_contain_text("knows")
    cell.get_by_role("button", name="Sample a graph").click()
    expect(picture.locator(".pc-link:not(.pc-wrong)")).to_have_count(24)
    shoot("4-scc")

    enter("Rio de Janeiro>東京,東京>")
    expect(cell.get_by_text("Malformed prompt")).to_be_visible()
    picture.get_by_role("slider", name="Head").press("End")
    cell.get_by_role("button", name="Save figure").click()
    expect(cell.get_by_text("Nothing was saved")).to_be_visible()
    expect(cell.get_by_text("Malformed prompt")).to_be_visible()
    expect(prompt).to_have_value("Rio de Janeiro>東京,東京>")
    shoot("5-faulty-prompt")

    enter(f'Rio de Janeiro>東京,東京>"{MARKUP}"|"{MARKUP}":Rio de Janeiro')
    expect(summary).to_contain_text(MARKUP)
    expect(picture.get_by_role("slider", name="Head")).to_have_value("3")
    cell.get_by_role("button", name="Save figure").click()
    expect(cell.get_by_text("explorer-1.png")).to_be_visible()
    assert (folder / "results" / "figures" / "explorer-1.pdf").exists()
    assert cell.locator("img").count() == 0
    shoot("6-labels")

    cell.get_by_label("Model", exact=True).select_option(label="shipped graphs")
    expect(summary).to_contain_text("Model: graphs")
    cell.get_by_label("Kind of graph").select_option(label="maze")
    expect(picture.locator(".pc-node")).to_have_count(900)
    picture.get_by_label("A click", exact=True).select_option(label="re-aims the search")
    picture.get_by_label("node (20, 20)").click()
    expect(summary).to_contain_text(re.compile(r"right for the new goal.*\(20, 20\) → stop"))
    picture.get_by_role("button", name="Play").click()
    picture.get_by_role("button", name="Play").wait_for()
    assert len(filled(page)) == 900
    shoot("7-maze")
    enter("Rio de Janeiro>東京|東京:Rio de Janeiro")
    expect(picture.locator(".pc-node")).to_have_count(2)


def test_the_explorer_and_the_training_curves(page, tmp_path):
    with jupyterlab(tmp_path, "JupyterLab Light") as address:
        page.goto(address)
        page.get_by_text("| Idle").wait_for()
        drive(page, tmp_path, "8")

        training = run_cell(page, 2)
        training.get_by_text("Planner(").wait_for()
        expect(training.locator(".progress-bar")).to_be_visible()
        expect(training.locator(".jp-RenderedImage img")).to_have_count(1)  # redrawn in place
        training.screenshot(path=SHOTS / "8-8-training.png")


def test_the_explorer_on_ipywidgets_7_in_the_dark(page, tmp_path):
    assert WIDGETS_7.is_dir(), "Run `make test-browser`, which installs ipywidgets 7.7."
    with jupyterlab(tmp_path, "JupyterLab Dark", WIDGETS_7) as address:
        page.goto(address)
        page.get_by_text("| Idle").wait_for()
        drive(page, tmp_path, "7.7")
        node = page.get_by_label("node 東京")
        expect(node.locator("text")).to_have_css("fill", "rgb(255, 255, 255)")
        expect(node.locator("rect").first).to_have_css("fill", "rgb(17, 17, 17)")
