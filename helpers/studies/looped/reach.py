"""How the looped model's lookahead grows with its loops."""

import pandas as pd

from helpers.studies.depth.lookahead import lookahead
from helpers.studies.looped.planner import LoopedPlanner

LADDER = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 127)  # 256 nodes allow no more


def reach_by_loops(planner: LoopedPlanner, n: int) -> pd.DataFrame:
    """Two shuffled arms, scored around the lookahead at which each number of `loops` falls to 90%.

    Each number begins on `LADDER` where the last one ended, and goes up until it fails, or else
    down until it passes.
    """
    tables, rung = [], 0
    for loops in (k for k in range(1, planner.loops + 1) if k <= 8 or k % 2 == 0):
        model, passed = planner.resized(loops, None, None), dict[int, bool]()
        while 0 <= rung < len(LADDER) and rung not in passed:
            score = lookahead(model, n, graphs="2 arms", orders="shuffled", distances=LADDER[rung])
            tables.append(score.table.assign(loops=loops))
            passed[rung] = tables[-1]["accuracy"].item() >= 0.9
            rung += 1 if passed[rung] else -1
        rung = max((rung for rung in passed if passed[rung]), default=0)
    return pd.concat(tables, ignore_index=True)
