"""Keeping a 16-bit checkpoint in 16 bits changes nothing that float32 computes."""

import pytest
import torch
import transformers

from moorage.core.requests import Generate, Sampling
from support import tiny
from support.running import engine_for, ids_of, together

PROMPT = (0, 5, 9, 380, 7)
OWN_HEAD = """
import torch
from transformers import LlamaForCausalLM

class OwnHead(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, logits_to_keep=0, **options):
        torch.zeros(1, self.config.hidden_size) @ self.model.embed_tokens.weight.T
        return super().forward(input_ids, attention_mask, logits_to_keep=logits_to_keep, **options)
"""


def assert_scores_as(folder, model, **keywords):
    with engine_for(folder, dtype="float32", **keywords) as engine:
        (answer,) = together(engine, [Generate(PROMPT, Sampling(4), logprobs=0)])
    with torch.no_grad():
        logits = model.float()(torch.tensor([[*PROMPT, *ids_of(answer)[:-1]]])).logits[0]
    expected = logits[len(PROMPT) - 1 :].log_softmax(-1).amax(-1).tolist()
    assert [token.logprob for token in answer.tokens] == pytest.approx(expected, abs=1e-4)


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_a_matrix_in_float32_among_16_bit_ones_is_not_rounded(tmp_path):
    model = tiny.decoder().bfloat16()
    model.model.layers[0].mlp.down_proj = tiny.decoder().model.layers[0].mlp.down_proj
    assert_scores_as(tiny.save(tmp_path, model, tiny.tokenizer()), reloaded(tmp_path))


def test_remote_code_may_multiply_by_the_embeddings(tmp_path):
    model = tiny.decoder(auto_map={"AutoModelForCausalLM": "own.OwnHead"}).bfloat16()
    (tiny.save(tmp_path, model, tiny.tokenizer()) / "own.py").write_text(OWN_HEAD)
    assert_scores_as(tmp_path, reloaded(tmp_path), trust_remote_code=True)


def test_trainable_tokens_reach_a_tied_head(tmp_path):
    model = tiny.decoder(tie_word_embeddings=True).bfloat16()
    base = tiny.save(tmp_path / "base", model, tiny.tokenizer())
    tuned = tiny.save_adapter(
        tmp_path / "lora", reloaded(base), base, trainable_token_indices=[5, 380]
    )
    assert_scores_as(tmp_path / "lora", tuned)


def test_a_norm_without_weights_is_left_alone(tmp_path):
    model = tiny.decoder("falcon_mamba", intermediate_size=128).bfloat16()
    assert_scores_as(tiny.save(tmp_path, model, tiny.tokenizer()), reloaded(tmp_path))
