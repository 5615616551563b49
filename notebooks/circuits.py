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

# %% [markdown] tags=["report-164"]
# ## Finding circuits
#
# The other notebooks look for the circuit that the paper describes. Here a tool searches for one,
# and assumes no layer or head. A **message** is what one attention head carries from the tokens of
# one role, such as "the edge 2 back from the goal", to those of another, such as the fork.

# %% [markdown] tags=["report-164", "folded"]
# The **finder** takes pairs of problems with different answers, and keeps the fewest messages that
# carry the difference. Their **faithfulness** is the effect that they keep alone, on fresh pairs: 0
# is the corrupted run and 1 the clean run. The controls are as many messages at `random`, and the
# model `without` those kept. Brackets and bands are 95% intervals.

# %% [markdown]
# [Circuits](../docs/circuits.md) gives the method, and the [glossary](../docs/glossary.md) the
# other terms.

# %% tags=["parameters"]
trees = "trees"  # a shipped model's name, or a checkpoint's path
scc = "scc"  # the same, for a model of graphs with cycles
no_growth = "shipped"  # the stored results, or a folder of tree models to measure now
n = 1000  # pairs for each trained model's circuit; each follow-up test has a fifth as many
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
from functools import partial
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch

import helpers
from helpers import drawing, files
from helpers.analysis import chains, circuits, measurements, pairs
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.models.handbuilt import VARIANTS
from helpers.running.findings import described, finding
from helpers.stats import Estimate, estimate
from helpers.tasks import forks

tree_model = helpers.load(trees or "trees")
scc_model = helpers.load(scc or "scc")
if scc_model.task.name == "trees":
    raise ValueError(f"scc is {scc!r}, a tree model. Give a model of graphs with cycles.")
test_size = max(8, n // 5)


# %%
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


no_growth_paths = {} if no_growth == "shipped" else checkpoints_in(no_growth)

# %% [markdown] tags=["report-164", "folded"]
# **Calibration.** First we try it where the answer is known: on models whose weights were written
# down by hand. The variants take their steps in other layers, keep an edge on other tokens, or
# search twice. A perfect result finds every true message, keeps no false one, and scores the
# weakest true message above the strongest false one. Half the pairs choose the circuit, and half
# check it. These models guess at far forks, so we use pairs that they get right. The paths are as
# long as each can search: on a mix of lengths, so few pairs hardly show the last step.


# %%
def goal_pairs(planner, count, **options):
    """Problems from the model's own task, each with a second goal that changes a step."""
    return pairs.population(planner, pairs.change_goal, planner.task.main_family, count, **options)


def calibrate(planner, count):
    """The finder's circuit against the true one, on the pairs that the model gets right."""
    reach = len(planner.info["design"]["back"]) + 1
    posed = goal_pairs(planner, count, lengths=[reach])
    circuit = helpers.find_circuit(planner, posed[posed.turned(posed.logits[:, 0])])
    truth = pd.DataFrame(planner.info["circuit"]).set_index(circuits.COLUMNS).index
    scores = circuit.ranking.set_index(circuits.COLUMNS)["score"].abs()
    is_true = scores.index.isin(truth)
    kept_is_true = is_true[: len(circuit.messages)]
    return {
        "exact": kept_is_true.all() and len(kept_is_true) == len(truth),
        "fresh pairs": circuit.faithfulness.n,
        "true found": f"{kept_is_true.sum()} of {len(truth)}",
        "false kept": (~kept_is_true).sum(),
        "weakest true": f"{scores[is_true].min():.4f}",
        "strongest false": f"{scores[~is_true].max():.4f}",
        **{name: str(getattr(circuit, name)) for name in chains.EFFECTS},
    }


# %% tags=["report-164", "folded"]
calibration = pd.DataFrame(
    [calibrate(helpers.handbuilt(**options), test_size) for options in VARIANTS.values()],
    index=list(VARIANTS),
)
print(f"It keeps exactly the true circuit in {calibration['exact'].sum()} of {len(VARIANTS)}.")
calibration.drop(columns="exact")

# %% [markdown] tags=["report-165"]
# **The tree model.** The pairs differ in their goal. Read the diagram from the bottom up: a search
# from the goal is a staircase, in which each layer reads an edge farther back.

# %% tags=["report-165"]
tree_circuit = helpers.find_circuit(tree_model, goal_pairs(tree_model, n))
print(repr(tree_circuit))
described(
    tree_circuit.figure().save(out, "circuit-trees"),
    "The tree model's circuit. Each arrow is a message that the finder kept, from the tokens read "
    "to the tokens that read them, with the layers from the bottom up. Below it are the effects "
    "of the circuit and of its controls.",
)

# %% tags=["report-165"]
finding(
    "A search for circuits that assumes no layer or head finds exactly the known one in "
    f"{calibration['exact'].sum()} of {len(VARIANTS)} hand-built models. In the tree model, "
    f"{len(tree_circuit.messages)} of {len(tree_circuit.ranking):,} links between tokens carry "
    f"{tree_circuit.faithfulness.value:.0%} of the effect of changing the goal."
)

# %% [markdown] tags=["report-166"]
# ### The strongly connected model
#
# Its graphs have several routes to the goal, so it must also tell which is shortest. We start with
# its circuit for a change of goal, and then test what that suggests. The tests were designed by
# exploring the shipped model on other graphs, and then fixed.

# %% tags=["report-166"]
scc_circuit = helpers.find_circuit(scc_model, goal_pairs(scc_model, n))
print(repr(scc_circuit))
described(
    scc_circuit.figure().save(out, "circuit-scc"),
    "The strongly connected model's circuit, drawn in the same way: the messages that were kept, "
    "by layer, and the effects of the circuit and of its controls.",
)

# %% [markdown] tags=["report-166", "folded"]
# **Which heads take which step.** The table lists each head (layer.head) whose messages score 0.02
# or more in all, and what it mainly reads. Scores are only estimates. So on new pairs we give each
# head its output from the corrupted run, and measure the effect `lost`. The control does that to
# all the unlisted heads at once.

# %%
SEED = "report"  # the tests were designed on other seeds


def effect_lost(planner, posed, heads):
    """The share of the effect that goes when some heads' outputs are the corrupted run's."""
    edits = [Edit(Site("z", layer, head=head), posed.corrupted) for layer, head in heads]
    return posed.effect(posed.gap - posed.recovered(intervene(planner, posed.clean, edits)))


def main_reads(messages):
    """A head's strongest messages in words: those with a fifth or more of the top score."""
    strength = messages["score"].abs()
    strong = messages[strength >= strength.max() / 5]
    keys = strong.groupby("query", sort=False)["key"].agg(", ".join)
    return "; ".join(f"{query} reads {read}" for query, read in keys.items())


def heads_table(planner, circuit, posed):
    rows, unlisted = {}, []
    for (layer, head), messages in circuit.ranking.groupby(["layer", "head"]):
        score = messages["score"].sum()
        if score >= chains.CLEAR:
            lost = effect_lost(planner, posed, [(layer, head)])
            rows[f"{layer}.{head}"] = main_reads(messages), f"{score:.2f}", str(lost)
        else:
            unlisted.append((layer, head))
    rows[f"the other {len(unlisted)}"] = "", "", str(effect_lost(planner, posed, unlisted))
    return pd.DataFrame(rows, index=["messages", "score", "lost"]).T


# %% tags=["report-166", "folded"]
pd.set_option("display.max_colwidth", None)
print(f"{test_size:,} pairs.")
heads_table(scc_model, scc_circuit, goal_pairs(scc_model, test_size, seed=SEED))

# %% [markdown] tags=["report-167", "folded"]
# **How two routes are compared.** A *race* is a graph with two routes from the start to the goal,
# and nothing else. Its *length* is that of the shorter, and the other has one edge more unless we
# say otherwise. To *flip* a race, we swap the sources of two edges at the same depth. The routes
# exchange their ends, so the other first step becomes right, and only two tokens change.

# %%
LONGEST = min(scc_model.config.nodes - 1, scc_model.config.edges - 2) // 2
LENGTHS = range(2, LONGEST + 1)
MIDDLE = min(4, LONGEST)  # the length that we study most closely


def races(length, count=test_size, seed=SEED, **shape):
    return scc_model.sample(partial(forks.rivals, length=length, **shape), count, seed=seed)


def wrong_step(problem):
    return next(child for child in problem.children[problem.start] if child != problem.path[1])


def longer_route(race):
    route = [race.start, wrong_step(race)]
    while route[-1] != race.goal:
        route.append(race.children[route[-1]][0])
    return route


def flip(race, rng=None, back=1):
    """Swap sources between the shorter route's edge `back` from the goal and its rival."""
    depth = len(race.path) - 1 - back
    (a, b), (c, d) = race.path[depth : depth + 2], longer_route(race)[depth : depth + 2]
    swapped = {(a, b): (c, b), (c, d): (a, d)}
    return helpers.Problem([swapped.get(edge, edge) for edge in race.edges], race.start, race.goal)


# %% tags=["report-167", "folded"]
example = races(MIDDLE, 1)[0]
described(
    drawing.graph_row([example, flip(example)], ["a race", "the same race, flipped"], (9, 2.6)),
    "Two graphs, each with two routes from the start to the goal. They differ in two edges, so "
    "that the shorter route begins at the other child.",
)

# %% [markdown] tags=["report-167", "folded"]
# On such pairs, the finder shows the heads that carry a difference in length. The changed tokens
# are in the edge list, so the edges' own reading now shows too.

# %% tags=["report-167", "folded"]
flips = pairs.population(scc_model, flip, races(MIDDLE, 2 * test_size))
race_circuit = helpers.find_circuit(scc_model, flips)
print(f"Races of {MIDDLE} against {MIDDLE + 1} edges. {race_circuit!r}")
heads_table(scc_model, race_circuit, flips[1::2])

# %% [markdown] tags=["report-167", "folded"]
# That says where, but not how. The *margin* is the logit of the right first step, less that of the
# wrong one. Three ways to compare routes predict different margins for 3 edges against 5:
#
# - *Scores.* Each child gets a score that depends on its own distance from the goal, and the higher
#   wins. Then margins add up: that of 3 against 4, plus that of 4 against 5.
# - *First to arrive.* The search stops at the nearer child, and the loser's length does not matter.
#   The margin is that of 3 against 4.
# - *Counting.* Only the difference in length matters. The margin is the same at every length.


# %%
def margins(planner, batch, edits=()):
    """For each problem, the right first step's logit less the wrong one's."""
    logits, rows = intervene(planner, batch, edits), torch.arange(len(batch))
    right = batch.step_ids([problem.path[1] for problem in batch.problems])
    wrong = batch.step_ids([wrong_step(problem) for problem in batch.problems])
    return logits[rows, right] - logits[rows, wrong]


def margins_by_length(planner, batches, make_edits=lambda batch: ()):
    return {length: margins(planner, batch, make_edits(batch)) for length, batch in batches.items()}


def prompts(draw, lengths=LENGTHS):
    """A batch for each length."""
    return {length: scc_model.encode_prompts(draw(length)) for length in lengths}


race_prompts = prompts(races)
race_margins = margins_by_length(scc_model, race_prompts)
wide_margins = margins_by_length(scc_model, prompts(partial(races, longer_by=2), LENGTHS[:-1]))


# %%
def predictions(by_one, by_two):
    """The margins of races that are won by two edges, and what each account predicts."""
    rows = {}
    for length, measured in by_two.items():
        rows[f"{length} against {length + 2}"] = {
            "measured": estimate(measured),
            "scores": estimate(by_one[length] + by_one[length + 1]),
            "first to arrive": estimate(by_one[length]),
            "counting": estimate(torch.stack([*by_two.values()]).mean(0)),  # its best constant
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def mean_errors(table):
    values = table.map(lambda margin: margin.value)
    return values.drop(columns="measured").sub(values["measured"], axis=0).abs().mean()


def describe_errors(table):
    errors = mean_errors(table)
    listed = ", ".join(f"{error:.2f} for '{name}'" for name, error in errors.items())
    return f"The mean error in logits is {listed}. '{errors.idxmin()}' fits best."


# %% tags=["report-167", "folded"]
predicted = predictions(race_margins, wide_margins)
if len(predicted):
    print(f"{test_size:,} races a cell. {describe_errors(predicted)}")
predicted.map(str)

# %% [markdown] tags=["report-167", "folded"]
# If there are scores, we should be able to forge one. A regression on other races gives each node
# a *mark*: what the fork's stream gains, before the last layer, when that node is one to three
# edges from the goal. We add a multiple of the losing child's mark. The control adds the mark of
# the last node on the losing route, which is no child of the fork. The table gives the share of
# races that the shorter route still wins.


# %%
def node_facts(race, nodes):
    """Which nodes are near the goal; and, to keep them out of the marks, those with other parts."""
    near = [node for node, distance in race.distance.items() if 1 <= distance <= 3]
    facts = torch.zeros(4, nodes)
    for row, members in enumerate([near, race.children[race.start], race.start, race.goal]):
        facts[row, members] = 1
    return facts.flatten()


def fit_marks(planner, problems):
    """A vector for each node, by ridge regression."""
    batch, nodes = planner.encode_prompts(problems), planner.config.nodes
    streams = measurements.stream(planner, batch, batch.last)[planner.config.layers - 1]
    facts = torch.stack([node_facts(race, nodes) for race in problems])
    facts = facts - facts.mean(0)
    return torch.linalg.solve(facts.T @ facts + torch.eye(4 * nodes), facts.T @ streams)[:nodes]


def forge(planner, batch, marks, place):
    """Wins for the shorter route, with a mark added for the longer one's node at `place`."""
    site = Site("resid_pre", planner.config.layers - 1, batch.path)
    added = marks[[longer_route(race)[place] for race in batch.problems]]
    edits = {f"{times} marks": Edit(site, times * added, add=True) for times in (0, 0.5, 1, 2)}
    return {name: str(estimate(margins(planner, batch, edit) > 0)) for name, edit in edits.items()}


# %% tags=["report-167", "folded"]
marks = fit_marks(scc_model, [race for k in LENGTHS for race in races(k, seed="marks")])
print(f"{test_size:,} races of {MIDDLE} against {MIDDLE + 1} edges.")
pd.DataFrame(
    {
        "the losing child": forge(scc_model, race_prompts[MIDDLE], marks, place=1),
        "control": forge(scc_model, race_prompts[MIDDLE], marks, place=-2),
    }
).T

# %% [markdown] tags=["report-168", "folded"]
# **What the colon is for.** The colon comes after the goal and before the start. So it can search
# back from the goal, but cannot know where the path begins. Two tests ask what it adds.
#
# - *What does it hold?* We flip a race at each distance from the goal, and patch in the colon's
#   stream alone. A full second search would carry flips at every distance that the fork does.
# - *When is it needed?* We stop the fork from reading it. The control has *one route*: two equal
#   chains with the goal at the end of one, where there is a search to do and nothing to compare.


# %%
def carried(planner, problems, back):
    """The share of a flip's effect that the colon holds, and the fork before the last layer."""
    posed = pairs.population(planner, partial(flip, back=back), problems)
    batch, layers = posed.corrupted, planner.config.layers
    places = {
        "the colon": [Site("resid_pre", layer, batch.colon) for layer in range(layers)],
        "the fork, before the last layer": [Site("resid_pre", layers - 1, batch.path)],
    }
    effects = {}
    for name, sites in places.items():
        logits = intervene(planner, batch, [Edit(site, posed.clean) for site in sites])
        effects[name] = posed.effect(posed.recovered(logits))
    return effects


def hide_colon(batch):
    reading = batch.path[:, :, None] & batch.colon[:, None]
    return [Edit(Site("pattern", k, reading), "zero") for k in range(scc_model.config.layers)]


def one_route(length):
    return scc_model.sample(partial(forks.star, arms=2, length=length), test_size, seed=SEED)


# %%
held = {k: carried(scc_model, race_prompts[MIDDLE].problems, k) for k in range(1, MIDDLE)}
chain_prompts = prompts(one_route)
chain_margins = margins_by_length(scc_model, chain_prompts)
without_colon = {
    "race": (margins_by_length(scc_model, race_prompts, hide_colon), race_margins),
    "one route": (margins_by_length(scc_model, chain_prompts, hide_colon), chain_margins),
}
colon_gives = {
    name: {length: estimate(whole[length] - hidden[length]) for length in LENGTHS}
    for name, (hidden, whole) in without_colon.items()
}


# %%
def draw_colon(held, colon_gives):
    fig, (left, right) = drawing.figure(1, 2, (10, 3.2))
    by_place = {place: {back: held[back][place] for back in held} for place in held[1]}
    distance = "the flipped edge's distance from the goal"
    drawing.curves(left, by_place, title="what the colon holds", xlabel=distance, ylabel="effect")
    lost = "logits lost without it"
    drawing.curves(right, colon_gives, title="when it is needed", xlabel="length", ylabel=lost)
    for ax in (left, right):
        ax.axhline(0, color="grey", lw=0.6)
    return fig


# %%
def spell(numbers):
    return ", ".join(map(str, numbers)) or "none"


def describe_colon(held, colon_gives):
    shares = ", ".join(f"{effects['the colon']} at {back} back" for back, effects in held.items())
    print(f"Of a flip in a race of length {MIDDLE}, the colon holds {shares}.")
    for name, gains in colon_gives.items():
        helped = spell(length for length, gain in gains.items() if gain.low > 0)
        hurt = spell(length for length, gain in gains.items() if gain.high < 0)
        print(f"{name.capitalize()}: lengths whose margin it widens: {helped}; narrows: {hurt}.")


def describe_loss(without_colon, length):
    for name, (hidden, whole) in without_colon.items():
        kept, wins = estimate(hidden[length], per=whole[length]), estimate(hidden[length] > 0)
        print(f"{name.capitalize()} of {length}, without it: {kept} of the margin, {wins} right.")


# %% tags=["report-168", "folded"]
print(f"{test_size:,} graphs a point.")
describe_colon(held, colon_gives)
describe_loss(without_colon, MIDDLE)
described(
    draw_colon(held, colon_gives).save(out, "colon"),
    "Left: the share of a flip's effect that the colon and the fork hold, by the flip's distance "
    "from the goal. Right: the margin that is lost without the colon, by length.",
)

# %% [markdown] tags=["report-168", "folded"]
# **Why long races fail.** The longest race that fits in 16 nodes is 7 edges against 8. There are
# three suspects.
#
# - *The search does not get that far.* Then one route of that length would fail too.
# - *The model judges by the size of a branch.* Then a *closed* race would fail sooner. It has an
#   edge from the goal back to the start, so both branches reach every node.
# - *Far children score almost alike.* Then the margin shrinks with length, until something that
#   should not matter outweighs it. To test that, we change only the order of the edge list. One
#   route is listed from the goal backward, and the other from the start forward.
#
# Order can matter because an edge's tokens can read only the edges listed before them. The last
# test stops edges from reading each other after layer 0, to see which lengths depend on that.


# %%
def relist(race, shorter_backward):
    """The same race, with each route's edges sorted within the places that the route has."""
    shorter, longer = list(pairwise(race.path)), list(pairwise(longer_route(race)))
    (shorter if shorter_backward else longer).reverse()
    from_shorter, from_longer = iter(shorter), iter(longer)
    edges = [next(from_shorter if edge in shorter else from_longer) for edge in race.edges]
    return helpers.Problem(edges, race.start, race.goal)


def relisted(length, shorter_backward):
    return [relist(race, shorter_backward) for race in race_prompts[length].problems]


def isolate_edges(batch):
    reader, read = batch.edge_index[:, :, None], batch.edge_index[:, None]
    reading = (reader >= 0) & (read >= 0) & (reader != read)
    return [Edit(Site("pattern", k, reading), "zero") for k in range(1, scc_model.config.layers)]


# %%
run = partial(margins_by_length, scc_model)
conditions = {
    "race": race_margins,
    "closed race": run(prompts(partial(races, closed=True))),
    "one route": chain_margins,
    "race, shorter listed backward": run(prompts(partial(relisted, shorter_backward=True))),
    "race, longer listed backward": run(prompts(partial(relisted, shorter_backward=False))),
    "race, edges isolated": run(race_prompts, isolate_edges),
    "one route, edges isolated": run(chain_prompts, isolate_edges),
}


# %%
def draw_races(conditions):
    """Margins above and wins below. Each test has a column, with the plain race for comparison."""
    tests = {
        "other graphs": ["race", "closed race", "one route"],
        "other orders": ["race", *(name for name in conditions if "listed" in name)],
        "edges isolated": ["race", *(name for name in conditions if "isolated" in name)],
    }
    fig, axes = drawing.figure(2, 3, (11, 5.5), sharex=True, sharey="row")
    for (above, below), (title, names) in zip(axes.T, tests.items(), strict=True):
        means = {name: {k: estimate(m) for k, m in conditions[name].items()} for name in names}
        wins = {name: {k: estimate(m > 0) for k, m in conditions[name].items()} for name in names}
        drawing.curves(above, means, title=title, ylabel="margin, in logits")
        drawing.curves(below, wins, xlabel="length", ylabel="share right")
        above.axhline(0, color="grey", lw=0.6)
        below.axhline(0.5, color="grey", lw=0.6)
        above.label_outer()
        below.label_outer()
    return fig


# %%
def describe_races(conditions, length):
    """Each suspect's test at one length. A difference counts if its interval excludes 0."""
    at = {name: by_length[length] for name, by_length in conditions.items()}
    for name in ("one route", "closed race"):
        gain = estimate((at[name] > 0).float() - (at["race"] > 0).float())
        how = "better" if gain.low > 0 else "worse" if gain.high < 0 else "no better or worse"
        print(f"At length {length}, '{name}' does {how} than 'race': {gain} in share right.")
    edge = estimate(at["race"])
    order = estimate(at["race, shorter listed backward"] - at["race, longer listed backward"])
    print(f"The extra edge is worth {edge} logits. The two orders differ by {order}.")


def wins_table(conditions, lengths):
    wins = {
        name: {f"right at length {k}": str(estimate(by_length[k] > 0)) for k in lengths}
        for name, by_length in conditions.items()
    }
    return pd.DataFrame(wins).T


# %% tags=["report-168", "folded"]
print(f"{test_size:,} graphs a point.")
describe_races(conditions, LONGEST)
described(
    draw_races(conditions).save(out, "races"),
    "The margin (above) and the share of right first steps (below) against length: on other "
    "graphs, in other edge orders, and with the edges isolated.",
)

# %% tags=["report-168", "folded"]
wins_table(conditions, [MIDDLE, LONGEST])

# %% tags=["report-168"]
ACCOUNTS = {
    "scores": "it scores each first step by its distance from the goal",
    "first to arrive": "its search stops at the first route to arrive",
    "counting": "it counts the difference in length",
}
wins = estimate(race_margins[LONGEST] > 0)
said = (
    f"Between routes of {LONGEST} and {LONGEST + 1} edges, the strongly connected model picks the "
    f"shorter {wins.value:.0%} of the time."
)
if len(predicted):
    best = ACCOUNTS[mean_errors(predicted).idxmin()]
    said += f" Of three accounts of how it compares routes, the best fit is that {best}."
finding(said)

# %% [markdown] tags=["report-168", "folded"]
# **What stays unexplained.**
#
# - We measure how the margin depends on distance, but not how the weights produce that. The finder
#   leaves the MLPs running, and says nothing of what they do.
# - A forged mark shows that the last layer can be steered by one. It does not show that the model's
#   own scores are such marks, least of all for children over three edges from the goal.
# - We do not know what the edges pass to each other, nor why one order is favoured.
# - Hiding the colon and isolating the edges put the model in states that it never met in training.
# - These are bare races in one model. Its own graphs have many routes, which share nodes.

# %% [markdown] tags=["report-169", "folded"]
# **Tree models trained without growth.**
#
# Our recipe adds layers one at a time (*growth*), and starts its position embeddings as sinusoids.
# These `quick` models had neither. Their weights are not shipped, so by default their results are
# loaded from `data/no-growth.json`. They were trained for this study: they have the settings of the
# stored sweep's runs without growth, but not those runs' weights. To remake the file:
#
#     for S in 0 1 2; do
#         python -c "import helpers; helpers.train('trees', 'quick', seed=$S, grow=False, \
#             sinusoids=False, checkpoint='results/no-growth/seed$S.safetensors')"
#     done
#     papermill notebooks/circuits.ipynb results/circuits.ipynb -p no_growth results/no-growth
#     cp results/no-growth.json data/no-growth.json
#
# The graphs are two equal chains from one fork. Shorter chains hang from a stem that fills the edge
# list: without it, the finder missed where one of these models keeps its edges. Here is the share
# of right steps at the fork, by the chains' length. A guess gets half.


# %%
def accuracy_table(records):
    columns = {
        name: {k: str(Estimate(*right)) for k, right in enumerate(record["accuracy"], 1)}
        for name, record in records.items()
    }
    return pd.DataFrame(columns).fillna("").rename_axis("length")


# %% tags=["report-169", "folded"]
if no_growth_paths:
    records = {name: chains.measure(helpers.load(p), n) for name, p in no_growth_paths.items()}
    files.write_record(Path(out, "no-growth.json"), runs=records)
else:
    records = files.read_record(files.ROOT / "data" / "no-growth.json")["runs"]
graphs = min(Estimate(*record["accuracy"][0]).n for record in records.values())
print(f"{'Measured now' if no_growth_paths else 'Stored results'}: {graphs:,} graphs a length.")
accuracy_table(records)

# %% [markdown] tags=["report-169", "folded"]
# A guess has no circuit worth finding. So each model gets the longest chains up to which it is 90%
# right at every length. The finder changes the goal, on new pairs in which both steps are right.
#
# `back k` means that the layer's messages from the edge k back score 0.02 or more. `shifted` is the
# share of the edges' scores that belongs to heads which find an edge on the tokens of a later one.

# %% tags=["report-169", "folded"]
chains.summary(records)
