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
# # What does a backward search look like in weights?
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
from helpers.analysis.interventions import activations, intervene
from helpers.studies.handbuilt import wiring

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


def nodes_held(vector):
    """The node in each slot, or a blank if the slot is empty."""
    contents = {name: slot @ vector for name, slot in SLOTS.items()}
    return {name: int(x.argmax()) if x.max() > 0.5 else "" for name, x in contents.items()}


batch = planner.encode_prompts(problem)
stream = activations(planner, batch, "resid_post", at=batch.answer)[0]
pd.DataFrame([nodes_held(vector) for vector in stream]).rename_axis("after layer")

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
solved = planner.encode(problem)  # the prompt, and then the whole path
attention = activations(planner, solved, "pattern")[0, :, 0]
drawing.attention_grid({"layer 0": attention[0]}, solved, columns=1)

# %% [markdown]
# The dots beside the diagonal are targets reading their sources, and the bar at the bottom is the
# path reading the goal. Tokens with no job read the commas, which hold no node.
#
# Now see what the fork, the start's token, reads in each layer.

# %%
from_fork = attention[:, batch.answer, : batch.answer + 1]
fig, ax = drawing.figure(size=(8, 2.6))
fig.colorbar(drawing.heatmap(ax, from_fork, batch.labels()), label="attention")
ax.set(xlabel="token read", ylabel="layer")
fig.save(out, "handbuilt-attention")

# %% [markdown]
# Layers 1, 2 and 3 read `>4`, `>3` and `>2`: the edges one, two and three back from the goal. Layer
# 5 reads the edge to take next. Later on the path, a search that has come back to the current node
# has nothing more to find, and rests on the `|`. At the goal, an MLP sees that the token's own node
# is the goal, and the model writes the closing comma.
#
# ## The weights
#
# This function writes them all. A head is given as `scores`, pairs of what a token asks and what
# another offers, and as `copies`, pairs of what is taken and where it is put. The slots and the few
# helpers are in [wiring.py](../helpers/studies/handbuilt/wiring.py).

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
    return stats.estimate(intervene(planner, batch).argmax(-1) == right)


models = {"three steps back": planner, "two steps back": helpers.handbuilt(back=(1, 2))}
accuracy = {
    name: {length: first_step_right(model, length) for length in range(2, 8)}
    for name, model in models.items()
}
accuracy["a guess"] = dict.fromkeys(range(2, 8), 0.5)
fig, ax = drawing.figure(size=(6, 3))
drawing.curves(ax, accuracy, xlabel="edges from fork to goal", ylabel="first step right")
fig

# %% [markdown]
# Each point is 50 trees, and each band a 95% interval. A layer buys one edge. The tree model
# reaches farther than its layers would allow this way, and [program](program.ipynb) shows how.
#
# ## Its circuit is known
#
# A **connection** is what one head carries from tokens of one role (`key`) to tokens of another
# (`query`). The model states the connections by which the goal decides the step at a fork.

# %%
pd.DataFrame(planner.info["circuit"])

# %% [markdown]
# [circuits](circuits.ipynb) first tries its finder on this model
# and on its variants, which [the manual](../docs/circuits.md#the-hand-built-models) lists.
#
# ## Things to try
#
# - Move the steps with `helpers.handbuilt(copy=1, back=(2, 3, 4))`, and predict the table of slots.
# - Open `helpers.explore(planner)` and switch off layer 2. Which forks does it still get right?
# - Run `helpers.find_circuit(planner)`, which is told nothing of the table above. Does it agree?
