"""Pairs of questions that differ in two words and call for different first steps, as batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from random import Random

import networkx as nx
import torch

from helpers.analysis.pairs import Pairs
from helpers.inputs.formats import COLON, NONE, SEPARATOR, START
from helpers.models.batches import Batch
from helpers.models.encoders import Row
from helpers.studies.language import prosqa, question_graphs, replies
from helpers.studies.language.planner import LanguagePlanner
from helpers.studies.language.prosqa import Question
from helpers.tasks.problems import Node

Crossed = tuple[Question, Question]


def first_steps(question: Question) -> list[Node]:
    """Those with which any proof can begin."""
    return question.problem.possible_steps(question.person)


def cross(question: Question, back: int) -> Question | None:
    """A rule of the proof swaps subjects with another, so that only a new first step is right.

    The rule is so many `back` from the answer, which stays the same and as far away.
    """
    path = question.problem.path
    subject, noun = rule = path[-back - 1], path[-back]
    for other in question.rules:
        swapped = {rule: (other[0], noun), other: (subject, other[1])}
        new = replace(question, rules=tuple(swapped.get(r, r) for r in question.rules))
        graph = nx.DiGraph(new.rules)
        if str(other[0]).istitle() or len(graph.edges) < len(new.rules):
            continue
        reached = nx.descendants(graph, new.person).intersection(new.candidates)
        if reached == {path[-1]} and nx.is_directed_acyclic_graph(graph):
            steps = first_steps(new)
            if len(new.problem.path) == len(path) and len(steps) == 1 and steps != path[1:2]:
                return new
    return None


def crossed_questions(length: int) -> Iterator[list[Crossed]]:
    """New questions with one right first step, each crossed at every rule after the person's."""
    rng = Random("crossed")
    while True:
        question = prosqa.draw(rng, question_graphs.dead_ends, {length: 1})
        if len(first_steps(question)) == 1:
            others = [cross(question, back) for back in range(1, length)]
            if all(others):
                yield [(question, other) for other in others if other]


def _row(planner: LanguagePlanner, question: Question) -> Row:
    """The prompt as `ask` gives it, and the person. A full stop ends each rule."""
    encoder = planner.encoder
    rules, (stop,) = encoder.prompt_tokens(question.facts), encoder.tokens(".")
    asked = replies.prompt(encoder, question.text).tokens[len(rules) :]
    person = encoder.step_tokens(question.person)
    edges = [*accumulate((token == stop for token in rules[:-1]), initial=0)]
    edges[0] = NONE if encoder.format.preamble else 0  # the start token is in no rule
    parts = [SEPARATOR] * len(rules) + [COLON] * len(asked) + [START] * len(person)
    return Row(rules + asked + person, edges + [NONE] * len(asked + person), parts)


def line_up(planner: LanguagePlanner, crossed: Sequence[Crossed]) -> Pairs:
    """As `helpers.analysis.pairs.line_up`, in ProsQA's words."""
    batches = (
        Batch(
            planner.encoder,
            [question.problem for question in side],
            [[question.person] for question in side],
            [_row(planner, question) for question in side],
        )
        for side in zip(*crossed, strict=True)
    )
    steps = [[planner.encoder.step_tokens(*first_steps(q))[0] for q in pair] for pair in crossed]
    return Pairs(planner, next(batches), next(batches), torch.tensor(steps))
