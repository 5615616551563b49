"""The graphs model as a planner, with its checkpoints."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.goals import read_goals
from helpers.inputs.graphs import MAX_EDGES, MAX_NODES, Limit
from helpers.inputs.limits import require_memory
from helpers.inputs.posed import Posed, read_problem
from helpers.inputs.vocabularies import usual_vocab
from helpers.models.transformer import Transformer
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.search.expansion import expanded, expanded_config
from helpers.studies.search.model import MOST_LOOPS, Graphs, Search, State
from helpers.studies.search.task import GRAPHS
from helpers.studies.search.unrolled import Unrolled
from helpers.tasks.problems import Node, Path, Problem

AT_ONCE = 16_000  # edges, with fillers, in the graphs that are solved together


@dataclass(frozen=True)
class Trace:
    """One search, loop by loop. Index 0 is before the first loop, and edges are in prompt order."""

    nodes: list[Node]
    names: list[str]  # of the variables
    held: Float[Tensor, "loop variable node"]
    attention: Float[Tensor, "loop edge"]  # what is left of 1 rests
    scores: Float[Tensor, "loop edge"]  # the last head's, had the search stopped there
    path: Path


def as_graphs(
    problems: Sequence[Problem], nodes: Sequence[list[Node]], goals: Sequence[Collection[Node]]
) -> Graphs:
    """Each problem's `nodes` are numbered in the order given."""
    edges, numbered_goals = [], []
    for problem, in_order, own_goals in zip(problems, nodes, goals, strict=True):
        number = {node: index for index, node in enumerate(in_order)}
        ends = map(number.__getitem__, chain.from_iterable(problem.edges))
        edges.append(np.fromiter(ends, np.int64).reshape(-1, 2))
        numbered_goals.append([number[goal] for goal in own_goals])
    return Graphs.of(edges, numbered_goals, max(map(len, nodes)))


class SearchPlanner(Unrolled):
    """Unless `loops` is given, `solve` loops until the marks settle, and `model` once a node."""

    tied_limit = Limit(MAX_NODES, MAX_EDGES, "Give a part of the graph.")
    most_loops = MOST_LOOPS
    pairs = 100  # `model` is deep, and an exact model needs few

    def __init__(
        self,
        net: Search,
        nodes: int = GRAPHS.nodes,
        edges: int = GRAPHS.edges,
        loops: int | None = None,
        info: Info | None = None,
        path: FilePath | None = None,
    ) -> None:
        self._tied, self._given_loops = net, loops
        layers = nodes if loops is None else loops
        super().__init__(
            expanded_config(GRAPHS.name, len(net.goal), layers, nodes, edges), info, path
        )

    def __repr__(self) -> str:
        size = f"nodes={self.config.nodes}, edges={self.config.edges}"
        loops = "" if self._given_loops is None else f"loops={self.loops}, "
        return f"Planner(task={self.config.task!r}, {loops}{size})"

    def _with_sizes(self, loops: int | None, nodes: int, edges: int) -> "SearchPlanner":
        loops = self._given_loops if loops is None else loops
        return SearchPlanner(self._tied, nodes, edges, loops, self.info, self.path)

    def untrained(self, seed: int = 0) -> "SearchPlanner":
        net = Search.random(len(self._tied.goal), int(seed))
        return SearchPlanner(net, self.config.nodes, self.config.edges, self._given_loops)

    def tied_copy(self) -> Search:
        """The looped model itself, to read. To change the planner, change its `model`."""
        return deepcopy(self._tied).requires_grad_(False)

    def _expanded(self) -> Transformer:
        return expanded(self._tied, self.config)

    def _write_tied(self, path: FilePath, notes: Info) -> None:
        save(path, self._tied, self.config.nodes, self.config.edges, self._given_loops, notes)

    # Solving.

    def _most_loops(self, problem: Problem) -> int:
        """A graph that fits `model` gets no more loops than that has, so the two agree."""
        fits = len(problem.children) <= self.config.nodes
        return self.loops if fits or self._given_loops is not None else MOST_LOOPS

    def _in_order(self, problem: Problem) -> list[Node]:
        """As `model` numbers them, so that the two choose alike between equally good steps."""
        number = self.encoder.numbering(problem)  # type: ignore[attr-defined]
        return sorted(number, key=number.get)

    def _tied_paths(self, problems: Sequence[Problem]) -> dict[int, Path]:
        paths: dict[int, Path] = {}
        for rows in self._alike(problems):
            some = [problems[row] for row in rows]
            nodes = [self._in_order(problem) for problem in some]
            graphs = as_graphs(some, nodes, [[problem.goal] for problem in some])
            states = self._tied.until_settled(graphs, self._most_loops(some[0]))
            ((loops, last),) = deque(enumerate(states), maxlen=1)
            paths.update(zip(rows, self._decoded(some, nodes, graphs, loops, last), strict=True))
        return paths

    def _alike(self, problems: Sequence[Problem]) -> Iterator[list[int]]:
        """Rows of about one size, a few at a time."""
        sizes = [(self._most_loops(problem), len(problem.edges)) for problem in problems]
        rows: list[int] = []
        for row in sorted(range(len(problems)), key=sizes.__getitem__):
            most, edges = sizes[row]
            if rows and (most != sizes[rows[0]][0] or (len(rows) + 1) * edges > AT_ONCE):
                yield rows
                rows = []
            rows.append(row)
        if rows:
            yield rows

    def _decoded(
        self,
        problems: Sequence[Problem],
        nodes: list[list[Node]],
        graphs: Graphs,
        loops: int,
        last: State,
    ) -> Iterator[Path]:
        """Greedy decoding. No step changes the search, so one serves the whole path."""
        # Any further loops of `model` would only go on counting the settled marks.
        tally = last.tally + max(0, self.loops - loops) * (last.marks @ self._tied.count)
        scores, ending = self._tied.edge_scores(graphs, tally), graphs.goals.shape[1]
        at = torch.tensor([[own.index(p.start)] for own, p in zip(nodes, problems, strict=True)])
        steps: list[Tensor] = []
        while len(steps) < max(ending, self.config.nodes) and (at != ending).any():
            chosen = self._tied.logits(graphs, scores, at).argmax(-1)
            at = torch.where(at == ending, at, chosen)
            steps.append(at)
        for problem, own, taken in zip(problems, nodes, torch.cat(steps, 1).tolist(), strict=True):
            taken = taken[: max(len(own), self.config.nodes)]
            path = [problem.start, *(own[step] for step in taken if step != ending)]
            yield path if taken[-1] == ending else [*path, None]

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def trace(self, posed: Posed, goals: Node | Collection[Node] = None) -> Trace:
        """What the model holds after each loop, on a graph of any size.

        Args:
            goals: A node, or several, to write into its first state in place of the problem's goal.

        >>> helpers.load("graphs").trace("0>1,1>2,0>3|2:0").path
        [0, 1, 2]
        """
        if not self._is_tied:
            raise ValueError("`planner.model` has been changed, and `trace` would not show that.")
        problem = read_problem(self, posed, self.tied_limit)
        (goals,) = read_goals([problem], problem.goal if goals is None else goals, is_one=True)
        nodes = self._in_order(problem)
        graphs, states = as_graphs([problem], [nodes], [goals]), []
        per_loop = 16 * (len(problem.edges) + 2 * len(problem.children))
        for state in self._tied.until_settled(graphs, self._most_loops(problem)):
            states.append(state)
            if len(states) % 256 == 0:  # how many loops it will take is not known beforehand
                require_memory(per_loop * len(states), "This trace", "Trace a smaller graph.")
        return Trace(
            nodes=nodes,
            names=[*(f"mark {n}" for n in range(len(self._tied.goal))), "tally"],
            held=torch.stack([torch.cat([state.marks[0].T, state.tally]) for state in states]),
            attention=torch.cat([state.attention for state in states]),
            scores=torch.cat([self._tied.edge_scores(graphs, state.tally) for state in states]),
            path=next(self._decoded([problem], [nodes], graphs, len(states) - 1, states[-1])),
        )


# Checkpoints, which hold the tied weights.


def save(
    path: FilePath,
    net: Search,
    nodes: int,
    edges: int,
    loops: int | None,
    notes: Info,
    optimiser: Mapping[str, Tensor] | None = None,
) -> None:
    """With the sizes that `planner.model` is to have by default."""
    design = {"marks": len(net.goal), "loops": loops}
    config = {"task": GRAPHS.name, "nodes": nodes, "edges": edges, "search": design}
    about = {"config": config, "vocab": usual_vocab(EDGE_LIST, nodes)}
    checkpoints.write(path, net.state_dict(), about, notes, optimiser)


def check(stored: Stored) -> Search:
    with torch.device("meta"):
        net = Search(stored.info["config"]["search"]["marks"])
    net.load_state_dict(stored.weights, assign=True)
    return net


def load(stored: Stored, path: FilePath, stated: Mapping[str, Any]) -> SearchPlanner:
    config = stored.info["config"]
    sizes = config["nodes"], config["edges"], config["search"]["loops"]
    as_stored = SearchPlanner(check(stored), *sizes, stored.info, path)
    return as_stored.resized(stated["loops"], stated["nodes"], stated["edges"])
