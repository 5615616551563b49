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
# # Can a circuit be found without assuming one?
#
# So far we have mostly looked where the paper told us to. A **circuit finder** is told nothing. We
# try it on a model whose weights we wrote by hand, then on the trained ones, and last on models
# that were trained in other ways. The [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"  # the same, for a model of graphs with cycles
table = "shipped"  # or a sweep's results.csv, to compare its runs in place of ours
no_growth = "shipped"  # or a folder of tree models, to measure in place of our stored three
n = 1000  # pairs for each trained model's circuit; the other tests have a fifth as many
out = "results"

# %%
from helpers import files
from helpers.running import parameters

parameters.check(globals())
sys.path.append(str(files.ROOT / "notebooks"))

# %%
from pathlib import Path

import pandas as pd
from IPython.display import Markdown, display
from other_runs import pictures, reading

import helpers
from helpers import drawing
from helpers.analysis import pairs
from helpers.analysis.interventions import activations
from helpers.running.findings import described, finding
from helpers.studies.circuits import chain_circuits
from helpers.studies.circuits.finder import COLUMNS
from helpers.studies.handbuilt import wiring
from helpers.studies.handbuilt.variants import VARIANTS

# %%
tree_model = helpers.load(trees or "trees")
cycle_model = helpers.load(scc or "scc")
if cycle_model.task.name == "trees":
    raise ValueError(f"scc is {scc!r}, a tree model. Give a model of graphs with cycles.")

# %% [markdown]
# The last part compares other runs. We find their files now, so that a wrong path fails at once.

# %%
table_path = files.ROOT / "data" / "recurrence.csv" if table == "shipped" else Path(table)
runs = reading.finished_runs(table_path)
swept = reading.weights_beside(table_path, runs)
in_folder = {} if no_growth == "shipped" else reading.checkpoints_in(no_growth)

# %% [markdown]
# ## A model whose circuit we know
#
# This model has the tree model's shape, but nobody trained it.
# [wiring.py](../helpers/studies/handbuilt/wiring.py) writes its weights so that it copies the goal,
# goes back an edge in each of three layers, and steps to the child that it has met on the way. At a
# fork that is farther from the goal, it can only guess.

# %%
built = helpers.load("handbuilt")
problem = built.check("2>3,0>5,6>7,0>1,3>4,5>6,1>2,7>8|4:0")
print(built.solve(problem))
drawing.graph_row([problem], ["the example"], (7, 2.4))

# %% [markdown]
# We cut its residual stream into named slots, each of which holds one node. Here is what the fork
# holds as the layers go by.

# %%
SLOTS = {
    "own node": wiring.CURRENT,
    "goal": wiring.COPIED,
    "1 back": wiring.FOUND[0],
    "2 back": wiring.FOUND[1],
    "3 back": wiring.FOUND[2],
    "answer": wiring.TARGET,
}


def nodes_held(vector):
    """The node in each slot, or a blank if the slot is empty."""
    contents = {name: slot @ vector for name, slot in SLOTS.items()}
    return {name: int(x.argmax()) if x.max() > 0.5 else "" for name, x in contents.items()}


# %%
batch = built.encode_prompts(problem)
stream = activations(built, batch, "resid_post", at=batch.answer)[0]
pd.DataFrame([nodes_held(vector) for vector in stream]).rename_axis("after layer")

# %% [markdown]
# Each step back is one lookup by an attention head: "whose target is this node? Copy that edge's
# source." Here is what the fork reads.

# %%
from_fork = activations(built, batch, "pattern", at=batch.answer)[0, :, 0]
fig, ax = drawing.figure(size=(8, 2.6))
fig.colorbar(drawing.heatmap(ax, from_fork, batch.labels()), label="attention")
ax.set(xlabel="token read", ylabel="layer")
fig.save(out, "handbuilt-attention")

# %% [markdown]
# ## The finder

# %% [markdown] tags=["evidence"]
# A **connection** is what one head carries from tokens of one role, such as the edge 2 back, to
# those of another, such as the fork. The finder takes pairs of problems that differ in their goal,
# and keeps the fewest connections that carry the difference to the answer. Their **faithfulness**
# is the share of the effect that they keep alone, on fresh pairs.

# %% [markdown]
# It ranks the connections by a gradient, and then checks the top ones by real patching
# ([the manual](../docs/circuits.md) has the details). These are the hand-built model's true ones:

# %%
pd.DataFrame(built.info["circuit"])

# %% [markdown]
# Does the finder keep just those? The model guesses at far forks, so we use pairs that it gets
# right, on paths as long as it can search. We give the gradient's integral only 4 `steps`, the
# fewest that the finder would choose by itself.

# %%
test_size = max(8, n // 5)


def goal_pairs(planner, count, **options):
    """Problems from the model's own task, each with a second goal that changes a step."""
    return pairs.population(planner, pairs.change_goal, planner.task.main_family, count, **options)


def find_in_built(planner):
    reach = len(planner.info["design"]["back"]) + 1
    posed = goal_pairs(planner, test_size, lengths=[reach])
    solved = posed[posed.flipped(posed.logits[:, 0])]
    return helpers.find_circuit(planner, solved, steps=4)


find_in_built(built).messages.round(2)

# %% [markdown]
# One model could be luck. Its variants take their steps in other layers, keep an edge on other
# tokens, or search twice. The controls are as many connections at `random`, and the model `without`
# those kept.


# %%
def against_the_truth(planner):
    circuit = find_in_built(planner)
    true = set(pd.DataFrame(planner.info["circuit"]).set_index(COLUMNS).index)
    kept = set(circuit.messages.set_index(COLUMNS).index)
    counts = {"true": len(true), "missed": len(true - kept), "false kept": len(kept - true)}
    effects = {name: str(getattr(circuit, name)) for name in ("faithfulness", "random", "without")}
    return counts | effects | {"fresh pairs": circuit.faithfulness.n}


rows = [against_the_truth(helpers.handbuilt(**options)) for options in VARIANTS.values()]
calibration = pd.DataFrame(rows, list(VARIANTS))
calibration

# %% [markdown]
# Nor should it find a circuit where there is none, as in an untrained model.


# %%
def circuit_of(planner, count):
    """The circuit for a change of goal. If the finder refuses, we print why, and give None."""
    try:
        return helpers.find_circuit(planner, goal_pairs(planner, count))
    except pairs.NoGap as refusal:
        print(refusal)


circuit_of(tree_model.untrained(), test_size)

# %% [markdown]
# ## The trained models
#
# Read each diagram from the bottom up. A search from the goal is a staircase.

# %% tags=["evidence"]
if tree_circuit := circuit_of(tree_model, n):
    caption = (
        "The tree model's circuit, to be read from the bottom up. Each arrow is a connection, from "
        "the tokens read to those that read them, and is wider if it carries more. Below is their "
        "faithfulness, beside two controls: as many at random, and all the others."
    )
    display(described(tree_circuit.figure().save(out, "circuit-trees"), caption))

# %% [markdown]
# A layer has no arrow if what it reads hardly depends on the goal, as when it only looks up the
# fork's children. For the same reason, the finder misses what the edges pass to each other, and any
# search forward from the fork. It leaves the MLPs running. [program](program.ipynb) covers those.
#
# Random connections are a weak rival, since most lie where nothing happens. A *matched* circuit
# keeps the layers and the reading tokens of ours, and draws only what is read. We also knock out
# each connection in turn, to see whether it earns its place.

# %%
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

# %% [markdown]
# The cycle model has several routes to follow, and several heads in each layer.

# %%
if cycle_circuit := circuit_of(cycle_model, n):
    caption = "The cycle model's circuit, drawn in the same way. The boxed numbers are heads."
    display(described(cycle_circuit.figure().save(out, "circuit-scc"), caption))

# %% [markdown] tags=["evidence"]
# ## Does the same search appear in other training runs?
#
# Our recipe uses **growth**: a model starts with two layers, and gains the others one at a time. We
# stored the results of shorter training runs, with and without it. Those without it also start from
# random position embeddings, and not sine waves.

# %% [markdown]
# The runs without growth also lack our **sinusoids**, the waves with which the positions'
# embeddings start, so we cannot say which of the two matters. The recipe was chosen on tree seed 0,
# and the cycle model's seed 3 for its attention. With so few seeds, a count shows what can happen,
# and is no precise rate. To remake the table:
#
#     make sweep GRID=data/sweeps/recurrence.yaml
#     cp results/sweeps/recurrence/results.csv data/recurrence.csv

# %%
described(
    pictures.draw_targets(runs).save(out, "recurrence"),
    "What the start node attends to most, in each layer of each run. The paper's search reads: "
    "goal, 1 back, 2 back.",
)

# %% [markdown]
# Here is the percentage of whole paths right, from the worst seed to the best. `reach` is the
# longest pair of bare chains up to which a model is 90% right. Runs of other depths differ in more
# than depth: a deeper one takes longer to grow.

# %%
print(f"On {runs['evaluation_size'].min():,} shuffled graphs or more.")
reading.scores_by_recipe(runs)

# %% [markdown]
# A sweep also tests [the paper's claims](claims.ipynb) on each model. A cell counts the runs that
# got each verdict. Verdicts from a test that has since changed are left out.

# %%
judged = reading.judged(runs)
print(f"{len(judged)} of the {len(runs)} runs have verdicts.")
reading.verdicts_by_recipe(judged)

# %% tags=["report"]
recipe = runs["recipe"].iloc[0]
seeds, tested = (group[group["recipe"] == recipe] for group in (runs, judged))
text = (
    f"**{seeds['as in the paper'].sum()} of {len(seeds)}** stored runs of "
    f"the {recipe}'s recipe look where the paper says, in layers 0, 1 and 2."
)
if len(tested):
    claims = ["C1", "C2"] if tested["notebook"].iloc[0] == "train-trees" else ["C10"]
    enough = (tested[[f"causal {claim}" for claim in claims]] == "supported").all(axis=1)
    text += f" What those layers read is enough in {enough.sum()} of the {len(tested)} tested."
Markdown(text)

# %% [markdown]
# ### Without growth
#
# Attention and the claims' tests assume that an edge is kept on its own tokens. The finder does
# not, so it can see a search that they miss. We run it on the longest two chains that each model
# solves. The sweep's weights are not kept, so these are three more runs. To remake them:
#
#     for S in 0 1 2; do
#         python -c "import helpers; helpers.train('trees', 'quick', seed=$S, grow=False, \
#             sinusoids=False, checkpoint='results/no-growth/seed$S.safetensors')"
#     done
#     papermill notebooks/circuits.ipynb results/circuits.ipynb -p no_growth results/no-growth
#     cp results/no-growth.json data/no-growth.json
#
# With a `table` of your own, every tree model whose weights lie beside it is measured instead.


# %%
def measured(weights, file):
    """Each model's circuit, which is also written to a file."""
    found = {name: chain_circuits.measure(helpers.load(path), n) for name, path in weights.items()}
    if found:
        files.write_record(Path(out, file), runs=found)
    return found


if table == no_growth == "shipped":
    stored = files.read_record(files.ROOT / "data" / "no-growth.json")["runs"]
    records = {f"no growth, {name}": record for name, record in stored.items()}
else:
    records = measured(swept, "sweep-circuits.json") | measured(in_folder, "no-growth.json")
compared = {"the tree model": chain_circuits.measure(tree_model, n), **records}

# %%
if searching := {name: record for name, record in compared.items() if record["messages"]}:
    caption = (
        "How much each model's answer depends on a layer (down) reading an edge of the path "
        "(across). The paper's search is a diagonal from layer 1."
    )
    display(described(pictures.draw_searches(searching).save(out, "search"), caption))

# %% [markdown]
# The same in words, with the finder's checks. `back k` is the edge k back.

# %%
chain_circuits.summary(compared)

# %% tags=["report"]
steps = [chain_circuits.steps_back(record) for record in records.values()]
backward = sum(any(1 in read for read in by_layer.values()) for by_layer in steps)
same_layers = sum((by_layer.get(1), by_layer.get(2)) == ([1], [2]) for by_layer in steps)
moved = sum(chain_circuits.share_shifted(record) > 0.5 for record in records.values())
is_ours = table == no_growth == "shipped"
which = "that did not gain layers in training, as ours does," if is_ours else "that you gave,"
Markdown(
    f"Of {len(records)} tree models {which} the finder shows that **{backward}** read the edge "
    f"into the goal, and **{same_layers}** take the paper's two steps in layers 1 and 2."
)

# %% tags=["evidence"]
Markdown(
    f"In {moved} of those {len(records)} models, each edge is stored one place later in the list. "
    "The attention of such a model seems to point at the wrong edge."
)

# %% [markdown]
# ## The answer

# %% tags=["report"]
exact = calibration.query("missed == 0 and `false kept` == 0")
found = "no circuit, since the goal hardly changes its answer"
if tree_circuit:
    found = (
        f"that {len(tree_circuit.messages)} of attention's {len(tree_circuit.ranking):,} "
        f"connections between kinds of token carry {tree_circuit.faithfulness.value:.0%} of "
        "the goal's effect on the answer"
    )
finding(
    "**An automatic circuit finder**, which is told of no layer or head, recovers the exact "
    f"circuit in {len(exact)} of {len(calibration)} variants of a model that we wrote by hand. "
    f"In the tree model, it finds {found}."
)

# %% [markdown]
# Things to try:
#
# - Move the steps with `helpers.handbuilt(copy=1, back=(2, 3, 4))`, and predict the table of slots.
# - Open `helpers.explore(built)` and switch off layer 2. Which forks does it still get right?
#
# Next, [train-graphs](train-graphs.ipynb) puts one layer in a loop, so that it can search farther.
