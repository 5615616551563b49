"""paper.html: a section for each executed notebook, from its cells tagged `report`, without code.

What `findings.finding` made begins its section. Outputs marked as headlines also open the page.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import mistune
import nbformat
from nbformat import NotebookNode

from helpers import files

STORED = "stored"  # the folder for notebooks that the run did not compute
KINDS = ("image/png", "text/html", "text/markdown", "text/plain")  # in order of preference
TITLE = re.compile(r"^# (.*)$", re.M)


class Piece(NamedTuple):
    """Some prose, or an output, with the notes that `findings` left on it."""

    kind: str
    content: str
    notes: dict[str, Any]

    @property
    def anchor(self) -> str:
        """Of a figure whose caption begins with its number."""
        number = re.match(r"Figure (\d+)\.", self.notes.get("alt", ""))
        return f"figure-{number[1]}" if number else ""


class Section(NamedTuple):
    name: str
    title: str
    link: str  # to the executed notebook
    stored: bool
    pieces: list[Piece]


class _Renderer(mistune.HTMLRenderer):
    def __init__(self, links: dict[str, str]) -> None:
        super().__init__(escape=True)
        self.links = links

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        return super().heading(text, level + 1)  # a notebook's title is a section's here

    def link(self, text: str, url: str, title: str | None = None) -> str:
        """The docs, and notebooks that this run leaves out, are not beside the page."""
        is_away = not (url in self.links or url.startswith(("#", "http")))
        return text if is_away else super().link(text, self.links.get(url, url), title)


def _pieces(notebook: NotebookNode) -> Iterator[Piece]:
    for cell in notebook.cells:
        if "report" not in cell.metadata.get("tags", ()):
            continue
        if cell.cell_type == "markdown":
            yield Piece("text/markdown", TITLE.sub("", cell.source), {})
        for output in cell.get("outputs", ()):
            data = output.get("data") or {"text/plain": output.get("text", "")}
            kind = next(kind for kind in KINDS if kind in data)
            yield Piece(kind, data[kind], output.get("metadata", {}).get(kind, {}))


def _section(out: Path, link: str) -> Section:
    notebook, name = nbformat.read(out / link, 4), Path(link).stem
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    title, *_ = *TITLE.findall(prose), name
    answer_first = sorted(_pieces(notebook), key=lambda piece: "finding" not in piece.notes)
    return Section(name, title, link, link.startswith(f"{STORED}/"), answer_first)


def write(out: Path, names: Sequence[str], stored: Sequence[str] = ()) -> None:
    """Write OUT/paper.html from the executed notebooks OUT/NAME.ipynb.

    Notebooks named in `stored` give the outputs that they were shipped with, labelled as such.
    """
    links = {f"{name}.ipynb": f"{name}.ipynb" for name in names}
    for file in (f"{name}.ipynb" for name in stored):
        links[file] = f"{STORED}/{file}"
        files.write(out / links[file], (files.ROOT / "notebooks" / file).read_bytes())
    sections = [_section(out, link) for link in links.values()]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("helpers.running"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("paper.html").render(
        sections=[section for section in sections if section.pieces],
        markdown=mistune.create_markdown(renderer=_Renderer(links), plugins=["table"]),
    )
    files.write(out / "paper.html", page)
