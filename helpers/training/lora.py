"""A pretrained language model in training: its weights are frozen, and a LoRA adapter learns."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from helpers import files
from helpers.models import logit_check, pretrained
from helpers.models.checkpoints import Info, Stored
from helpers.models.transformer import as_bias
from helpers.tasks.problems import Problem
from helpers.training.learners import Learner
from helpers.training.packing import EDGES, Line, Packed, SlotLogits, Written, stack
from helpers.training.recipes import Recipe, read_init

EXAMPLE = Problem([("cat", "dog"), ("dog", "fox")], "cat", "fox")


class LanguageModel(Learner):
    """Its logits come from the model's own forward pass, with whatever scale or cap that has."""

    def __init__(
        self, recipe: Recipe, state: Stored | None, device: torch.device, bf16: bool
    ) -> None:
        weights, info, _ = state or read_init(recipe.task, recipe.init) or (None, {}, None)
        config, base = info.get("config", {}), str(recipe.init)
        if config:
            base = config["lora"]["base_model_name_or_path"]
        elif files.expand(base).is_dir():  # so that the adapter opens from any other folder
            base = str(files.expand(base).resolve())
        self.model, encoder = pretrained.fetch(base)
        if recipe.format:
            encoder = encoder.formatted(recipe.format)
        elif config or recipe.init == recipe.defaults.pretrained:  # as the shipped adapter was
            encoder = encoder.formatted(pretrained.trained_format(config, encoder))
        encoder.check(EXAMPLE)

        lora = config.get("lora") or pretrained.new_settings(base, self.model)
        self.config = {"task": recipe.task, "nodes": recipe.nodes, "edges": recipe.edges}
        self.config |= {"lora": lora, "format": asdict(encoder.format)}
        self.tuned = pretrained.adapted(self.model, lora, weights, recipe.seed)
        super().__init__(recipe, self.tuned, encoder, device, bf16)
        self.longest_packed = self._longest_packed()
        self.mode = "LoRA" if self.longest_packed else "LoRA, a query a sequence,"
        for weight in self.tuned.parameters():
            if bf16 and weight.ndim == 2 and not weight.requires_grad:
                weight.data = weight.data.bfloat16()  # or each would be cast again at each step

    def _for_muon(self, name: str) -> bool:
        return True

    def logits(self, group: Packed) -> SlotLogits:
        run = self._packed if group.tokens.shape[1] <= self.longest_packed else self._one_by_one
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            return run(group)

    def _packed(self, group: Packed) -> SlotLogits:
        def only_slots(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            """Logits at every token would cost half as much as the rest of the model."""
            return inputs[0].take_along_dim(group.columns[..., None], 1)

        with self.model.get_output_embeddings().register_forward_pre_hook(only_slots):
            return self.model(
                group.tokens,
                position_ids=group.position_ids,
                attention_mask=as_bias(group.visible()),
                use_cache=False,
            ).logits

    def _one_by_one(self, group: Packed) -> SlotLogits:
        """Each query after its own copy of the edge list, with no mask or positions of ours."""
        rows = []
        for row, (tokens, segments) in enumerate(zip(group.tokens, group.segments, strict=True)):
            asking, slots = segments[group.columns[row, group.weights[row].any(-1)]], []
            for query in asking.unique():
                alone = tokens[(segments == EDGES) | (segments == query)]
                count = int((asking == query).sum())
                output = self.model(alone[None], logits_to_keep=count, use_cache=False)
                slots.append(output.logits[0, -count:])
            rows.append(torch.cat(slots))
        return pad_sequence(rows, batch_first=True)

    @torch.no_grad()
    def _longest_packed(self) -> int:
        """A length that few rows pass, if packing one so long changes no logit; or else 0.

        Our mask overrides a sliding window, and some models take no position ids.
        """
        edge_list = self.encoder.list_tokens(EXAMPLE.edges[:1] * self.recipe.edges)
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
        pretrained.write_adapter(path, self.config, weights, notes, optimiser)
