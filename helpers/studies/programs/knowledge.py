"""What the explorer asks of this study: the variables that tokens hold, and a model's program."""

import re
import textwrap
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from helpers import files
from helpers.analysis.sites import Edit
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.studies.programs import stored, subjects
from helpers.studies.programs.channels import Channels, Part, channels
from helpers.studies.programs.program import Program
from helpers.studies.search import explanation
from helpers.tasks.problems import Problem

KEPT = 8  # sets of channels, each of which keeps its model alive
Key = tuple[Planner, str, tuple[str, ...] | None]  # the model, its weights and its nouns
_found: dict[Key, Channels] = {}


class Variable(NamedTuple):
    name: str  # the program's name for it, or else its writer's
    part: Part
    values: Float[Tensor, "token node"]  # with nodes in the order of `problem.children`


@lru_cache(maxsize=KEPT)
def usual_nouns(planner: Planner) -> list[str]:
    """Those that `channels` knows by default, for a model that reads words."""
    ids = subjects.read_subject(planner, None, None).labels[:, 0].tolist()
    return [planner.encoder.decode([token]).strip() for token in ids]


def _key(planner: Planner, problem: Problem) -> Key:
    nouns = None
    if planner.encoder.reads_words and not problem.children.keys() <= {*usual_nouns(planner)}:
        own = sorted(map(str, problem.children))
        spare = [noun for noun in usual_nouns(planner) if noun not in own]
        nouns = (*own, *spare[: max(0, len(usual_nouns(planner)) - len(own))])
    return planner, planner.checksum(), nouns


def is_found(planner: Planner, problem: Problem) -> bool:
    return _key(planner, problem) in _found


def found(planner: Planner, problem: Problem) -> Channels:
    """Channels that know this problem's nodes. They are found again if the weights change."""
    key = _key(planner, problem)
    if key not in _found:
        _found[key] = channels(planner, labels=key[2])
        if len(_found) > KEPT:
            del _found[next(iter(_found))]
    return _found[key]


@torch.no_grad()
def variables(planner: Planner, batch: Batch, edits: Sequence[Edit]) -> list[Variable]:
    """What each head and MLP writes, on a batch of one row."""
    (problem,) = batch.problems
    known, program = found(planner, problem), _program(planner)
    label = known.label_of(problem)
    columns = [label[node] for node in problem.children]
    names: dict[tuple[int, int | None], list[str]] = {}
    if program:
        for name, place in zip(program.variables, program.machine.written_by(), strict=True):
            names.setdefault(place, []).append(name)
    listed = []
    _embedding, *written = zip(known.writers, known.written(batch, edits), strict=True)
    for writer, values in written:
        for part, own in zip(writer.parts, values[0].unbind(1), strict=True):
            # A program has a variable for each that a head writes. Its gates are not an MLP's own.
            unused = [] if part.head is None else names.get((part.layer, part.head), [])
            listed.append(Variable(unused.pop(0) if unused else part.name, part, own[:, columns]))
    return listed


_stored = cache(stored.load)


@cache
def _fitted_to(name: str) -> tuple[object, str]:
    """The sizes and the weights of a stored program's model."""
    record = files.read_record(stored.FOLDER / f"{name}.json")
    return record["config"], record["fitted_to"]


def _program(planner: Planner) -> Program | None:
    for name in stored.SHIPPED:
        config, weights = _fitted_to(name)
        if config == planner.config.stored() and weights == planner.checksum():
            return _stored(name)
    return None


def _is_the_graphs_model(planner: Planner) -> bool:
    """Its program was written for its tied weights, and so holds at every size."""
    return planner.path == files.checkpoint_path("graphs") and not planner.is_edited


def state_names(planner: Planner, names: Sequence[str]) -> list[str]:
    """The variables of a trace, as the model's program calls them."""
    known = {f"mark {explanation.REACHED}": "reached"} if _is_the_graphs_model(planner) else {}
    return [known.get(name, name) for name in names]


def program_lines(planner: Planner, layers: int) -> list[str] | None:
    """For each layer, the lines of the stored program that is of these very weights."""
    if _is_the_graphs_model(planner):
        blocks = re.split(r"(?m)^(?= *# )", explanation.SOURCE)[1:]
        own = [re.split(r"(?m)^ *(?:while True|def )", block)[0] for block in blocks]
        first, loop, last = map(textwrap.dedent, own)
        return [first, *[loop] * (layers - 2), last]
    if not (program := _program(planner)):
        return None
    lines = [""] * layers
    for block in re.split(r"(?m)^(?= *# Layer \d)", program.source)[1:]:
        lines[int(re.findall(r"\d+", block)[0])] += textwrap.dedent(block)
    return lines
