"""Train a dozen small models with cues, audit them, and store the results in data/cues.json.

    python scripts/train_cued_models.py

Each takes under a minute. They are trained into results/checkpoints/, which resumes.
"""

from pathlib import Path

from helpers import files
from helpers.studies.goals import audit, cues

CUES = (0, 0.25, 0.5, 0.75, 0.9, 1)  # two models each
PROBLEMS = 300


def main() -> None:
    agreeing, disagreeing = cues.agreeing(PROBLEMS), cues.disagreeing(PROBLEMS)
    models = []
    for seed in range(2 * len(CUES)):
        cue = CUES[seed // 2]
        planner = cues.train(
            cue, seed, Path("results", "checkpoints", f"cued-{seed}{files.SUFFIX}")
        )
        measured = audit.measure(planner, agreeing)
        obeys = audit.right_first_steps(planner.solve(disagreeing))
        models.append({"seed": seed, "cue": cue, **measured, "obeys": obeys})
        print(models[-1])
    files.write_record(files.ROOT / "data" / "cues.json", n=PROBLEMS, models=models)


if __name__ == "__main__":
    main()
