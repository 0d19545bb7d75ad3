"""A serving endpoint: its state, its logs and its requests."""

import base64
import json
import logging
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from moorage.catalog.problems.deploying import (
    CLOUD_REFUSED,
    DEPLOYMENT_FAILED,
    GRANT_MISSING,
    NO_SUCH_ENDPOINT,
    REQUEST_FAILED,
    WORKSPACE_LOGIN,
)
from moorage.core.findings import MoorageError, StatusError
from moorage.core.wording import cause, shorten
from moorage.targets.databricks.target import DatabricksTarget
from moorage.targets.databricks.workspace import AbsentError, Json, Workspace
from moorage.targets.payloads import parsed
from moorage.tasks.generation import is_chat

ENDPOINTS = "/api/2.0/serving-endpoints"
POLL_SECONDS = 10.0
# Databricks itself gives up on a GPU's image after an hour.
TIMEOUT_SECONDS = 2 * 3600.0
# The seconds between retries, while the endpoint is throttled or scales up from zero.
PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)

_TIMEOUT = httpx.Timeout(DatabricksTarget.request_timeout + 30, connect=30)
_TABLES = ("dataframe_records", "dataframe_split", "instances")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class EndpointState:
    """An endpoint at one moment. A failed update stays in `pending`, beside what is `live`."""

    ready: bool
    update: str
    live: list[Json]
    pending: list[Json]
    tags: dict[str, str]

    @property
    def updating(self) -> bool:
        return self.update == "IN_PROGRESS"

    @property
    def message(self) -> str:
        states = (entity.get("state", {}) for entity in self.pending or self.live)
        said = (s.get("deployment_state_message") or s.get("deployment") for s in states)
        return "; ".join(filter(None, said)) or self.update

    def has(self, entity: Json) -> bool:
        """Whether `entity` is live and unchanged. Databricks omits an empty or false setting."""
        return any(
            all((live.get(key) or None) == (value or None) for key, value in entity.items())
            for live in self.live
        )

    def serves(self, entity: Json) -> bool:
        """READY is not enough: it is also the state of an endpoint whose update failed."""
        return self.ready and any(
            live["name"] == entity["name"]
            and live.get("state", {}).get("deployment") != "DEPLOYMENT_FAILED"
            for live in self.live
        )


class ServingEndpoint:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.name = name
        self._workspace = workspace
        self._printed: dict[tuple[str, str], list[str]] = {}

    def call(self, method: str, route: str = "", body: Json | None = None) -> Json:
        return self._workspace.rest(method, f"{ENDPOINTS}/{self.name}{route}", body)

    def find(self) -> EndpointState | None:
        try:
            found = self.call("GET")
        except AbsentError:
            return None
        return EndpointState(
            found.get("state", {}).get("ready") == "READY",
            found.get("state", {}).get("config_update", "NOT_UPDATING"),
            found.get("config", {}).get("served_entities", []),
            found.get("pending_config", {}).get("served_entities", []),
            {tag["key"]: tag.get("value", "") for tag in found.get("tags", [])},
        )

    def get(self) -> EndpointState:
        if state := self.find():
            return state
        raise NO_SUCH_ENDPOINT.error(name=self.name, place=self._workspace.host)

    def wait(self) -> EndpointState:
        """Wait until no update is in progress, and show how it goes."""
        started, said = time.monotonic(), ""
        while (state := self.get()).updating:
            minutes, seconds = divmod(int(waited := time.monotonic() - started), 60)
            if waited > TIMEOUT_SECONDS:
                reason = f"after {minutes} minutes it still says: {state.message}"
                raise DEPLOYMENT_FAILED.error(name=self.name, reason=reason)
            if (news := f"{minutes} {state.message}") != said:
                log.info("%d:%02d %s", minutes, seconds, state.message)
                said = news
            with suppress(MoorageError):
                for line in self.new_lines(state.pending):
                    log.info("  %s", line)
            time.sleep(POLL_SECONDS)
        return state

    def log_of(self, entity: Json, kind: str) -> str:
        """`kind` is `build-logs` or `logs`."""
        try:
            return str(self.call("GET", f"/served-models/{entity['name']}/{kind}").get("logs", ""))
        except AbsentError:
            return ""

    def new_lines(self, entities: list[Json]) -> Iterator[str]:
        for entity in entities:
            for kind in ("build-logs", "logs"):
                if lines := self.log_of(entity, kind).splitlines():
                    yield from _after(self._printed.get((entity["name"], kind), []), lines)
                    self._printed[entity["name"], kind] = lines

    def lines(self, follow: bool) -> Iterator[str]:
        while True:
            state = self.get()
            yield from self.new_lines(state.live + state.pending)
            if not follow:
                return
            time.sleep(POLL_SECONDS)


def _after(old: list[str], new: list[str]) -> list[str]:
    """The lines that are new. The API gives only the log's tail, which overlaps the last one."""
    for start, line in enumerate(old):
        if line == new[0] and old[start:] == new[: len(old) - start]:
            return new[len(old) - start :]
    return new


def send(workspace: Workspace, name: str, body: bytes, kind: str, stream: bool) -> Iterator[bytes]:
    """Send a request in plain HTTP, since the SDK's `query` takes no image and cannot stream."""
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
