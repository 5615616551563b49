"""An argument of another shape or type gives the clean argument's result, or is refused."""

import numpy as np
import pandas as pd
import pytest
import torch

import helpers
from helpers import stats
from helpers.analysis import pairs, patching
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.inputs.arguments import Flag, Size, checked

Q, OTHER = "0>1,1>2,2>3,0>4,4>5,5>6|3:0", "0>1,1>2,2>3,0>4,4>5,5>6|6:0"


@pytest.fixture(scope="module")
def found(trees):
    return pairs.population(trees, pairs.change_goal, "deep", 5)


@pytest.mark.parametrize("values", [np.eye(4, dtype=bool), torch.ones(3, 2), 0.5, ["a"], [1, None]])
def test_an_estimate_takes_one_value_a_graph(values):
    with pytest.raises(ValueError, match="one value a graph"):
        stats.estimate(values)


def test_an_estimate_reads_any_container_alike():
    right = [True, False, True, True]
    for same in (np.array(right)[:, None], pd.Series(right, dtype=object), torch.tensor(right)):
        assert stats.estimate(same) == stats.estimate(right)
    for same in (
        torch.ones(300, requires_grad=True),
        torch.ones(300).bfloat16(),
        np.ones(300, "int8"),
    ):
        assert stats.estimate(same) == (1, 1, 1, 300)
    with pytest.raises(ValueError, match="4 values and 2"):
        stats.estimate(right, per=[1, 2])


def test_cells_are_taken_as_roles_gives_them(trees, found):
    roles = patching.roles(found)
    stacked = patching.sweep(trees, found, torch.stack(list(roles.values()), 1))
    torch.testing.assert_close(patching.sweep(trees, found, roles), stacked)
    for wrong in (torch.stack(list(roles.values())), roles["goal"]):
        with pytest.raises(ValueError, match="axis 1"):
            patching.sweep(trees, found, wrong)


def test_the_wrong_axis_is_noticed_with_as_many_pairs_as_roles(trees, found):
    roles = list(patching.roles(found, depth=1).values())
    assert patching.sweep(trees, found, torch.stack(roles, 1)).shape == (5, 6, 5)
    with pytest.raises(ValueError, match="axis 1"):
        patching.sweep(trees, found, torch.stack(roles))


def test_other_shapes_are_refused(trees, found):
    batch = found.clean
    pairs_of_keys = batch.path[:, :, None] & batch.path[:, None]
    for call, message in (
        (lambda: found.effect(torch.ones(5, 1)), "one for each"),
        (lambda: found.effect(torch.ones(1)), "one for each"),
        (lambda: found.recovered(found.logits[:1, 0]), "5 rows"),
        (lambda: found.flipped(trees.run(batch)), "one row of logits"),
        (lambda: Site("z", 1, batch.last), "true and false"),
        (lambda: intervene(trees, batch, [Edit(Site("z", 1, pairs_of_keys), "zero")]), "line up"),
        (lambda: intervene(trees, batch, [Edit(Site("mlp_out", 1), torch.ones(64))]), "not fit"),
        (lambda: batch.at(-1), "`last`"),
        (lambda: batch.at(batch.path), "one position"),
        (lambda: batch.back(-1), "Count back"),
        (lambda: batch.step_ids([1]), "each of the 5"),
        (lambda: activations(trees, batch, "resid_pre", at=batch.path), "positions"),
        (lambda: trees.run(batch.tokens), "planner.encode"),
        (lambda: pairs.population(trees, pairs.change_goal, "deep", 0), "n is 0"),
        (lambda: helpers.sample("deep", True), "n is True"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_flags_and_numbers_mean_what_they_say(trees, found):
    forward = helpers.patch(trees, Q, OTHER, site="z", head=np.int64(0), reverse="false")
    assert torch.equal(forward.effect, helpers.patch(trees, Q, OTHER, site="z").effect)
    edits = [
        Edit(Site("z", np.float32(1)), np.ones(128), add="no"),
        Edit(Site("z", 1), torch.ones(128)),
    ]
    assert torch.equal(*(intervene(trees, found.clean, edit) for edit in edits))
    expected = helpers.sample("deep", 3, seed=1, lengths=[5])
    for lengths in (5, "5", iter([5]), np.array([5]), torch.tensor([5])):
        assert (
            helpers.sample("deep", np.int8(3), seed=torch.tensor(1.0), nodes="16", lengths=lengths)
            == expected
        )


def test_a_misspelt_keyword_gets_a_suggestion(trees):
    for call, meant in (
        (lambda: helpers.train("trees", "smoke", learning_rat=0.1), "learning_rate"),
        (lambda: helpers.sample("deep", 1, length=[3]), "lengths"),
        (lambda: trees.sample("deep", 1, Seed=3), "seed"),
        (lambda: pairs.population(trees, pairs.change_goal, "deep", 1, node=9), "nodes"),
        (lambda: helpers.load("trees", vocabulary=[]), "vocab"),
    ):
        with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
            call()


def test_checked_reads_our_types_and_leaves_all_else_alone():
    @checked
    def call(rows: list[int], n: Size, *, flag: Flag = False):
        return rows, n, flag

    rows = iter("ab")
    assert call(rows, "3", flag="yes") == (rows, 3, True) == call(n=np.int8(3), rows=rows, flag=1)
    for n in ("0", 2.5, None):
        with pytest.raises(ValueError, match=f"^n is {n!r}. Give a whole number, 1 or"):
            call(rows, n)
    for arguments in ((rows,), (rows, 1, True)):
        with pytest.raises(TypeError, match="argument"):
            call(*arguments)
