"""GPT-2's names for our weights, in both directions. It stores a block's matrices transposed."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

OUTER = {"wte": "embed", "wpe": "pos_embed", "ln_f": "ln_final", "lm_head": "unembed"}
IN_BLOCK = {
    "ln_1": "ln1",
    "ln_2": "ln2",
    "attn.c_proj": "attn.o",
    "mlp.c_fc": "mlp.in",
    "mlp.c_proj": "mlp.out",
}
PROMPTS = "planning_circuits"  # the key in an export's config that says what the model reads
CAUSAL_MASKS = (".attn.bias", ".attn.masked_bias")  # which older files hold


def has_its_names(weights: Mapping[str, Tensor]) -> bool:
    return "wte.weight" in weights or "transformer.wte.weight" in weights


def to_ours(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A name that is not GPT-2's is kept, so that it is refused and not lost."""
    ours = {}
    for name, weight in theirs.items():
        module, _, kind = name.removeprefix("transformer.").rpartition(".")
        in_block = re.fullmatch(r"h\.(\d+)\.(.+)", module)
        layer, part = in_block.groups() if in_block else ("", "")
        if module in OUTER:
            ours[f"{OUTER[module]}.{kind}"] = weight
        elif part in IN_BLOCK:
            ours[f"blocks.{layer}.{IN_BLOCK[part]}.{kind}"] = weight.t().contiguous()
        elif part == "attn.c_attn":
            for letter, third in zip("qkv", weight.t().chunk(3), strict=True):
                ours[f"blocks.{layer}.attn.{letter}.{kind}"] = third.contiguous().clone()
        elif not name.endswith(CAUSAL_MASKS):
            ours[name] = weight
    # The output may be the embedding itself, and then a file holds it only once.
    ours["unembed.weight"] = ours.get("unembed.weight", ours["embed.weight"]).clone()
    ours.setdefault("unembed.bias", torch.zeros(len(ours["unembed.weight"])))
    return ours


def from_ours(ours: Mapping[str, Tensor], layers: int) -> dict[str, Tensor]:
    body = {
        "wte.weight": ours["embed.weight"],
        "wpe.weight": ours["pos_embed.weight"],
        "ln_f.weight": ours["ln_final.weight"],
        "ln_f.bias": _final_bias(ours),
    }
    for layer in range(layers):
        for kind in ("weight", "bias"):
            block = {name: ours[f"blocks.{layer}.{our}.{kind}"] for name, our in IN_BLOCK.items()}
            qkv = [ours[f"blocks.{layer}.attn.{name}.{kind}"] for name in "qkv"]
            block["attn.c_attn"] = torch.cat(qkv)
            body |= {f"h.{layer}.{name}.{kind}": weight.t() for name, weight in block.items()}
    weights = {f"transformer.{name}": weight for name, weight in body.items()}
    return weights | {"lm_head.weight": ours["unembed.weight"]}


def _final_bias(ours: Mapping[str, Tensor]) -> Tensor:
    """GPT-2's output has no bias, so ours moves into the final norm's."""
    unembed, bias = ours["unembed.weight"].double(), ours["unembed.bias"].double()
    shift = torch.linalg.pinv(unembed) @ bias
    if not torch.allclose(unembed @ shift, bias, atol=1e-5):
        raise ValueError(
            f"GPT-2 has no output bias, and a width of {unembed.shape[1]} is too small to hold one "
            f"for {len(bias)} tokens. Export a wider model, or use `planner.save`."
        )
    return ours["ln_final.bias"] + shift.float()
