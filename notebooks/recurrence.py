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
#     papermill notebooks/recurrence.ipynb results/recurrence.ipynb \
#         -p table results/sweeps/recurrence/results.csv
#     cp results/search.json data/search.json
#
# Our recipe uses *growth*: the model starts with two layers and gains the others one at a time. Its
# position embeddings start as *sinusoids*. Some of the runs do without both.
#
# With so few seeds, a count shows what can happen; it is no precise rate. The recipe was chosen on
# tree seed 0, and the strongly connected seed 3 for its attention. The others were not selected.

# %% tags=["parameters"]
trees = "trees"  # the model to set beside the sweep's, and whose training log to plot
table = "shipped"  # or the path of a sweep's results.csv
n = 1000  # graphs on which a model's search is located
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from pathlib import Path

import pandas as pd
from IPython.display import display

import helpers
from helpers import drawing, files
from helpers.analysis import search
from helpers.analysis.verdicts import versions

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

# %% tags=["report-171"]
print(f"Claims on {runs['n'].min()} graphs a run, accuracy on {runs['evaluation_size'].min():,}.")
drawing.sweep_summary(runs).save(out, "recurrence")

# %% [markdown] tags=["report-172"]
# How often each claim holds, over seeds. The figure and the table say which version of the tests
# gave the verdicts. The stored sweep's are version 1, whose faults "The paper's claims, tested"
# lists, so do not compare them with that part's. A sweep that you run now uses version 2.


# %% tags=["report-173"]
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

# %% [markdown] tags=["report-174"]
# **Depth, and the recipe.** The table gives what the start node attends to most in each layer, and
# the share of attention that it gets. `reach` is how far off a goal can be with 90% right, when the
# model chooses between two bare chains that differ in nothing else. 16 nodes allow at most 7.
#
# The runs without growth or sinusoids had as many steps as the others. Runs of other depths differ
# in more than depth. With 3 or 4 layers, the last layer is the one that looks up a node's children.
# With 8 layers, growing takes 1,000 more steps.


# %% tags=["report-175"]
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

# %% [markdown] tags=["report-176"]
# The strongly connected models, by each layer's best head:

# %% tags=["report-177"]
overview(scc_runs, ["seed"], {"accuracy scc shuffled": "right %"})

# %% [markdown] tags=["report-178"]
# **What is learnt without growth or sinusoids.** Those tables and the claims make two assumptions:
# that an edge is kept on its own tokens, and that each step is taken in the paper's layer. A model
# is free to do otherwise, so here we assume neither. These measures were designed after looking at
# those models, on other graphs.
#
# The trees are two bare chains from the root, with shuffled edges. So each edge of the path has a
# *twin*: the edge at the same depth in the other chain.
#
# - *On its own tokens* is the start's attention to the edge so many steps back from the goal.
# - *Wherever kept* first learns, on half the graphs, which positions stand for each place in the
#   edge list. It then scores the other half. Chance is one edge's share, 0.07 in a list of 14. With
#   fewer than some hundreds of graphs it reads too low.
# - *Its twin* is the control. A search from the goal prefers the path's edge. A look ahead from the
#   start reads both alike.
# - *Carried* is the causal test. Swapping the sources of an edge and its twin flips the answer.
#   This is the share of that flip which the goal, colon and start tokens hold after a layer. It
#   uses the longest chains that the model gets 90% right. Grey cells are not tested: edges beyond
#   those, the edges out of the start, and the last layer, which holds the answer itself.

# %% [markdown]
# `search.measure` gives all four for one model. Those of the shipped sweep are stored. For a sweep
# of your own, they are measured now, from the weights beside its table.


# %%
def measure_sweep(folder, names, n):
    """The search of each run whose weights are at hand, by the run's name."""
    weights = {name: folder / name / "model.safetensors" for name in names}
    return {
        name: search.measure(helpers.load(path), n)
        for name, path in weights.items()
        if path.exists()
    }


if table == "shipped":
    searches = files.read_record(files.ROOT / "data" / "search.json")["runs"]
else:
    searches = measure_sweep(table_path.parent, tree_runs.sort_index()["run"], n)
    print(f"Found the weights of {len(searches)} of the {len(tree_runs)} tree runs.")
    if searches:
        files.write_record(Path(out, "search.json"), runs=searches)
measured_runs = tree_runs[tree_runs["run"].isin(searches)]

# %% [markdown]
# The figure sets the model named by `trees` beside three runs without growth. If `trees` names no
# tree model, the shipped one takes its place.

# %%
planner = helpers.load(trees or "trees")
tree_model = planner if planner.task.name == "trees" else helpers.load("trees")
without_growth = measured_runs.query("not grow").head(3)
compared = [
    (tree_model.path.stem, search.measure(tree_model, n)),
    *((f"no growth, seed {run.seed}", searches[run.run]) for run in without_growth.itertuples()),
]


# %%
def draw_searches(compared):
    """A row of heat maps for each name and its search."""
    titles = {
        "own tokens": "on its own tokens",
        "path": "wherever kept",
        "other chain": "its twin, wherever kept",
        "carried": "carried",
    }
    fig, axes = drawing.figure(len(compared), 4, (12, 0.4 + 2 * len(compared)), squeeze=False)
    for row, (name, record) in zip(axes, compared, strict=True):
        full_grid = pd.DataFrame(record["path"])
        for ax, (measure, title) in zip(row, titles.items(), strict=True):
            grid = pd.DataFrame(record[measure]).reindex_like(full_grid)
            image = drawing.heatmap(ax, grid, grid.columns + 1, name=title)
            ax.set_facecolor("#DDDDDD")  # it shows through the cells that are not tested
        row[0].set(ylabel=f"{drawing.plain(name, 24)}\nlayer")
    fig.supxlabel("steps back from the goal", fontsize=10)
    fig.colorbar(image, ax=axes, shrink=1 / len(compared), pad=0.01, label="share")
    return fig


# %% tags=["report-179"]
graphs = min(record["n"] for _, record in compared)
margin = max(record["margin"] for _, record in compared)
print(f"{graphs:,} graphs a model: half are scored in the middle panels, and an eighth patched.")
print(f"Every 95% interval is within ±{margin:.2f}.")
draw_searches(compared).save(out, "search")

# %% [markdown] tags=["report-180"]
# The same for every tree run, in words:
#
# - `back k` is the edge k steps from the goal, if it gets 0.1 more attention than its twin.
# - `ahead k` is the edge k steps from the start, if it and its twin both get over twice the chance
#   share.
# - `carried` lists the steps back that are at least half carried before the last layer.
# - `kept at` is the token read most for the edge into the goal, averaged over its places in the
#   list. "Next" means next in the list, and the goal's token follows the last edge.


# %%
def moves_by_layer(record):
    """For each layer, the steps `back` from the goal and `ahead` of the start that it reads."""
    moves = {}
    for layer, (path, twins) in enumerate(zip(record["path"], record["other chain"], strict=True)):
        from_goal = list(zip(path, twins, strict=True))
        from_start = from_goal[::-1]
        twice_chance = 1 / len(path)  # the list has twice as many edges as the path
        moves[layer] = {
            "back": [k for k, (edge, twin) in enumerate(from_goal, 1) if edge >= twin + 0.1],
            "ahead": [k for k, both in enumerate(from_start, 1) if min(both) > twice_chance],
        }
    return moves


def steps_read(record):
    """The steps back that any layer reads."""
    return {k for moves in moves_by_layer(record).values() for k in moves["back"]}


def steps_carried(record):
    before_last_layer = record["carried"][-1] if record["carried"] else []
    return {k for k, share in enumerate(before_last_layer, 1) if share >= 0.5}


# %% tags=["report-181"]
def spell(steps):
    return ",".join(map(str, sorted(steps)))


def in_words(record):
    edges_later, part, share = record["kept"]
    whose = {0: "its own", 1: "the next edge's"}.get(edges_later, "a later edge's")
    words = {
        "kept at": f"{whose} {part} {share:.2f}" if 1 in steps_read(record) else "",
        "carried": spell(steps_carried(record)),
    }
    for layer, moves in moves_by_layer(record).items():
        phrases = [f"{way} {spell(steps)}" for way, steps in moves.items() if steps]
        words[f"layer {layer}"] = "; ".join(phrases)
    return words


pd.DataFrame(
    [in_words(searches[name]) for name in measured_runs["run"]],
    index=pd.MultiIndex.from_frame(measured_runs[TREE_SETTINGS]),
).fillna("")

# %% [markdown] tags=["report-182"]
# How often each part of the paper's search recurs, over seeds. Growth and sinusoids are dropped
# together, so this does not say which of them matters.


# %% tags=["report-183"]
def parts_of_the_search(record):
    """Whether one model has each part."""
    read_and_carried = steps_read(record) & steps_carried(record)
    moves = moves_by_layer(record)
    one_step_a_layer = all(moves.get(k) == {"back": [k], "ahead": []} for k in (1, 2))
    edges_later, _, _ = record["kept"]
    return {
        "reads the edge into the goal, which is carried": 1 in read_and_carried,
        "the same for the edge before it too": {1, 2} <= read_and_carried,
        "takes just those steps in layers 1 and 2": one_step_a_layer,
        "reads the first mainly on its own tokens": 1 in steps_read(record) and edges_later == 0,
    }


def parts_by_group(groups, searches):
    counts = {}
    for name, group in groups.items():
        parts = [parts_of_the_search(searches[run]) for run in group["run"] if run in searches]
        if parts:
            counts[name] = pd.DataFrame(parts).sum().astype(str) + f" of {len(parts)}"
    return pd.DataFrame(counts)


parts_by_group(groups, searches)

# %% [markdown] tags=["report-185"]
# **When the heads form.** These curves come from the tree model's training log. A *fork* is a node
# at which the model has a choice of steps. Once layer k reads the edge k steps back, the model can
# decide a fork k + 1 edges from the goal. Both are measured on held-out graphs of the size then
# being trained on. A layer's line begins when it is switched on.


# %% tags=["report-186"]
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
    display(draw_heads_forming(planner.info["log"]))
else:
    print("This checkpoint has no training log, so there are no curves to draw.")
