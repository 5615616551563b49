"""The speed of tuning GPT-2, against a plain peft loop on the same queries."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from helpers.inputs.recipes import make_recipe
from helpers.studies.language import pretrained
from helpers.studies.language.lora import QuestionModel
from helpers.studies.language.recipe import LanguageRecipe
from helpers.training.optimisers import make_optimisers
from helpers.training.rows import EDGES, Packed
from scripts.benchmark.timing import Figures, best_times

REACH = {"arms": 4}
NO_LOSS = -100  # the label that Hugging Face's loss passes over


def unpacked(group: Packed) -> dict[str, Tensor]:
    """The group's queries, each in a sequence of its own, as a Hugging Face model takes them."""
    targets = torch.full_like(group.tokens, NO_LOSS)
    rows, slots = group.weights[..., 0].nonzero().unbind(1)
    targets[rows, group.columns[rows, slots]] = group.answers[rows, slots, 0]
    tokens, labels = [], []
    for row, segments in enumerate(group.segments):
        for query in segments[segments > EDGES].unique():
            own = (segments == EDGES) | (segments == query)
            tokens.append(torch.cat([group.tokens[row, own], targets[row, own][-1:]]))
            labels.append(torch.cat([torch.tensor([NO_LOSS]), targets[row, own]]))
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LOSS),
    }


def _plain_step(base: str, groups: Sequence[Packed]) -> Callable[[], None]:
    """As peft's tutorials do it: fp32, AdamW, the model's own loss, and one query a sequence."""
    model, batches = AutoModelForCausalLM.from_pretrained(base), list(map(unpacked, groups))
    tuned = pretrained.adapted(model, pretrained.new_settings(base, model))
    optimiser = torch.optim.AdamW([w for w in tuned.parameters() if w.requires_grad], 1e-4)

    def step() -> None:
        optimiser.zero_grad()
        for batch in batches:
            tuned(**batch).loss.backward()
        optimiser.step()

    return step


def tuning(bf16: bool) -> Figures:
    """One step at a lookahead of 4. Ours includes the sampling, and the peer's does not."""
    recipe = make_recipe("language")
    assert isinstance(recipe, LanguageRecipe)
    learner = recipe.learner(None, torch.device("cpu"), bf16)
    (optimiser,) = make_optimisers(learner.matrices, learner.rest, recipe.weight_decay, bf16)

    def step() -> None:
        learner.backprop(recipe.batch(learner.encoder, 0, REACH))
        optimiser.step()

    groups = recipe.batch(learner.encoder, 0, REACH)
    queries = sum(group.queries for group in groups)
    ours, theirs = best_times(step, _plain_step(str(recipe.init), groups), rounds=3)
    return {
        "queries a second": queries / ours,
        "plain peft": queries / theirs,
        "ratio": theirs / ours,
    }


class _Exact(QuestionModel):
    def _quicken(self) -> None:
        """It keeps Hugging Face's own products."""


def quick_products(bf16: bool) -> Figures:
    """The gradient of one full-size step on ProsQA's questions, with and without `frozen`."""
    recipe, cpu = make_recipe("language", "prosqa"), torch.device("cpu")
    assert isinstance(recipe, LanguageRecipe)
    quick, exact = (kind(recipe, None, cpu, bf16) for kind in (QuestionModel, _Exact))
    groups = recipe.batch(quick.encoder, recipe.main_steps)
    ours, theirs = best_times(*(partial(one.backprop, groups) for one in (quick, exact)), rounds=3)
    one, other = (
        torch.cat([w.grad.flatten() for w in learner.weights if w.grad is not None])
        for learner in (quick, exact)
    )
    return {
        "tokens a second": sum(group.tokens.numel() for group in groups) / ours,
        "ratio": theirs / ours,
        "cosine with the exact gradient": float(torch.cosine_similarity(one, other, 0)),
    }
