"""What a notebook's cell shows in order to speak in the report. See docs/developing.md.

These are ordinary outputs with a note in their metadata, so an executed notebook holds everything.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from IPython.display import Image, Markdown

from helpers.drawing.canvas import Figure

if TYPE_CHECKING:
    from helpers.models.planner import Planner

DPI, SHOWN_AT = 135, 90  # the spare pixels are for a reader who enlarges a figure


def finding(text: str, headline: str | bool = False) -> Markdown:
    """The answer to the notebook's question, in Markdown. It begins the report's section.

    A `headline` says it to a newcomer, in the report's opening. `True` takes the first sentence.

    >>> finding(f"The model plans {3 + 4} edges ahead.").data
    'The model plans 7 edges ahead.'
    """
    return Markdown(text, metadata={"finding": True, "headline": headline})


def agreement(figure: int, verdict: str, reasons: str) -> Markdown:
    """Whether we agree with the paper's figure of that number. The report puts it under ours.

    Only the first paragraph of the `reasons` is in plain sight there.

    >>> agreement(2, "We agree", "The effect moves to the fork.").data
    '**Figure 2: We agree.**\\n\\nThe effect moves to the fork.'
    """
    text = f"**Figure {figure}: {verdict}.**\n\n{reasons}"
    return Markdown(text, metadata={"under": figure, "verdict": verdict})


def listing(source: str, caption: str) -> Markdown:
    """A program in Python. The report's contents link to it by its caption.

    >>> print(listing("x = 1", "The first program").data)
    **The first program**
    <BLANKLINE>
    ```python
    x = 1
    ```
    """
    text = f"**{caption}**\n\n```python\n{source.strip()}\n```"
    return Markdown(text, metadata={"listing": caption})


def described(figure: Figure, caption: str, headline: bool = False) -> Image:
    """A figure, with plain text that says what is drawn: its caption, and its text alternative.

    With `headline`, it is the picture in the report's opening.

    >>> from helpers import drawing
    >>> described(drawing.figure()[0], "Empty axes.").alt
    'Empty axes.'
    """
    width = round(SHOWN_AT * figure.get_figwidth())
    return Image(figure.small_png(DPI), alt=caption, width=width, metadata={"headline": headline})


def listed(items: Iterable[object]) -> str:
    """Items as a sentence lists them.

    >>> listed([1, 2, 3]), listed(["C1"]), listed([])
    ('1, 2 and 3', 'C1', 'none')
    """
    *others, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def describe(planner: "Planner") -> str:
    """A model's size, and how long and where it was trained, if its file says.

    >>> describe(helpers.load("trees").untrained())
    "Planner(task='trees', ...): it has no training log, so there are no curves to draw."
    """
    if not (log := planner.info.get("log")):
        return f"{planner}: it has no training log, so there are no curves to draw."
    length = f"{log[-1]['step']:,} steps, {log[-1]['queries']:,} queries"
    return f"{planner}: {length}\n{planner.info['machine']}"
