# %% tags=["setup"]
# Does nothing locally. On Colab it installs the project, and keeps what Colab already has.
import subprocess
import sys
from importlib import metadata, util

REPOSITORY = ""  # written by `make colab URL=...`
if "google.colab" in sys.modules and not util.find_spec("helpers"):
    if not REPOSITORY:
        raise ValueError("Set REPOSITORY, above, to the git URL of this project.")
    kept = [f"{name}=={metadata.version(name)}" for name in ("torch", "numpy", "ipywidgets")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, f"git+{REPOSITORY}", *kept], check=True)

# %% [markdown] tags=["report-70"]
# ## The paper's claims, tested
#
# The paper argues from one or two examples. Here each claim gets two verdicts. The plain
# **verdict** is on what the paper says or shows, as it words it. The **causal** one is on whether
# the model uses it. Both are about these models, not the paper's.

# %% [markdown] tags=["report-70", "folded"]
# A verdict rests on one or more *checks*. A check is a measurement on held-out graphs, with a 95%
# interval, a control and a threshold. The control is an untrained model unless stated. A check that
# asks for "at least" must also beat its control.
#
# - A claim is **supported** if every check passes.
# - It is **partly** supported if most pass, or if all come half way: from the control to the
#   threshold, or for "at most" to within twice the threshold.
# - Otherwise it is **refuted**.
# - But it is **inconclusive** if the two ends of the intervals give different verdicts.
#
# The thresholds are 0.8 for "carries the effect", 0.1 for "has little effect", 0.5 for "attends to"
# or "holds", 0.25 for one effect among several, and 0.95 for finding the path.
#
# **These tests are a second version.** The first was never tried on a model whose answer is known,
# and some of its tests asked the wrong question. For C1, C2 and C10 it asked whether one layer is
# the *only* route, which fails a model that has the paper's circuit twice. It passed C3 by choosing
# another layer than the paper's, left out most of the MLPs in C5b, and counted C7a, which cannot
# fail. Those tests stay *on record* under their true questions, and decide nothing.
#
# Version 2 keeps the thresholds. Its tests were written with version 1's results known, and were
# fixed on hand-built and untrained models before they were run on trained ones.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"  # None skips a model
n = 1000  # graphs in each population
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import json
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from random import Random

import pandas as pd
import torch
from IPython.display import display

import helpers
from helpers import drawing, files
from helpers.analysis import backtracking, calibration, claims, measurements, verdicts
from helpers.analysis.claims import gains_at_path, read
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.measurements import TARGETS, edge_attention, edge_steps
from helpers.analysis.pairs import pattern_distance, population
from helpers.analysis.verdicts import BOTH, CAUSAL, NEITHER, VERDICT, Claim, Test
from helpers.models.batches import EDGE_PARTS
from helpers.running import agreement
from helpers.running.agreement import Judged
from helpers.stats import Check, estimate
from helpers.tasks.changes import change_edge, change_goal, swap_edges
from helpers.tasks.sampling import NoSuchProblem

# %%
tree_model = helpers.load(trees) if trees else None
scc_model = helpers.load(scc) if scc else None
models = [planner for planner in (tree_model, scc_model) if planner]

# %% [markdown] tags=["report-71", "folded"]
# **Do the tests work?** First we try them where the answer is known. The weights of the
# [hand-built models](handbuilt.ipynb) are written down, so we know what each one does. A test must
# support its claim on a model that has the circuit by design. It must refute it on one that lacks
# the circuit, and on an untrained model.
#
# `plain` copies the goal in layer 0 and goes back an edge in each of layers 1 to 3. `late` does it
# all a layer later, and `gap` skips layer 2. `colon` runs the search twice, and `neighbour` keeps
# each edge on the next one's tokens. C10 uses the tests of C1 and C2. The other tests have no such
# control. That includes C7b, since no hand-built model minds the order of the edges.

# %% tags=["report-71", "folded"]
known_answers = calibration.calibrate()
wrong = (known_answers["found"] != known_answers["expected"]).sum()
print(f"{wrong} of these {len(known_answers)} verdicts differ from the known answer.")
known_answers.set_index(["claim", "decides", "model"])

# %% [markdown]
# ## How a claim is tested
#
# A `Test` has a question, the verdicts that it decides, and a function from a model and a number of
# graphs to a list of checks. The functions that were calibrated above are in
# [backtracking.py](../helpers/analysis/backtracking.py) and
# [claims.py](../helpers/analysis/claims.py), and the others are here.
#
# `verdicts.run` runs a test. Unless the test brings its own controls, it is run again on an
# untrained model, with a quarter as many graphs. A model that ignores the change which a test makes
# has failed it. A model that is too small to pose the test gets the verdict "not applicable".
#
# A function marked `@cache` remembers its results, so that several claims can share them. If you
# change a model, run the notebook again from here.


# %%
@cache
def untrained(planner):
    return planner.untrained()


def judge(id, text, planner, *tests, min_layers, note=""):
    """Run a claim's tests on n graphs. `note` says why a verdict has no test."""
    at_hand = planner is not None and planner.config.layers >= min_layers
    results = [
        (test, verdicts.run(test.measure, planner, n, untrained(planner)) if at_hand else [])
        for test in tests
    ]
    return Claim(id, text, results, note, calibration.calibrated(id))


# %% [markdown]
# `draw` shows a claim's checks, under the questions that they answer. The passing range is green.


# %%
def draw(claim):
    checks, headings = [], []
    for test, its_checks in claim.results:
        checks += its_checks
        headings += [f"{' and '.join(test.decides) or 'on record'}: {test.question}"] * len(
            its_checks
        )
    record = claim.record()
    title = f"{claim.id}: {record['verdict']}; causal: {record['causal']}"
    return drawing.checks(checks, title, headings=headings)


# %% [markdown]
# ## What the tests share
#
# Many tests use *pairs*: a *clean* problem, and a *corrupted* one with another goal or one other
# edge. Their right paths part at the *fork*. To *patch* is to copy an activation from the clean run
# into the corrupted one. A patch's *effect* is 0 if the model's choice at the fork stays as in the
# corrupted run, and 1 if it becomes as in the clean run. The [glossary](../docs/glossary.md) has
# more.


# %%
@cache
def goal_pairs(planner, n):
    return population(planner, change_goal, planner.task.main_family, n)


@cache
def edge_pairs(planner, n, hops):
    """The changed edge is `hops` steps back from the goal. `None` is any edge of the path."""
    return population(planner, partial(change_edge, hops=hops), planner.task.main_family, n)


def long_problems(planner, n, shortest=4, **options):
    """Problems whose paths have at least `shortest` edges."""
    return planner.sample(planner.task.main_family, n, lengths=range(shortest, 64), **options)


# %%
FEWER = backtracking.MOST  # the most graphs for a test that reruns whole prompts many times


def best_head(values):
    """From (graph, head) values, the estimate for the head with the highest mean."""
    return estimate(values[:, values.mean(0).argmax()])


# %% [markdown]
# ## C1, C2 and C10: the backtracking heads
#
# The paper says that the model searches backward. Layer 0 reads the goal, and layer k reads the
# edge k steps back from it. We call a head of layer k a *backtracking head* if it gives that target
# at least half the attention that the layer's best head does. They are found on other graphs than
# those of the tests. Each claim is asked three questions.
#
# **Do they attend there?** This is what the paper shows, so it decides the verdict. We average over
# the path positions that have yet to walk the edge. A model may keep an edge on the tokens of the
# next one in the list, and attention to those counts.
#
# **Is what they read enough?** This decides the causal verdict. Take pairs that differ only in the
# goal, or in the edge k steps back. A *knockout* sets some attention to zero. We knock out all
# attention to the changed goal or edge, except that of the layer's backtracking heads, and count
# the pairs in which the model still gets *both* problems right. In the control no head may read it.
# The fork is at most three edges from the goal, which is as far as two steps back can decide.
#
# **Is it the only route?** This is version 1's test. Patch the heads' output at the path positions,
# and count the pairs in which the model *turns*: it took the corrupted problem's right step before,
# and takes the clean one's now. Any second route still carries the corrupted answer, so a model can
# use these heads and fail. The next two cells are for this question.

# %%
GRAPHS_FOR_HEADS = min(n, 250)


@cache
def attention_to_targets(planner):
    """The start's mean attention to each of `TARGETS`: (layer, head, target)."""
    batch = planner.encode_prompts(long_problems(planner, GRAPHS_FOR_HEADS, seed=1))
    return measurements.start_attention(planner, batch).mean(0)


def backtracking_heads(planner, layer):
    attention = attention_to_targets(planner)[layer, :, layer]  # target k is k steps back
    return (attention >= attention.max() / 2).nonzero()[:, 0].tolist()


# %%
@cache
def share_turned(planner, n, layer):
    """The share of pairs that the layer's backtracking heads turn, by where they are patched."""
    pairs = edge_pairs(planner, n, layer) if layer else goal_pairs(planner, n)
    heads = backtracking_heads(planner, layer)
    clean_output = read(planner, pairs.clean, "z", [layer])[layer]
    places = {
        "path positions": pairs.clean.path,
        "and the colon": pairs.clean.path | pairs.clean.colon,
    }
    shares = {}
    for place, where in places.items():
        edits = [Edit(Site("z", layer, where, head), clean_output) for head in heads]
        logits = intervene(planner, pairs.corrupted, edits)
        shares[place] = estimate(pairs.turned(logits))
    return shares


# %%
def layers_turn_the_model(planner, n, layers):
    checks = []
    for layer in layers:
        name = f"share turned by layer {layer}'s output, {TARGETS[layer]} changed"
        checks.append(Check(name, share_turned(planner, n, layer)["path positions"], 0.8))
    return checks


def search_tests(*layers):
    return [
        Test("Do they attend there?", VERDICT, partial(backtracking.heads_attend, layers=layers)),
        Test(
            "Is what they read enough?", CAUSAL, partial(backtracking.heads_suffice, layers=layers)
        ),
        Test("Is it the only route?", NEITHER, partial(layers_turn_the_model, layers=layers)),
    ]


# %%
c1 = judge(
    "C1",
    "Layer 0 copies the goal to the path positions.",
    tree_model,
    *search_tests(0),
    min_layers=1,
)
draw(c1)

# %%
c2 = judge(
    "C2",
    "Layer 1 reads the edge into the goal, layer 2 the edge into its parent.",
    tree_model,
    *search_tests(1, 2),
    min_layers=3,
)
draw(c2)

# %%
c10 = judge(
    "C10",
    "The same goal, one-back and two-back heads appear in layers 0, 1 and 2.",
    scc_model,
    *search_tests(0, 1, 2),
    min_layers=3,
)
draw(c10)

# %% [markdown] tags=["report-73", "folded"]
# **The colon.** Why might the backtracking heads not be the only route? The `:` between goal and
# start can see the goal too, so it can run a second copy of the search. That would weaken any patch
# of the path positions alone. Here are the shares of pairs that those heads turn when patched at
# the path positions, and at the colon as well. This decides no verdict.


# %% tags=["report-74", "folded"]
def colon_table(models, n):
    columns = {}
    for planner in models:
        for layer in range(min(3, planner.config.layers)):
            with suppress(NoSuchProblem):
                for place, share in share_turned(planner, n, layer).items():
                    column = columns.setdefault((planner.task.name, place), {})
                    column[f"layer {layer}"] = str(share)
    return pd.DataFrame(columns)


colon_table(models, n)

# %% [markdown] tags=["report-75", "folded"]
# **Several routes at once?** The paper never patched its strongly connected model. Take two starts
# whose shortest paths enter one goal by different edges. Give the first start the output that the
# backtracking heads of layers 1 and 2 wrote at the second. The control gives it their output for
# another goal. If the heads followed only the route that their own start needs, the two patches
# would mislead equally.


# %%
def with_other_route_and_goal(planner, n):
    """Problems, each with a start that reaches its goal by another edge, and with another goal."""
    rng = Random(0)
    for problem in islice(planner.stream(planner.task.main_family), 20 * n):
        if len(problem.path) <= 3 or len(problem.children[problem.start]) == 1:
            continue
        edges, start, goal = problem.edges, problem.start, problem.goal
        other_goal = rng.choice([node for node in problem.children if node not in (start, goal)])
        far = [node for node, distance in problem.distance.items() if distance > 2]
        routes = [helpers.Problem(edges, node, goal) for node in far]
        other_routes = [route for route in routes if route.path[-2] != problem.path[-2]]
        if other_routes:
            yield problem, rng.choice(other_routes), helpers.Problem(edges, start, other_goal)


def first_step_is_right(planner, batch, edits):
    answers = intervene(planner, batch, edits).argmax(-1).tolist()
    right = []
    for problem, answer in zip(batch.problems, answers, strict=True):
        token_of = planner.encoder.step_ids(problem)
        right.append(answer in [token_of[node] for node in problem.right_steps(problem.start)])
    return right


# %% tags=["report-76", "folded"]
def routes_table(planner, n):
    triples = islice(with_other_route_and_goal(planner, n), n)
    batch, other_route, other_goal = map(planner.encode_prompts, zip(*triples, strict=True))
    sites = [
        Site("z", layer, batch.path, head)
        for layer in (1, 2)
        for head in backtracking_heads(planner, layer)
    ]
    patches = {
        "unpatched": [],
        "another route's": [Edit(site, other_route) for site in sites],
        "another goal's": [Edit(site, other_goal) for site in sites],
    }
    shares = {
        name: str(estimate(first_step_is_right(planner, batch, edits)))
        for name, edits in patches.items()
    }
    return pd.DataFrame(shares, [f"first step right, {len(batch):,} graphs"])


if c10.record()["n"]:  # C10 was measured, so the model has the layers and the long paths
    display(routes_table(scc_model, n))

# %% [markdown]
# ## C3: several edges at once
#
# In the paper's example, layer 3 attends to two edges of the path, 3 and 5 steps back. A layer that
# goes back one edge has only one such edge. So each measure here takes the edges 3, 4 and 5 back,
# and scores the *second* best of them. The verdict is on layer 3's attention. The causal test is
# that of C2: only layer 3 may read the changed edge.
#
# Version 1 asked whether *any* layer from 3 on brings news of several edges. Patch the residual
# stream at the path positions, first before a layer and then after it. The rise in the effect is
# the layer's *gain*. The layer need not read each edge: one token that has gathered them would do.


# %%
def layer_3_is_enough(planner, n):
    pairs = {hops: edge_pairs(planner, n, hops) for hops in (3, 4, 5)}
    return backtracking.layer_3_suffices_for_several(planner, n, pairs)


def several_edges_at_once(planner, n):
    layers = range(3, planner.config.layers)
    gains = {layer: [] for layer in layers}
    for hops in (3, 4, 5):
        pairs = edge_pairs(planner, n, hops)
        for layer, gain in gains_at_path(planner, pairs, layers).items():
            gains[layer].append(pairs.effect(gain))
    second_largest = {layer: sorted(gains[layer])[-2] for layer in layers}
    best = max(layers, key=second_largest.get)
    return [Check(f"layer {best}'s second largest gain", second_largest[best], 0.25)]


# %%
c3 = judge(
    "C3",
    "Layer 3 goes back several edges at once.",
    tree_model,
    Test("Does layer 3 attend to several?", VERDICT, backtracking.layer_3_attends_to_several),
    Test("Is what it reads of several enough?", CAUSAL, layer_3_is_enough),
    Test("Does any later layer bring news of several?", NEITHER, several_edges_at_once),
    min_layers=4,
)
draw(c3)

# %% [markdown]
# ## C4 and C8: the patching maps
#
# Here the paper's own evidence is an intervention, so one test decides both verdicts. These tests
# patch the stream that enters a layer. At layer 0 the changed token *is* the whole difference
# between two runs, so its effect is 1 in any model. Only the later layers can test anything.
#
# C4 changes the goal, and patches the goal's position or the fork's.


# %%
def goal_moves_to_fork(planner, n):
    return claims.goal_moves_to_fork(planner, goal_pairs(planner, n))


c4 = judge(
    "C4",
    "The goal's position matters at layer 0 only; after that the fork's carries the effect.",
    tree_model,
    Test("Does the effect move to the fork?", BOTH, goal_moves_to_fork),
    min_layers=2,
)
draw(c4)

# %% [markdown]
# C8 changes any one edge of the path. C8a patches that edge's tokens, and C8b measures layer 4's
# gain at the path positions.


# %%
def changed_edge_carries_effect(planner, n):
    return claims.changed_edge_carries_effect(planner, edge_pairs(planner, n, None))


c8a = judge(
    "C8a",
    "With one edge changed, its position carries the effect.",
    tree_model,
    Test("Is the effect on the edge's tokens?", BOTH, changed_edge_carries_effect),
    min_layers=2,
)
draw(c8a)


# %%
def layer_4_moves_effect(planner, n):
    return claims.layer_4_moves_effect(planner, edge_pairs(planner, n, None))


c8b = judge(
    "C8b",
    "Layer 4 moves a changed edge's effect to the path positions.",
    tree_model,
    Test("Does layer 4 bring it to the path?", BOTH, layer_4_moves_effect),
    min_layers=5,
)
draw(c8b)

# %% [markdown]
# ## C5: stopping
#
# The paper guesses that a position attends to itself once the search has come back to it. In layer
# 1 that is the path's last position, in layer 2 the one before, and so on.


# %%
def path_attention(planner, batch, edits=()):
    """Attention from the start and each step after it: (graph, layer, head, step, key)."""
    return measurements.patterns(planner, batch, slice(batch.start, None), edits)


def self_attention(batch, attention, layer):
    """Layer k's attention from the path's k-th last position to itself: (graph, head)."""
    position = batch.last - (layer - 1)
    return attention[torch.arange(len(batch)), layer, :, position - batch.start, position]


@cache
def long_paths_and_attention(planner, n):
    batch = planner.encode(long_problems(planner, n))
    return batch, path_attention(planner, batch)


# %%
def reached_positions_attend_to_themselves(planner, n):
    batch, attention = long_paths_and_attention(planner, n)
    checks = []
    for layer in (1, 2, 3):
        measured = best_head(self_attention(batch, attention, layer))
        checks.append(Check(f"self-attention in layer {layer}", measured, 0.5))
    return checks


# %% [markdown]
# Does the model use this? Knock out that self-attention, and count the answers that change there.


# %%
def self_attention_matters(planner, n):
    problems = long_problems(planner, min(n, FEWER))
    checks = []
    for layer in (1, 2, 3):
        paths = [problem.path[: len(problem.path) - (layer - 1)] for problem in problems]
        batch = planner.encode(problems, paths)
        last = batch.at(batch.last)
        edit = Edit(Site("pattern", layer, last[:, :, None] & last[:, None, :]), "zero")
        changed = intervene(planner, batch, edit).argmax(-1) != planner.last_logits(batch).argmax(
            -1
        )
        checks.append(
            Check(f"answers changed without it in layer {layer}", estimate(changed), 0.25)
        )
    return checks


# %%
c5a = judge(
    "C5a",
    "The last, second-last and third-last path positions attend to themselves in layers 1 to 3.",
    tree_model,
    Test("Do they attend to themselves?", VERDICT, reached_positions_attend_to_themselves),
    Test("Does the answer depend on it?", CAUSAL, self_attention_matters),
    min_layers=4,
)
draw(c5a)

# %% [markdown]
# The paper also guesses that the MLPs decide this. To test that, keep a path and move its goal two
# edges further on, so that the search should *not* stop there. Then give that run one MLP's output
# from the run that does stop, and see whether the self-attention follows. Any MLP below the layer
# could matter, so each is tried.


# %%
@cache
def rises_in_self_attention(planner, n):
    """By layer: the rise in the run that stops, and a list of the rises from each MLP below."""
    stops, goes_on = claims.stopping_and_going_on(planner, n)
    before, stopped = path_attention(planner, goes_on), path_attention(planner, stops)

    def rise(after, layer):
        return best_head(self_attention(stops, after, layer) - self_attention(stops, before, layer))

    rises = {}
    for layer in (1, 2, 3):
        sites = [Site("mlp_out", mlp, stops.at(stops.last - (layer - 1))) for mlp in range(layer)]
        patched = (path_attention(planner, goes_on, [Edit(site, stops)]) for site in sites)
        rises[layer] = rise(stopped, layer), [rise(after, layer) for after in patched]
    return rises


def mlp_check(planner, n, layer, mlp):
    _, measured = rises_in_self_attention(planner, n)[layer]
    _, control = rises_in_self_attention(untrained(planner), max(8, n // 4))[layer]
    name = f"rise in layer {layer}'s self-attention from MLP {mlp}"
    return Check(name, measured[mlp], 0.25, control=control[mlp])


# %% [markdown]
# The verdict takes the best MLP for each layer. A layer whose self-attention does not rise by the
# threshold even in the run that stops has nothing to explain, and gets no check. Version 1 tried
# only the MLP just before each layer, which is the paper's own guess at which one it is.
#
# Only at the goal itself does stopping change the answer: the path ends. So the causal test asks
# whether MLP 0's output there ends a path that should go on.


# %%
def some_mlp_decides(planner, n):
    return [
        mlp_check(planner, n, layer, mlp=by_mlp.index(max(by_mlp)))
        for layer, (stopped, by_mlp) in rises_in_self_attention(planner, n).items()
        if stopped.value >= 0.25
    ]


def mlp_just_before_decides(planner, n):
    return [mlp_check(planner, n, layer, layer - 1) for layer in (1, 2, 3)]


def earlier_mlp_decides(planner, n):
    return [mlp_check(planner, n, layer, mlp) for layer in (2, 3) for mlp in range(layer - 1)]


# %%
c5b = judge(
    "C5b",
    "The MLPs decide when backtracking stops.",
    tree_model,
    Test("Where a layer stops, does an MLP make it?", VERDICT, some_mlp_decides),
    Test("Does MLP 0 end the path?", CAUSAL, claims.mlp_0_ends_the_path),
    Test("Is it the MLP just before, in all three layers?", NEITHER, mlp_just_before_decides),
    Test("Is it an earlier MLP?", NEITHER, earlier_mlp_decides),
    min_layers=4,
    note="The verdict covers only the layers that stop by attending to themselves.",
)
draw(c5b)

# %% [markdown]
# ## C6 and C7: backtracking among the edges
#
# In the paper's example, an edge's target token reads the edge k above it in layer k. A token sees
# only those before it. So C6 lists the edges *forward*, from the root down, which puts every
# ancestor's edge in view and gives the claim its best chance. The control is the attention to as
# many unrelated edges.
#
# Does the model use this? Knock out the attention of every edge to its ancestors' edges, and count
# the first steps that are lost. An untrained model has few right steps to lose.


# %%
def first_steps_lost(planner, batch, hidden, layers):
    """The share of first steps lost when the (query, key) pairs in `hidden` are knocked out."""
    edits = [Edit(Site("pattern", layer, hidden), "zero") for layer in layers]
    before = torch.tensor(first_step_is_right(planner, batch, []))
    after = torch.tensor(first_step_is_right(planner, batch, edits))
    return estimate(before.float() - after.float())


@cache
def ancestors_matter(planner, n):
    batch = planner.encode_prompts(long_problems(planner, min(n, FEWER), order="forward"))
    layers = range(min(4, planner.config.layers))
    lost = first_steps_lost(planner, batch, edge_steps(batch) > 0, layers)
    return [Check("first steps lost without attention to ancestors, layers 0 to 3", lost, 0.25)]


# %%
c6a = judge(
    "C6a",
    "Edge tokens attend to their ancestors' edges, further back by layer.",
    tree_model,
    Test("Do they attend there?", VERDICT, claims.edges_attend_to_ancestors),
    Test("Does the answer depend on it?", CAUSAL, ancestors_matter),
    min_layers=4,
)
draw(c6a)

# %% [markdown]
# What does a target token then *hold*? Pick one node on each path. A linear probe tries to name its
# grandparent from the stream at its token, after layer 2. The probe is fitted on n graphs, and
# marked on n others. A knockout then stops layers 0 to 2 from attending to the ancestors' edges.
# With n under about a hundred, the probe has too little to learn from and reads too low. The causal
# test is that of C6a.

# %%
c6b = judge(
    "C6b",
    "Edge tokens come to hold their ancestors.",
    tree_model,
    Test("Can a probe read them?", VERDICT, claims.edges_hold_ancestors),
    Test("Does the answer depend on it?", CAUSAL, ancestors_matter),
    min_layers=3,
)
draw(c6b)

# %% [markdown]
# Listed *backward*, every edge comes before its ancestors, so it cannot attend to them. C7a thus
# holds by construction, in any model. It is no evidence about this one, and gets no verdict. The
# check on record asks only whether this model has any edge backtracking to lose.


# %%
def backward_order_hides_ancestors(planner, n):
    forward = claims.grandparent_probe(planner, n, order="forward")
    backward = claims.grandparent_probe(planner, n, order="backward")
    lost = forward.float() - backward.float()
    return [Check("probe accuracy lost from forward to backward", estimate(lost), 0.25)]


c7a = judge(
    "C7a",
    "Edge backtracking vanishes when edges are listed backward.",
    tree_model,
    Test("Is there any to lose?", NEITHER, backward_order_hides_ancestors),
    min_layers=3,
    note="It holds by construction, since no token sees a later one, and so is no evidence.",
)
draw(c7a)

# %%
c7b = judge(
    "C7b",
    "With edges listed backward, the model still finds the path.",
    tree_model,
    Test("Is the path right?", VERDICT, claims.solves_backward_order),
    min_layers=1,
    note="It is about accuracy, and names no part for the model to use.",
)
draw(c7b)

# %% [markdown]
# ## C9: the last two layers
#
# C9a looks at layer 4 from two steps along the path. It counts attention in *even shares*: what
# each edge would get if all got the same. An edge is attended to if it gets at least half a share.
# The two edges just walked should get under a quarter of one. An untrained model attends to
# everything too, so the first check need not beat it. Only the second tells the two models apart.


# %%
def shares_after_two_steps(planner, n):
    """Layer 4's even shares for the two edges just walked, and for the others: (graph, edge)."""
    batch, attention = long_paths_and_attention(planner, n)
    by_token = attention[:, 4, :, 2].mean(1)
    places = range(len(batch.problems[0].edges))
    by_edge = torch.stack([(by_token * (batch.edge_index == place)).sum(1) for place in places], 1)
    shares = by_edge * planner.config.edges
    walked = torch.tensor(
        [[target in problem.path[1:3] for _, target in problem.edges] for problem in batch.problems]
    )
    return shares[walked].view(n, -1), shares[~walked].view(n, -1)


# %%
def layer_4_skips_walked_edges(planner, n):
    walked, others = shares_after_two_steps(planner, n)
    attended = (others >= 0.5).float().mean(1)
    return [
        Check("other edges attended to", estimate(attended), 0.8, beat_control=False),
        Check("the previous two edges' share", estimate(walked.mean(1)), 0.25, upper=True),
    ]


c9a = judge(
    "C9a",
    "In layer 4 the path positions attend to every edge but the previous two.",
    tree_model,
    Test("Is that the pattern?", VERDICT, layer_4_skips_walked_edges),
    min_layers=5,
    note="The paper gives this pattern no job, so there is no use of it to test.",
)
draw(c9a)

# %% [markdown]
# C9b swaps two edges in the list. Attention that follows an edge to its new place has not moved.


# %%
def swap_upsets_layer_5(planner, n):
    problems, rng = planner.sample(planner.task.main_family, n), Random(0)
    swapped = [swap_edges(problem, rng) for problem in problems]
    moved = pattern_distance(planner, problems, swapped)  # (graph, layer, head)
    return [Check("share of layer 5's attention that moves", best_head(moved[:, 5]), 0.25)]


c9b = judge(
    "C9b",
    "Swapping two edges upsets layer 5's pattern.",
    tree_model,
    Test("Does the attention move?", VERDICT, swap_upsets_layer_5),
    min_layers=6,
    note="The paper gives this pattern no job, so there is no use of it to test.",
)
draw(c9b)

# %% [markdown]
# ## C11: looking both ways
#
# In a strongly connected graph, does an edge B>C read both the edges before it, A>B, and those
# after it, C>D? For each direction, the head and the token of the edge that show it most are found
# on other graphs. The control is the attention to as many unrelated edges.


# %%
def attention_to_neighbours(planner, problems, layers, parts):
    """By direction and part, attention to neighbours and to others: (2, graph, layer, head)."""
    found = {(direction, part): [] for direction in ("A>B", "C>D") for part in parts}
    for _, chunk in planner.encode_prompts(problems).chunks():
        patterns = torch.stack(list(read(planner, chunk, "pattern", layers).values()), 1)
        before = edge_steps(chunk)
        after = before.mT
        neighbours = {"A>B": before == 1, "C>D": after == 1}
        others = (before > 1) & (after > 1)
        for (direction, part), chunks in found.items():
            chunks.append(edge_attention(patterns, chunk.part(part), neighbours[direction], others))
    return {key: torch.cat(chunks, 1) for key, chunks in found.items()}


def best_readers(planner, n):
    """For each direction, the part of an edge, the layer and the head that attend there most."""
    problems = planner.sample(planner.task.main_family, n, seed=1)
    found = attention_to_neighbours(planner, problems, range(planner.config.layers), EDGE_PARTS)
    means = pd.concat(
        {key: pd.DataFrame(neighbours.mean(0)).stack() for key, (neighbours, _) in found.items()}
    )
    return {direction: means[direction].idxmax() for direction in ("A>B", "C>D")}


# %%
def edges_look_both_ways(planner, n):
    readers = best_readers(planner, min(n, 100))
    parts = sorted({part for part, _, _ in readers.values()})
    layers = sorted({int(layer) for _, layer, _ in readers.values()})
    problems = planner.sample(planner.task.main_family, n)
    found = attention_to_neighbours(planner, problems, layers, parts)
    checks = []
    for direction, (part, layer, head) in readers.items():
        neighbours, others = found[direction, part][:, :, layers.index(layer), head]
        name = f"attention to {direction} (control: unrelated edges)"
        checks.append(Check(name, estimate(neighbours), 0.25, control=estimate(others)))
    return checks


# %% [markdown]
# The causal test knocks out each direction in turn, in every layer.


# %%
def both_ways_matter(planner, n):
    batch = planner.encode_prompts(long_problems(planner, min(n, FEWER)))
    before, layers = edge_steps(batch) == 1, range(planner.config.layers)
    checks = []
    for direction, hidden in {"A>B": before, "C>D": before.mT}.items():
        lost = first_steps_lost(planner, batch, hidden, layers)
        checks.append(Check(f"first steps lost without attention to {direction}", lost, 0.25))
    return checks


c11 = judge(
    "C11",
    "An edge B>C attends both to A>B and to C>D.",
    scc_model,
    Test("Does it attend both ways?", VERDICT, edges_look_both_ways),
    Test("Does the answer depend on each?", CAUSAL, both_ways_matter),
    min_layers=1,
)
draw(c11)

# %% [markdown]
# ## Verdicts

# %%
judged = [c1, c2, c3, c4, c5a, c5b, c6a, c6b, c7a, c7b, c8a, c8b, c9a, c9b, c10, c11]
records = [claim.record() for claim in judged]
files.write(Path(out, "claims.json"), json.dumps(records, indent=1) + "\n")

# %% [markdown] tags=["report-72"]
# Open a claim to see its checks. The shipped models were selected for the attention in C1, C2 and
# C10, so for those claims only the causal verdict is evidence.

# %% tags=["report-72"]
TREES, SCC = "tree model", "strongly connected model"
by_id = {claim.id: Judged(claim, SCC if claim.id in ("C10", "C11") else TREES) for claim in judged}
agreement.claim_list(list(by_id.values()))

# %% [markdown] tags=["report-72", "folded"]
# **How far to trust them.** `claims.json` has every check. The tests of both verdicts of C1, C2, C3
# and C10, and the causal ones of C5a, C6 and C11, use at most 250 graphs, whatever n is.
#
# "Known-answer control" names the verdicts whose tests were calibrated above. For the
# others we have no pair of models, one with the circuit and one without, so trust them less.
#
# **All the verdicts depend on our recipe.** It grows the model a layer at a time, which favours a
# circuit that goes back one edge in each layer. The tests of C6, C8a, C9 and C11 also look for an
# edge on its own tokens, and a model need not keep it there. "Does it recur?" shows what is learnt
# with another recipe.

# %% [markdown] tags=["report-77", "folded"]
# **From verdicts to agreement.** Each of the paper's figures is judged by the plain verdicts on the
# claims that the paper reads from it. This run *agrees* if all of them are supported, and
# *disagrees* if all are refuted. It *agrees in part* if any is supported or partly so, and is
# otherwise *undecided*. The main claim is C1, C2 and C10, by the same rule. Figure 1 shows only the
# two tasks, so its test is that each model solves its own, on graphs of 16 nodes.


# %% tags=["report-77", "folded"]
def solves_its_task(planner, n):
    if planner.config.nodes < 16:
        return []
    problems = planner.sample(planner.task.main_family, min(n, FEWER), nodes=16)
    right = map(helpers.Problem.is_shortest, problems, planner.solve(problems))
    return [Check("whole path right", estimate(list(right)), 0.95)]


solves = Test("Is the path right?", VERDICT, solves_its_task)
for id, graphs, planner, model in (
    ("T1", "trees", tree_model, TREES),
    ("T2", "strongly connected graphs", scc_model, SCC),
):
    text = f"A small transformer finds shortest paths in {graphs} of 16 nodes."
    by_id[id] = Judged(judge(id, text, planner, solves, min_layers=1), model)
agreement.claim_list([by_id["T1"], by_id["T2"]])

# %%
SHOWN_IN_FIGURE = {
    1: ["T1", "T2"],
    2: ["C4"],
    3: ["C1", "C2", "C3", "C5a", "C6a", "C9a"],
    4: ["C8a", "C8b"],
    5: ["C10"],
}
shown = {number: [by_id[id] for id in ids] for number, ids in SHOWN_IN_FIGURE.items()}

# %% tags=["report-13"]
agreement.on_figure(1, shown[1])

# %% tags=["report-33"]
agreement.on_figure(2, shown[2])

# %% tags=["report-42"]
agreement.on_figure(3, shown[3])

# %% tags=["report-51"]
agreement.on_figure(4, shown[4])

# %% tags=["report-63"]
agreement.on_figure(5, shown[5])

# %% tags=["report-77"]
display(
    agreement.main_claim([by_id[id] for id in ("C1", "C2", "C10")]),
    agreement.differences([by_id[claim.id] for claim in judged]),
    agreement.on_figures(shown),
)

# %% [markdown]
# `circuit.json` names the target that each layer attends to most, for sweeps to compare.


# %%
def main_targets(planner):
    try:
        by_best_head = attention_to_targets(planner).amax(1)
    except NoSuchProblem:  # the model's graphs are too small for long paths
        return {}
    targets = {}
    for layer, attention in enumerate(by_best_head):
        targets[f"layer {layer} target"] = TARGETS[attention.argmax()]
        targets[f"layer {layer} mass"] = round(float(attention.max()), 2)
    return targets


circuit = {planner.task.name: main_targets(planner) for planner in models}
files.write_record(Path(out, "circuit.json"), **circuit)

# %% [markdown] tags=["report-200", "folded"]
# ## How our set-up differs from the paper's
#
# **The differences.** This describes the `trees` and `scc` models. `original` drops the first
# four points; the table below names this run's preset.
#
# - **Growth.** Our models start with two layers on six nodes and gain a layer a stage. The tree
#   model starts from layers 0 and 3, which settles where it looks up a node's children. Learned
#   positions start as sinusoids.
# - **Selection.** The recipe, and the strongly connected model's seed, were chosen for accuracy and
#   for the attention of layers 0 to 2.
# - **Optimiser.** Muon with a schedule, in bf16 if the machine has it, where the authors used AdamW
#   at a constant rate.
# - **Queries.** Many queries share each edge list, with inner nodes as goals and starts. Steps that
#   offer no choice are weighted 0.3 in the loss, and tied steps share the target.
# - **Trees.** The paper's appear to have been `uniform`. Ours are mostly `deep`, in three edge
#   orders, with some smaller graphs and at the end more of the hardest, and the claims are tested
#   on `deep` ones.
# - **Strongly connected graphs.** The paper gives no generator or edge count. Ours are built by
#   ears, with 24 edges, and training favours long paths.
# - **The example** is a reconstruction from the edges that the paper's text names.

# %% [markdown] tags=["report-200", "folded"]
# **Versions, seeds and checkpoints.**
#
# Evaluation graphs have seed 0. The backtracking heads, and the heads for C11, are chosen on graphs
# with seed 1; elsewhere a best head, layer or MLP is chosen on the test graphs.


# %% tags=["report-201", "folded"]
def provenance(planner):
    recipe = planner.info["recipe"]  # None for weights that were imported or edited
    preset = recipe["preset"] if recipe else "not recorded"
    run = {key: planner.info[key] for key in ("seed", "step", "machine", "commit")}
    sha256 = files.sha256(planner.path) if planner.path else "no file"  # a hand-built model
    return {"preset": preset, "sha256": sha256, **run}


libraries = ("planning-circuits", "torch", "transformer-lens", "numpy", "networkx", "scikit-learn")
print(", ".join(f"{name} {metadata.version(name)}" for name in libraries))
with pd.option_context("display.max_colwidth", None):
    display(pd.DataFrame({planner.task.name: provenance(planner) for planner in models}))
