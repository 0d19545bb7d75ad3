"""A request to an endpoint, in plain HTTP: the SDK's `query` takes no image and cannot stream."""

import base64
import json
import os
import ssl
import time
from collections.abc import Iterator
from typing import Any

import httpx

from moorage.catalog.problems.deploying import (
    CLOUD_REFUSED,
    GRANT_MISSING,
    NO_SUCH_ENDPOINT,
    REQUEST_FAILED,
    WORKSPACE_LOGIN,
)
from moorage.core.findings import MoorageError, StatusError
from moorage.core.wording import cause, shorten
from moorage.targets.answers import parsed
from moorage.targets.databricks.target import REQUEST_SECONDS
from moorage.targets.databricks.workspace import Json, Workspace
from moorage.tasks.generation import is_chat

# The seconds between retries, while the endpoint is throttled or scales up from zero.
PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)

_TIMEOUT = httpx.Timeout(REQUEST_SECONDS + 30, connect=30)
_TABLES = ("dataframe_records", "dataframe_split", "instances")


def send(workspace: Workspace, name: str, body: bytes, kind: str, stream: bool) -> Iterator[bytes]:
    if kind.startswith(("image/", "audio/")):
        asked: Any = {"inputs": base64.b64encode(body).decode()}
    elif not isinstance(asked := parsed(body), dict):
        yield from _post(workspace, name, body, kind)
        return
    asked = _for_mlflow(asked)
    try:
        yield from _post(workspace, name, json.dumps(asked).encode(), "application/json")
    except StatusError as error:
        if not (stream and error.status < 500 and "stream" in error.finding.message.lower()):
            raise
        whole = {key: value for key, value in asked.items() if key != "stream"}
        yield from _post(workspace, name, json.dumps(whole).encode(), "application/json")


def _for_mlflow(body: Json) -> Json:
    """MLflow drops every key beside the input but `params`, and keeps what is in a row."""
    outside = {key: body[key] for key in ("params", "stream") if key in body}
    beside = {key: value for key, value in body.items() if key not in ("inputs", *outside)}
    if body.keys() & _TABLES:
        parameters, params = beside.pop("parameters", None), body.get("params") or {}
        if isinstance(parameters, dict) and isinstance(params, dict):
            return beside | outside | {"params": params | parameters}
    elif "inputs" in body and beside:
        inputs = body["inputs"]
        items = inputs if isinstance(inputs, list) and not is_chat(inputs) else [inputs]
        return {"dataframe_records": [{"inputs": item} | beside for item in items]} | outside
    return body


def _post(workspace: Workspace, name: str, body: bytes, kind: str) -> Iterator[bytes]:
    url = f"{workspace.host}/serving-endpoints/{name}/invocations"
    pauses = iter(PAUSES)
    try:
        # The SDK trusts this bundle, and httpx would not.
        bundle = os.environ.get("REQUESTS_CA_BUNDLE")
        trusted = ssl.create_default_context(cafile=bundle) if bundle else True
        with httpx.Client(timeout=_TIMEOUT, verify=trusted) as client:
            while True:
                headers = workspace.credentials() | {"Content-Type": kind}
                with client.stream("POST", url, content=body, headers=headers) as response:
                    if response.is_success:
                        yield from response.iter_bytes()
                        return
                    response.read()
                if response.status_code not in (429, 503) or (pause := next(pauses, None)) is None:
                    raise _failure(response, name, workspace.host)
                time.sleep(pause)
    except (httpx.HTTPError, OSError) as error:
        raise CLOUD_REFUSED.error(
            call=f"The request to {name}", cause=cause(error), hint=CLOUD_REFUSED.general_fix
        ) from error


def _failure(response: httpx.Response, name: str, host: str) -> MoorageError:
    status, answer = response.status_code, parsed(response.content)
    said = str(answer.get("message", answer) if isinstance(answer, dict) else answer)
    # MLflow puts the whole input before the model's own words.
    said = shorten(said[max(said.rfind("error["), 0) :], 1500)
    if status == 401:
        return WORKSPACE_LOGIN.error(cause=said)
    if status == 403:
        return GRANT_MISSING.error(call=f"a request to {name}", cause=said)
    if status == 404 and not said.startswith("error["):
        return NO_SUCH_ENDPOINT.error(name=name, place=host)
    return StatusError(REQUEST_FAILED.finding(status=status, answer=said), status)
