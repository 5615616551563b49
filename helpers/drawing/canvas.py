"""Figures and colours that all our pictures share."""

import io
from collections.abc import Sequence
from pathlib import Path as FilePath
from typing import Any, overload

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LinearSegmentedColormap
from PIL import Image

from helpers import files
from helpers.drawing.labels import FONTS, plain

# Okabe and Ito's colours, which are safe for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PINK, SKY = COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
)  # fmt: skip
GREY, HEAT = "#AAAAAA", "Purples"
SIGNED = LinearSegmentedColormap.from_list("signed", ["#B2182B", "white", "#124984"], 255)
Size = tuple[float, float]  # width and height, in inches


class Figure(matplotlib.figure.Figure):
    """A figure that shows itself in a notebook without pyplot, and whose PDF is fit to publish."""

    def colorbar(self, *args: Any, **options: Any) -> Colorbar:
        """In vectors: matplotlib's own is a raster."""
        bar = super().colorbar(*args, **options)
        if bar.solids:
            bar.solids.set(rasterized=False, edgecolor="face")
        return bar

    def savefig(self, fname: Any, **options: Any) -> None:
        """With TrueType fonts. The layout, which costs more than the drawing, is not repeated."""
        # A PdfPages embeds its fonts later, by the user's own setting, and the two must agree.
        fonts: Any = {} if isinstance(fname, PdfPages) else {"pdf.fonttype": 42, "ps.fonttype": 42}
        if (engine := self.get_layout_engine()) and self.stale:
            engine.execute(self)
        self._layout_engine = None  # with any engine, even "none", matplotlib draws twice
        try:
            with matplotlib.rc_context(fonts):
                super().savefig(fname, **options)
        finally:
            self._layout_engine, self.stale = engine, False

    def encode(self, format: str = "png", dpi: int = 90) -> bytes:
        """The picture as a file's bytes, which are the same whenever it is drawn."""
        buffer = io.BytesIO()
        undated = {"CreationDate": None} if format == "pdf" else None
        self.savefig(buffer, format=format, dpi=dpi, metadata=undated)
        return buffer.getvalue()

    def small_png(self, dpi: int = 90) -> bytes:
        """In 256 colours, for notebooks and the report, which hold many pictures."""
        buffer = io.BytesIO()
        picture = Image.open(io.BytesIO(self.encode("tiff", dpi))).convert("RGB")  # uncompressed
        picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(buffer, "png")
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.small_png()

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


def panels(count: int, columns: int, size: Size, **options: Any) -> tuple[Figure, list[Axes]]:
    """Whole rows of panels of one `size`, with room beside them for a key. Spare ones are blank."""
    if not count:
        raise ValueError("There is nothing to draw. Give at least one panel.")
    rows = -(-count // columns)
    whole = size[0] * columns + 0.6, size[1] * rows
    fig, axes = figure(rows, columns, whole, squeeze=False, **options)
    for ax in axes.flat[count:]:
        ax.set_axis_off()
    return fig, list(axes.flat)


def animate(frames: Sequence[Figure], folder: str | FilePath, name: str) -> None:
    """Write `figures/NAME.gif` under `folder`."""
    first, *later = (Image.open(io.BytesIO(fig.encode())).convert("RGB") for fig in frames)
    gif = io.BytesIO()
    first.save(gif, "gif", save_all=True, append_images=later, duration=1400, loop=0)
    files.write(FilePath(folder, "figures", f"{name}.gif"), gif.getvalue())


def shared_key(fig: Figure, title: str | None = None) -> None:
    """One key beside the figure, of all that its panels draw, in place of each panel's own."""
    entries: dict[str, Any] = {}
    for ax in fig.axes:
        handles, names = ax.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
        if own := ax.get_legend():
            own.remove()
    style: dict[str, Any] = {"prop": {"family": FONTS, "size": 8}, "handlelength": 3}
    style |= {"title": title, "frameon": False}
    fig.legend(entries.values(), entries, loc="outside right center", **style)


def title(ax: Axes, text: str) -> None:
    """Give a panel a title, as plain text."""
    # Placing it by hand saves a layout pass.
    ax.set_title(plain(text, 200), fontsize=10, family=FONTS, y=1)
