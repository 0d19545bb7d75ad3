import math
from collections import Counter

import pytest
import torch

from moorage.core.requests import Chat, Generate, Message, Sampling
from support import tiny
from support.running import engine_for, ids_of, refusal, together

REFUSES_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}"
    "{% endif %}" + tiny.CHAT_TEMPLATE
)
DROPS_SYSTEM = tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


def chat(*turns):
    return Chat(tuple(Message(role, (text,)) for role, text in turns))


def ask(engine, prompt, new_tokens=8, **sampling):
    return together(engine, [Generate(prompt, Sampling(new_tokens, **sampling), logprobs=0)])[0]


def same_prompt(engine, one, other):
    first, second = ask(engine, one), ask(engine, other)
    return (first.prompt_tokens, ids_of(first)) == (second.prompt_tokens, ids_of(second))


def bare_ids(text):
    return tuple(tiny.tokenizer().encode(text, add_special_tokens=False))


@pytest.fixture(
    scope="module",
    params=[{}, tiny.HYBRID],
    ids=["tuned", "fallback"],
)
def engine(request, tmp_path_factory):
    with engine_for(tiny.save_decoder(tmp_path_factory.mktemp("model"), **request.param)) as engine:
        yield engine


def test_there_is_one_bos_whoever_wrote_it(engine):
    templated = "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert same_prompt(engine, chat(("user", "Hi")), bare_ids(templated))
    assert same_prompt(engine, "Hi", bare_ids("<s>Hi"))
    assert same_prompt(engine, "<s>Hi", bare_ids("<s>Hi"))


def test_a_tokenizer_saved_for_training_adds_no_eos_to_a_prompt(tmp_path):
    folder = tiny.save(tmp_path, tiny.decoder(), tiny.tokenizer(wrap="<s> $A </s>", pad=None))
    with engine_for(folder) as engine:
        assert same_prompt(engine, "Hi", bare_ids("<s>Hi"))


@pytest.mark.parametrize("template", [REFUSES_SYSTEM, DROPS_SYSTEM], ids=["refused", "dropped"])
def test_a_system_message_that_the_template_rejects_is_merged(tmp_path, template):
    with engine_for(tiny.save_decoder(tmp_path, template=template)) as engine:
        asked = chat(("system", "Be brief."), ("user", "Hi"))
        assert same_prompt(engine, asked, chat(("user", "Be brief.\n\nHi")))


def test_any_other_refusal_is_quoted(tmp_path):
    with engine_for(
        tiny.save_decoder(tmp_path, template="{{ raise_exception('Alternate!') }}")
    ) as engine:
        assert "Alternate!" in refusal(ask, engine, chat(("user", "Hi"))).message


def test_a_plain_decoder_continues_a_lone_message(tmp_path):
    with engine_for(tiny.save_decoder(tmp_path, template=None)) as engine:
        assert same_prompt(engine, chat(("user", "Once upon")), "Once upon")


def test_every_end_token_ends_the_answer_and_none_is_shown(tmp_path):
    model = tiny.decoder()
    model.generation_config.eos_token_id = [100, 101]
    with engine_for(tiny.save(tmp_path, model, tiny.tokenizer())) as engine:
        for token in (100, 101, tiny.EOS, tiny.END_OF_TURN):
            answer = ask(engine, chat(("user", "Hi")), logit_bias={token: 100})
            assert (answer.reason, answer.new_tokens, answer.text) == ("eos", 1, "")


def test_a_models_cutoffs_that_are_out_of_range_cut_nothing(tmp_path):
    folder = tiny.save_decoder(tmp_path)
    (folder / "generation_config.json").write_text(
        '{"do_sample": true, "top_p": 5, "typical_p": 2, "min_p": -1}'
    )
    with engine_for(folder) as engine:
        uncut = ask(engine, "Hi", seed=1, top_p=1, typical_p=1, min_p=0)
        assert ids_of(ask(engine, "Hi", seed=1)) == ids_of(uncut)


def test_eos_can_be_ignored_or_postponed(engine):
    ignored = ask(engine, "Hi", logit_bias={tiny.EOS: 100}, ignore_eos=True)
    postponed = ask(engine, "Hi", logit_bias={tiny.EOS: 100}, min_new_tokens=3)
    assert (ignored.reason, ignored.new_tokens, ignored.text) == ("length", 8, "")
    assert (postponed.reason, postponed.new_tokens) == ("eos", 4)


def test_a_seed_gives_the_same_answer_alone_and_in_company(engine):
    seeds = [1, 1, 2, None, None]
    requests = [
        Generate("Hi", Sampling(20, temperature=1.5, seed=s, ignore_eos=True)) for s in seeds
    ]
    texts = [answer.text for answer in together(engine, requests)]
    assert texts[0] == texts[1] == together(engine, requests[:1])[0].text
    assert len(set(texts)) == 4


@pytest.mark.parametrize(
    "narrow",
    [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}, {"temperature": 0}],
)
def test_the_narrowest_sampling_is_greedy(engine, narrow):
    assert ask(engine, "Hi", do_sample=True, **narrow).text == ask(engine, "Hi").text


def test_draws_follow_the_tempered_distribution(tiny_llama):
    ids = (0, 50, 60)
    with torch.no_grad():
        logits = tiny.decoder()(torch.tensor([ids])).logits[0, -1]
    top = logits.topk(3)
    expected = dict(zip(top.indices.tolist(), (top.values / 0.5).softmax(-1).tolist(), strict=True))
    requests = [
        Generate(ids, Sampling(1, temperature=0.5, top_k=3, seed=s), logprobs=0) for s in range(600)
    ]
    with engine_for(tiny_llama) as engine:
        tokens = [answer.tokens[0] for answer in together(engine, requests)]
    shares = {id_: count / 600 for id_, count in Counter(token.id for token in tokens).items()}
    assert shares == pytest.approx(expected, abs=0.06)
    assert math.isclose(tokens[0].logprob, logits.log_softmax(-1)[tokens[0].id], abs_tol=1e-4)


def test_a_prompt_beyond_the_context_gets_both_numbers(engine):
    finding = refusal(ask, engine, (9,) * 3000)
    assert finding.code == "context-exceeded"
    assert "3000" in finding.message
    assert "2048" in finding.message


def test_an_answer_ends_with_the_context(engine):
    answer = ask(engine, (9,) * 2040, 100, ignore_eos=True)
    assert (answer.reason, answer.new_tokens) == ("length", 8)
