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
# # Shortest paths in strongly connected graphs
#
# A transformer reads a list of edges, a goal and a start, as in `0>3,3>5,5>0|5:0`. It writes a
# shortest path, here `>3>5,`.
#
# In a tree (see [train-trees](train-trees.ipynb)), only one route reaches the goal. In a **strongly
# connected** graph, `scc` for short, every node can reach every other. Any step leads to the goal
# in the end, so the model has to compare routes. It gets four heads a layer instead of one. The
# [glossary](../docs/glossary.md) defines the other terms.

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

# %%
from helpers.running import parameters

parameters.check(globals(), "scc")

# %%
import helpers
from helpers import drawing
from helpers.analysis import evaluation
from helpers.running import trained
from helpers.running.findings import described

# %% [markdown]
# ## The graphs
#
# Each graph begins as a cycle. It gains up to six **ears**: paths that leave an old node, pass
# through new ones, and return to an old one. Random edges then make up the count.

# %%
examples = helpers.sample("scc", 2, seed=seed or 0)
drawing.graph_row(examples, [f"path length {len(problem.path) - 1}" for problem in examples])

# %% [markdown]
# ## Training
#
# As with trees, training begins with two layers and small graphs, and grows. Where routes tie, the
# target is spread over all the right steps, so the loss cannot reach zero.
#
# By default the next cell loads a trained model. Set `preset` in the parameters above, and it calls
# `helpers.train` instead. If the run is interrupted, run the cell again to resume it.

# %%
planner = trained.load_or_train("scc", globals())
print(trained.describe(planner))

# %% [markdown]
# The right-hand panel follows a search backward from the goal. For each layer `k`, it shows the
# head that attends most to the edges `k` steps back. That attention is never trained on.

# %%
log = planner.info["log"]
drawing.learning_curves(log) if log else None

# %% [markdown]
# ## Accuracy
#
# The model writes a path by taking its likeliest token each time. The path is right if it is any
# shortest one and the model stops by itself. The table gives percentages on held-out graphs, with a
# 95% interval from `low` to `high`. The controls are three rules that never look at the goal, never
# revisit a node, and are told when to stop.

# %% [markdown] tags=["report-25", "folded"]
# Long paths are rare in the strongly connected model's graphs, so the set with
# `even lengths` has equally many problems of each length from 1 to 10.

# %% tags=["report-26", "folded"]
counts = evaluation.stored_evaluation(planner, evaluation_size)
evaluation.accuracy(counts).astype(object).fillna("")

# %% tags=["report-27"]
by_length = evaluation.accuracy(counts, by=("set", "order", "length"))
described(
    drawing.accuracy_figure(by_length, ["scc", "scc, even lengths"]),
    "The strongly connected model: the percentage of whole paths that are right, against path "
    "length, beside three rules that ignore the goal. On the right, all lengths are equally "
    "common.",
)

# %% [markdown]
# Those counts are made once and stored beside the checkpoint. A stored number should not be taken
# on trust, so this run repeats the evaluation on a sample.

# %%
trained.repeat_evaluation(planner, counts, sample_size)

# %% [markdown]
# ## Failures
#
# To find failures we look among hard cases: the longest paths of a larger sample.


# %%
def longest_paths(problems, n):
    """The `n` problems whose goals are farthest from their starts."""
    return sorted(problems, key=lambda problem: len(problem.path), reverse=True)[:n]


hard = longest_paths(planner.sample("scc", 40 * sample_size), 3 * sample_size)
wrong = trained.wrong_answers(planner, hard)
print(f"{len(wrong)} wrong in {len(hard):,}")

# %% [markdown]
# Here are the first two, if there are so many. A `?` marks a token that is no step, or a failure to
# stop.

# %%
drawing.failures(wrong)

# %% [markdown]
# Next, [attention-viz](attention-viz.ipynb) looks inside both models.
