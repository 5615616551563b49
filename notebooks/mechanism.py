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
# the last two. That much could decide a fork three edges from the goal, but the model decides forks
# a dozen away. Five studies ask what is stored, how a step is made, how the distance is covered,
# what each layer depends on, and whether the search can be steered.
#
# Unless stated, graphs are held-out `deep` trees, and the fork is at the root. The layers' roles
# named in the text were found in the shipped model. With another checkpoint they are hypotheses
# that the same numbers test.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
n = 1000  # graphs in each population
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from random import Random
from typing import NamedTuple

import pandas as pd
import torch
from IPython.display import Markdown
from torch.nn.functional import normalize, one_hot

import helpers
from helpers import drawing
from helpers.analysis import scrubbing
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.measurements import (
    TARGETS,
    edge_steps,
    patterns,
    probe,
    start_attention,
    stream,
)
from helpers.analysis.scrubbing import Clause
from helpers.models.batches import Batch
from helpers.models.handbuilt import VARIANTS, handbuilt
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate
from helpers.tasks.problems import distances
from helpers.tasks.sampling import ORDERS, arrange

# %%
NODES, LAYERS = 16, range(6)
STAGES = ["input", *(f"after {layer}" for layer in LAYERS)]  # where the residual stream is read

planner = helpers.load(trees)
config = planner.config
if (config.task, config.layers, config.heads, config.nodes) != ("trees", len(LAYERS), 1, NODES):
    raise ValueError(f"Give a model of six one-head layers on 16-node trees, not {planner}.")

# %% [markdown]
# In a `deep` tree the start is the root, and it has two children. So the model must choose a branch
# at the last token of the prompt, which we call the *fork*. The goal's *ancestor* 1 is its parent,
# ancestor 2 is that node's parent, and so on. The [glossary](../docs/glossary.md) has the other
# terms, and an annotated prompt. These few functions serve all the studies.


# %%
def ancestors(problems, k):
    """Each goal's ancestor `k`. Ancestor 0 is the goal itself."""
    return torch.tensor([p.path[-1 - k] for p in problems])


def sibling(problem, child):
    """The root's other child."""
    return next(node for node in problem.children[problem.start] if node != child)


def other_branch(problem):
    """The nodes of the branch that does not hold the goal, each with its depth in that branch."""
    return distances(problem.children, sibling(problem, problem.path[1]))


def right_steps(batch):
    """The token of each row's right first step."""
    return batch.step_ids([p.path[1] for p in batch.problems])


def takes(planner, batch, steps, edits=()):
    """Whether each row's top prediction, under the edits, is its token in `steps`."""
    return intervene(planner, batch, edits).argmax(-1) == steps


# %% [markdown] tags=["report-110", "folded"]
# **What is stored.**
#
# A linear probe tries to read a node from the residual stream at one token, on paths of 7 to 14
# edges. Each is fitted on one set of graphs and marked on another. Chance is 1 in 16. The controls
# are shuffled labels and an untrained model. "An edge" is one of the path's, picked at random. Its
# token sees only the edges listed before it, so it can know a neighbouring edge half of the time.


# %%
class ProbeSet(NamedTuple):
    batch: Batch  # prompts, each followed by its whole path
    picks: list[int]  # for each row, the place on the path of the picked edge's target

    def along(self, k):
        """The node `k` steps on from each picked edge's target."""
        rows = zip(self.batch.problems, self.picks, strict=True)
        return torch.tensor([p.path[pick + k] for p, pick in rows])


def sample_probe_set(planner, count):
    problems = planner.sample("deep", count, lengths=range(7, 15))
    rng = Random(0)
    picks = [rng.randrange(3, len(p.path) - 1) for p in problems]
    return ProbeSet(planner.encode(problems), picks)


probe_set = sample_probe_set(planner, 3 * n)  # two thirds to fit on, and one third to mark on

# %% [markdown]
# We read the stream at six tokens of each row.

# %%
TARGET, SEPARATOR = "an edge's target", "an edge's separator"


def probed_positions(probe_set):
    """For each kind of token, its position in each row."""
    batch = probe_set.batch
    picked_node = dict(zip(batch.problems, probe_set.along(0).tolist(), strict=True))
    picked_edge = batch.edges(lambda p, edge: edge[1] == picked_node[p])
    masks = {
        "start": batch.part("start"),
        "a later step": batch.at(batch.start + torch.tensor(probe_set.picks)),
        "the bar": batch.at(batch.goal - 1),
        "colon": batch.colon,
        TARGET: picked_edge & batch.part("target"),
        SEPARATOR: picked_edge & batch.part("separator"),
    }
    return {token: mask.int().argmax(1) for token, mask in masks.items()}


def read_states(planner, probe_set):
    """For each kind of token, its residual stream: (stage, graph, width)."""
    positions = probed_positions(probe_set)
    states = stream(planner, probe_set.batch, torch.stack(list(positions.values()), 1))
    return dict(zip(positions, states.unbind(2), strict=True))


states = read_states(planner, probe_set)

# %% [markdown]
# A question names a token, and the node that a probe should read from it.


# %%
def probe_questions(probe_set):
    """For each (token, what is asked of it), the right answer in each graph."""
    problems = probe_set.batch.problems
    children = torch.tensor([p.children[p.start] for p in problems])
    return {
        (TARGET, "its source"): probe_set.along(-1),
        (TARGET, "2 nodes above"): probe_set.along(-2),
        (TARGET, "3 nodes above"): probe_set.along(-3),
        (TARGET, "the node below"): probe_set.along(1),
        (SEPARATOR, "its source"): probe_set.along(-1),
        (SEPARATOR, "2 nodes above"): probe_set.along(-2),
        ("the bar", "the root's children"): children,
        ("the bar", "the goal's ancestor 2"): ancestors(problems, 2),
        ("a later step", "the goal"): ancestors(problems, 0),
        ("colon", "the goal's ancestor 2"): ancestors(problems, 2),
        ("start", "the goal"): ancestors(problems, 0),
        **{("start", f"the goal's ancestor {k}"): ancestors(problems, k) for k in range(1, 7)},
        ("start", "both its children"): children,
    }


# %%
def probe_accuracy(states, questions, test):
    """Accuracy on the last `test` graphs: a row for each question, a column for each stage."""
    rows = {
        (token, asked): [float(probe(x, answers, test).float().mean()) for x in states[token]]
        for (token, asked), answers in questions.items()
    }
    return pd.DataFrame(rows, index=STAGES).T


def probes_and_controls(planner, probe_set, states, test):
    questions = probe_questions(probe_set)
    shuffle = torch.randperm(len(probe_set.batch), generator=torch.Generator().manual_seed(0))
    shuffled = {question: answers[shuffle] for question, answers in questions.items()}
    untrained = read_states(planner.untrained(), probe_set)
    return {
        "model": probe_accuracy(states, questions, test),
        "shuffled labels": probe_accuracy(states, shuffled, test),
        "untrained": probe_accuracy(untrained, questions, test),
    }


probes = probes_and_controls(planner, probe_set, states, test=n)


# %% tags=["report-111", "folded"]
def draw_probes(probes):
    fig, axes = drawing.figure(1, 3, (12, 5.2), sharey=True)
    for ax, (name, accuracy) in zip(axes, probes.items(), strict=True):
        questions = [f"{token}: {asked}" for token, asked in accuracy.index]
        image = drawing.heatmap(ax, accuracy, STAGES, questions, name)
        ax.set(xlabel="residual stream, by layer")
    fig.colorbar(image, ax=axes, pad=0.01, aspect=40, label="probe's accuracy")
    return fig


print(f"Accuracy on {n:,} graphs; every 95% interval is within ±{0.98 / n**0.5:.2f}.")
described(
    draw_probes(probes),
    "Heat maps of how often a probe reads a given node from a given token, after each layer: for "
    "the model, and for two controls.",
)

# %% [markdown] tags=["report-112", "folded"]
# When does the answer appear? The *logit lens* reads the stream at the fork with the model's own
# output layer.


# %%
@torch.no_grad()
def logit_lens(planner, distance, count):
    """At each stage, how often the right step is on top, with the goal `distance` edges away."""
    batch = planner.encode_prompts(planner.sample("deep", count, lengths=[distance]))
    at_fork = stream(planner, batch, batch.last)
    logits = planner.model.unembed(planner.model.ln_final(at_fork))
    right = logits.argmax(-1) == right_steps(batch)
    return dict(zip(STAGES, map(estimate, right), strict=True))


lens = {f"goal {d} away": logit_lens(planner, d, max(8, n // 4)) for d in (2, 4, 6, 8, 12)}


# %% tags=["report-113", "folded"]
def draw_lens(lens):
    count = next(iter(lens.values()))["input"].n
    fig, ax = drawing.figure(size=(7, 3))
    drawing.curves(ax, lens, title=f"logit lens, {count} graphs a line")
    ax.set(xlabel="residual stream, by layer", ylabel="right step on top")
    return fig


described(
    draw_lens(lens),
    "How often the right step is already on top after each layer, with a line for each distance "
    "to the goal.",
)

# %% [markdown] tags=["report-120", "folded"]
# **How a step is made.**
#
# A node's *direction* is the mean state of the tokens that hold it. In that basis a head is two
# matrices of 16 by 16: its QK circuit says where it looks, and its OV circuit what it hands on.
#
# A backtracking head should match the node that the search holds with an edge's **target** (top
# row), not its source (middle). It should then hand on that edge's **source**: the bottom row sends
# its output, skipping the MLP, straight into the match made by the next such head. A head that
# looks up children does the reverse, and hands on to the logits. Each title counts the rows whose
# largest entry is on the diagonal; chance is one.


# %%
@torch.no_grad()
def read_head_vectors(planner, probe_set):
    """By (name, layer): queries at the start, and keys and values at the picked edge's target."""
    positions = probed_positions(probe_set)
    read_at = {"q": positions["start"], "k": positions[TARGET], "v": positions[TARGET]}
    hooks = {(name, layer): Site(name, layer).hook for name in read_at for layer in LAYERS[1:]}
    del hooks["q", LAYERS[-1]]  # it is not needed, and without it most of that layer is skipped
    vectors = {key: torch.zeros(len(probe_set.batch), planner.config.d_head) for key in hooks}
    for chunk, cache in activations(planner, probe_set.batch, list(hooks.values())):
        for (name, layer), hook in hooks.items():
            where = read_at[name][chunk.rows]
            vectors[name, layer][chunk.rows] = cache[hook][range(len(where)), where, 0]
    return vectors


def by_node(vectors, nodes):
    """Each node's direction: the mean vector of the graphs that have it, less the mean of all."""
    members = one_hot(nodes, NODES).float()
    totals = members.T @ (vectors - vectors.mean(0))
    return totals / members.sum(0).clamp(min=1)[:, None]


# %% [markdown]
# Each head gets a role to be tested against. Its output is read either by a later head's query or
# by the logits, and in both cases through the gain of a layer norm.


# %%
class Role(NamedTuple):
    holds: str  # the node that the head's query holds
    hands_on: str  # the end of the edge that it copies
    reader: int | None  # the layer that reads the copy, or None for the logits


ROLES = {
    1: Role("the goal", "source", reader=2),
    2: Role("ancestor 1", "source", reader=4),
    3: Role("the current node", "target", reader=None),
    4: Role("ancestor 2", "source", reader=5),
}


def reading_directions(planner, reader, vectors, targets):
    """For each node, the direction in the stream that makes the reader pick it: (node, width)."""
    model = planner.model
    if reader is None:
        steps = [planner.vocab.index(f">{node}") for node in range(NODES)]
        return model.W_U[:, steps].T * model.ln_final.weight
    keys = by_node(vectors["k", reader], targets)
    return keys @ model.W_Q[reader, 0].T * model.blocks[reader].ln1.weight


# %%
@torch.no_grad()
def head_circuits(planner, probe_set, roles):
    """For each layer in `roles`, three matrices of node by node."""
    problems, vectors = probe_set.batch.problems, read_head_vectors(planner, probe_set)
    ends = {"target": probe_set.along(0), "source": probe_set.along(-1)}
    held = {
        "the goal": ancestors(problems, 0),
        "ancestor 1": ancestors(problems, 1),
        "ancestor 2": ancestors(problems, 2),
        "the current node": torch.tensor([p.start for p in problems]),
    }
    circuits = {}
    for layer, role in roles.items():
        queries = by_node(vectors["q", layer], held[role.holds])
        written = by_node(vectors["v", layer], ends[role.hands_on]) @ planner.model.W_O[layer, 0]
        read = reading_directions(planner, role.reader, vectors, ends["target"])
        circuits[layer] = {
            "target": queries @ by_node(vectors["k", layer], ends["target"]).T,
            "source": queries @ by_node(vectors["k", layer], ends["source"]).T,
            "OV": written @ read.T,
        }
    return circuits


circuits = head_circuits(planner, probe_set, ROLES)


# %% tags=["report-121", "folded"]
def draw_matrix(ax, matrix, layer, name, limit, **labels):
    hits = int((matrix.argmax(1) == torch.arange(NODES)).sum())
    title = f"layer {layer} ({hits}/{NODES})\n{name}"
    image = drawing.heatmap(ax, matrix, [], [], title, signed=True, limit=float(limit))
    ax.set(yticks=[], **labels)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1))).ax.tick_params(labelsize=7)


def draw_circuits(circuits, roles):
    fig, axes = drawing.figure(3, len(circuits), (11, 8))
    for (*qk_axes, ov_ax), (layer, matrices) in zip(axes.T, circuits.items(), strict=True):
        role, ov = roles[layer], matrices["OV"]
        limit = max(matrices["target"].abs().max(), matrices["source"].abs().max())
        for ax, end in zip(qk_axes, ("target", "source"), strict=True):
            labels = {"xlabel": f"edge's {end}", "ylabel": role.holds}
            draw_matrix(ax, matrices[end], layer, f"QK: {end}", limit, **labels)
        reader = "logits" if role.reader is None else f"layer {role.reader}"
        labels = {"xlabel": "node picked", "ylabel": f"edge's {role.hands_on}"}
        draw_matrix(ov_ax, ov, layer, f"OV: {role.hands_on} to {reader}", ov.abs().max(), **labels)
    return fig


described(
    draw_circuits(circuits, ROLES),
    "Twelve matrices of node by node, three for each of layers 1 to 4. A diagonal means that the "
    "head matches, or hands on, the same node.",
)

# %% [markdown] tags=["report-130", "folded"]
# **How six layers cover more than six steps.**
#
# A *route* is one way in which the model might get what it needs. Each row takes one route away,
# and shows the accuracy that is lost at the fork. A *register* is a token that the model might use
# as spare storage.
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
# Grey cells cannot be tested. The causal mask already hides the edges above in `backward` order,
# and those below in `forward`. From 8 steps on, the goal's subtree is the larger wherever the nodes
# are moved, so counting gets a second test below.


# %%
def knockout(batch, blocked):
    """Edits that stop attention between the (query, key) pairs in `blocked`, after layer 0."""
    masks = dict.fromkeys(LAYERS[1:-1], blocked)
    masks[LAYERS[-1]] = blocked & batch.path[:, :, None]  # only the fork's output is read after it
    return [Edit(Site("pattern", k, mask), "zero") for k, mask in masks.items() if mask.any()]


def averaged(where):
    """Edits that replace the stream at some tokens with its mean over the graphs, after layer 0."""
    return [Edit(Site("resid_pre", layer, where), "mean") for layer in LAYERS[1:]]


# %%
def route_edits(batch):
    """For each route but counting, the edits that take it away."""
    steps_up = edge_steps(batch)  # from the query's edge to the key's; -1 if that is not above it
    above = steps_up > 0
    unrelated = (steps_up == -1) & (steps_up.mT == -1)
    above_in_other_graphs = above.roll(1, 0) | above.roll(2, 0) | above.roll(3, 0)
    ahead = batch.edges(lambda p, edge: edge[0] in p.children[p.start])
    other = batch.edges(lambda p, edge: edge[0] in other_branch(p))
    searching = batch.colon | batch.path
    return {
        "search from the goal": [Edit(Site("attn_out", k, searching), "mean") for k in (1, 2)],
        "edge backtracking": knockout(batch, above),
        "edge lookahead": knockout(batch, above.mT),
        "separator registers": averaged(batch.part("separator")),
        "colon register": averaged(batch.part("goal") | batch.colon),
        "lookahead": knockout(batch, batch.path[:, :, None] & ahead[:, None]),
        "ruling out": knockout(batch, ~other[:, :, None] & other[:, None]),
        "control": knockout(batch, unrelated & above_in_other_graphs),
    }


# %% [markdown]
# Counting is taken away by a change to the tree, and not to the model.


# %%
def outweighed(problem, order, rng):
    """The tree with the path's side nodes moved to the top of the other branch."""
    staying = {*problem.path, *other_branch(problem)}
    top = sibling(problem, problem.path[1])
    edges = [(source if target in staying else top, target) for source, target in problem.edges]
    if order != "shuffled":
        edges = arrange(rng, edges, order, problem.start)
    return helpers.Problem(edges, problem.start, problem.goal)


def right_when_outweighed(planner, problems, order):
    """Whether the first step is still right, by row, where the goal is under 8 edges away."""
    near = {row: p for row, p in enumerate(problems) if len(p.path) - 1 < 8}
    rng = Random(0)
    batch = planner.encode_prompts([outweighed(p, order, rng) for p in near.values()])
    return pd.Series(takes(planner, batch, right_steps(batch)), index=list(near))


# %%
DISTANCES = range(2, 14)
UNTESTABLE = {"backward": "edge backtracking", "forward": "edge lookahead"}


def right_without_routes(planner, order, each):
    """A row a graph, by distance, and a column a route: 1 if right, 0 if wrong, NaN if untested."""
    problems = []
    for distance in DISTANCES:
        problems += planner.sample("deep", each, seed=distance, order=order, lengths=[distance])
    batch = planner.encode_prompts(problems)
    steps = right_steps(batch)
    right = pd.DataFrame({"intact": takes(planner, batch, steps)})
    for route, edits in route_edits(batch).items():
        testable = route != UNTESTABLE.get(order)
        right[route] = takes(planner, batch, steps, edits) if testable else torch.nan
    counting = right_when_outweighed(planner, problems, order)
    right.insert(right.columns.get_loc("control"), "counting", counting)
    right.index = pd.Index([len(p.path) - 1 for p in problems], name="distance")
    return right.astype(float)


def accuracy_lost(right):
    """Each route's column, subtracted from the intact model's."""
    return right.drop(columns="intact").rsub(right["intact"], axis=0)


routes = {order: right_without_routes(planner, order, max(2, n // 12)) for order in ORDERS}


# %% tags=["report-131", "folded"]
def draw_routes(routes):
    fig, axes = drawing.figure(len(routes), 1, (9, 8.5))
    for ax, (order, right) in zip(axes, routes.items(), strict=True):
        lost = accuracy_lost(right).groupby("distance").mean().T
        title = f"{order}: accuracy lost, of {right['intact'].mean():.1%}"
        image = drawing.heatmap(ax, lost, list(lost.columns), list(lost.index), title, limit=0.6)
        ax.set_facecolor("#DDDDDD")
    each = len(right) // len(DISTANCES)
    axes[-1].set(xlabel=f"edges from the fork to the goal ({each} graphs a cell)")
    fig.colorbar(image, ax=axes, shrink=0.4, pad=0.01, extend="max", label="accuracy lost")
    return fig


described(
    draw_routes(routes),
    "A heat map for each edge order, of the accuracy that is lost when a route is taken away. "
    "Rows are routes, and columns are distances from the fork to the goal.",
)

# %% [markdown] tags=["report-132", "folded"]
# The model *needs* a route at a distance if the whole 95% interval of the loss is above two points.
# The table lists those distances. Routes can stand in for each other, so a dash means only that a
# route was not shown to be needed.

# %% tags=["report-133", "folded"]
NO_ROUTE = "none of these alone"


def where_needed(right):
    """For each route, the distances at which the model needs it."""
    needed = {}
    for route, lost in accuracy_lost(right).items():
        cells = lost.dropna().groupby("distance")
        needed[route] = [distance for distance, cell in cells if estimate(cell).low > 0.02]
    needed[NO_ROUTE] = sorted(set(DISTANCES).difference(*needed.values()))
    return needed


needs = {order: where_needed(right) for order, right in routes.items()}
pd.DataFrame(needs).map(lambda found: " ".join(map(str, found)) or "-")

# %% [markdown] tags=["report-134", "folded"]
# **Does it count?** We name a goal that is not in the tree, so that only a rule that ignores the
# goal is left. We use trees in which size and depth do not point the same way, and ask which branch
# the model prefers. Chance is a half.


# %%
def size_and_depth(problem, child):
    depths = distances(problem.children, child)
    return len(depths), max(depths.values())


def telling_branches(problems):
    """The (problem, child) pairs whose branch beats the other in just one of size and depth."""
    cases = {"larger, but no deeper": [], "deeper, but no larger": []}
    for problem in problems:
        for child in problem.children[problem.start]:
            size, depth = size_and_depth(problem, child)
            other_size, other_depth = size_and_depth(problem, sibling(problem, child))
            if size > other_size and depth <= other_depth:
                cases["larger, but no deeper"].append((problem, child))
            if depth > other_depth and size <= other_size:
                cases["deeper, but no larger"].append((problem, child))
    return cases


# %%
def with_absent_goal(planner, problems):
    """Prompts for trees of 15 nodes, with the one unused node in place of the goal."""
    batch = planner.encode_prompts(problems)
    absent = [min(set(range(NODES)) - set(p.children)) for p in problems]
    batch.tokens[:, batch.goal] = torch.tensor([planner.vocab.index(str(node)) for node in absent])
    return batch


def share_preferred(planner, branches):
    """How often the step into the given branch has a higher logit than the step into the other."""
    problems, children = zip(*branches, strict=True)
    batch = with_absent_goal(planner, problems)
    logits, rows = planner.last_logits(batch), range(len(batch))
    given = batch.step_ids(children)
    other = batch.step_ids([sibling(problem, child) for problem, child in branches])
    return estimate(logits[rows, given] > logits[rows, other])


def branch_preferences(planner, count):
    # Few trees have a telling branch, so we look through many.
    problems = planner.sample("deep", 20 * count, nodes=NODES - 1, lengths=DISTANCES)
    cases = telling_branches(problems)
    return {case: share_preferred(planner, branches[:count]) for case, branches in cases.items()}


preferences = branch_preferences(planner, n)

# %% tags=["report-135", "folded"]
pd.DataFrame({case: {"share preferred": str(e), "n": e.n} for case, e in preferences.items()}).T

# %% [markdown] tags=["report-140", "folded"]
# **Causal scrubbing.**
#
# If a layer's output depends on only a few nodes, we can take it from any other tree that agrees on
# them, a *donor*, and lose nothing. Causal scrubbing tests a hypothesis in this way. Here a
# hypothesis has a *clause* for each layer: the nodes on which its attention output at the fork
# depends. A donor has those nodes in the same places, the edges between them in the same order, and
# a path of the same length. All else is redrawn, and the donor too is held out of training.
#
# A fork needs only one bit, so a careless test passes almost anything. Ours works as follows.
#
# - The **baseline** is the same tree with a goal in the other branch. We write the donors' outputs
#   into that prompt, so that nothing else in it can supply the answer.
# - The **score** is the chance of the right step, scaled from 0 for the baseline to 1 for the
#   intact model. A coin toss between the two children gets about a half.
# - We test at every **depth**: layers 0 to k are written, and the later ones run on them. With all
#   six written, a last donor that has the right answer can pass whatever the others hold. The
#   *answer only* hypothesis shows this: at every layer it keeps just the start and the right child.
# - The tree's **own outputs** show what a true hypothesis would score at each depth. That is under
#   1 if later layers also hear of the goal by another route, such as the colon. A hypothesis's
#   **miss** is its distance from them, tree by tree, on the same scale.
#
# A hypothesis is *accepted* if at every depth the miss's 95% interval is within 0.1. It is
# *rejected* if at some depth the interval is wholly beyond that, and otherwise *inconclusive*.
# Acceptance says that the nodes named are enough, and not that each is needed.
#
# This is a second version of the test. The first scored the loss against unrelated trees, and could
# not tell our hypothesis from the answer alone. The rule above was fixed on the
# [hand-built models](handbuilt.ipynb), whose circuits are known, before the tree model was run. So
# we start with those, on forks four edges from the goal. Only the first hypothesis is true of them.


# %%
def true_and_wrong(model):
    """The true hypothesis of a hand-built model with the default layers, and five wrong ones."""
    true = scrubbing.true_hypothesis(model)
    return {
        "true": true,
        "true of a later search": scrubbing.true_hypothesis(handbuilt(**VARIANTS["late"])),
        "true of an earlier pick": scrubbing.true_hypothesis(handbuilt(**VARIANTS["early pick"])),
        "layers 1 and 2 exchanged": [true[0], true[2], true[1], *true[3:]],
        "one step left out": [*true[:3], scrubbing.NOTHING, *true[4:]],
        "answer only": [scrubbing.ANSWER] * len(LAYERS),
    }


def calibrate(variant, count):
    model = handbuilt(**VARIANTS[variant])
    problems = scrubbing.at_full_reach(model, count)
    return scrubbing.scrub(model, problems, true_and_wrong(model)).verdicts()


calibration = {variant: calibrate(variant, max(8, n // 16)) for variant in ("plain", "colon")}

# %% tags=["report-141", "folded"]
pd.concat(calibration, names=["hand-built model", "hypothesis"])

# %% [markdown] tags=["report-142", "folded"]
# Our hypothesis about the tree model was formed on other graphs (seed 1), from the shipped model:
#
# | layer | its attention output depends only on |
# | --- | --- |
# | 0 | the goal |
# | 1 | the goal and its parent |
# | 2 | the goal and 4 ancestors: the edge read, and what that edge's token has gathered |
# | 3 | the fork and its two children, but not which of them is right |
# | 4 | the goal and 7 ancestors |
# | 5 | the fork, its children, and the first 3 edges of the path |
#
# Some of these clauses hold the answer: layer 5's always, layer 4's on paths of up to 8 edges, and
# layer 2's up to 5. So the paths of 9 edges or more are also shown apart. They have a weakness of
# their own: the goal's branch is always the larger, so a confused model can still beat a coin toss.
# Beside ours stand a looser form, whose donors for layer 3 have the right answer too, and the
# paper's picture carried on, in which layer k depends on the edge k back alone.


# %%
def last_nodes(count):
    return scrubbing.ancestors(*range(count))


def fork_nodes(problem):
    return [problem.start, *problem.children[problem.start]]


FIRST_THREE = [last_nodes(1), last_nodes(2), last_nodes(5)]
LAST_TWO = [last_nodes(8), Clause(lambda problem: problem.path[:4] + fork_nodes(problem))]
HYPOTHESES = {
    "ours": [*FIRST_THREE, Clause(fork_nodes, either_way=True), *LAST_TWO],
    "ours, answer at layer 3": [*FIRST_THREE, Clause(fork_nodes), *LAST_TWO],
    "an edge a layer": [last_nodes(1), *(scrubbing.ancestors(k - 1, k) for k in LAYERS[1:])],
    "answer only": [scrubbing.ANSWER] * len(LAYERS),
}


# %%
def scrub_by_length(planner, hypotheses, count):
    problems = planner.sample("deep", count, lengths=DISTANCES)
    result = scrubbing.scrub(planner, problems, hypotheses)
    far = torch.tensor([len(p.path) - 1 >= 9 for p in problems])
    return {"all paths": result, "2 to 8 edges": result.only(~far), "9+ edges": result.only(far)}


scrubbed = scrub_by_length(planner, HYPOTHESES, max(8, n * 3 // 5))


# %% tags=["report-143", "folded"]
def draw_scrubbing(scrubbed):
    tables = {
        f"{paths} (n = {len(scrubbed[paths])})": scrubbed[paths].scores().map(lambda e: e.value)
        for paths in ("2 to 8 edges", "9+ edges")
    }
    return drawing.heatmaps(tables, "score: 0 is another goal, 1 is intact")


described(
    draw_scrubbing(scrubbed),
    "Each hypothesis's score at each depth, on shorter paths (left) and on longer ones (right).",
)

# %% tags=["report-144", "folded"]
pd.concat({paths: result.verdicts() for paths, result in scrubbed.items()})

# %% [markdown]
# Here are the scores on all paths with their intervals, and our hypothesis's miss at each depth.

# %%
scrubbed["all paths"].scores().map(str)


# %%
def misses(scrubbed, name):
    rows = {
        paths: [str(result.miss(name, k)) for k in LAYERS] for paths, result in scrubbed.items()
    }
    return pd.DataFrame(rows).T.rename_axis(columns="last layer written")


misses(scrubbed, "ours")

# %% [markdown] tags=["report-145", "folded"]
# Which clauses does the test bear on? We drop one at a time, and take that layer's output from an
# unrelated tree. If the rest is still accepted, scrubbing is no evidence for the clause dropped.
# This check was added after the tree model was run, and has no part in the verdict above.


# %% tags=["report-146", "folded"]
def without_each_clause(planner, clauses, count):
    shorter = {
        f"without layer {k}'s": [*clauses[:k], scrubbing.NOTHING, *clauses[k + 1 :]] for k in LAYERS
    }
    problems = planner.sample("deep", count, lengths=DISTANCES)
    return scrubbing.scrub(planner, problems, shorter).verdicts().drop(scrubbing.COIN)


without_each_clause(planner, HYPOTHESES["ours"], max(8, n // 5))

# %% [markdown] tags=["report-150", "folded"]
# **Steering.**
#
# If the state entering a layer is "the search has reached this node", writing another node there
# should turn the model toward it. In `twin` trees, two equally long chains leave the root. At the
# fork and the colon, we subtract the directions of the goal and its ancestors, and add twice the
# direction of the node as deep in the other branch. The factor was chosen on other graphs, so a
# plain swap of one direction for another is shown too. The controls are a random direction of the
# same size, and the same subtraction with a random direction in place of the node.


# %%
def mirrored(problem):
    """The same tree, with its goal at the same depth in the other branch."""
    depths = other_branch(problem)
    goal = next(node for node in depths if depths[node] == len(problem.path) - 2)
    return helpers.Problem(problem.edges, problem.start, goal)


def ancestor_codes(problems):
    """One-hot codes of the goal and four ancestors: (graph, ancestor, node)."""
    nodes = torch.stack([ancestors(problems, k) for k in range(5)], 1)
    return one_hot(nodes, NODES).float()


def fit_directions(probe_set, states, layer):
    """What each node adds, as each ancestor, to the stream that enters a layer.

    The result is (ancestor, node, 2 * width): the colon's direction, and then the fork's.
    """
    codes = ancestor_codes(probe_set.batch.problems)
    state = torch.cat([states["colon"][layer], states["start"][layer]], 1)
    fit = torch.linalg.lstsq(codes.flatten(1), state - state.mean(0), 1e-4, driver="gelsd")
    return fit.solution.unflatten(0, codes.shape[1:])


# %%
def steering_vectors(directions, problems, mirrors, k, noise):
    """What each method adds to each graph, if the search has reached ancestor `k`."""
    old = torch.einsum("gan,anw->agw", ancestor_codes(problems), directions)
    new = torch.einsum("gan,anw->agw", ancestor_codes(mirrors), directions)
    written = 2 * new[k] - old.sum(0)
    random = normalize(torch.randn(written.shape, generator=noise), dim=1)
    return {
        "node written": written,
        "plain swap": new[k] - old[k],
        "random direction": random * written.norm(dim=1, keepdim=True),
        "erased, then random": random * 2 * new[k].norm(dim=1, keepdim=True) - old.sum(0),
    }


def steering_edits(batch, layer, vectors):
    at_colon, at_fork = vectors.chunk(2, dim=1)
    return [
        Edit(Site("resid_pre", layer, batch.colon), at_colon, add=True),
        Edit(Site("resid_pre", layer, batch.path), at_fork, add=True),
    ]


# %%
REACHED = {1: 0, 2: 1, 3: 2, 4: 2}  # the ancestor that the search holds as it enters each layer


def steer(planner, probe_set, states, count):
    """The share of graphs that turn to the other branch: a row a layer, and a column a method."""
    batch = planner.encode_prompts(planner.sample("twin", count))
    mirrors = [mirrored(p) for p in batch.problems]
    other_steps = batch.step_ids([p.path[1] for p in mirrors])
    noise, turned = torch.Generator().manual_seed(0), {}
    for layer, k in REACHED.items():
        directions = fit_directions(probe_set, states, layer)
        methods = steering_vectors(directions, batch.problems, mirrors, k, noise)
        for method, vectors in methods.items():
            turns = takes(planner, batch, other_steps, steering_edits(batch, layer, vectors))
            turned.setdefault(method, {})[f"entering layer {layer}"] = estimate(turns)
    return pd.DataFrame(turned)


steered = steer(planner, probe_set, states, n)

# %% tags=["report-151", "folded"]
steered.map(str).rename_axis(f"share turned ({n:,} graphs)")

# %% [markdown] tags=["report-160", "folded"]
# **How the diagram below is drawn.**
#
# This is drawn from the run above. Each box lists what the token reads in that layer (mean
# attention of 0.1 or more, where such an edge is in view) and what a probe can first read after it
# (over a quarter right). An arrow across is as wide as the fork's attention to the edge list.

# %%
RELATIONS = {"own edge": 0, "1 edge above": 1, "2 above": 2, "3 above": 3}
RELATIONS |= {"1 edge below": -1, "2 below": -2, "3 below": -3}


def attention_between_edges(planner, batch):
    """Mean attention from an edge's target to each related edge that it can see, by layer."""
    total = {relation: torch.zeros(len(LAYERS)) for relation in RELATIONS}
    queries = dict.fromkeys(RELATIONS, 0)
    for _, part in batch.chunks():  # whole patterns are large, so we take a few rows at a time
        attention, steps_up = patterns(planner, part).mean(2), edge_steps(part)
        for relation, k in RELATIONS.items():
            related = steps_up == k if k >= 0 else steps_up.mT == -k
            in_view = related.tril() & part.part("target")[:, :, None]
            total[relation] += torch.einsum("blqk,bqk->l", attention, in_view.float())
            queries[relation] += int(in_view.any(-1).sum())
    return pd.DataFrame({name: total[name] / max(1, queries[name]) for name in RELATIONS})


# %%
class Reading(NamedTuple):
    edge: pd.DataFrame  # what an edge's target attends to, by layer
    fork: pd.DataFrame  # the same for the fork
    across: list[float]  # the fork's attention to the whole edge list, by layer


def mean_attention(planner, problems):
    batch = planner.encode_prompts(problems)
    from_fork = patterns(planner, batch, slice(batch.start, None)).mean((0, 2, 3))
    return Reading(
        edge=attention_between_edges(planner, batch),
        fork=pd.DataFrame(start_attention(planner, batch).mean((0, 2)), columns=TARGETS),
        across=from_fork[:, : batch.goal].sum(1).tolist(),
    )


reading = mean_attention(planner, probe_set.batch.problems[:n])


# %% tags=["report-161"]
def describe(attention, accuracy, layer):
    """One box's text, from a token's attention and its probes' accuracy."""
    top = attention.loc[layer].nlargest(4)
    reads = [f"{name} {share:.2f}" for name, share in top.items() if share >= 0.1]
    text = "reads " + (", ".join(reads) or "nothing in particular")
    readable = accuracy > 0.25
    before, after = readable[STAGES[: layer + 1]].any(axis=1), readable[STAGES[layer + 1]]
    if gains := list(accuracy.index[after & ~before]):
        text += "\nnow holds " + ", ".join(gains)
    return text


def draw_circuit(reading, accuracy):
    edge = [describe(reading.edge, accuracy.loc[TARGET], layer) for layer in LAYERS]
    fork = [describe(reading.fork, accuracy.loc["start"], layer) for layer in LAYERS]
    return drawing.circuit({"an edge's target token": edge, "the fork": fork}, reading.across)


described(
    draw_circuit(reading, probes["model"]).save(out, "circuit"),
    "The tree model, a row for each layer: what an edge's token (left) and the fork (right) read, "
    "and what each then holds.",
)

# %% [markdown] tags=["report-162", "folded"]
# **What this run found, in numbers.**


# %%
def needed_far(needed):
    """The routes that are needed at three or more of the distances above six."""
    return [
        route
        for route, found in needed.items()
        if route != NO_ROUTE and sum(distance > 6 for distance in found) >= 3
    ]


def route_finding(order, needed):
    far = needed_far(needed)
    unexplained = ", ".join(map(str, needed[NO_ROUTE]))
    rest = f"None is needed at {unexplained}." if unexplained else "Each distance needs some route."
    return (
        f"With `{order}` edges, forks more than six steps from the goal need (at three distances "
        f"or more) **{', '.join(far) or 'no single route'}**. {rest}"
    )


# %%
def scrubbing_finding(paths, result):
    if result.verdict("ours") == "not applicable":
        return f"Scrubbing cannot judge ({paths}): too few trees, or the goal changes too little."
    depth = result.worst_depth("ours")
    score = result.scores()[depth]
    return (
        f"Scrubbing's verdict on our hypothesis ({paths}, n = {len(result)}) is "
        f"**{result.verdict('ours')}**. Its worst miss is {result.miss('ours', depth)}, at depth "
        f"{depth}. There it scores {score['ours']}, the tree's own outputs {score[scrubbing.OWN]}, "
        f"the answer alone {score['answer only']} and a coin toss {score[scrubbing.COIN]}."
    )


# %% tags=["report-163", "folded"]
def findings(needs, preferences, scrubbed, steered):
    larger, deeper = preferences.values()
    least_turned = min(steered["node written"].iloc[:3])
    return [
        *(route_finding(order, needed) for order, needed in needs.items()),
        f"Without a goal, it prefers the larger branch {larger} and the deeper {deeper}.",
        *(scrubbing_finding(paths, scrubbed[paths]) for paths in ("all paths", "9+ edges")),
        f"Steering turns the model {least_turned} at the worst of layers 1 to 3.",
    ]


Markdown("\n".join(f"- {line}" for line in findings(needs, preferences, scrubbed, steered)))

# %% tags=["report-163"]
PLAINLY = {
    "search from the goal": "the search from the goal",
    "edge backtracking": "each edge's reading of the edges before it",
    "edge lookahead": "each edge's reading of the edges after it",
    "lookahead": "a look ahead from the fork",
}
far_routes = [PLAINLY.get(route, route) for route in needed_far(needs["shuffled"])]
finding(
    "For a goal more than six edges away, the tree model needs "
    f"{listed(far_routes) if far_routes else 'no single one of the routes that we tested'}."
)
