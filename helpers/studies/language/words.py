"""The nouns and wordings in which the `language` task is told. Some are never trained on."""

import json
from collections.abc import Sequence
from functools import cache
from random import Random

from helpers import files
from helpers.tasks.problems import Shape, children_of

WORDINGS = (
    "Every {source} is a {target}.",
    "Each {source} is also a {target}.",
    "A {source} is always a {target}.",
    "If {source}, then {target}.",
)
UNSEEN_WORDING = "Any {source} must be a {target}."


@cache
def nouns(kind: str) -> list[str]:
    """The `trained` nouns, or the `unseen` ones: a fifth of our list, drawn at random.

    `prosqa` and `people` are the nouns and the names of ProsQA (Hao et al., 2024).
    """
    return list(json.loads((files.ROOT / "data" / "nouns.json").read_bytes())[kind])


def made_up(rng: Random, count: int) -> list[str]:
    """Up to `count` words that no model knows: the front of a trained noun, and another's end."""
    joined = set()
    for _ in range(count):
        front, back = rng.sample(nouns("trained"), 2)
        joined.add(front[: rng.randint(2, len(front))] + back[-rng.randint(2, len(back)) :])
    new = joined.difference(nouns("trained"), nouns("unseen"), ["done"])
    return sorted(new)


def in_words(rng: Random, shape: Shape, words: Sequence[str]) -> Shape:
    """The same graph, with a different word for each node."""
    edges, start, goal = shape
    nodes = sorted(children_of(edges))  # sorted, so that the edge order changes no word
    if len(nodes) > len(words):
        raise ValueError(f"The graph has {len(nodes)} nodes, and there are {len(words)} nouns.")
    word = dict(zip(nodes, rng.sample(words, len(nodes)), strict=True))
    return [(word[a], word[b]) for a, b in edges], word[start], word[goal]
