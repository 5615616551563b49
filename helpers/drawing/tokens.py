"""A prompt's tokens as the labels of an axis, on which all the tokens of an edge share one."""

from itertools import groupby
from typing import NamedTuple

from helpers.drawing.labels import isolated, shown_names, width
from helpers.models.batches import Batch

READ = "key: the token read (an edge's tokens share a label)"
FONT_SIZE = 8


class Slot(NamedTuple):
    """What gets one label of a heat map. Every slot is as wide, however many cells it holds."""

    label: str
    cells: int = 1
    region: str = ""  # of a prompt: the edge list, the goal or the path


def slots(batch: Batch) -> list[Slot]:
    """Of the batch's first row."""
    problem, edges = batch.problems[0], batch.edge_index[0].tolist()
    labels, names = batch.labels(), shown_names(problem.children, 25)
    goal, path = batch.part("goal")[0], batch.path[0]
    found = []
    for edge, tokens in groupby(range(len(labels)), edges.__getitem__):
        if edge >= 0:
            label = ">".join(names[node] for node in problem.edges[edge])
            found.append(Slot(label, len(list(tokens)), "edge list"))
            continue
        for token in tokens:
            region = "goal" if goal[token] else "path" if path[token] else ""
            found.append(Slot(token_label(labels[token]), 1, region))
    return found


def token_label(text: str) -> str:
    """A token, or a pair's two as `clean / corrupted`, to be read from left to right."""
    return " / ".join(map(isolated, text.replace("\n", "↵").split(" / ")))


def inches(axis: list[Slot]) -> tuple[float, float]:
    """The length at which no two of an axis's labels touch, and the room that they need by it."""
    longest = max(width(slot.label[:60], FONT_SIZE) for slot in axis)
    return 1.35 * FONT_SIZE * len(axis) / 72, longest / 72
