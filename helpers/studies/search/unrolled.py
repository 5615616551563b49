"""A looped model as a planner: `solve` runs it tied, and every other call unrolls it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path as FilePath
from typing import Any, Self

import torch

from helpers.analysis.sites import Edit
from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.graphs import MODEL_EDGES, MODEL_NODES, Limit
from helpers.inputs.limits import require_memory
from helpers.inputs.posed import Posed, read_problems
from helpers.inputs.step_edits import read_edits
from helpers.interop.model import has_global_hook
from helpers.interop.reference import Hook
from helpers.models.encoders import NumberEncoder
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.speed.onednn import quicken
from helpers.storage.checkpoints import Info
from helpers.storage.sealed import checksum
from helpers.tasks.problems import Answer, Path, Problem

RESIZE = (
    f"That is the size of `planner.model`. For up to {MODEL_NODES} nodes and {MODEL_EDGES} edges, "
    "give `nodes` and `edges` to `helpers.load`. A two-way edge counts as two."
)


class Unrolled(Planner, ABC):
    """`config` describes `model`, which has a layer for each loop and takes graphs of one size.

    While `model` is unchanged, `solve` takes larger ones too.
    """

    tied_limit: Limit
    most_loops: int
    _is_resized = False  # whether its sizes are not those of its file

    def __init__(self, config: Config, info: Info | None, path: FilePath | None) -> None:
        self._as_expanded = ""
        encoder = NumberEncoder(EDGE_LIST, config.nodes, config.edges, remedy=RESIZE)
        super().__init__(config, info, path, encoder)

    @abstractmethod
    def _with_sizes(self, loops: int | None, nodes: int, edges: int) -> Self: ...

    @abstractmethod
    def _expanded(self) -> Transformer: ...

    @abstractmethod
    def _write_tied(self, path: FilePath, notes: Info) -> None: ...

    @abstractmethod
    def _tied_paths(self, problems: Sequence[Problem]) -> dict[int, Path]:
        """By each problem's place in the list."""

    def __repr__(self) -> str:
        size = f"nodes={self.config.nodes}, edges={self.config.edges}"
        return f"Planner(task={self.config.task!r}, loops={self.loops}, {size})"

    @property
    def loops(self) -> int:
        """Those of `model`."""
        return self.config.layers - 2

    def resized(self, loops: int | None, nodes: int | None, edges: int | None) -> Self:
        """The weights as they were loaded, with other sizes. Left out, `edges` follows `nodes`."""
        if nodes and edges is None and nodes != self.config.nodes:
            edges = min(2 * nodes, MODEL_EDGES)  # room for a two-way tree
        nodes = self.config.nodes if nodes is None else nodes
        edges = self.config.edges if edges is None else edges
        for name, value, low, high in (
            ("loops", loops or 0, 0, self.most_loops),
            ("nodes", nodes, 2, MODEL_NODES),
            ("edges", edges, 1, MODEL_EDGES),
        ):
            if not low <= value <= high:
                raise ValueError(
                    f"{name} is {value}. Choose from {low} to {high}. It sizes `planner.model`: "
                    f"`solve` takes up to {self.tied_limit.nodes:,} nodes with no option set."
                )
        planner = self._with_sizes(loops, nodes, edges)
        planner._is_resized = self._is_resized or repr(planner) != repr(self)
        return planner

    # The expansion, which is made when it is first needed.

    @cached_property
    def _net(self) -> Transformer:  # type: ignore[override]
        config = self.config
        weights = (
            config.layers * config.width * (4 * config.heads * config.d_head + 2 * config.d_mlp)
        )
        what = f"A model of {weights / 1e6:,.0f} million weights"
        require_memory(10 * weights, what, "Load it with fewer nodes or loops.")
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            net = self._expanded().eval()
        self._as_expanded = checksum(net.parameters())
        return quicken(net)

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
        (self._write_tied if self._is_tied else super()._write)(path, notes)

    def __getstate__(self) -> dict[str, Any]:
        if not self._is_tied:
            return super().__getstate__()
        return {name: v for name, v in vars(self).items() if name != "_net"} | {"_model": None}

    # Solving.

    @property
    def largest(self) -> Limit:
        return self.tied_limit if self.fast and self._is_tied else super().largest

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
        >>> helpers.load("graphs").solve(helpers.Problem(nx.cycle_graph(1000), start=3, goal=998))
        [[3, 2, 1, 0, 999, 998]]
        """
        hooks, edits = list(hooks), read_edits(edits)
        if hooks or edits or not (self.fast and self._is_tied):
            return super().solve(posed, hooks, edits=edits)
        problems = read_problems(self, posed, self.tied_limit)
        with torch.autocast("cpu", enabled=False):
            paths = self._tied_paths(problems)
        return [Answer(paths[row], problem) for row, problem in enumerate(problems)]
