import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moorage.core.requests import Generate, Sampling
from support import tiny
from support.running import engine_for, ids_of, invoke, served, start_refusal, together

PROMPT = [0, 50, 60, 70, 80]


def answers(engine, *adapters, prompt=PROMPT):
    requests = [Generate(tuple(prompt), Sampling(16), name, logprobs=0) for name in adapters]
    return [ids_of(answer) for answer in together(engine, requests)]


def reference(model, prompt=PROMPT):
    return tiny.greedy(model, prompt, 16)


def resized(extra):
    model, tokenizer = tiny.decoder(), tiny.tokenizer()
    tokenizer.add_tokens([f"<new{index}>" for index in range(extra)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["self_attn"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["layers.1"]},
        {"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]},
    ],
    ids=["lora", "all-linear", "dora", "embeddings", "saved", "attention", "layer", "parameter"],
)
def test_an_adapter_folder_answers_as_peft_does(tiny_llama, tmp_path, options):
    tuned = tiny.save_adapter(tmp_path, tiny.decoder(), tiny_llama, **options)
    with engine_for(tmp_path) as engine:
        assert answers(engine, None, "base") == [reference(tuned), reference(tiny.decoder())]
    assert reference(tuned) != reference(tiny.decoder())


def test_an_adapter_that_repeats_layers_leaves_no_base_and_says_so(tiny_llama, tmp_path):
    layers = [[0, 2], [1, 2]]
    tiny.save_adapter(tmp_path / "deep", tiny.decoder(), tiny_llama, layer_replication=layers)
    with engine_for(tmp_path / "deep") as engine:
        tuned, base = together(engine, [Generate("Hi", Sampling(2), n) for n in (None, "base")])
    assert not tuned.notices
    assert "not the base model" in base.notices[0]
    tiny.save_adapter(tmp_path / "plain", tiny.decoder(), tiny_llama)
    both = {name: tmp_path / name for name in ("plain", "deep")}
    assert "repeats its base's layers" in start_refusal(tiny_llama, adapter=both).message


def test_a_mixed_folder_uses_its_own_base_and_is_not_written_to(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "mixed")
    tuned = tiny.save_adapter(folder, tiny.decoder(), "/gone/base")
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    with engine_for(folder) as engine:
        assert answers(engine, None) == [reference(tuned)]
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before


@pytest.mark.parametrize(
    "embeddings",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=["replaced", "lora"],
)
def test_named_adapters_with_different_vocabularies_share_a_base(tiny_llama, tmp_path, embeddings):
    tuned = {"plain": tiny.save_adapter(tmp_path / "plain", tiny.decoder(), tiny_llama)}
    for name, extra, options in [("wide", 9, {}), ("v1.5", 3, embeddings), ("later", 5, {})]:
        model, tokenizer = resized(extra)
        tuned[name] = tiny.save_adapter(tmp_path / name, model, tiny_llama, seed=extra, **options)
        tokenizer.save_pretrained(tmp_path / name)
    with engine_for(tiny_llama, adapter={name: tmp_path / name for name in tuned}) as engine:
        expected = [reference(model) for model in (tiny.decoder(), *tuned.values())]
        assert answers(engine, None, *tuned) == expected
        (answer,) = together(engine, [Generate("<new7>", Sampling(16), "wide", logprobs=0)])
        assert ids_of(answer) == reference(tuned["wide"], [tiny.BOS, tiny.VOCABULARY + 7])


def test_requests_choose_an_adapter_by_model_or_adapter_id(tiny_llama, tmp_path):
    tiny.save_adapter(tmp_path, tiny.decoder(), tiny_llama)
    with served(tiny_llama, adapter={"sql": tmp_path}) as client:

        def complete(**more):
            return client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 8, **more})

        tuned, base = (complete(**m).json()["choices"][0]["text"] for m in ({"model": "sql"}, {}))
        by_id = invoke(client, "Hi", adapter_id="sql", max_new_tokens=8, return_full_text=False)
        assert by_id[0]["generated_text"] == tuned != base
        assert [m["id"] for m in client.get("/v1/models").json()["data"]] == [
            "tiny-llama",
            "sql",
            "base",
        ]
        for unknown in (
            complete(model="sqll"),
            client.post(
                "/invocations", json={"inputs": "Hi", "parameters": {"adapter_id": "sqll"}}
            ),
            client.post("/invocations", json={"inputs": "Hi", "model": "sqll"}),
        ):
            assert unknown.status_code == 404
            assert "Did you mean 'sql'" in unknown.text


@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_adapters_work_on_quantised_weights(tiny_llama, tmp_path, method):
    import peft

    tiny.save_adapter(tmp_path, tiny.decoder(), tiny_llama)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=method == "nf4", load_in_8bit=method == "int8", bnb_4bit_quant_type="nf4"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_llama, quantization_config=config, device_map="cpu"
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    expected = reference(peft.PeftModel.from_pretrained(model, tmp_path))
    with engine_for(tmp_path, quantize=method) as engine:
        assert f"{method} weights" in engine.info.summary
        tuned, base = answers(engine, None, "base")
    # int8 picks its outliers anew for each batch, so it drifts from any other way of batching.
    compared = 16 if method == "nf4" else 4
    assert tuned[:compared] == expected[:compared] != base[:compared]


@pytest.mark.parametrize("width", [96, 80])
def test_nf4_in_bfloat16_takes_layers_of_any_width(tmp_path, width):
    tiny.save_decoder(tmp_path, intermediate_size=width)
    with engine_for(tmp_path, quantize="nf4", dtype="bfloat16") as engine:
        assert answers(engine, None)[0]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"num_hidden_layers": 3}, "layers that are not there"),
        ({"num_hidden_layers": 1}, "no weights for model.layers.1"),
        ({"hidden_size": 32}, "size mismatch"),
    ],
)
def test_an_adapter_for_another_base_is_refused(tiny_llama, tmp_path, other, named):
    tiny.save_adapter(tmp_path, tiny.decoder(**other), tiny_llama)
    finding = start_refusal(tmp_path)
    assert finding.code == "adapter-mismatch"
    assert named in finding.message


def test_a_base_with_holes_beside_its_adapter_gets_the_base_command(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "mixed")
    tiny.save_adapter(folder, tiny.decoder(), tiny_llama)
    weights = load_file(tiny_llama / "model.safetensors")
    save_file({k: v for k, v in weights.items() if ".1." not in k}, folder / "model.safetensors")
    assert start_refusal(folder).fix.endswith(f"moorage serve {folder} --base {tiny_llama}")


def test_a_classifiers_adapter_brings_its_own_head(tiny_llama, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny_llama, num_labels=3
    )
    tuned = tiny.save_adapter(tmp_path, model, tiny_llama, task_type="SEQ_CLS")
    expected = tuned(**tiny.tokenizer()("Hello", return_tensors="pt")).logits.softmax(-1).max()
    with served(tmp_path) as client:
        assert invoke(client, "Hello")[0]["score"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_prompt_tuning_adapter_is_refused_by_name(tiny_llama, tmp_path):
    tiny.save_adapter(tmp_path, tiny.decoder(), tiny_llama)
    config = {"peft_type": "PROMPT_TUNING", "base_model_name_or_path": str(tiny_llama)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert start_refusal(tmp_path).code == "unsupported-adapter"


def test_a_norm_that_was_saved_with_the_adapter_is_used(tiny_llama, tmp_path):
    tuned = tiny.save_adapter(tmp_path, tiny.decoder(), tiny_llama)
    norm = tuned.base_model.model.model.norm.weight
    norm.data = torch.randn_like(norm)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    save_file(
        weights | {"base_model.model.model.norm.weight": norm.data},
        tmp_path / "adapter_model.safetensors",
    )
    with engine_for(tmp_path) as engine:
        assert answers(engine, None, "base") == [reference(tuned), reference(tiny.decoder())]
