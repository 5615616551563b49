"""The one engine for interventions: it runs a model under edits, a chunk of rows at a time.

Reading, ablating, steering and direct paths are all calls of `Engine.run`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from random import Random

import torch
from jaxtyping import Int
from torch import Tensor

from helpers.analysis.sites import HEAD_SITES, Compute, Edit, Site, depth_read, entrance
from helpers.inputs.arguments import choose
from helpers.inputs.edits import check_edits, shaped
from helpers.interop.reference import Chunk, Hook, Positions, Seen
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.models.transformer import Resid
from helpers.speed import windows
from helpers.speed.windows import first_true


def resampled(batch: Batch) -> Batch:
    """Each row swapped for another of the same length."""
    groups, order = defaultdict(list), list(range(len(batch)))
    for row in Random(0).sample(order, len(order)):
        groups[batch.real[row].numpy().tobytes()].append(row)
    for rows in groups.values():
        if len(rows) == 1:
            raise ValueError(
                f"Row {rows[0]} has no other row of its length to be resampled from. "
                "Give more problems of one length, or a Batch to patch from."
            )
        for row, donor in zip(rows, rows[1:] + rows[:1], strict=True):
            order[row] = donor
    return batch[order]


class Engine:
    """It serves one measurement on a batch, during which the model must not change."""

    def __init__(self, planner: Planner, batch: Batch) -> None:
        planner.check_batch(batch)
        self.planner, self.batch, self.reader = planner, batch, planner.reader(len(batch))

    def chunks(self, first: Int[Tensor, " batch"], edits: Sequence[Edit] = ()) -> Iterator[Chunk]:
        """The rows, a few at a time. The fast path leaves out what comes before `first`."""
        return windows.plan(self.reader, self.batch, first, edits)

    def prepared(self, edits: Sequence[Edit]) -> list[Edit]:
        """The edits, checked, and with a batch, a tensor or a function as each one's value."""
        check_edits(edits, self.planner, self.batch)
        averaged = [e.site for e in edits if isinstance(e.value, str) and e.value == "mean"]
        means = self._means(averaged) if averaged else {}
        return [replace(edit, value=self._value(edit, means)) for edit in edits]

    def _value(self, edit: Edit, means: Seen) -> Batch | Tensor | Compute:
        value, shape = edit.value, edit.site.shape(self.planner, self.batch)
        if isinstance(value, Tensor):
            return shaped(value, shape)
        if isinstance(value, Batch):
            self.planner.check_batch(value)
            if not torch.equal(value.real, self.batch.real):
                raise ValueError("The two batches do not line up: give rows of the same lengths.")
        if not isinstance(value, str):
            return value
        choose("ablation", value, ("resample", "mean", "zero"))
        if value == "resample":
            return resampled(self.batch)
        return torch.zeros([1] * len(shape)) if value == "zero" else means[edit.site.hook]

    def _means(self, sites: list[Site]) -> Seen:
        """Each site's mean over the rows that have a token there, from one run for all of them."""
        planner, batch = self.planner, self.batch
        real = {site.hook: Site(site.name, site.layer, batch.real) for site in sites}
        sums = {
            hook: torch.zeros(1, *site.shape(planner, batch)[1:]) for hook, site in real.items()
        }
        begin = min(int(first_true(site.positions(batch)).min()) for site in sites)
        for chunk in self.chunks(torch.full([len(batch)], begin)):
            seen = self.run(chunk, real)
            for hook, site in real.items():
                counted = seen[hook].float().cpu() * site.mask(planner, chunk)
                chunk.cut(sums[hook], site.name == "pattern").add_(counted.sum(0, keepdim=True))
        return {hook: sums[hook] / s.mask(planner).sum(0).clamp(min=1) for hook, s in real.items()}

    def run(
        self,
        chunk: Chunk,
        names: Collection[str],
        edits: Sequence[Edit] = (),
        resume: tuple[int, Resid] | None = None,
        at: Positions | None = None,
    ) -> Seen:
        """A chunk's activations at some hook names, under prepared edits. See `Reference.read`."""
        return self.reader.read(chunk, names, self.hooks(chunk, edits), resume, at)

    def hooks(self, chunk: Chunk, edits: Sequence[Edit]) -> list[Hook]:
        """The hooks that make prepared edits in a chunk."""
        wanted = defaultdict(list)
        for edit in edits:
            if isinstance(edit.value, Batch):
                wanted[edit.value].append(edit.site.hook)
        donors = {batch: self.run(chunk.of(batch), hooks) for batch, hooks in wanted.items()}

        hooks: list[Hook] = []
        senders = defaultdict(list)
        for edit in edits:
            site, value = edit.site, edit.value
            if isinstance(value, Batch):
                value = donors[value][site.hook]
            elif isinstance(value, Tensor):
                value = chunk.cut(value, site.name == "pattern")
            assert not isinstance(value, str)
            hook: Hook = site.hook, self._writer(edit, chunk, value)
            if edit.into:
                senders[edit.into].append((site, hook))
            else:
                hooks.append(hook)
        for into in sorted(senders, key=depth_read):  # an earlier receiver may feed a later sender
            hooks.append(self._direct_path(chunk, hooks, senders[into], into))
        return hooks

    def _writer(self, edit: Edit, chunk: Chunk, value: Tensor | Compute) -> Callable[..., Tensor]:
        """A hook's function, which writes or adds `value` on the edit's site."""
        site, mask = edit.site, edit.site.mask(self.planner, chunk)
        everywhere = site.where is None and site.head is None and site.neuron is None
        # A pattern keeps its total, which is under 1 in a model with attention sinks. A whole row
        # that is patched in brings its own.
        patched = not isinstance(edit.value, Tensor) and mask.shape[-1] == 1 and not edit.add
        rescale = site.name == "pattern" and not patched

        def write(old: Tensor, hook: object = None) -> Tensor:
            new = (value(old, chunk) if callable(value) else value).to(old)
            new = old + new if edit.add else new.expand_as(old)
            new = new if everywhere else torch.where(mask.to(old.device), new, old)
            if not rescale:
                return new
            total = new.sum(-1, keepdim=True).clamp(min=torch.finfo(new.dtype).tiny)
            return new / total * old.sum(-1, keepdim=True)

        return write

    def _direct_path(
        self, chunk: Chunk, hooks: list[Hook], senders: list[tuple[Site, Hook]], into: Site
    ) -> Hook:
        """A hook that gives `into` alone the change that the senders make to the stream."""

        def read(name: str, *more: Hook) -> Tensor:
            return self.reader.read(chunk, [name], [*hooks, *more])[name]

        outputs = [Site("attn_out", s.layer).hook if s.name == "z" else s.hook for s, _ in senders]
        changes = zip(outputs, (hook for _, hook in senders), strict=True)
        sent = torch.stack([read(name, hook) - read(name) for name, hook in changes]).sum(0)
        if into.name not in HEAD_SITES:
            return entrance(into), self._writer(Edit(into, sent, add=True), chunk, sent)
        received = read(into.hook, (entrance(into), lambda stream, hook: stream + sent))
        return into.hook, self._writer(Edit(into, received), chunk, received)
