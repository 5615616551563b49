"""The program notebook's graphs, edits and readings, against networkx and a hand-built model."""

from functools import partial
from itertools import pairwise

import networkx as nx
import pytest
import torch
from program_tests import edits, picture, readings
from program_tests.verdicts import judge

import helpers
from helpers.analysis.interventions import Site, activations
from helpers.studies.programs import stored
from helpers.tasks import forks


@pytest.fixture(scope="module")
def twins(trees):
    return trees.encode_prompts(trees.sample(partial(forks.star, arms=2, length=4), 8))


@pytest.fixture(scope="module")
def rivals(scc):
    return scc.sample(partial(forks.rivals, length=4), 8)


@pytest.fixture(scope="module")
def by_hand():
    """A model that goes back one edge a layer, its channels, and some trees."""
    planner = helpers.load("handbuilt")
    batch = planner.encode_prompts(planner.sample(partial(forks.star, arms=2, length=4), 8))
    return planner, helpers.channels(planner), batch


@pytest.mark.parametrize(
    ("edited", "control", "n", "verdict"),
    [
        (90, 5, 100, "holds"),
        (30, 5, 100, "refuted"),
        (90, 50, 100, "refuted"),
        (55, 5, 100, "undecided"),
        (90, 22, 100, "undecided"),
        (4, 0, 4, "undecided"),
    ],
)
def test_a_verdict_needs_both_whole_intervals(edited, control, n, verdict):
    assert judge(torch.arange(n) < edited, torch.arange(n) < control)["verdict"] == verdict


def test_the_wrong_branch_is_the_longer_route_and_a_flip_makes_it_the_shorter(rivals):
    for problem in rivals:
        ends = problem.start, problem.goal
        longer = max(nx.all_simple_paths(problem.graph, *ends), key=len)
        assert edits.wrong_branch(problem) == longer
        flipped = nx.shortest_path(edits.flip(problem).graph, *ends)
        assert (flipped[1], len(flipped)) == (longer[1], len(problem.path))


@pytest.mark.parametrize("shorter_backward", [True, False])
def test_relisting_changes_only_the_order(rivals, shorter_backward):
    for problem in rivals:
        listed, route = edits.relist(problem, shorter_backward).edges, [*pairwise(problem.path)]
        assert sorted(listed) == sorted(problem.edges)
        assert [e for e in listed if e in route] == (route[::-1] if shorter_backward else route)


def test_mirroring_the_path_gives_the_other_arm(twins):
    right, wrong = edits.arms(twins)
    on_path, on_other = (torch.eye(16)[arm].sum(1)[:, None, None] for arm in (right, wrong))
    assert (on_path + edits.exchange(on_path, right, wrong)).equal(on_other)


def test_steps_below_are_differences_in_depth(twins):
    below = edits.steps_below(twins, 16)
    for row, token in twins.edges().nonzero().tolist():
        problem = twins.problems[row]
        depth = nx.shortest_path_length(problem.graph, problem.start)
        _, target = problem.edges[twins.edge_index[row, token]]
        expected = [depth[node] - depth[target] for node in depth]
        assert below[row, token, 0, [*depth]].tolist() == expected


def test_a_random_control_is_as_large_and_points_elsewhere():
    change = torch.ones(4, 3, 128) * torch.arange(1, 4)[:, None]
    control = edits.at_random(change)
    torch.testing.assert_close(control.norm(dim=-1), change.norm(dim=-1))
    assert torch.cosine_similarity(control, change, -1).abs().max() < 0.4


def test_a_change_into_the_values_moves_the_logits_and_not_that_heads_attention(trees, twins):
    change = edits.at_random(torch.ones(*twins.tokens.shape, trees.config.width))
    changes = edits.only_into(Site("v", 4), twins.edges(), change)
    before, after = (activations(trees, twins, "pattern", 4, edits=e) for e in ((), changes))
    torch.testing.assert_close(before, after, atol=1e-4, rtol=0)
    assert not edits.margins(trees, twins, changes).allclose(edits.margins(trees, twins))


def test_an_isolated_edge_reads_only_itself(trees, twins):
    changes = edits.isolate_edges(trees, twins)
    patterns = activations(trees, twins, "pattern", range(1, 5), edits=changes).sum((1, 2))
    others = twins.edge_index[:, :, None] != twins.edge_index[:, None]
    assert patterns[others & twins.edges()[:, :, None]].max() == 0


@pytest.mark.parametrize(("layer", "held"), [(1, "the goal"), (2, "the node 1 back")])
def test_the_main_term_of_a_hand_built_model_is_its_wiring(by_hand, layer, held):
    _, found, batch = by_hand
    term = readings.main_term(found, batch, found.read(batch), layer)
    assert (term["which holds"], term["which there holds"]) == (held, "target")


def test_a_model_that_treats_labels_alike_has_a_ceiling_of_one(by_hand):
    planner, found, batch = by_hand
    on_itself = torch.eye(len(batch.index)).expand_as(activations(planner, batch, "pattern"))
    shared = readings.shared_attention(found, batch, on_itself)
    assert shared["the ceiling"].min() > 0.99
    assert shared["the program"][:, :3].max() < 0.05


def test_the_pictures_code_is_from_the_printed_program():
    program, main_terms = stored.load("trees"), stored.runs().loc["trees"]
    for layer, block in enumerate(program.source.split("# Layer")[1:]):
        lines = picture.lines_of(program, layer, main_terms[f"layer {layer}"])
        assert len(lines) == (2 if layer else 1)
        for line in lines:
            name, term = line.replace(" + …", "").split(" = ")
            assert f"{name} = " in block
            assert term.startswith("…") or term.removeprefix("look @ (").rstrip(")") in block
