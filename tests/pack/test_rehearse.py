"""Whole rehearsals: a healthy package passes, and each broken one fails with its own finding."""

import json
import platform
import shutil
import tarfile
from importlib.metadata import version

import pytest
from safetensors.torch import load_file, save_file

import moorage
from moorage.artifact.cache import cache_root
from support import tiny
from support.checking import write
from support.processes import command
from support.scripts import with_script

pytestmark = pytest.mark.slow
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="--cpu emulates x86-64")


def pack(model, output, **options):
    return moorage.pack(model, target="sagemaker", output=output, **options)


def errors(rehearsal):
    found = [finding.code for finding in rehearsal.findings if finding.severity == "error"]
    assert found, f"{rehearsal}\n{rehearsal.log}"
    return found


def archived(folder):
    with tarfile.open(archive := folder.with_name("model.tar.gz"), "w:gz", dereference=True) as tar:
        tar.add(folder, ".")
    return archive


def environments():
    return set((cache_root() / "environments").iterdir())


def test_a_healthy_package_passes_and_the_next_reuses_its_environment(tiny_llama, tmp_path):
    package = pack(tiny_llama, tmp_path / "model.tar.gz")
    done = command("rehearse", package.path, "--instance", "ml.m5.large", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["findings"] == []
    assert report["answer"][0]["generated_text"]
    assert 0 < report["latency_seconds"] < report["startup_seconds"]
    assert 10**8 < report["peak_memory"] < report["memory_limit"]
    assert version("torch") in report["differences"][0]
    assert not any("namespaces" in difference for difference in report["differences"])

    built = environments()
    model = tiny.overflowing_in_float16(tiny.decoder())
    faulty = tiny.save(tmp_path / "faulty", model, tiny.tokenizer())
    rehearsal = moorage.rehearse(pack(faulty, tmp_path / "half", dtype="float16"))
    assert errors(rehearsal) == ["float16-overflow"]
    assert environments() == built


def test_a_healthy_package_passes_under_mlflows_server(tiny_gguf, tmp_path):
    package = moorage.pack(tiny_gguf, target="databricks", output=tmp_path / "package")
    rehearsal = moorage.rehearse(package)
    assert rehearsal.findings == (), rehearsal.log
    assert rehearsal.server == "mlflow models serve, with 4 workers"
    assert rehearsal.answer["choices"][0]["message"]["content"]
    assert (rehearsal.startup_limit, rehearsal.latency_limit) == (None, 597)
    assert rehearsal.peak_memory < rehearsal.memory_limit


@pytest.mark.extended
def test_only_an_adapter_without_effect_is_named(tiny_llama, tmp_path):
    adapters = {name: tmp_path / name for name in ("tuned", "idle")}
    for folder in adapters.values():
        tiny.save_adapter(folder, tiny.decoder(), tiny_llama)
    weights = load_file(file := adapters["idle"] / "adapter_model.safetensors")
    save_file({name: w * ("lora_B" not in name) for name, w in weights.items()}, file)
    package = pack(tiny_llama, tmp_path / "package", adapter=adapters, keep_adapters=True)
    (finding,) = moorage.rehearse(package).findings
    assert (finding.code, "With idle," in finding.message) == ("adapter-without-effect", True)


@pytest.mark.extended
def test_missing_shards_beside_an_adapter(tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.decoder(), max_shard_size="100KB")
    tiny.save(folder, tiny.tokenizer())
    tiny.save_adapter(folder, tiny.decoder(), "meta-llama/Llama-2-7b-chat-hf")
    for shard in sorted(folder.glob("model-*.safetensors"))[:-1]:
        shard.unlink()
    assert errors(moorage.rehearse(archived(folder)))[0] == "missing-shard"


@pytest.mark.extended
def test_a_stray_self(tiny_llama, tmp_path):
    script = "def predict_fn(self, data):\n    return self.model(data.pop('text1'))\n"
    folder = with_script(tmp_path / "model", script, tiny_llama)
    assert errors(moorage.rehearse(archived(folder)))[0] == "hook-signature"


def test_a_script_gets_its_own_requirements_and_no_others(tmp_path):
    script = """
        import importlib.util, six
        def model_fn(model_dir):
            return model_dir
        def predict_fn(data, model):
            return [model, data["word"], six.__version__, bool(importlib.util.find_spec("pytest"))]
    """
    folder = with_script(tmp_path / "model", script)
    write(folder, {"code/requirements.txt": "six==1.15.0\ntorch==2.0.0\n"})
    rehearsal = moorage.rehearse(folder, payload={"word": "ahoy"})
    assert rehearsal.answer == ["/opt/ml/model", "ahoy", "1.15.0", False], rehearsal.log


@pytest.mark.extended
def test_a_quantisation_that_is_no_method(tiny_llama):
    rehearsal = moorage.rehearse(tiny_llama, env={"HF_MODEL_QUANTIZE": "true"})
    assert errors(rehearsal) == ["invalid-variable"]


@pytest.mark.extended
def test_an_mlflow_model_that_opens_a_path_outside_itself(tiny_gguf, tmp_path):
    flavor = {"loader_module": "loader", "code": "code", "python_version": "3.12.1"}
    outside = shutil.copy(tiny_gguf, tmp_path / "model.gguf")
    files = {
        "MLmodel": {"flavors": {"python_function": flavor}},
        "requirements.txt": "mlflow-skinny\n",
        "code/loader.py": f"def _load_pyfunc(path):\n    return open({str(outside)!r})\n",
    }
    rehearsal = moorage.rehearse(write(tmp_path / "model", files))
    assert errors(rehearsal)[0] == "path-outside-model"


@on_x86
@pytest.mark.extended
def test_an_older_cpu_kills_the_engine(tiny_gguf, tmp_path):
    rehearsal = moorage.rehearse(pack(tiny_gguf, tmp_path / "package"), cpu="Nehalem")
    assert errors(rehearsal) == ["illegal-instruction"]
