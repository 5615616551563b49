"""The pictures that `helpers.patch` and `helpers.patch_heads` show."""

from typing import TYPE_CHECKING

from helpers.drawing import graphs
from helpers.drawing.canvas import Figure, figure
from helpers.drawing.charts import heatmap
from helpers.drawing.labels import plain
from helpers.drawing.tokens import token_label

if TYPE_CHECKING:
    from helpers.analysis.patching import HeadMap, Patch


def _in_words(metric: str) -> str:
    ours = {"logit_diff": "logit difference", "log_prob": "log probability", "prob": "probability"}
    return plain((ours | {"kl": "KL divergence"}).get(metric, metric), longest=30)


def patch_figure(result: "Patch") -> Figure:
    """Both problems of a pair, beside the effect of patching each layer and token."""
    width, height = graphs.inches(result.clean)
    widths = max(4, width), max(7.5, 1 + 0.125 * len(result.labels))
    fig = Figure((sum(widths), max(4.8, 2 * height + 1)), layout="constrained")
    axes = fig.subplot_mosaic([["clean", "map"], ["corrupted", "map"]], width_ratios=widths)
    graphs.graph(axes["clean"], result.clean, "clean")
    graphs.graph(axes["corrupted"], result.corrupted, "corrupted", like=result.clean)
    graphs.graph_key(fig, "left")
    ax, labels = axes["map"], list(map(token_label, result.labels))
    cells = heatmap(
        ax,
        result.effect,
        labels,
        None,
        f"patching {result.site}: the runs are {result.gap:.1f} logits apart",
        signed=True,
    )
    ax.set(ylabel="layer", xlabel="token patched (clean / corrupted); the last is the fork")
    fig.colorbar(
        cells, label=f"normalised {_in_words(result.metric)} (0 corrupted, 1 clean)", pad=0.01
    )
    return fig


def head_figure(result: "HeadMap") -> Figure:
    """The effect of patching each head, by layer."""
    layers, heads = result.effect.shape
    fig, ax = figure(size=(3.6 + 0.55 * heads, 1.5 + 0.42 * layers))
    site = "output" if result.site == "z" else result.site
    name = f"patching each head's {site}, {result.n:,} pairs"
    name += f"\nthe runs are {result.gap:.1f} logits apart"
    cells = heatmap(ax, result.effect, range(heads), None, name, signed=True)
    ax.set(xlabel="head", ylabel="layer")
    fig.colorbar(cells, label=f"effect on {_in_words(result.metric)} (0 corrupted, 1 clean)")
    return fig
