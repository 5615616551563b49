"""Which rules a first step needs, and in which layers: found by blocking attention to them."""

from collections.abc import Iterable, Sequence

import pandas as pd

from helpers.analysis.interventions import Edit, Site, intervene
from helpers.stats import Estimate, estimate
from helpers.studies.language.planner import LanguagePlanner
from helpers.studies.language.prosqa import Question
from helpers.tasks.problems import Node, distances, parents_of
from question_tests.crossing import Crossed, line_up

KINDS = (
    "on a proof, 1 back",
    "on a proof, 2 back",
    "on a proof, farther back",
    "the person's own",
    "toward the wrong noun",
    "all others",
)


def _kinds(question: Question) -> list[str]:
    """What each rule is to the question. The proof's are counted back from the answer."""
    problem, (wrong,) = question.problem, set(question.candidates) - {question.problem.goal}
    to_wrong = distances(parents_of(question.rules), wrong)
    from_person = distances(problem.children, problem.start)

    def kind(subject: Node, noun: Node) -> str:
        if subject == problem.start:
            return "the person's own"
        if subject in from_person and noun in problem.distance:
            return KINDS[min(2, problem.distance[noun])]
        return "toward the wrong noun" if noun in to_wrong else "all others"

    return [kind(*rule) for rule in question.rules]


def knockouts(planner: LanguagePlanner, crossed: Sequence[Crossed]) -> pd.DataFrame:
    """The share of the logit difference that is lost when the question cannot read some rules.

    It has an estimate for each kind of rule, in each layer and in `all`.
    """
    pairs, layers = line_up(planner, crossed), range(planner.config.layers)
    batch, kinds = pairs.clean, {question.problem: _kinds(question) for question, _ in crossed}
    usual = pairs.difference(intervene(planner, batch))

    def lost(kind: str, where: Iterable[int]) -> Estimate:
        rules = batch.edges(lambda problem, rule: kinds[problem][problem.edges.index(rule)] == kind)
        reading = batch.query[:, :, None] & rules[:, None]
        edits = [Edit(Site("pattern", layer, reading), "zero") for layer in where]
        return estimate(usual - pairs.difference(intervene(planner, batch, edits)), per=usual)

    table = {k: {n: lost(k, [n]) for n in layers} | {"all": lost(k, layers)} for k in KINDS}
    return pd.DataFrame(table).T
