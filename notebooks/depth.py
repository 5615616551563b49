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
# # How far can six layers search?
#
# At one edge a layer, six layers could go back only a few edges from the goal. Here we measure how
# far each model gets, and find how the farthest does it. The [glossary](../docs/glossary.md)
# defines the terms.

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
from helpers.analysis.tracing import ENDS, OTHER_EDGES, QUERY, trace_search, two_arms
from helpers.drawing.lookahead import accuracy_points
from helpers.models import handbuilt_controls
from helpers.running.findings import described, finding

# %%
models = {
    "the tree model": helpers.load(trees),
    "the cycle model": helpers.load(scc),
    "the graphs model": helpers.load(graphs),
}
graphs_model = models["the graphs model"]

# %% [markdown] tags=["report"]
# The **graphs model** has six layers like the others, and is trained on graphs of up to 41 nodes.
# The **lookahead** is the number of edges from the deciding fork to the goal. We measure it on
# graphs whose shape tells nothing, with the edges shuffled. *Two arms* are equal chains, one of
# which ends at the goal. *Rival routes* both lead to the goal, and one is an edge longer.

# %% [markdown]
# ## How far
#
# This is how to ask for two arms with a given lookahead:

# %%
(problem,) = graphs_model.sample("chains", 1, lengths=[3])
print(problem, "is answered with", graphs_model.solve(problem)[0])

# %% [markdown]
# `helpers.lookahead` scores the lengths that a model has room for; past 8 we ask for every other
# one. The rival routes are `closed` by an edge from the goal back to the start, which makes the two
# branches equally large. The tree model cannot take those. A model's **reach** is the longest
# lookahead up to which it is 90% right.

# %%
KINDS = {"2 arms": "two arms", "rival routes, closed": "rival routes"}
LENGTHS = [*range(1, 9), *range(10, 33, 2)]
count = max(2, n // 10)
scores = {
    name: helpers.lookahead(planner, count, graphs=KINDS, orders="shuffled", distances=LENGTHS)
    for name, planner in models.items()
}
reach = pd.DataFrame({name: score.reach()["shuffled"] for name, score in scores.items()})
reach.astype("Int64").astype(object).fillna("").rename_axis("reach")

# %% [markdown]
# Some scores are too slow to make here: GPT-2's (`make language`), and two larger tests of the
# shipped graphs model (`scripts/score_graphs.py`). Their files name the weights that were scored.

# %%
gpt2 = files.read_record(files.ROOT / "data" / "language.json")
stored = files.read_record(files.ROOT / "data" / "graphs.json")
is_shipped = graphs_model.path is not None and files.sha256(graphs_model.path) == stored["sha256"]
print("GPT-2's adapter has the SHA-256", gpt2["sha256"])
print(f"The stored tests {'are' if is_shipped else 'are not'} of this graphs model.")
farthest = pd.DataFrame(stored["lookahead"])
farthest if is_shipped else None

# %% [markdown]
# ## How it gets there
#
# We take two arms as long as a model's reach, and **cross** them at one edge: it swaps sources with
# its twin in the other arm, so that the other first step becomes right. We then patch some tokens
# from the uncrossed run, after one layer. If that brings back the old step, those tokens **know**
# the edge. We patch the **query** (the goal, the colon and the fork), and apart from it the tokens
# of the other edges.
#
# - **Direction.** The search starts from an end if the query knows the edge at that end more than
#   half a layer before the last edge that it learns.
# - **Steps or merging.** A search by *steps* gains one edge a layer, and needs no edge to know of
#   another. A model *merges* paths if some layer gains more than 1.5 edges at one end, and patching
#   the other edges has an effect above 0.25 after some layer. It steps if neither is so.
#
# Each bound must hold over the whole 95% interval. The criteria were fixed on the first three
# models below, whose weights are written by hand. Both signs of merging are the largest over the
# layers, which makes their intervals a little generous. On very long arms the first is bound to
# show, since six layers must cover them somehow.


# %%
def traced(planner, length, count, order="shuffled"):
    return trace_search(planner, two_arms(planner, length, max(2, count), order))


traces = {
    "written to step backward": traced(helpers.handbuilt(), 4, n // 50),
    "written to step forward": traced(handbuilt_controls.forward(), 4, n // 50),
    "written to merge": traced(handbuilt_controls.doubling(), 7, n // 50, order="forward"),
}
for name, length in reach.loc["2 arms"].items():
    if length >= 2:  # a guess has no search to trace
        traces[name] = traced(models[name], int(length), n // 80)

# %%
rows = {
    name: {
        "lookahead": len(trace.edges) + 1,
        "graphs": len(trace.gap),
        **{f"layers by which the {end} leads": str(trace.lead(end)) for end in ENDS},
        "searches": trace.direction(),
        "most edges gained in a layer": str(trace.largest_gain()),
        "effect of other edges": str(trace.effect_on_other_edges()),
        "grows by": trace.growth(),
    }
    for name, trace in traces.items()
}
pd.DataFrame(rows).T


# %%
def draw_accuracy(ax, table, title):
    """A line for each kind of graph in a lookahead's table."""
    kinds = table.groupby("graphs", sort=False)
    series = {KINDS[kind]: accuracy_points(rows) for kind, rows in kinds}
    ax.axhline(0.5, color="grey", linestyle=":", label="a guess at the fork")
    labels = {"xlabel": "edges from the fork to the goal", "ylabel": "whole path right"}
    drawing.curves(ax, series, title=title, ylim=(0, 1.04), **labels)
    ax.yaxis.set_major_formatter("{x:.0%}")


# %% tags=["report"]
trace = traces.get("the graphs model")
fig, (left, right) = drawing.figure(1, 2, (10, 3.3))
draw_accuracy(left, scores["the graphs model"].table, "how far the graphs model searches")
known = (
    {f"the model, from the {end}": edges for end, edges in trace.edges_known().items()}
    if trace
    else {}
)
layers = range(graphs_model.config.layers)
right.plot(layers, layers, color="grey", linestyle=":", label="a search of one edge a layer")
drawing.curves(right, known, title="how it gets there", xlabel="after layer", ylabel="edges known")
right.locator_params("y", integer=True)
described(
    fig.save(out, "lookahead"),
    f"Left: accuracy as the goal gets farther from the fork ({count} graphs a point). Two arms are "
    "equal chains; rival routes both reach the goal, and differ by one edge. Right: how many edges "
    "of the path have reached the tokens that choose the step, found by patching. Bands are 95% "
    "intervals.",
    headline=True,
)

# %% [markdown] tags=["report"]
# To see how it gets there, we change one edge of the path so that the other step becomes right. We
# then patch tokens from the unchanged run. Where that brings back the old step, they **know** the
# edge. If edges come to know of other edges before the query (the goal and the start) does, the
# model is **merging paths**: the edges join up into stretches, which the query can read at once.

# %% tags=["report"]
if trace:
    maps = {
        "the query's tokens": trace.effects(QUERY),
        "the other edges' tokens": trace.effects(OTHER_EDGES),
    }
    caption = (
        "Which tokens of the graphs model know each edge of the path (across), after each layer "
        f"(down), on {len(trace.gap)} graphs."
    )
    display(described(drawing.heatmaps(maps, "effect of patching"), caption))

# %% tags=["report"]
tables = {name: scores[name].table for name in ("the tree model", "the cycle model")}
tables["GPT-2, tuned in English"] = pd.DataFrame(gpt2["lookahead"])
fig, axes = drawing.figure(1, 3, (11, 3), sharey=True)
for ax, (name, table) in zip(axes, tables.items(), strict=True):
    draw_accuracy(ax, table, name)
    ax.label_outer()
described(
    fig,
    "The lookahead of the other models, as far as their size or training goes. GPT-2's curve is "
    'from a stored run of "make language".',
)

# %% [markdown]
# ## The answer

# %% tags=["report"]
HOW = {
    "merging": "and **its edges first join up into stretches of path**, which it reads whole",
    "steps": "**one edge at a time**",
    "unclear": "neither plainly an edge at a time nor plainly by joining edges up",
}
if is_shipped:
    worst = farthest.loc[farthest["accuracy"].idxmin()]
    text = (
        f"The **graphs model**, six layers trained on larger graphs, finds a goal "
        f"**{worst['distance']} edges** away **{worst['accuracy']:.1%}** of the time, where a "
        "guess gets half (a stored run). "
    )
else:
    arms = reach.loc["2 arms", "the graphs model"]
    text = f"This graphs model is 90% right up to **{arms:.0f} edges** beyond the fork. "
if trace:
    total = trace.effects().sum(axis=1).iloc[-1]
    text += (
        f"It searches {trace.direction()}, {HOW[trace.growth()]}. By its last layer it has taken "
        f"in about {total:z.0f} edges, where one edge a layer would give {layers[-1]}. "
    )
if is_shipped:
    text += (
        "It was built to treat all node labels alike, by sharing weights among them, so an "
        "ordinary transformer may search otherwise."
    )
finding(text, headline=True)

# %% tags=["report"]
if is_shipped:
    note = (
        f"The stored run behind this section's first sentence has {worst['n']:,} graphs of two "
        "arms in each of three edge orders. We quote the worst order, whose 95% interval is "
        f"[{worst['low']:.1%}, {worst['high']:.1%}]. In the same run the graphs model "
        f"wrote {stored['prosqa']['right']} of the {stored['prosqa']['n']} validation proofs "
        "of the logic benchmark ProsQA, given their rules as an edge list and the true conclusion "
        "as the goal. To remake both: `python scripts/score_graphs.py prosqa_valid.json`."
    )
    display(Markdown(note))
