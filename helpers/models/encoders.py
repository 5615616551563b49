"""An encoder turns a format's text into one model's tokens, and the model's answer into a path.

Our own models have a token for each symbol. In the paper's format:

0 >3 , 3 >5 | 5 : 0 >3 >5 ,
edges         goal start, steps and the ending
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.inputs.formats import EDGE_LIST, GOAL, SLOT, STEP, Format, blank, nodes_in_order
from helpers.inputs.graphs import LARGER, Limit
from helpers.inputs.vocabularies import node_shapes, usual_vocab
from helpers.tasks.problems import Edge, Node, Path, Problem

Mask = Bool[Tensor, "batch pos"]
Ids = Int[Tensor, "batch pos"]


class Row(NamedTuple):
    """One problem as an encoder writes it: the edge list, the query, and a path."""

    tokens: list[int]
    edges: list[int]  # each token's edge, by its place in the list, or NONE
    parts: list[int]  # each token's index into PARTS


class Encoder(ABC):
    """All that the rest of the package knows of how a model's prompts are written."""

    format: Format
    vocab: list[str]
    nodes: int  # the largest graph that it takes
    edges: int
    context: int  # the number of position ids
    query_position: int | None  # the id after the edge list, if shorter lists begin later to suit
    padding: int  # the token that fills out a short row
    ending: list[int]  # the tokens that close a path
    stops: set[int]  # an answer goes no further than any of these
    lead: str  # the start of a step, if that is written before the model chooses its node
    reads_words = False  # it writes a node's own label, and not a number for it
    remedy = LARGER  # for a graph that is too large

    @property
    def limit(self) -> Limit:
        return Limit(self.nodes, self.edges, self.remedy)

    @abstractmethod
    def formatted(self, format: Format) -> "Encoder":
        """The same model's encoder for another format."""

    @abstractmethod
    def check(self, problem: Problem) -> None:
        """Refuse a problem that cannot be written, or whose answer could not be read back."""

    @abstractmethod
    def names(self, problem: Problem) -> dict[int, str]:
        """The tokens that stand for this problem's nodes, as they read in its own labels."""

    @abstractmethod
    def step_ids(self, problem: Problem) -> dict[Node, int]:
        """The token that chooses each node as the next step."""

    @abstractmethod
    def longest_answer(self, problem: Problem) -> int:
        """Enough tokens for any path through the graph, and its ending."""

    @abstractmethod
    def _row(self, problem: Problem, path: Path, goes_on: bool) -> Row: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def _spellings(self, problem: Problem) -> dict[str, Node]:
        """Each node, by its label as `decode` gives it back."""

    def write(self, problem: Problem, path: Path) -> Row:
        return self._row(problem, path, goes_on=path[-1] != problem.goal)

    def writes_like(self, other: "Encoder") -> bool:
        """A model that has a tokenizer reads any format, and one of ours only its own."""
        same = (other.vocab, other.query_position) == (self.vocab, self.query_position)
        return same and (other.query_position is None or other.format == self.format)

    def goes_on(self, tokens: Int[Tensor, " *shape"]) -> Bool[Tensor, " *shape"]:
        """Whether an answer continues after each of these tokens."""
        return ~torch.isin(tokens, tokens.new_tensor(list(self.stops)))

    def read(self, problem: Problem, answer: Sequence[int]) -> Path:
        """The path that generated tokens spell; it ends in `None` unless they end properly."""
        length = len(list(takewhile(lambda token: token not in self.stops, answer)))
        first = length + 1 - len(self.ending)
        ended = first >= 0 and list(answer[first : length + 1]) == self.ending
        lead = self.lead * (problem.start != problem.goal)
        text = lead + self.decode(answer[: first if ended else length])
        if not ended:  # a last label counts, though what follows it in a step is missing
            text += blank(self.format.step).split(SLOT)[1]
        labels, only_steps = self.format.read_steps(text)
        nodes = self._spellings(problem)
        steps = [nodes[label] for label in takewhile(nodes.__contains__, labels)]
        sound = ended and only_steps and len(steps) == len(labels)
        return [problem.start, *steps] if sound else [problem.start, *steps, None]

    # A row in three parts, so that training can put many queries after one edge list.

    def list_tokens(self, edges: Sequence[Edge]) -> list[int]:
        row = self._row(Problem.unchecked(edges, *edges[0]), [edges[0][0]], False)
        return row.tokens[: sum(part < GOAL for part in row.parts)]

    def query_tokens(self, start: Node, goal: Node) -> list[int]:
        row = self._row(Problem.unchecked([(start, goal)], start, goal), [start], start != goal)
        return row.tokens[sum(part < GOAL for part in row.parts) :]

    def step_tokens(self, node: Node, last: bool = False) -> list[int]:
        """What the model writes to step to a node. The first token is its choice."""
        known, key = vars(self).setdefault("_steps", {}), (self.format, repr(node), last)
        if key not in known:
            row = self._row(Problem.unchecked([(node, node)], node, node), [node] * 2, not last)
            known[key] = row.tokens[row.parts.index(STEP) :]
        return list(known[key])


def count_nodes(vocab: Sequence[str], format: Format = EDGE_LIST) -> int:
    """The number of nodes that a vocabulary names, once it is checked against the format."""
    known, shapes = set(vocab), node_shapes(vocab, format)
    named = [n for n in range(len(vocab)) if any(s.replace(SLOT, str(n)) in known for s in shapes)]
    return NumberEncoder(format, max(named, default=0) + 1, 1, vocab).nodes


class NumberEncoder(Encoder):
    """For graphs up to a size, with numbered nodes. The vocabulary may be in any order."""

    query_position: int

    def __init__(
        self,
        format: Format,
        nodes: int,
        edges: int,
        vocab: Sequence[str] | None = None,
        remedy: str = LARGER,
    ) -> None:
        self.format, self.nodes, self.edges, self.remedy = format, nodes, edges, remedy
        self.vocab = usual_vocab(format, nodes) if vocab is None else list(vocab)
        known = sorted([*node_shapes(self.vocab, format), *filter(None, self.vocab)], key=len)
        self._longest_match = re.compile("|".join([*map(re.escape, known[::-1]), r"\w+|\S"]))
        self._outlines: dict[tuple[int, int, bool], tuple[list, list[int], list[int]]] = {}

        if not self.split(format.end):
            raise ValueError(f"end is {format.end!r}, which is no token. Give a word or a mark.")
        example = format.pieces(2, 1, False, self.split)
        self.ids = self._look_up({*(piece.text for piece in example), *self.split(format.end)})
        self.ending = [self.ids[self.split(format.end)[0]][0]]  # its first token says it all
        steps = {token for text in self.split(blank(format.step)) for token in self.ids[text]}
        self.stops = set(range(len(self.vocab))) - steps
        lead, rest = format.lead_and_rest(self.split)
        self.lead, self._choices = "".join(lead), self.ids[rest[0]]

        self.query_position = self.list_length(edges)
        longest = format.pieces(1, nodes - 1, False, self.split)[self.list_length(1) :]
        self.context = self.query_position + len(longest) + len(self.ending)
        # No prompt begins with the padding, so one can tell where it does begin.
        fillers = (*self.ending, *self.stops)
        self.padding = next((t for t in fillers if t not in self.ids[example[0].text]), 0)

    def split(self, text: str) -> list[str]:
        return self._longest_match.findall(text)

    def _look_up(self, pieces: set[str]) -> dict[str, list[int]]:
        """For each piece of the format, its token with each node in its slot."""
        ids = {token: index for index, token in enumerate(self.vocab)}
        tokens = {p: [p.replace(SLOT, str(node)) for node in range(self.nodes)] for p in pieces}
        lacking = sorted({token for each in tokens.values() for token in each} - ids.keys())
        twice = [token for token, count in Counter(self.vocab).items() if count > 1]
        if lacking or twice:
            example = self.format.text(Problem([(0, 3), (3, 5)], 0, 5), [0, 3, 5]) + self.format.end
            raise ValueError(
                f"vocab lacks {lacking} and has {twice} twice. List the tokens in the order of "
                f"their ids. They must spell problems such as {example!r}, with nodes numbered "
                "from 0. For other prompts, give a `format`."
            )
        return {piece: [ids[token] for token in each] for piece, each in tokens.items()}

    def formatted(self, format: Format) -> "NumberEncoder":
        return NumberEncoder(format, self.nodes, self.edges, self.vocab)

    def list_length(self, edges: int) -> int:
        return sum(part < GOAL for part in self._outline(edges, 0, False)[2])

    def check(self, problem: Problem) -> None:
        self.limit.check(problem)

    def numbering(self, problem: Problem) -> dict[Node, int]:
        """Each node's number. Other labels are numbered whatever the edge order, so pairs agree."""
        nodes = problem.children
        if all(isinstance(node, int | np.integer) and 0 <= node < self.nodes for node in nodes):
            return {node: int(node) for node in nodes}
        return {node: number for number, node in enumerate(sorted(nodes, key=repr))}

    def _outline(self, edges: int, steps: int, goes_on: bool) -> tuple[list, list[int], list[int]]:
        """All rows of one size share theirs, and only the nodes are filled in."""
        if (size := (edges, steps, goes_on)) not in self._outlines:
            pieces = self.format.pieces(*size, self.split)
            choices = [(self.ids[piece.text], piece.node) for piece in pieces]
            self._outlines[size] = choices, [p.edge for p in pieces], [p.part for p in pieces]
        return self._outlines[size]

    def write(self, problem: Problem, path: Path) -> Row:
        number = self.numbering(problem)
        numbers = [number[node] for node in nodes_in_order(problem, path)]
        return self._fill(numbers, len(problem.edges), len(path) - 1, path[-1] != problem.goal)

    def _row(self, problem: Problem, path: Path, goes_on: bool) -> Row:
        return self._fill(nodes_in_order(problem, path), len(problem.edges), len(path) - 1, goes_on)

    def _fill(self, numbers: list[int], edges: int, steps: int, goes_on: bool) -> Row:
        choices, edge_of, part_of = self._outline(edges, steps, goes_on)
        return Row([ids[numbers[node]] for ids, node in choices], edge_of, part_of)

    def names(self, problem: Problem) -> dict[int, str]:
        return {
            ids[number]: piece.replace(SLOT, str(node))
            for node, number in self.numbering(problem).items()
            for piece, ids in self.ids.items()
            if SLOT in piece
        }

    def step_ids(self, problem: Problem) -> dict[Node, int]:
        return {node: self._choices[number] for node, number in self.numbering(problem).items()}

    def longest_answer(self, problem: Problem) -> int:
        return self.nodes * len(self.step_tokens(0))

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self.vocab[token] for token in tokens)

    def _spellings(self, problem: Problem) -> dict[str, Node]:
        numbers = self.numbering(problem)
        if all(node == number for node, number in numbers.items()):  # absent nodes have names too
            return {str(number): number for number in range(self.nodes)}
        return {str(number): node for node, number in numbers.items()}
