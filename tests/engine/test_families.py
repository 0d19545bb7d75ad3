"""Each family takes the path that the docs give for it, and answers as transformers does."""

import io
import queue
import random
import shutil
from dataclasses import replace

import PIL.Image
import pytest
import transformers

from moorage.core.requests import Chat, Generate, Image, Message, Sampling
from moorage.engines.continuous_batching.scheduler import Scheduler
from moorage.engines.transformers.runner import (
    contiguous_cache,
    create,
    masks,
    model_runner,
    pictures,
)
from support import families, tiny, vision
from support.running import engine_for, ids_of, together

QUESTION = "What is shown in this image? Say where each of its parts is."


def each(listed):
    return pytest.mark.parametrize("family", listed, ids=lambda family: family.model_type)


def assert_path(engine, family):
    summary = engine.info.summary
    if family.fallback:
        assert f"not continuous batching: this model {family.fallback}" in summary
    else:
        assert "continuous batching, up to" in summary
        assert "batched generate" not in summary


def random_ids(length, seed=0):
    return random.Random(f"{seed} {length}").choices(range(8, tiny.VOCABULARY), k=length)


def answers(engine, prompts, new_tokens):
    sampling = Sampling(new_tokens, ignore_eos=True)
    return together(engine, [Generate(each, sampling, logprobs=0) for each in prompts])


def greedy(model, ids, new_tokens):
    return tiny.greedy(model, list(ids), new_tokens, eos_token_id=None)


@each(families.TEXT)
def test_a_text_family(tmp_path, family):
    model = tiny.decoder(family.model_type, **family.changes or {})
    prompts = [tuple(random_ids(length)) for length in (1, 12, 45, 90, 530)]
    with engine_for(tiny.save(tmp_path, model, tiny.tokenizer()), dtype="float32") as engine:
        assert_path(engine, family)
        found = answers(engine, prompts, 10)
    assert [ids_of(answer) for answer in found] == [greedy(model, ids, 10) for ids in prompts]
    assert max(answer.batch_size for answer in found) > 1


def test_longrope_shares_no_prefix_across_its_trained_length(tmp_path):
    model = tiny.decoder("phi3", **families.longrope(50))
    text = tuple(random_ids(70))
    with engine_for(tiny.save(tmp_path, model, tiny.tokenizer()), dtype="float32") as engine:
        for length, new, cached in [(30, 4, 0), (70, 4, 0), (48, 9, 30), (51, 4, 48), (50, 4, 48)]:
            (answer,) = answers(engine, [text[:length]], new)
            assert ids_of(answer) == greedy(model, text[:length], new)
            assert cached <= answer.cached_tokens < max(length * bool(cached), 1)


def test_the_comparison_at_start_up_reaches_past_a_wide_window(tmp_path, monkeypatch):
    attention = contiguous_cache._ContiguousAttention

    def without_windows(cache, chunks):
        cache.masks = [masks.LayerMask() for _ in cache.masks]
        return attention(cache, chunks)

    folder = tiny.save_decoder(tmp_path, "mistral", sliding_window=1024)
    with engine_for(folder, dtype="float32") as engine:
        assert "batched generate" not in engine.info.summary
    # The window is still recognised, but the cache no longer keeps to it.
    monkeypatch.setattr(contiguous_cache, "_ContiguousAttention", without_windows)
    with engine_for(folder, dtype="float32") as engine:
        assert "not continuous batching: this model gives other logits" in engine.info.summary


def test_llama_4_keeps_to_generate_where_it_scales_queries_by_position(tmp_path):
    (family,) = (each for each in families.TEXT if each.model_type == "llama4_text")
    folder = tiny.save_decoder(tmp_path, family.model_type, **family.changes, floor_scale=64)
    with engine_for(folder) as engine:
        assert "--max-context 63" in engine.info.summary
    with engine_for(folder, max_context=63) as engine:
        assert "batched generate" not in engine.info.summary


def noise(seed, size=(64, 48)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def chat(shown, question=QUESTION):
    def encoded(picture):
        picture.save(file := io.BytesIO(), "PNG")
        return Image(file.getvalue())

    return Chat((Message("user", (*map(encoded, shown), question)),))


def reference(folder, shown, question=QUESTION, new_tokens=8):
    return vision.greedy(folder, question, shown, new_tokens, eos_token_id=None)


@each(families.VISION)
def test_a_vision_family(tmp_path, family, monkeypatch):
    # Chunks then end inside the pictures.
    monkeypatch.setitem(create._PREFILL_TOKENS, "cpu", 11)
    folder = vision.BUILDERS[family.model_type](tmp_path)
    first, same_size = [noise(0)], [noise(1)]
    work = [[], first, [noise(2, (60, 130)), noise(3)]]
    with engine_for(folder, dtype="float32") as engine:
        assert_path(engine, family)
        found = answers(engine, map(chat, work), 8)
        other, again = (answers(engine, [chat(shown)], 8)[0] for shown in (same_size, first))
    assert [ids_of(each) for each in (*found, other)] == [
        reference(folder, shown) for shown in (*work, same_size)
    ]
    assert ids_of(again) == ids_of(found[1]) != ids_of(other)
    if not family.fallback:
        assert found[0].batch_size > 1, "text shares its steps with pictures"
        assert again.cached_tokens == again.prompt_tokens - 1 > other.cached_tokens + 20


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return vision.save_qwen3_vl(tmp_path_factory.mktemp("qwen"))


def test_answers_about_pictures_outgrow_a_small_cache(qwen):
    question, work = QUESTION * 8, [[noise(seed, (90, 130))] for seed in range(2)]
    with engine_for(qwen, dtype="float32", cache_memory=1024 * 512) as engine:
        found = answers(engine, [chat(shown, question) for shown in work], 250)
    assert all(384 > each.prompt_tokens > 512 - 250 for each in found), "each starts with 512"
    assert [ids_of(each) for each in found] == [reference(qwen, w, question, 250) for w in work]


def test_pictures_that_give_other_logits_go_to_generate_and_text_does_not(qwen, monkeypatch):
    monkeypatch.setattr(model_runner, "insert_pictures", lambda *_: None)
    with engine_for(qwen, dtype="float32") as engine:
        assert "continuous batching, up to" in engine.info.summary
        assert "pictures go to batched generate: this model gives other" in engine.info.summary
        found = answers(engine, [chat([noise(0)]), chat([])], 8)
    assert [ids_of(each) for each in found] == [reference(qwen, w) for w in ([noise(0)], [])]


def test_a_picture_that_cannot_be_encoded_fails_alone(qwen, monkeypatch):
    encode = pictures.EncoderOutput.of

    def one_at_most(prompt, inputs):
        if len(prompt.images) > 1:
            raise RuntimeError("too many pictures")
        return encode(prompt, inputs)

    monkeypatch.setattr(pictures.EncoderOutput, "of", one_at_most)
    with engine_for(qwen, dtype="float32") as engine:
        events = [queue.SimpleQueue(), queue.SimpleQueue()]
        for shown, own in zip(([noise(0), noise(1)], [noise(0)]), events, strict=True):
            engine.submit(Generate(chat(shown), Sampling(8, ignore_eos=True), logprobs=0), own.put)
        failed, served = (own.get(timeout=60) for own in events)
    assert "too many pictures" in str(failed.finding)
    assert ids_of(served) == reference(qwen, [noise(0)])


def test_adapters_for_the_encoder_and_the_decoder_share_a_step(qwen, tmp_path):
    expected, adapters = {None: reference(qwen, [noise(0)])}, []
    for name, targets in {"eyes": ["qkv", "q_proj"], "words": ["q_proj", "v_proj"]}.items():
        model = transformers.AutoModelForImageTextToText.from_pretrained(qwen)
        tuned = tiny.save_adapter(tmp_path / name, model, qwen, target_modules=targets)
        merged = shutil.copytree(qwen, tmp_path / f"merged {name}")
        tuned.merge_and_unload().save_pretrained(merged)
        expected[name] = reference(merged, [noise(0)])
        adapters.append(f"{name}={tmp_path / name}")
    request = Generate(chat([noise(0)]), Sampling(8, ignore_eos=True), logprobs=0)
    with engine_for(qwen, dtype="float32", adapter=adapters) as engine:
        found = together(engine, [replace(request, adapter=name) for name in expected])
    assert [ids_of(each) for each in found] == list(expected.values())
    assert len({tuple(ids) for ids in expected.values()}) == 3


def test_a_vision_models_own_decoder_drafts_its_text(tmp_path, monkeypatch):
    folder, accepted = vision.save_llava(tmp_path / "llava"), []
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    draft = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    draft.model, draft.lm_head = whole.get_decoder(), whole.lm_head
    tiny.save(tmp_path / "draft", draft, tiny.tokenizer())
    accept = Scheduler.accept_draft_token
    monkeypatch.setattr(Scheduler, "accept_draft_token", lambda *a: accepted.append(accept(*a)))
    with engine_for(folder, dtype="float32", draft=tmp_path / "draft") as engine:
        for shown in ([], [noise(0)]):
            (answer,) = answers(engine, [chat(shown)], 30)
            assert ids_of(answer) == reference(folder, shown, new_tokens=30)
    assert len(accepted) >= 10


def test_beams_keep_their_positions_while_other_pictures_are_encoded(qwen):
    beams = Generate(chat([noise(0)]), Sampling(12), generate_options={"num_beams": 2})
    # Two run at a time, so the rest are encoded between the tokens of the beams.
    others = [Generate(chat([noise(n, (40 * n, 130))] * n), Sampling(3)) for n in (1, 2, 3)]
    with engine_for(qwen, dtype="float32", max_batch=2) as engine:
        found, *_ = together(engine, [beams, *others, *others])
    expected = vision.greedy(qwen, QUESTION, [noise(0)], 12, num_beams=2)
    assert found.text == vision.processor(qwen).decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_pictures_stay_in_the_continuous_batch_in_bfloat16(tmp_path, model_type):
    with engine_for(vision.BUILDERS[model_type](tmp_path), dtype="bfloat16") as engine:
        assert "batched generate" not in engine.info.summary
        assert len(ids_of(answers(engine, [chat([noise(0)])], 8)[0])) == 8
