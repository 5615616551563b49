"""The explorer's picture: a view as plain data, for picture.js to draw in a browser."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from torch import Tensor

from helpers.drawing.graphs import FULLY_HELD, edge_kinds
from helpers.drawing.labels import shown_names
from helpers.drawing.layout import CORNER, FONT_SIZE, LINE_HEIGHT, lay_out
from helpers.drawing.tokens import token_label
from helpers.explorer.views import BRIEF, FEW_HEADS, PATH, View, model_name
from helpers.inputs.posed import Posed
from helpers.inputs.prompts import node_names
from helpers.models.planner import Planner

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
    place: Any = traitlets.List([0, 0, 0, None]).tag(sync=True)  # as `View.at` takes it
    busy = traitlets.Bool().tag(sync=True)

    def show(self, view: View) -> None:
        """Run the model first, so that nothing on screen changes unless all of it can."""
        drawn = scene(view)
        self._view = view
        with self.hold_sync():
            self.place = [view.layer, view.head, view.step, view.token]
            self.scene = drawn

    @property
    def view(self) -> View:
        return self._view.at(*self.place)


def standalone(planner: Planner, problem: Posed) -> str:
    """The picture as a fragment of HTML, which needs no Python and fetches nothing.

    A reader can change the layer, the head and the position, but not the problem or the model.

    >>> page = standalone(helpers.load("trees"), "0>3,3>5,0>2|5:0")
    """
    view = View(planner, planner.check(problem))
    place = json.dumps([0, 0, 0, None if view.walk.held is None else PATH])
    data = json.dumps(scene(view), separators=(",", ":"))
    data = data.replace("<", r"\u003c")  # so that no label can end the script
    name = hashlib.sha256(data.encode()).hexdigest()[:12]
    return FRAGMENT.format(style=STYLE, script=SCRIPT, name=name, scene=data, place=place)


def scene(view: View) -> Scene:
    """All that the picture needs for every layer, head and position of a view.

    Nodes are numbered in the order of `node_names`, and edges in the order of the prompt.
    """
    walk, config = view.walk, view.planner.config
    number = {node: index for index, node in enumerate(node_names(view.problem.children))}
    groups = zip(view.group_names(), view.group_names(BRIEF), walk.group_nodes, strict=True)
    said, _, truth = view.summary().rpartition("\n")
    right = view.problem.is_shortest(walk.path)
    return {
        "model": model_name(view.planner),
        "summary": said if right else f"{said}. {truth}",
        "right": right,
        "layers": config.layers,
        "heads": config.heads,
        "fewHeads": config.heads <= FEW_HEADS,
        "off": [list(part) for part in view.off],
        "graph": _graph(view),
        "tokens": list(map(token_label, walk.batch.labels())),
        "tokenGroups": walk.token_groups.tolist(),
        "groups": [{"name": a, "brief": b, "node": number.get(node)} for a, b, node in groups],
        "steps": [
            {"token": token, "node": number[node]}
            for token, node in zip(walk.steps.tolist(), walk.path, strict=False)
        ],
        "attention": _bytes(walk.attention),
        "mostRead": walk.most_read.tolist(),
        "held": _held(view),
        "comparison": _comparison(view) if view.other else None,
    }


def _graph(view: View) -> Scene:
    problem, other = view.problem, view.other or view.problem
    kinds = edge_kinds(problem, view.walk.path)
    kinds |= {edge: "changed" for edge in other.edges if edge not in problem.edges}
    kinds |= {edge: "removed" for edge in problem.edges if edge not in other.edges}
    layout = lay_out(problem, more=kinds)
    names, brief = shown_names(problem.children), shown_names(problem.children, BRIEF)
    roles = {other.goal: "other-goal", problem.start: "start", problem.goal: "goal"}
    nodes = [
        {"key": key, "name": names[node], "brief": brief[node], "role": roles.get(node)}
        | layout.boxes[node]._asdict()
        for node, key in node_names(problem.children).items()
    ]
    edges = [
        {"name": f"{names[a]}>{names[b]}", "kind": kind, **layout.routes[a, b]._asdict()}
        for (a, b), kind in kinds.items()
    ]
    sizes = {"fontSize": FONT_SIZE, "lineHeight": LINE_HEIGHT, "corner": CORNER}
    listed = len(problem.edges)  # the rest are wrong steps, and a comparison's moved edge
    return {"nodes": nodes, "edges": edges, "listed": listed, "frame": layout.frame, **sizes}


def _held(view: View) -> Scene | None:
    """A share for each layer, token and node, and the share that gets the full colour."""
    if view.walk.held is None:
        return None
    place = {node: index for index, node in enumerate(view.problem.children)}
    order = [place[node] for node in node_names(view.problem.children)]
    return {"shares": _bytes(view.walk.held[..., order]), "full": FULLY_HELD}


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
    rounded = (255 * shares.clamp(0, 1).sqrt()).round().byte()
    return base64.b64encode(rounded.numpy().tobytes()).decode()
