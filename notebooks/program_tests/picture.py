"""The tree model's search on one tree, beside the lines of its program."""

import pandas as pd
from matplotlib.axes import Axes
from torch import Tensor

from helpers import drawing
from helpers.analysis.interventions import intervene
from helpers.models.batches import Batch
from helpers.studies.programs.channels import Channels
from helpers.studies.programs.program import Program
from program_tests.edits import arms

# By which of an edge's nodes a head matches.
FOLLOW = {
    "source's parent": "Follow edges that lie beyond",
    "source": "Follow the edges out of",
    "target": "Follow the edge into",
    "target's child": "Follow edges that lead towards",
}
ARROW = {"arrowstyle": "-|>", "color": "grey", "shrinkA": 9, "shrinkB": 9, "lw": 0.8}


def lines_of(program: Program, layer: int, main_term: str) -> list[str]:
    """A layer's lines of the program, each cut to one term. `stored.runs` has the `main_term`."""
    terms, lines = program.terms.query(f"layer == {layer}"), []
    scoring = terms[terms.kind != "copy"]
    pairs = scoring.mine + " @ " + scoring.theirs
    for term in scoring[pairs.str.replace("own_target", "own") == main_term][:1].itertuples():
        more = " + …" if len(scoring) > 1 else ""
        lines.append(f"score = {term.weight:.1f} * {term.mine} @ {term.theirs}.T{more}")
    if len(scoring) and not lines:
        lines.append(f"score = …  # {len(scoring)} terms, and no main one")
    copies = terms[terms.kind == "copy"]
    largest = copies.iloc[0]
    more = " + …" if (copies.mine == largest.mine).sum() > 1 else ""
    return [*lines, f"{largest.mine} = look @ ({largest.weight:.2f} * {largest.theirs}{more})"]


def draw_tree(ax: Axes, batch: Batch, values: Tensor) -> None:
    """Two arms, with the goal's on top. `values` has one for each node."""
    sides = zip(arms(batch), (1, -1), strict=True)
    places = {int(n): (x, y if x else 0) for arm, y in sides for x, n in enumerate(arm[0])}
    for source, target in batch.problems[0].edges:
        ax.annotate("", places[target], places[source], arrowprops=ARROW, in_layout=False)
    for node, place in places.items():
        ink = "white" if values[node] > 0.6 else "black"
        ax.text(*place, str(node), ha="center", va="center_baseline", size=9, color=ink)
    x, y = zip(*places.values(), strict=True)
    ax.scatter(x, y, 270, values[[*places]], cmap="Purples", clim=(0, 1), ec="#444")
    ax.set(xlim=(-0.5, max(x) + 0.5), ylim=(-2.4, 2.4), frame_on=False, xticks=[], yticks=[])


def draw_search(
    found: Channels, batch: Batch, terms: pd.DataFrame, program: Program, main_terms: pd.Series
) -> drawing.Figure:
    """`terms` has a row from `readings.main_term` for each layer after the first."""
    planner, held = program.planner, found.read(batch)[0, -1, -1]
    rows = []
    for layer in range(planner.config.layers):
        written = [name.startswith(f"head {layer}.") for name in found.names]
        words = "Read the goal"
        if layer:
            term = terms.loc[layer]
            words = f"{FOLLOW[term['which there holds']]} {term['which holds']}"
        code = lines_of(program, layer, main_terms[f"layer {layer}"])
        rows.append((f"Layer {layer}", held[written].amax(0), words, code))
    steps = [planner.encoder.step_tokens(node)[0] for node in range(planner.config.nodes)]
    chances = intervene(planner, batch)[0].softmax(0)[steps]
    words = "Step to the child that the search has reached"
    rows.append(("Answer", chances, words, ["return … nodes[steps[-1].argmax()]"]))

    fig, axes = drawing.figure(len(rows), 2, (10, 6.6), width_ratios=[1.1, 1])
    for (left, right), (name, values, words, code) in zip(axes, rows, strict=True):
        draw_tree(left, batch, values)
        left.set_ylabel(name, rotation=0, ha="right", va="center", weight="bold")
        right.text(0.02, 0.9, words, va="top", size=11)
        right.text(0.02, 0.56, "\n".join(code), va="top", size=9, family="monospace", color="#555")
        right.set_axis_off()

    problem = batch.problems[0]
    length = len(problem.path) - 1
    question = f"The search: which way from {problem.start} to {problem.goal}?"
    places = ["start", *(f"{back} back" for back in range(length - 1, 0, -1)), "goal"]
    axes[0, 0].set_xticks(range(length + 1), places, size=9)
    axes[0, 0].tick_params(labeltop=True, labelbottom=False, length=0)
    axes[0, 0].set_title(question, weight="bold", pad=24, y=1)
    axes[0, 1].set_title("  The program (main terms)", weight="bold", pad=24, y=1, loc="left")
    label = "how strongly the layer marks a node (last row: the answer's probability)"
    dots = axes[-1, 0].collections[0]
    fig.colorbar(dots, ax=axes[:, 0], location="bottom", aspect=45, label=label, extend="max")
    return fig
