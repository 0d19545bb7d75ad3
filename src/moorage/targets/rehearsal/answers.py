"""Judge an answer that came with status 200, and what it took."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from moorage.catalog import limits
from moorage.catalog.instances import Instance
from moorage.catalog.problems import rehearsal
from moorage.checks.rules.memory import MAY_NOT_FIT
from moorage.core.findings import Finding
from moorage.core.wording import shorten, size
from moorage.targets.rehearsal.stage import Body, Outcome, Reply

_TEXT_KEYS = ("generated_text", "summary_text", "translation_text", "content", "text")
# JSON has no NaN, so some servers write null.
_NUMBER_KEYS = ("score", "scores", "embedding", "predictions")
# Finding nothing is an answer to these.
_MAY_BE_EMPTY = ("token-classification", "detection", "segmentation", "speech-recognition")
# Databricks publishes no limit on start-up.
STARTUP_SECONDS = {"sagemaker": 480}
REQUEST_SECONDS = {"sagemaker": limits.REQUEST_SECONDS, "databricks": 597}


def parsed(content: bytes, non_finite: Callable[[str], Any] = float) -> Any:
    try:
        return json.loads(content, parse_constant=non_finite)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def answer_faults(reply: Reply, body: Body, task: str) -> Iterator[Finding]:
    answer = parsed(reply.content)
    shown = shorten(" ".join(reply.content.decode(errors="replace").split()), 200) or "no body"
    leaves = list(_leaves(answer))
    if any(_is_non_finite(key, value) for key, value in leaves):
        yield rehearsal.NON_FINITE_ANSWER.finding(answer=shown)
    elif not task.endswith(_MAY_BE_EMPTY) and _is_empty(leaves, parsed(body.content)):
        yield rehearsal.EMPTY_ANSWER.finding(answer=shown)


def idle_adapters(names: Sequence[str], replies: Sequence[Reply]) -> Iterator[Finding]:
    """The first of each is the base model's."""
    for name, reply in list(zip(names, replies, strict=False))[1:]:
        if reply.status == 200 and _is_same(reply, replies[0]):
            yield rehearsal.IDLE_ADAPTER.finding(name=name)


def too_slow(outcome: Outcome, target: str) -> Iterator[Finding]:
    limit = STARTUP_SECONDS.get(target)
    if limit and outcome.startup and outcome.startup > limit:
        yield rehearsal.SLOW_START.finding(seconds=outcome.startup, limit=limit)
    if outcome.replies and (seconds := outcome.replies[0].seconds) > REQUEST_SECONDS[target]:
        yield rehearsal.SLOW_ANSWER.finding(seconds=seconds, limit=REQUEST_SECONDS[target])


def too_large(peak: int, instance: Instance) -> Iterator[Finding]:
    # Without a GPU here, what would lie in one is in this figure too.
    room = instance.ram + (instance.gpus * instance.gpu.memory if instance.gpu else 0)
    if peak > room:
        account = f"its processes took {size(peak)} here, and that has {size(room)}."
        hint = "Take a larger instance, quantise the model, or run fewer workers."
        yield MAY_NOT_FIT.finding(instance=instance.name, account=account, hint=hint)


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


def _is_same(one: Reply, other: Reply) -> bool:
    """But for rounding: an adapter's layers may take another kernel."""
    ours, theirs = ([v for k, v in _leaves(parsed(r.content)) if k != "seed"] for r in (one, other))
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, abs_tol=1e-4) if type(a) is type(b) is float else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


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
