"""The layout of tokens: the only module that knows ids and offsets.

    0 >3 , 3 >5 | 5 : 0 >3 >5 ,
    edges         goal start, steps and the ending

The edge list is right-aligned by position ids, so the goal has one position in graphs of any size.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.tasks.problems import Edge, Node, Path, Problem

COMMA, COLON, BAR = 0, 1, 2
CHUNK = 48  # rows run at once: bounds memory, and keeps activations in the CPU's cache
EDGE_PARTS = ("source", "target", "separator")
Mask = Bool[Tensor, "batch pos"]


@dataclass(frozen=True)
class Layout:
    """The vocabulary and positions of a model for graphs of at most this size."""

    nodes: int
    edges: int

    @property
    def vocab(self) -> list[str]:
        numbers = [str(node) for node in range(self.nodes)]
        return [",", ":", "|", *numbers, *(f">{number}" for number in numbers)]

    @property
    def goal_position(self) -> int:
        return 3 * self.edges

    @property
    def context(self) -> int:
        return self.goal_position + self.nodes + 3

    def bare(self, node: int) -> int:
        return 3 + node

    def step(self, node: int) -> int:
        return 3 + self.nodes + node

    def edge_tokens(self, edges: Sequence[Edge]) -> list[int]:
        bare, step = self.bare(0), self.step(0)
        return [token for a, b in edges for token in (bare + a, step + b, COMMA)][:-1] + [BAR]

    def query_tokens(self, goal: int, path: Path) -> list[int]:
        step = self.step(0)
        return [self.bare(goal), COLON, self.bare(path[0]), *(step + node for node in path[1:])]

    def numbering(self, problem: Problem) -> dict[Node, int]:
        """Each node's number. Other labels are numbered whatever the edge order, so pairs agree."""
        nodes = problem.children
        if all(isinstance(node, int | np.integer) and 0 <= node < self.nodes for node in nodes):
            return {node: int(node) for node in nodes}
        return {node: number for number, node in enumerate(sorted(nodes, key=repr))}


class Batch:
    """Problems as tokens, each followed by the first steps of a path, with named positions.

    Rows are padded on both sides so that `goal` and `start` are the same index in every row.
    Other names are masks over (row, position), or one index a row.
    """

    def __init__(self, layout: Layout, problems: Sequence[Problem], paths: Sequence[Path]) -> None:
        self.layout, self.problems, self.paths = layout, list(problems), list(paths)
        self.numbers = [layout.numbering(problem) for problem in problems]
        self.goal = 3 * max(len(problem.edges) for problem in problems)
        self.start = self.goal + 2
        tokens = np.full((len(self), self.start + max(map(len, paths))), -1)
        for row, problem, path, number in zip(tokens, problems, paths, self.numbers, strict=True):
            edges = layout.edge_tokens([(number[a], number[b]) for a, b in problem.edges])
            query = layout.query_tokens(number[problem.goal], [number[node] for node in path])
            row[self.goal - len(edges) : self.goal + len(query)] = edges + query
        self.real: Mask = torch.from_numpy(tokens >= 0)
        self.tokens: Int[Tensor, "batch pos"] = torch.from_numpy(tokens).clamp(min=0)
        self.index = torch.arange(tokens.shape[1])
        self.position_ids = (self.index + layout.goal_position - self.goal).expand(len(self), -1)
        self.last: Int[Tensor, " batch"] = self.start - 1 + torch.tensor([len(p) for p in paths])

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        """Some rows, at this batch's width, so that its masks still line up."""
        rows = list(range(len(self))[rows]) if isinstance(rows, slice) else rows
        part = copy(self)
        for name in ("problems", "paths", "numbers"):
            setattr(part, name, [getattr(self, name)[row] for row in rows])
        for name in ("real", "tokens", "position_ids", "last"):
            setattr(part, name, getattr(self, name)[rows])
        vars(part).pop("hops", None)
        return part

    def trimmed(self) -> "Batch":
        """Without the padding that all rows have on the right."""
        part, end = self[:], int(self.last.max()) + 1
        for name in ("real", "tokens", "position_ids", "index"):
            setattr(part, name, getattr(self, name)[..., :end])
        return part

    def chunks(self) -> Iterator[tuple[slice, "Batch"]]:
        for first in range(0, len(self), CHUNK):
            yield slice(first, first + CHUNK), self[first : first + CHUNK]

    def labels(self, row: int = 0) -> list[str]:
        """A row's tokens in the problem's own node labels; padding is blank."""
        names = self.layout.vocab
        for node, number in self.numbers[row].items():
            names[self.layout.bare(number)] = str(node)
            names[self.layout.step(number)] = f">{node}"
        pairs = zip(self.tokens[row].tolist(), self.real[row].tolist(), strict=True)
        return [names[token] if real else "" for token, real in pairs]

    def append(self, tokens: Int[Tensor, " batch"]) -> None:
        """Add a generated token to rows that are all of one length."""
        self.tokens = torch.cat([self.tokens, tokens[:, None]], 1)
        self.real = torch.cat([self.real, self.real[:, -1:]], 1)
        self.position_ids = torch.cat([self.position_ids, self.position_ids[:, -1:] + 1], 1)

    def decode(self, row: int, answer: Sequence[int]) -> Path:
        """The path that generated tokens spell; it ends in `None` unless they end with a comma."""
        number, path = self.numbers[row], [self.problems[row].start]
        if all(node == n for node, n in number.items()):  # then absent nodes have names too
            number = {n: n for n in range(self.layout.nodes)}
        nodes = {self.layout.step(n): node for node, n in number.items()}
        for token in answer:
            if token == COMMA:
                return path
            if token not in nodes:
                break
            path.append(nodes[token])
        return [*path, None]

    def at(self, position: int | Int[Tensor, " batch"]) -> Mask:
        """One position a row, such as `goal`, `start` or `last`, as a mask."""
        return (self.index == torch.as_tensor(position).reshape(-1, 1)) & self.real

    @property
    def path(self) -> Mask:
        """The start and the steps after it: the positions at which the model answers."""
        return (self.index >= self.start) & self.real

    def per_edge(self, value: Callable[[Problem, Edge], int]) -> Int[Tensor, "batch pos"]:
        """A number for each edge, on its three tokens; -1 elsewhere."""
        values = np.full((len(self), self.goal // 3), -1)
        for row, problem in zip(values, self.problems, strict=True):
            row[-len(problem.edges) :] = [value(problem, edge) for edge in problem.edges]
        after = ((0, 0), (0, len(self.index) - self.goal))
        return torch.from_numpy(np.pad(values.repeat(3, 1), after, constant_values=-1))

    def edges(self, wanted: Callable[[Problem, Edge], bool] = lambda problem, edge: True) -> Mask:
        return self.per_edge(wanted) > 0

    def into(self, node: Node) -> Mask:
        return self.edges(lambda problem, edge: edge[1] == node)

    def part(self, name: str) -> Mask:
        """Every edge's `source`, `target` or `separator` token."""
        return (self.index % 3 == EDGE_PARTS.index(name)) & (self.index < self.goal) & self.real

    @cached_property
    def hops(self) -> Int[Tensor, "batch pos"]:
        """1 on edges into the goal, 2 on edges into their sources, and so on; else -1."""
        return self.per_edge(lambda problem, edge: problem.distance.get(edge[1], -2) + 1)

    def back(self, k: int) -> Mask:
        """The edges `k` steps back from the goal; for `k = 0`, the goal's own token."""
        return self.hops == k if k else self.at(self.goal)

    def step_ids(self, nodes: Sequence[Node]) -> Int[Tensor, " batch"]:
        """The token that steps to each row's node."""
        pairs = zip(self.numbers, nodes, strict=True)
        return torch.tensor([self.layout.step(number[node]) for number, node in pairs])
