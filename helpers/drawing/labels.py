"""Users' labels as text in a figure: in any script, never mathematics, and never two alike."""

from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path

from helpers.tasks.problems import Node

FONT = "DejaVu Sans"  # it comes with matplotlib


@cache
def _font_files() -> list[str]:
    """Looked up afresh, since matplotlib's own list lacks any font installed after it."""
    installed = sorted(font_manager.findSystemFonts(), key=lambda f: ("Regular" not in f, f))
    return [font_manager.findfont(FONT), *installed]


@cache
def _font_with(character: str) -> str | None:
    if character.isascii():
        return FONT if character.isprintable() else None
    for file in _font_files():
        try:
            font = FT2Font(file)
        except (OSError, RuntimeError):  # a kind of font that matplotlib cannot read
            continue
        if font.scalable and font.get_char_index(ord(character)):
            font_manager.fontManager.addfont(file)
            return font.family_name
    return None


def fonts(text: str) -> list[str]:
    """Font families that between them have all of a text's characters."""
    return list(dict.fromkeys(filter(None, [FONT, *map(_font_with, text)])))


def plain(label: object, longest: int = 14) -> str:
    """A user's label as text: never mathematics, and never wider than the plot.

    A character that no installed font has is written as its code, and not as an empty box.

    >>> plain("Trafalgar Square", longest=10)
    'Trafalgar…'
    """
    text = str(label)
    text = text if len(text) <= longest else text[: longest - 1] + "…"
    known = (c if c == "\n" or _font_with(c) else c.encode("unicode_escape").decode() for c in text)
    return "".join(known).replace("$", r"\$")


@lru_cache(maxsize=4096)
def width(text: str, size: float) -> float:
    """Of one line, in the units of the font's size."""
    shown = plain(text, len(text)).replace(r"\$", "$")
    font = font_manager.FontProperties(family=fonts(shown), size=size)
    return text_to_path.get_text_width_height_descent(shown, font, ismath=False)[0]


def shorten(texts: Iterable[str], longest: int) -> dict[str, str]:
    """Long texts without their middles. Any that would then read alike are numbered.

    >>> list(shorten(["a very long station name", "a very long station north"], 13).values())
    ['a very…n name', 'a very… north']
    """
    half = (longest - 1) // 2
    short = {t: t if len(t) <= longest else f"{t[:half]}…{t[-half:]}" for t in texts}
    uses = Counter(short.values())
    alike = [text for text in short if uses[short[text]] > 1]
    return short | {text: f"{short[text]} ({n})" for n, text in enumerate(alike, 1)}


def node_names(nodes: Iterable[Node]) -> dict[Node, str]:
    """Each node's label, quoted only where two would otherwise read alike.

    >>> list(node_names([1, "1", "one"]).values())
    ['1', "'1'", 'one']
    """
    nodes = sorted(nodes, key=lambda node: (len(str(node)), str(node), type(node).__name__))
    uses = Counter(map(str, nodes))
    return {node: repr(node) if uses[str(node)] > 1 else str(node) for node in nodes}
