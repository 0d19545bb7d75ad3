"""Examples for the rules of `check`: a few changes to a healthy model, and the code to expect.

    test_examples = examples(
        pair("missing-shard", sharded, bad=drop("model-00001-of-00002.safetensors")),
    )

Every example starts from a tiny Llama that gives no finding, and applies its steps in order. A
step is a dict of options for `check`, a function of the `Workspace`, or a list of steps.
"""

import json
import os
import shutil
import struct
import tarfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import moorage
from support.checking import write
from support.headers import llama_shapes, sparse_llama, sparse_safetensors

TINY = {"layers": 2, "hidden": 16, "intermediate": 32, "heads": 4, "kv_heads": 2, "vocabulary": 8}
SEVEN_B = {"layers": 32, "hidden": 4096, "intermediate": 11008, "heads": 32, "kv_heads": 32}
SHAPES = llama_shapes(**TINY)
WEIGHTS = "model.safetensors"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5000\n"

STOCK = {"container": "4.51"}
TGI = {
    "container": "huggingface-pytorch-tgi-inference:2.7.0-tgi3.3.6-gpu-py311-cu124-ubuntu22.04",
    "env": {"HF_MODEL_ID": "/opt/ml/model"},
}


@dataclass
class Workspace:
    """The model's folder, and the arguments for `check`."""

    model: Path
    paths: list[Path]
    options: dict = field(default_factory=dict)

    def apply(self, step):
        if isinstance(step, dict):
            self.options |= step | {"env": self.options.get("env", {}) | step.get("env", {})}
        elif isinstance(step, list | tuple):
            for each in step:
                self.apply(each)
        else:
            step(self)


def check(folder, *steps):
    """The findings of `moorage.check` after these steps."""
    model = sparse_llama(folder / "model", **TINY)
    workspace = Workspace(model, [model])
    workspace.apply(steps)
    findings = moorage.check(*workspace.paths, **workspace.options).findings
    assert [str(finding) for finding in findings if finding.code == "rule-failed"] == []
    return findings


@dataclass(frozen=True)
class Example:
    code: str
    fails: bool
    steps: tuple
    says: str = ""

    def verify(self, folder):
        findings = check(folder, *self.steps)
        # Notes about other things, such as a memory estimate, come with healthy models too.
        found = [each for each in findings if each.code == self.code or each.severity != "note"]
        report = "\n".join(map(str, found)) or "no finding"
        expected = {self.code} if self.fails else set()
        assert {each.code for each in found} == expected, f"expected {expected or 'none'}: {report}"
        assert self.says in report, f"expected the words {self.says!r}: {report}"


def fails(code, *steps, says=""):
    """The steps give this code, with the words `says`, and no other error or warning."""
    return [Example(code, True, steps, says)]


def passes(code, *steps):
    """A near miss of this code: the steps give neither it nor any other error or warning."""
    return [Example(code, False, steps)]


def pair(code, *steps, bad=(), good=(), says=""):
    """Both at once: the steps fail when `bad` follows them, and pass when `good` does."""
    return fails(code, *steps, bad, says=says) + passes(code, *steps, good)


def examples(*groups):
    """A test of each example. `tests/rules/test_completeness.py` reads them from it."""
    listed = [example for group in groups for example in group]
    ids = [f"{each.code}-{'fails' if each.fails else 'passes'}" for each in listed]

    @pytest.mark.parametrize("example", listed, ids=ids)
    def test(example, tmp_path):
        example.verify(tmp_path)

    test.examples = listed
    return test


# Steps that set options.


def env(**variables):
    return {"env": variables}


def container(name):
    return {"container": name}


def instance(name):
    return {"instance": name}


def payload(body):
    return {"payload": body}


def ignore(*codes):
    """For other findings that the example cannot avoid."""
    return {"ignore": codes}


def path_option(option, name):
    """An option whose value is a path. Like every name below, it starts at the model's folder."""
    return lambda workspace: workspace.apply({option: str((workspace.model / name).resolve())})


# Steps that say which paths are checked.


def only(name):
    def step(workspace):
        workspace.paths = [(workspace.model / name).resolve()]

    return step


def script(content, name="script.py"):
    """A file beside the model's folder, which is checked with it."""
    return lambda workspace: workspace.paths.insert(
        0, write(workspace.model.parent, {name: content}) / name
    )


def script_alone(content):
    return [script(content), only("../script.py")]


def archive(top=".", mode="w:gz", entry=None, link_to=None):
    """The model as ../model.tar.gz, with one more `entry` that is empty or a link."""

    def step(workspace):
        workspace.paths = [workspace.model.parent / "model.tar.gz"]
        with tarfile.open(workspace.paths[0], mode) as tar:
            tar.add(workspace.model, top)
            if entry:
                info = tarfile.TarInfo(entry)
                if link_to:
                    info.type, info.linkname = tarfile.SYMTYPE, link_to
                tar.addfile(info)

    return step


# Steps that change files.


def put(name, content):
    return lambda workspace: write(workspace.model, {name: content})


def drop(name):
    return lambda workspace: (workspace.model / name).unlink()


def move(name, to):
    return lambda workspace: os.renames(workspace.model / name, workspace.model / to)


def truncate(name, length):
    return lambda workspace: os.truncate(workspace.model / name, length)


def link(name, target):
    return lambda workspace: (workspace.model / name).symlink_to(target)


def update(name, /, **changes):
    """Set keys of a JSON file."""

    def step(workspace):
        path = workspace.model / name
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes)
        )

    return step


def edit(old, new, name="../script.py"):
    def step(workspace):
        text = (workspace.model / name).read_text()
        assert old in text, f"{name} does not hold {old!r}"
        (workspace.model / name).write_text(text.replace(old, new))

    return step


def config(**changes):
    return update("config.json", **changes)


def handler(text):
    return put("code/inference.py", text)


def requirements(text):
    return put("code/requirements.txt", text)


def tensors(shapes, name=WEIGHTS):
    return lambda workspace: sparse_safetensors(workspace.model / name, shapes)


def added_token(content, id_, special=True, **roles):
    added = {str(id_): {"content": content, "special": special}}
    return update("tokenizer_config.json", added_tokens_decoder=added, **roles)


def empty(workspace):
    shutil.rmtree(workspace.model)
    workspace.model.mkdir()


def llama(name=".", **sizes):
    """Another Llama in the model's place, or in another folder."""
    build = [lambda workspace: sparse_llama(workspace.model / name, **TINY | sizes)]
    return [empty, *build] if name == "." else build


sharded = llama(shards=2)


def pickled(workspace):
    (workspace.model / WEIGHTS).unlink()
    with zipfile.ZipFile(workspace.model / "pytorch_model.bin", "w") as file:
        file.writestr("archive/data.pkl", b"never read" * 500)


def lora(layer=0, width=16, rank=4, extra=(), **changes):
    """An adapter for the tiny Llama, in the model's folder."""
    prefix = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
    shapes = {f"{prefix}.lora_A.weight": [rank, width], f"{prefix}.lora_B.weight": [16, rank]}
    described = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"]}
    return [
        tensors(shapes | dict(extra), "adapter_model.safetensors"),
        put("adapter_config.json", described | changes),
    ]


def gguf(architecture="llama", kind="model"):
    """The bytes of a GGUF file with one tensor of 32 floats."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    keys = {"general.architecture": architecture, "general.type": kind}
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys))
    header += b"".join(text(key) + struct.pack("<I", 8) + text(v) for key, v in keys.items())
    header += text("weight") + struct.pack("<IQIQ", 1, 32, 0, 0)
    return header + bytes(-len(header) % 32 + 128)
