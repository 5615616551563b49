"""The checkout's generated files: `python -m helpers.running.upkeep notebooks|colab URL`."""

import json
import re
import sys
import tomllib
from pathlib import Path

import jupytext
import nbformat

from helpers import files
from helpers.running import runner

KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def _replace(path: Path, pattern: str, text: str) -> None:
    old = path.read_text(encoding="utf-8")
    new, found = re.subn(pattern, lambda _: text, old, count=1, flags=re.S | re.M)
    if not found:
        raise ValueError(f"{path} has nothing that matches {pattern}. Restore it from git.")
    files.write(path, new)


def _readme_section(root: Path, name: str, text: str) -> None:
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    _replace(root / "README.md", f"{start}.*?{end}", f"{start}\n{text}\n{end}")


def _store(root: Path, name: str, executed: nbformat.NotebookNode | None = None) -> None:
    """Write NAME.ipynb from NAME.py, with a run's outputs but none of its times or widget state."""
    notebook = jupytext.read(root / "notebooks" / f"{name}.py")
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for index, cell in enumerate(notebook.cells):
        cell.id = f"{name}-{index}"
        cell.metadata = {key: value for key, value in cell.metadata.items() if key == "tags"}
    ran = (
        [c for c in executed.cells if "injected-parameters" not in c.metadata.get("tags", ())]
        if executed
        else []
    )
    for cell, run in zip(notebook.cells, ran, strict=False):
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = run.outputs, run.execution_count
            for output in cell.outputs:
                output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    files.write(root / "notebooks" / f"{name}.ipynb", nbformat.writes(notebook) + "\n")
    (root / "notebooks" / f"{name}.py").touch()  # jupytext takes the newer file for the source


def _check_no_edits_are_lost(root: Path) -> None:
    for name in runner.NOTEBOOKS:
        script = root / "notebooks" / f"{name}.py"
        notebook = script.with_suffix(".ipynb")
        if not notebook.exists() or notebook.stat().st_mtime <= script.stat().st_mtime:
            continue
        ours, theirs = ([c.source for c in jupytext.read(p).cells] for p in (script, notebook))
        if ours != theirs:
            raise ValueError(
                f"{notebook} has edits that its .py lacks. Keep them with "
                f"`jupytext --sync {notebook}`, or drop them with `touch {script}`."
            )


def notebooks(root: Path) -> None:
    """Rebuild each .ipynb from its .py, run it, and store the outputs and the README's verdicts."""
    out = root / "results"
    _check_no_edits_are_lost(root)
    for name in runner.NOTEBOOKS:
        _store(root, name)
    runner.reproduce(out)
    for name in runner.NOTEBOOKS:
        _store(root, name, nbformat.read(out / f"{name}.ipynb", 4))
    claims = json.loads((out / "claims.json").read_text(encoding="utf-8"))
    rows = [f"| {c['id']} | {c['claim']} | {c['verdict']} |" for c in claims]
    table = ["| | the paper says | on our models |", "| --- | --- | --- |", *rows]
    _readme_section(root, "verdicts", "\n".join(table))
    files.write(
        root / "docs" / "backtracking.gif", (out / "figures" / "backtracking.gif").read_bytes()
    )


def colab(root: Path, url: str = "") -> None:
    """Keep the URL in pyproject.toml, and copy it to the notebooks, which Colab opens alone."""
    project = root / "pyproject.toml"
    url = url or tomllib.loads(project.read_text(encoding="utf-8"))["tool"]["colab"]["repository"]
    if not re.fullmatch(r"(https|ssh|file)://[\w.~:/@+%-]+", url):
        raise ValueError("Give the repository's git URL: make colab URL=https://HOST/OWNER/NAME")
    _check_no_edits_are_lost(root)
    _replace(project, r'^repository = "[^"]*"', f'repository = "{url}"')
    for name in runner.NOTEBOOKS:
        script = root / "notebooks" / f"{name}.py"
        executed = nbformat.read(script.with_suffix(".ipynb"), 4)
        _replace(script, r'^REPOSITORY = "[^"]*"', f'REPOSITORY = "{url}"')
        _store(root, name, executed)
    badges = []
    if github := re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(\.git)?/?", url):
        site = "https://colab.research.google.com"
        for name in sorted(runner.NOTEBOOKS):
            link = f"{site}/github/{github[1]}/blob/main/notebooks/{name}.ipynb"
            badges.append(f"- [![Open in Colab]({site}/assets/colab-badge.svg)]({link}) {name}")
    else:
        print("No badges were written: Colab opens notebooks by link from GitHub only.")
    _readme_section(root, "badges", "\n".join(badges))


if __name__ == "__main__":
    try:
        colab(Path.cwd(), *sys.argv[2:]) if sys.argv[1] == "colab" else notebooks(Path.cwd())
    except (ValueError, runner.NotebookError) as error:
        sys.exit(f"error: {error}")
