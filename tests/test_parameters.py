"""Notebook parameters, and the one declaration that they share with `train` and with grids."""

import inspect
from pathlib import Path

import jupytext
import nbformat
import papermill.cli
import pytest
from click.testing import CliRunner

import helpers
from helpers import files
from helpers.inputs.settings import Options, Settings
from helpers.running import parameters


def injected(task=None, **values):
    """The namespace after papermill has injected the values and the notebook has checked them."""
    cell = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    namespace = {"In": [cell, f"# Parameters\n{cell}", ""], "table": object(), **values}
    parameters.check(namespace, task)
    return [namespace[name] for name in values]


def test_the_keywords_of_train_are_the_declared_fields():
    signature = inspect.signature(helpers.train).parameters.values()
    keywords = {p.name: p.default for p in signature if p.kind is p.KEYWORD_ONLY}
    assert keywords == dict(Settings()) | dict(Options())


@pytest.mark.parametrize("name", ["train-trees", "train-scc", "train-graphs"])
def test_the_training_notebooks_offer_the_same_with_the_same_defaults(name):
    cells = jupytext.read(files.ROOT / "notebooks" / f"{name}.py").cells
    (cell,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    offered = {}
    exec(cell.source, {}, offered)
    shared = dict(Settings()) | dict(Options())
    shared.pop("format", None)
    if name == "train-graphs":  # its model is slower to score
        del offered["evaluation_size"], offered["sample_size"]
    assert shared.items() <= offered.items() <= (shared | dict(parameters.Study())).items()


def test_parameters_mean_what_they_say():
    values = {"grow": "false", "learning_rate": "1e-3", "steps": "1e3", "edges": "None", "out": 7}
    assert injected("trees", preset="smoke", **values) == ["smoke", False, 0.001, 1000, None, "7"]


@pytest.mark.parametrize(
    "name, value",
    [
        ("layers", 0),
        ("layers", "2.5"),
        ("seed", -1),
        ("seed", True),
        ("grow", "maybe"),
        ("heads", 3),
        ("learning_rate", "nan"),
        ("n", 7),
        ("n", "inf"),
        ("evaluation_size", 0),
        ("out", ""),
        ("overwrite", None),
    ],
)
def test_a_faulty_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        injected("trees", preset="smoke", **{name: value})


def test_a_setting_is_refused_for_a_shipped_model():
    with pytest.raises(ValueError, match="layers can only apply to a new model"):
        injected("trees", preset="shipped", layers=3)


@pytest.mark.parametrize("name", ["out", "table", "checkpoint", "trees", "scc"])
def test_a_tilde_is_the_home_folder_whether_injected_or_typed(name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert injected(**{name: "~/mine"}) == [f"{tmp_path}/mine"]
    typed = {name: Path("~/mine")}
    parameters.check(typed)
    assert typed == {name: tmp_path / "mine"}


def test_a_copy_may_declare_its_own_parameters_but_takes_no_other_notebooks():
    assert injected(mine="false", n="16") == ["false", 16]
    with pytest.raises(ValueError, match="Unknown parameter 'layers'"):
        parameters.check({"In": ["n = 8", "# Parameters\nlayers = 3\n", ""], "n": 8, "layers": 3})


def test_plain_papermill_may_inject_its_paths_but_not_a_misspelt_name(tmp_path, monkeypatch):
    cells = [
        nbformat.v4.new_code_cell("seed = 0", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(
            "from helpers.running import parameters\nparameters.check(globals())"
        ),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    monkeypatch.chdir(tmp_path)
    # papermill injects its paths first, so to be refused for `sed` is to have accepted them.
    arguments = "in.ipynb out.ipynb -k python3 -l python --inject-paths -p sed 3"
    done = CliRunner().invoke(papermill.cli.papermill, arguments)
    source = nbformat.read(tmp_path / "out.ipynb", 4).cells[2].source
    assert source.index("PAPERMILL_OUTPUT_PATH") < source.index("sed =")
    assert done.exit_code and "Unknown parameter 'sed'. Did you mean 'seed'?" in str(done.exception)


@pytest.mark.parametrize("name, value", [("n", 2), ("out", ""), ("snapshot_every", -1)])
def test_a_value_edited_by_hand_is_checked_too(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        parameters.check({"preset": "shipped", name: value}, "trees")


def test_a_name_that_a_later_cell_reused_is_left_alone():
    namespace = {"n": "16", "table": [1], "width": 2.5}
    parameters.check(namespace)
    assert namespace == {"n": 16, "table": [1], "width": 2.5}
