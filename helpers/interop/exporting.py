"""Our model as a standard Hugging Face GPT-2, which the rest of the field's tools can open."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from helpers.interop import gpt2, tokenizer
from helpers.models.encoders import Encoder, NumberEncoder
from helpers.models.transformer import Transformer

BALLAST = 2.0**20  # so large that nothing else in the stream changes its variance


@torch.no_grad()
def with_idle_norms(net: Transformer) -> Transformer:
    """The same function, for a model without the LayerNorms that GPT-2 must have.

    Each number of the stream is held twice, with opposite signs, so a norm finds no mean. Two
    huge constants fix the variance. Heads are filled out with zeros, to add up to the width.
    """
    old = net.config
    d_head = max(old.d_head, math.ceil((2 * old.width + 2) / old.heads))
    config = replace(old, width=d_head * old.heads, norm=True, head_width=None, mlp_width=old.d_mlp)
    twice = torch.kron(torch.eye(old.width), torch.tensor([[1.0], [-1.0]])).float()
    twice = F.pad(twice, (0, 0, 0, config.width - len(twice)))
    filled = torch.block_diag(*[torch.eye(d_head, old.d_head)] * old.heads).float()
    same = torch.eye(old.d_mlp).float()
    outputs_and_inputs = {
        "q": ((d_head / old.d_head) ** 0.5 * filled, twice / 2),
        "k": (filled, twice / 2),
        "v": (filled, twice / 2),
        "o": (twice, filled),
        "in": (same, twice / 2),
        "out": (twice, same),
        "unembed": (torch.eye(old.d_vocab).float(), twice / 2),
    }
    weights = {}
    for name, module in net.named_modules():
        if isinstance(module, nn.Linear):
            outputs, inputs = outputs_and_inputs[name.rpartition(".")[2]]
            weights[f"{name}.weight"] = outputs @ module.weight @ inputs.T
            weights[f"{name}.bias"] = outputs @ module.bias
        elif isinstance(module, nn.Embedding):
            weights[f"{name}.weight"] = module.weight @ twice.T
    weights["pos_embed.weight"][:, -2:] = torch.tensor([BALLAST, -BALLAST])
    for name, module in Transformer.outline(config).named_modules():
        if isinstance(module, nn.LayerNorm):
            weights[f"{name}.weight"] = torch.full(
                [config.width], BALLAST * (2 / config.width) ** 0.5
            ).float()
            weights[f"{name}.bias"] = torch.zeros(config.width).float()
    return Transformer.holding(config, weights)


def write_gpt2(net: Transformer, encoder: Encoder, folder: Path) -> None:
    assert isinstance(encoder, NumberEncoder)
    if net.config.attn_only:
        raise ValueError("GPT-2 has MLPs, and this model has none. Use `save`.")
    net = net if net.config.norm else with_idle_norms(net)
    config, vocab = net.config, encoder.vocab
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
        activation_function=config.activation,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=encoder.ending[-1],
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    prompts = {"task": config.task, "vocab": vocab, "edges": config.edges}
    settings.update({gpt2.PROMPTS: prompts | {"format": asdict(encoder.format)}})
    with torch.random.fork_rng([]):
        model = GPT2LMHeadModel(settings)
    model.load_state_dict(gpt2.from_ours(net.state_dict(), config.layers))
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=folder) as staging:
        model.save_pretrained(staging)
        tokenizer.for_graphs(encoder, config.positions).save_pretrained(staging)
        # Nothing loads without the config, so an export that is cut short cannot look whole.
        (folder / "config.json").unlink(missing_ok=True)
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)
