"""Train two dozen small models with cues, audit them, and store the results in data/cues.json.

    python scripts/train_cued_models.py

Each takes under a minute. They are trained into results/checkpoints/, which resumes. The one that
the notebook `goals` opens is copied to checkpoints/.
"""

import shutil
from pathlib import Path

from helpers import files
from helpers.studies.goals import audit, cues

# By the number of layers: how often the cue is given. Each share has two models.
CUES = {3: (0, 0.5, 0.75, 0.9, 0.99, 1), 4: (0, 0.25, 0.5, 0.75, 0.9, 1)}
PROBLEMS = 300


def path_of(layers: int, seed: int) -> Path:
    return Path("results", "checkpoints", f"cued-{layers}-layers-seed{seed}{files.SUFFIX}")


def main() -> None:
    agreeing, disagreeing = cues.agreeing(PROBLEMS), cues.disagreeing(PROBLEMS)
    models = []
    for layers, shares in CUES.items():
        for seed in range(2 * len(shares)):
            cue = shares[seed // 2]
            planner = cues.train(cue, seed, layers, path_of(layers, seed))
            measured = audit.measure(planner, agreeing)
            obeys = audit.right_first_steps(planner.solve(disagreeing))
            models.append({"layers": layers, "seed": seed, "cue": cue, **measured, "obeys": obeys})
            print(models[-1])
    files.write_record(files.ROOT / "data" / "cues.json", n=PROBLEMS, models=models)
    shutil.copy(path_of(4, 11), files.ROOT / "checkpoints" / f"cued{files.SUFFIX}")


if __name__ == "__main__":
    main()
