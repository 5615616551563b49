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

# %% [markdown] tags=["report-190"]
# ## Does GPT-2 search backward in English?
#
# The paper closes by asking whether its circuit forms in a small language model that is trained on
# chains of logic. We tuned GPT-2 Small on problems such as this one, and looked.
#
# > Every cat is a dog. Every cat is a hen. Every hen is a fox. Every dog is an owl. Goal: fox.
# > Proof: cat, **hen, fox, done**

# %% [markdown] tags=["report-190", "folded"]
# The rules come in any order, and the model writes the words in bold. To choose its first step, it
# must already know which chain of rules leads to the goal. The **lookahead** is the number of rules
# in a chain. Tuning trained a small LoRA adapter on the attention matrices, by next-token loss on
# the proofs alone. Every problem below is in nouns that were never trained on. During tuning, other
# problems in those nouns decided when the chains should grow longer.

# %% [markdown]
# This notebook downloads GPT-2 (550 MB), and takes about ten minutes on two cores: `make language`
# runs it. [train-language](train-language.ipynb) tunes the model, and the
# [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
language = "language"  # the shipped adapter, or the path of another on GPT-2
second = None  # one from another seed; the shipped adapter comes with its own
prosqa = None  # the path of a ProsQA file; None skips it
n = 500  # problems at lookaheads 2 to 4; the other experiments take a share of this
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import json
import re
from pathlib import Path
from random import Random

import pandas as pd
import torch
from IPython.display import display

import helpers
from helpers import drawing, files
from helpers.analysis import depth
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.measurements import patterns
from helpers.analysis.pairs import change_goal, population
from helpers.analysis.search import cross
from helpers.drawing.lookahead import accuracy_points
from helpers.models import controls
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate
from helpers.tasks import forks, words

# %%
questions = json.loads(Path(prosqa).read_bytes()) if prosqa else []
second = second or (files.SECOND_SEED if language == "language" else None)
adapters = [helpers.load(source) for source in (language, second) if source]
tuned, first = adapters[0], "tuned"
models = dict(zip([first, "second seed"], adapters, strict=False))
base = helpers.load(tuned.info["config"]["lora"]["base_model_name_or_path"], task="language")

# %% tags=["report-190", "folded"]
for name, planner in models.items():
    run = f"seed {planner.info['seed']}, {planner.info['step']:,} steps"
    print(f"{name}: {run}, SHA-256 {files.sha256(planner.path)}")

# %% [markdown] tags=["report-191"]
# ### How far ahead it plans

# %% [markdown] tags=["report-191", "folded"]
# The model writes its own proof, a token at a time, and the whole proof must be right. The two
# chains are equally long, so a guess is right half the time. Before tuning, the prompt begins with
# three worked examples. The unseen wording is "Any cat must be a dog."


# %%
def worked_example(length):
    """In other nouns than any question's, so that their rules cannot be mixed up."""
    rng = Random(length)
    edges, start, goal = words.in_words(rng, forks.star(rng, 2, length), words.nouns("trained"))
    return helpers.Problem(rng.sample(edges, len(edges)), start, goal)


def accuracy(planner, count, distances):
    chosen = {"graphs": "2 arms", "orders": "shuffled", "distances": distances}
    return helpers.lookahead(planner, max(4, count), **chosen).table


# %%
worked = [worked_example(length) for length in (2, 3, 1)]
scores = {
    first: pd.concat([accuracy(tuned, n, [2, 3, 4]), accuracy(tuned, n // 4, [5, 6])]),
    "unseen wording": accuracy(tuned.worded(words.UNSEEN_WORDING), n // 10, range(2, 7)),
    "before tuning": accuracy(base.worded(examples=worked), n // 12, [2, 3, 4]),
}
for name in list(models)[1:]:
    scores[name] = accuracy(models[name], n // 10, range(2, 7))
points = {name: accuracy_points(table) for name, table in scores.items()}

# %% tags=["report-191"]
fig, ax = drawing.figure(size=(6.5, 3.2))
ax.axhline(0.5, color="grey", linestyle=":", label="a guess at the fork")
drawing.curves(ax, points, xlabel="lookahead", ylabel="whole proof right", ylim=(-0.03, 1.03))
described(fig, "The share of proofs that GPT-2 gets right, against lookahead, with 95% intervals.")

# %% tags=["report-191", "folded"]
table = pd.concat(scores, names=["model"]).reset_index("model").set_index(["model", "distance"])
table[["accuracy", "low", "high", "first step", "n"]].round(3)

# %%
record = {"sha256": files.sha256(tuned.path), "lookahead": scores[first].to_dict("records")}
files.write_record(Path(out) / "language.json", **record)

# %% [markdown] tags=["report-191", "folded"]
# **ProsQA.** These questions (Hao et al., 2024) are far from what was tuned on: up to 54 rules,
# many forks, and made-up words of several tokens. We keep each question's rules and their order,
# put them in our wording, and ask for the proof of the true conclusion. That is not the published
# task, which is a choice between two conclusions.


# %%
def as_problem(question):
    fact = r"(\w+) is an? (\w+)\."
    start, goal = re.fullmatch(fact, question["answer"]).groups()
    return helpers.Problem(re.findall(fact, question["question"]), start, goal)


def fits(problem):
    try:
        return bool(tuned.check(problem))
    except ValueError:
        return False


# %% tags=["report-191", "folded"]
if fitting := list(filter(fits, map(as_problem, questions))):
    proofs = list(zip(fitting, tuned.solve(fitting), strict=True))
    whole = estimate([problem.is_shortest(proof) for problem, proof in proofs])
    started = estimate([proof[1:2] in [[s] for s in p.right_steps(p.start)] for p, proof in proofs])
    guess = sum(len(p.right_steps(p.start)) / len(p.children[p.start]) for p in fitting)
    print(f"{len(fitting)} of {len(questions)} questions fit. Whole proofs right: {whole}.")
    print(f"First steps right: {started}, and for a guess {guess / len(fitting):.2f}.")
else:
    print("No ProsQA question was scored. To score a copy: make language PROSQA=FILE")

# %% [markdown] tags=["report-192"]
# ### The paper's figures, in GPT-2

# %% [markdown] tags=["report-192", "folded"]
# From here on the lookahead is 4. A patch needs two prompts that line up token for token, so the
# nouns are those of one token that take "a" and not "an". The example is the first problem drawn.

# %%
LENGTH = 4
problems = depth.chains(tuned, LENGTH, max(8, n // 4))
example = problems[0]
goal_pairs = {name: population(planner, change_goal, problems) for name, planner in models.items()}
print(tuned.encoder.text(example, example.path))

# %% tags=["report-192"]
described(
    helpers.patch(tuned, example, change_goal(example, Random(0))).figure(),
    "As in Figure 2: one problem with two different goals, and the effect of patching each token "
    "(across) at each layer (down) of the tuned GPT-2.",
)

# %% tags=["report-192"]
described(
    helpers.patch(tuned, example, cross(example, Random(0), hops=2)).figure(),
    "As in Figure 4: the two rules that are two steps from the chains' ends swap their subjects, "
    "which moves the goal to the other chain. The map gives the effect of each patch.",
)

# %% [markdown] tags=["report-193", "folded"]
# **Which heads read the rules.** Each rule on the path has a twin in the other chain. A head's
# **preference** is its attention to a rule, less its attention to the twin. For each rule, we find
# the head and the token of the query with the largest preference on half of the problems, and
# measure it on the other half, before and after tuning.


# %%
def preferences(planner, pairs):
    """By steps back from the goal: a tensor over problems, layers, heads and the query's tokens."""
    seen = patterns(planner, pairs.clean, slice(pairs.clean.goal, None))
    margins = {}
    for k in range(1, LENGTH + 1):
        signs = pairs.clean.back(k).float() - pairs.corrupted.back(k).float()
        margins[k] = torch.einsum("blhqk,bk->blhq", seen, signs)
    return margins


def best_readers(after, before):
    """For each rule, the head that most prefers it."""
    for k, margins in after.items():
        means = margins[::2].mean(0)
        layer, head, token = map(int, torch.unravel_index(means.argmax(), means.shape))
        yield {
            "steps back": k,
            "layer": layer,
            "head": head,
            "from": f"query token {token + 1}, {QUERY_TOKENS[token]!r}",
            "before tuning": estimate(before[k][1::2, layer, head, token]),
            "after": estimate(margins[1::2, layer, head, token]),
        }


# %%
watched = goal_pairs[first][: max(8, n // 8)]
QUERY_TOKENS = [text.strip() for text in watched.clean.labels()[watched.clean.goal :]]
QUERY_TOKENS[0], QUERY_TOKENS[-2] = "the goal", "the start"
untuned = preferences(base, watched)
readers = {
    name: pd.DataFrame(best_readers(preferences(planner, watched), untuned)).set_index("steps back")
    for name, planner in models.items()
}

# %% tags=["report-193"]
batch = tuned.encode([example])
seen = patterns(tuned, batch)[0]
panels = {
    f"head {layer}.{head}, for the rule {k} back": seen[layer, head]
    for k, layer, head in readers[first][["layer", "head"]].itertuples()
}
described(
    drawing.attention_grid(panels, batch),
    "As in Figure 3: attention patterns on the example, of the heads that most prefer each rule of "
    "the path to its twin. Each row is a token, and shows what that token reads.",
)

# %% tags=["report-193"]
print(f"Each head's preference for a rule over its twin, on {len(watched) // 2} problems:")
pd.concat(readers).map(str)

# %% [markdown] tags=["report-194"]
# ### Backward, forward or both?

# %% [markdown] tags=["report-194", "folded"]
# Attention shows where a model looks. To test what it uses, we change the rule `k` steps back from
# the goal: it swaps subjects with its twin, so that the other first step becomes right. We then
# patch the query's tokens (the goal and all after it) from the unchanged run, after each layer in
# turn. Once the patch restores the old answer, **news** of that rule has reached the query.
#
# A search from the goal gets news of the last rule first, and a search from the start gets it last.
# So we say that the search starts from an end if news of the rule nearest that end comes more than
# half a layer before the latest news, over the whole 95% interval. This test was fixed before it
# was run on these adapters, though a prototype had led us to expect a backward search.
#
# First we try it on small models whose answer is known: two that are written by hand to search
# backward and forward, and one that is untrained.
#
# One lookup of the goal's rule would pass that test. So we also ask, though this was added later,
# whether news of each rule follows that of the rule nearer the goal, over the whole interval.
#
# The test sees only what reaches the query. The rules' tokens may also pass news among themselves,
# before the goal is even named, so the last row patches the tokens of the unchanged rules.

# %% tags=["report-194", "folded"]
known = {
    "written to go backward": helpers.handbuilt(),
    "written to go forward": controls.forward(),
    "untrained": helpers.handbuilt().untrained(),
}
count, places = max(8, n // 16), [depth.QUERY, depth.OTHER_EDGES]
traces = {
    name: depth.trace(planner, depth.chains(planner, LENGTH, count), places)
    for name, planner in known.items()
}
traces["GPT-2 before tuning"] = depth.trace(base, problems[: count // 2], places)
traces |= {name: depth.trace(planner, problems[:count], places) for name, planner in models.items()}

# %% tags=["report-194", "folded"]
rows = {
    name: {
        "lead of the goal's end, in layers": str(trace.lead("goal")),
        "of the start's end": str(trace.lead("start")),
        "problems": len(trace.gap),
        "searches": trace.direction(),
        **{f"rule {k} follows rule {k - 1} by": str(delay) for k, delay in trace.delays().items()},
        "most news on other rules' tokens": str(trace.most_relayed()),
    }
    for name, trace in traces.items()
}
pd.DataFrame(rows)

# %% tags=["report-194"]
fig, axes = drawing.figure(1, len(models), (5.2 * len(models), 3), sharey=True, squeeze=False)
for ax, name in zip(axes.flat, models, strict=True):
    series = {f"rule {k} back": held.to_dict() for k, held in traces[name].effects().items()}
    title = f"{name}: searches {traces[name].direction()}"
    drawing.curves(ax, series, title=title, xlabel="after layer", ylabel="effect held by the query")
described(fig, "When news of a changed rule reaches the query's tokens, for each rule and seed.")

# %% [markdown] tags=["report-195"]
# ### The circuit

# %% [markdown] tags=["report-195", "folded"]
# This is the finder that was calibrated on the hand-built models. It keeps the fewest attention
# messages that carry 95% of the effect of changing the goal, and checks them on fresh pairs. The
# *colon* is the tokens ". Proof:", the *path* is the start's noun, and the *fork* is its comma.

# %% tags=["report-195", "folded"]
circuits = {name: helpers.find_circuit(models[name], goal_pairs[name]) for name in models}
for name, circuit in circuits.items():
    print(f"{name}: {circuit}")

# %% tags=["report-195"]
described(
    circuits[first].figure(),
    "The tuned GPT-2's circuit: the attention messages that carry a change of goal to the answer, "
    "layer by layer from the bottom, and below them how much of the effect they keep.",
)

# %% [markdown] tags=["report-196"]
# ### Which heads were there before tuning?

# %% [markdown] tags=["report-196", "folded"]
# An **induction head** finds an earlier copy of the present token, and reads the token after it. To
# score a head, we repeat a run of random tokens, and take its attention from the repeat to those
# places. We count a head that scores 0.5 or more in GPT-2 before tuning.
#
# We then knock those heads out of the tuned model, by zeroing their output at every token. The
# control knocks out as many other heads of the same layers, drawn afresh for each problem. Heads
# may be needed merely to copy a noun, so we ask only that the right step outranks the wrong one.


# %%
def induction_scores(planner, rows=8, length=30):
    """A tensor over layers and heads."""
    generator = torch.Generator().manual_seed(0)
    once = torch.randint(len(planner.vocab), (rows, length), generator=generator)
    tokens = torch.cat([torch.full((rows, 1), planner.encoder.padding), once, once], 1)
    with torch.no_grad():
        _, cache = planner.model.run_with_cache(tokens, names_filter=lambda name: "pattern" in name)
    seen = torch.stack([cache["pattern", layer] for layer in range(planner.config.layers)], 1)
    return seen.diagonal(1 - length, -2, -1)[..., -length:].mean((0, -1))


induction = induction_scores(base)
is_induction = induction >= 0.5
induction_heads = [f"{layer}.{head}" for layer, head in is_induction.nonzero().tolist()]


# %%
def as_many_others(rows):
    """For each row, a mask over layers and heads that avoids the induction heads."""
    luck = torch.rand(rows, *is_induction.shape, generator=torch.Generator().manual_seed(0))
    places = (luck + is_induction).argsort(-1).argsort(-1)
    return places < is_induction.sum(1, keepdim=True)


def right_without(planner, pairs, heads):
    """How often the right step outranks the wrong one. `heads` is over rows, layers and heads."""
    edits = [
        Edit(Site("z", layer, pairs.clean.real & heads[:, layer, head, None], head), "zero")
        for layer, head in heads.any(0).nonzero().tolist()
    ]
    return estimate(pairs.difference(intervene(planner, pairs.clean, edits)) > 0)


knockouts = {}
for name, pairs in goal_pairs.items():
    knockouts[name] = {
        "no heads": estimate(pairs.difference(pairs.logits[:, 0]) > 0),
        "induction heads": right_without(
            models[name], pairs, is_induction.repeat(len(pairs), 1, 1)
        ),
        "random heads": right_without(models[name], pairs, as_many_others(len(pairs))),
    }

# %% tags=["report-196"]
print(f"GPT-2's {len(induction_heads)} induction heads are {listed(induction_heads)}.")
print(f"The share of {len(goal_pairs[first])} forks that are decided rightly (a guess gets 0.50):")
pd.DataFrame(knockouts).map(str).rename_axis(index="knocked out")

# %% [markdown] tags=["report-197", "folded"]
# **The strongest heads of each circuit.** A head's score is the sum of its messages' scores.


# %% tags=["report-197", "folded"]
def strongest_heads(circuit, count=8):
    by_head = circuit.ranking.groupby(["layer", "head"])["score"].sum().nlargest(count)
    for (layer, head), score in by_head.items():
        top = circuit.ranking.query(f"layer == {layer} and head == {head}").iloc[0]
        yield {
            "head": f"{layer}.{head}",
            "score": score,
            "strongest message": f"{top['query']} reads {top['key']}",
            "induction score before tuning": float(induction[layer, head]),
        }


strongest = {
    name: pd.DataFrame(strongest_heads(c)).set_index("head") for name, c in circuits.items()
}
pd.concat(strongest).round(2)

# %% [markdown]
# ## The answer

# %% tags=["report-197"]
trace = traces[first]
arrivals = listed(f"{layer.value:.1f}" for layer in trace.arrivals().values())
in_turn = all(delay.low > 0 for delay in trace.delays().values())
after, before = (points[name][LENGTH] for name in (first, "before tuning"))
display(
    finding(
        f"GPT-2, tuned on such problems in English, searches **{trace.direction()}**: it takes in "
        f"the rules 1, 2 and 3 steps from the goal at layers {arrivals}, on average over "
        f"{len(trace.gap)} problems. They {'come' if in_turn else 'were not shown to come'} "
        f"strictly in turn. It writes {after.value:.1%} of {after.n} proofs of {LENGTH} steps "
        f"rightly (95% interval {after.low:.1%} to {after.high:.1%}), against {before.value:.0%} "
        f"of {before.n} before tuning."
    )
)

# %% tags=["report-197"]
without, control = (knockouts[first][kind] for kind in ("induction heads", "random heads"))
needs = "needs" if without.high < control.low else "was not shown to need"
sentence = (
    f"It {needs} the induction heads that it had before tuning, which find an earlier copy of a "
    f"word: without them it takes the right step {without.value:.0%} of the time, and without as "
    f"many other heads {control.value:.0%}."
)
for name in list(models)[1:]:
    shared = strongest[first].index.intersection(strongest[name].index)
    sentence += (
        f" A second seed searches {traces[name].direction()}, and shares {len(shared)} of the "
        f"{len(strongest[first])} strongest heads."
    )
finding(sentence)
