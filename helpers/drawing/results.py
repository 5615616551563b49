"""The pictures of the results that draw themselves."""

from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from helpers.analysis.patching import HeadMap, Patch
from helpers.drawing.canvas import Figure, figure
from helpers.drawing.charts import heatmap
from helpers.drawing.graphs import graph


def patch_map(ax: Axes, result: Patch) -> AxesImage:
    image = heatmap(ax, result.effect, result.labels, None, f"patching {result.site}", signed=True)
    ax.set(ylabel="layer", xlabel="token patched (clean / corrupted); the last is the fork")
    return image


def patch_figure(result: Patch) -> Figure:
    fig = Figure((12, 4.6), layout="constrained")
    axes = fig.subplot_mosaic([["clean", "map"], ["corrupted", "map"]], width_ratios=[2, 3])
    graph(axes["clean"], result.clean, "clean")
    graph(axes["corrupted"], result.corrupted, "corrupted", like=result.clean)
    label = "normalised logit difference (0 corrupted, 1 clean)"
    fig.colorbar(patch_map(axes["map"], result), label=label, pad=0.01)
    return fig


def head_figure(result: HeadMap) -> Figure:
    layers, heads = result.effect.shape
    fig, ax = figure(size=(3.6 + 0.55 * heads, 1.2 + 0.42 * layers))
    name = f"patching each head's {result.site}, {result.n:,} pairs"
    image = heatmap(ax, result.effect, range(heads), None, name, signed=True)
    ax.set(xlabel="head", ylabel="layer")
    fig.colorbar(image, label="effect (0 corrupted, 1 clean)")
    return fig


def draw(result: Patch | HeadMap) -> Figure:
    return head_figure(result) if isinstance(result, HeadMap) else patch_figure(result)
