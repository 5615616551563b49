"""The tied model is an ordinary transformer, and one to which a node's label means nothing."""

from random import Random

import pytest
import torch

import helpers
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.tasks.curriculum import longest
from helpers.training.batches import step_batch
from helpers.training.recipes import make_recipe
from helpers.training.tied import Tied


def shaken(config):
    """With no weight left at zero, where a mistake in writing it out would not show."""
    net, generator = Tied.random(config, 0), torch.Generator().manual_seed(0)
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return net


@torch.no_grad()
@pytest.mark.parametrize("size", [{}, {"heads": 2, "width": 24, "nodes": 6}, {"heads": 3}])
def test_the_untied_model_gives_the_same_logits(size):
    recipe = make_recipe("graphs", layers=2, **size)
    tied = shaken(recipe.config)
    untied, reaches = tied.untied(), (recipe.first_reach, longest(recipe.nodes, recipe.edges))
    for group in (
        g for k in (0, 1) for g in step_batch(recipe, recipe.config.encoder, k, reaches[k])
    ):
        inputs = group.tokens, group.position_ids, group.visible(), 3
        torch.testing.assert_close(untied(*inputs), tied(*inputs), atol=1e-3, rtol=0)


def change_from_renaming(planner):
    """The most that a step's logit moves, under TransformerLens, when the nodes are renamed."""
    nodes = planner.config.nodes
    (problem,), new = planner.sample("dag", 1, nodes=12), Random(0).sample(range(nodes), nodes)
    edges = [(new[a], new[b]) for a, b in problem.edges]
    renamed = helpers.Problem(edges, new[problem.start], new[problem.goal])
    before, after = planner.model(planner.encode([problem, renamed]).tokens)[:, -3, -nodes:]
    return (after[new] - before).abs().max()


def test_renaming_the_nodes_only_renames_the_answer():
    config = Config("graphs", 2, 2, 48, 16, 24)
    assert change_from_renaming(Planner(shaken(config).untied())) < 1e-3
    assert change_from_renaming(helpers.load("graphs")) < 1e-2
    assert change_from_renaming(Planner(Transformer.random(config, 0))) > 0.1


def test_a_default_dtype_of_float64_changes_nothing_in_the_written_model():
    tied = shaken(Config("graphs", 1, 2, 24, 6, 8))
    expected = tied.untied().state_dict()
    torch.set_default_dtype(torch.float64)
    try:
        written = tied.untied().state_dict()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(written, expected)


@pytest.mark.parametrize(
    ("settings", "width", "tied", "grow"),
    [
        ({}, 192, True, True),
        ({"family": "dag"}, 192, True, False),
        ({"init": "scc"}, 128, False, True),
        ({"init": "moved/away"}, 128, False, True),
        ({"init": "graphs"}, 192, False, False),
        ({"format": helpers.Format(step=" {node}")}, 192, False, True),
    ],
)
def test_the_defaults_follow_the_start_and_the_family(settings, width, tied, grow):
    recipe = make_recipe("graphs", **settings)
    assert (recipe.width, recipe.tied, recipe.grow) == (width, tied, grow)


def test_a_setting_that_tied_training_cannot_follow_is_refused():
    with pytest.raises(ValueError, match="Leave out sinusoids"):
        make_recipe("graphs", sinusoids=False)


def test_the_weights_depend_on_the_seed_alone():
    config, before = Config("graphs", 1, 2, 24, 6, 8), torch.get_rng_state()
    first, again, other = (Tied.random(config, seed).embed_label for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("size", "remedy"), [({"width": 128}, "width=188"), ({"nodes": 50}, "width=224")]
)
def test_heads_too_narrow_for_the_labels_are_refused_with_a_width_that_fits(size, remedy):
    with pytest.raises(ValueError, match=remedy):
        make_recipe("graphs", **size)
    assert make_recipe("graphs", **size | {"width": int(remedy[-3:])}).tied
