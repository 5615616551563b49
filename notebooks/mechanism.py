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

# %% [markdown] tags=["report-100"]
# ## An account of every layer
#
# The tree model reads edges, a goal and a start, and writes the path. The paper explains its first
# three layers (read the goal, then the edge into it, then the edge before) and ends confused about
# the last two. That much could decide a fork three edges from the goal; the model decides forks a
# dozen away. This part asks what is stored, how a step is made, and how the distance is covered.
# Unless stated, graphs are held-out `deep` trees, and the fork is at the root. The layers' roles
# named in the text were found in the shipped model; with another checkpoint they are hypotheses
# that the same numbers test.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
n = 1000  # graphs in each population
out = "results"

# %%
from helpers import parameters

parameters.check(globals())

# %%
from random import Random

import pandas as pd
import torch
from IPython.display import Markdown
from torch.nn.functional import one_hot

import helpers
from helpers import plots, scrubbing
from helpers.graphs import ORDERS, arrange
from helpers.interventions import Edit, Site, intervene
from helpers.measurements import TARGETS, edge_steps, patterns, probe, start_attention, stream
from helpers.problems import distances
from helpers.stats import estimate

torch.set_grad_enabled(False)
planner = helpers.load(trees)
if (planner.config.task, planner.config.layers, planner.config.heads, planner.config.nodes) != (
    "trees",
    6,
    1,
    16,
):
    raise ValueError(f"Give a model of six one-head layers on 16-node trees, not {planner}.")
LAYERS, STREAM = range(6), ["input", *(f"after {layer}" for layer in range(6))]


def at_root(problems):
    return planner.encode(problems, [[problem.start] for problem in problems])


def below(problem, node):
    return distances(problem.children, node)


def decoy(problem):
    """The nodes of the root's other branch, with their depths in it."""
    return below(problem, next(c for c in problem.children[problem.start] if c != problem.path[1]))


def takes(batch, nodes, edits=()):
    return intervene(planner, batch, edits).argmax(-1) == batch.step_ids(nodes)


# %% [markdown] tags=["report-110"]
# ### What is stored
#
# Linear probes read a node from the residual stream, on paths of 7 to 14 edges. Each is fitted on
# one set of graphs and marked on another. Chance is 1 in 16; the controls are shuffled labels and
# an untrained model. "An edge" is one of the path's, picked at random. Its token sees only the
# edges listed before it, so it can know a neighbouring edge half of the time.

# %% tags=["report-111"]
problems, rng = planner.sample("deep", 3 * n, lengths=range(7, 15)), Random(0)
batch = planner.encode(problems)
picks = [rng.randrange(3, len(p.path) - 1) for p in problems]
chosen = {p: p.path[i] for p, i in zip(problems, picks, strict=True)}
edge = batch.edges(lambda p, edge: edge[1] == chosen[p])
tokens = {
    "start": batch.at(batch.start),
    "a later step": batch.at(batch.start + torch.tensor(picks)),
    "the bar": batch.at(batch.goal - 1),
    "colon": batch.at(batch.start - 1),
    "an edge's target": edge & batch.part("target"),
    "an edge's separator": edge & batch.part("separator"),
}
where = torch.stack([mask.int().argmax(1) for mask in tokens.values()], 1)


def ancestor(k):
    return torch.tensor([p.path[-1 - k] for p in problems])


def along(k):
    """The node `k` steps on from the chosen edge's target."""
    return torch.tensor([p.path[i + k] for p, i in zip(problems, picks, strict=True)])


children = torch.tensor([p.children[p.start] for p in problems])
questions = {
    ("an edge's target", "its source"): along(-1),
    ("an edge's target", "2 nodes above"): along(-2),
    ("an edge's target", "3 nodes above"): along(-3),
    ("an edge's target", "the node below"): along(1),
    ("an edge's separator", "its source"): along(-1),
    ("an edge's separator", "2 nodes above"): along(-2),
    ("the bar", "the root's children"): children,
    ("the bar", "the goal's ancestor 2"): ancestor(2),
    ("a later step", "the goal"): ancestor(0),
    ("colon", "the goal's ancestor 2"): ancestor(2),
    ("start", "the goal"): ancestor(0),
    **{("start", f"the goal's ancestor {k}"): ancestor(k) for k in range(1, 7)},
    ("start", "both its children"): children,
}
states, blank = (
    dict(zip(tokens, stream(model, batch, where).unbind(2), strict=True))
    for model in (planner, planner.untrained())
)
shuffle = torch.randperm(3 * n, generator=torch.Generator().manual_seed(0))
panels = {
    "model": (states, slice(None)),
    "shuffled labels": (states, shuffle),
    "untrained": (blank, slice(None)),
}
fig, axes = plots.figure(1, 3, (12, 5.2), sharey=True)
held = {}
for ax, (name, (source, rows)) in zip(axes, panels.items(), strict=True):
    held[name] = [
        [probe(x, labels[rows], n).float().mean() for x in source[token]]
        for (token, _), labels in questions.items()
    ]
    plots.heatmap(ax, held[name], STREAM, [f"{token}: {what}" for token, what in questions], name)
print(f"Accuracy on {n:,} graphs; every 95% interval is within ±{0.98 / n**0.5:.2f}.")
fig

# %% [markdown] tags=["report-112"]
# The logit lens reads the stream with the model's own output layer: when does the answer appear?

# %% tags=["report-113"]
lens = {}
for length in (2, 4, 6, 8, 12):
    some = at_root(planner.sample("deep", max(8, n // 4), lengths=[length]))
    guesses = planner.net.read_out(stream(planner, some, some.last)).argmax(-1)
    right = guesses == some.step_ids([p.path[1] for p in some.problems])
    lens[f"goal {length} away"] = dict(zip(STREAM, map(estimate, right), strict=True))
fig, ax = plots.figure(size=(7, 3))
plots.curves(ax, lens, ylabel="right step on top", title=f"logit lens, {len(some)} graphs a line")
fig

# %% [markdown] tags=["report-120"]
# ### How a step is made
#
# A node's *direction* is the mean state of the tokens that hold it. In that basis a head's QK and
# OV circuits are 16 by 16 matrices. A backtracking head should match the node that the search holds
# with an edge's **target** (top row), not its source (middle). It should then hand on that edge's
# **source**: the bottom row sends its output, skipping the MLP, straight into the match made by the
# next such head. A head that looks up children does the reverse, and hands on to the logits. Each
# title counts the rows whose largest entry is on the diagonal; chance is one.


# %% tags=["report-121"]
def by_node(vectors, nodes):
    members = one_hot(nodes, 16).float()
    return members.T @ (vectors - vectors.mean(0)) / members.sum(0).clamp(min=1)[:, None]


def projected(layer, token, which):
    return (
        planner.net.active[layer]
        .project(states[token][layer][None])["qkv".index(which)][0]
        .transpose(0, 1)
        .flatten(1)
    )


EDGE, ends = "an edge's target", {"target": along(0), "source": along(-1)}
starts = torch.tensor([p.start for p in problems])
heads = {  # layer: what its query holds, what it hands on, and the layer that reads that
    1: ("the goal", ancestor(0), "source", 2),
    2: ("ancestor 1", ancestor(1), "source", 4),
    3: ("the current node", starts, "target", None),
    4: ("ancestor 2", ancestor(2), "source", 5),
}
fig, axes = plots.figure(3, 4, (11, 8))
for column, (layer, (what, nodes, handed, reader)) in zip(axes.T, heads.items(), strict=True):
    queries = by_node(projected(layer, "start", "q"), nodes)
    matrices = {
        f"QK: {end}": queries @ by_node(projected(layer, EDGE, "k"), ends[end]).T for end in ends
    }
    written = (
        by_node(projected(layer, EDGE, "v"), ends[handed])
        @ planner.net.active[layer].attn["o"].weight.T
    )
    if reader:
        block = planner.net.active[reader]
        read = (
            by_node(projected(reader, EDGE, "k"), ends["target"])
            @ block.attn["q"].weight
            * block.ln1.weight
        )
    else:
        read = planner.net.unembed.weight[planner.layout.step(0) :] * planner.net.ln_final.weight
    matrices[f"OV: {handed} to {f'layer {reader}' if reader else 'logits'}"] = written @ read.T
    scale = max(float(m.abs().max()) for m in list(matrices.values())[:2])
    for ax, (name, matrix) in zip(column, matrices.items(), strict=True):
        hits = int((matrix.argmax(1) == torch.arange(16)).sum())
        limit = float(matrix.abs().max()) if "OV" in name else scale
        plots.heatmap(
            ax, matrix, [], [], f"layer {layer} ({hits}/16)\n{name}", signed=True, limit=limit
        )
        ax.set(yticks=[], ylabel=f"edge's {handed}" if "OV" in name else what)
fig

# %% [markdown] tags=["report-130"]
# ### How six layers cover more than six steps
#
# Each row takes one possible route away, and shows the accuracy that is lost at the fork.
#
# | route | taken away by |
# | --- | --- |
# | search from the goal | averaging the output of layers 1 and 2 at the colon and the fork |
# | edge backtracking | stopping edges from attending to the edges above them |
# | edge lookahead | stopping edges from attending to the edges below them |
# | separator registers | averaging the stream at every separator, after layer 0 |
# | colon register | the same at the goal and the colon |
# | lookahead | stopping the fork from attending to the edges out of its children |
# | ruling out | hiding the other branch, below its first edge, after layer 0 |
# | counting | moving the path's side nodes to the top of the other branch |
# | control | stopping edges from attending to unrelated edges, picked by other graphs' masks |
#
# Grey cells cannot be tested: the causal mask already hides the edges above in `backward` order and
# those below in `forward`, and from 8 steps on the goal's subtree is the larger wherever the nodes
# are moved. Counting gets a second test below.


# %% tags=["report-131"]
def knockout(mask):
    return [Edit(Site("pattern", layer, mask), "zero") for layer in LAYERS[1:]]


def averaged(mask):
    return [Edit(Site("resid_pre", layer, mask), "mean") for layer in LAYERS[1:]]


def outweighed(problem, order):
    other = decoy(problem)
    stays, top = {*problem.path, *other}, next(iter(other))
    edges = [(a if b in stays else top, b) for a, b in problem.edges]
    edges = edges if order == "shuffled" else arrange(rng, edges, order, problem.start)
    return helpers.Problem(edges, problem.start, problem.goal)


def without_each_route(batch, order):
    above, fork = edge_steps(batch), batch.path
    colon = batch.at(batch.start - 1)
    query, spare = fork | colon, colon | batch.back(0)
    ahead = batch.edges(lambda p, edge: edge[0] in p.children[p.start])
    other = batch.edges(lambda p, edge: edge[0] in decoy(p))
    routes = {
        "search from the goal": [Edit(Site("attn_out", k, query), "mean") for k in (1, 2)],
        "edge backtracking": knockout(above > 0),
        "edge lookahead": knockout(above.mT > 0),
        "separator registers": averaged(batch.part("separator")),
        "colon register": averaged(spare),
        "lookahead": knockout(fork[:, :, None] & ahead[:, None]),
        "ruling out": knockout(~other[:, :, None] & other[:, None]),
        "control": knockout(
            (sum(above.roll(k, 0) > 0 for k in (1, 2, 3)) > 0) & (above == -1) & (above.mT == -1)
        ),
    }
    steps = [p.path[1] for p in batch.problems]
    right = {name: takes(batch, steps, edits) for name, edits in routes.items()}
    right["counting"] = takes(at_root([outweighed(p, order) for p in batch.problems]), steps)
    right["control"] = right.pop("control")
    return {name: takes_it.float() for name, takes_it in right.items()}, takes(batch, steps).float()


DISTANCES, each = range(2, 14), max(2, n // 12)
fig, axes = plots.figure(3, 1, (9, 8.5))
uses = {}
for ax, order in zip(axes, ORDERS, strict=True):
    some = [
        p for d in DISTANCES for p in planner.sample("deep", each, seed=d, order=order, lengths=[d])
    ]
    right, intact = without_each_route(at_root(some), order)
    lost = {name: (intact - r).view(-1, each) for name, r in right.items()}
    lost["counting"][DISTANCES.index(8) :] = torch.nan
    for name, untestable in (("edge backtracking", "backward"), ("edge lookahead", "forward")):
        lost[name] *= torch.nan if order == untestable else 1
    grid = torch.stack(list(lost.values())).mean(-1)
    name = f"{order}: accuracy lost, of {intact.mean():.1%}"
    plots.heatmap(ax, grid, DISTANCES, list(lost), name, limit=0.6)
    ax.set_facecolor("#DDDDDD")
    needed = {
        name: [
            d
            for d, cell in zip(DISTANCES, cells, strict=True)
            if cell.mean() > 0 and estimate(cell).low > 0.02
        ]
        for name, cells in lost.items()
    }
    needed["none of these alone"] = [
        d for d in DISTANCES if all(d not in ds for ds in needed.values())
    ]
    uses[order] = needed
axes[-1].set(xlabel=f"edges from the fork to the goal ({each} graphs a cell)")
fig

# %% [markdown] tags=["report-132"]
# The distances at which the model needs each route: the whole 95% interval of the loss is above two
# points. Routes can stand in for each other, so a dash means that a route was not shown to be
# *needed*.

# %% tags=["report-133"]
pd.DataFrame(uses).map(lambda found: " ".join(map(str, found)) or "-")

# %% [markdown] tags=["report-134"]
# **Does it count?** Name a goal that is not in the tree, so that only a rule that ignores the goal
# is left, and use trees in which size and depth do not point the same way. Chance is a half.

# %% tags=["report-135"]
cases = {"larger, but no deeper": [], "deeper, but no larger": []}
for problem in planner.sample("deep", 20 * n, nodes=15, lengths=range(2, 14)):
    shape = {
        c: (len(b := below(problem, c)), max(b.values())) for c in problem.children[problem.start]
    }
    for (child, (size, depth)), (_, (other_size, other_depth)) in (
        shape.items(),
        reversed(shape.items()),
    ):
        if size > other_size and depth <= other_depth:
            cases["larger, but no deeper"].append((problem, child))
        if depth > other_depth and size <= other_size:
            cases["deeper, but no larger"].append((problem, child))
preference = {}
for name, found in cases.items():
    some, branch = zip(*found[:n], strict=True)
    blind = at_root(some)
    absent = [({*range(16)} - {*p.children}).pop() for p in some]
    blind.tokens[:, blind.goal] = torch.tensor([planner.layout.bare(node) for node in absent])
    other = [
        next(c for c in p.children[p.start] if c != b) for p, b in zip(some, branch, strict=True)
    ]
    logits = planner.last_logits(blind)
    ours, theirs = (logits[range(len(some)), blind.step_ids(nodes)] for nodes in (branch, other))
    preference[name] = {"share preferred": str(estimate(ours > theirs)), "n": len(some)}
pd.DataFrame(preference).T

# %% [markdown] tags=["report-140"]
# ### Causal scrubbing
#
# The hypothesis says which inputs each layer treats as equivalent at the fork. It was formed on
# other graphs (seed 1), from the shipped model. Two trees are equivalent if the path has the same
# length and they agree on these nodes, and on the order of the edges between them:
#
# | layer | its attention output depends only on |
# | --- | --- |
# | 0 | the goal |
# | 1 | the goal and its parent |
# | 2 | the goal and 4 ancestors: the edge read, and what that edge's token has gathered |
# | 3 | the fork and its two children |
# | 4 | the goal and 7 ancestors |
# | 5 | the fork, its children, and the first 3 edges of the path |
#
# Everything else is redrawn, until the donor tree too is one that is held out of training. The
# score is the share of the fork's loss recovered, from 0 for an output taken from an unrelated tree
# to 1 for the intact model. Beside ours stand the paper's picture carried on (layer k depends on
# the edge k back alone), and a wrong hypothesis with the ends swapped (the goal's last three nodes
# for layers 3 and 5, the fork and its children for the others).
#
# **The loss is a lenient judge.** A fork needs one bit, so any class that fixes the right branch
# can recover it. Layer 5's always does, layer 4's on paths of up to 8 edges and layer 2's up to 5.
# So does "only the other branch matters", which was the first wrong hypothesis tried, and is kept
# here as a warning. The table therefore also gives the share of the *variance* of the layer's
# output that each class explains, which one bit cannot supply.


# %% tags=["report-141"]
def last_nodes(count):
    return lambda p: p.path[-count:]


def fork_nodes(p):
    return [p.start, *p.children[p.start]]


hypotheses = {
    "nothing": [lambda p: []] * 6,
    "ours": [
        *map(last_nodes, (1, 2, 5)),
        fork_nodes,
        last_nodes(8),
        lambda p: p.path[:4] + fork_nodes(p),
    ],
    "an edge a layer": [lambda p, k=k: p.path[-k - 1 :][:2] for k in LAYERS],
    "ends swapped": [last_nodes(3) if k in (3, 5) else fork_nodes for k in LAYERS],
    "other branch": [lambda p: [p.start, *decoy(p)]] * 6,
}
batch = at_root(planner.sample("deep", max(8, n * 3 // 5), lengths=range(2, 14)))
length = torch.tensor([len(p.path) - 1 for p in batch.problems])
sites = [Site("attn_out", layer, batch.path) for layer in LAYERS]
own = [intervene(planner, batch, read=site.hook) for site in sites]
intact, loss, error, redrawn = scrubbing.fork_loss(planner, batch), {}, {}, {}
for name, classes in hypotheses.items():
    edits = []
    for k, (site, kept) in enumerate(zip(sites, classes, strict=True)):
        donor = scrubbing.donors(planner, batch, kept, seed=k)
        output = intervene(planner, donor, read=site.hook)
        edits.append(Edit(site, output[:, None]))
        loss[name, k] = scrubbing.fork_loss(planner, batch, edits[-1:])
        error[name, k] = (output - own[k]).square().sum(-1)
        both = zip(batch.problems, donor.problems, strict=True)
        redrawn[name, k] = sum(len({*a.edges} - {*b.edges}) for a, b in both) / (15 * len(batch))
    loss[name, "all"] = scrubbing.fork_loss(planner, batch, edits)


def recovered(name, layer, rows=slice(None)):
    worst = loss["nothing", layer][rows]
    return estimate(worst - loss[name, layer][rows], per=worst - intact[rows])


ROWS, SHOWN = [*LAYERS, "all"], list(hypotheses)[1:]
spans = {f"{low}-{low + 1}": length // 2 == low // 2 for low in range(2, 14, 2)}
fig, axes = plots.figure(1, 4, (12, 3.4), sharey=True)
for ax, name in zip(axes, SHOWN, strict=True):
    grid = [[recovered(name, k, rows).value for rows in spans.values()] for k in ROWS]
    plots.heatmap(ax, grid, list(spans), ROWS, f"loss recovered: {name}", signed=True)
    ax.set(xlabel="path length")
axes[0].set(ylabel="layer scrubbed")
fig

# %% tags=["report-142"]
scores = {("loss recovered", name): {k: str(recovered(name, k)) for k in ROWS} for name in SHOWN}
scores["loss recovered", "ours, 9+ edges"] = {
    k: str(recovered("ours", k, length > 8)) for k in ROWS
}
for name in SHOWN:
    explained = {
        k: estimate(error["nothing", k] - error[name, k], error["nothing", k]) for k in LAYERS
    }
    scores["variance explained", name] = {k: str(value) for k, value in explained.items()}
scores["edges redrawn", "ours"] = {k: f"{redrawn['ours', k]:.0%}" for k in LAYERS}
scores["loss at stake", ""] = {k: f"{(loss['nothing', k] - intact).mean():.2f}" for k in ROWS}
pd.DataFrame(scores).fillna("").T.rename_axis(f"layer ({len(batch):,} graphs)", axis=1)

# %% [markdown] tags=["report-150"]
# ### Steering
#
# If the state entering a layer is "the search has reached this node", writing another node there
# should turn the model toward it. In `twin` trees, at the fork and the colon, we subtract the
# directions of the goal and its ancestors and add twice the direction of the node as deep in the
# other branch. The factor was chosen on other graphs; a plain swap of one direction for another is
# shown too. The controls are a random direction of the same size, and the same subtraction with a
# random direction in place of the node.

# %% tags=["report-151"]
twins = at_root(planner.sample("twin", n))
mirrored = [
    helpers.Problem(
        p.edges, p.start, next(v for v, depth in decoy(p).items() if depth == len(p.path) - 2)
    )
    for p in twins.problems
]
toward = [p.path[1] for p in mirrored]


def chain(problems):
    """One-hot codes of the goal and four ancestors: (graph, ancestor, node)."""
    return one_hot(torch.tensor([p.path[:-6:-1] for p in problems]), 16).float()


steered, noise = {}, torch.Generator().manual_seed(0)
for layer, k in {1: 0, 2: 1, 3: 2, 4: 2}.items():  # the ancestor that the search has reached
    state = torch.cat([states["colon"][layer], states["start"][layer]], 1)
    directions = torch.linalg.lstsq(
        chain(problems).flatten(1), state - state.mean(0), 1e-4, driver="gelsd"
    ).solution.unflatten(0, (5, 16))
    old, new = (
        torch.einsum("gan,anw->agw", chain(some), directions) for some in (twins.problems, mirrored)
    )
    written = 2 * new[k] - old.sum(0)
    random = torch.nn.functional.normalize(torch.randn(written.shape, generator=noise), dim=1)
    changes = {
        "node written": written,
        "plain swap": new[k] - old[k],
        "random direction": random * written.norm(dim=1, keepdim=True),
        "erased, then random": random * 2 * new[k].norm(dim=1, keepdim=True) - old.sum(0),
    }
    for name, change in changes.items():
        value = torch.zeros(n, len(twins.index), planner.config.width)
        value[:, twins.start - 1 :] = change.unflatten(1, (2, -1))
        turned = takes(twins, toward, [Edit(Site("resid_pre", layer), value, add=True)])
        steered.setdefault(name, {})[f"entering layer {layer}"] = estimate(turned)
pd.DataFrame(steered).map(str).rename_axis(f"share turned ({n:,} graphs)")

# %% [markdown] tags=["report-160"]
# ### The circuit
#
# Drawn from this run. Each box lists what the token reads in that layer (mean attention of 0.1 or
# more, where such an edge is in view) and what a probe can first read after it (over a quarter
# right). An arrow across is as wide as the fork's attention to the edge list.

# %% tags=["report-161"]
some = at_root(problems[:n])
relations = {
    "own edge": 0,
    "1 edge above": 1,
    "2 above": 2,
    "3 above": 3,
    "1 edge below": -1,
    "2 below": -2,
    "3 below": -3,
}
mass, seen_by, across = torch.zeros(len(relations), 6), torch.zeros(len(relations), 1), 0
for _, part in some.chunks():
    seen, above = patterns(planner, part).mean(2), edge_steps(part)
    across += seen[:, :, part.start, : part.goal].sum((0, 2)) / n
    for row, k in enumerate(relations.values()):
        keys = ((above == k) if k >= 0 else (above.mT == -k)).tril() & part.part("target")[
            ..., None
        ]
        mass[row] += torch.einsum("blqk,bqk->l", seen, keys.float())
        seen_by[row] += keys.any(-1).sum()
reads = {
    EDGE: pd.DataFrame((mass / seen_by.clamp(min=1)).T, columns=list(relations)),
    "start": pd.DataFrame(start_attention(planner, some).mean((0, 2)), columns=TARGETS),
}


def box(token, layer):
    top = reads[token].loc[layer].nlargest(4)
    gains = [
        what
        for (at, what), right in zip(questions, held["model"], strict=True)
        if at == token and max(right[: layer + 1]) <= 0.25 < right[layer + 1]
    ]
    text = "reads " + (
        ", ".join(f"{name} {share:.2f}" for name, share in top[top >= 0.1].items())
        or "nothing in particular"
    )
    return text + ("\nnow holds " + ", ".join(gains) if gains else "")


lanes = {
    "an edge's target token": [box(EDGE, k) for k in LAYERS],
    "the fork": [box("start", k) for k in LAYERS],
}
plots.circuit(lanes, across.tolist()).save(out, "circuit")

# %% [markdown] tags=["report-162"]
# ### What this run found

# %% tags=["report-163"]
lines = []
for order, needed in uses.items():
    far = [name for name in lost if sum(d > 6 for d in needed[name]) >= 3]
    unexplained = ", ".join(map(str, needed["none of these alone"]))
    rest = f"None is needed at {unexplained}." if unexplained else "Each distance needs some route."
    lines.append(
        f"With `{order}` edges, forks more than six steps from the goal need (at three distances "
        f"or more) **{', '.join(far) or 'no single route'}**. {rest}"
    )
counting, depth = (row["share preferred"] for row in preference.values())
lines.append(f"Without a goal, it prefers the larger branch {counting} and the deeper {depth}.")
weakest = min(recovered("ours", k) for k in LAYERS)
lines.append(f"Scrubbing recovers {weakest} of the loss at the worst layer.")
weakest = min(list(steered["node written"].values())[:3])
lines.append(f"Steering turns the model {weakest} at the worst of layers 1 to 3.")
Markdown("\n".join(f"- {line}" for line in lines))
