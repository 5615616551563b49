"""The run that keeps whole shapes of tree out of training."""

from dataclasses import replace
from random import Random

import networkx as nx
import pytest

import helpers
from helpers import files
from scripts import hold_out_shapes as shapes


def test_trees_share_a_form_exactly_when_networkx_finds_them_isomorphic():
    trees = helpers.sample("uniform", 40, nodes=6)
    forms = [shapes.canonical_form(tree.edges) for tree in trees]
    assert 1 < len(set(forms)) < len(forms)
    for one, form in zip(trees, forms, strict=True):
        alike = [nx.is_isomorphic(one.graph, other.graph) for other in trees]
        assert alike == [form == other for other in forms]


def test_about_one_shape_in_four_is_held_out():
    trees = helpers.sample("uniform", 1000)
    assert 200 < sum(shapes.has_held_out_shape(tree.edges) for tree in trees) < 300


def test_no_stage_or_size_draws_a_held_out_shape():
    recipe, rng, step, sizes = shapes.recipe_without_some_shapes("quick"), Random(0), 0, set()
    tiny_too = replace(recipe, mix=replace(recipe.mix, small_graphs=0.5))
    for stage in recipe.stages:
        drawn = [tiny_too.graph(rng, step)[0] for _ in range(200)]
        assert not any(map(shapes.has_held_out_shape, drawn))
        sizes |= {len(edges) + 1 for edges in drawn}
        step += stage.steps
    assert sizes >= set(range(4, 17))


def test_a_family_of_one_shape_is_refused_and_not_drawn_for_ever():
    its_side = shapes.has_held_out_shape([(0, 1)])
    with pytest.raises(ValueError, match="too few shapes"):
        shapes.draw("deep", 2, not its_side, 3)


def test_the_record_counts_both_sides_of_each_family(tmp_path):
    checkpoint, record = tmp_path / "model.safetensors", tmp_path / "shapes.json"
    shapes.main("smoke", checkpoint, record, n=5)
    counts = files.read_record(record)["counts"]
    sides = [(family, side) for family in ("uniform", "deep", "twin") for side in (True, False)]
    assert [(row["family"], row["held_out"]) for row in counts] == sides
    assert all(1 <= row["shapes"] <= row["n"] == 5 for row in counts)
    with pytest.raises(ValueError, match="one_shape_in"):
        helpers.train("trees", "smoke", checkpoint=checkpoint)
