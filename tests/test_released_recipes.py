"""The batches are those of commit 682dfcc. If one changes, stored runs need a migration."""

import pytest

from helpers import files
from helpers.inputs.recipes import make_recipe
from helpers.storage import checkpoints, runs
from helpers.storage.sealed import digest
from helpers.studies.depth.recipe import LATER_STORED
from helpers.studies.language import pretrained
from helpers.studies.language import recipe as language

DIGESTS = {
    ("trees", "smoke"): "0269f898f023",
    ("trees", "quick"): "a0e4c036333c",
    ("trees", "full"): "f1e607560d0e",
    ("trees", "original"): "7e861137b044",
    ("scc", "smoke"): "6103934a0e9c",
    ("scc", "quick"): "a4715a772145",
    ("scc", "full"): "de0a7fcd708a",
    ("scc", "original"): "f9cf1a2d89b4",
}
IN_WORDS = {"smoke": "475f037f9201", "quick": "3e9a49971320", "full": "9b402916da3d"}


def batches_digest(recipe, encoder, *reach):
    """Of one step in each stage, with its rate."""
    digests, first = [], 0
    for stage in recipe.stages:
        step = first + stage.steps * 3 // 4
        first += stage.steps
        for group in recipe.batch(encoder, step, *reach):
            tensors = {
                n: getattr(group, n) for n in ("tokens", "position_ids", "answers", "weights")
            }
            about = [round(recipe.rate(step), 12), None, 1]
            digests.append(digest(tensors | {"visible": group.visible()}, about))
    return digest({}, digests)[:12]


@pytest.mark.parametrize("task, preset", DIGESTS)
def test_a_preset_draws_the_released_batches(task, preset):
    recipe = make_recipe(task, preset)
    assert batches_digest(recipe, recipe.config.encoder) == DIGESTS[task, preset]


@pytest.mark.language
def test_tuning_draws_the_released_batches():
    _, encoder = pretrained.fetch("openai-community/gpt2")
    encoder = encoder.formatted(pretrained.trained_format({}, encoder))
    for preset, released in IN_WORDS.items():
        assert batches_digest(make_recipe("language", preset), encoder, {"arms": 4}) == released


@pytest.mark.parametrize(
    "name, task",
    [("trees", "trees"), ("scc", "scc"), ("graphs", "graphs"), ("language-chains", "language")],
)
def test_a_released_file_is_a_whole_run_of_its_preset(name, task):
    info, recipe = (
        checkpoints.read_stored(files.checkpoint_path(name)).info,
        make_recipe(task, "quick" if task == "graphs" else "full"),
    )
    assert runs.differences(info, recipe) == [] and info["step"] == recipe.steps


def test_what_released_files_left_out_is_as_it_was():
    recipes = [
        *(make_recipe("language", p) for p in ("full", "prosqa")),
    ]
    left_out = [[r.stored()[name] for name in ("final_stages", *LATER_STORED)] for r in recipes]
    assert digest({}, left_out)[:12] == "14ab8cceb159"


def test_a_run_whose_last_stage_has_changed_is_another_run(monkeypatch):
    begun = {"recipe": make_recipe("language", "full").stored()}
    monkeypatch.setattr(language, "LAST_CHAINS", language.FinalStage({"deep": 0.5}))
    (difference,) = runs.differences(begun, make_recipe("language", "full"))
    assert difference.startswith("final_stages")
