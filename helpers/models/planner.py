"""A trained model, with the means to pose problems to it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path as FilePath
from typing import TYPE_CHECKING, Any

import networkx as nx
import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers import files
from helpers.models import checkpoints
from helpers.models.batches import CHUNK, Batch
from helpers.models.transformer import Logits, Transformer, causal
from helpers.tasks import families as graphs
from helpers.tasks.problems import LARGER, Path, Problem, parents_of, parse

if TYPE_CHECKING:
    from transformer_lens import ActivationCache
    from transformer_lens.model_bridge import TransformerBridge

Hook = tuple[str, Callable[..., Tensor | None]]
Posed = str | Problem


def load(checkpoint: str | os.PathLike[str]) -> "Planner":
    """Load a shipped model, "trees" or "scc", or the checkpoint at a path."""
    path = files.checkpoint_path(checkpoint)
    net, info, _ = checkpoints.read(path)
    return Planner(net, info, path)


class Planner:
    def __init__(self, net: Transformer, info: dict[str, Any], path: FilePath | None) -> None:
        self.net, self.info, self.path = net.eval(), info, path
        self.config, self.layout = net.config, net.config.layout
        self.vocab = self.layout.vocab

    def __repr__(self) -> str:
        return f"Planner({', '.join(f'{k}={v!r}' for k, v in vars(self.config).items())})"

    @cached_property
    def model(self) -> "TransformerBridge":
        """The model in TransformerLens. It shares its weights with `net`, the fast path."""
        from transformer_lens.config import TransformerBridgeConfig
        from transformer_lens.model_bridge import TransformerBridge

        config = TransformerBridgeConfig(
            d_model=self.config.width,
            d_head=self.config.width // self.config.heads,
            d_mlp=4 * self.config.width,
            n_layers=self.config.layers,
            n_heads=self.config.heads,
            n_ctx=self.layout.context,
            d_vocab=len(self.vocab),
            act_fn="gelu",
            device="cpu",
        )
        model = TransformerBridge.boot_native(config)
        model.load_state_dict(self.net.state_dict())
        self.net.load_state_dict(model.state_dict(), assign=True)
        return model.eval()

    @property
    def hooked(self) -> bool:
        """Whether the user has left hooks on `model`, which the fast path would ignore."""
        return "model" in vars(self) and any(h.fwd_hooks for h in self.model.hook_dict.values())

    def untrained(self, seed: int = 0) -> "Planner":
        """The same architecture with random weights: a control."""
        net = Transformer(self.config).initialise(seed)
        return Planner(net, {}, None)

    def stream(self, family: str, **options: Any) -> Iterator[Problem]:
        graphs.choose("family", family, graphs.TASKS[self.config.task])
        size: dict[str, Any] = (
            {} if "nodes" in options else {"nodes": self.config.nodes, "edges": self.config.edges}
        )
        size["labels"] = self.config.nodes
        return graphs.stream(family, **(size | options))

    def sample(self, family: str, n: int, **options: Any) -> list[Problem]:
        """`helpers.sample`, at this model's size unless `options` give another."""
        return list(islice(self.stream(family, **options), n))

    def check(self, posed: Posed) -> Problem:
        """Parse a prompt if need be, and refuse what this model cannot take."""
        if not isinstance(posed, str | Problem):
            raise ValueError(
                f"Expected a prompt or a Problem, got {type(posed).__name__}. "
                "Wrap a graph as helpers.Problem(graph, start, goal)."
            )
        problem = parse(posed) if isinstance(posed, str) else posed
        for name, count in (("nodes", len(problem.children)), ("edges", len(problem.edges))):
            if count > (limit := getattr(self.config, name)):
                raise ValueError(
                    f"Too many {name}: the graph has {count} and this model's limit is {limit}, "
                    f"passed at {name[:-1]} {limit + 1} of the list. {LARGER}"
                )
        for index, edge in enumerate(problem.edges if isinstance(posed, str) else ()):
            if max(edge) >= self.config.nodes:
                raise ValueError(
                    f"Edge {index + 1} names the unknown node {max(edge)}: this model's limit is "
                    f"{self.config.nodes} nodes, numbered from 0. Renumber them, pass a Problem "
                    "(it takes any labels), or train a larger model with the `nodes` parameter."
                )
        if self.config.task == "trees":
            _check_tree(problem)
        return problem

    def _check_all(self, posed: Posed | Iterable[Posed]) -> list[Problem]:
        problems = []
        for index, one in enumerate([posed] if isinstance(posed, str | Problem) else posed):
            try:
                problems.append(self.check(one))
            except ValueError as error:
                raise ValueError(f"Problem {index}: {error}") from None
        return problems

    def encode(self, posed: Posed | Iterable[Posed], paths: Sequence[Path] | None = None) -> Batch:
        """Tokens and named positions. Each prompt is followed by its path: by default, the true."""
        problems = self._check_all(posed)
        paths = [problem.path for problem in problems] if paths is None else paths
        if not problems or len(paths) != len(problems):
            raise ValueError("Give at least one problem, and one path for each or none at all.")
        for problem, path in zip(problems, paths, strict=True):
            known = len(path) <= self.config.nodes + 1 and set(path) <= problem.children.keys()
            if not known or list(path[:1]) != [problem.start]:
                raise ValueError(f"The path {path} must begin at the start and stay in the graph.")
        return Batch(self.layout, problems, paths)

    @torch.no_grad()
    def last_logits(self, batch: Batch) -> Float[Tensor, "batch vocab"]:
        """The prediction after each row's last token."""
        results = []
        for part in (chunk.trimmed() for _, chunk in batch.chunks()):
            if self.hooked:
                logits = self.run(part)[:, part.start :]
            else:
                logits = self.net(part.tokens, part.position_ids, causal(part.real), part.start)
            results.append(logits[torch.arange(len(part)), part.last - part.start])
        return torch.cat(results)

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        device = self.model.cfg.device
        inputs = {"input": batch.tokens, "position_ids": batch.position_ids}
        if not batch.real[:, 0].all():  # padding on the right is never attended to anyway
            inputs["attention_mask"] = batch.real.long()
        return {name: tensor.to(device) for name, tensor in inputs.items()}

    @torch.no_grad()
    def run(self, batch: Batch, hooks: Sequence[Hook] = ()) -> Logits:
        """Logits from `model`, with TransformerLens hooks."""
        with self.model.hooks(fwd_hooks=list(hooks)):
            return self.model(**self._inputs(batch))

    @torch.no_grad()
    def run_with_cache(self, batch: Batch, **options: Any) -> tuple[Logits, "ActivationCache"]:
        inputs = self._inputs(batch)
        return self.model.run_with_cache(inputs.pop("input"), **inputs, **options)

    @torch.no_grad()
    def solve(self, posed: Posed | Iterable[Posed], hooks: Sequence[Hook] = ()) -> list[Path]:
        """The model's own greedy paths, right or wrong, in the problems' labels.

        A path ends in `None` if the model emits a token that names no step, or fails to stop.
        """
        problems = self._check_all(posed)
        paths = []
        for first in range(0, len(problems), 4 * CHUNK):
            some = problems[first : first + 4 * CHUNK]
            batch = Batch(self.layout, some, [[problem.start] for problem in some])
            if hooks or self.hooked:
                answers = self._generate_with_hooks(batch, hooks)
            else:
                answers = self._generate(batch)
            paths += [batch.decode(row, answer) for row, answer in enumerate(answers.tolist())]
        return paths

    def _generate_with_hooks(self, batch: Batch, hooks: Sequence[Hook]) -> Int[Tensor, "row step"]:
        for _ in range(self.config.nodes):
            batch.append(self.run(batch, hooks)[:, -1].argmax(-1).cpu())
            if (batch.tokens[:, batch.start + 1 :] < self.layout.step(0)).any(1).all():
                break
        return batch.tokens[:, batch.start + 1 :]

    def _generate(self, batch: Batch) -> Int[Tensor, "row step"]:
        """With keys and values kept, and finished rows dropped: the same logits, far sooner."""
        net, rows = self.net, torch.arange(len(batch))
        answers = torch.zeros(len(batch), self.config.nodes, dtype=torch.long)
        x, visible = net.read_in(batch.tokens, batch.position_ids), causal(batch.real)
        past: dict[int, list[Tensor]] = {}
        for step in range(self.config.nodes):
            for layer, block in net.active.items():
                q, *new = block.project(x)
                k, v = (
                    (torch.cat(p, 2) for p in zip(past[layer], new, strict=True)) if step else new
                )
                past[layer] = [k, v]
                if layer == net.in_use[-1]:  # only the newest token's output is read
                    x, q, visible = x[:, -1:], q[:, :, -1:], visible[:, :, -1:]
                x, _ = block.finish(x, q, k, v, visible)
            answers[rows, step] = tokens = net.read_out(x[:, -1]).argmax(-1)
            if not (going := tokens >= self.layout.step(0)).any():
                break
            if not going.all():
                past = {layer: [k[going], v[going]] for layer, (k, v) in past.items()}
            rows, visible = rows[going], visible[going]
            visible = torch.cat([visible, visible[..., -1:]], -1)
            x = net.read_in(tokens[going, None], batch.position_ids[:1, -1:] + step + 1)
        return answers


def _check_tree(problem: Problem) -> None:
    remedy = 'the tree model takes trees only. Remove an edge, or use helpers.load("scc")'
    parents = parents_of(problem.edges)
    reached = [node for node in parents if not parents[node]]
    if single := all(len(above) < 2 for above in parents.values()):
        for node in reached:
            reached += problem.children[node]
    if single and len(reached) == len(parents):
        return
    if not nx.is_directed_acyclic_graph(problem.graph):
        cycle = ", ".join(f"{a}>{b}" for a, b in nx.find_cycle(problem.graph))
        raise ValueError(f"The graph has a cycle ({cycle}), and {remedy}.")
    node = next(node for node in parents if len(parents[node]) > 1)
    raise ValueError(f"Node {node!r} has several parents, {parents[node]}, and {remedy}.")
