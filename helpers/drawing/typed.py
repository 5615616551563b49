"""A problem as the text of the explorer's prompt box, in the user's own labels."""

import json
import re

from helpers.drawing.labels import node_names
from helpers.tasks.problems import MAX_EDGES, Node, Problem, too_large
from helpers.tasks.prompts import parse

# The text is cut at each label in quotes, arrow or single mark. What is left are the other labels.
MARKS = re.compile(r'("(?:[^"\\]|\\.)*"|[-=\u2013\u2014]{0,2}>|[→,;|:\n])')
SAME_AS = {"→": ">", ";": ",", "\n": ","}


def quoted(name: str) -> str:
    """A label, in quotes if it could otherwise be read as something else."""
    is_plain = re.fullmatch(r'[^\s"]([^"]*[^\s"])?', name) and not MARKS.search(name)
    joins_arrow = name.endswith(("-", "=", "\u2013", "\u2014"))
    return name if is_plain and not joins_arrow else json.dumps(name, ensure_ascii=False)


def write_prompt(problem: Problem) -> str:
    """With numbered nodes, this is the model's own prompt.

    >>> write_prompt(Problem([("Paris, Texas", "Rome")], start="Paris, Texas", goal="Rome"))
    '"Paris, Texas">Rome|Rome:"Paris, Texas"'
    """
    names = {node: quoted(name) for node, name in node_names(problem.children).items()}
    edges = ",".join(f"{names[a]}>{names[b]}" for a, b in problem.edges)
    return f"{edges}|{names[problem.goal]}:{names[problem.start]}"


def read_prompt(text: str, shown: Problem) -> Problem:
    """A label that reads like a node of `shown` is that node. Any other is a number or text.

    >>> read_prompt("(1) > 2, 2 -> the end | the end:(1)", parse("0>1|1:0")).path
    ['(1)', 2, 'the end']
    """
    if len(text) > 100 * MAX_EDGES:
        raise too_large("The prompt")
    pieces = _pieces(text)
    shape = "".join(kind for kind, _, _ in pieces)
    if not re.fullmatch(r",*(L>L,+)*L>L,*\|L:L,*", shape):
        if not any(map(str.isalpha, text)):
            return parse(text)  # it takes numbered nodes in more forms
        raise _malformed(text, pieces, shape)
    known = {name: node for node, name in node_names(shown.children).items()}
    *ends, goal, start = [_node(label, known) for kind, label, _ in pieces if kind == "L"]
    return Problem(zip(ends[::2], ends[1::2], strict=True), start, goal)


def _pieces(text: str) -> list[tuple[str, str, int]]:
    """Each label or mark: its kind (L for a label), its text and where it begins."""
    pieces, at = [], 0
    for index, piece in enumerate(MARKS.split(text)):
        if index % 2 and not piece.startswith('"'):
            pieces.append((SAME_AS.get(piece, piece[-1]), piece, at))
        elif piece.strip():
            pieces.append(("L", piece.strip(), at))
        at += len(piece)
    return pieces


def _node(label: str, known: dict[str, Node]) -> Node:
    if '"' in label:
        try:
            name = json.loads(label, strict=False)
        except ValueError:
            raise ValueError(
                f'Malformed label {label}. Close its quotes, and inside them write \\" for a '
                "quote and \\\\ for a backslash."
            ) from None
        return known.get(name, name)
    return known.get(label, int(label) if re.fullmatch("[0-9]{1,9}", label) else label)


def _malformed(text: str, pieces: list[tuple[str, str, int]], shape: str) -> ValueError:
    sound = re.match(r",*(L>L,+)*(L>L(?=\|))?(\|L:L)?", shape)
    first_fault = sound.end() if sound else 0
    at = pieces[first_fault][2] if first_fault < len(pieces) else len(text)
    found = repr(text[at : at + 24]) if at < len(text) else "its end"
    return ValueError(
        f"Malformed prompt at character {at + 1}, {found}. Write edges, then |goal:start, as in "
        'home>park,park>lake|lake:home. Put "quotes" round a label that holds , ; > | or :.'
    )
