"""Analysis knows a prompt only through its encoder. Here an edge takes four tokens, not three."""

from dataclasses import replace

import pytest
import torch

import helpers
from helpers.analysis import measurements, pairs, patching
from helpers.models import batches
from helpers.models.encoders import Layout
from helpers.models.planner import Planner
from helpers.models.transformer import Transformer

Q, OTHER = "0>1,1>2,2>3,0>4,4>5,5>6|3:0", "0>1,1>2,2>3,0>4,4>5,5>6|6:0"


class Wordy:
    """Writes an edge as `: 0 >1 ,`, and borrows the rest from the usual format."""

    def __init__(self, usual):
        self.usual, self.goal_position = usual, 4 * usual.edges
        self.context = usual.context + usual.edges

    def __getattr__(self, name):
        return getattr(self.usual, name)

    def write(self, problem, path):
        row = []
        for token, edge, part in zip(*self.usual.write(problem, path), strict=True):
            if part == batches.SOURCE:
                row.append((self.usual.colon, edge, batches.SEPARATOR))
            row.append((token, edge, part))
        return batches.Row(*map(list, zip(*row, strict=True)))


@pytest.fixture(scope="module")
def wordy(trees):
    """The tree model, made to ignore the extra tokens, so that every answer is known."""
    usual, config = Layout(16, 15), replace(trees.config, context=64 + 15)
    weights = {name: weight.clone() for name, weight in trees.net.state_dict().items()}
    same = [p for p in range(config.context) if p >= 60 or p % 4]
    weights["pos_embed.weight"] = torch.zeros(config.context, 128)
    weights["pos_embed.weight"][same] = trees.net.pos_embed.weight.detach()
    planner = Planner(Transformer.holding(config, weights), encoder=Wordy(usual))
    inner = planner.model.original_model

    def hide_the_extra_tokens(module, args, options):
        hidden = (options["position_ids"] < 60) & (options["position_ids"] % 4 == 0)
        return args, options | {"attention_mask": options.get("attention_mask", 1) * ~hidden}

    inner.register_forward_pre_hook(hide_the_extra_tokens, with_kwargs=True)
    return planner


def test_masks_name_the_tokens_of_any_encoder(wordy):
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
        seen = measurements.patterns(planner, batch)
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


def test_the_fast_path_takes_any_encoder(wordy):
    quick, slow = wordy.untrained(), wordy.untrained()
    slow.fast = False
    ours, expected = (helpers.patch(planner, Q, OTHER).effect for planner in (quick, slow))
    assert quick.is_plain and ours.shape == (6, 6 * 4 + 3)
    torch.testing.assert_close(ours, expected, atol=2e-2, rtol=0)
