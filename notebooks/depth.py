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

# %% [markdown] tags=["report-187"]
# ## How far can six layers search?
#
# At one edge a layer, six layers could go back only a few edges. The `graphs` model has six layers
# too, and is trained on graphs of up to 41 nodes. Here we measure how far it sees, and how.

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

import helpers
from helpers import drawing, files
from helpers.analysis import depth
from helpers.analysis.lookahead import Lookahead
from helpers.drawing.lookahead import accuracy_points
from helpers.models import controls
from helpers.running.findings import described, finding
from helpers.tasks.curriculum import PASS_MARK

# %% tags=["report-187", "folded"]
models = {"trees": helpers.load(trees), "scc": helpers.load(scc), "graphs": helpers.load(graphs)}
general = models["graphs"]
planned = sum(stage[0] for stage in general.info["recipe"]["stages"])
print(f"The graphs model has had {general.info['step']:,} of its {planned:,} steps of training.")

# %% [markdown] tags=["report-187", "folded"]
# The **lookahead** is the distance from the deciding fork to the goal. We measure it on graphs
# whose shape tells nothing, with the edges shuffled. *Two arms* are equal chains, one of which ends
# at the goal. *Rival routes* both lead to the goal, and one is an edge longer; an edge from the
# goal back to the start makes the two branches equally large. The tree model cannot take those.
#
# GPT-2's curve is loaded from the stored run of `make language`.

# %%
KINDS = {"2 arms": "two arms", "rival routes, closed": "rival routes"}
scores = {
    name: helpers.lookahead(planner, max(2, n // 10), graphs=KINDS, orders="shuffled")
    for name, planner in models.items()
}
stored = files.read_record(files.ROOT / "data" / "language.json")
scores["language (stored)"] = Lookahead(pd.DataFrame(stored["lookahead"]))
print("The stored curve is that of the adapter with SHA-256", stored["sha256"])

# %% tags=["report-187"]
fig, axes = drawing.figure(1, 2, (11, 3.2), sharey=True)
for ax, (kind, title) in zip(axes, KINDS.items(), strict=True):
    series = {
        name: accuracy_points(result.table[result.table["graphs"] == kind])
        for name, result in scores.items()
    }
    ax.axhline(0.5, color="grey", linestyle=":", label="a guess at the fork")
    labels = {"xlabel": "lookahead", "ylabel": "whole path right", "ylim": (-0.03, 1.03)}
    drawing.curves(ax, series, title=title, **labels)
described(
    fig,
    "Accuracy against lookahead for each shipped model, as far as its size allows, with 95% "
    f"intervals ({scores['graphs'].table['n'].min()} graphs a point for the small models).",
)

# %% [markdown] tags=["report-188", "folded"]
# **How the lookahead grew.** Training adds an edge to the graphs whenever most first steps are
# right. The curves come from the log in the checkpoint.


# %% tags=["report-188"]
def passed_so_far(log, exam):
    """The longest lookahead passed, by millions of queries."""
    lengths, longest = {}, 0
    for entry in log:
        length, right, count = entry["exams"][exam]
        longest = length if right >= PASS_MARK * count else longest
        lengths[entry["queries"] / 1e6] = longest
    return lengths


log = general.info["log"]
growth = {"two arms": passed_so_far(log, "arms"), "rival routes": passed_so_far(log, "rivals")}
passed = f"lookahead at {PASS_MARK:.0%} right"
fig, ax = drawing.figure(size=(6, 3))
drawing.curves(ax, growth, xlabel="millions of training queries", ylabel=passed)
described(fig, "The lookahead that the graphs model had reached, against its training examples.")

# %% [markdown] tags=["report-189"]
# ### A step at a time, or by merging paths?

# %% [markdown] tags=["report-189", "folded"]
# We take two arms of the greatest length up to which a model is right 90% of the time, and
# **cross** them at one edge: it swaps sources with its twin in the other arm, so that the other
# first step becomes right. We then patch a group of tokens from the uncrossed run, after one layer.
# The share of the old answer that comes back is how much **news** of that edge the group holds.
#
# The **query** is the goal, the colon and the fork. A search that starts from an end brings the
# query news of that end first. We say that it does if the lead is over half a layer. Where the news
# comes last, the two ends meet.
#
# A search by **steps** gains one edge a layer at each end, and needs no token to carry news of
# another's edge. We say that a model **merges** paths if some layer gains more than 1.5 edges at
# one end, and other edges' tokens hold more than a quarter of the news after some layer. We say
# that it steps if neither is so. Each bound must hold over the whole 95% interval.
#
# These criteria were fixed on the models in the first three rows below, which are written by hand.
# Both signs are the largest over the layers, which makes their intervals a little generous. On very
# long arms the first sign is bound to show, since six layers must cover them somehow.


# %%
def traced(planner, length, count, order="shuffled"):
    return depth.trace(planner, depth.chains(planner, length, max(2, count), order))


reaches = {name: scores[name].reach()["shuffled"] for name in models}
traces = {
    "written to step backward": traced(helpers.handbuilt(), 4, n // 50),
    "written to step forward": traced(controls.forward(), 4, n // 50),
    "written to merge": traced(controls.doubling(), 7, n // 50, order="forward"),
}
for name, planner in models.items():
    if (length := int(reaches[name]["2 arms"])) >= 2:
        traces[name] = traced(planner, length, n // 80)

# %% tags=["report-189", "folded"]
rows = {
    name: {
        "arms": len(trace.edges) + 1,
        "graphs": len(trace.gap),
        **{f"lead of the {end}": str(trace.lead(end)) for end in depth.ENDS},
        "searches": trace.direction(),
        "most edges gained in a layer": str(trace.largest_gain()),
        "most news on other edges": str(trace.most_relayed()),
        "grows by": trace.growth(),
    }
    for name, trace in traces.items()
}
pd.DataFrame(rows).T

# %% tags=["report-189"]
trace = traces.get("graphs") or traced(general, 2, n // 80)
described(
    drawing.heatmaps(
        {
            "on the query's tokens": trace.effects(depth.QUERY),
            "on other edges' tokens": trace.effects(depth.OTHER_EDGES),
        },
        "share of the news held",
    ),
    "Where the graphs model holds news of each edge of the path (across), after each layer (down).",
)

# %% [markdown] tags=["report-189", "folded"]
# **Which tokens hold the news.** The left panel counts how many edges' news the query holds, on
# each side of the meeting. If the last news is of one end, that end has no side and no curve. The
# right panel splits the tokens into groups, which may overlap. `2 or 3 toward the goal` means the
# tokens of the edges that lie so many steps past the crossed one.

# %% tags=["report-189", "folded"]
fig, (left, right) = drawing.figure(1, 2, (11, 3.6), width_ratios=[2, 3])
ends = {f"from the {end}": edges for end, edges in trace.reach().items()}
drawing.curves(left, ends, xlabel="after layer", ylabel="edges known to the query")
places = [place for place in trace.recovered if place not in (depth.QUERY, depth.OTHER_EDGES)]
shares = [[trace.share(place, layer).value for place in places] for layer in trace.layers]
fig.colorbar(drawing.heatmap(right, shares, places), label="share of the news held")
right.set(xlabel="tokens patched", ylabel="after layer")
described(fig, "How far the graphs model has got after each layer, and on which tokens.")

# %% tags=["report-189"]
HOW = {
    "merging": "by merging paths that the edges' tokens have already joined up",
    "steps": "a step at a time",
    "unclear": "in a way that is neither plain steps nor plain merging",
}
arms, routes = (int(reaches["graphs"][kind]) for kind in KINDS)
last = trace.last_to_arrive()
stretch = f"{last[0]} to {last[-1]}" if len(last) > 1 else str(last[0])
done = general.info["step"] / planned
model = "A general model of six layers" + (f", {done:.0%} through its training," * (done < 1))
sentences = [f"{model} plans **{arms} edges** ahead between two equal chains."]
if routes:
    sentences += [f"It tells a route of {routes} edges from one of {routes + 1}."]
sentences += [f"The bar is 90% of {max(2, n // 10)} paths right, at every length up to there."]
if trace.ends():
    sentences += [
        f"It searches {trace.direction()}, {HOW[trace.growth()]}. One layer gains up to "
        f"{trace.largest_gain().value:.1f} edges, and the last part of the path that it takes in "
        f"is {stretch} edges from the goal (on {len(trace.gap)} graphs)."
    ]
else:
    sentences += ["Its search was not shown to start from either end."]
finding(" ".join(sentences))
