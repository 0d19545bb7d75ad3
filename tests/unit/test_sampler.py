"""The cut-offs leave the tokens, and the probabilities, that transformers' own classes leave."""

from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from moorage.engines.text.sampler import candidates


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([1e-6, 0.3, 1.0, 5.0]),
    top_k=st.sampled_from([0, 1, 7, 500]),
    top_p=st.sampled_from([0.0, 0.01, 0.6, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    typical_p=st.sampled_from([0.2, 0.9, 1.0]),
)
def test_the_cut_offs_equal_transformers(seed, temperature, top_k, top_p, min_p, typical_p):
    scores = numpy.random.default_rng(seed).normal(0, 3, 300).astype(numpy.float32)
    scores[::17] = -numpy.inf
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 300),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(scores)[None].double())
    params = SimpleNamespace(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p
    )
    ids, weights = candidates(scores, params)
    ours = numpy.zeros(300)
    ours[ids] = weights / weights.sum()
    assert ours == pytest.approx(expected[0].softmax(-1).numpy(), abs=1e-5)
