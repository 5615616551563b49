"""`planner.model` on text, on padded rows, and from the middle of a run."""

import pytest
import torch
from tiny_models import TEXT, make_model, plain

import helpers
from helpers.analysis import evaluation, pairs
from helpers.interop.model import Model
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer, causal

SHORT, LONG = "0>1|1:0", "0>3,3>5,0>2,5>1|1:0"
CLOSE = {"atol": 1e-3, "rtol": 0}
GREEDY = {"do_sample": False, "verbose": False}


@pytest.fixture(scope="module", params=["trees", "handbuilt", "graphs"])
def small(request):
    sizes = {"nodes": 6, "edges": 6, "loops": 3} if request.param == "graphs" else {}
    return helpers.load(request.param, **sizes)


def own_task(vocab):
    """As `helpers.fit` gives it, and the network inside."""
    net = Transformer.random(Config("own", 2, 2, 16, 0, 0, context=12, tokens=len(vocab)), 0)
    return Model(net, {"vocab": vocab}), net


@torch.no_grad()
def test_text_gives_the_tokens_and_logits_of_a_batch(small):
    model, batch = small.model, small.encode_prompts([SHORT, LONG])
    assert model.to_str_tokens(SHORT) == ["0", ">1", "|", "1", ":", "0"]
    assert torch.equal(model.to_tokens([SHORT, LONG]), batch.tokens)
    expected = small.run(batch)[:, -1]
    torch.testing.assert_close(model([SHORT, LONG])[:, -1], expected, **CLOSE)
    torch.testing.assert_close(model.run_with_cache(f" {SHORT}\n")[0][0, -1], expected[0], **CLOSE)
    on_the_right = model([SHORT, LONG], padding_side="right")
    torch.testing.assert_close(on_the_right[0, 5], expected[0], **CLOSE)
    assert small.is_plain


def test_generation_stops_at_the_paths_ending(small):
    model, expected = small.model, [f"{SHORT}>1,", f"{LONG}>3>5>1,"]
    assert model.generate(LONG, **GREEDY) == expected[1]
    assert model.generate([SHORT, LONG], **GREEDY) == expected
    inputs = model.tokenizer([SHORT, LONG], padding=True, padding_side="right", return_tensors="pt")
    tokens = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **GREEDY)
    assert model.to_string(tokens[0, inputs["input_ids"].shape[1] :][:2]) == ">1,"
    assert small.is_plain


def test_text_that_the_model_cannot_read_is_refused(trees):
    for text, message in (
        ("0>35|35:0", "no token for '>'"),
        ("a>1|1:a", "no token for 'a'"),
        ("", "empty"),
        ("0>1," * 15 + SHORT, "Too many edges"),
        (SHORT + ">1" * 64, "exceeds n_ctx"),
    ):
        with pytest.raises(ValueError, match=message):
            trees.model(text)


@torch.no_grad()
def test_text_in_a_format_with_spaces():
    arrows = helpers.Format("{source}-{target};", "#{start}>{goal}=", " {node}")
    planner = Planner(Transformer.random(Config("trees", 1, 1, 16, 13, 12, arrows), 0))
    problem = helpers.Problem([(0, 1), (1, 2)], 0, 2)
    batch, text = planner.encode(problem), arrows.text(problem, problem.path)
    torch.testing.assert_close(planner.model(text), planner.run(batch), **CLOSE)
    assert torch.equal(planner.model.to_tokens(planner.model.to_string(batch.tokens)), batch.tokens)


@pytest.mark.parametrize(
    "vocab, short, long",
    [(list("12+ ="), "1 =", "12+21="), (["cat", "cats", "sat"], "cat", "cat cats sat")],
)
@torch.no_grad()
def test_text_of_a_task_of_your_own(vocab, short, long):
    trained, net = own_task(vocab)
    pieces = list(short) if " " in vocab else short.split()
    tokens = torch.tensor([[vocab.index(piece) for piece in pieces]])
    positions = torch.arange(len(pieces))[None]
    expected, model = net(tokens, positions, causal(positions >= 0))[0], trained.model
    assert model.to_str_tokens(short) == pieces
    torch.testing.assert_close(model([short, long])[0, : len(pieces)], expected)
    on_the_left = model([short, long], padding_side="left")
    torch.testing.assert_close(on_the_left[0, -len(pieces) :], expected)
    alone = [model.generate(text, 3, **GREEDY) for text in (short, long)]
    assert model.generate([short, long], 3, **GREEDY) == alone and alone[1].startswith(long)


@torch.no_grad()
def test_a_padded_run_resumes_from_its_stream(small):
    model, batch = small.model, small.encode_prompts([SHORT, LONG])
    whole, cache = small.run_with_cache(batch)
    streams = [(layer, model(batch.tokens, stop_at_layer=layer)) for layer in (0, 2, -1)]
    model(batch.tokens.flip(0))  # the same shape, with other padding
    for layer, stream in (*streams, (2, cache["resid_pre", 2].clone())):
        resumed = model(stream, start_at_layer=layer)
        torch.testing.assert_close(resumed[batch.real], whole[batch.real], **CLOSE)
    alone = model(streams[1][1][0], start_at_layer=2)
    torch.testing.assert_close(alone[0, -1], whole[0, -1], **CLOSE)
    unpadded = model(model(LONG, stop_at_layer=2), start_at_layer=2)
    torch.testing.assert_close(unpadded[0], whole[1], **CLOSE)
    assert small.is_plain


@torch.no_grad()
def test_a_stream_whose_padding_was_edited_needs_its_mask(trees):
    batch, push = trees.encode_prompts([SHORT, LONG]), torch.linspace(-1, 1, 128)
    expected = trees.run(batch, [("blocks.2.hook_resid_pre", lambda x, hook: x + push)])
    stream = trees.model(batch.tokens, stop_at_layer=2) + push
    partly = trees.model(batch.tokens, stop_at_layer=2)
    partly[0, 3] += push
    trees.model(SHORT)
    for edited in (stream, partly):
        with pytest.raises(ValueError, match="attention_mask"):
            trees.model(edited, start_at_layer=2)
    resumed = trees.model(stream, start_at_layer=2, attention_mask=batch.readable.long())
    torch.testing.assert_close(resumed[:, -1], expected[:, -1], **CLOSE)


@torch.no_grad()
def test_a_language_models_short_row_is_as_it_is_alone(tmp_path):
    folder = make_model(tmp_path, "gpt2")
    model, texts = helpers.load(folder, task="language").model, [TEXT[:20], TEXT]
    expected = plain(folder)(model.to_tokens(texts[0])).logits[0, -1]
    tokens = model.to_tokens(texts, padding_side="left")
    mask = torch.ones_like(tokens)
    mask[0, : -model.to_tokens(texts[0]).shape[1]] = 0
    for logits in (
        model(texts, padding_side="left"),
        model.run_with_cache(texts, padding_side="left")[0],
        model(tokens, padding_side="left"),
        model(tokens, attention_mask=mask),
        model.generate(texts, 1, output_logits=True, **GREEDY).logits[0][:, None],
    ):
        torch.testing.assert_close(logits[0, -1], expected, **CLOSE)
    assert model.generate(texts, 4, **GREEDY)[0] == model.generate(texts[0], 4, **GREEDY)
    with pytest.raises(ValueError, match="attention_mask"):
        model(model(texts, padding_side="left", stop_at_layer=1), start_at_layer=1)


def test_a_member_of_another_kind_of_planner_says_where_it_is(trees):
    for name, remedy in (("ask", "language"), ("worded", "language"), ("loops", "graphs")):
        assert not hasattr(trees, name)
        with pytest.raises(AttributeError, match=rf"no `{name}`.*helpers.load\('{remedy}'\)"):
            getattr(trees, name)
    with pytest.raises(AttributeError, match="has no attribute 'slove'"):
        trees.slove(SHORT)


def test_the_graph_tools_say_that_they_need_a_planner(trees):
    trained, _ = own_task(list("abc"))
    found = pairs.population(trees, pairs.change_goal, "twin", 2)
    assert not hasattr(trained, "solve")
    for tool in (
        lambda: trained.solve(SHORT),
        lambda: helpers.patch(trained, LONG, LONG),
        lambda: helpers.patch_heads(trained, found),
        lambda: helpers.explore(trained),
        lambda: helpers.lookahead(trained),
        lambda: helpers.explore(trained, SHORT),
        lambda: helpers.find_circuit(trained),
        lambda: helpers.find_circuit(trained, found),
        lambda: pairs.population(trained, pairs.change_goal, "twin", 2),
        lambda: evaluation.evaluate(trained, 2),
    ):
        with pytest.raises(AttributeError, match="needs a planner"):
            tool()
