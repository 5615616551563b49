"""Fitting a program to a model's own attention, channels and logits."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from helpers.models.batches import CHUNK
from helpers.studies.programs.channels import Channels
from helpers.studies.programs.machine import NEAR, SHARP, Machine, Queries, Shape, Trace
from helpers.studies.programs.observing import Observed
from helpers.studies.programs.prompts import Inputs, Layout
from helpers.studies.programs.pruning import Budget

RATE = 0.02
INTACT_ROWS, WEAKENED_ROWS = 26, 6  # in a step
GATES = 3  # for the last MLP. Those for others add a little fidelity, and cost much clarity
IDLE = 0.12  # the share of the tokens that keep nothing whose attention is fitted in a step

# Shares of the steps.
FOLLOWING = 0.15  # until then, heads always copy by the model's own attention
CHOOSING_READERS = (0.08, 0.22)
PRUNING = (0.3, 0.75)
POLISHING = 0.8  # from then on, answers count for more

# Weights in the loss.
INSIDE, LOGITS, LATE_ANSWERS = 8, 0.02, 12
CHANNELS, SURPRISE = 3, 0.5  # against 1 for the distance between two patterns
READ_TOKENS, ALL_TOKENS = 0.5, 0.12  # against 1 for the last token
EVEN = 0.15  # this share is split evenly between the layers, and the rest by how much each misses
WEAKENED = 0.3  # the inside of a weakened run, where the model's norms make up for some of the loss
PENALTY = 1e-3  # on the weights' sizes
SHRINK = 0.01  # each step, in units of the rate: a term lives only if its gradient is steady


def shapes(found: Channels) -> list[Shape]:
    """A variable for each channel that a head writes, and gates if the last MLP writes any."""
    layers = found.subject.sizes[0]
    parts = [part for writer in found.writers[1:] for part in writer.parts]
    found_shapes = []
    for layer in range(layers):
        heads = [part.head for part in parts if part.layer == layer]
        gates = GATES if layer == layers - 1 and None in heads else 0
        found_shapes.append(Shape([head for head in heads if head is not None], gates))
    return found_shapes


def answer_loss(trace: Trace, model: Observed) -> Float[Tensor, " prompt"]:
    return F.kl_div(trace.logits.log_softmax(-1), model.logits.softmax(-1), reduction="none").sum(1)


def importance(model: Observed) -> Float[Tensor, "layer prompt token"]:
    """How much a token's work in a layer counts: the more, the more that later layers read it."""
    real = model.inputs.real.float()
    last = torch.zeros_like(real)
    last[:, -1] = 1
    always = last + ALL_TOKENS * real / real.sum(1, keepdim=True)
    read, weights = torch.zeros_like(real), []
    for patterns in reversed(model.patterns):
        weights.append(always + READ_TOKENS * read / read.sum(1, keepdim=True).clamp(min=1))
        parts = zip((last + read).split(CHUNK), patterns.split(CHUNK), strict=True)
        more = [(readers[:, None, None] @ part.float()).mean((1, 2)) for readers, part in parts]
        read = read + torch.cat(more) * (1 - last)
    return torch.stack(weights[::-1])


def inner_loss(
    trace: Trace, model: Observed, layer: int
) -> tuple[Float[Tensor, "prompt query"], Float[Tensor, ""]]:
    """How far a layer's attention and variables are from the model's; and its miss at the end."""
    ours, theirs = trace.patterns[layer], model.patterns[layer]
    apart = (theirs - ours).abs().sum(-1).mean(1)
    surprise = -(theirs * trace.log_patterns[layer]).sum(-1).mean(1)
    gaps = trace.copied[layer] - model.copied[layer].movedim(2, 0)
    gaps = gaps - gaps.mean(-1, keepdim=True)  # a channel has no zero of its own
    channels = gaps.square().sum((0, 3)) / ours.shape[1]
    return apart + SURPRISE * surprise + CHANNELS * channels, apart[:, -1].detach().mean()


def _budgets(machine: Machine, layout: Layout, steps: int, terms: int) -> dict[str, Budget]:
    heads = sum(len(set(shape.heads)) for shape in machine.shapes)
    gates = sum(shape.gates for shape in machine.shapes)
    readers = 2 * heads + 4
    early = [int(share * steps) for share in CHOOSING_READERS]
    later = [int(share * steps) for share in PRUNING]
    budgets = {
        "readers": Budget(machine.named("gain"), readers, *early),
        "terms": Budget(machine.named("match", "size", "by_size", "copy"), terms - 1, *later),
        "biases": Budget(machine.named("bias"), 5 * readers, *later),
        "steps": Budget(machine.named("gate", "step"), 6 * gates + 8, *later),
        "stop": Budget(machine.named("stop"), 1, *later),
    }
    budgets["readers"].alive = [(gain > 0).float() for gain in machine.named("gain")]
    budgets["readers"].alive[-1][:, :-1] = 0  # nothing reads the last layer's other tokens
    for alive in budgets["biases"].alive:  # in the query, roles already tell the near tokens apart
        alive[:, 1 - len(layout.ending) :, -len(NEAR) :] = 0
    budgets["stop"].alive[0][:, len(machine.step) - gates :] = 0  # or a gate stands in for the goal
    return budgets


def _queries(machine: Machine, inputs: Inputs) -> list[Queries]:
    """For speed, a step runs only the tokens that keep what they read, and a few others."""
    queries = []
    for layer in machine.layers:
        keeps = (layer.gain.any(0)[inputs.roles] & inputs.real).any(0)
        runs = keeps | (torch.rand(len(keeps)) < IDLE)
        runs[-1] = True
        queries.append(runs.nonzero()[:, 0])
    return queries


@torch.enable_grad()
def fit(
    machine: Machine, layout: Layout, model: Observed, steps: int, terms: int, answers_alone: bool
) -> None:
    """With `answers_alone`, it sees nothing inside the model after layer 0."""
    optimiser = torch.optim.Adam(machine.parameters(), RATE, (0.9, 0.99), fused=True)
    budgets = _budgets(machine, layout, steps, terms)
    sparse = machine.named("match", "size", "by_size", "copy")
    token_weights = importance(model)
    is_intact = (model.strengths == 1).flatten(1).all(1)
    errors = torch.full([len(is_intact)], 0.2)
    layers = 1 if answers_alone else len(machine.layers)
    inside_weight = INSIDE * (layers / len(machine.layers))
    misses = torch.ones(layers)
    for step in range(steps):
        # Problems that the program gets wrong are drawn more often. Only their answers count more.
        chances = (errors + 0.01) * is_intact
        intact = chances.multinomial(INTACT_ROWS)
        rows = torch.cat([intact, (~is_intact).float().multinomial(WEAKENED_ROWS)])
        counts = torch.ones(len(rows))
        counts[:INTACT_ROWS] = INTACT_ROWS * F.normalize(1 / chances[intact], 1, 0)
        queries = _queries(machine, model.inputs.rows(rows))
        some = model.part(rows, queries)

        # Copying by the model's attention keeps a variable from making up for an earlier one.
        is_late = step >= POLISHING * steps
        follows = step < FOLLOWING * steps or (step % 4 == 1 and not is_late)
        given = some.patterns if follows and not answers_alone else None
        trace = machine(some.inputs, some.strengths, given, queries)

        wrong = answer_loss(trace, some)
        emphasis = EVEN / layers + (1 - EVEN) * F.normalize(misses, 1, 0)
        inside = torch.zeros(len(rows))
        for layer in range(layers):
            by_token, miss = inner_loss(trace, some, layer)
            weights = token_weights[layer, rows][:, queries[layer]]
            inside = inside + emphasis[layer] * (by_token * weights).sum(1)
            misses[layer] = misses[layer].lerp(miss, 0.02)
        inside = inside_weight * inside * torch.where(is_intact[rows], 1, WEAKENED)
        logits = LOGITS * (trace.logits - some.logits).var(1)
        answers = wrong * torch.where(is_intact[rows] & is_late, LATE_ANSWERS, 1)
        loss = (answers + counts * (inside + logits)).mean()
        loss = loss + sum(budget.cost(step) for budget in budgets.values())
        if not answers_alone:  # with nothing but answers to go by, a penalty would stop it learning
            loss = loss + PENALTY * torch.cat([weight.flatten() for weight in sparse]).abs().sum()

        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(machine.parameters(), 1, foreach=True)
        rate = RATE * min(1, (step + 1) / 20, 2.5 * (1 - step / steps))
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()

        with torch.no_grad():
            errors[rows] = wrong.clamp(0, 0.5)
            for weight in sparse:
                weight.copy_(F.softshrink(weight, SHRINK * rate))
            for each in machine.layers:
                each.threshold.clamp_(min=0)
                each.gain.clamp_(0, 1)
                each.size[:, : len(machine.stop)] = 0  # a token's role already gives these
                each.by_size[:, : len(machine.stop)] = 0
        for budget in budgets.values():
            budget.hold(step)
        # Only the biases of tokens that keep what they read are printed, so only those are pruned.
        budgets["biases"].counted = [(gain > 0)[..., None] for gain in machine.named("gain")]
    _round(machine)


@torch.no_grad()
def _round(machine: Machine) -> None:
    """To the digits that are printed, so that the printed program is this very one."""
    for weight in machine.named("match", "size", "by_size", "bias", "step", "stop", "stop_bias"):
        weight.copy_((SHARP * weight).round(decimals=1) / SHARP)
    for weight in machine.named("copy", "gain", "gate", "threshold"):
        weight.round_(decimals=2)
