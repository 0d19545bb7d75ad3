"""/invocations: toolkit, TGI, OpenAI and MLflow bodies, told apart by their keys.

If the model has a script, the body goes to its hooks unread instead.
"""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

from moorage.catalog.tasks import Task
from moorage.core.events import Delta, Finished, Output, Result
from moorage.core.findings import MoorageError
from moorage.core.requests import Invoke
from moorage.engines.calls import each, events
from moorage.server.mlflow import is_mlflow, predictions
from moorage.server.openai import chat, completions, embeddings
from moorage.server.responses import BytesReply, EventStreamReply, JsonReply, Reply
from moorage.tasks import generation
from moorage.tasks.decoding import Records, decode, in_batch_transform
from moorage.tasks.encoding import encode, negotiate
from moorage.tasks.media_types import JSON, JSON_LINES, MediaType, accepted, media_type
from moorage.tasks.messages import IMAGE_KEYS
from moorage.tasks.predict import predict
from moorage.tasks.request import RequestContext
from moorage.tasks.validation import invalid, shown

BodyHandler = Callable[[RequestContext, Any], Awaitable[Reply]]


def handler_for(body: Any, task: Task) -> BodyHandler:
    if is_mlflow(body):
        return predictions
    if isinstance(body, dict) and "inputs" not in body:
        if "messages" in body:
            return chat
        if "prompt" in body and not body.keys() & IMAGE_KEYS:
            return completions
        if "input" in body and task.family == "embedding":
            return embeddings
    return toolkit


def accept_of(headers: Mapping[str, str]) -> str | None:
    """SageMaker's streaming API has a spelling of its own."""
    return headers.get("x-amzn-sagemaker-accept") or headers.get("accept")


def wants_array(accept: str | None) -> bool:
    """Batch transform joins answers to records by lines, whatever type its job names."""
    asked = [kind.name for kind in accepted(accept)[:1]]
    return asked == [JSON] and not in_batch_transform()


def read_body(content: bytes, content_type: str | None, prompt: str | None) -> Any:
    """`prompt` is the question that goes with a raw image."""
    body = decode(content, media_type(content_type))
    return {"prompt": prompt} | body if prompt and isinstance(body, dict) else body


async def toolkit(ctx: RequestContext, body: Any, accept: str | None = None) -> Reply:
    several = isinstance(body, Records)
    kind = negotiate(accept, JSON_LINES if several else JSON)
    if several:
        value = await each(partial(_record, ctx), list(body.bodies.items()))
        if kind.name == JSON and not wants_array(accept):
            kind = MediaType(JSON_LINES)
    elif not isinstance(body, dict):
        raise invalid(f"The body cannot be {shown(body)}.", 'Send an object: {"inputs": ...}.')
    elif _streams(ctx, body):
        return EventStreamReply(
            generation.stream(ctx, {k: v for k, v in body.items() if k != "stream"})
        )
    else:
        value = await predict(ctx, body)
    if kind.name == JSON:
        return JsonReply(value)
    content = encode(value, kind)
    return BytesReply(content.encode() if isinstance(content, str) else content, kind.name)


def _streams(ctx: RequestContext, body: dict[str, Any]) -> bool:
    """A stream has room for one answer. Beside several, `stream` is only an ignored key."""
    one = generation.has_one_answer(body)
    return body.get("stream") is True and ctx.task.generates and one


async def _record(ctx: RequestContext, numbered: tuple[int, dict[str, Any]]) -> Any:
    line, body = numbered
    body = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    try:
        reply = await handler_for(body, ctx.task)(ctx, body)
    except MoorageError as error:
        message = f"Line {line}: {error.finding.message}"
        raise MoorageError(replace(error.finding, message=message)) from error
    if not isinstance(reply, JsonReply):
        raise invalid(f"Line {line} asks for a stream.", "Leave 'stream' out of its 'params'.")
    return reply.value


_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_PRINTABLE = "".join(map(chr, range(32, 127)))
_SERVERS_OWN = ("content-length", "transfer-encoding", "connection")


async def through_hooks(
    ctx: RequestContext, content: bytes, headers: Mapping[str, str]
) -> BytesReply:
    accept = accept_of(headers)
    shared = {name: value for name, value in headers.items() if name != "authorization"}
    source = events(ctx.engine, Invoke(content, shared, accept, wants_array(accept)))
    # Until the first event, a failure can still have its own status.
    first = await anext(source)
    output = _output(ctx, first)
    written = {
        # A hook may echo the client's text, which must not start another header.
        name.lower(): quote(value.strip(), _PRINTABLE)
        for name, value in output.headers.items()
        if _HEADER_NAME.fullmatch(name) and name.lower() not in _SERVERS_OWN
    }
    own_type = written.pop("content-type", None)
    asked = [kind.name for kind in accepted(output.content_type)]
    kind = output.content_type if len(asked) == 1 else next(iter(asked), "application/json")
    if own_type and accept in (None, "", "*/*"):
        kind = own_type
    more = _rest(ctx, source) if isinstance(first, Output) else None
    return BytesReply(output.data, kind, output.status, written, more)


def _output(ctx: RequestContext, event: Delta | Finished | Result) -> Output:
    if isinstance(event, Result):
        ctx.notice(*event.notices)
    output = event.value if isinstance(event, Result) else event
    assert isinstance(output, Output)
    return output


async def _rest(
    ctx: RequestContext, source: AsyncGenerator[Delta | Finished | Result]
) -> AsyncGenerator[bytes]:
    async with aclosing(source):
        async for event in source:
            yield _output(ctx, event).data
