"""`fit` on a user's own task, and `training_batch` for a loop of theirs."""

from itertools import pairwise
from random import Random

import networkx as nx
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import helpers
from helpers.inputs.own_rows import RowSource
from helpers.running.fit import OwnRecipe
from helpers.tasks.sampling import is_held_out

TINY = {"layers": 1, "heads": 1, "width": 8, "batch": 8, "device": "cpu"}
TOKENS = torch.randint(6, (200, 5), generator=torch.Generator().manual_seed(0))
TARGETS = TOKENS.roll(1, 1)


def first_token(rng):
    tokens = [rng.randrange(8) for _ in range(rng.randint(3, 5))]
    return tokens, [-100] * (len(tokens) - 1) + tokens[:1]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_learns_a_task_and_logs_what_transformer_lens_scores_on_rows_never_trained_on(
    monkeypatch,
):
    seen, batches = set(), OwnRecipe.batches

    def watched(*arguments):
        for (group,) in batches(*arguments):
            lengths = group.weights[..., 0].argmax(1) + 1
            seen.update(
                tuple(row[:n].tolist()) for row, n in zip(group.tokens, lengths, strict=True)
            )
            yield [group]

    monkeypatch.setattr(OwnRecipe, "batches", watched)
    trained = helpers.fit(
        first_token, 8, **TINY | {"width": 16, "steps": 100, "batch": 32}, learning_rate=0.02
    )
    rows = RowSource(first_token, 8, None, 0).draw(Random(1), 256, held_out=True)
    assert len(seen) > 1000 and not seen & {tuple(row.tokens) for row in rows}
    with torch.no_grad():
        right = [trained.model(torch.tensor([t]))[0, -1].argmax() == t[0] for t, _ in rows[:64]]
    assert sum(right) >= 60 and trained.info["log"][-1]["accuracy"]["rows"] > 0.93


def test_a_killed_run_resumes_to_the_same_weights_and_other_rows_are_refused(monkeypatch):
    def rows(rng):  # torch's own generator is seeded for it
        tokens = torch.randint(6, (4, 5))
        return tokens, tokens.roll(1, 1)

    monkeypatch.setattr(OwnRecipe, "LOG_EVERY", {99: 2})
    whole = helpers.fit(rows, 6, steps=6, checkpoint="whole", **TINY)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        usual = OwnRecipe.rate
        patch.setattr(OwnRecipe, "rate", lambda self, step: usual(self, step) / (step != 3))
        helpers.fit(rows, 6, steps=6, checkpoint="cut", **TINY)
    with pytest.raises(ValueError, match="other settings: source"):
        helpers.fit((TOKENS, TARGETS), 6, steps=6, checkpoint="cut", **TINY)
    resumed = helpers.fit(rows, 6, steps=6, checkpoint="cut", **TINY)
    torch.testing.assert_close(resumed.weights(), whole.weights(), atol=0, rtol=0)


def test_data_gives_one_model_however_it_is_held():
    data = TensorDataset(TOKENS, TARGETS)
    held = (
        (TOKENS, TARGETS),
        (TOKENS.numpy(), TARGETS.numpy()),
        data,
        DataLoader(data, 7, shuffle=True),
        iter(data),
        [TOKENS, TARGETS],
    )
    first, *others = (
        helpers.fit(rows, 6, steps=30, checkpoint=f"m{n}", **TINY) for n, rows in enumerate(held)
    )
    for other in others:
        torch.testing.assert_close(other.weights(), first.weights(), atol=0, rtol=0)


def test_an_edited_model_of_ones_own_is_saved_and_loaded():
    trained = helpers.fit(first_token, list("abcdefgh"), steps=2, norm=False, **TINY)
    trained.model.blocks[0].attn.W_O.data.mul_(3)
    trained.save("edited")
    again = helpers.load("edited")
    assert again.vocab == list("abcdefgh") and "norm=False" in repr(again)
    torch.testing.assert_close(again.model(TOKENS), trained.model(TOKENS))


@pytest.mark.parametrize(
    "rows, message",
    [
        (lambda rng: [1, 2, 3], "Give \\(tokens, targets\\)"),
        ((TOKENS, TARGETS[:, :2]), "a target for each token"),
        ((TOKENS.float(), TARGETS), "whole numbers"),
        ((TOKENS + 1, TARGETS), "the id 6"),
        ((TOKENS, TOKENS), "only copy"),
        ((TOKENS, TOKENS.index_fill(1, torch.tensor([0, 1]), -100)), "only copy"),
        ((TOKENS, TOKENS * 0 - 100), "no target"),
        ([], "too few"),
        (lambda rng: ([Random().randrange(6)], [1]), "seed alone"),
    ],
)
def test_bad_rows_are_refused_before_anything_is_written(rows, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        helpers.fit(rows, 6, steps=2, **TINY)
    assert not list(tmp_path.iterdir())


def test_our_batches_are_shortest_paths_with_their_endings_on_training_graphs(planner):
    tokens, targets = helpers.training_batch(planner.config.task, 100, seed=3)
    assert not tokens.equal(helpers.training_batch(planner.config.task, 100, seed=4).tokens)
    for row, wanted in zip(tokens, targets, strict=True):
        first, last = (wanted >= 0).nonzero()[[0, -1], 0].tolist()
        problem = planner.check("".join(planner.vocab[token] for token in row[: first + 1]))
        *steps, ending = (planner.vocab[token] for token in wanted[first : last + 1])
        path = [problem.start, *(int(step[1:]) for step in steps)]
        assert ending == "," and path[-1] == problem.goal and not is_held_out(problem.edges)
        assert all(problem.graph.has_edge(*edge) for edge in pairwise(path))
        assert len(steps) == nx.shortest_path_length(problem.graph, problem.start, problem.goal)
        assert row[first + 1 : last + 1].equal(wanted[first:last])
    with torch.no_grad():  # bare tokens are what the shipped model reads
        guesses = planner.model(tokens).argmax(-1)
    assert (guesses == targets)[targets >= 0].float().mean() > 0.95


def test_a_function_may_give_a_list_of_rows():
    pairs = [([1, 2], [2, 3]), ([3, 4], [4, 5])]
    rows = RowSource(lambda rng: pairs, 6, None, 0).draw(Random(0), 2, held_out=False)
    assert rows == pairs


def test_a_users_small_graphs_begin_at_the_first_position(trees):
    tokens, targets = helpers.training_batch("trees", 4, family=["0>1,0>2,2>3|3:0"])
    for row, wanted in zip(tokens, targets, strict=True):
        first = int((wanted >= 0).int().argmax())
        assert (
            first == 11 and len(trees.check("".join(trees.vocab[t] for t in row[:12])).edges) == 3
        )
