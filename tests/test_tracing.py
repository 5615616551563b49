"""The tests of a search's direction, on models whose answer is known."""

from random import Random

import networkx as nx
import pytest
import torch

import helpers
from helpers.analysis.pairs import line_up
from helpers.studies.depth.tracing import QUERY, Trace, cross, trace_search, two_arms
from helpers.studies.handbuilt import controls as handbuilt_controls


@pytest.mark.parametrize(
    ("build", "direction", "arrivals"),
    [
        (helpers.handbuilt, "backward", [1, 2, 3]),
        (handbuilt_controls.forward, "forward", [4, 3, 2]),
    ],
)
def test_each_known_search_is_recognised(build, direction, arrivals):
    planner = build()
    problems = two_arms(planner, 4, 50)
    assert [path[1] for path in planner.solve(problems)] == [p.path[1] for p in problems]
    trace = trace_search(planner, problems[:16])
    assert trace.direction() == direction and trace.effect_on_other_edges().high < 0.05
    assert [layer.value for layer in trace.arrivals().values()] == pytest.approx(arrivals, abs=0.2)


def test_an_untrained_model_searches_neither_way():
    planner = helpers.handbuilt().untrained()
    assert trace_search(planner, two_arms(planner, 4, 16)).direction() == "neither way"


def test_the_trace_agrees_with_plain_hooks(trees):
    problems = two_arms(trees, 7, 4)
    effects = trace_search(trees, problems).effects()
    pairs = line_up(trees, [(problem, cross(problem, Random(0), 2)) for problem in problems])
    clean = trees.run_with_cache(pairs.clean)[1]

    def patch(resid, hook):
        return torch.cat([resid[:, :-3], clean[hook.name][:, -3:]], 1)

    for layer, traced in effects[2].items():
        logits = trees.run(pairs.corrupted, [(f"blocks.{layer}.hook_resid_post", patch)])[:, -1]
        effect = pairs.recovered(logits).sum() / pairs.gap.sum()
        assert traced == pytest.approx(float(effect), abs=1e-3)


@pytest.mark.parametrize("hops", range(1, 7))
def test_crossing_two_edges_moves_the_goal_to_the_other_arm(trees, hops):
    for problem in two_arms(trees, 7, 10):
        crossed = cross(problem, Random(0), hops)
        before, after = (
            nx.shortest_path(nx.DiGraph(p.edges), p.start, p.goal) for p in (problem, crossed)
        )
        assert nx.is_isomorphic(nx.DiGraph(problem.edges), nx.DiGraph(crossed.edges))
        assert after[-hops:] == before[-hops:] and not {*after[1:-hops]} & {*before}
        assert sum(a != b for a, b in zip(problem.edges, crossed.edges, strict=True)) == 2


def test_learning_the_middle_last_is_a_search_from_both_ends():
    known = torch.arange(6) >= torch.tensor([1, 3, 4, 2])[:, None]
    trace = Trace({QUERY: known.float().expand(8, -1, -1)}, torch.ones(8, 4))
    assert trace.direction() == "both ways"
    assert [delay.value for delay in trace.delays().values()] == [2, 1, -2]


def test_other_graphs_are_refused(trees):
    with pytest.raises(ValueError, match="two arms of one length"):
        trace_search(trees, trees.sample("uniform", 4))
