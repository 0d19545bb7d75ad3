"""Whether a body reaches the model at all: its size, its type and its syntax."""

import json
from collections.abc import Iterator

from moorage.catalog import platforms
from moorage.catalog.problems.payload import (
    BODY_TOO_LARGE,
    INVALID_PAYLOAD,
    UNSUPPORTED_CONTENT_TYPE,
)
from moorage.catalog.servers import TOOLKIT_CONTENT_TYPES
from moorage.checks.rules import CheckContext, Finding, Problem, rule
from moorage.core.wording import choices, shorten, size

_CSV_HEADERS = (b"question", b"context", b"inputs")
_MOORAGE_TYPES = ("json", "csv", "text/plain", "x-text", "npy", "image", "audio", "octet", "form")


BODY_OVER_LIMIT = BODY_TOO_LARGE.variant(
    message="The body has {size}, and {who} takes {limit}.", fix="Send less at a time."
)
OVER_ENDPOINT_LIMIT = BODY_OVER_LIMIT.variant(
    fix="Send less at a time, or use an asynchronous endpoint, which takes 1 GB from S3."
)
OVER_DECLARED_LIMIT = OVER_ENDPOINT_LIMIT.variant(severity="warning")
OVER_TOOLKIT_LIMIT = BODY_OVER_LIMIT.variant(fix="Raise MMS_MAX_REQUEST_SIZE, or send less.")
OVER_TGI_LIMIT = BODY_OVER_LIMIT.variant(fix="Raise PAYLOAD_LIMIT, or send less.")


@rule
def body_is_small_enough(context: CheckContext) -> Iterator[Finding]:
    for payload in context.deployment.payloads:
        for problem, who, limit in _size_limits(context):
            if payload.size and payload.size > limit:
                yield problem.finding(
                    payload.location, size=size(payload.size), who=who, limit=size(limit)
                )
                break


def _size_limits(context: CheckContext) -> Iterator[tuple[Problem, str, int]]:
    """The limits that are sure to refuse a body come first."""
    platform, mode = context.platform, context.deployment.settings.get("mode")
    if platform is None:
        return
    if platform.serves_mlflow:
        yield BODY_OVER_LIMIT, platform.title, platform.max_body
        return
    if context.is_serverless:
        yield OVER_ENDPOINT_LIMIT, "a serverless endpoint", platforms.SERVERLESS_BODY
    elif mode == "async":
        yield BODY_OVER_LIMIT, "an asynchronous endpoint", platforms.ASYNC_BODY
    elif mode == "batch":
        return
    else:
        yield OVER_ENDPOINT_LIMIT, "a real-time endpoint", platform.max_body
    if context.server == "toolkit":
        megabytes = context.env_count("SAGEMAKER_MAX_PAYLOAD_IN_MB") or 0
        raised = context.env_count("MMS_MAX_REQUEST_SIZE") or megabytes * 2**20
        yield OVER_TOOLKIT_LIMIT, "the stock toolkit", raised or platforms.TOOLKIT_BODY
    if context.server == "tgi":
        yield OVER_TGI_LIMIT, "TGI", context.env_count("PAYLOAD_LIMIT") or platforms.TGI_BODY
    if mode != "async":
        who = "SageMaker's API, as botocore declares it,"
        yield OVER_DECLARED_LIMIT, who, platforms.DECLARED_BODY


TOOLKIT_REFUSES_TYPE = UNSUPPORTED_CONTENT_TYPE.variant(
    fix="{toolkit_types} An input_fn may take any other."
)
TGI_REFUSES_TYPE = UNSUPPORTED_CONTENT_TYPE.variant(fix="TGI takes only application/json.")
MOORAGE_REFUSES_TYPE = UNSUPPORTED_CONTENT_TYPE.variant(
    fix="Send JSON, JSON Lines, CSV, text, NumPy, an image or audio, or write an input_fn."
)
INVALID_JSON = INVALID_PAYLOAD.variant(
    message="The body is not valid JSON: {error}.", fix="Write it with json.dumps."
)
CSV_WITHOUT_HEADER = INVALID_PAYLOAD.variant(
    message="The CSV has no header that the stock toolkit knows.", fix="Start it with `inputs`."
)


@rule
def body_can_be_decoded(context: CheckContext) -> Iterator[Finding]:
    if context.hooks & {"input_fn", "transform_fn"}:
        return
    for payload in context.deployment.payloads:
        kind, body, at = payload.content_type, payload.body, payload.location
        # A body that was too large to be read is empty, and its type is not known.
        if not kind or (body == b"" and payload.size):
            continue
        if problem := _refusal(context.server, kind):
            types = choices(kind, TOOLKIT_CONTENT_TYPES)
            yield problem.finding(
                at, header="Content-Type", value=shorten(kind, 100), toolkit_types=types
            )
        elif isinstance(body, bytes) and kind == "application/json":
            try:
                json.loads(body)
            except (ValueError, RecursionError) as error:
                yield INVALID_JSON.finding(at, error=error)
        elif kind == "text/csv" and context.server == "toolkit" and _lacks_header(body):
            yield CSV_WITHOUT_HEADER.finding(at)


def _refusal(server: str | None, kind: str) -> Problem | None:
    if server == "toolkit" and kind not in TOOLKIT_CONTENT_TYPES:
        return TOOLKIT_REFUSES_TYPE
    if server == "tgi" and not kind.startswith("application/json"):
        return TGI_REFUSES_TYPE
    if server == "moorage" and not any(word in kind.lower() for word in _MOORAGE_TYPES):
        return MOORAGE_REFUSES_TYPE
    return None


def _lacks_header(body: object) -> bool:
    first = body.partition(b"\n")[0].lower() if isinstance(body, bytes) else None
    return first is not None and not any(word in first for word in _CSV_HEADERS)
