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
# # A model built by hand
#
# The paper says that a trained model plans by searching backward from the goal. Here is a model
# that certainly does, because its weights were written down to do so. It has the same shape as the
# trained tree model: six layers, with one attention head each.
#
# It serves two ends. You can follow every step of the algorithm in it. And a tool that claims to
# find circuits can be tried where the answer is known. The [glossary](../docs/glossary.md) defines
# the terms.

# %% tags=["parameters"]
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import inspect

import pandas as pd
from IPython.display import Code

import helpers
from helpers import drawing, stats
from helpers.analysis import measurements, pairs
from helpers.models import wiring

planner = helpers.load("handbuilt")
problem = planner.check("2>3,0>5,6>7,0>1,3>4,5>6,1>2,7>8|4:0")
drawing.graph_row([problem], ["the example"], (7, 2.4))

# %% [markdown]
# ## The algorithm
#
# The prompt lists the edges in any order, then gives the goal, 4, and the start, 0. Node 0 is a
# **fork**: should we step to 1 or to 5? Looking forward would mean trying both. But in a tree each
# node has only one parent, so there is only one way *back* from the goal.
#
# 1. Copy the goal.
# 2. Find the edge into it, and note that edge's source. Do the same for the source, and so on.
#    The nodes noted are the **trail**.
# 3. Step to the child that is on the trail. If there is only one child, step to that.


# %%
def next_step(edges, current, goal, steps_back=3):
    parent = {target: source for source, target in edges}
    trail = [goal]
    for _ in range(steps_back):
        if trail[-1] != current:
            trail.append(parent[trail[-1]])
    children = [target for source, target in edges if source == current]
    return max(children, key=lambda child: child in trail), trail


next_step(problem.edges, current=0, goal=4)

# %% [markdown]
# The model makes the same choice at each node, and so gives the whole path.

# %%
planner.solve(problem)

# %% [markdown]
# ## The stream is a row of slots
#
# Each token carries 128 numbers from layer to layer: its **residual stream**. We cut them into
# named slots. A slot of 16 numbers holds a node, as a 1 in that node's place. Layers read some
# slots and add to others. Here is what the start's token holds as the layers go by.

# %%
SLOTS = {
    "own node": wiring.CURRENT,
    "goal": wiring.COPIED,
    "1 back": wiring.FOUND[0],
    "2 back": wiring.FOUND[1],
    "3 back": wiring.FOUND[2],
    "answer": wiring.TARGET,
}


def nodes_held(vector, slots):
    """The node in each slot, or a blank if the slot is empty."""
    contents = {name: slot @ vector for name, slot in slots.items()}
    return {name: int(x.argmax()) if x.max() > 0.5 else "" for name, x in contents.items()}


def start_by_layer(planner, problem, slots):
    batch = planner.encode_prompts(problem)
    vectors = measurements.stream(planner, batch, batch.last)[:, 0]
    moments = ["at first", *(f"after layer {n}" for n in range(planner.config.layers))]
    return pd.DataFrame([nodes_held(vector, slots) for vector in vectors], moments)


start_by_layer(planner, problem, SLOTS)

# %% [markdown]
# The trail grows by one node a layer. Layer 4 is spare, and layer 5 picks the child.
#
# ## A head is a lookup
#
# An attention head lets each token ask a question, find the earlier token that fits it best, and
# copy something from there. To go back an edge, it asks "whose target is this node?" and copies
# that edge's source.
#
# For that, one token must hold both ends of the edge. In `3 >4` they are on two tokens. So layer 0
# has a second job: while the path copies the goal, each target copies the source just before it.


# %%
def attention_of(planner, problem):
    """The tokens, and the attention by layer, reading token and token read."""
    batch = planner.encode(problem)
    return batch.labels(), measurements.patterns(planner, batch)[0, :, 0]


tokens, attention = attention_of(planner, problem)
drawing.attention_grid({"layer 0": attention[0]}, planner.encode(problem), columns=1)

# %% [markdown]
# The dots beside the diagonal are targets reading their sources, and the bar at the bottom is the
# path reading the goal. Tokens with no job read the commas, which hold no node.
#
# Now see what the path reads in each layer.


# %%
def draw_path_attention(problem, tokens, attention):
    first = -len(problem.path)
    panels = {
        f"layer {n}": pd.DataFrame(pattern[first:].numpy(), tokens[first:], tokens)
        for n, pattern in enumerate(attention)
    }
    named = {"index": "token reading", "columns": "token read"}
    return drawing.heatmaps({k: p.rename_axis(**named) for k, p in panels.items()}, "attention")


draw_path_attention(problem, tokens, attention).save(out, "handbuilt-attention")

# %% [markdown]
# Layers 1, 2 and 3 read `>4`, `>3` and `>2`: the edges one, two and three back from the goal. Once
# the search has come back to the node at which the path stands, it has nothing more to find, and
# rests on the `|`. Layer 5 reads the edge to take next. At the goal, an MLP has already seen that
# the token's own node is the goal, and the model writes the closing comma instead.
#
# ## The weights
#
# This function writes them all. A head is given as `scores`, pairs of what a token asks and what
# another offers, and as `copies`, pairs of what is taken and where it is put. The slots and the few
# helpers are in [wiring.py](../helpers/models/wiring.py).

# %%
Code(inspect.getsource(wiring.write_weights), language="python")

# %% [markdown]
# ## Where it fails
#
# Three steps back put four nodes on the trail. The child of a fork four edges from the goal is the
# last of them. At a farther fork, neither child is on the trail, and the model can only guess. We
# test this on two equal chains, where a guess is right half the time.


# %%
def first_step_right(planner, length, n=50):
    problems = planner.sample("twin", n, nodes=2 * length + 1, lengths=[length])
    batch = planner.encode_prompts(problems)
    right = batch.step_ids([problem.path[1] for problem in problems])
    return stats.estimate(planner.last_logits(batch).argmax(-1) == right)


def draw_reach(accuracy):
    fig, ax = drawing.figure(size=(6, 3))
    drawing.curves(ax, accuracy, xlabel="edges from fork to goal", ylabel="first step right")
    return fig


# %%
models = {"three steps back": planner, "two steps back": helpers.handbuilt(back=(1, 2))}
accuracy = {
    name: {length: first_step_right(model, length) for length in range(2, 8)}
    for name, model in models.items()
}
draw_reach(accuracy | {"a guess": dict.fromkeys(range(2, 8), 0.5)})

# %% [markdown]
# Each point is 50 trees, and each band a 95% interval. A layer buys one edge. The trained model
# reaches farther than its layers would allow this way, and [mechanism](mechanism.ipynb) shows how.
#
# ## Trying a tool on it
#
# A **message** is what one head carries from tokens of one role to tokens of another. The model
# states the messages by which the goal decides the step at a fork.

# %%
pd.DataFrame(planner.info["circuit"])

# %% [markdown]
# `helpers.find_circuit` is told nothing of that. It gets pairs of problems that differ in their
# goal, and looks for the fewest messages that carry the difference to the answer. To make it
# harder, we use a variant that keeps each edge on a token of the *next* edge in the list, and that
# runs a second copy of the search on the colon.

# %%
variant = helpers.handbuilt(edges_on="next source", colon=True)
circuit = helpers.find_circuit(variant, pairs.population(variant, pairs.change_goal, "deep", 200))
circuit.figure().save(out, "handbuilt-circuit")


# %%
def mark_true(ranking, true):
    """The finder's ranking, with a column that says whether each message was built in."""
    marked = ranking.merge(pd.DataFrame(true), how="left", indicator="built in")
    return marked.assign(**{"built in": marked["built in"] == "both"})


mark_true(circuit.ranking, variant.info["circuit"]).head(13).round(3)

# %% [markdown]
# The finder passes if every message that was built in ranks above every other.
# [The manual](../docs/circuits.md) lists the other variants, and gives the finder's method.
#
# ## Things to try
#
# - Move the steps with `helpers.handbuilt(copy=1, back=(2, 3, 4))`, and predict the table of slots.
# - Open `helpers.explore(planner)` and switch off layer 2. Which forks does it still get right?
# - Give the finder pairs from `pairs.change_edge`. Which message of layer 0 matters now, and why?
