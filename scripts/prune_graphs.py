"""Cut the graphs model down to one head and three channels, for the `program` notebook.

    python scripts/prune_graphs.py results/pruned.safetensors [MODEL]

MODEL is a looped model. By default it is the graphs model as it was after its third stage.

The heads and channels that are to go fade out, while the rest trains on, by next-token loss on arms
and stars. No loss is on the program, but the few loops that it gets call for a search as fast.
"""

import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers import files
from helpers.inputs.recipes import make_recipe
from helpers.storage import checkpoints, sealed
from helpers.studies.depth.queries import FARTHEST
from helpers.studies.looped.model import Looped
from helpers.studies.looped.recipe import LoopedModel, LoopedRecipe, LoopedRows
from helpers.studies.looped.stored import read_looped, save_looped
from helpers.studies.looped.task import GRAPHS
from helpers.studies.looped.tied import HEAD_PLAIN, TiedBlock
from helpers.training.optimisers import make_optimisers
from helpers.training.rows import Packed

FADING, STEPS, RATE, LOOPS = 200, 2200, 4e-3, 12
CUTS = {2: 0, 1: 350}  # the step from which it fades to so many heads; one cut would be too abrupt
SHORTEST, GROWING = 8, range(800, 1700)  # the arms stay short until the last cut has healed
ARMS = {"two arms": 0.5, "stars": 0.5}
ORDERS = {"shuffled": 0.8, "forward": 0.2}  # one head cannot double in a list that runs backward
SPARE = (-1, 0, 0, 1, 1, 2, 4, 6)  # loops beyond what doubling needs in the best edge order


def learner_of(net: Looped) -> LoopedModel:
    recipe = make_recipe("graphs", heads=net.design.heads, width=net.design.plain, grow=False)
    assert isinstance(recipe, LoopedRecipe)
    recipe = replace(recipe, mix=replace(recipe.mix, families=ARMS, orders=ORDERS))
    learner = LoopedModel(recipe, None, torch.device("cpu"))
    learner.net.load_state_dict(net.state_dict())
    return learner


def batch(learner: LoopedModel, step: int) -> list[Packed]:
    """Often with too few loops. With more, one head takes turns at several jobs, and is slow."""
    grown = min(1, max(0, step - GROWING.start) / len(GROWING))
    length = round(SHORTEST * (FARTHEST / SHORTEST) ** grown)
    if (rng := Random(step)).random() < 0.5:  # on short arms, one wasted loop is enough to fail
        length = round(length ** rng.uniform(0.5, 1))
    groups = learner.recipe.batch(learner.encoder, step, {"arms": length})
    return [
        LoopedRows(**vars(group) | {"loops": length.bit_length() + rng.choice(SPARE)})
        for group in groups
    ]


def train(learner: LoopedModel, steps: range, after: Callable[[int], None] | None = None) -> None:
    optimisers, losses = make_optimisers(learner.matrices, learner.rest, 0.02, bf16=False), []
    for step in steps:
        losses.append(learner.backprop(batch(learner, step)))
        rate = RATE * min(1, (step - steps.start + 1) / 20, (STEPS - step) / (0.4 * STEPS))
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
        if after:
            after(step)
        if (step + 1) % 100 == 0:
            print(
                f"step {step + 1}/{STEPS} loss {torch.stack(losses[-100:]).mean():.3f}", flush=True
            )


# Reordering and rotating put first what is to be kept. Neither changes what the model computes.


def reorder(axis: int, order: Tensor, *weights: Tensor | None) -> None:
    for weight in weights:
        assert weight is not None
        weight.copy_(weight.index_select(axis, order))


def best_first(learner: LoopedModel, block: TiedBlock) -> None:
    """Heads by the loss without their channel, and the MLP's channels by their weights' size."""
    groups, losses = batch(learner, STEPS // 2), []
    for column in block.o.mix.unbind(1):
        kept = column.clone()
        column.zero_()
        losses.append(sum(group.loss(learner.logits(group)) for group in groups))
        column.copy_(kept)
    heads = torch.tensor(losses).argsort(descending=True)
    plain = (HEAD_PLAIN * heads[:, None] + torch.arange(HEAD_PLAIN)).flatten()
    for linear in (block.q, block.k, block.v):
        reorder(0, plain, linear.plain, linear.bias)
        reorder(0, heads, linear.mix)
    reorder(1, plain, block.o.plain)
    reorder(1, heads, block.o.mix, block.o.pool)
    hidden = (block.down.mix.norm(dim=0) * block.up.mix.norm(dim=1)).argsort(descending=True)
    reorder(0, hidden, block.up.mix, block.threshold.weight, block.threshold.bias)
    reorder(1, hidden, block.down.mix, block.down.pool)


def rotate(net: Looped, heads: int) -> None:
    """The first channels become those that the loop's first heads read."""
    read = [linear.mix[:heads] for linear in (net.loop.q, net.loop.k, net.loop.v)]
    rotation = torch.linalg.svd(F.normalize(torch.cat(read), dim=1)).Vh
    readers: list[Tensor] = [net.embed_label, net.unembed.mix]
    for block in (net.first, net.loop, net.last):
        assert block.up.pool is not None
        readers += [block.q.mix, block.k.mix, block.v.mix, block.up.mix, block.up.pool]
        readers += [block.o.mix.T, block.down.mix.T]
    for weight in readers:
        weight.copy_(weight @ rotation.T)


def cut(net: Looped, heads: int, steps: range) -> Looped:
    large, small = learner_of(net), Looped(replace(net.design, heads=heads, loops=LOOPS))
    with torch.no_grad():
        for block in (large.net.first, large.net.loop, large.net.last):
            best_first(large, block)
        rotate(large.net, heads)
    kept = {name: tuple(map(slice, weight.shape)) for name, weight in small.named_parameters()}
    before = deepcopy(large.net.state_dict())

    def fade(step: int) -> None:
        for name, weight in large.net.state_dict().items():
            learnt = weight[kept[name]].clone()
            weight.copy_(before[name] * (1 - (step - steps.start + 1) / FADING))[kept[name]] = (
                learnt
            )

    train(large, steps[:FADING], fade)
    small.load_state_dict({name: w[kept[name]] for name, w in large.net.state_dict().items()})
    train(learner := learner_of(small), steps[FADING:])
    small.load_state_dict(learner.net.state_dict())
    return small


def pruned(net: Looped) -> Looped:
    for heads, (first, end) in zip(CUTS, pairwise([*CUTS.values(), STEPS]), strict=True):
        net = cut(net, heads, range(first, end))
    return net


def main(target: str, model: str = str(files.BEFORE_PRUNING)) -> None:
    files.protect_shipped(path := files.expand(target))
    source = checkpoints.read_stored(files.checkpoint_path(model))
    notes = {"step": STEPS, "init_digest": sealed.digest(source.weights)}
    save_looped(path, pruned(read_looped(source)), GRAPHS.nodes, GRAPHS.edges, notes)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
