"""The `language` task, offline, on tiny models made here. test_gpt2.py has the real one."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from stubs import command
from tiny_models import END, OTHER, PROBLEM, TEXT, decisive, make_model, plain

import helpers
from helpers import files
from helpers.analysis import pairs
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.inputs.formats import ENGLISH
from helpers.studies.circuits import finder as circuits
from helpers.studies.depth import tracing


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """In a folder with the real model's name, so that it stands in for it from the one above."""
    return make_model(tmp_path_factory.mktemp("models") / "openai-community" / "gpt2", "gpt2")


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def folder(request, gpt2, tmp_path_factory):
    return gpt2 if request.param == "gpt2" else make_model(tmp_path_factory.mktemp("m"), "llama")


@pytest.fixture(scope="module")
def planner(folder, gpt2, tiny):
    return tiny if folder == gpt2 else helpers.load(folder, task="language")


@pytest.fixture(scope="module")
def tiny(gpt2):
    return helpers.load(gpt2, task="language")


def unpadded(batch, row):
    return batch.tokens[row, batch.real[row]][None]


def test_a_problem_reads_as_english_and_its_masks_name_the_words(tiny):
    batch = tiny.encode(PROBLEM)

    def text(mask):
        return "".join(label for label, on in zip(batch.labels(), mask[0], strict=True) if on)

    assert text(batch.real) == TEXT + " dog, fox,"
    assert [text(batch.back(k)) for k in (0, 1)] == [" fox", " Every dog is a fox."]
    assert text(batch.part("target")) == " dog owl hen fox"
    worded = tiny.worded("No {target} without a {source}!", examples=[OTHER])
    assert "Proof: cat, hen, owl, done\n No dog without a cat!" in worded.format.text(PROBLEM)


@torch.no_grad()
def test_logits_and_answers_are_those_of_hugging_face(planner, folder):
    problems, model = planner.sample("chains", 4), plain(folder)
    batch = planner.encode_prompts(problems)
    assert not batch.real.all()
    theirs = torch.cat([model(unpadded(batch, row)).logits[:, -1] for row in range(4)])
    torch.testing.assert_close(intervene(planner, batch), theirs, atol=1e-4, rtol=0)
    torch.testing.assert_close(planner.run(batch)[:, -1], theirs, atol=1e-4, rtol=0)
    for row, answer in enumerate(planner.reader(4).generate(batch, 5)):
        expected = model.generate(unpadded(batch, row), max_new_tokens=5, do_sample=False)[0, -5:]
        length = int(planner.encoder.goes_on(expected).cumprod(0).sum())
        assert length and answer[:length].tolist() == expected[:length].tolist()


def test_a_format_of_ones_own_gives_the_text_and_the_masks(gpt2):
    mine = helpers.Format("{source} -> {target}; ", "From {start} to {goal}:", " {node}", end=".")
    planner = helpers.load(gpt2, task="language", format=replace(mine, preamble=END))
    batch, decode = planner.encode(PROBLEM), planner.encoder.tokenizer.decode
    rules = "cat -> dog; hen -> owl; cat -> hen; dog -> fox; "
    assert decode(batch.tokens[0]) == f"{END}{rules}From cat to fox: dog fox"
    assert decode(batch.tokens[batch.back(0)]) == " fox"
    assert planner.worded(examples=OTHER).worded().format == planner.format


@pytest.mark.parametrize(
    ("written", "path"),
    [
        (" dog, fox, done, hen", ["cat", "dog", "fox"]),
        (" done", ["cat"]),
        (" dog, doge, done", ["cat", "dog", None]),
        (" dog, fox,", ["cat", "dog", "fox", None]),
        (" dog\n fox, done", ["cat", "dog", None]),
    ],
)
def test_a_proof_is_read_as_it_was_written(tiny, written, path):
    assert tiny.encoder.read(PROBLEM, tiny.encoder.tokenizer.encode(written)) == path


def test_labels_of_several_words_and_other_scripts_come_back_whole(tiny):
    problem = helpers.Problem([("New York", "東京"), ("東京", END)], "New York", END)
    tokens = tiny.encode(problem).tokens[0, tiny.encode(problem).start + 1 :].tolist()
    assert tiny.encoder.read(problem, tokens + tiny.encoder.ending) == problem.path
    labels = "".join(tiny.encode(problem).labels())
    assert "東" in labels and "京" in labels and "\ufffd" not in labels


@torch.no_grad()
def test_a_patch_is_that_of_a_plain_hook(planner, folder):
    result, model = helpers.patch(planner, PROBLEM, OTHER, min_gap=0), plain(folder)
    block = (getattr(model.base_model, "h", None) or model.base_model.layers)[1]
    clean, corrupted = (planner.encode_prompts(problem) for problem in (PROBLEM, OTHER))
    right, wrong = (clean.step_ids([node]) for node in ("dog", "hen"))

    def difference(batch, hook):
        with block.register_forward_pre_hook(hook):
            logits = model(batch.tokens).logits[0, -1]
        return float(logits[right] - logits[wrong])

    seen = []
    high, low = (difference(b, lambda _, x: seen.append(x[0])) for b in (clean, corrupted))
    for position in (clean.goal, clean.start):
        mixed = torch.where(clean.at(position)[..., None], *seen)
        patched = difference(corrupted, lambda _, x, mixed=mixed: (mixed, *x[1:]))
        expected = (patched - low) / (high - low)
        assert float(result.effect[1, position]) == pytest.approx(expected, abs=2e-3)
    edit = Edit(Site("resid_pre", 1, clean.at(clean.start)), clean)
    logits = intervene(planner, corrupted, [edit])[0]
    assert float(logits[right] - logits[wrong]) == pytest.approx(patched, abs=1e-3)


def test_the_benchmark_and_the_finder_take_it(planner):
    table = helpers.lookahead(planner, 3, graphs="2 arms", orders="shuffled", distances=2).table
    assert table[["accuracy", "n"]].values.tolist() == [[0, 3]]  # it is untrained
    planner = decisive(planner)
    found = pairs.population(planner, pairs.change_goal, "chains", 4, nodes=5)
    circuit = helpers.find_circuit(planner, found)
    assert circuit.solved.value < 0.5
    every = circuits.effect_alone(planner, found, circuit.ranking)
    assert every.value == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([(f"a{k}", f"a{k + 1}") for k in range(80)], "context holds 400"),
        ([("a0", "x, y"), ("a0", "a1")], "holds a comma"),
        ([("a0", "done"), ("a0", "a1")], "the word 'done'"),
    ],
)
def test_what_cannot_be_told_or_read_back_is_refused(tiny, edges, message):
    with pytest.raises(ValueError, match=message):
        tiny.solve(helpers.Problem(edges, "a0", "a1"))


def test_words_of_different_lengths_are_not_patched(tiny):
    edges = [("cat", "dog"), ("cat", "zqxjk")]
    with pytest.raises(ValueError, match="as many tokens"):
        helpers.patch(tiny, *(helpers.Problem(edges, "cat", goal) for goal in ("dog", "zqxjk")))


def test_steps_that_begin_alike_are_not_blamed_on_the_model(tiny):
    edges = [("cat", "hen dog"), ("cat", "hen fox")]
    with pytest.raises(ValueError, match="begin with the same token"):
        helpers.patch(tiny, *(helpers.Problem(edges, "cat", goal) for _, goal in edges))


def test_first_mistakes_name_their_remedy(tiny, gpt2, tmp_path):
    assert tiny.solve(TEXT) == tiny.solve(PROBLEM)
    with pytest.raises(ValueError, match="helpers.Problem"):
        tiny.solve("Cats are dogs, and dogs are foxes. Is a cat a fox?")
    with pytest.raises(FileNotFoundError, match="task='language'"):
        helpers.load("openai-community/gpt2")
    plain(gpt2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        helpers.load(tmp_path, task="language")


def test_it_is_scored_beyond_its_training_and_traced_like_the_small_models(tiny):
    table = helpers.lookahead(tiny, 1, graphs="2 arms", orders="shuffled", distances=[6, 8]).table
    assert list(table["distance"]) == [6, 8]
    assert tracing.trace_search(tiny, [PROBLEM, OTHER]).gap.shape == (2, 1)


def test_with_no_network_the_error_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match="'openai-community/gpt2'.*needs the network"):
        helpers.load("language")


def test_a_sweep_tunes_and_scores_it(gpt2, tmp_path, monkeypatch):
    (tmp_path / "g.yaml").write_text("notebook: train-language\npreset: smoke\nnodes: 7")
    monkeypatch.chdir(Path(gpt2).parents[1])
    assert command("sweep", str(tmp_path / "g.yaml"), "--out", str(tmp_path)) == 0
    (row,) = pd.read_csv(tmp_path / "results.csv").to_dict("records")
    assert (row["status"], row["nodes"], row["accuracy chains shuffled"]) == ("done", 7, 0)
    assert "layers" not in row and (tmp_path / "summary.png").exists()


def test_the_stored_results_are_those_of_the_shipped_adapters():
    notebook = (files.ROOT / "notebooks" / "language.ipynb").read_text(encoding="utf-8")
    adapters = [files.checkpoint_path(name) for name in ("language", files.SECOND_SEED)]
    assert all(files.sha256(path) in notebook and path.stat().st_size < 10e6 for path in adapters)
    test_score = files.read_record(files.ROOT / "data" / "prosqa.json")
    assert (
        test_score["sha256"] == files.sha256(adapters[0]) and test_score["file_sha256"] in notebook
    )


@pytest.mark.parametrize("end", [END, "\n", "\nDone"])
def test_an_ending_may_be_a_special_token_or_a_line_break(gpt2, end):
    encoder = helpers.load(gpt2, task="language", format=replace(ENGLISH, end=end)).encoder
    answer = encoder.tokenizer(f" hen, fox,{end}", add_special_tokens=False)["input_ids"]
    assert encoder.read(PROBLEM, answer) == ["cat", "hen", "fox"]
