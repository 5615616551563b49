"""Our models' own class in TransformerLens, which finds the positions and padding of its input."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from helpers.inputs.formats import SLOT, blank
from helpers.interop import tokenizer
from helpers.models.encoders import Ids, Mask, NumberEncoder
from helpers.models.transformer import Resid

REMEMBERED = 32  # runs, against which the padding found in a stream is checked
ROUNDING = 1e-5  # as a share of a stream's largest number


class Bridge(TransformerBridge):
    """Takes text or bare tokens at any graph size. Their positions follow from the query's."""

    _encoder: NumberEncoder | None = None  # if it reads graphs in tokens of their own
    _is_small = False  # whether its tokenizer is ours, and not a language model's
    _runs: tuple[tuple[torch.Size, list[int]], ...] = ()  # each one's shape, and its rows' padding

    @wraps(TransformerBridge.forward)
    def forward(self, input: Any, *args: Any, **options: Any) -> Any:
        options |= _by_name(TransformerBridge.forward, args)
        mask = options.get("attention_mask")
        if isinstance(input, str | list):
            layout = options.pop("prepend_bos", None), options.pop("padding_side", None)
            input, real = self._to_tokens_and_mask(input, *layout)
            mask = _unless_full(real) if mask is None else mask

        if not input.is_floating_point():
            input = torch.atleast_2d(input)
            if self._encoder and options.get("position_ids") is None:
                if mask is None:
                    mask = _unless_full((input != self._encoder.padding).cumsum(1) > 0)
                options["position_ids"] = _positions(self._encoder, input, mask)
            self._runs = (*self._runs[-REMEMBERED:], (input.shape, _padding(mask, len(input))))
        elif mask is None and options.get("start_at_layer") is not None:
            mask = self._mask_of(input.reshape(-1, *input.shape[-2:]), options["start_at_layer"])
        return super().forward(input, **options | {"attention_mask": mask})

    def _accepts_derived_position_ids(self) -> bool:
        """TransformerLens counts positions from 0, and a small graph's begin later."""
        return self._encoder is None and super()._accepts_derived_position_ids()

    @torch.no_grad()
    def _mask_of(self, stream: Resid, layer: int) -> Tensor | None:
        """Padding reads no token, so at each position its stream is the same in every run."""
        from helpers.interop.bridge import without_hooks

        mask = None
        if self._encoder:
            positions = torch.arange(self._encoder.context, device=stream.device)[None]
            tokens = torch.full_like(positions, self._encoder.padding)
            inputs = {"position_ids": positions, "attention_mask": torch.zeros_like(tokens)}
            with without_hooks(self):
                known = super().forward(tokens, stop_at_layer=layer, **inputs).float()
            distance = torch.cdist(stream.float(), known, p=torch.inf).amin(-1)
            mask = _unless_full((distance > ROUNDING * known.abs().max()).cumsum(1) > 0)

        # An edit can hide padding, so what is found must be what a run of this shape had.
        alike = [padding for shape, padding in self._runs if shape == stream.shape[:2]]
        plausible = alike[-1:] if mask is None else alike
        if plausible and _padding(mask, len(stream)) not in plausible:
            raise ValueError(
                "This stream does not show the padding of the run that it seems to come from, as "
                "after an edit at every position. Give its `attention_mask`: 0 on padding, and "
                "1 elsewhere. For a batch, that is `batch.readable.long()`."
            )
        return mask

    def _to_tokens_and_mask(self, input: Any, *args: Any, **options: Any) -> tuple[Ids, Tensor]:
        """All text comes through here. A small model's is refused where it would be cut."""
        options |= _by_name(TransformerBridge._to_tokens_and_mask, args)
        if not self._is_small:
            return super()._to_tokens_and_mask(input, **options)
        for text in [input] if isinstance(input, str) else input:
            tokenizer.check_text(self.tokenizer, text)
        tokens, mask = super()._to_tokens_and_mask(input, **options | {"truncate": False})
        if self._encoder:
            _check_length(self._encoder, tokens, mask.bool())
        return tokens, mask

    @wraps(TransformerBridge.generate)
    def generate(self, input: Any = "", *args: Any, **options: Any) -> Any:
        options |= _by_name(TransformerBridge.generate, args)
        ending = options.get("eos_token_id")
        ending = self.tokenizer.eos_token_id if ending is None else ending
        if ending is None:
            options["stop_at_eos"] = False
        several = isinstance(input, list) and len(input) > 1
        extras = options.get("output_logits") or options.get("return_input_tokens")
        as_text = options.get("return_type", "input") in ("input", "str") and not extras
        if not (self._is_small and several and as_text):
            return super().generate(input, **options)

        # A small model is padded with an ordinary token, which decoding would leave in the text.
        _, real = self._to_tokens_and_mask(input, padding_side="left")
        rows = super().generate(input, **options | {"return_type": "tokens"})
        answers = rows[:, real.shape[1] :]
        stops = answers.new_tensor(ending if options.get("stop_at_eos", True) else [])
        ends = torch.isin(answers, stops).long()
        written = ends.cumsum(1) - ends == 0
        kept = torch.cat([real.bool(), written], 1)
        return [self.to_string(row[keep]) for row, keep in zip(rows, kept, strict=True)]


def _by_name(method: Callable[..., Any], args: tuple) -> dict[str, Any]:
    """A method's positional arguments, after `self` and `input`."""
    names = list(inspect.signature(method).parameters)[2:] if args else []
    return dict(zip(names, args, strict=False))


def _unless_full(mask: Tensor) -> Tensor | None:
    return None if mask.all() else mask.long()


def _padding(mask: Tensor | None, rows: int) -> list[int]:
    """How many tokens of padding each row has on its left."""
    if mask is None or mask.ndim != 2:
        return [0] * rows
    return (mask.cumsum(1) == 0).sum(1).tolist()


def _landmark(encoder: NumberEncoder) -> tuple[int, int] | None:
    """A token that only the query has, and its position id."""
    texts = [piece.text for piece in encoder.format.pieces(2, 0, False, encoder.split)]
    listed = encoder.split(f"{encoder.format.preamble} {blank(encoder.format.edge)}")
    common = {*listed, *encoder.split(encoder.format.separator)}
    text = next((t for t in texts if t not in common and SLOT not in t), None)
    if text is None:
        return None
    position = encoder.query_position - encoder.list_length(2) + texts.index(text)
    return encoder.ids[text][0], position


def _positions(encoder: NumberEncoder, tokens: Ids, mask: Tensor | None) -> Ids:
    """Position ids for bare tokens, from where the query stands."""
    if (landmark := _landmark(encoder)) is None:
        raise ValueError("No token shows where this format's query is. Give `position_ids`.")
    token, position = landmark
    readable = torch.ones_like(tokens, dtype=torch.bool)
    if mask is not None and mask.shape == tokens.shape:
        readable = mask.to(tokens.device) != 0
    found = (tokens == token) & (readable.cumsum(1) > 0)
    shift = (position - found.int().argmax(1, keepdim=True)) * found.any(1, keepdim=True)
    # Padding on the right of a prompt takes no positions from the steps generated after it.
    skipped = (tokens == encoder.padding) & ~readable & (found.cumsum(1) > 0)
    index = torch.arange(tokens.shape[1], device=tokens.device) - skipped.cumsum(1)
    return (index + shift).clamp(0, encoder.context - 1)


def _check_length(encoder: NumberEncoder, tokens: Ids, real: Mask) -> None:
    if (landmark := _landmark(encoder)) is None:
        return
    token, position = landmark
    found = (tokens == token) & real
    before_query = (real & (found.cumsum(1) == 0)).sum(1)
    if (found.any(1) & (before_query > position)).any():
        raise ValueError(f"Too many edges: this model's limit is {encoder.edges}. {encoder.remedy}")
