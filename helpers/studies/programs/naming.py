"""Names for a program's variables, from how the nodes that they hold lie in the graph."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.models.batches import Batch
from helpers.models.encoders import NumberEncoder
from helpers.studies.programs.machine import Machine
from helpers.studies.programs.prompts import Layout
from helpers.tasks.problems import Edge, Node, Problem, distances, parents_of

Relation = tuple[str, int]  # such as ("back", 2); the number is 0 for one that has no distance
FEWEST = 10  # cases of a relation, for its mean to count
MOSTLY = 0.5  # of the largest mean: a relation with less is left out of the name
FAINT = 0.1  # a variable whose largest mean is less holds nothing there


class Name(NamedTuple):
    name: str  # for what it holds on the last token, where the model chooses
    on_edges: str  # what it holds on an edge's token, if anything


def _to_query(problem: Problem) -> dict[Node, Relation]:
    relations = {
        node: ("back", far) if far else ("goal", 0) for node, far in problem.distance.items()
    }
    right = problem.right_steps(problem.start)
    for child in problem.children[problem.start]:
        relations[child] = ("right_child" if child in right else "wrong_child", 0)
    return relations | {problem.start: ("node", 0)}


def _to_edge(problem: Problem, edge: Edge) -> dict[Node, Relation]:
    source, target = edge
    above = distances(parents_of(problem.edges), source)
    below = distances(problem.children, target)
    relations = {node: ("above", far) for node, far in above.items()}
    relations |= {n: ("below", far) for n, far in below.items() if far < above.get(n, far + 1)}
    return relations | {source: ("source", 0), target: ("target", 0)}


def _in_words(held: dict[Relation, list[Tensor]], variable: int) -> list[str]:
    """What a variable holds, with the most first."""
    means = {
        r: float(torch.stack(x)[:, variable].mean()) for r, x in held.items() if len(x) >= FEWEST
    }
    most = max(means.values(), key=abs, default=0)
    if abs(most) < FAINT:
        return []
    spans = defaultdict(list)
    for kind, far in sorted(means, key=lambda relation: -means[relation] / most):
        if means[kind, far] / most >= MOSTLY:
            spans[kind].append(far)
    words = []
    for kind, fars in spans.items():
        ends = "_to_".join(map(str, sorted({min(fars), max(fars)})))
        words.append(f"{kind}_{ends}" if max(fars) else kind)
    if {"right_child", "wrong_child"} <= spans.keys():
        words = ["children", *(word for word in words if not word.endswith("_child"))]
    return words if most > 0 else [f"not_{word}" for word in words]


@torch.no_grad()
def names(machine: Machine, layout: Layout, batch: Batch) -> Sequence[Name]:
    encoder, values = batch.encoder, machine(layout.inputs(batch)).variables.permute(1, 2, 3, 0)
    assert isinstance(encoder, NumberEncoder)
    on_query, on_edges = defaultdict(list), defaultdict(list)
    for row, problem in enumerate(batch.problems):
        label, index = encoder.numbering(problem), row % len(problem.edges)
        for node, relation in _to_query(problem).items():
            on_query[relation].append(values[row, -1, label[node]])
        whole_edge = values[row, (batch.edge_index[row] == index) & ~batch.part("source")[row]].sum(
            0
        )
        for node, relation in _to_edge(problem, problem.edges[index]).items():
            on_edges[relation].append(whole_edge[label[node]])

    named: list[Name] = []
    for variable, (layer, head) in enumerate(machine.written_by()):
        query, edge = _in_words(on_query, variable), _in_words(on_edges, variable)
        name = _name(query, edge)
        if layer < 0:
            roles = [token.role for token in layout.tokens if token.form == variable]
            name = f"own_{roles[0] if roles else 'step'}" if variable else "own"
        elif head is None:
            name = f"gated_{name}"
        taken = {earlier.name for earlier in named}
        name = next(n for n in chain([name], (f"{name}_v{k}" for k in count(2))) if n not in taken)
        named.append(Name(name, " and ".join(edge[:2]).replace("_", " ")))
    return named


def _name(query: list[str], edge: list[str]) -> str:
    """Every token holds its own node already, so anything else says more."""
    telling = [word for word in query if word != "node"]
    if telling[:1] == ["goal"]:  # which is the name of an argument of `step`
        return f"goal_or_{edge[0]}" if edge else "copied_goal"
    return next(
        iter([*telling, *(f"edge_{word}" for word in edge)]), "own_copy" if query else "mixed"
    )
