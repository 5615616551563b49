"""The explorer, driven from Python. tests/test_browser.py drives it in a browser."""

import base64
import contextlib
import re
from dataclasses import replace
from random import Random

import networkx as nx
import numpy as np
import pytest
import tiny_models
import torch

import helpers
from helpers import Format, files
from helpers.analysis.pairs import line_up
from helpers.explorer import widget as explorer_module
from helpers.explorer.one_problem import moves
from helpers.explorer.picture import scene, standalone
from helpers.explorer.views import PATH, View
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.studies.programs import stored

CYCLE = "0 > 1, 1 > 2, 2 > 0 | 2:0"


@pytest.fixture
def explorer(trees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return helpers.explore(trees, files.example("tree"))


def save(explorer):
    explorer.children[1].children[-1].click()


def click(explorer, *request):
    explorer.picture._handle_custom_msg(list(request), [])


def offered(control):
    return [value for _, value in control.options if value]


def test_each_control_changes_the_picture(explorer):
    seen = [explorer.picture.scene]
    for name, value in (
        ("goal", "11"),
        ("start", "5"),
        ("order", "backward"),
        ("toggle", [3, 0]),
        ("family", "twin"),
        ("prompt", "0 -> 1; 0 -> 2 | 2:0"),
        ("model", "shipped scc"),
        ("earlier", files.example("tree")),
    ):
        if name in explorer.controls:
            explorer.controls[name].value = value
        else:
            click(explorer, name, value)
        assert explorer.message.value == "" and explorer.picture.scene not in seen, name
        seen.append(explorer.picture.scene)
    explorer.picture.place = [2, 3, 1]
    assert (explorer.view.layer, explorer.view.head, explorer.view.position) == (2, 3, 1)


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
    assert explorer.picture.scene["comparison"]["summary"] == (
        "The other problem has the goal 11. Model's path there (right): 8 → 5 → 6 → 1 → 3 → 0 → 11"
    )
    explorer.controls["rewire"].value = "6>1"
    explorer.controls["to leave"].value = "10"
    assert str(explorer.view.other) == files.example("tree, one edge changed")
    assert not explorer.controls["other goal"].value
    fig = explorer.view.comparison()
    assert "10>1 in place of 6>1. Model's path there (right): 8 → 7" in fig.get_suptitle()
    assert "where it was" in [text.get_text() for text in fig.legends[0].texts]
    assert "6>1 / 10>1" in [text.get_text() for text in fig.axes[2].get_xticklabels()]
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
                line_up(scc, [(problem, helpers.Problem(edges, problem.start, problem.goal))])
                working.add(source)
        assert set(dict(moves(scc, problem, problem.edges[index]))) == working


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
    explorer.picture.place = [2, 0, 0]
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


def test_a_refused_prompt_is_tried_on_the_next_model(explorer):
    explorer.controls["prompt"].value = CYCLE
    assert re.search("cycle.*“shipped scc” in the Model list", explorer.message.value)
    click(explorer, "goal", "11")
    assert explorer.controls["prompt"].value == CYCLE and explorer.view.problem.goal == 11
    explorer.controls["model"].value = "shipped scc"
    assert str(explorer.view.problem) == "0>1,1>2,2>0|2:0" and explorer.message.value == ""


def test_typed_text_is_never_lost(explorer):
    prompt, typed = explorer.controls["prompt"], ["a>b|b:a", "a>b,b>"]
    for text in typed:
        prompt.value = text
        explorer.controls["family"].index += 1
    explorer.controls["model"].value = "shipped scc"
    assert prompt.value == typed[1] and "Malformed" in explorer.message.value
    prompt.value = ""
    assert offered(explorer.controls["earlier"]) == [*typed[::-1], files.example("tree")]
    explorer.controls["earlier"].value = typed[0]
    assert explorer.view.problem.path == ["a", "b"]


def test_a_head_that_reads_no_edge_or_node_names_none(trees):
    view = View(trees, trees.check(files.example("tree")))
    attention = view.walk.attention.clone()
    attention[2] = view.walk.batch.colon[0] + 1e-4 * view.walk.batch.back(1)[0]
    vars(view)["walk"] = replace(view.walk, attention=attention)
    assert [text.get_text() for text in view.figure().axes[1].texts][:3] == ["goal: 4", "0>4", ""]


FORMATS = {
    "start first": Format("{source} - {target} ;", "# {start} @ {goal}", " {node}"),
    "an arrow of its own": Format(
        "{source} -> {target}", "from {start} to {goal} :", " -> {node}", end="stop"
    ),
}


@pytest.mark.parametrize("path", [[0, 3, 5], [0, 2], [0, 3, 5, 2]])
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_any_format_is_explored(format, path, monkeypatch):
    planner = Planner(Transformer.random(Config("trees", 2, 2, 32, 8, 7, format), 0))
    explorer = helpers.explore(planner)
    monkeypatch.setattr(
        planner, "solve", lambda *_, **__: [path]
    )  # random weights would write no path
    problem = helpers.Problem([(0, 3), (3, 5), (0, 2)], start=0, goal=5)
    explorer.controls["prompt"].value = format.text(problem)
    assert explorer.view.problem == problem and offered(explorer.controls["other goal"]) == ["2"]

    walk, drawn = explorer.view.walk, explorer.picture.scene
    named = {
        drawn["groups"][group]["name"]
        for token, group in zip(drawn["tokens"], drawn["tokenGroups"], strict=True)
        if token == "5"
    }
    assert named == {"3>5", "goal: 5", *["path: 5"] * (5 in path)}
    chances = planner.run(walk.batch)[0].softmax(-1)
    words = [*drawn["tokens"][: walk.steps[-1] + 1], format.end]
    assert words[-2] == str(path[-1])
    assert [words[step + 1] for step in walk.steps] == [*map(str, path[1:]), format.end]
    expected = [chances[step, planner.vocab.index(words[step + 1])] for step in walk.steps]
    torch.testing.assert_close(torch.tensor(walk.chances), torch.stack(expected))


def test_a_model_with_grouped_queries_is_explored(tmp_path):
    planner = helpers.load(tiny_models.make_model(tmp_path, "llama"), task="language")
    planner.weights()["ln_final.weight"].add_(500)  # so that there is an effect to compare
    explorer = helpers.explore(planner, tiny_models.PROBLEM)
    before = explorer.view.walk
    with torch.no_grad():
        theirs = tiny_models.plain(tmp_path)(before.batch.tokens, output_attentions=True)
    expected = torch.cat(theirs.attentions)[:, :, before.steps]
    torch.testing.assert_close(before.attention, expected, atol=1e-4, rtol=0)
    click(explorer, "toggle", [0, 3])
    explorer.controls["other goal"].value = "owl"
    assert explorer.message.value == "" and explorer.picture.scene["comparison"]
    assert not torch.allclose(
        explorer.view.walk.attention[1, :, 0, :9], before.attention[1, :, 0, :9]
    )


def test_switching_a_head_off_keeps_to_the_fast_path(own):
    click(explorer := helpers.explore(own), "toggle", [3, 0])
    assert explorer.view.off == ((3, 0),) and own._model is None


def test_a_model_is_built_only_when_chosen(trees, monkeypatch):
    loaded = []
    monkeypatch.setattr(explorer_module, "load", lambda name: loaded.append(name) or trees)
    model = helpers.explore(trees).controls["model"]
    assert loaded == []
    for option in model.options[::-1] * 2:
        model.value = option
    assert loaded == ["handbuilt", *files.SHIPPED[::-1]]


def test_a_change_of_model_keeps_the_graph_or_hands_it_back(explorer):
    explorer.controls["model"].value = "shipped scc"
    assert str(explorer.view.problem) == files.example("tree")
    explorer.controls["prompt"].value = "0>1,1>0|1:0"
    explorer.controls["model"].value = "this model"
    assert "Typed before" in explorer.message.value and len(explorer.view.problem.edges) == 15
    assert "0>1,1>0|1:0" in offered(explorer.controls["earlier"])


def test_a_sample_has_the_size_that_is_asked_for(explorer):
    explorer.sizes["Nodes"].value, explorer.sizes["Steps"].value = "9", "4"
    explorer.controls["family"].value = "twin"
    assert len(explorer.view.problem.children) == 9 and len(explorer.view.problem.path) == 5
    explorer.sizes["Steps"].value = "four"
    explorer.controls["family"].value = "deep"
    assert "Give a whole number" in explorer.message.value


def test_a_new_explorer_sees_edited_weights(own):
    before = helpers.explore(own, files.example("tree")).picture.scene
    own.model.state_dict()["blocks.3.attn.o.weight"].zero_()
    after = helpers.explore(own, files.example("tree")).picture.scene
    assert after["attention"] != before["attention"]
    assert (before["model"], after["model"]) == ("trees", "trees, not as in its file")


def test_the_standalone_picture_is_small(trees):
    assert len(standalone(trees, files.example("tree"))) < 100_000


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (files.ROOT / "docs" / "explorer.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)), {})
    written = {file.name for file in tmp_path.rglob("*.*")}
    assert written == {"picture.html", "layer-1.png", "layer-1.pdf"}


def two_chains(length=6):
    """Nodes 1 to `length` lead to the goal, and as many more are a dead end."""
    dead_end = [0, *range(length + 1, 2 * length + 1)]
    edges = [*nx.utils.pairwise(range(length + 1)), *nx.utils.pairwise(dead_end)]
    Random(0).shuffle(edges)
    return helpers.Problem(edges, start=0, goal=length)


def painted(picture, name, row, layer=None):
    """The nodes that a scene gives over half of the full colour."""
    variables = picture["knowledge"]["variables"]
    (variable,) = [v for v in variables if v["name"] == name and layer in (None, v["layer"])]
    keys = [node["key"] for node in picture["graph"]["nodes"]]
    levels = np.frombuffer(base64.b64decode(variable["values"]), np.int8).reshape(-1, len(keys))
    values = levels[row] * variable["unit"] / variable["full"]
    return {key for key, value in zip(keys, values, strict=True) if value > 0.5}


@pytest.fixture(scope="module")
def handbuilt():
    return helpers.load("handbuilt")


def test_channels_wait_for_the_first_picture_and_are_found_again_only_after_an_edit():
    planner = Planner(Transformer.random(Config("trees", 3, 1, 16, 7, 6), 0))
    explorer = helpers.explore(planner, two_chains(3))
    assert explorer.picture.scene["knowledge"] is None
    click(explorer, "learn", None)
    assert {v.layer for v in explorer.view.variables if v.head == 0} == {0, 1, 2}
    assert helpers.explore(planner).picture.scene["knowledge"]

    planner.weights()["blocks.2.attn.o.weight"].zero_()
    click(explorer, "goal", "6")
    assert explorer.picture.scene["knowledge"] is None
    click(explorer, "learn", None)
    assert {v.layer for v in explorer.view.variables if v.head == 0} == {0, 1}


def test_each_token_is_painted_with_what_the_wiring_gives_it(handbuilt):
    problem = two_chains(4)
    picture = scene(View(handbuilt, problem), wait=True)
    for layer in range(4):
        assert painted(picture, f"head {layer}.0", len(problem.edges)) == {str(4 - layer)}
    for row, (source, _) in enumerate(problem.edges):
        assert painted(picture, "head 0.0", row) == {str(source)}
    assert picture["program"] is None
    assert not painted(scene(View(handbuilt, problem, off=((2, 0),))), "head 2.0", 8)


def test_each_layer_has_its_lines_of_the_program_of_these_very_weights(trees):
    layers, program = scene(View(trees, two_chains()))["program"], stored.load("trees")
    for name, (layer, head) in zip(program.variables, program.machine.written_by(), strict=True):
        if head is not None:
            assert [n for n, lines in enumerate(layers) if f"\n{name} = " in lines] == [layer]
    assert all(line in program.source for lines in layers for line in lines.splitlines())
    assert scene(View(trees.untrained(), two_chains()))["program"] is None


def test_an_aim_is_judged_as_solve_judges_it_even_with_a_goal_out_of_reach(handbuilt):
    problem = handbuilt.check("9>0,9>8,0>1,1>2,0>3,3>4|2:0")
    view = View(handbuilt, problem, aim=(8, 4))
    assert view.judged.goal == 4 and "(right for the new goal)" in view.summary()


def test_the_pruned_model_paints_no_dead_end():
    pruned = helpers.load("pruned", loops=3, nodes=13, edges=12)
    picture = scene(View(pruned, two_chains()), wait=True)
    held = [painted(picture, f"head {layer}.0", 12) for layer in range(4)]
    assert all(held) and set().union(*held) - {"0"} == {*"123456"}
    assert picture["model"] == "pruned"  # another size is no edit


def test_a_model_with_no_channels_to_find_says_why():
    planner = Planner(Transformer.random(Config("trees", 1, 1, 16, 4, 3), 0))
    click(explorer := helpers.explore(planner), "learn", None)
    assert "There are 4 labels" in explorer.picture.scene["knowledge"]["fault"]
    assert explorer.message.value == ""


def test_the_leading_child_is_that_of_a_model_without_the_layers_between(scc):
    (problem,) = scc.sample("scc", 1, lengths=[4])
    walk = View(scc, problem).walk
    for layer in range(6):
        outputs = [
            f"blocks.{n}.hook_{part}_out" for n in range(layer + 1, 5) for part in ("attn", "mlp")
        ]
        logits = scc.run(walk.batch, [(name, lambda x, hook: 0 * x) for name in outputs])[0]
        for token, node, leads in zip(walk.steps, walk.path, walk.leads, strict=True):
            ids = [scc.vocab.index(f">{child}") for child in problem.children[node]]
            torch.testing.assert_close(
                leads[layer], logits[token].softmax(-1)[ids], atol=1e-4, rtol=0
            )


def test_a_click_aims_the_search_and_leaves_the_prompt(handbuilt):
    explorer = helpers.explore(handbuilt, prompt := "0>1,1>2,0>3,3>4,5>0|2:0")
    click(explorer, "aim", ["4"])
    assert explorer.controls["prompt"].value == prompt and explorer.view.walk.path == [0, 3, 4]
    assert "right for the new goal" in explorer.picture.scene["summary"]
    assert painted(explorer.picture.scene, "head 1.0", 5) == {"3"}
    assert "Re-aimed at 4" in explorer.view.figure().get_suptitle()
    click(explorer, "aim", ["5"])
    assert "unreachable" in explorer.message.value and explorer.view.aim == (4,)
    click(explorer, "aim", [])
    assert explorer.view.walk.path == [0, 1, 2]


def test_a_saved_view_of_a_token_names_its_variable(handbuilt):
    problem = two_chains(3)
    for token, who in ((PATH, "node 0"), (3, "edge {}>{}".format(*problem.edges[3]))):
        fig = View(handbuilt, problem, layer=2, token=token).figure()
        assert fig.axes[0].get_title() == f"what {who} holds in head 2.0, after layer 2"
        assert "each node's value in head 2.0" in [ax.get_ylabel() for ax in fig.axes]
    assert f"[0, 0, 0, {PATH}]" in standalone(handbuilt, problem, knows=True)
    for wrong in ({"token": 6}, {"token": PATH, "variable": "head 3.0"}):
        with pytest.raises(ValueError, match=[*wrong][-1]):
            View(handbuilt, problem, **wrong).figure()


@pytest.fixture(scope="module")
def graphs():
    return helpers.load("graphs")


def test_the_graphs_model_paints_only_what_leads_to_the_goal_and_keeps_it_to_the_end(graphs):
    picture = scene(View(graphs, two_chains()))
    for layer in range(picture["layers"]):
        reached = painted(picture, "reached", 0, layer)
        assert reached == {str(node) for node in range(max(0, 6 - layer), 7)}
    first, loop, *_, last = picture["program"]
    assert "{goal}" in first and "reached | found" in loop and "rise" in last
    assert scene(View(helpers.load("graphs", nodes=13), two_chains()))["model"] == "graphs"


def test_a_maze_of_30_by_30_is_traced_aimed_and_fills_its_figure(graphs):
    explorer = helpers.explore(graphs)
    explorer.controls["family"].value = "maze"
    maze = explorer.view.problem
    assert set(maze.children) == set(nx.grid_2d_graph(30, 30))
    near = nx.single_source_shortest_path_length(maze.graph, maze.goal, 20)
    assert painted(explorer.picture.scene, "reached", 0, 20) == set(map(str, near))

    goals = [(0, 0), (15, 15)]
    click(explorer, "aim", [str(goal) for goal in goals])
    steps, _ = nx.multi_source_dijkstra(maze.graph, set(goals), maze.start)
    path = explorer.view.walk.path
    assert nx.is_path(maze.graph, path) and path[-1] in goals and len(path) == steps + 1
    assert explorer.message.value == "" and explorer.picture.scene["right"]

    fig = explorer.view.at(20, 0, 0, PATH).figure()
    fig.encode()
    assert fig.axes[0].get_position().width * fig.axes[0].get_position().height > 0.4


def test_a_graph_that_is_too_large_to_draw_is_refused(graphs):
    with pytest.raises(ValueError, match="draws up to 500 nodes"):
        helpers.explore(graphs, helpers.Problem(nx.path_graph(501), 0, 3))


def test_switching_off_a_part_of_the_graphs_model_starts_no_long_wait(graphs):
    click(explorer := helpers.explore(graphs, two_chains(2)), "toggle", [1, 0])
    assert explorer.view.off == ((1, 0),) and explorer.view.token is None
    assert "a minute or two" in explorer.message.value
