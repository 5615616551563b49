"""What is measured during training, and how progress is shown."""

import math
import sys
import time
from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch
from tqdm.auto import tqdm

from helpers.models.batches import COMMA, Batch, Layout
from helpers.models.transformer import Transformer, causal
from helpers.tasks.families import TASKS, sample
from helpers.training.recipes import Recipe, Stage

Entry = dict[str, Any]
SEED = 1  # evaluation uses seed 0, so no choice made from these curves has seen its problems


@lru_cache(maxsize=8)
def _probe_set(family: str, n: int, nodes: int, edges: int, layout: Layout) -> Batch:
    problems = sample(family, n, seed=SEED, nodes=nodes, edges=edges, labels=layout.nodes)
    return Batch(layout, problems, [problem.path for problem in problems])


@torch.no_grad()
def measure(net: Transformer, recipe: Recipe, stage: Stage) -> Entry:
    """Teacher-forced scores on held-out shuffled graphs of the stage's size."""
    n = {"smoke": 16, "full": 1024}.get(recipe.preset, 256)
    entry: Entry = {"n": n, "accuracy": {}}
    forks = defaultdict(list)
    for family in TASKS[recipe.task]:
        batch = _probe_set(family, n, stage.nodes, recipe.stage_edges(stage), net.config.layout)
        visible = causal(batch.real.to(net.embed.weight.device))
        guesses = net(batch.tokens, batch.position_ids, visible, batch.start).argmax(-1).tolist()
        solved = 0
        for problem, guess in zip(batch.problems, guesses, strict=True):
            right = []
            for node, token in zip(problem.path[:-1], guess, strict=False):
                right.append(token in map(batch.layout.step, problem.right_steps(node)))
                if len(problem.children[node]) > 1:
                    forks[problem.distance[node]].append(right[-1])
            solved += all(right) and guess[len(right)] == COMMA
        entry["accuracy"][family] = round(solved / n, 4)
        long = batch.back(4).any(1) & (batch.last >= batch.start + 4)
        if family in ("deep", "scc") and long.any():
            entry["attention"] = {  # layer k's best head, on the edges k steps back
                str(k): round(float((p[:, :, batch.start].cpu() * batch.back(k)[:, None])
                                    [long].sum(-1).mean(0).max()), 4)
                for k, (*_, p, _) in zip(net.active, net.trace(batch), strict=True)
            }  # fmt: skip
    entry["forks"] = {str(d): [sum(forks[d]), len(forks[d])] for d in sorted(forks)}
    return entry


class Progress:
    """A bar and live curves in Jupyter; otherwise a line every half minute at most."""

    def __init__(self, recipe: Recipe, step: int) -> None:
        self.recipe, self.printed = recipe, -math.inf
        self.curves: Any = None
        # Headless runners such as papermill ask the kernel for no input.
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self.live = bool(getattr(getattr(shell, "kernel", None), "_allow_stdin", False))
        self.began = time.monotonic(), self._work(step)
        self.bar = tqdm(
            total=self._work(recipe.steps),
            initial=self._work(step),
            disable=not self.live,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left",
        )

    def _work(self, step: int) -> int:
        """Early steps are cheap: counting their size makes the time left come out right."""
        work = 0
        for stage in self.recipe.stages:
            work += max(0, min(step, stage.steps)) * stage.work
            step -= stage.steps
        return work

    def advance(self, step: int) -> None:
        self.bar.update(self._work(step) - self.bar.n)

    def report(self, log: list[Entry]) -> None:
        entry, now = log[-1], time.monotonic()
        scores = " ".join(f"{name} {value:.1%}" for name, value in entry["accuracy"].items())
        line = f"step {entry['step']}/{self.recipe.steps} loss {entry['loss']:.4f} {scores}"
        if self.live:
            from IPython.display import DisplayHandle

            from helpers.drawing import plots

            self.bar.set_description_str(line)
            first, self.curves = self.curves is None, self.curves or DisplayHandle()
            (self.curves.display if first else self.curves.update)(plots.learning_curves(log))
        elif now - self.printed > 30 or entry["step"] == self.recipe.steps:
            done, self.printed = self._work(entry["step"]), now
            left = (now - self.began[0]) * (self.bar.total - done) / max(1, done - self.began[1])
            print(f"{line}, {left / 60:.0f} min left", flush=True)
