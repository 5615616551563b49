"""Hugging Face language models and peft adapters, loaded and merged by those libraries.

Our own adapter is one of our checkpoints whose tensors have peft's names. Under peft's own file
name it is written with peft's settings beside it, so that its folder is an ordinary peft adapter.
"""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from helpers import files
from helpers.inputs.formats import ENGLISH, Format, stored_format
from helpers.interop import logit_check
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info
from helpers.studies.language.text_encoder import TextEncoder

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

SETTINGS = "adapter_config.json"
TOKENIZER = "tokenizer_config.json"
RANK = 64
ATTENTION = (
    r".*\.(attn|self_attn|attention|self_attention)\.(\w+_proj|c_attn|query_key_value|dense)"
)
CONTEXT = 2048  # for a model that states no limit, as BLOOM does not


@torch.inference_mode(False)
def fetch(
    name: str, format: Format = ENGLISH, added: Sequence[str] = ()
) -> tuple["PreTrainedModel", TextEncoder]:
    """A causal model in fp32, and its encoder, from a folder or the Hugging Face hub.

    A peft adapter comes merged into its model. Each of `added` becomes a token, which is for one of
    our adapters to embed.
    """
    from transformers.utils import find_adapter_config_file

    place = str(files.expand(name)) if files.expand(name).is_dir() else name
    with _loading(name):
        read = _read_adapter if find_adapter_config_file(place) else _read_model
        model, tokenizer = read(place)
        if added:
            tokenizer.add_tokens(list(added))
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if not tokenizer.tokenize("word"):
        raise ValueError(f"{name} has no tokenizer. Add it: `tokenizer.save_pretrained(folder)`.")
    if not tokenizer.is_fast:
        raise ValueError(
            f"The {type(tokenizer).__name__} of {name} cannot say which text each token stands "
            "for. Save a fast tokenizer, which has a tokenizer.json, beside the model."
        )
    sizes = model.config.get_text_config()
    context = getattr(sizes, "max_position_embeddings", getattr(sizes, "max_seq_len", CONTEXT))
    return model.eval(), TextEncoder(format, tokenizer, sizes.vocab_size, context)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Names the model in an error, and shows no progress bar, which would litter every notebook."""
    from transformers.utils import logging

    usual_bars = logging.set_tqdm_hook(
        lambda bar, args, keys: bar(*args, **keys | {"disable": True})
    )
    try:
        with torch.random.fork_rng([]):  # new layers must not use up the user's seed
            yield
    except OSError as error:
        raise OSError(
            f"Cannot load the language model {name!r}. It is downloaded from Hugging Face on first "
            "use, which needs the network. Check the connection and the name, or give a folder "
            f"that holds a causal model and its tokenizer. The cause: {error}"
        ) from None
    except Exception as error:  # the libraries raise many kinds
        raise ValueError(f"Cannot load {name!r} as a causal language model: {error}") from error
    finally:
        logging.set_tqdm_hook(usual_bars)


def _read_model(
    place: str, revision: str | None = None
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    """Its attention is `eager`, which shows the patterns, and on short rows is the quickest."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = {"revision": revision, "trust_remote_code": False}
    model, report = AutoModelForCausalLM.from_pretrained(
        place, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **source
    )
    if missing := report["missing_keys"]:
        raise ValueError(f"its files have no {min(missing)}, which would be left random.")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # or it would stay mapped to its file, and change with it
    if model.config.model_type == "gpt2" and model.config.activation_function == "gelu_new":
        for block in model.transformer.h:
            block.mlp.act = nn.GELU("tanh")  # the same function, in one step and not eight
    return model, AutoTokenizer.from_pretrained(place, **source)


def _read_adapter(place: str) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    import peft
    from transformers import AutoTokenizer
    from transformers.utils import has_file

    settings = peft.PeftConfig.from_pretrained(place)
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        method = settings.peft_type.value.lower().replace("_", " ")
        raise ValueError(
            f"its method is {method} ({settings.peft_type.value}), which adds virtual tokens to "
            "every prompt. Give an adapter that peft can merge into the weights, such as LoRA."
        )
    model, tokenizer = _read_model(settings.base_model_name_or_path, settings.revision)
    if has_file(place, TOKENIZER):
        tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        if len(tokenizer) > model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = peft.PeftModel.from_pretrained(model, place, strict_adapter_check="error")
    return merged(tuned), tokenizer


@torch.no_grad()
def merged(tuned: "PeftModel") -> "PreTrainedModel":
    """A plain model that is checked to compute what the model and its adapter did."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    tokens = logit_check.prompt(tuned.config.get_text_config().vocab_size, logit_check.LENGTH)
    expected = tuned(input_ids=tokens).logits
    # The embedding and the output may share a matrix. Merging into one must not change the other.
    for layer in [m.get_base_layer() for m in tuned.modules() if isinstance(m, BaseTunerLayer)]:
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(weight.clone()))
    with warnings.catch_warnings(action="ignore"):  # they are about such sharing
        model = tuned.merge_and_unload()
    if not logit_check.close(model(tokens).logits, expected):
        raise ValueError("merging the adapter into its model changes the logits.")
    return model


def has_other_settings(path: Path, config: Info) -> bool:
    """Whether peft's settings beside one of our adapters are no longer those written with it."""
    if path.name != files.ADAPTER or not path.with_name(SETTINGS).is_file():
        return False
    with _loading(str(path.with_name(SETTINGS))):
        return bool(json.loads(path.with_name(SETTINGS).read_bytes()) != config["lora"])


def has_other_tokenizer(path: Path, usual: "PreTrainedTokenizerBase") -> bool:
    """Whether a tokenizer beside one of our adapters is not the one that it was tuned with."""
    from transformers import AutoTokenizer

    def rules(tokenizer: Any) -> list[object]:
        parts = json.loads(tokenizer.backend_tokenizer.to_str())
        splitting = [parts[name] for name in ("normalizer", "pre_tokenizer", "model")]
        return [splitting, tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer("a")]

    if path.name != files.ADAPTER or not path.with_name(TOKENIZER).is_file():
        return False
    with _loading(str(path.parent)):
        beside = AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
        return rules(beside) != rules(usual)


def trained_format(config: Info, encoder: TextEncoder) -> Format:
    """The format that one of our adapters was tuned on. The first ones did not record it."""
    if "format" in config:
        return stored_format(config["format"])
    return replace(ENGLISH, preamble=encoder.tokenizer.bos_token or encoder.tokenizer.eos_token)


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
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reset every GPU's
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
    tokenizer: "PreTrainedTokenizerBase",
    weights: Mapping[str, Tensor],
    notes: Info,
    optimiser: Mapping[str, Tensor] | None = None,
) -> None:
    if path.name == files.ADAPTER:
        files.write(path.with_name(SETTINGS), json.dumps(config["lora"], indent=2))
        # peft sizes the embedding by the tokenizer that it finds, so none may be out of date.
        if "added" in config or path.with_name(TOKENIZER).exists():
            tokenizer.save_pretrained(path.parent)
    dtype = torch.float32 if optimiser else torch.float16  # only resuming needs every digit
    checkpoints.write(path, weights, {"config": config, "vocab": []}, notes, optimiser, dtype)
