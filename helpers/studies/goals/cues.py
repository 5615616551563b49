"""Small trees in which a cue gives the goal away: the edge into it is listed first."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from helpers.inputs.settings import Options
from helpers.interop.loading import load
from helpers.models.planner import Planner
from helpers.models.transformer import Config
from helpers.running.train import carry_out
from helpers.tasks import queries
from helpers.tasks.forks import star
from helpers.tasks.problems import Node, Problem, Shape
from helpers.tasks.sampling import relabel, sample
from helpers.training.batches import GraphRecipe, Mix
from helpers.training.recipe import Stage

NODES = 7
ARM = 3  # edges, in each of the two arms of a full-size tree
STAGES = {  # by the number of layers; the smaller model grows from two
    3: (Stage(1440, (0, 1), NODES, 48), Stage(2160, (0, 1, 2), NODES, 48)),
    4: (Stage(2000, (0, 1, 2, 3), NODES, 64),),
}


def listing_first(problem: Problem, node: Node) -> Problem:
    """The same problem, with the edge into a node moved to the head of the list."""
    edges = sorted(problem.edges, key=lambda edge: edge[1] != node)
    return Problem.unchecked(edges, problem.start, problem.goal)


def _trees(n: int, seed: int) -> list[Problem]:
    """Held out of training, with two arms of full length."""
    return sample("twin", n, seed=seed, nodes=NODES, labels=NODES, lengths=[ARM])


def agreeing(n: int, seed: int = 0) -> list[Problem]:
    """Trees whose first edge leads into the stated goal."""
    return [listing_first(tree, tree.goal) for tree in _trees(n, seed)]


def disagreeing(n: int, seed: int = 1) -> list[Problem]:
    """Trees whose first edge leads into the end of the other arm."""
    problems = []
    for tree in _trees(n, seed):
        leaves = {node for node, children in tree.children.items() if not children}
        (other_end,) = leaves - {tree.goal}
        problems.append(listing_first(tree, other_end))
    return problems


@dataclass(frozen=True, kw_only=True)
class CuedRecipe(GraphRecipe):
    cue: float  # the share of trees that are given the cue; the rest are in random order

    def graph(self, rng: Random, step: int) -> Shape:
        """Two equal arms. Spare nodes hang anywhere but under the goal."""
        if self.grow and rng.random() < 0.25:  # one long arm, to teach it to look up a child
            edges, start, goal = star(rng, arms=1, length=NODES - 1)
        else:
            edges, start, goal = star(rng, arms=2, length=rng.randint(1, ARM))
        for spare in range(len(edges) + 1, NODES):
            edges.append((rng.choice([node for node in range(spare) if node != goal]), spare))
        rng.shuffle(edges)
        if rng.random() < self.cue:
            edges.sort(key=lambda edge: edge[1] != goal)
        (named,) = relabel(rng, [(edges, start, goal)], NODES, held_out=False)
        return named

    def watched(self, stage: Stage, n: int) -> dict[str, list[Problem]]:
        return {"cue and goal agree": agreeing(n, seed=2)}


def recipe(cue: float, seed: int, layers: int) -> CuedRecipe:
    return CuedRecipe(
        config=Config("trees", layers, 1, 64, NODES, NODES - 1, mlp_width=128),
        preset="cued",
        stages=STAGES[layers],
        cooldown=0.25,
        seed=seed,
        learning_rate=5e-3,
        warmup=50,
        weight_decay=0.05,
        mix=Mix({}, {}, queries.leaves_first, packed=False, plain_weight=1),
        grow=len(STAGES[layers]) > 1,
        cue=cue,
    )


def train(cue: float, seed: int, layers: int, path: Path) -> Planner:
    """A model of three or four layers. The same call again resumes the run, or loads it."""
    carry_out(recipe(cue, seed, layers), path, Options(device="cpu"))
    return load(path)
