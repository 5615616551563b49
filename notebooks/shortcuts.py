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
# # Can a logic benchmark be passed without finding the proof?

# %% [markdown] tags=["evidence"]
# ProsQA (Hao et al., 2024) is a benchmark for search in language models. A question gives some 36
# rules, such as "Tom is a terpus" and "Every terpus is a brimpus", and asks "Is Tom a lempus or
# scrompus?" It is meant to need a chain of three to six rules from the person. We try **shortcuts**
# that do not need that chain, on ProsQA's kind of question (**plain**) and on our **twin**
# questions, in which the two nouns on offer look alike if the rules' direction is ignored.

# %% tags=["parameters"]
prosqa = None  # the path of a ProsQA file; None skips it
n = 1000  # questions that a classifier trains on; each generated set to score has 30% as many
out = "results"

# %%
from helpers.running import parameters

parameters.check(globals())

# %%
import re
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import torch

from helpers import drawing
from helpers.drawing.canvas import COLOURS
from helpers.running.findings import described, finding
from helpers.stats import estimate
from helpers.studies.language.prosqa import read, sample
from helpers.tasks.problems import distances, parents_of

# %% [markdown]
# ## Three sets of questions
#
# Our **plain** questions are drawn as ProsQA's paper describes, at the sizes of its validation set.
# The right noun belongs to the person asked about, and the wrong one to a second person.
#
# In a **twin** question, every node of the proof is doubled, which gives two people and two
# candidates. Each person has a bridge to each candidate, but on two of the four bridges a rule
# points the wrong way:
#
#     Tom -> a -> b -> right        Tom -> c <- d -> wrong
#     Max -> e -> d -> wrong        Max -> f <- b -> right
#
# With direction ignored, the two candidates look exactly alike from Tom.

# %%
count = 3 * n // 10
sets = {"ProsQA": read(prosqa)} if prosqa else {}
sets |= {"plain": sample(count), "twins": sample(count, twins=True)}
example = sets["twins"][0]
print(example.text, example.answer, sep="\n")

# %%
fig, ax = drawing.figure(size=(10, 4))
(wrong,) = set(example.candidates) - {example.problem.goal}
drawing.graph(ax, example.problem, f"the wrong candidate is {wrong}", path=example.problem.path)
drawing.graph_key(fig)
described(fig, "The first twin question's rules, and its proof.")


# %%
def sizes(question):
    problem = question.problem
    return {
        "nouns and people": len(problem.children),
        "people": sum(not parents for parents in parents_of(question.rules).values()),
        "rules": len(question.rules),
        "nouns that the person reaches": len(distances(problem.children, problem.start)) - 1,
        "steps of the proof": len(problem.path) - 1,
    }


means = {name: pd.DataFrame(map(sizes, questions)).mean() for name, questions in sets.items()}
pd.DataFrame(means).round(1).rename_axis("on average")

# %% [markdown]
# ## The shortcuts
#
# Each gives a score to both candidates, and picks the higher. A tie counts as half right. So 50% is
# a guess, and a figure far *below* that would be a shortcut too. Those that look for other people
# do search, a little way back from each candidate. Two rules are fewer than any proof has, but
# three are a search as deep as the shortest proofs.


# %%
def word_count(question, noun):
    """This is also its degree, since it is named once in each rule into it."""
    return -re.findall(r"\w+", question.text).count(noun)


def from_other_people(question, noun, within=None):
    """Farther from the nearest other person. With `within`, only whether it is beyond that."""
    parents = parents_of(question.rules)
    behind = distances(parents, noun).items()
    others = [far for node, far in behind if not parents[node] and node != question.person]
    nearest = min(others, default=len(parents))
    return nearest if within is None else int(nearest > within)


def ignoring_direction(question, noun):
    away = nx.shortest_path_length(nx.Graph(question.rules), question.person)
    return -away.get(noun, len(question.rules))


def place_in_the_rules(question, noun):
    return np.mean([place for place, rule in enumerate(question.rules) if noun in rule])


# %% [markdown]
# Two more ignore direction, and count all routes from the person, where distance counts only the
# shortest. **PageRank** is the share of its time that a random walk spends at the candidate, if it
# keeps starting again from the person. **Resistance** is that between the two, if each rule is a
# resistor of one ohm.


# %%
def around_the_person(question):
    """The nodes that are joined to the person, who comes first, and their adjacency matrix."""
    graph = nx.Graph(question.rules)
    nodes = list(nx.bfs_tree(graph, question.person))
    return nodes, nx.to_numpy_array(graph.subgraph(nodes), nodes)


def pagerank(question, noun, restart=0.15):
    nodes, adjacency = around_the_person(question)
    if noun not in nodes:
        return 0
    step = adjacency / adjacency.sum(0)
    visits = np.linalg.inv(np.eye(len(nodes)) - (1 - restart) * step)
    return restart * visits[nodes.index(noun), 0]


def conductance(question, noun):
    """One over the resistance."""
    nodes, adjacency = around_the_person(question)
    if noun not in nodes:
        return 0
    laplacian = np.diag(adjacency.sum(0)) - adjacency
    resistances = np.linalg.inv(laplacian[1:, 1:]).diagonal()  # the person is the ground
    return 1 / resistances[nodes.index(noun) - 1]


# %%
SHORTCUTS = {
    "not within 2 rules of another person": partial(from_other_people, within=2),
    "not within 3 rules of another person": partial(from_other_people, within=3),
    "farther from other people": from_other_people,
    "nearer the person, ignoring direction": ignoring_direction,
    "higher in PageRank, ignoring direction": pagerank,
    "nearer the person by resistance": conductance,
    "named in fewer rules": word_count,
    "named later in the rules": place_in_the_rules,
    "offered first": lambda question, noun: -question.candidates.index(noun),
}

# %% [markdown]
# Now we score every shortcut on every set.


# %%
def credit(shortcut, question):
    (wrong,) = set(question.candidates) - {question.problem.goal}
    lead = shortcut(question, question.problem.goal) - shortcut(question, wrong)
    return 0.5 if abs(lead) < 1e-9 else float(lead > 0)  # so small a lead is rounding error


scores = {
    name: {
        rule: estimate([credit(shortcut, question) for question in questions])
        for rule, shortcut in SHORTCUTS.items()
    }
    for name, questions in sets.items()
}

# %% [markdown]
# ## Can a classifier find another?
#
# A small network is given measures of both candidates that ignore direction, and learns to say
# whether the first is right. It is trained anew for each set, on other questions than it is scored
# on: fresh ones for our sets, and for ProsQA the first half of the file.


# %%
def features(question, noun):
    graph = nx.Graph(question.rules)
    away = nx.shortest_path_length(graph, noun)
    others = [far for node, far in away.items() if node.istitle() and node != question.person]
    return [
        away.get(question.person, 10),  # 10 stands for no route
        min(others, default=10),
        *(sum(far == k for far in away.values()) for k in (1, 2, 3)),
        *(pagerank(question, noun, restart) ** 0.5 for restart in (0.15, 0.5)),
        conductance(question, noun),
    ]


def as_tensors(questions):
    inputs = [[features(q, noun) for noun in q.candidates] for q in questions]
    first_is_right = [q.problem.goal == q.candidates[0] for q in questions]
    return torch.tensor(inputs, dtype=torch.float32).flatten(1), torch.tensor(first_is_right)


# %%
def classifier_score(training, testing):
    inputs, labels = as_tensors(training)
    mean, spread = inputs.mean(0), inputs.std(0, correction=0) + 1e-6
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(len(mean), 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
    )
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=0.01)
    for _ in range(300):
        logits = network((inputs - mean) / spread)[:, 0]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    inputs, labels = as_tensors(testing)
    return estimate((network((inputs - mean) / spread)[:, 0] > 0) == labels)


# %%
CLASSIFIER = "chosen by a classifier, ignoring direction"
for name, questions in sets.items():
    if name == "ProsQA":
        half = len(questions) // 2
        training, testing = questions[:half], questions[half:]
    else:
        training, testing = sample(n, twins=name == "twins", seed="training"), questions
    scores[name][CLASSIFIER] = classifier_score(training, testing)
    print(f"{name}: trained on {len(training)} questions, and scored on {len(testing)}")
pd.DataFrame(scores).map("{:.1%}".format).rename_axis("pick the candidate that is")

# %% tags=["evidence"]
tried = [*SHORTCUTS, CLASSIFIER]
fig, ax = drawing.figure(size=(8, 5))
for index, (name, by_rule) in enumerate(scores.items()):
    values, lows, highs, counts = np.array([*by_rule.values()]).T
    places = np.arange(len(tried)) + 0.2 * (index - (len(sets) - 1) / 2)
    label = f"{name} ({counts[0]:.0f})"
    look = {"fmt": "os^"[index], "color": COLOURS[index], "label": label}
    ax.errorbar(values, places, xerr=[values - lows, highs - values], **look)
ax.axvline(0.5, color="grey", ls=":", label="a guess")
ax.set_yticks(range(len(tried)), tried)
ax.set(xlabel="answers right", ylabel="pick the candidate that is", xlim=(0, 1))
ax.invert_yaxis()
ax.xaxis.set_major_formatter("{x:.0%}")
ax.legend(loc="upper left")
described(
    fig,
    "How often each shortcut is right on each set of questions, with 95% intervals. A candidate is "
    "one of the two nouns. The classifier is scored on questions that it was not trained on.",
)

# %% [markdown]
# None of this shows that a published model takes a shortcut, only that a high score cannot tell.
# Twins may have shortcuts that use both the rules' direction and who is asked about. And their
# person reaches fewer nouns, so a model that does search may find them easier.
#
# ## The answer

# %% tags=["report"]
first = next(iter(sets))
two, three = (scores[first][f"not within {k} rules of another person"].value for k in (2, 3))
at_chance = sum(score.low <= 0.5 <= score.high for score in scores["twins"].values())
where = "its own questions" if prosqa else "questions like its own"
finding(
    "The logic benchmark **ProsQA** lists rules such as “Every terpus is a brimpus”, and asks "
    "which of two nouns a person is. Its proofs take three rules or more. But one can just rule "
    "out the noun that is within two rules of a different person, which is right "
    f"**{two:.1%}** of the time on {where} ({three:.1%} within three rules). So we wrote fairer "
    f"questions. On those, {at_chance} of the {len(tried)} shortcuts that we tried cannot be told "
    "from a guess."
)

# %% [markdown]
# Next, [train-language](train-language.ipynb) teaches GPT-2 to answer such questions.
