"""Reading a sweep's results.csv, and finding the weights of other runs."""

import re
from pathlib import Path

import pandas as pd

from helpers import files
from helpers.analysis.measurements import TARGETS
from helpers.drawing.summaries import claims_versions

WORDS = {
    r"_(seed|n|evaluation_size)=[^_]*|_quick": "",
    "^trees": "tree model",
    "^scc": "cycle model",
    "grow=False": "no growth",
    "sinusoids=False": "no sinusoids",
    r"layers=(\d+)": r"\1 layers",
    "(?<!learning)_": ", ",
}
CHANGED_IN_VERSION_3 = ["C5b", "causal C5b", "causal C6b"]


def recipe_of(folder: str) -> str:
    """What a run shares with its other seeds, in words.

    >>> recipe_of("trees_quick_layers=3_seed=0_n=250")
    'tree model, 3 layers'
    """
    for pattern, words in WORDS.items():
        folder = re.sub(pattern, words, folder)
    return folder


def finished_runs(path: Path) -> pd.DataFrame:
    """A row for each finished run of a tree model or a cycle model."""
    runs = pd.read_csv(path).query("status == 'done' and notebook in ['train-trees', 'train-scc']")
    if runs.empty:
        raise ValueError(f"{path} has no finished run of train-trees or train-scc.")
    files.check_version(path, runs["format_version"].max())
    runs = runs.convert_dtypes()  # the gaps of failed runs had turned whole numbers into floats
    runs["recipe"] = runs["run"].map(recipe_of)
    first = runs.reindex(columns=[f"layer {layer} target" for layer in range(3)]).astype(str)
    runs["as in the paper"] = (first == TARGETS[:3]).all(axis=1)
    return runs


def scores_by_recipe(runs: pd.DataFrame) -> pd.DataFrame:
    """Accuracy and reach, from the lowest to the highest over seeds."""

    def span(values: pd.Series) -> str:
        known = values.dropna()
        ends = sorted({known.min(), known.max()}) if len(known) else []
        return " to ".join(f"{end:g}" for end in ends)

    scores = runs.astype(object).filter(regex=r"^accuracy \w+ shuffled$|^reach$")
    spans = scores.groupby(runs["recipe"], sort=False).agg(span)
    return spans.rename(columns=lambda name: re.sub(r"accuracy (\w+) shuffled", r"\1 %", name))


def judged(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs that have verdicts from today's tests, without those of tests that have changed."""
    kept = runs[claims_versions(runs) >= 2].astype(object)
    kept.loc[claims_versions(kept) == 2, kept.columns.intersection(CHANGED_IN_VERSION_3)] = None
    return kept


def verdicts_by_recipe(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim: how many models of each recipe show it, and how many use it."""

    def tally(verdicts: pd.Series) -> str:
        counts = verdicts.value_counts().drop("not applicable", errors="ignore")
        return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())

    claims = runs.filter(regex=r"^C\d").columns
    columns = {
        f"{recipe}: {question}": {claim: tally(group[prefix + claim]) for claim in claims}
        for recipe, group in runs.groupby("recipe", sort=False)
        for question, prefix in [("shows it", ""), ("uses it", "causal ")]
    }
    tallies = pd.DataFrame(columns)
    return tallies[(tallies != "").any(axis=1)]


def weights_beside(table: Path, runs: pd.DataFrame) -> dict[str, Path]:
    """The tree models that lie beside a sweep's table, by their runs' names."""
    names = runs.query("notebook == 'train-trees'")["run"]
    paths = {name: table.parent / name / "model.safetensors" for name in names}
    return {name: path for name, path in paths.items() if path.exists()}


def checkpoints_in(folder: str) -> dict[str, Path]:
    """The finished models in a folder, by name."""
    paths = sorted(Path(folder).glob(f"*{files.SUFFIX}"))
    found = {path.stem: path for path in paths if not path.stem.endswith(".state")}
    if not found:
        raise ValueError(
            f"no_growth is {folder!r}, which holds no checkpoint such as seed0{files.SUFFIX}. "
            "Give a folder of tree models, or 'shipped'."
        )
    return found
