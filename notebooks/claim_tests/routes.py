"""Do the cycle model's heads serve several routes at once, as the paper expects?

Take two starts whose shortest paths enter one goal by different edges. Give the first start the
output that the heads wrote at the second. The control gives it their output for another goal. If
the heads followed only the route that their own start needs, the two would mislead equally.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from random import Random

from helpers.analysis.interventions import Edit, Site
from helpers.models.planner import Planner
from helpers.stats import Estimate, estimate
from helpers.tasks.problems import Problem

from .samples import first_step_is_right


def with_other_route_and_goal(planner: Planner, n: int) -> Iterator[tuple[Problem, ...]]:
    """Problems, each with a start that reaches its goal by another edge, and with another goal."""
    rng = Random(0)
    for problem in islice(planner.stream(planner.task.main_family), 20 * n):
        if len(problem.path) <= 3 or len(problem.children[problem.start]) == 1:
            continue
        edges, start, goal = problem.edges, problem.start, problem.goal
        other_goal = rng.choice([node for node in problem.children if node not in (start, goal)])
        far = [node for node, distance in problem.distance.items() if distance > 2]
        routes = [Problem.unchecked(edges, node, goal) for node in far]
        if other_routes := [route for route in routes if route.path[-2] != problem.path[-2]]:
            yield problem, rng.choice(other_routes), Problem.unchecked(edges, start, other_goal)


def first_steps(planner: Planner, n: int, heads: Mapping[int, list[int]]) -> dict[str, Estimate]:
    """The share that is right, by whose output the `heads` of each layer are given."""
    if not (triples := list(islice(with_other_route_and_goal(planner, n), n))):
        return {}  # the model's graphs are too small
    batch, other_route, other_goal = map(planner.encode_prompts, zip(*triples, strict=True))
    sites = [Site("z", layer, batch.path, head) for layer in heads for head in heads[layer]]
    patches = {
        "their own": [],
        "another route's": [Edit(site, other_route) for site in sites],
        "another goal's": [Edit(site, other_goal) for site in sites],
    }
    return {name: estimate(first_step_is_right(planner, batch, patches[name])) for name in patches}
