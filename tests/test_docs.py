"""The Python in the manual runs, a page at a time and in order, as a reader would paste it."""

import re
from collections import Counter

import pytest

import helpers
from helpers import files
from helpers.studies.goals import audit
from helpers.studies.programs import stored

MANUAL = [files.ROOT / "README.md", *files.ROOT.glob("[dn]*/*.md")]
STORED_RUNS = ("goals", "graphs", "cues")
NOTEBOOKS = list(files.ROOT.glob("notebooks/*.py"))


def run(page, heading=""):
    """The page's cells, from a heading on."""
    text = (files.ROOT / page).read_text(encoding="utf-8")
    text = text[text.index(heading) :]
    cells, namespace = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M), {}
    assert cells
    for cell in cells:
        exec(cell, namespace)
    return namespace


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readme():
    assert run("README.md")["planner"].solve("0>3,3>5,0>2|5:0") == [[0, 3, 5]]


def test_the_page_on_channels():
    page = run("docs/channels.md")
    assert page["found"].table(page["prompt"], layer=1).loc["head 1.0"].idxmax() == 2
    assert page["path"] == [0, 4, 5, 6] and page["path"].fault is None


def test_the_api_page():
    assert len(run("docs/api.md")["shares"]) == 14  # two embeddings, six heads and six MLPs


def test_the_tutorial_finds_what_its_text_says(capsys):
    run("docs/first-experiment.md")
    found = re.findall(r"(layers .* back): ([\d.]+)", capsys.readouterr().out)
    assert len(found) == 4
    assert [case for case, right in found if float(right) < 0.9] == ["layers [1, 2], edge 1 back"]


def test_edge_attribution_on_the_export_finds_the_goal():
    namespace = run("docs/other-models.md")
    embeddings = {
        node.position: abs(score)
        for node, score in namespace["result"].node_scores.items()
        if node.kind == "embed"
    }
    assert max(embeddings, key=embeddings.get) == namespace["pair"].clean.goal


def test_there_is_little_enough_to_read():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 17_000
    assert len(NOTEBOOKS) <= 13


def test_the_readme_opens_with_a_few_short_findings():
    text = (files.ROOT / "README.md").read_text(encoding="utf-8")
    opening = text.split("## What we found")[1].split("\n## ")[0]
    assert 1 <= len(re.findall(r"^\d+\. ", opening, re.M)) <= 5
    assert len(opening.split()) <= 200 and opening.count("![") == 1


def test_the_readmes_figures_are_those_of_the_stored_runs():
    text = " ".join((files.ROOT / "README.md").read_text(encoding="utf-8").split())
    data = {name: files.read_record(files.ROOT / "data" / f"{name}.json") for name in STORED_RUNS}
    tests = stored.load("trees").tests
    assert f"solves {tests['program'].iloc[0].value:.1%} of trees" in text
    assert tests["passed"].tolist() == [True, False, True, False, False]

    aimed = {name: run["new goal"]["goal channel"] for name, run in data["goals"]["models"].items()}
    share, _, _, n = aimed["trees"]
    assert f"in {round(share * n):,} of {n:,} trials" in text
    assert f"works only {aimed['language'][0]:.0%} of the time" in text

    (mazes,) = (row for row in data["graphs"]["accuracy"] if row["set"] == "Maze-Hard")
    assert f"solves {mazes['right'][0]:,} of {mazes['n']:,} large mazes" in text
    numbers = sum(weight.numel() for weight in helpers.load("graphs").tied_copy().parameters())
    assert f"A model of {numbers} numbers" in text

    cued, right = data["cues"]["models"], Counter()
    for model in cued:
        follows = audit.STATED if model["obeys"] > 0.5 else audit.CUE
        right.update(sign for sign, guess in audit.guesses(model).items() if guess == follows)
    assert f"We trained {len(cued)} small models" in text
    assert (
        f"{right['attention']} of them rightly by their attention, and {right['accuracy']} by"
        in text
    )


def test_links_lead_somewhere():
    for page in [*MANUAL, files.ROOT / "CHANGELOG.md", *NOTEBOOKS]:
        for path, heading in re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert heading in slugs, (page.name, path, heading)


def test_code_names_only_pages_that_exist():
    for source in files.ROOT.glob("[hns]*/**/*.py"):
        for page in re.findall(r"docs/[\w-]+\.md", source.read_text("utf-8")):
            assert (files.ROOT / page).exists(), (source.name, page)


def test_the_graphs_models_page():
    page = run("docs/graphs-model.md")
    assert len(page["path"]) == 49 + 20 + 1  # the cells on any shortest way across an open grid
    (near,) = page["hasty"].solve(helpers.Problem(page["problem"].graph, (0, 0), (0, 5)))
    assert near == [(0, column) for column in range(6)]
    assert (page["larger"].config.nodes, page["larger"].config.edges) == (34, 156)


def test_the_page_on_prosqa_shows_the_question_that_it_draws():
    question = run("docs/language.md", heading="## ProsQA")["question"]  # the rest needs GPT-2
    text = (files.ROOT / "docs" / "language.md").read_text(encoding="utf-8")
    assert f'"{question.answer}"' in text and str(question.problem.path).replace("'", '"') in text
