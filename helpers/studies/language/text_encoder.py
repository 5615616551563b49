"""The encoder of language models, which leaves a format's text to their own tokenizer.

Every cat is a dog. Every dog is a fox. Goal: fox. Proof: cat, dog, fox, done
rules, one for each edge                      goal        start, steps and the ending

The model chooses each step at the comma before it, so a step's tokens are its noun and its comma.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import TYPE_CHECKING

from helpers.inputs.formats import Format, Piece, around_slots
from helpers.inputs.graphs import MODEL_EDGES, MODEL_NODES
from helpers.models.encoders import Encoder, Row
from helpers.tasks.problems import Node, Path, Problem

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TextEncoder(Encoder):
    nodes, edges = MODEL_NODES, MODEL_EDGES  # its real limit is its context
    reads_words = True
    query_position = None  # positions count from the first token, as in the model's own training

    def __init__(
        self, format: Format, tokenizer: "PreTrainedTokenizerBase", tokens: int, context: int
    ) -> None:
        self.tokenizer, self.context = tokenizer, context
        known = tokenizer.batch_decode([[token] for token in range(min(tokens, len(tokenizer)))])
        self.vocab = known + [""] * (tokens - len(known))  # a model may have spare rows
        self._line_ends = {token for token, text in enumerate(self.vocab) if "\n" in text}
        self.padding = next(iter(tokenizer.all_special_ids), 0)
        self._use(format)

    def formatted(self, format: Format) -> "TextEncoder":
        other = copy(self)
        other._use(format)
        return other

    def _use(self, format: Format) -> None:
        tokenizer, self.format = self.tokenizer, format
        self.lead = "".join(format.lead_and_rest(around_slots)[0])
        # A text opens with the special token that its preamble names, or as the tokenizer's do.
        self._named = next(filter(format.preamble.startswith, tokenizer.all_special_tokens), "")
        # A special token in a label is spelt out, or refused if the format has its own.
        special = {*tokenizer.all_special_ids}
        special |= {
            token for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        text = format.text(Problem([(0, 1)], 0, 1), [0, 1]).removeprefix(self._named)
        names = tokenizer.convert_ids_to_tokens(list(special))
        self._spells = not any(name in text + format.separator + format.end for name in names)
        usual = tokenizer("a")["input_ids"]
        self._opening = usual[: usual.index(self._split("a")[0][0])]
        if self._named:
            self._opening = [tokenizer.convert_tokens_to_ids(self._named)]

        ending = [token for token, end in self._split(text + format.end) if end > len(text)]
        self.stops = {ending[-1], *special, *self._line_ends} - {*self.step_tokens(1)[1:]}
        self.ending = ending[: 1 + next(i for i, t in enumerate(ending) if t in self.stops)]

    def _split(self, text: str) -> list[tuple[int, int]]:
        """Each token, and where in the text it ends."""
        split = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=self._spells,
            return_offsets_mapping=True,
            verbose=False,
        )
        ends = [end for _, end in split["offset_mapping"]]
        return list(zip(split["input_ids"], ends, strict=True))

    def _row(self, problem: Problem, path: Path, goes_on: bool) -> Row:
        """The text is split as a whole, and a token goes to the piece in which it ends."""
        pieces = self.format.filled(problem, path, goes_on)
        pieces[0] = pieces[0]._replace(text=pieces[0].text.removeprefix(self._named))
        ends = list(accumulate(len(piece.text) for piece in pieces))
        # A space at the end belongs to the word that the model has yet to write.
        split = self._split("".join(piece.text for piece in pieces).rstrip(" "))
        tokens = [*self._opening, *(token for token, _ in split)]
        if len(tokens) > self.context:
            raise ValueError(
                f"The problem and its proof take {len(tokens):,} tokens, and this model's context "
                f"holds {self.context:,}. Give fewer rules, or shorter words."
            )
        owners = [Piece("")] * len(self._opening)
        owners += [pieces[bisect_left(ends, end)] for _, end in split]
        return Row(tokens, [piece.edge for piece in owners], [piece.part for piece in owners])

    def tokens(self, text: str) -> list[int]:
        """Of a stretch of text that does not open the prompt."""
        return [token for token, _ in self._split(text)]

    def prompt_tokens(self, text: str) -> list[int]:
        """Of a text after the preamble, and a space, as our rules have before their first word."""
        preamble = self.format.preamble.removeprefix(self._named)
        return self._opening + self.tokens(f"{preamble} {text}")

    def word_tokens(self, node: Node) -> list[int]:
        """A label's own tokens, as they are after a comma and a space."""
        return [token for token, end in self._split(f", {str(node).strip()}") if end > 1]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _spellings(self, problem: Problem) -> dict[str, Node]:
        """A tokenizer may normalise a label, so each is known by what comes back from it."""
        nodes: dict[str, Node] = {}
        for node in problem.children:
            tokens = self.step_tokens(node, last=True)
            labels, only_steps = self.format.read_steps(self.lead + self.decode(tokens))
            if len(labels) != 1 or not only_steps or self.stops.intersection(tokens):
                raise ValueError(
                    f"The label {node!r} would cut a proof short: it holds a comma or whatever "
                    f"else parts the steps, a line break, the word {self.format.end.strip()!r}, "
                    "or what the tokenizer cannot write. Rename it."
                )
            if nodes.setdefault(labels[0], node) != node:
                raise ValueError(
                    f"The labels {nodes[labels[0]]!r} and {node!r} read alike. Rename one."
                )
        return nodes

    def check(self, problem: Problem) -> None:
        self._spellings(problem)
        steps = [self.step_tokens(node, node == problem.goal) for node in problem.path[1:]]
        in_turn = sum(steps, self.write(problem, [problem.start]).tokens)
        if in_turn != self.write(problem, problem.path).tokens:
            raise ValueError(
                "The tokenizer joins a step to the text before it, so no one token would choose "
                f"that step. Put a space before the node in the format's {self.format.step!r}."
            )

    def names(self, problem: Problem) -> dict[int, str]:
        """The tokens are their own labels, but for those that hold only part of a character."""
        parts_of = defaultdict(set)
        for text in (f" {str(node).strip()}" for node in problem.children):
            for token, end in self._split(text):
                if "\N{REPLACEMENT CHARACTER}" in self.vocab[token]:
                    parts_of[token].add(text[end - 1])
        return {token: "/".join(sorted(characters)) for token, characters in parts_of.items()}

    def step_ids(self, problem: Problem) -> dict[Node, int]:
        return {node: self.step_tokens(node)[0] for node in problem.children}

    def longest_answer(self, problem: Problem) -> int:
        return sum(len(self.step_tokens(node)) for node in problem.children) + len(self.ending)
