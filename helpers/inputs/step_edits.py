"""Edits for `solve`: laid along a path that is yet to be written, or refused if they cannot be."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise, takewhile
from typing import TypeGuard

import torch
from torch import Tensor

from helpers.analysis.engine import Engine
from helpers.analysis.interventions import activations
from helpers.analysis.sites import Aim, Edit
from helpers.inputs.edits import check_edit
from helpers.interop.reference import Chunk, Hook, StepHooks
from helpers.models.batches import CHUNK, Batch
from helpers.models.planner import Planner
from helpers.tasks.changes import with_goal
from helpers.tasks.problems import Answer, Node, Path, Problem, distances


def read_edits(edits: Edit | Iterable[Edit]) -> list[Edit]:
    listed = list(edits) if isinstance(edits, Iterable) else [edits]
    for stray in (edit for edit in listed if not isinstance(edit, Edit)):
        raise ValueError(
            f"edits holds a {type(stray).__name__}. Give an `Edit`, or one flat list of them, such "
            "as `[*aimed, other]`. TransformerLens's hooks go in `hooks`."
        )
    return listed


def nearest_aimed(path: Path, problem: Problem, goals: Sequence[Node]) -> Problem:
    """The problem with the nearest goal. If several tie, with the one that the path heads for."""
    reach = distances(problem.children, problem.start)
    least = min(reach[goal] for goal in goals if goal in reach)
    nearest = [with_goal(problem, goal) for goal in goals if reach.get(goal) == least]

    def right_steps(aimed: Problem) -> int:
        return len([*takewhile(lambda s: s[1] in aimed.right_steps(s[0]), pairwise(path))])

    return max(nearest, key=right_steps)


class StepEdits:
    """The hooks and edits of one call of `solve`."""

    def __init__(
        self,
        planner: Planner,
        problems: list[Problem],
        hooks: list[Hook],
        edits: Edit | Iterable[Edit],
    ) -> None:
        self.planner, self.problems, self.hooks = planner, problems, hooks
        given = read_edits(edits)
        if any(isinstance(hook, Edit) for hook in hooks):
            raise ValueError("hooks holds an `Edit`. Name it: `solve(problems, edits=...)`.")
        self.goals = _goals(given, len(problems))
        self.edits = [self._laid_out(edit) for edit in given] if problems else []

    @cached_property
    def prompts(self) -> Batch:
        return self.planner.encode_prompts(self.problems)

    @cached_property
    def with_paths(self) -> Batch:
        return self.planner.encode(self.problems)

    def batches(self, groups: Iterable[list[int]]) -> Iterator[tuple[list[int], Batch, StepHooks]]:
        """Rows to solve together, their prompts, and the hooks for each of their steps."""
        for rows in groups:
            if not self.edits:
                part = [self.problems[row] for row in rows]
                batch = Batch(self.planner.encoder, part, [[problem.start] for problem in part])
                yield rows, batch, lambda chunk: self.hooks
                continue
            # Edits count rows and positions in the batch of all prompts, so these keep its padding.
            for some in torch.tensor(rows).split(CHUNK):
                yield some.tolist(), self.prompts[some], partial(self._step_hooks, some)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self.planner, self.prompts)

    def _step_hooks(self, rows: Tensor, chunk: Chunk) -> list[Hook]:
        return self.hooks + self._engine.hooks(chunk._replace(rows=rows[chunk.rows]), self.edits)

    def judged(self, row: int, path: Path) -> Answer:
        problem = self.problems[row]
        if self.goals:
            problem = nearest_aimed(path, problem, self.goals[row])
        return Answer(path, problem)

    def _laid_out(self, edit: Edit) -> Edit:
        """A prepared edit, whose mask and value reach as far as any answer can."""
        site, value = edit.site, edit.value
        check_edit(edit, self.planner)
        if edit.into:
            raise ValueError("`solve` takes no direct path. Use `intervene`, for one step.")
        is_zero = isinstance(value, str) and value == "zero"
        if site.name == "pattern" and not (is_zero or callable(value)):
            raise ValueError('A pattern grows with the path. Edit it with "zero" or a function.')

        where = site.where
        if where is not None:
            check_edit(edit, self.planner, self._made_from(where))
            where = self._extended(where, 1, "mask")
            if where.ndim == 3 and where.shape[2] > 1:
                where = self._extended(where, 2, "mask")

        if isinstance(value, Batch | str) and not is_zero:
            value = self._borrowed(edit)
            if where is None or where[:, self.prompts.answer + 1 :].any():
                raise ValueError(
                    "Another run's activations, or their mean, have no value at a step that is yet "
                    "to be chosen. Leave the steps out of `where`, as `batch.at(batch.start)` does "
                    'for a batch from `encode`. Or give "zero", or a vector for each row.'
                )
        batch = self._made_from(value) if _is_by_position(value) else self.prompts
        anywhere = replace(edit, site=replace(site, where=None), value=value)
        value = Engine(self.planner, batch).prepared([anywhere])[0].value
        if _is_by_position(value):
            value = self._extended(value, 1, "value")
        return replace(edit, site=replace(site, where=where), value=value)

    def _borrowed(self, edit: Edit) -> Tensor:
        """What a batch, "resample" or "mean" puts at the prompts' tokens."""
        site, value = replace(edit.site, where=None), edit.value
        if isinstance(value, Batch):
            value = self.planner.encode_prompts(value.problems)
        value = self._engine.prepared([Edit(site, value)])[0].value
        if isinstance(value, Batch):
            return activations(self.planner, value, site.name, site.layer)
        assert isinstance(value, Tensor)
        return value.expand(site.shape(self.planner, self.prompts))

    def _made_from(self, by_position: Tensor) -> Batch:
        is_short = by_position.shape[1:2] == self.prompts.real.shape[1:]
        return self.prompts if is_short else self.with_paths

    def _extended(self, given: Tensor, axis: int, what: str) -> Tensor:
        """Every token of the answer is treated as the last token that was given."""
        given, length = given.movedim(axis, 1), self.prompts.answer + 1
        batch = self._made_from(given)
        last = given[torch.arange(len(batch)), batch.last][:, None]
        alike = given[:, length:] == last
        if not alike[batch.real[:, length:]].all():
            raise ValueError(
                f"The edit's {what} tells one step of the true path from another, and the model "
                "may take other steps. Treat all steps alike, as `batch.path` does, or make it "
                "from `encode_prompts`, whose last token stands for every later one."
            )
        steps = last.expand(-1, self._most_steps, *given.shape[2:])
        return torch.cat([given[:, :length], steps], 1).movedim(1, axis)

    @cached_property
    def _most_steps(self) -> int:
        return max(map(self.planner.encoder.longest_answer, self.problems))


def _is_by_position(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[1] > 1


def _goals(edits: Sequence[Edit], rows: int) -> Sequence[Sequence[Node]]:
    aims = [edit for edit in edits if isinstance(edit, Aim)]
    if len({aim.site.hook for aim in aims}) < len(aims) or any(
        a.goals != aims[0].goals for a in aims
    ):
        raise ValueError(
            "The edits aim the model twice. Call `aim` once, with a set of goals for each problem."
        )
    if aims and len(aims[0].goals) != rows:
        raise ValueError(
            f"The edits were aimed for {len(aims[0].goals)} problems, and there are {rows} here. "
            "Call `aim` on the problems that you solve."
        )
    return aims[0].goals if aims else ()
