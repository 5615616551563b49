"""Which problems and paths a model can take."""

from collections.abc import Callable, Iterable, Sequence

from helpers.models.transformer import Config
from helpers.tasks import sampling
from helpers.tasks.catalogue import find_task
from helpers.tasks.problems import LARGER, Path, Problem
from helpers.tasks.prompts import parse

Posed = str | Problem


def as_problem(posed: Posed) -> Problem:
    if not isinstance(posed, str | Problem):
        raise ValueError(
            f"Expected a prompt or a Problem, got {type(posed).__name__}. "
            "Wrap a graph as helpers.Problem(graph, start, goal)."
        )
    return parse(posed) if isinstance(posed, str) else posed


def check_problem(config: Config, posed: Posed) -> Problem:
    problem = as_problem(posed)
    for name, count in (("nodes", len(problem.children)), ("edges", len(problem.edges))):
        if count > (limit := getattr(config, name)):
            raise ValueError(
                f"Too many {name}: the graph has {count} and this model's limit is {limit}, "
                f"passed at {name[:-1]} {limit + 1} of the list. {LARGER}"
            )
    for index, edge in enumerate(problem.edges if isinstance(posed, str) else ()):
        if max(edge) >= config.nodes:
            raise ValueError(
                f"Edge {index + 1} names the unknown node {max(edge)}: this model's limit is "
                f"{config.nodes} nodes, numbered from 0. Renumber them, pass a Problem "
                "(it takes any labels), or train a larger model with the `nodes` parameter."
            )
    if fault := find_task(config.task).fault(problem):
        raise ValueError(fault)
    return problem


def check_problems(
    check: Callable[[Posed], Problem], posed: Posed | Iterable[Posed]
) -> list[Problem]:
    problems = []
    for index, one in enumerate([posed] if isinstance(posed, str | Problem) else posed):
        try:
            problems.append(check(one))
        except ValueError as error:
            raise ValueError(f"Problem {index}: {error}") from None
        if index == sampling.MAX_PROBLEMS:
            sampling.check_count(index + 1, len(problems[-1].edges))
    return problems


def check_paths(config: Config, problems: Sequence[Problem], paths: Sequence[Path]) -> None:
    if not problems or len(paths) != len(problems):
        raise ValueError("Give at least one problem, and one path for each or none at all.")
    for problem, path in zip(problems, paths, strict=True):
        longest = max(config.nodes, len(problem.children)) + 1
        fits = isinstance(path, Iterable) and 0 < len(path) <= longest
        if not fits or path[0] != problem.start or not set(path) <= problem.children.keys():
            raise ValueError(f"The path {path} must begin at the start and stay in the graph.")
