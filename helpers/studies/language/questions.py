"""What a language model is asked about one list of ProsQA's kind: a proof, and single steps.

rules                    an opening, which queries share     queries and their answers
Every rempus is a ...    Is Tom a gerpus or impus? Proof:    Tom, rempus, impus, done: Tom is a ...
                                                             yumpus, gerpus
                         Is Tom a lorpus or numpus? Proof:   rempus, zumpus

Any step from which a candidate can be reached is right, since a proof need not be shortest.
"""

from collections.abc import Sequence
from itertools import combinations
from random import Random

from torch import Tensor

from helpers.speed.packing import Line, Written
from helpers.studies.language import prosqa, question_graphs
from helpers.studies.language.prosqa import Question
from helpers.studies.language.replies import CUE, THEN
from helpers.studies.language.text_encoder import TextEncoder
from helpers.tasks.problems import Node, children_of, distances, parents_of
from helpers.training.rows import Packed, SlotLogits

MOST_PAIRS, NODES_A_PAIR = 6, 4  # of candidates, beside the question's own
WORTH = 0.09, 1.69, 5.29, 10.89  # of a fork that is 1, 2, 3, or more rules from a candidate
TWIN_STEPS = {3: 0.5, 4: 0.5}  # longer twins are slow to draw
Pair = tuple[Node, Node]


class AnyRightStep(Packed):
    """The model may choose among the right steps, and need not hedge between them."""

    def loss(self, logits: SlotLogits) -> Tensor:
        log_probs = logits.float().log_softmax(-1).gather(-1, self.answers)
        any_right = log_probs.masked_fill(self.weights == 0, -1e9).logsumexp(-1, keepdim=True)
        return -(any_right * self.weights).sum()


def to_train_on(rng: Random, name: str, nodes: int, kinds: str, draws: int) -> Question:
    """Candidates may lie anywhere, or the model would learn that the answer is a dead end."""
    if name == "twins":
        return prosqa.draw(rng, question_graphs.twin, TWIN_STEPS)
    if name == "short questions" and rng.random() < 0.6:
        return prosqa.draw(rng, question_graphs.chains, {rng.randint(1, 5): 1}, nodes, kinds)
    make = rng.choice((question_graphs.dead_ends, question_graphs.anywhere))
    return min((draw(rng, nodes, kinds, make) for _ in range(draws)), key=lucky_start)


def draw(rng: Random, nodes: int, kinds: str, make: question_graphs.Maker) -> Question:
    """Its proof is long for its size, since such a graph has more forks that need a deep search."""
    steps = min(5, 2 + nodes // 5, nodes - 3) - rng.choice((0, 0, 0, 1, 1, 2))
    return prosqa.draw(rng, make, {max(1, steps): 1}, nodes, kinds)


def lucky_start(question: Question) -> float:
    """The chance that a first step taken at random can begin a proof."""
    problem = question.problem
    return len(problem.possible_steps(problem.start)) / len(problem.children[problem.start])


def _opening(encoder: TextEncoder, person: str, candidates: Sequence[Node]) -> tuple[int, ...]:
    return tuple(encoder.tokens(f" {prosqa.asking(person, candidates)}{CUE}"))


def _first_tokens(encoder: TextEncoder, nodes: Sequence[Node]) -> list[int]:
    return sorted({encoder.step_tokens(node)[0] for node in nodes})


def proof(rng: Random, encoder: TextEncoder, question: Question, plain: float) -> Written:
    """The person, a shortest proof and the answer. A step at a fork weighs 1, others `plain`."""
    problem, node = question.problem, question.problem.start
    answer, ties = encoder.step_tokens(node), []
    while node != problem.goal:
        if len(problem.children[node]) > 1:
            ties.append((len(answer), _first_tokens(encoder, problem.possible_steps(node))))
        node = rng.choice(problem.right_steps(node))
        answer += encoder.step_tokens(node)
    answer += encoder.ending + encoder.tokens(f"{THEN} {question.answer}")
    weights = [1 if place in dict(ties) else plain for place in range(len(answer))]
    opening = _opening(encoder, question.person, question.candidates)
    return Written(answer[:-1], answer, weights, ties, problem.distance[problem.start], opening)


def _forks(
    children: dict[Node, list[Node]], behind: dict[Node, dict[Node, int]], pair: Pair
) -> list[tuple[Node, Node]]:
    """Those at which a step can lead to neither candidate, each with the nearer candidate."""
    leading = behind[pair[0]] | behind[pair[1]]
    return [
        (node, min(pair, key=lambda noun: behind[noun].get(node, len(children))))
        for node in leading
        if not all(child in leading for child in children[node]) and node not in pair
    ]


def _stop(
    rng: Random,
    encoder: TextEncoder,
    children: dict[Node, list[Node]],
    pair: Pair,
    opening: tuple[int, ...],
) -> list[Written]:
    """A proof ends at a candidate, even if a rule leads on from it."""
    inner = [noun for noun in pair if children[noun]]
    if not inner:
        return []
    tokens = encoder.step_tokens(rng.choice(inner))
    return [Written(tokens, encoder.ending[:1], [0.5], [], 0, opening)]


def line(rng: Random, encoder: TextEncoder, question: Question, plain: float, near: float) -> Line:
    """A question and its proof. Then steps from other forks, toward these and other candidates.

    `near` is the share that is asked of the forks right beside a candidate.
    """
    children, parents = children_of(question.rules), parents_of(question.rules)
    behind = {noun: distances(parents, noun) for noun in children if parents[noun]}
    asked: set[tuple[Node, Node]] = set()

    def worth(pair: Pair) -> float:
        """That of its forks which have not been asked about yet, with some luck."""
        new = (behind[goal][node] for node, goal in forks[pair] if (node, goal) not in asked)
        return sum(WORTH[min(far, len(WORTH)) - 1] for far in new) * (0.5 + rng.random())

    apart = [(a, b) for a, b in combinations(behind, 2) if not (a in behind[b] or b in behind[a])]
    queries = [proof(rng, encoder, question, plain)]
    pair: Pair = question.candidates
    forks = {two: _forks(children, behind, two) for two in (pair, *apart)}
    opening = queries[0].opening
    for _ in range(1 + min(MOST_PAIRS, len(children) // NODES_A_PAIR)):
        for node, goal in forks[pair]:
            asked.add((node, goal))
            if (far := behind[goal][node]) > 1 or rng.random() < near:
                leading = [c for c in children[node] if any(c in behind[noun] for noun in pair)]
                right, tokens = _first_tokens(encoder, leading), encoder.step_tokens(node)
                queries.append(Written(tokens, right[:1], [1], [(0, right)], far, opening))
        queries += _stop(rng, encoder, children, pair, opening)
        pair = max(apart, key=worth)
        opening = _opening(encoder, question.person, rng.sample(pair, 2))
    return Line(encoder.prompt_tokens(question.facts), queries)
