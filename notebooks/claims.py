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
# We saw layer 1 look at the edge into the goal. **What happens if it may not look?** Make a guess,
# and then we try it. After that, we put every claim of the paper to such a test, on many graphs.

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

# %%
import json
from contextlib import suppress
from pathlib import Path

from claim_tests import known_answers, routes, search, summary
from claim_tests.catalogue import BY_FIGURE, CLAIMS, finds_paths
from claim_tests.samples import MOST, long_problems
from claim_tests.summary import MODELS
from claim_tests.verdicts import Check, judge, run, verdict
from IPython.display import Markdown, display

import helpers
from helpers import drawing
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.analysis.measurements import TARGETS, start_attention
from helpers.running.findings import agreement, described, finding, listed
from helpers.stats import estimate
from helpers.tasks.sampling import NoSuchProblem

# %% [markdown]
# ## Hide an edge
#
# Take two equal chains. The edge into the goal says which of them is right.

# %%
planner = helpers.load(trees or "trees")
chains = planner.encode_prompts(planner.sample("chains", min(n, MOST), lengths=[2]))
drawing.graph_row(chains.problems[:1], ["the first of them"], (5, 2.2))

# %% [markdown]
# To hide that edge from a layer, we **knock out** all attention to it: we set it to zero.

# %%
edge = chains.back(1)  # by graph and token: is this the edge into the goal?
to_the_edge = ~edge[:, :, None] & edge[:, None, :]  # by graph, token reading and token read
right_steps = chains.step_ids([problem.path[1] for problem in chains.problems])


def right_if_hidden_from(layers):
    edits = [Edit(Site("pattern", layer, to_the_edge), "zero") for layer in layers]
    return estimate(intervene(planner, chains, edits).argmax(-1) == right_steps)


# %%
every = list(range(planner.config.layers))
hidden_from = {
    "no layer": [],
    "every layer": every,
    "layer 1": every[1:2],
    "all but layer 1": every[:1] + every[2:],
}
for name, layers in hidden_from.items():
    print(f"Hidden from {name}: {right_if_hidden_from(layers):.0%} of first steps are right.")

# %% [markdown]
# A guess would get half. The second line says whether the model needs the edge at all. The third
# says whether it needs *layer 1* to read it: if that score stays high, another layer has stepped
# in. The last says whether layer 1's reading is **enough**. A layer can be enough, and not needed.
#
# ## From a number to a verdict
#
# We set a pass mark beforehand, and compare it with the measurement's 95% interval, in brackets.
# Here are four made-up results, and what each is called.

# %%
for right in 95, 82, 60, 20:
    answers = [True] * right + [False] * (100 - right)
    check = Check("answers right", estimate(answers), threshold=0.8)
    print(f"{verdict([check]):13}{check}")

# %% [markdown]
# A real check must also beat a **control**, which is most often an untrained model.
#
# ## Is there a backward search?
#
# Now for all the paper's claims. Each gets two verdicts: do we **see** what the paper says, and
# does the model **use** it? The tests are in [claim_tests](claim_tests/__init__.py).

# %%
given = {"trees": trees, "scc": scc}
models = {name: helpers.load(source) for name, source in given.items() if source}
results = judge(CLAIMS, models, n)

# %% [markdown] tags=["evidence"]
# A model may look at an edge and make no use of it. So we take two problems that differ only in
# that edge, and need different steps. We hide the edge from every layer but one. If the model still
# gets both right, what that layer reads is *enough*. That does not show that the layer is needed.

# %% tags=["evidence"]
described(
    summary.draw_search(results),
    f"Two tests of the backward search, on {min(n, MOST)} graphs a bar. The edge 1 back leads into "
    "the goal, and the edge 2 back comes before it. Left: the attention that each layer's best "
    "head gives there; the control is an untrained model. Right: how often that is enough, near "
    "the goal; in the control, no layer may look.",
)

# %% [markdown]
# ## Do we agree with each figure?
#
# [train-trees](train-trees.ipynb) drew Figure 1, [patching](patching.ipynb) Figures 2 and 4, and
# [attention-viz](attention-viz.ipynb) Figures 3 and 5. We *agree* if every verdict is yes, and *in
# part* if some are yes or in part.

# %% tags=["report"]
solved = {name: run(finds_paths, model, n, model.untrained()) for name, model in models.items()}
reasons = ["The paper says that a transformer learns to find shortest paths in both kinds."]
reasons += [f"- The {MODELS[name]}, {checks[0]}." for name, checks in solved.items()]
agreement(1, summary.overall(map(verdict, solved.values())), "\n\n".join(reasons))

# %% tags=["report"]
for figure, claims in BY_FIGURE.items():
    word, reasons = summary.on_figure([results[claim.id] for claim in claims])
    display(agreement(figure, word, reasons))

# %% [markdown]
# ## The answer


# %%
def verdicts_on(ids, kinds):
    return {verdict(results[id].deciding(kind)) for id in ids for kind in kinds}


def is_enough(*ids):
    """In words, whether what the layers of these claims read is enough."""
    words = {"We agree": "enough", "We agree in part": "partly enough", "We disagree": "not enough"}
    return words.get(summary.overall(verdicts_on(ids, ["causal"])), "not shown to be enough")


if verdicts_on(["C1", "C2"], ["verdict", "causal"]) == {"supported"}:
    headline = (
        "**The tree model searches backward from the goal,** as the paper says. It reads the goal, "
        "then the edge into it, then the edge before that."
    )
else:
    headline = "**This run does not confirm the paper's search backward from the goal.**"

# %% tags=["report"]
finding(
    "The paper's main claim is a **search backward from the goal**: layer 0 reads the goal, layer "
    "1 the edge into it, and layer 2 the edge before that. Near the goal, we let only "
    f"that layer read each. That is **{is_enough('C1', 'C2')}** for the tree "
    f"model, and **{is_enough('C10')}** for the cycle model. "
    f"{summary.tally([*results.values()])} That is in our models, and not the authors'.",
    headline=headline,
)

# %% [markdown] tags=["evidence"]
# **The verdicts are about our models, and not the authors'.** Ours gain a layer at a time as they
# train, which favours a search of one edge a layer, and the shipped two were selected for looking
# where the paper says. So the evidence is the test of use, and the other training runs in the
# notebook [circuits](circuits.ipynb).
# Brinkmann et al. (arXiv:2402.11917) also found the backward search, in a tree model of their own.

# %% [markdown]
# The [model cards](../docs/models.md) list every way in which our set-up differs from the paper's.
# Next, [program](program.ipynb) reads what the tokens know, and so explains the later layers too.
# The rest of this page is for reference.
#
# ## Every measurement
#
# A test has one or more checks. It is **supported** if all pass. It is **partly** supported if most
# pass, or if each closes half the gap between its control and the pass mark (for "at most", comes
# within twice the mark). Otherwise it is **refuted**. But it is **inconclusive** if the two ends of
# the intervals give different verdicts. A star marks a test that is itself tested, below.

# %%
Markdown("\n\n".join(map(summary.every_check, results.values())))

# %% [markdown]
# ## What these tests cannot show
#
# - For C1, C2, C3 and C10, *use* means enough, and not needed.
# - The tests were written after earlier ones had been run on these models, and keep their pass
#   marks. They were fixed before they were run on trained models.
# - The heads that may read a change, and those of C11, are chosen on other graphs. Elsewhere, the
#   best head or layer is chosen on the test graphs.
# - The tests of C6, C8a, C9 and C11 look for an edge on its own tokens. A model may keep it
#   elsewhere.
# - The slower tests use a limited number of graphs, whatever `n` is. Each check gives its own.
#
# ## Do the tests work?
#
# We try them on models whose weights we [wrote by hand](circuits.ipynb). A test must support its
# claim on one that has the circuit, and refute it on one that lacks it and on an untrained model.
# For the tests without a star we have no such pair, so trust them less. A sweep, and a trial with a
# small `n`, leave this out.

# %%
if len(models) == 2 and n >= MOST:
    known = known_answers.calibrate(CLAIMS)
    as_expected = (known["found"] == known["expected"]).sum()
    print(f"{as_expected} of {len(known)} verdicts are as expected.")
    display(Markdown(summary.table(known.columns, known.to_numpy())))

# %% [markdown]
# ## Several routes at once?
#
# With cycles, the paper expects the search to follow several routes at once. If so, what the heads
# of layers 1 and 2 write should suit any start. We give them their output from a start on another
# route, and as a control, for another goal. Where the control stays high too, the test has little
# room to fail, and is weak evidence.

# %%
if results["C10"].deciding("causal"):  # so the model has the layers, and long paths
    heads = {k: search.search_heads(models["scc"], n, k)[0] for k in (1, 2)}
    for output, right in routes.first_steps(models["scc"], n, heads).items():
        share = "{:.0%} [{:.0%}, {:.0%}] of {:,}".format(*right)
        print(f"Given {output} output, the first step is right in {share} graphs.")

# %% [markdown]
# ## For the record
#
# Sweeps compare models by two files. `claims.json` holds every check, and `circuit.json` names what
# the start attends to most in each layer.

# %%
records = [result.record() for result in results.values()]
files.write(Path(out, "claims.json"), json.dumps(records, indent=1) + "\n")

# %%
circuit = {planner.task.name: {} for planner in models.values()}
for planner in models.values():
    with suppress(NoSuchProblem):  # its graphs are too small for long paths
        prompts = planner.encode_prompts(long_problems(planner, min(n, MOST), seed=1))
        for layer, attention in enumerate(start_attention(planner, prompts).mean(0).amax(1)):
            circuit[planner.task.name][f"layer {layer} target"] = TARGETS[attention.argmax()]
            circuit[planner.task.name][f"layer {layer} mass"] = round(float(attention.max()), 2)
files.write_record(Path(out, "circuit.json"), **circuit)

# %%
lines = []
for model, planner in models.items():
    recipe = planner.info["recipe"]  # None for weights that were imported or edited
    facts = {"preset": recipe["preset"] if recipe else "not recorded"}
    facts |= {key: planner.info[key] for key in ("seed", "step", "machine", "commit")}
    facts["sha256"] = f"`{files.sha256(planner.path)}`" if planner.path else "no file"
    lines.append(f"- The {MODELS[model]}: {', '.join(f'{key} {facts[key]}' for key in facts)}.")
libraries = ("planning-circuits", "torch", "transformer-lens", "numpy", "networkx")
versions = listed(f"{name} {metadata.version(name)}" for name in libraries)
Markdown("\n".join([f"**What was tested,** with {versions}:", "", *lines]))
