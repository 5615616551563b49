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
# # What does a pruned looped model compute?
#
# The [graphs model](depth.ipynb) runs one block again and again, and reaches farther with
# more loops. Here we write a search down as a program, and test whether that model, or a pruned
# copy of it, runs it. The [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
pruned = "pruned"  # a shipped looped model's name, or a checkpoint's path
graphs = "graphs"
n = 1000  # most tests have a tenth as many graphs
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from collections import namedtuple
from functools import partial
from random import Random

import numpy as np
import pandas as pd
from IPython.display import Markdown

import helpers
from helpers import drawing, files
from helpers.explorer.views import PATH, View
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate
from helpers.studies.looped import knowledge
from helpers.tasks import forks

sys.path.append(str(files.ROOT / "notebooks"))
from program_tests import mistakes, programs, routes, states, swaps
from program_tests.handbuilt import handbuilt
from program_tests.programs import FITTING, Run, arms

count = max(4, n // 10)

# %% [markdown] tags=["report"]
# The graphs model has six heads a block, and we have not explained its search. We explain the
# **pruned model**: the graphs model from late in its training, cut to one head a block and three
# channels, and then retrained on *arms*: equal chains from the start, one of which ends at the
# goal. (A *channel* is a part of a token's state that has one number for each node.) It learnt from
# the next-token loss alone, but with so few loops that it had to search about as fast as the
# program below does. [Other pruned copies](../docs/program.md#limits) search in other ways.

# %%
small, full = helpers.load(pruned, nodes=41), helpers.load(graphs, nodes=41)
far = {"graphs": "2 arms", "distances": 40}
scores = {
    "pruned": helpers.lookahead(small, count, **far),
    "graphs": helpers.lookahead(full, count, **far),
}
pd.concat({name: score.table for name, score in scores.items()}).droplevel(1).round(3)

# %% [markdown]
# ## The program
#
# Each edge has one token that matters, and so has the *query*: the node that the path has reached.
# A token keeps its two nodes, and a set of nodes that it knows to lie **behind** the first of them.
# In `0>1,1>2,2>3`, the edge `2>3` begins with the set {2}, and ends with {0, 1, 2}.

# %% tags=["program"]
Token = namedtuple("Token", "first own behind")


def first_block(problem):
    """An edge looks at its source, and the query at the goal. That node begins its set."""
    pairs = [*problem.edges, (problem.goal, problem.start)]
    return [Token(first, own, behind={first}) for first, own in pairs]


def loop(tokens):
    """A token looks at the earlier edges that lead into its set, and joins on their sets."""
    after = []
    for place, token in enumerate(tokens):
        looks_at = [edge for edge in tokens[:place] if edge.own in token.behind]
        behind = token.behind.union(*(edge.behind for edge in looks_at))
        after.append(token._replace(behind=behind))
    return after


def last_block(tokens, loop):
    """The query joins on sets once more, and takes an edge from its node into its set."""
    *edges, query = loop(tokens)
    children = [edge.own for edge in edges if edge.first == query.own]
    if query.own == query.first or not children:
        return None, False  # the path ends
    for child in children:
        if child in query.behind:
            return child, False
    return children[0], True  # a guess


def program(problem, loops, loop=loop):
    states = [first_block(problem)]
    for _ in range(loops):
        states.append(loop(states[-1]))
    step, guessed = last_block(states[-1], loop)
    return Run([[token.behind for token in tokens] for tokens in states], step, guessed)


# %% [markdown]
# This is *pointer doubling*: a set of four nodes joins on another of four, and then has eight. The
# program has two constants: the last block joins once more, and it guesses the child listed first.
# They were chosen on other graphs than those of the tests, and so was this pruned model, among
# [several](../docs/program.md#limits). Here is the query's set on a chain:

# %%
chain = helpers.Problem([*((k, k + 1) for k in range(9)), (0, 10)], start=0, goal=9)
run = program(chain, loops=3)
[sets[-1] for sets in run.sets], run.step

# %% [markdown]
# A token cannot see the edges listed after it. So in a shuffled list the sets grow more slowly, by
# amounts that depend on the order, and in a `backward` list by one edge a loop. That is why the
# pruned model fails on those, above. It gives the program something to be right or wrong about.
#
# ## Watch it
#
# A weighted sum of a node's three numbers tells whether it is in the model's set. The weights were
# fitted to the program's sets on eight other graphs. This graph is the first that was drawn.

# %%
(example,) = arms(small, 20, 1, "example")
view = View(small, example, token=PATH)
model_reach = view.walk.knowledge[0].reach[:, len(example.edges)]
last = int(model_reach.argmax())  # the first loop after which the set is at its largest


def frame(layer):
    fig, ax = drawing.figure(size=(7, 3))
    view.at(layer, 0, 0, PATH).paint(ax)
    drawing.graph_key(fig)
    return fig


drawing.animate([frame(layer) for layer in range(last + 1)], out, "frontier")

# %% tags=["report"]
layers = np.linspace(1, last, 4).round().astype(int).tolist()
fig, axes = drawing.figure(2, 2, (10, 4.4))
for ax, layer in zip(axes.flat, layers, strict=True):
    view.at(layer, 0, 0, PATH).paint(ax)
drawing.graph_key(fig)
described(
    fig.save(out, "frontier"),
    "The search, read from the pruned model, on two arms of 20 shuffled edges. The nodes that the "
    "query knows to lead to the goal are filled, and those in the program's set are framed.",
    headline=True,
)

# %% [markdown]
# In the explorer, press **Play**, or point at an edge to see what that edge knows.

# %%
helpers.explore(small, example)

# %% [markdown]
# ## Three tests
#
# We run each test on two controls too. A **hand-built** model has the program's loop written into
# its weights, so it should pass. A **wrong program** goes back one edge a loop, and should fail.


# %%
def single_step(tokens):
    """A token joins on only the sources of the edges that it looks at."""
    after = []
    for place, token in enumerate(tokens):
        sources = {edge.first for edge in tokens[:place] if edge.own in token.behind}
        after.append(token._replace(behind=token.behind | sources))
    return after


wrong = partial(program, loop=single_step)
models = {
    "pruned": small.resized(8, None, None),
    "hand-built": handbuilt(8, 41, 56),
    "graphs": full.resized(6, None, None),
}
CASES = [("pruned", program), ("pruned", wrong), ("hand-built", program), ("hand-built", wrong)]
cases = {f"{name}, {'wrong ' * (p is wrong)}program": (models[name], p) for name, p in CASES}
cases["graphs, program"] = models["graphs"], program
fitting, fresh = arms(small, 20, FITTING, "fit"), arms(small, 20, count, "test")

# %% [markdown]
# ### States
#
# After each loop, do the model's channels hold the program's sets? We fit a weight for each channel
# and a threshold on 16 graphs, and score the F1 of the sets so read on fresh ones. To pass, it must
# be 0.9 or more after every loop, for the edges' tokens and for the query. Two more controls are
# sets that a looser account would expect, and each gets its own fit.


# %%
def read(planner):
    batch = planner.encode_prompts(fitting + fresh)
    return batch, knowledge.channels(planner, batch)


def match(planner, program):
    sets = programs.as_tensor(program, fitting + fresh, planner.loops)
    return states.match(*channels[planner], sets)


channels = {planner: read(planner) for planner in models.values()}
f1 = {name: match(*case) for name, case in cases.items()}
sets = programs.as_tensor(program, fitting + fresh, models["pruned"].loops)
controls = {
    "pruned, another order of the edges": match(models["pruned"], programs.reordered(program)),
    "pruned, all nodes within k edges": states.match(
        *channels[models["pruned"]], states.within(fitting + fresh, sets)
    ),
}

# %% tags=["report"]
fig, axes = drawing.figure(1, 2, (10, 3), sharey=True)
shown = {name: f1[name] for name in ("pruned, program", "pruned, wrong program")} | controls
for ax, (kind, title) in zip(
    axes, {"edges": "the edges", "query": "the query"}.items(), strict=True
):
    ax.axhline(states.MARK, color="grey", ls=":", label="the mark to pass")
    series = {name.removeprefix("pruned, "): by_kind[kind] for name, by_kind in shown.items()}
    drawing.curves(ax, series, title=title, xlabel="after loop", ylabel="F1", ylim=(0, 1.04))
    ax.label_outer()
drawing.shared_key(fig)
described(
    fig,
    "How well the pruned model's channels match the program's sets, and three other accounts of "
    f"them, on {count} pairs of arms. The wrong program goes back one edge a loop.",
)

# %% [markdown]
# ### Swap
#
# Is that *all* that the channels hold? After one loop we overwrite every channel of every token,
# with one fixed pattern for a token's first node, one for its own, one for the rest of its set, and
# zero for other nodes. (Its 32 plain numbers, which name no node, stay.) Then we do so with the
# sets of an edited graph, whose arms are crossed so that the other step is right. To pass, the
# model must keep 95% of its right answers after every loop, and in the second case give the edited
# graph's. After an early loop the model can search again from the edges alone, so the table's last
# row shows where the sets matter.


# %%
def swap(planner, program):
    batch, _ = channels[planner]
    few = FITTING + max(4, count // 4)  # the graphs model is slow, and far from passing
    tested = batch[FITTING : few if planner is models["graphs"] else None]
    return swaps.kept(planner, program, batch[:FITTING], tested)


kept = {name: swap(*case) for name, case in cases.items()}
emptied = swap(models["pruned"], partial(program, loop=lambda tokens: tokens))["same graph"]
table = kept["pruned, program"] | {"control: no sets": emptied}
pd.DataFrame(table).map("{:.0%}".format).rename_axis("after loop").T

# %% [markdown]
# ### Mistakes
#
# With five loops the search often falls short. We take the length of arms at which a model gets
# *both* goals of a graph right about half the time, since a guess gets one. The program scores a
# graph from 0 to 4: for each goal, 2 if it finds the step, and 1 for a lucky guess. To pass, that
# score must tell the solved graphs from the others at an AUC of 0.8 or more. The wrong program
# only ever guesses on such arms, so a harder control is the program on another order of the edges.


# %%
def outcomes(planner):
    hasty = planner.resized(LOOPS, None, None)
    problems = arms(hasty, mistakes.half_solved(hasty, count // 2), 3 * count, "test")
    return problems, mistakes.both_right(hasty, problems)


def forecast(planner, program):
    problems, right = solved[planner]
    return mistakes.auc(mistakes.confidence(program, problems, LOOPS), right)


LOOPS = 5
solved = {planner: outcomes(planner) for planner in models.values()}
aucs = {name: forecast(*case) for name, case in cases.items()}
for name, planner in models.items():
    problems, right = solved[planner]
    print(f"{name}: arms of {len(problems[0].path) - 1}, both goals right {estimate(right):.0%}")
print("AUC on another order:", forecast(models["pruned"], programs.reordered(program)))


# %% [markdown]
# ### The verdicts


# %%
def worst(by_kind_and_loop):
    return min(score for by_loop in by_kind_and_loop.values() for score in by_loop.values())


def verdicts(name):
    scores = {"states": worst(f1[name]), "swap": worst(kept[name]), "mistakes": aucs[name]}
    marks = {"states": states.MARK, "swap": swaps.MARK, "mistakes": mistakes.MARK}
    return {test: (score.value >= marks[test], score) for test, score in scores.items()}


results = pd.DataFrame({name: verdicts(name) for name in cases}).T

# %% tags=["report"]
print(
    "States: the lowest F1 of any loop. Swap: the lowest share of right answers kept, when the "
    "program's sets replace the model's. Mistakes: the AUC of its forecast of the model's errors."
)
results.map(lambda result: f"{'passes' if result[0] else 'does not pass'}: {result[1]}")

# %% [markdown]
# ## Using it: an easy order and a hard one
#
# If the program is right, it can make the model fail without running it. We take arms that the
# model usually solves, and reorder their edges until the program fails on both goals. Then the
# reverse, on arms that are usually too long. The control is a second shuffle.


# %%
def reordering(planner, length, wanted):
    """`wanted` is the program's score for a graph: 4 if it finds both goals, and 1 if neither."""
    problems, rng = arms(planner, length, count // 2, "reorder"), Random(0)
    chosen = [mistakes.ordered_for(wanted, program, p, LOOPS, rng) for p in problems]
    again = [helpers.Problem(rng.sample(p.edges, len(p.edges)), p.start, p.goal) for p in problems]
    orders = {"as drawn": problems, "shuffled again": again, "the program's order": chosen}
    return {name: estimate(mistakes.both_right(planner, posed)) for name, posed in orders.items()}


hasty, middling = small.resized(LOOPS, None, None), len(solved[models["pruned"]][0][0].path) - 1
shorter, longer = round(0.6 * middling), round(1.4 * middling)
reordered = {
    f"arms of {shorter}, to fail": reordering(hasty, shorter, wanted=1),
    f"arms of {longer}, to succeed": reordering(hasty, longer, wanted=4),
}

# %% tags=["report"]
print(f"Graphs on which the pruned model, with {LOOPS} loops, gets both goals right:")
pd.DataFrame(reordered).T.map("{:.0%}".format)

# %% [markdown]
# ## Rival routes
#
# When both children lead to the goal, both end up in the set, and the program cannot tell which is
# nearer. The pruned model was not trained on such graphs, so here we go back to the graphs model.
# Could the program be mended by taking the child that joins the set *first*? The speed of doubling
# depends on the order of the edges, so that should often be wrong.

# %%
LENGTH, READ_AT = 8, 4
racer = full.resized(None, 2 * LENGTH + 1, 2 * LENGTH + 2)
DRAWS = {
    "open": partial(forks.rivals, length=LENGTH),
    "closed": partial(forks.rivals, length=LENGTH, closed=True),
}
rivals = {name: racer.sample(draw, count, seed="test") for name, draw in DRAWS.items()}


def first_to_arrive(problem):
    """1 if the nearer child joins the query's set first, 0 if the other does, and 1/2 for a tie."""
    sets = [tokens[-1] for tokens in program(problem, 2 * LENGTH).sets]
    near, far = (sum(child in one for one in sets) for child in routes.children(problem))
    return (1 + np.sign(near - far)) / 2


def accuracy(planner, problems):
    return estimate([*map(helpers.Problem.is_shortest, problems, planner.solve(problems))])


arrives = estimate([*map(first_to_arrive, rivals["open"])])
usual = accuracy(racer, rivals["open"])
print(f"First to arrive: {arrives:.0%} right. The model: {usual:.0%}.")

# %% [markdown]
# Another account is that the model's sets are not all or nothing, and that a node's numbers also
# say **how far** it is from the goal. We fit a weight for each channel to that distance on 16 other
# graphs, after loop 4, which we chose on such graphs as the clearest. *Closed* routes have an edge
# from the goal back to the start, so they hold two cycles.

# %%
ruler = routes.fit_distance(racer, racer.sample(DRAWS["open"], FITTING, seed="fit"), READ_AT)
read_off = {name: routes.read_distance(racer, ps, READ_AT, ruler) for name, ps in rivals.items()}

# %% [markdown]
# Does the model use that? We weaken the numbers of one route's nodes by 30%, in every token, after
# that loop. If strength stands for nearness, weakening the shorter route should turn the model to
# the longer one. The controls weaken the longer route, or the goal's arm where the other arm is a
# dead end, which shows whether so much weakening simply erases a route.

# %%
dead_ends = arms(racer, LENGTH, count, "test")
weakened = {
    "neither": usual,
    "the shorter route": routes.right_when_weakened(racer, rivals["open"], READ_AT, own=True),
    "the longer route": routes.right_when_weakened(racer, rivals["open"], READ_AT, own=False),
    "the goal's arm,\nagainst a dead end": routes.right_when_weakened(
        racer, dead_ends, READ_AT, own=True
    ),
}

# %% tags=["report"]
fig, (left, right) = drawing.figure(1, 2, (10, 3))
left.plot([1, LENGTH], [1, LENGTH], color="grey", ls=":", label="exact")
series = {f"{name} routes": routes.by_distance(table) for name, table in read_off.items()}
drawing.curves(left, series, xlabel="edges from the goal", ylabel="as read from the query")
values, lows, highs, _ = np.array([*weakened.values()]).T
right.barh([*weakened], values, xerr=[values - lows, highs - values])
right.set(xlim=(0, 1), xlabel="first step right", ylabel="weakened by 30%")
right.xaxis.set_major_formatter("{x:.0%}")
described(
    fig,
    f"How the graphs model chooses between routes of {LENGTH} and {LENGTH + 1} edges ({count} "
    f"graphs). Left: after loop {READ_AT}, the query's channels give each node's distance from the "
    "goal. Right: its choice, when one route's nodes are then weakened.",
)

# %% [markdown]
# ## Cycles
#
# The model keeps no list of the nodes that it has visited, since no step can read an earlier one.
# Nor does it need one. A set takes a node only once, so a search that comes round a cycle adds
# nothing. And a path that always steps to a nearer node cannot return. What could go wrong is that
# a node met again, the long way round, is marked as farther than it is. So we take graphs whose
# cycles are short enough for the search to have gone round them by loop 4: closed routes of 3 and 4
# edges, and small random graphs. The child that reads as nearest should be on a shortest path.
# Each kind needs its own fit: the one for long routes reads short ones badly.

# %%
CYCLES = {
    "closed routes": partial(racer.sample, partial(forks.rivals, length=3, closed=True)),
    "random graphs": partial(racer.sample, "scc", nodes=10, lengths=[3, 4, 5]),
}
posed, nearest = {name: draw(2 * count, seed="test") for name, draw in CYCLES.items()}, {}
for name, draw in CYCLES.items():
    ruler = routes.fit_distance(racer, draw(FITTING, seed="fit"), READ_AT)
    read_distances = routes.read_distance(racer, posed[name], READ_AT, ruler)
    nearest[name] = routes.nearest_is_right(posed[name], read_distances)
returns = {
    name: estimate([len(set(path)) < len(path) for path in racer.solve(problems)])
    for name, problems in posed.items()
}
table = {"forks where the nearest child is right": nearest, "paths that return to a node": returns}
pd.DataFrame(table).map(lambda share: f"{share:.0%} of {share.n}")

# %% [markdown]
# ## The answer

# %% tags=["report"]
passes = results.map(lambda result: result[0])
ours = {test: result[1].value for test, result in results.loc["pruned, program"].items()}
is_explained = passes.loc["pruned, program"].all() and not passes.loc["pruned, wrong program"].any()
verdict = "is pointer doubling" if is_explained else "is not shown to be pointer doubling"
finding(
    f"**In a copy of the graphs model, pruned to one head and retrained, the search {verdict}**: "
    "each edge keeps a set of the nodes behind it, and each loop joins those sets end to end. We "
    "chose that copy among several, with these tests in view. On chains, the "
    f"short program passes {passes.loc['pruned, program'].sum()} of 3 tests. Its match with the "
    f"model's state is an F1 of at least {ours['states']:.2f} after every loop. Put in place of "
    f"that state, it keeps at least {ours['swap']:.0%} of the right answers. It foretells the "
    f"model's mistakes at an AUC of {ours['mistakes']:.2f}. The graphs model itself passes "
    f"{passes.loc['graphs, program'].sum()} of the 3.",
    headline=True,
)

# %% tags=["report"]
theirs = [test for test, passed in passes.loc["graphs, program"].items() if passed]
Markdown(
    f"**What is left.** Of those tests, the unpruned model passes {listed(theirs)}. The program "
    "also has no distances, so it cannot choose between rival routes. The unpruned model gets "
    f"{weakened['neither'].value:.0%} of those right, and once the shorter route's nodes are "
    f"weakened, {weakened['the shorter route'].value:.0%}. We have not written down how its heads "
    "work out those strengths. Saparov et al. (arXiv:2412.04703) had already found sets of "
    "reachable nodes that expand in each layer, and Brinkmann et al. (arXiv:2402.11917) the "
    "backward search."
)
