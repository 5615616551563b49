"""The pictures of the results that draw themselves."""

from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from helpers.analysis.circuits import Circuit
from helpers.analysis.lookahead import Lookahead
from helpers.analysis.patching import HeadMap, Patch
from helpers.drawing.canvas import Figure, figure
from helpers.drawing.charts import heatmap
from helpers.drawing.diagram import circuit_figure
from helpers.drawing.graphs import graph, graph_key
from helpers.drawing.lookahead import lookahead_figure


def patch_map(ax: Axes, result: Patch) -> AxesImage:
    """The effect of patching each layer and token of one pair."""
    image = heatmap(ax, result.effect, result.labels, None, f"patching {result.site}", signed=True)
    ax.set(ylabel="layer", xlabel="token patched (clean / corrupted); the last is the fork")
    return image


def patch_figure(result: Patch) -> Figure:
    """Both problems of a pair, beside its patching map.

    >>> fig = patch_figure(helpers.patch(helpers.load("trees"), "0>1,0>2|1:0", "0>1,0>2|2:0"))
    """
    fig = Figure((12, 4.8), layout="constrained")
    axes = fig.subplot_mosaic([["clean", "map"], ["corrupted", "map"]], width_ratios=[2, 3])
    graph(axes["clean"], result.clean, "clean")
    graph(axes["corrupted"], result.corrupted, "corrupted", like=result.clean)
    graph_key(fig, "left")
    label = "normalised logit difference (0 corrupted, 1 clean)"
    fig.colorbar(patch_map(axes["map"], result), label=label, pad=0.01)
    return fig


def head_figure(result: HeadMap) -> Figure:
    """The effect of patching each head, by layer: what `helpers.patch_heads` shows."""
    layers, heads = result.effect.shape
    fig, ax = figure(size=(3.6 + 0.55 * heads, 1.2 + 0.42 * layers))
    site = "output" if result.site == "z" else result.site
    name = f"patching each head's {site}, {result.n:,} pairs"
    image = heatmap(ax, result.effect, range(heads), None, name, signed=True)
    ax.set(xlabel="head", ylabel="layer")
    fig.colorbar(image, label="effect (0 corrupted, 1 clean)")
    return fig


def draw(result: Patch | HeadMap | Circuit | Lookahead) -> Figure:
    """The picture that a result shows of itself."""
    if isinstance(result, Lookahead):
        return lookahead_figure(result)
    if isinstance(result, Circuit):
        return circuit_figure(result)
    return head_figure(result) if isinstance(result, HeadMap) else patch_figure(result)
