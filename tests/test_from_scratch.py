"""The first notebook stands alone, and its checks tell each solution from a mistake."""

import re

import jupytext
import matplotlib.pyplot as plt
import pytest

from helpers import files

CELLS = jupytext.read(files.ROOT / "notebooks" / "from-scratch.py").cells
MISTAKES = [  # for each exercise, a slip in its solution
    ("[*path_back(edges, parent[goal]), goal]", "[goal, *path_back(edges, parent[goal])]"),
    ("targets - 1", "targets"),
    ("hook_attn_out", "hook_resid_pre"),
    (" / pattern.sum(-1, keepdim=True)", ""),
    ("[c, d][:arm]", "[a, b][:arm]"),
]


def test_it_imports_nothing_of_ours():
    assert not any("helpers" in cell.source for cell in CELLS)


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_each_check_passes_its_solution_and_fails_a_mistake(capsys):
    namespace, solution, marks, mistakes = {}, None, [], iter(MISTAKES)
    for cell in CELLS:
        if cell.cell_type == "markdown":
            found = re.search(r"```python\n(.*?)```", cell.source, re.S)
            solution = found and found[1]
        elif solution and "exercise" not in cell.metadata.get("tags", ()):
            for attempt in ("", solution.replace(*next(mistakes)), solution):
                exec(attempt, namespace)
                exec(cell.source, namespace)
                marks.append(capsys.readouterr().out.splitlines()[-1])
            solution = None
        else:
            exec(cell.source.replace("steps = 1750", "steps = 10"), namespace)
    plt.close("all")
    assert marks == ["Not tried yet.", "Not right yet.", "Right."] * 5
    assert not namespace["found"]  # ten steps find no search
