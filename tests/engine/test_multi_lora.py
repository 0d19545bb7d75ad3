"""Requests for different adapters in one forward pass, against PEFT with one at a time."""

import pytest
import torch
import transformers

from moorage.core.requests import Generate, Sampling
from moorage.engines.protocol import RequestHandle
from moorage.engines.registry import get_engine
from moorage.engines.transformers import multi_lora
from support import tiny
from support.running import ids_of, loaded_engine, plan_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MIXING = {
    "attention": {},
    "all": {"target_modules": "all-linear", "use_rslora": True},
    "ranks": {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"q_proj": 3}},
    "mlp": {"target_modules": ["down_proj"], "layers_to_transform": [1]},
}
APART = {"head": {"target_modules": ["q_proj", "lm_head"]}, "norm": {"modules_to_save": ["norm"]}}


def tuned_on(base, folder, recipes, load):
    """PEFT's models by name, with the base itself, and the folders of the adapters."""
    models = {
        name: tiny.save_adapter(folder / name, load(), base, seed, **options)
        for seed, (name, options) in enumerate(recipes.items())
    }
    return {"base": load(), **models}, {name: folder / name for name in recipes}


def started(base, **keywords):
    return loaded_engine(get_engine("transformers"), plan_for(base, **keywords))


def answered(engine, names, lengths=(5, 40, 9), tokens=6):
    """Each request's prompt and answer. All arrive before the first step."""
    asked = []
    for index, name in enumerate(names):
        prompt = tuple(range(10 + index, 10 + index + lengths[index % len(lengths)]))
        request = Generate(prompt, Sampling(tokens, ignore_eos=True), name, logprobs=0)
        engine.admit(request, RequestHandle((events := []).append))
        asked.append((prompt, events))
    while engine.step():
        pass
    return [(prompt, events[-1]) for prompt, events in asked]


@torch.no_grad()
def assert_scored_as_by(model, prompt, answer, tolerance):
    ids = torch.tensor([[*prompt, *ids_of(answer)]])
    logprobs = model(ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    expected = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0].tolist()
    assert [token.logprob for token in answer.tokens] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("stored", "dtype", "tolerance"),
    [("float32", "float32", 2e-4), ("bfloat16", "float32", 2e-4), ("bfloat16", "bfloat16", 0.3)],
)
def test_each_answer_is_pefts_and_plain_loras_share_a_pass(tmp_path, stored, dtype, tolerance):
    base = tiny.save(tmp_path / "base", tiny.decoder().to(getattr(torch, stored)), tiny.tokenizer())

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)

    models, folders = tuned_on(base, tmp_path, MIXING | APART, load)
    engine = started(base, adapter=folders, dtype=dtype)
    # Later rounds keep the stacked adapters, drop some, and need none.
    for names in [*models] * 2, ["all", "mlp", "base"], ["ranks", "head", "ranks"], ["all"]:
        shared = sum(name not in APART for name in names)
        for name, (prompt, answer) in zip(names, answered(engine, names), strict=True):
            assert_scored_as_by(models[name], prompt, answer, tolerance)
            assert answer.batch_size == (names.count(name) if name in APART else shared)


def test_no_weight_of_an_adapter_is_rounded_to_its_bases_16_bits(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.decoder().bfloat16(), tiny.tokenizer())
    models, folders = tuned_on(base, tmp_path, MIXING, tiny.decoder)
    loaded = started(base, adapter=folders, dtype="float32").loaded.model.state_dict()
    for index, name in enumerate(MIXING):
        for key, weight in models[name].base_model.model.state_dict().items():
            if ".lora_" in key:
                assert torch.equal(loaded[key.replace("default", f"adapter{index}")], weight)


def test_adapters_share_a_pass_on_nf4_weights(tiny_llama, tmp_path):
    import peft

    def load():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tiny_llama, quantization_config=config, device_map="cpu"
        )
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False
        return model

    _, folders = tuned_on(tiny_llama, tmp_path, MIXING, tiny.decoder)
    engine = started(tiny_llama, adapter=folders, quantize="nf4", dtype="float32")
    for folder, (prompt, answer) in zip(folders.values(), answered(engine, folders), strict=True):
        assert_scored_as_by(peft.PeftModel.from_pretrained(load(), folder), prompt, answer, 2e-3)
        assert answer.batch_size == len(folders)


def test_an_adapter_that_overflows_spoils_only_its_own_answers(tiny_llama, tmp_path):
    models, folders = tuned_on(tiny_llama, tmp_path, MIXING, tiny.decoder)
    engine, names = started(tiny_llama, adapter=folders), ["all", "mlp", "ranks"]
    layer = engine.loaded.model.model.layers[1].mlp.down_proj
    layer.lora_A["adapter1"].weight.data[0] = float("inf")
    broken, *others = answered(engine, names, lengths=(5,))
    assert "finite" in broken[1].finding.code
    for name, (prompt, answer) in zip(names[1:], others, strict=True):
        assert_scored_as_by(models[name], prompt, answer, 2e-4)


def test_a_decoding_step_takes_as_many_products_for_four_adapters_as_for_one(
    tiny_llama, tmp_path, monkeypatch
):
    _, folders = tuned_on(tiny_llama, tmp_path, {name: {} for name in "abcd"}, tiny.decoder)
    engine, calls, add = started(tiny_llama, adapter=folders), [], multi_lora._add_product
    monkeypatch.setattr(multi_lora, "_add_product", lambda *given: calls.append(add(*given)))

    def products(names):
        calls.clear()
        answered(engine, names, lengths=(3,), tokens=2)
        return len(calls)

    assert products("abcdabcd") == products("aaaaaaaa") == 2 * 2 * 2
