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
# An attention pattern shows which earlier tokens each token reads. The paper saw in these patterns
# a search *backward from the goal*: layer 0 reads the goal, layer 1 the edge into the goal, layer 2
# the edge before that. Here is its example, and beside it a population of graphs. Attention shows
# where a model looks; `patching` and `claims` test whether it uses what it sees.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"
n = 1000  # graphs in each population
out = "results"

# %%
from helpers import parameters

parameters.check(globals())

# %%
from pathlib import Path
from random import Random

import pandas as pd

import helpers
from helpers import files, pairs, plots
from helpers.measurements import TARGETS, patterns, start_attention
from helpers.stats import estimate
from helpers.views import View

tree_model, scc_model = helpers.load(trees), helpers.load(scc)
example = tree_model.check(files.example("tree"))
LONG = range(4, 64)  # paths of four edges or more

# %% [markdown] tags=["report-40"]
# ## Attention in the tree model

# %% tags=["report-41"]
batch = tree_model.encode(example)
_, cache = tree_model.run_with_cache(batch)
panels = {f"layer {k}": cache["pattern", k][0, 0] for k in range(tree_model.config.layers)}
plots.attention_grid(panels, batch.labels()).save(out, "figure-3")

# %% [markdown] tags=["report-42"]
# **Figure 3.** Every layer of the tree model on the running example (a reconstruction), whose path
# is 8>5>6>1>3>0>4. The bottom rows are the path. A vertical line there means that every step reads
# the same token; the paper's lines are on the goal 4, then on 0>4, then on 3>0. Commas are
# unlabelled. Below is the same attention from the start node, painted on the tree.

# %% tags=["report-43"]
fig, axes = plots.figure(-(-len(panels) // 3), 3, (12, 5.5))
for layer, ax in zip(range(len(panels)), axes.flat, strict=False):
    View(tree_model, example, layer).paint(ax)
View(tree_model, example).animate(Path(out, "figures", "backtracking.gif"))
fig

# %% [markdown] tags=["report-44"]
# ### The population
#
# Mean attention from the start node, on shuffled graphs with paths of four edges or more, for
# whichever head of a layer gives most. An edge counts with its separator. Backtracking is the
# diagonal. The columns overlap, since on a short path an edge out of the start is also a few back.

# %% tags=["report-45"]
scores, diagonal = {}, {}
fig, axes = plots.figure(1, 2, (12, 3.6))
for ax, planner, name in zip(axes, (tree_model, scc_model), ("deep", "scc"), strict=True):
    mass = start_attention(planner, planner.encode(planner.sample(name, n, lengths=LONG)))
    scores[name] = mass.mean(0)
    plots.heatmap(
        ax, scores[name].amax(1), TARGETS, None, f"from the start node, {n:,} {name} graphs"
    )
    ax.set(ylabel="layer")
    best = {k: scores[name][k, :, k].argmax() for k in range(min(3, planner.config.layers))}
    diagonal[name] = {
        f"layer {k} to {TARGETS[k]}": str(estimate(mass[:, k, h, k])) for k, h in best.items()
    }
fig

# %%
pd.DataFrame(diagonal)

# %% [markdown] tags=["report-60"]
# ## Attention in the strongly connected model

# %% tags=["report-61"]
cyclic = scc_model.sample("scc", 1, lengths=[5])[0]
batch = scc_model.encode(cyclic)
seen = patterns(scc_model, batch)[0]
found = {k: int(scores["scc"][k, :, k].argmax()) for k in range(min(3, len(seen)))}
panels = {f"layer {k}, head {head} ({TARGETS[k]})": seen[k, head] for k, head in found.items()}
fig = plots.attention_grid(panels, batch.labels(), problem=cyclic)
fig.save(out, "figure-5")

# %% [markdown] tags=["report-62"]
# **Figure 5.** For each of layers 0, 1 and 2, the head that scores highest in the population above,
# on the graph of Figure 1. A node may have several edges into it, so there may be several lines.

# %% [markdown]
# ## Two similar graphs
#
# Move one edge of the example, so that the goal hangs under the other branch. Blue is attention
# that the original tree has and the changed one lacks; red is the reverse.

# %%
changed = tree_model.check(files.example("tree, one edge changed"))
pair = pairs.line_up(tree_model, [(example, changed)])
difference = (patterns(tree_model, pair.clean) - patterns(tree_model, pair.corrupted))[0, :, 0]
panels = {f"layer {k}": difference[k] for k in range(len(difference))}
plots.attention_grid(panels, pair.clean.labels(), columns=3, signed=True)

# %% [markdown]
# In the population: how much of the fork's attention moves when the edge `k` steps back is changed,
# and how much of the path's moves when two edges only swap places in the list (matching edge to
# edge).

# %%
moved = {}
for hops in (1, 3):
    some = pairs.population(
        tree_model, lambda p, rng, k=hops: pairs.change_edge(p, rng, k), "deep", n
    )
    path_rows = slice(some.clean.start, None)
    shift = patterns(tree_model, some.clean, path_rows) - patterns(
        tree_model, some.corrupted, path_rows
    )
    at_fork = shift.abs().sum(-1)[range(len(some)), :, 0, some.clean.last - some.clean.start] / 2
    moved[f"edge {hops} back changed"] = dict(enumerate(map(estimate, at_fork.T)))
problems, rng = tree_model.sample("deep", n), Random(0)
swapped = pairs.pattern_distance(tree_model, problems, [pairs.swap_edges(p, rng) for p in problems])
moved["two edges swapped"] = dict(enumerate(map(estimate, swapped[:, :, 0].T)))
fig, ax = plots.figure(size=(6, 3))
plots.curves(ax, moved, xlabel="layer", ylabel="share of attention that moves")
fig

# %% [markdown]
# ## Explore
#
# Step through the layers and watch the search walk back from the goal. The figure is the explorer's
# own drawing, made outside the widget so that it also shows where widgets do not.

# %%
View(tree_model, example, layer=1).figure()

# %%
helpers.explore(tree_model, example)
