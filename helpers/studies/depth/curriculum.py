"""The graphs on which a general model learns deep search. They grow as the model gets further.

`reach` says how far it has got: the length of a star's `arms`, of the shorter of two `rivals`, and
of two-way `corridors`. A lesson picks a size, and gives a function that draws graphs of that size,
so that a group of them can be batched with little padding.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count, islice
from random import Random

from helpers.studies.depth import graphs, two_way
from helpers.studies.depth.queries import FARTHEST
from helpers.tasks import forks
from helpers.tasks.families import FAMILIES
from helpers.tasks.problems import Shape
from helpers.training.batches import Draw

Reach = Mapping[str, int]
PASS_MARK = 0.85  # the share of first steps that must be right before the graphs grow
LONGEST_RIVALS = 20
USUAL_NODES = 48  # larger graphs are slow, so they have a lesson of their own
LARGE_NODES = 128  # and only a throng has more than these


def longest(nodes: int, edges: int) -> dict[str, int]:
    """The reach that graphs of this size allow."""
    return {
        "arms": min(FARTHEST, (nodes - 1) // 2, edges // 2),
        "rivals": min(LONGEST_RIVALS, (min(nodes, edges) - 1) // 2),
        "corridors": min(FARTHEST, nodes - 2, edges // 2 - 1),
    }


def exam(name: str, length: int) -> Draw:
    """The graphs that decide whether a reach is passed."""
    if name == "arms":
        return partial(forks.star, arms=2, length=length)
    return partial(forks.rivals if name == "rivals" else two_way.corridor, length=length)


def _near(rng: Random, most: int, least: int = 1) -> int:
    """Mostly `most` or close to it, and sometimes anything down to `least`."""
    if rng.random() < 0.2:
        return rng.randint(min(least, most), most)
    return max(min(least, most), most - rng.choice((0, 0, 0, 1, 2)))


def _two_arms(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    return exam("arms", _near(rng, reach["arms"]))


def _stars(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    room = min(nodes - 1, edges, 3 * reach["arms"], 2 * FARTHEST)
    arms = min(room, rng.choice((2, 3, 3, 4, 5, *[8] * (room >= 24))))
    length = min(reach["arms"], room // arms)
    if arms > 2 and rng.random() < 0.4:
        return partial(forks.star, arms=arms, length=length)
    length = rng.randint((length + 1) // 2, length)
    return partial(forks.star, arms=arms, length=length, extras=_near(rng, room - arms * length, 0))


def _races(rng: Random, length: int, longer_by: int, starts: int, goals: int) -> Shape:
    """Rival routes, with more starts and goals that each touch both routes.

    Bare routes hold one race. Here most pairs of a start and a goal run one, at many lengths.
    """
    edges, start, goal = forks.rivals(rng, length, longer_by)
    routes = [list(range(length + 1)), [0, *range(length + 1, 2 * length + longer_by), length]]
    new = count(2 * length + longer_by)
    for extra in islice(new, goals):
        near, far = rng.sample(routes, 2)
        place = rng.randint((length - 1) // 2, length - 1)
        further = place + rng.randint((longer_by + 1) // 2, longer_by)
        if further >= len(far) - 1:  # the shorter route has no node so far along
            near, far = far, near
        edges += [(near[place], extra), (far[further], extra)]
    for extra in islice(new, starts):
        one, other = rng.sample(routes, 2)
        place = rng.randint(1, max(1, length // 3))
        edges += [(extra, one[place]), (extra, other[place + rng.choice((0, 0, 1))])]
    return edges, start, goal


def _rivals(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    length, longer_by = _near(rng, reach["rivals"] + rng.choice((0, 1))), 1
    if rng.random() < 0.5:  # longer routes, with a gap that is as easy to see in proportion
        length = rng.randint(length, max(length, min(reach["arms"], 14)))
        longer_by = rng.randint(1, 1 + -(-length // reach["rivals"]))
    length = min(length, (min(nodes, edges) - 1) // 2)
    longer_by = min(longer_by, min(nodes, edges) - 2 * length)
    used = 2 * length + longer_by
    room = min(nodes - used, (edges - used) // 2) if length > 2 and rng.random() < 0.55 else 0
    if not room:
        closed = used < edges and rng.random() < 0.3
        return partial(forks.rivals, length=length, longer_by=longer_by, closed=closed)
    goals = min(room, rng.randint(2, max(2, length // 2 + 1)))
    starts = min(room - goals, rng.randint(0, 3))
    return partial(_races, length=length, longer_by=longer_by, starts=starts, goals=goals)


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


def _dags(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    """Mostly of 14 to 30 nodes, where the edges allowed make them dense."""
    most = min(nodes, edges, 2 * reach["arms"] + 4)
    size = rng.randint(min(14, most), min(30, most)) if rng.random() < 0.8 else rng.randint(2, most)
    low, high = FAMILIES["dag"].edge_range(size)
    wanted = rng.randint(size * 5 // 4, size * 9 // 4)
    return partial(FAMILIES["dag"].draw, nodes=size, edges=max(low, min(wanted, high, edges)))


def _corridors(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    length = _near(rng, reach["corridors"])
    ring = rng.random() < 0.1 and 2 * length + 4 <= edges
    return partial(two_way.corridor, length=length, ring=ring)


def _mazes(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    most = min(nodes, edges // 2 + 1, 2 * reach["corridors"], USUAL_NODES)
    size = max(2, round(most * rng.random() ** 0.5))
    fewest, open_grid = FAMILIES["maze"].edge_range(size)
    wanted = fewest + rng.choice((0, 0, size // 8, rng.randint(0, 2 * size)))
    return partial(two_way.maze, nodes=size, edges=min(wanted, open_grid, edges))


def _networks(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    size = rng.randint(2, min(nodes, edges // 2 + 1, 2 * reach["corridors"], 36))
    shortcuts = rng.randint(0, min(2 * size, edges // 2 + 1 - size))
    return partial(two_way.network, nodes=size, shortcuts=shortcuts)


def _hubs(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    most = min(nodes, edges // 2 + 1, 72)
    size = rng.randint(max(2, most // 2), most)
    shortcuts = rng.randint(0, min(size, edges // 2 + 1 - size))
    return partial(two_way.network, nodes=size, shortcuts=shortcuts, skew=rng.uniform(3, 8))


def _large(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    most = min(nodes, edges // 2 + 1, 3 * reach["corridors"] + 8)
    size = rng.randint(max(2, most // 2), most)
    name = rng.choice(("dag", *["scc"] * 2, *["maze"] * 3, *["stars"] * 2 * (size > 8)))
    if name != "stars":
        family = FAMILIES[name]
        return partial(family.draw, nodes=size, edges=min(edges, family.edge_count(size)))
    arms = rng.choice((2, 2, 3))
    length = min(reach["arms"], (size - 1) // arms)
    return partial(forks.star, arms=arms, length=length, extras=size - 1 - arms * length)


def _crowded(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    length = rng.randint((reach["arms"] + 1) // 2, reach["arms"])
    size = min(nodes, edges + 1, LARGE_NODES)
    return partial(graphs.crowded, length=length, extras=size - 1 - 2 * length)


def _throng(rng: Random, reach: Reach, nodes: int, edges: int) -> Draw:
    """The most crowded arms that there is room for."""
    length = _near(rng, reach["arms"], reach["arms"] // 2)
    return partial(graphs.crowded, length=length, extras=min(nodes - 1, edges) - 2 * length)


LESSONS: dict[str, Callable[[Random, Reach, int, int], Draw]] = {
    "two arms": _two_arms,
    "chains": _two_arms,  # the family that they are scored on
    "stars": _stars,
    "rivals": _rivals,
    "dag": _dags,
    "corridors": _corridors,
    "maze": _mazes,
    "networks": _networks,
    "large": _large,
    "crowded": _crowded,
    "throng": _throng,
    "hubs": _hubs,
    **{name: partial(_from_family, name) for name in ("uniform", "deep", "twin", "scc")},
}


def watched_size(family: str, nodes: int, edges: int) -> tuple[int, int]:
    """The size at which a family is scored during training."""
    nodes = min(nodes, 24 if family == "dag" else 16)
    return nodes, min(edges, nodes * 2 if family == "dag" else nodes * 3 // 2)
