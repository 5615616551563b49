"""The explorer: controls over a live picture. It uses what ipywidgets 7.7 and 8 have in common."""

import html
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import anywidget
import ipywidgets as w
import traitlets

from helpers import files
from helpers.drawing.canvas import RED
from helpers.drawing.labels import shorten
from helpers.explorer.one_problem import Part, can_compare, moves
from helpers.explorer.picture import LivePicture
from helpers.explorer.samples import families, sample
from helpers.explorer.views import PATH, View, fits, read
from helpers.inputs import prompts
from helpers.inputs.arguments import checked
from helpers.inputs.posed import Posed
from helpers.inputs.prompts import node_names, quoted
from helpers.interop.loading import load
from helpers.models.planner import Planner
from helpers.tasks.changes import other_goals, with_goal
from helpers.tasks.problems import Edge, Node, Problem
from helpers.tasks.sampling import ORDERS, arrange

AS_GIVEN, OWN_MODEL = "as given", "this model"
NOTHING = ""  # the value of a list in which nothing is chosen; no label is blank
NO_COMPARISON = {"other goal": NOTHING, "rewire": NOTHING, "to leave": NOTHING}
HINT = (
    "<b>Try:</b> press Play and watch the purple move; click a node to change the goal, or to "
    "re-aim the search; untick a head to switch it off. Point at anything to learn more."
)
MODELS = tuple(f"shipped {name}" for name in (*files.SHIPPED, "handbuilt"))
SIZES = ("Nodes", "Steps")  # of a sampled graph, and of its path
LISTS = {  # each list's name in `controls`, its words on screen, and its width in pixels
    "model": ("Model", 180),
    "family": ("Kind of graph", 175),
    "order": ("Edge order", 170),
    "earlier": ("Typed before", 200),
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


class PromptBox(anywidget.AnyWidget):
    """Unlike ipywidgets' own box, it never writes over text that the user has yet to enter."""

    value: Any = traitlets.Unicode().tag(sync=True)
    _esm = """
    function render({ model, el }) {
      el.className = "pc-prompt";
      el.innerHTML = "<label>Prompt (edges|goal:start, then Enter)<input type=text></label>";
      const input = el.querySelector("input");
      let settled = (input.value = model.get("value"));
      model.on("change:value", () => {
        if (input.value === settled) input.value = model.get("value");
        settled = model.get("value");
      });
      input.onkeydown = ({ key, isComposing }) => {
        if (key !== "Enter" || isComposing) return;
        model.set("value", (settled = input.value));
        model.save_changes();
      };
    }
    export default { render };
    """


def _look(words: str, width: int) -> dict[str, Any]:
    style = {"description_width": "initial"}
    return {"description": words, "style": style, "layout": {"width": f"{width}px"}}


class Explorer(w.VBox):
    """Each control proposes a new view. One that cannot be drawn leaves the old one in place."""

    def __init__(self, planner: Planner, problem: Posed | None) -> None:
        self.planners = {OWN_MODEL: planner}  # a shipped model joins when it is first chosen
        self.controls: dict[str, Any] = {name: w.Dropdown(**_look(*LISTS[name])) for name in LISTS}
        self.controls["prompt"] = PromptBox()
        self.sizes = {name: w.Text(placeholder="any", **_look(name, 95)) for name in SIZES}
        self.picture, self.message = LivePicture(), w.HTML()
        self._seeds = count(1)
        self._chosen: dict[str, Any] = {"model": OWN_MODEL, "order": AS_GIVEN}
        self._typed: list[str] = []  # every prompt that the user gave, so that none is lost
        self._fault = ""  # why the last of them is not drawn; while so, it stays in its box
        self._busy = False
        self._note = ""
        self._hint = w.HTML(HINT)
        # Of one height whatever it holds, so that a message never moves the picture.
        notices = w.VBox([self.message, self._hint], layout={"height": "36px", "overflow": "auto"})
        super().__init__([*self._rows(), notices, self.picture])
        self.add_class("pc-explorer")  # by which picture.js and picture.css know its controls

        # Outside any callback, so that a fault here fails a headless run.
        self._pose(planner, read(planner, problem) if problem else self._sample(planner))
        if problem:
            self._typed.append(prompts.write(self._given))
        self._sync()
        for name, control in self.controls.items():
            control.observe(lambda change, name=name: self._set(name, change.new), "value")
        self.picture.on_msg(lambda widget, request, buffers: self._set(*request))

    def __repr__(self) -> str:
        return "An interactive explorer: run this cell to use it."

    @property
    def view(self) -> View:
        """What is on screen."""
        return self.picture.view

    def _rows(self) -> list[w.HBox]:
        button = partial(w.Button, layout={"width": "auto"})
        again, save = button(description="Sample a graph"), button(description="Save figure")
        again.on_click(lambda _: self._set("family", self.controls["family"].value))
        save.on_click(lambda _: self._try(self._save))
        lists = [self.controls[name] for name in LISTS]
        first = [*lists[:2], *self.sizes.values(), again, lists[2]]
        rows = [first, [self.controls["prompt"], lists[3], save], lists[4:]]
        return [w.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]

    # What the user does.

    def _set(self, name: str, value: Any) -> None:
        """A control has a new value, or the picture asks for something."""
        self._try(partial(self._change, name, value))

    def _try(self, action: Callable[[], str | None]) -> None:
        if self._busy:  # `_sync` is setting the controls, and not the user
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
        self._note = note
        errors = [_in_the_list(text) for text in dict.fromkeys([self._fault, error_text]) if text]
        lines = [f'<span style="color:{RED}">{html.escape(text)}</span>' for text in errors]
        self._say(" ".join([html.escape(_in_the_list(note)), *lines[::-1]]).strip())

    def _say(self, markup: str) -> None:
        self.message.value, self._hint.value = markup, "" if markup else HINT

    # What follows from it. Each returns a note for the user, if it has one.

    def _change(self, name: str, value: Any) -> str | None:
        view, given = self.view, self._given
        if name in NO_COMPARISON:
            return self._compare(name, value)
        if name == "model":
            return self._change_model(value)
        if name == "learn":  # the picture asks once it is on screen, so that it never waits
            self.picture.show(view, wait=True)
            return self._note
        if name == "aim":
            aim = tuple(self._nodes()[key] for key in value)
            for goal in aim:
                Problem(given.edges, given.start, goal)  # it refuses one that cannot be reached
            self.picture.show(replace(view, aim=aim, other=None, position=0))
            self._chosen |= NO_COMPARISON
        elif name == "toggle":
            return self._toggle(tuple(value))
        elif name in ("prompt", "earlier"):
            self._read(value, view.planner)
        elif name == "family":
            self._pose(view.planner, self._sample(view.planner, value, *map(self._size, SIZES)))
            self._chosen[name] = value
        elif name == "order":
            self._pose(view.planner, given, value)
        else:
            ends = {"start": given.start, "goal": given.goal, name: self._nodes()[value]}
            self._pose(view.planner, Problem(given.edges, **ends))
        return None

    def _toggle(self, part: Part) -> str | None:
        old = self.view
        off = tuple(p for p in old.off if p != part) if part in old.off else (*old.off, part)
        view, note = replace(old, off=off), None
        if old.trace and old.token is not None and not view.is_ready:
            view = replace(view, token=None)
            note = "With a part off, painting what a token knows takes a minute or two at first."
        self.picture.show(view)
        return note

    def _read(self, text: str, planner: Planner) -> None:
        """An empty box gets back the prompt of the graph that is drawn."""
        self._fault = ""
        if not text.strip():
            return
        self._typed = [*(earlier for earlier in self._typed if earlier != text), text]
        try:
            self._pose(planner, read(planner, _parse(text, planner, self._given)), AS_GIVEN)
        except ValueError as error:
            self._fault = str(error)

    def _change_model(self, name: str) -> str | None:
        """It gets the prompt that the last model refused, or else the graph, or else a sample."""
        if name not in self.planners:
            self._say(html.escape(f"Loading the {name} model…"))
            self.planners[name] = load(name.removeprefix("shipped "))
        planner, note = self.planners[name], None
        if self._fault:
            self._read(self._typed[-1], planner)
        if self.view.planner is not planner:
            if reason := _misfit(planner, self._given):
                old = prompts.write(self._given)
                self._typed = [old] * (old not in self._typed) + self._typed
                note = f"Sampled a new graph: the last is under “Typed before”. {reason}"
            self._pose(planner, self._sample(planner) if reason else self._given)
        self._chosen["model"] = name
        return note

    def _compare(self, name: str, value: str) -> str | None:
        """With another goal, or with one edge moved: choosing either clears the other."""
        other = {"other goal": self._goals, "to leave": self._moves()}.get(name, {}).get(value)
        if other != self.view.other:
            self.picture.show(replace(self.view, other=other, aim=()))
        self._chosen |= {name: value} if name == "to leave" else NO_COMPARISON | {name: value}
        return "Now choose the node that it is to leave." if value and name == "rewire" else None

    def _size(self, name: str) -> int | None:
        text = self.sizes[name].value.strip()
        if text and not re.fullmatch(r"0*[1-9][0-9]{0,5}", text):
            raise ValueError(f"{name} is {text!r}. Give a whole number from 1, or leave it empty.")
        return int(text) if text else None

    def _sample(self, planner: Planner, family: str | None = None, *sizes: int | None) -> Problem:
        family = family or families(planner)[0]
        return read(planner, sample(planner, family, next(self._seeds), *sizes))

    def _pose(self, planner: Planner, given: Problem, order: str | None = None) -> None:
        """Show a problem, with its edges in `order`: by default, the one last chosen."""
        order, problem = order or self._chosen["order"], given
        if order != AS_GIVEN:
            edges = arrange(Random(0), given.edges, order, given.start)
            problem = Problem(edges, given.start, given.goal)
        view = View(planner, problem, token=PATH)
        if self.picture.scene and planner is (old := self.view).planner:
            token = None if old.token is None else PATH  # the edges may be others
            off = old.off if fits(planner, problem) else ()
            view = View(planner, problem, old.layer, old.head, 0, off, None, token, old.variable)
        goals, movable = _comparisons(planner, problem) if fits(planner, problem) else ({}, {})
        self.picture.show(view)
        self._given, self._goals, self._movable = given, goals, movable
        self._chosen |= NO_COMPARISON | {"order": order}

    def _save(self) -> str:
        if self._fault:
            return "Nothing was saved. Correct the prompt, or empty its box to keep this graph."
        folder = Path("results")
        names = (f"explorer-{number}" for number in count(1))
        name = next(n for n in names if not (folder / "figures" / f"{n}.png").exists())
        known = self.picture.scene["knowledge"]
        is_painted = known and "fault" not in known  # or else the screen shows attention
        view = self.view if is_painted else self.view.at(*self.picture.place[:3])
        view.figure().save(folder, name)
        if self.view.other:
            self.view.comparison().save(folder, f"{name}-comparison")
        return f"Saved {(folder / 'figures' / name).resolve()}.png and .pdf"

    # The controls' options, each by the text that is shown for it.

    def _nodes(self) -> dict[str, Node]:
        return {name: node for node, name in node_names(self.view.problem.children).items()}

    def _moves(self) -> dict[str, Problem]:
        """The problems in which the chosen edge leaves another node."""
        edge = self._movable.get(self._chosen["rewire"])
        moved = dict(moves(self.view.planner, self.view.problem, edge)) if edge else {}
        return {name: moved[node] for name, node in self._nodes().items() if node in moved}

    def _sync(self) -> None:
        """Make the controls say what is drawn. A faulty prompt is kept, to be corrected."""
        problem, kinds = self.view.problem, families(self.view.planner)
        names = node_names(problem.children)
        options = {
            "model": (OWN_MODEL, *MODELS),
            "family": kinds,
            "order": (AS_GIVEN, *ORDERS),
            "earlier": _or_nothing(self._typed[::-1], "(choose)"),
            "start": tuple(names.values()),
            "goal": tuple(names.values()),
            "other goal": _or_nothing(self._goals),
            "rewire": _or_nothing(self._movable),
            "to leave": _or_nothing(self._moves()),
        }
        for name, offered in options.items():
            if tuple(self.controls[name].options) != offered:
                self.controls[name].options = offered
            self.controls[name].disabled = len(offered) == 1

        values = self._chosen | {"start": names[problem.start], "goal": names[problem.goal]}
        values["family"] = values["family"] if values.get("family") in kinds else kinds[0]
        values["prompt"] = self._typed[-1] if self._fault else prompts.write(problem)
        for name, value in (values | {"earlier": NOTHING}).items():
            self.controls[name].value = value


def _comparisons(planner: Planner, problem: Problem) -> tuple[dict[str, Problem], dict[str, Edge]]:
    """The other goals, and the edges that can move, each by the text that a list shows for it."""
    names, flipping = node_names(problem.children), set(other_goals(problem))
    others = {name: with_goal(problem, node) for node, name in names.items() if node in flipping}
    goals = {name: other for name, other in others.items() if can_compare(planner, problem, other)}
    movable = {
        f"{quoted(names[a])}>{quoted(names[b])}": (a, b)
        for a, b in problem.edges
        if any(moves(planner, problem, (a, b)))
    }
    return goals, movable


def _in_the_list(message: str) -> str:
    """Advice to load a model would lose the graph, which the list of models keeps."""
    call = r"""`?helpers\.load\(["']([\w-]+)["']\)`?"""
    return re.sub(call, r"“shipped \1” in the Model list", message)


def _parse(text: str, planner: Planner, shown: Problem) -> Problem:
    """As the box is labelled, `edges|goal:start`, or failing that in the model's own format."""
    try:
        return prompts.parse(text, known=shown.children)
    except ValueError:
        if problem := planner.format.read_prompt(text):
            return problem
        raise


def _or_nothing(names: Iterable[str], none: str = "(none)") -> tuple[tuple[str, str], ...]:
    return ((none, NOTHING), *((shown, name) for name, shown in shorten(names, 81).items()))


def _misfit(planner: Planner, problem: Problem) -> str | None:
    """Why a newly chosen model should not keep this problem."""
    has_words = any(isinstance(node, str) for node in problem.children)
    if planner.encoder.reads_words and not has_words:
        return "This model reads words, and that graph's labels are numbers."
    try:
        read(planner, problem)
    except ValueError as error:
        return str(error)
    return None
