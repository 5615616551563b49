"""Our model as a standard Hugging Face GPT-2, which the rest of the field's tools can open."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from helpers.models.encoders import Encoder
from helpers.models.transformer import Transformer

# GPT-2's name for each part of a block. It stores their matrices transposed.
PARTS = {"attn.c_proj": "attn.o", "mlp.c_fc": "mlp.in", "mlp.c_proj": "mlp.out"}


def _final_bias(ours: dict[str, Tensor]) -> Tensor:
    """GPT-2's output has no bias, so ours moves into the final norm's."""
    unembed, bias = ours["unembed.weight"].double(), ours["unembed.bias"].double()
    shift = torch.linalg.pinv(unembed) @ bias
    if not torch.allclose(unembed @ shift, bias, atol=1e-5):
        raise ValueError(
            f"GPT-2 has no output bias, and a width of {unembed.shape[1]} is too small to hold one "
            f"for {len(bias)} tokens. Export a wider model, or use `planner.save`."
        )
    return ours["ln_final.bias"] + shift.float()


def _gpt2_weights(ours: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    body = {
        "wte.weight": ours["embed.weight"],
        "wpe.weight": ours["pos_embed.weight"],
        "ln_f.weight": ours["ln_final.weight"],
        "ln_f.bias": _final_bias(ours),
    }
    for layer in range(layers):
        for kind in ("weight", "bias"):
            block = {name: ours[f"blocks.{layer}.{our}.{kind}"].t() for name, our in PARTS.items()}
            block |= {f"ln_{k}": ours[f"blocks.{layer}.ln{k}.{kind}"] for k in (1, 2)}
            qkv = [ours[f"blocks.{layer}.attn.{name}.{kind}"] for name in "qkv"]
            block["attn.c_attn"] = torch.cat(qkv).t()
            body |= {f"h.{layer}.{name}.{kind}": weight for name, weight in block.items()}
    weights = {f"transformer.{name}": weight for name, weight in body.items()}
    return weights | {"lm_head.weight": ours["unembed.weight"]}


def _tokenizer(vocab: list[str], context: int) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocab)}))
    longest_first = sorted(vocab, key=len, reverse=True)
    symbols = "|".join(
        re.escape(token) + r"(?!\d)" * token[-1:].isdigit() for token in longest_first
    )
    words = pre_tokenizers.Split(Regex(symbols), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), words])
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=context)


def write_gpt2(net: Transformer, encoder: Encoder, folder: Path) -> None:
    config, vocab = net.config, encoder.vocab
    if config.attn_only or not config.norm:
        raise ValueError("GPT-2 has MLPs and LayerNorm, and this model lacks one. Use `save`.")
    if config.head_width:
        raise ValueError("GPT-2's heads must add up to its width, and these do not. Use `save`.")
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give a folder.")
    settings = GPT2Config(
        vocab_size=len(vocab),
        n_positions=config.positions,
        n_embd=config.width,
        n_layer=config.layers,
        n_head=config.heads,
        n_inner=config.d_mlp,
        activation_function="gelu",
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=encoder.ending[-1],
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    with torch.random.fork_rng([]):
        model = GPT2LMHeadModel(settings)
    model.load_state_dict(_gpt2_weights(net.state_dict(), config.layers))
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=folder) as staging:
        model.save_pretrained(staging)
        _tokenizer(vocab, config.positions).save_pretrained(staging)
        # Nothing loads without the config, so an export that is cut short cannot look whole.
        (folder / "config.json").unlink(missing_ok=True)
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)
