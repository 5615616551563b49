"""A problem as a line of text, `edges|goal:start`, whose nodes are numbers or words."""

import json
import re
from collections import Counter
from collections.abc import Iterable

from helpers.inputs.graphs import MAX_EDGES
from helpers.tasks.problems import Node, Problem

MAX_CHARACTERS = 25 * MAX_EDGES

# Sets of characters. The marks include the full-width ones of East Asian keyboards.
_BLANK = r"\s\ufeff\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069"  # spaces, seen or unseen
_SHAFT = r"\-=~\u2010-\u2015\u2212"
_LEFT, _RIGHT = "<＜←⟵⇐↔⟷⇔", ">＞→⟶➔➜➝⇒↔⟷⇔"
_COMMA, _BAR, _COLON = ",;，；、", "|｜", ":："
_MARKS = rf'{_LEFT}{_RIGHT}{_COMMA}{_BAR}{_COLON}"“\t\r\n\u2190-\u21ff\u2794-\u27bf\u27f0-\u27ff'

_SPACE = rf"[{_BLANK}]*+"
_LINE = rf"[{_BLANK}{_SHAFT}]*+"
_ARROW = rf"{_LINE}(?:(?:[{_LEFT}]{_LINE})?[{_RIGHT}]|[{_LEFT}][{_SHAFT}]*+){_SPACE}"
_NUMBER = r"\d{1,9}"
QUOTED = r'"(?:[^"\\]|\\.)*+"|“[^”]*”'
_BARE = rf"(?![{_SHAFT}]\D|[{_BLANK}])[^{_MARKS}]*[^{_MARKS}{_BLANK}{_SHAFT}]"
_LABEL = rf"(?>{QUOTED}|{_BARE})"
# A word may hold spaces, so only between numbers is a space enough to end an edge.
_TARGET = rf"{_NUMBER}(?=[{_BLANK}]++{_NUMBER}{_ARROW})|{_LABEL}"
_EDGE = re.compile(rf"(?P<a>{_LABEL})(?P<arrow>{_ARROW})(?P<b>{_TARGET})")
_GAP = re.compile(rf"[{_BLANK}{_COMMA}]*")
_QUERY = re.compile(
    rf"[{_BAR}]{_SPACE}(?P<goal>{_LABEL}){_SPACE}[{_COLON}]{_SPACE}(?P<start>{_LABEL})"
    rf"(?:{_ARROW}{_LABEL})*"
)
ADVICE = (
    "Write edges, then |goal:start, as in '0>3,3>5|5:0' or 'home>park|park:home', with "
    '"quotes" round a label that holds , ; < > | or :. Or give a helpers.Problem.'
)


def parse(text: str, known: Iterable[Node] = ()) -> Problem:
    """Read a prompt as people type it. A solved path after the start is ignored.

    A label that reads like one of the `known` nodes is that node. Any other is a number or text.

    >>> parse("1 -> 2; 2 <-> the end | the end:1").edges
    ((1, 2), (2, 'the end'), ('the end', 2))
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The prompt has too many characters: the limit is {MAX_CHARACTERS:,}, and no model "
            f"takes over {MAX_EDGES:,} edges. Give a smaller graph, or shorter labels."
        )
    listed, query = _split(text)
    nodes = {name: node for node, name in node_names(known).items()}
    _check_slip(text, listed, query, nodes)
    edges = []
    for edge in listed:
        a, b, arrow = read_label(edge["a"], nodes), read_label(edge["b"], nodes), set(edge["arrow"])
        edges += [ends for ends, heads in (((a, b), _RIGHT), ((b, a), _LEFT)) if arrow & {*heads}]
    return Problem(edges, read_label(query["start"], nodes), read_label(query["goal"], nodes))


def _split(text: str) -> tuple[list[re.Match[str]], re.Match[str]]:
    """The edges and the query, each as it stands in the text."""

    def skip(index: int) -> int:
        return gap.end() if (gap := _GAP.match(text, index)) else index

    listed, at = [], skip(0)
    while edge := _EDGE.match(text, at):
        listed.append(edge)
        at = skip(edge.end())
        if at == edge.end():  # with no separator, only the query can follow
            break
    if not listed:
        raise _malformed(text, at, "expected an edge (there are no edges)")
    if at == len(text):
        raise _malformed(text, at, "the goal and the start are missing: expected '|goal:start'")
    if not (query := _QUERY.match(text, at)):
        raise _malformed(text, at, "expected an edge or '|goal:start'")
    if (at := skip(query.end())) < len(text):
        raise _malformed(text, at, "expected nothing after the start and its path")
    return listed, query


def _check_slip(
    text: str, listed: list[re.Match[str]], query: re.Match[str], nodes: dict[str, Node]
) -> None:
    labels = [(label, edge) for edge in listed for label in edge.group("a", "b")]
    labels += [(label, query) for label in query.group("goal", "start")]
    parts = dict(labels)
    if (label := slip(label for label, _ in labels)) and label not in nodes:
        fault = f"only {label!r} is no number. If meant, quote it"
        raise _malformed(text, parts[label].start(), fault)


def slip(labels: Iterable[str]) -> str | None:
    """Among numbers, one `l` or `2o` is a slip of the finger, and would cut the graph in two."""
    others = [label for label in labels if not re.fullmatch(_NUMBER, label)]
    if len(others) == 1 and not re.search(rf"{QUOTED}|[^\W\d]{{2}}", others[0]):
        return others[0]
    return None


def is_label(text: str) -> bool:
    return bool(re.fullmatch(_LABEL, text))


def read_label(label: str, nodes: dict[str, Node]) -> Node:
    if not re.fullmatch(QUOTED, label):
        return nodes.get(label, int(label) if re.fullmatch(_NUMBER, label) else label)
    try:
        name = json.loads(label, strict=False) if label[0] == '"' else label[1:-1]
    except ValueError:
        raise ValueError(f"Malformed label {label}. Write \\\\ for a backslash.") from None
    return nodes.get(name, name)


def _malformed(text: str, at: int, fault: str) -> ValueError:
    found = repr(text[at : at + 24]) if at < len(text) else "the end of the prompt"
    line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
    if '"' in re.sub(QUOTED, "", text):
        fault = "a label is left open. Close its quotes"
    place = f"line {line}, character {column}"
    return ValueError(f"Malformed prompt at {place}, {found}: {fault}. {ADVICE}")


def write(problem: Problem) -> str:
    """The prompt from which `parse`, if it knows the nodes, gives the problem back.

    >>> write(Problem([("Paris, Texas", "Rome")], start="Paris, Texas", goal="Rome"))
    '"Paris, Texas">Rome|Rome:"Paris, Texas"'
    """
    names = {node: quoted(name) for node, name in node_names(problem.children).items()}
    edges = ",".join(f"{names[a]}>{names[b]}" for a, b in problem.edges)
    return f"{edges}|{names[problem.goal]}:{names[problem.start]}"


def quoted(name: str) -> str:
    """A label, in quotes if it could otherwise be read as something else."""
    return name if re.fullmatch(_BARE, name) else json.dumps(name, ensure_ascii=False)


def node_names(nodes: Iterable[Node]) -> dict[Node, str]:
    """Each node's label as text, in quotes only where two would otherwise read alike.

    >>> list(node_names([1, "1", "one"]).values())
    ['1', "'1'", 'one']
    """
    nodes = sorted(nodes, key=lambda node: (len(str(node)), str(node), type(node).__name__))
    uses = Counter(map(str, nodes))
    return {node: repr(node) if uses[str(node)] > 1 else str(node) for node in nodes}
