"""`deploy --engine vllm`. The image cannot run here, so one test gives its variables to vLLM."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import boto3
import httpx
import pytest

from moorage.worker.children import kill_group
from support import tiny, vllm
from support.deployed import BUCKET, ROLE, deploy, left, stored
from support.processes import command, eventually
from support.running import refusal
from support.scripts import with_script

GPU = {"engine": "vllm", "instance": "ml.g5.xlarge"}


def container(aws):
    (model,) = aws.things["Model"].values()
    return model["PrimaryContainer"]


def uploaded():
    return {key.split("/", 4)[4]: key for key in stored()}


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "tuned"
    tiny.save_adapter(folder, tiny.decoder(), tiny_llama)
    return folder


def test_a_dry_run_shows_the_image_its_variables_and_its_bodies(aws, tiny_llama):
    where = "--target", "sagemaker", "--name", "chat", "--role", ROLE, "--region", "eu-west-1"
    asked = "--tensor-parallel", 2, "--max-context", 512, "--env", "SM_VLLM_MAX_NUM_SEQS=7"
    ended = command("deploy", tiny_llama, *where, *asked, "--dry-run", "--json")
    assert ended.returncode == 0, ended.stderr
    shown = json.dumps(json.loads(ended.stdout))
    for part in (
        "763104351884.dkr.ecr.eu-west-1.amazonaws.com/vllm:0.27.1-gpu-py312-cu130",
        '"InferenceAmiVersion": "al2023-ami-sagemaker-inference-gpu-4-1"',
        '"InstanceType": "ml.g4dn.12xlarge"',
        '"SM_VLLM_TENSOR_PARALLEL_SIZE": "2"',
        '"SM_VLLM_MAX_MODEL_LEN": "512"',
        '"SM_VLLM_MAX_NUM_SEQS": "7"',
        '"SM_VLLM_DTYPE": "float32"',
        "Bodies: OpenAI's only",
    ):
        assert part in shown
    assert "PYTHONPATH" not in shown
    assert not aws.calls


def test_only_what_vllm_reads_is_uploaded(aws, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "requirements.txt").write_text("torch==1.0\n")
    first = deploy(model, **GPU)
    assert {*uploaded()} == {path.name for path in tiny_llama.iterdir()} | {"moorage.json"}
    assert first.request == "moorage invoke chat --target sagemaker Hello"
    assert not deploy(model, **GPU).changed


@pytest.mark.slow
@pytest.mark.extended
def test_a_lone_adapter_is_merged(aws, adapter):
    deploy(adapter, **GPU)
    assert not any("adapter" in name for name in uploaded())
    assert "SM_VLLM_CONFIG" not in container(aws)["Environment"]


def test_an_adapter_that_would_be_passed_over_is_refused(aws, tiny_llama, adapter):
    finding = refusal(deploy, tiny_llama, adapter=[str(adapter), f"named={adapter}"], **GPU)
    assert "answers from the base" in finding.message
    assert left(aws) == ([], set(), [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"instance": "ml.m5.large"}, "needs a T4"),
        ({"instance": "ml.p3.2xlarge"}, "needs a T4"),
        ({"tensor_parallel": 2}, "it has 1 GPU"),
        ({"tensor_parallel": 3}, "among 3 devices"),
        ({"instance": None, "mode": "serverless"}, "no GPU"),
        ({"quantize": "nf4"}, "bitsandbytes"),
        ({"vllm": "vllm"}, "AWS's image"),
    ],
)
def test_what_the_image_cannot_do_is_refused_at_once(aws, tiny_llama, options, words):
    assert words in refusal(deploy, tiny_llama, dry_run=True, **GPU | options).message


def test_a_script_is_refused_since_the_image_would_not_run_it(aws, tiny_llama, tmp_path):
    scripted = with_script(tmp_path, "def predict_fn(data, model):\n    return 1", tiny_llama)
    assert "inference.py" in refusal(deploy, scripted, dry_run=True, **GPU).message


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.extended
def test_vllm_serves_what_was_uploaded_with_the_variables_as_flags(aws, tmp_path):
    base = tiny.save_decoder(tmp_path / "base", template=None, **vllm.SHAPE)
    for seed in 1, 2:
        tiny.save_adapter(tmp_path / str(seed), tiny.decoder(**vllm.SHAPE), base, seed)
    deploy(base, adapter=[f"one={tmp_path / '1'}", f"two={tmp_path / '2'}"], **GPU)

    top, socket = tmp_path / "model", str(tmp_path / "s")
    for name, key in uploaded().items():
        content = boto3.client("s3").get_object(Bucket=BUCKET, Key=key)["Body"].read()
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content.replace(b"/opt/ml/model", bytes(top)))
    given = {
        k: v.replace("/opt/ml/model", str(top)) for k, v in container(aws)["Environment"].items()
    }
    flags = [
        word
        for name, value in given.items()
        if name.startswith("SM_VLLM_")
        for word in (f"--{name.removeprefix('SM_VLLM_').lower().replace('_', '-')}", value)
    ]
    entry = Path(vllm.COMMAND).with_name("python"), "-m", "vllm.entrypoints.openai.api_server"
    process = subprocess.Popen(
        [*entry, *flags, "--uds", socket, "--enforce-eager"],
        env=os.environ | given | vllm.VARIABLES,
        start_new_session=True,
    )
    try:
        eventually(lambda: Path(socket).exists() or process.poll() is not None, 900)
        transport = httpx.HTTPTransport(uds=socket, retries=12)
        with httpx.Client(transport=transport, base_url="http://localhost", timeout=400) as client:

            def answer(**body):
                body |= {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
                response = client.post("/invocations", json=body | {"temperature": 0})
                return response.raise_for_status().json()["choices"][0]["message"]["content"]

            assert len({answer(), answer(model="one"), answer(model="two")}) == 3
            assert client.post("/invocations", json={"inputs": "Hi"}).status_code == 400
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            kill_group(process)


def test_a_draft_model_is_uploaded_and_named_in_the_config(aws, tiny_llama):
    deploy(tiny_llama, draft=tiny_llama, **GPU)
    files, variables = uploaded(), container(aws)["Environment"]
    assert "moorage-draft/tiny-llama/model.safetensors" in files
    key = files[variables["SM_VLLM_CONFIG"].removeprefix("/opt/ml/model/")]
    flags = json.load(boto3.client("s3").get_object(Bucket=BUCKET, Key=key)["Body"])
    speculation = json.loads(flags["speculative-config"])
    assert speculation["model"] == "/opt/ml/model/moorage-draft/tiny-llama"
