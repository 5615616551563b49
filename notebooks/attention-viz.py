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

# %% [markdown]
# # Watching the search in attention
#
# The models read a graph's edges, a goal and a start (`0>3,3>5|5:0`), and write the shortest path.
# An **attention pattern** shows which earlier tokens each token reads.
#
# The paper saw in these patterns a search *backward from the goal*. Layer 0 reads the goal. Layer 1
# reads the edge into the goal, which we call the edge **1 back**. Layer 2 reads the edge before
# that, 2 back. We look for this in the paper's example, and then in a **population**: a sample of
# graphs that the model was never trained on. The [glossary](../docs/glossary.md) has the other
# terms.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"
n = 1000  # graphs in each population
out = "results"

# %% tags=["figures"]
from helpers.running import parameters

parameters.check(globals())

# %% tags=["figures"]
from functools import partial
from pathlib import Path
from random import Random

import networkx as nx
import pandas as pd
from IPython.display import HTML

import helpers
from helpers import drawing, files
from helpers.analysis.measurements import TARGETS, patterns, start_attention
from helpers.analysis.pairs import change_edge, line_up, pattern_distance, population, swap_edges
from helpers.drawing.picture import standalone
from helpers.drawing.views import View
from helpers.running.findings import described
from helpers.stats import estimate

# %% tags=["figures"]
tree_model = helpers.load(trees)
scc_model = helpers.load(scc)
tree_example = tree_model.check(files.example("tree"))
print(tree_example)

# %% [markdown] tags=["report-40"]
# ## Attention in the tree model

# %% [markdown]
# `encode` turns problems into a **batch** of tokens: each prompt, followed by its true path.
# `patterns` runs the model on a batch. Its axes are graph, layer, head, the token that reads (the
# query) and the token that is read (the key).


# %% tags=["figures"]
def layer_patterns(planner, batch):
    """Each layer's pattern on the batch's first graph, for head 0: the tree model's only head."""
    attention = patterns(planner, batch)[0, :, 0]
    return {f"layer {layer}": pattern for layer, pattern in enumerate(attention)}


tree_batch = tree_model.encode(tree_example)
tree_patterns = layer_patterns(tree_model, tree_batch)

# %% tags=["report-41", "figures"]
described(
    drawing.attention_grid(tree_patterns, tree_batch).save(out, "figure-3"),
    "An attention pattern for each layer. A row is a token that reads, a column is a token that "
    "is read, and a darker cell is more attention.",
)

# %% [markdown] tags=["report-41"]
# **Figure 3.** Every layer of the tree model on the running example (a reconstruction), whose path
# is 8>5>6>1>3>0>4. The bottom rows are the path. A vertical line there means that every step reads
# the same token. The paper's lines are on the goal 4, then on 0>4, then on 3>0. An edge's three
# tokens share one label, and the bars mark the edge list, the goal and the path.


# %% [markdown] tags=["report-43"]
# **Step through the layers.** This picture is live, on the same example. Move the layer slider, and
# watch which edge the start node reads.

# %% tags=["report-43"]
HTML(standalone(tree_model, tree_example))


# %% tags=["report-43", "folded"]
def draw_on_graph(views):
    """A panel for each view, three abreast."""
    rows = (len(views) + 2) // 3
    fig, axes = drawing.figure(rows, 3, (12, 2.8 * rows))
    for ax in axes.flat:
        ax.set_axis_off()
    for ax, view in zip(axes.flat, views, strict=False):
        view.paint(ax)
    drawing.graph_key(fig)
    return fig


views = [View(tree_model, tree_example, layer) for layer in range(tree_model.config.layers)]
described(
    draw_on_graph(views),
    "The same attention from the start node, painted on the tree, with a panel for each layer.",
)

# %% [markdown]
# The next cell writes those panels as an animation.

# %%
View(tree_model, tree_example).animate(Path(out, "figures", "backtracking.gif"))

# %% [markdown] tags=["report-44", "folded"]
# ### The population
#
# One example could be luck. So we average the start node's attention over many graphs, with
# shuffled edges and paths of four edges or more. Each cell shows whichever head of the layer gives
# most, and an edge counts together with the separator after it. A backward search would appear as a
# diagonal. The columns overlap: on a short path, an edge out of the start is also a few edges back.


# %% tags=["figures"]
def attention_from_start(planner, family, n):
    """A row for each graph, and a column for each layer, head and target."""
    problems = planner.sample(family, n, lengths=range(4, 64))
    attention = start_attention(planner, planner.encode(problems))
    levels = range(planner.config.layers), range(planner.config.heads), TARGETS
    columns = pd.MultiIndex.from_product(levels, names=["layer", "head", "target"])
    return pd.DataFrame(attention.flatten(1).numpy(), columns=columns)


scc_attention = attention_from_start(scc_model, "scc", n)

# %%
tree_attention = attention_from_start(tree_model, "deep", n)
attention_by_family = {"deep": tree_attention, "scc": scc_attention}


# %% tags=["report-45"]
def strongest_attention(attention):
    """By layer and target, the mean attention of the head that gives most."""
    return attention.mean().groupby(["layer", "target"]).max().unstack()[TARGETS]


strongest = {
    f"{len(attention):,} {family} graphs": strongest_attention(attention)
    for family, attention in attention_by_family.items()
}
described(
    drawing.heatmaps(strongest, "attention from the start"),
    "Mean attention from the start node, for the tree model (left) and the strongly connected "
    "model (right). Rows are layers, and columns are what is read. A backward search is a "
    "diagonal.",
)

# %% [markdown]
# The paper describes the first three steps of the search. For each step we pick the head that does
# it best, and give that head's mean attention with a 95% interval.


# %% tags=["figures"]
def search_heads(attention):
    """For each layer k of the first three, the head that attends most to the target k back."""
    means = attention.mean().unstack("head")
    layers = attention.columns.unique("layer")[:3]
    return {layer: int(means.loc[layer, TARGETS[layer]].idxmax()) for layer in layers}


# %%
def search_strength(attention):
    """How much attention each of those heads gives to its target."""
    return {
        f"layer {layer} to {TARGETS[layer]}": str(estimate(attention[layer, head, TARGETS[layer]]))
        for layer, head in search_heads(attention).items()
    }


pd.DataFrame({"deep": search_strength(tree_attention), "scc": search_strength(scc_attention)})

# %% [markdown] tags=["report-60"]
# ## Attention in the strongly connected model


# %% [markdown]
# Unlike a tree, such a graph can offer the search several routes. A **rival** is the shortest route
# that shares no node with the path but its two ends. We pick the example by its graph alone,
# without running the model: of 100 graphs whose path has five edges, the first whose rival is
# closest in length without being tied.


# %% tags=["figures"]
def rival_route(problem):
    """Empty if there is none."""
    others = nx.restricted_view(problem.graph, problem.path[1:-1], [])
    return nx.single_source_shortest_path(others, problem.start).get(problem.goal, [])


def example_with_rival(problems):
    with_rival = [problem for problem in problems if len(rival_route(problem)) > len(problem.path)]
    return min(with_rival, key=lambda problem: len(rival_route(problem)), default=problems[0])


scc_example = example_with_rival(scc_model.sample("scc", 100, lengths=[5]))


# %% tags=["figures"]
def head_patterns(planner, batch, heads):
    """The pattern on the batch's first graph, for the head that `heads` names in each layer."""
    attention = patterns(planner, batch)[0]
    return {
        f"layer {layer}, head {head} ({TARGETS[layer]})": attention[layer, head]
        for layer, head in heads.items()
    }


scc_batch = scc_model.encode(scc_example)
scc_patterns = head_patterns(scc_model, scc_batch, search_heads(scc_attention))

# %% tags=["report-61", "figures"]
print(f"The path is {scc_example.path}, and its rival is {rival_route(scc_example) or 'missing'}.")
fig = drawing.attention_grid(scc_patterns, scc_batch, problem=scc_example)
described(
    fig.save(out, "figure-5"),
    "Three attention patterns, drawn as in Figure 3, and the graph that the model is reading.",
)

# %% [markdown] tags=["report-62"]
# **Figure 5.** For each of layers 0, 1 and 2, the head that scores highest in the population above,
# on a graph with a rival route, which shares only its ends with the path. It is the first of 100
# graphs with a path of five edges whose rival is closest in length without being tied; the model
# had no part in the choice. A search that follows both routes would draw a line for each.

# %% [markdown]
# ## Two similar graphs
#
# If attention follows the graph, it should move when the graph changes. We move one edge of the
# example, so that the goal hangs under the other branch. The original problem is called **clean**,
# and the changed one **corrupted**. `line_up` encodes both as far as the **fork**, the node at
# which their paths part.


# %%
def pattern_differences(planner, pair):
    """Each layer's pattern on the clean problem, less its pattern on the corrupted one."""
    clean = layer_patterns(planner, pair.clean)
    corrupted = layer_patterns(planner, pair.corrupted)
    return {name: clean[name] - corrupted[name] for name in clean}


example_pair = line_up(tree_model, [(tree_example, files.example("tree, one edge changed"))])
differences = pattern_differences(tree_model, example_pair)

# %% [markdown]
# Blue is attention that the clean tree has and the corrupted one lacks. Red is the reverse.

# %%
drawing.attention_grid(differences, example_pair.clean, columns=3, signed=True)

# %% [markdown]
# Now the same on a population. We change the edge 1 back or the edge 3 back, and measure the share
# of the fork's attention that moves. It is 0 if the two patterns agree, and 1 if they have nothing
# in common. A backward search should not notice the change until it has reached that edge.


# %%
def moved_by_change(planner, back, n):
    """By layer, the share of the fork's attention that moves when one edge of the path changes."""
    pairs = population(planner, partial(change_edge, hops=back), "deep", n)
    path = slice(pairs.clean.start, None)
    difference = patterns(planner, pairs.clean, path) - patterns(planner, pairs.corrupted, path)
    fork = pairs.clean.last - pairs.clean.start  # its place along each pair's path
    at_fork = difference[range(len(pairs)), :, 0, fork]  # pair, layer, key
    moved = at_fork.abs().sum(-1) / 2  # what one key loses, another gains
    return {layer: estimate(shares) for layer, shares in enumerate(moved.T)}


after_change = {f"edge {k} back changed": moved_by_change(tree_model, k, n) for k in (1, 3)}

# %% [markdown]
# The control changes the prompt and leaves the graph alone: two edges swap places in the list. Here
# we average over the whole path. Attention that follows an edge to its new place has not moved.


# %%
def moved_by_swap(planner, n):
    """By layer, the share of the path's attention that moves when two edges swap places."""
    problems = planner.sample("deep", n)
    rng = Random(0)
    swapped = [swap_edges(problem, rng) for problem in problems]
    moved = pattern_distance(planner, problems, swapped)[:, :, 0]  # graph, layer
    return {layer: estimate(shares) for layer, shares in enumerate(moved.T)}


after_swap = {"two edges swapped": moved_by_swap(tree_model, n)}

# %%
series = {
    f"{name} (n = {by_layer[0].n:,})": by_layer
    for name, by_layer in (after_change | after_swap).items()
}
fig, ax = drawing.figure(size=(7.5, 3))
drawing.curves(
    ax,
    series,
    title="deep trees, with 95% intervals",
    xlabel="layer",
    ylabel="share of attention that moves",
)
fig

# %% [markdown]
# ## Explore
#
# Step through the layers, and see where each one looks. Then click a node to make it the goal, or
# untick a head to switch it off. The [manual](../docs/explorer.md) has the rest. The first figure
# is a still of the explorer, for viewers that cannot show widgets.

# %%
View(tree_model, tree_example, layer=1).figure()

# %%
helpers.explore(tree_model, tree_example)

# %% [markdown]
# Attention shows where a model looks. Next, [patching](patching.ipynb) tests whether it uses what
# it sees.
