"""What a state dict does not record, found by trying the weights on graphs."""

import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from helpers.models.planner import Planner
from helpers.models.transformer import Resid, Tap, Transformer, causal
from helpers.speed.onednn import quicken
from helpers.stats import Estimate, proportion
from helpers.tasks import forks

GRAPHS = 200
CLEARLY = 0.1  # one loss must be lower than another by this share, and three standard errors
Norm = bool | Literal["rms"]  # True is LayerNorm
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # by TransformerLens's names
    "gelu": F.gelu,
    "gelu_new": nn.GELU("tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class Reading(NamedTuple):
    """One way to run a set of weights."""

    heads: int
    norm: Norm
    activation: str


class Score(NamedTuple):
    """Of the first step, on graphs where there is a wrong one."""

    right: Estimate
    chance: float  # how often a guess is right
    losses: Float[Tensor, " graph"]

    @property
    def beats_chance(self) -> bool:
        return self.right.low > self.chance

    @property
    def cannot_be_beaten(self) -> bool:
        """Not even a perfect score would be right clearly more often."""
        return self.right.high >= proportion(self.right.n, self.right.n).low

    def is_right_more_often(self, other: "Score") -> bool:
        return self.right.low > other.right.high

    def has_lower_loss(self, other: "Score") -> bool:
        """In logarithms, or a few hard graphs would hide what all the others show."""
        gains = other.losses.log() - self.losses.log()
        return bool(gains.mean() > CLEARLY + 3 * gains.std() / len(gains) ** 0.5)


@torch.no_grad()
def score(planner: Planner, run: Callable[..., Tensor]) -> Score:
    """`run(tokens, position_ids, readable)` gives logits, for prompts that `planner` writes."""
    problems = planner.sample(planner.task.families[0], GRAPHS)
    problems = [problem for problem in problems if forks.can_go_wrong(problem)] or problems
    batch = planner.encode_prompts(problems)
    parts = [part for _, part in batch.chunks()]
    logits = torch.cat([run(p.tokens, p.position_ids, p.readable)[:, -1] for p in parts])
    logits = logits.cpu().double()

    is_right = torch.zeros_like(logits, dtype=torch.bool)
    for row, problem in zip(is_right, problems, strict=True):
        steps = planner.encoder.step_ids(problem)
        row[[steps[node] for node in problem.right_steps(problem.start)]] = True
    hits = int(is_right.gather(1, logits.argmax(1, keepdim=True)).sum())
    for_right = logits.masked_fill(~is_right, -torch.inf).logsumexp(1)
    for_wrong = logits.masked_fill(is_right, -torch.inf).logsumexp(1)
    losses = F.softplus(for_wrong - for_right).clamp(min=1e-12)
    return Score(proportion(hits, len(problems)), forks.chance(problems), losses)


class _MLP(nn.Module):
    def __init__(self, usual: nn.ModuleDict, activation: str) -> None:
        super().__init__()
        self.usual, self.activation = usual, ACTIVATIONS[activation]

    def forward(self, x: Resid, tap: Tap) -> Resid:
        return self.usual["out"](self.activation(self.usual["in"](x)))


def score_as(planner: Planner, reading: Reading) -> Score:
    """The planner's weights, with the reading's activation and its kind of norm."""
    net = quicken(Transformer.holding(planner.config, planner.weights()))
    for name, module in list(net.named_modules()):
        parent, _, child = name.rpartition(".")
        if child == "mlp":
            net.get_submodule(parent).add_module(child, _MLP(module, reading.activation))
        elif reading.norm == "rms" and isinstance(module, nn.LayerNorm):
            norm = nn.RMSNorm(planner.config.width, module.eps)
            norm.weight = module.weight
            net.get_submodule(parent).add_module(child, norm)

    def run(tokens: Tensor, position_ids: Tensor, readable: Tensor) -> Tensor:
        return net(tokens, position_ids, causal(readable), skip=tokens.shape[1] - 1)

    return score(planner, run)


Scorer = Callable[[Reading], Score]


def with_best_heads(scored: Scorer, usual: Reading, inner: int) -> Reading:
    """Any divisor fits the shapes. Take the task's usual one, unless another does better."""
    readings = [usual._replace(heads=k) for k in range(1, min(inner, 32) + 1) if inner % k == 0]
    if usual in readings and scored(usual).cannot_be_beaten:
        return usual
    best = max(readings, key=lambda reading: scored(reading).right.value)
    if usual in readings and not scored(best).is_right_more_often(scored(usual)):
        return usual
    return best


def with_or_without_norm(scored: Scorer, layer: Reading, rms: Reading, none: Reading) -> Reading:
    """Norms whose scales were folded into the next weights leave no keys, and neither do none."""
    normed = max(scored(layer), scored(rms), key=lambda score: score.right.value)
    if normed.beats_chance and normed.is_right_more_often(scored(none)):
        return rms if scored(rms).is_right_more_often(scored(layer)) else layer
    if scored(none).beats_chance and scored(none).is_right_more_often(normed):
        return none
    raise ValueError(
        "The weights have no LayerNorm keys, so the model either has no norms, or has them "
        f"folded into its other weights. A trial cannot tell: its first step is right in "
        f"{normed.right.value:.0%} of graphs with norms, and {scored(none).right.value:.0%} "
        "without. Give `norm=False`, `norm=True` for folded LayerNorm, or `norm='rms'`."
    )


def check_against(scored: Scorer, usual: Reading, rivals: list[Reading]) -> None:
    """Weights do best as they were trained, so another reading must not have a lower loss."""
    rivals = sorted(rivals, key=lambda rival: float(scored(rival).losses.log().mean()))
    for rival in rivals:
        if scored(rival).has_lower_loss(scored(usual)):
            own, theirs = _keyword(usual, rival), _keyword(rival, usual)
            raise ValueError(
                f"These weights have a lower loss with {theirs} than with {own}, and a state dict "
                f"does not record which it had. Give `{theirs}`, or whatever it was trained with."
            )
    for rival in rivals:
        matters = not torch.allclose(scored(rival).losses, scored(usual).losses, rtol=0.01)
        if (
            matters
            and scored(usual).beats_chance
            and not scored(usual).has_lower_loss(scored(rival))
        ):
            own, theirs = _keyword(usual, rival), _keyword(rival, usual)
            warnings.warn(
                f"These weights are run with {own}, but do as well with {theirs}, and a state "
                "dict does not record which it had. Give the one that it was trained with.",
                stacklevel=6,
            )
            return


def _keyword(reading: Reading, other: Reading) -> str:
    """The keyword of `load` that gives this reading and not the other."""
    name = "norm" if reading.norm != other.norm else "activation"
    return f"{name}={getattr(reading, name)!r}"


def warn_at_chance(score: Score, planner: Planner) -> None:
    if not score.beats_chance:
        right, family = score.right, planner.task.families[0]
        warnings.warn(
            f"This model is no better than chance: its first step is right in {right.value:.0%} "
            f"of {right.n} {family} graphs, and a guess in {score.chance:.0%}. Check "
            "the order of `vocab`, and `format`, `task`, `edges`, `heads`, `norm` and "
            "`activation`. A model of another architecture must be loaded as a TransformerBridge.",
            stacklevel=5,
        )
