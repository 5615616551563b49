"""Does a tree model solve trees of shapes that it never saw? Writes data/shapes.json.

    python scripts/hold_out_shapes.py

The usual split holds out labellings, so a test tree may be a training tree with its nodes renamed.
This trains one `quick` model that never sees one shape in four, under any labels, and scores it on
both kinds of shape. If it is interrupted, run it again to resume.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

import pandas as pd

import helpers
from helpers import files
from helpers.inputs.recipes import make_recipe
from helpers.inputs.settings import Options
from helpers.models.planner import Planner
from helpers.running.train import carry_out
from helpers.tasks.problems import Edge, Node, Problem, Shape, children_of
from helpers.tasks.sampling import stream
from helpers.training.batches import GraphRecipe

ONE_IN = 4  # shapes is held out
N = 2000  # trees of each family, on each side of the split
PATIENCE = 100  # trees drawn for each one that is wanted


def canonical_form(edges: Sequence[Edge]) -> str:
    """Nested brackets, which two rooted trees share if they differ only in labels and order."""
    children = children_of(edges)
    (root,) = children.keys() - {target for _, target in edges}

    def brackets(node: Node) -> str:
        return "(" + "".join(sorted(map(brackets, children[node]))) + ")"

    return brackets(root)


def has_held_out_shape(edges: Sequence[Edge]) -> bool:
    return hashlib.sha256(canonical_form(edges).encode()).digest()[0] % ONE_IN == 0


@dataclass(frozen=True, kw_only=True)
class RecipeWithoutSomeShapes(GraphRecipe):
    one_shape_in: int = ONE_IN  # stored, so that no ordinary run is taken for this one

    def listed(self, rng: Random, shape: Shape, order: str, step: int) -> Shape | None:
        # After None, the family and the size are drawn again too. So training moves on even where
        # a family has only one shape of some size, and that shape is held out.
        if has_held_out_shape(shape[0]):
            return None
        return super().listed(rng, shape, order, step)


def recipe_without_some_shapes(preset: str) -> RecipeWithoutSomeShapes:
    return RecipeWithoutSomeShapes(**vars(make_recipe("trees", preset)))


def draw(family: str, nodes: int, held_out: bool, n: int) -> list[Problem]:
    """`n` trees from one side of the split. On both sides, their labellings are new."""
    drawn = islice(stream(family, nodes=nodes), PATIENCE * n)
    wanted = (tree for tree in drawn if has_held_out_shape(tree.edges) == held_out)
    trees = list(islice(wanted, n))
    if len(trees) < n:
        raise ValueError(f"{family} trees of {nodes} nodes have too few shapes. Use more nodes.")
    return trees


def score(planner: Planner, family: str, held_out: bool, n: int) -> dict[str, object]:
    trees = draw(family, planner.config.nodes, held_out, n)
    return {
        "family": family,
        "held_out": held_out,
        "shapes": len({canonical_form(tree.edges) for tree in trees}),
        "n": n,
        "right": sum(map(Problem.is_shortest, trees, planner.solve(trees))),
    }


def main(preset: str, checkpoint: Path, record: Path, n: int = N) -> None:
    carry_out(recipe_without_some_shapes(preset), checkpoint, Options())
    planner = helpers.load(checkpoint)
    counts = [
        score(planner, family, held_out, n)
        for family in planner.task.families
        for held_out in (True, False)
    ]
    files.write_record(
        record,
        preset=preset,
        one_shape_in=ONE_IN,
        nodes=planner.config.nodes,
        sha256=files.sha256(checkpoint),
        counts=counts,
    )
    print(pd.DataFrame(counts).to_string(index=False))


if __name__ == "__main__":
    trained = files.ROOT / "results" / "checkpoints" / "trees-quick-shapes.safetensors"
    main("quick", trained, files.ROOT / "data" / "shapes.json")
