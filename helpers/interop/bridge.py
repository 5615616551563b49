"""The model in TransformerLens, and the proof that nothing but its weights has been changed.

Importing this takes seconds, so it waits until someone asks for `planner.model`.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pkgutil import resolve_name
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers.utils.output_capturing import CompileableContextVar

from helpers.interop import logit_check, tokenizer
from helpers.interop.prompted import Bridge
from helpers.interop.reference import Reference
from helpers.models.encoders import Encoder, NumberEncoder
from helpers.models.transformer import Config, Transformer

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
LIBRARIES = ("transformers.", "transformer_lens.model_bridge.")  # which add hooks of their own
SIMPLE = (bool, int, float, str, tuple, type(None), FunctionType, BuiltinFunctionType)


def encoder_of(model: TransformerBridge) -> NumberEncoder | None:
    """The prompts that it was built for, if it is one of ours."""
    return vars(model).get("_encoder")


def reads_alike(
    model: TransformerBridge, config: Config, tokens: int, encoder: Encoder | None
) -> bool:
    """Whether it takes the tokens and positions of the model that it is to replace."""
    positions = min(config.positions, encoder.context) if encoder else config.positions
    theirs = encoder_of(model)
    same_prompts = not (encoder and theirs) or encoder.writes_like(theirs)
    return model.cfg.d_vocab == tokens and model.cfg.n_ctx >= positions and same_prompts


def settings(config: Config) -> TransformerBridgeConfig:
    return TransformerBridgeConfig(
        d_model=config.width,
        d_head=config.d_head,
        d_mlp=config.d_mlp,
        n_layers=config.layers,
        n_heads=config.heads,
        n_ctx=config.positions,
        d_vocab=config.d_vocab,
        act_fn=config.activation,
        attn_only=config.attn_only,
        normalization_type="LN" if config.norm else None,
        device="cpu",
    )


def resized(config: Config, model: TransformerBridge) -> Config:
    """`config`, with the sizes that this model has."""
    cfg = model.cfg
    sized = replace(config, layers=cfg.n_layers, heads=cfg.n_heads, width=cfg.d_model)
    sized = replace(sized, attn_only=cfg.attn_only, norm=cfg.normalization_type is not None)
    sized = replace(
        sized, gelu="tanh" if cfg.act_fn == "gelu_new" else None, relu=cfg.act_fn == "relu"
    )
    return sized.with_sizes(cfg.d_vocab, cfg.n_ctx, cfg.d_head, cfg.d_mlp or 4 * cfg.d_model)


@torch.inference_mode(False)
def boot(cfg: TransformerBridgeConfig, words: Any = None) -> Any:
    with torch.random.fork_rng([]):  # its initial weights must not use up the user's seed
        return TransformerBridge.boot_native(cfg, words)


def _give_tokenizer(model: Bridge, encoder: NumberEncoder | None, vocab: Sequence[str]) -> None:
    """After booting, which would add a start token that the model has never seen."""
    if encoder:
        words = tokenizer.for_graphs(encoder, model.cfg.n_ctx)
        words.pad_token = vocab[encoder.padding]
        words.eos_token = vocab[encoder.ending[-1]]
        words.padding_side = "left"  # as in a batch, so that every row answers at the last position
    else:
        words = tokenizer.for_own_task(vocab, model.cfg.n_ctx)
        words.pad_token = vocab[0]  # on the right, where no token sees it
    model.tokenizer = words
    model.cfg.default_prepend_bos = model.cfg.tokenizer_prepends_bos = False


@torch.inference_mode(False)
def build(net: Transformer, encoder: Encoder | None, vocab: Sequence[str]) -> Bridge:
    model = boot(settings(net.config), _copied(getattr(encoder, "tokenizer", None)))
    model.__class__ = Bridge
    vars(model)["_encoder"] = encoder if isinstance(encoder, NumberEncoder) else None
    if model.tokenizer is None:
        vars(model)["_is_small"] = True
        _give_tokenizer(model, encoder_of(model), vocab)
    weight = net.embed.weight
    if not weight.is_cpu or weight.dtype != model.embed.weight.dtype:
        model.to(weight.device).to(weight.dtype)
    model.load_state_dict(net.state_dict())
    with torch.no_grad():  # TransformerLens adds hooks of its own in the first run
        zeros = torch.zeros(1, 2, dtype=torch.long, device=weight.device)
        model.eval()(zeros, position_ids=zeros)
    paths = {id(weight): path for path, weight in tensors(model).items()}
    named = model.state_dict(keep_vars=True)
    vars(model)["_paths"] = {name: paths[id(weight)] for name, weight in named.items()}
    vars(model)["_as_built"] = _structure(model)
    return model


def around(model: nn.Module, words: Any, expected: Tensor) -> TransformerBridge:
    """A Hugging Face model, which is changed in place. It must keep its `expected` logits."""
    name = type(model).__name__
    try:
        with torch.random.fork_rng([]):
            wrapped = build_bridge_from_module(
                model, name, hf_config=deepcopy(model.config), tokenizer=_copied(words)
            )
        tokens = logit_check.prompt(wrapped.cfg.d_vocab, expected.shape[1])
        logits = wrapped.eval()(tokens)
    except Exception as error:  # each architecture fails in its own way
        raise ValueError(f"TransformerLens cannot run this {name}: {error}") from error
    if not logit_check.close(logits, expected):
        raise ValueError(
            f"TransformerLens gives this {name} other logits than transformers does, so nothing "
            "measured through it would be true. docs/other-models.md lists what works."
        )
    return wrapped


def _copied(words: Any) -> Any:
    """TransformerLens changes a tokenizer, or loads it again if it knows from where."""
    if words := deepcopy(words):
        words.name_or_path = words.init_kwargs["name_or_path"] = ""
    return words


@torch.no_grad()
def check_padding(model: TransformerBridge) -> None:
    """Refuse someone else's model if our batches would change its answers."""
    reference = Reference(model)
    tokens = logit_check.prompt(model.cfg.d_vocab, model.cfg.n_ctx)
    with without_hooks(model):
        if logit_check.agrees(reference.forward, tokens, model(tokens.to(reference.device))):
            return
    raise ValueError(
        f"This {type(model.original_model).__name__} gives a prompt other logits in a padded batch "
        "than alone. Give a causal model that follows `attention_mask` and `position_ids`."
    )


class Pickled:
    """Unpickles as the model. TransformerLens makes classes that plain pickle cannot name."""

    def __init__(self, model: TransformerBridge) -> None:
        if has_hooks(model):
            raise ValueError("The model has hooks. Remove them: `planner.model.reset_hooks()`.")
        self.model = model

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        _Pickler(file := io.BytesIO()).dump(self.model)
        return cloudpickle.loads, (file.getvalue(),)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        """After `run_with_cache`, transformers leaves hooks that refer to one of its globals."""
        if isinstance(value, CompileableContextVar):
            return resolve_name, (f"{type(value).__module__}:_active_collector",)
        return super().reducer_override(value)


def tensors(model: TransformerBridge) -> dict[str, Tensor]:
    """Its parameters, and its buffers too: TransformerLens keeps the output's bias as one."""
    return dict(nn.Module.named_parameters(model)) | dict(nn.Module.named_buffers(model))


def _modules(model: TransformerBridge) -> list[tuple[str, nn.Module]]:
    """The bridge's, and those of the model that it wraps, which torch does not count among them."""
    met: set[nn.Module] = set()
    return [*nn.Module.named_modules(model, met), *model.original_model.named_modules(met, "inner")]


def _structure(model: TransformerBridge) -> list[object]:
    """All that decides what the model computes, apart from its weights."""
    found: list[object] = [repr(vars(model.cfg))]
    modules = _modules(model)
    order = {id(module): index for index, (_, module) in enumerate(modules)}
    for path, module in modules:
        state = vars(module)
        found += [path, type(module), [len(state[table]) for table in HOOK_TABLES]]
        found += [(name, order.get(id(child))) for name, child in state["_modules"].items()]
        public = (name for name in state if name[0] != "_" and name != "context_level")
        found.append({name: _kind(state[name]) for name in public})  # in any order
        if "causal_mask" in state["_buffers"]:
            found.append(module.get_buffer("causal_mask").cpu().numpy().tobytes())
    return found


def _kind(value: object) -> object:
    """A setting or a function itself. Else its type, since a copy of the model has others."""
    return value if isinstance(value, SIMPLE) else type(value)


def _users_hooks(model: TransformerBridge) -> Iterator[tuple[dict, int]]:
    """Forward hooks, of TransformerLens's kind or of torch's, each by its table and its key."""
    for _, module in _modules(model):
        lenses = vars(module).get("fwd_hooks", ())  # of these, only permanent ones can be its own
        wrapped = {lens.hook.id: lens.user_hook for lens in lenses if lens.is_permanent}
        for table in (module._forward_hooks, module._forward_pre_hooks):
            for key, hook in table.items():
                function = wrapped.get(key, getattr(hook, "func", hook))  # `func` is a partial's
                if not str(getattr(function, "__module__", "")).startswith(LIBRARIES):
                    yield table, key


def has_hooks(model: TransformerBridge) -> bool:
    return any(_users_hooks(model))


@contextmanager
def without_hooks(model: TransformerBridge) -> Iterator[None]:
    """Our checks must neither depend on a user's hooks nor be seen by them."""
    hooks = [(table, key, table[key]) for table, key in _users_hooks(model)]
    for table, key, _ in hooks:
        table[key] = lambda *_, **__: None
    try:
        yield
    finally:
        for table, key, hook in hooks:
            table[key] = hook


def is_as_built(model: TransformerBridge) -> bool:
    """Whether the model has no hook, replaced part or changed setting: only weights may differ."""
    return type(model) is Bridge and _structure(model) == vars(model)["_as_built"]


def share_weights(model: TransformerBridge, net: Transformer) -> bool:
    """Make `net` hold the model's present parameters, if they are where they were built."""
    parameters = tensors(model)
    paths = vars(model).get("_paths", {})
    if not paths or not parameters.keys() >= set(paths.values()):
        return False
    for prefix, module in net.named_modules():
        for name, own in module._parameters.items():
            theirs = parameters[paths[f"{prefix}.{name}"]]
            if own is None or own.shape != theirs.shape:
                return False
            module._parameters[name] = theirs  # type: ignore[assignment]
    return True
