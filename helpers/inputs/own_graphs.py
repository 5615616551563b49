"""A user's own graphs in training, each of which must be one that the model can take."""

from random import Random

from helpers.models.transformer import Config
from helpers.tasks.catalogue import find_task
from helpers.tasks.families import Family
from helpers.tasks.problems import Problem, Shape


def draw_checked(family: Family, config: Config, rng: Random) -> Shape:
    shape = family.draw(rng, config.nodes, config.edges)
    problem = Problem(*shape)
    fault = find_task(config.task).fault(problem)
    if len(problem.children) > config.nodes or len(problem.edges) > config.edges:
        fault = (
            f"It has {len(problem.children)} nodes and {len(problem.edges)} edges, and the limits "
            f"are {config.nodes} and {config.edges}. Raise `nodes` or `edges`."
        )
    if fault:
        raise ValueError(f"family {family.name} gave {problem}. {fault}")
    return shape
