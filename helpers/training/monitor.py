"""What is measured during training. Only a curriculum's reach feeds back into it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from random import Random
from typing import Any

import torch
from torch import Tensor

from helpers.models.batches import Batch
from helpers.models.text_encoder import TextEncoder
from helpers.models.transformer import Transformer, causal
from helpers.tasks import curriculum, prosqa
from helpers.tasks.catalogue import find_task
from helpers.tasks.curriculum import Reach
from helpers.tasks.families import FAMILIES, Family
from helpers.tasks.problems import Problem
from helpers.tasks.queries import Query
from helpers.tasks.sampling import NoSuchProblem, sample
from helpers.training import questions
from helpers.training.learners import Learner
from helpers.training.packing import Line, stack, write
from helpers.training.presets import Stage
from helpers.training.recipes import Recipe

Entry = dict[str, Any]  # of a training log, as docs/formats.md describes it
SEED = 1  # evaluation uses seed 0, so no choice made from these curves has seen its problems
ROWS = 32  # run at once
QUESTIONS = 4  # of ProsQA's kind for each watched chain
# In a looped model's exams, beyond those that doubling needs.
SPARE_LOOPS = {"arms": 0, "rivals": 4, "corridors": 4}


@torch.no_grad()
def measure(learner: Learner, stage: Stage, reach: Reach) -> Entry:
    """Teacher-forced scores on held-out shuffled graphs of the stage's size, and the exams."""
    recipe, task = learner.recipe, find_task(learner.recipe.task)
    n = min({"smoke": 16, "full": 1024}.get(recipe.preset, 256), recipe.defaults.most_watched)
    entry: Entry = {"n": n, "accuracy": {}}
    by_distance = defaultdict(list)
    named = [FAMILIES[name] for name in recipe.defaults.watched or task.families]
    for family in [recipe.own_family] if recipe.own_family else named:
        if not (problems := _watched(recipe, stage, family, n)):
            continue
        solved, at_forks = _score(learner, problems, whole=True)
        entry["accuracy"][family.name] = round(sum(solved) / n, 4)
        forks = (p.distance[node] for p in problems for node in p.path[:-1] if p.children[node][1:])
        for distance, right in zip(forks, at_forks, strict=True):
            by_distance[distance].append(right)
        if (recipe.own_family or family.name == task.main_family) and (
            net := learner.transformer()
        ):
            entry |= _backward_attention(net, problems)
    entry["forks"] = {str(d): [sum(right), len(right)] for d, right in sorted(by_distance.items())}
    if recipe.asks_prosqa:  # its chains are at full length from the start, and need no exam
        entry["accuracy"]["prosqa"] = round(_proofs_right(learner, QUESTIONS * n), 4)
        return entry
    return entry | (_examine(learner, reach, 2 * n) if reach else {})


def _proofs_right(learner: Learner, n: int) -> float:
    """On new questions: along a shortest proof, each step that the model would take must do."""
    encoder, rng, lines = learner.encoder, Random(SEED), []
    assert isinstance(encoder, TextEncoder)
    for question in prosqa.sample(n, seed=SEED):
        proof = questions.proof(rng, encoder, question, 0.5)
        lines.append(Line(encoder.prompt_tokens(question.facts), [proof]))
    lines.sort(key=lambda line: line.length)
    return sum(_right(learner, lines, None, rows=4)[0]) / n


def _watched(recipe: Recipe, stage: Stage, family: Family, n: int) -> list[Problem]:
    nodes, edges = stage.nodes, recipe.stage_edges(stage)
    if recipe.has_curriculum and not recipe.own_family:
        nodes, edges = curriculum.watched_size(family.name, nodes, edges)
    return _held_out(family, n, nodes, family.edges_within(nodes, edges), recipe.nodes)


@lru_cache(maxsize=16)
def _held_out(family: Family, n: int, nodes: int, edges: int, labels: int) -> list[Problem]:
    try:
        return sample(family, n, seed=SEED, nodes=nodes, edges=edges, labels=labels)
    except NoSuchProblem:  # an early stage's graphs can be too few to split
        return []


def _score(
    learner: Learner, problems: Sequence[Problem], whole: bool, loops: int | None = None
) -> tuple[list[bool], list[bool]]:
    """Whether each answer is right in every token, and whether each step at a fork is."""
    encoder, rng, lines = learner.encoder, Random(SEED), []
    for p in (learner.recipe.unseen(rng, problem) for problem in problems):
        query = write(
            encoder, Query(p.start, p.goal, p.distance, whole), p.children, 0.5, itemgetter(0)
        )
        lines.append(Line(encoder.list_tokens(p.edges), [query]))
    return _right(learner, lines, loops, ROWS)


def _right(
    learner: Learner, lines: Sequence[Line], loops: int | None, rows: int
) -> tuple[list[bool], list[bool]]:
    encoder, solved, at_forks = learner.encoder, [], []
    for some in (lines[first : first + rows] for first in range(0, len(lines), rows)):
        skip = min(len(line.edge_list) for line in some)
        group = stack(encoder, some, skip, max(line.length for line in some))
        group = group._replace(loops=loops)
        guesses = learner.logits(group.to(learner.device)).argmax(-1, keepdim=True).cpu()
        right, weight = (group.weights * (guesses == group.answers)).any(-1), group.weights.sum(-1)
        solved += (right | (weight == 0)).all(1).tolist()
        at_forks += right[weight > 0.99].tolist()
    return solved, at_forks


def _backward_attention(net: Transformer, problems: Sequence[Problem]) -> Entry:
    """Layer k's best head, on the edges k steps back, for paths of four edges or more."""
    if not (long := [problem for problem in problems if len(problem.path) > 4]):
        return {}
    batch = Batch(net.config.encoder, long, [[problem.start] for problem in long])
    masses = defaultdict(list)
    for _, part in batch.chunks():

        def tap(name: str, activation: Tensor, part: Batch = part) -> Tensor:
            if name.endswith("hook_pattern"):
                k = int(name.split(".")[1])
                masses[k].append((activation[:, :, -1].cpu() * part.back(k)[:, None]).sum(-1))
            return activation

        visible = causal(part.readable.to(net.embed.weight.device))
        net(part.tokens, part.position_ids, visible, part.answer, tap=tap)
    best = {str(k): torch.cat(parts).mean(0).max() for k, parts in masses.items()}
    return {"attention": {k: round(float(mass), 4) for k, mass in best.items()}}


def _examine(learner: Learner, reach: Reach, n: int) -> Entry:
    """Score the first step at each reach, and lengthen those that pass by about an eighth."""
    nodes, exams, promoted = learner.recipe.nodes, {}, {}
    longest = curriculum.longest(nodes, learner.recipe.edges)
    for name, length in reach.items():
        problems = sample(curriculum.exam(name, length), n, seed=SEED, nodes=nodes, labels=nodes)
        loops = min(length.bit_length() + SPARE_LOOPS[name], learner.recipe.layers - 2)
        right = sum(_score(learner, problems, False, loops)[1])
        exams[name] = [length, right, n]
        gain = 1 + length // 8 if right >= curriculum.PASS_MARK * n else 0
        promoted[name] = min(length + gain, longest[name])
    return {"exams": exams, "reach": promoted}
