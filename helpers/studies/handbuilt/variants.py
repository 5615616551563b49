"""Tree models whose weights are written down and never trained, so that their circuit is known.

`wiring` holds the weights. This file holds the options, and what is true of each variant.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field

from helpers import files
from helpers.inputs.arguments import Flag, Whole, checked, choose
from helpers.models.planner import Planner
from helpers.storage import checkpoints
from helpers.studies.handbuilt.wiring import CONFIG, FOUND, KEEPERS, Design, write_weights

Layers = Annotated[Sequence[Whole], Field(description="a list of layers, such as (1, 2, 3)")]
# Options for `handbuilt`. Instruments are calibrated on all of these.
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "early pick": {"pick": 4},
    "late": {"copy": 1, "back": (2, 3, 4)},
    "gap": {"back": (1, 3, 4)},
    "short": {"back": (1, 2)},
    "separator": {"edges_on": "separator"},
    "neighbour": {"edges_on": "next source"},
    "colon": {"colon": True},
    "colon and neighbour": {"colon": True, "edges_on": "next source"},
}


@checked
def handbuilt(
    *,
    copy: Whole = 0,
    back: Layers = (1, 2, 3),
    pick: Whole = 5,
    edges_on: str = "target",
    colon: Flag = False,
) -> Planner:
    """A model for trees of up to 16 nodes that runs the paper's algorithm by construction.

    It is right if no fork on the path is more than `len(back) + 1` edges from the goal, and it
    guesses at a farther one. With no options, it is `helpers.load("handbuilt")`.

    Args:
        copy: The layer that copies the goal to the path, and gathers each edge on one token.
        back: The layers that go back an edge each: one, two or three of them.
        pick: The layer that picks the child.
        edges_on: The token that keeps an edge: its `target`, its `separator`, or the
            `next source`, which belongs to the edge listed after it.
        colon: Run the search on the colon too. The path reads its result just before `pick`.

    `info["circuit"]` lists the connections by which a change of goal changes the step at a fork.

    >>> planner = handbuilt(back=(2, 4), edges_on="separator")
    >>> planner.solve("0>3,3>5,0>2|5:0")
    [[0, 3, 5]]
    >>> planner.info["circuit"][1]
    {'layer': 2, 'head': 0, 'query': 'fork', 'key': 'edge 1 back'}
    """
    design = Design(copy, tuple(back), pick, edges_on, colon)
    _check(design)
    info = checkpoints.UNTRAINED | {
        "config": CONFIG.stored(),
        "vocab": CONFIG.encoder.vocab,
        "commit": files.code_commit(),
        "log": [],  # a list of its own
        "design": design._asdict() | {"back": list(design.back)},  # as a file gives it back
        "circuit": _true_circuit(design),
    }
    return Planner(write_weights(design), info)


def _check(design: Design) -> None:
    choose("edges_on", design.edges_on, KEEPERS)
    if not 1 <= len(design.back) <= len(FOUND):
        raise ValueError(
            f"back names {len(design.back)} layers. Give from 1 to {len(FOUND)}: the stream has "
            "room for no more steps."
        )
    steps = [("copy", design.copy), *(("back", n) for n in design.back), ("pick", design.pick)]
    for name, layer in steps:
        choose(f"layer for {name}:", layer, range(CONFIG.layers))
    for (first, earlier), (second, later) in pairwise(steps):
        if later <= earlier:
            raise ValueError(
                f"{second} has layer {later}, which is not after layer {earlier} of {first}. Each "
                "step reads the one before it: give copy, back and pick rising layers."
            )
    if design.colon and design.hand_over in design.back:
        raise ValueError(
            f"colon needs layer {design.hand_over}, just before pick, to hand its result to the "
            "path, and back has that layer. End back earlier, or pick later."
        )


def _true_circuit(design: Design) -> list[dict[str, int | str]]:
    """In the columns and role names of `find_circuit`.

    The gathering of edges is left out, since it is the same whatever the goal.
    """
    searchers = ["fork", "colon"] if design.colon else ["fork"]
    reads = {design.copy: "goal"}
    reads |= {layer: f"edge {k} back" for k, layer in enumerate(design.back, 1)}
    messages = [(layer, query, key) for layer, key in reads.items() for query in searchers]
    if design.colon:
        messages.append((design.hand_over, "fork", "colon"))
    messages.append((design.pick, "fork", "edges out of fork"))
    return [{"layer": n, "head": 0, "query": query, "key": key} for n, query, key in messages]
