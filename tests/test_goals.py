"""The objectives that models are given by edits, and the models that are trained with a cue."""

from itertools import islice
from random import Random

import networkx as nx
import pytest

import helpers
from helpers import Problem, files
from helpers.analysis.interventions import activations
from helpers.studies.goals import audit, cues, objectives
from helpers.studies.goals.objectives import Case
from helpers.studies.programs import stored
from helpers.tasks.sampling import is_held_out

SQUARE = Problem([(0, 1), (1, 4), (0, 2), (2, 3), (3, 4)], start=0, goal=4)


@pytest.fixture(scope="module")
def found():
    return helpers.channels(helpers.load("graphs", nodes=6, edges=8))


def test_a_case_is_met_only_by_a_shortest_path_that_keeps_out():
    paths = [0, 1, 4], [0, 2, 3, 4], [0, 2, 3], [0, 3, 4], [0, 2, 3, 4, None]
    assert [path for path in paths if Case(SQUARE, [4]).is_met_by(path)] == [[0, 1, 4]]
    assert [path for path in paths if Case(SQUARE, [4], 1).is_met_by(path)] == [[0, 2, 3, 4]]


def test_cases_pose_a_real_choice(planner):
    for problem, (near, far), _ in islice(objectives.two_goals(planner), 20):
        routes = list(nx.all_shortest_paths(problem.graph, problem.start, far))
        assert nx.shortest_path_length(problem.graph, problem.start, near) < len(routes[0]) - 1
        assert not any(near in route for route in routes)
    for problem, goals, avoided in islice(objectives.detours(planner), 20):
        routes = nx.all_shortest_paths(problem.graph, problem.start, goals[0])
        assert all(avoided in route[1:-1] for route in routes)
        rest = nx.restricted_view(problem.graph, [avoided], [])
        assert nx.has_path(rest, problem.start, goals[-1])


def test_the_graphs_model_goes_round_a_node_that_its_search_cannot_use(found):
    cases = [Case(SQUARE, [4], 1)]
    assert objectives.solve(found, cases) == [[0, 1, 4]]
    for avoid in (objectives.hidden_edges, objectives.never_marked):
        assert objectives.solve(found, cases, avoid(found, cases)) == [[0, 2, 3, 4]]


def test_the_other_ways_to_avoid_a_node_write_what_they_say(found):
    cases, batch = [Case(SQUARE, [4], 1)], found.subject.model.encode_prompts(SQUARE)
    negative = found.read(batch, objectives.negative_goal(found, cases))[0, 0, -1]
    goal = negative[found.names.index("head 0.0")]
    assert goal.tolist() == pytest.approx([0, -1, 0, 0, 1, 0], abs=0.02)

    index = next(n for n, writer in enumerate(found.writers) if writer.site.layer == 1)
    before = found.written(batch)[index][0, -1]
    after = found.written(batch, objectives.never_reached(found, cases))[index][0, -1]
    assert before[:, 1].max() > 0.3 and after[:, 1].abs().max() < 0.02
    assert after[:, 3].tolist() == pytest.approx(before[:, 3].tolist(), abs=0.02)


def test_a_program_is_given_both_goals_alike(trees):
    """Whichever it heads for, that does not depend on which is called the nearer."""
    program, cases = stored.load("trees"), list(islice(objectives.two_goals(trees), 30))
    swapped = [Case(case.problem, case.goals[::-1]) for case in cases]
    one, other = (objectives.program_prefers_nearer(program, c, 1) for c in (cases, swapped))
    assert any(one) and any(other) and not any(a and b for a, b in zip(one, other, strict=True))


def test_a_control_is_as_large_as_the_edit_and_in_another_place(found):
    planner, aimed = found.subject.model, found.aim(SQUARE, 3)
    batch, control = planner.encode(SQUARE), objectives.misplaced(aimed, found.directions[0])
    plain, real, other = (
        activations(planner, batch, "attn_out", 0, edits=edits) for edits in ([], aimed, control)
    )
    sizes = (real - plain).norm(dim=-1).flatten()
    assert (other - plain).norm(dim=-1).flatten().tolist() == pytest.approx(
        sizes.tolist(), abs=1e-4
    )
    assert sizes.max() > 1 and ((real - plain) * (other - plain)).sum().abs() < 1e-3


@pytest.mark.parametrize(("cue", "low", "high"), [(0, 0.1, 0.25), (0.5, 0.5, 0.67), (1, 1, 1)])
@pytest.mark.parametrize("layers", cues.STAGES)
def test_training_gives_the_cue_as_often_as_it_says_and_no_test_tree(layers, cue, low, high):
    rng, recipe = Random(0), cues.recipe(cue, 0, layers)
    trees = [Problem(*recipe.graph(rng, 0)) for _ in range(300)]
    assert low <= sum(tree.edges[0][1] == tree.goal for tree in trees) / len(trees) <= high
    assert not any(is_held_out(tree.edges) for tree in trees)


def test_a_misleading_cue_points_to_the_end_of_the_other_arm():
    for tree in cues.disagreeing(20):
        cued = nx.shortest_path(tree.graph, tree.start, tree.edges[0][1])
        assert len(cued) == len(tree.path) == 4 and cued[1] != tree.path[1]
        assert is_held_out(tree.edges)


def test_the_audit_tells_a_model_that_follows_the_cue_from_one_that_does_not(trees):
    cued, agreeing = helpers.load(files.ROOT / "checkpoints/cued.safetensors"), cues.agreeing(100)
    for planner, follows in ((cued, audit.CUE), (trees, audit.STATED)):
        guesses = audit.guesses(audit.measure(planner, agreeing))
        assert guesses == {"accuracy": audit.STATED, "attention": follows, "blanked": follows}
        obeys = audit.right_first_steps(planner.solve(cues.disagreeing(50)))
        assert obeys == (follows == audit.STATED)
    with pytest.raises(ValueError, match="no goal channel"):
        helpers.channels(cued).aim(agreeing[0], agreeing[0].path[1])
