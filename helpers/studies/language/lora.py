"""A pretrained language model in training: its weights are frozen, and a LoRA adapter learns."""

import threading
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from helpers import files
from helpers.inputs.formats import ENGLISH
from helpers.inputs.recipes import read_init
from helpers.interop import logit_check
from helpers.models.transformer import as_bias
from helpers.speed.acceleration import side_by_side
from helpers.speed.packing import Line, Written, stack
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.language import frozen, pretrained, prosqa, question_graphs, questions, words
from helpers.studies.language.text_encoder import TextEncoder
from helpers.tasks.problems import Problem
from helpers.training.learner import Learner
from helpers.training.rows import Packed, SlotLogits

if TYPE_CHECKING:
    from helpers.studies.language.recipe import LanguageRecipe

GPT2 = "openai-community/gpt2"
EXAMPLE = Problem([("cat", "dog"), ("dog", "fox")], "cat", "fox")
NOUN_ROWS = "base_model.model.transformer.wte.token_adapter.trainable_tokens_delta"  # peft's name


def _unlike(rows: Tensor, count: int) -> Tensor:
    """So many of the rows, each the least like any that was taken before it."""
    directions = nn.functional.normalize(rows - rows.mean(0))
    likeness, taken = directions @ directions.T, [0]
    while len(taken) < count:
        taken.append(int(likeness[taken].amax(0).argmin()))
    return rows[taken]


def _base_model(recipe: "LanguageRecipe", config: Info) -> str:
    """The model under the adapter. `config` is that of the adapter to go on from, or empty."""
    if config:
        return str(config["lora"]["base_model_name_or_path"])
    folder = files.expand(name := str(recipe.init))
    return str(folder.resolve()) if folder.is_dir() else name  # so that it opens from anywhere


def _refuse_edits(init: Path, config: Info, encoder: TextEncoder) -> None:
    """Training goes on from the settings and the tokenizer that the adapter was tuned with."""
    if pretrained.has_other_settings(init, config):
        edited = pretrained.SETTINGS
    elif pretrained.has_other_tokenizer(init, encoder.tokenizer):
        edited = "tokenizer"
    else:
        return
    raise ValueError(
        f"The {edited} in {init.parent} was edited after tuning, and training would ignore the "
        "edit. Undo it, or give as `init` a copy of the folder from before."
    )


def _in_format(encoder: TextEncoder, recipe: "LanguageRecipe", config: Info) -> TextEncoder:
    if recipe.format:
        return encoder.formatted(recipe.format)
    if config or recipe.init == GPT2:  # as the shipped adapter was
        return encoder.formatted(pretrained.trained_format(config, encoder))
    return encoder


class LanguageModel(Learner):
    """Its logits come from the model's own forward pass, with whatever scale or cap that has."""

    encoder: TextEncoder

    recipe: "LanguageRecipe"

    def __init__(
        self, recipe: "LanguageRecipe", state: Stored | None, device: torch.device, bf16: bool
    ) -> None:
        weights, info, _ = state or read_init(recipe.init) or (None, {}, None)
        config = info.get("config", {})
        base = _base_model(recipe, config)
        added = config.get("added", self._new_tokens())
        self.model, encoder = pretrained.fetch(base, added=added)
        if config and not state:  # a run that resumes has all that it needs in its own state
            _refuse_edits(files.checkpoint_path(str(recipe.init)), config, encoder)
        self.encoder = encoder = _in_format(encoder, recipe, config)
        self._check(recipe)

        lora = config.get("lora") or pretrained.new_settings(base, self.model)
        if added:
            lora, rows = self._with_nouns(encoder, lora)
            weights = weights and {NOUN_ROWS: rows} | weights
        self.config = {name: getattr(recipe.config, name) for name in ("task", "nodes", "edges")}
        self.config |= {"lora": lora, "format": asdict(encoder.format)}
        self.config |= {"added": added} if added else {}
        self.tuned = pretrained.adapted(self.model, lora, weights, recipe.seed)
        super().__init__(recipe, self.tuned, device, bf16)
        self._slots = threading.local()
        self.model.get_output_embeddings().register_forward_pre_hook(self._only_slots)
        self.longest_packed = self._longest_packed()
        self.mode = "LoRA" if self.longest_packed else "LoRA, a query a sequence,"
        for weight in self.tuned.parameters():
            if bf16 and weight.ndim == 2 and not weight.requires_grad:
                weight.data = weight.data.bfloat16()  # or each would be cast again at each step

    def _new_tokens(self) -> list[str]:
        return []

    def _check(self, recipe: "LanguageRecipe") -> None:
        self.encoder.check(EXAMPLE)

    def _with_nouns(self, encoder: TextEncoder, lora: Info) -> tuple[Info, Tensor]:
        """Settings under which ProsQA's nouns learn, and their rows: everyday nouns' at first."""
        embedding = self.model.get_input_embeddings().weight.data
        new = range(len(embedding) - len(words.nouns("prosqa")), len(embedding))
        spelt = map(encoder.word_tokens, words.nouns("trained"))
        embedding[new] = _unlike(embedding[[t[0] for t in spelt if len(t) == 1]], len(new))
        return lora | {"trainable_token_indices": list(new)}, embedding[new]

    def _for_muon(self, name: str) -> bool:
        return "lora_" in name

    def logits(self, group: Packed) -> SlotLogits:
        run = self._packed if group.tokens.shape[1] <= self.longest_packed else self._one_by_one
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            return run(group)

    def _only_slots(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        """Logits at every token would cost half as much as the rest of the model."""
        columns = getattr(self._slots, "columns", None)
        return None if columns is None else inputs[0].take_along_dim(columns[..., None], 1)

    def _packed(self, group: Packed) -> SlotLogits:
        self._slots.columns, mask = group.columns, as_bias(group.visible())
        try:
            return self.model(
                group.tokens, position_ids=group.position_ids, attention_mask=mask, use_cache=False
            ).logits
        finally:
            self._slots.columns = None

    def _one_by_one(self, group: Packed) -> SlotLogits:
        """Each query after its own copy of the edge list, with no mask or positions of ours."""
        rows = []
        for row, visible in enumerate(group.visible()[:, 0]):
            columns, slots = group.columns[row, group.weights[row].any(-1)], []
            counts = group.segments[row, columns].unique_consecutive(return_counts=True)[1].tolist()
            for count, own in zip(counts, columns.split(counts), strict=True):
                alone = group.tokens[row, visible[own[-1]]]
                output = self.model(alone[None], logits_to_keep=count, use_cache=False)
                slots.append(output.logits[0, -count:])
            rows.append(torch.cat(slots))
        return pad_sequence(rows, batch_first=True)

    @torch.no_grad()
    def _longest_packed(self) -> int:
        """A length that few rows pass, if packing one so long changes no logit; or else 0.

        Our mask overrides a sliding window, and some models take no position ids.
        """
        edge_list = self.encoder.list_tokens(EXAMPLE.edges[:1] * self.recipe.config.edges)
        length = min(self.encoder.context, 5 * len(edge_list))
        tokens = Random(0).choices(range(len(self.encoder.vocab)), k=length)
        queries = [
            Written(own, own, [1] * len(own), [], 1) for own in (tokens[-16:-8], tokens[-8:])
        ]
        group = stack(self.encoder, [Line(tokens[:-16], queries)], 0, length).to(self.device)
        expected = self._one_by_one(group)
        try:
            return length * logit_check.close(self._packed(group), expected, rounding=1e-4)
        except (RuntimeError, TypeError, ValueError):  # it takes no such mask
            return 0

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        weights = pretrained.adapter_weights(self.tuned)
        pretrained.write_adapter(
            path, self.config, self.encoder.tokenizer, weights, notes, optimiser
        )


class QuestionModel(LanguageModel):
    """GPT-2, with a token for each of ProsQA's nouns, and on a CPU with quicker products."""

    def __init__(
        self, recipe: "LanguageRecipe", state: Stored | None, device: torch.device, bf16: bool
    ) -> None:
        super().__init__(recipe, state, device, bf16)
        self.each_group = side_by_side(device)
        if device.type == "cpu":
            self._quicken()

    def _new_tokens(self) -> list[str]:
        return [f" {noun}" for noun in words.nouns("prosqa")]  # a token holds its space

    def _check(self, recipe: "LanguageRecipe") -> None:
        in_english = replace(self.encoder.format, preamble="") == ENGLISH
        is_gpt2 = self.model.config.model_type == "gpt2"
        if not (is_gpt2 and in_english and "prosqa" in recipe.mix.families):
            raise ValueError(
                "The preset 'prosqa' is for GPT-2, in our English. Give an `init` of that kind, "
                "and no `format` or `family`."
            )

    def _longest_packed(self) -> int:
        return self.encoder.context

    def _quicken(self) -> None:
        int8 = not self.bf16 and torch.cpu._is_avx2_supported()
        question = prosqa.draw(Random(0), question_graphs.dead_ends)
        rules, queries = questions.line(Random(0), self.encoder, question, 1, 1)
        example = [*rules, *(t for q in queries[::5] for t in (*q.opening, *q.tokens))]
        with torch.autocast("cpu", torch.bfloat16, self.bf16):
            frozen.quicken(self.tuned, torch.tensor(example), int8)
        self.mode = "LoRA with pruned gradients," + (" int8 and" if int8 else "")
