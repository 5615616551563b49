"""The earlier looped design as a planner, with its checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path as FilePath
from typing import Any

import torch

from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.graphs import MODEL_EDGES, MODEL_NODES, Limit
from helpers.inputs.vocabularies import usual_vocab
from helpers.interop.reference import best_tokens
from helpers.models.transformer import Transformer
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.looped.expansion import expanded, expanded_config
from helpers.studies.looped.model import Design, Graphs, Looped
from helpers.studies.search.task import GRAPHS
from helpers.studies.search.unrolled import Unrolled
from helpers.tasks.problems import Path, Problem

NUMBERS = 20_000  # of one channel, in the rows that are run at once, to stay in the CPU's cache


class LoopedPlanner(Unrolled):
    tied_limit = Limit(MODEL_NODES, MODEL_EDGES, "Use a smaller one, or `helpers.load('graphs')`.")
    most_loops = 32

    def __init__(
        self,
        net: Looped,
        nodes: int,
        edges: int,
        info: Info | None = None,
        path: FilePath | None = None,
    ) -> None:
        self._looped = net.eval()
        super().__init__(expanded_config(net.design, GRAPHS.name, nodes, edges), info, path)

    def _with_sizes(self, loops: int | None, nodes: int, edges: int) -> "LoopedPlanner":
        net = deepcopy(self._looped)
        net.design = replace(net.design, loops=self.loops if loops is None else loops)
        return LoopedPlanner(net, nodes, edges, self.info, self.path)

    def untrained(self, seed: int = 0) -> "LoopedPlanner":
        net = Looped.random(self._looped.design, int(seed))
        return LoopedPlanner(net, self.config.nodes, self.config.edges)

    def _expanded(self) -> Transformer:
        return expanded(self._looped, self.config)

    def _write_tied(self, path: FilePath, notes: Info) -> None:
        sizes = {"nodes": self.config.nodes, "edges": self.config.edges}
        config = {"task": GRAPHS.name, **sizes, "looped": asdict(self._looped.design)}
        about = {"config": config, "vocab": self.vocab}
        checkpoints.write(path, self._looped.state_dict(), about, notes, None)

    def _tied_paths(self, problems: Sequence[Problem]) -> dict[int, Path]:
        paths: dict[int, Path] = {}
        for rows in _alike(problems):
            paths.update(zip(rows, self._paths([problems[row] for row in rows]), strict=True))
        return paths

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


def check(stored: Stored) -> Looped:
    with torch.device("meta"):
        net = Looped(Design(**stored.info["config"]["looped"]))
    net.load_state_dict(stored.weights, assign=True)
    return net


def load(stored: Stored, path: FilePath, stated: Mapping[str, Any]) -> LoopedPlanner:
    size = stored.info["config"]["nodes"], stored.info["config"]["edges"]
    as_stored = LoopedPlanner(check(stored), *size, stored.info, path)
    return as_stored.resized(stated["loops"], stated["nodes"], stated["edges"])
