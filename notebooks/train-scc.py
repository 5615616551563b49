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
# # Can it find the shortest path when there are cycles?
#
# A transformer reads a list of edges, a goal and a start, as in `0>3,3>5,5>0|5:0`. It writes a
# shortest path, here `>3>5,`. In a tree (see [train-trees](train-trees.ipynb)), only one route
# reaches the goal. Here there are many. The [glossary](../docs/glossary.md) defines the terms.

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
from helpers.running.findings import describe, described, finding
from helpers.running.train import default_path

# %% [markdown]
# In a **strongly connected** graph, the family `scc`, every node can reach every other. Any step
# leads to the goal in the end, so the cycle model has to compare routes. Each graph begins as a
# cycle, gains up to six detours through new nodes, and is filled up with random edges.

# %%
examples = helpers.sample("scc", 2, seed=seed or 0)
drawing.graph_row(examples, [f"path length {len(problem.path) - 1}" for problem in examples])

# %% [markdown]
# Try one. From 0, the goal 3 can be reached through 1 and 2, or more quickly through 4.

# %%
helpers.load("scc").solve("0>1,1>2,2>3,0>4,4>3,3>0|3:0")

# %% [markdown]
# ## Training
#
# As with trees, training begins with two layers and small graphs, and grows. Where routes tie, the
# target is spread over all the right steps, so the loss cannot reach zero.
#
# By default the next cell loads a trained model. Set `preset` in the parameters above to train
# one. If the run is interrupted, run the cell again to resume it.

# %%
if preset == "shipped":
    planner = helpers.load(checkpoint or "scc")
else:
    planner = helpers.train(
        "scc",
        preset,
        checkpoint=checkpoint or default_path("scc", preset, seed, out),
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
# The right-hand panel follows a search backward from the goal. For each layer `k`, it shows the
# head that attends most to the edges `k` steps back. That attention is never trained on.

# %%
log = planner.info.get("log")
drawing.learning_curves(log) if log else None

# %% [markdown]
# ## Accuracy
#
# The model writes a path by taking its likeliest token each time. The path is right if it is any
# shortest one and the model stops by itself. The controls are three rules that never look at the
# goal, never revisit a node, and are told when to stop. The counts are stored, as the tree
# model's are.

# %%
counts = evaluation.stored_evaluation(planner, evaluation_size)
by_length = evaluation.accuracy(counts, by=("set", "order", "length"))
described(
    drawing.accuracy_figure(by_length, ["scc", "scc, even lengths"]),
    "How often the cycle model writes a whole shortest path, by its length, beside three rules "
    "that ignore the goal. Long paths are rare, so the set with even lengths has equally many of "
    "each.",
)

# %% [markdown]
# The table sums over lengths. It gives percentages, with a 95% interval from `low` to `high`.

# %%
accuracy = evaluation.accuracy(counts)
accuracy.astype(object).fillna("")

# %% [markdown]
# A stored number should not be taken on trust, so this run repeats the evaluation on a sample. It
# stops here if the two differ by more than chance can explain.

# %%
evaluation.recheck(planner, counts, sample_size)

# %% [markdown]
# ## Failures
#
# The stored counts say where the model errs most. We solve those very problems again, and draw the
# first two failures. A `?` is a token that is no step, or a failure to stop.

# %%
worst, problems = evaluation.hardest(planner, counts)
wrong = evaluation.mistakes(planner, problems)
print(f"{worst['set']} graphs, listed {worst['order']}, with paths of {worst['length']} edges:")
print(f"{len(wrong)} wrong in {len(problems)} now, and {worst['n'] - worst['right']} as stored")
drawing.failures(wrong)

# %% [markdown]
# ## The answer

# %% tags=["report"]
shuffled = accuracy.loc["scc", "shuffled"]
finding(
    "The **cycle model** is a transformer trained on graphs with cycles. It writes a whole "
    f"shortest path on **{shuffled['model']:.4g}%** of {shuffled['n']:,.0f} new graphs of "
    f"{planner.config.nodes} nodes, in a stored test. (Training may have had the same graphs with "
    "other node names.) Rules that ignore the goal get at most "
    f"{shuffled[list(evaluation.RULES)].max():.1f}%."
)

# %% [markdown]
# Next, [attention-viz](attention-viz.ipynb) looks inside both models.
