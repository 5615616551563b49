"""Questions in the style of ProsQA (Hao et al., 2024), and *twin* questions that have no shortcut.

A question lists rules, and asks which of two nouns a person is. The rules are the edges of a graph
without cycles, whose sources are people, and the person reaches exactly one of the two.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from random import Random

from helpers import files
from helpers.inputs.arguments import Count, Flag, checked
from helpers.inputs.samples import Seed, check_count
from helpers.studies.language.words import nouns
from helpers.tasks.problems import Edge, Node, Problem, children_of, distances, parents_of

RULE = re.compile(r"(?:Every )?(\w+) is an? (\w+)\.")
WHOLE = re.compile(
    rf"(?:{RULE.pattern} )+Is (?P<who>\w+) an? (?P<one>\w+) or (?:an? )?(?P<other>\w+)\?"
)
# These follow the statistics of ProsQA's validation set.
NODES, NODES_SPREAD, FEWEST_NODES, MOST_NODES = 23, 2.5, 17, 28
MOST_RULES = 50
PROOF_STEPS = {3: 0.41, 4: 0.44, 5: 0.12, 6: 0.03}
PARENTS = {0: 0.025, 1: 0.43, 2: 0.31, 3: 0.16, 4: 0.055, 5: 0.02}  # a node with none is a person
# As in its paper, a new node keeps apart from the first person's nodes, the second's, or neither.
KEPT_APART = {0: 0.35, 1: 0.35, None: 0.3}

Graph = tuple[list[Edge], Node, Node, Node]  # the rules, the person, and the right and wrong noun
Maker = Callable[[Random, int, int], Graph | None]  # given the nodes, and the steps of the proof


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


def _reached(edges: list[Edge], person: Node, leaves_only: bool) -> dict[Node, int]:
    """The nouns that a person is, with their distances."""
    children = children_of(edges)
    reached = distances(children, person) if person in children else {}
    return {n: far for n, far in reached.items() if far and not (leaves_only and children[n])}


def anywhere(rng: Random, nodes: int, steps: int, leaves_only: bool = False) -> Graph | None:
    """The right noun belongs to the first person alone, and the wrong one to the second."""
    edges = _grown(rng, nodes)
    ours, theirs = _reached(edges, 0, leaves_only), _reached(edges, 1, leaves_only)
    right = [noun for noun in ours if noun not in theirs and ours[noun] == steps]
    wrong = [noun for noun in theirs if noun not in ours]
    return (edges, 0, rng.choice(right), rng.choice(wrong)) if right and wrong else None


def dead_ends(rng: Random, nodes: int, steps: int) -> Graph | None:
    """As in ProsQA, where no rule leads out of either candidate."""
    return anywhere(rng, nodes, steps, leaves_only=True)


def chains(rng: Random, nodes: int, steps: int) -> Graph:
    """One chain of rules for each of two people. The first goes on past the right noun."""
    ours = range(steps + 1 + rng.randint(1, 3))
    theirs = range(len(ours), max(nodes, len(ours) + 2))
    return [*pairwise(ours), *pairwise(theirs)], 0, steps, rng.choice(theirs[1:])


def twin(rng: Random, nodes: int, steps: int) -> Graph | None:
    """A graph in which only the direction of rules tells the candidates apart.

    The nodes of every proof are doubled, which gives two people and two candidates. At one depth
    they are copied four times, as a bridge from each person's half to each candidate's half:

        Tom -> a -> b -> right        Tom -> c <- d -> wrong
        Max -> e -> d -> wrong        Max -> f <- b -> right

    With direction ignored, exchanging the candidates' halves leaves the graph as it was. With
    direction, so does exchanging the people's halves too. So a measure must use both the direction
    and who is asked, or it gives the candidates equal scores.
    """
    edges = _grown(rng, max(nodes - 10, 8 + steps))  # a long proof is rare in a small graph
    leaves = [leaf for leaf, far in _reached(edges, 0, leaves_only=True).items() if far == steps]
    if not leaves:
        return None
    leaf, parents = rng.choice(leaves), parents_of(edges)
    ahead, behind = distances(children_of(edges), 0), distances(parents, leaf)
    # The person's twin reaches only the wrong noun, so someone else must be as near to both.
    if not any(node != 0 and not parents[node] and behind[node] <= steps for node in behind):
        return None
    bridge = rng.randint(1, steps - 2)
    past = {node: ahead[node] - bridge for node in ahead if node in behind}
    depths = [(past[a], past[b]) for a, b in edges if a in past and b in past]
    if any(later < earlier and later <= 0 <= earlier for earlier, later in depths):
        return None  # a proof that turned back could change halves

    def copy(node: Node, person: int, candidate: int) -> Node:
        if node not in past:
            return node
        return node, person if past[node] <= 0 else None, candidate if past[node] >= 0 else None

    rules = []
    for (a, b), person, candidate in product(edges, (0, 1), (0, 1)):
        rule = copy(a, person, candidate), copy(b, person, candidate)
        is_closed = person != candidate and past.get(a) == 0 and past.get(b, 0) > 0
        rules.append(rule[::-1] if is_closed else rule)
    rules = list(dict.fromkeys(rules))
    if len(children_of(rules)) > MOST_NODES or len(rules) > MOST_RULES:
        return None
    return rules, copy(0, 0, 0), copy(leaf, 0, 0), copy(leaf, 0, 1)


def _in_words(rng: Random, graph: Graph, kinds: list[str]) -> Question:
    """Nothing of a node's word, or of a rule's place, depends on the answer."""
    edges, person, *candidates = graph
    names, kinds = (rng.sample(words, len(words)) for words in (nouns("people"), kinds))
    word = {node: (kinds if of else names).pop() for node, of in parents_of(edges).items()}
    rules = [(word[a], word[b]) for a, b in rng.sample(edges, len(edges))]
    one, other = rng.sample(candidates, 2)
    return Question(tuple(rules), word[person], (word[one], word[other]))
