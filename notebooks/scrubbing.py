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
# # Does our account of the layers survive causal scrubbing?
#
# Our account says on which nodes each layer's attention output at the fork depends. If it is right,
# we can take that output from any other tree that agrees on those nodes, a *donor*, and lose
# nothing. That test is *causal scrubbing* (Chan et al., 2022).

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
n = 1000  # the main test has three fifths as many trees
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import pandas as pd
import torch

import helpers
from helpers import drawing, files
from helpers.running.findings import described, finding
from helpers.studies.handbuilt.variants import VARIANTS

sys.path.append(str(files.ROOT / "notebooks"))
from causal_scrubbing.hypotheses import ANSWER, NOTHING, Clause, ancestors, true_hypothesis
from causal_scrubbing.scrub import COIN, TOLERANCE, scrub
from causal_scrubbing.trees import at_full_reach, draw_donors

LAYERS = range(6)
planner = helpers.load(trees)
config = planner.config
if (config.task, config.layers, config.nodes) != ("trees", len(LAYERS), 16):
    raise ValueError(f"Give a model of six layers on 16-node trees, not {planner}.")

# %% [markdown]
# ## What is a donor?
#
# A hypothesis has a *clause* for each layer, which names some nodes. A donor has those nodes in the
# same places, the edges between them in the same order, and a path of the same length. All else is
# redrawn, and the donor too is held out of training. This clause keeps the goal and the two nodes
# above it, its *ancestors* 1 and 2:

# %%
example = planner.sample("deep", 1, lengths=[5])
donor = draw_donors(example, ancestors(0, 1, 2), seed=0)
drawing.graph_row(example + donor, ["a tree", "a donor"], (9, 2.8))

# %% [markdown]
# ## The test
#
# A fork needs only one bit, so a careless test passes almost anything. Ours is in
# [scrub.py](causal_scrubbing/scrub.py), and works as follows.
#
# - We write the donors' outputs into the same tree with **a goal in the other branch**, so that
#   nothing else in the prompt can supply the answer.
# - The **score** is the chance of the right step, scaled from 0 for that prompt untouched to 1 for
#   the intact model. A coin toss between the two children gets about a half.
# - We test **every k**: layers 0 to k are written, and the later ones run on them. With all
#   six written, a last donor that has the right answer can pass whatever the others hold. The
#   *answer only* hypothesis shows this: at every layer it keeps just the start and the right child.
# - The tree's **own outputs** show what a true hypothesis would score. That is under 1 if later
#   layers also learn of the goal from elsewhere, such as the colon. A hypothesis's **error** is its
#   distance from them, tree by tree, on the same scale.
#
# A hypothesis is *accepted* if at every k the error's 95% interval is within 0.1. It is
# *rejected* if at some k the interval is wholly beyond that, and otherwise *inconclusive*.
#
# ## Can it tell a true hypothesis from a false one?
#
# We chose this rule after a simpler one, on the loss, could not tell our hypothesis from the answer
# alone. It was fixed on [hand-built models](handbuilt.ipynb), whose circuits are known, before the
# tree model was run under it. Only the first of these hypotheses is true of them.


# %%
def variant(name):
    return helpers.handbuilt(**VARIANTS[name])


def calibrate(model):
    true = true_hypothesis(model)
    hypotheses = {
        "true": true,
        "true of a later search": true_hypothesis(variant("late")),
        "true of an earlier pick": true_hypothesis(variant("early pick")),
        "layers 1 and 2 exchanged": [true[0], true[2], true[1], *true[3:]],
        "one step left out": [*true[:3], NOTHING, *true[4:]],
        "answer only": [ANSWER] * len(LAYERS),
    }
    return scrub(model, at_full_reach(model, max(8, n // 16)), hypotheses).verdicts()


calibration = {name: calibrate(variant(name)) for name in ("plain", "colon")}
pd.concat(calibration, names=["hand-built model", "hypothesis"])

# %% [markdown]
# ## The tree model
#
# Our hypothesis was formed on other trees (seed 1), from what [mechanism](mechanism.ipynb) shows of
# the shipped model.

# %% [markdown] tags=["report"]
# | layer | we say that its attention output depends only on |
# | --- | --- |
# | 0 | the goal |
# | 1 | the goal and its parent |
# | 2 | the goal and 4 ancestors: the edge read, and what that edge has itself read |
# | 3 | the fork and its two children, but not which of them is right |
# | 4 | the goal and 7 ancestors |
# | 5 | the fork, its children, and the first 3 edges of the path |

# %% [markdown]
# Beside it stands the paper's search carried on: layer k depends on the edge k back alone.


# %%
def fork_nodes(problem):
    return [problem.start, *problem.children[problem.start]]


OURS = [
    ancestors(0),
    ancestors(0, 1),
    ancestors(*range(5)),
    Clause(fork_nodes, either_way=True),
    ancestors(*range(8)),
    Clause(lambda problem: problem.path[:4] + fork_nodes(problem)),
]
HYPOTHESES = {
    "ours": OURS,
    "an edge a layer": [ancestors(0), *(ancestors(k - 1, k) for k in LAYERS[1:])],
    "answer only": [ANSWER] * len(LAYERS),
}
problems = planner.sample("deep", max(8, n * 3 // 5), lengths=range(2, 14))
result = scrub(planner, problems, HYPOTHESES)
result.verdicts()

# %% tags=["report"]
fig, ax = drawing.figure(size=(7, 3.4))
scores = {name: dict(enumerate(result.scores(name))) for name in result.chances}
drawing.curves(ax, scores, xlabel="last layer taken from donors", ylabel="score", ylim=(0, 1.05))
described(
    fig.save(out, "scrubbing"),
    f"How well the donors' outputs restore the right step, on {len(problems)} trees whose goal was "
    "moved: 0 is not at all, and 1 is the intact model. A true hypothesis follows the line of the "
    "tree's own outputs. 'An edge a layer' is the paper's search carried through all six layers, "
    "and 'answer only' keeps just the start and the right child. Bands are 95% intervals.",
)

# %% [markdown]
# Some of our clauses hold the answer: layer 5's always, layer 4's on paths of up to 8 edges, and
# layer 2's up to 5. So here are the paths of 9 edges or more alone. They have a weakness of their
# own: the goal's branch is always the larger, so a confused model can still beat a coin toss.

# %%
result.only(torch.tensor([len(problem.path) - 1 >= 9 for problem in problems])).verdicts()

# %% [markdown]
# ## Does every clause matter?
#
# We drop one at a time, and take that layer's output from an unrelated tree. If the rest were still
# accepted, scrubbing would be no evidence for the clause dropped. This check was added after the
# tree model was run, and has no part in the verdict.

# %%
shorter = {f"without layer {k}'s": [*OURS[:k], NOTHING, *OURS[k + 1 :]] for k in LAYERS}
scrub(planner, problems[: max(8, n // 5)], shorter).verdicts().drop(COIN)

# %% [markdown] tags=["report"]
# Acceptance shows that the nodes named are enough, and not that they are the fewest: layer 4 keeps
# eight, which is the whole of a short path.

# %% tags=["report"]
ANSWERS = {"accepted": "Yes", "rejected": "No", "inconclusive": "The test cannot tell"}
if (verdict := result.verdict("ours")) in ANSWERS:
    error = {name: f"{max(result.errors(name)).value:.2f}" for name in result.chances}
    said = (
        f"{ANSWERS[verdict]}. At the tree model's fork, we replace each layer's attention output "
        "with one from another tree, which "
        "shares only the nodes that we say the layer depends on. The chance of the right step "
        f"then differs by at most {error['ours']} from what the tree's own outputs give, however "
        f"many layers are replaced. On this scale a change of goal is 1, and we allow {TOLERANCE}. "
        f"Tossing a coin has an error of {error[COIN]}, and the rival account that every layer "
        f"goes back just one edge has {error['an edge a layer']}."
    )
else:
    said = "The test does not apply: this model's first step hardly depends on the goal."
finding(said)
