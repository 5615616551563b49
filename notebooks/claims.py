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
# # Do the paper's claims hold?
#
# The paper argues from one or two examples. Here each claim is tested on many graphs, and
# gets two verdicts: do we **see** what the paper says, and does the model **use** it? We build the
# tests of the main claim, the backward search, and then run the others from
# [claim_tests](claim_tests/__init__.py), where each is explained beside its code.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"  # None skips a model
n = 1000  # graphs in each population
out = "results"

# %%
from helpers import files
from helpers.running import parameters

parameters.check(globals())
sys.path.append(str(files.ROOT / "notebooks"))

# %% tags=["search"]
import json
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import torch
from claim_tests import among_edges, known_answers, last_layers, patching_maps, routes, stopping
from claim_tests.samples import MOST, best_head, long_problems
from claim_tests.verdicts import NOT_AT_HAND, Check, Claim, Known, Test, judge, verdict
from IPython.display import Markdown, display

import helpers
from helpers import drawing
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.measurements import TARGETS, start_attention
from helpers.analysis.pairs import population
from helpers.drawing.canvas import BLUE, ORANGE
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate
from helpers.studies.circuits.roles import find_shifts, later
from helpers.tasks.changes import Unusable, change_edge, change_goal, fork
from helpers.tasks.sampling import NoSuchProblem

# %%
NAMES = {"trees": "tree model", "scc": "cycle model"}
models = {
    name: helpers.load(given) for name, given in {"trees": trees, "scc": scc}.items() if given
}

# %% [markdown]
# ## From a measurement to a verdict
#
# A test gives *checks*. A check is a measurement with a 95% interval, a threshold, and a control,
# which is an untrained model unless the test brings its own. To pass, it must reach the threshold
# and beat the control. A claim is
#
# - **supported** if every check passes;
# - **partly** supported if most pass, or if all come half way from the control to the threshold
#   (for "at most", to within twice the threshold);
# - **refuted** otherwise;
# - but **inconclusive** if the two ends of the intervals give different verdicts.

# %%
for right, wrong in (95, 5), (82, 18), (60, 40), (20, 80):
    check = Check("answers right", estimate([True] * right + [False] * wrong), threshold=0.8)
    print(f"{verdict([check]):13}{check}")

# %% [markdown]
# ## Do the heads attend there?
#
# The paper's main claim is that layer 0 reads the goal, and layer k the edge k steps back from it.
# We measure that attention from the path positions that have yet to walk the edge. Some models keep
# an edge on the tokens of the next one in the list, so `find_shifts` first finds how many tokens
# later each head looks. Heads and shifts are chosen on graphs of seed 1, and tested on seed 0.
#
# Functions marked `@cache` remember their results. If you change a model, run again from here.


# %% tags=["search"]
@cache
def shifts(planner, n):
    prompts = planner.encode_prompts(long_problems(planner, min(n, MOST), seed=1))
    return find_shifts(planner, prompts).tolist()


def targets(batch, k, shifts_by_head):
    """The goal's token for k = 0, else those that keep the edge k back: (graph, head, key)."""
    edges = [later(batch.back(k), shift) & ~batch.query for shift in shifts_by_head]
    return torch.stack(edges if k else [batch.back(0)] * len(edges), 1).float()


@cache
def attention_to_target(planner, n, k, seed=0):
    """Layer k's attention to the target k steps back: (graph, head)."""
    batch = planner.encode(long_problems(planner, min(n, MOST), seed=seed))
    attention = activations(planner, batch, "pattern", k, at=slice(batch.answer, None))
    queries = (batch.path & (batch.index <= batch.last[:, None] - k))[:, batch.answer :]
    keys = targets(batch, k, shifts(planner, n)[k])
    return torch.einsum("bhqk,bq,bhk->bh", attention, queries / queries.sum(1, keepdim=True), keys)


def heads_attend(planner, n, layers):
    best = {k: best_head(attention_to_target(planner, n, k)) for k in layers}
    return [
        Check(f"layer {k}'s attention to the {TARGETS[k]}", best[k], 0.5, is_share=False)
        for k in layers
    ]


# %% [markdown]
# Try it where we know the answer. This [hand-built model](handbuilt.ipynb) skips layer 2.

# %%
gap = known_answers.known_model("gap")
print(*heads_attend(gap, 16, layers=[0, 1, 2]), sep="\n")

# %% [markdown]
# ## Is what they read enough?
#
# A model may look at an edge and make no use of it. So take *pairs* of problems that differ only in
# the goal, or in the edge k steps back, and whose right paths part at a *fork*. Then *knock out*
# (set to zero) all attention to the changed tokens, except that of layer k's heads. If the model
# still gets both problems right, those heads carried the change. In the control, no head may.
#
# That shows that they are enough. It does not show that they are needed: another layer might read
# the edge if they could not.


# %% tags=["search"]
def knockouts(planner, pairs, layer, heads, shift):
    """Edits after which only these heads can carry the changed goal or edge to another token."""
    batch = pairs.clean
    changed = batch.tokens != pairs.corrupted.tokens  # one token in each row
    edge = batch.edge_index[changed][:, None]
    own = torch.where(edge >= 0, batch.edge_index == edge, changed)
    kept = own | (later(own, shift) & ~batch.colon & ~batch.path)
    readers = (own.cumsum(1) > 0) & ~kept  # no earlier token can see the change
    others = [head for head in range(planner.config.heads) if head not in heads]
    edits = []
    for each in range(planner.config.layers):
        keys = kept if each else own  # before layer 0, no other token has read anything
        hidden = readers[:, :, None] & keys[:, None, :]
        for head in others if each == layer else [None]:
            edits.append(Edit(Site("pattern", each, hidden, head), "zero"))
    return edits


def enough(planner, pairs, k, layer, heads, shift):
    def both_right(pairs, heads):
        edits = knockouts(planner, pairs, layer, heads, shift)
        steps = [
            intervene(planner, run, edits).argmax(-1) for run in (pairs.clean, pairs.corrupted)
        ]
        return estimate((torch.stack(steps, 1) == pairs.steps).all(1))

    name = f"pairs with both steps right when only layer {layer} may read the {TARGETS[k]}"
    control = both_right(pairs[: max(8, len(pairs) // 4)], heads=[])
    return Check(name, both_right(pairs, heads), 0.8, control=control)


# %% [markdown]
# The pairs must be fair to any model that has the search: two steps back can only decide a fork
# within three edges of the goal. The heads that may read are those that give the target at least
# half the attention that the layer's best head does.


# %% tags=["search"]
def change_nearby(clean, rng, k):
    corrupted = change_edge(clean, rng, hops=k) if k else change_goal(clean, rng)
    node = fork(clean, corrupted)[0][-1]
    if max(clean.distance[node], corrupted.distance[node]) > 3:
        raise Unusable("its fork is far from the goal", "Try another problem.")
    # The changed token may be where the edge before it is kept, and hiding it would hide both.
    place = clean.edges.index(tuple(clean.path[-k - 1 :][:2])) if k else len(clean.edges)
    if place and clean.edges[place - 1] in {*pairwise(clean.path), *pairwise(corrupted.path)}:
        raise Unusable("its change follows an edge of the path", "Try another problem.")
    return corrupted


def search_heads(planner, n, k):
    """Layer k's heads that read the target k back, and the best one's shift."""
    means = attention_to_target(planner, n, k, seed=1).mean(0)
    return (means >= means.max() / 2).nonzero()[:, 0].tolist(), shifts(planner, n)[k][
        means.argmax()
    ]


def nearby_pairs(planner, n, k):
    change, family = partial(change_nearby, k=k), planner.task.main_family
    return population(planner, change, family, min(n, MOST), lengths=range(2, 6))


def heads_suffice(planner, n, layers):
    pairs = {k: nearby_pairs(planner, n, k) for k in layers}
    return [enough(planner, pairs[k], k, k, *search_heads(planner, n, k)) for k in layers]


# %%
print(*heads_suffice(gap, 16, layers=[1, 2]), sep="\n")

# %% [markdown]
# ## Several edges at once
#
# In the paper's example, layer 3 attends to two edges of the path, 3 and 5 steps back. A layer that
# goes back one edge has only one such edge. So we ask the same two questions of the edges 3, 4 and
# 5 back, and score the *second* best of them.


# %% tags=["search"]
def attends_to_several(planner, n):
    # On paths of six edges or more, none of the three leaves the start.
    batch = planner.encode_prompts(long_problems(planner, min(n, MOST), shortest=6))
    attention = activations(planner, batch, "pattern", 3, at=batch.answer)
    by_edge = [(attention * targets(batch, k, shifts(planner, n)[3])).sum(-1) for k in (3, 4, 5)]
    second = best_head(torch.stack(by_edge).median(0).values)
    name = "layer 3's attention to the second most read of the edges 3, 4 and 5 back"
    return [Check(name, second, 0.25, is_share=False)]


def suffices_for_several(planner, n):
    heads, (_, shift), checks = range(planner.config.heads), search_heads(planner, n, 3), []
    for k in 3, 4, 5:
        change = partial(change_edge, hops=k)
        pairs = population(planner, change, planner.task.main_family, min(n, MOST))
        checks.append(enough(planner, pairs, k, 3, heads, shift))
    return [sorted(checks, key=lambda check: check.measured.value)[-2]]


# %% [markdown]
# ## The claims
#
# `Known` names a hand-built model that has what a test looks for, and one that lacks it. `plain`
# is the paper's algorithm, `late` does it all a layer later, and `colon` searches on two tokens.

# %% tags=["search"]
SEARCH = {"C1": [0], "C2": [1, 2], "C10": [0, 1, 2]}  # the layers that each claim is about


def search_claim(id, text, lacks, model="trees"):
    attend, suffice = (partial(test, layers=SEARCH[id]) for test in (heads_attend, heads_suffice))
    seen = Test("Do they attend there?", attend, Known("plain", lacks))
    used = Test("Is what they read enough?", suffice, Known("colon", lacks))
    return Claim(id, text, max(SEARCH[id]) + 1, seen, used, model)


C1 = search_claim("C1", "Layer 0 copies the goal to the path positions.", "late")
C2 = search_claim(
    "C2", "Layer 1 reads the edge into the goal, layer 2 the edge into its parent.", "gap"
)
C10 = search_claim(
    "C10", "The same goal, one-back and two-back heads appear in layers 0, 1 and 2.", "gap", "scc"
)

# %% tags=["search"]
C3 = Claim(
    "C3",
    "Layer 3 goes back several edges at once.",
    layers=4,
    verdict=Test("Does layer 3 attend to several?", attends_to_several),
    causal=Test("Is what it reads of several enough?", suffices_for_several),
)
CLAIMS = [C1, C2, C3, patching_maps.C4, stopping.C5A, stopping.C5B]
CLAIMS += [among_edges.C6A, among_edges.C6B, among_edges.C7A, among_edges.C7B]
CLAIMS += [patching_maps.C8A, patching_maps.C8B, last_layers.C9A, last_layers.C9B]
CLAIMS += [C10, among_edges.C11]

# %%
results = judge(CLAIMS, models, n)
records = [result.record() for result in results.values()]
files.write(Path(out, "claims.json"), json.dumps(records, indent=1) + "\n")

# %% tags=["report"]
QUESTIONS = {
    "verdict": ("Do the heads attend there?", "attention to the goal or edge"),
    "causal": ("Is what they read enough?", "pairs with both steps right"),
}
fig, axes = drawing.figure(1, 2, size=(9, 3.4))
for ax, (kind, (question, measured)) in zip(axes, QUESTIONS.items(), strict=True):
    for id, layers in SEARCH.items():
        model = results[id].claim.model
        colour, offset = {"trees": (BLUE, -0.18), "scc": (ORANGE, 0.18)}[model]
        for k, check in zip(layers, results[id].deciding(kind), strict=False):
            value, low, high = check.measured[:3]
            ax.bar(k + offset, value, 0.34, color=colour, label=NAMES[model])
            ax.vlines(k + offset, low, high, "black", label="95% interval")
            ax.plot(k + offset, check.control.value, "kx", clip_on=False, label="control")
            ax.hlines(check.threshold, -0.5, 2.5, "grey", "dashed", label="threshold")
    ax.set_xticks(range(3), [f"layer {k}:\n{TARGETS[k]}" for k in range(3)])
    ax.set(xlim=(-0.5, 2.5), ylim=(0, 1.03), ylabel=measured)
    drawing.title(ax, question)
axes[1].yaxis.set_major_formatter("{x:.0%}")
key = dict(zip(*reversed(axes[0].get_legend_handles_labels()), strict=True))
fig.legend(key.values(), key.keys(), loc="outside lower center", ncols=5, frameon=False)
caption = (
    "Two tests of the backward search. The edge 1 back leads into the goal, and the edge 2 back "
    "comes before it. Left: how much attention each layer's best head gives to its goal or edge, "
    "averaged over the start and the later steps that have yet to pass it. Crosses show an "
    "untrained model. Right: we change just that goal or edge, so that another step is right, and "
    "hide it from all but that layer's search heads. A bar shows how often the model solves both "
    "versions, and a cross how often it does if no head may look. A bar passes above the dashed "
    f"line, and is of {min(n, MOST)} graphs."
)
described(fig, caption, headline=True)

# %% [markdown] tags=["report"]
# A test makes one or more *checks*: measurements whose whole interval must reach a threshold. The
# table shows the weakest.
# A claim is *supported* if all pass, and *partly* supported if most pass or all come half
# way. It is *inconclusive* if the ends of an interval give different verdicts. The control is most
# often an untrained model. A star marks a test that was tried on hand-built models, whose circuit
# is known. Trust the others less. For C1, C2, C3 and C10, *use* means that what a layer reads is
# enough, and not that the model needs that layer.


# %% tags=["report"]
def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return Markdown("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))


def evidence(test, checks):
    if not checks:
        return NOT_AT_HAND if test else "no test"
    weakest, passed = min(checks, key=Check.at_worst), sum(c.at_worst() >= 1 for c in checks)
    if len(checks) == 1:
        return str(weakest)
    return f"{passed} of {len(checks)} checks pass. The weakest: {weakest}"


def row(result):
    claim = result.claim
    cells = [f"{claim.id}, {NAMES[claim.model]}", claim.text + (claim.note and f" *{claim.note}*")]
    for kind in QUESTIONS:
        checks, test = result.deciding(kind), getattr(claim, kind)
        is_repeat = checks and kind == "causal" and test is claim.verdict
        shown = "same test, which is an intervention" if is_repeat else evidence(test, checks)
        cells.append(f"**{verdict(checks)}**{' ★' * bool(checks and test.known)} — {shown}")
    return cells


header = ["claim", "What the paper expected", "Do we see it?", "Does the model use it?"]
table(header, map(row, results.values()))


# %% tags=["report"]
def search_suffices(model):
    own = [results[id] for id in SEARCH if results[id].claim.model == model]
    found = {verdict(result.deciding("causal")) for result in own}
    if found in ({"supported"}, {"refuted"}):
        return "is" if "supported" in found else "is not"
    mixed = "partly" in found or found >= {"supported", "refuted"}
    return "is in part" if mixed else "was not shown to be"


answers = listed(f"in the {NAMES[model]} it **{search_suffices(model)}**" for model in NAMES)
seen, used = (Counter(record[kind] for record in records) for kind in QUESTIONS)
finding(
    "The paper's main claim is a **search backward from the goal**: layer 0 reads the goal, layer "
    "1 the edge into it, and layer 2 the edge before that. The shipped models were selected for "
    "looking there, so we ask whether what those layers read is enough to decide a fork near the "
    f"goal: {answers}. Of the paper's {len(records)} claims, we see {seen['supported']} in full "
    f"and {seen['partly']} in part, and refute {seen['refuted']}, which leaves "
    f"{seen['inconclusive']} inconclusive and {seen['not applicable']} untested. An intervention "
    f"supports {used['supported']}.",
    headline=True,
)

# %% [markdown] tags=["report"]
# **The verdicts are about our models, whose set-up differs from the paper's.** They start with two
# layers and gain one a stage, which favours a circuit that goes back one edge in each:
# [recurrence](recurrence.ipynb) shows what is learnt otherwise. We train with Muon, not AdamW, and
# ask many queries of each graph. Our trees are deeper than the paper's seem to be, and it gives no
# generator for graphs with cycles. [The manual](../docs/models.md) lists every difference.
# Brinkmann et al. (arXiv:2402.11917) also found the backward search, in a tree model of their own.

# %% [markdown]
# ## Do the tests work?
#
# A test must support its claim on the hand-built model that has the circuit, and refute it on the
# one that lacks it and on an untrained model. This does not depend on the models under test, so
# a sweep, which tests one model, and a trial with a small n leave it out.

# %%
if len(models) == 2 and n >= MOST:
    known = known_answers.calibrate(CLAIMS)
    print(
        f"{(known['found'] == known['expected']).sum()} of {len(known)} verdicts are as expected."
    )
    display(table(known.columns, known.to_numpy()))

# %% [markdown]
# ## Several routes at once?
#
# With cycles, the paper expects the search to follow several routes at once. If so, the heads of
# layers 1 and 2 should write the same for any start: see [routes.py](claim_tests/routes.py).

# %%
if results["C10"].deciding("causal"):  # so the model has the layers, and long paths
    heads = {k: search_heads(models["scc"], n, k)[0] for k in (1, 2)}
    for output, right in routes.first_steps(models["scc"], n, heads).items():
        share = "{:.0%} [{:.0%}, {:.0%}] of {:,}".format(*right)
        print(f"Given {output} output, the first step is right in {share} graphs.")

# %% [markdown]
# ## For the record
#
# `circuit.json` names what the start attends to most in each layer, for sweeps to compare.

# %%
circuit = {planner.task.name: {} for planner in models.values()}
for planner in models.values():
    with suppress(NoSuchProblem):  # its graphs are too small for long paths
        prompts = planner.encode_prompts(long_problems(planner, min(n, MOST), seed=1))
        for layer, attention in enumerate(start_attention(planner, prompts).mean(0).amax(1)):
            circuit[planner.task.name][f"layer {layer} target"] = TARGETS[attention.argmax()]
            circuit[planner.task.name][f"layer {layer} mass"] = round(float(attention.max()), 2)
files.write_record(Path(out, "circuit.json"), **circuit)

# %% tags=["report"]
lines = []
for model, planner in models.items():
    recipe = planner.info["recipe"]  # None for weights that were imported or edited
    facts = {"preset": recipe["preset"] if recipe else "not recorded"}
    facts |= {key: planner.info[key] for key in ("seed", "step", "machine", "commit")}
    facts["sha256"] = f"`{files.sha256(planner.path)}`" if planner.path else "no file"
    lines.append(f"- The {NAMES[model]}: {', '.join(f'{key} {facts[key]}' for key in facts)}.")
libraries = ("planning-circuits", "torch", "transformer-lens", "numpy", "networkx")
versions = listed(f"{name} {metadata.version(name)}" for name in libraries)
Markdown("\n".join([f"**What was tested,** with {versions}:", "", *lines]))
