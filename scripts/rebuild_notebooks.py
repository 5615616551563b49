"""`make notebooks`: run each notebook's .py, and store the result as its .ipynb.

Nothing is stored until every notebook has run, so a failure leaves the old outputs as they were.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jupytext
import nbformat
from nbformat import NotebookNode

from helpers import files
from helpers.inputs.arguments import choose
from helpers.running import notebooks, reproduction

# Files that the checkout keeps a copy of: the notebook that writes each, where, and the copy.
KEPT = (
    ("attention-viz", "figures/backtracking.gif", "docs/backtracking.gif"),
    ("program", "figures/program.png", "docs/program.png"),
)


def _sources(notebook: NotebookNode) -> list[str]:
    return [cell.source for cell in notebook.cells]


def _check_no_edits_are_lost(name: str) -> None:
    script, stored = notebooks.pair(name)
    if _sources(notebooks.read(name)) != _sources(jupytext.read(script)):
        raise ValueError(
            f"{stored} has edits that its .py lacks. Keep them with "
            f"`jupytext --sync {stored}`, or drop them with `touch {script}`."
        )


def _without_traces_of_the_run(name: str, out: Path) -> NotebookNode:
    """The executed notebook, less its parameters, its times and its widgets' state."""
    notebook = nbformat.read(out / f"{name}.ipynb", 4)
    notebook.metadata = notebooks.METADATA
    notebook.cells = [c for c in notebook.cells if "injected-parameters" not in c.metadata.tags]
    for index, cell in enumerate(notebook.cells):
        cell.id = f"{name}-{index}"
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.tags else {}
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    return notebook


def store_outputs(names: Sequence[str], out: Path) -> None:
    """Of each notebook that is still the one that was run."""
    edited = []
    for name in names:
        executed, (script, stored) = _without_traces_of_the_run(name, out), notebooks.pair(name)
        if _sources(executed) == _sources(notebooks.read(name)):
            files.write(stored, nbformat.writes(executed) + "\n")
            script.touch()  # jupytext takes the newer file for the source
        else:
            edited.append(name)
    if edited:
        raise ValueError(
            "Some notebooks were edited while they ran, so their outputs were not stored. "
            f'Run: make notebooks NAMES="{" ".join(edited)}"'
        )


def rebuild(*names: str) -> None:
    """Those named, or else all that need no download, and with them the report."""
    chosen = names or [name for name in notebooks.EVERY if name not in notebooks.ONLINE]
    for name in chosen:
        choose("notebook", name, notebooks.EVERY)
        _check_no_edits_are_lost(name)
    out = files.ROOT / "results" / "rebuilt" if names else files.ROOT / "results"
    if not names:
        reproduction.reproduce(out)
    rest = names or [name for name in chosen if name not in reproduction.IN_TURN]
    with files.alone_in(out):
        notebooks.execute_all(dict.fromkeys(rest, {"prosqa": os.environ.get("PROSQA")}), out)
        store_outputs(chosen, out)
        for name, written, copy in KEPT:
            if name in chosen:
                files.write(files.ROOT / copy, (out / written).read_bytes())


if __name__ == "__main__":
    try:
        rebuild(*sys.argv[1:])
    except (ValueError, notebooks.NotebookError) as error:
        sys.exit(f"error: {error}")
