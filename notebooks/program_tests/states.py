"""The first test: do the model's channels hold the program's sets?"""

from collections.abc import Sequence

import numpy as np
import torch

from helpers.models.batches import Batch
from helpers.stats import Estimate, estimate
from helpers.studies.looped import knowledge
from helpers.studies.looped.knowledge import Channels, Reading, Sets
from helpers.tasks.problems import Problem, distances, parents_of
from program_tests.programs import FITTING, KINDS

MARK = 0.9  # the F1 that passes


def match(batch: Batch, found: Channels, sets: Sets) -> dict[str, dict[int, Estimate]]:
    """F1 of the channels against the sets, by kind of token and loop.

    The first `FITTING` rows fit the reading, and the others are scored. The two nodes that a token
    was given do not count.
    """
    reading, batch = Reading.fit(batch[:FITTING], found[:FITTING], sets[:FITTING]), batch[FITTING:]
    others = ~knowledge.given(batch).any(2)[:, None]
    read, sets = reading.sets(batch, found[FITTING:]) & others, sets[FITTING:] & others
    both, either = 2 * (read & sets).sum(-1), read.sum(-1) + sets.sum(-1)
    return {
        name: {
            loop: estimate(both[:, loop, kind].sum(1), per=either[:, loop, kind].sum(1))
            for loop in range(1, sets.shape[1])
        }
        for name, kind in KINDS.items()
    }


def within(problems: Sequence[Problem], like: Sets) -> Sets:
    """A control: all nodes within k edges. By layer and kind of token, k is what fits `like`."""
    rows = []
    for p in problems:
        parents = parents_of(p.edges)
        searches = [distances(parents, node) for node in (*(a for a, _ in p.edges), p.goal)]
        rows.append([[search.get(node, np.inf) for node in p.children] for search in searches])
    away, sets = torch.tensor(rows), torch.zeros_like(like)
    for layer in range(like.shape[1]):
        for kind in KINDS.values():
            near = torch.stack([away[:, kind] <= k for k in range(like.shape[-1] // 2 + 1)])
            wanted = like[:, layer, kind]
            overlap = (near & wanted).flatten(1).sum(1) / (near | wanted).flatten(1).sum(1)
            sets[:, layer, kind] = near[overlap.argmax()]
    return sets
