"""Finding and reading sweep grids."""

import pandas as pd
import pytest

from helpers import files
from helpers.running import grids

SHIPPED = files.ROOT / "data" / "sweeps"


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "maps parameters"),
        ("layer: [3]", "Did you mean 'layers'"),
        ("seed: []", "no values"),
        ("seed:\n- 1\n-", "an empty one"),
        ("seed: 1\nseed: 2", "twice"),
        ("seed: [1", "flow sequence"),
        ("seed: 0, 1", "seed is '0, 1'"),
        ("family: [[deep, twin]]", "plain list"),
        ("heads: [1, 3]", "multiple of heads"),
        ("notebook: claims", "Unknown notebook"),
        ("family: scc", "Unknown family"),
        (f"seed: {list(range(101))}\nsteps: {list(range(1, 101))}", "over 10000 runs"),
    ],
)
def test_a_faulty_grid_is_refused(tmp_path, text, message):
    (tmp_path / "grid.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        grids.read(tmp_path / "grid.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_folder_names_are_those_of_release_0_1(tmp_path, encoding):
    text = """{n: 250, evaluation_size: 1.0e2, width: 16, steps: 1e3, sinusoids: off, seed: 007,
        order: forward, nodes: 8, learning_rate: [1, 0.00001], layers: 2, heads: 2, grow: yes,
        family: deep, edges: 7, preset: smoke}"""
    (tmp_path / "grid.yaml").write_text(text, encoding, newline="\r\n")
    assert list(grids.read(tmp_path / "grid.yaml")) == [
        f"trees_smoke_edges=7_family=deep_grow=True_heads=2_layers=2_learning_rate={rate}_nodes=8"
        "_order=forward_seed=7_sinusoids=False_steps=1000_width=16_n=250_evaluation_size=100"
        for rate in ("1.0", "1e-05")
    ]


def test_no_break_spaces_are_spaces(tmp_path):
    (tmp_path / "grid.yaml").write_text("preset:\xa0smoke\nseed:\n\xa0-\xa01", "utf-8")
    assert list(grids.read(tmp_path / "grid.yaml")) == ["trees_smoke_seed=1"]


def test_the_shipped_grids_are_sound_and_the_stored_sweep_follows_its_grid():
    read = {path.stem: grids.read(path) for path in SHIPPED.iterdir()}
    stored = pd.read_csv(files.ROOT / "data" / "recurrence.csv").query("status == 'done'")
    assert list(stored["run"]) == list(read["recurrence"])


@pytest.mark.parametrize("null", ["~", "null", "NULL", "[~]"])
def test_null_keeps_the_default(tmp_path, null):
    keys = ("layers", "seed", "preset", "notebook", "n", "family", "grow")
    (tmp_path / "grid.yaml").write_text("".join(f"{key}: {null}\n" for key in keys))
    assert grids.read(tmp_path / "grid.yaml") == {"trees_quick_seed=0": grids.DEFAULTS}


def test_a_shipped_grid_never_stands_in_for_the_users_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("mine/depth.yaml", "size.yml", "seeds/notes.txt"):
        files.write(name, "seed: 1")
    assert grids.find("depth") == SHIPPED / "depth.yaml"
    assert grids.find("seeds") == SHIPPED / "seeds.yaml"  # a folder is no grid
    assert grids.find("~/mine/depth.yaml") == tmp_path / "mine" / "depth.yaml"
    for name, suggestion in (
        ("mine/depth", "Did you mean mine/depth.yaml"),
        ("size", "Did you mean size.yml"),
        ("yours/depth", "yours/depth.yaml"),
        ("./depth", "./depth.yaml"),
        ("dept", "depth, recurrence"),
    ):
        with pytest.raises(ValueError, match=suggestion):
            grids.find(name)
    monkeypatch.chdir(SHIPPED)
    assert grids.find("depth") == SHIPPED / "depth.yaml"
