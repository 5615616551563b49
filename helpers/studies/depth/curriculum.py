"""The graphs on which a general model learns deep search. They grow as the model gets further.

`reach` says how far it has got: the length of a star's `arms`. A lesson picks a size, and gives a
function that draws graphs of that size, so that a group of them can be batched with little padding.
"""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random

from helpers.studies.depth.queries import FARTHEST
from helpers.tasks import forks
from helpers.tasks.families import FAMILIES
from helpers.training.batches import Draw

Reach = Mapping[str, int]
PASS_MARK = 0.85  # the share of first steps that must be right before the graphs grow
USUAL_NODES = 48  # larger graphs are slow


def longest(nodes: int, edges: int) -> dict[str, int]:
    """The reach that graphs of this size allow."""
    return {"arms": min(FARTHEST, (nodes - 1) // 2, edges // 2)}


def two_arms(length: int) -> Draw:
    """The graphs that decide whether a reach is passed."""
    return partial(forks.star, arms=2, length=length)


def _near(rng: Random, most: int, least: int = 1) -> int:
    """Mostly `most` or close to it, and sometimes anything down to `least`."""
    if rng.random() < 0.2:
        return rng.randint(min(least, most), most)
    return max(min(least, most), most - rng.choice((0, 0, 0, 1, 2)))


def _two_arms(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    return two_arms(_near(rng, reach["arms"]))


def _stars(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    room = min(nodes - 1, edges, 3 * reach["arms"], 2 * FARTHEST)
    arms = min(room, rng.choice((2, 3, 3, 4, 5, *[8] * (room >= 24))))
    length = min(reach["arms"], room // arms)
    if arms > 2 and rng.random() < 0.4:
        return partial(forks.star, arms=arms, length=length)
    length = rng.randint((length + 1) // 2, length)
    return partial(forks.star, arms=arms, length=length, extras=_near(rng, room - arms * length, 0))


def _from_family(name: str, rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    """At the size of the present stars, at the paper's size, or at any size up to the stars'."""
    family, chance = FAMILIES[name], rng.random()
    most = min(nodes, edges, 2 * reach["arms"] + 1, USUAL_NODES)
    if chance < 0.55:
        size = most if chance < 0.33 else min(16, most)
    else:
        size = rng.randint(2, 6 if chance < 0.65 else most)
    low, high = family.edge_range(size)
    wanted = size * 3 // 2 if chance < 0.55 else rng.randint(low, 2 * size)
    return partial(family.draw, nodes=size, edges=max(low, min(wanted, high, edges)))


LESSONS: dict[str, Callable[[Random, Reach, int, int], Draw]] = {
    "two arms": _two_arms,
    "chains": _two_arms,  # the family that they are scored on
    "stars": _stars,
    **{name: partial(_from_family, name) for name in ("uniform", "deep", "twin", "scc", "dag")},
}


def watched_size(family: str, nodes: int, edges: int) -> tuple[int, int]:
    """The size at which a family is scored during training."""
    nodes = min(nodes, 24 if family == "dag" else 16)
    return nodes, min(edges, nodes * 2 if family == "dag" else nodes * 3 // 2)
