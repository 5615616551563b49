"""What a model's channels hold and its heads match, as numbers and words."""

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.interventions import activations
from helpers.models.batches import Batch
from helpers.studies.programs import renaming
from helpers.studies.programs.channels import Channels, Reading
from program_tests.edits import arms, steps_below

AT_AN_EDGE = {-2: "source's parent", -1: "source", 0: "target", 1: "target's child"}
RENAMINGS = 12


def held_at_fork(batch: Batch, values: Float[Tensor, "tree node"]) -> str:
    """In words, the nodes of the path that have at least half of a channel's largest value."""
    means = values.gather(1, arms(batch)[0].flip(1)).mean(0)
    back = (means >= means.max() / 2).nonzero()[:, 0].tolist()
    if len(back) > 1:
        return f"the nodes {back[0]} to {back[-1]} back"
    return {0: "the goal", len(means) - 1: "the start"}.get(back[0], f"the node {back[0]} back")


def held_at_edges(batch: Batch, values: Float[Tensor, "tree token node"]) -> str:
    """In words, the neighbour of an edge that a channel holds most."""
    below = steps_below(batch, values.shape[-1])[:, :, 0]
    targets = batch.part("target")[..., None]
    return AT_AN_EDGE[max(AT_AN_EDGE, key=lambda k: float(values[targets & (below == k)].mean()))]


def main_term(found: Channels, batch: Batch, held: Reading, layer: int) -> dict[str, str]:
    """The pair of channels that most raises the scores of the tokens that the fork reads."""
    planner, values = found.subject.model, held[:, layer - 1]
    weights = planner.weights()
    normed = found.directions * weights[f"blocks.{layer}.ln1.weight"]
    to_query = normed @ weights[f"blocks.{layer}.attn.q.weight"].T
    to_key = normed @ weights[f"blocks.{layer}.attn.k.weight"].T
    scale = activations(planner, batch, "resid_pre", layer).std(-1)  # the norm divides by this
    attention = activations(planner, batch, "pattern", layer, at=batch.answer)[:, 0]
    preference = attention - attention.mean(1, keepdim=True)

    queries = torch.einsum("p,pcn,cnw->pcw", 1 / scale[:, -1], values[:, -1], to_query)
    keys = torch.einsum("pt,ptcn->pcn", preference / scale, values)
    terms = torch.einsum("pcw,pdn,dnw->cd", queries, keys, to_key)
    mine, theirs = divmod(int(terms.argmax()), len(terms))
    return {
        "my channel": found.names[mine],
        "which holds": held_at_fork(batch, values[:, -1, mine]),
        "the edge's channel": found.names[theirs],
        "which there holds": held_at_edges(batch, values[:, :, theirs]),
    }


def shared_attention(
    found: Channels, batch: Batch, predicted: Float[Tensor, "tree layer head query key"]
) -> dict[str, Float[Tensor, "tree layer"]]:
    """At the fork, the sum of the smaller of two weights: the model's, and a forecast's."""
    planner = found.subject.model
    renamings = renaming.at_random(len(batch), RENAMINGS, len(found.labels), seed=0)
    renamed = found.subject.renamed(batch, renamings)
    assert isinstance(renamed, Batch)
    others = activations(planner, renamed, "pattern", at=batch.answer)
    forecasts = {
        "the program": torch.as_tensor(predicted)[:, :, :, batch.answer],
        "the ceiling": others.unflatten(0, (len(batch), RENAMINGS)).mean(1),
    }
    own = activations(planner, batch, "pattern", at=batch.answer)
    return {name: torch.minimum(own, each).sum(-1).mean(-1) for name, each in forecasts.items()}
