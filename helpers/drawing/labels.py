"""Users' labels as text in a picture: in any script, never mathematics, and never two alike."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache

from matplotlib import font_manager
from matplotlib.textpath import text_to_path

from helpers.inputs.prompts import node_names
from helpers.tasks.problems import Node

FALLBACKS = ("Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS")
# matplotlib takes each character from the first of these that has it. It comes with the first.
FONTS = ["DejaVu Sans", *(f for f in FALLBACKS if f in font_manager.get_font_names())]
ISOLATE, POP = "\N{FIRST STRONG ISOLATE}", "\N{POP DIRECTIONAL ISOLATE}"


@cache
def _drawable(character: str) -> bool:
    fonts = (font_manager.get_font(font_manager.findfont(family)) for family in FONTS)
    return character == "\n" or any(font.get_char_index(ord(character)) for font in fonts)


def plain(label: object, longest: int | None = 14) -> str:
    """A user's label as text: never mathematics, and never wider than the plot.

    A character that none of `FONTS` has is written as its code, and not as an empty box.

    >>> plain("Trafalgar Square", longest=10)
    'Trafalgar…'
    """
    text = str(label).replace(ISOLATE, "\u200e").replace(POP, "\u200e")  # a mark that fonts have
    if longest and len(text) > longest:
        text = text[: longest - 1] + "…"
    known = (c if _drawable(c) else c.encode("unicode_escape").decode() for c in text)
    return "".join(known).replace("$", r"\$")


@lru_cache(maxsize=4096)
def width(text: str, size: float) -> float:
    """Of one line, in the units of the font's size."""
    shown = plain(text.replace("\n", " "), None).replace(r"\$", "$")
    font = font_manager.FontProperties(family=FONTS, size=size)
    return text_to_path.get_text_width_height_descent(shown, font, ismath=False)[0]


def shorten(texts: Iterable[str], longest: int) -> dict[str, str]:
    """Long texts without their middles. Any that would then read alike keep more.

    >>> list(shorten(["a very long station name", "a very long station north"], 13).values())
    ['a very…n name', 'a very… north']
    """
    half = (longest - 1) // 2
    short = {t: t if len(t) <= longest else f"{t[:half]}…{t[-half:]}" for t in texts}
    uses = Counter(short.values())
    alike = [text for text in short if uses[short[text]] > 1]
    return short | shorten(alike, longest * 3 // 2) if alike else short


def isolated(text: str) -> str:
    """Fenced off if it runs right to left, or it would turn a path of such labels round."""
    turns = any(unicodedata.bidirectional(c) in ("R", "AL", "AN", "RLE", "RLO") for c in text)
    return f"{ISOLATE}{text}{POP}" if turns else text


def shown_names(nodes: Iterable[Node], longest: int = 61) -> dict[Node, str]:
    """Each node's label, fit to stand in a line of text beside others."""
    names = node_names(nodes)
    short = shorten(names.values(), longest)
    return {node: isolated(short[name]) for node, name in names.items()}
