"""A language model as a planner. All that differs is in its encoder, and in how it is loaded."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from random import Random
from typing import Any

import torch

from helpers import files
from helpers.inputs.formats import Format
from helpers.inputs.generators import Source
from helpers.inputs.posed import Posed
from helpers.models.batches import Batch
from helpers.models.encoders import Row
from helpers.models.planner import Planner
from helpers.studies.language import pretrained, replies, words
from helpers.studies.language.text_encoder import TextEncoder
from helpers.tasks.problems import Problem

TOKENS = 8000  # of prompts, solved at once


class LanguagePlanner(Planner):
    """Its only limit is its context. `config.nodes` is the size at which it draws problems."""

    encoder: TextEncoder
    pairs = 200
    _unworded: Format | None = None  # its format as loaded, once `worded` has changed that

    prompt_advice = (
        " Or give a problem in words as its rules, and the planner writes the text: "
        'helpers.Problem([("cat", "dog"), ("dog", "fox")], start="cat", goal="fox").'
    )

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
        """The model's `answer` and `proof` for a question in ProsQA's words, and any `fault`."""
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
        texts = [texts] if isinstance(texts, str) else list(texts)
        rows = [replies.prompt(encoder, text) for text in texts]
        reader, found = self.reader(len(rows)), dict[int, list[int]]()
        for some in _of_like_length(rows):
            batch = Batch(encoder, [], [], [rows[index] for index in some])
            found |= dict(zip(some, reader.generate(batch, replies.ROOM).tolist(), strict=True))
        return [replies.read(encoder, found[index], text) for index, text in enumerate(texts)]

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
