"""MLflow's scoring protocol: rows with `params`, answered under `predictions`."""

from dataclasses import replace
from functools import partial
from typing import Any

from moorage.catalog.tasks import TEXT_INPUT_KEYS
from moorage.core.findings import MoorageError
from moorage.core.wording import some
from moorage.engines.calls import each
from moorage.server.openai import Json, chat, completions, embeddings
from moorage.server.responses import EventStreamReply, JsonReply, Reply
from moorage.tasks import generation
from moorage.tasks.messages import IMAGE_KEYS, QUESTION_KEYS
from moorage.tasks.predict import predict
from moorage.tasks.request import MAX_INPUTS, RequestContext
from moorage.tasks.validation import StrictModel, invalid, parse, shown

# In a row without `inputs`, these together are its input.
INPUT_COLUMNS = tuple(dict.fromkeys((*QUESTION_KEYS, *IMAGE_KEYS, *TEXT_INPUT_KEYS)))

_FORMS = ("dataframe_records", "dataframe_split", "instances", "inputs")
_OPENAI = {"messages": chat, "prompt": completions, "input": embeddings}
_SPELLINGS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_NO_INPUT = (
    "The body has nothing that this model takes as its input.",
    'Send {"messages": [...]}, {"inputs": ...} or {"dataframe_records": [{"inputs": ...}]}.',
)


class _Split(StrictModel):
    data: list[list[Any]]
    columns: list[str] = ["inputs"]
    index: Any = None


def is_mlflow(body: Any) -> bool:
    """`inputs` is the toolkit's too, so it counts only beside `params`."""
    keys = body.keys() if isinstance(body, dict) else set()
    return keys >= {"inputs", "params"} or ("inputs" not in keys and bool(keys & {*_FORMS}))


async def predictions(ctx: RequestContext, body: Json) -> Reply:
    params = _given(body.get("params"), "params") | _given(body.get("parameters"), "parameters")
    streams = params.pop("stream", None) is True or body.get("stream") is True
    if ignored := body.keys() - {*_FORMS, "params", "parameters", "stream"}:
        ctx.notice(f"Ignored top-level keys: {some(sorted(ignored), 10)}")
    rows = [_settled(ctx, params, row) for row in _rows(body)]
    if rows[1:]:
        if streams:
            raise invalid(f"A stream has one answer, and there are {len(rows)} rows.", "Send one.")
        return JsonReply(
            {"predictions": await each(partial(_numbered, ctx), list(enumerate(rows)))}
        )
    reply = await _answer(ctx, rows[0], streams)
    if not isinstance(reply, JsonReply):
        return reply
    # MLflow hands a model an OpenAI body as one row, and its client expects no list back.
    return JsonReply({"predictions": reply.value if _openai_key(rows[0]) else [reply.value]})


def _given(value: Any, name: str) -> Json:
    if not isinstance(value, dict | None):
        raise invalid(f"'{name}' cannot be {shown(value)}.", "It must be an object.")
    return {key: item for key, item in (value or {}).items() if item is not None}


def _rows(body: Json) -> list[Json]:
    form, *others = (form for form in _FORMS if form in body)
    if others:
        raise invalid(f"The body has both '{form}' and '{others[0]}'.", "Send only one of them.")
    data = _records(body[form]) if form == "dataframe_split" else body[form]
    if form == "dataframe_records" and not isinstance(data, list):
        raise invalid(f"'{form}' cannot be {shown(data)}.", "Send a list of rows.")
    items = data if isinstance(data, list) and not generation.is_chat(data) else [data]
    if not items:
        raise invalid(*_NO_INPUT)
    if len(items) > MAX_INPUTS:
        raise invalid(f"The body has {len(items):,} rows.", f"Send at most {MAX_INPUTS:,}.")
    return [item if isinstance(item, dict) else {"inputs": item} for item in items]


def _records(split: Any) -> list[Json]:
    table = parse(_Split, split, "dataframe_split")
    if any(len(row) != len(table.columns) for row in table.data):
        raise invalid("A row of 'dataframe_split' does not match its 'columns'.", "Name each cell.")
    return [dict(zip(table.columns, row, strict=True)) for row in table.data]


def _settled(ctx: RequestContext, params: Json, row: Json) -> Json:
    """The row with its parameters beside its input. Its own come before the request's."""
    row = _given(row, "row")
    row = params | _given(row.pop("parameters", None), "parameters") | row
    row.pop("stream", None)
    # OpenAI's clients send the name of the endpoint, which a package cannot know.
    if (model := row.pop("model", None)) in ctx.engine.info.adapters:
        row.setdefault("adapter_id", model)
    if generation.is_chat(row.get("inputs")) and not row.keys() & {"messages", *INPUT_COLUMNS}:
        row["messages"] = row.pop("inputs")
    return row


def _openai_key(row: Json) -> str | None:
    if row.keys() & {"inputs", *IMAGE_KEYS}:
        return None
    return next((key for key in _OPENAI if key in row), None)


async def _numbered(ctx: RequestContext, numbered: tuple[int, Json]) -> Any:
    index, row = numbered
    try:
        reply = await _answer(ctx, row, streams=False)
    except MoorageError as error:
        message = f"Row {index + 1}: {error.finding.message}"
        raise MoorageError(replace(error.finding, message=message)) from error
    assert isinstance(reply, JsonReply)
    return reply.value


async def _answer(ctx: RequestContext, row: Json, streams: bool) -> Reply:
    task = ctx.task
    streams = streams and task.generates
    if key := _openai_key(row):
        return await _OPENAI[key](ctx, _as_openai(row) | ({"stream": True} if streams else {}))
    inputs, parameters = _input_and_parameters(row)
    if task.family == "embedding":
        parameters.setdefault("pool", True)
    body = {"inputs": inputs, "parameters": parameters}
    if streams and generation.has_one_answer(body):
        return EventStreamReply(generation.stream(ctx, body))
    value = await predict(ctx, body)
    # These tasks put the answer to one input in a list of its own.
    wrapped = task.generates or (task.wraps_single and "top_k" not in parameters)
    alone = not isinstance(inputs, list) and isinstance(value, list) and len(value) == 1
    return JsonReply(value[0] if alone and wrapped else value)


def _as_openai(row: Json) -> Json:
    """One `params` serves every kind of row, so the toolkit's spellings count here too."""
    body = {_SPELLINGS.get(key, key): value for key, value in row.items()}
    if isinstance(body.get("do_sample"), bool):
        body["temperature"] = body.get("temperature", 1) if body.pop("do_sample") else 0
    if "input" in body and "adapter_id" in body:
        body["model"] = body.pop("adapter_id")
    return body


def _input_and_parameters(row: Json) -> tuple[Any, Json]:
    rest = dict(row)
    if "inputs" in rest:
        return rest.pop("inputs"), rest
    parts = {key: rest.pop(key) for key in INPUT_COLUMNS if key in rest}
    if not parts:
        raise invalid(*_NO_INPUT)
    return parts["text"] if parts.keys() == {"text"} else parts, rest
