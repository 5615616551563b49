"""Quick, approximate products with GPT-2's frozen matrices, which take most of a CPU's time."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

Rows = Float[Tensor, "token width"]
Product = Callable[[Rows], Rows]
DROPPED = 0.004  # of a gradient's squared size, which about half of the tokens make up
TINY = 1e-30  # stands in for a scale of zero, which cannot be divided by


def in_int8(matrix: Float[Tensor, "input output"]) -> Product:
    """`x @ matrix`, with each column rounded to 8 bits, and each row of `x` to 7.

    With an eighth bit, the sums would overflow in AVX2's instructions.
    """
    scales = matrix.abs().amax(0).clamp(min=TINY) / 127
    whole = (matrix / scales).round().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(whole.T.contiguous(), None)
    weights = packed, scales, torch.zeros(len(scales), dtype=torch.long), None

    def product(x: Rows) -> Rows:
        step = torch.maximum(x.amax(1), -x.amin(1)).clamp(min=TINY)[:, None] / 63
        rounded = torch.addcmul(torch.tensor(64.5), x, 1 / step).to(torch.uint8)
        plain_output: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""
        return torch.ops.onednn.qlinear_pointwise(rounded, 1.0, 64, *weights, *plain_output).mul_(
            step
        )

    return product


def of_largest(product: Product, gradient: Rows) -> Rows:
    """The product, with zero for the smallest rows: most of a rule's tokens hardly matter."""
    sizes, order = gradient.float().norm(dim=1).square().sort()
    kept = len(gradient) - int((sizes.cumsum(0) < DROPPED * sizes.sum()).sum())
    rows = order[-(kept + -kept % 16) :]  # each new shape costs a compilation
    some = product(gradient[rows])
    return some.new_zeros(len(gradient), some.shape[1]).index_copy_(0, rows, some)


class _TwoWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Rows, forward: Product, backward: Product) -> Rows:
        ctx.product = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Rows) -> tuple[Rows, None, None]:
        return of_largest(ctx.product, gradient), None, None


def _spread(matrix: Float[Tensor, "input output"]) -> Float[Tensor, " input"]:
    """Each row's standard deviation. A row that hardly varies is measured by its size instead."""
    deviation, size = matrix.std(1), matrix.abs().mean(1)
    return torch.where(deviation > 0.1 * size, deviation, size).clamp(min=TINY)


def linear(
    matrix: Float[Tensor, "input output"], bias: Tensor, usual: Rows, int8: bool
) -> Callable[[Tensor], Tensor]:
    """A stand-in for `x @ matrix + bias`. `usual` is a sample of its inputs."""
    if int8:
        # A few inputs are far larger than the rest, which rounding would then lose. So they are
        # centred, and half of their scale moves into the matrix (SmoothQuant, Xiao et al. 2023).
        centre = usual.mean(0)
        varies = usual.std(0) if len(usual) > 1 else torch.zeros_like(centre)
        shrink = (_spread(matrix) / varies.clamp(min=0.02)).sqrt()
        product, back = in_int8(matrix / shrink[:, None]), in_int8(matrix.T)
        shift, offset = -centre * shrink, centre @ matrix + bias

        def forward(x: Rows) -> Rows:
            return product(torch.addcmul(shift, x, shrink)).add_(offset)
    else:

        def forward(x: Rows) -> Rows:
            return torch.addmm(bias.to(matrix), x.to(matrix), matrix)

        def back(gradient: Rows) -> Rows:
            return gradient.to(matrix) @ matrix.T

    return lambda x: _TwoWays.apply(x.flatten(0, -2), forward, back).unflatten(0, x.shape[:-1])


@torch.no_grad()
def quicken(tuned: nn.Module, example: Tensor, int8: bool) -> None:
    """Replace the passes through GPT-2's own matrices, given the tokens of a typical prompt."""
    from transformers.pytorch_utils import Conv1D

    model: Any = tuned.get_base_model()  # type: ignore[operator]
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [layer for layer in model.modules() if isinstance(layer, Conv1D)]
    usual: dict[nn.Module, Rows] = {}

    def keep(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        usual[layer] = inputs[0][0, 1:].float()  # the first token's are huge, and like no other's

    hooks = [layer.register_forward_pre_hook(keep) for layer in (*layers, output)]
    with tuned.disable_adapter():  # type: ignore[operator]  # so that a resumed run rounds alike
        model(example[None], logits_to_keep=64)
    for hook in hooks:
        hook.remove()
    for layer in layers:
        layer.forward = linear(layer.weight.data, layer.bias.data, usual[layer], int8)
    for block in model.transformer.h:
        block.mlp.act = nn.GELU()  # within 0.0005 of GPT-2's own, and quicker
    model.set_attn_implementation("sdpa")

    # peft would copy the whole embedding, twice a pass, to put the new words in it.
    (new,) = embedding.token_adapter.trainable_tokens_delta.values()
    old = embedding.token_adapter.base_layer.weight.data[: -len(new)]
    centre = old.mean(0)  # taking it from every word changes no probability, and eases rounding
    old_logits = linear((old - centre).T, old.new_zeros(len(old)), usual[output], int8)

    def embed(tokens: Tensor) -> Tensor:
        rows = old[tokens.clamp(max=len(old) - 1)], new[(tokens - len(old)).clamp(min=0)]
        return torch.where(tokens[..., None] < len(old), *rows)

    embedding.forward = embed
    output.forward = lambda x: torch.cat([old_logits(x), x @ (new - centre).T], -1)
