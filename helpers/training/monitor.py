"""What is measured during training. Only a curriculum's reach feeds back into it."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from helpers.models.batches import Batch
from helpers.models.encoders import Layout
from helpers.models.transformer import Transformer, causal
from helpers.tasks import curriculum
from helpers.tasks.catalogue import find_task
from helpers.tasks.curriculum import Reach
from helpers.tasks.families import FAMILIES, Family
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import NoSuchProblem, sample
from helpers.training.recipes import Recipe, Stage

Entry = dict[str, Any]  # of a training log, as docs/formats.md describes it
SEED = 1  # evaluation uses seed 0, so no choice made from these curves has seen its problems


@lru_cache(maxsize=16)
def _held_out(family: Family, n: int, nodes: int, edges: int, labels: int) -> list[Problem]:
    try:
        return sample(family, n, seed=SEED, nodes=nodes, edges=edges, labels=labels)
    except NoSuchProblem:  # an early stage's graphs can be too few to split
        return []


def _guess(net: Transformer, batch: Batch) -> tuple[list[list[int]], dict[int, Tensor]]:
    """The best token at each path position, and each layer's attention from the start."""
    guesses, attention = [], defaultdict(list)

    def watch(layer: int, name: str, activation: Tensor) -> Tensor:
        if name == "attn.hook_pattern":
            attention[layer].append(activation[:, :, batch.start - len(batch.index)].cpu().clone())
        return activation

    for _, part in batch.chunks():
        visible = causal(part.readable.to(net.embed.weight.device))
        logits = net(part.tokens, part.position_ids, visible, part.start, watch=watch)
        guesses += logits.argmax(-1).tolist()
    return guesses, {layer: torch.cat(parts) for layer, parts in attention.items()}


def _backtracking(batch: Batch, attention: dict[int, Tensor]) -> dict[str, float]:
    """Layer k's best head, on the edges k steps back, for paths of four edges or more."""
    long = batch.back(4).any(1) & (batch.last >= batch.start + 4)
    if not long.any():
        return {}
    mass = {k: (heads * batch.back(k)[:, None])[long].sum(-1) for k, heads in attention.items()}
    return {str(k): round(float(heads.mean(0).max()), 4) for k, heads in mass.items()}


def _mark(layout: Layout, problem: Problem, guess: list[int], forks: dict[int, list[bool]]) -> bool:
    """Whether the whole path is right. Each fork's result is added to `forks`, by its distance."""
    right = []
    for node, token in zip(problem.path[:-1], guess, strict=False):
        right.append(token in map(layout.step, problem.right_steps(node)))
        if len(problem.children[node]) > 1:
            forks[problem.distance[node]].append(right[-1])
    return all(right) and guess[len(right)] == layout.comma


@torch.no_grad()
def measure(net: Transformer, recipe: Recipe, stage: Stage) -> Entry:
    """Teacher-forced scores on held-out shuffled graphs of the stage's size."""
    task, layout = find_task(recipe.task), net.config.layout
    n = {"smoke": 16, "full": 1024}.get(recipe.preset, 256)
    n = min(n, 128) if recipe.has_curriculum else n  # it has more families, and larger graphs
    entry: Entry = {"n": n, "accuracy": {}}
    forks: dict[int, list[bool]] = defaultdict(list)
    families = [recipe.own_family] if recipe.own_family else [FAMILIES[f] for f in task.families]
    for family in families:
        nodes, edges = stage.nodes, recipe.stage_edges(stage)
        if recipe.has_curriculum and not recipe.own_family:
            nodes, edges = curriculum.watched_size(family.name, nodes, edges)
        problems = _held_out(family, n, nodes, family.edges_within(nodes, edges), layout.nodes)
        if not problems:
            continue
        batch = Batch(layout, problems, [problem.path for problem in problems])
        guesses, attention = _guess(net, batch)
        solved = [_mark(layout, *pair, forks) for pair in zip(problems, guesses, strict=True)]
        entry["accuracy"][family.name] = round(sum(solved) / n, 4)
        watched = recipe.own_family or family.name == task.main_family
        if watched and (scores := _backtracking(batch, attention)):
            entry["attention"] = scores
    entry["forks"] = {str(d): [sum(forks[d]), len(forks[d])] for d in sorted(forks)}
    return entry


def first_reach(recipe: Recipe) -> dict[str, int]:
    longest = curriculum.longest(recipe.nodes, recipe.edges)
    first = curriculum.FIRST_IN_WORDS if recipe.in_words else curriculum.FIRST_REACH
    return {
        name: min(k, longest[name]) if recipe.grow else longest[name] for name, k in first.items()
    }


def promote(recipe: Recipe, reach: Reach, right: dict[str, int], n: int) -> Entry:
    """Record the exams, and add an edge to each reach whose first steps were right often enough."""
    longest = curriculum.longest(recipe.nodes, recipe.edges)
    passed = {name: right[name] >= curriculum.PASS_MARK * n for name in reach}
    return {
        "exams": {name: [length, right[name], n] for name, length in reach.items()},
        "reach": {name: min(k + passed[name], longest[name]) for name, k in reach.items()},
    }


@torch.no_grad()
def examine(net: Transformer, recipe: Recipe, reach: Reach, n: int) -> Entry:
    """Score the first step at the present reach."""
    layout, right = net.config.layout, {}
    for name, length in reach.items():
        draw = curriculum.exam(name, length)
        problems = sample(draw, n, seed=SEED, nodes=layout.nodes, labels=layout.nodes)
        batch = Batch(layout, problems, [[problem.start] for problem in problems])
        guesses = torch.tensor(_guess(net, batch)[0])[:, 0]
        right[name] = int((guesses == batch.step_ids([p.path[1] for p in problems])).sum())
    return promote(recipe, reach, right, n)
