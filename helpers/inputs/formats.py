"""How a problem is written: a template for an edge, one for the query, and one for a step."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from string import Formatter
from typing import NamedTuple

from helpers.inputs import prompts
from helpers.tasks.problems import Node, Path, Problem

EDGE_PARTS = ("source", "target", "separator")
PARTS = (*EDGE_PARTS, "goal", "colon", "start", "step")  # `colon` is the query's own text
SOURCE, TARGET, SEPARATOR, GOAL, COLON, START, STEP = range(len(PARTS))
NONE = -1  # the edge of a token outside the list, and the part of padding
SLOT = "\0"  # stands in a template's text where a node will go
Split = Callable[[str], list[str]]  # cuts such a text into pieces, with at most one slot each

# Regular expressions.
NUMBER = r"(?<!\d)\d{1,9}(?!\d)"
LETTER = r"[^\W\d_]"
WORD = r"[^\W_]+"

# Each format is tried on this. It is a cycle, so it is still a problem if it is read backwards.
TRIAL = Problem([(1, 2), (2, 3), (3, 4), (4, 1)], start=1, goal=4)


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
        self._check_one_reading()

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

    def _check_one_reading(self) -> None:
        """Refuse templates whose text would not be what they say, or could mean two problems."""
        for template in (self.edge, self.query, self.step):
            for _, name, spec, conversion in Formatter().parse(template):
                if spec or conversion or re.search(r"[.\[]", name or ""):
                    raise ValueError(
                        f"The template {template!r} formats a label, but labels are written as "
                        "they are. Leave only a name between the braces."
                    )
        if re.search(rf"[\d{SLOT}]{SLOT}|{SLOT}\d", self.preamble[-1:] + self._outline()):
            raise ValueError(
                f"The format is ambiguous: in {self._example(TRIAL.path)!r}, a node runs into the "
                'next node or a digit. Put a space or a mark between them, as in step=" {node}".'
            )
        for length in range(1, len(TRIAL.path) + 1):
            text = self._example(TRIAL.path[:length])
            labels = self._labels(text, NUMBER)
            if labels != [str(node) for node in nodes_in_order(TRIAL, [TRIAL.start])]:
                raise ValueError(
                    f"The format is ambiguous: in {text!r}, the edges cannot be told from the "
                    'query and the steps. Give the query a mark of its own, such as "|".'
                )

    def _example(self, path: Path) -> str:
        return self.text(TRIAL, path).removeprefix(self.preamble)

    def _outline(self) -> str:
        """A text without its nodes, in which each template meets each that can follow it."""
        edge, query, step = map(blank, (self.edge, self.query, self.step))
        prompt = edge + self.separator + edge + query
        return f"{prompt}{step}{step}{self.end}\n{prompt}{self.end}"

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
        """The problem that a prompt in this format poses. A path after it is ignored.

        With `None`, the text is in another format, and may safely be read as the paper's.

        >>> ENGLISH.read_prompt("Every cat is an old pet. Goal: old pet. Proof: cat,").edges
        (('cat', 'old pet'),)
        """
        if len(text) > prompts.MAX_CHARACTERS:
            return None
        preamble = re.match(_pattern(self.preamble), text)
        readings = [text[preamble.end() :], text] if self.preamble and preamble else [text]
        for rest in readings:
            labels = self._labels(rest, NUMBER) or self._labels(rest, _words(self))
            if labels and all(map(prompts.is_label, labels)) and not prompts.slip(labels):
                start, goal, *ends = (prompts.read_label(label, {}) for label in labels)
                return Problem(zip(ends[::2], ends[1::2], strict=True), start, goal)
        if self._clashes_with_the_papers():
            raise ValueError(f"Malformed prompt. {self.advice()}")
        return None

    def advice(self) -> str:
        example = self.text(Problem([(0, 3), (3, 5)], start=0, goal=5)).removeprefix(self.preamble)
        return (
            f"This model's own prompts are written as in {example!r}, "
            'with "quotes" round a label that holds marks or spaces.'
        )

    def _labels(self, text: str, label: str) -> list[str] | None:
        """As `nodes_in_order` lists them, if the text is a prompt whose labels match `label`."""
        edge, query, step = (_pattern(blank(t), label) for t in (self.edge, self.query, self.step))
        separator, end = _pattern(self.separator), _pattern(self.end)
        whole = (
            rf"(?P<list>{edge}(?:{separator}{edge})*)(?:{separator})?"
            rf"(?P<query>{query})(?:{step})*(?:{end})?\s*"
        )
        if not (found := re.fullmatch(whole, text)):
            return None
        # Each part is matched again in the whole text, since what follows it shows where it ends.
        asked = _by_name(self.query, re.compile(query).findall(text, found.start("query"))[0])
        if len(set(asked)) > 2:  # the start comes twice, and differs
            return None
        labels = [dict(asked)["start"], dict(asked)["goal"]]
        for listed in re.finditer(rf"(?:^|{separator}){edge}", text):
            if listed.end() <= found.end("list"):
                named = dict(_by_name(self.edge, listed.groups()))
                labels += [named["source"], named["target"]]
        return labels

    def _clashes_with_the_papers(self) -> bool:
        """Whether the paper's syntax would take this format's text for another problem."""
        if "".join(self.query.split()) == "|{start}:{goal}":
            return True
        try:
            theirs = prompts.parse(self._example([TRIAL.start]))
        except ValueError:
            return False
        return re.findall(r"\d", str(theirs)) != re.findall(r"\d", str(TRIAL))


class StoredFormat(Format):
    """A checkpoint's format whose text is ambiguous. Its model reads tokens, which are not."""

    def _check_one_reading(self) -> None:
        pass


def stored_format(fields: Mapping[str, str]) -> Format:
    """A checkpoint's format, even one that is refused for a new model."""
    try:
        return Format(**fields)
    except ValueError:
        return StoredFormat(**fields)


def _by_name(template: str, labels: Sequence[str]) -> list[tuple[str, str]]:
    return list(zip(slots(template), labels, strict=True))


@lru_cache
def _pattern(text: str, label: str = "") -> str:
    """A regular expression for a stretch of a prompt, however it is spaced. It captures labels."""
    pattern = ""
    for found in re.finditer(rf"{WORD}|\S", text):
        piece, following = found[0], text[found.end() : found.end() + 1]
        if piece == SLOT:
            piece = f"((?>{label}))"
        elif piece.isalpha() and following.isspace():  # a whole word
            piece += ("n?" if piece in ("a", "A") else "") + f"(?!{LETTER})"
        else:
            piece = re.escape(piece)
        pattern += rf"\s*+{piece}"
    return f"(?>{pattern})"  # never tried again another way, which could take exponential time


@lru_cache
def _words(format: Format) -> str:
    """A regular expression for a label in words. It ends where the format's own text begins."""
    outline = format._outline()
    if re.search(f"{SLOT}{WORD}{SLOT}", outline):  # only letters part two labels
        return f"{prompts.QUOTED}|{NUMBER}"
    templates = "\n".join(map(blank, (format.edge, format.query, format.step)))
    marks = re.findall(rf"(?:[^\w\s{SLOT}]|_)+", f"{templates}\n{format.separator}\n{format.end}")
    suffixes = re.findall(f"{SLOT}({WORD}[^{SLOT}\\n]*\\n?)", outline)  # as in "{source}s are "
    word = "(?:" + "".join(f"(?!{_pattern(stop)})" for stop in marks + suffixes) + r"\S)+"
    if re.search(f"{SLOT} +{SLOT}", outline):  # only a space parts two labels
        return f"{prompts.QUOTED}|{word}"
    next_words = re.findall(rf"{SLOT}\s+({WORD})", outline)
    more = " ++" + "".join(rf"(?!{each}\b)" for each in next_words) + word
    return f"{prompts.QUOTED}|{word}(?:{more})*"


EDGE_LIST = Format()
ENGLISH = Format(
    " Every {source} is a {target}.", " Goal: {goal}. Proof: {start},", " {node},", end=" done"
)
