"""The encoder of language models: a problem as rules in English, and a path as a proof.

Every cat is a dog. Every dog is a fox. Goal: fox. Proof: cat, dog, fox, done
rules, one for each edge                      goal        start, steps and the ending

The model chooses each step at the comma before it, so a step's tokens are its noun and its comma.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.models.batches import COLON, GOAL, NONE, SEPARATOR, SOURCE, START, STEP, TARGET, Row
from helpers.tasks.problems import Node, Path, Problem
from helpers.tasks.words import WORDINGS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ENDING = "done"
SLOTS = {"{source}": SOURCE, "{target}": TARGET}


class Piece(NamedTuple):
    """Text whose tokens all belong to one edge and one part."""

    text: str
    edge: int = NONE
    part: int = SEPARATOR


def word(node: Node) -> str:
    return str(node).strip()


class English:
    goal_position = None  # positions count from the first token, as in the model's own training

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", tokens: int, context: int) -> None:
        self.tokenizer, self.context = tokenizer, context
        known = tokenizer.batch_decode([[token] for token in range(min(tokens, len(tokenizer)))])
        self.vocab: list[str] = known + [""] * (tokens - len(known))  # a model may have spare rows
        first = tokenizer.bos_token_id
        self.padding: int = (tokenizer.eos_token_id or 0) if first is None else first
        self.ending = self.step_tokens(ENDING)
        line_ends = [token for token, text in enumerate(self.vocab) if "\n" in text]
        self._stops = torch.tensor([self.ending[-1], *tokenizer.all_special_ids, *line_ends])
        self.wording, self.examples = WORDINGS[0], ""

    def worded(self, wording: str, examples: Sequence[Problem] = ()) -> "English":
        """With another wording of the rules, and with worked examples before each problem."""
        if not isinstance(wording, str) or any(wording.count(slot) != 1 for slot in SLOTS):
            raise ValueError(
                f"The wording {wording!r} must name {{source}} and {{target}} once each, as in "
                f"{WORDINGS[0]!r}."
            )
        other = copy(self)
        other.wording, other.examples = wording.strip(), ""
        other.examples = "".join(f"{other.text(p, p.path)} {ENDING}\n" for p in examples)
        return other

    def _rule(self, index: int, source: Node, target: Node) -> list[Piece]:
        words = {"{source}": word(source), "{target}": word(target)}
        pieces: list[Piece] = []
        for text in re.split(r"( ?\{source\}| ?\{target\})", f" {self.wording}"):
            if (slot := text.strip()) not in SLOTS:
                pieces.append(Piece(text, index))
                continue
            if words[slot][0].lower() in "aeiou" and pieces[-1].text.lower().endswith(" a"):
                pieces[-1] = Piece(pieces[-1].text + "n", index)
            pieces.append(Piece(text.replace(slot, words[slot]), index, SLOTS[slot]))
        return pieces

    def _pieces(self, problem: Problem, path: Path) -> list[Piece]:
        pieces = [Piece(self.examples)]
        for index, edge in enumerate(problem.edges):
            pieces += self._rule(index, *edge)
        pieces += [Piece(" Goal:"), Piece(f" {word(problem.goal)}", part=GOAL)]
        pieces += [Piece(". Proof:", part=COLON), Piece(f" {word(path[0])},", part=START)]
        return pieces + [Piece(f" {word(node)},", part=STEP) for node in path[1:]]

    def text(self, problem: Problem, path: Path) -> str:
        return "".join(piece.text for piece in self._pieces(problem, path))

    def write(self, problem: Problem, path: Path) -> Row:
        """The text is split as a whole, and a token goes to the piece in which it ends."""
        pieces = self._pieces(problem, path)
        ends = list(accumulate(len(piece.text) for piece in pieces))
        split = self._split("".join(piece.text for piece in pieces))
        owners = [Piece(""), *(pieces[bisect_left(ends, end)] for _, end in split)]
        if len(owners) > self.context:
            raise ValueError(
                f"The problem and its proof take {len(owners):,} tokens, and this model's context "
                f"holds {self.context:,}. Give fewer rules, or shorter words."
            )
        tokens = [self.padding, *(token for token, _ in split)]  # the first marks a text's start
        return Row(tokens, [piece.edge for piece in owners], [piece.part for piece in owners])

    def _split(self, text: str) -> list[tuple[int, int]]:
        """Each token, and where in the text it ends. A label never becomes a special token."""
        split = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        ends = [end for _, end in split["offset_mapping"]]
        return list(zip(split["input_ids"], ends, strict=True))

    def step_tokens(self, node: Node) -> list[int]:
        """A word's tokens, as they are after a comma."""
        return [token for token, end in self._split(f", {word(node)}") if end > 1]

    def check(self, problem: Problem) -> None:
        """Refuse a problem that is too long, or whose proof could not be read back."""
        words: dict[str, Node] = {}
        for node in problem.children:
            if words.setdefault(word(node), node) != node:
                raise ValueError(
                    f"The labels {words[word(node)]!r} and {node!r} read alike. Rename one."
                )
            if "," in word(node) or not self.goes_on(torch.tensor(self.step_tokens(node))).all():
                raise ValueError(
                    f"The label {node!r} would cut a proof short: it holds a comma, a line break "
                    f"or the word {ENDING!r}. Rename it."
                )
        self.write(problem, problem.path)

    def names(self, problem: Problem) -> dict[int, str]:
        """The tokens are their own labels, but for those that hold only part of a character."""
        parts_of = defaultdict(set)
        for text in (f" {word(node)}" for node in problem.children):
            for token, end in self._split(text):
                if "\N{REPLACEMENT CHARACTER}" in self.vocab[token]:
                    parts_of[token].add(text[end - 1])
        return {token: "/".join(sorted(characters)) for token, characters in parts_of.items()}

    def step_ids(self, problem: Problem) -> dict[Node, int]:
        """Of a word of several tokens, the first."""
        return {node: self.step_tokens(node)[0] for node in problem.children}

    def longest_answer(self, problem: Problem) -> int:
        return sum(len(self.step_tokens(node)) + 1 for node in problem.children) + len(self.ending)

    def goes_on(self, tokens: Int[Tensor, " *shape"]) -> Bool[Tensor, " *shape"]:
        return ~torch.isin(tokens, self._stops.to(tokens.device))

    def read(self, problem: Problem, answer: Sequence[int]) -> Path:
        nodes, path = {word(node): node for node in problem.children}, [problem.start]
        length = int(self.goes_on(torch.tensor(answer)).cumprod(0).sum()) + 1
        for text in self.tokenizer.decode(answer[:length]).split(","):
            if text.strip() == ENDING:
                return path
            if text.strip() not in nodes:
                break
            path.append(nodes[text.strip()])
        return [*path, None]
