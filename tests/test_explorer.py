"""The explorer, driven from Python. tests/test_browser.py drives it in a browser."""

import base64
import contextlib

import networkx as nx
import numpy as np
import pytest

import helpers
from helpers import files
from helpers.analysis.pairs import unscored
from helpers.drawing import choices
from helpers.drawing import explorer as explorer_module
from helpers.drawing.picture import standalone
from helpers.drawing.typed import read_prompt, write_prompt
from helpers.drawing.views import View


@pytest.fixture
def explorer(trees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return helpers.explore(trees, files.example("tree"))


def save(explorer):
    explorer.children[0].children[-1].click()


def offered(control):
    return [value for _, value in control.options if value]


def test_each_control_changes_the_picture(explorer):
    seen = [(explorer.picture.scene, explorer.picture.place)]
    for name, value in (
        ("layer", 2),
        ("position", 3),
        ("goal", "11"),
        ("start", "5"),
        ("order", "backward"),
        ("switch off", ("layer 3 head 0",)),
        ("family", "twin"),
        ("prompt", "0 -> 1; 0 -> 2 | 2:0"),
        ("model", "shipped scc"),
        ("head", 3),
    ):
        explorer.controls[name].value = value
        shown = explorer.picture.scene, explorer.picture.place
        assert explorer.message.value == "" and shown not in seen, name
        seen.append(shown)
    assert explorer.picture.value.startswith(b"\x89PNG")


def test_the_picture_holds_the_models_attention(scc):
    (problem,) = scc.sample("scc", 1, lengths=[4])
    view = helpers.explore(scc, problem).picture
    batch = scc.encode(problem, scc.solve(problem))
    _, cache = scc.run_with_cache(batch)
    expected = np.stack([cache["pattern", layer][0, :, batch.start :] for layer in range(6)])
    levels = np.frombuffer(base64.b64decode(view.scene["attention"]), np.uint8)
    np.testing.assert_allclose((levels.reshape(expected.shape) / 255) ** 2, expected, atol=0.005)


def test_comparisons(explorer):
    explorer.controls["other goal"].value = "11"
    assert str(explorer.view.other) == files.example("tree, other goal")
    assert explorer.comparison.value
    explorer.controls["rewire"].value = "6>1"
    explorer.controls["to leave"].value = "10"
    assert str(explorer.view.other) == files.example("tree, one edge changed")
    assert not explorer.controls["other goal"].value
    explorer.controls["rewire"].index = 0
    assert explorer.view.other is None and explorer.picture.scene["comparison"] is None


def test_the_lists_offer_what_can_be_compared_and_nothing_else(explorer):
    off_the_path = {"2", "7", "9", "10", "11", "12", "13", "14", "15"}
    assert set(offered(explorer.controls["other goal"])) == off_the_path
    assert offered(explorer.controls["rewire"]) == ["8>5", "5>6", "6>1", "1>3", "3>0", "0>4"]
    explorer.controls["rewire"].value = "6>1"
    assert set(offered(explorer.controls["to leave"])) == off_the_path - {"11"} | {"5", "8"}


def test_the_sources_offered_are_those_found_by_trying_all(scc):
    (problem,) = scc.sample("scc", 1, lengths=[5])
    for index, (_, target) in enumerate(problem.edges):
        working = set()
        for source in problem.children:
            edges = [*problem.edges[:index], (source, target), *problem.edges[index + 1 :]]
            with contextlib.suppress(ValueError):
                unscored(scc, [(problem, helpers.Problem(edges, problem.start, problem.goal))])
                working.add(source)
        assert set(choices.other_sources(scc, problem, problem.edges[index])) == working


def test_the_given_order_comes_back(explorer):
    explorer.controls["order"].value = "backward"
    explorer.controls["goal"].value = "11"
    assert str(explorer.view.problem) != files.example("tree, other goal")
    explorer.controls["order"].value = "as given"
    assert str(explorer.view.problem) == files.example("tree, other goal")


def test_a_bad_choice_keeps_the_last_good_view(explorer):
    view = explorer.view
    explorer.controls["start"].value = "7"
    assert "unreachable" in explorer.message.value
    assert explorer.view == view and explorer.controls["start"].value == "8"


def test_a_faulty_prompt_and_its_message_stay_and_nothing_is_saved(explorer, tmp_path):
    explorer.controls["prompt"].value = "<b>"
    explorer.controls["layer"].value = 2
    save(explorer)
    assert explorer.controls["prompt"].value == "<b>"
    assert "&lt;b&gt;" in explorer.message.value and "Nothing was saved" in explorer.message.value
    assert not list(tmp_path.iterdir())
    explorer.controls["prompt"].value = ""
    assert explorer.controls["prompt"].value == files.example("tree")
    assert explorer.message.value == ""


def test_a_figure_names_its_model_and_what_is_off(trees):
    view = View(trees, trees.check("0>1,0>2|2:0"), off=((3, 0), (4, None)))
    heading = view.figure().get_suptitle()
    assert heading.startswith("Model: trees. Switched off: layer 3 head 0, layer 4 MLP.")


def test_any_labels_are_drawn_edited_and_saved(trees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = nx.DiGraph([("$\\frac$", 1), ("$\\frac$", "1"), (1, ("a", "b"))])
    explorer = helpers.explore(trees, helpers.Problem(graph, "$\\frac$", ("a", "b")))
    prompt = explorer.controls["prompt"]
    prompt.value = prompt.value.replace("|", ",1>東京|")
    assert explorer.view.problem.edges == (*graph.edges, (1, "東京"))
    explorer.controls["goal"].value = "'1'"
    assert explorer.view.problem.goal == "1"
    files.write("results/figures/explorer-1.png", b"an earlier figure")
    save(explorer)
    assert len(list(tmp_path.glob("results/figures/explorer-2.*"))) == 2


@pytest.mark.parametrize(
    "label", ["a>b", "x, y", 'say "hi"', "a-", " padded", "a\nb", "\\", "12", "007", -1, 2.5, (1,)]
)
def test_the_prompt_box_gives_back_the_problem_that_it_holds(label):
    problem = helpers.Problem([(0, label), (label, "end")], start=0, goal=label)
    assert read_prompt(write_prompt(problem), problem) == problem


@pytest.mark.parametrize(
    "text, message",
    [
        ("a>b,b>>c|c:a", "character 5, 'b>>c"),
        ("a>b", "Malformed prompt"),
        ('a>"b|b:a', "Close its quotes"),
        ("a>b|c:a", "unknown node"),
        ("0>1,1|1:0", "line 1, character 5"),
    ],
)
def test_a_faulty_prompt_is_explained(explorer, text, message):
    with pytest.raises(ValueError, match=message):
        read_prompt(text, explorer.view.problem)


def test_a_model_is_built_only_when_chosen(trees, monkeypatch):
    loaded = []
    monkeypatch.setattr(explorer_module, "load", lambda name: loaded.append(name) or trees)
    model = helpers.explore(trees).controls["model"]
    assert loaded == []
    for option in model.options[::-1] * 2:
        model.value = option
    assert loaded == list(files.SHIPPED[::-1])


def test_a_change_of_model_keeps_the_graph_or_hands_it_back(explorer):
    explorer.controls["model"].value = "shipped scc"
    assert explorer.view.prompt == files.example("tree")
    explorer.controls["prompt"].value = "0>1,1>0|1:0"
    explorer.controls["model"].value = "this model"
    assert "0&gt;1,1&gt;0|1:0" in explorer.message.value and len(explorer.view.problem.edges) == 15


def test_a_new_explorer_sees_edited_weights(own):
    before = helpers.explore(own, files.example("tree")).picture.scene
    own.model.state_dict()["blocks.3.attn.o.weight"].zero_()
    after = helpers.explore(own, files.example("tree")).picture.scene
    assert after["attention"] != before["attention"]
    assert (before["model"], after["model"]) == ("trees", "trees, changed since it was loaded")


def test_the_standalone_picture_is_small(trees):
    assert len(standalone(trees, files.example("tree"))) < 100_000
