"""Both caches give plain causal attention, whatever shares a step and whatever lay in memory."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.engines.continuous_batching.prompt_lookup import prompt_lookup
from moorage.engines.continuous_batching.scheduler import Scheduler, Sequence
from moorage.engines.transformers.runner.blocked_cache import (
    BLOCK_SIZE,
    BlockedKVCache,
)
from moorage.engines.transformers.runner.contiguous_cache import ContiguousKVCache

KEY_SIZE, VALUE_SIZE, VOCABULARY, LONGEST = 16, 8, 3, 260


class Projections:
    """A query, key and value for each token at each position."""

    def __init__(self, heads, kv_heads, dtype):
        chance = torch.Generator().manual_seed(0)
        shapes = (heads, KEY_SIZE), (kv_heads, KEY_SIZE), (kv_heads, VALUE_SIZE)
        parts = [torch.randn(VOCABULARY, LONGEST, *shape, generator=chance) for shape in shapes]
        # As in Qwen's first layer: scores in the hundreds, which differ by little.
        parts[1] += 60
        self._parts = [part.to(dtype) for part in parts]

    def of(self, tokens, positions):
        return [part[tokens, positions].transpose(0, 1)[None] for part in self._parts]

    def attended(self, tokens):
        parts = (part.double() for part in self.of(tokens, list(range(len(tokens)))))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*parts, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def poisoned(kind, samples, capacity):
    cache = kind(samples, capacity)
    for layer in cache.layers:
        for store in layer if kind is ContiguousKVCache else (layer.keys, layer.values):
            store.fill_(float("nan"))
    return cache


@pytest.mark.parametrize("kind", [ContiguousKVCache, BlockedKVCache])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.04), (torch.float16, 0.005)]
)
@settings(max_examples=15)
@given(
    heads=st.sampled_from([(2, 2), (6, 2), (3, 1)]),
    # How much of one opening a sequence shares, its own tokens, and its answer's.
    work=st.lists(
        st.tuples(st.integers(0, 140), st.integers(1, 90), st.integers(1, 25)),
        min_size=1,
        max_size=5,
    ),
    capacity=st.sampled_from([LONGEST, 500, 1024]),
    prefill=st.sampled_from([5, 40, 512]),
    seed=st.integers(0, 1000),
)
def test_a_cache_gives_causal_attention(
    kind, dtype, tolerance, heads, work, capacity, prefill, seed
):
    projections, chance = Projections(*heads, dtype), random.Random(seed)
    cache = poisoned(kind, [tuple(projections.of([0], [0])[1:])], capacity)
    scheduler = Scheduler(capacity, 3, prefill, BLOCK_SIZE, draft_token_budget=8)
    opening = chance.choices(range(VOCABULARY), k=140)
    for shared, own, new in work:
        tokens = opening[:shared] + chance.choices(range(VOCABULARY), k=own)
        scheduler.add(Sequence(tokens, len(tokens) + new))
    finished = 0
    while (step := scheduler.schedule()).chunks:
        for copy in step.prefix_copies:
            cache.copy_prefix(copy)
        scheduler.add_draft_tokens(step, prompt_lookup)
        texts = [[*c.sequence.tokens[: c.end], *c.draft_tokens] for c in step.chunks]
        pairs = list(zip(step.chunks, texts, strict=True))
        inputs = projections.of(
            [token for chunk, text in pairs for token in text[chunk.offset :]],
            [position for chunk in step.chunks for position in range(chunk.offset, chunk.end)],
        )
        expected = torch.cat([projections.attended(text)[c.offset :] for c, text in pairs])
        output = cache.attention(step.chunks)(*inputs)
        torch.testing.assert_close(output[0].double(), expected, atol=tolerance, rtol=0)
        for sequence in [chunk.sequence for chunk in step.chunks if chunk.needs_logits]:
            sequence.tokens.append(chance.randrange(VOCABULARY))
            if len(sequence.tokens) == sequence.max_length:
                scheduler.remove(sequence)
                finished += 1
    assert finished == len(work)
