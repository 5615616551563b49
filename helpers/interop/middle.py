"""Hooks on the stream between a layer's attention and its MLP.

TransformerLens's `hook_resid_mid` is only the MLP's input, so an edit there never reaches later
layers. Ours changes attention's output instead, by as much as the stream is to change.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from helpers.models.transformer import MIDDLE

Hook = tuple[str, Callable[..., Tensor | None]]


def for_transformer_lens(hooks: Sequence[Hook]) -> list[Hook]:
    """The same hooks, with each one on `MIDDLE` written as two that TransformerLens has."""
    usual, made = list[Hook](), list[Hook]()
    for name, change in hooks:
        if isinstance(name, str) and name.endswith(f".{MIDDLE}"):
            made += _on_middle(name.removesuffix(MIDDLE), change)
        else:
            usual.append((name, change))
    return usual + made  # last, so that they see what the others have written


def _on_middle(block: str, change: Callable[..., Tensor | None]) -> list[Hook]:
    entering = {}

    def keep(stream: Tensor, hook: object) -> None:
        entering["stream"] = stream

    def rewrite(output: Tensor, hook: object) -> Tensor:
        changed = change(entering["stream"] + output, hook)
        return output if changed is None else changed - entering["stream"]

    return [(f"{block}hook_resid_pre", keep), (f"{block}hook_attn_out", rewrite)]
