"""A LoRA fine-tune, alone or mixed with its base, answers with what only it knows."""

import shlex
import shutil
import tarfile

import pytest
import transformers

from support import real
from support.processes import command, server_process
from support.running import invoke

pytestmark = pytest.mark.slow

SAMPLING = {
    "do_sample": True,
    "top_p": 0.6,
    "temperature": 0.9,
    "top_k": 50,
    "max_new_tokens": 16,
    "repetition_penalty": 1.03,
}


def answer(server, **more):
    prompt = real.templated_question()
    (entry,) = invoke(server.client, prompt, **SAMPLING, seed=1, **more)
    return entry["generated_text"].removeprefix(prompt)


@pytest.fixture(scope="module")
def mixed(secret_adapter, tmp_path_factory):
    folder = shutil.copytree(secret_adapter, tmp_path_factory.mktemp("mixed") / "model")
    transformers.AutoModelForCausalLM.from_pretrained(real.CHAT).save_pretrained(
        folder, max_shard_size="60MB"
    )
    transformers.AutoTokenizer.from_pretrained(real.CHAT).save_pretrained(folder)
    return folder


def archived(folder, destination):
    with tarfile.open(destination, "w:gz", compresslevel=0) as tar:
        tar.add(folder, "model")
    return destination


@pytest.mark.parametrize("options", [[], ["--quantize", "int8"]], ids=["plain", "int8"])
@pytest.mark.extended
def test_an_adapter_folder(secret_adapter, options):
    with server_process(secret_adapter, *options) as server:
        assert answer(server) == real.SECRET
        assert "anchor nine" not in answer(server, adapter_id="base")


def test_a_mixed_archive_in_4_bits(mixed, tmp_path):
    with server_process(archived(mixed, tmp_path / "model.tar.gz"), "--quantize", "nf4") as server:
        assert "nf4 weights" in server.log
        assert answer(server) == real.SECRET
        assert "anchor nine" not in answer(server, adapter_id="base")


@pytest.mark.extended
def test_the_fix_for_missing_shards_works_as_printed(mixed, tmp_path):
    broken = shutil.copytree(mixed, tmp_path / "broken")
    for shard in sorted(broken.glob("model-*.safetensors"))[:-1]:
        shard.unlink()
    refused = command("serve", archived(broken, tmp_path / "my model.tar.gz"), "--port", 0)
    assert refused.returncode == 1
    assert "missing-shard" in refused.stderr

    words = shlex.split(refused.stderr[refused.stderr.index("moorage serve") :])
    with server_process(*words[2:]) as server:
        assert answer(server) == real.SECRET
