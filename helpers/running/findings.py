"""What a notebook's cell shows in order to speak in the report. See docs/developing.md.

Both are ordinary outputs with a note in their metadata, so the executed notebook holds everything.
"""

import io
from collections.abc import Iterable

import PIL.Image
from IPython.display import Image, Markdown

from helpers.arguments import choose
from helpers.drawing.canvas import Figure

TOPICS = {"main": "The main claim", "differs": "Where our models differ", "new": "What is new"}
DPI, SHOWN_AT = 135, 90  # the spare pixels are for a reader who enlarges a figure


def finding(text: str, topic: str = "new") -> Markdown:
    """A plain sentence or two in Markdown, for the report's opening and the head of its section.

    Args:
        topic: `main` for the paper's main claim, `differs` for where our models differ from the
            paper's, or `new`.

    >>> finding(f"The model plans {3 + 4} edges ahead.").metadata
    {'finding': 'new'}
    """
    choose("topic", topic, TOPICS)
    return Markdown(text, metadata={"finding": topic})


def described(figure: Figure, description: str) -> Image:
    """A figure, with plain text that says what is drawn: its caption, and its text alternative.

    >>> from helpers import drawing
    >>> described(drawing.figure()[0], "Empty axes.").alt
    'Empty axes.'
    """
    picture = PIL.Image.open(io.BytesIO(figure.encode(dpi=DPI))).convert("RGB")
    buffer = io.BytesIO()
    picture.quantize(256, PIL.Image.Quantize.MAXCOVERAGE).save(buffer, "png")
    return Image(buffer.getvalue(), alt=description, width=round(SHOWN_AT * figure.get_figwidth()))


def listed(items: Iterable[object]) -> str:
    """Items as a sentence lists them.

    >>> listed([1, 2, 3]), listed(["C1"]), listed([])
    ('1, 2 and 3', 'C1', 'none')
    """
    *others, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last
