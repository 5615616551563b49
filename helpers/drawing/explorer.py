"""The explorer: controls over a live picture. It uses what ipywidgets 7.7 and 8 have in common."""

import html
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import ipywidgets as w

from helpers import files
from helpers.arguments import checked
from helpers.drawing import choices
from helpers.drawing.canvas import RED
from helpers.drawing.labels import node_names
from helpers.drawing.picture import LivePicture
from helpers.drawing.readings import Part, part_name
from helpers.drawing.typed import quoted, read_prompt, write_prompt
from helpers.drawing.views import View
from helpers.models.loading import load
from helpers.models.planner import Planner, Posed
from helpers.tasks.problems import Edge, Node, Problem
from helpers.tasks.sampling import ORDERS, arrange

AS_GIVEN, OWN_MODEL = "as given", "this model"
NOTHING = ""  # the value of a list in which nothing is chosen; no label is blank
PLACE = ("layer", "head", "position")
LISTS = {  # each list's name in `controls`, its words on screen, and its width in pixels
    "model": ("Model", 180),
    "family": ("Kind of graph", 175),
    "order": ("Edge order", 170),
    "start": ("Start", 130),
    "goal": ("Goal", 130),
    "other goal": ("Compare with another goal", 260),
    "rewire": ("or with the edge", 195),
    "to leave": ("moved to leave", 180),
}


@checked
def explore(planner: Planner, problem: Posed | None = None) -> "Explorer":
    """An interactive view of the model on a prompt, a Problem or a sampled graph.

    >>> explore(helpers.load("trees"), "0>3,3>5,0>2|5:0")
    An interactive explorer: run this cell to use it.
    """
    return Explorer(planner, problem)


def _controls() -> dict[str, Any]:
    def look(words: str, width: str) -> dict[str, Any]:
        style = {"description_width": "initial"}
        return {"description": words, "style": style, "layout": {"width": width}}

    controls = {name: w.Dropdown(**look(words, f"{px}px")) for name, (words, px) in LISTS.items()}
    words = "Prompt (edges|goal:start, then Enter)"
    controls["prompt"] = w.Text(continuous_update=False, **look(words, "99%"))
    # The picture shows these in its own way. Here they are for programs to read and set.
    controls["switch off"] = w.SelectMultiple()
    return controls | {name: w.IntSlider() for name in PLACE}


class Explorer(w.VBox):
    """Each control proposes a new view. One that cannot be drawn leaves the old one in place."""

    def __init__(self, planner: Planner, problem: Posed | None) -> None:
        self.planners = {OWN_MODEL: planner}  # a shipped model joins when it is first chosen
        self.controls, self.picture, self.message = _controls(), LivePicture(), w.HTML()
        self._seeds = count(1)
        self._chosen: dict[str, Any] = {"model": OWN_MODEL, "order": AS_GIVEN}
        self._fault = ""  # what is wrong with the text in the prompt box
        self._busy = False
        super().__init__([*self._rows(), self.message, self.picture])
        self.add_class("pc-explorer")  # by which picture.js knows its controls

        # Outside any callback, so that a fault here fails a headless run.
        family = planner.task.families[0]
        self._pose(planner, planner.check(problem) if problem else self._sample(planner, family))
        self._sync()
        for name, control in self.controls.items():
            control.observe(lambda change, name=name: self._set(name, change.new), "value")
        self.picture.observe(self._moved, "place")
        self.picture.on_msg(lambda widget, request, buffers: self._clicked(request))

    def __repr__(self) -> str:
        return "An interactive explorer: run this cell to use it."

    @property
    def view(self) -> View:
        """What is on screen."""
        return self.picture.view

    @property
    def comparison(self) -> w.Image:
        """A still of the comparison, which is empty if there is none."""
        return w.Image(value=self.view.comparison().encode() if self.view.other else b"")

    def _rows(self) -> list[w.HBox]:
        button = partial(w.Button, layout={"width": "auto"})
        sample, save = button(description="Sample a graph"), button(description="Save figure")
        sample.on_click(lambda _: self._set("family", self.controls["family"].value))
        save.on_click(lambda _: self._try(self._save))
        lists = [self.controls[name] for name in LISTS]
        rows = [[*lists[:3], sample, save], [self.controls["prompt"]], lists[3:]]
        return [w.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]

    # What the user does.

    def _set(self, name: str, value: Any) -> None:
        self._try(partial(self._change, name, value))

    def _clicked(self, request: dict[str, Any]) -> None:
        """The picture asks for another start or goal, or to switch a part off or on."""
        if "toggle" in request:
            off = {*self.view.off} ^ {tuple(request["toggle"])}
            self._set("switch off", [part_name(part) for part in off])
        else:
            self._set(request["role"], request["node"])

    def _moved(self, change: Any) -> None:
        """The picture has already redrawn itself, so the controls only follow."""
        if not self._busy:
            self._write_controls(dict(zip(PLACE, change.new, strict=True)))

    def _try(self, action: Callable[[], str | None]) -> None:
        if self._busy:
            return
        self._busy = self.picture.busy = True
        note = error_text = ""
        try:
            note = action() or ""
        except Exception as error:  # ipywidgets would hide it
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            error_text = f"{kind}{error}"
        finally:
            self._sync()
            self._busy = self.picture.busy = False
        errors = [text for text in dict.fromkeys([self._fault, error_text]) if text]
        lines = [f'<b style="color:{RED}">{html.escape(text)}</b>' for text in errors]
        lines += [html.escape(note)] if note else []
        self.message.value = "".join(f'<div style="line-height:1.3">{x}</div>' for x in lines)

    # What follows from it. Each returns a note for the user, if it has one.

    def _change(self, name: str, value: Any) -> str | None:
        view, given = self.view, self._given
        if name in PLACE:
            self.picture.place = [self.controls[axis].value for axis in PLACE]
        elif name == "switch off":
            off = tuple(part for text, part in self._parts().items() if text in value)
            self.picture.show(replace(view, off=off))
        elif name in ("other goal", "rewire", "to leave"):
            return self._compare(name, value)
        elif name == "model":
            return self._change_model(value)
        elif name == "prompt":
            self._read(value)
        elif name == "family":
            self._pose(view.planner, self._sample(view.planner, value))
        elif name == "order":
            self._pose(view.planner, given, value)
        else:
            ends = {"start": given.start, "goal": given.goal, name: self._nodes()[value]}
            self._pose(view.planner, Problem(given.edges, **ends))
        self._chosen[name] = value
        return None

    def _read(self, text: str) -> None:
        """An empty box gets back the prompt of the graph that is drawn."""
        self._fault, planner = "", self.view.planner
        if not text.strip():
            return
        try:
            self._pose(planner, planner.check(read_prompt(text, self.view.problem)), AS_GIVEN)
        except ValueError as error:
            self._fault = str(error)

    def _change_model(self, name: str) -> str | None:
        if name not in self.planners:
            self.message.value = html.escape(f"Loading the {name} model…")
            self.planners[name] = load(name.removeprefix("shipped "))
        planner, problem, note = self.planners[name], self._given, None
        if reason := _misfit(planner, problem):
            note = f"Sampled a new graph in place of {write_prompt(problem)}. {reason}"
            problem = self._sample(planner, planner.task.families[0])
        self._pose(planner, problem)
        self._chosen["model"] = name
        return note

    def _compare(self, name: str, value: str) -> str | None:
        """With another goal, or with one edge moved: choosing either clears the other."""
        problem, other = self.view.problem, None
        edge = self._chosen["rewire"] if name == "to leave" else NOTHING
        if value and name == "other goal":
            other = choices.with_goal(problem, self._nodes()[value])
        elif value and name == "to leave":
            other = choices.with_source(problem, self._edges()[edge], self._nodes()[value])
        if other != self.view.other:
            self.picture.show(replace(self.view, other=other))
        self._chosen |= {"other goal": NOTHING, "rewire": edge, "to leave": NOTHING, name: value}
        return "Now choose the node that it is to leave." if value and name == "rewire" else None

    def _sample(self, planner: Planner, family: str) -> Problem:
        return planner.sample(family, 1, seed=next(self._seeds))[0]

    def _pose(self, planner: Planner, given: Problem, order: str | None = None) -> None:
        """Show a problem, with its edges in `order`: by default, the one last chosen."""
        order, problem = order or self._chosen["order"], given
        if order != AS_GIVEN:
            edges = arrange(Random(0), given.edges, order, given.start)
            problem = Problem(edges, given.start, given.goal)
        view = View(planner, problem)
        if self.picture.scene and planner is self.view.planner:
            view = replace(view, layer=self.view.layer, head=self.view.head, off=self.view.off)
        self.picture.show(view)
        self._given, self._fault = given, ""
        self._goals = choices.other_goals(planner, problem)
        self._movable = choices.movable_edges(planner, problem)
        self._chosen |= {"order": order, "other goal": NOTHING, "rewire": NOTHING}
        self._chosen["to leave"] = NOTHING

    def _save(self) -> str:
        if self._fault:
            return "Nothing was saved. Correct the prompt, or empty its box to keep this graph."
        folder = Path("results")
        names = (f"explorer-{number}" for number in count(1))
        name = next(n for n in names if not (folder / "figures" / f"{n}.png").exists())
        self.view.figure().save(folder, name)
        if self.view.other:
            self.view.comparison().save(folder, f"{name}-comparison")
        return f"Saved {(folder / 'figures' / name).resolve()}.png and .pdf"

    # The controls' options, each by the text that is shown for it.

    def _nodes(self) -> dict[str, Node]:
        return {name: node for node, name in node_names(self.view.problem.children).items()}

    def _edges(self) -> dict[str, Edge]:
        names = node_names(self.view.problem.children)
        return {f"{quoted(names[a])}>{quoted(names[b])}": (a, b) for a, b in self._movable}

    def _parts(self) -> dict[str, Part]:
        config = self.view.planner.config
        heads = (*range(config.heads), None)
        parts = [(layer, head) for layer in range(config.layers) for head in heads]
        return {part_name(part): part for part in parts}

    def _sync(self) -> None:
        """Make the controls say what is drawn. A faulty prompt is kept, to be corrected."""
        view, config = self.view, self.view.planner.config
        names, families = node_names(view.problem.children), view.planner.task.families
        edge = self._edges().get(self._chosen["rewire"])
        sources = choices.other_sources(view.planner, view.problem, edge) if edge else ()
        options = {
            "model": (OWN_MODEL, *(f"shipped {name}" for name in files.SHIPPED)),
            "family": families,
            "order": (AS_GIVEN, *ORDERS),
            "start": tuple(names.values()),
            "goal": tuple(names.values()),
            "other goal": _or_nothing(names[node] for node in self._goals),
            "rewire": _or_nothing(self._edges()),
            "to leave": _or_nothing(names[node] for node in sources),
            "switch off": tuple(self._parts()),
        }
        for name, offered in options.items():
            if tuple(self.controls[name].options) != offered:
                self.controls[name].options = offered
            self.controls[name].disabled = offered == _or_nothing([])
        for name, size in zip(PLACE, (config.layers, config.heads, view.steps), strict=True):
            self.controls[name].max = size - 1

        values = self._chosen | dict(zip(PLACE, self.picture.place, strict=True))
        values["family"] = values["family"] if values.get("family") in families else families[0]
        values["start"], values["goal"] = names[view.problem.start], names[view.problem.goal]
        values["switch off"] = tuple(map(part_name, view.off))
        typed = self.controls["prompt"].value
        values["prompt"] = typed if self._fault else write_prompt(view.problem)
        self._write_controls(values)

    def _write_controls(self, values: dict[str, Any]) -> None:
        """Set their values, without taking that for the user's doing."""
        was_busy, self._busy = self._busy, True
        try:
            for name, value in values.items():
                self.controls[name].value = value
        finally:
            self._busy = was_busy


def _or_nothing(names: Iterable[str]) -> tuple[tuple[str, str], ...]:
    return (("(none)", NOTHING), *((name, name) for name in names))


def _misfit(planner: Planner, problem: Problem) -> str | None:
    """Why a newly chosen model should not keep this problem."""
    if planner.task.in_words and not any(isinstance(node, str) for node in problem.children):
        return "This model reads words, and that graph's labels are numbers."
    try:
        planner.check(problem)
    except ValueError as error:
        return str(error)
    return None
