"""A draft model saves steps, and changes no answer."""

import random

import pytest
import torch

from moorage.core.requests import Generate, Sampling
from moorage.engines.protocol import RequestHandle
from moorage.engines.registry import get_engine
from support import tiny
from support.running import ids_of, loaded_engine, plan_for, refusal

ENGINES = ["transformers", "openvino"]


def started(model, engine, **keywords):
    return loaded_engine(get_engine(engine), plan_for(model, engine=engine, **keywords))


def answered(engine, requests):
    """The ids of each answer, and how many steps they took together."""
    streams = [[] for _ in requests]
    for request, events in zip(requests, streams, strict=True):
        engine.admit(request, RequestHandle(events.append))
    steps = sum(iter(engine.step, False))
    return [ids_of(events[-1]) for events in streams], steps


def greedy(length, new):
    prompt = random.Random(length).choices(range(8, tiny.VOCABULARY), k=length)
    return Generate(tuple(prompt), Sampling(new, ignore_eos=True), logprobs=0)


def expected(request):
    new = request.sampling.max_new_tokens
    return tiny.greedy(tiny.decoder(), list(request.prompt), new, eos_token_id=None)


@pytest.fixture(scope="module")
def similar(tmp_path_factory):
    """A model that often agrees with the tiny one, and is sure of itself."""
    model = tiny.decoder()
    with torch.no_grad():
        model.lm_head.weight.mul_(1 + 0.2 * torch.randn_like(model.lm_head.weight)).mul_(30)
    return tiny.save(tmp_path_factory.mktemp("draft"), model, tiny.tokenizer())


@pytest.mark.parametrize("name", ENGINES)
def test_it_halves_the_steps_and_the_answers_stay_the_same(tiny_llama, similar, name):
    engine = started(tiny_llama, name, draft=similar)
    assert f"with drafts by {similar.name}" in engine.info.summary
    # The second outgrows its allocation, and the third is too long to catch up with at once.
    for request in (greedy(5, 60), greedy(380, 150), greedy(1100, 60), greedy(5, 70)):
        ids, steps = answered(engine, [request])
        assert ids == [expected(request)]
        assert steps < 0.6 * len(ids[0])
    # It sits out the crowd, and then drafts for the longest answers.
    crowd = [greedy(20 + index, 8 + 6 * index) for index in range(10)]
    ids, steps = answered(engine, crowd)
    assert ids == [*map(expected, crowd)]
    assert steps < len(ids[-1])


@pytest.mark.parametrize("name", ENGINES)
def test_a_seed_draws_the_same_with_a_draft_model(tiny_llama, similar, name):
    sampling = Sampling(40, temperature=0.3, seed=1, ignore_eos=True)
    request = Generate("Hi", sampling, logprobs=0)
    engines = started(tiny_llama, name, draft=similar), started(tiny_llama, name)
    (drafted, fewer), (plain, steps) = (answered(engine, [request]) for engine in engines)
    assert drafted == plain and fewer < steps


def test_a_draft_model_with_a_short_context_stops_drafting_at_its_end(tiny_llama, tmp_path):
    short = tiny.save(tmp_path, tiny.decoder("gpt2", n_positions=32), tiny.tokenizer())
    request = greedy(20, 40)
    ids, _ = answered(started(tiny_llama, "transformers", draft=short), [request])
    assert ids == [expected(request)]


@pytest.mark.parametrize("name", ENGINES)
def test_another_tokenizer_is_refused(tiny_llama, tmp_path, name):
    tokenizer = tiny.tokenizer().train_new_from_iterator(["something else entirely"], 300)
    other = tiny.save(tmp_path, tiny.decoder(), tokenizer)
    finding = refusal(started, tiny_llama, name, draft=other)
    assert finding.code == "invalid-option" and "tokenizer differs" in finding.message


def test_a_draft_model_of_the_wrong_kind_is_refused_before_anything_loads(
    tiny_llama, tiny_gguf, tmp_path
):
    tiny.save_adapter(tmp_path, tiny.decoder(), tiny_llama)
    assert "only one of the two" in refusal(plan_for, tiny_llama, draft=tiny_gguf).message
    assert "not a whole" in refusal(plan_for, tiny_llama, draft=tmp_path).message
    embedding = {"task": "feature-extraction", "draft": tiny_llama}
    assert "speeds up decoders" in refusal(plan_for, tiny_llama, **embedding).message


def test_a_draft_model_that_fails_costs_no_answer(tiny_llama, similar, monkeypatch):
    engine, request = started(tiny_llama, "transformers", draft=similar), greedy(20, 12)

    def fail(_chunks):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine._continuous._draft._runner, "execute_model", fail)
    assert answered(engine, [request])[0] == [expected(request)]
