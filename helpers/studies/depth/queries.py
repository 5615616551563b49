"""The questions that teach deep search: single decisions at a graph's hardest forks."""

from collections.abc import Iterator
from random import Random

from helpers.tasks.problems import Node, Shape, children_of, distances, parents_of
from helpers.tasks.queries import Query

FARTHEST = 40  # no goal is farther in training, so what a model does beyond that is its own
GOALS, FORKS = 32, 16  # at most so many of a graph's are ranked


def _some(rng: Random, nodes: list[Node], most: int) -> list[Node]:
    return nodes if len(nodes) <= most else rng.sample(nodes, most)


def hard_forks(rng: Random, shape: Shape) -> Iterator[Query]:
    """The family's own query, then single decisions: a fork, a goal, and the first step alone.

    A decision is the harder the farther the goal, and the farther one must follow a wrong step to
    see that it is wrong. A close race between two routes counts four times.
    """
    edges, start, goal = shape
    children, parents = children_of(edges), parents_of(edges)
    goals = [*_some(rng, list(children), GOALS), goal]
    searches = {node: distances(parents, node) for node in dict.fromkeys(goals)}
    depth = dict.fromkeys(children, 0)  # of the farthest goal that each can reach
    for distance in searches.values():
        for node, edges_away in distance.items():
            depth[node] = max(depth[node], edges_away)

    ranked = []
    for fork in _some(rng, [node for node in children if len(children[node]) > 1], FORKS):
        for target, distance in searches.items():
            if not 0 < (away := distance.get(fork, 0)) <= FARTHEST:
                continue
            wrong = [child for child in children[fork] if distance.get(child) != away - 1]
            if wrong:
                hardness = min(away, 1 + max(depth[child] for child in wrong))
                close_race = any(distance.get(child) == away for child in wrong)
                rank = hardness * (4 if close_race else 1) * (0.1 + rng.random())
                ranked.append((rank, fork, target))

    def near(target: Node) -> list[Node]:
        return [node for node, away in searches[target].items() if away <= FARTHEST]

    if rng.random() < 0.5 or not ranked:
        yield Query(start if start in near(goal) else near(goal)[-1], goal, searches[goal])
    if rng.random() < 0.15:  # any two nodes, so that the easy cases are not forgotten
        target = rng.choice(list(searches))
        origin = target if rng.random() < 0.3 else rng.choice(near(target))
        yield Query(origin, target, searches[target])
    ranked.sort(reverse=True)
    for rank, fork, target in ranked:
        if rank > ranked[0][0] / 5:  # far easier ones would teach nothing
            yield Query(fork, target, searches[target], whole=False)
