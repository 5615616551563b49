"""Questions in the style of ProsQA (Hao et al., 2024), and *twin* questions that have no shortcut.

A question lists rules, and asks which of two nouns a person is. The rules are the edges of a graph
without cycles, whose sources are people, and the person reaches exactly one of the two.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from random import Random

from helpers import files
from helpers.arguments import Count, Flag, checked
from helpers.tasks.problems import Edge, Node, Problem, children_of, distances, parents_of
from helpers.tasks.sampling import Seed, check_count
from helpers.tasks.words import nouns

RULE = re.compile(r"(?:Every )?(\w+) is an? (\w+)\.")
WHOLE = re.compile(
    rf"(?:{RULE.pattern} )+Is (?P<who>\w+) an? (?P<one>\w+) or (?:an? )?(?P<other>\w+)\?"
)
# These follow the statistics of ProsQA's validation set.
NODES, NODES_SPREAD, FEWEST_NODES, MOST_NODES = 23, 2.5, 17, 28
PROOF_STEPS = {3: 0.41, 4: 0.44, 5: 0.12, 6: 0.03}
PARENTS = {0: 0.025, 1: 0.43, 2: 0.31, 3: 0.16, 4: 0.055, 5: 0.02}  # a node with none is a person
# As in its paper, a new node keeps apart from the first person's nodes, the second's, or neither.
KEPT_APART = {0: 0.35, 1: 0.35, None: 0.3}
WEAVES = 20  # that are tried on one graph, for a twin question

Graph = tuple[list[Edge], Node, Node, Node]  # the rules, the person, and the right and wrong noun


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
        if not (found := WHOLE.fullmatch(" ".join(text.split()))):
            raise ValueError(
                f'The question that ends "{text[-60:]}" is not worded as ProsQA\'s are, as in '
                '"Tom is a cat. Every cat is a pet. Max is a hen. Is Tom a hen or pet?"'
            )
        question = cls(tuple(RULE.findall(found[0])), found["who"], (found["one"], found["other"]))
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
        return Problem(self.rules, self.person, right[0])

    @property
    def text(self) -> str:
        return f"{self.facts} {asking(self.person, self.candidates)}"

    @property
    def facts(self) -> str:
        return " ".join(map(_sentence, self.rules))

    @property
    def answer(self) -> str:
        return _sentence((self.person, self.problem.goal))

    def is_proof(self, chain: Sequence[str]) -> bool:
        """Whether stated rules lead along it to the right candidate. It need not be shortest."""
        has_ends = [*chain[:1], *chain[-1:]] == [self.person, self.problem.goal]
        return has_ends and set(pairwise(chain)) <= set(self.rules)


def asking(person: str, candidates: Sequence[Node]) -> str:
    return f"Is {person} a {' or '.join(map(str, candidates))}?"


def _sentence(rule: Edge) -> str:
    """ProsQA writes "a" before a vowel too."""
    subject, noun = rule
    return f"{'' if subject[0].isupper() else 'Every '}{subject} is a {noun}."


def read(file: files.Location) -> list[Question]:
    """From ProsQA's JSON. Only the text of each question is used."""
    rows, questions = json.loads(files.expand(file).read_bytes()), []
    if not isinstance(rows, list) or not all(isinstance(r, dict) and "question" in r for r in rows):
        raise ValueError(f'{file} is no ProsQA file, which is a list of objects with a "question".')
    for number, row in enumerate(rows, 1):
        try:
            questions.append(Question.parse(str(row["question"])))
        except ValueError as error:
            raise ValueError(f"{file}, question {number}: {error}") from None
    return questions


def write(file: files.Location, questions: Sequence[Question]) -> None:
    """As ProsQA's JSON, with the three fields of its text."""
    steps = ([*map(_sentence, pairwise(question.problem.path))] for question in questions)
    rows = [
        {"question": question.text, "answer": question.answer, "steps": proof}
        for question, proof in zip(questions, steps, strict=True)
    ]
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
    return [draw(rng, twins) for _ in range(n)]


def draw(
    rng: Random,
    twins: bool = False,
    lengths: dict[int, float] = PROOF_STEPS,
    nodes: int | None = None,
    kinds: str = "prosqa",
) -> Question:
    """One question, in the `kinds` of noun that `words.nouns` has.

    `lengths` gives the share of proofs that have each number of steps.
    """
    (steps,) = rng.choices([*lengths], [*lengths.values()])
    while True:
        if graph := (_twins if twins else _plain)(rng, nodes or usual_nodes(rng), steps):
            return _in_words(rng, graph, nouns(kinds))


def usual_nodes(rng: Random) -> int:
    return min(MOST_NODES, max(FEWEST_NODES, round(rng.gauss(NODES, NODES_SPREAD))))


def _grown(rng: Random, nodes: int) -> list[Edge]:
    """Nodes 0 and 1 are people. Each new node hangs from older ones, and deep ones more often."""
    depth, people, edges = [0, 0], [{0}, {1}], []
    for node in range(2, nodes):
        (count,) = rng.choices([*PARENTS], [*PARENTS.values()])
        (avoided,) = rng.choices([*KEPT_APART], [*KEPT_APART.values()])
        allowed = [old for old in range(node) if avoided not in people[old]]
        # Sorting by these draws picks in proportion to the weights, and never one twice.
        parents = sorted(allowed, key=lambda old: rng.expovariate(1 + 1.5 * depth[old]))[:count]
        edges += [(parent, node) for parent in parents]
        depth.append(1 + max((depth[parent] for parent in parents), default=-1))
        people.append(set().union(*(people[parent] for parent in parents)))
    return edges


def _leaves(edges: list[Edge], person: Node) -> dict[Node, int]:
    """Those that a person reaches, with their distances."""
    children = children_of(edges)
    reached = distances(children, person) if person in children else {}
    return {node: distance for node, distance in reached.items() if not children[node]}


def _plain(rng: Random, nodes: int, steps: int) -> Graph | None:
    """The right noun belongs to the first person alone, and the wrong one to the second."""
    edges = _grown(rng, nodes)
    ours, theirs = _leaves(edges, 0), _leaves(edges, 1)
    right = [leaf for leaf in ours if leaf not in theirs and ours[leaf] == steps]
    wrong = [leaf for leaf in theirs if leaf not in ours]
    return (edges, 0, rng.choice(right), rng.choice(wrong)) if right and wrong else None


def _twins(rng: Random, nodes: int, steps: int) -> Graph | None:
    """Two copies of a graph of half the size, woven together. The candidates are a leaf's copies.

    An edge either stays within each copy or crosses both ways, so exchanging the copies leaves the
    graph as it was. Only the edges from the person to the leaf may not cross.
    """
    edges = _grown(rng, max(round(nodes / 2), 8 + steps))  # a long proof is rare in a small graph
    if not (leaves := [leaf for leaf, far in _leaves(edges, 0).items() if far == steps]):
        return None
    leaf, parents = rng.choice(leaves), parents_of(edges)
    ahead, behind = distances(children_of(edges), 0), distances(parents, leaf)
    # The person's twin reaches only the wrong noun, so someone else must be as near to both.
    if not any(node != 0 and not parents[node] and behind[node] <= steps for node in behind):
        return None
    for _ in range(WEAVES):
        cross = {(a, b): not (a in ahead and b in behind) and rng.random() < 0.5 for a, b in edges}
        woven = [((a, side), (b, side ^ cross[a, b])) for a, b in edges for side in (0, 1)]
        # Nor may a search that ignores the rules' direction come to one candidate sooner.
        away = distances(children_of([*woven, *((b, a) for a, b in woven)]), (0, 0))
        if away[leaf, 0] == away.get((leaf, 1)):
            return woven, (0, 0), (leaf, 0), (leaf, 1)
    return None


def _in_words(rng: Random, graph: Graph, kinds: list[str]) -> Question:
    """Nothing of a node's word, or of a rule's place, depends on the answer."""
    edges, person, *candidates = graph
    names, kinds = (rng.sample(words, len(words)) for words in (nouns("people"), kinds))
    word = {node: (kinds if of else names).pop() for node, of in parents_of(edges).items()}
    rules = [(word[a], word[b]) for a, b in rng.sample(edges, len(edges))]
    one, other = rng.sample(candidates, 2)
    return Question(tuple(rules), word[person], (word[one], word[other]))
