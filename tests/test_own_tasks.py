"""A user's own problems, with no edit to the package."""

import functools
import itertools
import random

import networkx as nx
import pytest

import helpers
from helpers.analysis import pairs
from helpers.inputs.recipes import make_recipe
from helpers.tasks.sampling import is_held_out
from helpers.training.rows import EDGES

SMALL = {"layers": 2, "width": 16, "steps": 4}


def broom(rng, nodes, edges):
    handle = rng.randrange(1, nodes - 2)
    return [(min(node - 1, handle), node) for node in range(1, nodes)], 0, nodes - 1


def two_streets(rng):
    streets = [["home", *(f"{side} {n}" for n in range(4))] for side in ("north", "south")]
    edges = [edge for street in streets for edge in itertools.pairwise(street)]
    return helpers.Problem(edges, "home", rng.choice(streets)[-1])


def streets_without_end(rng):
    while True:
        yield two_streets(rng)


@pytest.mark.parametrize("generator", [two_streets, streets_without_end, [two_streets(random)]])
def test_sampling_from_a_generator(trees, generator):
    problems = helpers.sample(generator, 20, order="forward")
    assert problems == helpers.sample(generator, 20, order="forward") and len({*problems}) == 20
    for problem in problems:
        assert nx.is_isomorphic(problem.graph, two_streets(random).graph)
        assert is_held_out(problem.edges) and problem.edges[0][0] == problem.start
    assert trees.solve(problems) == [problem.path for problem in problems]


def test_a_generator_is_told_the_size(scc):
    assert len(helpers.sample(broom, 1, nodes=9)[0].graph) == 9
    assert len(scc.sample(lambda rng, nodes=5: broom(rng, nodes, 0), 1)[0].graph) == 16


def test_a_population_from_a_generator_or_a_list(trees):
    assert len(pairs.population(trees, pairs.change_goal, broom, 7)) == 7
    listed = [two_streets(random), "0>1,1>2|2:0", "0>1,0>2|2:0"]
    found = pairs.population(trees, pairs.change_goal, listed)
    assert found.clean.problems[0] == listed[0] and len(found) == 2
    assert found.excluded == {"it has no fork": 1}
    assert len(pairs.population(trees, pairs.change_goal, streets_without_end(random), 3)) == 3


def test_training_sees_only_the_generators_graphs(trees):
    (batch,) = make_recipe("trees", family=two_streets).batch(trees.encoder, 0)
    for tokens, segments in zip(batch.tokens, batch.segments, strict=True):
        text = "".join(trees.vocab[token] for token in tokens[segments == EDGES][:-1])
        edges = [tuple(map(int, edge.split(">"))) for edge in text.split(",")]
        assert nx.is_isomorphic(nx.DiGraph(edges), two_streets(random).graph)
        assert not is_held_out(edges)


def test_a_changed_generator_is_not_taken_for_the_old_one(tmp_path):
    def train(family):
        return helpers.train("trees", "smoke", checkpoint=tmp_path / "m", family=family, **SMALL)

    first = train(lambda rng: two_streets(rng))
    assert list(first.info["log"][-1]["accuracy"]) == ["<lambda>"]
    assert train(lambda rng: two_streets(rng)).info == first.info
    with pytest.raises(ValueError, match="families"):
        train(lambda rng: broom(rng, 16, 15))


@pytest.mark.parametrize(
    "family, message",
    [
        (lambda rng: broom(random, 16, 15), "only from the `rng`"),
        (lambda: None, r"takes \(rng\)"),
        (lambda rng: None, "gave None"),
        (lambda rng: broom(rng, 30, 29), "30 nodes"),
        (lambda rng: ([(0, 1), (1, 0)], 0, 1), "cycle"),
    ],
)
def test_a_faulty_generator_is_refused_by_name(tmp_path, family, message):
    with pytest.raises(ValueError, match=message):
        helpers.train("trees", "smoke", checkpoint=tmp_path / "m", family=family, **SMALL)


def chains(rng):
    for length in range(2, 6):
        yield list(itertools.pairwise(range(length + 1))), 0, length


def test_a_generator_that_yields_is_run_through():
    assert [len(p.edges) for p in helpers.sample(chains, 6)] == [2, 3, 4, 5, 2, 3]
    with pytest.raises(ValueError, match="Give a list"):  # each step would see only the first few
        make_recipe("trees", family=chains)


def test_sizes_reach_a_generator_by_name():
    def chain(rng, *, edges):
        return list(itertools.pairwise(range(edges + 1))), 0, edges

    assert len(helpers.sample(chain, 1, edges=10)[0].edges) == 10
    assert len(helpers.sample(functools.partial(chain, edges=3), 1)[0].edges) == 3


def test_any_change_to_a_list_changes_its_checksum():
    prompts = ["0>1,0>2|1:0"] * 1000
    one, other = (make_recipe("trees", family=[*prompts, last]) for last in ("0>1|1:0", "0>1|0:0"))
    assert one.mix.families != other.mix.families
