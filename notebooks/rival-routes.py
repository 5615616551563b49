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
# # How does the cycle model compare two routes?
#
# In a tree, one route leads to the goal. With cycles there are several, and the model must take the
# shortest. We study the bare case: two *rival routes* from the start to the goal, and nothing else.

# %% [markdown]
# The tests were designed by exploring the shipped model on other graphs, and then fixed. The
# [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
scc = "scc"  # a shipped model's name, or a checkpoint's path
n = 1000  # each test has a fifth as many graphs
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from functools import cache, partial
from itertools import pairwise

import pandas as pd
import torch
from IPython.display import display

import helpers
from helpers import drawing
from helpers.analysis import pairs
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.running.findings import described, finding
from helpers.stats import estimate
from helpers.tasks import forks

planner = helpers.load(scc or "scc")
config, count = planner.config, max(8, n // 5)
LONGEST = min(config.nodes - 1, config.edges - 2) // 2  # of a shorter route that fits
if planner.task.name == "trees" or LONGEST < 3:
    raise ValueError(f"Give a model of graphs with cycles, of 7 nodes or more, not {planner}.")
LENGTHS, MIDDLE, LAST = range(2, LONGEST + 1), min(4, LONGEST), config.layers - 1

# %% [markdown]
# A graph's *length* is that of its shorter route. The other has one edge more, unless we say
# otherwise. To *flip* the graph, we swap the sources of two edges at the same depth. The routes
# exchange their ends, so the other first step becomes right, and only two tokens change.


# %%
@cache
def rivals(length, count=count, seed="report", **shape):
    return planner.sample(partial(forks.rivals, length=length, **shape), count, seed=seed)


def wrong_step(problem):
    return next(child for child in problem.children[problem.start] if child != problem.path[1])


def longer_route(problem):
    route = [problem.start, wrong_step(problem)]
    while route[-1] != problem.goal:
        route.append(problem.children[route[-1]][0])
    return route


def flip(problem, back=1):
    """Swap sources between the shorter route's edge `back` from the goal and its rival."""
    depth = len(problem.path) - 1 - back
    (a, b), (c, d) = problem.path[depth : depth + 2], longer_route(problem)[depth : depth + 2]
    swapped = {(a, b): (c, b), (c, d): (a, d)}
    edges = [swapped.get(edge, edge) for edge in problem.edges]
    return helpers.Problem(edges, problem.start, problem.goal)


example = rivals(MIDDLE)[0]
drawing.graph_row([example, flip(example)], ["rival routes", "the same, flipped"], (9, 2.6))

# %% [markdown] tags=["report"]
# The *margin* is the logit of the right first step, less that of the wrong one. Three accounts
# predict different margins for a route of 3 edges against one of 5:
#
# - **Scores.** Each child of the start gets a score for its distance from the goal, and the higher
#   wins. Then margins add up: that of 3 against 4, plus that of 4 against 5.
# - **First to arrive.** The search stops at the nearer child, and the other route's length does not
#   matter. The margin is that of 3 against 4.
# - **Counting.** Only the difference in length matters, so the margin is the same at every length.


# %%
def margins(problems, make_edits=lambda batch: ()):
    batch, rows = planner.encode_prompts(problems), range(len(problems))
    logits = intervene(planner, batch, make_edits(batch))
    right = batch.step_ids([problem.path[1] for problem in problems])
    wrong = batch.step_ids([wrong_step(problem) for problem in problems])
    return logits[rows, right] - logits[rows, wrong]


def share_right(margin):
    return f"{estimate(margin > 0):.1%}"


by_one = {length: margins(rivals(length)) for length in LENGTHS}
by_two = {length: margins(rivals(length, longer_by=2)) for length in LENGTHS[:-1]}
constant = estimate(torch.stack([*by_two.values()]).mean(0))  # the best that counting can do
curves = {
    "measured": {length: estimate(by_two[length]) for length in by_two},
    "scores": {length: estimate(by_one[length] + by_one[length + 1]) for length in by_two},
    "first to arrive": {length: estimate(by_one[length]) for length in by_two},
    "counting": dict.fromkeys(by_two, constant),
}
pd.DataFrame(curves).map(str).rename_axis("length")

# %% tags=["report"]
fig, ax = drawing.figure(size=(6.5, 3.2))
drawing.curves(ax, curves, xlabel="edges in the shorter route", ylabel="margin, in logits")
described(
    fig.save(out, "rival-routes"),
    f"The margin against a route two edges longer, on {count} graphs a point, and what each "
    "account predicts. Bands are 95% intervals.",
)

# %% [markdown]
# ## Can a score be forged?
#
# If there are scores, we should be able to raise one. A regression on other graphs gives each node
# a *direction*: what the fork's residual stream gains, before the last layer, when that node is one
# to three edges from the goal. We add a multiple of the wrong child's direction. The control adds
# that of the longer route's last node, which is no child of the fork.


# %%
def node_facts(problem):
    """Which nodes are near the goal; and their other roles, to keep those out of the fit."""
    near = [node for node, distance in problem.distance.items() if 1 <= distance <= 3]
    facts = torch.zeros(4, config.nodes)
    for row, nodes in enumerate(
        [near, problem.children[problem.start], problem.start, problem.goal]
    ):
        facts[row, nodes] = 1
    return facts.flatten()


def fit_directions(problems):
    """A vector for each node, by ridge regression."""
    batch = planner.encode_prompts(problems)
    stream = activations(planner, batch, "resid_pre", LAST, at=batch.answer)
    facts = torch.stack([node_facts(problem) for problem in problems])
    facts = facts - facts.mean(0)
    ridge = facts.T @ facts + torch.eye(facts.shape[1])
    return torch.linalg.solve(ridge, facts.T @ stream)[: config.nodes]


def forge(batch, place, times):
    added = directions[[longer_route(problem)[place] for problem in batch.problems]]
    return Edit(Site("resid_pre", LAST, batch.path), times * added, add=True)


# %%
directions = fit_directions([p for length in LENGTHS for p in rivals(length, seed="marks")])
still_right = {
    f"direction × {times}": {
        name: share_right(margins(rivals(MIDDLE), partial(forge, place=place, times=times)))
        for name, place in {"the wrong child": 1, "control": -2}.items()
    }
    for times in (0.5, 1, 2)
}
pd.DataFrame(still_right).rename_axis(f"right at length {MIDDLE}")

# %% [markdown]
# ## Which heads carry the difference in length?
#
# We give the [circuit finder](circuits.ipynb) pairs of a graph and its flip. For each head that
# scores 0.1 or more, we then patch in its output from the flipped graph, on the fresh pairs. That
# checks the scores, so a few `steps` of the finder's integral will do.


# %%
def flip_pairs(problems, back=1):
    return pairs.line_up(planner, [(problem, flip(problem, back)) for problem in problems])


def describe_head(fresh, layer, head, strongest):
    edit = Edit(Site("z", layer, head=head), fresh.corrupted)
    lost = fresh.gap - fresh.recovered(intervene(planner, fresh.clean, edit))
    reads = f"{strongest['query']} reads {strongest['key']}"
    return {"strongest connection": reads, "effect lost": str(fresh.effect(lost))}


flips, circuit = flip_pairs(rivals(MIDDLE, 2 * count)), None
try:
    circuit = helpers.find_circuit(planner, flips, steps=4)
except pairs.NoGap as refusal:  # a model that ignores a flip has no effect to explain
    print(refusal)
else:
    print(repr(circuit))
    heads = {
        f"head {layer}.{head}": describe_head(flips[1::2], layer, head, connections.iloc[0])
        for (layer, head), connections in circuit.ranking.groupby(["layer", "head"])
        if connections["score"].sum() >= 0.1
    }
    display(pd.DataFrame(heads).T)

# %% [markdown]
# ## Does the colon search too?
#
# The colon comes after the goal and before the start, so it could search back from the goal. We
# flip the graph at each distance from the goal, and patch in one token's stream. A full second
# search would restore as much of the effect at the colon as at the fork, at every distance.


# %%
def effect_restored(back):
    posed = flip_pairs(rivals(MIDDLE), back)
    batch = posed.corrupted
    places = {
        "the colon": [Site("resid_pre", layer, batch.colon) for layer in range(config.layers)],
        "the fork, before the last layer": [Site("resid_pre", LAST, batch.path)],
    }
    effects = {}
    for name, sites in places.items():
        logits = intervene(planner, batch, [Edit(site, posed.clean) for site in sites])
        effects[name] = str(posed.effect(posed.recovered(logits)))
    return effects


if circuit:
    display(pd.DataFrame({f"flipped {k} back": effect_restored(k) for k in range(1, MIDDLE)}))

# %% [markdown]
# Is it needed? We stop the fork from attending to it. The control has *one route*: two equal chains
# with the goal at the end of one, where there is a search to do and nothing to compare.


# %%
@cache
def one_route(length):
    return planner.sample(partial(forks.star, arms=2, length=length), count, seed="report")


def hide_colon(batch):
    reading = batch.path[:, :, None] & batch.colon[:, None]
    return [Edit(Site("pattern", layer, reading), "zero") for layer in range(config.layers)]


def without_colon(problems):
    whole, hidden = margins(problems), margins(problems, hide_colon)
    return {"margin kept": str(estimate(hidden, per=whole)), "right": share_right(hidden)}


graphs = {"rival routes": rivals, "one route": one_route}
pd.DataFrame(
    {(name, k): without_colon(draw(k)) for k in (MIDDLE, LONGEST) for name, draw in graphs.items()}
).T.rename_axis(["graphs", "length"])

# %% [markdown]
# ## Why do long routes fail?
#
# The longest rivals that fit in 16 nodes have 7 and 8 edges. There are three suspects.
#
# - *The search does not get that far.* Then one route of that length would fail too.
# - *The model judges by the size of a branch.* Then *closed* routes would fail sooner. They have an
#   edge from the goal back to the start, so both branches reach every node.
# - *Far children score almost alike.* Then something that should not matter can outweigh the extra
#   edge. To test that, we change only the order of the list: one route is listed from the goal
#   backward, and the other from the start forward.
#
# Order can matter because an edge can read only the edges listed before it. So the last test stops
# edges from reading each other after layer 0.


# %%
def relist(problem, shorter_backward):
    """The same graph, with each route's edges sorted within the places that the route has."""
    shorter, longer = list(pairwise(problem.path)), list(pairwise(longer_route(problem)))
    (shorter if shorter_backward else longer).reverse()
    from_shorter, from_longer = iter(shorter), iter(longer)
    edges = [next(from_shorter if edge in shorter else from_longer) for edge in problem.edges]
    return helpers.Problem(edges, problem.start, problem.goal)


def isolate_edges(batch):
    reader, read = batch.edge_index[:, :, None], batch.edge_index[:, None]
    reading = (reader >= 0) & (read >= 0) & (reader != read)
    return [Edit(Site("pattern", layer, reading), "zero") for layer in range(1, config.layers)]


def conditions(length):
    return {
        "rival routes": by_one[length],
        "one route": margins(one_route(length)),
        "closed routes": margins(rivals(length, closed=True)),
        "the shorter listed backward": margins([relist(p, True) for p in rivals(length)]),
        "the longer listed backward": margins([relist(p, False) for p in rivals(length)]),
        "rival routes, edges isolated": margins(rivals(length), isolate_edges),
        "one route, edges isolated": margins(one_route(length), isolate_edges),
    }


# %%
near, far = conditions(MIDDLE), conditions(LONGEST)
suspects = {
    name: {
        f"right at length {MIDDLE}": share_right(near[name]),
        f"right at the longest, {LONGEST}": share_right(margin),
        "margin there": str(estimate(margin)),
    }
    for name, margin in far.items()
}
by_edge = estimate(far["rival routes"])
by_order = estimate(far["the shorter listed backward"] - far["the longer listed backward"])
print(f"{count} graphs a cell. The extra edge is worth {by_edge} logits, the order {by_order}.")
pd.DataFrame(suspects).T

# %% [markdown]
# ## What stays unexplained
#
# - A forged direction shows that the last layer can be steered by one. It does not show that the
#   model's own scores are such directions, least of all for children far from the goal.
# - We do not know what the edges pass to each other, nor why one order is favoured.
# - Hiding the colon and isolating the edges put the model in states that it never met in training.

# %% [markdown] tags=["report"]
# This says how the margin depends on distance, and not how the weights produce that. It is also of
# bare routes, in one model: its usual graphs have many routes, which share nodes.

# %% tags=["report"]
ACCOUNTS = {
    "scores": "each first step had a score that depends on its distance from the goal",
    "first to arrive": "its search stopped at the first route to arrive",
    "counting": "it counted the difference in length",
}
means = pd.DataFrame(curves).map(lambda margin: margin.value)
errors = means[list(ACCOUNTS)].sub(means["measured"], axis=0).abs().mean().sort_values()
said = (
    f"Between two bare routes, the cycle model acts as if {ACCOUNTS[errors.index[0]]}. "
    "We measure its *margin*: by how many "
    "logits it prefers the right first step to the wrong one. That account predicts the margin "
    f"with a mean error of {errors.iloc[0]:.2f}. The error is {errors.iloc[1]:.2f} if we suppose "
    f"that {ACCOUNTS[errors.index[1]]}, and {errors.iloc[2]:.2f} if we suppose that "
    f"{ACCOUNTS[errors.index[2]]}. Between routes of {LONGEST} and {LONGEST + 1} edges the margin "
    f"is {by_edge.value:.2f}, while merely reordering the list moves it by {by_order.value:.2f}."
)
if estimate(by_one[2] > 0).low <= 0.5:
    said = "This model is not shown to compare routes: even at length 2, it may be guessing."
finding(said)
