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
# # Does the same search appear in other training runs?
#
# One model's circuit may be an accident of its seed, its depth or its recipe. Here we compare many
# `quick` models. The [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
trees = "trees"  # the model to set beside the sweep's, and whose training log to plot
table = "shipped"  # or the path of a sweep's results.csv
n = 1000  # pairs on which a model's search is located
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import re
import textwrap
from pathlib import Path

import pandas as pd
from IPython.display import Markdown, display

import helpers
from helpers import drawing, files
from helpers.analysis.measurements import TARGETS
from helpers.drawing.summaries import claims_versions
from helpers.running.findings import described, finding
from helpers.studies.circuits import chain_circuits

# %% [markdown] tags=["report"]
# Our recipe uses **growth**: the model starts with two layers and gains the others one at a time.
# Its position embeddings start as **sinusoids**. Some runs do without both, and some have other
# depths. All are short `quick` runs, where the shipped models are `full` ones. Together they take
# hours to train, so this section reads a stored table of them. To remake it:
#
#     make sweep GRID=data/sweeps/recurrence.yaml
#     cp results/sweeps/recurrence/results.csv data/recurrence.csv
#
# With so few seeds, a count shows what can happen, and is no precise rate. The recipe was chosen on
# tree seed 0, and the cycle model's seed 3 for its attention. The others were not selected.

# %%
WORDS = {
    r"_(seed|n|evaluation_size)=[^_]*|_quick": "",
    "^trees": "tree model",
    "^scc": "cycle model",
    "grow=False": "no growth",
    "sinusoids=False": "no sinusoids",
    r"layers=(\d+)": r"\1 layers",
    "(?<!learning)_": ", ",
}


def recipe_of(folder):
    """What a run shares with its other seeds, in words."""
    for pattern, words in WORDS.items():
        folder = re.sub(pattern, words, folder)
    return folder


recipe_of("trees_quick_layers=3_seed=0_n=250")


# %%
def finished_runs(path):
    """A row for each finished run of a tree model or a cycle model."""
    runs = pd.read_csv(path).query("status == 'done' and notebook in ['train-trees', 'train-scc']")
    if runs.empty:
        raise ValueError(f"{path} has no finished run of train-trees or train-scc.")
    files.check_version(path, runs["format_version"].max())
    runs = runs.convert_dtypes()  # the gaps of failed runs had turned whole numbers into floats
    return runs.assign(recipe=runs["run"].map(recipe_of))


table_path = files.ROOT / "data" / "recurrence.csv" if table == "shipped" else Path(table)
runs = finished_runs(table_path)

# %% [markdown]
# ## Where each run looks
#
# The table holds what the start node attends to most in each layer. In the paper's search that is
# the goal in layer 0, the edge into the goal (1 back) in layer 1, and the edge 2 back in layer 2.


# %% tags=["report"]
def draw_targets(runs):
    """A row for each run. A cell names the layer's main target, and is shaded by its attention."""
    targets = runs.filter(regex="target$").dropna(axis=1, how="all")
    shares = runs[targets.columns.str.replace("target", "mass")].astype(float)
    names = [f"{run.recipe}, seed {run.seed}" for run in runs.itertuples()]
    fig, ax = drawing.figure(size=(10, 1 + 0.28 * len(runs)))
    image = drawing.heatmap(ax, shares, range(shares.shape[1]), names, numbers=False)
    for row, cells in enumerate(targets.to_numpy()):
        for layer, target in enumerate(cells[pd.notna(cells)]):
            text = target.replace("edges out of start", "children").removeprefix("edge ")
            ink = "white" if shares.iloc[row, layer] > 0.6 else "black"
            ax.text(layer, row, text, ha="center", va="center", size=8, color=ink)
    ax.set(xlabel="layer")
    fig.colorbar(image, pad=0.01, label="attention")
    return fig


described(
    draw_targets(runs).save(out, "recurrence"),
    "What the start node attends to most, in each layer of each run. 1 back is the edge into the "
    "goal, 2 back the edge before it, and children the edges out of the start. The paper's search "
    "reads: goal, 1 back, 2 back.",
)

# %%
first_targets = runs.reindex(columns=[f"layer {layer} target" for layer in range(3)]).astype(str)
runs["as in the paper"] = (first_targets == TARGETS[:3]).all(axis=1)

# %% [markdown]
# ## How well each run does
#
# Accuracy is the percentage of whole paths that are right, with shuffled edges. `reach` is the
# longest lookahead up to which the model is 90% right between two bare chains; 16 nodes allow 7.
#
# The runs without growth had as many steps as the others. Runs of other depths differ in more than
# depth. With 3 or 4 layers, the last layer is the one that looks up a node's children. With 8
# layers, growing takes 1,000 more steps.


# %%
def span(values):
    """From the lowest to the highest over seeds."""
    return " to ".join(f"{value:g}" for value in sorted({*values.dropna().agg(["min", "max"])}))


def scores_by_recipe(runs):
    scores = runs.filter(regex=r"^accuracy \w+ shuffled$|^reach$").groupby(
        runs["recipe"], sort=False
    )
    spans = scores.agg(lambda values: span(values) if values.notna().any() else "")
    return spans.rename(columns=lambda name: re.sub(r"accuracy (\w+) shuffled", r"\1 %", name))


print(f"Accuracy is on {runs['evaluation_size'].min():,} graphs or more.")
scores_by_recipe(runs.astype(object))

# %% [markdown]
# ## Which claims hold
#
# A sweep runs [claims](claims.ipynb) on each model. Verdicts from different versions of its tests
# do not compare. So we leave out runs whose `claims_version` is 1, and from those of version 2,
# the three verdicts that version 3 changed.


# %% tags=["report"]
def tally(verdicts):
    """One claim's verdicts in words, such as "3 supported, 1 partly"."""
    counts = verdicts.value_counts().drop("not applicable", errors="ignore")
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def verdicts_by_recipe(judged):
    """A row for each claim: whether the models of each recipe show it, and whether they use it."""
    claims = judged.filter(regex=r"^C\d").columns
    columns = {
        f"{recipe}: {question}": {claim: tally(group[prefix + claim]) for claim in claims}
        for recipe, group in judged.groupby("recipe", sort=False)
        for question, prefix in [("shows it", ""), ("uses it", "causal ")]
    }
    tallies = pd.DataFrame(columns)
    return tallies[(tallies != "").any(axis=1)]


CHANGED_IN_VERSION_3 = ["C5b", "causal C5b", "causal C6b"]
judged = runs[claims_versions(runs) >= 2].astype(object)
judged.loc[claims_versions(judged) == 2, judged.columns.intersection(CHANGED_IN_VERSION_3)] = None
if len(judged):
    text = (
        f"The paper's claims were tested on {len(judged)} of the {len(runs)} runs, "
        f"with {judged['n'].min()} graphs each. A cell counts the runs that got each verdict. "
        "Verdicts from a test that has since changed are left out."
    )
    display(Markdown(text), verdicts_by_recipe(judged))
else:
    display(Markdown("That shows where the runs look, and not whether they use what they see."))

# %% [markdown] tags=["report"]
# ## Without growth

# %% [markdown]
# Attention and the claims' tests both assume that an edge is kept on its own tokens. The circuit
# finder does not, so it can see a search that they miss. We run it with the goal changed, on the
# longest pair of bare chains that each model solves. The sweep's weights are not kept, so by
# default these are stored results of three more runs without growth or sinusoids. To remake them:
#
#     for S in 0 1 2; do
#         python -c "import helpers; helpers.train('trees', 'quick', seed=$S, grow=False, \
#             sinusoids=False, checkpoint='results/no-growth/seed$S.safetensors')"
#     done
#     papermill notebooks/circuits.ipynb results/circuits.ipynb -p no_growth results/no-growth
#     cp results/no-growth.json data/no-growth.json

# %% [markdown]
# For a sweep of your own, every tree model whose weights lie beside the table is measured now.


# %%
def measure_sweep(folder, names, n):
    """The circuit of each run whose weights are at hand, by the run's name."""
    weights = {name: folder / name / "model.safetensors" for name in names}
    return {
        name: chain_circuits.measure(helpers.load(path), n)
        for name, path in weights.items()
        if path.exists()
    }


if table == "shipped":
    stored = files.read_record(files.ROOT / "data" / "no-growth.json")["runs"]
    records = {f"no growth, {name}": record for name, record in stored.items()}
else:
    tree_runs = runs.query("notebook == 'train-trees'")["run"]
    records = measure_sweep(table_path.parent, tree_runs, n)
    print(f"Found the weights of {len(records)} of the {len(tree_runs)} tree runs.")
    if records:
        files.write_record(Path(out, "sweep-circuits.json"), runs=records)

# %% [markdown]
# The model named by `trees` is set beside them. If `trees` names no tree model, the shipped one
# takes its place.

# %%
planner = helpers.load(trees or "trees")
tree_model = planner if planner.task.name == "trees" else helpers.load("trees")
compared = {"the tree model": chain_circuits.measure(tree_model, n), **records}


# %% tags=["report"]
def draw_searches(records):
    """A heat map for each model: the scores of the connections that read each edge, by layer."""
    grids = {name: chain_circuits.edge_scores(record) for name, record in records.items()}
    limit = max(0.01, *(grid.abs().max(axis=None) for grid in grids.values()))
    columns = min(2, len(grids))
    rows = -(-len(grids) // columns)
    fig, axes = drawing.figure(rows, columns, (5.5 * columns, 2.7 * rows), squeeze=False)
    for ax, (name, grid) in zip(axes.flat, grids.items(), strict=False):
        steps = ["out", *range(1, grid.shape[1])]
        title = textwrap.fill(f"{name}: chains of {records[name]['length']}", 50)
        image = drawing.heatmap(ax, grid, steps, name=title, signed=True, limit=limit)
        ax.set(xlabel="edge read: out of the fork, or steps back from the goal", ylabel="layer")
    for ax in axes.flat[len(grids) :]:
        ax.set_axis_off()
    fig.colorbar(image, ax=axes, shrink=1 / rows, pad=0.01, label="share of the effect")
    return fig


def first_step_back(record):
    """The first layer that reads the edge into the goal, in words."""
    layers = [layer for layer, read in chain_circuits.steps_back(record).items() if 1 in read]
    return f"layer {layers[0]}" if layers else "no layer"


if searching := {name: record for name, record in compared.items() if record["messages"]}:
    firsts = "; ".join(f"{name}, {first_step_back(record)}" for name, record in searching.items())
    moved = sum(chain_circuits.share_shifted(record) > 0.5 for record in searching.values())
    text = (
        f"**Each model first reads the edge into the goal in this layer:** {firsts}. Of these "
        f"{len(searching)}, {moved} mostly read an edge from a token of the *next* edge in the "
        "list, where the attention above would miss it. So we use the circuit finder, on the "
        "longest two equal chains that each model solves."
    )
    if table == "shipped":
        text += " The runs without growth are stored, and the notebook says how to remake them."
    display(Markdown(text))
    caption = (
        "How much each model's answer depends on a layer (down) reading an edge of the path "
        "(across). The paper's search is a diagonal from layer 1. Growth and sinusoids are dropped "
        "together, so this does not say which of them matters."
    )
    display(described(draw_searches(searching).save(out, "search"), caption))
else:
    print("None of these models solves any chains, so there is no search to draw.")

# %% [markdown]
# The same in words, with the checks that [circuits](circuits.ipynb) explains. `back k` means that
# the layer's reading of the edge k back scores 0.02 or more. Chains shorter than the longest hang
# from a stem that fills the edge list: without it, the finder missed where one model keeps edges.

# %%
chain_circuits.summary(compared)

# %% [markdown]
# ## With growth
#
# The tree model's training log shows how growth places the search. A layer's line begins when it is
# switched on. Once layer k reads the edge k back, the model can decide a fork k + 1 edges from the
# goal. Both are measured on graphs of the size then being trained on, under held-out labellings.


# %%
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


log = planner.info.get("log")
draw_heads_forming(log) if log else print("This checkpoint has no training log to draw.")

# %% [markdown]
# ## The answer

# %% tags=["report"]
recipe = runs["recipe"].iloc[0]
seeds, tested = (group[group["recipe"] == recipe] for group in (runs, judged))
text = (
    f"In stored runs of the `{seeds['preset'].iloc[0]}` preset, "
    f"**{seeds['as in the paper'].sum()} of {len(seeds)}** seeds of the {recipe} "
    "look where the paper says: at the goal in layer 0, and one edge further back in each of "
    "layers 1 and 2."
)
if len(tested):
    claims = ["C1", "C2"] if tested["notebook"].iloc[0] == "train-trees" else ["C10"]
    uses = (tested[[f"causal {claim}" for claim in claims]] == "supported").all(axis=1)
    text += (
        f" Of the {len(tested)} that were patched, {uses.sum()} still decide a fork near the goal "
        "when only those layers may read those tokens."
    )
if records:
    steps = [chain_circuits.steps_back(record) for record in records.values()]
    backward = sum(any(1 in read for read in by_layer.values()) for by_layer in steps)
    same_layers = sum((by_layer.get(1), by_layer.get(2)) == ([1], [2]) for by_layer in steps)
    which = f"Of this sweep's {len(records)} tree models"
    if table == "shipped":
        which = (
            "Our recipe *grows* a model, by adding a layer at a time as it trains. Of "
            f"{len(records)} `quick` tree models trained with all their layers from the start"
        )
    words = {0: "none", len(records): "all"}
    text += (
        f" {which}, **{words.get(backward, backward)}** read the edge into the goal, and "
        f"**{words.get(same_layers, same_layers)}** take the paper's two steps in layers 1 and 2."
    )
finding(text)
