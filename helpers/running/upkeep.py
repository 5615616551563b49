"""The checkout's generated files: `python -m helpers.running.upkeep COMMAND`.

The commands are `notebooks [NAME ...]`, `colab [URL]` and `pins`. The Makefile calls them.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

import jupytext
import nbformat
from packaging.requirements import Requirement

from helpers import files
from helpers.arguments import choose
from helpers.running import reproduction, runner
from helpers.running.workers import Killed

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


def _own_cells(executed: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [c for c in executed.cells if "injected-parameters" not in c.metadata.get("tags", ())]


def _store(root: Path, name: str, executed: nbformat.NotebookNode | None = None) -> None:
    """Write NAME.ipynb from NAME.py, with a run's outputs but none of its times or widget state."""
    notebook = jupytext.read(root / "notebooks" / f"{name}.py")
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for index, cell in enumerate(notebook.cells):
        cell.id = f"{name}-{index}"
        cell.metadata = {key: value for key, value in cell.metadata.items() if key == "tags"}
    for cell, run in zip(notebook.cells, _own_cells(executed) if executed else [], strict=False):
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = run.outputs, run.execution_count
            for output in cell.outputs:
                output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    files.write(root / "notebooks" / f"{name}.ipynb", nbformat.writes(notebook) + "\n")
    (root / "notebooks" / f"{name}.py").touch()  # jupytext takes the newer file for the source


def _are_in_step(script: Path) -> bool:
    pair = (script, script.with_suffix(".ipynb"))
    if not pair[1].exists():
        return False
    ours, theirs = ([cell.source for cell in jupytext.read(path).cells] for path in pair)
    return ours == theirs


def _check_no_edits_are_lost(root: Path, names: Sequence[str]) -> None:
    for name in names:
        script = root / "notebooks" / f"{name}.py"
        notebook = script.with_suffix(".ipynb")
        if not notebook.exists() or notebook.stat().st_mtime <= script.stat().st_mtime:
            continue
        if not _are_in_step(script):
            raise ValueError(
                f"{notebook} has edits that its .py lacks. Keep them with "
                f"`jupytext --sync {notebook}`, or drop them with `touch {script}`."
            )


def _store_outputs(root: Path, names: Sequence[str], out: Path) -> None:
    """Of each notebook that is still the one that was run."""
    edited = []
    for name in names:
        executed = nbformat.read(out / f"{name}.ipynb", 4)
        pair = [jupytext.read(root / "notebooks" / f"{name}.{kind}") for kind in ("py", "ipynb")]
        ran = [cell.source for cell in _own_cells(executed)]
        if all([cell.source for cell in notebook.cells] == ran for notebook in pair):
            _store(root, name, executed)
        else:
            edited.append(name)
    if edited:
        raise ValueError(
            "Some notebooks were edited while they ran, so their outputs were not stored. "
            f'Run: make notebooks NAMES="{" ".join(edited)}"'
        )


def _store_verdicts(root: Path, out: Path) -> None:
    lines = [
        "| | the paper says | on our models | do they use it? | known-answer control |",
        "| --- | --- | --- | --- | --- |",
    ]
    notes = []
    for claim in json.loads((out / "claims.json").read_text(encoding="utf-8")):
        control = " and ".join(claim["calibrated"]) or "none"
        cells = claim["id"], claim["claim"], claim["verdict"], claim["causal"], control
        lines.append(f"| {' | '.join(cells)} |")
        if claim["note"]:
            notes.append(f"- {claim['id']}: {claim['note']}")
    _readme_section(root, "verdicts", "\n".join([*lines, "", *notes]))


def notebooks(root: Path, *names: str) -> None:
    """Rebuild each .ipynb from its .py, run it, and store the outputs and the README's verdicts.

    Given names, only those are rebuilt. They run in a folder apart from the report's. The
    notebooks that download GPT-2 are rebuilt only if they are named.
    """
    for name in names:
        choose("notebook", name, runner.EVERY)
    chosen = [name for name in runner.EVERY if name in (names or runner.NOTEBOOKS)]
    out = root / "results" / "rebuilt" if names else root / "results"
    _check_no_edits_are_lost(root, chosen)
    for name in chosen:
        _store(root, name)
    if names:
        with runner.alone_in(out):
            runner.execute_all(dict.fromkeys(chosen, {"prosqa": os.environ.get("PROSQA")}), out)
    else:
        reproduction.reproduce(out)
    if "claims" in chosen:
        _store_verdicts(root, out)
    if "attention-viz" in chosen:
        animation = (out / "figures" / "backtracking.gif").read_bytes()
        files.write(root / "docs" / "backtracking.gif", animation)
    if "language" in chosen:
        files.write(root / "data" / "language.json", (out / "language.json").read_bytes())
    _store_outputs(root, chosen, out)


def colab(root: Path, url: str = "") -> None:
    """Keep the URL in pyproject.toml, and copy it to the notebooks, which Colab opens alone."""
    project = root / "pyproject.toml"
    url = url or tomllib.loads(project.read_text(encoding="utf-8"))["tool"]["colab"]["repository"]
    if not re.fullmatch(r"(https|ssh|file)://[\w.~:/@+%-]+", url):
        raise ValueError("Give the repository's git URL: make colab URL=https://HOST/OWNER/NAME")
    _check_no_edits_are_lost(root, runner.EVERY)
    stale = [n for n in runner.EVERY if not _are_in_step(root / "notebooks" / f"{n}.py")]
    if stale:  # their outputs would end up under other cells
        raise ValueError(
            f'Some outputs are old. First run: make notebooks NAMES="{" ".join(stale)}"'
        )
    _replace(project, r'^repository = "[^"]*"', f'repository = "{url}"')
    for name in runner.EVERY:
        script = root / "notebooks" / f"{name}.py"
        executed = nbformat.read(script.with_suffix(".ipynb"), 4)
        _replace(script, r'^REPOSITORY = "[^"]*"', f'REPOSITORY = "{url}"')
        _store(root, name, executed)
    badges = []
    if github := re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(\.git)?/?", url):
        site = "https://colab.research.google.com"
        for name in sorted(runner.EVERY):
            link = f"{site}/github/{github[1]}/blob/main/notebooks/{name}.ipynb"
            badges.append(f"- [![Open in Colab]({site}/assets/colab-badge.svg)]({link}) {name}")
    else:
        print("No badges were written: Colab opens notebooks by link from GitHub only.")
    _readme_section(root, "badges", "\n".join(badges))


def repinned(constraints: str, frozen: str) -> str:
    """`pip freeze`'s versions, with the markers and the other Pythons' pins that were there.

    >>> old = 'a==1; python_version < "3"\\na==2; python_version >= "3"\\nb==1\\ngone==1'
    >>> print(repinned(old, "a==3+cpu\\nb==2"))
    a==1; python_version < "3"
    a==3; python_version >= "3"
    b==2
    """
    lines = [line for line in constraints.splitlines() if line.startswith("#")]
    marked = [
        Requirement(pin) for pin in constraints.splitlines() if ";" in pin and pin not in lines
    ]
    exact = [line.removesuffix("+cpu") for line in frozen.splitlines() if "==" in line]
    versions = dict(line.split("==") for line in exact)
    for name in sorted(versions.keys() | {pin.name for pin in marked}, key=str.lower):
        variants = [pin for pin in marked if pin.name == name]
        if not variants:
            lines.append(f"{name}=={versions[name]}")
        for pin in variants:
            is_installed = name in versions and pin.marker and pin.marker.evaluate()
            lines.append(f"{name}=={versions[name]}; {pin.marker}" if is_installed else str(pin))
    return "\n".join(lines) + "\n"


def pins(root: Path) -> None:
    """Rewrite constraints.txt from what this environment holds."""
    freeze = [sys.executable, "-m", "pip", "freeze", "--exclude-editable"]
    frozen, path = subprocess.check_output(freeze, text=True), root / "constraints.txt"
    files.write(path, repinned(path.read_text(encoding="utf-8"), frozen))


COMMANDS: dict[str, Callable[..., None]] = {"notebooks": notebooks, "colab": colab, "pins": pins}

if __name__ == "__main__":
    try:
        COMMANDS[sys.argv[1]](Path.cwd(), *sys.argv[2:])
    except (ValueError, runner.NotebookError, Killed) as error:
        sys.exit(f"error: {error}")
