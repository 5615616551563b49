"""New goals from a user: a node or a set of nodes for each problem, which its start can reach."""

from collections.abc import Iterable, Mapping, Set
from itertools import islice
from typing import Any

from helpers.inputs.graphs import unreachable
from helpers.tasks.problems import Node, Problem, distances


def read_goals(problems: list[Problem], goals: Any, is_one: bool) -> list[list[Node]]:
    """With `is_one`, a single problem was given, and not a list of one."""
    if is_one:
        return [_read_set(problems[0], goals)]
    goals = _plain(goals)
    in_order = isinstance(goals, Iterable) and not isinstance(goals, str | Set | Mapping)
    each = list(islice(goals, len(problems) + 1)) if in_order else []
    if len(each) != len(problems):
        raise ValueError(
            f"Give a list with one goal, or one set of goals, for each of the {len(problems)} "
            "problems. For two problems, that might be `[3, {4, 5}]`."
        )
    found = []
    for index, (problem, own) in enumerate(zip(problems, each, strict=True)):
        try:
            found.append(_read_set(problem, own))
        except ValueError as error:
            raise ValueError(f"Problem {index}: {error}") from None
    return found


def _plain(value: Any) -> Any:
    """An array's or a tensor's numbers, as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_node(problem: Problem, value: Any) -> bool:
    try:
        return value in problem.children
    except TypeError:  # it cannot be hashed
        return False


def _read_set(problem: Problem, given: Any) -> list[Node]:
    """A tuple is one goal if the graph has a node of that name, as a grid does."""
    given = _plain(given)
    is_label = isinstance(given, tuple) and any(isinstance(n, tuple) for n in problem.children)
    is_label = is_label and not all(_is_node(problem, part) for part in given)
    is_single = _is_node(problem, given) or is_label or isinstance(given, str)
    goals = [given] if is_single or not isinstance(given, Iterable) else [*map(_plain, given)]
    if not goals:
        raise ValueError("The set of goals is empty. Give one node or more.")
    for goal in goals:
        if not _is_node(problem, goal):
            known = ", ".join(map(repr, islice(problem.children, 20)))
            raise ValueError(f"The goal {goal!r} is not in the graph. Choose among {known}.")
    reach = distances(problem.children, problem.start)
    if not any(goal in reach for goal in goals):
        raise unreachable(problem.edges, problem.start, goals[0])
    return [node for node in problem.children if node in goals]
