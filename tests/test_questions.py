"""Tuning on questions of ProsQA's kind, and asking them, on a tiny random GPT-2."""

import re
import sys
from itertools import islice, pairwise
from random import Random

import networkx as nx
import peft
import pytest
import torch
import transformers
from tiny_models import make_model

import helpers
from helpers import files
from helpers.inputs.recipes import make_recipe
from helpers.speed.packing import stack
from helpers.studies.language import (
    frozen,
    lora,
    prosqa,
    question_graphs,
    questions,
    replies,
    words,
)
from helpers.training.recipe import Recipe
from scripts import score_prosqa

sys.path.append(str(files.ROOT / "notebooks"))
from question_tests import crossing, scoring

from helpers.studies.depth.recipe import CurriculumRecipe
from helpers.studies.language.recipe import LanguageRecipe

TEXT = replies.EXAMPLE
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def few_watched():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("helpers.studies.language.recipe.WATCHED_QUESTIONS", 1)
        yield


@pytest.fixture(scope="module")
def chains(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = make_model(folder / "gpt2", "gpt2", max_position_embeddings=1024)
    return helpers.train("language", "smoke", init=base, checkpoint=folder / "chains", steps=2)


@pytest.fixture(scope="module")
def tuned(chains):
    folder = chains.path.parent.with_name("prosqa")
    return helpers.train("language", "prosqa", init=str(chains.path), checkpoint=folder, steps=3)


def as_on_a_gpu(recipe, bf16):
    """A learner without the quick products."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lora.QuestionModel, "_quicken", lambda self: None)
        return recipe.learner(None, CPU, bf16)


@pytest.fixture
def exact(chains):
    return as_on_a_gpu(make_recipe("language", "prosqa", init=str(chains.path)), False)


def one_list(encoder, seed=0, nodes=16):
    question = questions.draw(Random(seed), nodes, "prosqa", question_graphs.anywhere)
    line = questions.line(Random(seed), encoder, question, 0.3, 1)
    return questions.AnyRightStep(**vars(stack(encoder, [line], len(line.edge_list), line.length)))


def slots(group):
    """The tokens that each prediction is made from, and those that count as right."""
    visible = group.visible()[0, 0]
    for column, answers, weights in zip(
        group.columns[0], group.answers[0], group.weights[0], strict=True
    ):
        yield group.tokens[0, visible[column]], answers[weights > 0]


def test_a_step_is_right_if_and_only_if_it_leads_to_a_candidate(tuned):
    encoder, checked = tuned.encoder, 0
    for seed in range(10):
        for tokens, right in slots(one_list(encoder, seed)):
            facts, asked = encoder.decode(tokens).split(" Is ")
            graph = nx.DiGraph(prosqa.RULE.findall(facts))
            at = re.fullmatch(r"\w+ a (\w+) or (\w+)\? Proof:(?: \w+,)* (\w+),", asked)
            if at and at[3] not in (at[1], at[2]):
                reach = {c: {c, *nx.descendants(graph, c)} for c in graph[at[3]]}
                leading = {f" {c}" for c in reach if reach[c] & {at[1], at[2]}}
                assert {encoder.vocab[token] for token in right} == leading
                checked += 1
    assert checked > 100


def test_a_lucky_start_is_the_share_of_the_persons_rules_that_begin_a_proof():
    for question in prosqa.sample(20):
        graph = nx.DiGraph(question.rules)
        proofs = nx.all_simple_paths(graph, question.person, question.problem.goal)
        share = len({proof[1] for proof in proofs}) / graph.out_degree(question.person)
        assert questions.lucky_start(question) == share


@torch.no_grad()
def test_queries_that_share_an_opening_get_the_logits_and_loss_of_separate_texts(exact):
    group = one_list(exact.encoder)
    assert len(group.openings.unique()) > 3
    ours, expected = exact.logits(group), 0
    torch.testing.assert_close(exact._one_by_one(group), ours, atol=1e-4, rtol=0)
    for slot, (tokens, right) in enumerate(slots(group)):
        alone = exact.model(tokens[None]).logits[0, -1]
        torch.testing.assert_close(ours[0, slot], alone, atol=1e-4, rtol=0)
        expected -= alone.softmax(0)[right].sum().log() * group.weights[0, slot].sum()
    torch.testing.assert_close(group.loss(ours), expected)


@pytest.mark.parametrize(("on_cpu", "bf16"), [(True, False), (True, True), (False, True)])
def test_the_quick_products_give_nearly_the_exact_loss_and_gradient(exact, on_cpu, bf16):
    recipe, group = exact.recipe, one_list(exact.encoder)
    quick = recipe.learner(None, CPU, bf16) if on_cpu else as_on_a_gpu(recipe, bf16)
    losses = [float(learner.backprop([group])) for learner in (exact, quick)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    for ours, theirs in zip(quick.weights, exact.weights, strict=True):
        assert torch.cosine_similarity(ours.grad.flatten(), theirs.grad.flatten(), 0) > 0.9


def test_only_rows_that_hardly_count_are_left_out_of_a_gradient():
    gradient = torch.ones(64, 4) * torch.tensor([1, 1e-3]).repeat(32)[:, None]
    kept = frozen.of_largest(lambda rows: 2 * rows, gradient)
    assert torch.equal(kept[::2], 2 * gradient[::2]) and not kept[1::2].any()


def test_lists_grow_to_full_size_and_chains_stay_in_the_mix(tuned):
    recipe = make_recipe("language", "prosqa")

    def texts(first):
        groups = (g for s in range(first, first + 8) for g in recipe.batch(tuned.encoder, s))
        return [tuned.encoder.decode(row) for group in groups for row in group.tokens]

    def most_nouns(texts):
        return max(len({*re.findall(r"\w+", text)} & {*words.nouns("prosqa")}) for text in texts)

    late = texts(recipe.stages[0].steps)
    assert most_nouns(texts(0)) < 10 < 20 < most_nouns(late)
    assert any("Goal:" in text for text in late)


@torch.no_grad()
def test_the_reply_is_what_peft_generates_from_the_adapters_folder(tuned):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tuned.path.parent).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned.path.parent)
    assert len(tokenizer(" wumpus scrompus").input_ids) == 2
    texts, encoder = [TEXT, prosqa.sample(1)[0].text], replies.to_full_stop(tuned.encoder)
    for text, reply in zip(texts, tuned.ask_all(texts), strict=True):
        prompt = tokenizer(f"{tuned.format.preamble} {text} Proof:", return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=replies.ROOM, do_sample=False)
        written = tokens[0, prompt.input_ids.shape[1] :].tolist()
        assert reply == replies.read(encoder, written, text)
        assert reply.asked == text and reply.fault  # the model is random
        assert reply == tuned.ask(text) and reply.proof


def test_the_text_that_tuning_teaches_is_read_back_as_the_proof_and_the_answer(tuned):
    encoder = replies.to_full_stop(tuned.encoder)
    for question in prosqa.sample(20):
        taught = questions.proof(Random(0), tuned.encoder, question, 1)
        prompt = encoder.prompt_tokens(question.facts) + list(taught.opening)
        assert prompt == replies.prompt(encoder, question.text).tokens
        reply = replies.read(encoder, taught.answer + encoder.tokens(" and more."), question.text)
        assert reply.answer == question.answer and question.is_proof(reply.proof)
        assert reply.fault is None
    assert replies.read(encoder, encoder.tokens(" Tom, impus."), TEXT) == ("", ["Tom", "impus."])


def test_spacing_and_the_planners_wording_do_not_change_the_reply(tuned):
    saved = "\ufeff " + TEXT.replace(". ", ".\r\n").replace(" a ", "\u00a0a  ") + "\n"
    reworded = tuned.worded(words.UNSEEN_WORDING, examples=tuned.sample("chains", 1))
    assert tuned.ask(saved) == reworded.ask(TEXT) == tuned.ask(TEXT)


def test_what_cannot_be_asked_is_refused(tuned, chains):
    for rules in (200, 10**6):
        with pytest.raises(ValueError, match="too long.* 976 tokens"):
            tuned.ask("Every impus is a gorpus. " * rules + TEXT)
    for text in ("", "Tom is a cat.", None, "Is Tom a cat or dog?"):
        with pytest.raises(ValueError, match="rules and then one question"):
            tuned.ask(text)
    with pytest.raises(ValueError, match='ends "True or false: Tom is a cat."'):
        tuned.ask("Tom is a cat. True or false: Tom is a cat.")
    with pytest.raises(ValueError, match="not tuned on such questions"):
        chains.ask(TEXT)


def test_a_run_resumes_exactly(chains, tuned, tmp_path, monkeypatch):
    def interrupted(recipe, encoder, step, reach):
        if step == 2:
            raise KeyboardInterrupt
        return CurriculumRecipe.batch(recipe, encoder, step, reach)

    settings = {"init": str(chains.path), "checkpoint": tmp_path, "steps": 3}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LanguageRecipe, "batch", interrupted)
        patch.setattr(Recipe, "log_interval", lambda self, step: 2)
        helpers.train("language", "prosqa", **settings)
    assert list(tmp_path.glob("*.state.*"))
    assert helpers.train("language", "prosqa", **settings).info["digest"] == tuned.info["digest"]


def test_an_adapter_with_the_nouns_trains_on_under_any_preset(tuned, tmp_path):
    for preset in ("prosqa", "smoke"):
        settings = {"init": str(tuned.path), "steps": 1, "learning_rate": 1e-9}
        again = helpers.train("language", preset, checkpoint=tmp_path / preset, **settings)
        torch.testing.assert_close(again.weights(), tuned.weights(), atol=1e-4, rtol=0)


def test_only_gpt2_in_our_english_is_tuned_on_questions(chains, tmp_path):
    other_format = {"init": str(chains.path), "format": helpers.Format()}
    no_questions = {"init": str(chains.path), "family": "chains"}
    for settings in ({"init": make_model(tmp_path / "llama", "llama")}, other_format, no_questions):
        with pytest.raises(ValueError, match="is for GPT-2"):
            helpers.train("language", "prosqa", checkpoint=tmp_path / "new", **settings)


def test_crossed_questions_differ_in_two_words_and_in_their_only_first_step(tuned):
    crossed = [pair for pairs in islice(crossing.crossed_questions(3), 3) for pair in pairs]
    for pair in crossed:
        assert sum(a != b for a, b in zip(*(q.text.split() for q in pair), strict=True)) == 2
        ends = pair[0].person, pair[0].problem.goal
        one, other = ({p[1] for p in nx.all_simple_paths(nx.DiGraph(q.rules), *ends)} for q in pair)
        assert len(one) == len(other) == 1 and one != other
    batch = crossing.line_up(tuned, crossed).clean
    for row, (question, _) in enumerate(crossed):
        for index, rule in enumerate(question.rules):
            text = tuned.encoder.decode(batch.tokens[row, batch.edge_index[row] == index])
            assert prosqa.RULE.fullmatch(text.strip()).groups() == rule


def test_a_rule_out_of_each_candidate_changes_nothing_else():
    plain = prosqa.sample(30)
    for old, new in zip(plain, scoring.with_rules_out(plain), strict=True):
        added = dict(set(new.rules) - set(old.rules))
        assert added.keys() == set(old.candidates)
        assert len(nx.DiGraph(new.rules)) == len(nx.DiGraph(old.rules)) + 2
        assert tuple(rule for rule in new.rules if rule[0] not in added) == old.rules
        assert prosqa.Question.parse(new.text).steps == old.steps


def test_plain_chains_go_on_past_the_answer_and_either_may_be_told_first():
    for name, chains in scoring.chain_sets(30).items():
        for question in chains:
            graph = nx.DiGraph(prosqa.Question.parse(question.text).rules)
            assert nx.is_branching(graph) and nx.is_branching(graph.reverse())
            assert graph.out_degree(question.problem.goal) == 1
            assert (question.problem.goal in words.nouns("unseen")) == ("unseen" in name)
            assert scoring.walk_proves(question, Random(0))
        breaks = {sum(a[1] != b[0] for a, b in pairwise(q.rules)) for q in chains}
        assert (breaks == {1}) == ("in order" in name)
        assert {q.rules[0][0] == q.person for q in chains} == {True, False}


def test_a_right_answer_counts_as_proved_only_with_its_proof(tuned, tmp_path, monkeypatch):
    asked = prosqa.sample(3)
    given = [
        replies.Reply(asked[0].answer, asked[0].problem.path, asked[0].text),
        replies.Reply(asked[1].answer, asked[1].problem.path[::2], asked[1].text),
        replies.Reply("", asked[2].problem.path, asked[2].text),
    ]
    monkeypatch.setattr(type(tuned), "ask_all", lambda self, texts: given)
    rows = scoring.score(tuned, asked)
    assert list(rows["answer right"]) == [True, True, False]
    assert list(rows["proved"]) == [True, False, False]

    prosqa.write(tmp_path / "three.json", asked)
    score_prosqa.main(str(tmp_path / "three.json"), str(tuned.path), tmp_path)
    stored = files.read_record(tmp_path / "prosqa.json")
    assert (stored["n"], stored["right"], stored["proved"]) == (3, 2, 1)
    assert stored["sha256"] == files.sha256(tuned.path)
    assert stored["file_sha256"] == files.sha256(tmp_path / "three.json")
