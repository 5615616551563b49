"""A plain pre-norm transformer whose parameters have TransformerLens's names.

Its `forward` is our only forward pass: training and the fast paths both run on it. A *tap* is
called wherever TransformerLens has a hook, with that hook's name and in its shape.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from helpers.inputs.formats import EDGE_LIST, Format, stored_format
from helpers.models.encoders import Ids, Mask, NumberEncoder

Resid = Float[Tensor, "batch pos width"]
Heads = Float[Tensor, "batch head pos d_head"]
Visible = Bool[Tensor, "batch 1 query key"]
Bias = Float[Tensor, "batch 1 query key"]  # 0 where visible, and minus infinity elsewhere
Logits = Float[Tensor, "batch pos vocab"]
Tap = Callable[[str, Tensor], Tensor]  # sees a named activation, and returns what is to be used
FINAL_NORM = "ln_final.hook_in"
PATTERN = "attn.hook_pattern"
NEURONS = "mlp.hook_post"
MIDDLE = "resid_mid"  # ours: an edit at TransformerLens's `hook_resid_mid` reaches only the MLP
_usual_encoder = lru_cache(maxsize=32)(NumberEncoder)


@dataclass(frozen=True)
class Config:
    task: str
    layers: int
    heads: int
    width: int
    nodes: int
    edges: int
    format: Format = field(default=EDGE_LIST, repr=False)
    attn_only: bool = field(default=False, repr=False)  # the blocks have no MLP
    norm: bool = field(default=True, repr=False)  # whether the stream is read through LayerNorm
    # These are None where they follow from the rest, as in the paper's models.
    context: int | None = field(default=None, repr=False)
    head_width: int | None = field(default=None, repr=False)
    mlp_width: int | None = field(default=None, repr=False)
    tokens: int | None = field(default=None, repr=False)
    gelu: str | None = field(default=None, repr=False)  # "tanh" for GPT-2's approximation
    relu: bool = field(default=False, repr=False)  # in place of GELU

    def stored(self) -> dict[str, Any]:
        """As a checkpoint holds it, without the fields that have their usual value."""
        plain = asdict(self)
        return {f.name: plain[f.name] for f in fields(self) if getattr(self, f.name) != f.default}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Config":
        return cls(**{**stored, "format": stored_format(stored.get("format", {}))})

    @property
    def encoder(self) -> NumberEncoder:
        """With the format's usual vocabulary. An imported model's planner may have another."""
        return _usual_encoder(self.format, self.nodes, self.edges)

    @property
    def d_vocab(self) -> int:
        return self.tokens or len(self.encoder.vocab)

    @property
    def d_head(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def d_mlp(self) -> int:
        return self.mlp_width or 4 * self.width

    @property
    def activation(self) -> str:
        """By TransformerLens's name."""
        return "relu" if self.relu else "gelu_new" if self.gelu == "tanh" else "gelu"

    @property
    def positions(self) -> int:
        return self.context or self.encoder.context

    def with_sizes(self, tokens: int, context: int, d_head: int, d_mlp: int) -> "Config":
        """With these sizes, of which only the unusual are recorded."""
        return replace(
            self,
            tokens=None if tokens == len(self.encoder.vocab) else tokens,
            context=None if context == self.encoder.context else context,
            head_width=None if d_head * self.heads == self.width else d_head,
            mlp_width=None if d_mlp == 4 * self.width else d_mlp,
        )


def causal(readable: Mask, begin: int = 0) -> Visible:
    """Each token from `begin` on sees itself and the readable tokens before it."""
    keys = torch.arange(readable.shape[1], device=readable.device)
    queries = keys[begin:, None]
    return (readable[:, None, None, :] & (keys < queries)) | (keys == queries)


def as_bias(visible: Visible) -> Bias:
    """A mask to add to attention scores, which is several times as quick as selecting by it."""
    kind = visible.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


def untouched(name: str, activation: Tensor) -> Tensor:
    return activation


def _in_layer(tap: Tap, layer: int, name: str, activation: Tensor) -> Tensor:
    return tap(f"blocks.{layer}.{name}", activation)


def _norm(config: Config) -> nn.Module:
    return nn.LayerNorm(config.width) if config.norm else nn.Identity()


class MLP(nn.ModuleDict):
    def __init__(self, config: Config) -> None:
        up = nn.Linear(config.width, config.d_mlp)
        super().__init__({"in": up, "out": nn.Linear(config.d_mlp, config.width)})
        self.relu, self.gelu = config.relu, config.gelu or "none"

    def forward(self, x: Resid, tap: Tap) -> Resid:
        x = self["in"](x)
        neurons = F.relu(x) if self.relu else F.gelu(x, approximate=self.gelu)
        return self["out"](tap(NEURONS, neurons))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        width, inner = config.width, config.heads * config.d_head
        self.ln1 = _norm(config)
        self.ln2 = nn.Identity() if config.attn_only else _norm(config)
        reads = {name: nn.Linear(width, inner) for name in "qkv"}
        self.attn = nn.ModuleDict(reads | {"o": nn.Linear(inner, width)})
        self.mlp = None if config.attn_only else MLP(config)

    def forward(
        self, x: Resid, bias: Bias, skip: int, tap: Tap, unseen: Collection[str] = ()
    ) -> Resid:
        """The stream after this block, less its first `skip` positions, which ask no query."""

        def by_head(name: str, x: Resid) -> Heads:
            split = self.attn[name](x).unflatten(-1, (self.heads, -1))
            return tap(f"attn.hook_{name}", split).transpose(1, 2)

        x = tap("hook_resid_pre", x)
        normed = self.ln1(tap("ln1.hook_in", x))
        q, k, v = by_head("q", normed[:, skip:]), by_head("k", normed), by_head("v", normed)
        if PATTERN in unseen:  # the same as below, in one quicker step
            z = F.scaled_dot_product_attention(q, k, v, bias[:, :, skip:])
        else:
            scores = (q / math.sqrt(q.shape[-1])) @ k.mT
            z = tap(PATTERN, scores.add_(bias[:, :, skip:]).softmax(-1)) @ v
        z = tap("attn.hook_z", z.transpose(1, 2))
        x = tap(MIDDLE, x[:, skip:] + tap("hook_attn_out", self.attn["o"](z.flatten(2))))
        if self.mlp is not None:
            normed = self.ln2(tap("ln2.hook_in", x))
            x = x + tap("hook_mlp_out", self.mlp(normed, untouched if NEURONS in unseen else tap))
        return tap("hook_resid_post", x)


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        vocab, width = config.d_vocab, config.width
        self.embed = nn.Embedding.from_pretrained(torch.empty(vocab, width), freeze=False)
        self.pos_embed = nn.Embedding.from_pretrained(torch.empty(config.positions, width), False)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ln_final = _norm(config)
        self.unembed = nn.Linear(width, vocab)
        self.in_use = tuple(range(config.layers))  # fewer while the model grows

    @classmethod
    def outline(cls, config: Config) -> "Transformer":
        """The model's shapes, with no memory behind them."""
        with torch.device("meta"):
            return cls(config).float()

    @classmethod
    def holding(cls, config: Config, weights: Mapping[str, Tensor]) -> "Transformer":
        """A model made of these very tensors. Their shapes are checked before anything is made."""
        net = cls.outline(config)
        wanted = {name: tuple(weight.shape) for name, weight in net.state_dict().items()}
        found = {name: tuple(weight.shape) for name, weight in weights.items()}
        for name in (*wanted, *found):
            if wanted.get(name) != found.get(name):
                has, needs = found.get(name, "missing"), wanted.get(name, "absent")
                raise ValueError(f"the shape of {name} is {has}, and in {config} it is {needs}")
        net.load_state_dict(weights, assign=True)
        return net

    @classmethod
    @torch.no_grad()
    def random(
        cls, config: Config, seed: int, sinusoids: bool = False, first: Collection[int] = ()
    ) -> "Transformer":
        """Fresh weights. If the model is to grow, `first` names the layers that it begins with."""
        net = cls.outline(config).to_empty(device="cpu")
        generator = torch.Generator().manual_seed(seed)
        scale = 0.8 / math.sqrt(config.width)
        for name, weight in net.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, scale, generator=generator)
            else:
                weight.fill_(0 if name.endswith("bias") else 1)
        for layer, block in net.active.items():
            # A block that is switched on later starts quiet, so as not to upset what is learnt.
            quiet = 0.1 if first and layer not in first else 1
            for name, weight in block.named_parameters():
                if name in ("attn.o.weight", "mlp.out.weight"):
                    weight.mul_(quiet / math.sqrt(2 * config.layers))
        if sinusoids:
            rates = torch.linspace(0.05, 1.6, config.width // 2)
            angles = torch.arange(config.positions)[:, None] * rates
            net.pos_embed.weight.copy_(torch.cat([angles.sin(), angles.cos()], 1) * scale * 2**0.5)
        return net

    @property
    def active(self) -> dict[int, Block]:
        blocks = [module for module in self.blocks if isinstance(module, Block)]
        return {layer: blocks[layer] for layer in self.in_use}

    def forward(
        self,
        tokens: Ids,
        position_ids: Ids,
        visible: Visible,
        skip: int = 0,
        *,
        tap: Tap | None = None,
        resume: tuple[int, Resid] | None = None,
        unseen: Mapping[int, Collection[str]] | None = None,
        run: Callable[..., Resid] = Block.forward,
    ) -> Logits:
        """Logits after the first `skip` positions.

        Args:
            tap: Sees each activation under TransformerLens's name for it, and may replace it. To
                start at a later position, it puts the earlier keys and values before these.
            resume: A layer to start at, and the stream that enters it.
            unseen: By layer, activations that the tap does not need, which may then be skipped.
            run: A compiled `Block.forward`.
        """
        device, bias = self.embed.weight.device, as_bias(visible)
        first, x = resume or (0, self.embed(tokens.to(device)))
        if not resume:
            x = x + self.pos_embed(position_ids.to(device))
        for layer in (layer for layer in self.in_use if layer >= first):
            own_tap = partial(_in_layer, tap, layer) if tap else untouched
            own_skip = skip if layer == self.in_use[-1] else 0
            x = run(self.blocks[layer], x, bias, own_skip, own_tap, unseen[layer] if unseen else ())
        return self.unembed(self.ln_final(tap(FINAL_NORM, x) if tap else x))

    def weights(self) -> dict[str, Tensor]:
        """The state dict, with blocks that are not yet active silenced, as they are in effect."""
        idle = [layer for layer in range(self.config.layers) if layer not in self.in_use]
        silent = tuple(f"blocks.{n}.{part}." for n in idle for part in ("attn.o", "mlp.out"))
        return {
            name: torch.zeros_like(weight) if name.startswith(silent) else weight
            for name, weight in self.state_dict().items()
        }
