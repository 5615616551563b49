"""Causal scrubbing (Chan et al. 2022) for trees, at the fork at the root.

A hypothesis names, for each layer, the nodes on which its attention output at the fork depends. If
it is right, that output can be taken from a *donor*: any tree that agrees on those nodes.

Three choices keep a wrong hypothesis from passing:

- The outputs are written into the same tree with *another goal*. So a route that the hypothesis
  leaves out, such as a second search on the colon, cannot supply the answer.
- Every *depth* is tested: layers 0 to k are written, and the rest run on them. With all layers
  written, a last donor that has the right answer passes whatever the others hold.
- The measure is the chance of the right step. The loss of a confident mistake is so large that,
  beside it, a coin toss looks nearly perfect.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from random import Random
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from helpers.analysis.interventions import Edit, Site, intervene
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.stats import UNDEFINED, Estimate, estimate
from helpers.tasks.problems import Node, Problem, Shape, distances
from helpers.tasks.sampling import is_held_out

TOLERANCE = 0.1  # the largest miss that is accepted; a coin toss misses by about 0.5
LEAST_SPAN = 0.5  # if the goal changes the chance of the right step by less, nothing is judged
OWN, COIN = "own outputs", "coin toss"  # the two controls that every result holds
Kept = Callable[[Problem], Collection[Node]]


class Clause(NamedTuple):
    """What a hypothesis says of one layer: the nodes that a donor must keep, in their places.

    To keep the fork's children in their places is to keep the answer. With `either_way`, the goal
    lies under the other child in half of the donors.

    >>> Clause(lambda problem: problem.path[-2:]).kept(Problem([(0, 1), (1, 2)], 0, 2))
    [1, 2]
    """

    kept: Kept
    either_way: bool = False


Hypothesis = Sequence[Clause]  # a clause for each layer
NOTHING = Clause(lambda problem: [])
RIGHT_CHILD = Clause(lambda problem: [problem.path[1]])
ANSWER = Clause(lambda problem: problem.path[:2])  # the start and the right child


@cache  # equal clauses share their donors
def ancestors(*steps: int) -> Clause:
    """Keep the nodes so many steps back from the goal, as far as the path goes. The goal is 0.

    >>> ancestors(0, 2, 5).kept(Problem([(7, 8), (8, 9)], start=7, goal=9))
    [9, 7]
    """
    return Clause(lambda problem: [problem.path[-1 - k] for k in steps if k < len(problem.path)])


def lookalike(problem: Problem, kept: Collection[Node], rng: Random) -> Shape:
    """A random tree with a path of the same length, in which the kept nodes have the same places.

    Edges between kept nodes stay, in the same relative order. All else is drawn afresh: the other
    labels, the shape off the path, and the order of the list. Kept nodes off the path need kept
    parents.
    """
    free = [node for node in problem.children if node not in kept]
    rng.shuffle(free)
    path = [node if node in kept else free.pop() for node in problem.path]
    fixed = [(a, b) for a, b in problem.edges if a in kept and b in kept]
    edges = list(dict.fromkeys([*fixed, *pairwise(path)]))
    chain = rng.randint(1, len(free)) if free else 0
    for index, node in enumerate(free):  # as in `deep`: a decoy chain, and then the rest
        sources = [a for a, _ in edges]
        room = [
            n for n in (path[0], *(b for _, b in edges)) if sources.count(n) < 2 and n != path[-1]
        ]
        if index >= chain:
            edges.append((rng.choice(room), node))
        elif index:
            edges.append((free[index - 1], node))
        else:
            edges.append((path[0] if path[0] in room else rng.choice(room), node))
    rng.shuffle(edges)
    in_order = iter(fixed)
    return [next(in_order) if edge in fixed else edge for edge in edges], path[0], path[-1]


def _lookalikes(problems: Sequence[Problem], kept: Kept, seed: int) -> list[Problem]:
    rng, found = Random(seed), []
    for problem in problems:
        nodes = kept(problem)
        draws = (lookalike(problem, nodes, rng) for _ in range(200))
        found.append(next((Problem(*tree) for tree in draws if is_held_out(tree[0])), problem))
    return found


def donors(planner: Planner, batch: Batch, hypothesis: Kept, seed: int) -> Batch:
    """A held-out lookalike of each tree: the tree itself, if its class has no other.

    >>> planner = helpers.load("trees")
    >>> batch = planner.encode_prompts(planner.sample("deep", 1))
    >>> donors(planner, batch, ancestors(0).kept, seed=0).problems[0].goal == batch.problems[0].goal
    True
    """
    return planner.encode_prompts(_lookalikes(batch.problems, hypothesis, seed))


def fork_loss(
    planner: Planner, batch: Batch, edits: Sequence[Edit] = ()
) -> Float[Tensor, " batch"]:
    """Cross-entropy of the first step. It is too lenient to score a hypothesis: see `scrub`.

    >>> planner = helpers.load("trees")
    >>> fork_loss(planner, planner.encode_prompts("0>3,3>5,0>2|5:0")).shape
    torch.Size([1])
    """
    steps = batch.step_ids([problem.path[1] for problem in batch.problems])
    return cross_entropy(intervene(planner, batch, edits), steps, reduction="none")


def other_goal(problem: Problem) -> Problem:
    """The same tree and start, with the leaf of the other branch that is most nearly as deep.

    >>> str(other_goal(Problem([(0, 1), (0, 2), (2, 3)], start=0, goal=1)))
    '0>1,0>2,2>3|3:0'
    """
    children = problem.children
    is_tree = len(distances(children, problem.start)) == len(children) == len(problem.edges) + 1
    if not is_tree or len(children[problem.start]) != 2 or problem.goal == problem.start:
        raise ValueError(
            f"Cannot scrub {problem}: it needs a tree that starts at its root, with two children "
            "there and the goal under one. Sample `deep` trees with `lengths=range(2, 14)`."
        )
    (wrong,) = set(children[problem.start]) - {problem.path[1]}
    depth = distances(children, wrong)
    leaves = [node for node in depth if not children[node]]
    goal = min(leaves, key=lambda leaf: abs(depth[leaf] + 1 - problem.distance[problem.start]))
    return Problem(problem.edges, problem.start, goal)


def _other_way(problem: Problem) -> Problem:
    """The fork's two edges as they were, and all that hangs from its children exchanged."""
    one, other = problem.children[problem.start]
    swap = {one: other, other: one}
    edges = [(swap.get(source, source), target) for source, target in problem.edges]
    return Problem(edges, problem.start, swap.get(problem.goal, problem.goal))


def draw_donors(problems: Sequence[Problem], clause: Clause, *, seed: int) -> list[Problem]:
    """For each tree, a held-out one that agrees with it on the clause and on the path's length.

    >>> problems = helpers.sample("deep", 1, lengths=[5])
    >>> draw_donors(problems, ANSWER, seed=0)[0].path[:2] == problems[0].path[:2]
    True
    """
    if clause.either_way:
        coin = Random(f"either way {seed}")
        problems = [_other_way(p) if coin.random() < 0.5 else p for p in problems]
    return _lookalikes(problems, clause.kept, seed)


@dataclass(frozen=True)
class Scrubbing:
    """Each tree's chance of the right step, as `scrub` measured it."""

    baseline: Float[Tensor, " tree"]  # given the other goal, with nothing written
    intact: Float[Tensor, " tree"]
    chances: dict[str, Float[Tensor, "tree depth"]]  # by hypothesis, and for OWN and COIN

    def __len__(self) -> int:
        return len(self.intact)

    def only(self, trees: Bool[Tensor, " tree"]) -> "Scrubbing":
        """The result on some of the trees."""
        chances = {name: chance[trees] for name, chance in self.chances.items()}
        return Scrubbing(self.baseline[trees], self.intact[trees], chances)

    @property
    def depths(self) -> range:
        return range(self.chances[OWN].shape[1])

    def _scaled(self, change: Float[Tensor, " tree"]) -> Estimate:
        """As a share of what the goal changes: undefined if the model hardly follows the goal."""
        span = self.intact - self.baseline
        return estimate(change, per=span) if span.mean() >= LEAST_SPAN else UNDEFINED

    def score(self, name: str, depth: int) -> Estimate:
        """With layers 0 to `depth` written: 0 for the baseline, and 1 for the intact model."""
        return self._scaled(self.chances[name][:, depth] - self.baseline)

    def miss(self, name: str, depth: int) -> Estimate:
        """How far the donors' outputs are from doing what the tree's own do, on the score's scale.

        It is taken tree by tree, so that too much on one cannot make up for too little on another.
        """
        gap = self.chances[name][:, depth] - self.chances[OWN][:, depth]
        return self._scaled(gap.abs())

    def worst_depth(self, name: str) -> int:
        return int((self.chances[name] - self.chances[OWN]).abs().sum(0).argmax())

    def verdict(self, name: str) -> str:
        """The verdict of the misses' 95% intervals.

        It is `accepted` if all are within TOLERANCE, `rejected` if one is wholly beyond it, and
        otherwise `inconclusive`. A model that hardly follows the goal gets `not applicable`.
        """
        misses = [self.miss(name, depth) for depth in self.depths]
        if not misses[0].n:
            return "not applicable"
        if any(miss.low > TOLERANCE for miss in misses):
            return "rejected"
        return "accepted" if all(miss.high <= TOLERANCE for miss in misses) else "inconclusive"

    def scores(self) -> pd.DataFrame:
        """An `Estimate` for each hypothesis and depth."""
        rows = {name: [self.score(name, depth) for depth in self.depths] for name in self.chances}
        table = pd.DataFrame({name: pd.Series(row) for name, row in rows.items()}).T
        return table.rename_axis(columns="last layer written")

    def verdicts(self) -> pd.DataFrame:
        """For each hypothesis, the verdict and what it rests on, as text."""
        rows = {
            name: {
                "score, all layers written": str(self.score(name, self.depths[-1])),
                "worst miss": str(self.miss(name, self.worst_depth(name))),
                "at depth": self.worst_depth(name),
                "verdict": self.verdict(name),
                "n": len(self),
            }
            for name in self.chances
            if name != OWN
        }
        return pd.DataFrame(rows).T


def _check_hypotheses(planner: Planner, hypotheses: Mapping[str, Hypothesis]) -> None:
    layers = planner.config.layers
    for name, clauses in hypotheses.items():
        if name in (OWN, COIN):
            raise ValueError(f"{name!r} is the name of a control. Give the hypothesis another.")
        if len(clauses) != layers or not all(isinstance(clause, Clause) for clause in clauses):
            raise ValueError(
                f"The hypothesis {name!r} needs a Clause for each of the model's {layers} layers. "
                "Give NOTHING for a layer that does not matter."
            )


def scrub(
    planner: Planner, problems: Sequence[Problem], hypotheses: Mapping[str, Hypothesis]
) -> Scrubbing:
    """Test hypotheses, by name, on trees whose root has two children.

    Acceptance says that the nodes named are enough. It does not say that all of them are needed.

    >>> planner = helpers.load("handbuilt")
    >>> hypotheses = {"true": true_hypothesis(planner), "answer only": [ANSWER] * 6}
    >>> result = scrub(planner, at_full_reach(planner, 20), hypotheses)
    >>> result.verdict("true"), result.verdict("answer only")
    ('accepted', 'rejected')
    """
    _check_hypotheses(planner, hypotheses)
    batch = planner.encode_prompts(problems)
    misled = planner.encode_prompts([other_goal(problem) for problem in batch.problems])
    right = batch.step_ids([problem.path[1] for problem in batch.problems])
    sites = [Site("attn_out", layer, misled.path) for layer in range(planner.config.layers)]

    def chance(prompts: Batch, edits: Sequence[Edit] = ()) -> Float[Tensor, " tree"]:
        return intervene(planner, prompts, edits).softmax(-1)[torch.arange(len(right)), right]

    def by_depth(edits: Sequence[Edit]) -> Float[Tensor, "tree depth"]:
        return torch.stack([chance(misled, edits[: site.layer + 1]) for site in sites], 1)

    @cache
    def from_donors(site: Site, clause: Clause) -> Edit:
        drawn = planner.encode_prompts(draw_donors(batch.problems, clause, seed=site.layer))
        # Donors are run once, so nothing of them is worth remembering. `keep` stops at this layer.
        output = intervene(planner, drawn, read=site.hook, keep=lambda x, rows: x[:, drawn.start])
        return Edit(site, output)

    own = [Edit(site, intervene(planner, batch, read=site.hook)) for site in sites]
    chances = {OWN: by_depth(own)}
    for name, clauses in hypotheses.items():
        chances[name] = by_depth(list(map(from_donors, sites, clauses)))
    chances[COIN] = torch.full_like(chances[OWN], 0.5)
    return Scrubbing(baseline=chance(misled), intact=chance(batch), chances=chances)


def _design(planner: Planner) -> dict[str, Any]:
    if "design" not in planner.info:
        raise ValueError('Only a hand-built model has a known design. Load "handbuilt".')
    return planner.info["design"]


def true_hypothesis(planner: Planner) -> list[Clause]:
    """Of a hand-built model: each layer keeps only what it writes, which at the fork is one node.

    >>> true_hypothesis(helpers.load("handbuilt"))[2:] == [
    ...     ancestors(2), ancestors(3), NOTHING, RIGHT_CHILD
    ... ]
    True
    """
    design = _design(planner)
    searching = [design["copy"], *design["back"]]
    clauses = {layer: ancestors(k) for k, layer in enumerate(searching)}
    if design["colon"]:  # the colon hands over its whole trail at once
        clauses[design["pick"] - 1] = ancestors(*range(len(searching)))
    clauses[design["pick"]] = RIGHT_CHILD
    return [clauses.get(layer, NOTHING) for layer in range(planner.config.layers)]


def at_full_reach(planner: Planner, n: int) -> list[Problem]:
    """`deep` trees that need every step of a hand-built model, and whose other goal it can find.

    >>> len(at_full_reach(helpers.load("handbuilt"), 1)[0].path) - 1
    4
    """
    trees = planner.stream("deep", lengths=[len(_design(planner)["back"]) + 1])
    return list(islice((p for p in trees if len(other_goal(p).path) <= len(p.path)), n))
