"""A user's graph, from a table of edges as a spreadsheet saves it."""

import csv
import io
import re
from collections import Counter
from functools import partial
from typing import IO, NamedTuple

import networkx as nx

from helpers import files
from helpers.inputs.graphs import SPREADSHEET_ERROR, appearance, without_point

COMMENT = re.compile(r"\s*(#+|%+|//)")
# What programs and people put in a cell that has no value.
GAPS = {"", "-", "?", "NA", "N/A", "n/a", "NaN", "nan", "None", "NULL", "null", "<NA>", r"\N"}

YES, NO = {"yes", "y", "true", "t", "1"}, {"no", "n", "false", "f", "0"}
BOTH_WAYS = {"undirected", "mutual", "bidirectional", "twoway", "both", "bothways"}
TWO_WAY = {  # by a column's heading, the values that make its row a two-way edge
    **dict.fromkeys(("type", "edgetype", "direction"), BOTH_WAYS),
    **dict.fromkeys(("directed", "isdirected", "oneway"), NO | BOTH_WAYS),
    **dict.fromkeys(("undirected", "mutual", "bidirectional", "twoway"), YES),
}


class Row(NamedTuple):
    line: int
    text: str  # of that line
    cells: list[str]

    def __str__(self) -> str:
        return f"Line {self.line}, {self.cells},"


def read_csv(file: files.Location | IO, source: str = "from", target: str = "to") -> nx.DiGraph:
    """The graph in the columns named `source` and `target`. Every label is text.

    Other columns become edge attributes, so that `Problem` can refuse those that may be costs.

    >>> list(read_csv(io.StringIO("My town\\nFrom; To\\nhome ; park\\n")).edges)
    [('home', 'park')]
    """
    ends = _heading(source), _heading(target)
    above, header, rows = _table(_text(file), ends)
    names = _column_names(header)
    columns = [[*map(_heading, header.cells)].index(end) for end in ends]
    rows = _edge_rows(rows, header, columns)
    # SNAP's files say so in a comment.
    undirected = any(re.match(r"#\s*undirected graph", row.text, re.IGNORECASE) for row in above)

    graph = nx.DiGraph()
    for row, (a, b) in zip(rows, _edges(rows, columns), strict=True):
        others = [column for column in range(len(names)) if column not in columns]
        data = {names[column]: row.cells[column] for column in others if row.cells[column]}
        two_way, data = _direction(data)
        _add_edge(graph, a, b, data)
        if two_way or undirected:
            _add_edge(graph, b, a, data)
    return graph


# From a file to rows.


def _text(file: files.Location | IO) -> str:
    try:
        content = file.read() if hasattr(file, "read") else files.expand(file).read_bytes()
        text = content if isinstance(content, str) else content.decode("utf-8")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as “CSV UTF-8”.") from None
    return text.replace("\ufeff", "")  # a byte-order mark would hide the quote that follows it


def _rows(lines: list[str], separator: str) -> tuple[list[Row], int | None]:
    """The rows, as far as any line whose unclosed quote would swallow later ones; and that line."""
    read = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader, done = read(lines), 0
    rows = []
    try:
        for cells in reader:
            if reader.line_num > done + 1:  # a cell may span lines only if it is properly quoted
                tidy = [re.sub('" +', '"', line) for line in lines[done : reader.line_num]]
                list(read(tidy, strict=True))
            rows.append(Row(done + 1, lines[done], [cell.strip() for cell in cells]))
            done = reader.line_num
    except csv.Error:
        return rows, done + 1
    return rows, None


def _heading(cell: str) -> str:
    """A header may be written as a comment, as SNAP's and NumPy's are."""
    return appearance(cell).casefold().lstrip("#% ")


def _table(text: str, ends: tuple[str, str]) -> tuple[list[Row], Row, list[Row]]:
    """The header, which is the first row to name both ends, and the rows above and below it."""
    lines = io.StringIO(text, newline=None).readlines()
    for separator in ",;\t|":
        rows, unclosed = _rows(lines, separator)
        for index, row in enumerate(rows):
            if {*ends} <= {*map(_heading, row.cells)}:
                if unclosed:
                    raise ValueError(f"Line {unclosed} opens a quote. Close it, or remove it.")
                return rows[:index], row, rows[index + 1 :]
    raise ValueError(
        f"No row names the columns {ends[0]!r} and {ends[1]!r}, with commas, semicolons or tabs "
        f"between them. The file begins {text[:40]!r}. Add that header, or give the names of its "
        "own columns, as in `read_csv(file, 'source', 'target')`."
    )


def _column_names(header: Row) -> list[str]:
    for heading, count in Counter(map(_heading, header.cells)).items():
        if heading and count > 1:
            raise ValueError(f"{header} has the heading {heading!r} twice. Rename or remove one.")
    # pandas and R give no heading to a first column of row numbers.
    names = [header.cells[0] or "index", *header.cells[1:]]
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _edge_rows(rows: list[Row], header: Row, columns: list[int]) -> list[Row]:
    """Without empty rows, comments and repeats of the header. Each has a cell for each column."""
    headings = [*map(_heading, header.cells)]
    ends = {headings[column] for column in columns}
    kept = []
    for row in rows:
        words = [*map(_heading, row.cells)]
        if not any(map(appearance, row.cells)) or words == headings or _is_comment(row):
            continue
        if ends <= {*words}:
            raise ValueError(f"{row} is a second header, unlike the first. Give one table a file.")
        if any(row.cells[len(headings) :]):
            raise ValueError(f"{row} has more cells than the header, {header.cells}.")
        kept.append(row._replace(cells=row.cells + [""] * (len(headings) - len(row.cells))))

    # `#b,c` is a row that was commented out, unless labels such as hashtags begin that way.
    marked = [row for row in kept if COMMENT.match(row.text)]
    tags = any(COMMENT.match(row.cells[max(columns)]) for row in kept)
    if marked and not tags and len(marked) < len(kept):
        raise ValueError(
            f"{marked[0]} may be an edge, a comment or a missing label. For a comment, put a space "
            'after its mark. For an edge, put its first cell in "quotes".'
        )
    return kept


def _is_comment(row: Row) -> bool:
    """A mark, and then a space, or too few cells for an edge."""
    mark = COMMENT.match(row.text)
    if not mark or SPREADSHEET_ERROR.fullmatch(row.cells[0]):
        return False
    return row.text[mark.end() :].startswith(" ") or len(row.cells) == 1


# From rows to edges.


def _edges(rows: list[Row], columns: list[int]) -> list[list[str]]:
    """Each row's two labels, with one spelling for each node."""
    edges = [[row.cells[column] for column in columns] for row in rows]
    labels = {label for edge in edges for label in edge}
    whole = {without_point(label) for label in labels}
    if labels & whole and all(re.fullmatch(r"-?\d+", label) for label in whole):  # 1 beside 2.0
        edges = [[*map(without_point, edge)] for edge in edges]
    codes = all(re.fullmatch("[A-Z]{2}", label) for label in labels)  # then NA is a place
    gaps = GAPS - {"NA"} if codes else GAPS

    spelt: dict[str, str] = {}
    for row, edge in zip(rows, edges, strict=True):
        for end, label in enumerate(edge):
            if appearance(label) in gaps or SPREADSHEET_ERROR.fullmatch(label):
                raise ValueError(
                    f"{row} has a missing label, {label!r}. Name the node, or remove the row."
                )
            remark = re.match(r"(.*?)\s+#(?!\d)", label)
            if remark and remark[1] in labels:
                raise ValueError(f"{row} has a comment in a label. Give it a line of its own.")
            edge[end] = spelt.setdefault(_folded(label), label)
            if appearance(edge[end]) != appearance(label):
                raise ValueError(
                    f"Line {row.line} has {label!r}, written elsewhere as {edge[end]!r}. Use the "
                    "same capitals, digits and marks for one node, and different names for two."
                )
    return edges


def _folded(label: str) -> str:
    """The same for two labels that are probably meant as one."""
    label = without_point(appearance(label).casefold())
    label = label.rstrip(".,;") or label
    is_binary = set(label) <= {"0", "1"}  # 01 and 1 are two nodes of a binary tree
    return label.lstrip("0") if label.isdecimal() and not is_binary else label


def _direction(data: dict[str, str]) -> tuple[bool, dict[str, str]]:
    """Whether a row's other cells make its edge two-way, and those that say something else."""
    two_way, rest = False, {}
    for name, cell in data.items():
        heading, value = (re.sub(r"(?<=\w)[\s_-]", "", text.casefold()) for text in (name, cell))
        both_ways = TWO_WAY.get(heading, set())
        two_way |= value in both_ways or value == "undirected"
        is_flag = both_ways & (YES | NO) and value in YES | NO  # its 0 or 1 is no cost
        if not is_flag:
            rest[name] = cell
    return two_way, rest


def _add_edge(graph: nx.DiGraph, a: str, b: str, data: dict[str, str]) -> None:
    """A repeated row is one edge. Where the rows differ, it has a list of their values."""
    graph.add_edge(a, b)
    known = graph.edges[a, b]
    for name, cell in data.items():
        earlier = known.setdefault(name, cell)
        if isinstance(earlier, list):
            earlier.append(cell)
        elif earlier != cell:
            known[name] = [earlier, cell]
