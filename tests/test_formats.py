"""Every tool knows a prompt only through its format."""

from dataclasses import asdict, replace

import pytest
import torch
from transformer_lens.patching import get_act_patch_resid_pre

import helpers
from helpers import Format, Problem
from helpers.analysis import measurements, pairs, patching
from helpers.analysis.interventions import activations
from helpers.inputs.formats import ENGLISH, stored_format
from helpers.inputs.prompts import parse
from helpers.models.batches import Batch
from helpers.models.encoders import NumberEncoder, count_nodes
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer

Q, OTHER = "0>1,1>2,2>3,0>4,4>5,5>6|3:0", "0>1,1>2,2>3,0>4,4>5,5>6|6:0"


@pytest.fixture(scope="module")
def wordy(trees):
    """The tree model, with a token more for each edge. It ignores those, so answers are known."""
    config = replace(trees.config, format=Format(":{source}>{target}", separator=","))
    weights = {name: weight.clone() for name, weight in trees.weights().items()}
    same = [p for p in range(config.positions) if p >= 60 or p % 4]
    weights["pos_embed.weight"] = torch.zeros(config.positions, 128)
    weights["pos_embed.weight"][same] = trees.weights()["pos_embed.weight"]
    planner = Planner(Transformer.holding(config, weights))
    inner = planner.model.original_model

    def hide_the_extra_tokens(module, args, options):
        hidden = (options["position_ids"] < 60) & (options["position_ids"] % 4 == 0)
        return args, options | {"attention_mask": options.get("attention_mask", 1) * ~hidden}

    inner.register_forward_pre_hook(hide_the_extra_tokens, with_kwargs=True)
    return planner


def test_masks_name_the_tokens_of_any_format(wordy):
    batch = wordy.encode(["0>3,3>5,0>2|5:0", Q])

    def text(mask):
        return "".join(label for label, on in zip(batch.labels(), mask[0], strict=True) if on)

    assert [text(batch.back(k)) for k in range(3)] == ["5", ":3>5,", ":0>3,"]
    assert (text(batch.part("target")), text(batch.query)) == (">3>5>2", "5:0>3>5")
    assert measurements.edge_steps(batch)[1, 4:8, :4].unique().tolist() == [1]


def test_every_measurement_gives_the_usual_formats_result(wordy, trees):
    problems = trees.sample("deep", 6, lengths=[5]) + trees.sample("twin", 2, nodes=9)
    backward = [helpers.Problem(p.edges[::-1], p.start, p.goal) for p in problems]
    assert wordy.solve(problems) == [problem.path for problem in problems]

    def by_role(planner):
        found = pairs.population(planner, pairs.change_edge, problems)
        return patching.sweep(planner, found, patching.roles(found))

    def among_edges(planner):
        batch = planner.encode(problems)
        above = measurements.edge_steps(batch)
        seen = activations(planner, batch, "pattern")
        return measurements.edge_attention(seen, batch.part("target"), above == 1, above == -1)

    for measure in (
        by_role,
        among_edges,
        lambda planner: measurements.start_attention(planner, planner.encode(problems)),
        lambda planner: pairs.pattern_distance(planner, problems, backward),
        lambda planner: helpers.patch(planner, Q, OTHER).effect[:, -3:],
    ):
        torch.testing.assert_close(measure(wordy), measure(trees), atol=5e-3, rtol=0)
    assert helpers.explore(wordy, Q).view.summary() == helpers.explore(trees, Q).view.summary()


def test_the_fast_path_takes_any_format(wordy):
    quick, slow = wordy.untrained(), wordy.untrained()
    slow.fast = False
    ours, expected = (
        helpers.patch(planner, Q, OTHER, min_gap=0).effect for planner in (quick, slow)
    )
    assert quick.is_plain and ours.shape == (6, 6 * 4 + 3)
    torch.testing.assert_close(ours, expected, atol=2e-2, rtol=0)


SMALL = Problem([(0, 3), (3, 5), (0, 2)], start=0, goal=5)
# Each format, and how it writes SMALL and its path: worked out by hand, a token at a time.
FORMATS = {
    "the paper's": (Format(), "0 >3 , 3 >5 , 0 >2 | 5 : 0 / >3 >5 ,"),
    "own separators": (
        Format("{source} - {target} ;", "# {goal} @ {start}", " {node}"),
        "0 - 3 ; 3 - 5 ; 0 - 2 ; # 5 @ 0 / 3 5 ;",
    ),
    "start first": (Format(query="|{start}:{goal}"), "0 >3 , 3 >5 , 0 >2 | 0 : 5 / >3 >5 ,"),
    "start twice": (
        Format("({target} {source})", "?{start} {goal}={start}", " {node}", preamble="<s>"),
        "<s> ( 3 0 ) ( 5 3 ) ( 2 0 ) ? 0 5 = 0 / 3 5 )",
    ),
    "an arrow of its own": (
        Format("{source} -> {target}", "from {start} to {goal} :", " -> {node}", end="stop"),
        "0 -> 3 , 3 -> 5 , 0 -> 2 from 0 to 5 : -> / 3 -> 5 stop",
    ),
}


@pytest.mark.parametrize("format, written", FORMATS.values(), ids=FORMATS)
def test_a_problem_is_written_and_read_back(format, written):
    encoder = NumberEncoder(format, 8, 7)
    prompt, answer = ([*map(encoder.vocab.index, text.split())] for text in written.split("/"))
    assert encoder.write(SMALL, [0]).tokens == prompt
    assert encoder.write(SMALL, SMALL.path).tokens + encoder.ending == prompt + answer
    assert encoder.list_tokens(SMALL.edges) + encoder.query_tokens(0, 5) == prompt
    assert encoder.step_tokens(3) + encoder.step_tokens(5, last=True) + encoder.ending == answer
    assert encoder.step_ids(SMALL)[3] == answer[0]
    assert encoder.read(SMALL, answer) == [0, 3, 5]
    assert encoder.read(SMALL, answer[:-1]) == [0, 3, 5, None]
    assert format.read_prompt(format.text(SMALL)) == SMALL
    assert format.read_prompt(written.replace("/", "")) == SMALL


def sharp_model(format):
    net = Transformer.random(Config("trees", 2, 2, 32, 8, 7, format), 0)
    with torch.no_grad():
        for weight in net.blocks.parameters():
            weight.mul_(4 if weight.ndim == 2 else 1)
        net.unembed.weight.mul_(20)
    return Planner(net)


@pytest.mark.filterwarnings("ignore:This model is no better")
@pytest.mark.parametrize("name", ["own separators", "start first", "an arrow of its own"])
@torch.no_grad()
def test_a_users_model_gets_every_tool_from_its_format(name, tmp_path):
    format, written = FORMATS[name]
    theirs = sharp_model(format)
    weights = dict(theirs.weights())
    for key in ("embed.weight", "unembed.weight", "unembed.bias"):
        weights[key] = weights[key].flip(0)
    helpers.load(weights, theirs.vocab[::-1], heads=2, format=format).save(tmp_path / "m")
    planner = helpers.load(tmp_path / "m")
    assert (planner.format, repr(planner)) == (format, repr(theirs))

    batch = planner.encode_prompts(format.text(SMALL))
    labels = batch.labels()
    assert labels == written.split("/")[0].split() and batch.answer == len(labels) - 1
    assert labels[batch.goal] == "5" and labels[batch.start] == "0"
    named = "".join(label for label, on in zip(labels, batch.back(1)[0], strict=True) if on)
    assert "".join(filter(str.isdigit, named)) == "35"

    pair = pairs.line_up(planner, [(SMALL, Problem(SMALL.edges, 0, 2))]).fixed()
    expected = get_act_patch_resid_pre(
        planner.model,
        pair.corrupted.tokens,
        planner.model.run_with_cache(pair.clean.tokens)[1],
        lambda logits: (pair.recovered(logits[:, -1]) / pair.gap)[0],
    )
    ours = helpers.patch(planner, SMALL, pair.corrupted.problems[0], min_gap=0).effect
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)

    found = pairs.population(planner, pairs.change_goal, "deep", 16)
    assert len(helpers.find_circuit(planner, found, steps=4).ranking)
    assert helpers.explore(planner, SMALL).view.problem == SMALL


def test_a_row_has_its_own_positions_beside_one_with_a_longer_query():
    planner = sharp_model(FORMATS["an arrow of its own"][0])
    arrived = Problem(SMALL.edges, start=3, goal=3)  # no arrow follows its start
    mixed, alone = planner.encode([arrived, SMALL]), planner.encode(arrived)
    assert torch.equal(mixed.position_ids[0, mixed.real[0]], alone.position_ids[0])


def test_a_query_with_the_start_first_is_never_read_as_the_papers():
    planner = sharp_model(FORMATS["start first"][0])
    assert planner.check("0>1|0:1").start == 0
    with pytest.raises(ValueError, match="written as in '0>3,3>5|0:5'"):
        planner.check("1->0|0:1")
    assert planner.check("b>a|b:a").start == "b"
    assert sharp_model(FORMATS["own separators"][0]).check("1>0|0:1").start == 1


def test_a_label_is_never_taken_for_an_article():
    arms = Problem([("A", "E"), ("E", "owl")], start="A", goal="owl")
    assert Format("{source} {target};", step=" {node}").text(arms, arms.path).count("An") == 0
    assert Format("{source} is a {target}.").text(arms).startswith("A is an E.E is an owl.")


def test_a_vocabulary_may_split_arrows_and_hold_other_tokens():
    vocab = ["<extra_0>", "<extra_90>", ">", "\n", ",", "|", ":", *map(str, range(6))]
    format = Format(separator="\n", end=",")
    encoder = NumberEncoder(format, count_nodes(vocab, format), 5, vocab)
    batch = Batch(encoder, [SMALL], [[0]])
    assert "".join(batch.labels()) == "0>3\n3>5\n0>2|5:0>" and batch.labels()[batch.start] == "0"
    assert (encoder.nodes, encoder.context) == (6, 5 * 4 + 3 + 5 * 2 + 1)


def test_a_batch_in_another_format_is_refused():
    usual, start_first = sharp_model(Format()), sharp_model(FORMATS["start first"][0])
    with pytest.raises(ValueError, match="Make it again"):
        activations(usual, start_first.encode(SMALL))


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"edge": "{source}>"}, "edge template .* {source} and {target}"),
        ({"edge": "{source}>{target"}, "edge template"),
        ({"query": "|{goal}:{begin}"}, "query template"),
        ({"step": ">"}, "step template"),
        ({"step": 3}, "plain text"),
        ({"step": "{node},", "end": ","}, "could not be told"),
        ({"step": "{node}"}, "ambiguous"),
        ({"edge": "{source}{target}"}, "ambiguous"),
        ({"edge": "{source}0{target}"}, "ambiguous"),
        ({"separator": ""}, "ambiguous"),
        ({"query": "{goal}:{start}"}, "ambiguous"),
        ({"query": "|{goal}{start}"}, "ambiguous"),
        ({"query": "|{goal}:{start}=", "step": "{node}"}, "ambiguous"),
        ({"preamble": "Graph 1"}, "ambiguous"),
        ({"end": "0"}, "ambiguous"),
        (
            {"edge": "{source} {target} ", "query": "{goal} {start}", "step": " {node}"},
            "edges cannot be told from the query",
        ),
        ({"edge": "{source:02d}>{target:02d}"}, "formats a label"),
        ({"query": "|{goal!r}:{start}"}, "formats a label"),
        ({"step": ">{node:>3}"}, "formats a label"),
        ({"step": ">{node.name}"}, "formats a label"),
    ],
)
def test_a_faulty_format_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        Format(**fields)


def test_a_vocabulary_that_cannot_spell_the_format_is_refused(trees):
    with pytest.raises(ValueError, match=r"lacks \['#'\]"):
        helpers.load(trees.weights(), trees.vocab, format=Format(query="#{goal}:{start}"))
    with pytest.raises(ValueError, match="Leave `format` out"):
        helpers.load("trees", format=Format(query="|{start}:{goal}"))


WORDED = {
    **{name: format for name, (format, _) in FORMATS.items()},
    "backwards": Format("{target}>{source}"),
    "left arrow": Format("{source}<{target}"),
    "lines": Format(separator="\n", end="."),
    "English": replace(ENGLISH, preamble="<|endoftext|>").with_examples([SMALL]),
    "plurals": replace(ENGLISH, edge=" All {source}s are {target}s."),
    "prefixes": Format("n{source}_n{target}", "|n{goal}:n{start}", "_n{node}", separator=","),
}


@pytest.mark.parametrize("format", WORDED.values(), ids=WORDED)
@pytest.mark.parametrize(
    "names", ["abcd", ["nut", "owl", "O'Hare", "bus"], ["東京", 7, "this", 12]]
)
def test_a_format_reads_its_own_text_in_words(format, names):
    a, b, c, d = names
    problem = Problem([(a, b), (b, c), (c, a), (c, d), (d, a)], start=a, goal=d)
    assert format.read_prompt(format.text(problem)) == problem
    assert format.read_prompt(format.text(problem, problem.path) + format.end) == problem


def test_a_planner_never_reads_its_own_text_as_the_papers():
    planner = sharp_model(WORDED["backwards"])
    typed = 'the shop > home, "Paris, Texas" > the shop | "Paris, Texas" : home'
    assert planner.check(typed).edges == (("home", "the shop"), ("the shop", "Paris, Texas"))
    for nearly in ("a->b,b->a|a:b", "a>b;b>c;c>a|a:b", "0>1,1>2,2>0,l>0|0:1"):
        with pytest.raises(ValueError, match="written as in '3>0,5>3"):
            planner.check(nearly)


@pytest.mark.parametrize(
    "typed", ["a->b,b->a|a:b", "a<->b|a:b", "a>b c, b c>d|d:a", "0>1 1>2|2:0", "\ufeffa>b;|b:a;"]
)
def test_the_papers_format_never_contradicts_its_parser(typed):
    assert Format().read_prompt(typed) in (None, parse(typed))


def test_a_start_that_comes_twice_must_agree():
    with pytest.raises(ValueError, match="own prompts are written as in"):
        sharp_model(FORMATS["start twice"][0]).check("(3 0)(5 3)?0 5=3")


@pytest.mark.parametrize(
    "fields, written",
    [
        ({"step": "{node}"}, "0 > 3 , 3 > 5 , 0 > 2 | 5 : 0 3 5"),
        ({"edge": "{source}{target}"}, "0 3 , 3 5 , 0 2 | 5 : 0 >3 >5"),
        ({"edge": "{source:02d}>{target:02d}"}, "0 >3 , 3 >5 , 0 >2 | 5 : 0 >3 >5"),
    ],
)
def test_a_stored_format_keeps_its_tokens_though_its_text_is_ambiguous(fields, written):
    stored = asdict(Format()) | fields
    format = stored_format(stored)
    assert asdict(format) == stored and replace(format) == format
    assert sharp_model(format).encode(SMALL).labels() == written.split()
    assert stored_format(asdict(ENGLISH)) == ENGLISH


def test_a_checkpoint_with_an_ambiguous_format_opens(tmp_path):
    saved = sharp_model(stored_format({"step": "{node}"}))
    saved.save(tmp_path / "m")
    opened = helpers.load(tmp_path / "m")
    assert opened.format == saved.format and opened.solve(SMALL) == saved.solve(SMALL)
