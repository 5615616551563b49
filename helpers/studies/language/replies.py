"""A question in ProsQA's words as a prompt, and what the model writes back.

Every rempus is a ... Is Tom a gerpus or impus? Proof: Tom, rempus, impus, done: Tom is a impus.
the question, as it was given                   cue    the reply
"""

import re
from copy import copy
from typing import NamedTuple

from helpers.inputs.formats import COLON
from helpers.models.encoders import Row
from helpers.studies.language.text_encoder import TextEncoder

CUE, THEN = " Proof:", ":"  # before the proof, and between its ending and the answer
ROOM = 48  # tokens for the reply, which holds a proof of 20 steps in ProsQA's nouns
EXAMPLE = "Tom is a wumpus. Every wumpus is a impus. Max is a gorpus. Is Tom a gorpus or impus?"


class Reply(NamedTuple):
    """As the model wrote them, right or wrong."""

    answer: str  # such as "Tom is a impus."; empty if it wrote none
    proof: list[str]  # such as ["Tom", "wumpus", "impus"]


def prompt(encoder: TextEncoder, text: str) -> Row:
    """Only the spacing is changed. No token is marked as a rule's, since nothing parses them."""
    # An editor may have put a byte order mark in front.
    text = " ".join(text.lstrip("\ufeff").split()) if isinstance(text, str) else ""
    if not re.search(r"\. Is [^.?]+ or [^.?]+\?\Z", text[-500:]):
        raise ValueError(f'Give rules and then one question, as text such as "{EXAMPLE}"')
    most = encoder.context - ROOM
    too_long = len(text) > 100 * most  # to be worth splitting
    if too_long or len(tokens := encoder.prompt_tokens(text + CUE)) > most:
        raise ValueError(
            f"The question is too long: its {len(text):,} characters take more than the {most:,} "
            f"tokens that this model can read before it answers, which is about {most // 6} rules."
        )
    return Row(tokens, [-1] * len(tokens), [COLON] * len(tokens))


def to_full_stop(encoder: TextEncoder) -> TextEncoder:
    """The same encoder, for a text that goes on after its proof."""
    other = copy(encoder)
    other.stops = encoder.stops.difference(encoder.ending).union(encoder.tokens("."))
    return other


def read(encoder: TextEncoder, tokens: list[int]) -> Reply:
    """`encoder` is from `to_full_stop`."""
    length = next((at + 1 for at, token in enumerate(tokens) if token in encoder.stops), None)
    proof, _, answer = encoder.decode(tokens[:length]).partition(f",{encoder.format.end}{THEN}")
    return Reply(answer.strip(), [word.strip() for word in proof.split(",")])
