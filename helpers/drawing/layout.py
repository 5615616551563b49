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
from numpy.typing import ArrayLike

from helpers.drawing import labels
from helpers.inputs.prompts import node_names
from helpers.tasks.problems import Edge, Node, Problem

Point = tuple[float, float]
FONT_SIZE, LINE_HEIGHT = 11, 13
SIDE = 22  # of a node with a short label
CORNER = 7  # the radius of a node's corners
GAP = 20  # between nodes: room for an arrow
ARROW = 7  # the length of an arrowhead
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
    base = _best(frozenset(model.edges), tuple(node_names(model.children).items()))
    missing = [edge for edge in (*problem.edges, *more) if edge not in base.routes]
    if not missing:
        return base
    boxes = dict(base.boxes)
    left, top, _, height = base.frame
    for node, box in _boxes(node_names(problem.children)).items():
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
        maze = graph.to_undirected(reciprocal=True)
        if nx.is_connected(maze) and len(edges) < 2.2 * len(maze):  # on springs, a maze sprawls
            *_, end = nx.bfs_tree(maze, next(iter(maze)))
            ranked = _graphviz("dot", boxes, list(nx.bfs_edges(maze, end)))
            folded = max((_folded(ranked, rows) for rows in (2, 3, 4)), key=lambda f: f.scale)
            yield _graphviz("nop", folded.boxes, edges)
        return
    ranked = _graphviz("dot", boxes, edges)
    yield ranked
    if nx.is_branching(graph):
        for rows in (2, 3, 4):
            yield _folded(ranked, rows)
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


def _folded(tree: Layout, rows: int) -> Layout:
    """A left-to-right layout cut into rows, each turned half round from the last, like a ribbon.

    The edges that join two rows make U-turns one inside another, so that none cross.
    """
    columns = sorted({round(box.x) for box in tree.boxes.values()})
    column = {node: columns.index(round(box.x)) for node, box in tree.boxes.items()}
    per_row = -(-len(columns) // rows)
    boxes, routes, shift, top = {}, dict[Edge, Route](), np.zeros(2), 0.0
    turning: dict[Edge, np.ndarray] = {}  # the curves that the last row left unfinished
    for row, first in enumerate(range(0, len(columns), per_row)):
        side, end = (-1) ** row, first + per_row
        # The next row's first column counts too, since the edges to it begin their turn there.
        reached = [box for node, box in tree.boxes.items() if first <= column[node] <= end]
        if row:
            shift[0] -= 2 * side * (min(box.x - box.width / 2 for box in reached) - GAP / 2)
        shift[1] = top - min(side * box.y - box.height / 2 for box in reached)
        top = shift[1] + max(side * box.y + box.height / 2 for box in reached) + GAP / 2
        for node, box in tree.boxes.items():
            if first <= column[node] < end:
                boxes[node] = box._replace(x=shift[0] + side * box.x, y=shift[1] + side * box.y)
        routes |= _u_turns(turning, boxes, -side)
        turning = {}
        for (a, b), route in tree.routes.items():
            if first <= column[a] < end:
                curve, arrow = (shift + side * np.array(points) for points in route)
                routes[a, b] = Route(_points(curve), _points(arrow))
                turning |= {(a, b): curve} if column[b] >= end else {}
    return Layout({node: boxes[node] for node in tree.boxes}, routes, _frame(boxes, routes))


def _u_turns(
    curves: Mapping[Edge, np.ndarray], boxes: Mapping[Node, Box], side: int
) -> dict[Edge, Route]:
    """Each curve carried on, on the right (`side` 1) or the left, and back into its target."""
    tips = {(a, b): boxes[b].x + side * boxes[b].width / 2 for a, b in curves}
    ends = [side * x for edge, curve in curves.items() for x in (curve[-1, 0], tips[edge])]
    outer, routes = side * (max(ends, default=0) + ARROW), {}
    for edge, curve in curves.items():
        above, below = curve[-1, 1], boxes[edge[1]].y
        bulge, base = outer + side * 0.3 * (below - above), (tips[edge] + side * ARROW, below)
        out, back = [curve[-1], *[(outer, above)] * 2], [(outer, below), base, base]
        turn = [(bulge, above), (bulge, below), (outer, below)]
        routes[edge] = _route([*curve, *out, *turn, *back], (tips[edge], below))
    return routes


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
    graph.edge_attr.update(arrowsize=ARROW / 10, len=(0.6 * widest + 1.6 * GAP) / INCH)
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
    routes = {}
    for edge in drawn["edges"]:
        tip, *curve = map(_point, edge["pos"].split())  # the arrow's tip is written first
        routes[nodes[edge["tail"]], nodes[edge["head"]]] = _route(curve, tip)
    routes |= {(a, b): _kept_right(routes[a, b]) for a, b in routes if (b, a) in routes}
    return Layout(placed, routes, _frame(placed, routes))


def _point(text: str) -> Point:
    x, y = text.split(",")[-2:]
    return round(float(x), 1), round(-float(y), 1)


def _points(points: ArrayLike) -> list[Point]:
    return [(x, y) for x, y in np.asarray(points).round(1).tolist()]


def _route(curve: ArrayLike, tip: Point) -> Route:
    """A curve, with an arrowhead from its end to `tip`."""
    base = np.array(curve)[-1]
    along = np.array(tip) - base
    across = 3.2 * along[::-1] * (1, -1) / np.hypot(*along)
    return Route(_points(curve), _points([base + across, tip, base - across]))


def _kept_right(route: Route) -> Route:
    """One side of a two-way street. Graphviz would draw both on the same line."""
    along = np.subtract(route.arrow[1], route.curve[0])
    aside = LANE * along[::-1] * (-1, 1) / np.hypot(*along)
    return Route(_points(route.curve + aside), _points(route.arrow + aside))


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
