"""Read an endpoint's answer, and find what is wrong with one that came with status 200."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from moorage.catalog.problems import rehearsal
from moorage.catalog.problems.deploying import REQUEST_FAILED
from moorage.catalog.tasks import ANSWER_KEYS, Task
from moorage.core.findings import Finding
from moorage.core.wording import shorten
from moorage.targets.payloads import RequestBody

_TEXT_KEYS = ("content", *ANSWER_KEYS, "text")
# JSON has no NaN, so some servers write null.
_NUMBER_KEYS = ("score", "scores", "embedding", "predictions")


def parsed(content: bytes, non_finite: Callable[[str], Any] = float) -> Any:
    """The JSON value, or else the text."""
    try:
        return json.loads(content, parse_constant=non_finite)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def read_answer(chunks: Iterable[bytes], on_text: Callable[[str], object]) -> tuple[str, Any]:
    """The text and the data of a whole or a streamed answer. A chunk may end mid-line."""
    events, whole = [], []
    for line in _lines(chunks):
        if not line.startswith(b"data:"):
            whole.append(line)
        elif (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
            events.append(event := parsed(data))
            if isinstance(event, dict) and event.get("error"):
                raise REQUEST_FAILED.error(
                    status="with an error", answer=shorten(str(event["error"]), 1500)
                )
            on_text(_piece(event))
    if events:
        return "".join(map(_piece, events)), events
    data = parsed(b"\n".join(whole))
    text = _text(data)
    return json.dumps(data, ensure_ascii=False) if text is None else text, data


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = bytearray()
    for chunk in chunks:
        first, *others = chunk.split(b"\n")
        rest += first
        for following in others:
            yield bytes(rest)
            rest = bytearray(following)
    yield bytes(rest)


def _piece(event: Any) -> str:
    return _text(event.get("token", event) if isinstance(event, dict) else event) or ""


def _text(value: Any) -> str | None:
    """The answer as a string, if it is a single text."""
    if isinstance(value, list):
        return _text(value[0]) if len(value) == 1 else None
    if isinstance(value, dict):
        inner = (
            value[key]
            for key in ("predictions", "choices", "message", "delta", *_TEXT_KEYS)
            if key in value
        )
        return _text(next(inner, None))
    return value if isinstance(value, str) else None


def answer_faults(content: bytes, body: RequestBody, task: Task | None) -> Iterator[Finding]:
    shown = shorten(" ".join(content.decode(errors="replace").split()), 200) or "no body"
    leaves = list(_leaves(parsed(content)))
    if any(_is_non_finite(key, value) for key, value in leaves):
        yield rehearsal.NON_FINITE_ANSWER.finding(answer=shown)
    elif not (task and task.may_be_empty) and _is_empty(leaves, parsed(body.content)):
        yield rehearsal.EMPTY_ANSWER.finding(answer=shown)


def is_same_answer(one: bytes, other: bytes) -> bool:
    """Rounding is allowed for, since an adapter's layers may use another kernel."""
    ours, theirs = ([v for k, v in _leaves(parsed(each)) if k != "seed"] for each in (one, other))
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, abs_tol=1e-4) if type(a) is type(b) is float else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value, with the nearest key above it."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, key)
    else:
        yield key, value


def _is_non_finite(key: str, value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return value is None and key in _NUMBER_KEYS


def _is_empty(leaves: list[tuple[str, Any]], asked: Any) -> bool:
    if any(key == "arguments" for key, _ in leaves):
        return False  # A tool call stands in for text.
    # The toolkit's text-generation repeats the prompt before its answer.
    prompts = {value.strip() for _, value in _leaves(asked) if isinstance(value, str)}
    echoed = any(key == "generated_text" for key, _ in leaves)
    keys = ("generated_text",) if echoed else _TEXT_KEYS
    values = [value for key, value in leaves if key in keys] or [value for _, value in leaves]
    nothing = {"", *prompts} if echoed else {""}
    return all(v is None or (isinstance(v, str) and v.strip() in nothing) for v in values)
