"""The shipped adapter on the real GPT-2, which is downloaded. Run with `make test-language`."""

import peft
import pytest
import torch
from test_docs import run

import helpers
from helpers import files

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
    assert page["result"].effect[0].max() == pytest.approx(1, abs=1e-3)
