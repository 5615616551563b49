"""The shipped adapter on the real GPT-2, which is downloaded. Run with `make test-language`."""

import re

import peft
import pytest
import torch
import transformers
from test_docs import run

import helpers
from helpers import files
from helpers.studies.language import prosqa

pytestmark = pytest.mark.language


@pytest.fixture(scope="module")
def language():
    return helpers.load("language")


@torch.no_grad()
def test_its_proofs_are_those_that_peft_generates(language):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(files.ROOT / "checkpoints" / "language")
    tokenizer, problems = language.encoder.tokenizer, language.sample("chains", 2, nodes=7)
    for problem, proof in zip(problems, language.solve(problems), strict=True):
        text = language.format.text(problem)
        assert text.startswith(tokenizer.bos_token)
        prompt = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=14, do_sample=False)[0]
        assert f"Proof: {', '.join(proof)}, done" in tokenizer.decode(tokens)


def test_it_plans_four_rules_ahead(language):
    result = helpers.lookahead(language, 30, graphs="2 arms", orders="shuffled", distances=4)
    assert result.table["low"].item() > 0.7


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run("docs/language.md")
    assert page["proof"] == page["problem"].path
    assert page["reply"] == ("Tom is a pet.", ["Tom", "cat", "pet"])
    assert page["result"].effect[0].max() == pytest.approx(1, abs=1e-3)


def test_a_proof_stops_at_a_candidate_that_is_no_dead_end(language):
    rules = "Tom is a cat. Every cat is a pet. Every pet is a animal. Max is a hen."
    reply = language.ask(f"{rules} Is Tom a hen or pet?")
    assert reply == ("Tom is a pet.", ["Tom", "cat", "pet"]) and reply.fault is None


def test_it_proves_questions_of_prosqas_kind_as_peft_does(language):
    questions = prosqa.sample(16, seed="test")
    replies = language.ask_all(question.text for question in questions)
    assert sum(reply.fault is None for reply in replies) >= 12

    folder = files.ROOT / "checkpoints" / "language"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(f"{tokenizer.bos_token} {questions[0].text} Proof:", return_tensors="pt")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    text = tokenizer.decode(model.generate(**prompt, max_new_tokens=24, do_sample=False)[0])
    assert f"Proof: {', '.join(replies[0].proof)}, done: {replies[0].answer}" in text


def test_the_docs_find_the_name_that_gpt2_moves():
    page = (files.ROOT / "docs" / "channels.md").read_text(encoding="utf-8")
    namespace = {"helpers": helpers}
    exec(re.search(r"```py\n(.*?)```", page, re.S)[1], namespace)
    assert namespace["known"].filter(like="head 9.9", axis=0).max().idxmax() == " Mary"
