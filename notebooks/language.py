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
# # Does GPT-2 search backward in English?

# %% [markdown] tags=["report"]
# The paper closes by asking whether its circuit forms in a language model that is trained on chains
# of logic. We tuned GPT-2 Small on problems such as this one, where it writes the words in bold.
#
# > Every cat is a dog. Every cat is a hen. Every hen is a fox. Every dog is an owl. Goal: fox.
# > Proof: cat, **hen, fox, done**

# %% [markdown] tags=["evidence"]
# The rules come in any order. To choose its first step, the model must already know which chain of
# rules leads to the goal. The **lookahead** is the number of rules in a chain. The *second seed* is
# another, shorter run of tuning.

# %% [markdown]
# [train-language](train-language.ipynb) does the tuning. Every chain below is in nouns that were
# never trained on, though other problems in those nouns decided when the chains should grow longer.
# The last stages of tuning were chosen on the problems of the first figure.
# The second seed was tuned on chains alone.
# `make language` runs this notebook, which downloads GPT-2 (550 MB).

# %% tags=["parameters"]
language = "language"  # the shipped adapter, or the path of another on GPT-2
second = None  # one from another seed; the shipped adapter comes with its own
prosqa = None  # the path of ProsQA's validation set; with None, our own questions stand in
n = 500  # problems at lookaheads 2 to 4; the other experiments take a share of this
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import sys
from itertools import islice
from pathlib import Path
from random import Random

import pandas as pd
import torch
from IPython.display import Markdown, display

import helpers
from helpers import drawing, files
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.analysis.pairs import change_goal, line_up, population
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate, proportion
from helpers.studies.depth import tracing
from helpers.studies.depth.figures import accuracy_points
from helpers.studies.depth.tracing import cross
from helpers.studies.handbuilt import controls as handbuilt_controls
from helpers.studies.language import prosqa as prosqa_questions
from helpers.studies.language import words
from helpers.studies.language.recipe import WATCHED_QUESTIONS
from helpers.tasks import forks

sys.path.append(str(files.ROOT / "notebooks"))
from question_tests import crossing, scoring
from question_tests.knockouts import knockouts

# %%
validation = prosqa_questions.read(prosqa) if prosqa else []
second = second or (files.SECOND_SEED if language == "language" else None)
tuned = helpers.load(language)
models = {"tuned": tuned} | ({"second seed": helpers.load(second)} if second else {})
gpt2 = tuned.info["config"]["lora"]["base_model_name_or_path"]
untuned = helpers.load(gpt2, task="language", format=tuned.format)  # the same text, token for token
for name, planner in models.items():
    run = f"seed {planner.info['seed']}, {planner.info['step']:,} steps"
    print(f"{name}: {run}, SHA-256 {files.sha256(planner.path)}")

# %% [markdown]
# ## How far ahead does it plan?
#
# The model writes its own proof, and all of it must be right. The two chains are equally long, so a
# guess is right half the time. Before tuning, the prompt begins with three worked examples. The
# unseen wording is "Any cat must be a dog."


# %%
def worked_example(length):
    """In other nouns than any question's, so that their rules cannot be mixed up."""
    rng = Random(length)
    edges, start, goal = words.in_words(rng, forks.star(rng, 2, length), words.nouns("trained"))
    return helpers.Problem(rng.sample(edges, len(edges)), start, goal)


def accuracy(planner, count, distances):
    chosen = {"graphs": "2 arms", "orders": "shuffled", "distances": distances}
    return helpers.lookahead(planner, max(4, count), **chosen).table


worked = [worked_example(length) for length in (2, 3, 1)]
scores = {
    "tuned": pd.concat([accuracy(tuned, n, [2, 3, 4]), accuracy(tuned, n // 4, [5, 6])]),
    "unseen wording": accuracy(tuned.worded(words.UNSEEN_WORDING), n // 10, range(2, 7)),
    "before tuning": accuracy(untuned.worded(examples=worked), n // 12, [2, 3, 4]),
}
if second:
    scores["second seed"] = accuracy(models["second seed"], n // 10, range(2, 7))
record = {"sha256": files.sha256(tuned.path), "lookahead": scores["tuned"].to_dict("records")}
files.write_record(Path(out) / "language.json", **record)

# %% tags=["evidence"]
points = {name: accuracy_points(table) for name, table in scores.items()}
fig, ax = drawing.figure(size=(6.5, 3.2))
ax.axhline(0.5, color="grey", linestyle=":", label="a guess at the fork")
drawing.curves(ax, points, xlabel="lookahead", ylabel="whole proof right", ylim=(-0.03, 1.03))
ax.yaxis.set_major_formatter("{x:.0%}")
described(fig, "The share of proofs that GPT-2 gets right at each lookahead, with 95% intervals.")

# %%
table = pd.concat(scores, names=["model"]).reset_index("model").set_index(["model", "distance"])
table[["accuracy", "low", "high", "first step"]].map("{:.1%}".format).assign(n=table["n"])

# %% [markdown]
# ## What does patching show on one problem?
#
# From here on the lookahead is 4. A patch needs two prompts that line up token for token, so the
# nouns are those of one token that take "a" and not "an". The example is the first problem drawn.

# %%
LENGTH, rng = 4, Random(0)
nouns = [noun for noun in words.nouns("unseen") if len(tuned.encoder.word_tokens(noun)) == 1]
nouns = [noun for noun in nouns if noun[0] not in "aeiou"]
problems = [
    helpers.Problem(*words.in_words(rng, (list(p.edges), p.start, p.goal), nouns))
    for p in tracing.two_arms(tuned, LENGTH, max(8, n // 4))
]
example = problems[0]
print(tuned.format.text(example, example.path))

# %%
described(
    helpers.patch(tuned, example, change_goal(example, Random(0))).figure(),
    "As in the paper's Figure 2: the goal is changed, and each token is patched at each layer.",
)

# %%
described(
    helpers.patch(tuned, example, cross(example, Random(0), hops=2)).figure(),
    "As in its Figure 4: the two rules that are two steps from the chains' ends swap their "
    "subjects, which moves the goal to the other chain.",
)

# %% [markdown]
# ## In which order does it use the rules?
#
# We change the rule `k` steps back from the goal: it swaps subjects with its twin in the other
# chain, so that the other first step becomes right. We then patch the query's tokens (the goal and
# all after it) from the unchanged run, after each layer in turn. Once that restores the old answer,
# the rule has reached the query.
#
# A search from the goal uses the last rule first, and a search from the start uses it last. We say
# that the search starts from an end if the rule nearest that end arrives more than half a layer
# before the latest, over the whole 95% interval. This test was fixed before it was run on these
# adapters, though a prototype had led us to expect a backward search. One lookup of the goal's rule
# would pass it, so we later added a second: each rule must arrive after the one nearer the goal.
#
# The controls are small models whose answer is known, and GPT-2 before tuning.

# %%
controls = {
    "hand-built, backward": helpers.handbuilt(),
    "hand-built, forward": handbuilt_controls.forward(),
    "untrained": helpers.handbuilt().untrained(),
}
count = max(8, n // 16)
traces = {
    name: tracing.trace_search(planner, tracing.two_arms(planner, LENGTH, count))
    for name, planner in controls.items()
}
traces["before tuning"] = tracing.trace_search(untuned, problems[: count // 2])
traces |= {name: tracing.trace_search(models[name], problems[:count]) for name in models}

# %% tags=["evidence"]
fig, axes = drawing.figure(1, len(models), (5.2 * len(models), 3), sharey=True, squeeze=False)
for ax, name in zip(axes.flat, models, strict=True):
    series = {f"rule {k} back": held.to_dict() for k, held in traces[name].effects().items()}
    title = f"{name}: searches {traces[name].direction()}"
    drawing.curves(ax, series, title=title, xlabel="after layer", ylabel="effect of the patch")
described(
    fig,
    "When each rule reaches the query (the goal and the tokens after it). One rule is changed, "
    "and the query is patched from the unchanged run: an effect of 1 restores the old answer. "
    f"Rules are counted back from the goal. Means of {count} problems.",
)

# %% [markdown]
# This test sees only what reaches the query. The rules' tokens may also pass information to each
# other, in either direction, before the goal is named. The last row measures that: it is the
# largest effect, at any layer, of patching the tokens of the rules that did not change.


# %%
def summary(trace):
    return {
        "problems": len(trace.gap),
        "searches": trace.direction(),
        "layers by which the goal's end leads": trace.lead("goal"),
        "layers by which the start's end leads": trace.lead("start"),
        **{f"layers from rule {k - 1} to rule {k}": delay for k, delay in trace.delays().items()},
        "logit difference that a crossing moves": estimate(trace.gap.mean(1)),
        "effect of patching the other rules": trace.effect_on_other_edges(),
    }


pd.DataFrame({name: summary(trace) for name, trace in traces.items()}).map(str)

# %%
passed, control = (traces[name].effect_on_other_edges() for name in ("tuned", "before tuning"))
verdict = "shows" if passed.low > control.high else "does not show"
Markdown(
    "Do the rules pass information to each other? Patching the rules that did not change has an "
    f"effect of {passed} after tuning, and of {control} before it, when GPT-2 searches "
    f"{traces['before tuning'].direction()}. So this test {verdict} that tuning taught them to."
)

# %% [markdown]
# ## Which heads read the rules?
#
# A head's **preference** is its attention to a rule of the path, less its attention to that rule's
# twin. For each rule, we find the head and the token of the query with the largest preference on
# half of the problems, and measure it on the other half, before and after tuning.

# %%
goal_pairs = {name: population(planner, change_goal, problems) for name, planner in models.items()}
watched = goal_pairs["tuned"][: max(8, n // 8)]
query = slice(watched.clean.goal, None)
query_tokens = ["the goal", *watched.clean.labels()[query][1:-2], "the start", ","]


def preferences(planner):
    """By steps back from the goal: a tensor over problems, layers, heads and the query's tokens."""
    own = planner.encode(watched.clean.problems, watched.clean.paths)  # vocabularies differ
    seen, margins = activations(planner, own, "pattern", at=query), {}
    for k in range(1, LENGTH + 1):
        signs = watched.clean.back(k).float() - watched.corrupted.back(k).float()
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
            "from": f"query token {token + 1}, {query_tokens[token].strip()!r}",
            "before tuning": estimate(before[k][1::2, layer, head, token]),
            "after": estimate(margins[1::2, layer, head, token]),
        }


# %%
before = preferences(untuned)
readers = {
    name: pd.DataFrame(best_readers(preferences(planner), before)).set_index("steps back")
    for name, planner in models.items()
}
print(f"Each head's preference for a rule over its twin, on {len(watched) // 2} problems:")
pd.concat(readers).map(str)

# %%
batch = tuned.encode([example])
seen = activations(tuned, batch, "pattern")[0]
panels = {
    f"head {layer}.{head}, for rule {listed(rules.index)} back": seen[layer, head]
    for (layer, head), rules in readers["tuned"].groupby(["layer", "head"], sort=False)
}
described(
    drawing.attention_grid(panels, batch, problem=example),
    "As in Figure 3: the patterns of those heads on the example, and the rules that each prefers.",
)

# %% [markdown]
# ## Does it use heads that it had before tuning?
#
# An **induction head** finds an earlier copy of the present token, and reads the token after it. To
# score a head, we repeat a run of random tokens, and take its attention from the repeat to those
# places. We count a head that scores 0.5 or more in GPT-2 before tuning.


# %%
def induction_scores(planner, rows=8, length=30):
    """A tensor over layers and heads."""
    generator = torch.Generator().manual_seed(0)
    once = torch.randint(len(planner.vocab), (rows, length), generator=generator)
    start = torch.full((rows, 1), planner.encoder.tokenizer.bos_token_id)
    with torch.no_grad():
        _, cache = planner.model.run_with_cache(
            torch.cat([start, once, once], 1), names_filter=lambda name: "pattern" in name
        )
    seen = torch.stack([cache["pattern", layer] for layer in range(planner.config.layers)], 1)
    return seen.diagonal(1 - length, -2, -1)[..., -length:].mean((0, -1))


induction = induction_scores(untuned)
is_induction = induction >= 0.5
print("Induction heads:", listed(f"{n}.{head}" for n, head in is_induction.nonzero().tolist()))

# %% [markdown]
# We ablate those heads in the tuned model, by zeroing their output at every token. The control
# ablates as many other heads of the same layers, drawn afresh for each problem. Heads may be needed
# merely to copy a noun, so we ask only that the right step outranks the wrong one.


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


ablations = {}
for name, pairs in goal_pairs.items():
    everywhere = is_induction.repeat(len(pairs), 1, 1)
    ablations[name] = {
        "no heads": estimate(pairs.difference(pairs.logits[:, 0]) > 0),
        "induction heads": right_without(models[name], pairs, everywhere),
        "other heads": right_without(models[name], pairs, as_many_others(len(pairs))),
    }

# %% [markdown] tags=["evidence"]
# To *ablate* a head is to switch it off. Does the search need heads that GPT-2 already had?

# %% tags=["evidence"]
print("Induction heads find an earlier copy of a word, and GPT-2 had them before tuning.")
print(f"Of {len(goal_pairs['tuned'])} first steps, those that are right (a guess gets 50%):")
pd.DataFrame(ablations).map("{:.0%}".format).rename_axis(index="ablated")

# %% [markdown]
# ## What is the circuit?
#
# The finder of [circuits](circuits.ipynb) keeps the fewest attention connections that carry 95% of
# the effect of changing the goal, and checks them on fresh pairs. The *colon* is the tokens
# ". Proof:", the *path* is the start's noun, and the *fork* is its comma.

# %%
circuits = {name: helpers.find_circuit(models[name], goal_pairs[name]) for name in models}
for name, circuit in circuits.items():
    print(f"{name}: {circuit}")
described(circuits["tuned"].figure(), "The tuned GPT-2's circuit, and the effect that it keeps.")


# %%
def strongest_heads(circuit, count=8):
    """A head's score is the sum of its connections' scores."""
    by_head = circuit.ranking.groupby(["layer", "head"])["score"].sum().nlargest(count)
    for (layer, head), score in by_head.items():
        top = circuit.ranking.query(f"layer == {layer} and head == {head}").iloc[0]
        yield {
            "head": f"{layer}.{head}",
            "score": score,
            "strongest connection": f"{top['query']} reads {top['key']}",
            "induction score before tuning": float(induction[layer, head]),
        }


strongest = {
    name: pd.DataFrame(strongest_heads(circuit)).set_index("head")
    for name, circuit in circuits.items()
}
if second:
    shared = strongest["tuned"].index.intersection(strongest["second seed"].index)
    print(f"The two seeds share {len(shared)} of their {len(strongest['tuned'])} strongest heads.")
pd.concat(strongest).round(2)

# %% [markdown] tags=["evidence"]
# ## Does it search on ProsQA, or take the shortcut?
#
# A question of ProsQA (Hao et al., 2024) has some 36 rules, with many forks, and offers two nouns.
# The model reads the text, and writes a proof and then its answer.

# %% [markdown]
# An adapter that was tuned on chains alone cannot do that, and skips this part.

# %%
answers_questions = "added" in tuned.info["config"]
if answers_questions:
    (shown,) = prosqa_questions.sample(1)
    print(shown.text, tuned.ask(shown.text), f"The right answer: {shown.answer}", sep="\n\n")

# %% [markdown] tags=["evidence"]
# A question is *proved* if each step is a stated rule, the proof stops at the right noun, and the
# answer names it. The control walks along rules picked at random. ProsQA has two regularities that
# a model could lean on, so we also ask questions without them.
#
# - Its wrong noun is nearly always close to another person. In our **twins**, only the direction of
#   the rules tells the candidates apart.
# - Its candidates are all dead ends. So we ask the same questions with a new **rule out** of each
#   candidate. We also ask about plain **chains** that go on past the answer. These have no forks,
#   so they test only whether the model follows rules and stops.

# %% [markdown]
# The tests were fixed beforehand. Twins, and questions with rules out, must be proved at most 5
# points less often than the validation set, and chains at least 85% of the time. Twins must also
# beat the control. Tuning used other questions of all these kinds. They follow the statistics of
# ProsQA's validation set, but include none of it. That set was scored between runs of tuning, and
# guided them, so its figure may be a little high.

# %%
if answers_questions:
    size = max(4, 3 * n // 5)
    main_set = "ProsQA's validation set" if validation else "our questions of ProsQA's kind"
    usual = validation or prosqa_questions.sample(size)
    rules_out = "the same, with rules out"
    chains = scoring.chain_sets(max(4, 2 * n // 5))
    sets = {
        main_set: usual,
        rules_out: scoring.with_rules_out(usual),
        "twins": prosqa_questions.sample(size, twins=True),
        **chains,
    }
    scored = {name: scoring.score(tuned, questions) for name, questions in sets.items()}
    proved = {name: estimate(rows["proved"]) for name, rows in scored.items()}

# %% [markdown] tags=["evidence"]
# The table gives each set of questions, with its size, and how often the model gets them right.

# %% tags=["evidence"]
if answers_questions:
    columns = ["answer right", "proved", "a random walk proves it"]
    shares = {
        f"{name} ({len(rows)})": {column: f"{estimate(rows[column]):.1%}" for column in columns}
        for name, rows in scored.items()
    }
    display(pd.DataFrame(shares).T)

# %%
if answers_questions:
    by_length = pd.concat(scored, names=["set"]).groupby(["set", "steps"])["proved"]
    display(by_length.agg(lambda right: f"{right.sum()} of {len(right)}").unstack(fill_value=""))

# %% [markdown]
# ProsQA's test set guided no choice. It was scored once, on the final weights, by
# `python scripts/score_prosqa.py prosqa_test.json`. We load that score if it is this adapter's.

# %%
stored = files.ROOT / "data" / "prosqa.json"
test = files.read_record(stored) if stored.exists() else {}
has_test_score = test.get("sha256") == files.sha256(tuned.path)
if has_test_score:
    print(f"{test['n']} questions, from the file with SHA-256 {test['file_sha256']}")
    print(f"answer right: {proportion(test['right'], test['n']):.1%}")
    print(f"proved: {proportion(test['proved'], test['n']):.1%}")
else:
    print("No score on the test set is stored for this adapter.")

# %% [markdown]
# Tuning scored new questions of ProsQA's kind as it went. It followed a shortest proof, and asked
# that every token which the model would have written there was right. That is quicker than letting
# it write, and it uses the rounded arithmetic of tuning, so the score differs a little. The shipped
# adapter's last run went on from an adapter that already answered such questions.

# %%
if log := [entry for entry in tuned.info["log"] if "tokens" in entry]:
    asked = WATCHED_QUESTIONS * log[0]["n"]
    curve = {
        e["tokens"] / 1e6: proportion(round(e["accuracy"]["prosqa"] * asked), asked) for e in log
    }
    fig, ax = drawing.figure(size=(6.5, 3))
    labels = {"xlabel": "millions of tokens", "ylabel": "every token right", "ylim": (0, 1.03)}
    drawing.curves(ax, {"": curve}, xlim=(0, None), **labels)
    ax.yaxis.set_major_formatter("{x:.0%}")
    caption = "Accuracy on full-size questions in the last run of tuning, with 95% intervals."
    display(described(fig, caption))

# %% [markdown]
# ## How does it choose its first step there?
#
# We draw questions whose proof has four steps, and only one right first step. As on the chains, a
# rule of the proof swaps subjects with another rule, so that another first step becomes right. We
# keep the questions in which all but the person's own rule can be crossed so, whether or not the
# model gets them right. They are far harder than ProsQA's own, where several first steps are often
# right.
#
# First, does the step depend on each rule of the proof? We take the **logit difference** between
# the two first steps. A model that ignores a rule cannot be right both before and after its
# crossing.

# %%
count = max(4, n // 25)
drawn = list(islice(crossing.crossed_questions(LENGTH), 2 * count))
crossed = [pair for pairs in drawn[:count] for pair in pairs]
if answers_questions:
    question_pairs = crossing.line_up(tuned, crossed)
    both_right = (question_pairs.logits.argmax(-1) == question_pairs.steps).all(1)
    by_rule = zip(*(x.view(count, -1).T for x in (question_pairs.gap, both_right)), strict=True)
    dependence = {
        f"rule {k} back": {
            "crossing it lowers the logit difference by": f"{estimate(gap):.1f}",
            "right both before and after": f"{estimate(right):.0%}",
        }
        for k, (gap, right) in enumerate(by_rule, 1)
    }
    display(pd.DataFrame(dependence).T)

# %% [markdown]
# In which layers does it read them? In one layer at a time, we keep the question's tokens from
# reading some rules, and measure the share of the logit difference that is lost.

# %%
if answers_questions:
    lost = knockouts(tuned, [pairs[0] for pairs in drawn])
    fig, ax = drawing.figure(size=(9, 3.2))
    by_layer = lost.drop(columns="all").map(lambda share: share.value)
    cells = drawing.heatmap(ax, by_layer, list(by_layer), list(by_layer.index), signed=True)
    ax.set(xlabel="layer")
    fig.colorbar(cells, label="share lost")
    caption = (
        "The share of the first step's logit difference that is lost when the question cannot read "
        f"a kind of rule in one layer. Means of {len(drawn)} questions."
    )
    display(described(fig, caption))
    display(Markdown("The share that is lost when the question cannot read them in any layer:"))
    display(lost[["all"]].map(str).rename(columns={"all": "in all layers"}))

# %% [markdown]
# When does each rule reach the question, and do the other rules hear of it? That is the
# test that we used on chains. No rule can see the question, which comes after it, so whatever rules
# pass to each other, they pass before it is read. The graphs model gets the same graphs as edge
# lists, with the right noun as its goal. The tree model takes only trees, and gets two arms.
# GPT-2 before tuning has no tokens for these nouns, so the lower row lacks that control, and cannot
# show that passing information is a part of the search.

# %%
most_rules = max(len(question.rules) for question, _ in crossed)
trees, graphs = helpers.load("trees"), helpers.load("graphs", loops=4, edges=most_rules)
as_edges = line_up(graphs, [(one.problem, other.problem) for one, other in crossed])
compared = {
    "the tree model": tracing.trace_search(trees, tracing.two_arms(trees, LENGTH, count)),
    "the graphs model, four loops": tracing.trace_pairs(graphs, as_edges, count),
}
if answers_questions:
    compared["GPT-2"] = tracing.trace_pairs(tuned, question_pairs, count)

# %%
places = {tracing.QUERY: "patching the question", tracing.OTHER_EDGES: "patching the other rules"}
fig, axes = drawing.figure(2, len(compared), (3.7 * len(compared), 5), sharey=True, sharex="col")
for column, (name, trace) in zip(axes.T, compared.items(), strict=True):
    for ax, (place, label) in zip(column, places.items(), strict=True):
        series = {f"rule {k} back": held.to_dict() for k, held in trace.effects(place).items()}
        drawing.curves(ax, series, xlabel="after layer", ylabel=label)
        ax.label_outer()
    drawing.title(column[0], name)
described(
    fig,
    "Three models choose a first step, four rules from the goal. One rule is changed, and tokens "
    "are patched from the unchanged run: an effect of 1 restores the old step. Above, when the "
    "rule reaches the question. Below, whether other rules carry it before the question is read, "
    f"which they may also do in a model that cannot search. Means of {count} problems.",
)

# %%
pd.DataFrame({name: summary(trace) for name, trace in compared.items()}).map(str)

# %% [markdown]
# ## The answer

# %% tags=["report"]
trace, (after, prior) = traces["tuned"], (points[m][LENGTH] for m in ("tuned", "before tuning"))
arrivals = listed(f"{layer.value:.1f}" for layer in trace.arrivals().values())
in_turn = all(delay.low > 0 for delay in trace.delays().values())
needs = ablations["tuned"]["induction heads"].high < ablations["tuned"]["other heads"].low
text = (
    f"Tuned on chains of rules in English, **GPT-2 searches {trace.direction()}**. It takes in the "
    f"rules 1, 2 and 3 steps from the goal at layers {arrivals} on average"
    f"{'' if in_turn else ', which is too close to be sure of their order'}. "
    f"It gets {after.value:.1%} of {after.n} proofs of {LENGTH} steps right, against "
    f"{prior.value:.0%} of {prior.n} before tuning. It "
    f"{'needs' if needs else 'was not shown to need'} GPT-2's *induction heads*, which find an "
    "earlier copy of a word."
)
if has_test_score:
    text += (
        "\n\nOn ProsQA's test set, it gives the right answer with a valid proof "
        f"**{test['proved'] / test['n']:.1%}** of the time ({test['n']} questions)."
    )
if answers_questions and not both_right.all():
    text += (
        " But many such questions have several right first steps, and **its search is not exact**. "
        "We made harder ones with only one, in pairs that differ by two words and need different "
        f"steps. It gets both right in {int(both_right.sum())} of {len(both_right)} pairs."
    )
headline = (
    f"**GPT-2 searches {trace.direction()}** when tuned on rules in English. It then gets "
    f"{after.value:.0%} of {LENGTH}-step proofs right."
)
finding(text, headline=headline)

# %% tags=["evidence"]
if answers_questions:
    lowest = proved[main_set].value - 0.05
    walk = estimate(scored["twins"]["a random walk proves it"])
    no_shortcut = proved["twins"].value >= lowest and proved["twins"].low > walk.high
    on_chains = min(proved[name].value for name in chains)
    no_dead_ends = proved[rules_out].value >= lowest and on_chains >= 0.85
    text = (
        f"It proves {proved[main_set].value:.1%} of {main_set}, and {proved['twins'].value:.1%} "
        "of questions in which only the rules' direction tells the candidates apart, so it "
        f"{'does not need' if no_shortcut else 'may lean on'} ProsQA's shortcuts.\n\n"
        "In ProsQA, no rule leads out of a candidate answer. When we add such rules it proves "
        f"{proved[rules_out].value:.1%}, and of plain chains at least {on_chains:.1%}. So it "
        f"{'does not need' if no_dead_ends else 'may need'} the answer to be a dead end.\n\n"
        "To choose its first step on such questions, it searches "
        f"{compared['GPT-2'].direction()}."
    )
    display(Markdown(text))
