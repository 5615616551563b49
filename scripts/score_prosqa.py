"""Store the shipped adapter's score on ProsQA's test set in data/prosqa.json.

    python scripts/score_prosqa.py prosqa_test.json

The file is from facebookresearch/coconut (Hao et al., 2024). Score it only once the weights are
final, so that it guides no choice. The `language` notebook quotes the result.
"""

import sys
from pathlib import Path

import helpers
from helpers import files
from helpers.stats import proportion
from helpers.studies.language import prosqa
from helpers.studies.language.planner import LanguagePlanner


def main(file: str, adapter: str = "language", out: Path = files.ROOT / "data") -> None:
    questions = prosqa.read(file)
    planner = helpers.load(adapter)
    assert isinstance(planner, LanguagePlanner)
    replies = planner.ask_all(question.text for question in questions)
    right = sum(r.answer == q.answer for r, q in zip(replies, questions, strict=True))
    proved = sum(reply.fault is None for reply in replies)
    files.write_record(
        out / "prosqa.json",
        sha256=files.sha256(files.checkpoint_path(adapter)),
        file_sha256=files.sha256(files.expand(file)),
        n=len(questions),
        right=right,
        proved=proved,
    )
    print(f"answer right: {proportion(right, len(questions)):.1%}")
    print(f"proved: {proportion(proved, len(questions)):.1%}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
