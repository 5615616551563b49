"""Pictures. They take data, and never run a model."""

# ruff: noqa: F401 (these names are imported for users)
from helpers.drawing.canvas import Figure, animate, figure, shared_key, title
from helpers.drawing.charts import attention_grid, curves, heatmap, heatmaps
from helpers.drawing.graphs import failures, graph, graph_key, graph_row
from helpers.drawing.labels import plain
from helpers.drawing.summaries import accuracy_figure, from_log, learning_curves, sweep_summary
from helpers.registry import submodules

__getattr__ = submodules(__name__)
