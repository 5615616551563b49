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

# %% [markdown] tags=["evidence"]
# # What program does the model run?
#
# The paper follows the tree model's search back from the goal for three layers, and ends "still
# pretty confused" about layers 4 and 5 and the MLPs. We read what each token knows, and then test
# each answer by changing the model as it runs.

# %% [markdown]
# The *fork* is the prompt's last token, where the model must choose between the start's children.
# Its *margin* is the right child's logit less the wrong one's.

# %% tags=["parameters"]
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
from IPython.display import Markdown

import helpers
from helpers import drawing, files
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.running.findings import described, finding, listed, listing
from helpers.stats import estimate
from helpers.studies.programs import stored
from helpers.tasks import forks

sys.path.append(str(files.ROOT / "notebooks"))
from program_tests import edits, picture, readings
from program_tests.edits import margins, wrong_branch
from program_tests.verdicts import judge, table

trees, cycles = helpers.load("trees"), helpers.load("scc")
program, of_cycles = stored.load("trees"), stored.load("scc")
runs = stored.runs()
count, SEED = max(8, n // 5), "report"


@cache
def draw(planner, family, **shape):
    return planner.encode_prompts(planner.sample(partial(family, **shape), count, seed=SEED))


rivals = partial(draw, cycles, forks.rivals)
one_route = partial(draw, cycles, forks.star, arms=2)

# %% [markdown]
# **One rule judges the tests,** which were fixed on other graphs. A claim *holds* if an edit has
# its predicted outcome in over half of the graphs, and its control in under a quarter, by the whole
# of each 95% interval. It is *refuted* if a whole interval is on the wrong side.
#
# ## What does each token know?
#
# Rename a graph's nodes, and a token's state changes in a simple way: it is nearly a sum, with a
# direction for each node that the token holds. Each family of such directions is a variable for a
# set of nodes, which we call a [*channel*](../docs/channels.md) and name for its writer.

# %%
found = helpers.channels(trees)
twins = draw(trees, forks.star, arms=2, length=7)  # two equal arms, with the goal at the end of one
right_arm, wrong_arm = edits.arms(twins)
held = found.read(twins)  # by tree, layer, token, channel and node
print(found)
found.table(twins.problems[0]).filter(like="head", axis=0)[list(twins.problems[0].path)].round(1)

# %% [markdown]
# That is the fork's state, along one path. A head scores an edge by a sum of *terms*, each the
# overlap of a channel of the fork with one of the edge. The model's weights give the strongest.

# %%
terms = pd.DataFrame({k: readings.main_term(found, twins, held, k) for k in range(1, 6)}).T
terms.rename_axis("layer")

# %% [markdown]
# The picture puts that table into words. Its colours are the model's own channels, on the first
# tree that was drawn. Its code is from a program that we fit to the model, further on.

# %% tags=["report"]
described(
    picture.draw_search(found, twins[:1], terms, program, runs.loc["trees"]).save(out, "program"),
    "The tree model chooses between two branches by searching back from the goal. Left: the nodes "
    "that each of its layers marks, on one tree. Right: what that layer does, in words and in the "
    "program that we fitted to the model. There, “own” is a token's own node, and “look” is "
    "attention: the softmax of the scores.",
    headline=True,
)

# %% [markdown]
# **Does the model use what the channels hold?** We *mirror* the fork's channels: each node trades
# its values with the node as deep in the other arm. The model should then prefer the wrong child.
# The control is as large a change in a random direction.


# %%
def in_stream(values):
    return values.flatten(2) @ found.directions.flatten(0, 1)


def named(*beginnings):
    return torch.tensor([name.startswith(beginnings) for name in found.names])


def mirrored(layer):
    """The change to every channel of every token, as they enter a layer."""
    return edits.exchange(held[:, layer - 1], right_arm, wrong_arm)


def steer(layer):
    change, site = in_stream(mirrored(layer)), Site("resid_pre", layer, twins.path)
    both = change, edits.at_random(change)
    return judge(*(margins(trees, twins, [Edit(site, each, add=True)]) < 0 for each in both))


steering = {f"the search can be steered before layer {k}": steer(k) for k in range(1, 6)}
table(steering)

# %% [markdown]
# ## What do layers 4 and 5 match and copy?
#
# Edges read each other too, so each learns some nodes *above* it (nearer the root) and *below* it.
# Our claim is that both layers do one thing. **They look for an edge that has a node already found
# at or below it, and copy the nodes at or above it.** One look can so cover several edges. We
# mirror a part of the channels, as only one input of one head sees them:
#
# | input | we mirror | it should | control |
# | --- | --- | --- | --- |
# | query | what the fork has found | attend more to the wrong arm | a random change |
# | keys | each edge's target, and nodes below | do the same | mirror the nodes above |
# | values | each edge's target, and nodes above | prefer the wrong child | mirror those below |
#
# If so, far goals need the edges' own reading. Stopping it should halve the margin for a goal 7
# edges away. The control is a goal 3 edges away.

# %%
below = edits.steps_below(twins, trees.config.nodes)
on_wrong_arm = twins.edges(lambda problem, edge: edge[1] not in problem.path)
on_right_arm = twins.edges() & ~on_wrong_arm


def attention(layer, keys, changes=()):
    pattern = activations(trees, twins, "pattern", layer, at=twins.answer, edits=changes)
    return (pattern[:, 0] * keys).sum(1)


def looks_away(layer, changes):
    return attention(layer, on_wrong_arm.float() - on_right_arm.float(), changes) > 0


def match_and_copy(layer):
    change = mirrored(layer)
    whole = in_stream(change)
    query = partial(edits.only_into, Site("q", layer), twins.path)

    def part(name, nodes):
        return edits.only_into(Site(name, layer), twins.edges(), in_stream(change * nodes))

    queries = [looks_away(layer, query(each)) for each in (whole, edits.at_random(whole))]
    keys = [looks_away(layer, part("k", nodes)) for nodes in (below >= 0, below < 0)]
    values = [margins(trees, twins, part("v", nodes)) < 0 for nodes in (below <= 0, below > 0)]
    return {
        f"layer {layer} asks for the nodes found": judge(*queries),
        f"layer {layer} matches at or below an edge": judge(*keys),
        f"layer {layer} copies at or above it": judge(*values),
    }


# %%
def halved_by_isolation(batch):
    return margins(trees, batch, edits.isolate_edges(trees, batch)) < margins(trees, batch) / 2


near = draw(trees, forks.star, arms=2, length=3)
late = match_and_copy(4) | match_and_copy(5)
late["far goals need the edges' reading"] = judge(*map(halved_by_isolation, (twins, near)))
table(late)

# %% [markdown]
# ## What does each MLP do?
#
# First we replace each one's output with its mean over trees, whose goals are 2 to 13 edges away.

# %%
deep = trees.encode_prompts(trees.sample("deep", count, seed=SEED, lengths=range(2, 14)))


def steps_to(batch, depth, changes):
    """Whether the model's answer is the path's node at that depth."""
    wanted = batch.step_ids([problem.path[depth] for problem in batch.problems])
    return intervene(trees, batch, changes).argmax(-1) == wanted


def right_without(*layers):
    return steps_to(deep, 1, [Edit(Site("mlp_out", layer), "mean") for layer in layers])


without = {"no MLP": right_without()} | {f"MLP {k}": right_without(k) for k in range(6)}
pd.DataFrame({name: {"right": f"{estimate(right):.0%}"} for name, right in without.items()})

# %% [markdown]
# - **MLP 0 only restates a token's two nodes.** With a fixed mix of the channels before it in its
#   place, the model should stay right. Control: its mean.
# - **MLPs 1, 2 and 4 are spare.** It should stay right without all three. Control: the other three.
# - **MLP 3 repeats the nodes found, for layer 4.** Mirroring its channels in that layer's query
#   should move 0.1 of the attention or more to the wrong arm. Control: a random change.
# - **MLP 5 lets only a child through.** If it alone is told that the path's next node but one is a
#   child, the model should jump there. Control: the same edit in the wrong arm.


# %%
def restated():
    """MLP 0's output, rebuilt by a mix that is fitted on the twin trees."""
    before, own = named("token", "head 0"), named("MLP 0")
    fitted = held[:, 0].movedim(2, -1).flatten(0, 2)
    mix = torch.linalg.lstsq(fitted[:, before], fitted[:, own], driver="gelsd").solution
    values = torch.einsum("ptcn,cd->ptdn", found.read(deep)[:, 0][:, :, before], mix)
    rebuilt = values.flatten(2) @ found.directions[own].flatten(0, 1)
    usual = activations(trees, deep, "mlp_out", 0).mean(0)
    return [Edit(Site("mlp_out", 0), usual + rebuilt - rebuilt.mean(0))]


def misleads(change):
    changes = edits.only_into(Site("q", 4), twins.path, change)
    return attention(4, on_wrong_arm, changes) > attention(4, on_wrong_arm) + 0.1


def jumps(arm):
    """Layer 3's channels mark the fork's children. The arm's child and grandchild trade marks."""
    change = edits.exchange(held[:, 4], arm[:, [1]], arm[:, [2]])
    change = in_stream(change * named("head 3", "MLP 3")[:, None])
    return steps_to(twins, 2, edits.only_into(Site("mlp_out", 5), twins.path, change))


in_mlp_3 = in_stream(mirrored(4) * named("MLP 3")[:, None])
mlps = {
    "MLP 0 restates a token's nodes": judge(steps_to(deep, 1, restated()), without["MLP 0"]),
    "MLPs 1, 2 and 4 are spare": judge(right_without(1, 2, 4), right_without(0, 3, 5)),
    "MLP 3 repeats the nodes found": judge(misleads(in_mlp_3), misleads(edits.at_random(in_mlp_3))),
    "MLP 5 lets only a child through": judge(jumps(right_arm), jumps(wrong_arm)),
}
table(mlps)

# %% [markdown]
# ## What ends the path?
#
# Layer 3 looks for edges whose source is the present node. The colon keeps the goal in the channel
# in which an edge keeps its source, so it looks like an edge out of the goal. Our claim is that
# **at the goal, layer 3 finds the colon, and MLP 3 turns that into the ending.** We take paths that
# are two steps short of their goal. Each of these edits should end them:
#
# - At the colon and the last token, write the present node as the goal. Control: the node before.
# - Make layer 3 attend to the colon. Control: layer 2.
# - Give MLP 3's output from a run whose goal is this node. Control: any one other MLP's.

# %%
far = trees.sample("deep", count, seed=SEED, lengths=range(5, 14))
arrived = trees.encode([helpers.Problem(p.edges, p.start, p.path[-3]) for p in far])
going = trees.encode(far, arrived.paths)
last = going.at(going.last)


def ends(changes):
    return ~trees.encoder.goes_on(intervene(trees, going, changes).argmax(-1))


def as_goal(place):
    nodes = torch.eye(trees.config.nodes)[[path[place] for path in going.paths]]
    usual = held[:, 0, -1, named("head 0")].amax(-1).mean()  # the goal's own value
    return [found.write(going, "head 0.0", usual * nodes[:, None], last | going.colon, layer=0)]


def from_arrived(*layers):
    return [Edit(Site("mlp_out", layer, last), arrived) for layer in layers]


REST = (0, 1, 2, 4, 5)
by_another = torch.stack([ends(from_arrived(layer)) for layer in REST]).any(0)
by_the_rest = estimate(ends([*from_arrived(*REST), Edit(Site("mlp_out", 3, last), going)]))
to_colon = partial(edits.hide, going, ~going.colon)
stopping = {
    "it ends if the goal's channel holds this node": judge(ends(as_goal(-1)), ends(as_goal(-2))),
    "it ends if layer 3 reads the colon": judge(ends(to_colon(3)), ends(to_colon(2))),
    "MLP 3 writes the ending": judge(ends(from_arrived(3)), by_another),
}
table(stopping)

# %% [markdown]
# ## How does the cycle model compare routes?
#
# We give it two *rival routes* to the goal, of which one is an edge longer. Our claim is that it
# searches back along both at once, and **takes the child that the search reaches more strongly**.
# Head 5.3 (layer 5, head 3) makes the last hop, to the edge out of a child.
#
# - At 4 edges against 5, we give the fork the output of heads 4.1 and 5.3 from a graph in which the
#   other route is shorter. It should prefer the wrong child. Control: those layers' other heads.
# - At 7 against 8, we make head 5.3 read the edge out of the wrong child. It should prefer that
#   child. Control: the edge out of the right one.
# - The colon helps to compare. At 4 against 5, hiding it from the fork should cost a quarter of the
#   margin. Control: one route beside a dead end, where there is nothing to compare.

# %%
short, long = rivals(length=4), rivals(length=7)
flipped = cycles.encode_prompts([edits.flip(problem) for problem in short.problems])
CARRIERS, OTHERS = [(4, 1), (5, 3)], [(4, 0), (4, 2), (4, 3), (5, 0), (5, 1), (5, 2)]


def turned_by(heads):
    patches = [Edit(Site("z", layer, short.path, head), flipped) for layer, head in heads]
    return margins(cycles, short, patches) < 0


def out_of_child(batch, wrong):
    edges = batch.edges(lambda p, edge: edge[0] == (wrong_branch(p) if wrong else p.path)[1])
    return edges & batch.part("target")


def turned_by_reading(wrong):
    return margins(cycles, long, edits.hide(long, ~out_of_child(long, wrong), 5, head=3)) < 0


def hide_colon(batch):
    return [edit for layer in range(6) for edit in edits.hide(batch, batch.colon, layer)]


def needs_colon(batch):
    return margins(cycles, batch, hide_colon(batch)) < 0.75 * margins(cycles, batch)


comparing = {
    "heads 4.1 and 5.3 carry the difference": judge(turned_by(CARRIERS), turned_by(OTHERS)),
    "head 5.3's edge decides": judge(turned_by_reading(True), turned_by_reading(False)),
    "the colon helps to compare": judge(needs_colon(short), needs_colon(one_route(length=4))),
}
table(comparing)

# %% [markdown]
# If each child has a strength that falls with its distance, margins add up: that of 3 edges against
# 5 is that of 3 against 4 plus that of 4 against 5. To pass, this must have under half the error of
# the account that the first route to arrive wins, however long the other is.

# %%
by_one = {k: margins(cycles, rivals(length=k)) for k in range(2, 8)}
by_two = {k: estimate(margins(cycles, rivals(length=k, longer_by=2))) for k in range(2, 7)}
added = {k: estimate(by_one[k] + by_one[k + 1]) for k in by_two}
first = {k: estimate(by_one[k]) for k in by_two}
accounts = {"if margins add up": added, "if the first to arrive wins": first}
errors = [[abs(each[k].value - by_two[k].value) for k in by_two] for each in (added, first)]
adding, arriving = torch.tensor(errors).mean(1)
print(f"Margins {'do' if adding < arriving / 2 else 'do not'} add up.")
print(f"The error is {adding:.2f} logits, against {arriving:.2f} if the first to arrive wins.")


# %%
def last_hop(length, wrong):
    batch = rivals(length=length)
    pattern = activations(cycles, batch, "pattern", 5, at=batch.answer)[:, 3]
    return estimate((pattern * out_of_child(batch, wrong)).sum(1))


sides = {"to the edge out of the right child": False, "out of the wrong child": True}
hops = {name: {k: last_hop(k, wrong) for k in range(3, 8)} for name, wrong in sides.items()}
fig, (left, right) = drawing.figure(1, 2, (10, 3.2))
xlabel = "edges in the shorter route"
drawing.curves(left, {"measured": by_two} | accounts, xlabel=xlabel, ylabel="margin, in logits")
drawing.curves(right, hops, xlabel=xlabel, ylabel="head 5.3's attention", ylim=(0, None))
described(
    fig,
    f"The cycle model between rival routes, on {count} graphs a point, with 95% intervals. Left: "
    "its margin against a route two edges longer. Right: head 5.3, against one an edge longer.",
)

# %% [markdown]
# **Why does it fail at 7 against 8?** So far out, the search gets through only by what edges have
# read of each other, and an edge can read only those listed before it. So we list one route
# backward and the other forward, and then the reverse. If order is the cause, that moves the margin
# more than the extra edge does, by their whole intervals. And it should move it less than half as
# much once edges cannot read each other. The control hides the colon instead.


# %%
def by_order(make_edits):
    """The margin with the shorter route listed backward, less that with the longer one so."""
    listings = ([edits.relist(p, shorter) for p in long.problems] for shorter in (True, False))
    first, second = (
        margins(cycles, b, make_edits(b)) for b in map(cycles.encode_prompts, listings)
    )
    return first - second


worth = {
    "the extra edge": by_one[7],
    "the order": by_order(lambda batch: ()),
    "the order, with edges isolated": by_order(partial(edits.isolate_edges, cycles)),
    "the order, with the colon hidden": by_order(hide_colon),
}
worth = {name: estimate(moved) for name, moved in worth.items()}
edge, order, isolated, no_colon = worth.values()
order_wins = order.low > edge.high and isolated.high < order.low / 2 < no_colon.low
right_at_7, alone = estimate(by_one[7] > 0), estimate(margins(cycles, one_route(length=7)) > 0)
print(f"Right at 7 against 8: {right_at_7:.0%}. On one route of 7, beside a dead end: {alone:.0%}.")
pd.DataFrame({f"logits, on {count} graphs": worth}).map(str)

# %% [markdown]
# ## What the edits show


# %% tags=["report"]
def all_hold(results):
    verdicts = [result["verdict"] for result in results.values()]
    refuted = f", {verdicts.count('refuted')} refuted" if "refuted" in verdicts else ""
    return f"{verdicts.count('holds')} of {len(verdicts)} tests hold{refuted}"


finding(
    "**The tree model grows a set of nodes back from the goal.** Layers 1 and 2 add one node each, "
    "and layer 3 finds the fork's children. Layers 4 and 5 jump several edges at once, since an "
    "edge has by then read some of those above it. The last MLP lets only a child be the answer. "
    "We tested this account by "
    f"editing the model as it runs: {all_hold(steering | late | mlps | stopping)}.\n\n"
    "We also fitted a program to each model's insides, and set five tests of how closely it "
    f"follows them. The cycle model's program passes {of_cycles.tests.passed.sum()}, and the tree "
    f"model's, which is printed here, passes {program.tests.passed.sum()}.",
    headline="**We can read what the model knows, and print its program.** Fitted to the tree "
    f"model's insides, these {len(program.source.splitlines())} lines of Python find "
    f"{program.tests['program'].iloc[0].value:.1%} of paths, though they only approximate it.",
)

# %% tags=["evidence"]
Markdown(
    f"- Writing other nodes into the set steers the search ({all_hold(steering)}).\n"
    "- Layers 4 and 5 find an edge that leads towards the set, and add the nodes above that edge "
    f"({all_hold(late)}).\n"
    "- MLP 0 restates each token's nodes, MLP 3 repeats the set for layer 4, and MLP 5 lets only a "
    f"child through. The other MLPs can be removed ({all_hold(mlps)}).\n"
    "- The path ends when layer 3 looks for an edge onward, and finds the prompt's colon instead "
    f"({all_hold(stopping)})."
)

# %% tags=["evidence"]
Markdown(
    "Our account of **the cycle model** is that it takes the child that its search reaches more "
    f"strongly ({all_hold(comparing)}). "
    f"Between routes of 7 and 8 edges it is right in {right_at_7:.0%} of cases, so near-ties "
    "far from the goal are its weak spot. There the "
    f"list's order {'outweighs' if order_wins else 'is not shown to outweigh'} a route's length: "
    f"it moves the choice by {order.value:.2f} logits, and the extra edge {edge.value:.2f}."
)

# %% [markdown] tags=["evidence"]
# ## The whole program
#
# `helpers.decompile` [fits a short program](../docs/channels.md#programs) to an unchanged model.
# Its variables are sets of nodes. Five tests on fresh problems ask whether it is the model's own.
# They have 95% intervals, beside two controls: a program fitted to the model's answers alone,
# and that of another training run. The third test makes the model attend as the program says. The
# fourth compares the variables with the sets that the model holds, where 1 is a perfect match. The
# fifth switches a head off in both, and asks if the same problems fail, where 0.5 is a guess.


# %% tags=["evidence"]
def in_digits(cell):
    if not isinstance(cell, tuple):
        return cell
    return f"{cell:.3f}" if cell.n else "not run"


tests = pd.concat({"tree model": program.tests, "cycle model": of_cycles.tests})
tests.map(in_digits)

# %% [markdown]
# `python scripts/decompile_models.py` stored these programs and scores. The first test has 1,000
# problems, and the others 500. The targets were fixed first, but the fit's settings were chosen on
# these two models, with other problems. The fit aims at the second and fourth tests. It also sees
# runs in which one head has a quarter to three quarters of its strength. So the last test, in which
# a head has none, asks it only to go further.
#
# A test is evidence that a program is this very model's only if the controls fall short in it.

# %%
CONTROLS = ["fitted to the answers alone", "from another seed"]


def beats(row):
    """The controls whose whole interval is below the program's."""
    return listed(name for name in CONTROLS if row[name].high < row["program"].low)


tests.apply(beats, axis=1).to_frame("the controls that it beats")

# %% [markdown]
# ### How much is left?
#
# **Attention.** A program treats all labels alike, and the model does not: its attention shifts
# when the same tree is renamed. So about the best that any such program can do is the model's own
# mean over other namings. That is the *ceiling*.

# %%
shared = readings.shared_attention(found, deep, program.patterns(deep.problems))
shared = {name: [estimate(layer) for layer in each.T] for name, each in shared.items()}
print(f"The share of the fork's attention that is foretold, by layer, on {count} deep trees:")
pd.DataFrame({name: [*map(str, layers)] for name, layers in shared.items()}).T

# %% [markdown]
# **Failures.** Here is how often the first step is right with one head off. Where the program falls
# further than the tree model, it lacks some of the model's ways to make up for the loss.

# %%
stored.with_heads_off("trees").map("{:.0%}".format)

# %% tags=["evidence"]
ours, ceiling = shared.values()
worst = min(range(6), key=lambda layer: ours[layer].value)
_, _, _, r_squared, _ = program.tests["program"]
Markdown(
    f"**What is left.** The cycle model's program passes {of_cycles.tests.passed.sum()} of the "
    f"five tests, and the tree model's {program.tests.passed.sum()}. That one's variables miss "
    f"{1 - r_squared.value:.0%} of the variance in what the heads write. It is weakest in layer "
    f"{worst}, where it foretells {ours[worst].value:.0%} of the attention on deep trees. The "
    "model's attention also shifts with the nodes' names, which a program ignores, so the ceiling "
    f"is about {ceiling[worst].value:.0%}."
)

# %% [markdown]
# ### Do other models run the same program?
#
# The script decompiles other training runs with no change. They are `quick` ones, which are shorter
# than the shipped models' runs. One is trained without growing its trees. Here is every stored run.

# %%
runs.filter(regex="^(?!layer)").map(in_digits)

# %% [markdown]
# Here is the attention that each one's program shares with it, by layer. Then comes each layer's
# *main term*, which most raises the scores of the tokens that the fork reads. It is blank where no
# one term raises them much.

# %%
stored.attention().map(lambda share: f"{share.value:.2f}")

# %%
main = runs.filter(like="trees", axis=0).filter(regex="^layer [1-9]")
main

# %% tags=["evidence"]
shipped = main.loc["trees"]
is_alike = (main == shipped) & (shipped != "")
seeds = is_alike.filter(like="seed", axis=0)
in_all = [layer.split()[1] for layer in seeds if seeds[layer].all()]
others = [layer for layer in seeds if not seeds[layer].all()]
Markdown(
    f"**Other training runs.** We decompiled {len(seeds)} more tree models alike. In layers "
    f"{listed(in_all)}, all their programs pick edges mainly by the same comparison as this one, "
    f"but not in {listed(others)}. Like this model, they began training with two layers and gained "
    "the rest. A model that had all six from the start is alike in "
    f"{is_alike.loc['trees-quick-no-growth'].sum()} layers."
)

# %% [markdown]
# The [hand-built models](circuits.ipynb) have known programs, so they test the decompiler itself.
# The script checks that the same layers copy the goal, go back and pick, and that no other writes.
# That check was mended after its first run.

# %%
differences = files.read_record(files.ROOT / "data" / "handbuilt-programs.json")["differences"]
wrong = {name: faults for name, faults in differences.items() if faults}
print(f"{len(differences) - len(wrong)} of {len(differences)} are given back.", wrong or "")

# %% [markdown]
# ### The programs
#
# A fitted term can stand in for another that picks the same edges. So where a program differs from
# the edits above, trust the edits. Its `stop` line is one such case: it compares the present node
# with the goal directly, where the model does that by way of layer 3 and the colon.

# %% tags=["report"]
listing(program.source, "The tree model's program")

# %% tags=["evidence"]
listing(of_cycles.source, "The cycle model's program")

# %% [markdown]
# ## Doubling, seen through its channels
#
# `load("pruned")` is [an earlier graphs model](../docs/models.md) that was cut to one head and
# **retrained**, so it says little about the original. It runs one block in a loop. On a chain that
# is listed forward, each edge joins on the set of the edge that it reads, and so does the query:
# its set should double in each loop. With the edges isolated, it should hold no node over 3 edges
# back after loop 3 (no value above 0.3). The control is the intact model.

# %%
pruned = helpers.load("pruned", nodes=16, edges=16, loops=5)
looped = helpers.channels(pruned)
chain = [*pairwise(range(15)), (0, 15)], 0, 14
chains = pruned.encode_prompts(pruned.sample(lambda rng: chain, count, seed=SEED, order="forward"))
changes = {"intact": (), "edges isolated": edits.isolate_edges(pruned, chains)}
labels = torch.tensor([[looped.label_of(p)[node] for node in p.path] for p in chains.problems])
between = labels.flip(1)[:, None, 1:-1]  # from the goal's parent back to the start's child
sets = {name: looped.read(chains, each)[:, 1:-1, -1].amax(2) for name, each in changes.items()}
sets = {name: values.take_along_dim(between, -1) for name, values in sets.items()}
intact, cut_off = (values[:, 2, 3:].amax(1) < 0.3 for values in sets.values())
print(table({"doubling needs the edges' sets": judge(cut_off, intact)}))
for name, values in sets.items():
    print(f"Nodes held after each loop, {name}:", (values.mean(0) > 0.3).sum(1).tolist())
loops, back = pd.RangeIndex(1, 6, name="after loop"), pd.RangeIndex(1, 14, name="edges back")
panels = {name: pd.DataFrame(each.mean(0), loops, back) for name, each in sets.items()}
described(
    drawing.heatmaps(panels, "the node's largest value"),
    f"The query's channels in the pruned model, averaged over {count} namings of a chain.",
)

# %% [markdown]
# ## Limits

# %%
Markdown(
    f"- The channels explain {found.explained[:-1].min():.0%} or more of what renaming changes "
    f"before the tree model's last layer, and {found.explained[-1]:.0%} after it.\n"
    f"- The other five MLPs together, without MLP 3, can end {by_the_rest:.0%} of paths.\n"
    "- We do not know why the cycle model favours one order of the list.\n"
    "- Most tests use bare arms or routes, and edits make states that training never did."
)

# %% [markdown]
# Two more findings on the tree model are not rerun here. Their notebooks are in commit 682dfcc.
# Given a goal that is absent, it prefers the larger branch 72% [69, 76] of the time (`far-goals`).
# And naming the nodes that each layer depends on passed causal scrubbing, with an error of 0.02
# (`scrubbing`).

# %% [markdown] tags=["evidence"]
# **Earlier work.** We read a set of nodes as a sum of directions, which we call a *channel*. That
# is a tensor product representation, as fitted by McCoy et al. (arXiv:1812.08718) and Lee et al.
# (arXiv:2605.09967). arXiv:2602.08857 turns small transformers into programs in the language RASP.
# Brinkmann et al. (arXiv:2402.11917) found the backward search in a tree
# model, and Saparov et al. (arXiv:2412.04703) sets of reachable nodes that expand in each layer.

# %% [markdown]
# Next, [goals](goals.ipynb) writes a new goal into the model's channels.
