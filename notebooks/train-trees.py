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
# # Shortest paths in trees
#
# Start here. This notebook sets out the task, loads or trains the tree model, and measures how
# often it is right. The [glossary](../docs/glossary.md) defines the terms that the notebooks use.

# %% [markdown] tags=["report-10"]
# ## The task
#
# A small transformer reads the edges of a graph, a goal and a start, and writes the shortest path:
#
#     0>3,3>5,0>2|5:0   is answered with   >3>5,
#
# Here the edges are 0>3, 3>5 and 0>2, the goal is 5, and the start is 0.
#
# A **fork** is a node with several children, as 0 is here. The right step at a fork depends on a
# goal that may be many edges away, and the model has one forward pass to find it. That is the
# planning that we study. Node labels are drawn afresh for every graph, so nothing can be memorised.
#
# We study two models of six layers. One has a single attention head a layer, and learns trees. The
# other has four, and learns **strongly connected** graphs, in which every node can reach every
# other.

# %% tags=["parameters"]
preset = "shipped"  # load the shipped model; or train one: smoke, quick, full, original
checkpoint = None  # the file to train into; with "shipped", another file to load
seed = None  # of training, and of the graphs drawn below; None keeps the preset's
layers = None  # these, too, change the preset: see docs/parameters.md
heads = None
width = None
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
evaluation_size = 10000  # problems a set in the evaluation stored with the checkpoint
sample_size = 300  # problems a set on which this run repeats it
out = "results"

# %% tags=["figures"]
from helpers.running import parameters

parameters.check(globals(), "trees")

# %% tags=["figures"]
import helpers
from helpers import drawing, files
from helpers.analysis import evaluation
from helpers.running import trained
from helpers.running.findings import described
from helpers.tasks.prompts import parse

# %% tags=["figures"]
scc_example = helpers.sample("scc", 1, lengths=[5])[0]
tree_example = parse(files.example("tree"))
print(tree_example)

# %% tags=["report-11", "figures"]
titles = ["a strongly connected graph", "a tree (reconstruction of the paper's)"]
described(
    drawing.graph_row([scc_example, tree_example], titles).save(out, "figure-1"),
    "Two directed graphs, each with its start, its goal and the shortest path between them marked. "
    "The left has cycles, and the right is a tree.",
)

# %% [markdown] tags=["report-12"]
# **Figure 1.** The two kinds of graph. The tree is our running example. It is a reconstruction,
# which holds every edge that the paper's text names.

# %% [markdown]
# ## Three families of tree
#
# A **family** is a way of drawing random graphs. The tree model learns from three:
#
# - `uniform` trees are mostly bushy, with short paths.
# - `deep` trees have a long path, and a decoy branch that leads away from the goal.
# - `twin` trees have a decoy as long as the path, so a branch's shape tells nothing.

# %%
FAMILIES = ["uniform", "deep", "twin"]
one_of_each = [helpers.sample(name, 1, seed=seed or 0)[0] for name in FAMILIES]
drawing.graph_row(one_of_each, FAMILIES, size=(12, 3.2))

# %% [markdown]
# ## Training
#
# The only loss is next-token prediction on the path. Training uses **growth**: it begins with two
# layers and small graphs, and then adds layers and nodes.
#
# By default the next cell loads a trained model. Set `preset` in the parameters above, and it calls
# `helpers.train` instead. If the run is interrupted, run the cell again to resume it.

# %%
planner = trained.load_or_train("trees", globals())
print(trained.describe(planner))

# %% [markdown]
# The curves may dip where the graphs get larger. The right-hand panel follows a search backward
# from the goal: does layer 0 look at the goal, layer 1 at the edge into it, and so on? That
# attention is only watched, and never trained on.

# %%
log = planner.info["log"]
drawing.learning_curves(log) if log else None

# %% [markdown] tags=["report-20", "folded"]
# ## Accuracy
#
# The model writes a path by taking its likeliest token each time. The path is right if it is a
# shortest one and the model stops by itself. The graphs are **held out**: training never draws
# them. Their edges are listed `shuffled`, `forward` (A>B before B>C) or `backward`.
#
# The tables give the percentage of paths that are right, with a 95% interval from `low` to `high`.
# The charts split the same counts by path length, and show the interval as a band. The controls are
# three rules that never look at the goal, and are told when to stop. At a fork they take a random
# child, the deeper branch, or the larger subtree. The table is the tree model's.

# %% tags=["report-21", "folded"]
counts = evaluation.stored_evaluation(planner, evaluation_size)
evaluation.accuracy(counts).astype(object).fillna("")

# %% tags=["report-22"]
by_length = evaluation.accuracy(counts, by=("set", "order", "length"))
described(
    drawing.accuracy_figure(by_length, FAMILIES),
    "The tree model: the percentage of whole paths that are right, against path length, on three "
    "families of tree. There is a line for each edge order, and for each of three rules that "
    "ignore the goal.",
)

# %% [markdown]
# Those counts are made once and stored beside the checkpoint. A stored number should not be taken
# on trust, so this run repeats the evaluation on a sample.

# %%
trained.repeat_evaluation(planner, counts, sample_size)

# %% [markdown]
# ## Failures
#
# To find failures we look among hard cases: `deep` trees with a far goal, listed backward.


# %%
def hard_trees(planner, n):
    """Deep trees, listed backward. With 16 nodes, the goal is 8 to 11 edges away."""
    nodes = planner.config.nodes
    far = range(nodes // 2, nodes * 11 // 16 + 1)
    return planner.sample("deep", n, order="backward", lengths=far)


hard = hard_trees(planner, 8 * sample_size)
wrong = trained.wrong_answers(planner, hard)
print(f"{len(wrong)} wrong in {len(hard):,}")

# %% [markdown]
# Here are the first two, if there are so many. A `?` marks a token that is no step, or a failure to
# stop.

# %%
drawing.failures(wrong)

# %% [markdown]
# Next, [train-scc](train-scc.ipynb) does the same for graphs with cycles.
