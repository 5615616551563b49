"""The claims' results in words and in a picture, arranged by the paper's figures."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from helpers import drawing
from helpers.analysis.measurements import TARGETS
from helpers.drawing.canvas import BLUE, ORANGE, Figure

from .search import LAYERS
from .verdicts import NOT_AT_HAND, Result, verdict

MODELS = {"trees": "tree model", "scc": "cycle model"}
KINDS = {"verdict": "Do we see it?", "causal": "Does the model use it?"}
ANSWERS = {
    "supported": "yes",
    "partly": "in part",
    "refuted": "no",
    "inconclusive": "too close to call",
    "not applicable": "not tested",
}


def overall(verdicts: Iterable[str]) -> str:
    """Whether we agree with a figure, from all the verdicts on the claims that rest on it.

    >>> overall(["supported", "not applicable"]), overall(["supported", "inconclusive"])
    ('We agree', 'We agree in part')
    """
    tested = set(verdicts) - {"not applicable"}
    if tested == {"supported"}:
        return "We agree"
    if tested & {"supported", "partly"}:
        return "We agree in part"
    if "refuted" in tested:
        return "We disagree"
    return "Too close to call" if tested else "Not tested"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def tally(results: Sequence[Result]) -> str:
    """How many of the claims we see."""
    seen = Counter(verdict(result.deciding("verdict")) for result in results)
    in_part = f", and {seen['partly']} more in part" if seen["partly"] else ""
    return f"We see {seen['supported']} of the paper's {len(results)} claims{in_part}."


def _gist(results: Sequence[Result]) -> str:
    """A tally, and then the first thing that falls short."""

    def first(kind: str, *words: str) -> Result | None:
        return next((each for each in results if verdict(each.deciding(kind)) in words), None)

    if unseen := first("verdict", "refuted"):
        return f"{tally(results)} One that we do not see is: “{unseen.claim.text}”"
    if close := first("verdict", "inconclusive"):
        return (
            f"The {close.weakest.name} is {close.weakest.measured:.2f}. For the paper's claim, our "
            f"pass mark is {close.weakest.threshold:.2f}."
        )
    if first("causal", "partly", "refuted"):
        return f"{tally(results)} But the model's answers do not fully depend on what we see."
    return tally(results)


def _close_call(result: Result) -> str:
    weakest = result.weakest
    doubt = "Its interval lies across the pass mark."
    if weakest.at_best() < 1:
        doubt = "It misses the pass mark, but may be near enough to count in part."
    return f"{result.claim.id} is too close to call. Its weakest check is the {weakest}. {doubt}"


def on_figure(results: Sequence[Result]) -> tuple[str, str]:
    """Whether we agree, and why: a tally, a row for each claim, and the close calls' figures."""
    every, rows, notes = [], [], []
    for result in results:
        claim = result.claim
        verdicts = [verdict(result.deciding(kind)) for kind in KINDS]
        every += verdicts
        rows.append([f"{claim.text} ({claim.id})", *(ANSWERS[word] for word in verdicts)])
        if verdicts[0] == "inconclusive":
            notes.append(_close_call(result))
        if not claim.tests:
            notes.append(f"{claim.id} has no test. {claim.note}")
    reasons = [_gist(results), table(["The paper says", *KINDS.values()], rows), *notes]
    return overall(every), "\n\n".join(reasons)


def every_check(result: Result) -> str:
    """A claim's heading, and under each of its tests all the checks."""
    claim = result.claim
    lines = [f"### {claim.id}", f"{claim.text} ({MODELS[claim.model]}) {claim.note}"]
    for test, kinds in claim.tests.items():
        checks = result.checks.get(test, [])
        questions = " ".join(KINDS[kind] for kind in kinds)
        star = " ★" if test.known else ""
        lines.append(f"*{questions}* **{verdict(checks)}**{star}")
        lines.append("\n".join(f"- {check}" for check in checks) or f"- It {NOT_AT_HAND}.")
    return "\n\n".join(lines)


def draw_search(results: Mapping[str, Result]) -> Figure:
    """Both tests of the backward search, for each of its three layers and both models."""
    panels = {
        "verdict": ("Do the heads attend there?", "attention to the goal or edge"),
        "causal": ("Is what they read enough?", "pairs with both steps right"),
    }
    looks = {"trees": (BLUE, -0.18), "scc": (ORANGE, 0.18)}
    fig, axes = drawing.figure(1, 2, size=(9, 3.4))
    for ax, (kind, (question, measured)) in zip(axes, panels.items(), strict=True):
        for id, layers in LAYERS.items():
            model = results[id].claim.model
            colour, offset = looks[model]
            for k, check in zip(layers, results[id].deciding(kind), strict=False):
                value, low, high = check.measured[:3]
                ax.bar(k + offset, value, 0.34, color=colour, label=MODELS[model])
                ax.vlines(k + offset, low, high, "black", label="95% interval")
                ax.plot(k + offset, check.control.value, "kx", clip_on=False, label="control")
                ax.hlines(check.threshold, -0.5, 2.5, "grey", "dashed", label="pass mark")
        ax.set_xticks(range(3), [f"layer {k}:\n{TARGETS[k]}" for k in range(3)])
        ax.set(xlim=(-0.5, 2.5), ylim=(0, 1.03), ylabel=measured)
        drawing.title(ax, question)
    axes[1].yaxis.set_major_formatter("{x:.0%}")
    handles, labels = axes[0].get_legend_handles_labels()
    key = dict(zip(labels, handles, strict=True))
    fig.legend(key.values(), key.keys(), loc="outside lower center", ncols=5, frameon=False)
    return fig
