"""A user's graph, from a table of edges as a spreadsheet saves it."""

import csv
import re
from functools import partial
from typing import TextIO

import networkx as nx

from helpers import files
from helpers.inputs.graphs import WEIGHTS, appearance

Rows = list[tuple[int, list[str]]]  # each row's line number, and its cells


def read_csv(file: files.Location | TextIO, source: str = "from", target: str = "to") -> nx.DiGraph:
    """The graph in the columns named `source` and `target`. Every label is text.

    >>> import io
    >>> list(read_csv(io.StringIO("My town\\nFrom; To\\nhome ; park\\n")).edges)
    [('home', 'park')]
    """
    try:
        text = file.read() if hasattr(file, "read") else files.expand(file).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as “CSV UTF-8”.") from None
    ends = _folded(source), _folded(target)
    header, rows = _table(text, ends)
    graph, spelt = nx.DiGraph(), dict[str, str]()
    for line, row in rows:
        cells = dict(zip(header, row, strict=False))
        labels = [cells.get(end, "") for end in ends]
        if any(row[len(header) :]):
            raise ValueError(f"Line {line}, {row}, has more cells than the header, {header}.")
        if not all(map(appearance, labels)):
            raise ValueError(f"Line {line}, {row}, has a missing label. Fill it, or remove it.")
        a, b = (spelt.setdefault(_folded(label), label) for label in labels)
        if [*map(appearance, (a, b))] != [*map(appearance, labels)]:
            raise ValueError(
                f"Line {line} has {labels}, written elsewhere as {[a, b]}. Use the same capitals "
                "for one node, and different names for two."
            )
        graph.add_edge(a, b, **{key: cells[key] for key in WEIGHTS if cells.get(key)})
    return graph


def _folded(cell: str) -> str:
    return appearance(cell).casefold()


def _rows(lines: list[str], separator: str) -> tuple[Rows, int | None]:
    """The rows, as far as any line whose unclosed quote would swallow later ones; and that line."""
    read = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader, done = read(lines), 0
    rows: Rows = []
    try:
        for row in reader:
            if reader.line_num > done + 1:  # a cell may span lines only if it is properly quoted
                tidy = [re.sub('" +', '"', line) for line in lines[done : reader.line_num]]
                list(read(tidy, strict=True))
            rows.append((done + 1, [cell.strip() for cell in row]))
            done = reader.line_num
    except csv.Error:
        return rows, done + 1
    return rows, None


def _table(text: str, ends: tuple[str, str]) -> tuple[list[str], Rows]:
    """The header, which is the first row to name both ends, and the rows of edges under it."""
    for separator in ",;\t|":
        rows, unclosed = _rows(text.splitlines(True), separator)
        headings = [list(map(_folded, row)) for _, row in rows]
        if header := next((row for row in headings if {*ends} <= {*row}), None):
            if unclosed:
                raise ValueError(f"Line {unclosed} opens a quote. Close it, or remove it.")
            below = list(zip(rows, headings, strict=True))[headings.index(header) :]
            return header, [row for row, words in below if any(words) and words != header]
    raise ValueError(
        f"No row names the columns {ends[0]!r} and {ends[1]!r}, with commas, semicolons or tabs "
        f"between them. The file begins {text[:40]!r}. Add that header, or give the names of its "
        "own columns, as in `read_csv(file, 'source', 'target')`."
    )
