"""Train the graphs model without each thing that it is given, into data/graphs-ablations.json.

    python -m scripts.ablate_graphs

Each variant gets a few tries, and each try sits the recipe's exam. It takes about 15 minutes.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers import files
from helpers.inputs.recipes import make_recipe
from helpers.inputs.settings import Options
from helpers.running.train import carry_out
from helpers.storage.checkpoints import read_stored
from helpers.studies.search.model import Graphs, Search, State, scale
from helpers.studies.search.recipe import Noisy, SearchRecipe

TRIES = 10


class Unclipped(Search):
    def clip(self, x: Tensor) -> Tensor:
        return F.relu(x)


class PlainRelu(Noisy, Unclipped):
    pass


class Normalised(Noisy):
    """All of a token's marks are scaled to one length, as a LayerNorm would."""

    def clip(self, x: Tensor) -> Tensor:
        marks = super().clip(x)
        return marks * (marks.square().sum((1, 2), keepdim=True) + 1e-5).rsqrt()


class NoTally(Noisy):
    def states(self, graphs: Graphs, thinning: Tensor | None = None) -> Iterator[State]:
        for state in super().states(graphs, thinning):
            yield state._replace(tally=state.marks @ self.count)


class NoRest(Noisy):
    def head(self) -> tuple[Tensor, Tensor]:
        return super().head()[0], torch.tensor(-torch.inf)


class TargetAlone(Noisy):
    def edge_scores(self, graphs: Graphs, tally: Tensor) -> Tensor:
        return scale(self.last_sharpness) * tally.gather(1, graphs.targets) + graphs.padding


class NoNoise(Noisy):
    noise = 0


class NoLeak(Noisy):
    leak = 0


VARIANTS: dict[str, tuple[type[Noisy], dict]] = {
    "nothing changed": (Noisy, {}),
    "plain ReLUs, with no clip at 1": (PlainRelu, {}),
    "a norm on the marks": (Normalised, {}),
    "no tally: the last head reads the marks": (NoTally, {}),
    "the last head reads a target's tally, not the rise": (TargetAlone, {}),
    "the loop's head cannot rest": (NoRest, {}),
    "one mark": (Noisy, {"marks": 1}),
    "no thinning in training": (Noisy, {"thinning": 0}),
    "no noise in training": (NoNoise, {}),
    "no gradient through a clipped mark": (NoLeak, {}),
    "far goals and thinning from the start": (Noisy, {"grow": False}),
}


def one_try(net: type[Noisy], changes: dict, seed: int) -> dict[str, float] | None:
    """Its exam, or `None` if it diverged."""
    usual = make_recipe("graphs", seed=seed)
    variant = type("Variant", (SearchRecipe,), {"NET": net})
    recipe = replace(variant(**vars(usual)), stages=usual.stages[:1], **changes)
    with TemporaryDirectory() as folder:
        try:
            carry_out(recipe, path := Path(folder, "try.safetensors"), Options())
        except FloatingPointError:
            return None
        return read_stored(path).info["log"][-1]["exam"]


if __name__ == "__main__":
    exams = {name: [one_try(*how, seed) for seed in range(TRIES)] for name, how in VARIANTS.items()}
    files.write_record(files.ROOT / "data" / "graphs-ablations.json", exams=exams)
