"""Load media for transformers' own pipelines, which would open any path or URL in their input."""

import asyncio
import re
from typing import Any

from moorage.catalog.tasks import Medium, get_task
from moorage.core.requests import Image
from moorage.engines.media import decode_audio, decode_image
from moorage.engines.text.chat import template_messages
from moorage.engines.text.handwritten import messages_about
from moorage.handlers.script_media import ScriptMediaLoader
from moorage.tasks.generation import is_chat
from moorage.tasks.messages import IMAGE_KEYS, QUESTION_KEYS, images_and_question
from moorage.tasks.validation import invalid

# A script may also build a pipeline that Moorage does not declare. Its name gives its medium.
_IMAGE_WORDS = re.compile("image|object|depth|visual|vqa|document|mask-gen|video|keypoint")
_AUDIO_WORDS = re.compile("(?<!text-to-)audio|speech-recognition")


def _medium(task_name: str) -> Medium:
    if task := get_task(task_name):
        return task.medium
    if _IMAGE_WORDS.search(task_name):
        return "image"
    return "audio" if _AUDIO_WORDS.search(task_name) else "text"


def guard_media(pipeline: Any) -> Any:
    medium = _medium(str(pipeline.task))
    if "preprocess" in vars(pipeline) or medium == "text":
        return pipeline
    preprocess = pipeline.preprocess

    def loaded(item: Any) -> Any:
        if isinstance(item, list):
            return [loaded(each) for each in item]
        if isinstance(item, dict):
            return item | {key: loaded(item[key]) for key in ("image", "path") if key in item}
        if not isinstance(item, str | bytes | bytearray):
            return item
        return load_image(item) if medium == "image" else load_audio(pipeline, item)

    pipeline.preprocess = lambda item, **options: preprocess(loaded(item), **options)
    return pipeline


def load_audio(pipeline: Any, source: Any) -> Any:
    audio = asyncio.run(ScriptMediaLoader().audio(source))
    return decode_audio(audio, pipeline.feature_extractor.sampling_rate)


def load_image(source: Any) -> Any:
    return decode_image(asyncio.run(ScriptMediaLoader().image(source)))


def ask_about_image(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    """Put a question to a script's own vision-language pipeline, through its chat template."""
    shared = {
        key: parameters.pop(key) for key in (*QUESTION_KEYS, *IMAGE_KEYS) if key in parameters
    }
    if isinstance(inputs, list) and not is_chat(inputs):
        return [ask_about_image(pipeline, each, shared | parameters) for each in inputs]
    sources, question = images_and_question(None if is_chat(inputs) else inputs, shared)
    question = inputs if is_chat(inputs) else question
    images = [load_image(source) for source in sources]
    if is_chat(question):
        unplaced = iter(images)
        answers = pipeline(text=[_with_images(turn, unplaced) for turn in question], **parameters)
        # The pipeline repeats its input, which now holds decoded images.
        return [_as_sent(answer, question) for answer in answers]
    if not isinstance(question, str | None):
        raise invalid(
            "The question is not text.", 'Send {"inputs": IMAGE, "prompt": "What is this?"}.'
        )
    prompt = question or ""
    marker = str(getattr(pipeline.processor, "image_token", "<image>"))
    # In the toolkit, a `text` that already has its image tokens is used without the template.
    if not pipeline.processor.chat_template or ("text" in shared and marker in prompt):
        return pipeline(images=images[0] if len(images) == 1 else images, text=prompt, **parameters)
    turns = template_messages(messages_about([Image(b"")] * len(images), prompt), typed_parts=True)
    unplaced = iter(images)
    chat = [_with_images(turn, unplaced) for turn in turns]
    answers = pipeline(text=chat, **{"return_full_text": False} | parameters)
    return [_as_sent(answer, turns) | {"input_text": prompt} for answer in answers]


def _with_images(turn: Any, unplaced: Any) -> dict[str, Any]:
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
        parts.append({"type": "image", "image": load_image(source or next(unplaced, None))})
    return {"role": turn.get("role"), "content": parts}


def _as_sent(answer: dict[str, Any], chat: list[Any]) -> dict[str, Any]:
    generated = answer["generated_text"]
    if isinstance(generated, list):
        generated = [*chat[: len(generated) - 1], generated[-1]]
    return answer | {"input_text": chat, "generated_text": generated}
