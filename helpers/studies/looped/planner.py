"""The looped model as a planner: `solve` runs it tied, and every other call expands it."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path as FilePath

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.sites import Edit
from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.graphs import MAX_EDGES, MAX_NODES
from helpers.inputs.limits import require_memory
from helpers.inputs.posed import Posed
from helpers.inputs.step_edits import read_edits
from helpers.inputs.vocabularies import usual_vocab
from helpers.interop.model import has_global_hook
from helpers.interop.reference import Hook, best_tokens
from helpers.models.encoders import Encoder, NumberEncoder
from helpers.models.planner import Planner
from helpers.models.transformer import Transformer
from helpers.speed.onednn import quicken
from helpers.storage.checkpoints import Info
from helpers.storage.sealed import checksum
from helpers.studies.depth.queries import FARTHEST
from helpers.studies.looped.expansion import channel_axes, expanded, expanded_config
from helpers.studies.looped.model import MAX_LOOPS, Graphs, Looped
from helpers.studies.looped.stored import save_looped
from helpers.studies.looped.task import GRAPHS
from helpers.tasks.problems import Answer, Path, Problem

NUMBERS = 20_000  # of one channel, in the rows that are run at once, to stay in the CPU's cache
RESIZE = (
    f"That is the size of `planner.model`. For up to {MAX_NODES} nodes and {MAX_EDGES} edges, give "
    "`nodes` and `edges` to `helpers.load`. A two-way edge counts as two."
)


class LoopedPlanner(Planner):
    """`config` describes `model`, which is the looped model unrolled for graphs of one size.

    While `model` is unchanged, `solve` takes graphs of any size that a problem can have.
    """

    _is_resized = False  # whether its sizes are not those of its file

    def __init__(
        self,
        net: Looped,
        nodes: int,
        edges: int,
        info: Info | None = None,
        path: FilePath | None = None,
    ) -> None:
        self._looped, self._as_expanded = net.eval(), ""
        config = expanded_config(net.design, GRAPHS.name, nodes, edges)
        super().__init__(config, info, path, NumberEncoder(EDGE_LIST, nodes, edges, remedy=RESIZE))

    def __repr__(self) -> str:
        size = f"nodes={self.config.nodes}, edges={self.config.edges}"
        return f"Planner(task={self.config.task!r}, loops={self.loops}, {size})"

    @property
    def loops(self) -> int:
        return self.config.layers - 2

    @property
    def trained_distances(self) -> list[int]:
        return [k for k in range(1, FARTHEST + 1) if k <= 20 or k % 10 == 0]

    def resized(self, loops: int | None, nodes: int | None, edges: int | None) -> "LoopedPlanner":
        """The weights as they were loaded, with other sizes. Left out, `edges` follows `nodes`."""
        if nodes and edges is None and nodes != self.config.nodes:
            edges = 2 * nodes  # room for a two-way tree
        own = self.loops, self.config.nodes, self.config.edges
        loops, nodes, edges = wanted = tuple(
            old if new is None else new for old, new in zip(own, (loops, nodes, edges), strict=True)
        )
        limits = ("loops", 0, MAX_LOOPS), ("nodes", 2, MAX_NODES), ("edges", 1, MAX_EDGES)
        for value, (name, low, high) in zip(wanted, limits, strict=True):
            if not low <= value <= high:
                raise ValueError(f"{name} is {value}. Choose from {low} to {high}.")
        net = deepcopy(self._looped)
        net.design = replace(net.design, loops=loops)
        planner = LoopedPlanner(net, nodes, edges, self.info, self.path)
        planner._is_resized = self._is_resized or wanted != own
        return planner

    def untrained(self, seed: int = 0) -> "LoopedPlanner":
        net = Looped.random(replace(self._looped.design, loops=self.loops), int(seed))
        return LoopedPlanner(net, self.config.nodes, self.config.edges)

    # The expansion, which is made when it is first needed.

    @cached_property
    def _net(self) -> Transformer:  # type: ignore[override]
        weights = sum(weight.numel() for weight in Transformer.outline(self.config).parameters())
        what = f"A model of {weights / 1e6:,.0f} million weights"
        require_memory(10 * weights, what, "Load it with fewer nodes or loops.")
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            net = expanded(self._looped, self.config).eval()
        self._as_expanded = checksum(net.parameters())
        return quicken(net)

    def channel_axes(self) -> Float[Tensor, "width channel label"]:
        """The direction in `model`'s residual stream of each channel's number for each label."""
        return channel_axes(self._looped.design, self.config)

    @property
    def _is_expanded(self) -> bool:
        return "_net" in vars(self)

    @property
    def is_plain(self) -> bool:
        return super().is_plain if self._is_expanded else not has_global_hook()

    @property
    def is_as_stored(self) -> bool:
        """Other sizes give other scores, which must never be stored as the file's own."""
        return not self._is_resized and super().is_as_stored

    @property
    def _is_tied(self) -> bool:
        """Whether `model` provably computes what the looped model does."""
        return self.is_plain and (not self._is_expanded or self.checksum() == self._as_expanded)

    def _weights_digest(self) -> str | None:
        return "tied" if self._is_tied else None

    def _write(self, path: FilePath, notes: Info) -> None:
        if not self._is_tied:
            return super()._write(path, notes)
        save_looped(path, self._looped, self.config.nodes, self.config.edges, notes)

    def __getstate__(self) -> dict[str, object]:
        if not self._is_tied:
            return super().__getstate__()
        return {name: v for name, v in vars(self).items() if name != "_net"} | {"_model": None}

    # Solving.

    @property
    def largest(self) -> Encoder:
        return self._widest.encoder if self.fast and self._is_tied else self.encoder

    @cached_property
    def _widest(self) -> "LoopedPlanner":
        """It reads the problems that `solve` takes, and is never expanded."""
        widest = LoopedPlanner(self._looped, MAX_NODES, MAX_EDGES)
        widest.encoder = NumberEncoder(EDGE_LIST, MAX_NODES, MAX_EDGES, remedy="Use a smaller one.")
        return widest

    @torch.no_grad()
    def solve(
        self,
        posed: Posed | Iterable[Posed],
        hooks: Sequence[Hook] = (),
        *,
        edits: Edit | Iterable[Edit] = (),
    ) -> list[Answer]:
        """As for any planner. With hooks, edits or a changed `model`, graphs must fit `model`.

        >>> import networkx as nx
        >>> helpers.load("graphs").solve(helpers.Problem(nx.cycle_graph(100), start=3, goal=98))
        [[3, 2, 1, 0, 99, 98]]
        """
        hooks, edits = list(hooks), read_edits(edits)
        if hooks or edits or not (self.fast and self._is_tied):
            return super().solve(posed, hooks, edits=edits)
        problems, paths = self._widest.check_all(posed), dict[int, Path]()
        for rows in _alike(problems):
            paths.update(zip(rows, self._paths([problems[row] for row in rows]), strict=True))
        return [Answer(paths[row], problem) for row, problem in enumerate(problems)]

    def _paths(self, problems: Sequence[Problem]) -> Iterator[Path]:
        """Greedy decoding in one pass. No step reads an earlier one, so all are asked at once."""
        nodes = len(problems[0].children)
        numbers = [{node: n for n, node in enumerate(p.children)} for p in problems]
        numbered = list(zip(problems, numbers, strict=True))
        graphs = Graphs(
            torch.tensor([[(number[a], number[b]) for a, b in p.edges] for p, number in numbered]),
            torch.tensor([[(number[p.goal], n) for n in range(nodes)] for p, number in numbered]),
        )
        # One label more than is used stands for all the others, which a model may also name.
        vocab = usual_vocab(EDGE_LIST, nodes + 1)
        chosen = best_tokens(self._looped(graphs, nodes + 1)).tolist()
        for (problem, number), tokens in zip(numbered, chosen, strict=True):
            after = {node: vocab[tokens[n]] for node, n in number.items()}
            steps, path = {f">{n}": node for node, n in number.items()}, [problem.start]
            while after[path[-1]] in steps and len(path) <= max(nodes, self.config.nodes):
                path.append(steps[after[path[-1]]])
            ended = after[path[-1]] == EDGE_LIST.end
            yield path if ended else [*path, None]


def _alike(problems: Sequence[Problem]) -> Iterator[list[int]]:
    """Rows of one size, a few at a time."""
    by_size: dict[tuple[int, int], list[int]] = {}
    for row, problem in enumerate(problems):
        by_size.setdefault((len(problem.children), len(problem.edges)), []).append(row)
    for (nodes, edges), rows in by_size.items():
        at_once = 1 + NUMBERS // (nodes * (nodes + edges))
        yield from (rows[first : first + at_once] for first in range(0, len(rows), at_once))
