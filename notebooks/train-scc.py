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
# A transformer reads a list of edges, a goal and a start, as in `0>3,3>5,5>0|5:0`, and writes a
# shortest path, here `>3>5,`. In a tree (see `train-trees`) only one route reaches the goal. In a
# strongly connected graph every step can, so the model has to compare routes. It gets four heads a
# layer instead of one. Where routes tie, training spreads the target over the right steps.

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

parameters.check(globals(), "scc")

# %%
import helpers
from helpers import evaluation, plots

# %% [markdown]
# ## The graphs
#
# Each is a cycle, then up to six *ears* (paths through new nodes, from and to old ones), then
# random edges up to the count. The start is green, the goal orange and a shortest path blue, as in
# the left half of Figure 1, which `train-trees` writes.

# %%
fig, axes = plots.figure(1, 2, (11, 4))
for ax, problem in zip(axes, helpers.sample("scc", 2, seed=seed or 0), strict=True):
    plots.graph(ax, problem, f"a path of {len(problem.path) - 1} edges")
fig

# %% [markdown]
# ## Training
#
# The model starts with two layers on small graphs and grows. The loss cannot reach zero, because of
# ties. The right-hand panel is only watched: it follows each layer's best head. An interrupted run
# resumes when this cell is run again.

# %%
if preset == "shipped":
    planner = helpers.load(checkpoint or "scc")
    print("Loaded a trained model. To train one, with a seed of your own, set `preset`.")
else:
    suffix = "" if seed is None else f"-seed{seed}"
    planner = helpers.train(
        "scc",
        preset,
        checkpoint=checkpoint or f"{out}/checkpoints/scc-{preset}{suffix}.safetensors",
        snapshot_every=snapshot_every,
        overwrite=overwrite,
        device=device,
        **parameters.settings(globals()),
    )
last = planner.info["log"][-1]
print(f"{planner}: {last['step']:,} steps, {last['queries']:,} queries")
print(planner.info["machine"])
plots.learning_curves(planner.info["log"])

# %% [markdown]
# ## Accuracy
#
# A path is right when the model generates it greedily, stops by itself, and it is any shortest
# path. Percentages have 95% intervals. The three rules never look at the goal, never revisit a
# node, and are told when to stop.

# %% [markdown] tags=["report-25"]
# The strongly connected model. Long paths are rare there, so the set with `even lengths` has as
# many problems of each length from 1 to 10.

# %% tags=["report-26"]
counts = evaluation.stored_evaluation(planner, evaluation_size)
table = evaluation.accuracy(counts)
table.astype(object).fillna("")

# %% tags=["report-27"]
by_length = evaluation.accuracy(counts, ("set", "order", "length"))
fig, axes = plots.figure(1, 2, (11, 3))
for ax, name in zip(axes, ("scc", "scc, even lengths"), strict=True):
    plots.accuracy_by_length(ax, by_length.query("set == @name").droplevel("set"), name)
fig

# %% [markdown]
# A stored figure should not be taken on trust, so this run repeats the evaluation on a sample.

# %%
repeated = evaluation.accuracy(evaluation.evaluate(planner, sample_size))
repeated[["model", "low", "high", "n"]].assign(stored=table["model"])

# %% [markdown]
# ## Failures
#
# The first two among the longest paths of a larger sample. The model's wrong steps are dashed red.

# %%
problems = sorted(planner.sample("scc", 40 * sample_size), key=lambda p: -len(p.path))
problems = problems[: 3 * sample_size]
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
