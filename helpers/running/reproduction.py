"""The `figures`, `reproduce` and `language` commands. None lets two runs' files pass for one."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat

from helpers import files
from helpers.running import notebooks, report

WITH_FIGURES = ("patching", "attention-viz", "train-trees")  # they have cells tagged `figures`
SLOWEST = ("program", "claims", "circuits")
LEFT_OUT = ("from-scratch", *notebooks.ONLINE)
# The paper's figures come first. The slowest follow, so that no core is idle for long at the end.
IN_TURN = tuple(
    name for name in dict.fromkeys(WITH_FIGURES + SLOWEST + notebooks.EVERY) if name not in LEFT_OUT
)
STORED = ("language",)  # the report shows its shipped outputs
EARLIER, NOTICE = "last-whole-run", "UNFINISHED.txt"
UNFINISHED = f"""\
`planning-circuits reproduce` is running in this folder, or it stopped part-way. Until it finishes,
the files here may come from different runs. Any earlier report is kept in {EARLIER}/.
"""


def _reports_on_other_models(out: Path) -> bool:
    executed = out / "patching.ipynb"
    if not ((out / "paper.html").exists() and executed.exists()):
        return False
    return "trees" in nbformat.read(executed, 4).metadata.get("papermill", {}).get("parameters", {})


def figures(out: files.Location) -> None:
    """Write the paper's five figures, from the shipped models, to OUT/figures.

    >>> figures("results")  # doctest: +SKIP
    """
    out = files.expand(out)
    with files.alone_in(out):
        if _reports_on_other_models(out):
            raise ValueError(
                f"{out} holds a report on models that you trained, and the shipped models' "
                "figures would replace some of its own. Give another --out."
            )
        notebooks.execute_all(dict.fromkeys(WITH_FIGURES, {}), out, only="figures")
    print(f"Wrote Figures 1 to 5 to {out / 'figures'}")


@contextmanager
def _marked_unfinished(out: Path) -> Iterator[None]:
    """Set an earlier report aside until a new one is whole."""
    files.write(out / NOTICE, UNFINISHED)
    if (out / "paper.html").exists():
        shutil.rmtree(out / EARLIER, ignore_errors=True)
        (out / EARLIER).mkdir()
        executed = [f"{name}.ipynb" for name in IN_TURN]
        pages = [f"{name}.html" for name in ("paper", *IN_TURN, *STORED)]
        for name in ("claims.json", "circuit.json", *executed, *pages):
            if (out / name).exists():
                (out / name).replace(out / EARLIER / name)
    yield
    shutil.rmtree(out / EARLIER, ignore_errors=True)
    (out / NOTICE).unlink()


def _on_new_models(out: Path, preset: str) -> None:
    sizes = {"preset": preset, **notebooks.SMOKE_SIZES} if preset == "smoke" else {}
    models = {
        task: str(out / "checkpoints" / f"{task}-{preset}{files.SUFFIX}")
        for task in notebooks.PAPERS_TASKS
    }
    training = {
        f"train-{task}": {"preset": preset, "checkpoint": path, **sizes}
        for task, path in models.items()
    }
    # A real training gets all the cores.
    notebooks.execute_all(training, out, sys.stdout, workers=0 if preset == "smoke" else 1)
    rest = [name for name in IN_TURN if name not in training]
    notebooks.execute_all(dict.fromkeys(rest, {**models, **sizes}), out)


def reproduce(out: files.Location, preset: str | None = None) -> None:
    """Make the five figures, run the notebooks, and write the report.

    With a `preset`, new models are trained first and take the place of the shipped ones.

    >>> reproduce("results", "smoke")  # doctest: +SKIP
    """
    out = files.expand(out)
    with files.alone_in(out), _marked_unfinished(out):
        if preset is None:
            notebooks.execute_all(dict.fromkeys(IN_TURN, {}), out)
        else:
            _on_new_models(out, preset)
        report.write(out, [name for name in notebooks.EVERY if name in IN_TURN], STORED)
    print(f"Wrote {out / 'paper.html'}, {out / 'claims.json'} and {out / 'figures'}")


def language(out: files.Location, prosqa: files.Location | None = None) -> None:
    """Run the `language` notebook on the shipped adapters, into OUT/language.

    >>> language("results")  # doctest: +SKIP
    """
    out = files.expand(out) / "language"
    with files.alone_in(out):
        notebooks.execute_all({"language": {"prosqa": prosqa and str(prosqa)}}, out)
    print(f"Wrote {out / 'language.ipynb'} and {out / 'language.json'}")
