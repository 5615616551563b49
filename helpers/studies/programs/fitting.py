"""Fitting a program to a model's own attention, channels and logits, and pruning it."""

from collections.abc import Sequence
from random import Random
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.analysis.sites import Edit, Site
from helpers.interop.reference import LOGITS, in_order
from helpers.models.planner import Planner
from helpers.studies.programs.channels import Channels
from helpers.studies.programs.machine import NEAR, SHARP, Machine, Patterns, Shape, Trace, Variables
from helpers.studies.programs.prompts import Inputs, Layout
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import ORDERS

OTHERS = 0.5  # the weight of all a prompt's other tokens, against 1 for its last
RATE = 0.02
ROWS = 32  # a step
GATES = 3  # for the last MLP. Those for others add a little fidelity, and cost much clarity
FOLLOWING = 0.15  # the share of the steps in which heads always copy by the model's own attention
PRUNING = (0.4, 0.8)  # between these shares of the steps, the terms fall to their budget
SHRINK = 0.01  # each step, in units of the rate: a term lives only if its gradient is steady
PENALTY = 1e-3  # on the weights' sizes
TINY = 0.04  # a smaller weight is dropped at each cut


class Observed(NamedTuple):
    """What a model did on some prompts."""

    inputs: Inputs
    logits: Float[Tensor, "prompt label_and_stop"]
    patterns: list[Patterns]  # by layer
    copied: list[Variables]  # by layer, the channels that its heads wrote

    def rows(self, which: Tensor | slice) -> "Observed":
        by_layer = ([x[which].float() for x in part] for part in (self.patterns, self.copied))
        return Observed(self.inputs.rows(which), self.logits[which], *by_layer)


def observe(
    found: Channels, layout: Layout, problems: Sequence[Problem], edits: Sequence[Edit] = ()
) -> Observed:
    planner: Planner = found.subject.model
    batch, layers = planner.encode_prompts(problems), range(planner.config.layers)
    heads = {w.site.layer: w for w in found.writers if w.site.name == "attn_out"}
    hooks = [Site("pattern", layer).hook for layer in layers]
    names = [LOGITS, *hooks, *(writer.site.hook for writer in heads.values())]
    answers, engine = answer_ids(planner), Engine(planner, batch)
    logits, patterns, copied = [], [], []
    for chunk in in_order(batch):
        seen = {name: x.cpu() for name, x in engine.run(chunk, names, edits).items()}
        real = chunk.batch.real[..., None, None]
        nothing = torch.zeros(*chunk.batch.real.shape, 0, len(layout.labels))
        logits.append(seen[LOGITS][:, answers].float())
        patterns.append([seen[hook].half() for hook in hooks])
        copied.append(
            [
                (
                    heads[n].read(seen[heads[n].site.hook].float()) * real
                    if n in heads
                    else nothing
                ).half()
                for n in layers
            ]
        )
    by_layer = ([torch.cat(x) for x in zip(*part, strict=True)] for part in (patterns, copied))
    return Observed(layout.inputs(batch), torch.cat(logits), *by_layer)


def answer_ids(planner: Planner) -> list[int]:
    """The token that steps to each label, and then the ending."""
    encoder = planner.encoder
    return [*(encoder.step_tokens(label)[0] for label in range(encoder.nodes)), encoder.ending[0]]


def draw(planner: Planner, n: int, seed: str, nodes: int | None = None) -> list[Problem]:
    """Equally many of each of the task's families in each edge order, mixed."""
    kinds = [(family, order) for family in planner.task.families for order in ORDERS]
    each = [
        planner.sample(
            family, -(-n // len(kinds)), seed=f"{seed} {order}", order=order, nodes=nodes
        )
        for family, order in kinds
    ]
    return [problem for group in zip(*each, strict=True) for problem in group][:n]


def at_forks(planner: Planner, n: int, seed: str) -> list[Problem]:
    """Up to `n` problems whose first step can be wrong."""
    drawn = draw(planner, 4 * n, seed)
    return [p for p in drawn if len(p.right_steps(p.start)) < len(p.children[p.start])][:n]


def chance(problems: Sequence[Problem]) -> float:
    """That a first step to any child is right."""
    return fmean(len(p.right_steps(p.start)) / len(p.children[p.start]) for p in problems)


def to_fit_on(planner: Planner, n: int, seed: int) -> list[Problem]:
    """A program takes one step at a time, so these begin anywhere on a path. Some are small."""
    rng, sizes = Random(seed), range(3, planner.config.nodes)
    problems = draw(planner, n * 7 // 10, f"fit {seed}")
    farthest = sorted(at_forks(planner, n, f"far {seed}"), key=lambda p: -len(p.path))
    far = farthest[: n // 5]  # which are rare, and hold the errors
    for nodes in sizes:
        problems += draw(planner, n // (10 * len(sizes)), f"fit {seed}", nodes=nodes)
    return [_part_of(problem, rng) if rng.random() < 0.4 else problem for problem in problems] + far


def _part_of(problem: Problem, rng: Random) -> Problem:
    path = problem.path
    if rng.random() < 0.3:  # or in a tree, a program could stop wherever there is no child
        path = path[: rng.randint(1, len(path))]
    return Problem.unchecked(problem.edges, rng.choice(path), path[-1])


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


def inner_loss(trace: Trace, model: Observed, layers: int) -> Float[Tensor, " prompt"]:
    """How far the logits, and the first layers' attention and variables, are from the model's."""
    real = model.inputs.real.float()
    weights = OTHERS * real / real.sum(1, keepdim=True)
    weights[:, -1] = 1
    loss = torch.zeros(())
    for ours, theirs, copied, held in zip(
        trace.log_patterns[:layers], model.patterns, trace.copied, model.copied, strict=False
    ):
        run = slice(-ours.shape[2], None)
        missed = -(theirs[:, :, run] * ours).sum(-1).mean(1)
        missed = missed + (theirs[:, :, run] - ours.exp()).abs().sum(-1).mean(1)
        if len(copied):
            missed = missed + 2 * (copied - held[:, run].movedim(2, 0)).square().sum(-1).mean(0)
        loss = loss + (missed * weights[:, run]).sum(1) / len(model.patterns)
    gaps = trace.logits[:, :-1] - model.logits[:, :-1]
    return 4 * loss + 0.005 * gaps.var(1)


class Budget:
    """Holds weights to a number of terms, by dropping those that the loss needs least."""

    def __init__(self, weights: Sequence[Tensor], terms: int) -> None:
        self.weights, self.terms = weights, terms
        self.alive = [torch.ones_like(weight) for weight in weights]

    def cut(self, optimiser: torch.optim.Optimizer, share: float) -> None:
        """Go `share` of the way, on a log scale, from the present number to the budget."""
        worth = [
            F.hardshrink(w, TINY).square() * optimiser.state[w].get("exp_avg_sq", 0)
            for w in self.weights
        ]
        every = torch.cat([each.flatten() for each in worth]).sort(descending=True).values
        count = int(every.count_nonzero())
        keep = round(count ** (1 - share) * self.terms**share)
        least = every[keep] if keep < count else 0
        self.alive = [(each > least).float() for each in worth]

    def hold(self) -> None:
        for weight, alive in zip(self.weights, self.alive, strict=True):
            weight *= alive


@torch.enable_grad()
def fit(
    machine: Machine, layout: Layout, model: Observed, steps: int, terms: int, answers_alone: bool
) -> None:
    """Problems that the program gets wrong are drawn more often."""
    optimiser = torch.optim.Adam(machine.parameters(), RATE, (0.9, 0.99), fused=True)
    gates = sum(len(gate) for gate in machine.named("gate"))
    roles = sum(gain.numel() for gain in machine.named("gain"))
    budgets = [
        Budget(machine.named("match", "copy", "stop"), terms),
        Budget(machine.named("gate", "step"), 6 * gates + 8),
        Budget(machine.named("gain"), roles // 3),
        Budget(machine.named("bias"), roles * 3),
    ]
    sparse = machine.named("match", "copy", "stop", "bias", "gate", "step")
    for alive in budgets[-1].alive:  # in the query, roles already tell the near tokens apart
        alive[:, 1 - len(layout.ending) :, -len(NEAR) :] = 0
    cuts = torch.linspace(*PRUNING, 8).mul(steps).long().tolist()
    errors = torch.full([len(model.logits)], 0.2)
    for step in range(steps):
        chances = errors + 0.01
        rows = chances.multinomial(ROWS)
        some = model.rows(rows)
        is_late = step >= PRUNING[1] * steps
        # Copying by the model's attention keeps a variable from making up for an earlier one.
        follows = step < FOLLOWING * steps or (step % 4 == 1 and not is_late)
        given = some.patterns if follows and not answers_alone else None
        trace = machine(some.inputs, given=given, whole=step % 16 == 0)
        wrong = answer_loss(trace, some)
        # On the inner loss every problem counts alike, however often it is drawn.
        inner = inner_loss(trace, some, 1 if answers_alone else len(machine.layers))
        loss = (6 if is_late else 1) * wrong.mean() + inner @ F.normalize(1 / chances[rows], 1, 0)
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
            for weight in machine.named("gain", "threshold"):
                weight.clamp_(min=0)
            for budget in budgets:
                if step in cuts:
                    budget.cut(optimiser, 1 / (len(cuts) - cuts.index(step)))
                budget.hold()
    _round(machine)


@torch.no_grad()
def _round(machine: Machine) -> None:
    """To the digits that are printed, so that the printed program is this very one."""
    for weight in machine.named("match", "bias", "step", "stop", "stop_bias"):
        weight.copy_((SHARP * weight).round(decimals=1) / SHARP)
    for weight in machine.named("copy", "gain", "gate", "threshold"):
        weight.round_(decimals=2)
