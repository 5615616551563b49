"""Tuning a language model, offline, on tiny random ones."""

import json
import re
import shutil
from pathlib import Path
from random import Random

import networkx as nx
import peft
import pytest
import torch
from tiny_models import OTHER, PROBLEM, make_model, plain
from transformers import AutoTokenizer

import helpers
from helpers.analysis.interventions import intervene
from helpers.inputs.recipes import make_recipe
from helpers.storage import checkpoints
from helpers.studies.depth.recipe import CurriculumRecipe
from helpers.studies.language import words
from helpers.studies.language.recipe import LanguageRecipe
from helpers.training.rows import EDGES

REACH = {"arms": 3}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models") / "gpt2", "gpt2")


@pytest.fixture(scope="module")
def tiny(gpt2):
    return helpers.load(gpt2, task="language")


def tune(init, checkpoint, **settings):
    return helpers.train("language", "smoke", init=init, checkpoint=checkpoint, **settings)


def test_training_never_meets_an_unseen_noun_or_wording_and_its_targets_are_right(tiny):
    recipe, unseen = make_recipe("language"), set(words.nouns("unseen"))
    assert not unseen & set(words.nouns("trained"))
    assert set(tiny.sample("chains", 1)[0].children) <= unseen
    nouns, decode = set(words.nouns("trained")), tiny.encoder.tokenizer.decode
    for group in (g for step in range(20) for g in recipe.batch(tiny.encoder, step, REACH)):
        for row, (tokens, segments) in enumerate(zip(group.tokens, group.segments, strict=True)):
            rules = decode(tokens[segments == EDGES])
            assert "must be" not in rules and not unseen & set(re.findall(r"\w+", rules))
            named = [word for word in re.findall(r"\w+", rules) if word in nouns]
            graph = nx.DiGraph(zip(named[::2], named[1::2], strict=True))
            own = (segments[group.columns[row]] == 1) & group.weights[row].any(-1)
            first = int(group.columns[row, 0])
            asked = decode(tokens[: first + 1][segments[: first + 1] > EDGES])
            goal, start = re.fullmatch(r" (\w+)\. Proof: (\w+),", asked).groups()
            written = torch.cat(
                [tokens[group.columns[row, own][1:]], group.answers[row, own][-1, :1]]
            )
            assert (group.answers[row, own] == written[:, None]).any(1).all()
            path = [start, *re.findall(r"\w+", decode(written).removesuffix("done"))]
            assert any(p[: len(path)] == path for p in nx.all_shortest_paths(graph, start, goal))


def test_the_review_starts_the_rate_again_and_adds_words_that_are_in_neither_list(tiny):
    recipe, unseen = make_recipe("language", "full", steps=100), set(words.nouns("unseen"))
    rates = [recipe.rate(step) for step in range(100)]
    assert rates[79] < rates[80] / 5 and rates[80:] == sorted(rates[80:], reverse=True)

    def new_words(steps):
        groups = (g for step in steps for g in recipe.batch(tiny.encoder, step, REACH))
        text = " ".join(tiny.encoder.tokenizer.decode(g.tokens[g.segments == 0]) for g in groups)
        return set(re.findall(r"(?:Every|Each) (\w+) is", text)) - set(words.nouns("trained"))

    assert not new_words(range(70, 80))
    assert new_words(range(80, 90))
    assert not unseen & set(words.made_up(Random(0), 200_000))


@pytest.mark.parametrize(
    ("kind", "settings", "packs"),
    [
        ("gpt2", {}, True),
        ("llama", {}, True),
        ("granite", {"logits_scaling": 8.0}, True),
        ("cohere", {"logit_scale": 1 / 16}, True),
        ("gemma2", {"final_logit_softcapping": 1.0, "sliding_window": 4096}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("mistral", {"sliding_window": 120}, False),  # longer than any early problem
        ("bloom", {}, False),  # it takes no position ids
    ],
)
def test_logits_and_loss_are_the_models_own_on_each_query_alone(tmp_path, kind, settings, packs):
    recipe = make_recipe("language", init=make_model(tmp_path, kind, **settings))
    learner, model = recipe.learner(None, torch.device("cpu"), False), plain(tmp_path)
    group = recipe.batch(learner.encoder, 0, REACH)[0]
    assert group.queries > len(group.tokens)
    assert (group.tokens.shape[1] <= learner.longest_packed) == packs
    with torch.no_grad():
        ours, total = learner.logits(group), 0
        for row, (tokens, segments) in enumerate(zip(group.tokens, group.segments, strict=True)):
            for query in segments[segments > EDGES].unique():
                slots = (segments[group.columns[row]] == query) & group.weights[row].any(-1)
                alone = tokens[(segments == EDGES) | (segments == query)]
                theirs = model(alone[None]).logits[0, -slots.sum() :]
                torch.testing.assert_close(ours[row, slots], theirs, atol=1e-4, rtol=0)
                for answers, weights in zip(
                    *(t[row, slots].T for t in (group.answers, group.weights)), strict=True
                ):
                    total += (
                        torch.nn.functional.cross_entropy(theirs, answers, reduction="none")
                        @ weights
                    )
    torch.testing.assert_close(learner.backprop([group]), total / group.weights.sum())
    assert any(weight.grad.any() for weight in learner.weights)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_run_resumes_exactly_and_leaves_an_adapter_that_peft_opens(kind, tmp_path, monkeypatch):
    folder = make_model(tmp_path / "base", kind)
    whole = tune(folder, tmp_path / "whole")

    def interrupted(recipe, encoder, step, reach):
        if step == 6:
            raise KeyboardInterrupt
        return CurriculumRecipe.batch(recipe, encoder, step, reach)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LanguageRecipe, "batch", interrupted)
        tune(folder, tmp_path / "cut")
    assert checkpoints.read_stored(next(tmp_path.glob("cut/*.state.*"))).info["step"] == 4
    assert tune(folder, tmp_path / "cut").info["digest"] == whole.info["digest"]

    batch = whole.encode_prompts(PROBLEM)
    with torch.no_grad():
        tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "whole").eval()
        theirs, before = (model(batch.tokens).logits[:, -1] for model in (tuned, plain(folder)))
    torch.testing.assert_close(intervene(whole, batch), theirs, atol=1e-4, rtol=0)
    assert (theirs - before).abs().max() > 1e-2


def test_an_adapter_on_a_local_model_opens_from_anywhere(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(gpt2).parent)
    tune("gpt2", tmp_path / "new", family="chains", steps=1)
    monkeypatch.chdir(tmp_path)
    planner = helpers.load("new")
    assert planner.is_as_stored and not planner.worded(examples=OTHER).is_as_stored


def test_an_adapter_keeps_the_format_that_it_was_tuned_in(gpt2, tmp_path):
    mine = helpers.Format(" {source} to {target};", " From {start} reach {goal}:", " then {node}")
    first = tune(gpt2, tmp_path / "first", format=mine, steps=1)
    assert first.format == tune(first.path, tmp_path / "second", steps=1).format == mine
    with pytest.raises(ValueError, match="other settings: format"):
        tune(gpt2, tmp_path / "first", steps=1)
    recipe = make_recipe("language", format=mine)
    for group in recipe.batch(first.encoder, 0):
        text = first.encoder.tokenizer.decode(group.tokens[0, : group.columns[0, 0] + 1])
        assert re.fullmatch(r"( \w+ to \w+;)+ From \w+ reach \w+: then", text)


def test_what_cannot_be_tuned_is_refused_with_the_remedy(gpt2, tmp_path):
    settings = peft.LoraConfig(fan_in_fan_out=True)
    peft.get_peft_model(plain(gpt2), settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="merge it into its model"):
        tune(tmp_path, tmp_path / "new")
    with pytest.raises(ValueError, match="context holds 400"):
        tune(gpt2, tmp_path / "new", nodes=64, grow=False)


def test_each_wording_has_one_encoder(gpt2):
    recipe, rng = make_recipe("language", init=gpt2), Random(0)
    encoder = helpers.load(gpt2, task="language").encoder
    assert len({recipe.worded(rng, encoder) for _ in range(200)}) == len(words.WORDINGS)


def test_an_adapter_whose_folder_was_edited_is_not_tuned_further(gpt2, tmp_path):
    first = tune(gpt2, tmp_path / "first", steps=1).path.parent
    scaled, retokenized = (shutil.copytree(first, tmp_path / name) for name in "ab")
    settings = json.loads((first / "adapter_config.json").read_text())
    (scaled / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": 1}))
    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    tokenizer.add_tokens([" wumpus"])
    tokenizer.save_pretrained(retokenized)
    for folder, edited in ((scaled, "adapter_config.json"), (retokenized, "tokenizer")):
        with pytest.raises(ValueError, match=f"{edited} in .* was edited"):
            tune(folder, tmp_path / "second", steps=1)
    assert tune(first, tmp_path / "second", steps=1).info["step"] == 1
