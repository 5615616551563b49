"""The model in TransformerLens, and the proof that nothing but its weights has been changed.

Importing this takes seconds, so it waits until someone asks for `planner.model`.
"""

from dataclasses import replace
from functools import wraps
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent

from helpers.models.encoders import Encoder, NumberEncoder
from helpers.models.transformer import Config, Transformer

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
SIMPLE = (bool, int, float, str, tuple, type(None), FunctionType, BuiltinFunctionType)


class Bridge(TransformerBridge):
    """Takes bare tokens at any graph size, by working out their positions from the query's."""

    @wraps(TransformerBridge.forward)
    def forward(self, input: object, *args: Any, **options: Any) -> Any:
        encoder = encoder_of(self)
        tokens = isinstance(input, Tensor) and not input.is_floating_point()
        if encoder and tokens and options.get("position_ids") is None:
            options["position_ids"], readable = encoder.locate(torch.atleast_2d(input))
            if options.get("attention_mask") is None and not readable.all():
                options["attention_mask"] = readable.long()
        return super().forward(input, *args, **options)

    def _accepts_derived_position_ids(self) -> bool:
        return False  # or `generate` would count a padded prompt's positions from 0


def encoder_of(model: TransformerBridge) -> NumberEncoder | None:
    """The prompts that it was built for, if it is one of ours."""
    return vars(model).get("_encoder")


def settings(config: Config) -> TransformerBridgeConfig:
    return TransformerBridgeConfig(
        d_model=config.width,
        d_head=config.d_head,
        d_mlp=config.d_mlp,
        n_layers=config.layers,
        n_heads=config.heads,
        n_ctx=config.positions,
        d_vocab=config.d_vocab,
        act_fn="gelu_new" if config.gelu == "tanh" else "gelu",
        device="cpu",
    )


def resized(config: Config, model: TransformerBridge) -> Config:
    """`config`, with the sizes that this model has."""
    cfg = model.cfg
    sized = replace(config, layers=cfg.n_layers, heads=cfg.n_heads, width=cfg.d_model)
    return sized.with_sizes(cfg.d_vocab, cfg.n_ctx, cfg.d_head, cfg.d_mlp)


@torch.inference_mode(False)
def build(net: Transformer, encoder: Encoder) -> Bridge:
    with torch.random.fork_rng([]):  # its initial weights must not use up the user's seed
        model = TransformerBridge.boot_native(settings(net.config))
    model.__class__ = Bridge
    vars(model)["_encoder"] = encoder if isinstance(encoder, NumberEncoder) else None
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


def around(model: nn.Module, tokenizer: object) -> TransformerBridge:
    """A Hugging Face model of any architecture that TransformerLens knows."""
    name = str(model.name_or_path)
    return TransformerBridge.boot_transformers(
        name, hf_model=model, tokenizer=tokenizer, device="cpu"
    ).eval()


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


def has_hooks(model: TransformerBridge) -> bool:
    """Whether a user has left a forward hook on it, of TransformerLens's kind or of torch's."""
    for _, module in _modules(model):
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not isinstance(getattr(hook, "__self__", None), GeneralizedComponent):
                return True
    return False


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
