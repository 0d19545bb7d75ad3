"""A package carries its draft model, and every command takes `--draft` or refuses it."""

import json
import shutil

import pytest

import moorage
from moorage.core.options import ModelOptions
from moorage.tables.journal import model_settings
from moorage.tables.spark.executor import with_absolute_paths
from support import tiny
from support.checking import faults
from support.running import invoke, plan_for, refusal, served
from support.scripts import with_script

TARGETS = ["sagemaker", "databricks"]


@pytest.fixture
def small(tmp_path):
    return tiny.save_decoder(tmp_path / "small", num_hidden_layers=1)


def manifest(package):
    return json.loads((package.path / "moorage.json").read_text())


@pytest.mark.parametrize("target", TARGETS)
def test_a_package_serves_with_its_draft_model(tiny_llama, small, tmp_path, target):
    package = moorage.pack(tiny_llama, target=target, output=tmp_path / "out", draft=small)
    shutil.rmtree(small)
    assert manifest(package)["format"] == 2
    assert faults(package) == {}
    instance = {"sagemaker": "ml.m5.large", "databricks": "CPU"}[target]
    assert "for the draft model" in str(moorage.check(package, instance=instance))
    with served(tiny_llama) as plain, served(package) as client:
        assert "drafts by small" in client.get("/v1/models").json()["data"][0]["engine"]
        answers = [invoke(each, "The boat", max_new_tokens=8) for each in (plain, client)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("target", TARGETS)
def test_a_gguf_draft_model_is_packed_and_packed_again(tiny_gguf, tmp_path, target):
    small = shutil.copy(tiny_gguf, tmp_path / "small.gguf")
    first = moorage.pack(tiny_gguf, target=target, output=tmp_path / "first", draft=small)
    assert faults(first) == {}
    second = moorage.pack(first, target="sagemaker", output=tmp_path / "second")
    plan = plan_for(second)
    assert plan.model.parts == (second.path / "tiny.gguf",)
    assert plan.draft.model.parts == (second.path / "moorage-draft/small.gguf",)


def test_an_archive_with_a_script_keeps_one_draft_model(tiny_llama, small, tmp_path):
    source = with_script(tmp_path / "source", "def predict_fn(data, model): return 1", tiny_llama)
    first = moorage.pack(source, target="sagemaker", output=tmp_path / "a.tar.gz", draft=small)
    assert faults(first) == {}
    second = moorage.pack(first, target="sagemaker", output=tmp_path / "out", draft=tiny_llama)
    assert [each.name for each in (second.path / "moorage-draft").iterdir()] == ["tiny-llama"]


def test_a_package_without_one_is_still_of_format_1(tiny_llama, tmp_path):
    written = manifest(moorage.pack(tiny_llama, target="sagemaker", output=tmp_path / "out"))
    assert written["format"] == 1
    assert "draft" not in written


def test_a_missing_or_changed_draft_model_is_reported(tiny_llama, small, tmp_path):
    assert refusal(moorage.check, tiny_llama, draft=tmp_path / "gone").code == "path-not-found"
    package = moorage.pack(tiny_llama, target="sagemaker", output=tmp_path / "out", draft=small)
    (package.path / "moorage-draft/small/model.safetensors").write_bytes(b"")
    assert "damaged-package" in faults(package)
    assert refusal(plan_for, package).code == "damaged-package"


def test_a_script_that_loads_the_model_refuses_it(tiny_llama, small, tmp_path):
    source = with_script(tmp_path / "source", "def model_fn(model_dir): ...", tiny_llama)
    found = refusal(moorage.pack, source, target="sagemaker", output=tmp_path / "out", draft=small)
    assert "--draft" in found.message


def test_a_batch_resumes_with_or_without_it_and_executors_find_it(tiny_llama, small, monkeypatch):
    plain, drafted = plan_for(tiny_llama), plan_for(tiny_llama, draft=small)
    assert model_settings(plain.model, plain.options) == model_settings(
        drafted.model, drafted.options
    )
    monkeypatch.chdir(small.parent)
    assert with_absolute_paths(ModelOptions("model", draft="small")).draft == str(small)
