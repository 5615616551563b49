"""Problems as rows of tokens. Each token knows its edge and its part, whatever the encoder."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from helpers.inputs.arguments import choose
from helpers.inputs.formats import COLON, GOAL, NONE, PARTS, START, STEP
from helpers.models.encoders import Encoder, Ids, Mask, Row
from helpers.tasks.problems import Edge, Node, Path, Problem

CHUNK = 48  # rows run at once: bounds memory, and keeps activations in the CPU's cache
Rows = slice | Sequence[int] | Int[Tensor, " row"]


class Batch:
    """Problems as tokens, each followed by the first steps of a path, with named positions.

    Rows are padded on both sides so that `answer`, where the model chooses its first step, is the
    same index in every row. So are `list_end` (the first after the edge list), `goal` and `start`,
    unless nodes take several tokens: then each is the earliest among the rows. Other names are
    masks over (row, position), or one index a row.
    """

    PER_TOKEN = ("tokens", "position_ids", "real", "edge_index", "part_index")

    def __init__(
        self,
        encoder: Encoder,
        problems: Sequence[Problem],
        paths: Sequence[Path],
        rows: Sequence[Row] = (),
    ) -> None:
        """Give `rows` for text that the encoder does not write. That needs no problems."""
        self.encoder, self.problems, self.paths = encoder, list(problems), list(paths)
        rows = rows or [encoder.write(*posed) for posed in zip(problems, paths, strict=True)]
        prompts = [len(row.parts) - row.parts.count(STEP) for row in rows]
        self.answer = max(prompts) - 1
        shifts = [self.answer + 1 - length for length in prompts]
        ends = [shift + len(row.tokens) for row, shift in zip(rows, shifts, strict=True)]
        grid = np.full((3, len(rows), max(ends)), NONE)
        for index, (row, shift, end) in enumerate(zip(rows, shifts, ends, strict=True)):
            grid[:, index, shift:end] = row
        tokens, edges, parts = grid

        self.tokens: Ids = torch.from_numpy(np.where(parts == NONE, encoder.padding, tokens))
        self.edge_index: Ids = torch.from_numpy(edges)
        self.part_index: Ids = torch.from_numpy(parts)
        self.real: Mask = self.part_index != NONE
        self.index = torch.arange(max(ends))
        self.last: Int[Tensor, " batch"] = torch.tensor(ends) - 1
        list_ends = torch.from_numpy((parts >= GOAL).argmax(1))
        self.list_end = int(list_ends.min())
        self.goal = int((parts == GOAL).argmax(1).min())
        self.start = int(((parts == START) * self.index.numpy()).max(1).min())
        if encoder.query_position is None:
            self.position_ids = (self.real.cumsum(1) - 1).clamp(min=0)
        else:
            ids = self.index + encoder.query_position - list_ends[:, None]
            self.position_ids = ids.clamp(0, encoder.context - 1)  # only padding can lie outside

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Rows) -> "Batch":
        """Some rows, at this batch's width, so that its masks still line up."""
        chosen = torch.arange(len(self))[rows].reshape(-1)  # type: ignore[index]
        part = copy(self)
        listed = chosen.tolist() if self.problems else []
        part.problems = [self.problems[row] for row in listed]
        part.paths = [self.paths[row] for row in listed]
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
        return self.real | (self.index >= self.answer)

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
        """The start and the steps after it, with every position at which the model answers."""
        return (self.part_index >= START) | (self.index == self.answer)

    @property
    def colon(self) -> Mask:
        """The query's own text, between and after its two nodes."""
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
