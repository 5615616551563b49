"""The paper's prompt format: the only module that knows how many tokens an edge takes.

0 >3 , 3 >5 | 5 : 0 >3 >5 ,
edges         goal start, steps and the ending
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.models import batches
from helpers.models.batches import Ids, Mask, Row
from helpers.tasks.problems import Edge, Node, Path, Problem

PUNCTUATION = [",", ":", "|"]


def usual_vocab(nodes: int) -> list[str]:
    numbers = [str(node) for node in range(nodes)]
    return [*PUNCTUATION, *numbers, *(f">{number}" for number in numbers)]


def count_nodes(vocab: Sequence[str]) -> int:
    """The number of nodes that a vocabulary names. It may be in any order."""
    nodes = max(1, (len(vocab) - len(PUNCTUATION) + 1) // 2)
    given, usual = Counter(vocab), Counter(usual_vocab(nodes))
    if given != usual:
        raise ValueError(
            f"vocab lacks {list(usual - given)} and should not have {list(given - usual)}. Give a "
            "list of strings, in the order of their ids: ',', ':', '|', and for each node both "
            "its number, as in '7', and its step, as in '>7'."
        )
    return nodes


def edges_that_fit(nodes: int, context: int) -> int:
    """The longest edge list that leaves room for the longest path."""
    return (context - nodes - 3) // 3


class Layout:
    """The encoder of a model for graphs of at most this size, with its vocabulary in any order."""

    def __init__(self, nodes: int, edges: int, vocab: Sequence[str] | None = None) -> None:
        self.nodes, self.edges = nodes, edges
        self.vocab = usual_vocab(nodes) if vocab is None else list(vocab)
        self.goal_position = self.list_length(edges)
        self.context = self.goal_position + nodes + 3
        self.comma, self.colon, self.bar = map(self.vocab.index, PUNCTUATION)
        self.padding = self.comma  # no prompt begins with one, so `locate` can tell
        self._bare = [self.vocab.index(str(node)) for node in range(nodes)]
        self._step = [self.vocab.index(f">{node}") for node in range(nodes)]

    @staticmethod
    def list_length(edges: int) -> int:
        return 3 * edges

    def bare(self, node: int) -> int:
        return self._bare[node]

    def step(self, node: int) -> int:
        return self._step[node]

    def edge_tokens(self, edges: Sequence[Edge]) -> list[int]:
        tokens = [t for a, b in edges for t in (self._bare[a], self._step[b], self.comma)]
        return [*tokens[:-1], self.bar]

    def query_tokens(self, goal: int, path: Path) -> list[int]:
        steps = [self._step[node] for node in path[1:]]
        return [self._bare[goal], self.colon, self._bare[path[0]], *steps]

    def numbering(self, problem: Problem) -> dict[Node, int]:
        """Each node's number. Other labels are numbered whatever the edge order, so pairs agree."""
        nodes = problem.children
        if all(isinstance(node, int | np.integer) and 0 <= node < self.nodes for node in nodes):
            return {node: int(node) for node in nodes}
        return {node: number for number, node in enumerate(sorted(nodes, key=repr))}

    def write(self, problem: Problem, path: Path) -> Row:
        number, count = self.numbering(problem), len(problem.edges)
        listed = self.edge_tokens([(number[a], number[b]) for a, b in problem.edges])
        query = self.query_tokens(number[problem.goal], [number[node] for node in path])
        edges = [index // 3 for index in range(len(listed))] + [batches.NONE] * len(query)
        parts = [batches.SOURCE, batches.TARGET, batches.SEPARATOR] * count
        parts += [batches.GOAL, batches.COLON, batches.START] + [batches.STEP] * (len(path) - 1)
        return Row(listed + query, edges, parts)

    def names(self, problem: Problem) -> dict[int, str]:
        numbers = self.numbering(problem).items()
        bare = {self._bare[number]: str(node) for node, number in numbers}
        return bare | {self._step[number]: f">{node}" for node, number in numbers}

    def step_ids(self, problem: Problem) -> dict[Node, int]:
        return {node: self._step[number] for node, number in self.numbering(problem).items()}

    def longest_answer(self, problem: Problem) -> int:
        return self.nodes

    def goes_on(self, tokens: Int[Tensor, " *shape"]) -> Bool[Tensor, " *shape"]:
        return torch.isin(tokens, tokens.new_tensor(self._step))

    def read(self, problem: Problem, answer: Sequence[int]) -> Path:
        numbers, path = self.numbering(problem), [problem.start]
        if all(node == number for node, number in numbers.items()):
            numbers = {
                number: number for number in range(self.nodes)
            }  # absent nodes have names too
        nodes = {self._step[number]: node for node, number in numbers.items()}
        for token in answer:
            if token == self.comma:
                return path
            if token not in nodes:
                break
            path.append(nodes[token])
        return [*path, None]

    def locate(self, tokens: Ids) -> tuple[Ids, Mask]:
        """Position ids for bare tokens, from where the bar stands; and all but the left padding."""
        index = torch.arange(tokens.shape[1], device=tokens.device)
        bars = tokens == self.bar
        shift = self.goal_position - 1 - bars.int().argmax(1, keepdim=True)
        shift = torch.where(bars.any(1, keepdim=True), shift, 0)
        readable = (tokens != self.comma).cumsum(1) > 0
        return (index + shift).clamp(0, self.context - 1), readable
