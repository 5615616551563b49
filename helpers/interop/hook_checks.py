"""Whether the hooks of someone else's model do what their names say, tried on one prompt.

To see what an activation affects, it is ablated with NaN and not with zero. NaN gets through
weights that are zero, so a head that the user has silenced does not pass for a broken hook.
"""

import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from helpers.interop.logit_check import close, prompt
from helpers.interop.reference import LOGITS, Hook, Reference, Seen
from helpers.models.transformer import MIDDLE, NEURONS

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

OUR_HOOKS = re.compile(
    r"blocks\.\d+\.(hook_(resid_pre|resid_post|attn_out|mlp_out)|attn\.hook_([qkvz]|pattern))"
    r"|blocks\.\d+\.mlp\.hook_post"
    r"|(blocks\.\d+\.ln[12]|ln_final)\.hook_in"
)
NOT_A_SUM = "its stream is not the sum of what attention and the MLPs write"
SIDE_BY_SIDE = "a layer's attention and its MLP run side by side"
ROWS, LENGTH = 2, 7  # of the batch


def _once(check: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the answer with the model, for as long as its settings stay the same."""

    @wraps(check)
    def remembered(model: "TransformerBridge", *about: object) -> Any:
        answers = vars(model).setdefault("_hook_checks", {})
        key = check.__name__, repr(vars(model.cfg)), *about
        if key not in answers:
            answers[key] = check(model, *about)
        return answers[key]

    return remembered


@torch.no_grad()
def _run(model: "TransformerBridge", *edits: Hook) -> Seen:
    """What arrives at each of our hooks that is called exactly once, and the logits."""
    from helpers.interop import bridge

    tokens = prompt(model.cfg.d_vocab, LENGTH).repeat(ROWS, 1).to(Reference(model).device)
    calls = {name: list[Tensor]() for name in model.hook_dict if OUR_HOOKS.fullmatch(name)}
    reads = [
        (name, lambda x, hook, to=to: to.append(x.cpu().clone())) for name, to in calls.items()
    ]
    with (
        bridge.without_hooks(model),
        warnings.catch_warnings(action="ignore"),  # of what the checks are there to find
        model.hooks(fwd_hooks=[*reads, *edits]),
    ):
        logits = model(tokens)
    return {name: seen[0] for name, seen in calls.items() if len(seen) == 1} | {LOGITS: logits}


@_once
def _activations(model: "TransformerBridge") -> Seen:
    return {name: seen for name, seen in _run(model).items() if name != LOGITS}


def _refusal(model: "TransformerBridge", what: str, why: str) -> ValueError:
    name = type(model.original_model).__name__
    return ValueError(f"{what} in this {name}: {why}. docs/other-models.md lists what works.")


def heads(model: "TransformerBridge", hook: str) -> int:
    """How many an activation has. Refuses one that is missing, or of an unusual shape."""
    what, cfg = f"{hook} cannot be used", model.cfg
    if hook.endswith(MIDDLE):
        _check_middle(model, what, int(hook.split(".")[1]))
        return int(cfg.n_heads)
    if (seen := _activations(model).get(hook)) is None:
        raise _refusal(model, what, "TransformerLens does not call it once in a run")
    count = cfg.n_heads
    if hook.endswith(("hook_k", "hook_v")) and seen.ndim == 4 and count % seen.shape[2] == 0:
        count = seen.shape[2]  # with grouped queries, several heads share their keys and values
    usual = [LENGTH, count, cfg.d_head] if ".attn." in hook else [LENGTH, cfg.d_model]
    usual = [LENGTH, cfg.d_mlp] if hook.endswith(NEURONS) else usual
    usual = [ROWS, count, LENGTH, LENGTH] if hook.endswith("pattern") else [ROWS, *usual]
    if list(seen.shape) != usual:
        raise _refusal(model, what, f"its shape is {list(seen.shape)} and not {usual}")
    return int(count)


@_once
def _affected(model: "TransformerBridge", hook: str) -> tuple[set[str], set[str]]:
    """What changes when an activation is patched from itself, and what when it is ablated."""
    before = _run(model)
    after = _run(model, (hook, lambda x, hook: torch.stack([x[0], x[1] * torch.nan])))
    patched, ablated = (
        {name for name in before if not close(after[name][row], before[name][row])}
        for row in range(ROWS)
    )
    return patched, ablated


def check_edit(model: "TransformerBridge", hook: str) -> None:
    heads(model, hook)
    hook = hook.replace(MIDDLE, "hook_attn_out")  # which is where `middle` makes that edit
    patched, ablated = _affected(model, hook)
    if LOGITS in patched:
        raise _refusal(model, f"{hook} cannot be edited", "patching it from itself moves a logit")
    if not ablated:
        why = "ablating it changes nothing, since TransformerLens can only read it"
        raise _refusal(model, f"{hook} cannot be edited", why)


@_once
def _streams(model: "TransformerBridge") -> dict[float, Tensor] | None:
    """The residual stream at each layer and half layer, if the layers do nothing but add to it."""
    seen, streams = _activations(model), dict[float, Tensor]()
    for layer in range(len(model.blocks)):
        pre, attention, mlp, post = (
            seen.get(f"blocks.{layer}.hook_{name}", torch.zeros(()))
            for name in ("resid_pre", "attn_out", "mlp_out", "resid_post")
        )
        if not close(pre, streams.get(layer, pre)) or not close(pre + attention + mlp, post):
            return None
        streams |= {layer: pre, layer + 0.5: pre + attention, layer + 1: post}
    return streams


def _check_middle(model: "TransformerBridge", what: str, layer: int) -> None:
    if _streams(model) is None:
        raise _refusal(model, what, NOT_A_SUM)
    mlp_output = f"blocks.{layer}.hook_mlp_out"
    after_attention = _affected(model, f"blocks.{layer}.hook_attn_out")[1]
    if mlp_output in _activations(model) and mlp_output not in after_attention:
        raise _refusal(model, what, SIDE_BY_SIDE)


def check_direct_path(
    model: "TransformerBridge", written: float, entrance: str, read: float
) -> None:
    """The depths count layers, and an MLP reads at a half. `entrance` is the input of a norm."""
    what = f"There is no direct path to {entrance}"
    if (streams := _streams(model)) is None:
        raise _refusal(model, what, NOT_A_SUM)
    if (arrives := _activations(model).get(entrance)) is None:
        raise _refusal(model, what, "that part has no norm of its own on its input")
    check_edit(model, entrance)
    if read % 1 and entrance not in _affected(model, f"blocks.{int(read)}.hook_attn_out")[1]:
        read = int(read)
    if written > read:
        raise _refusal(model, what, SIDE_BY_SIDE)
    if not close(arrives, streams[read]):
        raise _refusal(model, what, "that is not the residual stream")


def check_attention(model: "TransformerBridge") -> None:
    """A head's output can be split among the tokens that it reads only if it is their plain sum."""
    for layer in range(len(model.blocks)):
        hooks = [f"blocks.{layer}.attn.hook_{name}" for name in ("pattern", "v", "z")]
        sharing = heads(model, hooks[0]) // heads(model, hooks[1])
        pattern, values, z = (_activations(model)[hook] for hook in hooks)
        mixed = torch.einsum("bhqk,bkhd->bqhd", pattern, values.repeat_interleave(sharing, 2))
        if not close(z.flatten(2), mixed.flatten(2)):
            why = f"the output of a head in layer {layer} is not its pattern times its values"
            raise _refusal(model, "No circuit can be found", why)
