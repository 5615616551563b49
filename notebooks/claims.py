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
# The paper argues from one or two examples. Here each claim becomes one or more *checks*. A check
# is a measurement on held-out graphs, with a 95% interval, a control and a threshold. The control
# is an untrained model unless stated. A check that asks for "at least" must also beat its control.
#
# - A claim is **supported** if every check's whole interval passes.
# - It is **partly** supported if every check comes half way, or most pass.
# - Otherwise it is **refuted**. A verdict is about these models, not the paper's.
#
# The thresholds were fixed before the tests were first run: 0.8 for "carries the effect", 0.1 for
# "has little effect", 0.5 for "attends to" or "holds", 0.25 for one effect among several, and 0.95
# for finding the path.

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
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import pandas as pd
import torch
from IPython.display import display

import helpers
from helpers import drawing, files
from helpers.analysis import measurements, patching
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.measurements import TARGETS, edge_attention, edge_steps
from helpers.analysis.pairs import MIN_GAP, NoGap, pattern_distance, population
from helpers.models.batches import EDGE_PARTS
from helpers.stats import UNDEFINED, Check, claim_record, estimate
from helpers.tasks.changes import change_edge, change_goal, swap_edges
from helpers.tasks.sampling import NoSuchProblem

# %%
tree_model = helpers.load(trees) if trees else None
scc_model = helpers.load(scc) if scc else None
models = [planner for planner in (tree_model, scc_model) if planner]

# %% [markdown]
# ## How a claim is tested
#
# Each claim has a *test*: a function from a model and a number of graphs to a list of checks.
# A model that ignores the change which a test makes has failed it. A model whose graphs are too
# small to pose the test gets no checks, and the verdict "not applicable".


# %%
def run_test(test, planner, n):
    try:
        return test(planner, n)
    except NoGap:
        return [Check("logit gap", UNDEFINED, MIN_GAP)]
    except NoSuchProblem:
        return []


# %% [markdown]
# Unless a test brings its own controls, it is run again on an untrained model, with a quarter as
# many graphs.
#
# A function marked `@cache` remembers its results, so that several claims can share them. If you
# change a model, run the notebook again from here.


# %%
@cache
def untrained(planner):
    return planner.untrained()


def with_controls(checks, test, planner, n):
    if all(check.control.n for check in checks):
        return checks
    controls = run_test(test, untrained(planner), max(8, n // 4))
    controlled = [
        replace(check, control=control.measured)
        for check, control in zip(checks, controls, strict=False)
    ]
    return controlled + checks[len(controlled) :]  # the untrained model may give fewer checks


# %% [markdown]
# `judge` puts these together, and `draw` shows its result. The passing range is green.


# %%
class Claim(NamedTuple):
    id: str
    text: str
    checks: list[Check]

    @property
    def record(self):
        """The verdict and its figures, as claims.json stores them."""
        return claim_record(self.id, self.text, self.checks)


def judge(id, text, test, planner, n, *, min_layers):
    if planner is None or planner.config.layers < min_layers:
        return Claim(id, text, [])
    checks = run_test(test, planner, n)
    return Claim(id, text, with_controls(checks, test, planner, n))


# %%
def draw(claim):
    return drawing.checks(claim.checks, f"{claim.id}: {claim.record['verdict']}")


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


# %% [markdown]
# `read` runs a batch only as far as the highest layer asked for. Reading the clean run once, and
# patching from the result as often as needed, is quicker than running it again for each patch.


# %%
@torch.no_grad()
def read(planner, batch, name, layers, edits=()):
    """A site's activation at every position, by layer."""
    hooks = {layer: Site(name, layer).hook for layer in layers}
    chunks = [found for _, found in activations(planner, batch, list(hooks.values()), edits)]
    return {
        layer: torch.cat([chunk[hook] for chunk in chunks]).float().cpu()
        for layer, hook in hooks.items()
    }


def best_head(values):
    """From (graph, head) values, the estimate for the head with the highest mean."""
    return estimate(values[:, values.mean(0).argmax()])


# %% [markdown]
# ## C1, C2 and C10: the backtracking heads
#
# The paper says that the model searches backward. Layer 0 reads the goal, and layer k reads the
# edge k steps back from it. We call a head of layer k a *backtracking head* if it gives that target
# at least half the attention that the layer's best head does. They are found on other graphs than
# those of the tests.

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


# %% [markdown]
# The shipped models were *selected* for this attention, so attention is no evidence here. The test
# is an intervention. For layer 0, take pairs with different goals. For layer k, take pairs that
# differ only in the edge k steps back. Patch the output of the layer's backtracking heads at the
# path positions, and count the pairs in which the model *turns*: it took the corrupted problem's
# right step before, and takes the clean one's now.
#
# The verdicts use the path positions alone. The second patch is for "The colon", below.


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


def layer_turns_the_model(planner, n, layer):
    name = f"share turned by layer {layer}'s output, {TARGETS[layer]} changed"
    return Check(name, share_turned(planner, n, layer)["path positions"], 0.8)


# %%
def goal_is_copied(planner, n):
    return [layer_turns_the_model(planner, n, 0)]


c1 = judge(
    "C1",
    "Layer 0 copies the goal to the path positions.",
    goal_is_copied,
    tree_model,
    n,
    min_layers=1,
)
draw(c1)


# %%
def search_goes_back(planner, n):
    return [layer_turns_the_model(planner, n, layer) for layer in (1, 2)]


c2 = judge(
    "C2",
    "Layer 1 reads the edge into the goal, layer 2 the edge into its parent.",
    search_goes_back,
    tree_model,
    n,
    min_layers=3,
)
draw(c2)


# %%
def same_heads_appear(planner, n):
    return goal_is_copied(planner, n) + search_goes_back(planner, n)


c10 = judge(
    "C10",
    "The same goal, one-back and two-back heads appear in layers 0, 1 and 2.",
    same_heads_appear,
    scc_model,
    n,
    min_layers=3,
)
draw(c10)

# %% [markdown] tags=["report-73"]
# **The colon.** This follow-up was added after the verdicts were seen, and does not change them.
# The `:` between goal and start can see the goal too, so it can run a second copy of the search.
# That would weaken any patch of the path positions alone. Here are the shares of pairs turned in
# C1, C2 and C10 when the same heads are patched at the colon as well.


# %% tags=["report-74"]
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

# %% [markdown] tags=["report-75"]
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


# %% tags=["report-76"]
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


if c10.record["n"]:  # C10 was measured, so the model has the layers and the long paths
    display(routes_table(scc_model, n))

# %% [markdown]
# ## C3: several edges at once
#
# Patch the residual stream at the path positions, first before a layer and then after it. The rise
# in the effect is the layer's *gain*: the news of the change that it brings to those positions.


# %%
def gains_at_path(planner, pairs, layers):
    """Each pair's gain in logits, by layer, for a range of layers above layer 0."""
    last = planner.config.layers - 1
    patched = range(layers.start - 1, min(layers.stop, last))
    held_after = {last: pairs.gap}  # after the last layer, the path holds the whole answer
    for layer, clean_stream in read(planner, pairs.clean, "resid_post", patched).items():
        edit = Edit(Site("resid_post", layer, pairs.clean.path), clean_stream)
        held_after[layer] = pairs.recovered(intervene(planner, pairs.corrupted, edit))
    return {layer: held_after[layer] - held_after[layer - 1] for layer in layers}


# %% [markdown]
# Change the edge 3, 4 or 5 steps back. A layer that goes back one edge gains on only one of these.
# So the measure is the *second* largest of the three gains, in the layer from 3 on where that is
# highest. This shows that the layer brings news of several edges. It need not read each of them:
# one token that has gathered them would do.


# %%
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


c3 = judge(
    "C3",
    "From layer 3 on, a head goes back several edges at once.",
    several_edges_at_once,
    tree_model,
    n,
    min_layers=4,
)
draw(c3)

# %% [markdown]
# ## C4 and C8: the patching maps
#
# These tests patch the stream that enters a layer. At layer 0 the changed token *is* the whole
# difference between two runs, so its effect is 1 in any model. Only the later layers can test
# anything. C4 changes the goal.


# %%
def goal_moves_to_fork(planner, n):
    pairs = goal_pairs(planner, n)
    goal, fork = pairs.clean.part("goal"), pairs.clean.at(pairs.clean.last)
    recovered = patching.sweep(planner, pairs, [goal, fork])  # (pair, layer, place)
    later_layers = range(1, planner.config.layers)
    at_goal = [pairs.effect(recovered[:, layer, 0]) for layer in later_layers]
    at_fork = [pairs.effect(recovered[:, layer, 1]) for layer in later_layers]
    return [
        Check("largest effect at the goal after layer 0", max(at_goal), 0.1, upper=True),
        Check("smallest effect at the fork after layer 0", min(at_fork), 0.8),
    ]


c4 = judge(
    "C4",
    "The goal's position matters at layer 0 only; after that the fork's carries the effect.",
    goal_moves_to_fork,
    tree_model,
    n,
    min_layers=2,
)
draw(c4)

# %% [markdown]
# C8 changes any one edge of the path.


# %%
def changed_edge_carries_effect(planner, n):
    pairs = edge_pairs(planner, n, None)
    changed_token = pairs.clean.tokens != pairs.corrupted.tokens  # one in each row
    changed_edge = pairs.clean.edge_index == pairs.clean.edge_index[changed_token][:, None]
    clean_stream = read(planner, pairs.clean, "resid_post", [0])[0]  # what enters layer 1
    edit = Edit(Site("resid_pre", 1, changed_edge), clean_stream)
    recovered = pairs.recovered(intervene(planner, pairs.corrupted, edit))
    return [Check("effect at the changed edge, layer 1", pairs.effect(recovered), 0.8)]


c8a = judge(
    "C8a",
    "With one edge changed, its position carries the effect.",
    changed_edge_carries_effect,
    tree_model,
    n,
    min_layers=2,
)
draw(c8a)


# %%
def layer_4_moves_effect(planner, n):
    pairs = edge_pairs(planner, n, None)
    gain = gains_at_path(planner, pairs, range(4, 5))[4]
    return [Check("effect that layer 4 adds at the path positions", pairs.effect(gain), 0.25)]


c8b = judge(
    "C8b",
    "Layer 4 moves a changed edge's effect to the path positions.",
    layer_4_moves_effect,
    tree_model,
    n,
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


c5a = judge(
    "C5a",
    "The last, second-last and third-last path positions attend to themselves in layers 1 to 3.",
    reached_positions_attend_to_themselves,
    tree_model,
    n,
    min_layers=4,
)
draw(c5a)

# %% [markdown]
# The paper also guesses that the MLP of the layer before decides this. To test that, keep a path
# and move its goal two edges further on, so that the search should *not* stop there. Then give that
# run the MLP output of the run that does stop, and see whether the self-attention follows.


# %%
def mlps_decide_to_stop(planner, n):
    far_goals = long_problems(planner, n, shortest=5)
    near_goals = [helpers.Problem(far.edges, far.start, far.path[-3]) for far in far_goals]
    stops = planner.encode(near_goals)
    goes_on = planner.encode(far_goals, stops.paths)
    before = path_attention(planner, goes_on)
    checks = []
    for layer in (1, 2, 3):
        site = Site("mlp_out", layer - 1, stops.at(stops.last - (layer - 1)))
        after = path_attention(planner, goes_on, [Edit(site, stops)])
        rise = self_attention(goes_on, after, layer) - self_attention(goes_on, before, layer)
        name = f"rise in layer {layer}'s self-attention from MLP {layer - 1}"
        checks.append(Check(name, best_head(rise), 0.25))
    return checks


c5b = judge(
    "C5b",
    "The MLPs decide when backtracking stops.",
    mlps_decide_to_stop,
    tree_model,
    n,
    min_layers=4,
)
draw(c5b)

# %% [markdown]
# ## C6 and C7: backtracking among the edges
#
# In the paper's example, an edge's target token reads the edge k above it in layer k. A token sees
# only those before it. So C6 lists the edges *forward*, from the root down, which puts every
# ancestor's edge in view and gives the claim its best chance. The control is the attention to as
# many unrelated edges.


# %%
def attention_to_ancestors(planner, batch, layers):
    """By layer k, attention to the edge k above and to other edges: (2, graph, head)."""
    found = {layer: [] for layer in layers}
    for _, chunk in batch.chunks():
        above, targets = edge_steps(chunk), chunk.part("target")
        for layer, pattern in read(planner, chunk, "pattern", layers).items():
            ancestor = above == layer
            others = ((above == -1) | (above > 0)) & ~ancestor  # -1 is an edge that is not above
            found[layer].append(edge_attention(pattern[:, None], targets, ancestor, others))
    return {layer: torch.cat(chunks, 1)[:, :, 0] for layer, chunks in found.items()}


# %%
def edges_attend_to_ancestors(planner, n):
    batch = planner.encode_prompts(long_problems(planner, n, order="forward"))
    checks = []
    for layer, (ancestor, others) in attention_to_ancestors(planner, batch, (1, 2, 3)).items():
        head = ancestor.mean(0).argmax()
        name = f"layer {layer}'s attention to the edge {layer} above (control: other edges)"
        measured, control = estimate(ancestor[:, head]), estimate(others[:, head])
        checks.append(Check(name, measured, 0.25, control=control))
    return checks


c6a = judge(
    "C6a",
    "Edge tokens attend to their ancestors' edges, further back by layer.",
    edges_attend_to_ancestors,
    tree_model,
    n,
    min_layers=4,
)
draw(c6a)

# %% [markdown]
# What does a target token then *hold*? Pick one node on each path. A linear probe tries to name its
# grandparent from the stream at its token, after layer 2. The probe is fitted on n graphs, and
# marked on n others. A *knockout* then stops layers 0 to 2 from attending to the ancestors' edges.


# %%
@cache
def grandparent_questions(planner, n, order):
    """A batch of 2n graphs, a mask of one target token in each, and that node's grandparent."""
    problems = long_problems(planner, 2 * n, order=order)
    rng, node_of, grandparents = Random(0), {}, []
    for problem in problems:
        depth = rng.randrange(2, len(problem.path))
        node_of[problem] = problem.path[depth]
        grandparents.append(problem.path[depth - 2])
    batch = planner.encode_prompts(problems)
    into_node = batch.edges(lambda problem, edge: edge[1] == node_of[problem])
    return batch, into_node & batch.part("target"), torch.tensor(grandparents)


@cache
def probe_is_right(planner, n, order, knockout=False):
    """True or false for each of the n graphs that the probe is marked on."""
    batch, token, grandparents = grandparent_questions(planner, n, order)
    edits = []
    if knockout:
        ancestors = edge_steps(batch) > 0
        edits = [Edit(Site("pattern", layer, ancestors), "zero") for layer in range(3)]
    stream = read(planner, batch, "resid_post", [2], edits)[2]
    return measurements.probe(stream[token], grandparents, test=n)


# %%
def edges_hold_ancestors(planner, n):
    right = probe_is_right(planner, n, "forward")
    lost = right.float() - probe_is_right(planner, n, "forward", knockout=True).float()
    return [
        Check("probe accuracy for the grandparent", estimate(right), 0.5),
        Check("accuracy lost without attention to ancestors", estimate(lost), 0.25),
    ]


c6b = judge(
    "C6b",
    "Edge tokens come to hold their ancestors.",
    edges_hold_ancestors,
    tree_model,
    n,
    min_layers=3,
)
draw(c6b)

# %% [markdown]
# Listed *backward*, every edge comes before its ancestors, so it cannot attend to them. C7a thus
# holds by construction in any model that has edge backtracking to lose. Its check asks only whether
# this model has.


# %%
def backward_order_hides_ancestors(planner, n):
    forward = probe_is_right(planner, n, "forward")
    backward = probe_is_right(planner, n, "backward")
    lost = forward.float() - backward.float()
    return [Check("probe accuracy lost from forward to backward", estimate(lost), 0.25)]


c7a = judge(
    "C7a",
    "Edge backtracking vanishes when edges are listed backward.",
    backward_order_hides_ancestors,
    tree_model,
    n,
    min_layers=3,
)
draw(c7a)


# %%
def solves_backward_order(planner, n):
    problems = planner.sample(planner.task.main_family, n, order="backward")
    paths = planner.solve(problems)
    right = [problem.is_shortest(path) for problem, path in zip(problems, paths, strict=True)]
    return [Check("whole path right", estimate(right), 0.95)]


c7b = judge(
    "C7b",
    "With edges listed backward, the model still finds the path.",
    solves_backward_order,
    tree_model,
    n,
    min_layers=1,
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
    layer_4_skips_walked_edges,
    tree_model,
    n,
    min_layers=5,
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
    swap_upsets_layer_5,
    tree_model,
    n,
    min_layers=6,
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


c11 = judge(
    "C11",
    "An edge B>C attends both to A>B and to C>D.",
    edges_look_both_ways,
    scc_model,
    n,
    min_layers=1,
)
draw(c11)

# %% [markdown]
# ## Verdicts

# %%
claims = [c1, c2, c3, c4, c5a, c5b, c6a, c6b, c7a, c7b, c8a, c8b, c9a, c9b, c10, c11]
records = [claim.record for claim in claims]
files.write(Path(out, "claims.json"), json.dumps(records, indent=1) + "\n")


# %% tags=["report-71"]
def verdict_table(records):
    table = pd.DataFrame(records).set_index("id")
    table = table.rename(index={id: f"{id}*" for id in ("C1", "C2", "C10")})
    columns = ["claim", "verdict", "value", "interval", "control", "criterion", "n"]
    return table[columns].astype(object).fillna("")


with pd.option_context("display.max_colwidth", None):
    display(verdict_table(records))

# %% [markdown] tags=["report-72"]
# Each row shows the claim's weakest check; `claims.json` has them all.
#
# \* The shipped models were selected for the attention in C1, C2 and C10, so those verdicts rest on
# interventions.
#
# **All the verdicts depend on our recipe.** It grows the model a layer at a time, which favours a
# circuit that goes back one edge in each layer. The tests also look for an edge on its own tokens,
# and a model need not keep it there. "Does it recur?" shows what is learnt with another recipe.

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

# %% [markdown] tags=["report-200"]
# ## How our set-up differs from the paper's
#
# This describes the shipped models and `quick`. `original` drops the first four points; the table
# below names this run's preset.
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
#
# ## Versions, seeds and checkpoints
#
# Evaluation graphs have seed 0. The heads for C1, C2, C10 and C11 are chosen on graphs with seed 1;
# elsewhere a best head or layer is chosen on the test graphs.


# %% tags=["report-201"]
def provenance(planner):
    recipe = planner.info["recipe"]  # None for weights that were imported or edited
    preset = recipe["preset"] if recipe else "not recorded"
    run = {key: planner.info[key] for key in ("seed", "step", "machine", "commit")}
    return {"preset": preset, "sha256": files.sha256(planner.path), **run}


libraries = ("planning-circuits", "torch", "transformer-lens", "numpy", "networkx", "scikit-learn")
print(", ".join(f"{name} {metadata.version(name)}" for name in libraries))
with pd.option_context("display.max_colwidth", None):
    display(pd.DataFrame({planner.task.name: provenance(planner) for planner in models}))
