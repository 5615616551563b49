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
# # Which tokens decide the step at a fork?
#
# [attention-viz](attention-viz.ipynb) showed where the models look. This notebook changes what they
# hold, to find what their answers depend on. The [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"
n = 1000  # graphs in each population
min_gap = 0.5  # logits: a change that moves the model less has no effect to explain, and is refused
out = "results"

# %% tags=["figures"]
from helpers.running import parameters

parameters.check(globals())

# %% tags=["figures"]
import pandas as pd
import torch

import helpers
from helpers import drawing, files
from helpers.analysis import patching
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.pairs import change_edge, change_goal, line_up, population
from helpers.running.findings import described, finding, listed

# %% tags=["figures"]
tree_model = helpers.load(trees)
cycle_model = helpers.load(scc)
example = files.example("tree")
print(example)

# %% [markdown]
# Take two problems whose paths part at a fork, and call them **clean** and **corrupted**. The
# **residual stream** is the vector that each token carries from layer to layer. To **patch** it, we
# run the corrupted problem, and overwrite that vector at one layer and token with the clean run's.
#
# The **effect** is how far that moves the choice at the fork, from 0 (the corrupted run) to 1 (the
# clean run). It is measured by the difference between the logits of the two steps. A place with an
# effect near 1 holds what decides the choice.

# %% [markdown]
# ## One pair
#
# `helpers.patch` takes a clean and a corrupted problem, and patches every layer and token in turn.
# First we corrupt the goal, and then an edge.

# %% tags=["report", "figures"]
other_goal = files.example("tree, other goal")
goal_patch = helpers.patch(tree_model, example, other_goal, min_gap=min_gap)
described(
    goal_patch.figure().save(out, "figure-2"),
    "Figure 2. The goal of Figure 1's tree is changed from 4 to 11, so the two paths part at the "
    "fork 0. The map gives the effect of patching each token (across) as it enters each "
    "layer (down), at the site resid_pre. The paper found the effect on the goal at layer 0, "
    "and on the fork after.",
)

# %% [markdown]
# ### The same map, by hand
#
# `helpers.patch` does nothing that a TransformerLens **hook** cannot. A hook is a function that the
# model calls with an activation, and whose result it goes on with. This one copies one token's
# stream from the clean run.

# %%
pair = line_up(tree_model, [(example, other_goal)])  # both prompts, as far as the fork
right, wrong = pair.steps[0]  # the tokens of their two next steps
model = tree_model.model


def logit_difference(logits):
    return logits[0, -1, right] - logits[0, -1, wrong]


with torch.no_grad():
    clean_logits, clean_cache = model.run_with_cache(pair.clean.tokens)
    clean = logit_difference(clean_logits)
    corrupted = logit_difference(model(pair.corrupted.tokens))
print(f"The clean step leads by {clean:.1f} logits, and in the corrupted run by {corrupted:.1f}.")


# %%
def patched_effect(layer, position):
    def copy_one_token(stream, hook):
        stream[:, position] = clean_cache[hook.name][:, position]
        return stream

    hooks = [(f"blocks.{layer}.hook_resid_pre", copy_one_token)]
    with torch.no_grad():
        logits = model.run_with_hooks(pair.corrupted.tokens, fwd_hooks=hooks)
    return float((logit_difference(logits) - corrupted) / (clean - corrupted))


# %% [markdown]
# Each cell of the map takes one run of the model. We do the query's tokens, where the effects are.

# %%
layers, positions = range(model.cfg.n_layers), range(pair.clean.goal, len(goal_patch.labels))
by_hand = torch.tensor([[patched_effect(layer, at) for at in positions] for layer in layers])
largest = float((by_hand - goal_patch.effect[:, positions]).abs().max())
print(f"The largest difference from helpers.patch is {largest:.1e}.")
assert largest * goal_patch.gap < 1e-3  # in logits
pd.DataFrame(by_hand, columns=goal_patch.labels[positions.start :]).rename_axis("layer").round(2)

# %% [markdown]
# ### A changed edge

# %% tags=["report", "figures"]
edge_patch = helpers.patch(
    tree_model, example, files.example("tree, one edge changed"), min_gap=min_gap
)
described(
    edge_patch.figure().save(out, "figure-4"),
    "Figure 4. One edge is changed, which moves the goal under the root's other branch. The paper "
    "found the effect on the changed edge, and on the path by layer 5.",
)

# %% [markdown]
# ## Many pairs
#
# `population` draws many problems, and corrupts each with a function such as `change_goal`.
# Positions differ from graph to graph, so `roles` groups the tokens by their **role**, such as the
# goal or the edge 2 back from it. `sweep` patches each group at each layer. The effect is then the
# mean logit difference that a patch recovers, over the mean gap between the two runs.


# %%
def role_effects(planner, pairs):
    """The effect of patching each role at each layer, with its 95% interval."""
    roles = patching.roles(pairs)
    recovered = patching.sweep(planner, pairs, roles)  # pair, layer, role
    effects = [
        [pairs.effect(column, min_gap) for column in layer.T] for layer in recovered.unbind(1)
    ]
    return pd.DataFrame(effects, columns=list(roles)).rename_axis(index="layer", columns="role")


def draw_effects(effects):
    """A map for each model, and the widest of all their intervals."""
    maps = {name: table.map(lambda effect: effect.value) for name, table in effects.items()}
    widest = pd.concat(effects).map(lambda effect: effect.high - effect.low).max(axis=None)
    return drawing.heatmaps(maps, "effect (0 corrupted, 1 clean)", signed=True), widest


# %%
tree_pairs = population(tree_model, change_goal, "deep", n)
goal_effects = {"the tree model": role_effects(tree_model, tree_pairs)}
cycle_pairs = population(cycle_model, change_goal, "scc", n)
goal_effects["the cycle model"] = role_effects(cycle_model, cycle_pairs)

# %% tags=["evidence"]
fig, widest = draw_effects(goal_effects)
described(
    fig,
    f"Figure 2's change of goal, on {n:,} pairs of graphs for each model. Tokens are patched in "
    "groups, by their role: the colon is the token between goal and start, and the rest have no "
    f"other role. No 95% interval is wider than {widest:.2f}.",
)

# %% [markdown]
# ## Many changed edges
#
# `change_edge` gives one edge of the path a new source. It picks that edge at random, so at layer 0
# the effect is shared among the edges' roles.

# %%
rewired_trees = population(tree_model, change_edge, "deep", n)
edge_effects = {"the tree model": role_effects(tree_model, rewired_trees)}
rewired_cycles = population(cycle_model, change_edge, "scc", max(8, n // 4))  # these are slower
edge_effects["the cycle model"] = role_effects(cycle_model, rewired_cycles)
fig, widest = draw_effects(edge_effects)
described(
    fig,
    f"Figure 4's change of one edge, on {n:,} pairs of trees and {len(rewired_cycles):,} with "
    "cycles. The edge is anywhere on the path, so the effect begins spread over the edges. Where "
    "an edge's column fades, the model has read that edge. "
    f"No 95% interval is wider than {widest:.2f}.",
)

# %% [markdown]
# ## Explore
#
# In the explorer, compare the problem with another goal, or with one edge moved. A map like Figure
# 2 or 4 then appears in the picture. Switch off a head or an MLP to see whether the path changes.

# %%
helpers.explore(tree_model, example)

# %% [markdown]
# ## The answer


# %% tags=["report"]
def main_role(layer):
    """The role whose patch has the largest effect in the tree model, and that effect."""
    effects = goal_effects["the tree model"].iloc[layer].map(lambda effect: effect.value)
    return f"**the {effects.idxmax()}**", f"{effects.max():.2f}"


last = tree_model.config.layers - 1
places, sizes = zip(*map(main_role, (0, min(1, last), last)), strict=True)
finding(
    f"What decides the tree model's step is held mainly at {places[0]} before layer 0, at "
    f"{places[1]} one layer later, and at {places[2]} before the last layer. Patching those "
    f"tokens from a run with another goal has an effect of {listed(sizes)} in turn."
)

# %% [markdown]
# Next, [claims](claims.ipynb) puts these tools to work on each of the paper's claims. You can go
# there now: the rest of this page shows two more tools, for experiments of your own.

# %% [markdown]
# ## Which heads?
#
# The cycle model has several heads a layer, and that map cannot tell them apart.
# `helpers.patch_heads` patches one head's output at a time, at every position. A head has an effect
# if it carries something about the goal that the choice depends on.

# %%
head_map = helpers.patch_heads(cycle_model, cycle_pairs, min_gap=min_gap)
head_map.figure()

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
# We return to the trees, and patch each layer's attention output at the fork in three ways. *In
# full*, everything later sees the patch. With `into`, only one receiver does: the next layer's
# attention query, or the logits. Such a **direct path** leaves out the MLPs between.


# %%
def output_effect(planner, pairs, layer, receiver):
    """The effect of a layer's attention output at the fork, on one receiver or (`None`) on all."""
    fork = pairs.clean.at(pairs.clean.last)
    edit = Edit(Site("attn_out", layer, fork), pairs.clean, into=receiver)
    logits = intervene(planner, pairs.corrupted, [edit])
    return pairs.effect(pairs.recovered(logits), min_gap)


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
some_pairs = tree_pairs[:250]
fig, ax = drawing.figure(size=(6, 3))
drawing.curves(
    ax,
    effects_by_receiver(tree_model, some_pairs),
    title=f"{len(some_pairs)} pairs, with 95% intervals",
    xlabel="layer patched",
    ylabel="effect",
)
fig
