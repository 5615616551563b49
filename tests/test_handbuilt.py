"""The hand-built models, against networkx and plain TransformerLens hooks."""

from itertools import permutations
from random import Random

import networkx as nx
import pytest
import torch

import helpers
from helpers import Problem
from helpers.analysis.interventions import intervene
from helpers.studies.handbuilt import wiring
from helpers.studies.handbuilt.variants import VARIANTS

CHAINS = "0>1,1>2,2>3,3>4,0>5,5>6,6>7,7>8"  # two of four edges each


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    return helpers.handbuilt(**VARIANTS[request.param])


def farthest_fork(problem):
    path = nx.shortest_path(problem.graph, problem.start, problem.goal)
    forks = [k for k, node in enumerate(reversed(path)) if problem.graph.out_degree[node] > 1]
    return max(forks, default=0)


def any_tree(rng, nodes):
    """Anything from a chain to a star, with any labels, edge order, start and goal."""
    names, chance = rng.sample(range(16), nodes), rng.random()
    pick = rng.choice([lambda k: rng.randrange(k), lambda k: rng.randrange(min(k, 2))])
    parents = [k - 1 if rng.random() < chance else pick(k) for k in range(1, nodes)]
    edges = [(names[parent], names[k]) for k, parent in enumerate(parents, 1)]
    rng.shuffle(edges)
    goal = rng.choice(names[nodes // 2 :] if rng.random() < 0.5 else names)
    start = rng.choice([names[0], rng.choice([goal, *nx.ancestors(nx.DiGraph(edges), goal)])])
    return Problem(edges, start, goal)


def assert_solves(planner, problems):
    true = [nx.shortest_path(p.graph, p.start, p.goal) for p in problems]
    assert planner.solve(problems) == true  # a path that did not close would end in None


def test_whole_paths_at_every_size(variant):
    rng, reach = Random(0), len(variant.info["design"]["back"]) + 1
    problems = [any_tree(rng, nodes) for nodes in range(2, 17) for _ in range(12)]
    problems = [problem for problem in problems if farthest_fork(problem) <= reach]
    assert {farthest_fork(problem) for problem in problems} == set(range(reach + 1))
    star, chain = [(0, k) for k in range(1, 16)], [(k, k + 1) for k in range(15)]
    assert_solves(variant, [*problems, Problem(star, 0, 9), Problem(chain[::-1], 0, 15)])


def test_every_edge_order(variant):
    orders = permutations([(3, 1), (1, 0), (3, 2), (2, 4)])
    assert_solves(variant, [Problem(edges, 3, goal) for edges in orders for goal in (0, 2)])


def test_it_guesses_at_a_farther_fork():
    planner = helpers.load("handbuilt")
    batch = planner.encode_prompts(planner.sample("twin", 20, lengths=[5]))
    assert intervene(planner, batch).softmax(-1).amax(-1).max() < 0.6


def test_the_stated_messages_are_where_attention_goes(variant):
    batch, design = variant.encode_prompts(f"{CHAINS}|4:0"), variant.info["design"]
    _, cache = variant.run_with_cache(batch)
    queries = {"fork": batch.start, "colon": batch.start - 1}
    keys = {"goal": batch.goal, "colon": batch.start - 1}
    kept = {"target": 1, "separator": 2, "next source": 3}[design["edges_on"]]
    keys |= {f"edge {k} back": 3 * (4 - k) + kept for k in (1, 2, 3)}
    keys["edges out of fork"] = [kept, 12 + kept]
    for message in variant.info["circuit"]:
        pattern = cache["pattern", message["layer"]][0, 0, queries[message["query"]]]
        assert pattern[keys[message["key"]]].sum() > 0.98


def test_only_the_stated_layers_are_needed(variant):
    problems = [f"{CHAINS}|{goal}:0" for goal in (3, 7)]
    design, right = variant.info["design"], [[0, 1, 2, 3], [0, 5, 6, 7]]
    needed = {design["copy"], *design["back"][:2], design["pick"]}
    for layer in range(6):
        off = [(f"blocks.{layer}.attn.hook_z", lambda z, hook: 0 * z)]
        logits = variant.run(variant.encode_prompts(problems), off)[:, -1]
        chances = logits.softmax(-1)[[0, 1], [variant.vocab.index(f">{path[1]}") for path in right]]
        assert (chances.min() < 0.6) == (layer in needed)


@pytest.mark.parametrize("silenced", ["colon", "path"])
def test_either_copy_of_the_search_is_enough(silenced):
    def margin(planner):
        batch = planner.encode_prompts(f"{CHAINS}|4:0")
        where = getattr(batch, silenced)[..., None, None]
        off = [(f"blocks.{n}.attn.hook_z", lambda z, hook: z * ~where) for n in (1, 2, 3)]
        logits = planner.run(batch, off)[0, -1]
        return logits[planner.vocab.index(">1")] - logits[planner.vocab.index(">5")]

    assert margin(helpers.handbuilt(colon=True)) > 5
    assert (margin(helpers.handbuilt()) > 5) == (silenced == "colon")


def test_edges_look_back_too_and_nothing_uses_it():
    planner = helpers.load("handbuilt")
    batch = planner.encode_prompts(f"{CHAINS}|4:0")
    logits, cache = planner.run_with_cache(batch)
    assert cache["pattern", 1][0, 0, 4, 1] > 0.98  # the target of 1>2 reads that of 0>1
    query = batch.query[..., None, None]
    off = [(f"blocks.{n}.attn.hook_z", lambda z, hook: z * query) for n in range(1, 6)]
    assert torch.allclose(planner.run(batch, off)[0, -1], logits[0, -1], atol=0.05)


def test_the_slots_hold_the_trail():
    planner = helpers.load("handbuilt")
    _, cache = planner.run_with_cache(planner.encode_prompts(f"{CHAINS}|8:0"))
    stream = cache["resid_post", 5][0, -1]
    slots = torch.stack([wiring.COPIED, *wiring.FOUND, wiring.TARGET])
    assert torch.allclose(slots @ stream, torch.eye(16)[[8, 7, 6, 5, 5]], atol=0.03)


def test_it_loads_and_saves_like_any_model(tmp_path):
    planner = helpers.load("handbuilt", task="trees")
    assert planner.config == helpers.load("trees").config
    assert (planner.path, planner.info["recipe"], planner.info["log"]) == (None, None, [])
    planner.save(tmp_path / "copy.safetensors")
    batch = planner.encode(f"{CHAINS}|4:0")
    copy = helpers.load(tmp_path / "copy.safetensors")
    assert torch.equal(copy.run(batch), planner.run(batch))
    assert [copy.info[key] for key in ("design", "circuit")] == [
        planner.info[key] for key in ("design", "circuit")
    ]
    copy.weights()["blocks.1.attn.o.weight"].zero_()
    copy.save(tmp_path / "edited")
    assert "circuit" not in helpers.load(tmp_path / "edited").info
    with pytest.raises(ValueError, match="records that task is trees"):
        helpers.load("handbuilt", task="scc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"copy": 1}, "back has layer 1, which is not after layer 1 of copy"),
        ({"back": (2, 1)}, "back has layer 1, which is not after layer 2"),
        ({"pick": 3}, "pick has layer 3"),
        ({"pick": 6}, "Unknown layer for pick"),
        ({"copy": -1}, "Unknown layer for copy"),
        ({"back": (1, 2, 3, 4)}, "back names 4 layers"),
        ({"back": ()}, "back names 0 layers"),
        ({"back": 2}, "Give a list of layers"),
        ({"edges_on": "source"}, "Unknown edges_on 'source'"),
        ({"colon": True, "pick": 4}, "colon needs layer 3"),
    ],
)
def test_impossible_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        helpers.handbuilt(**options)
