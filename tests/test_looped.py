"""Files of the earlier looped design, such as `pruned`, open and run."""

import networkx as nx
import pytest
import torch

import helpers
from helpers import files
from helpers.storage import checkpoints
from helpers.studies.looped.model import Design, Graphs, Looped
from helpers.studies.looped.planner import LoopedPlanner


def shaken(design):
    """With no weight left at zero, where a mistake in writing it out would not show."""
    net, generator = Looped.random(design, 0), torch.Generator().manual_seed(0)
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return net


@pytest.mark.parametrize("design", [Design(8, 1, 0), Design(16, 3, 2), Design(4, 2, 20)])
def test_transformer_lens_gives_the_tied_models_logits(design):
    net = shaken(design)
    planner = LoopedPlanner(net, 9, 14)
    problems = planner.sample("scc", 3) + planner.sample("dag", 2, nodes=5)
    batch = planner.encode(problems)
    for problem, logits in zip(problems, planner.run(batch), strict=True):
        questions = [(problem.goal, node) for node in problem.path]
        (tied,) = net(Graphs(torch.tensor([problem.edges]), torch.tensor([questions])), 9)
        torch.testing.assert_close(logits[batch.answer :][: len(tied)], tied, atol=2e-3, rtol=0)


@pytest.mark.parametrize("loops", [0, 3])
def test_solve_is_transformer_lenss_greedy_decoding_whether_right_or_wrong(loops):
    planner = helpers.load("pruned", loops=loops, nodes=12, edges=18)
    problems = planner.sample("scc", 8) + planner.sample("chains", 4)
    tied = planner.solve(problems)
    assert any(path.fault for path in tied) or loops
    planner.fast = False
    assert planner.solve(problems) == tied


def test_it_solves_past_its_expanded_size_up_to_its_own_limit():
    planner = helpers.load("pruned")
    assert not planner.solve(planner.sample("chains", 1, lengths=[24]))[0].fault
    with pytest.raises(ValueError, match="has 257 and this model's limit is 256"):
        planner.solve(helpers.Problem(nx.path_graph(257), 0, 1))


def test_a_saved_copy_and_an_unfinished_run_keep_every_weight(tmp_path):
    stored = checkpoints.read_stored(files.checkpoint_path("pruned"))
    helpers.load("pruned").save(tmp_path / "copy")
    about = {name: stored.info[name] for name in ("config", "vocab")}
    checkpoints.write(tmp_path / "state", stored.weights, about, {}, {"0.0.step": torch.ones(())})
    for name in ("copy", "state"):
        again = checkpoints.read_stored(helpers.load(tmp_path / name).path)
        torch.testing.assert_close(again.weights, stored.weights, atol=0, rtol=0)


def test_training_on_from_one_names_the_release_that_can(tmp_path):
    with pytest.raises(ValueError, match="earlier looped design.*682dfcc"):
        helpers.train("graphs", "smoke", checkpoint=tmp_path / "m", init="pruned")
