"""`fit`: our training loop, on a task of the user's own. And our own rows, for a loop of theirs."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from helpers import files
from helpers.inputs.arguments import MaybeWhole, Size, checked, choose, misspelt
from helpers.inputs.own_rows import NO_TARGET, Row, RowSource, Source
from helpers.inputs.recipes import checked_width, make_recipe
from helpers.inputs.samples import Seed, check_count
from helpers.inputs.settings import Options, Settings
from helpers.inputs.vocabularies import read_vocab
from helpers.interop.loading import load
from helpers.interop.model import Model
from helpers.models.transformer import Config
from helpers.running.train import carry_out
from helpers.storage.checkpoints import OWN_TASK, Info, Stored
from helpers.training import monitor
from helpers.training.learner import Learner, SmallModel
from helpers.training.recipe import Entry, Recipe, Stage
from helpers.training.rows import EDGES, PADDING, Packed

USUAL = {"layers": 2, "heads": 4, "width": 64, "attn_only": False, "norm": True}
TAKEN = (*USUAL, "steps", "learning_rate", "seed", "sinusoids", *Options.model_fields)
DRAWING = ("nodes", "edges", "family", "order", "format")
WATCHED = 256  # held-out rows


class Rows(NamedTuple):
    tokens: Int[Tensor, "row pos"]
    targets: Int[Tensor, "row pos"]  # the token that should follow each, or -100 for no loss


def _packed(rows: list[Row]) -> Packed:
    """Short rows are padded on the right, which no earlier token sees."""
    tokens = pad_sequence([torch.tensor(row.tokens) for row in rows], True)
    targets = pad_sequence([torch.tensor(row.targets) for row in rows], True, NO_TARGET)
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    segments, weights = torch.full_like(tokens, EDGES), (targets != NO_TARGET).float()[..., None]
    answers = targets.clamp(min=0)[..., None]
    return Packed(tokens, positions, segments, positions, answers, weights, segments, 0, len(rows))


@dataclass(frozen=True, kw_only=True)
class OwnRecipe(Recipe):
    source: RowSource
    vocab: list[str]

    def learner(self, state: Stored | None, device: torch.device, bf16: bool) -> Learner:
        learner = SmallModel(self, state, device, bf16)
        learner.vocab = self.vocab
        return learner

    def batches(self, learner: Learner, first: int, log: list[Entry]) -> Iterator[list[Packed]]:
        for step in range(first, self.steps):
            rng = Random(f"train {self.seed} {step}")
            yield [_packed(self.source.draw(rng, self.stages[0].batch, held_out=False))]

    def measure(self, learner: Learner, stage: Stage, log: list[Entry]) -> Entry:
        rows = self.source.draw(Random(monitor.SEED), WATCHED, held_out=True)
        groups = (_packed(rows[n : n + stage.batch]) for n in range(0, len(rows), stage.batch))
        solved, _ = monitor.score(learner, groups)
        accuracy = {"rows": round(sum(solved) / len(solved), 4)} if solved else {}
        return {"n": len(solved), "accuracy": accuracy}

    def stored(self) -> Info:
        vocab = f"{zlib.crc32(repr(self.vocab).encode()):08x}"
        return Recipe.stored(replace(self, source=self.source.checksum, vocab=vocab))  # type: ignore[arg-type]


@checked
def fit(
    rows: Source,
    vocab: int | Iterable[str],
    *,
    context: MaybeWhole = None,
    batch: Size = 64,
    **parameters: object,
) -> Model:
    """Train one of our transformers on any task. The same call again resumes it, or loads it.

    One row in eight, by a hash of its tokens, is never trained on. The log scores those.

    Args:
        rows: A function from a `random.Random` to `(tokens, targets)`, for one row or for several.
            Or the data: such a pair, or a list, Dataset or DataLoader of them. `targets[i]` is the
            token that should follow `tokens[i]`, or -100 for no loss there.
        vocab: The tokens in the order of their ids, or their number.
        context: The longest row. By default, that of the first rows.
        batch: Rows a step.
        parameters: As for `train`: `layers` (2), `heads` (4), `width` (64), `attn_only`, `norm`,
            `steps` (1,000), `learning_rate`, `seed`, `sinusoids`, `checkpoint`, `snapshot_every`,
            `overwrite` and `device`.

    >>> def sums(rng):
    ...     a, b = rng.randrange(10), rng.randrange(10)
    ...     return [a, b], [-100, (a + b) % 10]
    >>> fit(sums, vocab=10, steps=2)
    Training: ...
    Model(task='own', layers=2, heads=4, width=64)
    """
    for name in parameters.keys() - set(TAKEN):
        raise TypeError(misspelt(name, [*TAKEN, "context", "batch"]))
    parameters |= {"device": str(parameters.get("device", "auto"))}
    given: dict[str, Any] = Settings.among(parameters).given()
    options = Options.among(parameters)
    steps = given.pop("steps", 1000)
    tokens = read_vocab(vocab)
    source = RowSource(rows, len(tokens), context, most=steps * batch)

    sizes = {name: given.pop(name, usual) for name, usual in USUAL.items()}
    config = Config(OWN_TASK, nodes=0, edges=0, context=source.context, tokens=len(tokens), **sizes)
    recipe = OwnRecipe(
        config=checked_width(config),
        preset=OWN_TASK,
        stages=(Stage(steps, tuple(range(config.layers)), source.context, batch),),
        cooldown=0.3,
        warmup=min(100, steps // 10),
        source=source,
        vocab=tokens,
        **given,
    )
    name = f"own-{zlib.crc32(repr(recipe.stored()).encode()):08x}{files.SUFFIX}"
    path = files.checkpoint_path(options.checkpoint or Path("results", "checkpoints", name))
    carry_out(recipe, path, options)
    return load(path)


@checked
def training_batch(
    task: str = "trees", n: Size = 64, *, seed: Seed = 0, **settings: object
) -> Rows:
    """Full-size problems as our recipe draws them, one a row, and never a held-out graph.

    The targets are the path's steps and its ending. Positions count from 0, and short rows are
    padded on the right, so any causal model takes the tokens as they are.

    Args:
        task: `trees` or `scc`.
        settings: `nodes`, `edges`, `family`, `order` or `format`, as for `train`.

    >>> tokens, targets = training_batch("trees", 2)
    >>> helpers.load("trees").vocab[targets[0][targets[0] >= 0][-1]]
    ','
    """
    choose("task", task, ("trees", "scc"))
    for name in settings.keys() - set(DRAWING):
        raise TypeError(misspelt(name, DRAWING))
    recipe = make_recipe(task, "original", **settings)
    check_count(n, recipe.config.edges)
    recipe = replace(recipe, seed=seed, stages=(recipe.stages[0]._replace(batch=n),))  # type: ignore[arg-type]
    (group,) = recipe.batch(recipe.config.encoder, 0)

    row, slot = group.weights.any(-1).nonzero().T
    column = group.columns[row, slot]
    # Where steps tie, the target is the one that the row goes on with. The ending is in no row.
    goes_on = F.pad(group.segments != PADDING, (-1, 1))[row, column]
    following = F.pad(group.tokens, (-1, 1))[row, column]
    targets = torch.full_like(group.tokens, NO_TARGET)
    targets[row, column] = torch.where(goes_on, following, group.answers[row, slot, 0])
    # A user's own graphs may be small, and we pad those on the left.
    padding = (group.segments != PADDING).int().argmax(1, keepdim=True)
    moved = (torch.arange(targets.shape[1]) + padding) % targets.shape[1]
    return Rows(group.tokens.gather(1, moved), targets.gather(1, moved))
