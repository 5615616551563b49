"""Hold the core to its budget of lines, and to never asking which kind of model it has."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from helpers import files, registry

CORE = ("tasks", "models", "analysis", "training")
BUDGET = 3800  # lines, with the blank ones and the comments
STUDY_TASKS = [task for task, home in registry.TASKS.items() if home.startswith("studies.")]
ASKS_THE_KIND = re.compile(
    rf"studies\.|is_foreign|isinstance\(\S*(planner|model|learner|recipe|net|encoder)\b"
    rf"|\.(kind|{'|'.join(registry.KINDS)})\b"
    rf"|[\"']({'|'.join([*registry.KINDS, *STUDY_TASKS])})[\"']",
    re.IGNORECASE,
)


def faults(package: Path) -> Iterator[str]:
    total = 0
    for path in sorted(path for name in CORE for path in (package / name).rglob("*.py")):
        lines = path.read_text(encoding="utf-8").splitlines()
        total += len(lines)
        for number, line in enumerate(lines, 1):
            if found := ASKS_THE_KIND.search(line):
                yield f"{path}:{number}: the core names a study or a kind of model: {found[0]}"
    print(f"The core has {total:,} lines, of at most {BUDGET:,}.")
    if total > BUDGET:
        yield "The core is over its budget. Remove an idea, or move it to the study that needs it."


if __name__ == "__main__":
    sys.exit("\n".join(faults(files.PACKAGE)) or None)
