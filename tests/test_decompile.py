"""Programs: against hand-built models, whose program is known, and against their own source."""

import ast

import networkx as nx
import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

import helpers
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.models.planner import Planner
from helpers.models.transformer import Config, Transformer
from helpers.studies.handbuilt.variants import VARIANTS
from helpers.studies.programs import evidence, observing, stored
from helpers.studies.programs.machine import Machine, Shape
from helpers.studies.programs.naming import Name
from helpers.studies.programs.program import Program
from helpers.studies.programs.prompts import Layout
from helpers.studies.programs.pruning import Budget
from scripts.decompile_models import differences_from_design


@pytest.fixture(scope="module")
def gap():
    return helpers.decompile(helpers.handbuilt(**VARIANTS["gap"]), steps=200)


def test_a_hand_built_models_program_comes_back_and_is_no_other_variants(gap):
    assert differences_from_design(gap, gap.planner.info["design"]) == []
    for other in ("plain", "short", "late"):
        assert differences_from_design(gap, helpers.handbuilt(**VARIANTS[other]).info["design"])
    problems = gap.planner.sample("chains", 30, lengths=[2, 3, 4])
    assert gap.solve(problems) == [nx.shortest_path(p.graph, p.start, p.goal) for p in problems]


def test_the_tests_pass_for_the_true_program_and_fail_for_a_wrong_one(gap):
    exam = evidence.Exam(gap, paths=20, forks=100)
    short = helpers.decompile(helpers.handbuilt(**VARIANTS["short"]), steps=60)
    for score in (lambda program: min(exam.attention(program)), exam.variables):
        assert score(gap).low > 0.9 > 0.7 > score(short).high
    exam.forks = gap.planner.sample("chains", 60, lengths=[4])  # farther than `short` searches
    assert exam.under_its_attention(gap).value == 1 and exam.under_its_attention(short).high < 0.8


@pytest.mark.parametrize(
    "format",
    [
        helpers.Format(),
        helpers.Format("{source}-{target};", "#{start}>{goal}=", " {node}", preamble="go"),
    ],
)
def test_the_source_is_the_fitted_program_whatever_its_weights(format):
    planner = Planner(Transformer.random(Config("scc", 3, 2, 8, 8, 12, format), 0))
    layout, shapes = Layout.of(planner), [Shape([0, 1], 0), Shape([1, 1], 2), Shape([0], 1)]
    torch.manual_seed(0)
    machine = Machine(layout.labels.shape[1], 2, len(layout.roles), shapes).requires_grad_(False)
    for name, weight in machine.named_parameters():
        weight.copy_(torch.randint(-2, 4, weight.shape) / 4)
        if name.endswith(("gain", "threshold", "step")):
            weight.abs_()
    machine.stop.mul_(0.1).mul_(80).round_().div_(80)
    program = Program(planner, machine, [Name(f"v{n}", "") for n in range(len(machine.step))], 0)
    problems = [p for nodes in (4, 6, 8) for p in planner.sample("scc", 8, nodes=nodes)]
    (trace,) = program.traces(problems)
    namespace = {}
    exec(program.source.rsplit("    return", 1)[0] + "    return nodes, steps[-1], stop", namespace)
    for problem, logits in zip(problems, trace.logits, strict=True):
        nodes, steps, stop = namespace["step"](problem.edges, problem.goal, problem.start)
        np.testing.assert_allclose([*steps, stop], logits[[*nodes, -1]], rtol=2e-3, atol=2e-3)


def test_the_stored_tree_program_is_short_needs_only_numpy_and_takes_any_labels():
    program = stored.load("trees")
    imported = [
        n for n in ast.walk(ast.parse(program.source)) if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    assert [n.names[0].name for n in imported] == ["numpy"]
    assert len(program.source.splitlines()) < 100 and len(program.terms) <= 60
    edges = [("home", "park"), ("park", "lake"), ("home", "shop"), ("lake", "sea")]
    assert [program.step(edges, "lake", at) for at in ("home", "park", "lake")] == [
        "park",
        "lake",
        None,
    ]


def test_the_stored_tree_program_stops_at_the_goal_and_not_where_its_search_fails():
    step = stored.load("trees").step
    edges = [(0, 1), (1, 2), (0, 3), (3, 4)]
    assert step(edges, 1, 1) is None
    assert step(edges, 4, 1) is not None  # no way leads from 1 to 4


def test_a_budget_keeps_the_terms_that_no_other_can_make_up_for():
    x = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]  # nearly a copy
    weights = torch.tensor([1.0, 1.0, 0.6, 0.1], requires_grad=True)
    y, budget = x @ weights.detach(), Budget([weights], 2, 0, 400)
    optimiser = torch.optim.Adam([weights], 0.02)
    for step in range(450):
        optimiser.zero_grad()
        ((x @ weights - y).square().mean() + budget.cost(step)).backward()
        optimiser.step()
        budget.hold(step)
    assert weights.nonzero().flatten().tolist() in ([0, 2], [1, 2])


def test_a_head_with_no_strength_is_one_that_gives_its_mean(gap):
    planner, strengths = gap.planner, torch.ones(12, 6, 1)
    problems = planner.sample("chains", 12, lengths=[3])
    strengths[:6, 3] = 0
    seen = observing.observe(gap.channels, gap.layout, problems, strengths).logits
    batch, ids = planner.encode_prompts(problems), observing.answer_ids(planner)
    off, on = (intervene(planner, batch, e)[:, ids] for e in ([Edit(Site("z", 3), "mean")], []))
    assert not torch.allclose(off[:6], on[:6], atol=0.1)
    torch.testing.assert_close(seen, torch.cat([off[:6], on[6:]]), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("name", stored.SHIPPED)
def test_a_stored_programs_scores_hold_on_new_problems(name):
    program = stored.load(name)
    planner, problems = (
        program.planner,
        program.planner.sample(program.planner.task.main_family, 40, seed=7),
    )
    assert sum(answer.fault is None for answer in program.solve(problems)) >= 37
    ours, theirs = (
        program.patterns(problems),
        activations(planner, planner.encode_prompts(problems), "pattern"),
    )
    shared = torch.minimum(ours, theirs)[..., -1, :].sum(-1).mean((0, 2))
    assert shared.min() == pytest.approx(program.tests["program"].iloc[1].value, abs=0.08)


def test_the_auc_is_mann_and_whitneys():
    program = stored.load("trees")
    exam = evidence.Exam(program, paths=9, forks=200)
    each = []
    for head, right in exam.survived.items():
        lead = program.margins(exam.forks, [head])
        each.append(
            mannwhitneyu(lead[right], lead[~right]).statistic / right.sum() / (~right).sum()
        )
    assert each and exam.auc(program).value == pytest.approx(float(np.mean(each)), abs=1e-4)


def test_a_model_without_a_program_to_find_is_refused(trees):
    refused = {
        "no search to decompile": trees.untrained(),
        "the limit is 300,000": helpers.load("graphs"),
        "one of our small planners": trees.model,
    }
    for message, model in refused.items():
        with pytest.raises(ValueError, match=message):
            helpers.decompile(model)
