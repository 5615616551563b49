"""The tests of a search's direction and growth, on models whose answer is known."""

import pytest
import torch

import helpers
from helpers.analysis import depth
from helpers.models import controls


def traced(planner, length=4, order="shuffled", **options):
    return depth.trace(planner, depth.chains(planner, length, 16, order), **options)


@pytest.mark.parametrize(
    ("build", "length", "order", "direction", "growth", "arrivals"),
    [
        (helpers.handbuilt, 4, "shuffled", "backward", "steps", [1, 2, 3]),
        (controls.forward, 4, "shuffled", "forward", "steps", [4, 3, 2]),
        (controls.doubling, 7, "forward", "backward", "merging", [1, 2, 2, 3, 3, 3]),
    ],
)
def test_each_known_search_is_recognised(build, length, order, direction, growth, arrivals):
    planner = build()
    problems = depth.chains(planner, length, 50, order)
    assert [path[1] for path in planner.solve(problems)] == [p.path[1] for p in problems]
    trace = traced(planner, length, order)
    assert (trace.direction(), trace.growth()) == (direction, growth)
    assert [layer.value for layer in trace.arrivals().values()] == pytest.approx(arrivals, abs=0.2)


def test_an_untrained_model_searches_neither_way():
    assert traced(helpers.handbuilt().untrained(), only=[depth.QUERY]).direction() == "neither way"


def test_news_that_reaches_the_middle_last_is_a_search_from_both_ends():
    held = torch.arange(6) >= torch.tensor([1, 3, 4, 2])[:, None]
    trace = depth.Trace({depth.QUERY: held.float().expand(8, -1, -1)}, torch.ones(8, 4))
    assert trace.direction() == "both ways" and list(trace.last_to_arrive()) == [3]
    assert [trace.reach()[end][5].value for end in depth.ENDS] == [3, 1]
    assert [delay.value for delay in trace.delays().values()] == [2, 1, -2]


def test_a_wide_interval_does_not_move_edges_to_the_other_end():
    arrivals = torch.tensor([[1, 3, 4, 0], [1, 3, 4, 5]]).repeat(2, 1)
    trace = depth.Trace(
        {depth.QUERY: (torch.arange(6) >= arrivals[..., None]).float()}, torch.ones(4, 4)
    )
    assert trace.direction() == "backward"
    assert trace.reach()["start"][0].value == 0.5


def test_other_graphs_are_refused(trees):
    with pytest.raises(ValueError, match="pairs of chains of one length"):
        depth.trace(trees, trees.sample("uniform", 4))
