"""The signature in a package's MLmodel file."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from moorage.catalog.tasks import Task
from moorage.server.mlflow import INPUT_COLUMNS
from moorage.server.openai_bodies import ChatBody, CompletionBody, EmbeddingBody
from moorage.tasks.messages import ChatMessage
from moorage.tasks.parameters import (
    EmbeddingParameters,
    TextParameters,
    pipeline_parameters,
)

Json = dict[str, Any]

_TYPES = {"boolean": "boolean", "integer": "long", "number": "double", "string": "string"}
# These cannot be params: three are the input itself, and the others have two types.
_ONLY_COLUMNS = ("messages", "prompt", "input", "logprobs", "tool_choice")
_CHAT_ANSWER = ("id", "object", "created", "model", "choices", "usage")


def signature(task: Task) -> dict[str, str]:
    """MLflow drops whatever a signature does not name, so this one names every key."""
    fields = dict(_fields(task))
    # A bare list of messages becomes a row for each. A bare text is in the column numbered 0,
    # and a list of lists can be detected only by the column numbered 1.
    message = ChatMessage.model_fields if task.generates else ()
    names: list[str | int] = [0, 1, "inputs", "parameters", *INPUT_COLUMNS, *message, *fields]
    # MLflow keeps one body as one row only if some column is an array.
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
    """A column has no type, since MLflow would refuse an integer that only some rows have."""
    return {"type": "any", "name": name, "required": False}


def _param(name: str, field: Json) -> Json | None:
    """It is None for a type that params cannot hold. Each default stands for 'not given'."""
    field = field.get("anyOf", [field])[0]
    listed = field.get("type") == "array"
    if kind := _TYPES.get((field["items"] if listed else field).get("type")):
        form: Json = {"default": [], "shape": [-1]} if listed else {"default": None, "shape": None}
        return {"name": name, "type": kind} | form
    return None
