import itertools
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import helpers
from helpers import files, registry
from helpers.analysis import evaluation, measurements
from helpers.analysis.interventions import Site, activations, intervene, switch_off
from helpers.inputs.recipes import make_recipe
from helpers.storage.runs import differences


def greedy(planner, problem):
    """The slow obvious loop, on bare tokens in TransformerLens."""
    words = [w for a, b in problem.edges for w in (str(a), f">{b}", ",")][:-1]
    words += ["|", str(problem.goal), ":", str(problem.start)]
    path = [problem.start]
    while True:
        tokens = torch.tensor([[planner.vocab.index(word) for word in words]])
        words.append(planner.vocab[planner.model(tokens)[0, -1].argmax()])
        if words[-1] == ",":
            return path
        path.append(int(words[-1][1:]))


def test_solve_is_greedy_decoding_in_transformer_lens(planner, family):
    problems = planner.sample(family, 8)
    assert not planner.model.training
    assert planner.solve(map(str, problems)) == [greedy(planner, p) for p in problems]


def test_a_mixed_batch_gives_each_problem_its_own_logits(planner, family):
    problems = [p for nodes in (16, 4, 9) for p in planner.sample(family, 3, nodes=nodes)]
    batch = planner.encode(problems)
    together, cache = planner.run_with_cache(batch)
    fast = activations(planner, batch, "pattern")
    for row, problem in enumerate(problems):
        alone, real = planner.run(planner.encode(problem))[0], batch.real[row]
        torch.testing.assert_close(together[row, real], alone, atol=2e-3, rtol=0)
        torch.testing.assert_close(intervene(planner, batch)[row], alone[-1], atol=2e-3, rtol=0)
        torch.testing.assert_close(
            fast[row, 5][:, real], cache["pattern", 5][row][:, real], atol=1e-3, rtol=0
        )
    assert planner.solve(problems) == planner.solve(problems, [("hook_embed", lambda x, hook: x)])


def test_solve_sees_hooks_and_edits_made_through_transformer_lens():
    planner = helpers.load("trees")
    problems = planner.sample("twin", 10)
    intact, hooks = planner.solve(problems), switch_off(planner, [Site("attn_out", 3)])
    with planner.model.hooks(fwd_hooks=hooks):
        hooked = planner.solve(problems)
    assert planner.solve(problems) == intact != hooked
    for name in ("weight", "bias"):
        planner.model.state_dict()[f"blocks.3.attn.o.{name}"].zero_()
    assert planner.solve(problems) == hooked


def test_a_wrong_answer_is_a_list_that_prints_as_wrong(scc):
    wrong, right = scc.solve(["0>1|0:0", "0>1|1:0"])
    assert (wrong, right, repr(right)) == ([0, 1], [0, 1], "[0, 1]") and "wrong" in repr([wrong])


@pytest.mark.parametrize("many", [["no prompt"] * 1_000_001, itertools.repeat("no prompt")])
def test_too_many_problems_are_refused_before_any_is_read(trees, many):
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        trees.solve(many)


def test_named_positions(trees):
    batch = trees.encode(["0>3,3>5,0>2|5:0", files.example("tree")])
    labels = batch.labels()

    def text(mask):
        return "".join(label for label, on in zip(labels, mask[0], strict=True) if on)

    assert [text(batch.back(k)) for k in range(4)] == ["5", "3>5,", "0>3,", ""]
    assert (text(batch.into(2)), text(batch.path), text(batch.part("source"))) == (
        "0>2|",
        "0>3>5",
        "030",
    )


def test_shipped_models_are_accurate(planner):
    table = evaluation.accuracy(evaluation.evaluate(planner, 60), ("set",))
    assert (table["model"] >= 96).all() and table["model"].mean() >= 99


def test_shipped_models_meet_the_attention_floors(planner, family):
    batch = planner.encode(planner.sample(family, 200, lengths=range(4, 16)))
    best = measurements.start_attention(planner, batch).mean(0).amax(1).diag()[:3]
    assert (best >= torch.tensor([0.7, 0.8, 0.8] if family == "deep" else [0.7, 0.7, 0.6])).all()


def test_shipped_models_come_from_the_full_preset_with_their_evaluation(planner):
    assert differences(planner.info, make_recipe(planner.config.task, "full")) == []


def test_the_papers_tools_need_no_import_of_their_own_and_import_no_study():
    code = (
        "import sys, helpers\n"
        "helpers.tasks.forks.star, helpers.analysis.pairs.population\n"
        "from helpers import interventions, pairs, patching\n"
        "assert not hasattr(helpers, 'x')\n"
        "from helpers.inputs.recipes import make_recipe\n"
        "trees = helpers.load('trees')\n"
        "helpers.patch(trees, '0>1,0>2|1:0', '0>1,0>2|2:0')\n"
        "trees.solve(trees.sample('deep', 1))\n"
        "make_recipe('trees').batch(trees.encoder, 0)\n"
        "print([name for name in sys.modules if name.startswith('helpers.studies')])\n"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("public, home", registry.PUBLIC_MODULES.items())
def test_a_documented_path_names_its_module(public, home):
    assert import_module(f"helpers.{public}") is import_module(f"helpers.{home}")
