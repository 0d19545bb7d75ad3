"""OpenAI's API: chat completions, completions and embeddings."""

import base64
import math
import struct
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from moorage.core.events import Delta, Finished, Token
from moorage.core.requests import Chat, Embed, Generate, Grammar, Tool
from moorage.core.wording import choices
from moorage.engines.calls import each, merged
from moorage.engines.text.tool_calls import call_schema
from moorage.server.responses import EventStreamReply, JsonReply, Reply
from moorage.tasks.messages import Messages, read_messages
from moorage.tasks.parameters import (
    Count,
    Positive,
    SamplingFields,
    SequenceCount,
    TokenIds,
    TopLogprobs,
)
from moorage.tasks.request import RequestContext, child_requests
from moorage.tasks.validation import StrictModel, invalid, parse

Json = dict[str, Any]


class StreamOptions(StrictModel):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(BaseModel):
    definition: Json = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def grammar(self) -> Grammar | None:
        if self.json_schema:
            return Grammar("json", self.json_schema.definition)
        if self.type == "json_schema":
            raise invalid(
                "'response_format.json_schema' is missing.",
                'Send {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}.',
            )
        return Grammar("json", {"type": "object"}) if self.type == "json_object" else None


class GenerationBody(SamplingFields):
    model: str | None = None
    max_tokens: Positive | None = None
    min_tokens: Count | None = None
    stop_token_ids: TokenIds = []
    n: SequenceCount = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    # For the provider's books; they cannot change an answer.
    user: str | None = None
    metadata: Json | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def request(
        self, ctx: RequestContext, prompt: Any, max_tokens: int | None, **rest: Any
    ) -> Generate:
        sampling = self.sampling(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            eos_token_id=tuple(self.stop_token_ids),
        )
        rest.setdefault("grammar", self.response_format.grammar())
        adapter = ctx.adapter(self.adapter_id, self.model)
        return Generate(prompt, sampling, adapter, self.stream, require_room=True, **rest)

    def envelope(self, ctx: RequestContext, prefix: str, kind: str) -> Json:
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": ctx.adapter(self.adapter_id, self.model) or ctx.engine.info.name,
        }


def finish_reason(finished: Finished) -> str:
    return "stop" if finished.reason == "eos" else finished.reason


def usage(answers: Sequence[Finished], n: int) -> Json:
    """A prompt counts once, however many answers it got."""
    prompt = sum(answer.prompt_tokens for answer in answers[::n])
    completion = sum(answer.new_tokens for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(a.cached_tokens for a in answers[::n])},
    }


async def chunks(
    ctx: RequestContext,
    body: GenerationBody,
    requests: Sequence[Generate],
    envelope: Json,
    choices: Callable[[int, Delta | Finished], Iterable[Json]],
) -> AsyncGenerator[Json]:
    finished: dict[int, Finished] = {}
    async with aclosing(merged(ctx.engine, requests)) as source:
        async for index, event in source:
            if isinstance(event, Finished):
                finished[index] = event
                ctx.notice(*event.notices)
            for choice in choices(index, event):
                yield envelope | {"choices": [choice]}
    if body.stream_options.include_usage:
        answers = [finished[index] for index in sorted(finished)]
        yield envelope | {"choices": [], "usage": usage(answers, body.n)}


class Function(StrictModel):
    name: Annotated[str, Field(min_length=1, max_length=128)]
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class ToolEntry(StrictModel):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(GenerationBody):
    messages: Messages
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    tools: list[ToolEntry] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | ToolEntry = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}


async def chat(ctx: RequestContext, data: Any) -> Reply:
    body = parse(ChatBody, data)
    ctx.require_generation()
    requests = child_requests(await _chat_request(ctx, body), body.n)
    if body.stream:
        started: set[int] = set()

        def stream_choices(index: int, event: Delta | Finished) -> Iterator[Json]:
            choice = {"index": index, "logprobs": None, "finish_reason": None}
            if index not in started:
                started.add(index)
                yield choice | {"delta": {"role": "assistant", "content": ""}}
            if isinstance(event, Finished):
                if calls := _tool_calls(event, body):
                    yield choice | {
                        "delta": {"tool_calls": [c | {"index": i} for i, c in enumerate(calls)]}
                    }
                yield choice | {"delta": {}, "finish_reason": finish_reason(event)}
            elif event.text or event.tokens:
                yield choice | {
                    "delta": {"content": event.text},
                    "logprobs": _chat_logprobs(event.tokens),
                }

        envelope = body.envelope(ctx, "chatcmpl", "chat.completion.chunk")
        return EventStreamReply(chunks(ctx, body, requests, envelope, stream_choices))

    envelope = body.envelope(ctx, "chatcmpl", "chat.completion")
    answers = await each(ctx.generate, requests)
    listed = [_chat_choice(index, answer, body) for index, answer in enumerate(answers)]
    return JsonReply(envelope | {"choices": listed, "usage": usage(answers, body.n)})


async def _chat_request(ctx: RequestContext, body: ChatBody) -> Generate:
    if body.top_logprobs and not body.logprobs:
        raise invalid("'top_logprobs' needs 'logprobs'.", 'Add "logprobs": true.')
    tools = _offered_tools(body)
    rest: Json = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
    if body.tool_choice not in ("none", "auto"):
        rest["grammar"] = Grammar("json", call_schema(tools))
    messages = await read_messages(ctx, body.messages)
    prompt = Chat(messages, tools, body.continue_final_message, body.chat_template_kwargs)
    return body.request(ctx, prompt, body.max_completion_tokens or body.max_tokens, **rest)


def _offered_tools(body: ChatBody) -> tuple[Tool, ...]:
    functions = (entry.function for entry in body.tools)
    tools = {f.name: Tool(f.name, f.description, f.parameters) for f in functions}
    if isinstance(body.tool_choice, ToolEntry):
        name = body.tool_choice.function.name
        if name not in tools:
            raise invalid(
                f"'tool_choice' names '{name}', which is not in 'tools'.", choices(name, tools)
            )
        return (tools[name],)
    if body.tool_choice == "required" and not tools:
        raise invalid("'tool_choice' requires a call, and there are no 'tools'.", "List the tools.")
    return () if body.tool_choice == "none" else tuple(tools.values())


def _chat_choice(index: int, answer: Finished, body: ChatBody) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    if calls := _tool_calls(answer, body):
        message |= {"content": answer.text.strip() or None, "tool_calls": calls}
    return {
        "index": index,
        "message": message,
        "logprobs": _chat_logprobs(answer.tokens),
        "finish_reason": finish_reason(answer),
    }


def _tool_calls(answer: Finished, body: ChatBody) -> list[Json]:
    return [
        {
            "id": tool_call.id,
            "type": "function",
            "function": {"name": tool_call.name, "arguments": tool_call.arguments},
        }
        for tool_call in answer.tool_calls[: None if body.parallel_tool_calls else 1]
    ]


def _chat_logprobs(tokens: Sequence[Token]) -> Json | None:
    def entry(token: Token) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}

    content = [
        entry(t) | {"top_logprobs": [entry(other) for other in t.alternatives]} for t in tokens
    ]
    return {"content": content} if content else None


_DEFAULT_TOKENS = 16  # as at OpenAI


def _as_prompts(value: Any) -> Any:
    one = isinstance(value, str) or (
        value and isinstance(value, list) and isinstance(value[0], int)
    )
    return [value] if one else value


_Ids = Annotated[tuple[Annotated[StrictInt, Field(ge=0)], ...], Field(fail_fast=True)]
# A text or its token ids, or a list of either.
Texts = Annotated[
    list[str | _Ids], BeforeValidator(_as_prompts), Field(min_length=1, max_length=2048)
]


class CompletionBody(GenerationBody):
    prompt: Texts
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1


async def completions(ctx: RequestContext, data: Any) -> Reply:
    body = parse(CompletionBody, data)
    ctx.require_generation()
    if body.echo and (
        body.logprobs is not None or not all(isinstance(p, str) for p in body.prompt)
    ):
        raise invalid("'echo' works only for text, and without 'logprobs'.", "Leave it out.")
    rest = {"logprobs": body.logprobs, "default_new_tokens": _DEFAULT_TOKENS}
    asked = (body.request(ctx, prompt, body.max_tokens, **rest) for prompt in body.prompt)
    requests = [copy for request in asked for copy in child_requests(request, body.n)]
    envelope = body.envelope(ctx, "cmpl", "text_completion")
    offsets: Counter[int] = Counter()

    def choice(index: int, text: str, tokens: Sequence[Token], reason: str | None) -> Json:
        if body.echo and index not in offsets:
            text = f"{requests[index].prompt}{text}"
        logprobs = _completion_logprobs(tokens, offsets[index]) if tokens else None
        offsets[index] += sum(len(token.text) for token in tokens)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def stream_choices(index: int, event: Delta | Finished) -> Iterator[Json]:
        if isinstance(event, Finished):
            yield choice(index, "", (), finish_reason(event))
        else:
            yield choice(index, event.text, event.tokens, None)

    if body.stream:
        return EventStreamReply(chunks(ctx, body, requests, envelope, stream_choices))
    answers = await each(ctx.generate, requests)
    listed = [choice(i, a.text, a.tokens, finish_reason(a)) for i, a in enumerate(answers)]
    return JsonReply(envelope | {"choices": listed, "usage": usage(answers, body.n)})


def _completion_logprobs(tokens: Sequence[Token], offset: int) -> Json:
    starts = []
    for token in tokens:
        starts.append(offset)
        offset += len(token.text)
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{other.text: other.logprob for other in t.alternatives} for t in tokens],
        "text_offset": starts,
    }


class EmbeddingBody(StrictModel):
    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate: bool = False
    user: str | None = None


async def embeddings(ctx: RequestContext, data: Any) -> Reply:
    body = parse(EmbeddingBody, data)
    info = ctx.engine.info
    hint = "Serve an embedding model, or this one with --task feature-extraction."
    ctx.require(info.task.family == "embedding", "embed text", hint)
    if "" in body.input:
        raise invalid("'input' holds an empty text.", "Leave it out.")
    adapter = ctx.adapter(None, body.model)
    requests = [Embed(text, truncate=body.truncate, adapter=adapter) for text in body.input]
    results = await each(ctx.predict, requests)
    tokens = sum(result.prompt_tokens for result in results)
    listed = [
        {"object": "embedding", "index": index, "embedding": _encoded(result.value, body)}
        for index, result in enumerate(results)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JsonReply(
        {"object": "list", "data": listed, "model": adapter or info.name, "usage": usage}
    )


def _encoded(vector: list[float], body: EmbeddingBody) -> list[float] | str:
    if body.dimensions and body.dimensions > len(vector):
        raise invalid(f"'dimensions' is {body.dimensions}.", f"This model has {len(vector)}.")
    if body.dimensions and body.dimensions < len(vector):
        length = math.hypot(*vector[: body.dimensions]) or 1
        vector = [value / length for value in vector[: body.dimensions]]
    if body.encoding_format == "float":
        return vector
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
