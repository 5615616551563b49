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
# With so few seeds, a count shows what can happen; it is no precise rate. The recipe was chosen on
# tree seed 0, and the strongly connected seed 3 for its attention; the others were not selected.

# %% tags=["parameters"]
trees = "trees"  # the model to set beside the sweep's, and whose training log to plot
table = "shipped"  # or the path of a sweep's results.csv
n = 1000  # graphs on which a model's search is located
out = "results"

# %%
from helpers import parameters

parameters.check(globals())

# %%
from pathlib import Path

import pandas as pd

import helpers
from helpers import files, plots, search

path = files.ROOT / "data" / "recurrence.csv" if table == "shipped" else Path(table)
runs = pd.read_csv(path).query("status == 'done'").convert_dtypes()  # failed runs leave gaps
files.check_version(path, runs["format_version"].max())
tree_runs = runs[runs["notebook"] == "train-trees"]
groups = {
    "trees, our recipe": tree_runs.query("grow and layers == 6"),
    "trees, no growth or sinusoids": tree_runs.query("not grow"),
    "strongly connected": runs[runs["notebook"] == "train-scc"],
}

# %% tags=["report-171"]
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
def overview(some, index, columns):
    some = some.sort_values(index).set_index(index)
    shown = some.reindex(columns=list(columns)).rename(columns=columns)
    for name, target in some.filter(regex="target$").dropna(axis=1, how="all").items():
        layer = name.removesuffix(" target")
        target = target.str.replace("edges out of start", "children").str.removeprefix("edge ")
        shown[layer] = (target + some[f"{layer} mass"].astype(float).map(" {:.2f}".format)).fillna(
            ""
        )
    return shown


scores = {f"accuracy {family} shuffled": f"{family} %" for family in ("deep", "twin")}
overview(tree_runs, ["grow", "layers", "seed"], {"reach": "reach"} | scores)

# %% [markdown] tags=["report-176"]
# The strongly connected models, by each layer's best head:

# %% tags=["report-177"]
overview(groups["strongly connected"], ["seed"], {"accuracy scc shuffled": "right %"})

# %% [markdown] tags=["report-178"]
# **What is learnt without growth or sinusoids.** Those tables and the claims look for an edge on
# its own three tokens, and for each step in the paper's layer. A model is free to do otherwise, so
# here we assume neither. These measures were designed after looking at those models, on other
# graphs. The trees are two bare chains with shuffled edges, so each edge of the path has a twin.
#
# - *On its own tokens* is the start's attention to the edge so many steps back from the goal.
# - *Wherever kept* first learns, on half the graphs, which positions stand for each place in the
#   edge list, and scores the other half. Chance is one edge's share, 0.07 in a list of 14. With
#   fewer than some hundreds of graphs it reads too low.
# - *Its twin* is the control. A search from the goal prefers the path's edge; a look ahead from the
#   start reads both alike.
# - *Carried* is the causal test. Swapping the sources of an edge and its twin flips the answer.
#   This is the share of that flip which the goal, colon and start tokens hold after a layer. It
#   uses the longest chains that the model gets 90% right. Grey cells are not tested: edges beyond
#   those, the edges out of the start, and the last layer, which holds the answer itself.

# %% tags=["report-179"]
if table == "shipped":
    found = files.read_record(files.ROOT / "data" / "search.json")["runs"]
else:  # a sweep keeps its weights beside its table
    weights = {run: path.parent / run / "model.safetensors" for run in tree_runs["run"]}
    found = {run: search.measure(helpers.load(p), n) for run, p in weights.items() if p.exists()}
    print(f"Found the weights of {len(found)} of the {len(weights)} tree runs.")
    if found:
        files.write_record(Path(out, "search.json"), runs=found)
planner = helpers.load(trees)
measured = tree_runs[tree_runs["run"].isin(found)].sort_values(["grow", "layers", "seed"])
tree_model = planner if planner.config.task == "trees" else helpers.load("trees")
drawn = [(tree_model.path.stem, search.measure(tree_model, n))] + [
    (f"no growth, seed {run.seed}", found[run.run])
    for run in measured.query("not grow").head(3).itertuples()
]
titles = {
    "own tokens": "on its own tokens",
    "path": "wherever kept",
    "other chain": "its twin, wherever kept",
    "carried": "carried",
}
fig, axes = plots.figure(len(drawn), 4, (12, 0.4 + 2 * len(drawn)), squeeze=False)
for row, (name, record) in zip(axes, drawn, strict=True):
    for ax, (key, title) in zip(row, titles.items(), strict=True):
        grid = pd.DataFrame(record[key]).reindex_like(pd.DataFrame(record["path"]))
        plots.heatmap(ax, grid, grid.columns + 1, name=title)
        ax.set_facecolor("#DDDDDD")
    row[0].set(ylabel=f"{plots.plain(name, 24)}\nlayer")
fig.supxlabel("steps back from the goal", fontsize=10)
margin = max(record["margin"] for _, record in drawn)
graphs = min(record["n"] for _, record in drawn)
print(f"{graphs:,} graphs a model: half are scored in the middle panels, and an eighth patched.")
print(f"Every 95% interval is within ±{margin:.2f}.")
fig.save(out, "search")

# %% [markdown] tags=["report-180"]
# The same for every tree run. `back k` is the edge k steps from the goal, if it gets 0.1 more
# attention than its twin. `ahead k` is the edge k steps from the start, if it and its twin both get
# over twice the chance share. `carried` lists the steps back that are at least half carried before
# the last layer. `kept at` is the token read most for the edge into the goal, averaged over its
# places in the list; "next" is next in the list, and the goal's token follows the last edge.


# %% tags=["report-181"]
def spell(steps):
    return ",".join(map(str, steps))


def in_words(record):
    layers = {}
    for layer, shares in enumerate(zip(record["path"], record["other chain"], strict=True)):
        pairs = list(zip(*shares, strict=True))
        moves = {
            "back": [k for k, (ours, twin) in enumerate(pairs, 1) if ours >= twin + 0.1],
            "ahead": [k for k, both in enumerate(pairs[::-1], 1) if min(both) > 1 / len(pairs)],
        }
        layers[f"layer {layer}"] = moves
    back = {k for moves in layers.values() for k in moves["back"]}
    last = record["carried"][-1] if record["carried"] else []
    carried = [k for k, share in enumerate(last, 1) if share >= 0.5]
    later, part, mass = record["kept"]
    edge = {0: "its own", 1: "the next edge's"}.get(later, "a later edge's")
    words = {"kept at": f"{edge} {part} {mass:.2f}" if 1 in back else "", "carried": spell(carried)}
    for layer, moves in layers.items():
        words[layer] = "; ".join(f"{way} {spell(ks)}" for way, ks in moves.items() if ks)
    first_steps = [words.get(f"layer {k}") for k in (1, 2)]
    return words, {
        "reads the edge into the goal, which is carried": 1 in back and 1 in carried,
        "the same for the edge before it too": {1, 2} <= back & {*carried},
        "takes just those steps in layers 1 and 2": first_steps == ["back 1", "back 2"],
        "reads the first mainly on its own tokens": 1 in back and later == 0,
    }


told = {run: in_words(found[run]) for run in measured["run"]}
labels = pd.MultiIndex.from_frame(measured[["grow", "layers", "seed"]])
pd.DataFrame([words for words, _ in told.values()], labels).fillna("")

# %% [markdown] tags=["report-182"]
# How often each part of the paper's search recurs, over seeds. Growth and sinusoids are dropped
# together, so this does not say which of them matters.

# %% tags=["report-183"]
counts = {}
for name, group in groups.items():
    facts = pd.DataFrame([told[run][1] for run in group["run"] if run in told])
    if len(facts):
        counts[name] = facts.sum().astype(str) + f" of {len(facts)}"
pd.DataFrame(counts)

# %% [markdown] tags=["report-185"]
# **When the heads form.** From the tree model's training log. Once layer k reads the edge k steps
# back, the model can decide a fork k + 1 edges from the goal. Both are measured on held-out graphs
# of the size then being trained on, and a layer's line begins when it is switched on.

# %% tags=["report-186"]
log = planner.info["log"]
attention, forks = plots.from_log(log, "attention"), plots.from_log(log, "forks")
fig, axes = plots.figure(2, 3, (11, 5), sharex=True, sharey=True)
for k, ax in enumerate(axes.flat):
    series = {
        f"layer {k}'s attention {k} back": attention.get(str(k), {}),
        f"forks right at distance {k + 1}": forks.get(str(k + 1), {}),
    }
    plots.curves(ax, series, xscale="log", xlabel="step" if k > 2 else "")
fig
