"""The tasks: what each one's models are asked. `training.presets` has how they are trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from random import Random

import networkx as nx

from helpers import registry
from helpers.inputs.arguments import choose
from helpers.tasks import evaluation_sets as sets
from helpers.tasks.families import FAMILIES
from helpers.tasks.problems import Problem, parents_of


@dataclass(frozen=True)
class Task:
    name: str
    families: tuple[str, ...]  # those that its models are evaluated on
    main_family: str  # the one that experiments use; it also says how many edges are allowed
    fault: Callable[[Problem], str | None]  # why its models cannot take a problem, if they cannot
    nodes: int  # these are the shipped model's sizes
    edges: int
    heads: int
    extra_sets: tuple[Callable[..., sets.Sets], ...]  # to evaluate on, given a planner and a size
    weights_file: str = ""  # if a trained model is a folder, the file in it that holds the weights

    @cached_property
    def possible_families(self) -> tuple[str, ...]:
        """Its own, and any other whose graphs its models can take."""
        drawn = {name: f.draw(Random(0), 16, f.edge_count(16)) for name, f in FAMILIES.items()}
        return tuple(name for name, shape in drawn.items() if not self.fault(Problem(*shape)))


def no_fault(problem: Problem) -> None:
    return None


def _not_a_tree(problem: Problem) -> str | None:
    remedy = 'the tree model takes trees only. Remove an edge, or use helpers.load("scc")'
    parents = parents_of(problem.edges)
    shared = [node for node in parents if len(parents[node]) > 1]
    if not shared:
        reached = [node for node in parents if not parents[node]]
        for node in reached:
            reached += problem.children[node]
        if len(reached) == len(parents):
            return None
    if not nx.is_directed_acyclic_graph(problem.graph):
        cycle = ", ".join(f"{a}>{b}" for a, b in nx.find_cycle(problem.graph))
        return f"The graph has a cycle ({cycle}), and {remedy}."
    return f"Node {shared[0]!r} has several parents, {parents[shared[0]]}, and {remedy}."


TREES = Task(
    "trees",
    families=("uniform", "deep", "twin"),
    main_family="deep",
    fault=_not_a_tree,
    nodes=16,
    edges=15,
    heads=1,
    extra_sets=(sets.smaller_graphs, sets.inner_nodes, sets.two_bare_chains),
)
SCC = Task(
    "scc",
    families=("scc",),
    main_family="scc",
    fault=no_fault,
    nodes=16,
    edges=24,
    heads=4,
    extra_sets=(sets.smaller_graphs, sets.even_lengths),
)
TASKS: Mapping[str, Task] = registry.OnDemand(registry.TASKS)


def find_task(name: str) -> Task:
    choose("task", name, TASKS)
    return TASKS[name]
