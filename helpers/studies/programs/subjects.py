"""What `channels` runs: a model, some prompts, and the tokens in them that can be renamed."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.inputs.formats import SLOT
from helpers.interop.model import Model
from helpers.interop.reference import Seen, in_order
from helpers.models.batches import CHUNK, Batch
from helpers.models.encoders import Ids, NumberEncoder
from helpers.models.planner import Planner
from helpers.storage.sealed import checksum
from helpers.tasks.changes import with_labels
from helpers.tasks.problems import Node, Problem

Labels = Int[Tensor, "label form"]  # a label may be written in several forms, as `7` and `>7` are
Prompts = Batch | Ids
MOST_LABELS = 64
LARGE, SMALL = 24, 8  # a model of more nodes than the first is run on graphs of the second
NUMBERS = 2.5e8  # of activations, in all the runs that are kept
RENAMINGS = 16  # of each prompt


@dataclass(frozen=True)
class Subject:
    model: Any  # a planner, or a TransformerLens model
    prompts: Prompts
    labels: Labels
    forms: list[str]  # a name for each

    @property
    def sizes(self) -> tuple[int, int, int]:
        return _sizes(self.model)

    @property
    def has_mlps(self) -> bool:
        return not (
            self.model.config if isinstance(self.model, Planner) else self.model.cfg
        ).attn_only

    @cached_property
    def first_alike(self) -> list[int]:
        return _first_alike(self.model)

    @property
    def fingerprint(self) -> str | None:
        """Of all that decides its channels. A model with hooks or replaced parts has none."""
        if not isinstance(self.prompts, Batch) or not self.model.is_plain:
            return None
        if torch.is_autocast_enabled("cpu"):
            return None
        inputs = checksum([self.prompts.tokens, self.prompts.position_ids, self.labels])
        return f"{self.model.config.stored()} {self.model.checksum()} {inputs} {self.forms}"

    @property
    def is_looped(self) -> bool:
        return len(set(self.first_alike)) < len(self.first_alike)

    def renamed(
        self, prompts: Prompts, renamings: Int[Tensor, "prompt renaming symbol"]
    ) -> Prompts:
        """Each prompt under each of its renamings."""
        rows = torch.arange(len(prompts)).repeat_interleave(renamings.shape[1])
        repeated = copy(prompts[rows])
        tokens = tokens_of(repeated)
        table = torch.arange(int(max(tokens.max(), self.labels.max())) + 1).repeat(len(rows), 1)
        table[:, self.labels] = self.labels[renamings.flatten(0, 1)]
        if not isinstance(repeated, Batch):
            return table.gather(1, tokens)
        repeated.tokens = torch.where(repeated.real, table.gather(1, tokens), tokens)
        return repeated

    @torch.no_grad()
    def run(self, prompts: Prompts, names: Collection[str], edits: Sequence[Any] = ()) -> Seen:
        """Activations by hook name, with zero at any padding."""
        if not isinstance(prompts, Batch):
            with self.model.hooks(fwd_hooks=list(edits)):
                parts = prompts.to(self.model.cfg.device).split(len(prompts) if edits else CHUNK)
                caches = [self.model.run_with_cache(t, names_filter=[*names])[1] for t in parts]
            return {name: torch.cat([c[name] for c in caches]).float().cpu() for name in names}
        engine = Engine(self.model, prompts)
        prepared = engine.prepared(edits)
        whole: Seen = {}
        for chunk in in_order(prompts):
            seen = engine.run(chunk, names, prepared)
            whole = whole or {n: torch.empty(len(prompts), *seen[n].shape[1:]) for n in names}
            for name in names:
                whole[name][chunk.rows] = seen[name].float().cpu()
        for activation in whole.values():
            activation[~prompts.real] = 0
        return whole


def tokens_of(prompts: Prompts) -> Ids:
    return prompts.tokens if isinstance(prompts, Batch) else prompts


def real_tokens(prompts: Prompts) -> Bool[Tensor, "prompt token"]:
    return prompts.real if isinstance(prompts, Batch) else torch.ones_like(prompts).bool()


def _sizes(model: Any) -> tuple[int, int, int]:
    """Layers, heads and width."""
    if isinstance(model, Planner):
        return model.config.layers, model.config.heads, model.config.width
    return model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_model


def _first_alike(model: Any) -> list[int]:
    """For each layer, the first that has the very same weights."""
    layers = range(_sizes(model)[0])
    if not (isinstance(model, Planner) and model.is_plain):
        return list(layers)
    weights = sorted(model.weights().items())
    sums = [checksum(w for name, w in weights if name.startswith(f"blocks.{n}.")) for n in layers]
    return [sums.index(each) for each in sums]


def _most_prompts(model: Any, length: int) -> int:
    layers, width = len(set(_first_alike(model))), _sizes(model)[2]
    return max(8, min(40, int(NUMBERS / (4 * layers * width * length * RENAMINGS))))


def read_subject(model: Any, tokens: Any, labels: Any) -> Subject:
    if isinstance(model, Planner) and tokens is None:
        return _in_words(model, labels) if model.encoder.reads_words else _numbered(model, labels)
    model = model.model if isinstance(model, Model) else model
    if not hasattr(model, "run_with_cache"):
        raise ValueError(
            f"Give a planner or a TransformerLens model, not a {type(model).__name__}."
        )
    if tokens is None or labels is None:
        raise ValueError("Give this model `tokens`, and as `labels` each symbol's token ids.")
    prompts, ids = read_tokens(model, tokens), _read_labels(labels, model.cfg.d_vocab)
    if len(prompts) < 4 or not torch.isin(prompts, ids).any(1).all():
        raise ValueError("Give four rows of tokens or more, each with some of the ids in `labels`.")
    most = _most_prompts(model, prompts.shape[1])
    spread = torch.linspace(0, len(prompts) - 1, min(most, len(prompts))).long()
    forms = ["token"] if ids.shape[1] == 1 else [f"token {n}" for n in range(ids.shape[1])]
    return Subject(model, prompts[spread], ids, forms)


def read_tokens(model: Any, tokens: Any) -> Ids:
    try:
        prompts = torch.atleast_2d(torch.as_tensor(tokens)).cpu()
    except (TypeError, ValueError, RuntimeError):
        prompts = torch.zeros(())
    is_known = prompts.numel() and prompts.min() >= 0 and prompts.max() < model.cfg.d_vocab
    if prompts.ndim != 2 or prompts.is_floating_point() or not is_known:
        raise ValueError("Give tokens as rows of this model's ids, as from `model.to_tokens`.")
    return prompts.long()


def _read_labels(labels: Iterable[Any], vocab: int) -> Labels:
    try:
        ids = torch.stack([torch.as_tensor(label).reshape(-1) for label in labels]).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            "labels must list each symbol's token id, or as many ids for each: its forms, such as "
            "with and without a space, in the same order."
        ) from None
    if ids.is_floating_point() or ids.min() < 0 or ids.max() >= vocab:
        raise ValueError(f"labels must be token ids, from 0 to {vocab - 1}.")
    if len(ids.unique()) < ids.numel():
        raise ValueError("labels has an id twice. Give each symbol tokens of its own.")
    _check_count(len(ids))
    return ids.long()


def _check_count(count: int) -> None:
    if not 5 <= count <= MOST_LABELS:
        raise ValueError(
            f"There are {count} labels. Give from 5 to {MOST_LABELS}: a token's set is told from "
            "the labels that it does not hold."
        )


def _problems(planner: Planner, nodes: int | None = None) -> list[Problem]:
    """Of each of the task's families in turn."""
    families = planner.task.families
    each = [planner.sample(family, 40, seed="channels", nodes=nodes) for family in families]
    problems = [problem for group in zip(*each, strict=True) for problem in group]
    return problems[: _most_prompts(planner, planner.encode(problems[:8]).tokens.shape[1])]


def _numbered(planner: Planner, labels: object) -> Subject:
    encoder = planner.encoder
    assert isinstance(encoder, NumberEncoder)
    if labels is not None:
        raise ValueError("This planner's labels are its nodes. Leave `labels` out.")
    _check_count(encoder.nodes)
    forms = sorted((piece for piece in encoder.ids if SLOT in piece), key=len)
    ids = torch.tensor([encoder.ids[form] for form in forms]).T.contiguous()
    names = [f"token {form.replace(SLOT, 'n')}" for form in forms]
    # A large model's channels show in small graphs too, since renaming brings in every label.
    nodes = SMALL if encoder.nodes > LARGE else None
    return Subject(planner, planner.encode(_problems(planner, nodes)), ids, names)


def _in_words(planner: Planner, nouns: Sequence[str] | None) -> Subject:
    """So that any can stand for any other, a noun must be one token, and follow the word a."""

    def suits(noun: Node) -> bool:
        alone = len(planner.encoder.step_tokens(noun)) == len(planner.encoder.step_tokens("a"))
        return alone and str(noun)[0].lower() not in "aeiou"

    if nouns is None:
        drawn = (noun for problem in _problems(planner) for noun in problem.children)
        nouns = [*dict.fromkeys(filter(suits, drawn))][: planner.config.nodes]
    elif unsuited := [noun for noun in nouns if not suits(noun)]:
        raise ValueError(f"Give nouns of one token that begin with a consonant, not {unsuited}.")
    ids = _read_labels([planner.encoder.step_tokens(noun)[0] for noun in nouns], len(planner.vocab))
    problems = []
    for problem in _problems(planner, nodes=min(len(nouns), planner.config.nodes)):
        noun = dict(zip(problem.children, nouns, strict=False))
        problems.append(with_labels(problem, noun))
    return Subject(planner, planner.encode(problems), ids, ["token"])
