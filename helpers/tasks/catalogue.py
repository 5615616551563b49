"""The tasks. All that differs between them is a field of one record."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from random import Random

import networkx as nx

from helpers.arguments import choose
from helpers.tasks import queries
from helpers.tasks.families import FAMILIES
from helpers.tasks.problems import Problem, Shape, parents_of

# The stages at full size as (steps, graphs a step, rate), and the share of steps that cools down.
Schedule = tuple[list[tuple[int, int, float]], float]


@dataclass(frozen=True)
class Task:
    name: str
    families: tuple[str, ...]  # those that its models are evaluated on
    main_family: str  # the one that experiments use; it also says how many edges are allowed
    fault: Callable[[Problem], str | None]  # why its models cannot take a problem, if they cannot
    extra_sets: tuple[str, ...]  # further evaluation sets: see `analysis.evaluation`
    # The presets. docs/training.md gives the reasons.
    queries: Callable[[Random, Shape], Iterator[queries.Query]]
    family_mix: dict[str, float]
    order_mix: tuple[float, float, float]  # shuffled, backward and forward
    schedules: dict[str, Schedule]
    heads: int
    width: int = 128
    seed: int = 0
    nodes: int = 16
    edges: int | None = None  # None is the paper's density
    learning_rate: float = 3e-3
    weight_decay: float = 0.01
    plain_weight: float = 0.3  # of a step that offers no choice, against 1 for a fork
    second_layer: int | None = None  # the one that growth begins with, beside 0; None is the last
    hard_graphs: float = 0  # the share of the last stage of `full` given to the hardest trees
    reviews: int = 0  # the last stages of `full` that go back over where errors are left
    has_curriculum: bool = False  # its graphs grow as the model gets further
    pretrained: str | None = None  # the model to start from
    in_words: bool = False  # it is told in English, to a pretrained language model
    pairs: int = 1000  # that the circuit finder draws by default

    @cached_property
    def possible_families(self) -> tuple[str, ...]:
        """Its own, and any other whose graphs its models can take."""
        drawn = {name: f.draw(Random(0), 16, f.edge_count(16)) for name, f in FAMILIES.items()}
        return tuple(name for name, shape in drawn.items() if not self.fault(Problem(*shape)))


def _no_fault(problem: Problem) -> None:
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
    name="trees",
    families=("uniform", "deep", "twin"),
    main_family="deep",
    fault=_not_a_tree,
    extra_sets=("smaller graphs", "inner nodes", "two bare chains"),
    queries=queries.leaves_first,
    family_mix={"uniform": 0.15, "deep": 0.7, "twin": 0.15},
    order_mix=(0.6, 0.3, 0.1),
    schedules={
        "quick": ([(2400, 64, 0.7)], 0.35),
        "full": ([(3000, 64, 0.7), (14900, 256, 0.7), (2100, 64, 0.7)], 0.25),
    },
    heads=1,
    weight_decay=0.05,
    second_layer=3,
    hard_graphs=0.25,
)
SCC = Task(
    name="scc",
    families=("scc",),
    main_family="scc",
    fault=_no_fault,
    extra_sets=("smaller graphs", "even lengths"),
    queries=queries.farthest_first,
    family_mix={"scc": 1.0},
    order_mix=(0.8, 0.1, 0.1),
    schedules={
        "quick": ([(2600, 64, 0.7)], 0.5),
        "full": ([(3000, 64, 1.0), (13900, 128, 0.6), (2100, 64, 0.6)], 0.4),
    },
    heads=4,
    seed=3,  # selected: with some seeds, layer 0 attends to the goal only weakly
)
GRAPHS = Task(
    name="graphs",
    families=("dag", "uniform", "deep", "twin", "scc"),
    main_family="dag",
    fault=_no_fault,
    extra_sets=("paper's size", "trivial"),
    queries=queries.hard_forks,
    family_mix={
        "two arms": 0.2,
        "stars": 0.17,
        "rivals": 0.21,
        "dag": 0.15,
        "scc": 0.17,
        "deep": 0.06,
        "twin": 0.025,
        "uniform": 0.015,
    },
    order_mix=(0.7, 0.15, 0.15),
    schedules={
        "quick": ([(3000, 2, 1.0)], 0.3),
        "full": ([(2000, 2, 1.0), (3000, 4, 0.7), (5000, 4, 0.7), (5000, 4, 0.5)], 0),
    },
    reviews=2,
    heads=4,
    width=192,
    nodes=41,
    edges=56,
    learning_rate=4e-3,
    weight_decay=0.02,
    plain_weight=0.15,
    has_curriculum=True,
)
LANGUAGE = Task(
    name="language",
    families=("chains", "twin", "uniform"),
    main_family="chains",
    fault=_no_fault,
    extra_sets=("two bare chains",),
    queries=queries.hard_forks,
    family_mix={"two arms": 0.7, "stars": 0.16, "uniform": 0.05, "deep": 0.05, "scc": 0.04},
    order_mix=(0.9, 0.05, 0.05),
    schedules={
        "quick": ([(393, 2, 1.0), (657, 2, 0.5)], 1 / 3),
        "full": ([(900, 2, 1.0), (1500, 2, 0.5), (600, 2, 0.25)], 1 / 3),
    },
    reviews=1,
    heads=1,
    nodes=13,
    edges=12,
    learning_rate=8e-4,
    has_curriculum=True,
    pretrained="openai-community/gpt2",
    in_words=True,
    pairs=200,
)
TASKS = {task.name: task for task in (TREES, SCC, GRAPHS, LANGUAGE)}


def find_task(name: str) -> Task:
    choose("task", name, TASKS)
    return TASKS[name]
