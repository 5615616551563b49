"""A circuit, drawn as arrows between the roles of tokens, layer by layer."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from helpers.drawing.canvas import BLUE, GREEN, GREY, ORANGE, PINK, Figure, figure, title
from helpers.drawing.charts import curves
from helpers.stats import Estimate

if TYPE_CHECKING:
    from helpers.studies.circuits.finder import Circuit

LAST_ROLES = ("edges out of fork", "goal", "colon", "path", "fork")  # as in a prompt
READERS = {"fork": BLUE, "path": GREEN, "colon": ORANGE}
OTHER_READER = PINK
MOST = 60  # connections drawn; more could not be read


def circuit_figure(circuit: "Circuit") -> Figure:
    """What `helpers.find_circuit` shows: the connections kept, over the checks on fresh pairs."""
    height = 1.2 + min(0.7 * len(circuit.shifts), 9)
    fig = Figure((max(10, 2.5 + 0.6 * len(_roles(circuit))), height + 1.3), layout="constrained")
    above, below = fig.subplots(2, height_ratios=[height, 0.8])
    _arrows(above, circuit)
    _key(above, circuit)
    _checks(below, circuit)
    return fig


def evidence_figure(circuit: "Circuit") -> Figure:
    """Faithfulness against size, and the loss from knocking out each connection that was kept."""
    fig, (left, right) = figure(1, 2)
    names = {"top": "the top of the ranking", "matched": "random, in the same layers and readers"}
    series: dict[str, dict[int, Estimate]] = {name: {} for name in names.values()}
    for size, kind, *effect in circuit.curve.itertuples(index=False):
        series[names[kind]][size] = Estimate(*effect)
    left.axvline(len(circuit.messages), color=GREY, ls=":", label="the circuit's size")
    curves(left, series, xlabel="connections kept", ylabel="faithfulness", xscale="log")
    left.xaxis.set_major_formatter("{x:.0f}")

    lost = circuit.knockouts
    right.axhline(0, color=GREY, lw=0.6)
    right.vlines(lost.index + 1, lost["low"], lost["high"], BLUE)
    right.plot(lost.index + 1, lost["loss"], "o", color=BLUE, ms=3)
    right.set(xlabel="connection, strongest score first", ylabel="faithfulness lost without it")
    right.set_yscale("symlog", linthresh=0.01)
    right.yaxis.set_major_formatter("{x:g}")
    return fig


def _roles(circuit: "Circuit") -> list[str]:
    drawn = circuit.messages.head(MOST)
    return sorted({*drawn["query"], *drawn["key"]}, key=_place)


def _place(role: str) -> int:
    """Roles run from the rest, through the edges from the farthest back, to the fork."""
    if role in LAST_ROLES:
        return LAST_ROLES.index(role)
    return -int(role.split()[1]) if role.endswith(" back") else -1000


def _width(score: float) -> float:
    return 0.4 + 12 * min(abs(score), 0.5) ** 0.75


def _arrows(ax: Axes, circuit: "Circuit") -> None:
    """Heads of one layer that join the same two roles share an arrow."""
    messages, (layers, heads) = circuit.messages.head(MOST), circuit.shifts.shape
    roles, labelled = _roles(circuit), Counter[tuple[int, float]]()
    for (layer, query, key), shared in messages.groupby(["layer", "query", "key"], sort=False):
        score, colour = shared["score"].sum(), READERS.get(query, OTHER_READER)
        tail, tip = (roles.index(key), layer - 0.5), (roles.index(query), layer + 0.5)
        arrow = FancyArrowPatch(tail, tip, arrowstyle="-|>", mutation_scale=11, shrinkB=5)
        arrow.set(color=colour, lw=_width(score), ls="-" if score >= 0 else ":", alpha=0.8)
        ax.add_artist(arrow)
        if heads > 1:
            names, below = ",".join(map(str, sorted(shared["head"]))), labelled[tail]
            box = {"boxstyle": "round,pad=0.12", "fc": "white", "ec": colour, "lw": 1}
            style: dict[str, Any] = {"textcoords": "offset points", "fontsize": 7, "ha": "right"}
            ax.annotate(names, tail, (-5, 5 + 11 * below), bbox=box, **style)
            labelled[tail] += 1

    for layer in range(0, layers, 2):
        ax.axhspan(layer - 0.5, layer + 0.5, color=GREY, alpha=0.12, lw=0, zorder=0)
    for column in range(len(roles)):
        between = [layer - 0.5 for layer in range(layers + 1)]
        ax.plot([column] * len(between), between, "o-", color=GREY, lw=0.6, ms=3, zorder=0)
    ax.set_xticks(range(len(roles)), [role.replace(" ", "\n", 1) for role in roles], fontsize=8)
    ax.set_yticks(range(layers))
    ax.set(xlim=(-0.6, len(roles) - 0.6), xlabel="role of the token", ylabel="layer")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    kept = f"{len(circuit.messages)} of {len(circuit.ranking):,} attention connections"
    name = f"The strongest {MOST} of the {kept}" if len(circuit.messages) > MOST else kept
    name += ", from token read to token reading"
    title(ax, name + "; heads are boxed at the tail" * (heads > 1))


def _key(ax: Axes, circuit: "Circuit") -> None:
    queries = set(circuit.messages["query"])
    colours = {role: colour for role, colour in READERS.items() if role in queries}
    if queries - READERS.keys():
        colours["another role"] = OTHER_READER
    lines = [Line2D([], [], color=c, lw=2, label=f"read by {role}") for role, c in colours.items()]
    lines += [Line2D([], [], color="k", lw=_width(s), label=f"score {s}") for s in (0.01, 0.1)]
    if (circuit.messages["score"] < 0).any():
        lines.append(Line2D([], [], color="k", ls=":", label="negative score"))
    ax.legend(handles=lines, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def _checks(ax: Axes, circuit: "Circuit") -> None:
    effects = {
        "all the others": circuit.without,
        "as many at random": circuit.random,
        "these alone": circuit.faithfulness,
    }
    ax.vlines([0, 1], -0.5, len(effects) - 0.5, GREY, lw=0.6)
    for row, (value, low, high, _) in enumerate(effects.values()):
        ax.hlines(row, low, high, "k")
        ax.plot(value, row, "ko", ms=4)
        ax.annotate(f"{value:z.2f}", (high, row), (5, -3), textcoords="offset points", fontsize=8)
    ax.set_yticks(range(len(effects)), list(effects), fontsize=8)
    pairs = f"{circuit.faithfulness.n:,} fresh pairs"
    ax.set_xlabel(f"effect kept on {pairs} (0 corrupted, 1 clean), with its 95% interval")
    ax.spines[["top", "right"]].set_visible(False)
