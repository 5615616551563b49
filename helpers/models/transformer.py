"""A plain pre-norm transformer whose parameters have TransformerLens's names."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from helpers.models.batches import Batch, Layout

Resid = Float[Tensor, "batch pos width"]
Heads = Float[Tensor, "batch head pos d_head"]
Visible = Bool[Tensor, "batch 1 query key"]
Pattern = Float[Tensor, "batch head query key"]
Logits = Float[Tensor, "batch pos vocab"]
Ids = Int[Tensor, "batch pos"]


@dataclass(frozen=True)
class Config:
    task: str
    layers: int
    heads: int
    width: int
    nodes: int
    edges: int

    @property
    def layout(self) -> Layout:
        return Layout(self.nodes, self.edges)


def causal(real: Bool[Tensor, "batch pos"]) -> Visible:
    """Each token sees itself and the real tokens before it."""
    eye = torch.eye(real.shape[1], dtype=torch.bool, device=real.device)
    return (real[:, None, None, :] | eye).tril()


class Block(nn.Module):
    """Two halves, so that generation and patching can reuse keys and values in between."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({name: nn.Linear(width, width) for name in "qkvo"})
        self.mlp = nn.ModuleDict(
            {"in": nn.Linear(width, 4 * width), "out": nn.Linear(4 * width, width)}
        )

    def project(self, x: Resid) -> tuple[Heads, Heads, Heads]:
        x = self.ln1(x)
        q, k, v = (self.attn[n](x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for n in "qkv")
        return q, k, v

    def finish(
        self, x: Resid, q: Heads, k: Heads, v: Heads, visible: Visible
    ) -> tuple[Resid, Pattern]:
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        pattern = torch.where(visible, scores, -math.inf).softmax(-1)
        x = x + self.attn["o"]((pattern @ v).transpose(1, 2).flatten(2))
        return x + self.mlp["out"](F.gelu(self.mlp["in"](self.ln2(x)))), pattern

    def forward(self, x: Resid, visible: Visible, skip: int = 0) -> Resid:
        """The stream after this block, less its first `skip` positions."""
        q, k, v = self.project(x)
        return self.finish(x[:, skip:], q[:, :, skip:], k, v, visible[:, :, skip:])[0]


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        vocab, width = len(config.layout.vocab), config.width
        self.embed = nn.Embedding(vocab, width)
        self.pos_embed = nn.Embedding(config.layout.context, width)
        self.blocks = nn.ModuleList(Block(width, config.heads) for _ in range(config.layers))
        self.ln_final = nn.LayerNorm(width)
        self.unembed = nn.Linear(width, vocab)
        self.in_use = tuple(range(config.layers))  # fewer while the model grows

    @property
    def active(self) -> dict[int, Block]:
        blocks = [module for module in self.blocks if isinstance(module, Block)]
        return {layer: blocks[layer] for layer in self.in_use}

    def read_in(self, tokens: Ids, position_ids: Ids) -> Resid:
        device = self.embed.weight.device
        return self.embed(tokens.to(device)) + self.pos_embed(position_ids.to(device))

    def read_out(self, x: Resid) -> Logits:
        return self.unembed(self.ln_final(x))

    def forward(
        self,
        tokens: Ids,
        position_ids: Ids,
        visible: Visible,
        skip: int = 0,
        run: Callable[[Block, Resid, Visible, int], Resid] = Block.forward,
    ) -> Logits:
        """Logits after the first `skip` positions. `run` may be a compiled `Block.forward`."""
        x = self.read_in(tokens, position_ids)
        *early, last = self.active.values()
        for block in early:
            x = run(block, x, visible, 0)
        return self.read_out(run(last, x, visible, skip))

    def trace(self, batch: Batch) -> Iterator[tuple[Resid, Heads, Heads, Pattern, Resid]]:
        """For each active block: its input, keys, values, attention pattern and output."""
        x = self.read_in(batch.tokens, batch.position_ids)
        visible = causal(batch.real.to(x.device))
        for block in self.active.values():
            q, k, v = block.project(x)
            after, pattern = block.finish(x, q, k, v, visible)
            yield x, k, v, pattern, after
            x = after

    @torch.no_grad()
    def initialise(
        self, seed: int, sinusoids: bool = False, first: Collection[int] = ()
    ) -> "Transformer":
        generator = torch.Generator().manual_seed(seed)
        scale = 0.8 / math.sqrt(self.config.width)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, scale, generator=generator)
            elif name.endswith("bias"):
                weight.zero_()
        for layer, block in self.active.items():
            # A block that is switched on later starts quiet, so as not to upset what is learnt.
            quiet = 0.1 if first and layer not in first else 1
            for projection in (block.attn["o"], block.mlp["out"]):
                projection.get_parameter("weight").mul_(quiet / math.sqrt(2 * self.config.layers))
        if sinusoids:
            context, width = self.pos_embed.weight.shape
            angles = torch.arange(context)[:, None] * torch.linspace(0.05, 1.6, width // 2)
            self.pos_embed.weight.copy_(torch.cat([angles.sin(), angles.cos()], 1) * scale * 2**0.5)
        return self

    def weights(self) -> dict[str, Tensor]:
        """The state dict, with blocks that are not yet active silenced, as they are in effect."""
        idle = [layer for layer in range(self.config.layers) if layer not in self.active]
        silent = tuple(f"blocks.{n}.{part}." for n in idle for part in ("attn.o", "mlp.out"))
        return {
            name: torch.zeros_like(weight) if name.startswith(silent) else weight
            for name, weight in self.state_dict().items()
        }
