"""How a run's progress is shown."""

import math
import time
from collections.abc import Callable

from tqdm.auto import tqdm

from helpers.storage.runs import Run
from helpers.training.recipe import Entry, Recipe

Show = Callable[[list[Entry]], None]


class Progress:
    """A bar if there is somewhere to `show` the log; otherwise a line every half minute."""

    def __init__(self, recipe: Recipe, step: int, show: Show | None) -> None:
        self.recipe, self.show, self.printed = recipe, show, -math.inf
        self.began = time.monotonic(), self._work(step)
        self.bar = tqdm(
            total=self._work(recipe.steps),
            initial=self._work(step),
            disable=show is None,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left",
        )

    def _work(self, step: int) -> int:
        """Early steps are cheap: counting their size makes the time left come out right."""
        work = 0
        for stage in self.recipe.stages:
            work += max(0, min(step, stage.steps)) * stage.work
            step -= stage.steps
        return work

    def advance(self, run: Run) -> None:
        self.bar.update(self._work(run.step) - self.bar.n)
        if run.log and run.log[-1]["step"] == run.step:
            self.report(run.log)

    def report(self, log: list[Entry]) -> None:
        entry, now = log[-1], time.monotonic()
        scores = " ".join(f"{name} {value:.1%}" for name, value in entry["accuracy"].items())
        line = f"step {entry['step']}/{self.recipe.steps} loss {entry['loss']:.4f} {scores}"
        line += "".join(f", {name} reach {k}" for name, k in entry.get("reach", {}).items())
        if self.show:
            self.bar.set_description_str(line)
            self.show(log)
        elif now - self.printed > 30 or entry["step"] == self.recipe.steps:
            done, self.printed = self._work(entry["step"]), now
            left = (now - self.began[0]) * (self.bar.total - done) / max(1, done - self.began[1])
            print(f"{line}, {left / 60:.0f} min left", flush=True)
