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
# # Can GPT-2 learn the task in English?
#
# Here a graph is told as rules, such as "Every cat is a dog.", and a path is a proof. We tune GPT-2
# on such proofs with **LoRA**, which leaves the model's own weights alone and trains a small
# **adapter** that is added to its attention matrices. The first run downloads GPT-2 (550 MB).

# %% tags=["parameters"]
preset = "shipped"  # load the shipped adapter; or train one: smoke, quick, full, prosqa
checkpoint = None  # the folder or file to train into; with "shipped", another adapter to load
seed = None  # of training, and of the problems drawn below; None keeps the preset's
nodes = None  # these, too, change the preset: see docs/parameters.md
edges = None
family = None
order = None
steps = None
learning_rate = None
grow = None
init = None
snapshot_every = 0
overwrite = False
device = "auto"
evaluation_size = 100  # problems a set in the evaluation stored with the adapter
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals(), "language")

# %%
import helpers
from helpers import drawing
from helpers.analysis import evaluation
from helpers.running.findings import describe
from helpers.running.train import default_path
from helpers.studies.language import words

# %% [markdown]
# ## Training
#
# Most problems are two chains of rules from one start, with the goal at the end of one. The chains
# begin with two rules each, and gain one whenever the model has learnt to tell them apart.
# The preset `prosqa` goes on from that adapter, and teaches the longer questions of the benchmark
# ProsQA. Two runs of it made the shipped one, whose curves are those of the second. For the curves
# on chains, set `checkpoint` to `"language-chains"`.
#
# By default the next cell loads a trained adapter. Set `preset` in the parameters above, and it
# calls `helpers.train` instead. If the run is interrupted, run the cell again to resume it.

# %%
if preset == "shipped":
    planner = helpers.load(checkpoint or "language")
else:
    planner = helpers.train(
        "language",
        preset,
        checkpoint=checkpoint or default_path("language", preset, seed, out),
        seed=seed,
        nodes=nodes,
        edges=edges,
        family=family,
        order=order,
        steps=steps,
        learning_rate=learning_rate,
        grow=grow,
        init=init,
        snapshot_every=snapshot_every,
        overwrite=overwrite,
        device=device,
    )
print(describe(planner))

# %%
drawing.learning_curves(planner.info["log"])

# %% [markdown]
# ## What does it write?
#
# The planner draws its problems in nouns that were never trained on. The model reads the text up to
# the first comma after `Proof:`, and writes the rest.

# %%
(problem,) = planner.sample("chains", 1, seed=seed or 0)
(proof,) = planner.solve([problem])
print(planner.format.text(problem))
print(proof, "is right" if problem.is_shortest(proof) else "is wrong")

# %% [markdown]
# Training words the rules in each of these ways.

# %%
list(words.WORDINGS)

# %% [markdown]
# ## How often is it right?
#
# The table gives the percentage of whole proofs that are right, with a 95% interval from `low` to
# `high`, beside three rules that never look at the goal. The counts are made once, and stored
# beside the adapter.

# %%
counts = evaluation.stored_evaluation(planner, evaluation_size)
evaluation.accuracy(counts).astype(object).fillna("")

# %% [markdown]
# Next, [language](language.ipynb) asks how the tuned model finds its proofs.
