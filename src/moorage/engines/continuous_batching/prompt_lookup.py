"""Prompt lookup decoding: draft the tokens that followed the same n-gram earlier on.

Summaries, extractions and edits copy from their prompt. A memory-bound step verifies a few draft
tokens at almost no cost, and accepts only those that the model would have chosen anyway.
"""

from moorage.engines.continuous_batching.scheduler import Chunk

# How many tokens to draft, indexed by the length of the n-gram that matched.
_DRAFT_LENGTHS = (0, 0, 2, 3, 5)


def prompt_lookup(chunk: Chunk, limit: int) -> tuple[int, ...]:
    tokens = chunk.sequence.tokens
    last, longest = len(tokens) - 1, len(_DRAFT_LENGTHS) - 1
    best = matched = 0
    at = tokens.index(tokens[last])
    while at < last:
        length = 1
        while length < longest and length <= at and tokens[at - length] == tokens[last - length]:
            length += 1
        if length >= matched:
            best, matched = at, length
        at = tokens.index(tokens[last], at + 1)
    return tuple(tokens[best + 1 : best + 1 + min(limit, _DRAFT_LENGTHS[matched])])
