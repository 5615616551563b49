"""Drawings say what is true of a graph, and their labels can be read."""

import io
import itertools
import re
from random import Random

import matplotlib
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import FancyBboxPatch, Polygon
from matplotlib.text import Text
from PIL import Image

import helpers
from helpers import drawing, files
from helpers.analysis.interventions import activations
from helpers.drawing.canvas import COLOURS, SIGNED
from helpers.drawing.layout import CELL, CORNER, lay_out
from helpers.explorer.views import View

LABELS = ["Rio de Janeiro", "a very long station name", "a very long station north", "東京", "$x$"]
T = np.linspace(0, 1, 40)[:, None]
BEZIER = np.hstack([(1 - T) ** 3, 3 * T * (1 - T) ** 2, 3 * T**2 * (1 - T), T**3])


def chain(labels):
    return helpers.Problem(itertools.pairwise(labels), labels[0], labels[-1])


def gaps(points, boxes):
    """From each point to the outline of each node: negative inside it."""
    x, y, width, height = np.array([box[:4] for box in boxes]).T
    across = abs(points[:, :1] - x) - width / 2 + CORNER
    down = abs(points[:, 1:] - y) - height / 2 + CORNER
    return np.hypot(across.clip(0), down.clip(0)) - CORNER


def along(route):
    curve, arrow = map(np.array, route)
    return np.vstack([*(BEZIER @ curve[i : i + 4] for i in range(0, len(curve) - 1, 3)), arrow[1]])


def faults(layout, edges):
    nodes, boxes = list(layout.boxes), list(layout.boxes.values())
    left, top, width, height = layout.frame
    for edge in edges:
        points = along(layout.routes[edge])
        gap = gaps(points, boxes)
        source, target = map(nodes.index, edge)
        if np.delete(gap, [source, target], 1).min(initial=1) <= 0:
            yield f"{edge} runs through a third node"
        if max(abs(gap[0, source]), abs(gap[-1, target])) > 7:
            yield f"{edge} does not join its ends"
        if (points < (left, top)).any() or (points > (left + width, top + height)).any():
            yield f"{edge} leaves the frame"
    for a, b in itertools.combinations(boxes, 2):
        if abs(a.x - b.x) < (a.width + b.width) / 2 and abs(a.y - b.y) < (a.height + b.height) / 2:
            yield f"{a.lines} overlaps {b.lines}"


@pytest.mark.parametrize(
    "family, nodes, edges, seeds",
    [
        ("scc", 16, 24, 100),
        ("deep", 16, 15, 30),
        ("uniform", 16, 15, 20),
        ("scc", 41, 56, 20),
        ("dag", 41, 56, 20),
        ("twin", 41, 40, 10),
    ],
)
def test_no_edge_runs_through_a_node_even_when_one_is_moved(family, nodes, edges, seeds):
    for seed in range(1, seeds + 1):
        (problem,) = helpers.sample(family, 1, seed=seed, nodes=nodes, edges=edges)
        layout = lay_out(problem)
        assert list(faults(layout, problem.edges)) == [], seed

        new = Random(seed).choice(sorted(nx.non_edges(problem.graph)))
        other = helpers.Problem([*problem.edges, new], problem.start, problem.goal)
        compared = lay_out(other, like=problem)
        assert compared.boxes == layout.boxes
        assert list(faults(compared, [new])) == [], seed


def test_wide_nodes_are_avoided_too():
    for seed in range(10):
        (problem,) = helpers.sample("scc", 1, seed=seed)
        name = {node: f"{LABELS[node % 3]} {node}" for node in problem.children}
        graph = nx.relabel_nodes(problem.graph, name)
        named = helpers.Problem(graph, name[problem.start], name[problem.goal])
        assert list(faults(lay_out(named), named.edges)) == [], seed


def blocked_grid(side, seed=0):
    """Open cells, some with a thin wall between them, and a few passages that are one-way."""
    rng, grid = Random(seed), nx.grid_2d_graph(side, side)
    grid.remove_nodes_from(rng.sample(sorted(grid), side**2 // 5))
    grid.remove_edges_from(rng.sample(sorted(grid.edges), side**2 // 10))
    cells = sorted(max(nx.connected_components(grid), key=len))
    graph = nx.DiGraph(grid.subgraph(cells))
    graph.remove_edges_from(sorted(graph.edges)[40:200:50])
    return helpers.Problem(graph, cells[0], cells[-1])


def test_a_maze_is_a_grid_with_each_cells_colour_and_a_wall_wherever_no_edge_crosses():
    maze = blocked_grid(12)
    scale = ScalarMappable(Normalize(0, 12), "viridis")
    fig, ax = drawing.figure(size=(6, 6))
    drawing.graph(ax, maze, held={cell: cell[0] for cell in maze.children}, scale=scale)
    picture = pixels(fig)[::-1]

    def colour(row, column):
        x, y = ax.transData.transform((CELL * column, CELL * row)).astype(int)
        return picture[y, x]

    def is_wall(row, column):
        near = [colour(row + d, column + d) for d in (-0.02, 0, 0.02)]
        return any(abs(rgb - 0x44).max() < 25 for rgb in near)

    either_way = maze.graph.to_undirected()
    for row, column in itertools.product(range(11), repeat=2):
        if (row, column) not in maze.children:
            assert is_wall(row, column)
            continue
        expected = scale.to_rgba(row, bytes=True)[:3]
        np.testing.assert_allclose(colour(row + 0.3, column + 0.3), expected, atol=2)
        has_passage = either_way.has_edge((row, column), (row, column + 1))
        assert is_wall(row + 0.3, column + 0.5) != has_passage
    one_way = [(a, b) for a, b in maze.edges if not maze.graph.has_edge(b, a)]
    assert sum(isinstance(patch, Polygon) for patch in ax.patches) == len(one_way) > 0


def test_pairs_that_do_not_touch_are_no_maze():
    assert not lay_out(chain([(0, 0), (0, 1), (5, 5)])).walls
    assert lay_out(chain([(0, 0), (0, 1), (1, 2)])).walls


def test_opposite_edges_are_drawn_apart():
    routes = lay_out(helpers.Problem([(0, 1), (1, 0), (1, 2)], start=0, goal=2)).routes
    there, back = (BEZIER @ routes[edge].curve[:4] for edge in ((0, 1), (1, 0)))
    assert np.linalg.norm(there[:, None] - back, axis=2).min() > 5


def test_the_order_of_edges_and_the_goal_move_no_node():
    (problem,) = helpers.sample("scc", 1)
    other = helpers.Problem(problem.edges[::-1], problem.goal, problem.start)
    assert lay_out(other) == lay_out(problem)


def extents(fig, artists):
    renderer = FigureCanvasAgg(fig).get_renderer()
    fig.draw(renderer)
    return [artist.get_window_extent(renderer) for artist in artists]


def assert_apart(fig, texts):
    for a, b in itertools.pairwise(extents(fig, texts)):
        assert not a.overlaps(b)


@pytest.mark.filterwarnings("error")  # matplotlib warns when it draws an empty box
def test_labels_are_whole_distinct_and_inside_their_nodes():
    fig, ax = drawing.figure(size=(5, 3))
    drawing.graph(ax, chain(LABELS))
    texts = [text for text in ax.texts if isinstance(text, Text)]
    nodes = [patch for patch in ax.patches if isinstance(patch, FancyBboxPatch)]
    shown = [text.get_text().replace("\n", " ") for text in texts]
    assert shown[:3] == LABELS[:3] and shown[4] == r"\$x\$"
    assert shown[3] in ("東京", r"\u6771\u4eac")  # the second, if no font has these characters
    boxes = extents(fig, texts + nodes)
    for text, node in zip(boxes[:5], boxes[5:], strict=True):
        assert node.contains(*text.min) and node.contains(*text.max)


def test_a_long_chain_keeps_its_arrows_and_row_labels(trees):
    problem = chain(range(16))
    fig = View(trees, problem).figure()
    graph, _, tokens, _ = fig.axes
    assert_apart(fig, tokens.get_yticklabels())
    arrows = [patch for patch in graph.patches if type(patch).__name__ == "Polygon"]
    assert len(arrows) >= 15
    assert min(max(arrow.get_window_extent().size) for arrow in arrows) > 7  # pixels


def test_an_attention_grid_marks_the_parts_of_the_prompt(trees):
    batch = trees.encode(files.example("tree"))
    fig = drawing.attention_grid(
        {"layer 1": activations(trees, batch, "pattern", 1)[0, 0]}, batch, columns=1
    )
    ax = fig.axes[0]
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert labels[:15] == files.example("tree").split("|")[0].split(",")
    assert_apart(fig, ax.get_xticklabels())
    assert_apart(fig, ax.get_yticklabels())
    bars = [tuple(np.add(line.get_xdata(), 0.5)) for line in ax.lines[::2]]
    marked = dict(zip([text.get_text() for text in ax.texts], bars, strict=True))
    assert marked == {"edge list": (0, 15), "goal": (15, 16), "path": (17, 24)}


def test_an_attention_grid_refuses_another_batch(trees):
    with pytest.raises(ValueError, match="Give the batch that they were measured on"):
        drawing.attention_grid({"layer 0": np.eye(3)}, trees.encode("0>1|1:0"))


def pixels(fig):
    return np.asarray(Image.open(io.BytesIO(fig.encode(dpi=100))).convert("RGB")).astype(int)


def test_each_cell_of_a_heat_map_has_its_values_colour():
    values = np.array([[0, 0.002, 0.3], [-1, np.nan, 0.9]])
    fig, ax = drawing.figure(size=(3, 2))
    drawing.heatmap(ax, values, "abc", signed=True, numbers=False)
    picture = pixels(fig)[::-1]
    for (row, column), value in np.ndenumerate(np.nan_to_num(values)):
        x, y = ax.transData.transform((column, row)).astype(int)
        np.testing.assert_allclose(picture[y, x], SIGNED((value + 1) / 2, bytes=True)[:3], atol=2)


def test_a_plain_pdf_has_truetype_fonts_and_no_rasters(trees, tmp_path):
    pairs = helpers.analysis.pairs.line_up(trees, [("0>1,0>2|1:0", "0>1,0>2|2:0")] * 2)
    fig, settings = helpers.patch_heads(trees, pairs).figure(), dict(matplotlib.rcParams.copy())
    fig.savefig(tmp_path / "x.pdf")
    pdf = (tmp_path / "x.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf
    assert matplotlib.rcParams["pdf.fonttype"] == settings["pdf.fonttype"] == 3

    # A file of several pages embeds fonts when it is closed, so its text must be written to suit.
    with matplotlib.rc_context({"pdf.compression": 0}), PdfPages(tmp_path / "pages.pdf") as pages:
        pages.savefig(fig)
    assert b"(layer)" in re.sub(rb"\) -?[\d.]+ \(", b"", (tmp_path / "pages.pdf").read_bytes())


def test_a_figure_is_laid_out_again_after_a_change():
    fig, ax = drawing.figure(size=(3, 2))
    first, left = fig.encode(), ax.get_position().x0
    assert fig.encode() == first
    ax.set_ylabel("two\nlines")
    fig.encode()
    assert ax.get_position().x0 > left + 0.05


@pytest.mark.parametrize("points", [5, 40])
def test_lines_that_coincide_can_all_be_seen(points):
    fig, ax = drawing.figure(size=(5, 2))
    drawing.curves(ax, {name: dict.fromkeys(range(points), 1.0) for name in "abcd"})
    ax.get_legend().remove()
    picture = pixels(fig)
    for colour in COLOURS[:4]:
        near = abs(picture - 255 * np.array(matplotlib.colors.to_rgb(colour))).max(-1) < 30
        assert near.sum() > 20, colour


def test_a_key_lists_what_is_drawn():
    fig, ax = drawing.figure()
    drawing.curves(ax, {"empty": {}, "unknown": {0: np.nan}, "drawn": {0: 1}})
    assert [text.get_text() for text in ax.get_legend().texts] == ["drawn"]
    runs = {"run": ["a", "b"], "status": "done", "accuracy deep shuffled": 99, "C1": "supported"}
    table = pd.DataFrame(runs | {"accuracy scc shuffled": np.nan, "causal C1": "partly"})
    (key,) = drawing.sweep_summary(table).legends
    assert [text.get_text() for text in key.texts] == ["deep graphs", "supported", "partly"]


def test_a_saved_view_of_a_large_graph_is_legible():
    planner = helpers.load("graphs")
    (problem,) = planner.sample("dag", 1)
    name = {node: f"a very long station name, {node} north" for node in problem.children}
    graph = nx.relabel_nodes(problem.graph, name)
    view = View(planner, helpers.Problem(graph, name[problem.start], name[problem.goal]))
    fig = view.figure()
    graph, overview, *_ = fig.axes
    assert_apart(fig, [text for text in overview.texts if text.get_text()])
    assert min(text.get_fontsize() for text in graph.texts) > 7
    shares, groups = view.walk.shares[:, :, 0, :-1].max(-1)
    groups = groups[shares >= 0.01].unique()
    assert 1 < len({text.get_text() for text in overview.texts} - {""}) == len(groups)
