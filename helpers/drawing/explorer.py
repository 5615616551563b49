"""Widgets over a `View`. They use only what ipywidgets 7.7 and 8 have in common."""

import gc
import html
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import ipywidgets as w

from helpers import files
from helpers.arguments import checked
from helpers.drawing.views import View
from helpers.models.loading import load
from helpers.models.planner import Planner, Posed
from helpers.tasks.problems import Node, Problem
from helpers.tasks.sampling import ORDERS, arrange

AS_GIVEN, NOTHING = "as given", "(no change)"


@checked
def explore(planner: Planner, problem: Posed | None = None) -> "Explorer":
    """An interactive view of the model on a prompt, a Problem or a sampled graph.

    >>> explore(helpers.load("trees"), "0>3,3>5,0>2|5:0")
    An interactive explorer: run this cell to use it.
    """
    return Explorer(planner, problem)


@contextmanager
def _no_collection() -> Iterator[None]:
    """A figure's many objects can set off a full collection, which outlasts the drawing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Explorer(w.VBox):
    """Each control proposes a new view. One that cannot be drawn leaves the old one in place."""

    def __init__(self, planner: Planner, problem: Posed | None) -> None:
        self.planners = {"this model": planner} | {f"shipped {n}": load(n) for n in files.SHIPPED}
        self.seeds, self.busy = count(1), False
        narrow = {"layout": {"width": "200px"}}
        slider = partial(w.IntSlider, continuous_update=False)
        self.controls: dict[str, Any] = {
            "model": w.Dropdown(options=list(self.planners), **narrow),
            "family": w.Dropdown(**narrow),
            "order": w.Dropdown(options=[AS_GIVEN, *ORDERS], **narrow),
            "prompt": w.Textarea(continuous_update=False, rows=2, layout={"width": "95%"}),
            **{name: w.Dropdown(**narrow) for name in ("start", "goal")},
            "switch off": w.SelectMultiple(rows=3),
            **{name: slider() for name in ("layer", "head", "position")},
            **{name: w.Dropdown(**narrow) for name in ("other goal", "rewire", "to leave")},
        }
        for name, control in self.controls.items():
            control.description = name
            control.observe(lambda change, name=name: self._try(self._changed, name), "value")
        sample, save = w.Button(description="Sample a graph"), w.Button(description="Save figure")
        sample.on_click(lambda _: self._try(self._changed, "family"))
        save.on_click(lambda _: self._try(self._save))
        self.message = w.HTML()
        self.picture, self.comparison = (w.Image(layout={"max_width": "100%"}) for _ in range(2))
        c = self.controls
        rows = [
            [c["model"], c["family"], c["order"], sample, save],
            [c["prompt"]],
            [c["start"], c["goal"], c["switch off"]],
            [c["other goal"], c["rewire"], c["to leave"]],
            [c["layer"], c["head"], c["position"]],
        ]
        boxes = [w.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        super().__init__([*boxes, self.message, self.picture, self.comparison])
        # Outside any callback, so that a fault here fails a headless run.
        family = planner.task.families[0]
        self._show(
            View(planner, planner.check(problem) if problem else self._sample(planner, family))
        )
        self._sync()

    def __repr__(self) -> str:
        return "An interactive explorer: run this cell to use it."

    def _sample(self, planner: Planner, family: str) -> Problem:
        return planner.sample(family, 1, seed=next(self.seeds))[0]

    def _try(self, action: Callable[..., str | None], *args: str) -> None:
        if self.busy:
            return
        try:
            with _no_collection():
                self.message.value = html.escape(action(*args) or "")
        except Exception as error:  # ipywidgets would hide it
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            self.message.value = f'<b style="color:#D55E00">{html.escape(kind + str(error))}</b>'
            self._sync(keep=args[0] if args == ("prompt",) else "")
        else:
            self._sync()

    def _changed(self, name: str) -> str | None:
        view, value = self.view, {key: control.value for key, control in self.controls.items()}
        planner, problem = self.planners[value["model"]], view.problem
        nodes = self._nodes()
        if name in ("layer", "head", "position", "switch off"):
            off = tuple(self._parts()[part] for part in value["switch off"])
            place = {key: value[key] for key in ("layer", "head", "position")}
            self._show(replace(view, off=off, **place))
            return None
        if name in ("other goal", "rewire", "to leave"):
            edges, half = list(problem.edges), (value["rewire"], value["to leave"]).count(NOTHING)
            if not half:
                index = self._edges().index(value["rewire"])
                edges[index] = (nodes[value["to leave"]], edges[index][1])
            other = Problem(edges, problem.start, nodes.get(value["other goal"], problem.goal))
            self._show(replace(view, other=None if other == problem else other))
            return (
                "Choose both the edge to rewire and the node it is to leave." if half == 1 else None
            )
        note = None
        if name == "prompt":
            problem = planner.check(value["prompt"])
        elif name in ("start", "goal"):
            problem = Problem(problem.edges, nodes[value["start"]], nodes[value["goal"]])
        elif name == "family":
            problem = self._sample(planner, value["family"])
        elif name == "model":
            try:
                planner.check(problem)
            except ValueError as error:
                note = f"Sampled a new graph in place of {view.prompt}. {error}"
                problem = self._sample(planner, planner.task.families[0])
        if name in ("order", "family", "model") and value["order"] != AS_GIVEN:
            edges = arrange(Random(0), problem.edges, value["order"], problem.start)
            problem = Problem(edges, problem.start, problem.goal)
        kept = view if planner is view.planner else View(planner, problem)
        self._show(replace(kept, problem=problem, position=0, other=None))
        reset = {"other goal": NOTHING, "rewire": NOTHING, "to leave": NOTHING}
        self.chosen |= reset | ({"order": AS_GIVEN} if name == "prompt" else {})
        return note

    def _show(self, view: View) -> None:
        """Draw first, so that nothing on screen changes unless all of it can."""
        picture = view.figure().encode(dpi=85)
        comparison = view.comparison().encode(dpi=85) if view.other else b""
        self.view, self.picture.value, self.comparison.value = view, picture, comparison
        self.comparison.layout.display = None if view.other else "none"
        self.chosen = {name: control.value for name, control in self.controls.items()}

    def _nodes(self) -> dict[str, Node]:
        """By the text shown: `repr` where two labels would otherwise read alike."""
        nodes = sorted(self.view.problem.children, key=lambda n: (len(str(n)), str(n)))
        text = str if len({NOTHING, *map(str, nodes)}) > len(nodes) else repr
        return {text(node): node for node in nodes}

    def _edges(self) -> list[str]:
        name = {node: text for text, node in self._nodes().items()}
        return [f"{name[a]}>{name[b]}" for a, b in self.view.problem.edges]

    def _parts(self) -> dict[str, tuple[int, int | None]]:
        config = self.view.planner.config
        return {
            f"layer {layer} {'MLP' if head is None else f'head {head}'}": (layer, head)
            for layer in range(config.layers)
            for head in (*range(config.heads), None)
        }

    def _sync(self, keep: str = "") -> None:
        """Make the controls say what is drawn. A faulty prompt is kept, to be corrected."""
        view, config, nodes = self.view, self.view.planner.config, self._nodes()
        text = {node: name for name, node in nodes.items()}
        options = {
            "family": view.planner.task.families,
            **dict.fromkeys(("start", "goal"), tuple(nodes)),
            **dict.fromkeys(("other goal", "to leave"), (NOTHING, *nodes)),
            "rewire": (NOTHING, *self._edges()),
            "switch off": tuple(self._parts()),
        }
        values = self.chosen | {
            "prompt": view.prompt,
            "start": text[view.problem.start],
            "goal": text[view.problem.goal],
            "switch off": tuple(name for name, part in self._parts().items() if part in view.off),
            "layer": view.layer,
            "head": view.head,
            "position": min(view.position, view.steps - 1),
        }
        sizes = {"layer": config.layers, "head": config.heads, "position": view.steps}
        self.busy = True
        try:
            for name, control in self.controls.items():
                if name in sizes:
                    control.max = sizes[name] - 1
                elif name in options and tuple(control.options) != options[name]:
                    control.options = options[name]
                if isinstance(control, w.Dropdown) and values[name] not in control.options:
                    values[name] = control.options[0]
                if name != keep:
                    control.value = values[name]
        finally:
            self.busy = False

    def _save(self) -> str:
        folder = Path("results")
        names = (f"explorer-{number}" for number in count(1))
        name = next(n for n in names if not (folder / "figures" / f"{n}.png").exists())
        self.view.figure().save(folder, name)
        if self.view.other:
            self.view.comparison().save(folder, f"{name}-comparison")
        return f"Saved {(folder / 'figures' / name).resolve()}.png and .pdf"
