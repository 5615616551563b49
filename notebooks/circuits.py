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
# # Can a circuit be found without assuming one?
#
# A *connection* is what one attention head carries from tokens of one role, such as "the edge 2
# back from the goal", to those of another, such as the fork. The circuit finder takes pairs of
# problems that differ in their goal, and keeps the fewest connections that carry the difference to
# the answer. Their *faithfulness* is the share of the effect that they keep alone, on fresh pairs.

# %% [markdown]
# [Circuits](../docs/circuits.md) gives the method, and the [glossary](../docs/glossary.md) the
# other terms.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"  # the same, for a model of graphs with cycles
no_growth = "shipped"  # or a folder of tree models, to measure for the `recurrence` notebook
n = 1000  # pairs for each trained model's circuit; the other tests have a fifth as many
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from pathlib import Path

import pandas as pd
from IPython.display import display

import helpers
from helpers import files
from helpers.analysis import pairs
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.running.findings import described, finding
from helpers.studies.circuits import chain_circuits
from helpers.studies.circuits.finder import COLUMNS
from helpers.studies.handbuilt.variants import VARIANTS

tree_model = helpers.load(trees or "trees")
cycle_model = helpers.load(scc or "scc")
if cycle_model.task.name == "trees":
    raise ValueError(f"scc is {scc!r}, a tree model. Give a model of graphs with cycles.")
test_size = max(8, n // 5)


def checkpoints_in(folder):
    """The finished models in a folder, by name."""
    paths = sorted(Path(folder).glob(f"*{files.SUFFIX}"))
    found = {path.stem: path for path in paths if not path.stem.endswith(".state")}
    if not found:
        raise ValueError(
            f"no_growth is {folder!r}, which holds no checkpoint such as seed0{files.SUFFIX}. "
            "Give a folder of tree models, or 'shipped'."
        )
    return found


other_models = {} if no_growth == "shipped" else checkpoints_in(no_growth)

# %% [markdown]
# ## Does it find a circuit that we know?
#
# First we try it on [models built by hand](handbuilt.ipynb). The variants take their steps in other
# layers, keep an edge on other tokens, or search twice. A perfect result keeps every true
# connection and no false one. The controls are as many connections at `random`, and the model
# `without` those kept.
#
# These models guess at far forks, so we use pairs that they get right. The paths are as long as
# each can search: among mixed lengths, so few pairs would hardly show the last step. We give the
# finder's integral only 4 `steps`, the fewest that it would choose by itself.


# %%
def goal_pairs(planner, count, **options):
    """Problems from the model's own task, each with a second goal that changes a step."""
    return pairs.population(planner, pairs.change_goal, planner.task.main_family, count, **options)


def calibrate(planner):
    """The finder's circuit against the true one."""
    posed = goal_pairs(planner, test_size, lengths=[len(planner.info["design"]["back"]) + 1])
    circuit = helpers.find_circuit(planner, posed[posed.flipped(posed.logits[:, 0])], steps=4)
    truth = pd.DataFrame(planner.info["circuit"]).set_index(COLUMNS).index
    scores = circuit.ranking.set_index(COLUMNS)["score"].abs()
    is_true = scores.index.isin(truth)
    kept_is_true = is_true[: len(circuit.messages)]
    return {
        "true connections": len(truth),
        "true kept": kept_is_true.sum(),
        "false kept": (~kept_is_true).sum(),
        "weakest true score": f"{scores[is_true].min():.4f}",
        "strongest false": f"{scores[~is_true].max():.4f}",
        **{name: str(getattr(circuit, name)) for name in ("faithfulness", "random", "without")},
        "fresh pairs": circuit.faithfulness.n,
    }


calibration = pd.DataFrame(
    [calibrate(helpers.handbuilt(**options)) for options in VARIANTS.values()], list(VARIANTS)
)
calibration

# %% [markdown]
# ## Does it find one where there is none?
#
# An untrained model's answer hardly depends on the goal, so there is no effect to explain.


# %%
def circuit_of(planner, count):
    """The circuit for a change of goal. If the finder refuses, we print why, and give None."""
    try:
        return helpers.find_circuit(planner, goal_pairs(planner, count))
    except pairs.NoGap as refusal:
        print(refusal)


circuit_of(tree_model.untrained(), test_size)

# %% [markdown] tags=["report"]
# ## The tree model
#
# Read the diagram from the bottom up. A search from the goal is a staircase, in which each layer
# reads an edge farther back.

# %% tags=["report"]
if tree_circuit := circuit_of(tree_model, n):
    caption = (
        "The tree model's circuit. Each arrow is a connection that the finder kept, from the "
        "tokens read to the tokens that read them. Its width shows its score: the finder's "
        "estimate of the part of the effect that it carries. A layer has no arrow if what it reads "
        "hardly depends on the goal, as when it only looks up the fork's children. Below is the "
        "effect that these connections keep alone, beside two controls: as many at random, and "
        "all the others."
    )
    display(described(tree_circuit.figure().save(out, "circuit-trees"), caption))

# %% [markdown] tags=["report"]
# Random connections are a weak rival, since most of them lie where nothing happens. A *matched*
# circuit keeps the layers and the reading tokens of ours, and draws only what is read. We also ask
# whether each connection earns its place, by knocking it out of the circuit.

# %% tags=["report"]
if tree_circuit:
    caption = (
        "Left: the effect kept by the tree model's strongest connections, and by matched random "
        "ones, as more are kept. Right: the effect lost when one connection is taken from the "
        "circuit, with 95% intervals."
    )
    display(described(tree_circuit.evidence(), caption))
    needed = (tree_circuit.knockouts["low"] > 0).sum()
    curve = tree_circuit.curve.set_index(["size", "circuit"])["faithfulness"]
    print(
        f"At the circuit's size, matched circuits keep "
        f"{curve[len(tree_circuit.messages), 'matched']:z.2f}. Knocking out a connection surely "
        f"loses some of the effect for {needed} of the {len(tree_circuit.messages)}."
    )

# %% [markdown] tags=["report"]
# ## The cycle model
#
# Its graphs have several routes to the goal, and each of its layers has several heads.

# %% tags=["report"]
if cycle_circuit := circuit_of(cycle_model, n):
    caption = "The cycle model's circuit, drawn in the same way. The boxed numbers are heads."
    display(described(cycle_circuit.figure().save(out, "circuit-scc"), caption))

# %% [markdown]
# Which heads take which step? The table lists each head (layer.head) whose connections score 0.02
# or more in all, and what it mainly reads. Scores are only estimates. So on new pairs we patch in
# each head's output from the run with the other goal, and measure the effect that is lost. The
# control does that to all the unlisted heads at once.


# %%
def effect_lost(posed, heads):
    edits = [Edit(Site("z", layer, head=head), posed.corrupted) for layer, head in heads]
    kept = posed.recovered(intervene(cycle_model, posed.clean, edits))
    return str(posed.effect(posed.gap - kept))


def main_reads(connections):
    """A head's strongest connections in words: those with a fifth or more of its top score."""
    strength = connections["score"].abs()
    strong = connections[strength >= strength.max() / 5]
    keys = strong.groupby("query", sort=False)["key"].agg(", ".join)
    return "; ".join(f"{query} reads {read}" for query, read in keys.items())


def heads_table(circuit, posed):
    rows, unlisted = {}, []
    for (layer, head), connections in circuit.ranking.groupby(["layer", "head"]):
        if connections["score"].sum() >= 0.02:
            rows[f"{layer}.{head}"] = main_reads(connections), effect_lost(posed, [(layer, head)])
        else:
            unlisted.append((layer, head))
    rows[f"the other {len(unlisted)}"] = "", effect_lost(posed, unlisted)
    return pd.DataFrame(rows, ["mainly", f"effect lost ({len(posed)} pairs)"]).T


if cycle_circuit:
    with pd.option_context("display.max_colwidth", None):
        display(heads_table(cycle_circuit, goal_pairs(cycle_model, test_size, seed="report")))

# %% [markdown] tags=["report"]
# The finder sees only what the change of goal moves. What the edges pass to each other is the same
# for every goal, so it is missing here, and so is the work of the MLPs.

# %% tags=["report"]
exact = calibration.query("`true kept` == `true connections` and `false kept` == 0")
found = "no circuit, since the goal hardly changes its answer"
if tree_circuit:
    found = (
        f"that {len(tree_circuit.messages)} of the {len(tree_circuit.ranking):,} connections that "
        f"attention makes between kinds of token carry {tree_circuit.faithfulness.value:.2f} of "
        "the goal's effect on the answer"
    )
finding(
    "**An automatic circuit finder**, which is told of no layer or head, recovers the exact "
    f"circuit in {len(exact)} of {len(calibration)} variants of a model that we wrote by hand. "
    f"In the tree model, it finds {found}.",
    headline=True,
)

# %% [markdown]
# ## Other tree models
#
# [recurrence](recurrence.ipynb) shows the stored circuits of models trained without our recipe. If
# `no_growth` names a folder, the models in it are measured in the same way, into `no-growth.json`.

# %%
if other_models:
    records = {name: chain_circuits.measure(helpers.load(p), n) for name, p in other_models.items()}
    files.write_record(Path(out, "no-growth.json"), runs=records)
    display(chain_circuits.summary(records))
