"""What the shipped graphs model's weights compute, and where that says they must break.

`search` and `step` are the whole account. Of its three marks it uses one, mark 1, for "reached".
They miss one case: if no edge leads into the goal, the head has nothing to prefer, and marks all.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

import torch

from helpers.studies.search.model import Search
from helpers.studies.search.planner import SearchPlanner
from helpers.tasks.problems import Edge, Node, Problem

Tally = defaultdict[Node, float]
REACHED = 1  # the mark


def search(edges: Sequence[Edge], goal: Node) -> Iterator[tuple[set[Node], Tally]]:
    # Layer 0 marks the goal, and gives it a head start.
    reached, tally = {goal}, defaultdict(float, {goal: 1.764})
    while True:
        # A loop's head reads the edges into reached nodes, and its MLP marks their sources.
        found = {source for source, target in edges if target in reached} - reached
        for node in reached:  # the sooner a node was reached, the higher its tally
            tally[node] += 0.2625
        reached = reached | found
        yield reached, tally
        if not found:
            return


def step(edges: Sequence[Edge], tally: Tally, node: Node) -> Node | None:
    # The last head takes the child with the highest tally. At the goal all are far lower.
    rise = {target: tally[target] - tally[node] for source, target in edges if source == node}
    return max(rise, key=rise.__getitem__) if max(rise.values(), default=-2) > -1.256 else None


SOURCE = f"{inspect.getsource(search)}\n\n{inspect.getsource(step)}"


def agrees(planner: SearchPlanner, problem: Problem) -> bool:
    """Whether the program has the model's every mark and tally after every loop, and its steps."""
    trace, loops = planner.trace(problem), 0
    for held, (reached, tally) in zip(
        trace.held[1:], search(problem.edges, problem.goal), strict=False
    ):
        marks = torch.zeros_like(held[:-1])
        marks[REACHED] = torch.tensor([node in reached for node in trace.nodes])
        tallies = held.new_tensor([tally[node] for node in trace.nodes])
        if not (held[:-1].equal(marks) and held[-1].allclose(tallies, rtol=1e-3)):
            return False
        loops += 1
    steps = [
        (theirs, step(problem.edges, tally, node)) for node, theirs in pairwise([*trace.path, None])
    ]
    # Children with equal tallies are equally good, and `None` is the ending.
    same_steps = all(a == b or (None not in (a, b) and tally[a] == tally[b]) for a, b in steps)
    return same_steps and loops == len(trace.held) - 1 == 1 + max(problem.distance.values())


@torch.no_grad()
def widest_frontier(net: Search) -> tuple[float, float]:
    """The frontier's widths past which a node with one edge is marked in part, and not at all.

    The edges share the attention equally, so the node's mark is `gain / width + bias`, clipped.
    """
    gain, bias = float(net.mixing()[-2, REACHED]), float(net.bias[REACHED])
    return gain / (1 - bias), gain / -bias


@torch.no_grad()
def longest_path(net: Search, dtype: torch.dtype = torch.float32) -> float:
    """The loops after which a tally is so large that one more count is lost in rounding.

    Near the goal, nodes then cannot be told apart.
    """
    tick, loops = float(net.count[REACHED]), 1 / float(net.count[REACHED])
    for power in count():  # the tally is between this power of two and the next
        spacing = torch.finfo(dtype).eps * 2**power
        if not (added := round(tick / spacing) * spacing):
            break
        loops += 2**power / added
    return loops
