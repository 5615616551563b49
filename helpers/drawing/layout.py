"""Where a graph's nodes and edges go. Graphviz decides, and both kinds of picture draw the result.

Lengths are in points, for labels of size `FONT_SIZE`, and y runs downward.
"""

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import networkx as nx
import numpy as np
import pygraphviz

from helpers.drawing import labels
from helpers.tasks.problems import Edge, Node, Problem

Point = tuple[float, float]
FONT_SIZE, LINE_HEIGHT = 11, 13
SIDE = 22  # of a node with a short label
CORNER = 7  # the radius of a node's corners
GAP = 20  # between nodes: room for an arrow
LANE = 3.5  # how far aside an edge moves, if another runs the opposite way
MARGIN = 12  # around the graph: room for attention, and for an edge that goes round the outside
ROOM = (440, 260)  # a usual panel, which a long graph is folded to fit
INCH = 72


class Box(NamedTuple):
    """A node: its centre, its size and the lines of its label."""

    x: float
    y: float
    width: float
    height: float
    lines: tuple[str, ...]


class Route(NamedTuple):
    """An edge: cubic Bézier curves, end to end, and the three corners of its arrowhead."""

    curve: list[Point]
    arrow: list[Point]


@dataclass(frozen=True)
class Layout:
    boxes: dict[Node, Box]
    routes: dict[Edge, Route]
    frame: tuple[float, float, float, float]  # left, top, width and height

    @property
    def scale(self) -> float:
        """How far it must shrink to fit a usual panel; 1 if it need not."""
        return min(1, ROOM[0] / self.frame[2], ROOM[1] / self.frame[3])


def lay_out(problem: Problem, like: Problem | None = None, more: Iterable[Edge] = ()) -> Layout:
    """Places for a problem's nodes, and routes round them for its edges and for `more`.

    The start, the goal and the order of the edges make no difference. The nodes that `like` also
    has stay where they are in its own layout.

    >>> layout = lay_out(Problem([("a", "b")], start="a", goal="b"))
    >>> layout.boxes["a"].x < layout.boxes["b"].x
    True
    """
    model = like or problem
    # The names are part of the key, since 1, 1.0 and True are equal and read differently.
    base = _best(frozenset(model.edges), tuple(labels.node_names(model.children).items()))
    missing = [edge for edge in (*problem.edges, *more) if edge not in base.routes]
    if not missing:
        return base
    boxes = dict(base.boxes)
    left, top, _, height = base.frame
    for node, box in _boxes(labels.node_names(problem.children)).items():
        if node not in boxes:  # it goes in a row underneath
            boxes[node] = box._replace(x=left + box.width / 2, y=top + height + box.height / 2)
            left += box.width + GAP
    beside = [(b, a) for a, b in missing if (b, a) in base.routes]  # for the new edge to avoid
    routed = _graphviz("nop", boxes, missing + beside)
    frame = base.frame if len(boxes) == len(base.boxes) else _frame(boxes, base.routes)
    return Layout(boxes, routed.routes | base.routes, frame)


@lru_cache(maxsize=64)
def _best(edges: frozenset[Edge], names: tuple[tuple[Node, str], ...]) -> Layout:
    """The first candidate, unless a later one lets the labels be clearly larger."""
    boxes = _boxes(dict(names))
    number = {node: index for index, node in enumerate(boxes)}
    candidates = _candidates(boxes, sorted(edges, key=lambda e: (number[e[0]], number[e[1]])))
    best = next(candidates)
    while best.scale < 0.85 and (other := next(candidates, None)):
        if other.scale > 1.15 * best.scale:
            best = other
    return best


def _candidates(boxes: dict[Node, Box], edges: list[Edge]) -> Iterator[Layout]:
    graph = nx.DiGraph(edges)
    if not nx.is_directed_acyclic_graph(graph):
        yield _graphviz("neato", boxes, edges)
        return
    ranked = _graphviz("dot", boxes, edges)
    yield ranked
    if nx.is_branching(graph):
        for rows in (2, 3, 4):
            yield _graphviz("nop", _folded(ranked.boxes, rows), edges)
    else:
        yield _graphviz("neato", boxes, edges)


def _boxes(names: Mapping[Node, str]) -> dict[Node, Box]:
    """Each node at the size that its label needs, not yet placed."""
    short, boxes = labels.shorten(names.values(), 61), {}
    for node, name in names.items():
        lines = tuple(textwrap.wrap(short[name], 14)) or (name,)
        text = max(labels.width(line, FONT_SIZE) for line in lines)
        width = SIDE if text <= SIDE - 6 else round(text + 10)
        boxes[node] = Box(0, 0, width, SIDE + LINE_HEIGHT * (len(lines) - 1), lines)
    return boxes


def _folded(boxes: Mapping[Node, Box], rows: int) -> dict[Node, Box]:
    """A left-to-right layout cut into rows, which run right and left in turn."""
    columns = sorted({round(box.x) for box in boxes.values()})
    per_row = -(-len(columns) // rows)
    pitch = max(box.width for box in boxes.values()) + GAP
    folded, top = {}, 0.0
    for row, first in enumerate(range(0, len(columns), per_row)):
        own = columns[first : first + per_row]
        turn = -1 if row % 2 else 1
        part = {node: box for node, box in boxes.items() if round(box.x) in own}
        shift = top - min(turn * box.y - box.height / 2 for box in part.values())
        for node, box in part.items():
            column = own.index(round(box.x))
            # A row that runs back begins a little further out, so that its edges clear the last.
            x = column if turn > 0 else per_row - 1 - column + 0.5
            folded[node] = box._replace(x=x * pitch, y=turn * box.y + shift)
        top = max(box.y + box.height / 2 for box in folded.values()) + GAP
    return {node: folded[node] for node in boxes}


def _graphviz(program: str, boxes: Mapping[Node, Box], edges: list[Edge]) -> Layout:
    """`dot` places nodes in ranks, `neato` as if on springs, and `nop` leaves them where they are.

    Graphviz sees numbers and sizes only, so that no label can be taken for its own syntax.
    """
    graph = pygraphviz.AGraph(directed=True, splines="true", notranslate="true")
    graph.graph_attr.update(esep=f"+{LANE + 0.5}")  # between an edge and the nodes that it passes
    graph.graph_attr.update(rankdir="LR" if program == "dot" else "TB", overlap="true")
    graph.graph_attr.update(ranksep=GAP / INCH, nodesep=0.5 * GAP / INCH)
    if program == "neato":
        graph.graph_attr.update(overlap="vpsc", sep=f"+{0.4 * GAP}")
    # Routing round circles would take several times as long as round boxes.
    graph.node_attr.update(label="", shape="box", fixedsize="true")
    widest = max(box.width for box in boxes.values())
    graph.edge_attr.update(arrowsize=0.7, len=(0.6 * widest + 1.6 * GAP) / INCH)
    nodes = list(boxes)
    for number, box in enumerate(boxes.values()):
        graph.add_node(number, width=box.width / INCH, height=box.height / INCH)
        if program == "nop":
            graph.get_node(number).attr["pos"] = f"{box.x},{-box.y}"
    graph.add_edges_from((nodes.index(a), nodes.index(b)) for a, b in edges)
    drawn = json.loads(graph.draw(format="json0", prog=program))
    graph.close()

    placed = {}
    for node, item in zip(nodes, drawn["objects"], strict=True):
        x, y = _point(item["pos"])
        placed[node] = boxes[node]._replace(x=x, y=y)
    routes = {(nodes[e["tail"]], nodes[e["head"]]): _route(e["pos"]) for e in drawn["edges"]}
    routes |= {(a, b): _kept_right(routes[a, b]) for a, b in routes if (b, a) in routes}
    return Layout(placed, routes, _frame(placed, routes))


def _point(text: str) -> Point:
    x, y = text.split(",")[-2:]
    return round(float(x), 1), round(-float(y), 1)


def _route(text: str) -> Route:
    """Graphviz writes the tip of the arrow first, and then the curve up to the arrow's base."""
    tip, *curve = map(_point, text.split())
    base = np.array(curve[-1])
    along = np.array(tip) - base
    across = 3.2 * along[::-1] * (1, -1) / np.hypot(*along)
    corners = np.round([base + across, tip, base - across], 1).tolist()
    return Route(curve, [(x, y) for x, y in corners])


def _kept_right(route: Route) -> Route:
    """One side of a two-way street. Graphviz would draw both on the same line."""
    along = np.subtract(route.arrow[1], route.curve[0])
    aside = LANE * along[::-1] * (-1, 1) / np.hypot(*along)
    curve, arrow = (np.round(points + aside, 1).tolist() for points in route)
    return Route([(x, y) for x, y in curve], [(x, y) for x, y in arrow])


def _frame(
    boxes: Mapping[Node, Box], routes: Mapping[Edge, Route]
) -> tuple[float, float, float, float]:
    points = [point for route in routes.values() for point in route.curve]
    for x, y, width, height, _ in boxes.values():
        points += [(x - width / 2, y - height / 2), (x + width / 2, y + height / 2)]
    low, high = np.min(points, 0) - MARGIN, np.max(points, 0) + MARGIN
    size = np.maximum(high - low, (0.7 * ROOM[0], 0.55 * ROOM[1]))  # a small graph is not blown up
    (left, top), (width, height) = ((low + high - size) / 2).tolist(), size.tolist()
    return left, top, width, height
