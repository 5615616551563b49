"""The graphs model: against networkx, and against its own expansion in TransformerLens."""

import copy
import pickle
from itertools import islice, pairwise
from random import Random

import networkx as nx
import pytest
import torch
from transformers import GPT2LMHeadModel

import helpers
from helpers import files
from helpers.analysis import pairs
from helpers.storage import checkpoints
from helpers.studies.search import explanation
from helpers.studies.search.model import Search
from helpers.studies.search.planner import SearchPlanner, as_graphs
from helpers.studies.search.questions import any_tangle

SMALL = {"nodes": 10, "edges": 16}


@pytest.fixture(scope="module")
def graphs():
    return helpers.load("graphs")


@pytest.fixture
def small():
    return helpers.load("graphs", **SMALL)


def shaken(seed, loops):
    """With no weight left at zero, where a mistake in writing it out would not show."""
    net, generator = Search.random(3, seed), torch.Generator().manual_seed(0)
    for weight in net.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return SearchPlanner(net, **SMALL, loops=loops)


def mixed(planner):
    problems = planner.sample("scc", 4) + planner.sample("dag", 2, nodes=5)
    words = helpers.Problem([("b", "a"), ("b", "c"), ("a", "d"), ("c", "d")], "b", "d")
    return [*problems, *planner.sample("chains", 2), words, helpers.Problem([(0, 1)], 1, 1)]


def assert_shortest(graph, path, start, goal):
    assert (path[0], path[-1]) == (start, goal)
    assert all(graph.has_edge(*edge) for edge in pairwise(path))
    assert len(path) - 1 == nx.shortest_path_length(graph, start, goal)


@torch.no_grad()
def assert_same_logits(planner, problems):
    """TransformerLens on a padded batch, against the tied model on each problem alone."""
    net, batch, labels = planner.tied_copy(), planner.encode(problems), range(planner.config.nodes)
    named = [planner.vocab.index(token) for token in (*(f">{n}" for n in labels), ",")]
    for problem, logits in zip(problems, planner.run(batch), strict=True):
        numbered = as_graphs([problem], [list(labels)], [[problem.goal]])
        last = next(islice(net.states(numbered), planner.loops, None))
        tied = torch.zeros(len(problem.path), len(planner.vocab))
        scores = net.edge_scores(numbered, last.tally)
        tied[:, named] = net.logits(numbered, scores, torch.tensor([problem.path]))[0]
        torch.testing.assert_close(logits[batch.answer :][: len(tied)], tied, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("seed", "loops"), [(0, 0), (1, 1), (2, 5)])
def test_transformer_lens_gives_any_weights_logits(seed, loops):
    planner = shaken(seed, loops)
    assert_same_logits(planner, planner.sample("scc", 3) + planner.sample("dag", 2, nodes=5))


def test_the_shipped_model_is_tiny_and_expands_to_the_same_logits(graphs):
    assert sum(w.numel() for w in checkpoints.read_stored(graphs.path).weights.values()) < 100
    assert graphs.model.cfg.n_layers == graphs.loops + 2 == 43
    longest = helpers.Problem(nx.path_graph(41, nx.DiGraph), 0, 40)
    assert_same_logits(graphs, [*graphs.sample("scc", 1), longest])
    assert not graphs.solve(longest)[0].fault


@pytest.mark.parametrize("model", ["shipped", "hasty", "random"])
def test_solve_is_transformer_lenss_greedy_decoding_whether_right_or_wrong(model, small):
    hasty = helpers.load("graphs", **SMALL, loops=1)
    planner = {"shipped": small, "hasty": hasty, "random": shaken(3, None)}[model]
    problems = mixed(planner)
    tied = planner.solve(problems)
    assert any(path.fault for path in tied) == (model != "shipped")
    assert tied == [planner.solve(problem)[0] for problem in problems]
    planner.fast = False
    assert planner.solve(problems) == tied


@pytest.mark.parametrize(
    ("graph", "start", "goal"),
    [
        (nx.barbell_graph(6, 10), 0, 21),
        (nx.cycle_graph(41), 0, 19),
        (nx.cycle_graph(1003), 0, 502),
        (nx.Graph(nx.les_miserables_graph().edges), "Napoleon", "Brujon"),
        (nx.grid_2d_graph(30, 30), (0, 0), (29, 17)),
        (nx.lollipop_graph(100, 50), 149, 3),
    ],
)
def test_it_solves_two_way_graphs_with_no_option_set(graph, start, goal):
    planner = helpers.load("graphs")
    assert_shortest(graph, planner.solve(helpers.Problem(graph, start, goal))[0], start, goal)
    assert not planner._is_expanded


def test_it_solves_random_graphs_of_mixed_sizes_at_once(graphs):
    rng, problems = Random(0), []
    for _ in range(150):
        edges, _, goal = any_tangle(rng, rng.choice([8, 60, 300]))
        starts = sorted(nx.ancestors(nx.DiGraph(edges), goal) | {goal})
        problems.append(helpers.Problem(edges, rng.choice(starts), goal))
    for problem, path in zip(problems, graphs.solve(problems), strict=True):
        assert_shortest(problem.graph, path, problem.start, problem.goal)


def test_it_is_right_at_both_limits_and_refuses_more(graphs):
    """A hub of 19,000 edges waits while a frontier of 180,000 shares the attention with one."""
    crowd = [(a, b) for a in range(100, 2100) for b in range(10, 100)]
    crowd += [(b, 0) for b in range(10, 100)]
    race = [(4, 100), (4, 3), (3, 2), (2, 1), (1, 0), (5, 4), (5, 6), (6, 1), (7, 5), (8, 7)]
    edges = crowd + race + [(8, leaf) for leaf in range(2100, 20_000)] + [(9, 8)]
    problem = helpers.Problem(edges, 9, 0)
    assert len(problem.children) == 20_000 and len(edges) > 198_000
    assert graphs.solve(problem) == [[9, 8, 7, 5, 6, 1, 0]]
    with pytest.raises(ValueError, match="has 20001 and this model's limit is 20000"):
        graphs.solve(helpers.Problem([*edges, (20_000, 0)], 9, 0))
    with pytest.raises(ValueError, match="no model takes over 200,000"):
        helpers.Problem(((n, n + 1) for n in range(10**12)), 0, 1)


def test_each_loop_reaches_one_edge_farther_and_it_stops_by_itself(graphs):
    problems = graphs.sample("chains", 20, lengths=[30])
    assert any(path.fault for path in helpers.load("graphs", loops=29).solve(problems))
    assert not any(path.fault for path in helpers.load("graphs", loops=30).solve(problems))
    assert len(graphs.trace(problems[0]).held) - 1 == 31  # the last loop finds nothing new


def test_a_trace_shows_the_search_and_takes_other_goals(graphs):
    problem = helpers.Problem(nx.path_graph(100), 50, 99)
    assert graphs.trace(problem).path == list(range(50, 100))
    assert graphs.trace(problem, goals=[45, 60]).path == list(range(50, 44, -1))
    with torch.autocast("cpu"):
        assert graphs.trace(problem, goals=48).path == [50, 49, 48]
        assert explanation.agrees(graphs, problem)
    with pytest.raises(ValueError, match="goal 100 is not in the graph"):
        graphs.trace(problem, goals=[100])


def test_the_program_matches_the_shipped_weights_and_no_others(graphs):
    problems = graphs.sample("scc", 5) + graphs.sample("maze", 2, nodes=200)
    assert len(explanation.SOURCE.strip().splitlines()) <= 20
    assert all(explanation.agrees(graphs, problem) for problem in problems)
    for family in graphs.task.families:
        assert all(explanation.agrees(graphs, problem) for problem in graphs.sample(family, 3))
    assert not any(explanation.agrees(graphs.untrained(), problem) for problem in problems[:5])


def test_a_default_dtype_of_float64_changes_nothing():
    def weights_and_paths():
        planner = helpers.load("graphs", **SMALL)
        return planner.solve(planner.sample("scc", 2)), planner.weights()

    paths, weights = weights_and_paths()
    torch.set_default_dtype(torch.float64)
    try:
        again = weights_and_paths()
    finally:
        torch.set_default_dtype(torch.float32)
    assert again[0] == paths
    torch.testing.assert_close(again[1], weights)


def test_solve_follows_a_changed_model_and_then_keeps_to_its_size(small):
    (fits,), (larger,) = small.sample("chains", 1), small.sample("chains", 1, lengths=[7])
    untouched = copy.deepcopy(small)
    assert small.model is not None and not small.solve([fits, larger])[0].fault
    small.weights()["blocks.1.attn.q.weight"].zero_()
    assert small.weights()["blocks.2.attn.q.weight"].any()  # each layer's are its own
    small.weights()["unembed.weight"].zero_()
    assert small.solve(fits)[0].fault and not untouched.solve(fits)[0].fault
    for refused in (small.solve, untouched.encode):
        with pytest.raises(ValueError, match="give `nodes` and `edges` to `helpers.load`"):
            refused(larger)
    with pytest.raises(ValueError, match="has been changed"):
        small.trace(fits)


def test_it_is_saved_tied_until_it_is_changed(small, tmp_path):
    batch = small.encode(small.sample("scc", 2))
    for is_tied in (True, False):
        small.save(tmp_path / "m")
        assert checkpoints.read_stored(tmp_path / "m").kind == ("search" if is_tied else None)
        for again in (helpers.load(tmp_path / "m"), pickle.loads(pickle.dumps(small))):
            torch.testing.assert_close(again.run(batch), small.run(batch))
        small.weights()["blocks.2.attn.o.weight"].zero_()


def test_other_sizes_never_pass_for_the_stored_model(graphs, small):
    assert graphs.is_as_stored and not small.is_as_stored
    assert not helpers.load("graphs", loops=graphs.loops).is_as_stored  # it no longer stops itself


def test_the_tools_work_on_it(small):
    population = pairs.population(small, pairs.change_goal, "chains", 16)
    clean, corrupted = population.clean.problems[0], population.corrupted.problems[0]
    fast = helpers.patch(small, clean, corrupted).effect
    assert fast[-1, -1] == pytest.approx(1, abs=1e-2)
    assert helpers.patch_heads(small, population).effect[0, 0] == pytest.approx(1, abs=1e-2)
    circuit = helpers.find_circuit(small, population)
    read = set(zip(circuit.messages["layer"], circuit.messages["key"], strict=True))
    assert circuit.faithfulness.value > 0.9 and len(read) < len(circuit.ranking) / 5
    assert read >= {(0, "goal"), (1, "edge 1 back"), (2, "edge 2 back"), (3, "edge 3 back")}
    small.fast = False
    slow = helpers.patch(small, clean, corrupted).effect
    torch.testing.assert_close(slow, fast, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("graphs", {"loops": -1}, "loops is -1. Choose from 0 to 20000"),
        ("graphs", {"nodes": 257}, "nodes is 257.*no option set"),
        ("graphs", {"edges": 0}, "edges is 0"),
        ("trees", {"loops": 2}, "no looped block"),
        ("trees", {"nodes": 20}, "records that nodes is 16"),
    ],
)
def test_impossible_sizes_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        helpers.load(name, **options)


def test_every_sample_of_the_usual_size_fits_the_model(graphs, scc):
    for planner in (graphs, scc, helpers.load("graphs", edges=20)):
        for family in ("maze", "dag"):
            assert len(planner.encode(planner.sample(family, 2))) == 2


def test_lookahead_sizes_each_kind_of_graph_for_itself(graphs):
    table = helpers.lookahead(graphs, 2, graphs="3 arms", orders="shuffled", distances=200).table
    assert table[["distance", "accuracy"]].values.tolist() == [[200, 1]]


def test_the_stored_scores_are_the_shipped_models_and_the_docs_quote_them(graphs):
    stored = files.read_record(files.ROOT / "data" / "graphs.json")
    assert stored["sha256"] == files.sha256(graphs.path)
    (mazes,) = (row for row in stored["accuracy"] if row["set"] == "Maze-Hard")
    page = (files.ROOT / "docs" / "graphs-model.md").read_text(encoding="utf-8")
    assert f"{mazes['right'][0]:,} of {mazes['n']:,}" in page


def test_it_is_exported_as_a_gpt2_with_the_same_logits(small, tmp_path):
    small.export(tmp_path)
    problems = small.sample("scc", 8)
    batch, gpt2 = small.encode(problems), GPT2LMHeadModel.from_pretrained(tmp_path)
    theirs = gpt2(batch.tokens, position_ids=batch.position_ids).logits
    torch.testing.assert_close(theirs[batch.path], small.run(batch)[batch.path], atol=0.01, rtol=0)
    assert not any(path.fault for path in helpers.load(tmp_path).solve(problems))


def test_it_climbs_a_word_ladder_between_any_two_words(graphs):
    words = ["cold", "cord", "card", "ward", "warm", "word", "worm", "form", "farm", "hold"]
    ends = [(a, b) for a in words for b in words]
    ladder = nx.Graph((a, b) for a, b in ends if sum(map(str.__ne__, a, b)) == 1)
    paths = graphs.solve(helpers.Problem(ladder, *pair) for pair in ends)
    for pair, path in zip(ends, paths, strict=True):
        assert_shortest(ladder, path, *pair)
