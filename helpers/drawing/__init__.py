"""Pictures and the explorer. Pictures take data, and never run a model."""

from helpers.drawing.canvas import Figure, figure, title
from helpers.drawing.charts import attention_grid, curves, heatmap, heatmaps
from helpers.drawing.graphs import failures, graph, graph_key, graph_row
from helpers.drawing.labels import plain
from helpers.drawing.results import patch_figure
from helpers.drawing.summaries import (
    accuracy_by_length,
    accuracy_figure,
    checks,
    circuit,
    from_log,
    learning_curves,
    sweep_summary,
)

__all__ = [
    "Figure",
    "accuracy_by_length",
    "accuracy_figure",
    "attention_grid",
    "checks",
    "circuit",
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
    "patch_figure",
    "plain",
    "sweep_summary",
    "title",
]
