"""transformers' own pipelines open any path or URL in their input. These guards load it instead."""

import asyncio
from typing import Any

from moorage.core.requests import Image
from moorage.engines.media import decode_audio, decode_image
from moorage.engines.text.chat import template_messages
from moorage.engines.text.handwritten import messages_about
from moorage.handlers.script_media import ScriptMedia
from moorage.tasks.generation import is_chat
from moorage.tasks.messages import IMAGE_KEYS, QUESTION_KEYS, split_item
from moorage.tasks.validation import invalid


def guard_media(pipeline: Any) -> Any:
    task = str(pipeline.task)
    hears = "audio" in task.replace("text-to-audio", "") or "speech-recognition" in task
    sees = any(
        word in task
        for word in (
            "image",
            "object",
            "depth",
            "visual",
            "vqa",
            "document",
            "mask-gen",
            "video",
            "keypoint",
        )
    )
    if "preprocess" in vars(pipeline) or not (hears or sees):
        return pipeline
    preprocess = pipeline.preprocess

    def loaded(item: Any) -> Any:
        if isinstance(item, list):
            return [loaded(each) for each in item]
        if isinstance(item, dict):
            return item | {key: loaded(item[key]) for key in ("image", "path") if key in item}
        if not isinstance(item, str | bytes | bytearray):
            return item
        return _picture(item) if sees else samples(pipeline, item)

    pipeline.preprocess = lambda item, **options: preprocess(loaded(item), **options)
    return pipeline


def samples(pipeline: Any, source: Any) -> Any:
    audio = asyncio.run(ScriptMedia().audio(source))
    return decode_audio(audio, pipeline.feature_extractor.sampling_rate)


def _picture(source: Any) -> Any:
    return decode_image(asyncio.run(ScriptMedia().image(source)))


def ask_about_image(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    """Put a question to a script's own image-text-to-text pipeline, through its template."""
    beside = {
        key: parameters.pop(key) for key in (*QUESTION_KEYS, *IMAGE_KEYS) if key in parameters
    }
    if isinstance(inputs, list) and not is_chat(inputs):
        return [ask_about_image(pipeline, each, beside | parameters) for each in inputs]
    sources, question = split_item(None if is_chat(inputs) else inputs, beside)
    question = inputs if is_chat(inputs) else question
    pictures = [_picture(source) for source in sources]
    if is_chat(question):
        loose = iter(pictures)
        answers = pipeline(text=[_with_pictures(turn, loose) for turn in question], **parameters)
        # The pipeline repeats its input, which now holds whole pictures.
        return [_as_sent(answer, question) for answer in answers]
    if not isinstance(question, str | None):
        raise invalid(
            "The question is not text.", 'Send {"inputs": IMAGE, "prompt": "What is this?"}.'
        )
    written = question or ""
    marker = str(getattr(pipeline.processor, "image_token", "<image>"))
    # Under `text`, a prompt with its image tokens in place worked in the toolkit, and is kept.
    if not pipeline.processor.chat_template or ("text" in beside and marker in written):
        return pipeline(
            images=pictures[0] if len(pictures) == 1 else pictures, text=written, **parameters
        )
    turns = template_messages(
        messages_about([Image(b"")] * len(pictures), written), typed_parts=True
    )
    loose = iter(pictures)
    chat = [_with_pictures(turn, loose) for turn in turns]
    answers = pipeline(text=chat, **{"return_full_text": False} | parameters)
    return [_as_sent(answer, turns) | {"input_text": written} for answer in answers]


def _with_pictures(turn: Any, loose: Any) -> dict[str, Any]:
    content = turn.get("content") if isinstance(turn, dict) else None
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise invalid("A message has no content.", "Give text, or a list of parts.")
    parts = []
    for part in content:
        if part.get("type") == "text":
            parts.append({"type": "text", "text": part.get("text")})
            continue
        source = next((part[key] for key in (*IMAGE_KEYS, "base64", "path") if part.get(key)), None)
        source = source.get("url") if isinstance(source, dict) else source
        parts.append({"type": "image", "image": _picture(source or next(loose, None))})
    return {"role": turn.get("role"), "content": parts}


def _as_sent(answer: dict[str, Any], chat: list[Any]) -> dict[str, Any]:
    generated = answer["generated_text"]
    if isinstance(generated, list):
        generated = [*chat[: len(generated) - 1], generated[-1]]
    return answer | {"input_text": chat, "generated_text": generated}
