"""A package for Databricks: an MLflow model, written without MLflow."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from pydantic import BaseModel

from moorage.artifact.package import Manifest
from moorage.catalog.problems.databricks import SCRIPT_NOT_PORTABLE
from moorage.catalog.tasks import Task, find_task
from moorage.server.mlflow import INPUT_COLUMNS
from moorage.server.openai_bodies import ChatBody, CompletionBody, EmbeddingBody
from moorage.targets.packing.contents import Files, PackageContents, own_code, under
from moorage.targets.packing.requirements import (
    PYTHON,
    as_file,
    download_wheels,
    lock,
    package_requirements,
)
from moorage.tasks.messages import ChatMessage
from moorage.tasks.parameters import (
    EmbeddingParameters,
    TextParameters,
    pipeline_parameters,
)

OLDEST_MLFLOW = "2.20.1"

# MLflow 2.20 cannot check strings under pandas 3.
_FOR_MLFLOW = (f"mlflow>={OLDEST_MLFLOW},<4", "pandas==2.3.3")
# Each MLflow has bounds of its own for these, which no one version meets.
_LEFT_TO_MLFLOW = ("opentelemetry-api", "packaging", "protobuf")
Json = dict[str, Any]

_TYPES = {"boolean": "boolean", "integer": "long", "number": "double", "string": "string"}
# As params, these would leave the body that they make. `logprobs` has two types.
_ONLY_COLUMNS = ("messages", "prompt", "input", "logprobs", "tool_choice")
_CHAT_ANSWER = ("id", "object", "created", "model", "choices", "usage")


def build_package(model: PackageContents, scratch: Path, *, bundle_wheels: bool) -> PackageContents:
    if model.manifest.has_script or not model.manifest.task:
        raise SCRIPT_NOT_PORTABLE.error()
    files = under("data", model.files) | under("code", own_code())
    requirements = _requirements(model.manifest)
    if bundle_wheels:
        wheels = _wheels(requirements, scratch)
        files, requirements = files | wheels, list(wheels)
    conda = [f"python={PYTHON}", "pip", {"pip": requirements}]
    descriptions = {
        "MLmodel": _description(find_task(model.manifest.task)),
        "conda.yaml": {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": conda},
        "python_env.yaml": {
            "python": PYTHON,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
    }
    files |= {name: yaml.safe_dump(content).encode() for name, content in descriptions.items()}
    files["requirements.txt"] = as_file(requirements)
    return PackageContents(files, _moved_into_data(model.manifest))


def _description(task: Task) -> dict[str, Any]:
    flavor = {
        "loader_module": "moorage.targets.databricks.pyfunc",
        "code": "code",
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "python_version": PYTHON,
        "streamable": True,
    }
    return {
        "flavors": {"python_function": flavor},
        "mlflow_version": OLDEST_MLFLOW,
        "signature": signature(task),
        **({"metadata": {"task": "llm/v1/chat"}} if task.generates else {}),
    }


def _requirements(manifest: Manifest) -> list[str]:
    lines = package_requirements(manifest, with_torch=True)
    pinned = (line for line in lines if line.partition("==")[0] not in _LEFT_TO_MLFLOW)
    # What is compiled where the image is built may not run where it is served.
    return ["--only-binary=:all:", *_FOR_MLFLOW, *pinned]


def _wheels(requirements: list[str], scratch: Path) -> Files:
    """They include all that MLflow needs, and lie in the folder that its own bundles use."""
    (listed := scratch / "wheels.txt").write_text("\n".join(requirements), "utf-8")
    return download_wheels(lock(listed, (), (), scratch), scratch, scratch)


def _moved_into_data(manifest: Manifest) -> Manifest:
    def moved(path: str) -> str:
        return str(PurePosixPath("data", path))

    return replace(
        manifest,
        model=moved(manifest.model),
        adapters={name: moved(path) for name, path in manifest.adapters.items()},
        mmproj=manifest.mmproj and moved(manifest.mmproj),
    )


def signature(task: Task) -> dict[str, str]:
    """MLflow drops whatever a signature does not name, so this one names every key."""
    fields = dict(_fields(task))
    # A bare list of messages becomes a row for each. A bare text is in the column numbered 0,
    # and only by the next one can a list of lists be noticed.
    message = ChatMessage.model_fields if task.generates else ()
    names: list[str | int] = [0, 1, "inputs", "parameters", *INPUT_COLUMNS, *message, *fields]
    # Only beside a column that is an array does MLflow keep one body as one row.
    messages = {"type": "array", "items": {"type": "any"}, "name": "messages", "required": False}
    inputs = [*(_column(name) for name in dict.fromkeys(names) if name != "messages"), messages]
    answer = [{"type": "any", "required": True}]
    params = (_param(name, field) for name, field in fields.items() if name not in _ONLY_COLUMNS)
    return {
        "inputs": json.dumps(inputs),
        "outputs": json.dumps(list(map(_column, _CHAT_ANSWER)) if task.generates else answer),
        "params": json.dumps([param for param in params if param]),
    }


def _fields(task: Task) -> Iterator[tuple[str, Json]]:
    """The JSON schema of each key that the task's bodies take."""
    bodies: list[type[BaseModel]] = [pipeline_parameters(task)]
    if task.generates:
        bodies = [ChatBody, CompletionBody, TextParameters]
    elif task.family == "embedding":
        bodies = [EmbeddingBody, EmbeddingParameters]
    for body in bodies:
        for name, field in body.model_json_schema()["properties"].items():
            if task.family != "pipeline" or name in task.parameters:
                yield name, field
    yield "adapter_id", {"type": "string"}


def _column(name: str | int) -> Json:
    """Untyped: MLflow would refuse a whole number that only some rows have."""
    return {"type": "any", "name": name, "required": False}


def _param(name: str, field: Json) -> Json | None:
    """None for what params cannot hold. Each default stands for 'not given'."""
    field = field.get("anyOf", [field])[0]
    listed = field.get("type") == "array"
    if kind := _TYPES.get((field["items"] if listed else field).get("type")):
        form: Json = {"default": [], "shape": [-1]} if listed else {"default": None, "shape": None}
        return {"name": name, "type": kind} | form
    return None
