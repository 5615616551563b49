"""The `language` task, offline, on tiny models made here. test_gpt2.py has the real one."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random

import networkx as nx
import pandas as pd
import peft
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import helpers
from helpers import files
from helpers.analysis import circuits, depth, pairs
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.models import checkpoints
from helpers.running.bench.language import unpacked
from helpers.tasks import words
from helpers.training import tuning
from helpers.training.recipes import make_recipe

RULES = [("cat", "dog"), ("hen", "owl"), ("cat", "hen"), ("dog", "fox")]
PROBLEM, OTHER = helpers.Problem(RULES, "cat", "fox"), helpers.Problem(RULES, "cat", "owl")
TEXT = (
    " Every cat is a dog. Every hen is an owl. Every cat is a hen. Every dog is a fox."
    " Goal: fox. Proof: cat,"
)
END, REACH = "<|endoftext|>", {"arms": 3}


def make_model(folder, kind):
    trainer = ByteLevelBPETokenizer()
    nouns = " " + " ".join(words.nouns("trained")[::2] + words.nouns("unseen")[::2])
    corpus = [nouns, *[TEXT + " done", *(" " + w for w in words.WORDINGS)] * 50]
    trainer.train_from_iterator(corpus, 1200, 1, False, [END])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trainer._tokenizer, bos_token=END, eos_token=END
    )
    sizes = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    sizes |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 400, "initializer_range": 0.2}
    if kind == "llama":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 48}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """In a folder with the real model's name, so that it stands in for it from the one above."""
    return make_model(tmp_path_factory.mktemp("models") / "openai-community" / "gpt2", "gpt2")


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def folder(request, gpt2, tmp_path_factory):
    return gpt2 if request.param == "gpt2" else make_model(tmp_path_factory.mktemp("m"), "llama")


@pytest.fixture(scope="module")
def planner(folder):
    return helpers.load(folder, task="language")


@pytest.fixture(scope="module")
def tiny(gpt2):
    return helpers.load(gpt2, task="language")


def plain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return model.eval()


def unpadded(batch, row):
    return batch.tokens[row, batch.real[row]][None]


def test_a_problem_reads_as_english_and_its_masks_name_the_words(tiny):
    batch = tiny.encode(PROBLEM)

    def text(mask):
        return "".join(label for label, on in zip(batch.labels(), mask[0], strict=True) if on)

    assert text(batch.real) == END + TEXT + " dog, fox,"
    assert [text(batch.back(k)) for k in (0, 1)] == [" fox", " Every dog is a fox."]
    assert text(batch.part("target")) == " dog owl hen fox"
    worded = tiny.worded("No {target} without a {source}!", examples=[OTHER])
    assert "Proof: cat, hen, owl, done\n No dog without a cat!" in worded.encoder.text(PROBLEM, "c")


@torch.no_grad()
def test_logits_and_answers_are_those_of_hugging_face(planner, folder):
    problems, model = planner.sample("chains", 4), plain(folder)
    batch = planner.encode_prompts(problems)
    assert not batch.real.all()
    theirs = torch.cat([model(unpadded(batch, row)).logits[:, -1] for row in range(4)])
    torch.testing.assert_close(planner.last_logits(batch), theirs, atol=1e-4, rtol=0)
    torch.testing.assert_close(planner.run(batch)[:, -1], theirs, atol=1e-4, rtol=0)
    for row, answer in enumerate(planner.reader(4).generate(batch, 5)):
        expected = model.generate(unpadded(batch, row), max_new_tokens=5, do_sample=False)[0, -5:]
        length = int(planner.encoder.goes_on(expected).cumprod(0).sum())
        assert length and answer[:length].tolist() == expected[:length].tolist()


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
    result, model = helpers.patch(planner, PROBLEM, OTHER), plain(folder)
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
    found = pairs.population(planner, pairs.change_goal, "chains", 4, nodes=5)
    with pytest.warns(UserWarning, match="gets both problems right in only"):
        circuit = helpers.find_circuit(planner, found)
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
    with pytest.raises(ValueError, match="helpers.Problem"):
        tiny.solve(TEXT)
    with pytest.raises(FileNotFoundError, match="task='language'"):
        helpers.load("openai-community/gpt2")
    plain(gpt2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        helpers.load(tmp_path, task="language")


def test_it_is_scored_beyond_its_training_and_traced_like_the_small_models(tiny):
    table = helpers.lookahead(tiny, 1, graphs="2 arms", orders="shuffled", distances=[6, 8]).table
    assert list(table["distance"]) == [6, 8]
    assert depth.trace(tiny, depth.chains(tiny, 2, 2), [depth.QUERY]).gap.shape == (2, 1)


@torch.no_grad()
def test_anyones_peft_adapter_loads(gpt2, tmp_path):
    settings = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
    theirs = peft.get_peft_model(plain(gpt2), settings)
    theirs.save_pretrained(tmp_path)
    planner = helpers.load(tmp_path, task="language")
    batch = planner.encode_prompts(PROBLEM)
    expected = theirs(batch.tokens).logits[:, -1]
    torch.testing.assert_close(planner.last_logits(batch), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="merge it into its model"):
        helpers.train("language", "smoke", init=tmp_path, checkpoint=tmp_path / "new")


def test_an_adapter_on_a_local_model_opens_from_anywhere(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(gpt2).parent)
    helpers.train("language", "smoke", init="gpt2", family="chains", checkpoint=tmp_path / "new")
    monkeypatch.chdir(tmp_path)
    planner = helpers.load("new")
    assert planner.is_as_stored and not planner.worded(examples=OTHER).is_as_stored


def test_with_no_network_the_error_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match="'openai-community/gpt2'.*needs the network"):
        helpers.load("language")


def test_training_never_meets_an_unseen_noun_or_wording_and_its_targets_are_right(tiny):
    recipe, unseen = make_recipe("language"), set(words.nouns("unseen"))
    assert not unseen & set(words.nouns("trained"))
    assert set(tiny.sample("chains", 1)[0].children) <= unseen
    nouns, decode = set(words.nouns("trained")), tiny.encoder.tokenizer.decode
    for group in (g for step in range(20) for g in tuning.pack(tiny.encoder, recipe, step, REACH)):
        for row, (tokens, segments) in enumerate(zip(group.tokens, group.segments, strict=True)):
            rules = decode(tokens[segments == 0])
            assert "must be" not in rules and not unseen & set(re.findall(r"\w+", rules))
            named = [word for word in re.findall(r"\w+", rules) if word in nouns]
            graph = nx.DiGraph(zip(named[::2], named[1::2], strict=True))
            own = segments[group.places[:, 1]] == segments[segments > 0].min()
            own &= group.places[:, 0] == row
            first = int(group.places[own][0, 1])
            asked = decode(tokens[: first + 1][segments[: first + 1] > 0])
            goal, start = re.fullmatch(r" (\w+)\. Proof: (\w+),", asked).groups()
            path = [start, *re.findall(r"\w+", decode(group.answers[own]).removesuffix("done"))]
            assert any(p[: len(path)] == path for p in nx.all_shortest_paths(graph, start, goal))


def test_the_review_starts_the_rate_again_and_adds_words_that_are_in_neither_list(tiny):
    recipe, unseen = make_recipe("language", "full", steps=100), set(words.nouns("unseen"))
    rates = [recipe.rate(step) for step in range(100)]
    assert rates[79] < rates[80] / 5 and rates[80:] == sorted(rates[80:], reverse=True)

    def new_words(steps):
        groups = (g for step in steps for g in tuning.pack(tiny.encoder, recipe, step, REACH))
        text = " ".join(tiny.encoder.tokenizer.decode(g.tokens[g.segments == 0]) for g in groups)
        return set(re.findall(r"(?:Every|Each) (\w+) is", text)) - set(words.nouns("trained"))

    assert not new_words(range(70, 80))
    assert new_words(range(80, 90))
    assert not unseen & set(words.made_up(Random(0), 200_000))


@torch.no_grad()
def test_packed_queries_have_the_logits_of_each_alone(folder):
    recipe = replace(make_recipe("language"), init=folder)
    learner, model = tuning.Tuning(recipe, None, torch.device("cpu"), False), plain(folder)
    group = tuning.pack(learner.encoder, recipe, 0, REACH)[0]
    assert group.queries > len(group.tokens)
    for logits, (row, column) in zip(learner.logits(group), group.places, strict=True):
        tokens, segments = group.tokens[row, : column + 1], group.segments[row, : column + 1]
        alone = tokens[(segments == 0) | (segments == segments[-1])]
        torch.testing.assert_close(logits, model(alone[None]).logits[0, -1], atol=1e-4, rtol=0)
    ours = torch.nn.functional.cross_entropy(learner.logits(group), group.answers)
    torch.testing.assert_close(ours, model(**unpacked(group)).loss)  # the benchmark's peer


def test_a_run_resumes_exactly_and_leaves_an_adapter_that_peft_opens(folder, tmp_path, monkeypatch):
    whole = helpers.train("language", "smoke", init=folder, checkpoint=tmp_path / "whole")
    usual = tuning.pack

    def interrupted(encoder, recipe, step, reach):
        if step == 6:
            raise KeyboardInterrupt
        return usual(encoder, recipe, step, reach)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuning, "pack", interrupted)
        helpers.train("language", "smoke", init=folder, checkpoint=tmp_path / "cut")
    assert checkpoints.read_stored(next(tmp_path.glob("cut/*.state.*"))).info["step"] == 4
    resumed = helpers.train("language", "smoke", init=folder, checkpoint=tmp_path / "cut")
    assert resumed.info["digest"] == whole.info["digest"]

    batch = whole.encode_prompts(PROBLEM)
    with torch.no_grad():
        tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "whole").eval()
        theirs, before = (model(batch.tokens).logits[:, -1] for model in (tuned, plain(folder)))
    torch.testing.assert_close(whole.last_logits(batch), theirs, atol=1e-4, rtol=0)
    assert (theirs - before).abs().max() > 1e-2


def test_a_sweep_tunes_and_scores_it(gpt2, tmp_path):
    (tmp_path / "g.yaml").write_text("notebook: train-language\npreset: smoke\nnodes: 7")
    command = Path(sys.executable).with_name("planning-circuits")
    arguments = [command, "sweep", tmp_path / "g.yaml", "--out", tmp_path]
    done = subprocess.run(arguments, cwd=Path(gpt2).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = pd.read_csv(tmp_path / "results.csv").to_dict("records")
    assert (row["status"], row["nodes"], row["accuracy chains shuffled"]) == ("done", 7, 0)
    assert "layers" not in row and (tmp_path / "summary.png").exists()


def test_the_stored_results_are_those_of_the_shipped_adapters():
    notebook = (files.ROOT / "notebooks" / "language.ipynb").read_text(encoding="utf-8")
    adapters = list(files.ROOT.glob(f"checkpoints/*/{files.ADAPTER}"))
    assert len(adapters) == 2
    assert all(files.sha256(path) in notebook and path.stat().st_size < 10e6 for path in adapters)
    stored = files.read_record(files.ROOT / "data" / "language.json")
    assert stored["sha256"] == files.sha256(files.checkpoint_path("language"))
    assert stored["sha256"] in (files.ROOT / "notebooks" / "depth.ipynb").read_text("utf-8")
