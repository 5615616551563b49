"""A question in ProsQA's words as a prompt, and what the model writes back.

Every rempus is a ... Is Tom a gerpus or impus? Proof: Tom, rempus, impus, done: Tom is a impus.
the question, as it was given                   cue    the reply
"""

import re
from copy import copy
from itertools import pairwise
from typing import NamedTuple

from helpers.inputs.formats import COLON
from helpers.models.encoders import Row
from helpers.studies.language.prosqa import BETWEEN_SENTENCES, RULE, Question, single_spaced
from helpers.studies.language.text_encoder import TextEncoder

CUE, THEN = " Proof:", ":"  # before the proof, and between its ending and the answer
ROOM = 48  # tokens for the reply, which holds a proof of 20 steps in ProsQA's nouns
EXAMPLE = "Tom is a wumpus. Every wumpus is a impus. Max is a gorpus. Is Tom a gorpus or impus?"


class _AnswerAndProof(NamedTuple):
    answer: str  # such as "Tom is a impus."; empty if it wrote none
    proof: list[str]  # such as ["Tom", "wumpus", "impus"]


class Reply(_AnswerAndProof):
    """The pair that the model wrote. It prints as wrong unless it proves the right candidate.

    >>> Reply("Tom is a impus.", ["Tom", "impus"], EXAMPLE)
    Reply(answer='Tom is a impus.', proof=['Tom', 'impus']) (wrong: no rule leads from Tom to impus)
    """

    asked: str | None = None  # the text of the question

    # `pickle` and its like rebuild a tuple from its items alone.
    def __new__(cls, answer: str, proof: list[str], asked: str | None = None) -> "Reply":
        reply = super().__new__(cls, answer, proof)
        reply.asked = asked
        return reply

    @property
    def fault(self) -> str | None:
        """What is wrong, in words. `None` if the proof and the answer are both right."""
        if self.asked is None:
            return None
        try:
            question = Question.parse(self.asked)
        except ValueError as error:
            return f"no reply to this question can pass the check. {error}"
        if not self.answer:
            return "it ends without an answer"
        faults = _proof_fault(question, self.proof), _answer_fault(question, self)
        return "; ".join(filter(None, faults)) or None

    def __repr__(self) -> str:
        return super().__repr__() + (f" (wrong: {fault})" if (fault := self.fault) else "")


def _proof_fault(question: Question, proof: list[str]) -> str | None:
    """The first bad step. A proof need not be shortest."""
    if proof[:1] != [question.person]:
        return f"the proof does not begin at {question.person}"
    for subject, noun in pairwise(proof):
        if subject == question.problem.goal:
            return f"the proof goes on past the candidate {subject}"
        if (subject, noun) not in question.rules:
            return f"no rule leads from {subject} to {noun}"
    if proof[-1] != question.problem.goal:
        return f"the proof stops at {proof[-1]}, which is no candidate"
    return None


def _answer_fault(question: Question, reply: Reply) -> str | None:
    stated = RULE.fullmatch(reply.answer)
    if not stated or not reply.answer.startswith(f"{question.person} is "):
        return f"the answer is no whole sentence about {question.person}"
    if stated[2] != question.problem.goal:
        return f"the answer is {stated[2]}, where the rules give {question.problem.goal}"
    if reply.proof[-1:] != [stated[2]]:
        return "the answer is not where the proof ends"
    return None


def prompt(encoder: TextEncoder, text: str) -> Row:
    """Only the spacing is changed. No token is marked as a rule's, since nothing parses them."""
    text = single_spaced(text) if isinstance(text, str) else ""
    if not re.search(r"\. Is [^.?]+ or [^.?]+\?\Z", text[-500:]):
        last = BETWEEN_SENTENCES.split(text[-500:])[-1]
        raise ValueError(
            f'The text ends "{last}". Give rules and then one question, as in "{EXAMPLE}"'
        )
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


def read(encoder: TextEncoder, tokens: list[int], asked: str) -> Reply:
    """The reply to the text `asked`. `encoder` is from `to_full_stop`."""
    length = next((at + 1 for at, token in enumerate(tokens) if token in encoder.stops), None)
    proof, _, answer = encoder.decode(tokens[:length]).partition(f",{encoder.format.end}{THEN}")
    return Reply(answer.strip(), [word.strip() for word in proof.split(",")], asked)
