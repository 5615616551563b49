"""One engine for reading, patching and ablating.

An `Edit` says where (a `Site`) and with what. `activations` runs a batch with any number of edits,
a chunk of rows at a time, and `intervene` gathers the result.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from random import Random

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.analysis.sites import HEAD_SITES, Edit, Site
from helpers.arguments import Flag, checked, choose
from helpers.limits import require_memory
from helpers.models.batches import Batch
from helpers.models.planner import SMALLER, Planner, Reader
from helpers.models.reference import LAST, LOGITS, Chunk, Hook, in_order

__all__ = ["Edit", "Site", "activations", "intervene", "switch_off"]
Seen = dict[str, Tensor]  # activations by hook name
Change = Callable[[Tensor, object], Tensor]  # a hook's function


def first_true(mask: Tensor) -> Int[Tensor, " *rows"]:
    """Along the last axis; its length where there is none."""
    return torch.where(mask.any(-1), mask.int().argmax(-1), mask.shape[-1])


def first_difference(one: Batch, other: Batch) -> Int[Tensor, " batch"]:
    """Before it, each row of the two has the same activations, since attention is causal."""
    return first_true((one.tokens != other.tokens) | (one.position_ids != other.position_ids))


def plan(reader: Reader, batch: Batch, first: Int[Tensor, " batch"]) -> Iterator[Chunk]:
    """For a single run, a row is worth starting late only if its whole edge list can be skipped."""
    return reader.plan(batch, torch.where(first >= batch.goal, first, 0))


def same_rows(batch: Batch, chunk: Chunk) -> Chunk:
    """The chunk's rows and window, of another batch that lines up with the chunk's own."""
    part = batch[chunk.rows]
    return chunk._replace(batch=part.trimmed() if len(part.index) > chunk.window.stop else part)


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


def _shaped(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A user's tensor, with as many axes as the activation has."""
    given = tuple(value.shape)
    if value.ndim in (1, 2):
        value = value.reshape(-1, *[1] * (len(shape) - 2), given[-1])
    fits = value.ndim == len(shape) and all(
        a in (1, b) for a, b in zip(value.shape, shape, strict=True)
    )
    if not fits or (len(given) > 1 and len(value) != shape[0]):
        raise ValueError(
            f"A value of shape {given} does not fit {shape[0]} rows of an activation of shape "
            f"{shape}. Give one vector, a vector for each row, or a whole activation."
        )
    return value


def _value(planner: Planner, batch: Batch, edit: Edit) -> Batch | Tensor | None:
    """What the edit writes, checked. `None` stands for the mean, which takes a run to find."""
    shape = edit.site.shape(planner, batch)
    if isinstance(edit.value, Tensor):
        return _shaped(edit.value, shape)
    if isinstance(edit.value, Batch):
        planner.check_batch(edit.value)
        if not torch.equal(edit.value.real, batch.real):
            raise ValueError("The two batches do not line up: give rows of the same lengths.")
        return edit.value
    choose("ablation", edit.value, ("resample", "mean", "zero"))
    if edit.value == "resample":
        return resampled(batch)
    return torch.zeros([1] * len(shape)) if edit.value == "zero" else None


def _means(planner: Planner, reader: Reader, batch: Batch, sites: list[Site]) -> Seen:
    """Each site's mean over the rows that have a token there, from one run for all of them."""
    real = {site.hook: Site(site.name, site.layer, batch.real) for site in sites}
    totals = {hook: torch.zeros(1, *site.shape(planner, batch)[1:]) for hook, site in real.items()}
    begin = min(int(first_true(site.positions(batch)).min()) for site in sites)
    for chunk in plan(reader, batch, torch.full([len(batch)], begin)):
        seen = reader.read(chunk, real)
        for hook, site in real.items():
            counted = seen[hook].float().cpu() * site.cut(site.mask(1), chunk)
            site.cut(totals[hook], chunk).add_(counted.sum(0, keepdim=True))
    return {hook: totals[hook] / site.mask(1).sum(0).clamp(min=1) for hook, site in real.items()}


def writer(site: Site, mask: Tensor, value: Tensor, add: bool = False) -> Change:
    """A hook that writes or adds `value` where `mask` is true."""

    def write(old: Tensor, hook: object = None) -> Tensor:
        new = torch.where(mask.to(old.device), old + value.to(old) if add else value.to(old), old)
        if site.name == "pattern":
            return new / new.sum(-1, keepdim=True).clamp(min=torch.finfo(new.dtype).tiny)
        return new

    return write


def _depth_read(into: Site) -> float:
    """Attention reads the stream at its layer's number, and the MLP half a layer later."""
    return into.layer + {"mlp_out": 0.5, "resid_post": 1}.get(into.name, 0)


def _entrance(into: Site) -> str:
    """The hook at the input of the norm through which a site reads the stream."""
    norm = f"blocks.{into.layer}.{'ln2' if into.name == 'mlp_out' else 'ln1'}"
    return "ln_final.hook_in" if into.name == "resid_post" else f"{norm}.hook_in"


def _check_direct_paths(planner: Planner, batch: Batch, edits: Sequence[Edit]) -> None:
    for site, into in ((edit.site, edit.into) for edit in edits if edit.into):
        into.check(planner, batch)
        choose("sender", site.name, ("z", "attn_out", "mlp_out", "resid_pre"))
        choose("receiver", into.name, ("q", "k", "v", "mlp_out", "resid_post"))
        written = site.layer + {"resid_pre": 0, "mlp_out": 1}.get(site.name, 0.5)
        short_of_logits = into.name == "resid_post" and into.layer < planner.config.layers - 1
        if written > _depth_read(into) or short_of_logits:
            raise ValueError("A direct path must end at a later head or MLP, or at the logits.")
    for one, other in combinations({edit.into for edit in edits if edit.into}, 2):
        if one.hook == other.hook and (one.head == other.head or None in (one.head, other.head)):
            raise ValueError(
                "Direct paths into one place add up only if they share one `into` Site."
            )


def _direct_path(
    reader: Reader,
    chunk: Chunk,
    hooks: list[Hook],
    senders: list[tuple[Site, Change]],
    into: Site,
    mask: Tensor,
) -> Hook:
    """A hook that gives `into` alone the change that the senders make to the stream."""
    sent: Tensor | int = 0
    for site, write in senders:
        output = Site("attn_out", site.layer).hook if site.name == "z" else site.hook
        edited = reader.read(chunk, [output], [*hooks, (site.hook, write)])[output]
        sent = sent + edited - reader.read(chunk, [output], hooks)[output]
    assert isinstance(sent, Tensor)
    if into.name not in HEAD_SITES:
        return _entrance(into), writer(into, mask, sent, add=True)
    arrives = _entrance(into), writer(into, torch.tensor(True), sent, add=True)
    return into.hook, writer(
        into, mask, reader.read(chunk, [into.hook], [*hooks, arrives])[into.hook]
    )


def _hooks(
    reader: Reader,
    chunk: Chunk,
    edits: Sequence[Edit],
    values: list[Batch | Tensor],
    masks: dict[Site, Tensor],
) -> list[Hook]:
    """The edits, as hooks for one chunk."""
    wanted = defaultdict(list)
    for edit, value in zip(edits, values, strict=True):
        if isinstance(value, Batch):
            wanted[value].append(edit.site.hook)
    donors = {batch: reader.read(same_rows(batch, chunk), names) for batch, names in wanted.items()}

    hooks: list[Hook] = []
    senders = defaultdict(list)
    for edit, value in zip(edits, values, strict=True):
        site = edit.site
        new = donors[value][site.hook] if isinstance(value, Batch) else site.cut(value, chunk)
        write = writer(site, site.cut(masks[site], chunk), new, edit.add)
        if edit.into:
            senders[edit.into].append((site, write))
        else:
            hooks.append((site.hook, write))
    for into in sorted(senders, key=_depth_read):  # an earlier receiver may feed a later sender
        mask = into.cut(masks[into], chunk)
        hooks.append(_direct_path(reader, chunk, hooks, senders[into], into, mask))
    return hooks


def _first_change(batch: Batch, edit: Edit) -> Int[Tensor, " batch"]:
    """The first position of each row that an edit can change, if it is the only one."""
    first = first_true(edit.site.positions(batch))
    if isinstance(edit.value, Batch) and edit.value.goal != batch.goal:
        return torch.zeros_like(first)  # the donor's edge list ends elsewhere, so it is run whole
    if isinstance(edit.value, Batch) and not edit.add:
        return torch.maximum(first, first_difference(batch, edit.value))
    return first


def activations(
    planner: Planner,
    batch: Batch,
    names: Sequence[str],
    edits: Edit | Iterable[Edit] = (),
    begin: int | None = None,
) -> Iterator[tuple[Chunk, Seen]]:
    """Chunks of rows, each with its activations at some hook names, under the edits.

    By default the rows come whole and in order. With `begin`, only the positions from there on are
    promised, which is far quicker for the query's: see each chunk's `rows` and `window`.
    """
    planner.check_batch(batch)
    edits = [edits] if isinstance(edits, Edit) else list(edits)
    for edit in edits:
        edit.site.check(planner, batch)
    _check_direct_paths(planner, batch, edits)
    given = [_value(planner, batch, edit) for edit in edits]

    reader = planner.reader(len(batch), names)
    averaged = [edit.site for edit, value in zip(edits, given, strict=True) if value is None]
    means = _means(planner, reader, batch, averaged) if averaged else {}
    values = [means[e.site.hook] if v is None else v for e, v in zip(edits, given, strict=True)]
    sites = [site for edit in edits for site in (edit.site, edit.into) if site]
    masks = {site: site.mask(planner.config.heads) for site in sites}

    # A pattern that a user writes may look ahead, at padding that a plan would trim.
    own_pattern = any(e.site.name == "pattern" and isinstance(e.value, Tensor) for e in edits)
    if begin is None or own_pattern:
        chunks = in_order(batch)
    else:
        firsts = [torch.full([len(batch)], begin), *(_first_change(batch, e) for e in edits)]
        chunks = plan(reader, batch, torch.stack(firsts).amin(0))
    for chunk in chunks:
        yield chunk, reader.read(chunk, names, _hooks(reader, chunk, edits, values, masks))


@checked
def intervene(
    planner: Planner,
    batch: Batch,
    edits: Edit | Iterable[Edit] = (),
    read: str = LOGITS,
    keep: Callable[[Tensor, slice], Tensor] | None = None,
    *,
    grad: Flag = False,
) -> Float[Tensor, "batch ..."]:
    """Each row's logits at its last token under the edits, in fp32 on the CPU.

    Args:
        read: A hook's name, to get its activation at the last token instead.
        keep: From a chunk's whole activation and its slice of rows, to what is wanted of them.
        grad: Let the result carry gradients, to the weights and to tensors in the edits.

    >>> planner = helpers.load("trees")
    >>> batch = planner.encode("0>3,3>5,0>2|5:0", paths=[[0]])
    >>> intervene(planner, batch, [Edit(Site("attn_out", 1, batch.path), "zero")]).shape
    torch.Size([1, 35])
    """
    planner.check_batch(batch)
    name = LAST if read == LOGITS and not keep else read
    has_keys = read.endswith(("hook_pattern", "hook_attn_scores"))
    begin = None if keep or has_keys else batch.start
    rows: list[Tensor] = []
    results: list[Tensor] = []
    with torch.set_grad_enabled(grad):
        if grad:
            planner.check_memory(batch, planner.config.layers, "A run with gradients")
        for chunk, seen in activations(planner, batch, [name], edits, begin):
            result = seen[name].float().cpu()
            if keep:
                result = keep(result, slice(int(chunk.rows[0]), int(chunk.rows[-1]) + 1)).clone()
            elif name != LAST:
                result = result.movedim(2, 1) if has_keys else result
                result = result[torch.arange(len(result)), chunk.batch.last - chunk.begin]
            if not results:
                size = 2 * result.nbytes * len(batch) / len(chunk.rows)
                require_memory(size, f"{read} for {len(batch):,} rows", SMALLER)
            rows.append(chunk.rows)
            results.append(result)
        return torch.cat(results) if keep else torch.cat(results)[torch.cat(rows).argsort()]


def switch_off(planner: Planner, sites: Sequence[Site]) -> list[Hook]:
    """Hooks for `Planner.solve` that zero whole heads or MLPs."""
    for site in sites:
        site.check(planner)
        if site.where is not None:
            raise ValueError("A generated path has no fixed positions: leave `where` out.")
    zero, heads = torch.zeros(()), planner.config.heads
    return [(site.hook, writer(site, site.mask(heads), zero)) for site in sites]
