"""What is posed to a planner: read, and refused if that model cannot take it."""

from collections.abc import Iterable, Sequence, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

from helpers.inputs.arguments import choose
from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.generators import Source, check_shortest_paths, find_family
from helpers.inputs.graphs import MODEL_EDGES, Limit
from helpers.inputs.limits import require_memory
from helpers.inputs.prompts import parse
from helpers.inputs.samples import MAX_PROBLEMS, check_count, read_lengths
from helpers.interop.reference import Reference
from helpers.models.batches import Batch
from helpers.tasks.problems import Path, Problem

if TYPE_CHECKING:
    from helpers.models.planner import Planner

Posed = str | Problem
SMALLER = "Run fewer rows at a time, as `for rows, part in batch.chunks()` does."


def sized(planner: "Planner", family: Source, choices: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `sample`, with the model's own size where none is given."""
    if isinstance(family, str) and family not in planner.task.families:
        choose("family", family, planner.task.possible_families)
    family, nodes, edges = find_family(family), choices.get("nodes"), choices.get("edges")
    if nodes is None and family.name == "chains":  # as long as was asked for, if that fits
        longest = 2 * max(read_lengths(choices.get("lengths")) or [0]) + 1
        nodes = longest if planner.config.nodes < longest <= planner.largest.nodes else None
    if nodes is None:
        nodes, usual = family.largest_within(planner.config.nodes, planner.config.edges)
    else:  # the paper's density, if that fits
        fits = (
            nodes <= planner.encoder.nodes and family.edge_range(nodes)[0] <= planner.encoder.edges
        )
        limit = planner.encoder.limit if fits else planner.largest
        if nodes > limit.nodes:
            raise ValueError(f"nodes is {nodes}, and this model's limit is {limit.nodes}.")
        usual = min(family.edge_count(nodes, None), limit.edges)
    choices |= {"nodes": nodes, "edges": usual if edges is None else edges}
    choices["labels"] = choices.get("labels") or max(nodes, planner.config.nodes)
    return choices


def read_problem(planner: "Planner", posed: Posed, limit: Limit | None = None) -> Problem:
    """Read a prompt, and refuse what is past `limit`, or by default what cannot be encoded."""
    if not isinstance(posed, str | Problem):
        raise ValueError(
            f"Expected a prompt or a Problem, got {type(posed).__name__}. "
            "Wrap a graph as helpers.Problem(graph, start, goal)."
        )
    try:
        problem = (
            posed
            if isinstance(posed, Problem)
            else _read(planner, posed, limit or planner.encoder.limit)
        )
    except ValueError as error:
        raise ValueError(f"{error}{planner.prompt_advice}") from None
    check_shortest_paths(problem)
    (limit or planner.encoder).check(problem)
    if fault := planner.task.fault(problem):
        raise ValueError(fault)
    return problem


def _read(planner: "Planner", prompt: str, limit: Limit) -> Problem:
    format, longest = planner.format, 100 * max(limit.edges, MODEL_EDGES)
    if len(prompt) > longest:  # refused unread, since reading it would take seconds
        raise ValueError(
            f"The prompt has too many characters: this model's limit is {longest:,}. {limit.remedy}"
        )
    if not (problem := format.read_prompt(prompt)):
        try:
            problem = parse(prompt)
        except ValueError as error:
            if format == EDGE_LIST or not str(error).startswith("Malformed"):
                raise
            raise ValueError(f"{error} {format.advice()}") from None
    numbered = all(isinstance(node, int) for node in problem.children)
    for index, edge in enumerate(problem.edges if numbered else ()):
        if max(edge) >= limit.nodes >= len(problem.children):
            raise ValueError(
                f"Edge {index + 1} names the unknown node {max(edge)}: this model's limit is "
                f"{limit.nodes} nodes, numbered from 0. Renumber them, or pass a Problem, "
                f"which takes any labels. {limit.remedy}"
            )
    return problem


def read_problems(
    planner: "Planner", posed: Posed | Iterable[Posed], limit: Limit | None = None
) -> list[Problem]:
    """Each of several. Too many are refused before any is read."""
    posed = [posed] if isinstance(posed, str | Problem) else posed
    given = posed if isinstance(posed, Sized) else [*islice(posed, MAX_PROBLEMS + 1)]
    check_count(len(given), 0)
    found = []
    for index, one in enumerate(given):
        try:
            found.append(read_problem(planner, one, limit))
        except ValueError as error:
            raise ValueError(f"Problem {index}: {error}") from None
    return found


def check_paths(planner: "Planner", problems: Sequence[Problem], paths: Sequence[Path]) -> None:
    if not problems or len(paths) != len(problems):
        raise ValueError("Give at least one problem, and one path for each or none at all.")
    for problem, path in zip(problems, paths, strict=True):
        longest = max(planner.config.nodes, len(problem.children)) + 1
        fits = isinstance(path, Iterable) and 0 < len(path) <= longest
        if not fits or path[0] != problem.start or not set(path) <= problem.children.keys():
            raise ValueError(f"The path {path} must begin at the start and stay in the graph.")


def check_batch(planner: "Planner", batch: Batch) -> None:
    if not isinstance(batch, Batch):
        raise ValueError(f"Give a batch from `planner.encode`, not a {type(batch).__name__}.")
    if not planner.encoder.writes_like(batch.encoder):
        raise ValueError(
            "The batch was encoded for a model with other tokens or positions. Make it again "
            "with this planner: `planner.encode(batch.problems, batch.paths)`."
        )


def check_memory(planner: "Planner", batch: Batch, layers: int, what: str, more: float = 0) -> None:
    """Refuse a run that holds so many layers' activations at once, and `more` bytes."""
    config, length = planner.config, len(batch.index)
    per_token = 10 * config.width + 3 * config.d_mlp + 3 * config.heads * length
    size = 4 * len(batch) * length * per_token * layers + more
    device = Reference(planner.model).device
    require_memory(size, f"{what} on {len(batch):,} rows", SMALLER, device)
