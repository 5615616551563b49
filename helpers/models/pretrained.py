"""Hugging Face language models, and the LoRA adapters that tune them.

An adapter is one of our checkpoints whose tensors have peft's names. Under peft's own file name it
is written with peft's settings beside it, so that its folder is an ordinary peft adapter.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from helpers import files
from helpers.models import checkpoints
from helpers.models.checkpoints import Info
from helpers.models.formats import ENGLISH
from helpers.models.text_encoder import TextEncoder

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

RANK = 64
ATTENTION = (
    r".*\.(attn|self_attn|attention|self_attention)\.(\w+_proj|c_attn|query_key_value|dense)"
)


def fetch(name: str) -> tuple["PreTrainedModel", TextEncoder]:
    """A causal model in fp32, and its encoder, from a folder or the Hugging Face hub.

    Its attention is `eager`, which shows the patterns, and on rows this short is also the quickest.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging

    place = str(files.expand(name)) if files.expand(name).is_dir() else name
    # Reading the weights takes a moment, and its bar would litter every notebook.
    usual_bars = logging.set_tqdm_hook(
        lambda bar, args, keys: bar(*args, **keys | {"disable": True})
    )
    try:
        model = AutoModelForCausalLM.from_pretrained(
            place, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
        # An adapter's folder seldom holds a tokenizer, and its base model's does.
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OSError(
            f"Cannot load the language model {name!r}. It is downloaded from Hugging Face on first "
            "use, which needs the network. Check the connection and the name, or give a folder "
            f"that holds a causal model and its tokenizer. The cause: {error}"
        ) from None
    finally:
        logging.set_tqdm_hook(usual_bars)
    if not tokenizer.tokenize("word"):
        raise ValueError(f"{name} has no tokenizer. Add it: `tokenizer.save_pretrained(folder)`.")
    if model.config.model_type == "gpt2" and model.config.activation_function == "gelu_new":
        for block in model.transformer.h:
            block.mlp.act = torch.nn.GELU("tanh")  # the same function, in one step and not eight
    sizes = model.config
    return model.eval(), TextEncoder(
        ENGLISH, tokenizer, sizes.vocab_size, sizes.max_position_embeddings
    )


def new_settings(base: str, model: "PreTrainedModel") -> dict[str, Any]:
    """peft's settings for an adapter on every attention matrix."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": RANK,
        "lora_alpha": 2 * RANK,
        "target_modules": ATTENTION,
        "fan_in_fan_out": model.config.model_type == "gpt2",  # it stores its matrices transposed
    }


def adapted(
    model: "PreTrainedModel",
    settings: Mapping[str, Any],
    weights: Mapping[str, Tensor] | None = None,
    seed: int = 0,
) -> "PeftModel":
    """The model with an adapter: the one given, or a new one that changes nothing yet."""
    import peft

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        tuned = peft.get_peft_model(model, peft.LoraConfig(**settings))
    if weights is not None:
        wanted = {name: weight.shape for name, weight in adapter_weights(tuned).items()}
        if wanted != {name: weight.shape for name, weight in weights.items()}:
            base = settings["base_model_name_or_path"]
            raise ValueError(f"The adapter does not fit {base}. Restore the model that it tuned.")
        peft.set_peft_model_state_dict(tuned, dict(weights))
    return tuned.eval()  # no dropout, in training either: every graph is new


def adapter_weights(tuned: "PeftModel") -> dict[str, Tensor]:
    import peft

    return dict(peft.get_peft_model_state_dict(tuned, save_embedding_layers=False))


def write_adapter(
    path: Path,
    config: Info,
    weights: Mapping[str, Tensor],
    notes: Info,
    optimiser: Mapping[str, Tensor] | None = None,
) -> None:
    if path.name == files.ADAPTER:
        files.write(path.with_name("adapter_config.json"), json.dumps(config["lora"], indent=2))
    dtype = torch.float32 if optimiser else torch.float16  # only resuming needs every digit
    checkpoints.write(path, weights, {"config": config, "vocab": []}, notes, optimiser, dtype)
