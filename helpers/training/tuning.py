"""Teaching a pretrained language model the task in English, through a LoRA adapter.

As for the small models, a row is one graph and several queries that never see each other, and the
only loss is next-token. It is taken on the proofs alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from helpers import files
from helpers.models import checkpoints, pretrained
from helpers.models.batches import GOAL, Ids
from helpers.models.checkpoints import Info
from helpers.models.english import English
from helpers.models.transformer import as_bias
from helpers.tasks import curriculum, queries, words
from helpers.tasks.curriculum import Draw, Reach
from helpers.tasks.problems import Problem
from helpers.tasks.sampling import arrange
from helpers.training import monitor, packing
from helpers.training.acceleration import place_name
from helpers.training.packing import EDGES, PADDING
from helpers.training.recipes import Recipe, Stage

GROUP = 384  # about so many tokens of like graphs are run together
MADE_UP = 200  # words that join the trained nouns in each step of the review


class Proofs(NamedTuple):
    """Rows of text, and the tokens in them that are to be predicted."""

    tokens: Ids
    position_ids: Ids
    segments: Ids
    places: Int[Tensor, "target 2"]  # the row and the column at which each is predicted
    answers: Int[Tensor, " target"]
    weights: Float[Tensor, " target"]
    queries: int


class Written(NamedTuple):
    """One query: the rules before it, its own tokens, and their targets."""

    rules: list[int]
    tokens: list[int]
    targets: list[tuple[int, int, float]]  # an index into `tokens`, the next token, and a weight


def write_query(encoder: English, problem: Problem, whole: bool, plain_weight: float) -> Written:
    """The whole proof, or only as far as the noun of its first step."""
    prompt = encoder.write(problem, [problem.start])
    answer: list[int] = []
    weights: list[float] = []
    for node, step in zip(problem.path, problem.path[1:] if whole else problem.path[1:2]):  # noqa: B905
        tokens = encoder.step_tokens(step) + prompt.tokens[-1:] * whole  # a noun, and a comma
        answer += tokens
        weights += [1 if len(problem.children[node]) > 1 else plain_weight]
        weights += [plain_weight] * (len(tokens) - 1)
    if whole:
        answer, weights = answer + encoder.ending, weights + [plain_weight] * len(encoder.ending)
    first = prompt.parts.index(GOAL)
    query = prompt.tokens[first:]
    columns = range(len(query) - 1, len(query) - 1 + len(answer))
    targets = list(zip(columns, answer, weights, strict=True))
    return Written(prompt.tokens[:first], query + answer[:-1], targets)


def stack(rows: Sequence[Sequence[Written]], length: int) -> Proofs:
    """Each row's rules, and as many of its queries as fit. Positions restart at each query."""
    tokens, positions = torch.zeros(2, len(rows), length, dtype=torch.long)
    segments, targets, count = torch.full_like(tokens, PADDING), [], 0
    for row, written in enumerate(rows):
        end = listed = len(written[0].rules)
        tokens[row, :end], segments[row, :end] = torch.tensor(written[0].rules), EDGES
        positions[row, :end] = torch.arange(end)
        for query in written:
            own = slice(end, end + len(query.tokens))
            if own.stop <= length:
                count += 1
                tokens[row, own], segments[row, own] = torch.tensor(query.tokens), count
                positions[row, own] = listed + torch.arange(len(query.tokens))
                targets += [((row, end + column), *rest) for column, *rest in query.targets]
                end = own.stop
    places, answers, weights = map(torch.tensor, zip(*targets, strict=True))
    return Proofs(tokens, positions, segments, places, answers, weights.float(), count)


def _length(written: Sequence[Written]) -> int:
    return len(written[0].rules) + sum(len(query.tokens) for query in written)


def pack(encoder: English, recipe: Recipe, step: int, reach: Reach) -> list[Proofs]:
    """The batch of one step, as groups of like graphs in one wording."""
    rng, groups = Random(f"train {recipe.seed} {step}"), []
    nouns = words.nouns("trained")
    if step >= recipe.main_steps:  # a word that it cannot know must be copied token by token
        nouns = nouns + words.made_up(rng, MADE_UP)
    for lesson in packing.lessons(rng, recipe, recipe.stage(step).batch):
        draw = packing.lesson_graphs(rng, recipe, reach, lesson)
        worded = encoder.worded(rng.choice(words.WORDINGS))
        rows: list[list[Written]] = []
        while sum(map(_length, rows)) < GROUP - sum(map(_length, rows[-1:])) // 2:
            edges, start, goal = words.in_words(rng, draw(rng), nouns)
            edges = arrange(rng, edges, packing.pick(rng, recipe.orders), start)
            asked = list(queries.hard_forks(rng, (edges, start, goal)))[: len(edges)]
            problems = [(Problem.unchecked(edges, q.start, q.goal), q.whole) for q in asked]
            rows.append([write_query(worded, *one, recipe.plain_weight) for one in problems])
        # The longer rows lose their easiest queries, so that little is padding.
        length = max(sum(map(_length, rows)) // len(rows), *(_length(row[:1]) for row in rows))
        groups.append(stack(rows, length + -length % 4))
    return groups


class Tuning:
    """What the training loop needs of a language model: see `loop.Learner`."""

    def __init__(
        self, recipe: Recipe, state: Path | None, device: torch.device, bf16: bool
    ) -> None:
        assert recipe.init
        self.recipe, self.device, self.bf16 = recipe, device, bf16
        weights, settings, base = None, None, recipe.init
        if checkpoints.is_adapter(source := state or files.checkpoint_path(recipe.init)):
            weights, info, _ = checkpoints.read_stored(source)
            settings = info["config"]["lora"]
            base = settings["base_model_name_or_path"]
        elif files.expand(base).is_dir():  # so that the adapter opens from any other folder
            base = str(files.expand(base).resolve())
        model, self.encoder = pretrained.fetch(base)
        settings = settings or pretrained.new_settings(base, model)
        self.config = {"task": recipe.task, "nodes": recipe.nodes, "edges": recipe.edges}
        self.config["lora"] = settings
        self.tuned = pretrained.adapted(model, settings, weights, recipe.seed).to(device)
        self.matrices = [weight for weight in self.tuned.parameters() if weight.requires_grad]
        self.rest: list[Tensor] = []
        for weight in self.tuned.parameters():
            if bf16 and weight.ndim == 2 and not weight.requires_grad:
                weight.data = weight.data.bfloat16()  # or each would be cast again at each step

    def __str__(self) -> str:
        return f"LoRA {'bf16' if self.bf16 else 'fp32'} on {place_name(self.device)}"

    def batches(self, steps: range, reach: Callable[[], Reach]) -> Iterator[list[Proofs]]:
        return (pack(self.encoder, self.recipe, step, reach()) for step in steps)

    def begin(self, stage: Stage, example: Sequence[Proofs]) -> None:
        """Every stage is run alike."""

    def logits(self, proofs: Proofs) -> Float[Tensor, "target vocab"]:
        """Only where there is a target: elsewhere they would cost half as much as the model."""
        model = self.tuned.get_base_model()
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            stream = model.base_model(
                proofs.tokens.to(self.device),
                position_ids=proofs.position_ids.to(self.device),
                attention_mask=as_bias(packing.visible(proofs.segments.to(self.device))),
                use_cache=False,
            ).last_hidden_state
            return model.get_output_embeddings()(stream[proofs.places.unbind(1)]).float()

    def backprop(self, groups: Sequence[Proofs]) -> Float[Tensor, ""]:
        self.tuned.zero_grad()
        total_weight, total = sum(group.weights.sum() for group in groups), torch.zeros(())
        for group in groups:
            losses = F.cross_entropy(
                self.logits(group), group.answers.to(self.device), reduction="none"
            )
            loss = losses.cpu() @ group.weights / total_weight
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.matrices, 1.0, foreach=True)
        return total

    @torch.no_grad()
    def measure(self, stage: Stage, reach: Reach) -> monitor.Entry:
        """Teacher-forced proofs between two chains of the present reach, in unseen nouns."""
        n = 8 if self.recipe.preset == "smoke" else 64
        draw: Draw = curriculum.exam("arms", reach["arms"])
        rng, rows = Random(f"monitor {monitor.SEED}"), []
        for _ in range(n):
            edges, start, goal = words.in_words(rng, draw(rng), words.nouns("unseen"))
            problem = Problem.unchecked(arrange(rng, edges, "shuffled", start), start, goal)
            rows.append([write_query(self.encoder, problem, True, 0)])
        proofs = stack(rows, max(map(_length, rows)))
        right = self.logits(proofs).argmax(-1).cpu() == proofs.answers
        failed = len(proofs.places[~right, 0].unique())
        first_steps = int(right[proofs.weights > 0].sum())
        entry = {"n": n, "accuracy": {"chains": round(1 - failed / n, 4)}}
        entry |= {"forks": {str(reach["arms"]): [first_steps, n]}}
        return entry | monitor.promote(self.recipe, reach, {"arms": first_steps}, n)

    def save(self, path: Path, notes: Info, optimiser: Mapping[str, Tensor] | None) -> None:
        weights = pretrained.adapter_weights(self.tuned)
        pretrained.write_adapter(path, self.config, weights, notes, optimiser)
