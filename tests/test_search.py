from random import Random

import networkx as nx
import pytest
import torch

from helpers.analysis import search
from helpers.analysis.pairs import population

CHAINS = {"nodes": 15, "lengths": [7]}


def test_follow_finds_an_edge_wherever_it_is_planted():
    generator = torch.Generator().manual_seed(0)
    slots, unrelated = torch.randint(14, (2, 2000), generator=generator)
    homes = torch.randperm(45, generator=generator)
    seen = torch.nn.functional.one_hot(homes[slots], 45).float()[:, None, None]
    assert search.follow(seen, slots).mean() == 1
    assert float(search.follow(seen, unrelated).mean()) == pytest.approx(1 / 14, abs=0.03)


def test_follow_is_not_scored_on_the_graphs_that_it_was_fitted_on():
    slots = torch.arange(4).repeat(2)
    keys = torch.cat([torch.arange(4), torch.arange(4).roll(1)])
    assert search.follow(torch.eye(4)[keys][:, None, None], slots).sum() == 0


@pytest.mark.parametrize("hops", range(1, 7))
def test_crossing_two_edges_moves_the_goal_to_the_other_chain(trees, hops):
    for problem in trees.sample("twin", 10, **CHAINS):
        crossed = search.cross(problem, Random(0), hops)
        before, after = (
            nx.shortest_path(nx.DiGraph(p.edges), p.start, p.goal) for p in (problem, crossed)
        )
        assert nx.is_isomorphic(nx.DiGraph(problem.edges), nx.DiGraph(crossed.edges))
        assert after[-hops:] == before[-hops:] and not {*after[1:-hops]} & {*before}
        assert sum(a != b for a, b in zip(problem.edges, crossed.edges, strict=True)) == 2


def test_the_record_agrees_with_plain_hooks(trees):
    record = search.measure(trees, 64)
    assert record["length"] == 7 and record["kept"][:2] == [0, "target"]

    problems = trees.sample("twin", 64, **CHAINS)
    batch = trees.encode(problems, [[p.start] for p in problems])
    seen = trees.run_with_cache(batch)[1]["pattern", 2][:, 0, -1]
    firsts = [3 * p.edges.index(tuple(p.path[-3:-1])) for p in problems]
    own = sum(row[i : i + 3].sum() for row, i in zip(seen, firsts, strict=True)) / 64
    assert record["own tokens"][2][1] == pytest.approx(float(own), abs=0.006)

    pairs = population(trees, lambda p, rng: search.cross(p, rng, 2), "twin", 8, **CHAINS)
    clean = trees.run_with_cache(pairs.clean)[1]
    for layer, carried in enumerate(record["carried"]):

        def patch(resid, hook):
            return torch.cat([resid[:, :-3], clean[hook.name][:, -3:]], 1)

        logits = trees.run(pairs.corrupted, [(f"blocks.{layer}.hook_resid_post", patch)])[:, -1]
        effect = pairs.recovered(logits).sum() / pairs.gap.sum()
        assert carried[1] == pytest.approx(float(effect), abs=0.006)


def test_an_untrained_model_has_no_search(trees):
    record = search.measure(trees.untrained(), 400)
    assert record["length"] == 0 and not any(record["carried"])
    assert torch.tensor(record["path"]).max() < 0.1
