"""The tokens in which a small model reads a format."""

import re
from collections.abc import Iterable, Mapping, Sequence

from helpers.inputs.arguments import Size, read
from helpers.inputs.formats import SLOT, Format, blank


def usual_vocab(format: Format, nodes: int) -> list[str]:
    """A token for each word, run of punctuation and node. A step without spaces is one token."""
    step = next(run for run in blank(format.step).split() if SLOT in run)
    texts = [*map(blank, (format.edge, format.query, format.step))]
    symbols = {
        symbol
        for text in (*texts, format.separator, format.end, format.preamble)
        for piece in re.split(f"({re.escape(step)}|{SLOT})", text)
        for symbol in ([piece] if SLOT in piece else re.findall(r"<\S+?>|\w+|[^\w\s]+", piece))
    }
    shapes = sorted((symbol for symbol in symbols if SLOT in symbol), key=len)
    numbered = [shape.replace(SLOT, str(node)) for shape in shapes for node in range(nodes)]
    return sorted(symbols.difference(shapes, numbered)) + numbered


def node_shapes(vocab: Sequence[str], format: Format) -> list[str]:
    """The forms in which a vocabulary writes a format's nodes, such as `7` and `>7`."""
    texts = [*map(blank, (format.edge, format.query, format.step))]
    shapes = [token.replace("0", SLOT) for token in vocab if re.fullmatch(r"\D*0\D*", token)]
    return [shape for shape in shapes if any(shape in text for text in texts)]


def read_vocab(vocab: int | Iterable[str] | Mapping[str, int]) -> list[str]:
    """The tokens in the order of their ids. Given only their number, each is named by its id."""
    if not isinstance(vocab, Iterable):
        return [str(token) for token in range(read("vocab", vocab, Size))]
    if isinstance(vocab, set | frozenset):
        raise ValueError("vocab is a set, which has no order. List the tokens by their ids.")
    ordered = sorted(vocab, key=vocab.__getitem__) if isinstance(vocab, Mapping) else vocab
    return [str(token) for token in ordered]
