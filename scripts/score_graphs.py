"""Store the graphs model's two slowest scores in data/graphs.json, for the `depth` notebook.

    python scripts/score_graphs.py prosqa_valid.json

The file is ProsQA's validation set (Hao et al., 2024), from facebookresearch/coconut.
"""

import json
import re
import sys
from pathlib import Path

import helpers
from helpers import files

FACT = r"(\w+) is an? (\w+)\."


def as_problem(question: dict[str, str]) -> helpers.Problem:
    """The question's rules as edges, and its true conclusion as the start and the goal."""
    ((start, goal),) = re.findall(FACT, question["answer"])
    return helpers.Problem(re.findall(FACT, question["question"]), start, goal)


def main(prosqa: str) -> None:
    planner = helpers.load("graphs")
    problems = [as_problem(question) for question in json.loads(Path(prosqa).read_bytes())]
    right = sum(map(helpers.Problem.is_shortest, problems, planner.solve(problems)))
    farthest = helpers.lookahead(planner, 1000, graphs="2 arms", distances=20).table
    files.write_record(
        files.ROOT / "data" / "graphs.json",
        sha256=files.sha256(files.ROOT / "checkpoints" / "graphs.safetensors"),
        lookahead=farthest.to_dict("records"),
        prosqa={"right": right, "n": len(problems)},
    )
    print(farthest, f"\nProsQA: {right} of {len(problems)}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
