import subprocess
import sys
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType

from moorage.api.options import model_options
from moorage.engines.planner import make_plan
from moorage.engines.registry import all_engines
from moorage.planning.machine import Host
from support import ggufs, headers, tiny
from support.running import refusal

CPU = Host(is_x86=True, cpu_has_bfloat16=True, has_gpu=False, memory=10**10)


@pytest.fixture(autouse=True)
def missing(monkeypatch):
    """Every engine counts as installed, unless a test adds its name to this set."""
    names = set()
    for spec in all_engines().values():
        monkeypatch.setattr(type(spec), "is_installed", lambda self, _: self.name not in names)
    return names


def planned(model, host=CPU, **keywords):
    return make_plan(model_options(model, keywords), str, host)


@pytest.mark.parametrize(
    ("host", "keywords", "engine", "reason"),
    [
        ({}, {}, "openvino", "preferred"),
        ({}, {"quantize": "int8"}, "openvino", "preferred"),
        ({}, {"quantize": "nf4"}, "transformers", "no nf4"),
        ({}, {"dtype": "float16"}, "transformers", "float16"),
        ({}, {"task": "feature-extraction"}, "transformers", "feature-extraction"),
        ({}, {"engine": "transformers"}, "transformers", "as asked"),
        ({"cpu_has_bfloat16": False}, {"dtype": "bfloat16"}, "transformers", "bfloat16"),
        ({"is_x86": False}, {}, "transformers", "x86"),
        ({"memory": 10**9}, {}, "transformers", "room"),
        ({"has_gpu": True}, {}, "vllm", "GPU"),
    ],
)
def test_the_choice_follows_the_host_and_the_options(tiny_llama, host, keywords, engine, reason):
    plan = planned(tiny_llama, replace(CPU, **host), **keywords)
    assert (plan.engine, reason in plan.engine_reason) == (engine, True)


@pytest.mark.parametrize(
    ("layers", "saved", "has_bfloat16", "keywords", "engine"),
    [
        (24, "BF16", False, {}, "transformers"),
        (24, "F16", True, {}, "transformers"),
        (24, "BF16", True, {"dtype": "float32"}, "transformers"),
        (24, "BF16", True, {}, "openvino"),
        (24, "F32", False, {}, "openvino"),
        (24, "BF16", False, {"quantize": "int8"}, "openvino"),
        (2, "BF16", False, {}, "openvino"),
    ],
)
def test_a_large_model_goes_to_the_engine_that_keeps_it_in_16_bits(
    tmp_path, layers, saved, has_bfloat16, keywords, engine
):
    shape = {"hidden": 2048, "intermediate": 8192, "heads": 32, "kv_heads": 32}
    headers.sparse_llama(tmp_path, layers=layers, dtype=saved, **shape)
    host = replace(CPU, cpu_has_bfloat16=has_bfloat16, memory=10**11)
    assert planned(tmp_path, host, **keywords).engine == engine


def test_a_large_f16_gguf_file_goes_to_llama_cpp(tiny_llama, tiny_gguf, tmp_path, monkeypatch):
    f16 = ggufs.write_llama(tiny_llama, tmp_path / "f16.gguf", lambda _: GGMLQuantizationType.F16)
    assert planned(f16).engine == "openvino"
    monkeypatch.setattr("moorage.engines.openvino.spec.SMALL_MODEL_PARAMETERS", 1000)
    assert [planned(each).engine for each in (f16, tiny_gguf)] == ["llama.cpp", "openvino"]


def test_a_gguf_file_goes_to_openvino_only_on_a_cpu(tiny_gguf):
    assert planned(tiny_gguf).engine == "openvino"
    assert planned(tiny_gguf, replace(CPU, has_gpu=True)).engine == "llama.cpp"
    assert planned(tiny_gguf, llama_server="mine").engine == "llama.cpp"


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("gemma", {}, "not gemma"),
        ("mistral", {"sliding_window": 64}, "--max-context 64"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_what_openvino_would_compute_wrongly_is_never_given_to_it(
    tmp_path, model_type, changes, reason
):
    tiny.save_decoder(tmp_path, model_type, **changes)
    assert planned(tmp_path).engine == "transformers"
    finding = refusal(planned, tmp_path, engine="openvino")
    assert (finding.code, reason in finding.message) == ("engine-unsuited", True)


def test_openvino_gets_only_one_plain_adapter_and_only_when_asked(tiny_llama, tmp_path):
    tiny.save_adapter(plain := tmp_path / "plain", tiny.decoder(), tiny_llama)
    tiny.save_adapter(dora := tmp_path / "dora", tiny.decoder(), tiny_llama, use_dora=True)
    assert [planned(plain, engine=e).engine for e in ("auto", "openvino")] == [
        "transformers",
        "openvino",
    ]
    assert "plain LoRA" in refusal(planned, dora, engine="openvino").message
    named = {"engine": "openvino", "adapter": {"one": plain}}
    assert "between requests" in refusal(planned, tiny_llama, **named).message


def test_an_engine_that_is_not_installed_is_named(tiny_llama, missing):
    missing |= {"openvino", "vllm"}
    assert refusal(planned, tiny_llama, engine="openvino").fix == "pip install openvino gguf"
    for has_gpu, advice in (False, "openvino extra"), (True, "pip install vllm"):
        plan = planned(tiny_llama, replace(CPU, has_gpu=has_gpu))
        assert (plan.engine, advice in plan.engine_reason) == ("transformers", True)


def test_an_engine_is_refused_a_format_that_it_does_not_read(tiny_llama, tiny_gguf):
    def message(model, engine):
        return refusal(planned, model, engine=engine).message

    assert "runs in llama.cpp or OpenVINO" in message(tiny_gguf, "transformers")
    assert message(tiny_gguf, "vllm") == "vLLM is not given GGUF files here."
    assert message(tiny_llama, "llama.cpp").startswith("--engine llama.cpp: it is for GGUF files")


def test_an_option_of_one_engine_selects_it_and_is_refused_with_another(tiny_llama):
    assert planned(tiny_llama, tensor_parallel=2).engine == "vllm"
    finding = refusal(planned, tiny_llama, tensor_parallel=2, engine="openvino")
    assert "it is for vLLM, and the engine is openvino" in finding.message


def test_a_package_is_never_given_an_engine_that_it_cannot_install(tiny_llama):
    assert planned(tiny_llama, replace(CPU, has_gpu=True, is_packaged=True)).engine == (
        "transformers"
    )


def test_the_specs_import_no_engines_library():
    libraries = {"torch", "transformers", "openvino", "xllamacpp", "PIL", "httpx"}
    program = (
        "import sys; from moorage.engines.registry import all_engines; "
        f"print(len(all_engines()), *{libraries} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["4"]
