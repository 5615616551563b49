"""Lets a result draw itself in a notebook, though analysis knows nothing of drawing."""

from importlib import import_module


class DrawsItself:
    """`helpers.drawing.results` supplies the picture, and is imported only when one is wanted."""

    def figure(self):  # type: ignore[no-untyped-def]  # naming its type would import drawing
        """The picture, as a matplotlib figure."""
        return import_module("helpers.drawing.results").draw(self)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()
