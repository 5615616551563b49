"""C4 and C8: where is the effect of a changed goal, or of a changed edge?

To patch is to copy an activation from a clean run into a corrupted one. The effect is 0 if the
choice at the fork stays the corrupted run's, and 1 if it becomes the clean run's. The paper's own
evidence is such an intervention, so here one test decides both verdicts.

These tests patch the stream that enters a layer. At layer 0 the changed token is the whole
difference between two runs, so its effect is 1 in any model: only later layers can test anything.
"""

from functools import lru_cache

from helpers.analysis import patching
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.pairs import Pairs, population
from helpers.models.planner import Planner
from helpers.tasks.changes import change_edge, change_goal

from .verdicts import Check, Claim, Known, Test


def goal_moves_to_fork(planner: Planner, n: int) -> list[Check]:
    """Change the goal, and patch the goal's position or the fork's, in each layer after 0."""
    pairs = population(planner, change_goal, planner.task.main_family, n)
    goal, fork = pairs.clean.part("goal"), pairs.clean.at(pairs.clean.last)
    recovered = patching.sweep(planner, pairs, [goal, fork])  # (pair, layer, place)
    later_layers = range(1, planner.config.layers)
    at_goal = max(pairs.effect(recovered[:, layer, 0], min_gap=0) for layer in later_layers)
    at_fork = min(pairs.effect(recovered[:, layer, 1], min_gap=0) for layer in later_layers)
    return [
        Check(
            "largest effect of patching the goal after layer 0",
            at_goal,
            0.1,
            upper=True,
            is_share=False,
        ),
        Check("smallest effect of patching the fork after layer 0", at_fork, 0.8, is_share=False),
    ]


@lru_cache(maxsize=2)  # C8a and C8b share them, for a model and for its control
def edge_pairs(planner: Planner, n: int) -> Pairs:
    """Pairs that differ in any one edge of the path."""
    return population(planner, change_edge, planner.task.main_family, n)


def changed_edge_carries_effect(planner: Planner, n: int) -> list[Check]:
    """Patch the changed edge's own tokens, as they enter layer 1."""
    pairs = edge_pairs(planner, n)
    changed_token = pairs.clean.tokens != pairs.corrupted.tokens  # one in each row
    changed_edge = pairs.clean.edge_index == pairs.clean.edge_index[changed_token][:, None]
    edit = Edit(Site("resid_post", 0, changed_edge), pairs.clean)
    effect = pairs.effect(pairs.recovered(intervene(planner, pairs.corrupted, edit)), min_gap=0)
    return [Check("effect of patching the changed edge after layer 0", effect, 0.8, is_share=False)]


def layer_4_moves_effect(planner: Planner, n: int) -> list[Check]:
    """Patch the path positions before layer 4 and after it. The rise is what the layer brings."""
    pairs = edge_pairs(planner, n)
    edits = [Edit(Site("resid_post", layer, pairs.clean.path), pairs.clean) for layer in (3, 4)]
    before, after = (pairs.recovered(intervene(planner, pairs.corrupted, edit)) for edit in edits)
    effect = pairs.effect(after - before, min_gap=0)
    name = "rise over layer 4 in the effect of patching the path positions"
    return [Check(name, effect, 0.25, is_share=False)]


TO_FORK = Test("Does the effect move to the fork?", goal_moves_to_fork, Known("plain", "late"))
ON_EDGE = Test(
    "Is the effect on the edge's tokens?", changed_edge_carries_effect, Known("plain", "neighbour")
)
TO_PATH = Test(
    "Does layer 4 bring it to the path?", layer_4_moves_effect, Known("layer 4 only", "plain")
)

C4 = Claim(
    "C4",
    "The goal's position matters at layer 0 only; after that the fork's carries the effect.",
    layers=2,
    verdict=TO_FORK,
    causal=TO_FORK,
)
C8A = Claim(
    "C8a",
    "With one edge changed, its position carries the effect.",
    layers=2,
    verdict=ON_EDGE,
    causal=ON_EDGE,
)
C8B = Claim(
    "C8b",
    "Layer 4 moves a changed edge's effect to the path positions.",
    layers=5,
    verdict=TO_PATH,
    causal=TO_PATH,
)
