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

# %% [markdown] tags=["report-10"]
# ## The task
#
# A small transformer reads the edges of a graph, a goal and a start, and writes the shortest path:
#
#     0>3,3>5,0>2|5:0   is answered with   >3>5,
#
# At a **fork**, a node with several children, the right step depends on a goal that may be many
# edges away, and the model has one forward pass to find it. That is the planning that we study.
# Node labels are drawn afresh for every graph, so nothing can be memorised. One model, of six
# layers with one head each, learns trees. Another, with four heads a layer, learns strongly
# connected graphs, in which every node can reach every other.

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
from helpers import parameters

parameters.check(globals(), "trees")

# %%
import helpers
from helpers import evaluation, files, plots
from helpers.problems import parse

# %% tags=["report-11"]
fig, axes = plots.figure(1, 2, (11, 4))
plots.graph(axes[0], helpers.sample("scc", 1, lengths=[5])[0], "a strongly connected graph")
plots.graph(axes[1], parse(files.example("tree")), "a tree (reconstruction of the paper's)")
fig.save(out, "figure-1")

# %% [markdown] tags=["report-12"]
# **Figure 1.** The two kinds of graph. The start is green, the goal orange and the shortest path
# blue. The tree is our running example: a reconstruction that holds every edge that the paper's
# text names.

# %% [markdown]
# ## Three families of tree
#
# Most `uniform` trees are bushy, with short paths. `deep` trees have long paths and a decoy branch.
# In `twin` trees the decoy is as long as the path, so a branch's shape tells nothing.

# %%
fig, axes = plots.figure(1, 3, (12, 3))
for ax, name in zip(axes, ("uniform", "deep", "twin"), strict=True):
    plots.graph(ax, helpers.sample(name, 1, seed=seed or 0)[0], name)
fig

# %% [markdown]
# ## Training
#
# The only loss is next-token prediction on the path. The model starts with two layers on small
# graphs and grows; the dips in the curves are where the graphs get larger. The right-hand panel is
# only watched, never trained on: it shows each layer learning to look one edge further back from
# the goal. An interrupted run resumes when this cell is run again.

# %%
if preset == "shipped":
    planner = helpers.load(checkpoint or "trees")
    print("Loaded a trained model. To train one, with a seed of your own, set `preset`.")
else:
    suffix = "" if seed is None else f"-seed{seed}"
    planner = helpers.train(
        "trees",
        preset,
        checkpoint=checkpoint or f"{out}/checkpoints/trees-{preset}{suffix}.safetensors",
        snapshot_every=snapshot_every,
        overwrite=overwrite,
        device=device,
        **parameters.settings(globals()),
    )
last = planner.info["log"][-1]
print(f"{planner}: {last['step']:,} steps, {last['queries']:,} queries")
print(planner.info["machine"])
plots.learning_curves(planner.info["log"])

# %% [markdown] tags=["report-20"]
# ## Accuracy
#
# A path is right when the model generates it greedily, stops by itself, and it is a shortest path.
# The graphs are never trained on. Edges are listed `shuffled`, `forward` (A>B before B>C) or
# `backward`. The tables give percentages with 95% intervals, beside three rules that never look at
# the goal and are told when to stop. First, the tree model:

# %% tags=["report-21"]
counts = evaluation.stored_evaluation(planner, evaluation_size)
table = evaluation.accuracy(counts)
table.astype(object).fillna("")

# %% tags=["report-22"]
by_length = evaluation.accuracy(counts, ("set", "order", "length"))
fig, axes = plots.figure(1, 3, (11, 3), sharey=True)
for ax, name in zip(axes, ("uniform", "deep", "twin"), strict=True):
    plots.accuracy_by_length(ax, by_length.query("set == @name").droplevel("set"), name)
    ax.get_legend().remove()
fig.legend(*ax.get_legend_handles_labels(), loc="outside right center", fontsize=8, frameon=False)
fig

# %% [markdown]
# A stored figure should not be taken on trust, so this run repeats the evaluation on a sample.

# %%
repeated = evaluation.accuracy(evaluation.evaluate(planner, sample_size))
repeated[["model", "low", "high", "n"]].assign(stored=table["model"])

# %% [markdown]
# ## Failures
#
# The first two in a sample of hard cases: `deep` trees with a far goal, listed backward. The
# model's wrong steps are dashed red.

# %%
far = range(planner.config.nodes // 2, planner.config.nodes * 11 // 16 + 1)
problems = planner.sample("deep", 8 * sample_size, order="backward", lengths=far)
wrong = [
    (p, path)
    for p, path in zip(problems, planner.solve(problems), strict=True)
    if not p.is_shortest(path)
]
fig, axes = plots.figure(1, 2, (11, 3.6))
for ax in axes:
    ax.set_axis_off()
for ax, (problem, path) in zip(axes, wrong, strict=False):
    plots.graph(ax, problem, f"the model says {path}", path=path)
print(f"{len(wrong)} wrong in {len(problems):,}")
fig if wrong else None
