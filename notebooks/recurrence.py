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

# %% [markdown] tags=["report-170"]
# ## Does it recur?
#
# One model's circuit may be an accident of its seed, its depth or its recipe. This part loads a
# stored sweep of `quick` models, each tested by the `claims` notebook. To remake it:
#
#     make sweep GRID=data/sweeps/recurrence.yaml
#     cp results/sweeps/recurrence/results.csv data/recurrence.csv
#
# With so few seeds, a count shows what can happen; it is no precise rate. The recipe was chosen on
# tree seed 0, and the strongly connected seed 3 for its attention; the others were not selected.

# %% tags=["parameters"]
trees = "trees"  # whose training log to plot
table = "shipped"  # or the path of a sweep's results.csv
out = "results"

# %%
from helpers import parameters

parameters.check(globals())

# %%
from pathlib import Path

import pandas as pd

import helpers
from helpers import files, grids, plots

path = files.ROOT / "data" / "recurrence.csv" if table == "shipped" else Path(table)
runs = pd.read_csv(path).query("status == 'done'")
files.check_version(path, runs["format_version"].max())
tree_runs = runs[runs["notebook"] == "train-trees"]
groups = {
    "trees, our recipe": tree_runs.query("grow and layers == 6"),
    "trees, no growth or sinusoids": tree_runs.query("not grow"),
    "strongly connected": runs[runs["notebook"] == "train-scc"],
}

# %% tags=["report-171"]
if table == "shipped":
    planned = grids.read(files.ROOT / "data" / "sweeps" / "recurrence.yaml")
    print(f"The table holds {len(runs)} of the grid's {len(planned)} runs.")
print(f"Claims on {runs['n'].min()} graphs a run, accuracy on {runs['evaluation_size'].min():,}.")
plots.sweep_summary(runs).save(out, "recurrence")

# %% [markdown] tags=["report-172"]
# How often each claim holds, over seeds:


# %% tags=["report-173"]
def tally(verdicts):
    counts = verdicts[verdicts != "not applicable"].value_counts()
    return ", ".join(
        f"{count} {verdict}" for verdict, count in sorted(counts.items(), reverse=True)
    )


pd.DataFrame({name: group.filter(regex=r"^C\d").apply(tally) for name, group in groups.items()})

# %% [markdown] tags=["report-174"]
# **Depth, and the recipe.** Each layer's main target from the start node, with its share of
# attention. `reach` is how far off a goal can be with 90% right, between two bare chains that
# differ in nothing else; 16 nodes allow at most 7. The runs without growth or sinusoids had as many
# steps as the others.
# Depth is not all that differs: with 3 or 4 layers the look-up of children is the last layer, and 8
# layers take 1,000 more steps to grow.

# %% tags=["report-175"]
ordered = tree_runs.sort_values(["grow", "layers", "seed"], ascending=[False, True, True])
learnt = ordered.set_index(["grow", "layers", "seed"])
summary = learnt[["reach", "accuracy deep shuffled", "accuracy twin shuffled"]].astype(
    {"reach": int}
)
summary.columns = ["reach", "deep %", "twin %"]
for k in range(ordered["layers"].max()):
    target = (
        learnt[f"layer {k} target"]
        .str.replace("edges out of start", "children")
        .str.removeprefix("edge ")
    )
    summary[f"layer {k}"] = (target + learnt[f"layer {k} mass"].map(" {:.2f}".format)).fillna("")
summary

# %% [markdown] tags=["report-180"]
# **When the heads form.** From the tree model's training log. Once layer k reads the edge k steps
# back, the model can decide a fork k + 1 edges from the goal. Both are measured on held-out graphs
# of the size then being trained on, and a layer's line begins when it is switched on.

# %% tags=["report-181"]
log = helpers.load(trees).info["log"]
attention, forks = plots.from_log(log, "attention"), plots.from_log(log, "forks")
fig, axes = plots.figure(2, 3, (11, 5), sharex=True, sharey=True)
for k, ax in enumerate(axes.flat):
    series = {
        f"layer {k}'s attention {k} back": attention.get(str(k), {}),
        f"forks right at distance {k + 1}": forks.get(str(k + 1), {}),
    }
    plots.curves(ax, series, xscale="log", xlabel="step" if k > 2 else "")
fig
