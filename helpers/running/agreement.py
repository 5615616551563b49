"""The claims' verdicts, put into words for the report: does this run agree with the paper?"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from IPython.display import HTML, Markdown

from helpers.analysis.verdicts import BOTH, CAUSAL, NEITHER, VERDICT, Claim, verdict
from helpers.running.findings import finding, listed
from helpers.running.report import TEMPLATES
from helpers.stats import Check

AGREES, IN_PART, DISAGREES, UNDECIDED = "agrees", "agrees in part", "disagrees", "is undecided"
HOLDS = {AGREES: "holds", IN_PART: "holds in part", DISAGREES: "fails", UNDECIDED: "is undecided"}
RESULTS = {
    "supported": "passes",
    "partly": "half way",
    "refuted": "fails",
    "inconclusive": "too close",
}
PURPOSES = {
    VERDICT: "Decides the verdict.",
    CAUSAL: "Decides whether the model uses it.",
    BOTH: "Decides both verdicts.",
    NEITHER: "On record; decides nothing.",
}


class Judged(NamedTuple):
    claim: Claim
    model: str  # as in "the tree model"

    def says(self, kind: str = "verdict") -> str:
        return verdict(self.claim.deciding(kind))

    @property
    def link(self) -> str:
        return f"[{self.claim.id}](#{self.claim.id})"


def agreement(verdicts: Iterable[str]) -> str:
    """One word for several verdicts. Only a run that supports every one agrees.

    >>> agreement(["supported", "inconclusive"]), agreement(["refuted", "inconclusive"])
    ('agrees in part', 'is undecided')
    """
    found = set(verdicts)
    if found == {"supported"}:
        return AGREES
    if found == {"refuted"}:
        return DISAGREES
    return IN_PART if found & {"supported", "partly"} else UNDECIDED


def _measured(check: Check) -> str:
    return "{:z.3f} [{:z.3f}, {:z.3f}]".format(*check.measured) if check.measured.n else "none"


def _result(check: Check) -> str:
    return RESULTS[verdict([check])]


def claim_list(judged: Sequence[Judged]) -> HTML:
    """Each claim with its model and its two verdicts. It opens to show every check."""
    template = TEMPLATES.get_template("claims.html")
    return HTML(
        template.render(judged=judged, purposes=PURPOSES, measured=_measured, result=_result)
    )


def on_figure(number: int, shown: Sequence[Judged]) -> Markdown:
    """Whether the run agrees with one of the paper's figures, by the claims that it shows."""
    word = agreement(each.says() for each in shown)
    lines = [f"**On Figure {number}, this run {word}.** What the paper's figure shows, tested:", ""]
    for each in shown:
        lines.append(f"- {each.claim.text} *{each.says().capitalize()}* in the {each.model}")
        close = [c for c in each.claim.deciding("verdict") if verdict([c]) == "inconclusive"]
        if each.says() == "inconclusive" and close:
            lines[-1] += f", as {_measured(close[0])} is too close to call"
        lines[-1] += f" ({each.link})."
    return Markdown("\n".join(f"> {line}" for line in lines))


def main_claim(judged: Sequence[Judged]) -> Markdown:
    """The backward search, by both verdicts of the claims that describe it, a model at a time."""
    sentences = []
    for model in dict.fromkeys(each.model for each in judged):
        own = [each for each in judged if each.model == model]
        seen, used = (HOLDS[agreement(each.says(kind) for each in own)] for kind in BOTH)
        if seen == used:
            said = f"**{seen}**, both in where it looks and in what its answer depends on"
        else:
            said = f"**{seen}** in where it looks, and **{used}** in what its answer depends on"
        sentences.append(f"For the {model} that {said} ({', '.join(each.link for each in own)}).")
    claim = "The paper says that the models search backward from the goal, one edge in each layer."
    return finding(" ".join([claim, *sentences]), "main")


def on_figures(shown: Mapping[int, Sequence[Judged]]) -> Markdown:
    """`on_figure` for all the figures, in one sentence."""
    words = {number: agreement(each.says() for each in own) for number, own in shown.items()}
    clauses = []
    for word in HOLDS:
        if links := [f"[{number}](#figure-{number})" for number in words if words[number] == word]:
            clauses.append(f"{word} on Figure{'s' * (len(links) > 1)} {listed(links)}")
    return finding(f"Against the paper's figures, this run {'; it '.join(clauses)}.", "differs")


def differences(judged: Sequence[Judged]) -> Markdown:
    """The count of each verdict, the claims that fail, and those that hold but are not used."""
    counts = Counter(each.says() for each in judged).most_common()
    tally = listed(f"{count} {word}" for word, count in counts)
    sentences = [f"We tested {len(judged)} of its claims, and found {tally}."]
    if refuted := [each for each in judged if each.says() == "refuted"]:
        quoted = listed(f"“{each.claim.text.rstrip('.')}” ({each.link})" for each in refuted[:3])
        sentences.append(f"Refuted{', among others' * (len(refuted) > 3)}: {quoted}.")
    seen = [each for each in judged if each.says() == "supported"]
    if unused := [each for each in seen if each.says("causal") == "refuted"]:
        links = listed(each.link for each in unused)
        sentences.append(f"In {links} the pattern is there, but fails our test of its use.")
    return finding(" ".join(sentences), "differs")
