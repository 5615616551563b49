"""paper.html, and a page for each notebook, from the executed notebooks.

A notebook's cells tagged `report` make its section, without their code, and those tagged `evidence`
are folded away under it. The notes that `findings` leaves on an output move it: to the section's
top, the page's opening, or the paper's figures.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from html import unescape
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import mistune
import nbformat
from nbformat import NotebookNode

from helpers import files

KINDS = ("image/png", "text/html", "text/markdown", "text/plain")  # in order of preference
TITLE = re.compile(r"\A# (.*)")
FIRST_SENTENCE = re.compile(r".*?(?:[.!?]\**(?=\s)|$)", re.S)


class Piece(NamedTuple):
    """Some prose, code or an output, with the notes that `findings` left on it."""

    kind: str
    content: str
    notes: dict[str, Any]
    notebook: str
    tags: Collection[str]  # of its cell

    @property
    def number(self) -> int:
        """Of the paper's figure that this is, by its caption, or else 0."""
        number = re.match(r"Figure (\d+)\.", self.notes.get("alt", ""))
        return int(number[1]) if number else 0

    @property
    def headline(self) -> str:
        """A finding's words in the opening."""
        words = self.notes.get("headline") if "finding" in self.notes else None
        return FIRST_SENTENCE.findall(self.content)[0] if words is True else words or ""

    @property
    def opens(self) -> bool:
        """Whether this is a picture for the opening."""
        return self.kind == "image/png" and bool(self.notes.get("headline"))


class Notebook(NamedTuple):
    name: str
    title: str
    stored: bool  # and not computed by this run
    pieces: list[Piece]

    def tagged(self, tag: str) -> list[Piece]:
        """Its finding first, and then whatever else has that tag and no other place."""
        given = [piece for piece in self.pieces if tag in piece.tags]
        own = [p for p in given if not (p.number or p.opens or "under" in p.notes)]
        return sorted(own, key=lambda piece: "finding" not in piece.notes)


class _Renderer(mistune.HTMLRenderer):
    """Of one notebook's Markdown, for its own page or for its section."""

    def __init__(self, name: str, pages: Collection[str], own_page: bool) -> None:
        super().__init__(escape=True)
        self.name = name
        self.pages = pages
        self.own_page = own_page

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        if not self.own_page:
            return super().heading(text, level + 1)  # a notebook's title is a section's here
        anchor = unescape(re.sub("<.*?>", "", text)).replace(" ", "-")  # as Jupyter names it
        return super().heading(text, level, id=mistune.escape(anchor))

    def link(self, text: str, url: str, title: str | None = None) -> str:
        """A notebook's link leads to its page. Other files are not beside the report."""
        if url.startswith("http"):
            return super().link(text, url, title)
        file, mark, anchor = url.partition("#")
        name = file.removesuffix(".ipynb") or self.name
        return super().link(text, f"{name}.html{mark}{anchor}") if name in self.pages else text


def _pieces(name: str, cell: NotebookNode) -> Iterator[Piece]:
    tags = cell.metadata.get("tags", ())
    if cell.cell_type == "markdown":
        yield Piece("text/markdown", TITLE.sub("", cell.source), {}, name, tags)
    elif "setup" not in tags:
        yield Piece("code", cell.source, {}, name, ())
    for output in cell.get("outputs", ()):
        data = output.get("data") or {"text/plain": output.get("text", "")}
        if kind := next((kind for kind in KINDS if kind in data), None):
            notes = output.get("metadata", {}).get(kind, {})
            yield Piece(kind, data[kind], notes, name, tags)


def _read(folder: Path, name: str, stored: bool) -> Notebook:
    cells = nbformat.read(folder / f"{name}.ipynb", 4).cells
    prose = [cell.source for cell in cells if cell.cell_type == "markdown"]
    titles = [title for source in prose for title in TITLE.findall(source)]
    pieces = [piece for cell in cells for piece in _pieces(name, cell)]
    return Notebook(name, titles[0] if titles else name, stored, pieces)


def _templates(pages: Collection[str]) -> jinja2.Environment:
    def markdown(text: str, name: str, own_page: bool = False) -> object:
        renderer = _Renderer(name, pages, own_page)
        return mistune.create_markdown(renderer=renderer, plugins=["table"])(text)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("helpers.running"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["markdown"] = markdown
    return templates


def write(out: Path, names: Sequence[str], stored: Sequence[str] = ()) -> None:
    """Write OUT/paper.html, and OUT/NAME.html for each executed notebook OUT/NAME.ipynb.

    Notebooks named in `stored` give the outputs that they were shipped with, labelled as such.
    """
    notebooks = [_read(out, name, stored=False) for name in names]
    notebooks += [_read(files.ROOT / "notebooks", name, stored=True) for name in stored]
    templates = _templates([*names, *stored])
    for notebook in notebooks:
        page = templates.get_template("notebook.html").render(notebook=notebook)
        files.write(out / f"{notebook.name}.html", page)

    pieces = [
        piece for notebook in notebooks for piece in notebook.pieces if "report" in piece.tags
    ]
    page = templates.get_template("paper.html").render(
        headlines=[piece for piece in pieces if piece.headline],
        pictures=[piece for piece in pieces if piece.opens],
        figures=sorted((piece for piece in pieces if piece.number), key=lambda piece: piece.number),
        verdicts={piece.notes["under"]: piece for piece in pieces if "under" in piece.notes},
        notebooks=[notebook for notebook in notebooks if notebook.tagged("report")],
    )
    files.write(out / "paper.html", page)
