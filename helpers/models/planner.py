"""A model, with the means to pose problems to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path as FilePath
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from helpers import files
from helpers.inputs import posed as reading
from helpers.inputs.arguments import Count, Flag, MaybeWhole, checked
from helpers.inputs.formats import Format
from helpers.inputs.generators import Source
from helpers.inputs.graphs import Limit
from helpers.inputs.limits import require_memory
from helpers.inputs.posed import SMALLER, Posed
from helpers.inputs.samples import Lengths, Seed, check_count
from helpers.interop.model import Model
from helpers.interop.reference import Hook, Reference, Zero, in_order
from helpers.models.batches import CHUNK, Batch
from helpers.models.encoders import Encoder, NumberEncoder
from helpers.models.transformer import Config, Logits, Transformer
from helpers.storage.checkpoints import Info
from helpers.tasks import sampling
from helpers.tasks.catalogue import Task, find_task
from helpers.tasks.problems import Answer, Path, Problem

if TYPE_CHECKING:
    from transformer_lens import ActivationCache

    from helpers.analysis.sites import Edit


class Planner(Model):
    """A model and its encoder, which writes problems as that model's tokens."""

    encoder: Encoder
    pairs = 1000  # in a population, where no number is given
    prompt_advice = ""  # for a prompt that cannot be read

    def __init__(
        self,
        net: Transformer | Config,
        info: Info | None = None,
        path: FilePath | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__(net, info, path)
        size = self.config.format, self.config.nodes, self.config.edges
        self.encoder = encoder or NumberEncoder(*size, self.info.get("vocab"))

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
    def largest(self) -> Limit:
        """The most `nodes` and `edges` that `solve` takes."""
        return self.encoder.limit

    def untrained(self, seed: int = 0) -> "Planner":
        """Our architecture at this model's sizes, with random weights: a control."""
        return type(self)(Transformer.random(self.config, int(seed)), encoder=self.encoder)

    # Problems.

    def stream(self, family: Source, **choices: Any) -> Iterator[Problem]:
        """`sample`, without end."""
        return sampling.stream(family, **reading.sized(self, family, choices))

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
        check_count(n, self.config.edges)
        problems = self.stream(
            family, seed=seed, order=order, nodes=nodes, edges=edges, labels=labels, lengths=lengths
        )
        return list(islice(problems, n))

    def check(self, posed: Posed) -> Problem:
        """Read a prompt, in this model's format or the paper's, and refuse what it cannot take."""
        return reading.read_problem(self, posed)

    def check_all(self, posed: Posed | Iterable[Posed]) -> list[Problem]:
        return reading.read_problems(self, posed)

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
        reading.check_paths(self, problems, paths)
        return Batch(self.encoder, problems, paths)

    def check_batch(self, batch: Batch) -> None:
        reading.check_batch(self, batch)

    # Running.

    @torch.no_grad()
    def solve(
        self,
        posed: Posed | Iterable[Posed],
        hooks: Sequence[Hook] = (),
        *,
        edits: "Edit | Iterable[Edit]" = (),
    ) -> list[Answer]:
        """The model's own greedy paths, in the problems' labels. A wrong one prints as wrong.

        A path ends in `None` if the model emits a token that names no step, or fails to stop.

        Args:
            edits: Made at every step. In a mask or value from `encode_prompts`, each new token
                counts as the prompt's last. One from `encode` must treat all steps alike. Under
                the edits of `channels(planner).aim`, answers are judged against the new goals.

        >>> helpers.load("trees").solve(["0>3,3>5,0>2|5:0"])
        [[0, 3, 5]]
        """
        from helpers.inputs.step_edits import StepEdits

        problems, hooks = self.check_all(posed), list(hooks)
        edited = StepEdits(self, problems, hooks, edits)
        only_ours = all(isinstance(hook, Zero) for _, hook in hooks)
        reader = self.reader(len(problems)) if only_ours else Reference(self.model)
        paths: dict[int, Path] = {}
        for rows, batch, step_hooks in edited.batches(self._together(problems)):
            most = max(map(self.encoder.longest_answer, batch.problems))
            answers = reader.generate(batch, most, step_hooks).tolist()
            paths.update(zip(rows, map(self.encoder.read, batch.problems, answers), strict=True))
        return [edited.judged(row, paths[row]) for row in range(len(problems))]

    def _together(self, problems: Sequence[Problem]) -> Iterator[list[int]]:
        """The rows that are solved at once."""
        for first in range(0, len(problems), 4 * CHUNK):
            yield list(range(first, min(first + 4 * CHUNK, len(problems))))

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
            if hooks or grad or self.has_hooks:  # a hook may count on seeing every row
                reading.check_memory(self, batch, self.config.layers if grad else 2, "A run")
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
            reading.check_memory(self, batch, (3 if incl_bwd else 2) * self.config.layers, what)
        elif len(batch) > CHUNK and not self.has_hooks:
            one_row = {x.data_ptr(): x.nbytes for x in run(batch[:1])[1].values()}
            reading.check_memory(self, batch, 2, what, len(batch) * sum(one_row.values()))
        return run(batch)

    def export(self, folder: files.Location) -> None:
        """Write a Hugging Face GPT-2 and its tokenizer, with the same logits on full-size prompts.

        >>> helpers.load("trees").export("results/trees-gpt2")
        """
        from helpers.interop.exporting import write_gpt2

        write_gpt2(self._plain_copy(), self.encoder, files.expand(folder))

    def _example(self) -> dict[str, Tensor]:
        batch = self.encode(self.sample(self.task.main_family, 16))
        return {
            "tokens": batch.tokens,
            "position_ids": batch.position_ids,
            "readable": batch.readable,
        }
