"""The requests of a rehearsal."""

import base64
import io
import json
import math
import struct
import wave
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moorage.artifact.package import Manifest
from moorage.catalog.tasks import Task, find_task
from moorage.checks.context import CheckContext, Deployment
from moorage.core.findings import MoorageError
from moorage.targets.rehearsal.stage import Body, Scene

# A beginning that any model goes on with, whether it was tuned for chat or not.
_OPENING = "The three largest harbours in the world are"
_TEXT = "The boat left the harbour of Lisbon at dawn, and came back at night full of fish."
_QUESTION = "What is in this picture?"
_LABELS = {"candidate_labels": ["a boat", "a house"]}
_NEW_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Described:
    """What a request is made from, where nothing is being rehearsed."""

    context: CheckContext
    manifest: Manifest | None


def given_body(given: Deployment) -> Body | None:
    if not given.payloads:
        return None
    payload = given.payloads[0]
    if not isinstance(payload.body, bytes):
        return as_body(payload.body)
    kind = payload.content_type or "application/octet-stream"
    return Body(Path(payload.location).read_bytes(), kind)


def task_of(scene: Scene | Described) -> Task | None:
    model = scene.context.model
    names = (
        scene.context.deployment.env.get("HF_TASK"),
        scene.manifest and scene.manifest.task,
        model and model.whole.task,
    )
    try:
        return next((find_task(str(name)) for name in names if name), None)
    except MoorageError:
        return None  # The server will say what it makes of that name.


def as_body(value: Any) -> Body:
    return Body(json.dumps(value).encode())


def toolkit_body(scene: Scene | Described) -> dict[str, Any]:
    """One that both the stock toolkit and Moorage take for the task."""
    task = task_of(scene)
    if task is None:
        return {"inputs": _TEXT}
    body: dict[str, Any] = {"inputs": _inputs(task, scene), "parameters": {}}
    if task.generates:
        body["parameters"]["max_new_tokens"] = _NEW_TOKENS
    if "candidate_labels" in task.parameters:
        body["parameters"] |= _LABELS
    return body


def chat_body(scene: Scene | Described) -> dict[str, Any]:
    """OpenAI's form, for a model that generates."""
    task, model = task_of(scene), scene.context.model
    content: Any = "Name three large harbours."
    if task and task.medium == "image":
        picture = {"url": f"data:image/png;base64,{_picture()}"}
        content = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": _QUESTION}]
    elif model and not model.whole.chat_template:
        return {"prompt": _OPENING, "max_tokens": _NEW_TOKENS, "temperature": 0}
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": _NEW_TOKENS, "temperature": 0}


def adapter_bodies(scene: Scene | Described) -> dict[str, dict[str, Any]]:
    """By adapter, after "base": bodies whose answers differ if the weights differ at all."""
    task, model = task_of(scene), scene.context.model
    beside = ["the adapter"] if model and model.adapter_config is not None else []
    names = list(scene.manifest.adapters) if scene.manifest else beside
    if not names or not task:
        return {}
    body = toolkit_body(scene)
    if task.generates:
        body["parameters"] |= {"do_sample": False, "details": True}
    if body["inputs"] == _OPENING:
        # What is cached of the first request would round differently.
        body["inputs"] = "A ship needs"

    def choosing(name: str) -> dict[str, Any]:
        chosen = {} if name in beside else {"adapter_id": name}
        return body | {"parameters": body["parameters"] | chosen}

    return {name: choosing(name) for name in ("base", *names)}


def _inputs(task: Task, scene: Scene | Described) -> Any:
    if task.name == "visual-question-answering":
        return {"image": _picture(), "question": _QUESTION}
    if task.medium != "text":
        return _picture() if task.medium == "image" else _tone()
    if task.name == "fill-mask":
        config = scene.context.model.tokenizer_config if scene.context.model else {}
        mask = config.get("mask_token") or "[MASK]"
        return f"The boat left the {mask['content'] if isinstance(mask, dict) else mask} at dawn."
    return {
        "text-generation": _OPENING,
        "question-answering": {"question": "When did the boat leave?", "context": _TEXT},
        "sentence-similarity": {"source_sentence": _TEXT, "sentences": [_OPENING]},
    }.get(task.name, _TEXT)


def _picture() -> str:
    from PIL import Image

    image, file = Image.new("RGB", (128, 128), "white"), io.BytesIO()
    image.paste("red", (32, 32, 96, 96))
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _tone() -> str:
    rate, file = 16_000, io.BytesIO()
    samples = (int(8000 * math.sin(2 * math.pi * 440 * n / rate)) for n in range(rate))
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, rate, "NONE", ""))
        sound.writeframes(struct.pack(f"<{rate}h", *samples))
    return base64.b64encode(file.getvalue()).decode()
