"""Questions in the style of ProsQA (Hao et al., 2024): their text, their files, and new ones.

A question lists rules, and asks which of two nouns a person is. The rules are the edges of a graph,
in which the person reaches exactly one of the two.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from random import Random

from helpers import files
from helpers.inputs.arguments import Count, Flag, checked
from helpers.inputs.samples import Seed, check_count
from helpers.studies.language.question_graphs import (
    MOST_NODES,
    PROOF_STEPS,
    Graph,
    Maker,
    dead_ends,
    twin,
    usual_nodes,
)
from helpers.studies.language.words import nouns
from helpers.tasks.problems import Edge, Node, Problem, children_of, distances, parents_of

WORD = r"(\w[\w'’-]*)"
RULE = re.compile(rf"(?:Every )?{WORD} is an? {WORD} ?\.")
ASKING = re.compile(rf"Is {WORD} an? {WORD} or (?:an? )?{WORD} ?\?")
# No sentence has just one word, so "Tom is a St. Bernard." stays whole.
BETWEEN_SENTENCES = re.compile(r"(?<=[.?!]) ?(?=[^ .?!]+ )")
FILE_LAYOUT = (
    'A ProsQA file is one JSON list of objects with a "question". Convert JSON Lines with '
    'pandas.read_json(old, lines=True).to_json(new, orient="records").'
)


@dataclass(frozen=True)
class Question:
    """Is `person` the one of the two `candidates`, or the other?

    >>> question = Question.parse("Tom is a cat. Max is a hen. Every cat is a pet. "
    ...                           "Is Tom a hen or pet?")
    >>> question.answer, question.is_proof(["Tom", "cat", "pet"])
    ('Tom is a pet.', True)
    """

    rules: tuple[Edge, ...]
    person: str
    candidates: tuple[str, str]

    @classmethod
    def parse(cls, text: str) -> "Question":
        """The question keeps this text, but for its spacing."""
        sentences = BETWEEN_SENTENCES.split(single_spaced(text))
        rules = [_words(RULE, sentence) for sentence in sentences[:-1]]
        person, one, other = _words(ASKING, sentences[-1])
        question = cls(tuple((subject, noun) for subject, noun in rules), person, (one, other))
        vars(question)["sentences"] = sentences  # not a field, so a changed copy is worded anew
        question.problem  # noqa: B018  # refuses a question that has no single answer
        return question

    @cached_property
    def problem(self) -> Problem:
        """The search from the person to the right candidate."""
        children = children_of(self.rules)
        if unknown := [word for word in (self.person, *self.candidates) if word not in children]:
            raise ValueError(f"The question asks about {unknown[0]!r}, which is in no rule.")
        reached = distances(children, self.person)
        right = [noun for noun in self.candidates if noun in reached]
        if len(right) != 1:
            raise ValueError(
                f"The rules make {self.person} {'both' if right else 'neither'} of "
                f"{' and '.join(self.candidates)}. A question must have one right answer."
            )
        # A rule that is said twice, or that says nothing, does no harm.
        edges = [(subject, noun) for subject, noun in dict.fromkeys(self.rules) if subject != noun]
        return Problem(edges, self.person, right[0])

    @cached_property
    def sentences(self) -> list[str]:
        """One for each rule, and then the question. ProsQA writes "a" before a vowel too."""
        kinds = {noun for _, noun in self.rules}
        sentences = []
        for subject, noun in self.rules:
            is_person = subject == self.person or (subject[0].isupper() and subject not in kinds)
            sentences.append(f"{'' if is_person else 'Every '}{subject} is a {noun}.")
        return [*sentences, asking(self.person, self.candidates)]

    @property
    def text(self) -> str:
        return " ".join(self.sentences)

    @property
    def facts(self) -> str:
        return " ".join(self.sentences[:-1])

    @property
    def steps(self) -> list[str]:
        """The sentences of a shortest proof."""
        return [self.sentences[self.rules.index(rule)] for rule in pairwise(self.problem.path)]

    @property
    def answer(self) -> str:
        return f"{self.person} is a {self.problem.goal}."

    def is_proof(self, chain: Sequence[str]) -> bool:
        """Whether stated rules lead along it to the right candidate. It need not be shortest."""
        has_ends = [*chain[:1], *chain[-1:]] == [self.person, self.problem.goal]
        return has_ends and set(pairwise(chain)) <= set(self.rules)


def asking(person: str, candidates: Sequence[Node]) -> str:
    return f"Is {person} a {' or '.join(map(str, candidates))}?"


def single_spaced(text: str) -> str:
    """Also without the byte order mark that an editor may have put in front."""
    return " ".join(text.lstrip("\ufeff").split())


def _words(form: re.Pattern[str], sentence: str) -> tuple[str, ...]:
    if found := form.fullmatch(sentence):
        return found.groups()
    raise ValueError(
        f'The sentence "{sentence[:200]}" is not worded as ProsQA\'s are. Write rules such as '
        '"Tom is a cat." and "Every cat is a pet.", and end with "Is Tom a hen or pet?" '
        "Each name and noun is one word."
    )


def read(file: files.Location) -> list[Question]:
    """From ProsQA's JSON. Only the text of each question is used."""
    try:
        rows = json.loads(files.expand(file).read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{file} is cut short, or is not one JSON value in UTF-8 ({error}). Download or save "
            f"it again. {FILE_LAYOUT}"
        ) from None
    if not isinstance(rows, list) or not all(isinstance(r, dict) and "question" in r for r in rows):
        raise ValueError(f"{file} is no ProsQA file. {FILE_LAYOUT}")
    questions = []
    for number, row in enumerate(rows, 1):
        try:
            questions.append(Question.parse(str(row["question"])))
        except ValueError as error:
            raise ValueError(f"{file}, question {number}: {error}") from None
    return questions


def write(file: files.Location, questions: Question | Iterable[Question]) -> None:
    """As ProsQA's JSON, with the three fields of its text."""
    rows = []
    for question in questions if isinstance(questions, Iterable) else [questions]:
        if not isinstance(question, Question):
            raise ValueError(
                f"{file} was not written: it takes questions, and got a {type(question).__name__}. "
                "Make each from its text with prosqa.Question.parse(text)."
            )
        rows.append({"question": question.text, "answer": question.answer, "steps": question.steps})
    files.write(file, json.dumps(rows, indent=1))


@checked
def sample(n: Count, *, twins: Flag = False, seed: Seed = 0) -> list[Question]:
    """New questions of ProsQA's sizes, in its words.

    >>> (question,) = sample(1, twins=True)
    >>> Question.parse(question.text) == question
    True
    """
    check_count(n, 2 * MOST_NODES)
    rng = Random(f"prosqa {seed}")
    return [draw(rng, twin if twins else dead_ends) for _ in range(n)]


def draw(
    rng: Random,
    make: Maker,
    lengths: dict[int, float] = PROOF_STEPS,
    nodes: int | None = None,
    kinds: str = "prosqa",
) -> Question:
    """One question on a graph from `make`, in the `kinds` of noun that `words.nouns` has.

    `lengths` gives the share of proofs that have each number of steps.
    """
    (steps,) = rng.choices([*lengths], [*lengths.values()])
    while True:
        if graph := make(rng, nodes or usual_nodes(rng), steps):
            return _in_words(rng, graph, nouns(kinds))


def _in_words(rng: Random, graph: Graph, kinds: list[str]) -> Question:
    """Nothing of a node's word, or of a rule's place, depends on the answer."""
    edges, person, *candidates = graph
    names, kinds = (rng.sample(words, len(words)) for words in (nouns("people"), kinds))
    word = {node: (kinds if of else names).pop() for node, of in parents_of(edges).items()}
    rules = [(word[a], word[b]) for a, b in rng.sample(edges, len(edges))]
    one, other = rng.sample(candidates, 2)
    return Question(tuple(rules), word[person], (word[one], word[other]))
