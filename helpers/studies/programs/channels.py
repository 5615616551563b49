"""A model's channels: the variables, each a set of symbols, that its residual stream holds."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from helpers.analysis.sites import Edit, Site
from helpers.inputs.arguments import choose
from helpers.inputs.limits import require_memory
from helpers.interop.reference import Hook
from helpers.models.batches import Batch
from helpers.models.planner import Planner
from helpers.studies.programs import aiming, renaming, subjects
from helpers.studies.programs.renaming import Directions, Renamings, Runs, Values, changes
from helpers.studies.programs.subjects import RENAMINGS, Prompts, Subject, real_tokens, tokens_of

Reading = Float[Tensor, "prompt layer token channel label"]
# A variable must add so much of the stream's variance after its layer, and so much of what its
# part's largest adds.
LEAST = {"attn_out": 0.001, "mlp_out": 0.01}
LEAST_OF_LARGEST = 0.25
ROUNDING = 1e-6  # of that variance
POOLED = 3  # of a looped model's loops, which are fitted for the rest
MOST_IN_A_LOOP = 4  # variables: it also wipes out those that it has used
ALIKE = 0.98  # of a direction's square: if earlier channels span so much, it is none of its own
KEPT = 8  # sets of channels, so that the same weights are not fitted twice

_kept: dict[str, "Channels"] = {}  # by fingerprint, the oldest first


class Part(NamedTuple):
    """The embedding, a head or an MLP, as the writer of one variable."""

    name: str
    layer: int
    head: int | None = None


@dataclass(frozen=True)
class Writer:
    """The embedding, a layer's attention or its MLP: what one site adds to the stream."""

    site: Site
    parts: list[Part]
    directions: Directions  # in the stream, one for each of `parts`
    decoder: Float[Tensor, "width_and_1 part_and_label"]

    def read(self, output: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch part label"]:
        values = output @ self.decoder[:-1] + self.decoder[-1]
        return renaming.zeroed(values.unflatten(-1, self.directions.shape[:2]))

    def in_layer(self, layer: int) -> "Writer":
        """The same, in a layer that has the same weights."""
        old, new = f" {self.site.layer}", f" {layer}"
        parts = [Part(part.name.replace(old, new), layer, part.head) for part in self.parts]
        return replace(self, site=replace(self.site, layer=layer), parts=parts)


class Channels:
    """`names` lists them by the part that first writes each. `directions` has them in the stream.

    `explained` is, after each layer, the share of the stream's variance under fresh renamings of
    fresh prompts that is foretold by the values read from one other run.
    """

    def __init__(self, subject: Subject, writers: list[Writer], checking: Prompts) -> None:
        self.subject, self.writers, self.labels = subject, writers, subject.labels
        self.names: list[str] = []
        self.directions: Directions = writers[0].directions[:0]
        shares = [
            self._add(part, direction)
            for w in writers
            for part, direction in zip(w.parts, w.directions, strict=True)
        ]
        padded = torch.stack([F.pad(share, (0, len(self.names) - len(share))) for share in shares])
        # For each writer: how much of each channel its variables add.
        self.shares = padded.split([len(writer.parts) for writer in writers])
        self.explained = self._explained(checking)

    def _add(
        self, part: Part, direction: Float[Tensor, "label width"]
    ) -> Float[Tensor, " channel"]:
        """A part may write along earlier channels, as each loop of a looped model does."""
        known, new = self.directions.flatten(1), direction.flatten()
        shares = torch.zeros(len(known))
        if len(known):
            along = renaming.solve(known @ known.T, known @ new[:, None], 1e-6)[:, 0]
            if (along @ known).square().sum() >= ALIKE * new.square().sum():
                return along
            if self.subject.is_looped:  # it rewrites old channels too, so only the rest is new
                shares = along
        self.names.append(part.name)
        own = (new - shares @ known).view_as(direction)
        self.directions = torch.cat([self.directions, own[None]])
        return F.pad(shares, (0, 1), value=1)

    def copy_for(self, subject: Subject) -> "Channels":
        """For a subject with the same fingerprint."""
        return deepcopy(self, memo={id(self.subject): subject})

    def __repr__(self) -> str:
        shares = ", ".join(f"{share:.0%}" for share in self.explained)
        return (
            f"{len(self.names)} channels. After each layer they explain {shares} of the variance."
        )

    def checked(self, prompts: Any) -> Prompts:
        """As tokens, and refused if they name a node that has no direction."""
        model = self.subject.model
        if not isinstance(model, Planner):
            return subjects.read_tokens(model, prompts)
        batch = prompts if isinstance(prompts, Batch) else model.encode_prompts(prompts)
        model.check_batch(batch)
        if not torch.isin(batch.tokens[batch.part("goal")], self.labels).all() or any(
            not torch.isin(torch.tensor([*batch.encoder.step_ids(p).values()]), self.labels).all()
            for p in batch.problems
        ):
            known = [model.vocab[token].strip() for token in self.labels[:, 0]]
            raise ValueError(f"These channels know only {known}. Use those, or give `labels`.")
        return batch

    def written(self, prompts: Prompts, edits: Sequence[Edit | Hook] = ()) -> list[Tensor]:
        """For each writer, its variables' values by prompt, token, variable and label."""
        seen = self.subject.run(prompts, [writer.site.hook for writer in self.writers], edits)
        real = real_tokens(prompts)[..., None, None]
        return [writer.read(seen[writer.site.hook]) * real for writer in self.writers]

    def read(self, prompts: Any, edits: Edit | Hook | Iterable[Edit | Hook] = ()) -> Reading:
        """From one run: each channel's value for each label, at each token, after each layer.

        Args:
            prompts: For a planner, problems or a batch. Otherwise, rows of tokens.
            edits: From `write`, or any others of the parts that write to the stream.
        """
        prompts, layers = self.checked(prompts), self.subject.sizes[0]
        is_one = (
            isinstance(edits, Edit)
            or isinstance(edits, tuple)
            and isinstance(next(iter(edits), 0), str)
        )
        edits = [edits] if is_one else list(edits)  # type: ignore[arg-type, list-item]
        shape = len(prompts), layers, tokens_of(prompts).shape[1], *self.directions.shape[:2]
        require_memory(8 * torch.Size(shape).numel(), "These values", "Read fewer at a time.")
        if self.subject.is_looped:
            return self._projected(prompts, edits)
        added = torch.zeros(shape)
        for writer, shares, values in zip(
            self.writers, self.shares, self.written(prompts, edits), strict=True
        ):
            added[:, writer.site.layer] += torch.einsum("ptvl,vc->ptcl", values, shares)
        return added.cumsum_(1)

    def _projected(self, prompts: Prompts, edits: Sequence[Edit | Hook]) -> Reading:
        """Straight from the stream: in a sum over many loops, each one's small error would grow."""
        names = [Site("resid_post", n).hook for n in range(self.subject.sizes[0])]
        streams, known = self.subject.run(prompts, names, edits), self.directions.flatten(0, 1)
        decoder = renaming.solve(known @ known.T, known).T
        values = torch.stack([streams.pop(name) @ decoder for name in names], 1)
        return renaming.zeroed(values.unflatten(-1, self.directions.shape[:2]))

    def table(self, prompt: Any, token: int = -1, layer: int = -1) -> pd.DataFrame:
        """What one token of one prompt holds, by channel and node."""
        prompts, model = self.checked(prompt)[:1], self.subject.model
        prompts = prompts.trimmed() if isinstance(prompts, Batch) else prompts
        values = self.read(prompts)[0, layer, token]
        if isinstance(prompts, Batch):
            columns = self.label_of(prompts.problems[0])
        else:
            tokenizer = getattr(model, "tokenizer", None)
            ids = self.labels[:, 0].tolist()
            columns = {tokenizer.decode([t]) if tokenizer else t: n for n, t in enumerate(ids)}
        return pd.DataFrame(values[:, [*columns.values()]].numpy(), self.names, [*columns])

    def label_of(self, problem: Any) -> dict[Any, int]:
        """Each node's place on the last axis of what `read` gives."""
        steps = self.subject.model.encoder.step_ids(problem)
        return {node: int((self.labels == token).nonzero()[0, 0]) for node, token in steps.items()}

    def write(
        self,
        prompts: Any,
        channel: str,
        values: Tensor,
        where: Tensor | None = None,
        layer: int = -1,
    ) -> Edit | Hook:
        """An edit by which a channel holds `values`; for a plain model, a TransformerLens hook.

        Args:
            values: By prompt, token and label, or whatever broadcasts to that.
            where: A mask of the tokens to change. By default, all.
            layer: The change is made at the last part up to this layer that writes the channel.
        """
        choose("channel", channel, self.names)
        prompts, index, layers = (
            self.checked(prompts),
            self.names.index(channel),
            self.subject.sizes[0],
        )
        choose("layer", layer, range(-layers, layers))
        writing = zip(self.writers, self.shares, strict=True)
        sites = [
            w.site
            for w, shares in writing
            if shares[:, index].abs().max() > 0.1 and w.site.layer <= layer % layers
        ]
        if not sites:
            raise ValueError(
                f"Nothing has written {channel!r} by layer {layer}. Choose a later one."
            )
        now = self.read(prompts)[:, sites[-1].layer, :, index]
        try:
            change = torch.as_tensor(values).expand_as(now) - now
            change = change * (real_tokens(prompts) if where is None else where)[..., None]
        except RuntimeError:
            raise ValueError(
                f"Give values that fit {tuple(now.shape)}, by prompt, token and label; and "
                "as `where` a mask by prompt and token."
            ) from None
        added = change @ self.directions[index]
        if isinstance(prompts, Batch):
            return Edit(Site(sites[-1].name, sites[-1].layer, change.any(-1)), added, add=True)
        return sites[-1].hook, lambda output, hook: output + added.to(output)

    def aim(self, problems: Any, goals: Any) -> list[Edit]:
        """Edits that write new goals into the model's goal channel. The prompts stay as they are.

        They serve `solve`, `read` and `intervene`, on these same problems with any paths.

        Args:
            goals: For each problem, a node or a set of nodes. With a set, a right answer is a
                shortest path to the nearest of them.
        """
        return aiming.edits(self, problems, goals)

    @cached_property
    def goal_channels(self) -> list[aiming.GoalChannel]:
        """Where the model keeps the goal that it has read from the prompt."""
        return aiming.find(self)

    def _explained(self, prompts: Prompts) -> Float[Tensor, " layer"]:
        layers = range(self.subject.sizes[0])
        renamings = renaming.at_random(len(prompts), RENAMINGS, len(self.labels), seed=1)
        streams = _runs(
            self.subject, prompts, renamings, [Site("resid_post", n).hook for n in layers]
        )
        explained = []
        for values, stream in zip(self.read(prompts).unbind(1), streams.values(), strict=True):
            foretold = renaming.by_label(values, renamings).flatten(3) @ self.directions.flatten(
                0, 1
            )
            missed = changes(stream - foretold).square().sum()
            explained.append(1 - missed / changes(stream).square().sum())
        return torch.stack(explained)


def _runs(
    subject: Subject, prompts: Prompts, renamings: Renamings, names: list[str]
) -> dict[str, Runs]:
    seen = subject.run(subject.renamed(prompts, renamings), names)
    return {name: seen.pop(name).unflatten(0, renamings.shape[:2]) for name in names}


def _writer(
    site: Site, found: dict[Part, Values], output: Runs, renamings: Renamings, real: Tensor
) -> Writer:
    """Given the values, both the directions and the way to read them back are regressions."""
    values = torch.cat([*found.values()], 2)
    parts = [
        part._replace(name=part.name + ("abcd"[index] if own.shape[2] > 1 else ""))
        for part, own in found.items()
        for index in range(own.shape[2])
    ]
    directions = renaming.best_directions(changes(output), renamings, values)
    counted = real[:, None].expand(output.shape[:3])
    x, held = output[counted], renaming.by_label(values, renamings)[counted]
    y, centre = (held - held.mean(-1, keepdim=True)).flatten(1), x.mean(0)
    weights = renaming.solve((x - centre).T @ (x - centre), (x - centre).T @ y)
    return Writer(
        site, parts, directions, torch.cat([weights, (y.mean(0) - centre @ weights)[None]])
    )


def _writers(subject: Subject, prompts: Prompts) -> Iterator[Writer]:
    """A looped model's layers have the same weights, so they are fitted once, on the first few."""
    firsts = subject.first_alike
    groups = {first: [n for n, f in enumerate(firsts) if f == first][:POOLED] for first in firsts}
    sites = ("z", "attn_out", "resid_post", *["mlp_out"] * subject.has_mlps)
    embedding = Site("resid_pre", 0)
    names = [Site(name, n).hook for group in groups.values() for n in group for name in sites]
    renamings = renaming.at_random(len(prompts), RENAMINGS, len(subject.labels), seed=0)
    real = real_tokens(prompts)
    seen = _runs(subject, prompts, renamings, [embedding.hook, *names])

    # A token holds its own symbol, with a channel for each form that a label is written in.
    own = (tokens_of(prompts)[..., None, None] == subject.labels.T).float() * real[..., None, None]
    used = {
        Part(name, 0): own[:, :, [n]] for n, name in enumerate(subject.forms) if own[:, :, n].any()
    }
    yield _writer(embedding, used, seen[embedding.hook], renamings, real)

    fitted: dict[int, list[Writer]] = {}
    for layer, first in enumerate(firsts):
        if layer == first:
            group = groups[layer]
            most = MOST_IN_A_LOOP if len(group) > 1 else renaming.MOST
            runs = {
                name: torch.cat([seen.pop(Site(name, n).hook) for n in group], 2) for name in sites
            }
            fitted[layer] = [*_of_layer(layer, runs, renamings, real.repeat(1, len(group)), most)]
        yield from (writer.in_layer(layer) for writer in fitted[first])


def _of_layer(
    layer: int, runs: dict[str, Runs], renamings: Renamings, real: Tensor, most: int
) -> Iterator[Writer]:
    heads = runs["z"].unbind(3)
    parts = {"attn_out": {Part(f"head {layer}.{n}", layer, n): z for n, z in enumerate(heads)}}
    if "mlp_out" in runs:
        parts["mlp_out"] = {Part(f"MLP {layer}", layer): runs["mlp_out"]}
    stream = changes(runs["resid_post"]).square().sum()
    for name in parts:
        output = runs[name]
        least, added = LEAST[name] * stream, changes(output).square().sum()
        if name == "attn_out":  # an MLP may enlarge the little that a head wrote
            least = min(least, LEAST_OF_LARGEST * added)
        if added > max(least, ROUNDING * stream):
            varying = {part: x for part, x in parts[name].items() if changes(x).any()}
            found = {part: renaming.find_values(x, renamings, most) for part, x in varying.items()}
            if found := _that_count(found, changes(output), renamings, least):
                yield _writer(Site(name, layer), found, output, renamings, real)


def _that_count(
    found: dict[Part, Values], output: Runs, renamings: Renamings, least: Tensor
) -> dict[Part, Values]:
    """Each part's variables, the largest first, less those that hardly reach the stream."""
    counts = [values.shape[2] for values in found.values()]
    if not sum(counts):
        return {}
    directions = renaming.best_directions(output, renamings, torch.cat([*found.values()], 2))
    kept = {}
    for (part, values), own in zip(found.items(), directions.split(counts), strict=True):
        held = changes(renaming.by_label(values, renamings))
        variances = torch.einsum("prtcl,clm,prtcm->c", held, own @ own.mT, held)
        variances, order = variances.sort(descending=True)
        if len(order) and variances[0] > least:
            counts_too = (variances > least) & (variances > LEAST_OF_LARGEST * variances[0])
            kept[part] = values[:, :, order[counts_too]]
    return kept


@torch.no_grad()
def channels(model: Any, tokens: Any = None, labels: Any = None) -> Channels:
    """Find a model's channels, by running the same prompts with their symbols renamed.

    Args:
        model: A planner. Or with `tokens` and `labels`, any TransformerLens model.
        tokens: Rows of token ids. Up to 40 are used, of which a quarter give `explained`.
        labels: Each symbol's token id, or the ids of its several forms. For a planner that reads
            words, the nouns to use.

    >>> found = channels(helpers.load("handbuilt"))
    >>> found.table("0>1,1>2,0>3|2:0").loc["head 1.0"].idxmax()
    np.int64(1)
    """
    subject = subjects.read_subject(model, tokens, labels)
    if (key := subject.fingerprint) and key in _kept:
        return _kept[key].copy_for(subject)
    checks = torch.arange(len(subject.prompts)) % 4 == 3
    writers = list(_writers(subject, subject.prompts[~checks]))
    found = Channels(subject, writers, subject.prompts[checks])
    if key:
        _kept[key] = found.copy_for(replace(subject, model=None))  # which lets the model be freed
        if len(_kept) > KEPT:
            del _kept[next(iter(_kept))]
    return found
