"""The parts of a request's body that can be judged."""

from collections.abc import Iterator
from typing import Any

from moorage.checks.context import CheckContext, Payload
from moorage.checks.hosting import hooks_of

READING_HOOKS = {"input_fn", "predict_fn", "transform_fn"}
QUESTION_KEYS = ("prompt", "text", "question")


def json_payloads(context: CheckContext) -> list[Payload]:
    """Those that the server reads by itself, and no hook of the user's."""
    if hooks_of(context) & READING_HOOKS:
        return []
    return [
        payload
        for payload in context.deployment.payloads
        if not isinstance(payload.body, bytes) and "json" in (payload.content_type or "json")
    ]


def objects(context: CheckContext) -> Iterator[tuple[dict[str, Any], str]]:
    """Each such body that is an object, with its location."""
    for payload in json_payloads(context):
        if isinstance(payload.body, dict):
            yield payload.body, payload.location


def parameters_of(body: dict[str, Any]) -> dict[str, Any]:
    given = body.get("parameters")
    given = given if isinstance(given, dict) else {}
    return {name: value for name, value in given.items() if value is not None and name != "**"}
