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
# # How far can a transformer search?
#
# At one edge a layer, six layers could go back only a few edges from the goal. Here we measure how
# far each model gets. The [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"
graphs = "graphs"
n = 1000  # a tenth of this is the number of graphs at each point
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import pandas as pd
from IPython.display import Markdown, display

import helpers
from helpers import drawing, files
from helpers.running.findings import described, finding
from helpers.studies.depth.figures import accuracy_points
from helpers.studies.depth.queries import FARTHEST
from helpers.studies.looped.planner import LoopedPlanner
from helpers.studies.looped.reach import LADDER, reach_by_loops

# %%
graphs_model = helpers.load(graphs)
is_looped = isinstance(graphs_model, LoopedPlanner)
count = max(2, n // 10)

# %% [markdown] tags=["report"]
# The **graphs model** has a first block, one block that it runs again and again, and a last block.
# The **lookahead** is the number of edges from the deciding fork to the goal. We measure it on
# graphs whose shape tells nothing, with the edges shuffled. *Two arms* are equal chains, one of
# which ends at the goal. *Rival routes* both lead to the goal, and one is an edge longer.

# %% [markdown]
# ## More loops, more reach
#
# This is how to ask for two arms with a given lookahead:

# %%
(problem,) = graphs_model.sample("chains", 1, lengths=[3])
print(problem, "is answered with", graphs_model.solve(problem)[0])

# %% [markdown]
# A model's **reach** is the longest lookahead at which it is 90% right, and `load(..., loops=k)`
# sets how long it thinks. Long arms take minutes to score, so the shipped model's figures are read
# from a stored run of `scripts/score_graphs.py`, which names the weights that it scored.

# %%
stored = files.read_record(files.ROOT / "data" / "graphs.json")
is_shipped = graphs_model.path is not None and files.sha256(graphs_model.path) == stored["sha256"]
if is_shipped:
    by_loops = pd.DataFrame(stored["loops"])
elif is_looped:
    by_loops = reach_by_loops(graphs_model, count)
if is_looped:
    passed = by_loops["distance"].where(by_loops["accuracy"] >= 0.9)
    law = passed.groupby(by_loops["loops"]).max().dropna().astype(int)
    display(law.to_frame("reach").T)


# %%
def draw_law(law, most_loops):
    """Reach against loops, between what single steps and what doubling would give."""
    fig, ax = drawing.figure(size=(7, 4))
    loops, top = range(1, most_loops + 1), 1.5 * LADDER[-1]
    ax.plot(loops, [2 ** (k + 1) for k in loops], "k--", lw=1, label="doubling in each layer")
    ax.plot(loops, [k + 2 for k in loops], "k:", lw=1, label="one edge a layer")
    ax.axhspan(0, FARTHEST, color="0.92", zorder=0, label=f"lookaheads trained on: to {FARTHEST}")
    ax.axvline(most_loops, color="0.5", ls="-.", lw=1, label="most loops trained with")
    ax.axhline(LADDER[-1], color="0.5", lw=1, label="longest arms that 256 nodes allow")
    labels = {"xlabel": "loops", "ylabel": "longest lookahead at 90% (edges)", "yscale": "log"}
    drawing.curves(ax, {"the graphs model": law.to_dict()}, ylim=(1.5, top), **labels)
    ax.set_yticks(ticks := [2**k for k in range(1, 8)], ticks)
    ax.set_yticks([], minor=True)
    return fig


# %% tags=["report"]
if is_looped:
    caption = (
        "The longest pair of arms on which the graphs model writes 90% of whole paths, for each "
        f"number of loops ({by_loops['n'].min()} graphs at each length tried). The first and last "
        "blocks count as layers too."
    )
    figure = draw_law(law, graphs_model.loops).save(out, "lookahead")
    display(described(figure, caption, headline=True))

# %% [markdown]
# ## Six layers each
#
# With four loops the graphs model has six layers, as the others do. `helpers.lookahead` scores the
# lengths that a model has room for. The rival routes are `closed` by an edge from the goal back to
# the start, which makes the two branches equally large. The tree model cannot take those.

# %%
models = {
    "the tree model": helpers.load(trees),
    "the cycle model": helpers.load(scc),
    "the graphs model": helpers.load(graphs, loops=4) if is_looped else graphs_model,
}
KINDS = {"2 arms": "two arms", "rival routes, closed": "rival routes"}
LENGTHS = [*range(1, 9), 12, 16]
scores = {
    name: helpers.lookahead(planner, count, graphs=KINDS, orders="shuffled", distances=LENGTHS)
    for name, planner in models.items()
}
reach = pd.DataFrame({name: score.reach()["shuffled"] for name, score in scores.items()})
reach.astype("Int64").astype(object).fillna("").rename_axis("reach")


# %%
def draw_accuracy(ax, table, title):
    """A line for each kind of graph in a lookahead's table."""
    kinds = table.groupby("graphs", sort=False)
    series = {KINDS[kind]: accuracy_points(rows) for kind, rows in kinds}
    ax.axhline(0.5, color="grey", linestyle=":", label="a guess at the fork")
    labels = {"xlabel": "edges from fork to goal", "ylabel": "whole path right"}
    drawing.curves(ax, series, title=title, ylim=(0, 1.04), **labels)
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.label_outer()


# %%
gpt2 = files.read_record(files.ROOT / "data" / "language.json")
print("GPT-2's stored scores are of the adapter with the SHA-256", gpt2["sha256"])

# %% tags=["report"]
tables = {name: score.table for name, score in scores.items()}
tables["GPT-2, tuned in English"] = pd.DataFrame(gpt2["lookahead"])
fig, axes = drawing.figure(1, 4, (11, 3), sharey=True)
for ax, (name, table) in zip(axes, tables.items(), strict=True):
    draw_accuracy(ax, table, name)
described(
    fig,
    "Accuracy as the goal gets farther from the fork, with 95% intervals. The small models have "
    "six layers each, which for the graphs model is four loops. GPT-2's curve is from a stored run "
    'of "make language".',
)

# %% [markdown]
# ## The answer

# %% tags=["report"]
if is_shipped:
    arms = pd.DataFrame(stored["lookahead"]).query("graphs == '2 arms'")
    longest = arms.loc[arms["distance"].idxmax()]
    text = (
        f"The **graphs model** loops one block, and reaches farther with more loops: "
        f"{law[2]} edges with two loops, {law[4]} with four and {law[6]} with six. Trained on "
        f"goals at most {FARTHEST} edges away, it chooses rightly between two chains of "
        f"**{longest['distance']} edges** each "
        f"**{longest['accuracy']:.1%}** of the time, where a guess gets half (a stored run). "
    )
else:
    arms = reach.loc["2 arms", "the graphs model"]
    text = f"In six layers, this graphs model is 90% right up to **{arms:.0f} edges** ahead. "
if is_looped:
    text += (
        "It is a constrained transformer: all node labels share its weights, and each token may "
        "read only certain others. An ordinary one may search otherwise."
    )
finding(text, headline=True)

# %% tags=["report"]
if is_shipped:
    note = (
        f"The stored figure at {longest['distance']} edges is for {longest['n']} shuffled graphs, "
        f"and its 95% interval is [{longest['low']:.1%}, {longest['high']:.1%}]. The last stages "
        "of training were added to raise it, and it varies much between runs. The graphs model "
        "also fails on some kinds of graph, such as a long path between two dense clusters. In "
        f"the stored run it wrote {stored['prosqa']['right']} of the {stored['prosqa']['n']} "
        "validation proofs of the logic benchmark ProsQA, given their rules as an edge list and "
        "the true conclusion as the goal. To remake it: "
        "`python scripts/score_graphs.py prosqa_valid.json`."
    )
    display(Markdown(note))

# %% [markdown]
# Next, [shortcuts](shortcuts.ipynb) asks whether a logic benchmark needs any such search.
