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

# %% [markdown] tags=["report"]
# # What does each layer of the tree model do?
#
# The paper explains the first three layers, and leaves the rest open. We follow all six: where each
# attends, what a probe can then read, and whether changing what is stored changes the answer. The
# *fork* is the last token of the prompt, where the model must choose between the start's children.

# %% [markdown]
# The [glossary](../docs/glossary.md) has an annotated prompt, and the other terms. The text
# describes the shipped model. For another checkpoint, it is a hypothesis that the numbers test.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
n = 1000  # trees in each measurement
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from random import Random

import pandas as pd
import torch
from torch.nn.functional import layer_norm, normalize, one_hot

import helpers
from helpers import drawing
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.measurements import edge_steps
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate
from helpers.studies.circuits.probes import probe
from helpers.tasks.problems import distances

NODES, LAYERS = 16, range(6)
planner = helpers.load(trees)
config = planner.config
if (config.task, config.layers, config.heads, config.nodes) != ("trees", len(LAYERS), 1, NODES):
    raise ValueError(f"Give a model of six one-head layers on 16-node trees, not {planner}.")

problems = planner.sample("deep", 3 * n, lengths=range(7, 15))  # probes are fitted on two thirds
batch = planner.encode_prompts(problems)
drawing.graph_row(problems[:1], ["one of the trees"], (7, 2.6))

# %% [markdown]
# ## Where does each layer attend?
#
# We watch two kinds of token: the fork, and each edge's target (the `>5` of `3>5`). An edge *above*
# another is nearer the root. A token sees only what is listed before it, so for each relation we
# count only the targets that have such an edge in view.


# %%
def fork_attention(batch, patterns):
    """The fork's mean attention to each kind of token, by layer."""
    kinds = {"the goal": batch.back(0)}
    kinds |= {f"the edge {k} back": batch.back(k) for k in range(1, 8)}
    kinds["the edges to its children"] = batch.edges(lambda problem, edge: edge[0] == problem.start)
    from_fork = patterns[:, :, batch.answer]
    return pd.DataFrame(
        {kind: (from_fork * mask[:, None]).sum(-1).mean(0) for kind, mask in kinds.items()}
    )


def target_attention(batch, patterns):
    """An edge's mean attention to each related edge that it can see, by layer."""
    steps_up = edge_steps(batch)
    relations = {f"{k} above": steps_up == k for k in (3, 2, 1)}
    relations["its own"] = steps_up == 0
    relations |= {f"{k} below": steps_up.mT == k for k in (1, 2, 3)}
    means = {}
    for relation, related in relations.items():
        in_view = related.tril() & batch.part("target")[:, :, None]
        total = (patterns.flatten(2) @ in_view.flatten(1)[..., None].float()).sum((0, 2))
        means[relation] = total / in_view.any(-1).sum()
    return pd.DataFrame(means)


# %% tags=["report"]
patterns = activations(planner, batch[:n], "pattern")[:, :, 0]
from_fork, from_target = fork_attention(batch[:n], patterns), target_attention(batch[:n], patterns)
panels = {
    "from the fork": from_fork.rename_axis(index="layer", columns="tokens read"),
    "from an edge's target": from_target.rename_axis(index="layer", columns="edge read"),
}
described(
    drawing.heatmaps(panels, "mean attention").save(out, "circuit"),
    f"Attention by layer, on {n:,} trees. Left: from the fork, with edges counted back from the "
    "goal. Right: from one edge to the edges above and below it in the tree. Each column there "
    "counts only the tokens that can see such an edge, so a row can add up to more than 1. A "
    "cell without a number is under 0.05.",
)

# %% [markdown]
# ## What does each token then hold?
#
# A *linear probe* tries to read a node from the residual stream at one token. The goal's *ancestor*
# 1 is its parent, ancestor 2 is that node's parent, and so on. We probe the fork, the colon, and
# one edge of each path, picked at random.

# %%
rng = Random(0)
picks = [rng.randrange(3, len(problem.path) - 1) for problem in problems]


def ancestors(problems, k):
    """Each goal's ancestor `k`. Ancestor 0 is the goal itself."""
    return torch.tensor([problem.path[-1 - k] for problem in problems])


def along(k):
    """The node `k` steps down the path from each picked edge's target."""
    return torch.tensor([p.path[pick + k] for p, pick in zip(problems, picks, strict=True)])


def read_streams(planner):
    """For each probed token, its residual stream after each layer: (layer, tree, width)."""
    target_of = dict(zip(problems, along(0).tolist(), strict=True))
    picked = batch.edges(lambda problem, edge: edge[1] == target_of[problem])
    masks = {"fork": batch.path, "colon": batch.colon}
    masks |= {part: picked & batch.part(part) for part in ("target", "separator")}
    positions = torch.stack([mask.int().argmax(1) for mask in masks.values()], 1)
    streams = activations(planner, batch, "resid_post", at=positions)
    return dict(zip(masks, streams.permute(2, 1, 0, 3), strict=True))


streams = read_streams(planner)

# %% [markdown]
# A question names a token, and the node to read from it. Chance is 1 in 16. There are two controls:
# the same probe with the trees' labels dealt out at random, and on an untrained model.

# %%
QUESTIONS = {
    ("fork", "the goal"): ancestors(problems, 0),
    **{("fork", f"the goal's ancestor {k}"): ancestors(problems, k) for k in range(1, 7)},
    ("fork", "both its children"): torch.tensor([p.children[p.start] for p in problems]),
    ("colon", "the goal's ancestor 2"): ancestors(problems, 2),
    ("target", "its edge's source"): along(-1),
    ("target", "the node 2 above"): along(-2),
    ("target", "the node 3 above"): along(-3),
    ("target", "the node below"): along(1),
    ("separator", "its edge's source"): along(-1),
}


def probe_accuracy(streams, order=slice(None)):
    """A row for each question and a column for each layer. `order` can shuffle the labels."""
    rows = {
        f"{token}: {asked}": [
            float(probe(x, nodes[order], n).float().mean()) for x in streams[token]
        ]
        for (token, asked), nodes in QUESTIONS.items()
    }
    return pd.DataFrame(rows).T


shuffle = torch.randperm(len(problems), generator=torch.Generator().manual_seed(0))
probes = probe_accuracy(streams)
probes["random labels"] = probe_accuracy(streams, shuffle).max(axis=1)
probes["untrained"] = probe_accuracy(read_streams(planner.untrained())).max(axis=1)

# %% tags=["report"]
fig, ax = drawing.figure(size=(7, 4.4))
image = drawing.heatmap(ax, probes, list(probes.columns), list(probes.index))
ax.set(xlabel="after layer; then the two controls, at their best layer", ylabel="token: node read")
fig.colorbar(image, label="probe's accuracy")
described(
    fig,
    f"How often a linear probe reads a node from a token, on {n:,} trees that it was not fitted on "
    f"(95% intervals within ±{0.98 / n**0.5:.2f}). An edge sees only those listed before it, so it "
    "can know a given neighbour about half of the time. Ancestor 1 is the goal's parent. The "
    "controls are the same probe with its answers dealt out to the trees at random, and on an "
    "untrained model. Chance is 1 in 16 for one node, and a cell without a number is under 0.05.",
)

# %% [markdown]
# When does the answer appear? The *logit lens* reads the fork's stream with the model's own output
# layer. Here is how often the right step is on top after each layer.

# %%
weights = planner.weights()


def normed(stream):
    return layer_norm(stream, [config.width])


final = normed(streams["fork"]) * weights["ln_final.weight"] + weights["ln_final.bias"]
logits = final @ weights["unembed.weight"].T + weights["unembed.bias"]
on_top = logits.argmax(-1) == batch.step_ids([problem.path[1] for problem in problems])
pd.DataFrame({"right step on top": [f"{estimate(x):.0%}" for x in on_top]}).rename_axis("layer")

# %% [markdown]
# ## How is one step made?
#
# A node's *direction* is the mean stream of the tokens that hold it. In that basis a head is two
# matrices of 16 by 16: its *QK circuit* says where it looks, and its *OV circuit* what it copies.
#
# A head that steps back should match the node that the fork holds with an edge's **target**, and
# copy that edge's **source** for a later head to match. A head that looks up the fork's children
# should do the reverse, and copy to the logits.

# %%
ENDS = {"target": along(0), "source": along(-1)}
STARTS = torch.tensor([problem.start for problem in problems])
HEADS = {  # layer: the node that the fork holds, the end copied, and the layer that reads the copy
    1: (ancestors(problems, 0), "source", 2),
    2: (ancestors(problems, 1), "source", 4),
    3: (STARTS, "target", None),
    4: (ancestors(problems, 2), "source", 5),
}


def projection(name, layer):
    """From the normalised stream to a layer's `q`, `k` or `v`: (head width, width)."""
    return weights[f"blocks.{layer}.attn.{name}.weight"] * weights[f"blocks.{layer}.ln1.weight"]


def by_node(name, layer, token, nodes):
    """Each node's mean query, key or value at a token, less the mean of all: (node, head width)."""
    stream, members = normed(streams[token][layer - 1]), one_hot(nodes, NODES).float()
    directions = members.T @ (stream - stream.mean(0)) / members.sum(0).clamp(min=1)[:, None]
    return directions @ projection(name, layer).T


def reading_directions(reader):
    """For each node, the direction that makes a later layer, or else the logits, pick it."""
    if reader is None:
        steps = [planner.encoder.step_tokens(node)[0] for node in range(NODES)]
        return weights["unembed.weight"][steps] * weights["ln_final.weight"]
    return by_node("k", reader, "target", ENDS["target"]) @ projection("q", reader)


# %%
def head_circuits(layer, held, copied, reader):
    """Three matrices of node by node. The two of QK share a scale, and the largest entry is 1."""
    queries = by_node("q", layer, "fork", held)
    qk = torch.stack([queries @ by_node("k", layer, "target", end).T for end in ENDS.values()])
    written = (
        by_node("v", layer, "target", ENDS[copied]) @ weights[f"blocks.{layer}.attn.o.weight"].T
    )
    ov = written @ reading_directions(reader).T
    return {
        ("QK", "the fork's node", "the edge's target"): qk[0] / qk.abs().max(),
        ("QK", "the fork's node", "the edge's source"): qk[1] / qk.abs().max(),
        ("OV", f"the edge's {copied}", "the node picked next"): ov / ov.abs().max(),
    }


fig, axes = drawing.figure(3, len(HEADS), (10, 7))
for column, (layer, head) in zip(axes.T, HEADS.items(), strict=True):
    for ax, (labels, matrix) in zip(column, head_circuits(layer, *head).items(), strict=True):
        circuit, ylabel, xlabel = labels
        hits = int((matrix.argmax(1) == torch.arange(NODES)).sum())
        title = f"layer {layer}, {circuit} ({hits}/{NODES})"
        image = drawing.heatmap(ax, matrix, [], name=title, signed=True)
        ax.set(xlabel=xlabel, ylabel=ylabel, yticks=[])
fig.colorbar(image, ax=axes, shrink=0.4, label="entry, as a share of the largest")
fig

# %% [markdown]
# A diagonal means that the head matches, or copies, the same node. Each title counts the rows whose
# largest entry is on the diagonal, however faint; chance is one. The OV circuits skip the MLPs.
#
# ## Does the model use what it holds?
#
# If the stream says "the search has reached this node", writing another node there should change
# the answer. That is *steering*. In a `twin` tree, two equally long chains leave the root. At the
# fork and the colon, we erase the goal and its ancestors, and write the node that is as deep in the
# other chain, at twice its usual strength. That factor was chosen on other trees, so a plain swap
# of one node for another is shown too. The controls write a random direction of the same size.


# %%
def mirrored(problem):
    """The same tree, with its goal at the same depth in the other branch."""
    (other,) = set(problem.children[problem.start]) - {problem.path[1]}
    depths = distances(problem.children, other)
    goal = next(node for node in depths if depths[node] == len(problem.path) - 2)
    return helpers.Problem(problem.edges, problem.start, goal)


def ancestor_codes(problems):
    """One-hot codes of the goal and four ancestors: (tree, ancestor, node)."""
    return one_hot(torch.stack([ancestors(problems, k) for k in range(5)], 1), NODES).float()


def fit_directions(layer):
    """What each node adds, as each ancestor, to the colon's and the fork's input to a layer."""
    codes = ancestor_codes(problems)
    stream = torch.cat([streams["colon"][layer - 1], streams["fork"][layer - 1]], 1)
    fit = torch.linalg.lstsq(codes.flatten(1), stream - stream.mean(0), 1e-4, driver="gelsd")
    return fit.solution.unflatten(0, codes.shape[1:])


# %%
twins = planner.encode_prompts(planner.sample("twin", n))
mirrors = [mirrored(problem) for problem in twins.problems]
other_steps = twins.step_ids([problem.path[1] for problem in mirrors])
noise = torch.Generator().manual_seed(0)


def steering_vectors(layer):
    """What each method adds. On entering layer k, the search has reached ancestor k - 1."""
    directions, reached = fit_directions(layer), layer - 1
    old = torch.einsum("tan,anw->atw", ancestor_codes(twins.problems), directions)
    new = torch.einsum("tan,anw->atw", ancestor_codes(mirrors), directions)[reached]
    written = 2 * new - old.sum(0)
    random = normalize(torch.randn(written.shape, generator=noise), dim=1)
    return {
        "erase the search, write a node": written,
        "swap only the node reached": new - old[reached],
        "control: add at random": random * written.norm(dim=1, keepdim=True),
        "control: erase, write at random": random * 2 * new.norm(dim=1, keepdim=True) - old.sum(0),
    }


def share_flipped(layer, vectors):
    at_colon, at_fork = vectors.chunk(2, dim=1)
    edits = [
        Edit(Site("resid_pre", layer, twins.colon), at_colon, add=True),
        Edit(Site("resid_pre", layer, twins.path), at_fork, add=True),
    ]
    return estimate(intervene(planner, twins, edits).argmax(-1) == other_steps)


# %% [markdown] tags=["report"]
# **Steering.** We overwrite the node that the search has reached with one from the other branch.
# The first row erases the goal and its ancestors, and writes the new node at twice the usual
# strength. The second is gentler: it exchanges the node reached for the new one, and leaves the
# rest. The controls write a random direction, without and with the erasing. The table gives the
# share of trees in which the answer flips, with 95% intervals.

# %% tags=["report"]
steered = pd.DataFrame(
    {
        f"before layer {layer}": {
            method: share_flipped(layer, vectors)
            for method, vectors in steering_vectors(layer).items()
        }
        for layer in (1, 2, 3)
    }
)
steered.map("{:.0%}".format).rename_axis(columns=f"{n:,} trees")


# %% tags=["report"]
def main_reads(attention):
    """In words, the tokens that get a tenth or more of one layer's attention."""
    kinds = list(attention.index[attention >= 0.1])
    back = [kind.split()[2] for kind in kinds if kind.endswith("back")]
    words = [kind for kind in kinds if not kind.endswith("back")]
    if back:
        words.append(f"the edge{'s' * (len(back) > 1)} {listed(back)} back")
    return " and ".join(words) or "nothing in particular"


reads = "; ".join(f"layer {k}, {main_reads(attention)}" for k, attention in from_fork.iterrows())
before, after = from_target[["1 above", "1 below"]].max()
least = min(steered.loc["erase the search, write a node"])
control = max(steered.loc["control: erase, write at random"])
gentle = min(steered.loc["swap only the node reached"])
said = (
    "Where the tree model must choose a branch, **its layers read** these, counting edges back "
    f"from the goal: {reads}. Meanwhile the edges read each other, with attention of up to "
    f"{before:.2f} to the edge before and {after:.2f} to the edge after. Erasing the search "
    f"and writing in a node of the other branch flips the answer in {least.value:.0%} of trees, at "
    "the worst of layers 1 to 3. With a random direction in place of that node, up to "
    f"{control.value:.0%} flip. Swapping only the node reached flips {gentle.value:.0%} or more."
)
if (right := estimate(on_top[-1])).high < 0.9:
    said = f"This model gets only {right.value:.0%} of these first steps right. {said}"
finding(said, headline=True)

# %% [markdown]
# Attention and probes show what is there, and only steering shows that it is used.
# [far-goals](far-goals.ipynb) asks which of these parts a far goal needs, and
# [scrubbing](scrubbing.ipynb) tests the account of all six layers at once.
