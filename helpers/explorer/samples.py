"""The graphs that the explorer offers."""

import math
from random import Random

from helpers.explorer.one_problem import study
from helpers.explorer.views import MOST_CELLS
from helpers.models.planner import Planner
from helpers.tasks.changes import with_labels
from helpers.tasks.families import FAMILIES
from helpers.tasks.problems import Problem, children_of, distances

SIDE = 30  # of a maze, for a model that takes one so large


def families(planner: Planner) -> tuple[str, ...]:
    """A looped model's search is best seen where it has far to go."""
    first = ("chains", "maze") if hasattr(planner, "loops") else (planner.task.main_family,)
    return tuple(dict.fromkeys([*first, *planner.task.families]))


def sample(
    planner: Planner, family: str, seed: int, nodes: int | None = None, steps: int | None = None
) -> Problem:
    if family == "maze":
        return _maze(planner, Random(seed), nodes, steps)
    lengths = [steps] if steps else None
    (problem,) = planner.sample(family, 1, seed=seed, nodes=nodes, lengths=lengths)
    if not planner.encoder.reads_words:
        return problem
    # Channels are found for one set of nouns, so any other would mean another wait.
    nouns = study("usual_nouns")(planner)
    if len(nouns) < len(problem.children):
        return problem
    noun = dict(zip(problem.children, Random(seed).sample(nouns, len(nouns)), strict=False))
    return with_labels(problem, noun)


def _maze(planner: Planner, rng: Random, nodes: int | None, steps: int | None) -> Problem:
    """A square one, whose nodes are (row, column) pairs. By default, the goal is the farthest."""
    room = min(planner.config.nodes, planner.config.edges // 2 + 1)
    side = math.isqrt(nodes or (SIDE**2 if hasattr(planner, "trace") else room))
    if not 4 <= side**2 <= MOST_CELLS:
        raise ValueError(f"Nodes is {nodes}. For a maze, choose from 4 to {MOST_CELLS}.")
    links, start, _ = FAMILIES["maze"].draw(rng, side**2, 2 * (side**2 - 1 + side // 6))
    away = distances(children_of(links), start)
    farthest = max(away.values())
    if steps and steps > farthest:
        raise ValueError(f"This maze's farthest cell is {farthest} steps away. Ask for fewer.")
    goal = rng.choice([cell for cell in away if away[cell] == (steps or farthest)])
    edges = [(divmod(a, side), divmod(b, side)) for a, b in links]
    return Problem(edges, divmod(start, side), divmod(goal, side))
