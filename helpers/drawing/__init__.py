"""Pictures and the explorer. Pictures take data, and never run a model."""

from helpers.drawing.canvas import Figure, figure, shared_key, title
from helpers.drawing.charts import attention_grid, curves, heatmap, heatmaps
from helpers.drawing.graphs import failures, graph, graph_key, graph_row
from helpers.drawing.labels import plain
from helpers.drawing.summaries import accuracy_figure, from_log, learning_curves, sweep_summary
from helpers.lazy import submodules

__getattr__ = submodules(__name__)
__all__ = [
    "Figure",
    "accuracy_figure",
    "attention_grid",
    "curves",
    "failures",
    "figure",
    "from_log",
    "graph",
    "graph_key",
    "graph_row",
    "heatmap",
    "heatmaps",
    "learning_curves",
    "plain",
    "shared_key",
    "sweep_summary",
    "title",
]
