"""Pictures and the explorer. Pictures take data, and never run a model."""

from helpers.drawing.canvas import Figure, figure, plain, title
from helpers.drawing.charts import attention_grid, curves, heatmap
from helpers.drawing.graphs import graph
from helpers.drawing.results import patch_figure
from helpers.drawing.summaries import (
    accuracy_by_length,
    checks,
    circuit,
    from_log,
    learning_curves,
    sweep_summary,
)

__all__ = [
    "Figure",
    "accuracy_by_length",
    "attention_grid",
    "checks",
    "circuit",
    "curves",
    "figure",
    "from_log",
    "graph",
    "heatmap",
    "learning_curves",
    "patch_figure",
    "plain",
    "sweep_summary",
    "title",
]
