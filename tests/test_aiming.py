"""Edits during `solve`, and the edits that give a model a new goal."""

from random import Random

import networkx as nx
import pytest
import torch

import helpers
from helpers import Problem
from helpers.analysis.interventions import Edit, Site, intervene, switch_off

PROMPT = "0>1,1>2,2>3,0>4,4>5,0>6|3:0"


@pytest.fixture(scope="module")
def built():
    return helpers.load("handbuilt")


@pytest.fixture(scope="module")
def found(built):
    return helpers.channels(built)


@pytest.fixture(scope="module")
def mixed(scc):
    """More than one chunk, of several sizes, which finish at different steps."""
    problems = [p for nodes in (16, 5, 9) for p in scc.sample("scc", 20, nodes=nodes)]
    Random(0).shuffle(problems)
    return problems


def greedy(planner, problem, name, change):
    """One problem on bare tokens in TransformerLens. `change` is given the start's position."""
    tokens = planner.encode_prompts(problem).tokens
    start, path = tokens.shape[1] - 1, [problem.start]
    for _ in range(planner.config.nodes):
        hooks = [(name, lambda x, hook: change(x.clone(), start))]
        token = planner.model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1:].argmax(-1)
        if not (word := planner.vocab[token]).startswith(">"):
            return path if word == "," else [*path, None]
        path.append(int(word[1:]))
        tokens = torch.cat([tokens, token], 1)
    return [*path, None]


@pytest.mark.parametrize(
    ("encode", "mask", "span"),
    [
        ("encode_prompts", lambda batch: batch.path, None),
        ("encode", lambda batch: batch.path, None),
        ("encode", lambda batch: batch.at(batch.start), 1),
    ],
)
def test_each_row_gets_its_own_vector_where_its_mask_says(scc, mixed, encode, mask, span):
    vectors = torch.randn(len(mixed), 128, generator=torch.Generator().manual_seed(0)) * 3
    site = Site("attn_out", 0, mask(getattr(scc, encode)(mixed)))
    answers = scc.solve(mixed, edits=Edit(site, vectors, add=True))
    changed = [row for row, plain in enumerate(scc.solve(mixed)) if plain != answers[row]]
    assert changed[-1] >= 48  # in the second chunk
    for row in (*changed[:2], *changed[-2:]):

        def add(stream, start, row=row):
            stream[:, start : span and start + span] += vectors[row]
            return stream

        assert answers[row] == greedy(scc, mixed[row], site.hook, add)


def test_edits_and_hooks_work_together_on_either_path(scc, mixed, monkeypatch):
    batch, off = scc.encode_prompts(mixed), Site("z", 3)
    knockout = Edit(Site("pattern", 1, batch.path[:, :, None] & batch.back(1)[:, None]), "zero")
    hooks = switch_off(scc, [off])
    slow = scc.solve(mixed, [(n, lambda x, hook, f=f: f(x)) for n, f in hooks], edits=knockout)
    assert slow not in (scc.solve(mixed, hooks), scc.solve(mixed, edits=knockout))
    monkeypatch.setattr("helpers.interop.reference.Reference.generate", None)
    assert scc.solve(mixed, hooks, edits=knockout) == slow
    assert scc.solve(mixed, edits=[knockout, Edit(off, "zero")]) == slow


def test_patching_the_goals_token_gives_the_donors_path(trees):
    batch, donor = trees.encode(PROMPT), trees.encode(PROMPT.replace("|3", "|5"))
    patch = Edit(Site("resid_pre", 0, batch.part("goal")), donor)
    assert trees.solve(PROMPT, edits=patch) == [[0, 4, 5]]


def test_edits_that_mean_nothing_on_a_growing_path_are_refused(trees):
    batch, other = trees.encode(PROMPT), trees.encode([PROMPT] * 2)
    by_step = torch.arange(len(batch.index)).float()[None, :, None]
    refused = {
        "mask tells one step": Edit(Site("attn_out", 0, batch.at(batch.last)), "zero"),
        "value tells one step": Edit(Site("attn_out", 0), by_step),
        "yet to be chosen": Edit(Site("attn_out", 0, batch.path), "mean"),
        "does not line up": Edit(Site("attn_out", 0, other.path), "zero"),
        "no direct path": Edit(Site("z", 0), "zero", into=Site("q", 1)),
        "pattern grows": Edit(Site("pattern", 0), batch),
        "go in `hooks`": [("blocks.0.hook_attn_out", print)],
    }
    for message, edit in refused.items():
        with pytest.raises(ValueError, match=message):
            trees.solve(PROMPT, edits=edit)
    with pytest.raises(ValueError, match="edits=..."):
        trees.solve(PROMPT, [Edit(Site("z", 0), "zero")])


def test_the_trained_tree_model_takes_the_shortest_path_to_its_new_goal(trees):
    rng, channels = Random(0), helpers.channels(trees)
    problems = [p for nodes in (16, 7) for p in trees.sample("deep", 50, nodes=nodes)]
    goals = [rng.choice([n for n in p.children if n != p.goal]) for p in problems]
    answers = trees.solve(problems, edits=channels.aim(problems, goals))
    wanted = [nx.shortest_path(p.graph, p.start, g) for p, g in zip(problems, goals, strict=True)]
    assert sum(answer == path for answer, path in zip(answers, wanted, strict=True)) >= 99
    assert [not a.fault for a in answers] == [a == w for a, w in zip(answers, wanted, strict=True)]
    assert [channel.names for channel in channels.goal_channels] == [["head 0.0"]]


def test_only_the_goal_channel_changes_and_only_after_the_goal(built, found):
    batch, edits = built.encode(PROMPT, [[0, 4, 5]]), found.aim(PROMPT, {5, 6})
    change = (found.read(batch, edits) - found.read(batch))[0, 0]
    expected = torch.zeros_like(change)
    expected[batch.path[0], found.names.index("head 0.0")] = torch.eye(16)[[5, 6]].sum(0)
    expected[batch.path[0], found.names.index("head 0.0"), 3] = -1
    torch.testing.assert_close(change, expected, atol=0.02, rtol=0)
    step = intervene(built, built.encode_prompts(PROMPT), found.aim(PROMPT, 5)).argmax()
    assert built.vocab[step] == ">4"


@pytest.mark.parametrize("name", [str, "node {}".format, lambda n: (n // 2, n % 2)])
def test_a_goal_may_have_any_label(built, found, name):
    problem = Problem([(name(a), name(b)) for a, b in built.check(PROMPT).edges], name(0), name(3))
    for posed, goals in ((problem, name(5)), (problem, {name(5)}), ([problem], [name(5)])):
        (answer,) = built.solve(posed, edits=found.aim(posed, goals))
        assert answer == [name(0), name(4), name(5)] and not answer.fault


def test_answers_are_judged_against_the_nearest_new_goal(built, found):
    def answer(prompt, goals):
        """The model is made to keep to its stated goal."""
        (aim,) = found.aim(prompt, goals)
        undo = Edit(aim.site, lambda old, chunk: -aim.value(old, chunk), add=True)
        return built.solve(prompt, edits=[aim, undo])[0]

    assert repr(answer(PROMPT, 5)) == "[0, 1, 2, 3] (wrong: 0>1 is on no shortest path)"
    assert answer(PROMPT, {3, 5}).fault and answer(PROMPT, {3, 5}).problem.goal == 5
    assert "past the goal" in answer(PROMPT, {2, 5}).fault
    for stated in (2, 5):  # a tie
        assert not answer(PROMPT.replace("|3", f"|{stated}"), (2, 5)).fault
    assert not answer(PROMPT.replace(":0", ":1"), {3, 5}).fault  # 5 is out of reach


def test_bad_goals_are_refused(found):
    refused = [
        (PROMPT, 9, "9 is not in the graph"),
        (PROMPT, "5", "'5' is not in the graph"),
        (PROMPT, None, "None is not in the graph"),
        (PROMPT, set(), "empty"),
        (PROMPT.replace(":0", ":1"), 5, "unreachable"),
        ([PROMPT] * 2, [5, 9], "Problem 1: The goal 9"),
        ([PROMPT] * 2, {5, 6}, "each of the 2"),
        ([PROMPT], [5, 6], "each of the 1"),
    ]
    for posed, goals, message in refused:
        with pytest.raises(ValueError, match=message):
            found.aim(posed, goals)


def test_edits_are_refused_on_other_problems(built, found):
    other = PROMPT.replace("|3", "|2")
    edits = found.aim([PROMPT, other], torch.tensor([5, 6]))
    assert built.solve([PROMPT, other], edits=edits) == [[0, 4, 5], [0, 6]]
    for posed in ([other, PROMPT], [PROMPT], [PROMPT, other, other]):
        with pytest.raises(ValueError, match="Call `aim` on the problems"):
            built.solve(posed, edits=edits)
    with pytest.raises(ValueError, match="twice"):
        built.solve([PROMPT, other], edits=edits * 2)
