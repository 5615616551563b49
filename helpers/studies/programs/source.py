"""A fitted program as Python. Whatever cannot reach the answer is left out."""

import re
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from helpers.studies.programs.machine import FADE, NEAR, PLACES, SHARP, SPAN, Layer, Machine
from helpers.studies.programs.naming import Name
from helpers.studies.programs.prompts import Layout, Token

WIDTH = 100
OPENING = '''\
import numpy as np


def step(edges, goal, node):
    """The next node, or None at the goal. A variable has a number for each token and node."""
    tokens = {opening}[t for source, target in edges
              for t in {edge}]
    {ending}
    nodes = list(dict.fromkeys(end for edge in edges for end in edge))
    role, at = np.array([role for role, _ in tokens]), np.arange(len(tokens))
    {own} = np.array([[named == each for each in nodes] for _, named in tokens], float)
    back = at[:, None] - at  # from the token that reads to the token read
    marks = {{r: role == r for r in role}} | {{f"before_{{k}}": back == k for k in (1, 2, 3)}}
    marks |= dict(itself=back == 0, early=np.exp(-(at + 1) / {fade}), late=(at - at[-1]) / {span})

    def attend(score, reader, gain, **bias):
        """The tokens of one role read those before them, by score, role and place."""
        score = score + sum(weight * marks.get(mark, 0) for mark, weight in bias.items())
        score = np.where(back >= 0, score, -np.inf)
        share = np.exp(score - score.max(1, keepdims=True))
        return gain * (role == reader)[:, None] * share / share.sum(1, keepdims=True)

    # `mine @ theirs.T` matches: it counts the nodes that two tokens' variables share.
    # `theirs.sum(1)` counts the nodes that one holds.
'''


def _listed(tokens: Iterable[Token]) -> str:
    return "[" + ", ".join(f'("{token.role}", {token.node})' for token in tokens) + "]"


def _terms(weights: Tensor, names: Sequence[str], digits: int) -> list[str]:
    """Signed, and the largest first."""
    order = weights.abs().argsort(descending=True, stable=True)[: weights.count_nonzero()]
    return [
        f"{'-' if weights[n] < 0 else '+'} {abs(weights[n]):.{digits}f} * {names[n]}" for n in order
    ]


def _filled(opening: str, parts: Sequence[str], closing: str) -> Iterator[str]:
    """Within brackets, on as few lines as will hold the parts."""
    line = "    " + opening + re.sub(r"^\+ |(?<=^-) ", "", parts[0])
    for part in parts[1:]:
        if len(f"{line} {part}{closing}") > WIDTH:
            yield line
            line = " " * 7
        line += f" {part}"
    yield line + closing


def _sum(name: str, terms: Sequence[str]) -> Iterator[str]:
    lines = list(_filled(f"{name} = (", terms or ["0"], ")"))
    return iter(lines if len(lines) > 1 else [lines[0].replace("= (", "= ", 1)[:-1]])


def live_variables(machine: Machine) -> list[bool]:
    """Those on which the answer depends. Each depends only on earlier ones."""
    live = ((machine.step != 0) | machine.stop.any(0)).tolist()
    live[: len(machine.stop)] = [
        a or b for a, b in zip(live, machine.stop.any(1).tolist(), strict=False)
    ]
    for layer in reversed(machine.layers):
        first, copies = layer.copy.shape[1], len(layer.copy)
        scored = layer.match.any(1) | layer.match.any(2) | layer.by_size.any(2) | (layer.size != 0)
        reads = scored[layer.writers]
        needs = [
            *(row | (copy != 0) for row, copy in zip(reads, layer.copy, strict=True)),
            *(layer.gate != 0),
        ]
        for index in reversed(range(copies + len(layer.gate))):
            if live[first + index]:
                for earlier in needs[index].nonzero()[:, 0]:
                    live[earlier] = True
    return live


def _head(
    layer: Layer, head: int, names: Sequence[str], roles: Sequence[str], readers: Sequence[str]
) -> Iterator[str]:
    pairs = [f"{mine} @ {theirs}.T" for mine in names for theirs in names]
    sizes = [f"{theirs}.sum(1)" for theirs in names]
    by_size = [f'np.outer({size}, role == "{role}")' for size in sizes for role in roles]
    weights = [layer.match[head].T.flatten(), layer.size[head], layer.by_size[head].flatten()]
    yield from _sum("score", _terms(SHARP * torch.cat(weights), [*pairs, *sizes, *by_size], 1))
    reading = [n for n, role in enumerate(roles) if role in readers and layer.gain[head, n]]
    if not reading:
        yield "    look = 0 * back"
    for role in reading:
        marks = zip((*roles, *PLACES, *NEAR), SHARP * layer.bias[head, role], strict=True)
        parts = [f'score, "{roles[role]}"', f"{layer.gain[head, role]:.2f}"]
        parts += [f"{mark}={weight:.1f}" for mark, weight in marks if weight]
        opening = f"look {'=' if role == reading[0] else '+='} attend("
        yield from _filled(opening, [*(f"{part}," for part in parts[:-1]), parts[-1]], ")")


def _layer(
    machine: Machine, index: int, named: Sequence[Name], live: Sequence[bool], roles: Sequence[str]
) -> Iterator[str]:
    layer, names = machine.layers[index], [each.name for each in named]
    first = layer.copy.shape[1]
    readers = roles[-1:] if layer is machine.layers[-1] else roles
    for head in dict.fromkeys(layer.writers):
        copies = [n for n, writer in enumerate(layer.writers) if writer == head and live[first + n]]
        if copies:
            holds = "; ".join(filter(None, (named[first + n].on_edges for n in copies)))
            on_edges = f". On an edge: {holds}" if holds and readers is roles else ""
            yield f"    # Layer {index}, head {head}{on_edges}"
            yield from _head(layer, head, names[:first], roles, readers)
        for n in copies:
            yield from _filled(
                f"{names[first + n]} = look @ (",
                _terms(layer.copy[n], names, 2) or [f"0 * {names[0]}"],
                ")",
            )
    for variable, (gate, threshold) in enumerate(
        zip(layer.gate, layer.threshold, strict=True), first + len(layer.copy)
    ):
        if live[variable]:
            terms = _terms(gate, names, 2) or [f"0 * {names[0]}"]
            yield from _filled(
                f"{names[variable]} = np.maximum(0, ",
                terms + [f"- {threshold:.2f}"] * bool(threshold),
                ")",
            )


def write_source(machine: Machine, layout: Layout, named: Sequence[Name]) -> str:
    names, live, ending = (
        [each.name for each in named],
        live_variables(machine),
        _listed(layout.ending),
    )
    text = OPENING.format(
        opening=f"{_listed(layout.opening)} + " if layout.opening else "",
        edge=_listed(layout.edge),
        ending=f"tokens[-{layout.cut}:] = {ending}" if layout.cut else f"tokens += {ending}",
        own=names[0],
        fade=FADE,
        span=SPAN,
    )
    lines = []
    for form in range(1, len(machine.stop)):
        roles = [token.role for token in layout.tokens if token.form == form]
        if live[form]:
            lines.append(
                f"    {names[form]} = {names[0]} * np.isin(role, {roles})[:, None]".replace(
                    "'", '"'
                )
            )
    for index in range(len(machine.layers)):
        lines += _layer(machine, index, named, live, layout.roles)

    lines.append(
        "    # The last token's numbers give the logit of each step, and that of stopping."
    )
    lines += _sum("steps", _terms(SHARP * machine.step, names, 1) or [f"0 * {names[0]}"])
    pairs = [f"{mine}[-1] @ {other}[-1]" for mine in names[: len(machine.stop)] for other in names]
    bias = SHARP * machine.stop_bias
    constant = f"{'-' if bias < 0 else '+'} {abs(bias):.1f}"
    lines += _sum("stop", [*_terms(SHARP * machine.stop.flatten(), pairs, 1), constant])
    lines.append("    return None if stop > steps[-1].max() else nodes[steps[-1].argmax()]")
    return text + "\n".join(lines) + "\n"
