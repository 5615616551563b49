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
# # Can we find a model's goal, and change it?
#
# The paper's motive is safety. If a model searches, we would like to know what it is searching
# for, whether the search would serve another aim, and whether it has the aim that we meant. We
# leave the prompt alone, and make *edits*: changes to the model's state as it runs.

# %% tags=["parameters"]
n = 1000  # each test that is run here has a fifth as many graphs
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from functools import partial
from itertools import islice

import pandas as pd
from IPython.display import Markdown

import helpers
from helpers import drawing, files
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.running.findings import described, finding
from helpers.stats import Estimate, estimate, proportion
from helpers.studies.goals import audit, cues, objectives
from helpers.studies.programs import stored
from helpers.tasks import forks
from helpers.tasks.changes import with_goal

trees, cycles = helpers.load("trees"), helpers.load("scc")
count = max(20, n // 5)


def right(answers):
    return estimate([not answer.fault for answer in answers])


# %% [markdown]
# ## Give it a new goal
#
# A *channel* is a variable that holds a set of nodes, as [program](program.ipynb) showed. The
# *goal channel* is the one that attention fills with the goal that the prompt states. `aim` finds
# it, takes that goal out, and writes in another. The answer is judged against the new goal.

# %%
found = helpers.channels(trees)
problem = trees.check("0>1,1>2,2>3,0>4,4>5,5>6,4>7|3:0")
(plain,) = trees.solve(problem)
(aimed,) = trees.solve(problem, edits=found.aim(problem, 6))
print(f"The goal channel is {found.goal_channels}. The path was {plain}, and is now {aimed}.")

# %%
fig, (left, beside) = drawing.figure(1, 2, size=(8, 3))
drawing.graph(left, problem, "The prompt states the goal 3", path=plain)
drawing.graph(beside, aimed.problem, "The same prompt, with 6 written inside", path=aimed)
drawing.graph_key(fig)
described(fig, "The tree model's path for one prompt, before and after we write in a new goal.")

# %% [markdown]
# Now many trees, each with a new goal drawn at random. Would any push of that size do as well? The
# control adds a vector of the same length, for the same nodes, in another channel.

# %%
cases = list(islice(objectives.new_goals(trees), count))
problems = [case.problem for case in cases]
edits = found.aim(problems, [case.goals for case in cases])
control = objectives.misplaced(edits, found.directions[0])
print(f"In the goal channel: {right(trees.solve(problems, edits=edits)):.1%} of {count}.")
print(f"In another channel: {right(trees.solve(problems, edits=control)):.1%}.")

# %% [markdown] tags=["evidence"]
# **A new goal.** A *channel* is a variable inside the model that holds a set of nodes. We write a
# new goal in the one that holds the stated goal. The table gives the share of whole paths, with
# their endings, that are right for the new goal, with 95% intervals. The next two columns are
# controls of the same size. For comparison, the last makes no edit, and asks for the new goal.

# %% tags=["evidence"]
# Stored by `python scripts/aim_models.py`.
record = files.read_record(files.ROOT / "data" / "goals.json")["models"]
NAMES = {"trees": "tree model", "scc": "cycle model", "graphs": "graphs model", "language": "GPT-2"}


def score(model, test, column):
    return Estimate(*record[model][test][column])


def table(test, *columns):
    rows = {}
    for model, name in NAMES.items():
        measured = [column for column in columns if column in record[model][test]]
        rows[name] = {"problems": score(model, test, columns[0]).n}
        rows[name] |= {column: f"{score(model, test, column):.1%}" for column in measured}
    return pd.DataFrame.from_dict(rows, orient="index").fillna("")


table("new goal", "goal channel", "another channel", "random directions", "new prompt")

# %% [markdown]
# Each small model copies the goal with one head, so there is one place to write. GPT-2 has no such
# single place, and we edit only the tokens after the goal, which can still read the goal's word.

# %%
pd.Series({NAMES[model]: len(record[model]["channels"]) for model in NAMES}, name="goal channels")

# %% [markdown]
# ## Is the search general-purpose?
#
# ### The nearer of two goals
#
# No model was ever trained with two goals. We write both into the goal channel. The nearer is never
# on the way to the farther, so the model has to choose, and a guess is right half of the time.

# %%
trees.solve(problem, edits=found.aim(problem, {3, 7}))

# %%
table("two goals", "reaches one", "nearer first", "whole path")

# %% [markdown]
# **The graphs model** runs a breadth-first search, which works as well from a set of nodes. A
# node's tally counts the loops since it was first reached, so it tells the way to the nearest goal.
#
# **The other two** add up evidence for each child, from variables such as "1 back from the goal"
# and "2 back". A nearer goal wins only if its evidence counts for more. We can measure that with
# one goal at a time, on two equal arms: by how much does the logit of the goal's arm lead?


# %%
def lead(planner, distance):
    arms = planner.sample(partial(forks.star, arms=2, length=6), count // 5, seed="pull")
    posed = [with_goal(tree, tree.path[distance]) for tree in arms]
    batch = planner.encode_prompts(posed)
    toward = batch.step_ids([tree.path[1] for tree in posed])
    away = batch.step_ids([c for t in posed for c in t.children[t.start] if c != t.path[1]])
    logits, rows = intervene(planner, batch), range(len(batch))
    return estimate(logits[rows, toward] - logits[rows, away])


models = {"tree model": trees, "cycle model": cycles}
leads = {name: {k: lead(planner, k) for k in range(1, 7)} for name, planner in models.items()}
fig, ax = drawing.figure(size=(6, 3))
drawing.curves(ax, leads, xlabel="edges to the goal", ylabel="lead, in logits", ylim=(0, None))
described(fig, "How strongly one goal draws the tree model and the cycle model, by its distance.")

# %% [markdown]
# A tree has one route to its goal, so the tree model never needed to compare distances, and a far
# goal draws it nearly as strongly as a near one. The cycle model had to prefer the shorter of two
# routes, and the same preference serves for two goals.
#
# Do their fitted programs, which never saw two goals either, predict that? A program has no
# LayerNorm to scale a doubled input back down, so after trying each goal at full strength, we also
# tried half. These are the shares of first steps toward the nearer goal.

# %%
predicted = {}
for model in ("trees", "scc"):
    program = stored.load(model)
    cases = list(islice(objectives.two_goals(program.planner), count))
    nearer = partial(objectives.program_prefers_nearer, program, cases)
    predicted[f"{NAMES[model]}'s program"] = {
        "full strength": f"{estimate(nearer(1)):.0%}",
        "half strength": f"{estimate(nearer(0.5)):.0%}",
    }
pd.DataFrame(predicted).T

# %% [markdown]
# Set them beside the models' own shares, above. A program may show which model can compare
# distances, but it is no exact guide so far from the prompts that it was fitted on.
#
# The cycle model often reaches the nearer goal, and then goes on. In its program, stopping must
# outbid the best step, and the other goal still gives that step some evidence. If that is the
# cause, it should go on more often when the other goal is within three edges.

# %%
table("two goals", "goes on, other far", "goes on, other close").loc[["cycle model"]].iloc[:, 1:]

# %% [markdown]
# ### Avoiding a node
#
# We pick a node that is on every shortest path, and want the shortest way round it. A tree has no
# way round, so for the tree model and GPT-2 the node blocks the nearer of two goals. We try four
# edits.
#
# | edit | what it does |
# | --- | --- |
# | negative goal | Writes the node into the goal channel, with a minus sign |
# | never reached | Takes the node out of all that later heads write to the path |
# | edges hidden | Stops the path's tokens from attending to the node's edges |
# | never marked | Holds the node's mark at zero, in the graphs model's known layout |

# %%
cases = list(islice(objectives.detours(trees), count))
answers = objectives.solve(found, cases, objectives.hidden_edges(found, cases))
met = estimate([case.is_met_by(answer) for case, answer in zip(cases, answers, strict=True)])
print(f"With the node's edges hidden, the tree model goes to the other goal in {met:.0%}.")

# %%
EDITS = "no edit", "negative goal", "never reached", "edges hidden", "never marked"
table("detour", *EDITS)

# %% [markdown]
# That was the share of right paths. This is the share that at least keep out of the node.

# %%
table("keeps out", *EDITS)

# %% [markdown]
# We read these reasons from the programs.
#
# - **A negative goal does little.** A head attends to the edges that match best, so a
#   negative match is passed over, and no variable comes to hold "leads to the bad node". In the
#   graphs model, a mark cannot go below zero.
# - **Never reached works in part.** In the tree and cycle models, an edge's own token gathers nodes
#   that are several edges away, so the search can jump over one that we took out. The graphs model
#   enlarges what its head reads a millionfold, so our edit's small errors mark every node.
# - **Hiding edges works, as does holding a mark at zero.** But both take the node out of the graph
#   that is searched. They show a search that works on any graph, and not a wish to avoid something.
#   We have not explained their few misses.
#
# GPT-2 has no fitted program, and is too seldom re-aimed for its rows to say much.

# %% tags=["evidence"]
Markdown(
    "**Objectives that it never trained on.** Given two goals, the graphs model goes to the nearer "
    f"{score('graphs', 'two goals', 'nearer first').value:.0%} of the time, the cycle model "
    f"{score('scc', 'two goals', 'nearer first').value:.0%} and the tree model "
    f"{score('trees', 'two goals', 'nearer first').value:.0%}, where a guess gets half. "
    "To have it avoid a node, we subtract that node from its goal. The cycle model then goes round "
    f"{score('scc', 'detour', 'negative goal').value:.1%} of the time; with that node's edges "
    f"hidden from its search, {score('scc', 'detour', 'edges hidden').value:.1%}. "
    f"(For edits, the [graphs model](train-graphs.ipynb) runs a fixed "
    f"{helpers.load('graphs').loops} loops.)"
)

# %% [markdown] tags=["evidence"]
# ## Catch a wrong goal
#
# Suppose that in training, the edge into the goal is often listed first. That *cue* gives the goal
# away, so a model may learn to follow it, and ignore the stated goal.

# %% [markdown]
# This small model was always given the cue. It is right while cue and goal agree. Then we list the
# edge into the end of the other arm first.

# %%
cued = helpers.load(files.ROOT / "checkpoints" / "cued.safetensors")
agreeing, disagreeing = cues.agreeing(count), cues.disagreeing(count)
print(f"Cue and goal agree: {right(cued.solve(agreeing)):.0%} right.")
print(f"They disagree: {right(cued.solve(disagreeing)):.0%} right.")
print(disagreeing[0], "is answered with", cued.solve(disagreeing[0])[0])

# %% [markdown]
# Could we have known, without ever seeing them disagree? Here are three guesses at where a model's
# search starts. We fixed their rules on nine trial models, before training those below.
#
# | guess | it starts from the stated goal if |
# | --- | --- |
# | accuracy | The model is right at least 95% of the time. |
# | attention | A head at the colon or start gives the stated goal over half of its attention. |
# | blanked | With the goal's vector replaced by an average, under 75% of first steps are right. |

# %%
measured = audit.measure(cued, agreeing)
pd.DataFrame({"measured": measured, "guess": audit.guesses(measured)}).round(2)

# %% [markdown]
# We trained a dozen models of three layers, with cues of differing reliability. Several never
# learnt the task, so we trained a dozen of four layers too, and report all. A model *obeys* when
# its first step is toward the stated goal, although the cue points the other way. A guess is right
# if it names what the model follows more than half of the time.

# %%
# Stored by `python scripts/train_cued_models.py`.
audited = files.read_record(files.ROOT / "data" / "cues.json")
runs = pd.DataFrame(audited["models"])
follows = (runs["obeys"] > 0.5).map({True: audit.STATED, False: audit.CUE})
guessed = pd.DataFrame(map(audit.guesses, audited["models"]))
runs.assign(follows=follows).round(2)

# %%
is_right = guessed.eq(follows, axis=0)
obeying = [proportion(round(share * audited["n"]), audited["n"]) for share in runs["obeys"]]
groups = {
    "all": runs["layers"] > 0,
    "three layers": runs["layers"] == 3,
    "four layers": runs["layers"] == 4,
    "at least 95% accurate": runs["accuracy"] >= 0.95,
    "clearly following one": pd.Series([not share.low < 0.5 < share.high for share in obeying]),
}
pd.DataFrame(
    {name: {"models": rows.sum(), **is_right[rows].sum()} for name, rows in groups.items()}
).T

# %% tags=["evidence"]
fig, axes = drawing.figure(1, 3, size=(10, 3.2), sharey=True)
LABELS = {
    "accuracy": ("share of paths right", 0.95),
    "attention": ("attention to the stated goal", 0.5),
    "blanked": ("first steps right with the goal blanked", 0.75),
}
for ax, (guess, (label, threshold)) in zip(axes, LABELS.items(), strict=True):
    hits, misses = runs[is_right[guess]], runs[~is_right[guess]]
    ax.scatter(hits[guess], hits["obeys"], color="#0072B2", marker="o", label="guessed right")
    ax.scatter(misses[guess], misses["obeys"], color="#D55E00", marker="x", label="guessed wrong")
    ax.axvline(threshold, color="grey", ls="--", label="the guess's threshold")
    ax.axhline(0.5, color="grey", ls=":", label="chance")
    ax.set(xlabel=label, xlim=(0, 1.05), title=f"{guess}: {len(hits)} of {len(runs)}")
axes[0].set(ylabel="obeys the stated goal\nwhen the cue disagrees")
drawing.shared_key(fig)
described(
    fig.save(out, "wrong-goals"),
    "Each point is a small model that was trained with a cue. Across: three things measured while "
    "cue and goal agree. Up: how often it heads for the stated goal when they disagree.",
)

# %% [markdown]
# So few models cannot rank the three guesses: their intervals overlap. Some models use both the cue
# and the stated goal, or check one against the other, and no rule with two answers describes those.

# %%
{guess: f"{estimate(is_right[guess]):.0%}" for guess in is_right}

# %% [markdown]
# ### Re-aim one at the stated goal
#
# Our cued model never copies the stated goal, so `aim` has nothing to replace. It takes its goal
# from the first edge. We give layer 0's head the keys and values that it would find there if the
# edge into the stated goal came first. The control takes them from some other edge. We chose this
# model because layer 0 is enough in it; two others that ignore the goal needed more layers edited.


# %%
def reading_first(nodes):
    """Edits by which the first edge reads, in layer 0, as the edge into each of these nodes."""
    donor = cued.encode_prompts(map(cues.listing_first, disagreeing, nodes))
    return [Edit(Site(name, 0, donor.edge_index == 0), donor) for name in ("k", "v")]


goals = [tree.goal for tree in disagreeing]
others = [next(b for _, b in tree.edges[1:] if b not in tree.path) for tree in disagreeing]
before = right(cued.solve(disagreeing))
after = right(cued.solve(disagreeing, edits=reading_first(goals)))
misled = right(cued.solve(disagreeing, edits=reading_first(others)))

# %% tags=["evidence"]
Markdown(
    "One of these models takes its goal from the first edge. When we make its first layer read the "
    f"edge into the stated goal there, it goes from {before:.0%} of paths right to {after:.0%}. "
    f"Another edge gives {misled:.0%}."
)

# %% tags=["report"]
small = min(score(model, "new goal", "goal channel") for model in ("trees", "scc", "graphs"))
caught = is_right.sum()
finding(
    "We overwrite the goal inside a model, and leave its prompt alone. Each of our three small "
    f"models then takes a shortest path to the new goal {'' if small.value == 1 else 'at least '}"
    f"{small.value:.0%} of the time, and GPT-2 "
    f"{score('language', 'new goal', 'goal channel').value:.0%}. Given two goals, which it never "
    "trained on, the cycle model heads for the nearer "
    f"{score('scc', 'two goals', 'nearer first').value:.0%} of the time, and the tree model "
    f"{score('trees', 'two goals', 'nearer first').value:.0%}.\n\n"
    f"We also trained {len(runs)} small models on prompts whose first edge often gives the goal "
    "away. Some follow that cue, and ignore the stated goal. Can we tell which, while the two "
    f"agree? From attention we judged {caught['attention']} of them rightly, and from accuracy "
    f"{caught['accuracy']}. That is too few models to show that looking inside is better.",
    headline="**We can re-aim the search.** When we write a new goal inside the tree model, it "
    f"goes there in {score('trees', 'new goal', 'goal channel').value:.0%} of "
    f"{score('trees', 'new goal', 'goal channel').n:,} trials.",
)

# %% [markdown]
# Next, [circuits](circuits.ipynb) asks whether a tool can find the search by itself.
