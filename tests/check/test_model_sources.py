"""Archives, GGUF files, the Hub and S3, and damage to any of them."""

import io
import json
import shutil
import struct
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
from support.checking import faults, write
from support.headers import sparse_llama
from support.processes import command
from support.web import hub_of, web_server

SIZES = {"layers": 2, "hidden": 16, "intermediate": 32, "heads": 4, "kv_heads": 2, "vocabulary": 8}
STOCK = {"container": "4.49", "env": {"HF_TASK": "text-generation"}}
TGI = "huggingface-pytorch-tgi-inference:2.4.0-tgi3.0.1-gpu-py311-cu124-ubuntu22.04"


@pytest.fixture
def folder(tmp_path):
    return sparse_llama(tmp_path / "llama", **SIZES)


def packed(folder, top=".", mode="w:gz", entry=None, to=None):
    with tarfile.open(archive := folder.parent / "model.tar.gz", mode) as tar:
        tar.add(folder, top)
        if entry:
            tar.addfile(_link(entry, to) if to else tarfile.TarInfo(entry))
    return archive


def _link(name, to):
    link = tarfile.TarInfo(name)
    link.type, link.linkname = tarfile.SYMTYPE, to
    return link


def gguf(architecture="llama", kind="model"):
    """A header with one tensor of 32 floats."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    keys = {"general.architecture": architecture, "general.type": kind}
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys))
    header += b"".join(text(key) + struct.pack("<I", 8) + text(v) for key, v in keys.items())
    header += text("weight") + struct.pack("<IQIQ", 1, 32, 0, 0)
    return header + bytes(-len(header) % 32 + 128)


@pytest.mark.parametrize(
    ("packing", "under_moorage", "under_stock"),
    [
        ({}, None, None),
        ({"top": "llama"}, None, "model-in-subfolder"),
        ({"top": "opt/ml/model"}, "model-in-subfolder", "model-in-subfolder"),
        ({"mode": "w"}, "archive-not-gzip", "archive-not-gzip"),
        ({"entry": "../up"}, "unsafe-archive", "unsafe-archive"),
        ({"entry": "copy.json", "to": "config.json"}, None, "link-in-archive"),
        ({"entry": "vocab.txt", "to": "../../blobs/1"}, "unsafe-archive", "unsafe-archive"),
        ({"entry": "._model.safetensors"}, None, None),
    ],
)
def test_the_shape_of_an_archive(folder, packing, under_moorage, under_stock):
    archive = packed(folder, **packing)
    assert {*faults(archive)} == {under_moorage} - {None}
    assert {*faults(archive, **STOCK)} == {under_stock} - {None}


def test_tgi_opens_what_macos_adds(folder):
    archive = packed(folder, entry="._model.safetensors")
    assert "macos-metadata-files" in faults(archive, container=TGI)


def test_a_broken_archive_is_the_only_finding(folder):
    archive = packed(folder)
    for content in (archive.read_bytes()[:-4], archive.read_bytes()[:300], b""):
        archive.write_bytes(content)
        assert list(faults(archive)) == ["broken-archive"]
    shutil.move(shutil.make_archive(folder, "zip", folder), archive)
    assert "zip file" in faults(archive)["broken-archive"].message


@pytest.mark.parametrize(
    ("files", "options", "code"),
    [
        ({"m.gguf": gguf()}, {}, None),
        ({"m.gguf": gguf()}, STOCK, "wrong-weight-format"),
        ({"m.gguf": gguf()[:-1]}, {}, "truncated-weights"),
        ({"m.gguf": b"<html></html>"}, {}, "not-gguf"),
        ({"m.gguf": gguf("clip")}, {}, "wrong-gguf-role"),
        ({"m-00001-of-00002.gguf": gguf()}, {}, "missing-gguf-part"),
        ({"m-00001-of-00002.gguf": gguf(), "m-00002-of-00002.gguf": gguf()}, {}, None),
    ],
)
def test_gguf_files_and_their_folders(tmp_path, files, options, code):
    write(tmp_path, files)
    for path in (tmp_path, tmp_path / next(iter(files))):
        assert {*faults(path, **options)} == {code} - {None}


def test_gguf_models_and_adapters_are_told_apart(tmp_path):
    write(tmp_path, {"a.gguf": gguf(), "b.gguf": gguf(), "lora.gguf": gguf("qwen2", "adapter")})
    assert list(faults(tmp_path)) == ["gguf-not-chosen"]
    assert list(faults(tmp_path / "a.gguf", adapter=[f"{tmp_path}/lora.gguf"])) == [
        "adapter-mismatch"
    ]


@pytest.mark.parametrize(("more", "fails"), [("", True), (", gguf_file='m.gguf'", False)])
def test_from_pretrained_must_be_told_of_a_gguf_file(tmp_path, more, fails):
    script = f"from transformers import AutoModel\nAutoModel.from_pretrained('{tmp_path}/m'{more})"
    write(tmp_path, {"m/m.gguf": gguf(), "load.py": script})
    assert ("wrong-weight-format" in faults(tmp_path / "load.py")) == fails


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
    folder = sparse_llama(tmp_path_factory.mktemp("whole") / "llama", **SIZES)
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
    folder = sparse_llama(tmp_path_factory.mktemp("odd"), **SIZES, **{key: value})
    assert ModelFiles(take_snapshot(str(folder), None)).parameters
    moorage.check(folder, **STOCK)
