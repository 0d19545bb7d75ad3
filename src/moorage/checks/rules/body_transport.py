"""Whether a body reaches the model at all: its size, its type and its syntax."""

import json
from collections.abc import Iterator
from dataclasses import replace

from moorage.catalog import limits
from moorage.catalog.problem import Problem
from moorage.catalog.problems.payload import INVALID_PAYLOAD, UNSUPPORTED_CONTENT_TYPE
from moorage.catalog.servers import TOOLKIT_CONTENT_TYPES
from moorage.checks.context import CheckContext
from moorage.checks.hosting import count_of, hooks_of, is_serverless, server_of
from moorage.checks.rules import rule
from moorage.core.findings import Finding, Severity
from moorage.core.wording import choices, shorten, size

_SEND_LESS = "Send less at a time, or use an asynchronous endpoint, which takes 1 GB from S3."
_CSV_HEADERS = (b"question", b"context", b"inputs")
_MOORAGE_TYPES = ("json", "csv", "text/plain", "x-text", "npy", "image", "audio", "octet", "form")


BODY_OVER_LIMIT = Problem(
    "body-too-large", "limits", "The body has {size}, and {who} takes {limit}.", "{hint}"
)


@rule
def body_is_small_enough(context: CheckContext) -> Iterator[Finding]:
    for payload in context.deployment.payloads:
        for who, limit, severity, hint in _size_limits(context):
            if payload.size and payload.size > limit:
                finding = BODY_OVER_LIMIT.finding(
                    payload.location, size=size(payload.size), who=who, limit=size(limit), hint=hint
                )
                yield replace(finding, severity=severity)
                break


@rule
def body_can_be_decoded(context: CheckContext) -> Iterator[Finding]:
    server = server_of(context)
    if hooks_of(context) & {"input_fn", "transform_fn"}:
        return
    for payload in context.deployment.payloads:
        kind, body, at = payload.content_type, payload.body, payload.location
        # A body that was too large to be read is empty, and its type is not known.
        if not kind or (body == b"" and payload.size):
            continue
        if hint := _refusal(server, kind):
            yield UNSUPPORTED_CONTENT_TYPE.finding(
                at, header="Content-Type", value=shorten(kind, 100), hint=hint
            )
        elif isinstance(body, bytes) and kind == "application/json":
            yield from _json_faults(body, at)
        elif kind == "text/csv" and server == "toolkit" and _lacks_header(body):
            reason = "The CSV has no header that the stock toolkit knows."
            yield INVALID_PAYLOAD.finding(at, reason=reason, hint="Start it with `inputs`.")


def _lacks_header(body: object) -> bool:
    first = body.partition(b"\n")[0].lower() if isinstance(body, bytes) else None
    return first is not None and not any(word in first for word in _CSV_HEADERS)


def _json_faults(body: bytes, at: str) -> Iterator[Finding]:
    try:
        json.loads(body)
    except (ValueError, RecursionError) as error:
        reason = f"The body is not valid JSON: {error}."
        yield INVALID_PAYLOAD.finding(at, reason=reason, hint="Write it with json.dumps.")


def _refusal(server: str | None, kind: str) -> str | None:
    if server == "toolkit" and kind not in TOOLKIT_CONTENT_TYPES:
        return f"{choices(kind, TOOLKIT_CONTENT_TYPES)} An input_fn may take any other."
    if server == "tgi" and not kind.startswith("application/json"):
        return "TGI takes only application/json."
    if server == "moorage" and not any(word in kind.lower() for word in _MOORAGE_TYPES):
        return "Send JSON, JSON Lines, CSV, text, NumPy, an image or audio, or write an input_fn."
    return None


def _size_limits(context: CheckContext) -> Iterator[tuple[str, int, Severity, str]]:
    """Those that are sure to refuse come first."""
    deployment, server = context.deployment, server_of(context)
    mode = deployment.settings.get("mode")
    if deployment.target == "databricks":
        yield "Databricks", limits.DATABRICKS_BODY, "error", "Send less at a time."
    if deployment.target != "sagemaker":
        return
    if is_serverless(context):
        yield "a serverless endpoint", limits.SERVERLESS_BODY, "error", _SEND_LESS
    elif mode == "async":
        yield "an asynchronous endpoint", limits.ASYNC_BODY, "error", "Send less at a time."
    elif mode == "batch":
        return
    else:
        yield "a real-time endpoint", limits.REALTIME_BODY, "error", _SEND_LESS
    if server == "toolkit":
        megabytes = count_of(context, "SAGEMAKER_MAX_PAYLOAD_IN_MB") or 0
        own = count_of(context, "MMS_MAX_REQUEST_SIZE") or megabytes * 2**20 or limits.TOOLKIT_BODY
        yield "the stock toolkit", own, "error", "Raise MMS_MAX_REQUEST_SIZE, or send less."
    if server == "tgi":
        own = count_of(context, "PAYLOAD_LIMIT") or limits.TGI_BODY
        yield "TGI", own, "error", "Raise PAYLOAD_LIMIT, or send less."
    if mode != "async":
        yield (
            "SageMaker's API, as botocore declares it,",
            limits.DECLARED_BODY,
            "warning",
            _SEND_LESS,
        )
