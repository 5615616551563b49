"""A plain pre-norm transformer whose parameters have TransformerLens's names.

Its `forward` is our only forward pass: training and the fast paths both run on it.
"""

import math
import platform
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from jaxtyping import Bool, Float
from torch import Tensor, nn

from helpers.models.encoders import Ids, Mask, NumberEncoder
from helpers.models.formats import EDGE_LIST, Format

Resid = Float[Tensor, "batch pos width"]
Heads = Float[Tensor, "batch head pos d_head"]
Visible = Bool[Tensor, "batch 1 query key"]
Bias = Float[Tensor, "batch 1 query key"]  # 0 where visible, and minus infinity elsewhere
Logits = Float[Tensor, "batch pos vocab"]
Tap = Callable[[str, Tensor], Tensor]  # sees a named activation, and returns what is to be used
ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
FINAL_NORM = "ln_final.hook_in"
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
    # Only other people's models set these.
    context: int | None = field(default=None, repr=False)
    head_width: int | None = field(default=None, repr=False)
    mlp_width: int | None = field(default=None, repr=False)
    tokens: int | None = field(default=None, repr=False)
    gelu: str | None = field(default=None, repr=False)  # "tanh" for GPT-2's approximation

    def stored(self) -> dict[str, Any]:
        """As a checkpoint holds it, without the fields that have their usual value."""
        unusual = {name: value for name, value in asdict(self).items() if value is not None}
        if self.format == EDGE_LIST:
            del unusual["format"]
        return unusual

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Config":
        return cls(**{**stored, "format": Format(**stored.get("format", {}))})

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


def checksum(weights: Iterable[Tensor]) -> str:
    """Tells whether weights have changed, quickly enough to be asked at every call."""
    total = xxhash.xxh3_128()
    for weight in weights:
        total.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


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


class Linear(nn.Linear):
    """For inference, large inputs go to oneDNN: torch's default is half as fast on AMD's CPUs."""

    def forward(self, x: Float[Tensor, "*batch width"], gelu: str = "") -> Tensor:
        """`gelu` follows it with a GELU, whose approximation it names: `none` or `tanh`."""
        plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if ONEDNN and not torch.is_grad_enabled() and plain_fp32 and x.numel() >= 256 * 128:
            linear = torch.ops.mkldnn._linear_pointwise
            return linear(x, self.weight, self.bias, "gelu" if gelu else "none", [], gelu)
        x = super().forward(x)
        return F.gelu(x, approximate=gelu) if gelu else x


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.gelu = config.heads, config.gelu or "none"
        width, inner = config.width, config.heads * config.d_head
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        reads = {name: Linear(width, inner) for name in "qkv"}
        self.attn = nn.ModuleDict(reads | {"o": Linear(inner, width)})
        self.mlp = nn.ModuleDict(
            {"in": Linear(width, config.d_mlp), "out": Linear(config.d_mlp, width)}
        )

    def project(self, x: Resid, tap: Tap = untouched, skip: int = 0) -> tuple[Heads, Heads, Heads]:
        """Queries, keys and values. The first `skip` positions ask no query."""
        x = self.ln1(tap("ln1.hook_in", x))

        def heads(name: str, x: Resid) -> Heads:
            split = self.attn[name](x).unflatten(-1, (self.heads, -1))
            return tap(f"attn.hook_{name}", split).transpose(1, 2)

        return heads("q", x[:, skip:]), heads("k", x), heads("v", x)

    def forward(
        self, x: Resid, bias: Bias, skip: int = 0, tap: Tap = untouched, fused: bool = False
    ) -> Resid:
        """The stream after this block, less its first `skip` positions.

        `tap` is called where TransformerLens has hooks, with their names and in their shapes.
        """
        x = tap("hook_resid_pre", x)
        q, k, v = self.project(x, tap, skip)
        if fused:
            z = F.scaled_dot_product_attention(q, k, v, bias[:, :, skip:])
        else:
            scores = (q / math.sqrt(q.shape[-1])) @ k.mT
            z = tap("attn.hook_pattern", scores.add_(bias[:, :, skip:]).softmax(-1)) @ v
        z = tap("attn.hook_z", z.transpose(1, 2))
        x = x[:, skip:] + tap("hook_attn_out", self.attn["o"](z.flatten(2)))
        return tap("hook_resid_post", x + tap("hook_mlp_out", self._mlp(tap("ln2.hook_in", x))))

    def _mlp(self, x: Resid) -> Resid:
        out = self.mlp["out"]
        assert isinstance(out, Linear)
        if not (torch.is_grad_enabled() or out.weight[0].any() or out.weight.any()):
            return out.bias.expand_as(x)  # most of a hand-built model's MLPs write nothing
        return out(self.mlp["in"](self.ln2(x), gelu=self.gelu))


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        vocab, width = config.d_vocab, config.width
        self.embed = nn.Embedding.from_pretrained(torch.empty(vocab, width), freeze=False)
        self.pos_embed = nn.Embedding.from_pretrained(torch.empty(config.positions, width), False)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ln_final = nn.LayerNorm(width)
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
            for projection in (block.attn["o"], block.mlp["out"]):
                projection.get_parameter("weight").mul_(quiet / math.sqrt(2 * config.layers))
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
        fused: Collection[int] = (),
        run: Callable[..., Resid] = Block.forward,
    ) -> Logits:
        """Logits after the first `skip` positions.

        Args:
            tap: Sees each activation under TransformerLens's name for it, and may replace it. To
                start at a later position, it puts the earlier keys and values before these.
            resume: A layer to start at, and the stream that enters it.
            fused: Layers whose pattern is not wanted. Their attention is one quicker step.
            run: A compiled `Block.forward`.
        """
        device, bias = self.embed.weight.device, as_bias(visible)
        first, x = resume or (0, self.embed(tokens.to(device)))
        if not resume:
            x = x + self.pos_embed(position_ids.to(device))
        for layer in (layer for layer in self.in_use if layer >= first):
            own_tap = partial(_in_layer, tap, layer) if tap else untouched
            own_skip = skip if layer == self.in_use[-1] else 0
            x = run(self.blocks[layer], x, bias, own_skip, own_tap, layer in fused)
        return self.unembed(self.ln_final(tap(FINAL_NORM, x) if tap else x))

    def weights(self) -> dict[str, Tensor]:
        """The state dict, with blocks that are not yet active silenced, as they are in effect."""
        idle = [layer for layer in range(self.config.layers) if layer not in self.in_use]
        silent = tuple(f"blocks.{n}.{part}." for n in idle for part in ("attn.o", "mlp.out"))
        return {
            name: torch.zeros_like(weight) if name.startswith(silent) else weight
            for name, weight in self.state_dict().items()
        }
