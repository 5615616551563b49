"""Our model as a standard Hugging Face GPT-2, which the rest of the field's tools can open."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from helpers.interop import gpt2, tokenizer
from helpers.models.encoders import Encoder, NumberEncoder
from helpers.models.transformer import Transformer


def write_gpt2(net: Transformer, encoder: Encoder, folder: Path) -> None:
    assert isinstance(encoder, NumberEncoder)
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
