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
# # Can one model learn many kinds of graph?
#
# The **graphs model** reads prompts as the tree model does (see [train-trees](train-trees.ipynb)),
# and takes directed or two-way graphs of up to 256 nodes. It has a first block, **one block that is
# looped**, and a last block. The [glossary](../docs/glossary.md#the-families) defines the families
# that it learns. It [fails on some other kinds](../docs/graphs-model.md#where-it-fails) of graph.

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

import helpers
from helpers import drawing
from helpers.analysis import evaluation
from helpers.running.findings import describe, finding
from helpers.running.train import default_path
from helpers.stats import estimate

# %% [markdown]
# ## Training
#
# The weights are **tied** across node labels, so the model need not learn that a node's name does
# not matter, and the same weights serve a graph of any size. It first sees only **arms**: equal
# chains from the start, one of which ends at the goal. They grow whenever it gets most of them
# right. It is given few loops, so that a search of one edge at a time would fail. Then other graphs
# join in. [Training](../docs/training.md) has the recipe.
#
# By default the next cell loads a trained model. Set `preset = "quick"` above to train your own on
# arms, in a few minutes. If the run is interrupted, run the cell again to resume it.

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

# %%
log = planner.info.get("log")
drawing.learning_curves(log) if log else None

# %% [markdown]
# ## How far ahead
#
# The **lookahead** is the length of the arms. The longest that we found published for a transformer
# on edge lists is 20 (Saparov et al., arXiv:2412.04703). Ours is a more constrained model, so the
# two are [not like for like](../docs/graphs-model.md#how-it-differs-from-other-work).

# %%
arms = {"graphs": "2 arms", "orders": "shuffled", "distances": [3, 20, 40]}
helpers.lookahead(planner, sample_size, **arms).table

# %% [markdown]
# ## Accuracy
#
# The table gives the percentage of whole paths that are right, with a 95% interval from `low` to
# `high`, beside three rules that never look at the goal. The counts are made once and stored beside
# the checkpoint, as `NAME.evaluation.json`. Delete that file to have them remade.

# %%
counts = evaluation.stored_evaluation(planner, evaluation_size)
accuracy = evaluation.accuracy(counts)
accuracy.astype(object).fillna("")

# %% [markdown]
# A stored number should not be taken on trust, so this run repeats the evaluation on a sample. It
# stops here if the two differ by more than chance can explain.

# %%
evaluation.recheck(planner, counts, sample_size)

# %% [markdown]
# ## Real graphs
#
# None of these was trained on, though errors on Les Misérables are why training has networks with
# large hubs. A networkx `Graph` is taken as two-way, and `nx.Graph(g.edges)` drops its weights. The
# maze is a random spanning tree of a grid. In the word ladder, two words are joined if they differ
# in one letter.


# %%
def maze(rows, columns, seed=0):
    grid, rng = nx.grid_2d_graph(rows, columns), Random(seed)
    nx.set_edge_attributes(grid, {edge: rng.random() for edge in grid.edges}, "weight")
    return nx.minimum_spanning_tree(grid)


def word_ladder(words):
    def differences(one, other):
        return sum(a != b for a, b in zip(one, other, strict=True))

    return nx.Graph((a, b) for a in words for b in words if differences(a, b) == 1)


WORDS = """cold cord card ward warm word worm work fork form farm harm hard herd held hold gold bold
bolt boat coat cost most mist fist fish dish wish wash cash case care core corn born barn burn turn
head heal teal tell tall tail sail soil coil cool wool wood"""
real = {
    "karate club": nx.karate_club_graph(),
    "Les Misérables": nx.les_miserables_graph(),
    "maze": maze(8, 16),
    "word ladder": word_ladder(WORDS.split()),
}
real = {name: nx.Graph(graph.edges) for name, graph in real.items()}

# %% [markdown]
# We draw pairs of nodes at random, and networkx says whether each path is a shortest one. A model
# that is not the looped one cannot take graphs so large, and they are left out.


# %%
def random_problems(graph, n):
    rng = Random(0)
    return [helpers.Problem(graph, *rng.sample(list(graph), 2)) for _ in range(n)]


def is_right(graph, problem, path):
    return list(path) in nx.all_shortest_paths(graph, problem.start, problem.goal)


solved, rows = {}, {}
for name, graph in real.items():
    if len(graph) <= planner.largest.nodes and 2 * len(graph.edges) <= planner.largest.edges:
        problems = random_problems(graph, sample_size)
        solved[name] = list(zip(problems, planner.solve(problems), strict=True))
        right = estimate([is_right(graph, *answer) for answer in solved[name]])
        rows[name] = {"nodes": len(graph), "edges": len(graph.edges), "right": str(right)}
pd.DataFrame(rows).T


# %%
def draw_path(ax, graph, problem, path, title):
    """The model's path is blue if it is a shortest one, and red if not."""
    is_maze = all(isinstance(node, tuple) for node in graph)
    places = {node: node[::-1] for node in graph} if is_maze else nx.spring_layout(graph, seed=0)
    path, colour = [n for n in path if n in graph], "#D55E00" if path.fault else "#0072B2"
    nx.draw(graph, places, ax, node_size=12, node_color="0.5", edge_color="0.8")
    nx.draw(nx.path_graph(path), places, ax, node_size=30, edge_color=colour, width=3)
    for node, words in ({} if is_maze else {n: str(n) for n in path}).items():
        ax.annotate(words, places[node], (4, 4), textcoords="offset points", size=9)
    for node, mark, words in ((problem.start, "go", "start"), (problem.goal, "k*", "goal")):
        ax.plot(*places[node], mark, ms=11, label=words)
    ax.plot([], [], color=colour, lw=3, label="the model's path")
    ax.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False)
    drawing.title(ax, title)


# %% [markdown]
# Each picture shows the pair that lies farthest apart, of those drawn.

# %%
fig, axes = drawing.figure(2, 2, (11, 8))
for ax, (name, answers) in zip(axes.flat, solved.items(), strict=False):
    problem, path = max(answers, key=lambda answer: len(answer[0].path))
    draw_path(ax, real[name], problem, path, f"{name}: {'wrong' if path.fault else 'right'}")
fig if solved else None

# %% [markdown]
# ## The answer

# %%
shuffled = accuracy.xs("shuffled", level="order").loc[list(planner.task.families)]
finding(
    f"The graphs model writes the whole path on {shuffled['model'].min():.1f}% to "
    f"{shuffled['model'].max():.1f}% of shuffled graphs, depending on their family, in a stored "
    f"evaluation on {shuffled['n'].min():,} of each. Of these families, it does worst on "
    f"`{shuffled['model'].idxmin()}`. On kinds of graph that it never learnt, it can do far worse."
)

# %% [markdown]
# Next, [depth](depth.ipynb) asks how far ahead it searches.
