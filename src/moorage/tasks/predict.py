"""Answer a toolkit body for any task, in the shape that its transformers pipeline has."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from moorage.catalog.tasks import Task
from moorage.core.requests import Embed, Predict
from moorage.engines.calls import each
from moorage.tasks import generation
from moorage.tasks.parameters import EmbeddingParameters, PipelineParameters, pipeline_options
from moorage.tasks.request import (
    MAX_INPUTS,
    RequestContext,
    items_of,
    read_toolkit_body,
    wrong_input,
)
from moorage.tasks.validation import StrictModel, parse


async def predict(ctx: RequestContext, body: Mapping[str, Any]) -> Any:
    task = ctx.engine.info.task
    if task.generates:
        return await generation.answer(ctx, body)
    if task.family == "embedding":
        return await _embed(ctx, body)
    return await _run_pipeline(ctx, body)


_EXAMPLE = '"some text"'


class _Comparison(StrictModel):
    source_sentence: str
    sentences: Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS)]


async def _embed(ctx: RequestContext, body: Mapping[str, Any]) -> Any:
    payload = read_toolkit_body(ctx, body, EmbeddingParameters, EmbeddingParameters.model_fields)
    parameters = parse(EmbeddingParameters, payload.parameters, "parameters")
    comparing = (
        isinstance(payload.inputs, dict) or ctx.engine.info.task.name == "sentence-similarity"
    )
    pooled = parameters.pool or comparing

    async def embed(text: Any) -> Any:
        if not isinstance(text, str):
            raise wrong_input(text, _EXAMPLE)
        result = await ctx.predict(Embed(text, pooled, parameters.truncation, payload.adapter))
        return result.value if pooled else [result.value]

    if comparing:
        texts = parse(_Comparison, payload.inputs, "inputs")
        source, *others = await each(embed, [texts.source_sentence, *texts.sentences])
        return [_cosine(source, other) for other in others]
    vectors = await each(embed, items_of(payload.inputs, _EXAMPLE))
    return vectors if isinstance(payload.inputs, list) else vectors[0]


def _cosine(one: list[float], other: list[float]) -> float:
    lengths = math.hypot(*one) * math.hypot(*other)
    return sum(a * b for a, b in zip(one, other, strict=True)) / lengths if lengths else 0.0


_EXAMPLES = {
    "question-answering": '{"question": "Who?", "context": "some text"}',
    "visual-question-answering": '{"image": URL_OR_BASE64, "question": "What is this?"}',
    "fill-mask": '"some text with the mask token"',
}


async def _run_pipeline(ctx: RequestContext, body: Mapping[str, Any]) -> Any:
    task = ctx.engine.info.task
    asks = task.name == "visual-question-answering"
    beside = ("image", "question", "prompt") if asks else ()
    payload = read_toolkit_body(ctx, body, PipelineParameters, (*task.parameters, *beside))
    inputs, given = payload.inputs, dict(payload.parameters)
    if asks:
        inputs = _with_question(inputs, {key: given.pop(key) for key in beside if key in given})
    elif task.medium == "image" and isinstance(inputs, dict) and "image" in inputs:
        given |= {key: value for key, value in inputs.items() if key != "image"}
        inputs = inputs["image"]
    options = pipeline_options(task, given)
    example = _EXAMPLES.get(task.name, '"some text"' if task.medium == "text" else "URL_OR_BASE64")

    async def answer_one(item: Any) -> Any:
        item = await _item(ctx, task, item, example)
        return (await ctx.predict(Predict(item, options, payload.adapter))).value

    inputs = _question_pairs(inputs) if task.name == "question-answering" else inputs
    answers = await each(answer_one, items_of(inputs, example))
    if not isinstance(inputs, list):
        wrapped = task.name == "text-classification" and isinstance(inputs, str)
        return answers if wrapped and "top_k" not in given else answers[0]
    # These two pipelines unwrap a list of one.
    unwrapped = task.name in ("fill-mask", "question-answering") and len(answers) == 1
    return answers[0] if unwrapped else answers


def _question_pairs(inputs: Any) -> Any:
    """Lists of questions or contexts, as a list of pairs."""
    if not isinstance(inputs, dict) or not isinstance(questions := inputs.get("question"), list):
        return inputs
    context = inputs.get("context")
    matched = isinstance(context, list) and len(context) == len(questions)
    contexts: Any = context if matched else [context] * len(questions)
    return [{"question": q, "context": c} for q, c in zip(questions, contexts, strict=True)]


def _with_question(inputs: Any, beside: dict[str, Any]) -> Any:
    """Each input as an object that has its image and its question."""
    if isinstance(inputs, list):
        return [_with_question(item, beside) for item in inputs]
    if isinstance(inputs, dict):
        return beside | inputs
    return beside if inputs is None else beside | {"image": inputs}


async def _item(ctx: RequestContext, task: Task, item: Any, example: str) -> Any:
    """Given a string, an image or audio pipeline would open it as a path: it only gets bytes."""
    if task.name == "visual-question-answering":
        question = isinstance(item, dict) and (item.get("question") or item.get("prompt"))
        if not isinstance(question, str):
            raise wrong_input(item, example)
        return {"image": await ctx.media.image(item.get("image")), "question": question}
    if task.medium == "image":
        return await ctx.media.image(item)
    if task.medium == "audio":
        return await ctx.media.audio(item)
    keys = {key for key in item if isinstance(item[key], str)} if isinstance(item, dict) else set()
    if task.name == "question-answering":
        pair = {key: item[key] for key in keys & {"question", "context"} if item[key].strip()}
        if len(pair) == 2:
            return pair
    elif isinstance(item, str):
        return item
    elif task.name == "text-classification" and keys - {"text_pair"} == {"text"}:
        return {key: item[key] for key in keys}
    raise wrong_input(item, example)
