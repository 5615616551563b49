"""Reading sweeps' tables that a reproduction does not meet."""

import pandas as pd
import pytest
from other_runs import reading

from helpers import files

SWEEP = files.ROOT / "data" / "recurrence.csv"


@pytest.mark.parametrize("versions", [[], [2, 3]])
def test_only_the_verdicts_of_todays_tests_are_counted(versions, tmp_path):
    judged = len(versions)
    table = pd.read_csv(SWEEP).filter(regex="^(?!causal|claims_version)")  # as version 1 stored it
    claims = list(table.filter(regex=r"^C\d"))
    table[claims] = "refuted"
    if judged:
        today = [*claims, *(f"causal {claim}" for claim in claims)]
        table = table.reindex(columns=[*table, "claims_version", *today[len(claims) :]])
        table = table.astype(dict.fromkeys(today, object))
        table.loc[: judged - 1, today] = "supported"
        table.loc[: judged - 1, "claims_version"] = versions
    table.to_csv(tmp_path / "results.csv", index=False)

    runs = reading.finished_runs(tmp_path / "results.csv")
    assert len(runs) == len(table) and len(reading.judged(runs)) == judged
    shown = reading.verdicts_by_recipe(reading.judged(runs))
    assert set(shown.to_numpy().flat) == ({"1 supported", "2 supported"} if judged else set())
    if judged:  # version 3 changed three verdicts
        assert (shown.to_numpy() == "1 supported").sum() == 3
        assert list(shown.loc["C5b"]) == ["1 supported", "1 supported"]
        assert list(shown.loc["C6b"]) == ["2 supported", "1 supported"]


def test_a_folder_gives_its_finished_models_and_an_empty_one_is_refused(tmp_path):
    (tmp_path / "seed1.state.safetensors").touch()
    with pytest.raises(ValueError, match="holds no checkpoint"):
        reading.checkpoints_in(str(tmp_path))
    (tmp_path / "seed0.safetensors").touch()
    assert list(reading.checkpoints_in(str(tmp_path))) == ["seed0"]
