"""Problems as rows of tokens. Each token knows its edge and its part, whatever the encoder."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.arguments import choose
from helpers.tasks.problems import Edge, Node, Path, Problem

CHUNK = 48  # rows run at once: bounds memory, and keeps activations in the CPU's cache
EDGE_PARTS = ("source", "target", "separator")
PARTS = (*EDGE_PARTS, "goal", "colon", "start", "step")
SOURCE, TARGET, SEPARATOR, GOAL, COLON, START, STEP = range(len(PARTS))
NONE = -1  # the edge of a token outside the list, and the part of padding
Mask = Bool[Tensor, "batch pos"]
Ids = Int[Tensor, "batch pos"]
Rows = slice | Sequence[int] | Int[Tensor, " row"]


class Row(NamedTuple):
    """One problem as an encoder writes it: the edge list, the query, and a path."""

    tokens: list[int]
    edges: list[int]  # each token's edge, by its place in the list, or NONE
    parts: list[int]  # each token's index into PARTS


class Encoder(Protocol):
    """All that analysis needs to know of how a model's prompts are written."""

    @property
    def vocab(self) -> list[str]: ...

    @property
    def goal_position(self) -> int | None:
        """The position id of the goal, if shorter edge lists begin later so that it never moves."""

    @property
    def context(self) -> int:
        """The number of position ids."""

    @property
    def padding(self) -> int:
        """The token that fills out a short row."""

    def write(self, problem: Problem, path: Path) -> Row: ...

    def names(self, problem: Problem) -> dict[int, str]:
        """The tokens that stand for this problem's nodes, as they read in its own labels."""

    def step_ids(self, problem: Problem) -> dict[Node, int]:
        """The token that steps to each node."""

    def longest_answer(self, problem: Problem) -> int:
        """Enough tokens for any path through the graph, and its ending."""

    def goes_on(self, tokens: Int[Tensor, " *shape"]) -> Bool[Tensor, " *shape"]:
        """Whether an answer continues after each of these tokens."""

    def read(self, problem: Problem, answer: Sequence[int]) -> Path:
        """The path that generated tokens spell; it ends in `None` unless they end properly."""


class Batch:
    """Problems as tokens, each followed by the first steps of a path, with named positions.

    Rows are padded on both sides so that `start`, where the model first answers, is the same index
    in every row. So is `goal`, unless nodes take several tokens: then it is the earliest of the
    rows' goals. Other names are masks over (row, position), or one index a row.
    """

    PER_TOKEN = ("tokens", "position_ids", "real", "edge_index", "part_index")

    def __init__(
        self, encoder: Encoder, problems: Sequence[Problem], paths: Sequence[Path]
    ) -> None:
        self.encoder, self.problems, self.paths = encoder, list(problems), list(paths)
        rows = [encoder.write(*posed) for posed in zip(problems, paths, strict=True)]
        starts = [row.parts.index(START) + row.parts.count(START) - 1 for row in rows]
        shifts = [max(starts) - start for start in starts]
        ends = [shift + len(row.tokens) for row, shift in zip(rows, shifts, strict=True)]
        self.start = max(starts)
        self.goal = min(s + row.parts.index(GOAL) for row, s in zip(rows, shifts, strict=True))
        grid = np.full((3, len(rows), max(ends)), NONE)
        for index, (row, shift, end) in enumerate(zip(rows, shifts, ends, strict=True)):
            grid[:, index, shift:end] = row
        self.tokens: Ids = torch.from_numpy(np.where(grid[2] == NONE, encoder.padding, grid[0]))
        self.edge_index: Ids = torch.from_numpy(grid[1])
        self.part_index: Ids = torch.from_numpy(grid[2])
        self.real: Mask = self.part_index != NONE
        self.index = torch.arange(grid.shape[2])
        self.last: Int[Tensor, " batch"] = torch.tensor(ends) - 1
        if encoder.goal_position is None:
            self.position_ids = (self.real.cumsum(1) - 1).clamp(min=0)
        else:
            shift = encoder.goal_position - self.goal
            self.position_ids = (self.index + shift).expand(len(rows), -1)

    @property
    def layout(self) -> Encoder:
        """Another name for `encoder`."""
        return self.encoder

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, rows: Rows) -> "Batch":
        """Some rows, at this batch's width, so that its masks still line up."""
        chosen = torch.arange(len(self))[rows].reshape(-1)  # type: ignore[index]
        part = copy(self)
        part.problems = [self.problems[row] for row in chosen.tolist()]
        part.paths = [self.paths[row] for row in chosen.tolist()]
        for name in (*self.PER_TOKEN, "last"):
            setattr(part, name, getattr(self, name)[chosen])
        vars(part).pop("hops", None)
        return part

    def trimmed(self) -> "Batch":
        """Without the padding that all rows have on the right."""
        part, end = copy(self), int(self.last.max()) + 1
        for name in (*self.PER_TOKEN, "index"):
            setattr(part, name, getattr(self, name)[..., :end])
        vars(part).pop("hops", None)
        return part

    def chunks(self, rows: int = CHUNK) -> Iterator[tuple[slice, "Batch"]]:
        for first in range(0, len(self), rows):
            yield slice(first, first + rows), self[first : first + rows]

    def extended(self, tokens: Int[Tensor, " batch"]) -> "Batch":
        """With one generated token more, for rows that are all of one length."""
        longer, ones = copy(self), torch.ones_like(tokens)
        positions = (self.position_ids[:, -1] + 1).clamp(max=self.encoder.context - 1)
        columns = tokens, positions, ones.bool(), NONE * ones, STEP * ones
        for name, column in zip(self.PER_TOKEN, columns, strict=True):
            setattr(longer, name, torch.cat([getattr(self, name), column[:, None]], 1))
        longer.index, longer.last = torch.arange(len(self.index) + 1), self.last + 1
        vars(longer).pop("hops", None)
        return longer

    @property
    def readable(self) -> Mask:
        """What attention may read: all but the padding on the left. No token sees the rest."""
        return self.real | (self.index >= self.start)

    def labels(self, row: int = 0) -> list[str]:
        """A row's tokens in the problem's own node labels; padding is blank."""
        names = dict(enumerate(self.encoder.vocab)) | self.encoder.names(self.problems[row])
        pairs = zip(self.tokens[row].tolist(), self.real[row].tolist(), strict=True)
        return [names[token] if real else "" for token, real in pairs]

    def at(self, position: int | Int[Tensor, " batch"]) -> Mask:
        """One position a row, such as `goal`, `start` or `last`, as a mask."""
        wanted = torch.as_tensor(position).cpu()
        if wanted.dtype == torch.bool or wanted.numel() not in (1, len(self)):
            raise ValueError(f"Give one position, or one for each of the {len(self)} rows.")
        if ((wanted < 0) | (wanted >= len(self.index))).all():
            raise ValueError(
                f"Positions run from 0 to {len(self.index) - 1}. For each row's end, use `last`."
            )
        return (self.index == wanted.reshape(-1, 1)) & self.real

    def part(self, name: str) -> Mask:
        """Every edge's `source`, `target` or `separator`; or the query's tokens of one kind."""
        choose("part", name, PARTS)
        return self.part_index == PARTS.index(name)

    @property
    def path(self) -> Mask:
        """The start and the steps after it: the positions at which the model answers."""
        return self.part_index >= START

    @property
    def colon(self) -> Mask:
        return self.part_index == COLON

    @property
    def query(self) -> Mask:
        """Everything after the edge list: the goal, the colon and the path."""
        return self.part_index >= GOAL

    def per_edge(self, value: Callable[[Problem, Edge], int]) -> Ids:
        """A number for each edge, on all of its tokens; -1 elsewhere."""
        values = np.full((len(self), int(self.edge_index.max()) + 2), -1)  # NONE picks the last
        for row, problem in zip(values, self.problems, strict=True):
            row[: len(problem.edges)] = [value(problem, edge) for edge in problem.edges]
        return torch.from_numpy(np.take_along_axis(values, self.edge_index.numpy(), 1))

    def edges(self, wanted: Callable[[Problem, Edge], bool] = lambda problem, edge: True) -> Mask:
        return self.per_edge(wanted) > 0

    def into(self, node: Node) -> Mask:
        return self.edges(lambda problem, edge: edge[1] == node)

    @cached_property
    def hops(self) -> Ids:
        """1 on edges into the goal, 2 on edges into their sources, and so on; else -1."""
        return self.per_edge(lambda problem, edge: problem.distance.get(edge[1], -2) + 1)

    def back(self, k: int) -> Mask:
        """The edges `k` steps back from the goal; for `k = 0`, the goal's own token."""
        if k < 0:
            raise ValueError(f"k is {k}. Count back from the goal: 0, 1, 2 and so on.")
        return self.hops == k if k else self.part("goal")

    def step_ids(self, nodes: Sequence[Node]) -> Int[Tensor, " batch"]:
        """The token that steps to each row's node."""
        nodes = nodes.tolist() if isinstance(nodes, Tensor) else nodes
        if len(nodes) != len(self):
            raise ValueError(f"Give one node for each of the {len(self)} rows, not {len(nodes)}.")
        pairs = zip(self.problems, nodes, strict=True)
        return torch.tensor([self.encoder.step_ids(problem)[node] for problem, node in pairs])
