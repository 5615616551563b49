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
# The paper argues from one or two examples. Here each claim becomes one or more *checks*: a
# measurement on held-out graphs, with a 95% interval, a control and a threshold. A claim is
# **supported** if every check's whole interval passes; **partly** if every check comes half way, or
# most pass; and otherwise **refuted**. A check that asks for "at least" must also beat its control,
# which is an untrained model unless stated. The thresholds were fixed before the tests were first
# run: 0.8 for "carries the effect", 0.1 for "has little effect", 0.5 for "attends to" or "holds",
# 0.25 for one effect among several, and 0.95 for finding the path.
# A verdict is about these models, not the paper's.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"  # None skips a model
n = 1000  # graphs in each population
out = "results"

# %%
from helpers import parameters

parameters.check(globals())

# %%
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from random import Random

import pandas as pd
import torch
from IPython.display import display

import helpers
from helpers import files, pairs, patching, plots
from helpers.graphs import NoSuchProblem
from helpers.interventions import Edit, Site, intervene
from helpers.measurements import (
    TARGETS,
    edge_attention,
    edge_steps,
    patterns,
    probe,
    start_attention,
)
from helpers.stats import UNDEFINED, Check, claim_record, estimate

tree_model, scc_model = (helpers.load(name) if name else None for name in (trees, scc))
FAMILY = {"trees": "deep", "scc": "scc"}
records = {}

# %% [markdown]
# Each claim below is a function from a model and a number of graphs to its checks. `@claim` runs it
# on the trained model, runs it on an untrained one (on a quarter as many graphs) for the control,
# and draws the result. The passing range is green.


# %%
@cache
def untrained(planner):
    return planner.untrained()


def attempt(measure, planner, n):
    try:
        return measure(planner, n)
    except NoSuchProblem as error:  # a model that ignores the change fails; small graphs excuse it
        return (
            [Check("logit gap", UNDEFINED, pairs.MIN_GAP)] if "no logit gap" in str(error) else []
        )


def claim(id, text, planner, last_layer):
    def run(measure):
        applies = planner and last_layer < planner.config.layers
        checks = attempt(measure, planner, n) if applies else []
        if any(not check.control.n for check in checks):
            controls = attempt(measure, untrained(planner), max(8, n // 4))
            for index, control in enumerate(controls[: len(checks)]):
                checks[index] = replace(checks[index], control=control.measured)
        records[id] = claim_record(id, text, checks)
        display(plots.checks(checks, f"{id}: {records[id]['verdict']}"))

    return run


@cache
def population(planner, n, hops):
    """Pairs with the goal changed (`hops` 0), the edge so many back, or any edge (`None`)."""
    change = pairs.change_goal if hops == 0 else partial(pairs.change_edge, hops=hops)
    return pairs.population(planner, change, FAMILY[planner.config.task], n)


def long_paths(planner, n, **options):
    family = FAMILY[planner.config.task]
    return planner.encode(planner.sample(family, n, lengths=range(4, 64), **options))


def best_head(values):
    """From (graph, head) values, the estimate for the head with the highest mean."""
    return estimate(values[:, values.mean(0).argmax()])


def stream_effect(planner, some, *masks):
    """Logit difference recovered by patching the stream at each mask: (mask, layer, pair)."""
    return patching.sweep(planner, some, torch.stack(masks, 1)).permute(2, 1, 0)


# %% [markdown]
# ## C1, C2 and C10: the backtracking heads
#
# The shipped models were *selected* for this attention, so attention is no evidence here. The test
# is an intervention. For layer 0, take pairs with different goals; for layer k, pairs that differ
# only in the edge k steps back. Copy the layer's backtracking heads' output, at the path positions
# alone, from the clean run into the corrupted one, and count the pairs in which the model *turns*:
# it took the corrupted problem's right step before, and takes the clean one's now. The heads are
# found on other graphs, as those that give at least half the attention that the layer's best does.


# %%
@cache
def attention_scores(planner):
    return start_attention(planner, long_paths(planner, min(n, 250), seed=1)).mean(0)


def backtracking_heads(planner, k):
    score = attention_scores(planner)[k, :, k]
    return (score >= score.max() / 2).nonzero()[:, 0].tolist()


@cache
def turns(planner, n, k, colon):
    some = population(planner, n, k)
    where = some.clean.path | some.clean.at(some.clean.start - 1) & colon
    sites = [Site("z", k, where, head) for head in backtracking_heads(planner, k)]
    logits = intervene(planner, some.corrupted, [Edit(site, some.clean) for site in sites])
    name = f"share turned by layer {k}'s output, {TARGETS[k]} changed"
    return Check(name, estimate(some.turned(logits)), 0.8)


@claim("C1", "Layer 0 copies the goal to the path positions.", tree_model, 0)
def _(planner, n):
    return [turns(planner, n, 0, colon=False)]


@claim(
    "C2", "Layer 1 reads the edge into the goal, layer 2 the edge into its parent.", tree_model, 2
)
def _(planner, n):
    return [turns(planner, n, 1, colon=False), turns(planner, n, 2, colon=False)]


@claim(
    "C10", "The same goal, one-back and two-back heads appear in layers 0, 1 and 2.", scc_model, 2
)
def _(planner, n):
    return [turns(planner, n, k, colon=False) for k in range(3)]


# %% [markdown] tags=["report-73"]
# **The colon.** This follow-up was added after the verdicts were seen, and does not change them.
# The `:` between goal and start can see the goal too, so it can run a second copy of the search,
# which would weaken any patch of the path positions alone. Here are the shares of pairs turned in
# C1, C2 and C10 when the same heads are patched at the colon as well.

# %% tags=["report-74"]
shares = defaultdict(dict)
for planner in filter(None, (tree_model, scc_model)):
    for k, colon in product(range(min(3, planner.config.layers)), (False, True)):
        column = planner.config.task, "and the colon" if colon else "path positions"
        with suppress(NoSuchProblem):
            shares[column][f"layer {k}"] = str(turns(planner, n, k, colon=colon).measured)
pd.DataFrame(shares)

# %% [markdown] tags=["report-75"]
# **Several routes at once?** The paper never patched its strongly connected model. Take two starts
# whose shortest paths enter one goal by different edges, and give the first the output that the
# backtracking heads of layers 1 and 2 wrote at the second. If they followed only the route that
# their own start needs, this would mislead as much as the control, where the output is that for
# another goal.

# %% tags=["report-76"]
if scc_model and records["C10"]["n"]:
    rng, triples = Random(0), []
    for problem in scc_model.sample("scc", 20 * n):
        if len(triples) < n and len(problem.path) > 3 and len(problem.children[problem.start]) > 1:
            far = [node for node, distance in problem.distance.items() if distance > 2]
            starts = [helpers.Problem(problem.edges, node, problem.goal) for node in far]
            starts = [other for other in starts if other.path[-2] != problem.path[-2]]
            ends = problem.start, problem.goal
            goal = rng.choice([node for node in problem.children if node not in ends])
            if starts:
                other_goal = helpers.Problem(problem.edges, problem.start, goal)
                triples.append((problem, rng.choice(starts), other_goal))
    own, *donors = (
        scc_model.encode(side, [[p.start] for p in side]) for side in zip(*triples, strict=True)
    )
    sites = [
        Site("z", k, own.path, head) for k in (1, 2) for head in backtracking_heads(scc_model, k)
    ]
    routes = {}
    for name, donor in zip(
        ("unpatched", "another route's", "another goal's"), (None, *donors), strict=True
    ):
        steps = intervene(scc_model, own, [Edit(site, donor) for site in sites if donor]).argmax(-1)
        right = [
            step in map(own.layout.step, p.right_steps(p.start))
            for p, step in zip(own.problems, steps.tolist(), strict=True)
        ]
        routes[name] = str(estimate(right))
    display(pd.DataFrame(routes, [f"first step right, {len(own):,} graphs"]))

# %% [markdown]
# ## C3: several edges at once
#
# Change the edge 3, 4 or 5 steps back, and see how much each layer adds to the effect held at the
# path positions. A layer that goes back one edge adds to one of these only; so the measure is the
# *second* largest of the three gains, for the layer from 3 on where that is highest.
# This shows that the layer brings news of several edges, not that it reads each: one token that has
# gathered them would do.


# %%
@claim("C3", "From layer 3 on, a head goes back several edges at once.", tree_model, 3)
def _(planner, n):
    gains = []
    for hops in (3, 4, 5):
        some = population(planner, n, hops)
        held = torch.cat([stream_effect(planner, some, some.clean.path)[0], some.gap[None]])
        gains.append([some.effect(gain) for gain in held.diff(dim=0)[3:]])
    second = [sorted(layer)[-2] for layer in zip(*gains, strict=True)]
    name = f"layer {3 + second.index(max(second))}'s second largest gain"
    return [Check(name, max(second), 0.25)]


# %% [markdown]
# ## C4 and C8: the patching maps
#
# At layer 0 the changed token *is* the whole difference between two runs, so its effect is 1 in any
# model. Only the later layers can test anything.


# %%
@claim(
    "C4",
    "The goal's position matters at layer 0 only; after that the fork's carries the effect.",
    tree_model,
    1,
)
def _(planner, n):
    some = population(planner, n, 0)
    goal, fork = stream_effect(planner, some, some.clean.back(0), some.clean.at(some.clean.last))
    return [
        Check(
            "largest effect at the goal after layer 0",
            max(map(some.effect, goal[1:])),
            0.1,
            upper=True,
        ),
        Check("smallest effect at the fork after layer 0", min(map(some.effect, fork[1:])), 0.8),
    ]


@cache
def changed_edge(planner, n):
    some = population(planner, n, None)
    changed = (some.clean.tokens != some.corrupted.tokens).int().argmax(1)
    edge = some.clean.real & (some.clean.index // 3 == changed[:, None] // 3)
    return some, *stream_effect(planner, some, edge, some.clean.path)


@claim("C8a", "With one edge changed, its position carries the effect.", tree_model, 1)
def _(planner, n):
    some, edge, _ = changed_edge(planner, n)
    return [Check("effect at the changed edge, layer 1", some.effect(edge[1]), 0.8)]


@claim("C8b", "Layer 4 moves a changed edge's effect to the path positions.", tree_model, 4)
def _(planner, n):
    some, _, path = changed_edge(planner, n)
    gain = torch.cat([path, some.gap[None]]).diff(dim=0)[4]
    return [Check("effect that layer 4 adds at the path positions", some.effect(gain), 0.25)]


# %% [markdown]
# ## C5: stopping
#
# The paper guesses that a position attends to itself once the search has come back to it, and that
# the MLP before decides so. To test the second part, keep a path and move its goal two edges
# further on, so that the search should *not* stop there; then give that run the MLP output of the
# run that does stop, and see whether the next layer's self-attention follows.


# %%
def self_attention(planner, batch, k, edits=()):
    """Layer k's, at the k-th position from the end: (graph, head)."""
    at = batch.last - (k - 1)

    def keep(pattern, rows):
        return pattern[torch.arange(len(pattern)), :, at[rows], at[rows]]

    return intervene(planner, batch, edits, Site("pattern", k).hook, keep)


@claim(
    "C5a",
    "The last, second-last and third-last path positions attend to themselves in layers 1 to 3.",
    tree_model,
    3,
)
def _(planner, n):
    batch = long_paths(planner, n)
    own = patterns(planner, batch, slice(batch.start, None))[..., batch.start :].diagonal(0, -2, -1)
    mass = {k: own[range(n), k, :, batch.last - batch.start - (k - 1)] for k in (1, 2, 3)}
    return [Check(f"self-attention in layer {k}", best_head(mass[k]), 0.5) for k in mass]


@claim("C5b", "The MLPs decide when backtracking stops.", tree_model, 3)
def _(planner, n):
    further = planner.sample("deep", n, lengths=range(5, 64))
    stop = planner.encode([helpers.Problem(p.edges, p.start, p.path[-3]) for p in further])
    go_on, checks = planner.encode(further, stop.paths), []
    for k in (1, 2, 3):
        edit = Edit(Site("mlp_out", k - 1, stop.at(stop.last - (k - 1))), stop)
        rise = self_attention(planner, go_on, k, [edit]) - self_attention(planner, go_on, k)
        checks.append(
            Check(f"rise in layer {k}'s self-attention from MLP {k - 1}", best_head(rise), 0.25)
        )
    return checks


# %% [markdown]
# ## C6 and C7: backtracking among the edges
#
# With edges listed forward, every ancestor's edge is in view, which gives C6 its best chance. In
# the paper's example an edge's target reads the edge k above it in layer k; the control is as many
# unrelated edges. To see what a target token then *holds*, a linear probe reads its grandparent
# after layer 2, with and without attention to the ancestors' edges. Listed backward, the causal
# mask alone rules that attention out, so C7a holds by construction in any model that has edge
# backtracking to lose. Its check asks only whether this one has.


# %%
@claim("C6a", "Edge tokens attend to their ancestors' edges, further back by layer.", tree_model, 3)
def _(planner, n):
    parts = {1: [], 2: [], 3: []}
    for _, batch in long_paths(planner, n, order="forward").chunks():
        seen, above = patterns(planner, batch), edge_steps(batch)
        for k, found in parts.items():
            unrelated = (above == -1) | (above > 0) & (above != k)
            found.append(
                edge_attention(seen[:, k, None], batch.part("target"), above == k, unrelated)
            )
    checks = []
    for k, found in parts.items():
        related, control = torch.cat(found, 1)[:, :, 0]
        name = f"layer {k}'s attention to the edge {k} above (control: other edges)"
        head = related.mean(0).argmax()
        checks.append(
            Check(name, estimate(related[:, head]), 0.25, control=estimate(control[:, head]))
        )
    return checks


@cache
def holds_grandparent(planner, n, order, knockout=False):
    problems, rng = planner.sample("deep", 2 * n, lengths=range(4, 64), order=order), Random(0)
    batch = planner.encode(problems, [[p.start] for p in problems])
    picks = [rng.randrange(2, len(p.path)) for p in problems]
    chosen = {p: p.path[i] for p, i in zip(problems, picks, strict=True)}
    token = batch.edges(lambda p, edge: edge[1] == chosen[p]) & batch.part("target")
    edits = [Edit(Site("pattern", k, edge_steps(batch) > 0), "zero") for k in range(3) if knockout]
    held = intervene(
        planner, batch, edits, Site("resid_post", 2).hook, lambda x, rows: x[token[rows]]
    )
    return probe(
        held, torch.tensor([p.path[i - 2] for p, i in zip(problems, picks, strict=True)]), n
    )


@claim("C6b", "Edge tokens come to hold their ancestors.", tree_model, 2)
def _(planner, n):
    held = holds_grandparent(planner, n, "forward")
    lost = held.float() - holds_grandparent(planner, n, "forward", knockout=True).float()
    return [
        Check("probe accuracy for the grandparent", estimate(held), 0.5),
        Check("accuracy lost without attention to ancestors", estimate(lost), 0.25),
    ]


@claim("C7a", "Edge backtracking vanishes when edges are listed backward.", tree_model, 2)
def _(planner, n):
    forward, backward = (holds_grandparent(planner, n, o).float() for o in ("forward", "backward"))
    return [
        Check("probe accuracy lost from forward to backward", estimate(forward - backward), 0.25)
    ]


@claim("C7b", "With edges listed backward, the model still finds the path.", tree_model, 0)
def _(planner, n):
    problems = planner.sample("deep", n, order="backward")
    right = [p.is_shortest(path) for p, path in zip(problems, planner.solve(problems), strict=True)]
    return [Check("whole path right", estimate(right), 0.95)]


# %% [markdown]
# ## C9: the last two layers
#
# Two steps along the path, an edge counts as attended to if it gets at least half of an even share.
# The edges just walked should get under a quarter of such a share. An untrained model
# attends to everything too, so the first check need not beat it; only the second tells them apart.


# %%
@claim(
    "C9a", "In layer 4 the path positions attend to every edge but the previous two.", tree_model, 4
)
def _(planner, n):
    batch = long_paths(planner, n)
    seen = patterns(planner, batch, slice(batch.start + 2, batch.start + 3))[:, 4, :, 0].mean(1)
    share = seen[:, : batch.goal].view(n, -1, 3).sum(-1) * planner.config.edges
    walked = batch.edges(lambda p, edge: edge[1] in p.path[1:3])[batch.part("target")].view(n, -1)
    return [
        Check(
            "other edges attended to",
            estimate((share[~walked] >= 0.5).view(n, -1).float().mean(1)),
            0.8,
            beat_control=False,
        ),
        Check(
            "the previous two edges' share",
            estimate(share[walked].view(n, 2).mean(1)),
            0.25,
            upper=True,
        ),
    ]


@claim("C9b", "Swapping two edges upsets layer 5's pattern.", tree_model, 5)
def _(planner, n):
    problems, rng = planner.sample("deep", n), Random(0)
    moved = pairs.pattern_distance(planner, problems, [pairs.swap_edges(p, rng) for p in problems])
    return [Check("share of layer 5's attention that moves", best_head(moved[:, 5]), 0.25)]


# %% [markdown]
# ## C11: looking both ways
#
# For each direction, the head and the token of the edge that show it most are found on other
# graphs. The control is as many unrelated edges.


# %%
@claim("C11", "An edge B>C attends both to A>B and to C>D.", scc_model, 0)
def _(planner, n):
    def mass(problems):  # (direction, related or control, graph, token x layer x head)
        found = []
        for _, batch in planner.encode(problems, [[p.start] for p in problems]).chunks():
            seen, above = patterns(planner, batch), edge_steps(batch)
            unrelated = (above > 1) & (above.mT > 1)
            found.append(
                torch.stack(
                    [
                        torch.cat(
                            [
                                edge_attention(seen, batch.part(part), related, unrelated)
                                for part in ("source", "target", "separator")
                            ],
                            2,
                        ).flatten(2)
                        for related in (above == 1, above.mT == 1)
                    ]
                )
            )
        return torch.cat(found, 2)

    heads = mass(planner.sample("scc", min(n, 100), seed=1))[:, 0].mean(1).argmax(-1)
    tested = zip(("A>B", "C>D"), mass(planner.sample("scc", n)), heads, strict=True)
    return [
        Check(
            f"attention to {name} (control: unrelated edges)",
            estimate(m[0, :, h]),
            0.25,
            control=estimate(m[1, :, h]),
        )
        for name, m, h in tested
    ]


# %% [markdown]
# ## Verdicts

# %% tags=["report-71"]
claims = [records[id] for id in sorted(records, key=lambda id: (int(id.strip("Cab")), id))]
files.write(Path(out, "claims.json"), json.dumps(claims, indent=1) + "\n")
verdicts = (
    pd.DataFrame(claims).set_index("id").rename(index={id: f"{id}*" for id in ("C1", "C2", "C10")})
)
with pd.option_context("display.max_colwidth", None):
    display(
        verdicts[["claim", "verdict", "value", "interval", "control", "criterion", "n"]]
        .astype(object)
        .fillna("")
    )

# %% [markdown] tags=["report-72"]
# Each row shows the claim's weakest check; `claims.json` has them all.
#
# \* The shipped models were selected for the attention in C1, C2 and C10, so those verdicts rest on
# interventions. **All the verdicts depend on our recipe**, which grows the model a layer at a time
# and so favours a circuit that goes back an edge a layer. The tests also look for an edge on its
# own tokens, where a model need not keep it. "Does it recur?" shows what is learnt otherwise.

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
provenance, circuit = {}, {}
for planner in filter(None, (tree_model, scc_model)):
    info, task = planner.info, planner.config.task
    provenance[task] = {"preset": info["recipe"]["preset"], "sha256": files.sha256(planner.path)}
    provenance[task] |= {key: info[key] for key in ("seed", "step", "machine", "commit")}
    circuit[task] = {}  # each layer's main target, for sweeps to compare
    with suppress(NoSuchProblem):
        for k, score in enumerate(attention_scores(planner).amax(1)):
            circuit[task][f"layer {k} target"] = TARGETS[score.argmax()]
            circuit[task][f"layer {k} mass"] = round(float(score.max()), 2)
files.write_record(Path(out, "circuit.json"), **circuit)
libraries = ("planning-circuits", "torch", "transformer-lens", "numpy", "networkx", "scikit-learn")
print(", ".join(f"{name} {metadata.version(name)}" for name in libraries))
with pd.option_context("display.max_colwidth", None):
    display(pd.DataFrame(provenance))
