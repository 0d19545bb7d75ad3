"""In float32, concurrent greedy answers equal `generate` run one at a time."""

import random

import pytest
import torch
import transformers

from moorage.core.requests import Chat, Generate, Message, Sampling
from moorage.engines.transformers import linear_4bit, prepack
from moorage.engines.transformers.runner import create, fused_llama
from moorage.engines.transformers.runner.blocked_cache import BlockedKVCache
from moorage.engines.transformers.runner.contiguous_cache import ContiguousKVCache
from support import families, real, tiny
from support.running import engine_for, ids_of, together

# test_families.py has every family. Between them, these use all that a cache can do.
CONTINUOUS = {
    family.model_type: family.changes or {}
    for family in families.TEXT
    if family.model_type in ("llama", "gpt2", "gemma2", "gpt_oss", "llama4_text")
}


def prompts(lengths):
    chance = random.Random(0)
    shared = [chance.randrange(8, tiny.VOCABULARY) for _ in range(40)]
    # Pad and end tokens occur inside real chats too.
    own = [[chance.randrange(tiny.VOCABULARY) for _ in range(length)] for length in lengths]
    return [tuple(shared[: 20 * (i % 3)] + ids) for i, ids in enumerate(own)]


def assert_equal_to_generate(engine, model, lengths=(1, 3, 17, 40, 90, 505, 700)):
    work = [(ids, 6 + 3 * index) for index, ids in enumerate(prompts(lengths))]
    answers = together(engine, [Generate(ids, Sampling(new), logprobs=0) for ids, new in work])
    assert [ids_of(answer) for answer in answers] == [
        tiny.greedy(model, list(i), n) for i, n in work
    ]
    assert max(answer.batch_size for answer in answers) > 1
    return answers


@pytest.fixture(params=[BlockedKVCache, ContiguousKVCache])
def either_cache(request, monkeypatch):
    """Only float32 is exact, and by itself it gets just one of the two."""
    monkeypatch.setattr(create, "cache_class", lambda _: request.param)
    monkeypatch.setattr(create, "ContiguousKVCache", request.param)


@pytest.mark.parametrize("model_type", CONTINUOUS)
def test_continuous_batching_equals_generate(tmp_path, model_type, either_cache):
    model = tiny.decoder(model_type, **CONTINUOUS[model_type])
    with engine_for(tiny.save(tmp_path, model, tiny.tokenizer()), dtype="float32") as engine:
        assert engine.info.summary.count("continuous batching,") == 1, engine.info.summary
        assert_equal_to_generate(engine, model)
        again = assert_equal_to_generate(engine, model, (2, 4, 30))
    assert again[-1].cached_tokens >= 40


@pytest.fixture
def forward_fns(monkeypatch):
    chosen, choose = [], create.fastest_forward
    monkeypatch.setattr(
        create, "fastest_forward", lambda *facts: chosen.append(choose(*facts)) or chosen[-1]
    )
    return chosen


def trained(model_type, stored=torch.float32, **changes):
    """A new model's norms are all 1 and its biases 0, which would hide a mix-up among them."""
    model = tiny.decoder(model_type, **changes)
    for parameter in model.parameters():
        parameter.data = (parameter + 0.1 * torch.randn_like(parameter)).to(stored).float()
    return model


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=["oneDNN", "FBGEMM"])
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
        ("mistral", {"sliding_window": 16}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"num_key_value_heads": 4}),
    ],
)
def test_the_fused_llama_layers_equal_generate(tmp_path, forward_fns, model_type, changes, stored):
    model = trained(model_type, stored, **changes)
    with engine_for(tiny.save(tmp_path, model, tiny.tokenizer()), dtype="float32") as engine:
        assert [type(network) for network in forward_fns] == [fused_llama.FusedLlama]
        assert_equal_to_generate(engine, model, (1, 17, 600))


def test_a_llama_with_another_activation_keeps_its_own_layers(tmp_path, forward_fns):
    model = trained("llama", hidden_act="gelu")
    with engine_for(tiny.save(tmp_path, model, tiny.tokenizer()), dtype="float32") as engine:
        assert not isinstance(forward_fns[0], fused_llama.FusedLlama)
        assert_equal_to_generate(engine, model, (1, 17))


def test_fused_layers_that_give_other_logits_are_not_used(tiny_llama, forward_fns, monkeypatch):
    monkeypatch.setattr(fused_llama._DecoderLayer, "mlp", lambda _layer, x, _attended: x)
    with engine_for(tiny_llama, dtype="float32") as engine:
        assert not isinstance(forward_fns[0], fused_llama.FusedLlama)
        assert_equal_to_generate(engine, tiny.decoder(), (1, 17))


def test_a_window_wider_than_the_context_is_no_obstacle(tmp_path):
    model = tiny.decoder("mistral", sliding_window=256)
    with engine_for(tiny.save(tmp_path, model, tiny.tokenizer()), max_context=256) as engine:
        assert "batched generate" not in engine.info.summary
        assert_equal_to_generate(engine, model, (1, 17, 90))


def test_answers_that_outgrow_a_small_cache_are_still_exact(tiny_llama, either_cache):
    model, work = tiny.decoder(), prompts([300, 340, 370])
    token_bytes = 2 * 2 * 2 * 16 * 4
    requests = [Generate(ids, Sampling(260, ignore_eos=True), logprobs=0) for ids in work]
    with engine_for(tiny_llama, cache_memory=1536 * token_bytes) as engine:
        assert engine.info.context == 1536
        answers = together(engine, requests)
    expected = [tiny.greedy(model, list(ids), 260, eos_token_id=None) for ids in work]
    assert [ids_of(answer) for answer in answers] == expected


def test_a_budget_that_holds_the_context_in_16_bits_is_enough(tiny_llama):
    budget = 1024 * (2 * 2 * 2 * 16 * 2)
    with engine_for(tiny_llama, dtype="bfloat16", max_context=1024, cache_memory=budget) as engine:
        assert engine.info.context == 1024


def test_beams_fall_back_and_say_so_while_a_stream_goes_on(tiny_llama):
    model, (long, *work) = tiny.decoder(), prompts([9, 5, 30])
    options = {"num_beams": 3, "no_repeat_ngram_size": 2}
    requests = [Generate(ids, Sampling(12), generate_options=options) for ids in work]
    with engine_for(tiny_llama) as engine:
        stream, *beams = together(engine, [Generate(long, Sampling(40), logprobs=0), *requests])
    assert ids_of(stream) == tiny.greedy(model, list(long), 40)
    for ids, answer in zip(work, beams, strict=True):
        expected = tiny.greedy(model, list(ids), 12, **options)
        assert answer.text == tiny.tokenizer().decode(expected, skip_special_tokens=True)
        assert "num_beams" in answer.notices[0]


def test_a_repetition_penalty_equals_generates(tiny_llama):
    (ids,) = prompts([30])
    with engine_for(tiny_llama) as engine:
        (answer,) = together(
            engine, [Generate(ids, Sampling(40, repetition_penalty=1.7), logprobs=0)]
        )
    assert ids_of(answer) == tiny.greedy(tiny.decoder(), list(ids), 40, repetition_penalty=1.7)
    assert ids_of(answer) != tiny.greedy(tiny.decoder(), list(ids), 40)


def test_weights_are_stored_in_16_bits_only_when_that_loses_nothing():
    weight = torch.randn(64, 32)
    assert prepack.choose_kernel(weight) is not prepack.fbgemm_half
    for scale in (2**-30, 2**-6, 1, 2**20):
        stored, x = weight.bfloat16().float() * scale, torch.randn(3, 32)
        packed = prepack.choose_kernel(stored)(stored, stored[:, 0].contiguous())
        assert prepack.choose_kernel(stored) is prepack.fbgemm_half
        torch.testing.assert_close(
            packed.multiply(x) / scale, (x @ stored.T + stored[:, 0]) / scale
        )


@pytest.fixture(scope="module")
def conversations():
    questions = [
        "What is the capital of France?",
        "Count to ten.",
        "Write a haiku about the sea.",
        "Hi",
    ]
    questions.append("Summarise: " + "The harbour reopened after the storm. " * 70)
    return [Chat((Message("user", (question,)),)) for question in questions]


def test_smollm2_equals_generate(conversations):
    model = transformers.AutoModelForCausalLM.from_pretrained(real.CHAT, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real.CHAT)
    with engine_for(real.CHAT, dtype="float32") as engine:
        assert "batched generate" not in engine.info.summary
        answers = together(engine, [Generate(chat, Sampling(32)) for chat in conversations])
        # Alone, its steps have room for draft tokens, and this answer copies from its prompt.
        assert (
            together(engine, [Generate(conversations[-1], Sampling(32))])[0].text
            == answers[-1].text
        )
    for chat, answer in zip(conversations, answers, strict=True):
        messages = [{"role": "user", "content": chat.messages[0].text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert answer.text == tokenizer.decode(
            tiny.greedy(model, ids, 32), skip_special_tokens=True
        )


def test_smollm2_keeps_continuous_batching_in_bfloat16(conversations):
    with engine_for(real.CHAT, dtype="bfloat16") as engine:
        assert "batched generate" not in engine.info.summary
        answers = together(engine, [Generate(chat, Sampling(9)) for chat in conversations[:2]])
    assert "Paris" in answers[0].text


def test_4_bit_layers_give_the_same_scores_in_tiles(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, trained("qwen2"), tiny.tokenizer())
    scores = []
    for weights in (2**21, 24 * 64):
        monkeypatch.setattr(linear_4bit, "_TILE_WEIGHTS", weights)
        with engine_for(folder, quantize="nf4", dtype="float32") as engine:
            (answer,) = together(engine, [Generate(prompts([30])[0], Sampling(8), logprobs=0)])
        scores.append([token.logprob for token in answer.tokens])
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
