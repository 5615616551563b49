"""Channels, on models whose channels are known."""

import gc
import weakref

import pytest
import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import helpers
from helpers.analysis.interventions import intervene
from helpers.studies.handbuilt import wiring
from helpers.studies.looped.expansion import _basis
from helpers.studies.programs import renaming
from helpers.studies.search import expansion

PROMPT = "0>1,1>2,2>3,3>4,0>5,5>6,6>7,7>8|4:0"


@pytest.fixture(scope="module")
def built():
    return helpers.channels(helpers.load("handbuilt"))


def centred(directions):
    return torch.nn.functional.normalize((directions - directions.mean(1, keepdim=True)).flatten(1))


def test_the_hand_built_models_channels_are_its_slots(built):
    slots = torch.stack([wiring.BARE, wiring.STEP, wiring.COPIED, *wiring.FOUND, wiring.TARGET])
    assert built.names[2:] == [f"head {layer}.0" for layer in (0, 1, 2, 3, 5)]
    cosines = centred(built.directions) @ centred(slots).T
    torch.testing.assert_close(cosines, torch.eye(7), atol=0.01, rtol=0)
    assert built.explained.min() > 0.99


def test_one_run_gives_the_search_in_any_labels_and_nothing_before_it_is_written(built):
    problem = helpers.Problem([("a", "b"), ("b", "c"), ("c", "d"), ("a", "z")], "a", "d")
    table = built.table(problem)
    assert [table.loc[f"head {layer}.0"].idxmax() for layer in (0, 1, 2, 5)] == list("dcbb")
    assert not built.table(problem, layer=1).loc["head 2.0"].any()
    assert built.table(problem, token=4).loc["head 0.0"].idxmax() == "b"  # the edge b>c's source


def test_what_is_written_is_read_back_and_used(built):
    planner, batch = (
        built.subject.model,
        built.subject.model.encode_prompts([PROMPT, "0>8,0>4|4:0"]),
    )
    goal = torch.eye(16)[8]
    edit = built.write(batch, "head 0.0", goal, where=batch.path)
    torch.testing.assert_close(
        built.read(batch, edit)[:, 0, -1, 2], goal.expand(2, -1), atol=0.02, rtol=0
    )
    assert [planner.vocab[t] for t in intervene(planner, batch, edit).argmax(-1)] == [">5", ">8"]
    with pytest.raises(ValueError, match="Nothing has written"):
        built.write(batch, "head 3.0", goal, layer=1)
    with pytest.raises(ValueError, match="Give values that fit"):
        built.write(batch, "head 3.0", goal[:5])


def test_the_same_weights_are_fitted_once_and_a_changed_model_again(monkeypatch):
    first, second = (helpers.load("graphs", nodes=6, edges=8, loops=2) for _ in range(2))
    expected = helpers.channels(first).directions.clone()
    helpers.channels(first).directions.zero_()  # which must not reach the next caller
    monkeypatch.setattr(renaming, "find_values", None)
    found = helpers.channels(second)
    assert found.subject.model is second and torch.equal(found.directions, expected)

    freed = weakref.ref(first)
    del first
    gc.collect()
    assert freed() is None

    second.model.add_hook("blocks.1.hook_attn_out", lambda x, hook: 2 * x)
    with pytest.raises(TypeError, match="not callable"):
        helpers.channels(second)
    second.model.reset_hooks()
    second.model.blocks[1].attn.W_O.data.mul_(2)
    with pytest.raises(TypeError, match="not callable"):
        helpers.channels(second)


def test_the_looped_models_channels_span_its_own_three():
    planner = helpers.load("pruned", nodes=10, edges=10, loops=3)
    design = planner._looped.design
    axes = _basis(design, planner.config)[:, design.plain :].unflatten(1, (-1, 10))
    found, known = centred(helpers.channels(planner).directions), centred(axes.permute(1, 2, 0))
    assert (
        len(found) == 3
        and torch.linalg.svdvals(torch.linalg.qr(found.T).Q.T @ known.T).min() > 0.999
    )


def test_activations_that_are_no_sum_over_symbols_have_no_channel():
    generator = torch.Generator().manual_seed(0)
    renamings = torch.rand(20, 16, 8, generator=generator).argsort(-1)
    noise = torch.randn(20, 16, 40, 32, generator=generator)
    assert renaming.find_values(noise, renamings).shape[2] == 0
    planted = torch.randn(8, 32, generator=generator)[renamings.repeat(1, 1, 5)]  # symbols in turn
    (values,) = renaming.find_values(noise + planted, renamings).unbind(2)
    assert values.argmax(-1).eq(torch.arange(40) % 8).all()


@pytest.fixture(scope="module")
def other():
    """Not ours: attention-only, with rotary positions, and random."""
    sizes = {"d_model": 64, "d_head": 32, "n_heads": 2, "n_layers": 1, "n_ctx": 8, "d_vocab": 20}
    torch.manual_seed(0)
    config = TransformerBridgeConfig(
        **sizes, attn_only=True, positional_embedding_type="rotary", device="cpu"
    )
    return TransformerBridge.boot_native(config).eval()


def test_any_model_is_read_and_written_through_hooks(other):
    tokens = torch.randint(12, (16, 6), generator=torch.Generator().manual_seed(0))
    found = helpers.channels(other, tokens, range(4, 12))
    assert found.explained[0] > 0.8 and found.table([[1, 7, 2]], token=1).loc["token"].idxmax() == 7
    hook = found.write(
        [[1, 7, 2]], "token", torch.eye(8)[5], where=torch.tensor([[0, 1, 0]]).bool()
    )
    with torch.no_grad():
        written = other.run_with_hooks(torch.tensor([[1, 7, 2]]), fwd_hooks=[hook])
        torch.testing.assert_close(written, other(torch.tensor([[1, 9, 2]])), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "tokens, labels, message",
    [
        (None, None, "Give this model `tokens`"),
        ([[1, 2]] * 4, [1, 2], "from 5 to 64"),
        ([[1, 2]] * 4, [1, 2, 3, 4, 4], "an id twice"),
        ([[1, 2]] * 4, [1, 2, 3, 4, 20], "from 0 to 19"),
        ([[1, 2]] * 4, [[1, 2], [3]], "as many ids"),
        ([[1, 2]] * 4, range(5, 10), "some of the ids"),
        ("When Mary", range(5), "rows of this model's ids"),
    ],
)
def test_what_cannot_be_renamed_is_refused(other, tokens, labels, message):
    with pytest.raises(ValueError, match=message):
        helpers.channels(other, tokens, labels)


def test_a_table_is_of_its_own_prompts_last_token_in_a_padded_batch(built):
    batch = built.subject.model.encode(["0>1,0>2|2:0", PROMPT])
    assert built.table(batch).loc["head 0.0", 2] > 0.9


def test_the_graphs_models_channels_are_its_own_and_it_can_be_aimed_at_a_set():
    planner = helpers.load("graphs", nodes=10, edges=14)
    found, width = helpers.channels(planner), planner.config.width
    known = centred(torch.eye(width)[:80].view(8, 10, width))
    cosines = centred(found.directions) @ known.T
    assert cosines.square().sum(1).min() > 0.99 and found.explained.min() > 0.99
    for channel in (expansion.OWN, expansion.COPIED, expansion.SOURCES, expansion.TARGETS):
        assert cosines[:, channel].max() > 0.99
    assert cosines[:, expansion.TALLY].abs().max() > 0.95

    cycle = helpers.Problem([(n, (n + 1) % 9) for n in range(9)] + [(0, 7)], start=0, goal=5)
    assert planner.solve(cycle, edits=found.aim(cycle, {4, 8})) == [[0, 7, 8]]
