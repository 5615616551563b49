"""A family of graphs by its name, or from a user's own generator or list of problems."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator
from random import Random

from helpers.inputs.arguments import choose
from helpers.inputs.prompts import parse
from helpers.tasks.families import FAMILIES, Family
from helpers.tasks.problems import Problem, Shape

NO_MORE = object()
# All that decides which of a problem's paths are right.
ANSWERS = ("children", "distance", "right_steps", "possible_steps", "path", "is_shortest")
# A user's own: a function of (rng) or (rng, nodes, edges) that returns or yields problems.
Generator = Callable[..., Problem | Shape | Iterator[Problem]]
Source = str | Family | Generator | Iterable[Problem]


def find_family(source: Source) -> Family:
    """A family by its name, or one that draws from a user's generator or list of problems."""
    if isinstance(source, Family):
        return source
    if isinstance(source, str):
        choose("family", source, FAMILIES)
        return FAMILIES[source]
    if callable(source):
        name = getattr(getattr(source, "func", source), "__name__", "own")
        return Family(name, _drawing_from(source), _any_edges)
    if isinstance(source, Iterator):
        return Family("own", lambda rng, nodes, edges: _as_shape(next(source, NO_MORE)), _any_edges)
    if isinstance(source, Iterable) and (shapes := [_as_shape(problem) for problem in source]):
        return Family("own", lambda rng, nodes, edges: rng.choice(shapes), _any_edges, repr(shapes))
    raise ValueError(
        f"family is {source!r}. Give a name ({', '.join(FAMILIES)}), a function from a "
        "random.Random to a Problem, or a list of problems."
    )


def _any_edges(nodes: int) -> tuple[int, int]:
    return 1, nodes * (nodes - 1)


def _size_names(generate: Generator) -> dict[str, str]:
    """Which of a generator's parameters take `nodes` and `edges`: by name, or else by place."""
    parameters = list(inspect.signature(generate).parameters.values())
    bound = getattr(generate, "keywords", {})  # by functools.partial
    others = [p for p in parameters[1:] if p.name not in bound and p.kind is not p.VAR_KEYWORD]
    names = {p.name: p.name for p in others if p.name in ("nodes", "edges")}
    unnamed = [p.name for p in others if p.default is p.empty and p.name not in names]
    left = [size for size in ("nodes", "edges") if size not in names]
    if not parameters or len(unnamed) > len(left):
        raise ValueError(
            "A generator takes (rng) or (rng, nodes, edges), and draws only from that "
            "random.Random, so that a seed fixes what it gives."
        )
    return names | dict(zip(unnamed, left, strict=False))


def _drawing_from(generate: Generator) -> Callable[..., Shape]:
    names = _size_names(generate)
    running: dict[Random, Iterator[Problem]] = {}  # a generator that yields is not started again

    def draw(rng: Random, nodes: int, edges: int) -> Shape:
        if rng in running and (problem := next(running[rng], None)) is not None:
            return _as_shape(problem)
        sizes = {"nodes": nodes, "edges": edges}
        drawn = generate(rng, **{name: sizes[size] for name, size in names.items()})
        if not isinstance(drawn, Iterator):
            return _as_shape(drawn)
        running.clear()
        running[rng] = drawn
        return _as_shape(next(drawn, NO_MORE))

    return draw


def _as_shape(drawn: object) -> Shape:
    """What a user's generator gave, checked, with its nodes numbered from 0."""
    if isinstance(drawn, str):
        drawn = parse(drawn)
    elif isinstance(drawn, tuple) and len(drawn) == 3:
        drawn = Problem(*drawn)
    if not isinstance(drawn, Problem):
        gave = "no more problems" if drawn is NO_MORE else str(drawn)[:60]
        raise ValueError(
            f"The generator gave {gave}. Have it give a Problem, or (edges, start, goal), each "
            "time that it is asked."
        )
    check_shortest_paths(drawn)
    number = {node: index for index, node in enumerate(drawn.children)}
    edges = [(number[a], number[b]) for a, b in drawn.edges]
    return edges, number[drawn.start], number[drawn.goal]


def check_shortest_paths(problem: Problem) -> None:
    """Refuse a subclass with its own idea of the right path.

    Problems are renamed, rewired and asked anew from their edges, which would drop that idea.
    """
    kind = type(problem)
    if kind is Problem:
        return
    plain = Problem.unchecked(problem.edges, problem.start, problem.goal)
    for name in ANSWERS:
        overridden = getattr(kind, name) is not getattr(Problem, name)
        assigned = name in vars(problem) and vars(problem)[name] != getattr(plain, name)
        if overridden or assigned:
            raise ValueError(
                f"{kind.__name__} has its own `{name}`, which would be ignored: planners learn, "
                "and are judged on, shortest paths alone. To teach other paths, write them as rows "
                'of tokens for `helpers.fit` (docs/other-models.md, "Your own task"). For shortest '
                "paths, give `helpers.Problem(problem.edges, problem.start, problem.goal)`."
            )


def fingerprint(family: Family, nodes: int, edges: int) -> str:
    """The name, and for a user's family a checksum, so that a changed generator is noticed."""
    if family is FAMILIES.get(family.name):
        return family.name

    def first_draws(seed: int) -> list[str]:
        rng = Random(seed)
        return [repr(family.draw(rng, nodes, edges)) for _ in range(64)]

    # Each step of training starts the generator afresh, with a seed of that step's own.
    draws = first_draws(0)
    if draws != first_draws(0) or (len(set(draws)) > 1 and draws == first_draws(1)):
        raise ValueError(
            f"family {family.name} does not depend on its seed alone, which training needs. Give "
            "a list, or a function that draws only from the `rng` that it is handed."
        )
    return f"{family.name}#{zlib.crc32(repr([draws, family.listed]).encode()):08x}"
