"""What is measured on held-out graphs during training."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter

import torch
from torch import Tensor

from helpers.models.batches import Batch
from helpers.models.transformer import Transformer, causal
from helpers.speed.packing import Line, stack, write
from helpers.tasks.families import Family
from helpers.tasks.problems import Problem
from helpers.tasks.queries import Query
from helpers.tasks.sampling import NoSuchProblem, sample
from helpers.training.learner import Learner
from helpers.training.recipe import Entry
from helpers.training.rows import Packed

SEED = 1  # evaluation uses seed 0, so no choice made from these curves has seen its problems
ROWS = 32  # run at once


@lru_cache(maxsize=16)
def held_out(family: Family, n: int, nodes: int, edges: int, labels: int) -> list[Problem]:
    try:
        edges = family.edges_within(nodes, edges)
        return sample(family, n, seed=SEED, nodes=nodes, edges=edges, labels=labels)
    except NoSuchProblem:  # an early stage's graphs can be too few to split
        return []


def measure(learner: Learner, watched: Mapping[str, list[Problem]], main: str) -> Entry:
    """Teacher-forced scores by family and by distance, and attention on the `main` family."""
    entry: Entry = {"accuracy": {}}
    by_distance = defaultdict(list)
    for name, problems in watched.items():
        if not problems:
            continue
        solved, at_forks = score(learner, as_groups(learner, as_lines(learner, problems)))
        entry["accuracy"][name] = round(sum(solved) / len(solved), 4)
        forks = (p.distance[node] for p in problems for node in p.path[:-1] if p.children[node][1:])
        for distance, right in zip(forks, at_forks, strict=True):
            by_distance[distance].append(right)
        if name == main and (net := learner.transformer()):
            entry |= _backward_attention(net, problems)
    entry["forks"] = {str(d): [sum(right), len(right)] for d, right in sorted(by_distance.items())}
    return entry


def as_lines(learner: Learner, problems: Sequence[Problem], whole: bool = True) -> list[Line]:
    encoder, lines = learner.encoder, []
    for problem in problems:
        query = Query(problem.start, problem.goal, problem.distance, whole)
        written = write(encoder, query, problem.children, 0.5, itemgetter(0))
        lines.append(Line(encoder.list_tokens(problem.edges), [written]))
    return lines


def as_groups(learner: Learner, lines: Sequence[Line], rows: int = ROWS) -> Iterator[Packed]:
    for some in (lines[first : first + rows] for first in range(0, len(lines), rows)):
        skip = min(len(line.edge_list) for line in some)
        yield stack(learner.encoder, some, skip, max(line.length for line in some))


def score(learner: Learner, groups: Iterable[Packed]) -> tuple[list[bool], list[bool]]:
    """Whether each row is right in every token, and whether each step at a fork is."""
    solved, at_forks = [], []
    for group in groups:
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
