"""`make notebooks`, `make colab` and `make pins`."""

import os
import shutil

import jupytext
import jupytext.cli
import nbformat
import pytest
from packaging.requirements import Requirement
from stubs import Checkout

from helpers import files
from helpers.running import notebooks, reproduction
from scripts import check_core, link_to_colab, pin_versions, rebuild_notebooks


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    return Checkout(tmp_path, monkeypatch)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Of the real notebooks."""
    shutil.copytree(files.ROOT / "notebooks", tmp_path / "notebooks")
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(files.ROOT / name, tmp_path)
    monkeypatch.setattr(files, "ROOT", tmp_path)
    return tmp_path


def sources(path):
    return [cell.source for cell in jupytext.read(path).cells]


def last_outputs(name):
    return nbformat.read(notebooks.pair(name)[1], 4).cells[-1].outputs


def test_only_those_named_are_rebuilt_and_an_edit_made_meanwhile_is_kept(checkout):
    checkout.notebook("circuits", "# %%\nprint(6 * 7)")
    notebooks.pair("circuits")[1].unlink()  # as for a new notebook
    edit = "pathlib.Path('notebooks/shortcuts.py').open('a').write('# a new thought')"
    checkout.notebook("shortcuts", f"# %%\n{edit}\n")
    untouched = notebooks.pair("claims")[1].read_bytes()
    with pytest.raises(ValueError, match='make notebooks NAMES="shortcuts"'):
        rebuild_notebooks.rebuild("circuits", "shortcuts")
    assert last_outputs("circuits")[0].text == "42\n" and not last_outputs("shortcuts")
    assert sources(notebooks.pair("circuits")[0]) == sources(notebooks.pair("circuits")[1])
    assert notebooks.pair("shortcuts")[0].read_text().endswith("# a new thought")
    assert notebooks.pair("claims")[1].read_bytes() == untouched

    with notebooks.pair("circuits")[0].open("a") as script:
        script.write("\n# %%\n1 / 0")
    with pytest.raises(notebooks.NotebookError, match="ZeroDivisionError"):
        rebuild_notebooks.rebuild("circuits")
    assert last_outputs("circuits")[0].text == "42\n"  # a failure keeps the old outputs


def test_an_edit_to_an_ipynb_is_kept_and_reaches_its_script(copy):
    script, stored = notebooks.pair("train-trees")
    notebook = nbformat.read(stored, 4)
    before = sources(stored)
    notebook.cells.append(nbformat.v4.new_code_cell("mine = 1"))
    nbformat.write(notebook, stored)
    with pytest.raises(ValueError, match="jupytext --sync"):
        rebuild_notebooks.rebuild()
    assert jupytext.cli.jupytext(["--sync", str(stored)]) == 0
    assert sources(script) == [*before, "mine = 1"]


def test_with_no_names_the_report_is_rebuilt_too(checkout, monkeypatch):
    monkeypatch.setattr(notebooks, "EVERY", ("claims", "train-graphs", "language"))
    monkeypatch.setattr(reproduction, "IN_TURN", ("claims",))
    for name in notebooks.EVERY:
        checkout.notebook(name, "# %%\nprint(1)")
    rebuild_notebooks.rebuild()
    assert [bool(last_outputs(name)) for name in notebooks.EVERY] == [True, True, False]
    assert (checkout.root / "results" / "paper.html").exists()


def test_make_colab_writes_the_url_everywhere_and_changes_nothing_else(copy):
    script, _ = notebooks.pair("claims")
    script.write_text(script.read_text() + "\n# %%\nnot_yet_run = 1")
    twins = [path for name in notebooks.EVERY for path in notebooks.pair(name) if path.exists()]
    before = {path: (path.read_text(), os.path.getmtime(path)) for path in twins}
    url = "https://github.com/OWNER/NAME.git"
    link_to_colab.link("https://github.com/FIRST/TRY")
    link_to_colab.link(url)
    link_to_colab.link()
    readme = (copy / "README.md").read_text()
    assert readme.count("/github/OWNER/NAME/blob/main/notebooks/claims.ipynb") == 1
    assert "FIRST" not in readme
    for path, (text, time) in before.items():
        needs_ours = path.stem != "from-scratch"
        assert (f'REPOSITORY = "{url}"' in sources(path)[0]) == needs_ours
        assert path.read_text().replace(url, "") == text
        assert os.path.getmtime(path) == pytest.approx(time, abs=1e-3)


def test_make_pins_leaves_the_pins_alone_when_they_are_what_is_installed():
    pins = (files.ROOT / "constraints.txt").read_text(encoding="utf-8")
    every = [Requirement(line) for line in pins.splitlines()[1:]]
    here = [pin for pin in every if not pin.marker or pin.marker.evaluate()]
    assert sorted(pin.name for pin in here) == sorted({pin.name for pin in every})
    frozen = "\n".join(f"{pin.name}{pin.specifier}" for pin in here)
    assert pin_versions.repinned(pins, frozen) == pins


@pytest.mark.parametrize(
    "line, message",
    [
        ("if isinstance(planner, Other):", "kind of model"),
        ('if task == "language":', "kind of model"),
        ("if recipe.looped:", "kind of model"),
        ("\n" * check_core.BUDGET + "x = 1", "over its budget"),
    ],
)
def test_the_check_of_the_core_can_fail(tmp_path, line, message):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "new.py").write_text(line)
    (fault,) = check_core.faults(tmp_path)
    assert message in fault
