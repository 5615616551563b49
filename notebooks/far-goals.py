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

# %% [markdown] tags=["report"]
# # How do six layers reach a goal twelve edges away?
#
# A search that goes back one edge in each layer would stop after a few edges, yet the tree model
# finds goals much farther off. (Beyond 7 edges, 16 nodes leave the wrong branch shorter than the
# right one, so these trees are easier than two equal chains.) We remove one thing at a time that
# the model might use (an *ablation*), and measure the accuracy that is lost at the first step.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
n = 1000  # trees in each order of the edges, spread over twelve distances
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from functools import cache

import numpy as np
import pandas as pd
import torch

import helpers
from helpers import drawing
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.measurements import edge_steps
from helpers.drawing.charts import write_in_cell
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate
from helpers.tasks.problems import distances

NODES, DISTANCES = 16, range(2, 14)
planner = helpers.load(trees)
config = planner.config
if (config.task, config.nodes) != ("trees", NODES) or config.layers < 3:
    raise ValueError(f"Give a model of three layers or more on 16-node trees, not {planner}.")
each = max(2, n // len(DISTANCES))

# %% [markdown]
# In these `deep` trees the start is the root, and it has two children. So the model must choose a
# branch at the last token of the prompt, the *fork*. The [glossary](../docs/glossary.md) has the
# other terms.


# %%
def sample_trees(order):
    """Trees with the goal at every distance. Each order of the edges gets the same trees."""
    return [
        problem
        for distance in DISTANCES
        for problem in planner.sample("deep", each, seed=distance, order=order, lengths=[distance])
    ]


def wrong_child(problem):
    return next(node for node in problem.children[problem.start] if node != problem.path[1])


@cache
def other_branch(problem):
    """The nodes of the branch that does not hold the goal."""
    return set(distances(problem.children, wrong_child(problem)))


def is_right(batch, edits=()):
    """Whether each tree's first step is right, under the edits."""
    steps = batch.step_ids([problem.path[1] for problem in batch.problems])
    return intervene(planner, batch, edits).argmax(-1) == steps


example = planner.sample("deep", 1, lengths=[12])
drawing.graph_row(example, [f"the model answers {planner.solve(example)[0]}"], (8, 2.6))

# %% [markdown] tags=["report"]
# ## What might help?
#
# An edge *above* another is nearer the root. [mechanism](mechanism.ipynb) shows that edges attend
# to those above and below them, but not that the model needs this.
#
# | the model might use | so we |
# | --- | --- |
# | the search from the goal | average the output of layers 1 and 2, at the colon and the fork |
# | attention to edges above | stop each edge from attending to the edges above it |
# | attention to edges below | stop each edge from attending to the edges below it |
# | attention to the fork's grandchildren | hide the edges out of its children from the fork |
# | what the goal and colon hold | replace their residual stream with its mean over trees |
# | what the separators hold | do the same at the comma or bar after each edge |
# | attention to the other branch | hide that branch, below its first edge |
# | the branches' sizes | move the path's side nodes into the other branch |
# | (control) | stop edges from attending to some edges that are neither above nor below |
#
# Layer 0, which joins each edge's two ends, is always left alone.


# %%
def knockout(batch, blocked):
    """Edits that stop attention between the (query, key) pairs in `blocked`."""
    masks = dict.fromkeys(range(1, config.layers), blocked)
    masks[config.layers - 1] = blocked & batch.path[:, :, None]  # the logits read only the fork
    return [Edit(Site("pattern", k, mask), "zero") for k, mask in masks.items() if mask.any()]


def averaged(where):
    """Edits that replace the stream at some tokens with its mean over the trees."""
    return [Edit(Site("resid_pre", layer, where), "mean") for layer in range(1, config.layers)]


def ablations(batch):
    steps_up = edge_steps(batch)  # from the query's edge to the key's; -1 if that is not above it
    above, unrelated = steps_up > 0, (steps_up == -1) & (steps_up.mT == -1)
    above_in_other_trees = above.roll(1, 0) | above.roll(2, 0) | above.roll(3, 0)
    ahead = batch.edges(lambda problem, edge: edge[0] in problem.children[problem.start])
    other = batch.edges(lambda problem, edge: edge[0] in other_branch(problem))
    searching = batch.colon | batch.path
    return {
        "the search from the goal": [Edit(Site("attn_out", k, searching), "mean") for k in (1, 2)],
        "attention to edges above": knockout(batch, above),
        "attention to edges below": knockout(batch, above.mT),
        "attention to the fork's grandchildren": knockout(
            batch, batch.path[:, :, None] & ahead[:, None]
        ),
        "what the goal and colon hold": averaged(batch.part("goal") | batch.colon),
        "what the separators hold": averaged(batch.part("separator")),
        "attention to the other branch": knockout(batch, ~other[:, :, None] & other[:, None]),
        "control": knockout(batch, unrelated & above_in_other_trees),
    }


# %% [markdown]
# The branches' sizes are taken away by a change to the tree, and not to the model. From 8 edges on,
# the goal's branch is the larger wherever the nodes are moved, so only nearer goals are tested.


# %%
def outweighed(problem):
    """The tree with the path's side nodes moved to the top of the other branch."""
    staying, top = {*problem.path, *other_branch(problem)}, wrong_child(problem)
    edges = [(source if target in staying else top, target) for source, target in problem.edges]
    return helpers.Problem(edges, problem.start, problem.goal)


def right_when_outweighed(problems):
    near = {row: outweighed(p) for row, p in enumerate(problems) if len(p.path) - 1 < 8}
    return pd.Series(is_right(planner.encode_prompts(near.values())), index=list(near))


# %% [markdown]
# ## What is lost without each?
#
# We try them all with the edges shuffled. Sorted lists then tell the two kinds of attention apart,
# since a token sees only what comes before it: listed `backward`, an edge can see only those below
# it, and listed `forward`, only those above.

# %%
SHUFFLED_ONLY = ["what the separators hold", "attention to the other branch"]
SKIPPED = {
    "shuffled": [],
    "backward": ["attention to edges above", *SHUFFLED_ONLY],
    "forward": ["attention to edges below", *SHUFFLED_ONLY],
}


def accuracy_lost(order):
    """A row for each tree and a column for each ablation: 1 where it spoils a right answer."""
    batch = planner.encode_prompts(sample_trees(order))
    intact, right = pd.Series(is_right(batch)), pd.DataFrame()
    print(f"{order}: the intact model gets {intact.mean():.1%} of first steps right.")
    for name, edits in ablations(batch).items():
        if name not in SKIPPED[order]:
            right[name] = is_right(batch, edits)
    if order == "shuffled":
        sizes = right_when_outweighed(batch.problems)
        right.insert(right.columns.get_loc("control"), "the branches' sizes", sizes)
    lost = right.astype(float).rsub(intact.astype(float), axis=0)
    return lost.set_axis(pd.Index([len(p.path) - 1 for p in batch.problems], name="distance"))


lost = {order: accuracy_lost(order) for order in SKIPPED}

# %% tags=["report"]
heights = [len(table.columns) for table in lost.values()]
fig, axes = drawing.figure(len(lost), 1, (8.5, 6.5), height_ratios=heights)
for ax, (order, table) in zip(axes, lost.items(), strict=True):
    points, title = 100 * table.groupby("distance").mean().T, f"edges listed {order}"
    labels = list(points.columns), list(points.index)
    image = drawing.heatmap(ax, points, *labels, title, limit=60, numbers=False)
    ax.set(ylabel="removed")
    for (row, column), loss in np.ndenumerate(points):
        if np.isnan(loss):
            write_in_cell(ax, row, column, "n/a", 0)
        elif abs(loss) >= 3:
            write_in_cell(ax, row, column, f"{loss:.0f}", loss / 60)
axes[-1].set(xlabel="edges from the fork to the goal")
fig.colorbar(image, ax=axes, shrink=0.5, extend="max", label="accuracy lost (percentage points)")
described(
    fig.save(out, "far-goals"),
    f"The accuracy lost to each ablation, on {each} trees a cell. An edge above another is listed "
    "earlier in forward order, and later in backward order. A blank cell lost under 3 points, and "
    "n/a cannot be tested.",
)

# %% [markdown]
# We say that the model *needs* something at a distance if the whole 95% interval of the loss is
# above two points. The table lists those distances. One part can stand in for another, so "none"
# means only that it was not shown to be needed. A blank was not tested.


# %%
def where_needed(losses):
    by_distance = losses.dropna().groupby("distance")
    return [distance for distance, cell in by_distance if estimate(cell).low > 0.02]


needed = {
    order: {name: where_needed(losses) for name, losses in table.items()}
    for order, table in lost.items()
}
pd.DataFrame(needed).map(listed, na_action="ignore").fillna("")

# %% [markdown]
# ## Does it just take the larger branch?
#
# A far goal is always in the larger branch, so the ablations leave that shortcut open. To see it
# alone, we name a goal that is not in the tree. We use trees in which size and depth do not point
# the same way, and ask which branch the model prefers. Chance is 50%.


# %%
def telling_branches(problems):
    """Each (problem, child, other child) whose branch wins in just one of size and depth."""
    cases = {"larger, but no deeper": [], "deeper, but no larger": []}
    for problem in problems:
        children = problem.children[problem.start]
        depths = {child: distances(problem.children, child).values() for child in children}
        for child, other in (children, children[::-1]):
            larger = len(depths[child]) > len(depths[other])
            deeper = max(depths[child]) > max(depths[other])
            if larger != deeper:
                case = "larger, but no deeper" if larger else "deeper, but no larger"
                cases[case].append((problem, child, other))
    return cases


def share_preferred(branches):
    """How often the child's logit beats the other's, when the goal is the one unused node."""
    problems, children, others = zip(*branches, strict=True)
    batch, rows = planner.encode_prompts(problems), range(len(problems))
    absent = [min(set(range(NODES)) - set(problem.children)) for problem in problems]
    batch.tokens[:, batch.goal] = torch.tensor([planner.vocab.index(str(node)) for node in absent])
    logits = intervene(planner, batch)
    return estimate(logits[rows, batch.step_ids(children)] > logits[rows, batch.step_ids(others)])


many = planner.sample("deep", 20 * n, nodes=NODES - 1, lengths=DISTANCES)  # few trees are telling
preferred = {case: share_preferred(found[:n]) for case, found in telling_branches(many).items()}
for case, share in preferred.items():
    print(f"{case}: {share:.0%} of {share.n} trees")

# %% [markdown] tags=["report"]
# An ablation puts the model in a state that it never met in training, and one part can stand in for
# another. So a small loss does not show that a part is unused.

# %% tags=["report"]
far = lost["shuffled"].query("distance > 6").mean().sort_values(ascending=False)
parts = [name for name in far.index if sum(k > 6 for k in needed["shuffled"][name]) >= 3]
said = "Nothing that we removed was shown to be needed for goals more than six edges away."
if parts:
    losses = listed(f"{100 * far[name]:.0f} points without {name}" for name in parts)
    said = f"On goals more than six edges away, with shuffled edges, accuracy falls by {losses}."
    if parts[0].startswith("attention to edges"):
        said = (
            "In the tree model, mainly because each edge first reads those above it (nearer the "
            f"root) or below it, so that one look at an edge can cover several. {said}"
        )
finding(said)
