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
# # Where do the models look when they choose a step?
#
# The models read a graph's edges, a goal and a start (`0>3,3>5|5:0`), and write the shortest path.
# An **attention pattern** shows which earlier tokens each token reads. We look at one tree, and
# then at many graphs. The [glossary](../docs/glossary.md) defines the terms.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"
n = 1000  # graphs in each population
out = "results"

# %% tags=["figures"]
from helpers.running import parameters

parameters.check(globals())

# %% tags=["figures"]
import networkx as nx
import pandas as pd
from IPython.display import HTML

import helpers
from helpers import drawing, files
from helpers.analysis.interventions import activations
from helpers.analysis.measurements import TARGETS, start_attention
from helpers.analysis.pairs import line_up
from helpers.explorer.picture import standalone
from helpers.explorer.views import View
from helpers.running.findings import described, finding, listed
from helpers.stats import estimate

# %% tags=["figures"]
tree_model = helpers.load(trees)
cycle_model = helpers.load(scc)
tree_example = tree_model.check(files.example("tree"))
print(tree_example)

# %% [markdown]
# The paper saw a search *backward from the goal*. Layer 0 reads the goal. Layer 1 reads the edge
# into the goal, which we call the edge **1 back**. Layer 2 reads the edge before that, 2 back.

# %% [markdown] tags=["report"]
# Here is the paper's example. Move the layer slider, and watch which edge the start node reads.

# %% tags=["report"]
HTML(standalone(tree_model, tree_example))

# %% [markdown]
# ## One tree
#
# `encode` turns problems into a **batch** of tokens: each prompt, followed by its true path.
# `activations` runs the model on a batch. The axes of its patterns are graph, layer, head, the
# token that reads and the token that is read.


# %% tags=["figures"]
def layer_patterns(planner, batch):
    """Each layer's pattern on the batch's first graph, for head 0: the tree model's only head."""
    attention = activations(planner, batch, "pattern")[0, :, 0]
    return {f"layer {layer}": pattern for layer, pattern in enumerate(attention)}


# %% tags=["report", "figures"]
tree_batch = tree_model.encode(tree_example)
fig = drawing.attention_grid(layer_patterns(tree_model, tree_batch), tree_batch)
described(
    fig.save(out, "figure-3"),
    "Figure 3. The tree model's attention in each layer, on Figure 1's tree, whose path is "
    "8>5>6>1>3>0>4. A row is a token that reads, and a column a token that is read. The bottom "
    "rows are the path, so a vertical line there means that every step reads the same token. The "
    "paper's lines are on the goal 4, then on 0>4, then on 3>0.",
)

# %% [markdown]
# If attention follows the graph, it should move when the graph changes. We move one edge of the
# example, so that the goal hangs under the other branch. `line_up` encodes both trees as far as the
# fork at which their paths part. Blue is attention that only the original has, and red the reverse.

# %%
pair = line_up(tree_model, [(tree_example, files.example("tree, one edge changed"))])
before, after = (layer_patterns(tree_model, batch) for batch in (pair.clean, pair.corrupted))
differences = {layer: before[layer] - after[layer] for layer in before}
drawing.attention_grid(differences, pair.clean, columns=3, signed=True)

# %% [markdown]
# ## Many graphs
#
# One example could be luck. So we average the start node's attention over many graphs, with
# shuffled edges and paths of four edges or more. An edge counts together with the separator after
# it.


# %% tags=["figures"]
def attention_from_start(planner, family, n):
    """A row for each graph, and a column for each layer, head and target."""
    problems = planner.sample(family, n, lengths=range(4, 64))
    attention = start_attention(planner, planner.encode_prompts(problems))
    levels = range(planner.config.layers), range(planner.config.heads), TARGETS
    columns = pd.MultiIndex.from_product(levels, names=["layer", "head", "what is read"])
    return pd.DataFrame(attention.flatten(1).numpy(), columns=columns)


cycle_attention = attention_from_start(cycle_model, "scc", n)

# %%
populations = {
    "the tree model": attention_from_start(tree_model, "deep", n),
    "the cycle model": cycle_attention,
}


# %% tags=["evidence"]
def strongest_attention(attention):
    """By layer and target, the mean attention of the head that gives most."""
    return attention.mean().groupby(["layer", "what is read"]).max().unstack()[TARGETS]


strongest = {name: strongest_attention(attention) for name, attention in populations.items()}
described(
    drawing.heatmaps(strongest, "attention from the start"),
    f"Mean attention from the start node, on {n:,} deep trees (left) and as many graphs with "
    "cycles (right). A backward search is a diagonal. A row can add up to more than 1: each cell "
    "shows the layer's best head for it, and an edge can count in two columns.",
)

# %% [markdown]
# The paper describes the first three steps of the search. For each step we pick the head that does
# it best, and give that head's mean attention with a 95% interval.


# %% tags=["figures"]
def search_heads(attention):
    """For each layer k of the first three, the head that attends most to the target k back."""
    means = attention.mean().unstack("head")
    layers = attention.columns.unique("layer")[:3]
    return {layer: int(means.loc[layer, TARGETS[layer]].idxmax()) for layer in layers}


# %%
def search_strength(attention):
    """How much attention each of those heads gives to its target."""
    return {
        f"layer {layer} to {TARGETS[layer]}": estimate(attention[layer, head, TARGETS[layer]])
        for layer, head in search_heads(attention).items()
    }


strengths = {name: search_strength(attention) for name, attention in populations.items()}
pd.DataFrame(strengths).map(str)

# %% [markdown]
# ## One graph with cycles
#
# Unlike a tree, such a graph can offer the search several routes. A **rival** is the shortest route
# that shares no node with the path but its two ends. We pick the example by its graph alone,
# without running the model: of 100 graphs whose path has five edges, the first whose rival is
# closest in length without being tied.


# %% tags=["figures"]
def rival_route(problem):
    """Empty if there is none."""
    others = nx.restricted_view(problem.graph, problem.path[1:-1], [])
    return nx.single_source_shortest_path(others, problem.start).get(problem.goal, [])


def example_with_rival(problems):
    with_rival = [problem for problem in problems if len(rival_route(problem)) > len(problem.path)]
    return min(with_rival, key=lambda problem: len(rival_route(problem)), default=problems[0])


cycle_example = example_with_rival(cycle_model.sample("scc", 100, lengths=[5]))

# %% tags=["report", "figures"]
cycle_batch = cycle_model.encode(cycle_example)
patterns = activations(cycle_model, cycle_batch, "pattern")[0]
panels = {
    f"layer {layer}, head {head} ({TARGETS[layer]})": patterns[layer, head]
    for layer, head in search_heads(cycle_attention).items()
}
described(
    drawing.attention_grid(panels, cycle_batch, problem=cycle_example).save(out, "figure-5"),
    "Figure 5. The cycle model's best head for each of the three steps, drawn as in Figure 3. The "
    f"path is {cycle_example.path}, and a longer route is {rival_route(cycle_example) or 'absent'}"
    ". A search that follows both would draw a line for each. The graph was picked for having two "
    "such routes, without running the model.",
)

# %% [markdown]
# ## Explore
#
# Step through the layers, and see where each one looks. Then click a node to make it the goal, or
# untick a head to switch it off. The [manual](../docs/explorer.md) has the rest. The first cell
# writes an animation of the layers, and shows one of them for viewers that cannot show widgets.


# %%
def layer_figure(layer):
    fig, ax = drawing.figure(size=(7, 3.2))
    View(tree_model, tree_example, layer=layer).paint(ax)
    drawing.graph_key(fig)
    return fig


drawing.animate([*map(layer_figure, range(tree_model.config.layers))], out, "backtracking")
layer_figure(1)

# %%
helpers.explore(tree_model, tree_example)

# %% [markdown]
# ## The answer

# %% tags=["report"]
first_layers = strongest["the tree model"].head(3)
targets = [f"**the {name}**".replace("itself", "start") for name in first_layers.idxmax(axis=1)]
trees_give = [f"{attention:.2f}" for attention in first_layers.max(axis=1)]
cycles_give = [f"{strength.value:.2f}" for strength in strengths["the cycle model"].values()]
finding(
    f"In its first layers, the tree model looks at {listed(targets)}, in that order. They get "
    f"{listed(trees_give)} of the start node's attention. The cycle model's best heads give "
    f"{listed(cycles_give)} to the goal and the edges back from it. Our released models were "
    "selected for this attention."
)

# %% [markdown]
# Attention shows where a model looks. Next, [patching](patching.ipynb) tests whether it uses what
# it sees.
