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
from helpers.models import checkpoints, pretrained
from helpers.models.checkpoints import Info
from helpers.models.planner import Planner, Posed
from helpers.models.text_encoder import TextEncoder
from helpers.models.transformer import Config, Transformer
from helpers.tasks import words
from helpers.tasks.catalogue import LANGUAGE
from helpers.tasks.families import Source
from helpers.tasks.problems import Problem

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOKENS = 8000  # of prompts, solved at once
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

    def check(self, posed: Posed) -> Problem:
        if isinstance(posed, str) and any(map(str.isalpha, posed)):
            raise ValueError(
                "Give a problem in words as its rules, and the planner writes the text: "
                'helpers.Problem([("cat", "dog"), ("dog", "fox")], start="cat", goal="fox").'
            )
        problem = as_problem(posed)
        self.encoder.check(problem)
        return problem

    def stream(self, family: Source, **choices: Any) -> Iterator[Problem]:
        """Problems in nouns that are never trained on."""
        rng = Random(f"nouns {choices.get('seed', 0)}")
        if choices.get("nodes") and not choices.get("labels"):
            choices["labels"] = max(choices["nodes"], self.config.nodes)
        shapes = ((list(p.edges), p.start, p.goal) for p in super().stream(family, **choices))
        unseen = words.nouns("unseen")
        return (Problem.unchecked(*words.in_words(rng, shape, unseen)) for shape in shapes)

    def worded(
        self, wording: str = words.WORDINGS[0], examples: Posed | Iterable[Posed] = ()
    ) -> "LanguagePlanner":
        """The same model, told its problems another way.

        Args:
            wording: A rule, such as `Any {source} must be a {target}.`
            examples: Problems that are worked out in the prompt, before each question.
        """
        other = copy(self)
        other.encoder = self.encoder.worded(wording, check_problems(self.check, examples))
        other._as_loaded = None  # so that its scores are never stored as the adapter's own
        return other

    def _together(self, problems: Sequence[Problem]) -> Iterator[list[int]]:
        """Prompts of like length, and few enough for their keys and values to fit in memory."""
        lengths = [len(self.encoder.write(problem, [problem.start]).tokens) for problem in problems]
        left = sorted(range(len(problems)), key=lengths.__getitem__, reverse=True)
        while left:
            count = max(1, TOKENS // lengths[left[0]])
            yield left[:count]
            left = left[count:]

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


def load_adapter(path: Path) -> LanguagePlanner:
    """Our adapter, merged into the model that it tunes."""
    weights, info, _ = checkpoints.read_stored(path)
    settings = info["config"]["lora"]
    model, encoder = pretrained.fetch(settings["base_model_name_or_path"])
    merged = pretrained.adapted(model, settings, weights).merge_and_unload()
    return _planner(merged, encoder, info, path)


def load_pretrained(name: str) -> LanguagePlanner:
    """Any causal model, or anyone's peft adapter, by its name or its folder."""
    model, encoder = pretrained.fetch(name)
    from peft.tuners.tuners_utils import BaseTunerLayer

    for path, layer in list(model.named_modules()):
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            model.set_submodule(path, layer.get_base_layer())
    return _planner(model, encoder, {}, None)


def _planner(
    model: "PreTrainedModel", encoder: TextEncoder, info: Info, path: Path | None
) -> LanguagePlanner:
    size = info.get("config") or {"nodes": LANGUAGE.nodes, "edges": LANGUAGE.edges}
    config = Config(LANGUAGE.name, 1, 1, 1, size["nodes"], size["edges"], tokens=len(encoder.vocab))
    if _is_plain_gpt2(model):
        return LanguagePlanner(_as_ours(model, config), info, path, encoder)

    from helpers.models import bridge

    wrapped = bridge.around(model.requires_grad_(), encoder.tokenizer)
    planner = LanguagePlanner(Transformer.outline(config), info, None, encoder)
    planner.model, planner.path = wrapped, path
    return planner


def _is_plain_gpt2(model: "PreTrainedModel") -> bool:
    config = model.config
    return bool(
        config.model_type == "gpt2"
        and (config.activation_function, config.layer_norm_epsilon) == ("gelu_new", 1e-5)
        and config.scale_attn_weights
        and not config.scale_attn_by_inverse_layer_idx
    )


def _as_ours(model: "PreTrainedModel", config: Config) -> Transformer:
    """GPT-2 has the architecture of our small models, so in their form it has their fast paths."""
    theirs = {name.removeprefix("transformer."): w for name, w in model.state_dict().items()}
    weights: dict[str, Tensor] = {
        "embed.weight": theirs["wte.weight"],
        "pos_embed.weight": theirs["wpe.weight"],
        "unembed.weight": theirs["lm_head.weight"],
        "unembed.bias": torch.zeros(config.d_vocab),
    }
    sizes = model.config
    for kind in ("weight", "bias"):
        weights[f"ln_final.{kind}"] = theirs[f"ln_f.{kind}"]
        for layer in range(sizes.n_layer):
            parts = {
                ours: theirs[f"h.{layer}.{own}.{kind}"].t() for own, ours in GPT2_PARTS.items()
            }
            reads = theirs[f"h.{layer}.attn.c_attn.{kind}"].t().chunk(3)
            parts |= zip(("attn.q", "attn.k", "attn.v"), reads, strict=True)
            weights |= {f"blocks.{layer}.{name}.{kind}": part for name, part in parts.items()}
    config = replace(config, layers=sizes.n_layer, heads=sizes.n_head, width=sizes.n_embd)
    config = replace(config, context=sizes.n_positions, mlp_width=sizes.n_inner, gelu="tanh")
    own = {name: w.clone(memory_format=torch.contiguous_format) for name, w in weights.items()}
    return Transformer.holding(config, own)
