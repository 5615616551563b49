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
# # What program does the model run?
#
# The paper follows the tree model's search back from the goal for three layers, and ends "still
# pretty confused" about layers 4 and 5 and the MLPs. We read what each token knows, and then test
# each answer by changing the model as it runs. The *fork* is the prompt's last token, where the
# model must choose between the start's children. Its *margin* is the right child's logit less the
# wrong one's.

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
from IPython.display import Markdown, display

import helpers
from helpers import drawing, files
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.running.findings import described, finding
from helpers.stats import estimate
from helpers.studies.programs import stored
from helpers.tasks import forks

sys.path.append(str(files.ROOT / "notebooks"))
from program_tests import edits, readings
from program_tests.edits import margins, wrong_branch
from program_tests.verdicts import judge, table

trees, cycles = helpers.load("trees"), helpers.load("scc")
count, SEED = max(8, n // 5), "report"


@cache
def draw(planner, family, **shape):
    return planner.encode_prompts(planner.sample(partial(family, **shape), count, seed=SEED))


rivals = partial(draw, cycles, forks.rivals)
one_route = partial(draw, cycles, forks.star, arms=2)

# %% [markdown] tags=["report"]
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

# %% tags=["report"]
terms = pd.DataFrame({k: readings.main_term(found, twins, held, k) for k in range(1, 6)}).T
described(
    readings.draw_search(found, twins[:1], terms).save(out, "program"),
    "The tree model's search, as its channels hold it, on the first tree that was drawn. Left: the "
    "nodes that each layer's head copies to the fork. Right: the strongest term by which that head "
    f"picks its edges, over {count} such trees.",
    headline=True,
)

# %% [markdown] tags=["report"]
# **Does the model use what the channels hold?** We *mirror* the fork's channels: each node trades
# its values with the node as deep in the other arm. The model should then prefer the wrong child.
# The control is as large a change in a random direction.


# %% tags=["report"]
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

# %% [markdown] tags=["report"]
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


# %% tags=["report"]
def halved_by_isolation(batch):
    return margins(trees, batch, edits.isolate_edges(trees, batch)) < margins(trees, batch) / 2


near = draw(trees, forks.star, arms=2, length=3)
late = match_and_copy(4) | match_and_copy(5)
late["far goals need the edges' reading"] = judge(*map(halved_by_isolation, (twins, near)))
table(late)

# %% [markdown] tags=["report"]
# ## What does each MLP do?
#
# First we replace each one's output with its mean over trees, whose goals are 2 to 13 edges away.

# %% tags=["report"]
deep = trees.encode_prompts(trees.sample("deep", count, seed=SEED, lengths=range(2, 14)))


def steps_to(batch, depth, changes):
    """Whether the model's answer is the path's node at that depth."""
    wanted = batch.step_ids([problem.path[depth] for problem in batch.problems])
    return intervene(trees, batch, changes).argmax(-1) == wanted


def right_without(*layers):
    return steps_to(deep, 1, [Edit(Site("mlp_out", layer), "mean") for layer in layers])


without = {"no MLP": right_without()} | {f"MLP {k}": right_without(k) for k in range(6)}
pd.DataFrame({name: {"right": f"{estimate(right):.0%}"} for name, right in without.items()})

# %% [markdown] tags=["report"]
# - **MLP 0 only restates a token's two nodes.** With a fixed mix of the channels before it in its
#   place, the model should stay right. Control: its mean.
# - **MLPs 1, 2 and 4 are spare.** It should stay right without all three. Control: the other three.
# - **MLP 3 repeats the nodes found, for layer 4.** Mirroring its channels in that layer's query
#   should move 0.1 of the attention or more to the wrong arm. Control: a random change.
# - **MLP 5 lets only a child through.** If it alone is told that the path's next node but one is a
#   child, the model should jump there. Control: the same edit in the wrong arm.


# %% tags=["report"]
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

# %% [markdown] tags=["report"]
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

# %% tags=["report"]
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

# %% [markdown] tags=["report"]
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

# %% tags=["report"]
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

# %% [markdown] tags=["report"]
# If each child has a strength that falls with its distance, margins add up: that of 3 edges against
# 5 is that of 3 against 4 plus that of 4 against 5. To pass, this must have under half the error of
# the account that the first route to arrive wins, however long the other is.

# %% tags=["report"]
by_one = {k: margins(cycles, rivals(length=k)) for k in range(2, 8)}
by_two = {k: estimate(margins(cycles, rivals(length=k, longer_by=2))) for k in range(2, 7)}
added = {k: estimate(by_one[k] + by_one[k + 1]) for k in by_two}
first = {k: estimate(by_one[k]) for k in by_two}
accounts = {"if margins add up": added, "if the first to arrive wins": first}
errors = [[abs(each[k].value - by_two[k].value) for k in by_two] for each in (added, first)]
adding, arriving = torch.tensor(errors).mean(1)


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

# %% [markdown] tags=["report"]
# **Why does it fail at 7 against 8?** So far out, the search gets through only by what edges have
# read of each other, and an edge can read only those listed before it. So we list one route
# backward and the other forward, and then the reverse. If order is the cause, that moves the margin
# more than the extra edge does, by their whole intervals. And it should move it less than half as
# much once edges cannot read each other. The control hides the colon instead.


# %% tags=["report"]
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

# %% [markdown] tags=["report"]
# ## The whole program
#
# `helpers.decompile(planner)` [fits a short program](../docs/channels.md) over such variables to a
# model's attention and logits, and leaves the model as it is. Here is its result for the tree
# model, as stored by `python scripts/decompile_models.py`. A fitted term can stand in for another
# that picks the same edges, so where they differ from the figure's, trust the edits above.

# %% tags=["report"]
program, of_cycles = stored.load("trees"), stored.load("scc")
display(Markdown(f"```python\n{program.source}\n```"))
tests = pd.concat({"tree model": program.tests, "cycle model": of_cycles.tests})
tests.map(lambda cell: (f"{cell:.3f}" if cell.n else "none") if isinstance(cell, tuple) else cell)

# %% [markdown] tags=["report"]
# **How much is left?** A program treats all labels alike, and the model does not: its attention
# shifts when the same tree is renamed. So about the best that any such program can do is the
# model's own mean over other namings. That is the *ceiling*.

# %% tags=["report"]
shared = readings.shared_attention(found, deep, program.patterns(deep.problems))
shared = {name: [estimate(layer) for layer in each.T] for name, each in shared.items()}
print(f"The share of the fork's attention that is foretold, by layer, on {count} trees:")
pd.DataFrame({name: [*map(str, layers)] for name, layers in shared.items()}).T

# %% tags=["report"]
runs = stored.runs()
display(runs.map(str).T)
main = runs.filter(like="trees", axis=0).filter(regex="^layer [1-9]")
tops = {layer: column.value_counts() for layer, column in main.items()}
said = "; ".join(f"{layer}, `{top.index[0]}` in {top.iloc[0]}" for layer, top in tops.items())
Markdown(f"**Of {len(main)} tree models, decompiled alike,** so many share a main term: {said}.")

# %% [markdown] tags=["report"]
# ## Doubling, seen through its channels
#
# `load("pruned")` is [an earlier graphs model](../docs/models.md) that was cut to one head and
# **retrained**, so it says little about the original. It runs one block in a loop. On a chain that
# is listed forward, each edge joins on the set of the edge that it reads, and so does the query:
# its set should double in each loop. With the edges isolated, it should hold no node over 3 edges
# back after loop 3 (no value above 0.3). The control is the intact model.

# %% tags=["report"]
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
loops, back = pd.RangeIndex(1, 6, name="after loop"), pd.RangeIndex(1, 14, name="edges back")
panels = {name: pd.DataFrame(each.mean(0), loops, back) for name, each in sets.items()}
described(
    drawing.heatmaps(panels, "the node's largest value"),
    f"The query's channels in the pruned model, averaged over {count} namings of a chain.",
)


# %% tags=["report"]
def all_hold(results):
    verdicts = [result["verdict"] for result in results.values()]
    refuted = f", {verdicts.count('refuted')} refuted" if "refuted" in verdicts else ""
    return f"{verdicts.count('holds')} of {len(verdicts)} tests hold{refuted}"


finding(
    "We edited the tree model as it runs, to test this account. **It grows a set of nodes back "
    f"from the goal** ({all_hold(steering)}). Layers 4 and 5 look for an edge with a node of that "
    f"set at or below it, and copy those at or above it ({all_hold(late)}). MLP 0 restates a "
    "token's nodes, MLP 3 repeats the set, MLP 5 lets only a child through, and the rest are spare "
    f"({all_hold(mlps)}). The path ends when layer 3, looking for an edge onward, finds the "
    f"prompt's colon ({all_hold(stopping)}).",
    headline=True,
)

# %% tags=["report"]
Markdown(
    "Our account of the cycle model is that it takes the child that its search reaches more "
    f"strongly ({all_hold(comparing)}). Its margins {'do' if adding < arriving / 2 else 'do not'} "
    f"add up, with an error of {adding:.2f} logits against {arriving:.2f} for a rival account. "
    f"Between routes of 7 and 8 edges it is right {right_at_7.value:.0%} of the time. There the "
    f"list's order {'outweighs' if order_wins else 'is not shown to outweigh'} a route's length: "
    f"it is worth {order.value:.2f} logits, and the extra edge {edge.value:.2f}."
)

# %% tags=["report"]
ours, ceiling = shared.values()
worst = min(range(6), key=lambda layer: ours[layer].value)
Markdown(
    f"**What is left.** The channels explain {found.explained[:-1].min():.0%} or more of what "
    f"renaming changes before the last layer, and {found.explained[-1]:.0%} after it. The program "
    f"is weakest in layer {worst}: it foretells {ours[worst].value:.0%} of the fork's attention, "
    f"under a ceiling of {ceiling[worst].value:.0%}. The other five MLPs together, without MLP 3, "
    f"can end {by_the_rest:.0%} of paths. We do not know why one order of the list is favoured. "
    "Most tests use bare arms or routes, and edits make states that training never did."
)

# %% [markdown] tags=["report"]
# **Earlier work.** Channels are a tensor product representation, as fitted by McCoy et al.
# (arXiv:1812.08718) and Lee et al. (arXiv:2605.09967). arXiv:2602.08857 decompiles small
# transformers to RASP. Brinkmann et al. (arXiv:2402.11917) found the backward search in a tree
# model, and Saparov et al. (arXiv:2412.04703) sets of reachable nodes that expand in each layer.

# %% [markdown]
# Next, [circuits](circuits.ipynb) finds which connections between heads a model needs.
