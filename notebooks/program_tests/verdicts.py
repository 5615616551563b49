"""One rule judges every intervention, by how often its predicted outcome happens."""

import pandas as pd
from numpy.typing import ArrayLike

from helpers.stats import estimate

MOST, FEW = 0.5, 0.25  # of the graphs: under the edit, and under its control


def judge(with_edit: ArrayLike, with_control: ArrayLike) -> dict[str, object]:
    """Each says, for every graph, whether the outcome happened."""
    edit, control, verdict = estimate(with_edit), estimate(with_control), "undecided"
    if edit.low > MOST and control.high < FEW:
        verdict = "holds"
    if edit.high < MOST or control.low > FEW:
        verdict = "refuted"
    return {"edit": f"{edit:.0%}", "control": f"{control:.0%}", "n": edit.n, "verdict": verdict}


def table(results: dict[str, dict[str, object]]) -> pd.DataFrame:
    return pd.DataFrame(results).T
