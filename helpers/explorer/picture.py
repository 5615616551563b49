"""The explorer's picture: a view as plain data, for picture.js to draw in a browser."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import anywidget
import torch
import traitlets
from torch import Tensor

from helpers.drawing.graphs import edge_kinds
from helpers.drawing.labels import shown_names
from helpers.drawing.layout import CORNER, FONT_SIZE, LINE_HEIGHT, lay_out
from helpers.drawing.tokens import token_label
from helpers.explorer.one_problem import study
from helpers.explorer.views import BRIEF, FEW_HEADS, PATH, View, model_name, read
from helpers.inputs.posed import Posed
from helpers.inputs.prompts import node_names
from helpers.models.planner import Planner
from helpers.tasks.problems import Node

SCRIPT = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
STYLE = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
Scene = dict[str, Any]

FRAGMENT = """<style>{style}</style>
<div data-picture="{name}"><noscript>This picture needs JavaScript.</noscript></div>
<script type="module">
{script}
for (const element of document.querySelectorAll('[data-picture="{name}"]')) {{
  new Picture(element).show({scene}, {place});
}}
</script>
"""


class LivePicture(anywidget.AnyWidget):
    """The picture in a notebook. It sends a message for each click that needs the model."""

    _esm, _css = SCRIPT, STYLE
    scene: Any = traitlets.Dict().tag(sync=True)
    place: Any = traitlets.List([0, 0, 0, None, None]).tag(sync=True)  # as `View.at` takes it
    busy = traitlets.Bool().tag(sync=True)

    def show(self, view: View, wait: bool = False) -> None:
        """Run the model first, so that nothing on screen changes unless all of it can."""
        drawn = scene(view, wait)
        self._view = view
        with self.hold_sync():
            self.place = [view.layer, view.head, view.step, view.token, view.variable]
            self.scene = drawn

    @property
    def view(self) -> View:
        return self._view.at(*self.place)


def standalone(planner: Planner, problem: Posed, knows: bool = False) -> str:
    """The picture as a fragment of HTML, which needs no Python and fetches nothing.

    A reader can change the layer, the head and the position, but not the problem or the model.
    With `knows`, it opens on what a token knows, for which the model's channels must be found.

    >>> page = standalone(helpers.load("trees"), "0>3,3>5,0>2|5:0")
    """
    view = View(planner, read(planner, problem))
    knows = knows or bool(view.trace)
    drawn = scene(view, wait=knows) | ({} if knows else {"knowledge": None})
    place = json.dumps([0, 0, 0, PATH if knows else None])
    data = json.dumps(drawn, separators=(",", ":"))
    data = data.replace("<", r"\u003c")  # so that no label can end the script
    name = hashlib.sha256(data.encode()).hexdigest()[:12]
    return FRAGMENT.format(style=STYLE, script=SCRIPT, name=name, scene=data, place=place)


def scene(view: View, wait: bool = False) -> Scene:
    """All that the picture needs for every layer, head and position of a view.

    Nodes are numbered in the order of `node_names`, and edges in the order of the prompt. Unless
    told to `wait`, it leaves out what tokens know if the channels are still to be found.
    """
    walk, problem = view.walk, view.problem
    layers, heads = walk.attention.shape[:2]
    number = {node: index for index, node in enumerate(node_names(problem.children))}
    groups = zip(view.group_names(), view.group_names(BRIEF), walk.group_nodes, strict=True)
    said, _, truth = view.summary().rpartition("\n")
    right = view.judged.is_shortest(walk.path)
    return {
        "model": model_name(view.planner),
        "summary": said if right else f"{said}. {truth}",
        "right": right,
        "layers": layers,
        "settled": len(view.trace.held) - 1 if view.trace else layers - 1,  # Play skips the rest
        "heads": heads,
        "fewHeads": heads <= FEW_HEADS,
        "off": [list(part) for part in view.off],
        "goals": [number[node] for node in view.aim or [problem.goal]],
        "graph": _graph(view, number),
        "tokens": list(map(token_label, walk.batch.labels())) if walk.batch else [],
        "tokenGroups": walk.token_groups.tolist(),
        "groups": [{"name": a, "brief": b, "node": number.get(node)} for a, b, node in groups],
        "steps": [_step(view, step, number) for step in range(len(walk.walked))],
        "attention": _bytes(walk.attention),
        "knowledge": _knowledge(view, number) if wait or view.is_ready else None,
        "program": study("program_lines")(view.planner, layers),
        "comparison": _comparison(view) if view.other else None,
    }


def _step(view: View, step: int, number: dict[Node, int]) -> Scene:
    walk, problem, node = view.walk, view.judged, view.walk.walked[step]
    right = problem.right_steps(node) if node in problem.distance else []
    return {
        "token": walk.steps[step] if walk.steps else None,
        "node": number[node],
        "children": [number[child] for child in problem.children[node]],
        "right": [number[child] for child in right],
        "leads": _bytes(walk.leads[step]),
    }


def _graph(view: View, number: dict[Node, int]) -> Scene:
    problem, other = view.problem, view.other or view.problem
    kinds = edge_kinds(view.judged, view.walk.path)
    kinds |= dict.fromkeys({*other.edges} - {*problem.edges}, "changed")
    kinds |= dict.fromkeys({*problem.edges} - {*other.edges}, "removed")
    layout = lay_out(problem, more=kinds)
    names, brief = shown_names(problem.children), shown_names(problem.children, BRIEF)
    roles = {other.goal: "other-goal", problem.start: "start", problem.goal: "goal"}
    roles |= dict.fromkeys(view.aim, "aim")
    nodes = [
        {"key": key, "name": names[node], "brief": brief[node], "role": roles.get(node)}
        | layout.boxes[node]._asdict()
        for node, key in node_names(problem.children).items()
    ]
    edges = [
        {"name": f"{names[a]}>{names[b]}", "ends": [number[a], number[b]], "kind": kind}
        | layout.routes[a, b]._asdict()
        for (a, b), kind in kinds.items()
    ]
    drawn = {"nodes": nodes, "edges": edges, "walls": layout.walls, "frame": layout.frame}
    drawn["listed"] = len(problem.edges)  # the rest are wrong steps, and a comparison's moved edge
    return drawn | {"fontSize": FONT_SIZE, "lineHeight": LINE_HEIGHT, "corner": CORNER}


def _knowledge(view: View, number: dict[Node, int]) -> Scene:
    """Each variable's values by token and node, as signed bytes that count in its `unit`."""
    try:
        variables = view.variables
    except ValueError as error:  # the attention can still be shown
        return {"variables": [], "fault": f"This model's channels were not found. {error}"}
    order = torch.tensor([number[node] for node in view.problem.children]).argsort()
    listed = []
    for variable in variables:
        unit = max(float(variable.values.abs().max()), variable.full) / 127
        levels = (variable.values[:, order] / unit).round().char()
        listed.append(variable._asdict() | {"values": _base64(levels), "unit": unit})
    explained = [] if view.trace else study("found")(view.planner, view.problem).explained.tolist()
    shares = [round(share, 2) if share > 0 else 0 for share in explained]
    return {"variables": listed, "onEdges": not view.trace, "explained": shares}


def _comparison(view: View) -> Scene:
    patch, both, difference, paths = view.compared
    return {
        "summary": view.other_summary(),
        "right": patch.corrupted.is_shortest(paths[1]),
        "tokens": list(map(token_label, patch.labels)),
        "columns": [slot._asdict() for slot in view.compared_slots()],
        "edges": both.edge_index[0].tolist(),
        "fork": shown_names(view.problem.children)[patch.path[-1]],
        "effect": patch.effect.double().round(decimals=2).tolist(),
        "gained": _bytes(difference),
        "lost": _bytes(-difference),
    }


def _bytes(shares: Tensor) -> str:
    """A byte for each share from 0 to 1. Its square root is kept, so that small ones add up."""
    return _base64((255 * shares.clamp(0, 1).sqrt()).round().byte())


def _base64(levels: Tensor) -> str:
    return base64.b64encode(levels.numpy().tobytes()).decode()
