"""Reading a problem from a prompt, as people type it."""

import re

from helpers.tasks.problems import MAX_EDGES, Problem, too_large

_ARROW = r"\s*(?:[-=\u2013\u2014]{0,2}>|[→⟶➔➜➝⇒])\s*"
_NUMBER = r"([0-9]{1,9})"
_EDGE = re.compile(rf"{_NUMBER}{_ARROW}{_NUMBER}(?![0-9])")
_GAP = re.compile(r"[\s,;\ufeff\u200b]*")
_QUERY = re.compile(rf"\|\s*{_NUMBER}\s*:\s*{_NUMBER}(?:{_ARROW}{_NUMBER})*")


def parse(text: str) -> Problem:
    """Read `edges|goal:start` as people type it. A solved path after the start is ignored."""
    if len(text) > 100 * MAX_EDGES:
        raise too_large("The prompt")

    def skip(index: int) -> int:
        return gap.end() if (gap := _GAP.match(text, index)) else index

    def malformed(expected: str) -> ValueError:
        found = repr(text[at : at + 12]) if at < len(text) else "the end of the prompt"
        line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
        return ValueError(
            f"Malformed prompt at line {line}, character {column}: expected {expected}, found "
            f"{found}. Write edges, then |goal:start, with numbered nodes, as in '0>3,3>5|5:0'."
        )

    edges, at = [], skip(0)
    while edge := _EDGE.match(text, at):
        edges.append((int(edge[1]), int(edge[2])))
        at = skip(edge.end())
    if not (query := _QUERY.match(text, at)):
        raise malformed("an edge or '|goal:start'" if edges else "an edge (there are no edges)")
    if (at := skip(query.end())) < len(text):
        raise malformed("nothing after the start and its path")
    return Problem(edges, start=int(query[2]), goal=int(query[1]))
