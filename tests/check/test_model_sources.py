"""Checking a model in an archive, on the Hub or in S3, and random damage to its files."""

import io
import json
import shutil
import tarfile
import tracemalloc

import boto3
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from moto.server import ThreadedMotoServer

import moorage
from moorage.artifact.archive import archive_snapshot
from moorage.artifact.locate import take_snapshot
from moorage.artifact.model_files import ModelFiles
from moorage.artifact.snapshot import EntryReader
from support.checking import faults
from support.headers import sparse_llama
from support.processes import command
from support.rules import TINY, gguf
from support.web import hub_of, web_server

STOCK = {"container": "4.49", "env": {"HF_TASK": "text-generation"}}


@pytest.fixture
def folder(tmp_path):
    return sparse_llama(tmp_path / "llama", **TINY)


def packed(folder, mode="w:gz"):
    with tarfile.open(archive := folder.parent / "model.tar.gz", mode) as tar:
        tar.add(folder, ".")
    return archive


def test_a_broken_archive_is_the_only_finding(folder):
    archive = packed(folder)
    for content in (archive.read_bytes()[:-4], archive.read_bytes()[:300], b""):
        archive.write_bytes(content)
        assert list(faults(archive)) == ["broken-archive"]
    shutil.move(shutil.make_archive(folder, "zip", folder), archive)
    assert "zip file" in faults(archive)["broken-archive"].message


def test_a_70b_model_is_measured_from_its_headers_even_with_a_shard_missing(tmp_path):
    sizes = {"layers": 80, "hidden": 8192, "intermediate": 28672, "heads": 64, "kv_heads": 8}
    sparse_llama(tmp_path, shards=15, **sizes)
    tracemalloc.start()
    whole = ModelFiles(take_snapshot(str(tmp_path), None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (whole.parameters, whole.dtype, peak < 5_000_000) == (68_976_648_192, "bfloat16", True)
    next(tmp_path.glob("*.safetensors")).unlink()
    assert ModelFiles(take_snapshot(str(tmp_path), None)).parameters == whole.parameters


def test_models_in_s3(folder, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        client = boto3.client("s3")
        client.create_bucket(Bucket="checked")
        objects = {f"a/{path.name}": path.read_bytes() for path in folder.iterdir()}
        objects |= {"b/model.tar.gz": packed(folder).read_bytes(), "c/m.gguf": gguf()}
        for key, content in objects.items():
            client.put_object(Bucket="checked", Key=key, Body=content)
        for key in ("a", "b/model.tar.gz", "c/m.gguf"):
            assert ModelFiles(take_snapshot(f"s3://checked/{key}", None)).parameters
        client.put_object(Bucket="checked", Key="a/model.safetensors", Body=b"cut off at last")
        assert list(faults("s3://checked/a/")) == ["truncated-weights"]
        with pytest.raises(moorage.MoorageError, match="path-not-found"):
            moorage.check("s3://checked/none")
    finally:
        server.stop()


def test_a_model_on_the_hub(folder, tmp_path):
    files, fetched = {path.name: path.read_bytes() for path in folder.iterdir()}, set()
    files["model.safetensors"] = files["model.safetensors"][:-1]
    files |= {"pytorch_model.bin": b"a second copy", "code/inference.py": b"def model_fn(d): ..."}

    def codes(token):
        env = {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": token,
        }
        answer = command("check", "acme/tiny", "--revision", "v2", "--json", env=env)
        return {finding["code"] for finding in json.loads(answer.stdout)["findings"]}

    with web_server(hub_of(files, fetched)) as url:
        assert codes("") == {"model-unreachable"}
        assert codes("hf_test") >= {"truncated-weights", "script-not-run"}
    assert "pytorch_model.bin" not in fetched


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = sparse_llama(tmp_path_factory.mktemp("whole") / "llama", **TINY)
    weights, tar = (
        (folder / "model.safetensors").read_bytes(),
        packed(folder, mode="w").read_bytes(),
    )
    return {
        "m.safetensors": weights,
        "m.gguf": gguf(),
        "tar": tar,
        "gz": packed(folder).read_bytes(),
    }


@given(
    st.sampled_from(["m.safetensors", "m.gguf", "tar", "gz"]),
    st.integers(0, 2500),
    st.binary(max_size=8),
    st.booleans(),
)
def test_damage_never_ends_in_a_traceback(originals, name, at, junk, cut):
    whole = originals[name]
    at %= len(whole)
    content = whole[:at] + junk + (b"" if cut else whole[at + len(junk) :])
    if name.startswith("m."):
        entry = EntryReader("m").read(name, len(content), lambda: io.BytesIO(content))
        assert entry.fault or entry.gguf or entry.tensors
    else:
        model = ModelFiles(archive_snapshot("m.tar.gz", io.BytesIO(content)))
        assert model.parameters or model.snapshot.faults or not model.has_all_tensors


@settings(max_examples=40)
@given(
    st.sampled_from(
        [
            *("architectures", "model_type", "vocab_size", "num_hidden_layers", "text_config"),
            *("auto_map", "eos_token_id", "num_attention_heads", "torch_dtype", "chat_template"),
        ]
    ),
    st.sampled_from([None, 0, -1, 10**12, "x", [], [[]], {"a": 1}, True]),
)
def test_odd_values_in_a_config_do_not_stop_the_reading(tmp_path_factory, key, value):
    folder = sparse_llama(tmp_path_factory.mktemp("odd"), **TINY, **{key: value})
    assert ModelFiles(take_snapshot(str(folder), None)).parameters
    moorage.check(folder, **STOCK)
