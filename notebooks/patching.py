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

# %% [markdown] tags=["report-30"]
# ## Activation patching
#
# Take two problems whose paths part at a fork: a *clean* one and a *corrupted* one. Run the
# corrupted one, overwrite the residual stream at one layer and token with the clean run's, and see
# how far the choice at the fork moves. The measure is the difference between the two steps' logits,
# scaled so that the corrupted run is 0 and the clean run 1. A cell near 1 holds what decides the
# choice.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"
n = 1000  # graphs in each population
out = "results"

# %%
from helpers import parameters

parameters.check(globals())

# %%
import pandas as pd
import torch

import helpers
from helpers import files, pairs, patching, plots
from helpers.interventions import Edit, Site, intervene
from helpers.views import View

tree_model, scc_model = helpers.load(trees), helpers.load(scc)
example = files.example("tree")

# %% tags=["report-31"]
result = helpers.patch(tree_model, example, files.example("tree, other goal"))
plots.patch_figure(result).save(out, "figure-2")

# %% [markdown] tags=["report-32"]
# **Figure 2.** The goal is changed from 4 to 11 in the running example (a reconstruction), and the
# fork is node 0. The paper found the effect on the goal's token at layer 0, and on the fork after.

# %% tags=["report-50"]
result = helpers.patch(tree_model, example, files.example("tree, one edge changed"))
plots.patch_figure(result).save(out, "figure-4")

# %% [markdown] tags=["report-51"]
# **Figure 4.** One edge is changed (pink), which moves the goal under the root's other branch. The
# paper found the effect on the changed edge, and on the path by layer 5.
#
# Below are the same two experiments on populations, for both models. Tokens are grouped by their
# role, each group is patched together, and a cell is a ratio of means over pairs.

# %% tags=["report-52"]
fig, axes = plots.figure(2, 2, (11, 6.5))
populations, widest = {}, 0
for row, planner, family in zip(axes, (tree_model, scc_model), ("deep", "scc"), strict=True):
    for ax, change in zip(row, (pairs.change_goal, pairs.change_edge), strict=True):
        name = f"{family}, {change.__name__.replace('_', ' ')}"
        some = populations[name] = pairs.population(planner, change, family, n)
        roles = patching.roles(some)
        recovered = patching.sweep(planner, some, torch.stack(list(roles.values()), 1))
        cells = [[some.effect(cell) for cell in layer] for layer in recovered.permute(1, 2, 0)]
        widest = max(widest, *(cell.high - cell.low for layer in cells for cell in layer))
        values = [[cell.value for cell in layer] for layer in cells]
        plots.heatmap(ax, values, list(roles), None, f"{name}: {len(some):,} pairs", signed=True)
        ax.set(ylabel="layer")
print(f"No 95% interval is wider than {widest:.2f}.")
fig

# %% [markdown]
# Graphs that give no usable pair are counted, not hidden. A single chain, for one, has no fork.

# %%
pd.DataFrame({name: {"used": len(p), **p.excluded} for name, p in populations.items()}).fillna(0)

# %% [markdown]
# ## Other sites
#
# `helpers.patch` also takes a `site`, a `head` and `reverse`. For anything else, list `Edit`s.
# Here, with the goal changed, each layer's attention output at the fork is patched three ways: with
# all its consequences, only as the next layer's query reads it, and only as the logits do. The
# direct paths leave out the MLP between.

# %%
some = populations["deep, change goal"]
some = some[list(range(min(250, len(some))))]
fork, last = some.clean.at(some.clean.last), tree_model.config.layers - 1
effects = {"in full": {}, "to the next query": {}, "to the logits": {}}
for layer in range(last):
    receivers = (None, Site("q", layer + 1), Site("resid_post", last))
    for series, receiver in zip(effects.values(), receivers, strict=True):
        edit = Edit(Site("attn_out", layer, fork), some.clean, into=receiver)
        series[layer] = some.effect(some.recovered(intervene(tree_model, some.corrupted, [edit])))
fig, ax = plots.figure(size=(6, 3))
plots.curves(ax, effects, xlabel="layer patched", ylabel="effect", title=f"{len(some)} pairs")
fig

# %% [markdown]
# ## Explore
#
# Choose an `other goal`, or an edge to `rewire` and the node that it is `to leave`, and a figure
# like this one appears under the main view. Switch off a head or an MLP to see the path change.

# %%
View(tree_model, result.clean, other=result.corrupted, layer=last).comparison()

# %%
helpers.explore(tree_model, example)
