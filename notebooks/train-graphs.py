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
# # Can a tiny model learn to search any graph?
#
# The tree model searches back from the goal, but runs out of layers. So let us loop one layer, and
# let one token do all the thinking, as the tree model's fork nearly does. We train that on small
# graphs, watch it cross a maze, and then read its weights.

# %% tags=["parameters"]
preset = "shipped"  # load the shipped model; or train one: smoke, quick, full, original
checkpoint = None  # the file to train into; with "shipped", another file to load
seed = None  # of training, and of the graphs drawn below; None keeps the preset's
layers = None  # these, too, change the preset: see docs/parameters.md
heads = None
width = None
attn_only = None
norm = None
nodes = None
edges = None
family = None
order = None
steps = None
learning_rate = None
grow = None
sinusoids = None
init = None
snapshot_every = 0
overwrite = False
device = "auto"
evaluation_size = 1000  # problems a set in the evaluation stored with the checkpoint
sample_size = 100  # problems a set on which this run repeats it
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals(), "graphs")

# %%
from random import Random

import networkx as nx
import pandas as pd
import torch
from IPython.display import display
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

import helpers
from helpers import drawing, files
from helpers.analysis import evaluation
from helpers.inputs.recipes import make_recipe
from helpers.running.findings import describe, described, finding, listing
from helpers.running.train import default_path
from helpers.stats import proportion
from helpers.studies.depth.figures import accuracy_points
from helpers.studies.search import explanation
from helpers.studies.search.planner import SearchPlanner
from helpers.studies.search.recipe import best_try

# %% [markdown] tags=["evidence"]
# The **graphs model** is *given* its shape. It reads a list of edges, each as a pair of nodes. For
# every node it keeps three *marks* between 0 and 1, and a *tally*, their running sum. In a loop,
# one attention head scores each edge by the marks at its ends, and a small MLP makes new marks.
# When a loop changes no mark, it stops, and a last head picks each step by the tallies. All nodes
# and all loops share the weights, so it is close to a graph neural network.
#
# It *learns* the rest, from next-token loss alone: what a mark means, which edges to read, which
# way to search, and which step to take.

# %% [markdown]
# ## Train it
#
# One try takes some ten seconds. A *lesson* asks for the next step at some nodes of 32 random
# graphs, of at most 24 nodes. Goals begin near, and move out to 12 steps. Later lessons thin the
# attention out, as a huge graph would. Most tries get stuck, so we repeat the one that the shipped
# run kept. Change `attempt` to see another.

# %%
shipped = helpers.load("graphs")
recipe = make_recipe("graphs", "smoke" if preset == "smoke" else "quick")
attempt = 0 if preset == "smoke" else best_try(shipped.info["log"])["try"]
first_step, length = attempt * recipe.stages[0].steps, recipe.stages[0].steps

net, losses = recipe.fresh(attempt), []
optimiser = torch.optim.AdamW(net.parameters(), betas=(0.9, 0.99), fused=True)
for step in range(first_step, first_step + length):
    loss = recipe.lesson(step).loss(net)
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimiser.param_groups[0]["lr"] = recipe.rate(step)
    optimiser.step()
    losses.append(loss.item())

numbers = sum(weight.numel() for weight in net.parameters())
fig, ax = drawing.figure(size=(7, 2.6))
smooth = {"": pd.Series(losses).rolling(25, min_periods=1).mean().to_dict()}
drawing.curves(ax, smooth, xlabel="step", ylabel="loss (mean of 25 steps)", yscale="log")
drawing.title(ax, f"one try, of a model with {numbers} numbers")
fig

# %% [markdown]
# The loss jumps when the thinning begins to bite. Did it learn to search, or only to manage small
# graphs? The *exam* gives the share of right steps in fresh small graphs, and in four of up to
# 20,000 nodes. A model that never stops scores 0.

# %%
pd.DataFrame({"random weights": recipe.exam(recipe.fresh(attempt)), "trained": recipe.exam(net)}).T

# %% [markdown]
# The whole recipe makes 16 such tries, and keeps the one with the best exam. By default the next
# cell loads the shipped run. Set `preset = "quick"` above to make your own, in a few minutes.

# %%
if preset == "shipped":
    planner = helpers.load(checkpoint or "graphs")
else:
    planner = helpers.train(
        "graphs",
        preset,
        checkpoint=checkpoint or default_path("graphs", preset, seed, out),
        seed=seed,
        layers=layers,
        heads=heads,
        width=width,
        attn_only=attn_only,
        norm=norm,
        nodes=nodes,
        edges=edges,
        family=family,
        order=order,
        steps=steps,
        learning_rate=learning_rate,
        grow=grow,
        sinusoids=sinusoids,
        init=init,
        snapshot_every=snapshot_every,
        overwrite=overwrite,
        device=device,
    )
print(describe(planner))

# %% [markdown]
# ## Watch it search
#
# Here is a maze of 900 cells, far larger than any graph in training. `trace` gives what the model
# holds after each loop, and we paint each cell's tally.


# %%
def maze(side, seed):
    """A random spanning tree of a grid."""
    grid, rng = nx.grid_2d_graph(side, side), Random(seed)
    nx.set_edge_attributes(grid, {edge: rng.random() for edge in grid.edges}, "weight")
    return nx.Graph(nx.minimum_spanning_tree(grid).edges)


looped = planner if isinstance(planner, SearchPlanner) else shipped
problem = helpers.Problem(maze(30, seed or 0), start=(0, 0), goal=(29, 29))
trace = looped.trace(problem)
loops = len(trace.held) - 1
is_right = problem.is_shortest(trace.path)

# %% tags=["report"]
tallies = trace.held[:, trace.names.index("tally")]
scale = ScalarMappable(Normalize(tallies.min(), tallies.max()), "plasma_r")
fig, axes = drawing.figure(1, 3, (11, 3.9))
for ax, loop in zip(axes, (loops // 4, loops // 2, loops), strict=True):
    cells = zip(trace.nodes, tallies[loop].tolist(), strict=True)
    held = {cell: tally for cell, tally in cells if tally > tallies[loop].min()}
    drawing.graph(ax, problem, f"after loop {loop}", path=trace.path, held=held, scale=scale)
fig.colorbar(scale, ax=axes, label="tally")
drawing.graph_key(fig)
described(
    fig.save(out, "frontier"),
    "The graphs model's search spreads from the goal, one cell a loop. Its frontier is yellow, and "
    f"white cells are not yet reached. It stops by itself after {loops} loops, and then writes the "
    f"line, which is {'a shortest path' if is_right else 'wrong'}.",
)

# %% [markdown]
# ## How far ahead?
#
# The **lookahead** is the number of edges from the deciding fork to the goal. We measure it on *two
# arms*: equal chains, one of which ends at the goal, so that shape tells nothing. `loops=` fixes
# how long the graphs model thinks. With four loops it has six layers, as the other models do.

# %%
models = {
    "the tree model": helpers.load("trees"),
    "the cycle model": helpers.load("scc"),
    "graphs, 4 loops": helpers.load("graphs", loops=4),
    "graphs, 12 loops": helpers.load("graphs", loops=12),
    "graphs, until it stops": shipped,
}
arms = {"graphs": "2 arms", "orders": "shuffled", "distances": [*range(1, 9), 12, 13, 24, 48]}
series = {
    name: accuracy_points(helpers.lookahead(model, sample_size, **arms).table)
    for name, model in models.items()
}
fig, ax = drawing.figure(size=(8, 3.2))
ax.axhline(0.5, color="grey", linestyle=":", label="a guess at the fork")
drawing.curves(ax, series, xlabel="lookahead", ylabel="whole path right", xscale="log")
ax.set_xticks(ticks := [1, 2, 4, 8, 12, 24, 48], ticks)
fig

# %% [markdown]
# A loop buys one edge. The tree model does more with its six layers, since its edges learn about
# each other, but it has room for only 16 nodes.
#
# ## How often is it right?
#
# First the families of the other notebooks, as percentages of whole paths. `recheck` scores a new
# sample, and stops the notebook if that disagrees with the counts stored beside the checkpoint.

# %%
counts = evaluation.stored_evaluation(planner, evaluation_size)
evaluation.recheck(planner, counts, sample_size)

# %% [markdown]
# Large graphs take minutes, so their scores are read from a stored run of `python -m
# scripts.score_graphs prosqa_valid.json maze-hard-test.txt`. It scores the shipped model, which is
# seed 0, and four more runs of the recipe. networkx judges every path. The families that were *set
# aside* were named before the model was designed, and first scored with its final weights.

# %%
stored = files.read_record(files.ROOT / "data" / "graphs.json")
assert stored["sha256"] == files.sha256(shipped.path), "The stored scores are of other weights."
sets = pd.DataFrame(stored["accuracy"]).set_index(["group", "set"])
seeds = [f"seed {run['seed']}" for run in stored["runs"]]
sets[seeds] = sets["right"].tolist()
with pd.option_context("display.max_rows", None):
    display(sets[["n", *seeds]])

# %% [markdown] tags=["evidence"]
# The table counts the shortest paths that the shipped model writes when it stops by itself, with
# the lower end of a 95% interval. Beside it is the worst of five training runs. These are stored
# results.

# %% tags=["evidence"]
KINDS = {
    "forks": "two routes from one fork, to 500 steps",
    "usual": "nine kinds of graph, to 400 nodes",
    "2,000 nodes": "four kinds of 2,000 nodes",
    "10,000 nodes": "four kinds of 10,000 nodes",
    "set aside": "five kinds that were set aside",
    "published": "the benchmarks Maze-Hard and ProsQA",
}
groups = sets[["n", *seeds]].groupby("group", sort=False).sum().rename(KINDS)
lowest = [proportion(row["seed 0"], row["n"]).low for _, row in groups.iterrows()]
pd.DataFrame(
    {
        "problems": groups["n"],
        "right": groups["seed 0"],
        "at least (%)": [int(1000 * low) / 10 for low in lowest],
        "right in the worst run": groups[seeds].min(axis=1),
    }
).rename_axis("graphs")

# %% [markdown]
# Published scores on Maze-Hard are not like for like with ours. Those models read the maze as a
# picture, and must learn that a cell touches its neighbours. Ours is handed the edges.
#
# ## Read the weights
#
# There are few enough to print. Only mark 1 is ever on after the first loop. The head scores an
# edge by that mark at its two ends:

# %%
weights, mark = shipped.tied_copy(), explanation.REACHED
query, rest = weights.head()
ends = {"unmarked": 0, "marked": 1}
scores = [[float(s * query[mark, 0] + t * query[mark, 1]) for t in (0, 1)] for s in (0, 1)]
print(f"Resting scores {rest:.1f}.")
pd.DataFrame(scores, [*ends], [*ends]).rename_axis(index="source", columns="target").round(1)

# %% [markdown]
# So it reads the edges into marked nodes, and most of all those from unmarked ones: the *frontier*.
# The MLP then turns the least attention into a full mark, and a mark keeps itself on:

# %%
mixing, bias = weights.mixing()[:, mark], weights.bias[mark]
print(f"mark = clip({mixing[mark]:.2f} * mark + {mixing[-2]:,.0f} * attention on edges out")
print(f"            + {mixing[-1]:,.0f} * attention on edges in {bias:+.2f}, 0, 1)")
print(f"tally += {weights.count[mark]:.4f} * mark")

# %% [markdown] tags=["report"]
# The weights compute **breadth-first search**, backward from the goal. We wrote this program by
# reading them.

# %% tags=["report"]
listing(explanation.SOURCE, "The graphs model's program")

# %% [markdown]
# `agrees` asks whether the program has every mark and tally of the model after every loop, stops
# when it does, and takes its steps. Random weights are the control.

# %%
problems = shipped.sample("scc", 20) + shipped.sample("maze", 5, nodes=100)
for name, model in {"shipped": shipped, "random": shipped.untrained()}.items():
    small = problems if model is shipped else problems[:20]
    print(f"{name}: {sum(explanation.agrees(model, p) for p in small)} of {len(small)}")
explained, checked = sets["explained"].sum(), sets["checked"].sum()
print(f"In the stored run, on all {len(sets)} sets above: {explained} of {checked}")

# %% [markdown]
# ## Predict where it breaks
#
# The program never fails, but the weights must, in two ways.
#
# - **A wide frontier** shares the attention out. Past one width, a node with a single edge in it is
#   marked only in part. Past a second it is missed, and is found a loop late.
# - **A long path** makes tallies so large that adding to them is lost in rounding.

# %%
fading, missed = explanation.widest_frontier(weights)
print(f"frontier: marks fade at {fading:,.0f} edges, and are missed at {missed:,.0f}")
for dtype in (torch.float32, torch.bfloat16):
    print(f"path: {explanation.longest_path(weights, dtype):,.0f} steps in {dtype}")

# %% [markdown]
# The stored run tried each at 5% to either side. The frontier's graph has two routes that tie if a
# node is found late. A tie counts as wrong; our first test let it pass by the luck of the
# numbering. In bf16 the whole path is walked. In fp32 only its last six nodes are, after that many
# loops.

# %%
tried = {name: pd.DataFrame(one["tried"]) for name, one in stored["predictions"].items()}
pd.concat(tried).droplevel(1).astype(object).fillna("")

# %% [markdown]
# ## What does it need?
#
# `python -m scripts.ablate_graphs` trains it without each thing that it is given. A try *passes* if
# every step of its exam is right.

# %%
rows = {}
for name, exams in files.read_record(files.ROOT / "data" / "graphs-ablations.json")[
    "exams"
].items():
    finished = pd.DataFrame([exam for exam in exams if exam])
    passes = int((finished == 1).all(axis=1).sum())
    best = finished.loc[finished.sum(axis=1).idxmax()] if len(finished) else {}
    rows[name] = {"tries that pass": f"{passes} of {len(exams)}", **best}
pd.DataFrame(rows).T.fillna("")

# %% [markdown]
# The other columns are the best try's exam. Read the table with care. One pass shows that a part is
# not needed. But only about one try in six passes with nothing changed, so ten failures happen by
# chance one time in six, and they count for more when even the best try is far off.
#
# Two more constraints lift a ceiling, and need no training run to show it. Without the loop, the
# lookahead is the number of layers, as the figure above shows. And without weights that all nodes
# share, a model has room for only so many nodes, as the tree model has.
#
# ## The answer

# %% tags=["report"]
mazes, right = sets.loc["published", "Maze-Hard"], groups["seed 0"].sum()
finding(
    f"The **graphs model** repeats one layer until it has finished. It has {numbers} numbers, and "
    "much more built-in structure than the paper's models. It trained on graphs of at most "
    f"{recipe.stages[0].nodes} nodes, and is the best of several tries on larger ones. It finds a "
    f"shortest path in {right:,} of {groups['n'].sum():,} new problems, of up to 10,000 nodes, "
    f"including {mazes['seed 0']:,} of the {mazes['n']:,} mazes of the benchmark Maze-Hard. The "
    f"program below matches its state after every loop in {explained} of {checked} problems.",
    headline=f"**A model of {numbers} numbers learns breadth-first search,** by repeating one "
    f"layer. Trained on small graphs, it solves {mazes['seed 0']:,} of {mazes['n']:,} large mazes.",
)

# %% [markdown]
# Next, [shortcuts](shortcuts.ipynb) asks whether a logic benchmark needs any such search.
