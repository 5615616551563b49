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
# # Can one model learn every kind of graph?
#
# The **graphs model** reads prompts as the tree model does (see [train-trees](train-trees.ipynb)),
# and takes any directed graph of up to 41 nodes and 56 edges. The
# [glossary](../docs/glossary.md#the-families) defines the families of graph.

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
evaluation_size = 1000  # problems a set in the evaluation stored with the checkpoint
sample_size = 100  # problems a set on which this run repeats it
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals(), "graphs")

# %%
from helpers import drawing
from helpers.analysis import evaluation
from helpers.running.findings import finding
from helpers.running.load_or_train import describe, load_or_train

# %% [markdown]
# ## Training
#
# The graphs start small, and grow by an edge whenever most first steps are right. The weights are
# **tied** across node labels, so that the model need not learn that a node's name does not matter.
# [Training](../docs/training.md#the-graphs-task) has the recipe.
#
# By default the next cell loads a trained model. Set `preset` in the parameters above, and it calls
# `helpers.train` instead. If the run is interrupted, run the cell again to resume it.

# %%
planner = load_or_train("graphs", globals())
print(describe(planner))

# %%
log = planner.info.get("log")
drawing.learning_curves(log) if log else None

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
# A stored number should not be taken on trust, so this run repeats the evaluation on a sample.

# %%
evaluation.recheck(planner, counts, sample_size)

# %% [markdown]
# ## The answer

# %%
shuffled = accuracy.xs("shuffled", level="order").loc[list(planner.task.families)]
finding(
    f"The graphs model writes the whole path on {shuffled['model'].min():.1f}% to "
    f"{shuffled['model'].max():.1f}% of graphs, depending on their family, in a stored evaluation "
    f"on {shuffled['n'].min():,} of each. It does worst on `{shuffled['model'].idxmin()}`."
)

# %% [markdown]
# Next, [depth](depth.ipynb) asks how far ahead it searches, and how.
