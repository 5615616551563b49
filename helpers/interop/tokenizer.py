"""A Hugging Face tokenizer for a small model's own vocabulary. It adds no token to a text."""

import re
from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers.models.encoders import NumberEncoder
from helpers.tasks.problems import Problem

EXAMPLE = Problem([(0, 1)], start=0, goal=1)


def for_graphs(encoder: NumberEncoder, context: int) -> PreTrainedTokenizerFast:
    # The unknown node 35 must not be read as 3 and 5.
    patterns = {t: re.escape(t) + (r"(?!\d)" if t[-1:].isdigit() else "") for t in encoder.vocab}
    text = encoder.format.text(EXAMPLE, EXAMPLE.path) + encoder.format.separator
    return _tokenizer(encoder.vocab, patterns, context, spaced=bool(re.search(r"\s", text)))


def for_own_task(vocab: Sequence[str], context: int) -> PreTrainedTokenizerFast:
    are_words = any(len(token) > 1 for token in vocab)
    has_spaces = any(re.search(r"\s", token) for token in vocab)
    patterns = {token: re.escape(token) for token in vocab}
    return _tokenizer(vocab, patterns, context, spaced=are_words and not has_spaces)


def _tokenizer(
    vocab: Sequence[str], patterns: dict[str, str], context: int, spaced: bool
) -> PreTrainedTokenizerFast:
    """It takes the longest token that fits, and skips spaces that are in no token."""
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocab)}))
    known = [patterns[token] for token in sorted(vocab, key=len, reverse=True) if token]
    pieces = Regex("|".join([*known, r"\w+", r"\S"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(pieces, "removed", invert=True)
    if not spaced:  # by default, decoding puts a space between tokens
        tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=context)


def check_text(tokenizer: PreTrainedTokenizerFast, text: str) -> None:
    backend = tokenizer.backend_tokenizer
    pieces = backend.pre_tokenizer.pre_tokenize_str(text)
    if not pieces:
        raise ValueError("The text is empty. Give at least one token.")
    for piece, (start, _) in pieces:
        if backend.token_to_id(piece) is None:
            raise ValueError(
                f"This model has no token for {piece!r}, at character {start + 1} of "
                f"{text[:60]!r}. Write the text in the tokens that its `vocab` lists."
            )
