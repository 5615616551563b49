"""Where a graph's nodes and edges go, for both kinds of picture.

A maze is laid out as its grid, and any other graph by Graphviz.
Lengths are in points, for labels of size `FONT_SIZE`, and y runs downward.
"""

import json
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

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
ROOM = (440, 260)  # a usual panel
CELL = 18  # the side of a maze's cell
CROWD = 100  # with more nodes, edges are straight, since routing them would take many seconds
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
    walls: list[tuple[Point, Point]] = field(default_factory=list)  # only a maze has any

    @property
    def scale(self) -> float:
        """How far it must shrink to fit a usual panel; 1 if it need not."""
        return min(1, ROOM[0] / self.frame[2], ROOM[1] / self.frame[3])


def is_maze(problem: Problem) -> bool:
    """Whether its nodes are (row, column) pairs, and each edge joins two cells that touch."""

    def is_cell(node: Node) -> bool:
        is_pair = isinstance(node, tuple) and len(node) == 2
        return is_pair and all(isinstance(number, Integral) for number in node)

    if not all(map(is_cell, problem.children)):
        return False
    return bool(np.abs(np.diff(np.array(problem.edges, float), axis=1)).max() == 1)


def lay_out(problem: Problem, like: Problem | None = None, more: Iterable[Edge] = ()) -> Layout:
    """Places for a problem's nodes, and routes round them for its edges and for `more`.

    The start, the goal and the order of the edges make no difference. The nodes that `like` also
    has stay where they are in its own layout.

    >>> layout = lay_out(Problem([("a", "b")], start="a", goal="b"))
    >>> layout.boxes["a"].x < layout.boxes["b"].x
    True
    """
    model = like or problem
    if is_maze(model) and problem.children.keys() <= model.children.keys():
        return _grid(problem, model, more)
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


def _grid(problem: Problem, model: Problem, more: Iterable[Edge]) -> Layout:
    """A wall stands on each side of a cell that no edge crosses."""
    cells: list[Any] = list(model.children)
    boxes = {cell: Box(CELL * int(cell[1]), CELL * int(cell[0]), CELL, CELL, ()) for cell in cells}
    crossed = {*problem.edges, *((b, a) for a, b in problem.edges)}
    walls = set()
    for (row, column), (x, y, *_) in boxes.items():
        for down, right in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            if ((row, column), (row + down, column + right)) not in crossed:
                one = x + CELL / 2 * (right - abs(down)), y + CELL / 2 * (down - abs(right))
                other = x + CELL / 2 * (right + abs(down)), y + CELL / 2 * (down + abs(right))
                walls.add((one, other))
    routes = {}
    for a, b in {*problem.edges, *more}:
        (x, y), (far_x, far_y) = boxes[a][:2], boxes[b][:2]
        curve = [(x, y), (x, y), (far_x, far_y), (far_x, far_y)]
        if a in problem.children.get(b, ()):  # a two-way passage needs no arrowhead
            routes[a, b] = Route(curve, [])
        else:
            base, tip = (
                np.add((x, y), share * np.subtract(curve[-1], (x, y))) for share in (0.35, 0.75)
            )
            routes[a, b] = Route(curve, _route([base], tuple(tip)).arrow)
    (left, top), (right, bottom) = (
        np.min([*walls], (0, 1)).tolist(),
        np.max([*walls], (0, 1)).tolist(),
    )
    return Layout(boxes, routes, (left, top, right - left, bottom - top), sorted(walls))


@lru_cache(maxsize=64)
def _best(edges: frozenset[Edge], names: tuple[tuple[Node, str], ...]) -> Layout:
    """In ranks, unless the graph has a cycle, or springs let the labels be clearly larger."""
    boxes = _boxes(dict(names))
    number = {node: index for index, node in enumerate(boxes)}
    listed = sorted(edges, key=lambda edge: (number[edge[0]], number[edge[1]]))
    graph = nx.DiGraph(listed)
    if len(boxes) > CROWD or not nx.is_directed_acyclic_graph(graph):
        return _graphviz("neato", boxes, listed)
    ranked = _graphviz("dot", boxes, listed)
    if ranked.scale >= 0.85 or nx.is_branching(graph):
        return ranked
    sprung = _graphviz("neato", boxes, listed)
    return sprung if sprung.scale > 1.15 * ranked.scale else ranked


def _boxes(names: Mapping[Node, str]) -> dict[Node, Box]:
    """Each node at the size that its label needs, not yet placed."""
    short, boxes = labels.shorten(names.values(), 61), {}
    for node, name in names.items():
        lines = tuple(textwrap.wrap(short[name], 14)) or (name,)
        text = max(labels.width(line, FONT_SIZE) for line in lines)
        width = SIDE if text <= SIDE - 6 else round(text + 10)
        boxes[node] = Box(0, 0, width, SIDE + LINE_HEIGHT * (len(lines) - 1), lines)
    return boxes


def _graphviz(program: str, boxes: Mapping[Node, Box], edges: list[Edge]) -> Layout:
    """`dot` places nodes in ranks, `neato` as if on springs, and `nop` leaves them where they are.

    Graphviz sees numbers and sizes only, so that no label can be taken for its own syntax.
    """
    splines = "line" if len(boxes) > CROWD else "true"
    graph = pygraphviz.AGraph(directed=True, splines=splines, notranslate="true")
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
    place = {node: number for number, node in enumerate(nodes)}
    for number, box in enumerate(boxes.values()):
        graph.add_node(number, width=box.width / INCH, height=box.height / INCH)
        if program == "nop":
            graph.get_node(number).attr["pos"] = f"{box.x},{-box.y}"
    graph.add_edges_from((place[a], place[b]) for a, b in edges)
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
