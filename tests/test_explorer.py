import networkx as nx
import pytest

import helpers
from helpers import files


@pytest.fixture
def explorer(trees):
    return helpers.explore(trees, files.example("tree"))


def test_each_control_changes_the_picture(explorer):
    seen = {explorer.picture.value}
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
        assert explorer.message.value == "" and explorer.picture.value not in seen, name
        seen.add(explorer.picture.value)


def test_comparisons(explorer):
    explorer.controls["other goal"].value = "11"
    assert (
        str(explorer.view.other) == files.example("tree, other goal") and explorer.comparison.value
    )
    explorer.controls["other goal"].index = 0
    explorer.controls["rewire"].value = "6>1"
    explorer.controls["to leave"].value = "10"
    assert str(explorer.view.other) == files.example("tree, one edge changed")


@pytest.mark.parametrize(
    "name, value, message",
    [("prompt", "<b>", "&lt;b&gt;"), ("start", "7", "unreachable"), ("other goal", "0", "no fork")],
)
def test_bad_input_keeps_the_last_good_view(explorer, name, value, message):
    view, picture = explorer.view, explorer.picture.value
    explorer.controls[name].value = value
    assert message in explorer.message.value
    assert (explorer.view, explorer.picture.value) == (view, picture)
    assert (explorer.controls[name].value == value) == (name == "prompt")


def test_any_labels_are_drawn_saved_and_copied(trees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = nx.DiGraph([("$\\frac$", 1), ("$\\frac$", "1"), (1, ("a", "b"))])
    explorer = helpers.explore(trees, helpers.Problem(graph, "$\\frac$", ("a", "b")))
    assert len(trees.solve(explorer.controls["prompt"].value)[0]) == 3
    explorer.controls["goal"].value = "'1'"
    assert explorer.view.problem.goal == "1"
    for _ in range(2):
        explorer.children[0].children[-1].click()
    assert len(list(tmp_path.glob("results/figures/*.png"))) == 2


def test_a_change_of_model_keeps_the_graph_or_hands_it_back(explorer):
    explorer.controls["model"].value = "shipped scc"
    assert explorer.view.prompt == files.example("tree")
    explorer.controls["prompt"].value = "0>1,1>0|1:0"
    explorer.controls["model"].value = "this model"
    assert "0&gt;1,1&gt;0|1:0" in explorer.message.value and len(explorer.view.problem.edges) == 15


def test_a_new_explorer_sees_edited_weights():
    planner = helpers.load("trees")
    before = helpers.explore(planner, files.example("tree")).picture.value
    planner.model.state_dict()["blocks.3.attn.o.weight"].zero_()
    assert helpers.explore(planner, files.example("tree")).picture.value != before
