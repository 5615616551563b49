"""Questions whose candidates are no dead ends, and a model's score on any set of questions."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import pandas as pd

from helpers.studies.language import prosqa, question_graphs, words
from helpers.studies.language.planner import LanguagePlanner
from helpers.studies.language.prosqa import Question
from helpers.tasks.problems import children_of, distances, parents_of

CHAIN_NODES = 12  # in the two chains together
CHAIN_STEPS = dict.fromkeys((2, 3, 4, 5), 0.25)


def with_rules_out(questions: Sequence[Question]) -> list[Question]:
    """Each candidate gains a rule, at a random place, to a noun that the question does not use."""
    rng, changed = Random("rules out"), []
    for question in questions:
        rules, used = list(question.rules), children_of(question.rules)
        unused = [noun for noun in words.nouns("prosqa") if noun not in used]
        for rule in zip(question.candidates, rng.sample(unused, 2), strict=True):
            rules.insert(rng.randint(0, len(rules)), rule)
        changed.append(replace(question, rules=tuple(rules)))
    return changed


def in_order(question: Question) -> Question:
    """Each chain is told from its person on. Either person may come first."""
    children = children_of(question.rules)
    people = sorted(node for node, parents in parents_of(question.rules).items() if not parents)
    nodes = [node for person in people for node in distances(children, person)]
    return replace(question, rules=tuple((a, b) for a in nodes for b in children[a]))


def chain_sets(count: int) -> dict[str, list[Question]]:
    """Plain chains with the answer in the middle, in two kinds of noun and two orders."""
    rng, sets = Random("middle of a chain"), {}
    for kinds, name in (("prosqa", "ProsQA's nouns"), ("unseen", "unseen nouns")):
        shuffled = [
            prosqa.draw(rng, question_graphs.chains, CHAIN_STEPS, CHAIN_NODES, kinds)
            for _ in range(count)
        ]
        sets[f"chains in {name}, shuffled"] = shuffled
        sets[f"chains in {name}, in order"] = [in_order(question) for question in shuffled]
    return sets


def walk_proves(question: Question, rng: Random) -> bool:
    """The control follows rules at random, until it meets a candidate or a dead end."""
    path, children = [question.person], question.problem.children
    while children[path[-1]] and path[-1] not in question.candidates:
        path.append(rng.choice(children[path[-1]]))
    return question.is_proof(path)


def score(planner: LanguagePlanner, questions: Sequence[Question]) -> pd.DataFrame:
    """A row for each question."""
    replies, rng = planner.ask_all(question.text for question in questions), Random(0)
    return pd.DataFrame(
        {
            "steps": len(question.steps),
            "answer right": reply.answer == question.answer,
            "proved": reply.fault is None,
            "a random walk proves it": walk_proves(question, rng),
            "fault": reply.fault,
        }
        for question, reply in zip(questions, replies, strict=True)
    )
