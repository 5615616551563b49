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
# # Finding what decides a fork
#
# [attention-viz](attention-viz.ipynb) showed where the models look. This notebook changes what they
# hold, to find what their answers depend on. The [glossary](../docs/glossary.md) defines the terms.

# %% [markdown] tags=["report-30"]
# ## Patching the goal
#
# Patching copies part of one run of the model into another, to find what decides a choice.

# %% [markdown] tags=["report-30", "folded"]
# Take two problems whose paths part at a fork, and call them **clean** and **corrupted**. The
# **residual stream** is the vector that each token carries from layer to layer. To **patch** it, we
# run the corrupted problem, and overwrite that vector at one layer and token with the clean run's.
#
# We then see how far the choice at the fork has moved. We take the logit of the clean problem's
# step, less that of the corrupted problem's step. The **effect** is this difference, scaled so that
# the corrupted run is 0 and the clean run is 1. A place with an effect near 1 holds what decides
# the choice.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"
n = 1000  # graphs in each population
out = "results"

# %% tags=["figures"]
from helpers.running import parameters

parameters.check(globals())

# %% tags=["figures"]
from typing import NamedTuple

import pandas as pd

import helpers
from helpers import drawing, files
from helpers.analysis import patching
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.pairs import Pairs, change_edge, change_goal, population
from helpers.drawing.views import View
from helpers.running.findings import described

# %% tags=["figures"]
tree_model = helpers.load(trees)
scc_model = helpers.load(scc)
example = files.example("tree")
print(example)

# %% [markdown]
# `helpers.patch` takes a clean and a corrupted problem, and patches every layer and token in turn.
# First we corrupt the goal.

# %% tags=["report-31", "figures"]
goal_patch = helpers.patch(tree_model, example, files.example("tree, other goal"))
described(
    goal_patch.figure().save(out, "figure-2"),
    "One tree with two different goals, and a map of the effect of patching each token (across) "
    "at each layer (down). A strong cell holds what decides the fork.",
)

# %% [markdown] tags=["report-32"]
# **Figure 2.** The goal is changed from 4 to 11 in the running example (a reconstruction), and the
# fork is node 0. The paper found the effect on the goal's token at layer 0, and on the fork after.

# %% [markdown] tags=["report-50"]
# ## Patching one edge

# %% tags=["report-50", "figures"]
edge_patch = helpers.patch(tree_model, example, files.example("tree, one edge changed"))
described(
    edge_patch.figure().save(out, "figure-4"),
    "Two trees that differ in one edge, and a map of the effect of patching each token (across) "
    "at each layer (down).",
)

# %% [markdown] tags=["report-50"]
# **Figure 4.** One edge is changed, which moves the goal under the root's other branch. The paper
# found the effect on the changed edge, and on the path by layer 5.

# %% [markdown] tags=["report-52", "folded"]
# Below are the same two experiments on many pairs of graphs, for both models. Positions differ from
# graph to graph, so we group the tokens by their **role**, such as the goal or the edge 2 back from
# it, and patch each group together. Tokens with no other role are the `rest`. The effect is the
# mean logit difference that a patch recovers, over the mean gap between the two runs.

# %% [markdown]
# ## Populations
#
# `population` draws held-out problems, and corrupts each with a function such as `change_goal`.
# `roles` gives a mask of positions for each role, and `sweep` patches each mask at each layer.


# %%
class Experiment(NamedTuple):
    pairs: Pairs
    effects: pd.DataFrame  # by layer and role: the `value`, and its interval from `low` to `high`


def patch_roles(planner, change, family, n):
    """Draw `n` pairs, and find the effect of patching each role at each layer."""
    pairs = population(planner, change, family, n)
    roles = patching.roles(pairs)
    recovered = patching.sweep(planner, pairs, roles)  # pair, layer, role
    rows = [
        {"layer": layer, "role": role, **pairs.effect(recovered[:, layer, column])._asdict()}
        for layer in range(planner.config.layers)
        for column, role in enumerate(roles)
    ]
    return Experiment(pairs, pd.DataFrame(rows))


# %%
experiments = {
    "deep, change goal": patch_roles(tree_model, change_goal, "deep", n),
    "deep, change edge": patch_roles(tree_model, change_edge, "deep", n),
    "scc, change goal": patch_roles(scc_model, change_goal, "scc", n),
    "scc, change edge": patch_roles(scc_model, change_edge, "scc", n),
}


# %% tags=["report-52"]
def draw_experiments(experiments):
    """A map for each experiment, with a row for each layer and a column for each role."""
    maps = {}
    for name, (pairs, effects) in experiments.items():
        grid = effects.pivot(index="layer", columns="role", values="value")
        maps[f"{name}: {len(pairs):,} pairs"] = grid[effects["role"].unique()]
    return drawing.heatmaps(maps, "effect (0 corrupted, 1 clean)", signed=True)


all_effects = pd.concat(experiment.effects for experiment in experiments.values())
print(f"No 95% interval is wider than {(all_effects['high'] - all_effects['low']).max():.2f}.")
described(
    draw_experiments(experiments),
    "The two experiments on many pairs of graphs, for the tree model (above) and the strongly "
    "connected model (below). Each map gives the effect of patching one group of tokens (across) "
    "at one layer (down).",
)

# %% [markdown]
# Some graphs give no usable pair: a single chain, for one, has no fork. The table counts them, by
# reason.

# %%
tally = {name: {"used": len(pairs), **pairs.excluded} for name, (pairs, _) in experiments.items()}
pd.DataFrame(tally).fillna(0).astype(int)

# %% [markdown]
# ## Which heads?
#
# The strongly connected model has several heads a layer, and the maps above cannot tell them apart.
# `helpers.patch_heads` patches one head's output at a time, at every position. Here it runs on the
# pairs with a changed goal, so a head has an effect if it carries something about the goal that the
# choice depends on.

# %%
head_map = helpers.patch_heads(scc_model, experiments["scc, change goal"].pairs)
head_map

# %% [markdown]
# These are the five largest effects, with their 95% intervals. Effects need not add up to 1. Heads
# that pass the same information along a chain can each have a large one.

# %%
head_map.table.nlargest(5, "effect").round(2)

# %% [markdown]
# ## Who reads a layer's output?
#
# For any other experiment, describe the patch yourself. A `Site` is a place in the model, an `Edit`
# says what to put there, and `intervene` runs a batch with a list of edits.
#
# We return to the trees with a changed goal, and patch each layer's attention output at the fork in
# three ways. *In full*, everything later sees the patch. With `into`, only one receiver does: the
# next layer's query, or the logits. Such a **direct path** leaves out the MLPs between.


# %%
def output_effect(planner, pairs, layer, receiver):
    """The effect of a layer's attention output at the fork, on one receiver or (`None`) on all."""
    fork = pairs.clean.at(pairs.clean.last)
    edit = Edit(Site("attn_out", layer, fork), pairs.clean, into=receiver)
    logits = intervene(planner, pairs.corrupted, [edit])
    return pairs.effect(pairs.recovered(logits))


def effects_by_receiver(planner, pairs):
    """For each way of patching, the effect of every layer but the last."""
    last = planner.config.layers - 1
    effects = {"in full": {}, "to the next query": {}, "to the logits": {}}
    for layer in range(last):
        next_query, logits = Site("q", layer + 1), Site("resid_post", last)
        effects["in full"][layer] = output_effect(planner, pairs, layer, None)
        effects["to the next query"][layer] = output_effect(planner, pairs, layer, next_query)
        effects["to the logits"][layer] = output_effect(planner, pairs, layer, logits)
    return effects


# %%
goal_pairs = experiments["deep, change goal"].pairs[:250]
receiver_effects = effects_by_receiver(tree_model, goal_pairs)

# %%
fig, ax = drawing.figure(size=(6, 3))
drawing.curves(
    ax,
    receiver_effects,
    title=f"{len(goal_pairs)} pairs, with 95% intervals",
    xlabel="layer patched",
    ylabel="effect",
)
fig

# %% [markdown]
# ## Explore
#
# In the explorer, compare the problem with another goal, or with one edge moved. A map like the
# next one then appears in the picture. Switch off a head or an MLP to see whether the path changes.

# %%
last_layer = tree_model.config.layers - 1
View(tree_model, edge_patch.clean, last_layer, other=edge_patch.corrupted).comparison()

# %%
helpers.explore(tree_model, example)

# %% [markdown]
# Next, [claims](claims.ipynb) puts these tools to work on each of the paper's claims.
