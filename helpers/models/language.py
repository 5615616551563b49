"""A language model as a planner. All that differs is in its encoder, and in how it is loaded."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from helpers import files
from helpers.models import logit_check, pretrained, replies
from helpers.models.batches import Batch
from helpers.models.checkpoints import Info, Stored
from helpers.models.encoders import Ids, Mask, Row
from helpers.models.formats import ENGLISH, Format
from helpers.models.planner import Planner, Posed
from helpers.models.text_encoder import TextEncoder
from helpers.models.transformer import Config, Logits, Transformer, causal
from helpers.tasks import words
from helpers.tasks.catalogue import LANGUAGE
from helpers.tasks.families import Source
from helpers.tasks.problems import Problem

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOKENS = 8000  # of prompts, solved at once
FAST_ROUNDING = 1e-5  # strict, since a GPT-2 that is further off still runs in TransformerLens
GPT2_PARTS = {
    "ln_1": "ln1",
    "ln_2": "ln2",
    "attn.c_proj": "attn.o",
    "mlp.c_fc": "mlp.in",
    "mlp.c_proj": "mlp.out",
}


class LanguagePlanner(Planner):
    """Its only limit is its context. `config.nodes` is the size at which it draws problems."""

    encoder: TextEncoder
    pairs = 200
    _unworded: Format | None = None  # its format as loaded, once `worded` has changed that

    def _read(self, prompt: str) -> Problem:
        try:
            return super()._read(prompt)
        except ValueError as error:
            raise ValueError(
                f"{error} Or give a problem in words as its rules, and the planner writes the "
                'text: helpers.Problem([("cat", "dog"), ("dog", "fox")], start="cat", goal="fox").'
            ) from None

    def stream(self, family: Source, **choices: Any) -> Iterator[Problem]:
        """Problems in nouns that are never trained on."""
        rng, unseen = Random(f"nouns {choices.get('seed', 0)}"), words.nouns("unseen")
        shapes = ((list(p.edges), p.start, p.goal) for p in super().stream(family, **choices))
        return (Problem.unchecked(*words.in_words(rng, shape, unseen)) for shape in shapes)

    def worded(
        self, wording: str | None = None, examples: Posed | Iterable[Posed] = ()
    ) -> "LanguagePlanner":
        """The same model, told its problems another way.

        Args:
            wording: A rule, such as `Any {source} must be a {target}.`
            examples: Problems that are worked out in the prompt, before each question.
        """
        other = copy(self)
        format = other._unworded = self._unworded or self.format
        if wording is not None:
            format = replace(format, edge=f" {str(wording).strip()}", separator=None)  # type: ignore[arg-type]
        other.encoder = self.encoder.formatted(format.with_examples(self.check_all(examples)))
        other._as_loaded = None  # so that its scores are never stored as the adapter's own
        return other

    def ask(self, text: str) -> replies.Reply:
        """The model's `answer` and `proof`, for a question that is worded as ProsQA's are."""
        return self.ask_all([text])[0]

    @torch.no_grad()
    def ask_all(self, texts: Iterable[str]) -> list[replies.Reply]:
        """`ask` each of several, in less time."""
        if "added" not in self.info.get("config", ()):
            raise ValueError(
                'This model was not tuned on such questions. Use helpers.load("language"), or '
                'tune it with helpers.train("language", "prosqa", init=...).'
            )
        as_tuned = pretrained.trained_format(self.info["config"], self.encoder)
        encoder = replies.to_full_stop(self.encoder.formatted(as_tuned))
        rows = [replies.prompt(encoder, t) for t in ([texts] if isinstance(texts, str) else texts)]
        reader, found = self.reader(len(rows)), dict[int, list[int]]()
        for some in _of_like_length(rows):
            batch = Batch(encoder, [], [], [rows[index] for index in some])
            found |= dict(zip(some, reader.generate(batch, replies.ROOM).tolist(), strict=True))
        return [replies.read(encoder, found[index]) for index in range(len(rows))]

    def _together(self, problems: Sequence[Problem]) -> Iterator[list[int]]:
        return _of_like_length([self.encoder.write(p, [p.start]) for p in problems])

    def save(self, path: files.Location) -> None:
        raise ValueError(
            "A language model is too large for a checkpoint. `helpers.train` writes its adapter; "
            "for edited weights, use `torch.save(planner.model.state_dict(), path)`."
        )

    def export(self, folder: files.Location) -> None:
        raise ValueError(
            "This is a Hugging Face model already. `peft.AutoPeftModelForCausalLM` opens an "
            "adapter's folder, such as checkpoints/language."
        )


def _of_like_length(prompts: Sequence[Row]) -> Iterator[list[int]]:
    """Their indices, few enough at a time for their keys and values to fit in memory."""
    left = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].tokens))
    while left:
        count = max(1, TOKENS // len(prompts[left[0]].tokens))
        yield left[:count]
        left = left[count:]


@torch.inference_mode(False)
def load_adapter(stored: Stored, path: Path, format: Format | None) -> LanguagePlanner:
    """Our adapter, merged into the model that it tunes."""
    config = stored.info["config"]
    base = config["lora"]["base_model_name_or_path"]
    model, encoder = pretrained.fetch(base, added=config.get("added", ()))
    model = pretrained.merged(pretrained.adapted(model, config["lora"], stored.weights))
    own = pretrained.trained_format(config, encoder)
    planner = _planner(model, encoder.formatted(format or own), stored.info, path)
    if planner.format != own:
        planner._as_loaded = None
    return planner


@torch.inference_mode(False)
def load_pretrained(name: str, format: Format | None) -> LanguagePlanner:
    """A causal model, or someone else's peft adapter, by its name or its folder."""
    return _planner(*pretrained.fetch(name, format or ENGLISH), {}, None)


@torch.no_grad()
def _planner(
    model: "PreTrainedModel", encoder: TextEncoder, info: Info, path: Path | None
) -> LanguagePlanner:
    """In our own architecture, with its fast paths, if that gives the model's logits."""
    size = info.get("config") or {"nodes": LANGUAGE.nodes, "edges": LANGUAGE.edges}
    config = Config(LANGUAGE.name, 1, 1, 1, size["nodes"], size["edges"], tokens=len(encoder.vocab))
    tokens = logit_check.prompt(len(encoder.vocab), encoder.context)
    expected = model(tokens).logits
    if model.config.model_type == "gpt2":
        net = _as_ours(model, config)

        def run(tokens: Ids, position_ids: Ids, readable: Mask) -> Logits:
            return net(tokens, position_ids, causal(readable))

        if logit_check.agrees(run, tokens, expected, FAST_ROUNDING):
            return LanguagePlanner(net, info, path, encoder)

    from helpers.models import bridge

    planner = LanguagePlanner(Transformer.outline(config), info, path, encoder)
    planner.model = bridge.around(model.requires_grad_(), encoder.tokenizer, expected)
    return planner


def _as_ours(model: "PreTrainedModel", config: Config) -> Transformer:
    """GPT-2's weights, under our names. It stores its matrices transposed."""
    theirs = {name.removeprefix("transformer."): w for name, w in model.state_dict().items()}
    weights: dict[str, Tensor] = {
        "embed.weight": theirs["wte.weight"],
        "pos_embed.weight": theirs["wpe.weight"],
        "unembed.weight": theirs["lm_head.weight"].clone(),  # it may be the embedding itself
        "unembed.bias": torch.zeros(config.d_vocab),
    }
    for kind in ("weight", "bias"):
        weights[f"ln_final.{kind}"] = theirs[f"ln_f.{kind}"]
        for layer, block in enumerate(model.transformer.h):
            parts = {
                ours: theirs[f"h.{layer}.{own}.{kind}"].t() for own, ours in GPT2_PARTS.items()
            }
            q, k, v = theirs[f"h.{layer}.attn.c_attn.{kind}"].t().chunk(3)
            scale = block.attn.scaling * block.attn.head_dim**0.5  # 1, unless its config says not
            parts |= {"attn.q": q * scale, "attn.k": k.clone(), "attn.v": v.clone()}
            weights |= {f"blocks.{layer}.{name}.{kind}": part for name, part in parts.items()}
    sizes = model.config
    config = replace(config, layers=sizes.n_layer, heads=sizes.n_head, width=sizes.n_embd)
    config = replace(config, context=sizes.n_positions, mlp_width=sizes.n_inner, gelu="tanh")
    return Transformer.holding(config, {name: w.contiguous() for name, w in weights.items()})
