"""`decompile`: from a small model to the program that it runs."""

import torch

from helpers.analysis.interventions import intervene
from helpers.analysis.pairs import MaybeSize
from helpers.inputs.arguments import Count, Size, checked
from helpers.models.planner import Planner
from helpers.stats import estimate
from helpers.studies.programs import fitting, naming, observing
from helpers.studies.programs.channels import Channels, channels
from helpers.studies.programs.machine import Machine
from helpers.studies.programs.program import Program, margins
from helpers.studies.programs.prompts import Layout
from helpers.tasks import forks

TERMS_A_HEAD = 10
MOST_WEIGHTS = 300_000  # of attention, for one prompt: the tree model has 13,824
PROBLEMS, KEPT = 8000, 8e8  # to fit on, unless that would keep more weights of attention than this


@checked
def decompile(
    planner: Planner, *, terms: MaybeSize = None, steps: Size = 3000, seed: Count = 0
) -> Program:
    """Fit a program to an unchanged model's attention, channels and logits, and prune it.

    Args:
        terms: The most terms of matching and copying: by default, ten for each head.
        steps: Of fitting.

    >>> program = decompile(helpers.load("handbuilt"), steps=20)
    >>> program.patterns("0>1,0>2|2:0").shape
    torch.Size([1, 6, 1, 9, 9])
    """
    _check(planner)
    found = channels(planner)
    terms = terms or TERMS_A_HEAD * planner.config.layers * planner.config.heads
    return fitted(planner, found, terms, steps, seed)


@torch.inference_mode(False)
@torch.no_grad()
def fitted(
    planner: Planner,
    found: Channels,
    terms: int,
    steps: int,
    seed: int = 0,
    control_for: Program | None = None,
) -> Program:
    """A control sees only the model's answers after layer 0, and which roles read in the program.

    Without those two aids it learns too little to be a fair rival.
    """
    layout = Layout.of(planner)
    count = min(PROBLEMS, int(KEPT / _attention_weights(planner)), 4 * steps + 400)
    problems = observing.to_fit_on(planner, count, seed)
    shapes = fitting.shapes(found)
    heads = sorted({(layer, head) for layer, shape in enumerate(shapes) for head in shape.heads})
    strengths = observing.some_weakened(planner, heads, len(problems))
    observed = observing.observe(found, layout, problems, strengths)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        sizes = layout.labels.shape[1], planner.config.heads, len(layout.roles)
        machine = Machine(*sizes, shapes)
        if control_for:
            for ours, theirs in zip(machine.layers, control_for.machine.layers, strict=True):
                ours.gain.copy_(theirs.gain > 0)
        fitting.fit(machine, layout, observed, steps, terms, answers_alone=bool(control_for))
    names = naming.names(
        machine, layout, planner.encode_prompts(observing.at_forks(planner, 300, "names"))
    )
    program = Program(planner, machine, names, steps)
    program.channels = found
    return program


def _attention_weights(planner: Planner) -> int:
    tokens = planner.encode_prompts(planner.sample(planner.task.main_family, 1)).tokens.shape[1]
    return planner.config.layers * planner.config.heads * tokens**2


def _check(planner: Planner) -> None:
    if not isinstance(planner, Planner) or planner.encoder.reads_words or planner.encoder.lead:
        raise ValueError(
            "Give one of our small planners, in a format in which a step begins with its node's "
            "token. For any other model, `helpers.channels` reads what its tokens know."
        )
    if (size := _attention_weights(planner)) > MOST_WEIGHTS:
        raise ValueError(
            f"This model has {size:,} weights of attention for one prompt, and the limit is "
            f"{MOST_WEIGHTS:,}. Give one with fewer layers, heads or edges."
        )
    problems = observing.at_forks(planner, 300, "is it trained")
    logits = intervene(planner, planner.encode_prompts(problems))[:, observing.answer_ids(planner)]
    right = estimate(margins(logits, planner, problems) > 0)
    chance = forks.chance(problems)
    if right.low <= chance:
        raise ValueError(
            f"This model is right at {right.value:.0%} of forks, and a guess at {chance:.0%}, so "
            "it runs no search to decompile. Give a trained model."
        )
