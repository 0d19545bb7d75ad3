"""Build the bodies that `rehearse`, `deploy` and `invoke` send."""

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
from moorage.catalog.tasks import SAMPLE_PROMPT, SAMPLE_TEXT, Task, get_task
from moorage.checks.context import CheckContext, Deployment

_NEW_TOKENS = 16


@dataclass(frozen=True, slots=True)
class RequestBody:
    content: bytes
    content_type: str = "application/json"


def json_body(value: Any) -> RequestBody:
    return RequestBody(json.dumps(value).encode())


def given_body(given: Deployment) -> RequestBody | None:
    """The body that --payload names."""
    if not given.payloads:
        return None
    payload = given.payloads[0]
    if not isinstance(payload.body, bytes):
        return json_body(payload.body)
    kind = payload.content_type or "application/octet-stream"
    return RequestBody(Path(payload.location).read_bytes(), kind)


def prompt_body(task: Task | None, prompt: str, image: bytes | str | None) -> dict[str, Any]:
    """`image` is the picture, or its URL. An unknown task is taken to be a script's."""
    if isinstance(image, bytes):
        image = "data:image/*;base64," + base64.b64encode(image).decode()
    if task and task.family in ("decoder", "vision"):
        parts = [
            {"type": "image_url", "image_url": {"url": image}},
            {"type": "text", "text": prompt},
        ]
        # Real-time endpoints cut an answer off after a minute.
        return {
            "messages": [{"role": "user", "content": parts if image else prompt}],
            "max_tokens": 256,
        }
    if image:
        return {"inputs": image} | ({"prompt": prompt} if prompt else {})
    return {"inputs": prompt}


class SampleBodies:
    """Made-up requests that suit a model's task. `manifest` is None for a user's own model."""

    def __init__(self, context: CheckContext, manifest: Manifest | None) -> None:
        self._model, self._manifest = context.model, manifest
        name = (
            context.deployment.env.get("HF_TASK")
            or (manifest and manifest.task)
            or (context.model and context.model.full_model.task)
        )
        # An unknown name is left for the server to refuse.
        self.task = get_task(str(name)) if name else None

    def toolkit(self) -> dict[str, Any]:
        """A body that both the stock toolkit and Moorage take for the task."""
        if (task := self.task) is None:
            return {"inputs": SAMPLE_TEXT}
        mask = (self._model.tokenizer_config if self._model else {}).get("mask_token") or "[MASK]"
        media = {"image": _picture, "audio": _tone}.get(task.medium)
        inputs = task.sample_input(
            mask["content"] if isinstance(mask, dict) else mask, media() if media else None
        )
        parameters: dict[str, Any] = {"max_new_tokens": _NEW_TOKENS} if task.generates else {}
        if task.zero_shot:
            parameters["candidate_labels"] = ["a boat", "a house"]
        return {"inputs": inputs, "parameters": parameters}

    def openai(self) -> dict[str, Any]:
        """A chat or a completion, for a model that generates."""
        sampling = {"max_tokens": _NEW_TOKENS, "temperature": 0}
        content: Any = "Name three large harbours."
        if self.task and self.task.medium == "image":
            content = [
                {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_picture()}"}},
                {"type": "text", "text": "What is in this picture?"},
            ]
        elif self._model and not self._model.full_model.chat_template:
            return {"prompt": SAMPLE_PROMPT, **sampling}
        return {"messages": [{"role": "user", "content": content}], **sampling}

    def by_adapter(self) -> dict[str, dict[str, Any]]:
        """Bodies for "base" and each adapter, whose answers differ if the weights differ at all."""
        unnamed = ["the adapter"] if self._model and self._model.adapter_config is not None else []
        names = list(self._manifest.adapters) if self._manifest else unnamed
        if not names or not self.task:
            return {}
        body = self.toolkit()
        if self.task.generates:
            body["parameters"] |= {"do_sample": False, "details": True}
        if body["inputs"] == SAMPLE_PROMPT:
            # The first request's prefix is cached, and reusing it would change the rounding.
            body["inputs"] = "A ship needs"

        def choosing(name: str) -> dict[str, Any]:
            chosen = {} if name in unnamed else {"adapter_id": name}
            return body | {"parameters": body["parameters"] | chosen}

        return {name: choosing(name) for name in ("base", *names)}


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
