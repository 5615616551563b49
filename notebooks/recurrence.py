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

# %% [markdown] tags=["report-170", "folded"]
# ## Does it recur?
#
# **Other seeds, depths and recipes.** One model's circuit may be an accident of any of these. This
# part loads a stored sweep of `quick` models, each tested by the `claims` notebook. To remake it:
#
#     make sweep GRID=data/sweeps/recurrence.yaml
#     cp results/sweeps/recurrence/results.csv data/recurrence.csv
#
# Our recipe uses *growth*: the model starts with two layers and gains the others one at a time. Its
# position embeddings start as *sinusoids*. Some of the runs do without both.
#
# With so few seeds, a count shows what can happen; it is no precise rate. The recipe was chosen on
# tree seed 0, and the strongly connected seed 3 for its attention. The others were not selected.

# %% tags=["parameters"]
trees = "trees"  # the model to set beside the sweep's, and whose training log to plot
table = "shipped"  # or the path of a sweep's results.csv
n = 1000  # pairs on which a model's search is located
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import textwrap
from pathlib import Path

import pandas as pd
from IPython.display import display

import helpers
from helpers import drawing, files
from helpers.analysis import chains
from helpers.analysis.verdicts import versions
from helpers.running.findings import described, finding

# %% [markdown]
# The sweep's table has a row for each run. The [glossary](../docs/glossary.md) explains the
# families of graphs, such as `deep` and `twin`, that its columns name.


# %%
def finished_runs(path):
    runs = pd.read_csv(path).query("status == 'done'")
    runs = runs.convert_dtypes()  # the gaps of failed runs had turned whole numbers into floats
    files.check_version(path, runs["format_version"].max())
    return runs


table_path = files.ROOT / "data" / "recurrence.csv" if table == "shipped" else Path(table)
runs = finished_runs(table_path)

# %%
TREE_SETTINGS = ["grow", "layers", "seed"]
tree_runs = runs.query("notebook == 'train-trees'").sort_values(TREE_SETTINGS)
scc_runs = runs.query("notebook == 'train-scc'").sort_values("seed")
groups = {
    "trees, our recipe": tree_runs.query("grow and layers == 6"),
    "trees, no growth or sinusoids": tree_runs.query("not grow"),
    "strongly connected": scc_runs,
}

# %% tags=["report-171", "folded"]
print(f"Claims on {runs['n'].min()} graphs a run, accuracy on {runs['evaluation_size'].min():,}.")
described(
    drawing.sweep_summary(runs).save(out, "recurrence"),
    "A row for each trained model of the sweep. The left panel marks its accuracy on each family "
    "of graphs, and the right its verdict on each claim.",
)

# %% [markdown] tags=["report-172", "folded"]
# How often each claim holds, over seeds. The figure and the table say which version of the tests
# gave the verdicts. The stored sweep's are version 1, whose faults "The paper's claims, tested"
# lists, so do not compare them with that part's. A sweep that you run now uses version 2.


# %% tags=["report-173", "folded"]
def tally(verdicts):
    """One claim's verdicts in words, such as "3 supported, 1 partly"."""
    counts = verdicts[verdicts != "not applicable"].value_counts().sort_index(ascending=False)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def verdicts_by_group(groups):
    return pd.DataFrame(
        {
            f"{name} (tests' version {version})": judged.filter(regex=r"^C\d").apply(tally)
            for name, group in groups.items()
            for version, judged in group.groupby(versions(group))
        }
    )


verdicts_by_group(groups)

# %% [markdown] tags=["report-174", "folded"]
# **Depth, and the recipe.** The table gives what the start node attends to most in each layer, and
# the share of attention that it gets. `reach` is how far off a goal can be with 90% right, when the
# model chooses between two bare chains that differ in nothing else. 16 nodes allow at most 7.
#
# The runs without growth or sinusoids had as many steps as the others. Runs of other depths differ
# in more than depth. With 3 or 4 layers, the last layer is the one that looks up a node's children.
# With 8 layers, growing takes 1,000 more steps.


# %% tags=["report-175", "folded"]
def main_targets(runs):
    """A column for each layer, with entries such as "2 back 0.98"."""
    columns = {}
    for name, target in runs.filter(regex="target$").dropna(axis=1, how="all").items():
        layer = name.removesuffix(" target")
        short_name = target.str.replace("edges out of start", "children").str.removeprefix("edge ")
        share = runs[f"{layer} mass"].astype(float).map(" {:.2f}".format)
        columns[layer] = (short_name + share).fillna("")
    return columns


def overview(runs, settings, scores):
    """A row for each run. `scores` maps columns of the sweep's table to their headings here."""
    runs = runs.set_index(settings)
    shown = runs.reindex(columns=list(scores)).rename(columns=scores)
    return shown.assign(**main_targets(runs))


overview(
    tree_runs,
    TREE_SETTINGS,
    {"reach": "reach", "accuracy deep shuffled": "deep %", "accuracy twin shuffled": "twin %"},
)

# %% [markdown] tags=["report-176", "folded"]
# The strongly connected models, by each layer's best head:

# %% tags=["report-177", "folded"]
overview(scc_runs, ["seed"], {"accuracy scc shuffled": "right %"})

# %% [markdown] tags=["report-178", "folded"]
# **What is learnt without growth or sinusoids.** Those tables and the claims make two assumptions:
# that an edge is kept on its own tokens, and that each step is taken in the paper's layer. The
# circuit finder assumes neither. We run it as "Finding circuits" does, with the goal changed, on
# the longest pairs of bare chains that each model solves.
#
# The stored sweep's weights are not kept. So its place is taken here by other runs without growth,
# whose results are stored in `data/no-growth.json`; the `circuits` notebook remakes them. For a
# sweep of your own, every tree model whose weights lie beside the table is measured now.


# %%
def measure_sweep(folder, names, n):
    """The circuit of each run whose weights are at hand, by the run's name."""
    weights = {name: folder / name / "model.safetensors" for name in names}
    return {
        name: chains.measure(helpers.load(path), n)
        for name, path in weights.items()
        if path.exists()
    }


if table == "shipped":
    stored = files.read_record(files.ROOT / "data" / "no-growth.json")["runs"]
    records = {f"no growth, {name}": record for name, record in stored.items()}
else:
    records = measure_sweep(table_path.parent, tree_runs["run"], n)
    print(f"Found the weights of {len(records)} of the {len(tree_runs)} tree runs.")
    if records:
        files.write_record(Path(out, "sweep-circuits.json"), runs=records)

# %% [markdown]
# The model named by `trees` is set beside them. If `trees` names no tree model, the shipped one
# takes its place.

# %%
planner = helpers.load(trees or "trees")
tree_model = planner if planner.task.name == "trees" else helpers.load("trees")
tree_name = tree_model.path.stem if tree_model.path else trees  # a hand-built model has no file
compared = {tree_name: chains.measure(tree_model, n), **records}
searching = {name: record for name, record in compared.items() if record["messages"]}


# %%
def draw_searches(records):
    """A heat map for each model: the scores of the messages that read each edge, by layer."""
    grids = {name: chains.edge_scores(record) for name, record in records.items()}
    limit = max(0.01, *(grid.abs().max(axis=None) for grid in grids.values()))
    columns = min(2, len(grids))
    rows = -(-len(grids) // columns)
    fig, axes = drawing.figure(rows, columns, (5.5 * columns, 2.7 * rows), squeeze=False)
    for ax, (name, grid) in zip(axes.flat, grids.items(), strict=False):
        steps = ["out", *range(1, grid.shape[1])]
        title = textwrap.fill(f"{name}, chains of {records[name]['length']}", 50)
        image = drawing.heatmap(ax, grid, steps, name=title, signed=True, limit=limit)
        ax.set(xlabel="edge read: out of the fork, or steps back from the goal", ylabel="layer")
    for ax in axes.flat[len(grids) :]:
        ax.set_axis_off()
    fig.colorbar(image, ax=axes, shrink=1 / rows, pad=0.01, label="score")
    return fig


# %% tags=["report-179"]
if searching:
    description = (
        "A heat map for each model, with a row for each layer and a column for each edge of the "
        "path. A strong cell means that the answer depends on that layer's reading of that edge. "
        "The paper's search is a diagonal from layer 1."
    )
    display(described(draw_searches(searching).save(out, "search"), description))
else:
    print("None of these models solves any chains, so there is no search to draw.")

# %% [markdown]
# The same in words, with each circuit's checks. The [circuits notebook](circuits.ipynb) explains
# the rows.

# %%
chains.summary(compared)

# %% [markdown] tags=["report-182", "folded"]
# Which parts of the paper's search each model has. An edge counts as read if a layer's messages
# from it score 0.02 or more. Growth and sinusoids are dropped together, so this does not say which
# of them matters.


# %% tags=["report-183"]
def parts_of_the_search(record):
    """Whether one model has each part."""
    steps = chains.steps_back(record)
    read = {k for in_layer in steps.values() for k in in_layer}
    return {
        "reads the edge into the goal": 1 in read,
        "reads the edge before it too": {1, 2} <= read,
        "takes just those steps in layers 1 and 2": (steps.get(1), steps.get(2)) == ([1], [2]),
        "finds edges mainly on their own tokens": bool(read) and chains.share_shifted(record) < 0.5,
    }


parts = pd.DataFrame({name: parts_of_the_search(record) for name, record in compared.items()})
parts.map(lambda present: "yes" if present else "no")

# %% tags=["report-183"]
if records:
    counts = parts[list(records)].sum(axis=1)
    which = "trained without our recipe's layer-by-layer growth" if table == "shipped" else "swept"
    said = (
        f"Of {len(records)} tree models {which}, {counts['reads the edge into the goal']} read the "
        f"edge into the goal, and {counts['takes just those steps in layers 1 and 2']} take the "
        "paper's two steps back in the paper's layers."
    )
    display(finding(said, "differs"))

# %% [markdown] tags=["report-185", "folded"]
# **When the heads form.** These curves come from the tree model's training log. A *fork* is a node
# at which the model has a choice of steps. Once layer k reads the edge k steps back, the model can
# decide a fork k + 1 edges from the goal. Both are measured on held-out graphs of the size then
# being trained on. A layer's line begins when it is switched on.


# %% tags=["report-186", "folded"]
def draw_heads_forming(log):
    attention, forks = drawing.from_log(log, "attention"), drawing.from_log(log, "forks")
    fig, axes = drawing.figure(2, 3, (11, 5), sharex=True, sharey=True)
    for k, ax in enumerate(axes.flat):
        series = {
            f"layer {k}'s attention {k} back": attention.get(str(k), {}),
            f"forks right at distance {k + 1}": forks.get(str(k + 1), {}),
        }
        drawing.curves(ax, series, xscale="log", xlabel="step", ylabel="share")
        ax.label_outer()
    return fig


if planner.info["log"]:
    description = (
        "A panel for each layer k, over the steps of training: its attention to the edge k steps "
        "back, and the share of right choices at forks k + 1 edges from the goal."
    )
    display(described(draw_heads_forming(planner.info["log"]), description))
else:
    print("This checkpoint has no training log, so there are no curves to draw.")
