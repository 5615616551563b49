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
# # Can a small transformer find the path through a tree?
#
# [from-scratch](from-scratch.ipynb) trained a tiny model. Here is one of the paper's size: we give
# it a problem, see how it was trained, and count how often it is right. Nothing in the next cell
# needs changing. The [glossary](../docs/glossary.md) defines the terms that the notebooks use.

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

# %% tags=["figures"]
from helpers.running import parameters

parameters.check(globals(), "trees")

# %% tags=["figures"]
import pandas as pd
from IPython.display import Markdown

import helpers
from helpers import drawing, files
from helpers.analysis import evaluation
from helpers.drawing.canvas import BLUE, GREY
from helpers.inputs.prompts import parse
from helpers.running.findings import describe, described, finding
from helpers.running.train import default_path
from helpers.stats import proportion

# %% [markdown]
# ## The task
#
# A transformer reads the edges of a graph, a goal and a start, and writes the shortest path:
#
#     0>3,3>5,0>2|5:0   is answered with   >3>5,
#
# Here the edges are 0>3, 3>5 and 0>2, the goal is 5, and the start is 0.
#
# A **fork** is a node with several children, as 0 is here. The right step at a fork depends on a
# goal that may be many edges away, and the model has one forward pass to find it. That is the
# planning that we study. Ask the shipped model, and then change the goal to 2.

# %%
helpers.load("trees").solve("0>3,3>5,0>2|5:0")

# %% [markdown]
# That is the **tree model**, which has one attention head a layer. The **cycle model** learns on
# graphs with cycles, and has four.

# %% tags=["report", "figures"]
examples = [helpers.sample("scc", 1, lengths=[5])[0], parse(files.example("tree"))]
titles = ["a strongly connected graph", "a tree (reconstruction of the paper's)"]
described(
    drawing.graph_row(examples, titles).save(out, "figure-1"),
    "Figure 1. The two kinds of graph, each with a start, a goal and the shortest path. On the "
    "left, every node can reach every other. The tree is our running example: a reconstruction, "
    "which holds every edge that the paper's text names.",
)

# %% [markdown]
# A **family** is a way of drawing random graphs. The tree model learns from three:
#
# - `uniform` trees are drawn evenly from all trees. Most are bushy, with short paths.
# - `deep` trees have a path of any length, and a decoy branch that leads away from the goal.
# - `twin` trees have a decoy as long as the path, so a branch's shape tells nothing.

# %%
FAMILIES = ["uniform", "deep", "twin"]
one_of_each = [helpers.sample(name, 1, seed=seed or 0)[0] for name in FAMILIES]
drawing.graph_row(one_of_each, FAMILIES, size=(12, 3.2))

# %% [markdown]
# ## Training
#
# The only loss is next-token prediction on the path. Node labels are drawn afresh for every graph,
# though the same shape of tree comes up again and again. Training uses **growth**: it begins with
# two layers and small graphs, and then adds layers and nodes.
#
# By default the next cell loads a trained model. Set `preset` in the parameters above to train
# one. If the run is interrupted, run the cell again to resume it.

# %%
if preset == "shipped":
    planner = helpers.load(checkpoint or "trees")
else:
    planner = helpers.train(
        "trees",
        preset,
        checkpoint=checkpoint or default_path("trees", preset, seed, out),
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
# The curves may dip where the graphs get larger. The right-hand panel follows a search backward
# from the goal: does layer 0 look at the goal, layer 1 at the edge into it, and so on? That
# attention is only watched, and never trained on.

# %%
log = planner.info.get("log")
drawing.learning_curves(log) if log else None

# %% [markdown]
# ## Accuracy
#
# The model writes a path by taking its likeliest token each time, and must stop by itself. Training
# never draws these trees under these labels, but may draw them under others. Their edges are listed
# `shuffled`, `forward` (A>B before B>C) or `backward`. The controls are three rules that never look
# at the goal, and are told when to stop. At a fork they take a random child, the deeper branch, or
# the larger subtree.
#
# The counts are made once and stored beside the model. To remake them, delete
# `checkpoints/*.evaluation.json` and run `make reproduce`.

# %%
counts = evaluation.stored_evaluation(planner, evaluation_size)
accuracy = evaluation.accuracy(counts)
shuffled = accuracy.xs("shuffled", level="order").loc[FAMILIES]
best_rule = shuffled[list(evaluation.RULES)].max(axis=1)

# %% tags=["evidence"]
fig, ax = drawing.figure(size=(7, 2.6))
bars = {"the tree model": shuffled["model"], "the best rule that ignores the goal": best_rule}
styles = (-0.2, BLUE, "%.4g%%"), (0.2, GREY, "%.1f%%")
for (name, right), (shift, colour, digits) in zip(bars.items(), styles, strict=True):
    drawn = ax.barh([row + shift for row in range(3)], right, 0.38, color=colour, label=name)
    ax.bar_label(drawn, fmt=digits, padding=3)
ax.set_yticks(range(3), [f"{name} trees" for name in FAMILIES])
ax.set(xlabel="whole path right (%)", xlim=(0, 112), ylim=(2.6, -0.6))
ax.spines[["top", "right"]].set_visible(False)
fig.legend(loc="outside upper center", ncols=2, frameon=False)
described(
    fig,
    "How often the tree model writes the whole path, with the edges shuffled. Uniform trees are "
    "bushy, deep ones have long paths, and twin ones have a decoy branch as long as the path.",
)

# %%
by_length = evaluation.accuracy(counts, by=("set", "order", "length"))
described(
    drawing.accuracy_figure(by_length, FAMILIES),
    "The same, by the path's length and for each order of the edges. The rules catch up on the "
    "longest paths, which leave few nodes for a decoy. Bands are 95% intervals, and are wide "
    "where such paths are rare.",
)

# %% [markdown]
# The table sums over lengths, and adds other kinds of problem. It gives percentages, with a 95%
# interval from `low` to `high`.

# %%
accuracy.astype(object).fillna("")

# %% [markdown]
# A stored number should not be taken on trust, so this run repeats the evaluation on a sample. It
# stops here if the two differ by more than chance can explain.

# %%
evaluation.recheck(planner, counts, sample_size)

# %% [markdown]
# ## Shapes that were never trained on
#
# A test tree may be a training tree with its nodes renamed. So we trained another tree model, which
# never saw some *shapes* of tree, under any names. Its counts are stored, and
# `python scripts/hold_out_shapes.py` remakes them.

# %%
record = files.read_record(files.ROOT / "data" / "shapes.json")
shapes = pd.DataFrame(record["counts"])
shapes["share"] = [f"{proportion(row.right, row.n):.1%}" for row in shapes.itertuples()]
shapes.set_index(["family", "held_out"])

# %% tags=["evidence"]
unseen = shapes.query("held_out")
Markdown(
    "A test tree may be a training tree with other node names. Has it only learnt the shapes? We "
    f"trained another model with one shape in {record['one_shape_in']} held out, by the preset "
    f"`{record['preset']}`. In a stored run, it gets at least "
    f"**{(unseen['right'] / unseen['n']).min():.1%}** of paths right on those shapes "
    f"({unseen['n'].min():,} trees of each kind)."
)

# %% [markdown]
# The intervals count trees, of which many share a shape, and a part of a held-out tree may have a
# shape that was trained on. The cycle model has had no such test.

# %% [markdown]
# ## Failures
#
# The stored counts say where the model errs most. We solve those very problems again, and draw the
# first two failures. A `?` is a token that is no step, or a failure to stop.

# %%
worst, problems = evaluation.hardest(planner, counts)
wrong = evaluation.mistakes(planner, problems)
print(f"{worst['set']} trees, listed {worst['order']}, with paths of {worst['length']} edges:")
print(f"{len(wrong)} wrong in {len(problems)} now, and {worst['n'] - worst['right']} as stored")
drawing.failures(wrong)

# %% [markdown]
# ## The answer

# %% tags=["report"]
finding(
    f"The **tree model** is a transformer of {planner.config.layers} layers. Given a tree's edges "
    f"in a random order, it writes the whole path to the goal **{shuffled['model'].min():.4g}%** "
    f"of the time or more, on each of three kinds of {planner.config.nodes}-node tree (a stored "
    f"test of {shuffled['n'].min():,} new problems each). Rules that ignore the goal get at most "
    f"{best_rule.max():.1f}%."
)

# %% [markdown]
# Next, [train-scc](train-scc.ipynb) does the same for graphs with cycles.
