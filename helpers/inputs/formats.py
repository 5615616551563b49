"""How a problem is written: a template for an edge, one for the query, and one for a step."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from string import Formatter
from typing import NamedTuple

from helpers.inputs.graphs import MAX_EDGES
from helpers.tasks.problems import Node, Path, Problem

EDGE_PARTS = ("source", "target", "separator")
PARTS = (*EDGE_PARTS, "goal", "colon", "start", "step")  # `colon` is the query's own text
SOURCE, TARGET, SEPARATOR, GOAL, COLON, START, STEP = range(len(PARTS))
NONE = -1  # the edge of a token outside the list, and the part of padding
SLOT = "\0"  # stands in a template's text where a node will go
Split = Callable[[str], list[str]]  # cuts such a text into pieces, with at most one slot each


class Piece(NamedTuple):
    """A stretch of a prompt that belongs to one edge and one part."""

    text: str
    edge: int = NONE
    part: int = SEPARATOR
    node: int = NONE  # what fills its slot, as an index into `nodes_in_order`


def nodes_in_order(problem: Problem, path: Path) -> list[Node]:
    return [problem.start, problem.goal, *(n for edge in problem.edges for n in edge), *path[1:]]


def slots(template: str) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(template) if name is not None]


def blank(template: str) -> str:
    """The template's text, with `SLOT` for each node."""
    return "".join(
        text + SLOT * (name is not None) for text, name, *_ in Formatter().parse(template)
    )


def around_slots(text: str) -> list[str]:
    """A word keeps the space before it, as it does in a tokenizer."""
    return [piece for piece in re.split(f"( ?{SLOT})", text) if piece]


def _loosely(text: str, slot: str = "") -> str:
    """A regular expression for a text, however it is spaced."""
    return "".join(rf"\s*{slot if c == SLOT else re.escape(c)}" for c in text if not c.isspace())


@dataclass(frozen=True)
class Format:
    """How problems and their paths are written for a model. The defaults are the paper's.

    Args:
        edge: With `{source}` and `{target}`.
        query: With `{goal}` and `{start}`, in either order. The start may come twice.
        step: With `{node}`.
        separator: Between edges. By default a comma, if edges would otherwise run together.
        end: After the last step. By default, what follows an edge.
        preamble: Plain text before everything else.

    >>> mine = Format("{source}-{target};", "#{start}>{goal}=", " {node}")
    >>> mine.text(Problem([(0, 3), (3, 5)], start=0, goal=5), [0, 3, 5])
    '0-3;3-5;#0>5= 3 5'
    """

    edge: str = "{source}>{target}"
    query: str = "|{goal}:{start}"
    step: str = ">{node}"
    _: KW_ONLY
    separator: str = None  # type: ignore[assignment]  # these two are text once it is made
    end: str = None  # type: ignore[assignment]
    preamble: str = ""

    def __post_init__(self) -> None:
        for name, text in vars(self).items():
            optional = text is None and name in ("separator", "end")
            if not optional and (not isinstance(text, str) or SLOT in text):
                raise ValueError(f"{name} is {text!r}. Give plain text.")
        self._check("edge", lambda found: found == ["source", "target"], "{source} and {target}")
        queries = ["goal", "start"], ["goal", "start", "start"]
        self._check("query", queries.__contains__, "{goal} and {start}")
        self._check("step", lambda found: len(found) == 1, "{node}")

        opening, _, closing = blank(self.edge).split(SLOT)
        if self.separator is None:
            vars(self)["separator"] = "" if opening or closing else ","
        if self.end is None:
            usual = (text.strip() for text in (self.separator, closing, ".", ";"))
            vars(self)["end"] = next((text for text in usual if text not in blank(self.step)), "")
        if (self.end.strip() or self.end) in blank(self.step):
            raise ValueError(
                f"end is {self.end!r}, so a path's end could not be told from a step, which is "
                f"{self.step!r}. Give an `end` that no step holds."
            )

    def _check(self, name: str, fits: Callable[[list[str]], bool], wanted: str) -> None:
        template = getattr(self, name)
        try:
            sound = fits(sorted(slots(template)))
        except ValueError:  # a lone brace
            sound = False
        if not sound:
            raise ValueError(
                f"The {name} template {template!r} must name {wanted} once, as in "
                f"{getattr(Format, name)!r}, and nothing else. Write a brace itself twice."
            )

    def pieces(self, edges: int, steps: int, goes_on: bool, split: Split) -> list[Piece]:
        """The outline of a prompt with so many edges, and of the first steps of its answer.

        What comes before a step's node, such as an arrow, goes with the piece before it. So a row
        that `goes_on` ends at the very token where the model chooses its next node.
        """

        def named(template: str) -> list[tuple[str, str]]:
            names = iter(slots(template))
            return [(text, next(names) if SLOT in text else "") for text in split(blank(template))]

        pieces, edge = [Piece(text) for text in split(self.preamble)], named(self.edge)
        for index in range(edges):
            ends = {"source": (SOURCE, 2 + 2 * index), "target": (TARGET, 3 + 2 * index)}
            pieces += [Piece(text, index, *ends.get(name, (SEPARATOR,))) for text, name in edge]
            pieces += [Piece(text, index) for text in split(self.separator) if index < edges - 1]

        # Punctuation that opens the query stands where the last edge's separator would.
        opening, *_, closing = blank(self.query).split(SLOT)
        stands_in = self.separator and re.fullmatch(r"\s*[^\w\s]+\s*", opening)
        owner, part = edges - 1 if stands_in else NONE, SEPARATOR
        # A start that is closed as a step is, as by a comma in English, includes its closing.
        like_a_step = closing == blank(self.step).split(SLOT)[1]
        to_come = len(slots(self.query))
        for text, name in named(self.query):
            if name:
                pieces.append(Piece(text, NONE, PARTS.index(name), node=int(name == "goal")))
                to_come -= 1
                owner, part = (
                    NONE,
                    START if name == "start" and like_a_step and not to_come else COLON,
                )
            else:
                pieces.append(Piece(text, owner, part))

        (lead, rest), part = self.lead_and_rest(split), COLON
        for node in range(2 + 2 * edges, 2 + 2 * edges + steps):
            pieces += [Piece(text, NONE, part) for text in lead]
            pieces += [Piece(text, NONE, STEP, node if SLOT in text else NONE) for text in rest]
            part = STEP
        return pieces + [Piece(text, NONE, part) for text in lead if goes_on]

    def lead_and_rest(self, split: Split) -> tuple[list[str], list[str]]:
        """A step's pieces before its node, and those from its node on."""
        step = split(blank(self.step))
        at = next(index for index, text in enumerate(step) if SLOT in text)
        return step[:at], step[at:]

    def filled(self, problem: Problem, path: Path, goes_on: bool = False) -> list[Piece]:
        """The pieces in the problem's own labels. An "a" becomes "an" before a vowel."""
        nodes, filled = nodes_in_order(problem, path), list[Piece]()
        for piece in self.pieces(len(problem.edges), len(path) - 1, goes_on, around_slots):
            word = "" if piece.node == NONE else str(nodes[piece.node]).strip()
            follows_text = filled and filled[-1].node == NONE and piece.text == f" {SLOT}"
            before = filled[-1].text if follows_text else ""
            if re.match("(?i)[aeiou]", word) and re.search(r"(?i)(^| )a\Z", before):
                filled[-1] = filled[-1]._replace(text=before + "n")
            filled.append(piece._replace(text=piece.text.replace(SLOT, word)))
        return filled

    def text(self, problem: Problem, path: Path | None = None) -> str:
        """The prompt, and then the steps of `path`."""
        return "".join(piece.text for piece in self.filled(problem, path or [problem.start]))

    def with_examples(self, problems: Iterable[Problem]) -> "Format":
        """With these problems worked out at the end of the preamble, a line each."""
        bare = replace(self, preamble="")
        lines = [f"{bare.text(problem, problem.path)}{self.end}\n" for problem in problems]
        return replace(self, preamble=self.preamble + "".join(lines))

    def read_steps(self, text: str) -> tuple[list[str], bool]:
        """The labels in a run of steps, and whether the text holds nothing else."""
        before, after = map(_loosely, blank(self.step).split(SLOT))
        label_ends = after or (rf"(?={before}|\s*$)" if before else r"(?!\S)")
        step, labels, at = re.compile(rf"{before}\s*(\S.*?){label_ends}"), [], 0
        while found := step.match(text, at):
            labels.append(found[1])
            at = found.end()
        return labels, not text[at:].strip()

    def read_prompt(self, text: str) -> Problem | None:
        """A prompt with numbered nodes, if it is in this format. A path after it is ignored."""
        number = r"(?<!\d)(\d{1,9})(?!\d)"
        edge, query, step = (_loosely(blank(t), number) for t in (self.edge, self.query, self.step))
        preamble, separator, end = map(_loosely, (self.preamble, self.separator, self.end))
        whole = (
            rf"(?:{preamble})?(?P<list>(?:{edge}{separator})*{edge})(?:{separator})?"
            rf"(?P<query>{query})(?:{step})*(?:{end})?\s*"
        )
        if len(text) > 100 * MAX_EDGES:
            return None
        if found := re.fullmatch(whole, text):
            edges = [_by_name(self.edge, ends) for ends in re.findall(edge, found["list"])]
            asked = _by_name(self.query, re.findall(query, found["query"])[0])
            return Problem([(e["source"], e["target"]) for e in edges], **asked)
        # Left to the paper's syntax, a query with the start first would be read back to front.
        if "".join(self.query.split()) == "|{start}:{goal}":
            example = self.text(Problem([(0, 3), (3, 5)], start=0, goal=5))
            raise ValueError(f"Malformed prompt. This model's are written as in {example!r}.")
        return None


def _by_name(template: str, numbers: Sequence[str]) -> dict[str, int]:
    return dict(zip(slots(template), map(int, numbers), strict=True))


EDGE_LIST = Format()
ENGLISH = Format(
    " Every {source} is a {target}.", " Goal: {goal}. Proof: {start},", " {node},", end=" done"
)
