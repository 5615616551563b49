"""The looped model is an ordinary transformer, and one to which a node's label means nothing."""

import copy
import pickle
from random import Random

import networkx as nx
import pytest
import torch

import helpers
from helpers import files
from helpers.analysis import pairs
from helpers.inputs.recipes import make_recipe
from helpers.models.planner import Planner
from helpers.models.transformer import Transformer
from helpers.storage import checkpoints
from helpers.studies.depth import curriculum
from helpers.studies.depth.queries import FARTHEST
from helpers.studies.looped.expansion import expanded, expanded_config
from helpers.studies.looped.model import Design, Looped, read_rows
from helpers.studies.looped.planner import LoopedPlanner
from helpers.studies.looped.recipe import ARMS, LoopedRecipe

SMALL = {"loops": 3, "nodes": 12, "edges": 18}


@pytest.fixture(scope="module")
def graphs():
    return helpers.load("graphs")


@pytest.fixture
def small():
    return helpers.load("graphs", **SMALL)


def shaken(design):
    """With no weight left at zero, where a mistake in writing it out would not show."""
    net, generator = Looped.random(design, 0), torch.Generator().manual_seed(0)
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return net


def assert_same_logits(planner, problems, atol):
    """TransformerLens on a padded batch, against the tied model on each problem alone."""
    batch = planner.encode(problems)
    for problem, logits in zip(problems, planner.run(batch), strict=True):
        row = planner.encode([problem])
        read = read_rows(row.tokens, row.position_ids, row.index[None, row.answer :], row.encoder)
        (tied,) = planner._looped(read, planner.config.nodes)
        torch.testing.assert_close(logits[batch.answer :][: len(tied)], tied, atol=atol, rtol=0)


@pytest.mark.parametrize("design", [Design(8, 1, 0), Design(16, 3, 2), Design(4, 2, 20)])
def test_transformer_lens_gives_the_tied_models_logits(design):
    planner = LoopedPlanner(shaken(design), 9, 14)
    problems = planner.sample("scc", 3) + planner.sample("dag", 2, nodes=5)
    assert_same_logits(planner, [*problems, helpers.Problem([(0, 1)], 1, 1)], atol=2e-3)


def test_the_shipped_model_is_small_and_expands_to_the_same_logits(graphs):
    assert graphs.path.stat().st_size < 1e6
    assert (graphs.config.nodes, graphs.config.edges) == (41, 56)
    assert graphs.model.cfg.n_layers == graphs.loops + 2
    problems = graphs.sample("scc", 1) + graphs.sample("chains", 1, lengths=[20])
    assert_same_logits(graphs, problems, atol=2e-2)


def test_packed_rows_give_the_expanded_models_logits():
    recipe = make_recipe("graphs", nodes=12, layers=4, heads=2, width=8)
    net, encoder = shaken(recipe.design), recipe.config.encoder
    ordinary = expanded(
        net, expanded_config(net.design, "graphs", recipe.config.nodes, recipe.config.edges)
    )
    for group in recipe.batch(
        encoder, 5000, curriculum.longest(recipe.config.nodes, recipe.config.edges)
    ):
        tied = net(read_rows(group.tokens, group.position_ids, group.columns, encoder), 12)
        every = ordinary(group.tokens, group.position_ids, group.visible())
        asked = group.weights.any(-1)
        theirs = every.take_along_dim(group.columns[..., None], 1)
        torch.testing.assert_close(tied[asked], theirs[asked], atol=2e-3, rtol=0)


@pytest.mark.parametrize("loops", [0, 3])
def test_solve_is_transformer_lenss_greedy_decoding_whether_right_or_wrong(loops):
    planner = helpers.load("graphs", **SMALL | {"loops": loops})
    problems = planner.sample("scc", 8) + planner.sample("chains", 4)
    tied = planner.solve(problems)
    assert any(path.fault for path in tied) or loops
    planner.fast = False
    assert planner.solve(problems) == tied


def change_from_renaming(planner):
    """The most that a step's logit moves, under TransformerLens, when the nodes are renamed."""
    nodes = planner.config.nodes
    (problem,), new = planner.sample("dag", 1, nodes=12), Random(0).sample(range(nodes), nodes)
    edges = [(new[a], new[b]) for a, b in problem.edges]
    renamed = helpers.Problem(edges, new[problem.start], new[problem.goal])
    before, after = planner.model(planner.encode([problem, renamed]).tokens)[:, -2, -nodes:]
    return (after[new] - before).abs().max()


def test_renaming_the_nodes_only_renames_the_answer(small):
    assert change_from_renaming(small) < 1e-2
    assert change_from_renaming(Planner(Transformer.random(small.config, 0))) > 0.1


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
    torch.testing.assert_close(again[1], weights, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("graph", "start", "goal"),
    [
        (nx.path_graph(30), 12, 29),
        (nx.Graph(nx.karate_club_graph().edges), 16, 26),
        (nx.grid_2d_graph(5, 5), (0, 0), (4, 3)),
        (nx.circulant_graph(256, [1, 16]), 0, 35),
    ],
)
def test_it_solves_two_way_graphs_with_no_option_set(graph, start, goal):
    planner = helpers.load("graphs")
    (path,) = planner.solve(helpers.Problem(graph, start, goal))
    assert path in nx.all_shortest_paths(graph, start, goal)
    assert not planner._is_expanded


def test_more_loops_reach_farther(graphs):
    problems = graphs.sample("chains", 20, lengths=[24])
    right = [
        sum(not path.fault for path in helpers.load("graphs", loops=loops).solve(problems))
        for loops in (2, 6)
    ]
    assert right[0] <= 15 and right[1] >= 19


def test_solve_follows_a_changed_model_and_then_keeps_to_its_size(small):
    (fits,), (larger,) = small.sample("chains", 1), small.sample("chains", 1, lengths=[7])
    untouched = copy.deepcopy(small)
    assert small.model is not None and not small.solve([fits, larger])[0].fault
    small.weights()["unembed.weight"].zero_()
    assert small.solve(fits)[0].fault and not untouched.solve(fits)[0].fault
    for refused in (small.solve, untouched.encode):
        with pytest.raises(ValueError, match="give `nodes` and `edges` to `helpers.load`"):
            refused(larger)


def test_one_layers_weights_are_its_own(small):
    weights = small.weights()
    weights["blocks.1.attn.q.weight"].zero_()
    assert weights["blocks.2.attn.q.weight"].any()


def test_it_is_saved_tied_until_it_is_changed(small, tmp_path):
    batch = small.encode(small.sample("scc", 2))
    for is_tied in (True, False):
        small.save(tmp_path / "m")
        assert checkpoints.read_stored(tmp_path / "m").kind == ("looped" if is_tied else None)
        for again in (helpers.load(tmp_path / "m"), pickle.loads(pickle.dumps(small))):
            torch.testing.assert_close(again.run(batch), small.run(batch))
        small.weights()["blocks.2.mlp.out.weight"].zero_()


def test_other_sizes_never_pass_for_the_stored_model(graphs, small):
    assert graphs.is_as_stored and not small.is_as_stored


def test_the_tools_work_on_it(small, tmp_path):
    population = pairs.population(small, pairs.change_goal, "chains", 8)
    clean, corrupted = population.clean.problems[0], population.corrupted.problems[0]
    fast = helpers.patch(small, clean, corrupted).effect
    assert fast[-1, -1] == pytest.approx(1, abs=1e-2)
    assert helpers.patch_heads(small, population).effect.isfinite().all()
    assert helpers.find_circuit(small, population).faithfulness.value > 0.5
    small.export(tmp_path)
    small.fast = False
    torch.testing.assert_close(
        helpers.patch(small, clean, corrupted).effect, fast, atol=1e-2, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("graphs", {"loops": 33}, "loops is 33. Choose from 0 to 32"),
        ("graphs", {"nodes": 257}, "nodes is 257"),
        ("graphs", {"edges": 0}, "edges is 0"),
        ("trees", {"loops": 2}, "no looped block"),
        ("trees", {"nodes": 20}, "records that nodes is 16"),
    ],
)
def test_impossible_sizes_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        helpers.load(name, **options)


def test_a_graph_past_the_limit_is_refused(graphs):
    with pytest.raises(ValueError, match="has 257 and this model's limit is 256"):
        graphs.solve(helpers.Problem(nx.path_graph(257), 0, 1))


@pytest.mark.parametrize(
    ("settings", "width", "looped", "grow"),
    [
        ({}, 32, True, True),
        ({"family": "dag"}, 32, True, False),
        ({"init": "scc"}, 128, False, True),
        ({"init": "graphs"}, 32, True, False),
        ({"format": helpers.Format(step=" {node}")}, 192, False, True),
    ],
)
def test_the_defaults_follow_the_start_and_the_family(settings, width, looped, grow):
    recipe = make_recipe("graphs", **settings)
    assert (recipe.config.width, isinstance(recipe, LoopedRecipe), recipe.grow) == (
        width,
        looped,
        grow,
    )


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("graphs", {"sinusoids": False}, "Leave out sinusoids"),
        ("graphs", {"layers": 1}, "from 2 to 34"),
        ("graphs", {"init": "graphs", "heads": 2}, "init has 6 heads"),
        ("scc", {"init": "graphs"}, "for the task 'graphs'"),
    ],
)
def test_a_setting_that_the_looped_model_cannot_follow_is_refused(task, settings, message):
    with pytest.raises(ValueError, match=message):
        make_recipe(task, **settings)


def test_a_tied_model_trains_on_as_tied(graphs, tmp_path):
    settings = {"init": "graphs", "steps": 1, "nodes": 8, "layers": 4}
    further = helpers.train("graphs", "smoke", checkpoint=tmp_path / "m", **settings)
    before, after = (checkpoints.read_stored(p.path).weights for p in (graphs, further))
    assert further.loops == 2 and before.keys() == after.keys()
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-2


def test_the_weights_depend_on_the_seed_alone():
    before = torch.get_rng_state()
    first, again, other = (Looped.random(Design(4, 1, 1), seed).embed_label for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)
    assert torch.get_rng_state().equal(before)


def test_the_other_lessons_join_the_arms_gradually():
    recipe, rng = make_recipe("graphs", "full"), Random(0)

    def share_of_arms(step):
        names = [name for _ in range(50) for name in recipe.kinds(rng, step)]
        return sum(name in ARMS for name in names) / len(names)

    second = recipe.stages[0].steps
    assert share_of_arms(second - 1) == 1
    assert 1 > share_of_arms(second + 50) > 0.7 > 0.3 > share_of_arms(second + 1000)


def test_training_never_asks_for_a_goal_past_forty_edges_or_more_loops_than_the_default():
    recipe, farthest = make_recipe("graphs", "full"), 0
    encoder, reach = (
        recipe.config.encoder,
        curriculum.longest(recipe.config.nodes, recipe.config.edges),
    )
    steps = *range(recipe.main_steps - 5, recipe.main_steps + 5), recipe.steps - 1
    for group in (g for step in steps for g in recipe.batch(encoder, step, reach)):
        assert group.loops <= recipe.design.loops
        rows = read_rows(group.tokens, group.position_ids, group.columns, encoder)
        for edges, questions, weights in zip(*rows, group.weights, strict=True):
            graph = nx.DiGraph(edges[edges[:, 0] >= 0].tolist())
            for goal, node in questions[weights.any(-1)].tolist():
                farthest = max(farthest, nx.shortest_path_length(graph, node, goal))
    assert farthest == FARTHEST == 40


def test_the_last_review_has_large_crowds_and_hubs():
    recipe, rng = make_recipe("graphs", "full"), Random(0)
    size, reach = (
        (recipe.config.nodes, recipe.config.edges),
        curriculum.longest(recipe.config.nodes, recipe.config.edges),
    )
    taught = {name for _ in range(50) for name in recipe.kinds(rng, recipe.steps - 1)}
    assert {"throng", "hubs"} <= taught

    def drawn(name):
        shapes = (curriculum.LESSONS[name](rng, reach, *size)(rng) for _ in range(20))
        return [(nx.DiGraph(edges), goal) for edges, _, goal in shapes]

    assert min(len(nx.ancestors(graph, goal)) for graph, goal in drawn("throng")) > 120
    assert max(degree for graph, _ in drawn("hubs") for _, degree in graph.out_degree) > 36


def test_a_released_tied_runs_state_opens_and_can_be_trained_on(tmp_path):
    """It held an ordinary model, with the tied weights beside the optimiser's."""
    net = Transformer.random(make_recipe("graphs", "original", layers=2, width=16).config, 0)
    notes = {"step": 1, "recipe": {"stages": [[8, [0, 1], 41, 8, 1.0]]}}
    checkpoints.save(tmp_path / "old", net, notes, {"tied.embed_label": torch.ones(5, 4)})
    torch.testing.assert_close(helpers.load(tmp_path / "old").weights(), dict(net.state_dict()))
    recipe = make_recipe("graphs", init=files.checkpoint_path(tmp_path / "old"))
    assert not isinstance(recipe, LoopedRecipe) and recipe.config == net.config


def test_a_looped_run_is_found_again_once_its_init_is_gone(tmp_path):
    LoopedPlanner(Looped.random(Design(8, 3, 1), 0), 8, 12).save(tmp_path / "start")
    settings = {"checkpoint": tmp_path / "m", "init": tmp_path / "start", "steps": 1, "nodes": 8}
    first = helpers.train("graphs", "smoke", **settings)
    (tmp_path / "start").unlink()
    assert helpers.train("graphs", "smoke", **settings).config == first.config


def test_every_sample_of_the_usual_size_fits_the_model(graphs, scc):
    for planner in (graphs, scc, helpers.load("graphs", edges=20)):
        for family in ("maze", "dag"):
            assert len(planner.encode(planner.sample(family, 2))) == 2


def test_lookahead_sizes_each_kind_of_graph_for_itself(graphs):
    table = helpers.lookahead(graphs, 2, graphs="3 arms", orders="shuffled", distances=20).table
    assert table[["distance", "accuracy"]].values.tolist() == [[20, 1]]
