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

# %% [markdown] tags=["report"]
# ProsQA (Hao et al., 2024) is a benchmark for search in language models. A question gives some 36
# rules, such as "Tom is a terpus" and "Every terpus is a brimpus", and asks "Is Tom a lempus or
# scrompus?" It is meant to need a chain of three to six rules from the person. We try **shortcuts**
# that do not need that chain, and build questions on which they fail.

# %% tags=["parameters"]
prosqa = None  # the path of a ProsQA file; None skips it
n = 1000  # each generated set has 30% as many questions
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

from helpers import drawing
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
# For a **twin** question we draw a graph of half that size, and weave two copies of it together.
# The candidates are the two copies of one noun, so the graph looks the same from both. They differ
# only in which of them the person reaches.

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
# do search, a little way back from each candidate. Two rules are fewer than any proof has.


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


SHORTCUTS = {
    "named in fewer rules": word_count,
    "not within 2 rules of another person": partial(from_other_people, within=2),
    "not within 3 rules of another person": partial(from_other_people, within=3),
    "farther from other people": from_other_people,
    "nearer the person, ignoring direction": ignoring_direction,
    "named later in the rules": place_in_the_rules,
    "offered first": lambda question, noun: -question.candidates.index(noun),
}

# %% [markdown]
# Now we score every shortcut on every set.


# %%
def credit(shortcut, question):
    (wrong,) = set(question.candidates) - {question.problem.goal}
    return (1 + np.sign(shortcut(question, question.problem.goal) - shortcut(question, wrong))) / 2


scores = {
    name: {
        rule: estimate([credit(shortcut, question) for question in questions])
        for rule, shortcut in SHORTCUTS.items()
    }
    for name, questions in sets.items()
}
pd.DataFrame(scores).map("{:.1%}".format).rename_axis("pick the candidate that is")

# %% tags=["report"]
fig, ax = drawing.figure(size=(8, 4))
for index, (name, by_rule) in enumerate(scores.items()):
    values, lows, highs, counts = np.array([*by_rule.values()]).T
    places = np.arange(len(SHORTCUTS)) + 0.2 * (index - (len(sets) - 1) / 2)
    label = f"{name} ({counts[0]:.0f})"
    ax.errorbar(values, places, xerr=[values - lows, highs - values], fmt="os^"[index], label=label)
ax.axvline(0.5, color="grey", ls=":", label="a guess")
ax.set_yticks(range(len(SHORTCUTS)), SHORTCUTS)
ax.set(xlabel="answers right", ylabel="pick the candidate that is", xlim=(0, 1))
ax.invert_yaxis()
ax.xaxis.set_major_formatter("{x:.0%}")
ax.legend(loc="upper left")
described(fig, "How often each shortcut is right on each set of questions, with 95% intervals.")

# %% [markdown]
# ## The answer

# %% tags=["report"]
first = next(iter(sets))
two, three = (scores[first][f"not within {k} rules of another person"].value for k in (2, 3))
at_chance = sum(score.low <= 0.5 <= score.high for score in scores["twins"].values())
where = "ProsQA" if prosqa else "questions drawn as ProsQA's are"
finding(
    f"On {where}, rejecting the candidate that lies within two rules of another person is right "
    f"**{two:.1%}** of the time, and within three, **{three:.1%}**. On our twin questions, which "
    f"are built to defeat such shortcuts, {at_chance} of the {len(SHORTCUTS)} that we tried score "
    "50% within their intervals."
)
