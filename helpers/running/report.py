"""paper.html: the executed notebooks' cells tagged `report-N`, in order of N, without code.

Each `##` heading begins a section. Cells tagged `folded` go under a fold, all but their headings.
Outputs made by `findings.finding` go to the head of their section, and to the page's opening.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import mistune
import nbformat
from nbformat import NotebookNode

from helpers import files

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("helpers.running"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TOPICS = {True: "Findings"}
HEADING = re.compile(r"^(#{2,3} .*)$", re.M)
RUN_IN_TITLE = re.compile(r"\*\*(.+?)\.?\*\*\s*")
_markdown = mistune.create_markdown(escape=True, plugins=["table"])


@dataclass
class Piece:
    kind: str  # markdown, html, text or image
    content: str
    description: str = ""  # these two are an image's
    width: int | None = None


@dataclass
class Block:
    fold: str | None  # the fold's title, or None for what is in plain view
    pieces: list[Piece] = field(default_factory=list)


@dataclass
class Section:
    title: str
    stored: str = ""  # the make target that recomputes it, if this run did not
    findings: list[tuple[str, str]] = field(default_factory=list)  # each a topic and its Markdown
    blocks: list[Block] = field(default_factory=list)

    @property
    def anchor(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower()).strip("-")

    def add(self, piece: Piece, folded: bool) -> None:
        """A folded piece joins the fold before it, unless it opens with a bold title of its own."""
        if not folded:
            self.blocks.append(Block(None))
        elif piece.kind == "markdown" and (title := RUN_IN_TITLE.match(piece.content)):
            self.blocks.append(Block(title[1]))
            piece.content = piece.content[title.end() :]
        elif not self.blocks or self.blocks[-1].fold is None:
            self.blocks.append(Block("Method" if piece.kind == "markdown" else "Details"))
        self.blocks[-1].pieces.append(piece)


def _as_html(text: str) -> str:
    """From Markdown. A caption that opens with a figure's number can be linked to."""
    html = str(_markdown(text))
    html = re.sub(r"^<p>(?=<strong>Figure (\d+)\.<)", r'<p id="figure-\1">', html, flags=re.M)
    return re.sub(r"<table>.*?</table>", r'<div class="wide">\g<0></div>', html, flags=re.S)


def _piece(output: NotebookNode) -> Piece:
    if output.output_type == "stream":
        return Piece("text", output.text)
    if "image/png" in output.data:
        notes = output.metadata.get("image/png", {})
        return Piece("image", output.data["image/png"], notes.get("alt", ""), notes.get("width"))
    if "text/html" in output.data:
        return Piece("html", output.data["text/html"])
    if "text/markdown" in output.data:
        return Piece("markdown", output.data["text/markdown"])
    return Piece("text", output.data.get("text/plain", ""))


def _add_prose(sections: list[Section], cell: NotebookNode, folded: bool) -> None:
    for text in HEADING.split(cell.source):
        if text.startswith("## "):
            sections.append(Section(text.removeprefix("## "), cell.metadata.stored))
        elif text.strip():
            is_heading = text.startswith("### ")
            sections[-1].add(Piece("markdown", text.strip("\n")), folded and not is_heading)


def _add_output(section: Section, output: NotebookNode, folded: bool) -> None:
    if topic := output.get("metadata", {}).get("text/markdown", {}).get("finding"):
        section.findings.append((topic, output.data["text/markdown"]))
    else:
        section.add(_piece(output), folded)


def _tagged_cells(out: Path, names: Sequence[str], stored: Sequence[str]) -> list[NotebookNode]:
    numbered = []
    for name in (*names, *stored):
        folder = files.ROOT / "notebooks" if name in stored else out
        for cell in nbformat.read(folder / f"{name}.ipynb", 4).cells:
            cell.metadata.stored = name if name in stored else ""
            matches = (re.fullmatch(r"report-(\d+)", tag) for tag in cell.metadata.get("tags", ()))
            numbered += [(int(match[1]), cell) for match in matches if match]
    return [cell for _, cell in sorted(numbered, key=lambda pair: pair[0])]


def write(out: Path, names: Sequence[str], stored: Sequence[str] = ()) -> None:
    """Write OUT/paper.html from the executed notebooks OUT/NAME.ipynb.

    Notebooks named in `stored` give the outputs that they were shipped with, labelled as such.
    """
    sections = [Section("")]  # for whatever comes before the first heading
    for cell in _tagged_cells(out, names, stored):
        folded = "folded" in cell.metadata.tags
        if cell.cell_type == "markdown":
            _add_prose(sections, cell, folded)
        for output in cell.get("outputs", ()):
            _add_output(sections[-1], output, folded)
    opening = {
        title: [(text, part) for part in sections for own, text in part.findings if own == topic]
        for topic, title in TOPICS.items()
    }
    page = TEMPLATES.get_template("paper.html")
    files.write(
        out / "paper.html", page.render(opening=opening, sections=sections, markdown=_as_html)
    )
