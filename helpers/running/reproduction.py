"""The `figures`, `reproduce` and `language` commands. None lets two runs' files pass for one."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import nbformat

from helpers import files
from helpers.running import report, runner
from helpers.running.workers import cores

WITH_FIGURES = ("patching", "attention-viz", "train-trees")  # they have cells tagged `figures`
EARLIER, NOTICE = "last-whole-run", "UNFINISHED.txt"
UNFINISHED = f"""\
`planning-circuits reproduce` is running in this folder, or it stopped part-way. Until it finishes,
the files here may come from different runs. Any earlier report is kept in {EARLIER}/.
"""


def _draw(names: Sequence[str], out: Path, parameters: runner.Parameters) -> None:
    # They are short and spend most of their time starting, so none should wait for a core.
    runner.execute_all(dict.fromkeys(names, parameters), out, workers=len(names), only="figures")
    print(f"Wrote Figures 1 to 5 to {out / 'figures'}", flush=True)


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
    with runner.alone_in(out):
        if _reports_on_other_models(out):
            raise ValueError(
                f"{out} holds a report on models that you trained, and the shipped models' "
                "figures would replace some of its own. Give another --out."
            )
        _draw(WITH_FIGURES, out, {})


@contextmanager
def _marked_unfinished(out: Path) -> Iterator[None]:
    """Set an earlier report aside until a new one is whole."""
    files.write(out / NOTICE, UNFINISHED)
    if (out / "paper.html").exists():
        shutil.rmtree(out / EARLIER, ignore_errors=True)
        (out / EARLIER).mkdir()
        notebooks = [f"{name}.ipynb" for name in runner.NOTEBOOKS]
        for name in ("paper.html", "claims.json", "circuit.json", *notebooks):
            if (out / name).exists():
                (out / name).replace(out / EARLIER / name)
    yield
    shutil.rmtree(out / EARLIER, ignore_errors=True)
    (out / NOTICE).unlink()


def _on_shipped_models(out: Path) -> None:
    # The notebooks with the paper's figures all start at once, and draw them in their first cells.
    in_order: dict[str, runner.Parameters] = dict.fromkeys([*WITH_FIGURES, *runner.NOTEBOOKS], {})
    runner.execute_all(in_order, out, workers=max(cores(), len(WITH_FIGURES)))


def _on_new_models(out: Path, preset: str) -> None:
    smoke = preset == "smoke"
    shared = {"preset": preset, **(runner.SMOKE_SIZES if smoke else {})}
    folder = out / "checkpoints"
    models = {task: str(folder / f"{task}-{preset}{files.SUFFIX}") for task in runner.PAPERS_TASKS}
    training = {f"train-{task}": shared | {"checkpoint": path} for task, path in models.items()}
    runner.execute_all(training, out, workers=0 if smoke else 1)
    _draw([name for name in WITH_FIGURES if name not in training], out, shared | models)
    runner.execute_all(dict.fromkeys(runner.ANALYSIS, shared | models), out)


def reproduce(out: files.Location, preset: str | None = None) -> None:
    """Make the five figures, run every notebook, and write the report.

    With a `preset`, new models are trained first and take the place of the shipped ones.

    >>> reproduce("results", "smoke")  # doctest: +SKIP
    """
    out = files.expand(out)
    with runner.alone_in(out), _marked_unfinished(out):
        if preset is None:
            _on_shipped_models(out)
        else:
            _on_new_models(out, preset)
        report.write(out, runner.NOTEBOOKS, stored=["language"])
    print(f"Wrote {out / 'paper.html'}, {out / 'claims.json'} and {out / 'figures'}")


def language(out: files.Location, prosqa: files.Location | None = None) -> None:
    """Run the `language` notebook on the shipped adapters, into OUT/language.

    >>> language("results")  # doctest: +SKIP
    """
    out = files.expand(out) / "language"
    with runner.alone_in(out):
        runner.execute_all({"language": {"prosqa": prosqa and str(prosqa)}}, out)
    print(f"Wrote {out / 'language.ipynb'} and {out / 'language.json'}")
