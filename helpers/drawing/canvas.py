"""Figures and colours that all our pictures share."""

import io
from pathlib import Path as FilePath
from typing import Any, overload

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from PIL import Image

from helpers import files
from helpers.drawing.labels import fonts, plain

# Okabe and Ito's colours, which are safe for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PINK, SKY = COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
)  # fmt: skip
GREY, HEAT = "#AAAAAA", "Purples"
SIGNED = LinearSegmentedColormap.from_list("signed", ["#B2182B", "white", "#124984"], 255)
Size = tuple[float, float]  # width and height, in inches


class Figure(matplotlib.figure.Figure):
    """A figure that shows itself in a notebook without pyplot, in few bytes."""

    def encode(self, format: str = "png", dpi: int = 90) -> bytes:
        """The picture as a file's bytes, which are the same whenever it is drawn."""
        buffer = io.BytesIO()
        undated = {"CreationDate": None} if format == "pdf" else None
        self.savefig(buffer, format=format, dpi=dpi, metadata=undated)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        picture = Image.open(io.BytesIO(self.encode())).convert("RGB")
        picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(buffer, "png")
        return buffer.getvalue()

    def save(self, folder: str | FilePath, name: str) -> "Figure":
        """Write `figures/NAME.png` and `.pdf` under `folder`."""
        for format in ("png", "pdf"):
            files.write(FilePath(folder, "figures", f"{name}.{format}"), self.encode(format, 140))
        return self


@overload
def figure(*, size: Size = ...) -> tuple[Figure, Axes]: ...
@overload
def figure(
    rows: int, columns: int, size: Size = ..., **options: Any
) -> tuple[Figure, np.ndarray]: ...
def figure(
    rows: int = 1, columns: int = 1, size: Size = (10, 3.4), **options: Any
) -> tuple[Figure, Axes | np.ndarray]:
    """A figure and its panels. The options, such as `sharey`, are those of matplotlib's `subplots`.

    >>> fig, axes = figure(2, 3)
    >>> axes.shape
    (2, 3)
    """
    fig = Figure(size, layout="constrained")
    return fig, fig.subplots(rows, columns, **options)


def title(ax: Axes, text: str) -> None:
    """Give a panel a title, as plain text."""
    # Placing it by hand saves a layout pass.
    ax.set_title(plain(text, 200), fontsize=10, family=fonts(text), y=1)
