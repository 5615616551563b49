"""A model, with the means to pose problems to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from copy import deepcopy
from itertools import islice
from pathlib import Path as FilePath
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from helpers import files
from helpers.arguments import Count, Flag, MaybeWhole, checked, choose
from helpers.limits import require_memory
from helpers.models import checkpoints, fast
from helpers.models.batches import CHUNK, Batch
from helpers.models.checkpoints import Info
from helpers.models.encoders import Encoder, NumberEncoder
from helpers.models.formats import Format
from helpers.models.reference import Hook, Reference, Zero, in_order
from helpers.models.transformer import Config, Logits, Transformer, checksum
from helpers.tasks import sampling
from helpers.tasks.catalogue import Task, find_task
from helpers.tasks.families import Source, find_family
from helpers.tasks.problems import Answer, Path, Problem
from helpers.tasks.prompts import parse
from helpers.tasks.sampling import Lengths, Seed

if TYPE_CHECKING:
    from transformer_lens import ActivationCache
    from transformer_lens.model_bridge import TransformerBridge

Posed = str | Problem
Reader = Reference | fast.Fast
SMALLER = "Run fewer rows at a time, as `for rows, part in batch.chunks()` does."


def has_global_hook() -> bool:
    """torch has a function for this, but 2.6 does not."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


class Planner:
    """`model` is the only truth: however it is changed, every method and measurement follows it.

    Set `fast` to False to send all work through `model`, even while a fast path would be exact.
    """

    pairs = 1000  # that the circuit finder draws by default
    is_foreign = False  # whether `model` was built by someone else, so that its hooks are checked

    def __init__(
        self,
        net: Transformer,
        info: Info | None = None,
        path: FilePath | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        self._net, size = net.eval(), (net.config.format, net.config.nodes, net.config.edges)
        encoder = encoder or NumberEncoder(*size, (info or {}).get("vocab"))
        self._begin(net.config, info, path, encoder)

    def _begin(
        self, config: Config, info: Info | None, path: FilePath | None, encoder: Encoder
    ) -> None:
        self.config, self.info, self.path, self.fast = config, info or {}, path, True
        self.encoder = encoder
        self._model: TransformerBridge | None = None
        self._as_loaded = self._digests()

    def __repr__(self) -> str:
        return repr(self.config).replace("Config", "Planner")

    @property
    def task(self) -> Task:
        return find_task(self.config.task)

    @property
    def vocab(self) -> list[str]:
        return self.encoder.vocab

    @property
    def format(self) -> Format:
        return self.encoder.format

    @property
    def largest(self) -> Encoder:
        """Its `nodes` and `edges` are the most that `solve` takes."""
        return self.encoder

    # The model, and the one switch between it and the fast paths.

    @property
    def model(self) -> "TransformerBridge":
        """The model in TransformerLens. It takes bare tokens, at any graph size."""
        if self._model is None:
            from helpers.models import bridge

            self._model = bridge.build(self._net, self.encoder)
            bridge.share_weights(self._model, self._net)
        return self._model

    @model.setter
    def model(self, model: "TransformerBridge") -> None:
        from helpers.models import bridge

        if not isinstance(model, bridge.TransformerBridge):
            raise ValueError(f"Give a TransformerBridge, not a {type(model).__name__}.")
        needed = min(self.config.positions, self.encoder.context)
        theirs = bridge.encoder_of(model) or self.encoder
        if (
            model.cfg.d_vocab != len(self.vocab)
            or model.cfg.n_ctx < needed
            or not self._writes_like(theirs)
        ):
            raise ValueError(
                "That model has other tokens or positions than this planner's prompts. Make a "
                "planner of its own, with `helpers.load(model, vocab=..., task=...)`."
            )
        if model is not self._model:
            if is_foreign := not isinstance(model, bridge.Bridge):
                bridge.check_padding(model.eval())
            self.is_foreign = is_foreign
            self.config, self._model = bridge.resized(self.config, model), model
            self._net = Transformer.outline(self.config).eval()

    def weights(self) -> dict[str, Tensor]:
        """The model's present weights, by TransformerLens's names. They are not copies."""
        return dict((self._net if self._model is None else self._model).state_dict())

    def checksum(self) -> str:
        """Of the present weights."""
        if self._model is None:
            return checksum(self._net.parameters())
        from helpers.models import bridge

        shared = bridge.share_weights(self._model, self._net)
        return checksum(self._net.parameters() if shared else bridge.tensors(self._model).values())

    @property
    def is_plain(self) -> bool:
        """Whether `model` provably computes what our own forward pass does, in fp32 on the CPU."""
        if has_global_hook():
            return False
        if self._model is not None:
            from helpers.models import bridge

            unchanged = bridge.is_as_built(self._model)
            if not (unchanged and bridge.share_weights(self._model, self._net)):
                return False
        return all(w.is_cpu and w.dtype == torch.float32 for w in self._net.parameters())

    @property
    def is_as_stored(self) -> bool:
        """Whether this is still the model that was loaded, and its file still holds it."""
        return self.is_plain and self._as_loaded is not None and self._as_loaded == self._digests()

    def _digests(self) -> tuple[str, str | None] | None:
        if not self.info or not (weights := self._weights_digest()):
            return None
        has_file = self.path is not None and self.path.is_file()
        return weights, files.sha256(self.path) if self.path and has_file else None

    def _weights_digest(self) -> str | None:
        return None if self._net.embed.weight.is_meta else self.checksum()

    def reader(self, rows: int) -> Reader:
        """What one call, on so many rows, reads the model through.

        With gradients on it is the reference, so that they reach the model's own weights.
        """
        usual_mode = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        if self.fast and usual_mode and self.is_plain:
            return fast.Fast(self._net, rows)
        return Reference(self.model)

    def untrained(self, seed: int = 0) -> "Planner":
        """Our architecture at this model's sizes, with random weights: a control."""
        return type(self)(Transformer.random(self.config, int(seed)), encoder=self.encoder)

    # Problems.

    def stream(self, family: Source, **choices: Any) -> Iterator[Problem]:
        """`sample`, without end."""
        if isinstance(family, str):
            choose("family", family, self.task.possible_families)
        family, nodes, edges = find_family(family), choices.get("nodes"), choices.get("edges")
        if nodes is None and family.name == "chains":  # as long as was asked for, if that fits
            longest = 2 * max(sampling.read_lengths(choices.get("lengths")) or [0]) + 1
            nodes = longest if self.config.nodes < longest <= self.largest.nodes else None
        if nodes is None:
            sizes = range(self.config.nodes, 1, -1)  # a maze runs out of edges first
            nodes = next((n for n in sizes if family.edge_range(n)[0] <= self.config.edges), 2)
            usual = family.edges_within(nodes, self.config.edges)
        else:  # the paper's density, if that fits
            fits = nodes <= self.encoder.nodes and family.edge_range(nodes)[0] <= self.encoder.edges
            limit = self.encoder if fits else self.largest
            if nodes > limit.nodes:
                raise ValueError(f"nodes is {nodes}, and this model's limit is {limit.nodes}.")
            usual = min(family.edge_count(nodes, None), limit.edges)
        choices |= {"nodes": nodes, "edges": usual if edges is None else edges}
        choices["labels"] = choices.get("labels") or max(nodes, self.config.nodes)
        return sampling.stream(family, **choices)

    @checked
    def sample(
        self,
        family: Source,
        n: Count,
        *,
        seed: Seed = 0,
        order: str = "shuffled",
        nodes: MaybeWhole = None,
        edges: MaybeWhole = None,
        labels: MaybeWhole = None,
        lengths: Lengths = None,
    ) -> list[Problem]:
        """`helpers.sample`, at this model's size unless another is given.

        >>> len(helpers.load("scc").sample("scc", 1)[0].edges)
        24
        """
        sampling.check_count(n, self.config.edges)
        problems = self.stream(
            family, seed=seed, order=order, nodes=nodes, edges=edges, labels=labels, lengths=lengths
        )
        return list(islice(problems, n))

    def check(self, posed: Posed) -> Problem:
        """Read a prompt, in this model's format or the paper's, and refuse what it cannot take."""
        if not isinstance(posed, str | Problem):
            raise ValueError(
                f"Expected a prompt or a Problem, got {type(posed).__name__}. "
                "Wrap a graph as helpers.Problem(graph, start, goal)."
            )
        problem = posed if isinstance(posed, Problem) else self._read(posed)
        self.encoder.check(problem)
        if fault := self.task.fault(problem):
            raise ValueError(fault)
        return problem

    def _read(self, prompt: str) -> Problem:
        problem, limit = self.format.read_prompt(prompt) or parse(prompt), self.encoder.nodes
        numbered = all(isinstance(node, int) for node in problem.children)
        for index, edge in enumerate(problem.edges if numbered else ()):
            if max(edge) >= limit >= len(problem.children):
                raise ValueError(
                    f"Edge {index + 1} names the unknown node {max(edge)}: this model's limit is "
                    f"{limit} nodes, numbered from 0. Renumber them, or pass a Problem, "
                    f"which takes any labels. {self.encoder.remedy}"
                )
        return problem

    def check_all(self, posed: Posed | Iterable[Posed]) -> list[Problem]:
        """`check` each of several. Too many are refused before any is read."""
        posed = [posed] if isinstance(posed, str | Problem) else posed
        given = posed if isinstance(posed, Sized) else [*islice(posed, sampling.MAX_PROBLEMS + 1)]
        sampling.check_count(len(given), 0)
        problems = []
        for index, one in enumerate(given):
            try:
                problems.append(self.check(one))
            except ValueError as error:
                raise ValueError(f"Problem {index}: {error}") from None
        return problems

    def encode(self, posed: Posed | Iterable[Posed], paths: Sequence[Path] | None = None) -> Batch:
        """Tokens and named positions. Each prompt is followed by its path: by default, the true.

        >>> helpers.load("trees").encode("0>3,3>5|5:0").labels()
        ['0', '>3', ',', '3', '>5', '|', '5', ':', '0', '>3', '>5']
        """
        return self._encode(self.check_all(posed), paths)

    def encode_prompts(self, posed: Posed | Iterable[Posed]) -> Batch:
        """The prompts alone, so that each row ends where the model first answers."""
        problems = self.check_all(posed)
        return self._encode(problems, [[problem.start] for problem in problems])

    def _encode(self, problems: list[Problem], paths: Sequence[Path] | None) -> Batch:
        paths = [problem.path for problem in problems] if paths is None else list(paths)
        if not problems or len(paths) != len(problems):
            raise ValueError("Give at least one problem, and one path for each or none at all.")
        for problem, path in zip(problems, paths, strict=True):
            longest = max(self.config.nodes, len(problem.children)) + 1
            fits = isinstance(path, Iterable) and 0 < len(path) <= longest
            if not fits or path[0] != problem.start or not set(path) <= problem.children.keys():
                raise ValueError(f"The path {path} must begin at the start and stay in the graph.")
        return Batch(self.encoder, problems, paths)

    def _writes_like(self, other: Encoder) -> bool:
        """A language model reads any format, and one of ours only its own."""
        same = (other.vocab, other.query_position) == (self.vocab, self.encoder.query_position)
        return same and (other.query_position is None or other.format == self.format)

    def check_batch(self, batch: Batch) -> None:
        if not isinstance(batch, Batch):
            raise ValueError(f"Give a batch from `planner.encode`, not a {type(batch).__name__}.")
        if not self._writes_like(batch.encoder):
            raise ValueError(
                "The batch was encoded for a model with other tokens or positions. Make it again "
                "with this planner: `planner.encode(batch.problems, batch.paths)`."
            )

    # Running.

    @torch.no_grad()
    def solve(self, posed: Posed | Iterable[Posed], hooks: Sequence[Hook] = ()) -> list[Answer]:
        """The model's own greedy paths, in the problems' labels. A wrong one prints as wrong.

        A path ends in `None` if the model emits a token that names no step, or fails to stop.

        >>> helpers.load("trees").solve(["0>3,3>5,0>2|5:0"])
        [[0, 3, 5]]
        """
        problems, hooks = self.check_all(posed), list(hooks)
        only_ours = all(isinstance(hook, Zero) for _, hook in hooks)
        reader = self.reader(len(problems)) if only_ours else Reference(self.model)
        paths: dict[int, Path] = {}
        for rows in self._together(problems):
            part = [problems[row] for row in rows]
            batch = Batch(self.encoder, part, [[problem.start] for problem in part])
            answers = reader.generate(batch, max(map(self.encoder.longest_answer, part)), hooks)
            paths.update(zip(rows, map(self.encoder.read, part, answers.tolist()), strict=True))
        return [Answer(paths[row], problem) for row, problem in enumerate(problems)]

    def _together(self, problems: Sequence[Problem]) -> Iterator[list[int]]:
        """The rows that are solved at once."""
        for first in range(0, len(problems), 4 * CHUNK):
            yield list(range(first, min(first + 4 * CHUNK, len(problems))))

    def check_memory(self, batch: Batch, layers: int, what: str, more: float = 0) -> None:
        """Refuse a run that holds so many layers' activations at once, and `more` bytes."""
        config, length = self.config, len(batch.index)
        per_token = 10 * config.width + 3 * config.d_mlp + 3 * config.heads * length
        size = 4 * len(batch) * length * per_token * layers + more
        device = Reference(self.model).device
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
        require_memory(size, f"{what} on {len(batch):,} rows", SMALLER, free)

    @checked
    def run(self, batch: Batch, hooks: Sequence[Hook] = (), *, grad: Flag = False) -> Logits:
        """Logits from `model`, with TransformerLens hooks. With `grad`, they carry gradients.

        >>> planner = helpers.load("trees")
        >>> planner.run(planner.encode("0>3,3>5|5:0")).shape
        torch.Size([1, 11, 35])
        """
        self.check_batch(batch)
        reference, hooks = Reference(self.model), list(hooks)
        with torch.set_grad_enabled(grad):
            if hooks or grad or _has_hooks(self.model):  # a hook may count on seeing every row
                self.check_memory(batch, self.config.layers if grad else 2, "A run")
                return reference.logits(batch, hooks)
            require_memory(4 * batch.tokens.numel() * len(self.vocab), "These logits", SMALLER)
            logits = reference.logits(batch[:1]).new_empty(*batch.tokens.shape, len(self.vocab))
            for chunk in in_order(batch):
                logits[chunk.rows] = reference.logits(chunk.batch)
            return logits

    def run_with_cache(
        self,
        batch: Batch,
        *,
        names_filter: str | Sequence[str] | Callable[[str], bool] | None = None,
        incl_bwd: bool = False,
        **options: Any,
    ) -> tuple[Logits, "ActivationCache"]:
        """Logits and a cache from `model`, which also takes TransformerLens's other options.

        >>> planner = helpers.load("trees")
        >>> _, cache = planner.run_with_cache(planner.encode("0>3,3>5|5:0"))
        >>> cache["pattern", 1].shape
        torch.Size([1, 1, 11, 11])
        """
        self.check_batch(batch)
        reference = Reference(self.model)

        def run(rows: Batch) -> tuple[Logits, "ActivationCache"]:
            inputs = reference.inputs(rows.tokens, rows.position_ids, rows.readable)
            if options.get("return_type") in ("loss", "both"):  # padding is no target
                inputs["attention_mask"] = rows.real.to(inputs["input"])
            with torch.set_grad_enabled(incl_bwd), reference.finite_scores():
                return self.model.run_with_cache(
                    inputs.pop("input"),
                    names_filter=names_filter,
                    incl_bwd=incl_bwd,
                    **inputs,
                    **options,
                )

        what = "A cache (which `names_filter` can shrink)"
        if incl_bwd or not names_filter:
            self.check_memory(batch, (3 if incl_bwd else 2) * self.config.layers, what)
        elif len(batch) > CHUNK and not _has_hooks(self.model):
            one_row = {x.data_ptr(): x.nbytes for x in run(batch[:1])[1].values()}
            self.check_memory(batch, 2, what, len(batch) * sum(one_row.values()))
        return run(batch)

    # Files and copies.

    def save(self, path: files.Location) -> None:
        """Write the model, as it is now, to a checkpoint that `helpers.load` opens.

        >>> helpers.load("trees").save("results/mine.safetensors")
        """
        target = files.checkpoint_path(path)
        files.protect_shipped(target)
        # An edited model no longer has the recipe or the curves of the run that it came from.
        self._write(target, self.info if self.is_as_stored else {})

    def _write(self, path: FilePath, notes: Info) -> None:
        checkpoints.save(path, self._plain_copy(), notes, vocab=self.vocab)

    def export(self, folder: files.Location) -> None:
        """Write a Hugging Face GPT-2 and its tokenizer, with the same logits on full-size prompts.

        >>> helpers.load("trees").export("results/trees-gpt2")
        """
        from helpers.models.exporting import write_gpt2

        write_gpt2(self._plain_copy(), self.encoder, files.expand(folder))

    @torch.no_grad()
    def _plain_copy(self) -> Transformer:
        """The weights in fp32, checked to be all that there is to the model."""
        present = self.weights()
        weights = {name: w.float().cpu().clone() for name, w in present.items()}
        checkpoints.check_finite(weights)
        try:
            copy = Planner(Transformer.holding(self.config, weights), encoder=self.encoder)
        except ValueError as error:
            raise ValueError(f"This model is not of our architecture: {error}.") from None
        if not self.is_plain:
            batch = self.encode(self.sample(self.task.main_family, 16))
            ours, theirs = self.run(batch).float().cpu(), copy.run(batch)
            rounding = 0.1 if present["embed.weight"].element_size() < 4 else 1e-3
            if _has_hooks(self.model) or (ours - theirs).norm() > rounding * theirs.norm():
                raise ValueError(
                    "The model has hooks or changed parts, and a file holds only weights. Remove "
                    "them (`planner.model.reset_hooks()`), or make the change in the weights."
                )
        return copy._net

    def __getstate__(self) -> dict[str, object]:
        """Our own architecture is stored as its weights, and `model` is built again from them."""
        if self.is_foreign:
            from helpers.models import bridge

            return vars(self) | {"_model": bridge.Pickled(self.model)}
        return vars(self) | {"_net": self._plain_copy(), "_model": None}

    def __copy__(self) -> "Planner":
        _ = self.model  # built first, or each would build a model of its own
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, object]) -> "Planner":
        copy = object.__new__(type(self))
        vars(copy).update(deepcopy(vars(self), memo))
        return copy


def _has_hooks(model: "TransformerBridge") -> bool:
    from helpers.models import bridge

    return bridge.has_hooks(model)
