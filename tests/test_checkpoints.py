"""Damaged files are refused, and those of the first release still open."""

import json
from random import Random

import pytest
import safetensors
import safetensors.torch
import torch

import helpers
from helpers import files
from helpers.storage import checkpoints, sealed


def test_damaged_foreign_and_newer_files_are_refused(tmp_path, trees):
    weights, path = safetensors.torch.load_file(trees.path), tmp_path / "m.safetensors"
    assert weights.keys() == trees.model.state_dict().keys()
    with safetensors.safe_open(trees.path, "pt") as file:
        metadata = file.metadata()
    for content, message in (
        (trees.path.read_bytes()[:-9], "truncated"),
        (safetensors.torch.save(weights), "not a planning-circuits checkpoint"),
        (safetensors.torch.save(weights, metadata | {"format_version": "2"}), "upgrade"),
        (safetensors.torch.save({}, metadata), "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            helpers.load(path)


def test_the_shipped_weights_are_the_released_ones_and_have_a_digest(trees, scc):
    found = [sealed.digest(planner.weights())[:16] for planner in (trees, scc)]
    assert found == ["5bcbac8468471b46", "142fa8da9e40bf9f"]
    shipped = map(files.checkpoint_path, files.SHIPPED)
    assert all("digest" in checkpoints.read_stored(path).info for path in shipped)


@pytest.fixture(scope="module")
def new(trees, tmp_path_factory):
    path = tmp_path_factory.mktemp("new") / "m"
    trees.untrained().save(path)
    return path


@pytest.mark.parametrize("seed", range(6))
def test_one_flipped_bit_is_noticed(trees, new, tmp_path, seed):
    content, rng = bytearray((trees.path if seed % 2 else new).read_bytes()), Random(seed)
    content[-rng.randint(1, 4_000_000)] ^= 1 << rng.randrange(8)
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        helpers.load(tmp_path / "m")


def test_a_flipped_bit_in_any_byte_of_a_states_metadata_is_noticed(tmp_path):
    path, rng = tmp_path / "m", Random(0)
    notes = {"step": 8, "recipe": {"seed": 0}, "log": [{"step": 8}], "commit": "unknown"}
    about = {"config": {"task": "language", "lora": {}}, "vocab": []}
    checkpoints.write(path, {}, about, notes, {"0.0.momentum": torch.ones(1)})
    content = path.read_bytes()
    assert checkpoints.read_stored(path).info["log"] == notes["log"]
    for place in range(8, content.rindex(b"}") + 1):
        flipped = content[place] ^ 1 << rng.randrange(8)
        path.write_bytes(content[:place] + bytes([flipped]) + content[place + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            checkpoints.read_stored(path)


def test_a_file_that_cannot_be_opened_gives_the_true_cause(tmp_path):
    """Permissions would not stop root, so this file is a link to itself."""
    (tmp_path / "m").symlink_to("m")
    with pytest.raises(OSError, match="symbolic links"):
        checkpoints.read_stored(tmp_path / "m")


def rewritten(planner, path, digest=False, weights=(), **config):
    tensors, metadata = sealed.read_safetensors(planner.path)
    if not digest:
        del metadata["digest"]
    metadata["config"] = json.dumps(json.loads(metadata["config"]) | config)
    safetensors.torch.save_file(tensors | dict(weights), path, metadata)
    return path


def test_a_file_without_a_digest_opens(trees, tmp_path):
    assert helpers.load(rewritten(trees, tmp_path / "m")).solve("0>1,0>2|2:0") == [[0, 2]]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"weights": {"ln_final.bias": torch.full([128], torch.nan)}}, "NaN"),
        ({"width": 4096, "layers": 64}, "shape of embed.weight"),
        ({"layers": 10**9}, "shapes"),
        ({"nodes": 10**9}, "shapes"),
        ({"edges": 10**12}, "shape of pos_embed"),
        ({"heads": 0}, "damaged"),
        ({"heads": 3}, "shape of blocks"),
        ({"heads": 2, "digest": True}, "digest"),
        ({"task": "mazes"}, "Unknown task"),
    ],
)
def test_faulty_contents_are_refused_before_anything_is_built(trees, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        helpers.load(rewritten(trees, tmp_path / "m", **change))


def test_a_file_from_before_the_seal_keeps_a_users_own_key(trees, tmp_path):
    tensors, metadata = sealed.read_safetensors(trees.path)
    metadata.pop(sealed.SEAL, None)
    safetensors.torch.save_file(tensors, tmp_path / "m", metadata | {"note": '"x"'})
    assert helpers.load(tmp_path / "m").info == trees.info | {"note": "x"}
