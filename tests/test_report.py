"""The report, made from the notebooks' stored outputs. Some tests need `make test-browser`."""

import base64
import io
import os
import re
import shutil
from html import unescape

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from helpers import drawing
from helpers.running import notebooks, report, reproduction
from helpers.running.findings import agreement, described, finding, listing

JARGON = r"\b(F1|AUC|R squared|induction|twin|logit|MLP|head|channel|fork|patch|probe|ablat)"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    names = [name for name in notebooks.EVERY if name in reproduction.IN_TURN]
    for name in names:
        shutil.copy(notebooks.pair(name)[1], folder)
    report.write(folder, names, reproduction.STORED)
    return folder


@pytest.fixture(scope="module")
def paper(out):
    return (out / "paper.html").read_text(encoding="utf-8")


@pytest.fixture
def page():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1366, "height": 768})


def part(html, tag):
    return re.search(f"<{tag}\\b.*?</{tag}>", html, re.S)[0]


def words(html):
    return unescape(re.sub("<.*?>", "", html, flags=re.S))


def test_the_opening_is_five_findings_in_200_plain_words_and_one_picture(paper):
    opening = part(paper, "header")
    assert 1 <= opening.count("<li>") <= 5 and opening.count("<figure") == 1
    text = words(opening[opening.index("</h1>") : opening.index("<figure")])
    assert len(text.split()) <= 200 and not re.findall(JARGON, text)


def test_what_is_not_folded_away_takes_ten_minutes_to_read(paper):
    """At 250 words a minute, without the programs."""
    in_sight = re.sub(r"<(style|script|details|pre)\b.*?</\1>", " ", paper, flags=re.S)
    assert len(words(in_sight).split()) <= 2500
    assert in_sight.count('<div class="answer">') == paper.count('<div class="answer">') > 0


def test_the_papers_figures_come_in_order_each_with_its_verdict(paper):
    listed = re.findall(r"Figure (\d): (.*\S)", words(part(paper, "nav")))
    judged = re.findall(r"<strong>Figure (\d): (.*?)\.</strong>", paper)
    assert listed == [(number, verdict.lower()) for number, verdict in judged]
    shown = re.findall(r">Figure (\d)([.:])", part(paper, "main"))
    assert shown == [(number, mark) for number in "12345" for mark in ".:"]


def test_every_link_leads_to_a_place_on_a_page(out):
    pages = {path.name: path.read_text(encoding="utf-8") for path in out.glob("*.html")}
    for name, html in pages.items():
        for link in re.findall(r'<a [^>]*href="(?!http)([^"]*)"', html):
            file, _, anchor = link.partition("#")
            target = pages[file or name]
            assert not anchor or target.count(f' id="{anchor}"') == 1, (name, link)


def test_every_figure_has_a_caption_and_every_table_follows_words(paper):
    assert 'alt=""' not in part(paper, "main")
    assert "...</td>" not in paper  # as pandas cuts a long cell
    assert not re.search(r"</(table|figure|h\d)>(\s|</?div[^>]*>|<style.*?</style>)*<table", paper)


def test_each_output_goes_where_its_note_says(tmp_path):
    def cell(shown):
        if hasattr(shown, "_repr_markdown_"):
            text, notes = shown._repr_markdown_()
            data, metadata = {"text/markdown": text}, {"text/markdown": notes}
        else:
            data, metadata = shown._repr_mimebundle_()
        output = new.new_output("display_data", data, metadata=metadata)
        return new.new_code_cell("the_code < 1", outputs=[output], **tagged)

    new, tagged = nbformat.v4, {"metadata": {"tags": ["report"]}}
    cells = [
        new.new_markdown_cell("# Does it plan?\n\nMethod."),
        new.new_markdown_cell("## Part\n[a](../docs/a.md) [b](claims.ipynb#Part)", **tagged),
        cell(agreement(2, "We agree", "Reasons.\n\nA table.")),
        new.new_markdown_cell("Folded.", metadata={"tags": ["evidence"]}),
        cell(described(drawing.figure()[0], "Figure 2. Axes.")),
        cell(listing("if a < b:\n    pass", "Our program")),
        cell(finding("It is **0.5 <b>right</b>.** More.", headline=True)),
    ]
    nbformat.write(new.new_notebook(cells=cells), tmp_path / "claims.ipynb")
    report.write(tmp_path, ["claims"])

    paper, own = ((tmp_path / f"{name}.html").read_text() for name in ("paper", "claims"))
    assert "It is 0.5 <b>right</b>.\n" in words(part(paper, "header"))
    order = ['href="#our-program"', "Figure 2. Axes.", "Reasons.", "<h2>Does it plan?", "More."]
    order += ["<h3>Part", 'a <a href="claims.html#Part">b', "if a &lt; b:\n    pass", "still open"]
    assert re.search(".*".join(map(re.escape, order)), paper, re.S)
    folds = re.findall("<details>.*?</details>", paper, re.S)
    assert [words(fold).split()[2] for fold in folds] == ["A", "Folded."]
    assert all(text in own and text not in paper for text in ("Method.", "the_code &lt; 1"))


@pytest.mark.browser
@pytest.mark.parametrize("width", [320, 768])
def test_no_page_is_wider_than_a_small_screen(page, out, width):
    page.set_viewport_size({"width": width, "height": 640})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    for path in out.glob("*.html"):
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach((fold) => (fold.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path.name
    assert not errors


@pytest.mark.browser
def test_the_contents_lead_to_a_program_that_is_folded_away(page, out):
    page.goto((out / "paper.html").as_uri())
    program = page.locator("#the-cycle-models-program")
    expect(program).to_be_hidden()
    page.get_by_role("link", name="The cycle model's program").click()
    expect(program).to_be_in_viewport()


@pytest.mark.browser
def test_figure_3_is_as_large_as_it_was_drawn_on_a_laptop(page, out):
    page.goto((out / "paper.html").as_uri())
    image = page.locator("#figure-3 img")
    drawn = Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").split(",")[1])))
    box = image.bounding_box()
    assert box["width"] >= 900
    assert box["height"] / box["width"] == pytest.approx(drawn.height / drawn.width, rel=0.01)


@pytest.mark.browser
@pytest.mark.parametrize("way_out", ["Back", "Escape", "Close"])
def test_an_enlarged_figure_holds_the_page_still_and_leaves_no_history(page, out, way_out):
    page.goto((out / "claims.html").as_uri())
    page.get_by_role("link", name="The report").click()
    button = page.locator("#figure-2 .enlarge")
    button.scroll_into_view_if_needed()
    before = page.evaluate("scrollY")
    button.click()
    expect(page.locator("#enlarged")).to_be_visible()
    for x, y in (3, 3), (600, 400):  # beside the figure, and over it
        page.mouse.move(x, y)
        page.mouse.wheel(0, 3000)
    page.keyboard.press("End")
    page.wait_for_timeout(400)
    assert page.evaluate("scrollY") == before > 0

    if way_out == "Back":
        page.go_back()
    elif way_out == "Escape":
        page.keyboard.press("Escape")
    else:
        page.get_by_role("button", name="Close").click()
    expect(page.locator("#enlarged")).to_be_hidden()
    page.wait_for_function("!history.state")
    assert page.url.endswith("paper.html") and page.evaluate("scrollY") == before
    page.go_back()
    assert page.url.endswith("claims.html")
