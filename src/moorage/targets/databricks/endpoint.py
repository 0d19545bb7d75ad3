"""A serving endpoint: its state, its logs, and the wait for a change to end."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from moorage.catalog.problems.deploying import DEPLOYMENT_FAILED, NO_SUCH_ENDPOINT
from moorage.core.findings import MoorageError
from moorage.targets.databricks.workspace import AbsentError, Json, Workspace

ENDPOINTS = "/api/2.0/serving-endpoints"
POLL_SECONDS = 10.0
# Databricks itself gives up on a GPU's image after an hour.
TIMEOUT_SECONDS = 2 * 3600.0

_OUTPUT_ONLY = ("state", "creator", "creation_timestamp", "foundation_model")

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


def as_input(entity: Json) -> Json:
    return {key: value for key, value in entity.items() if key not in _OUTPUT_ONLY}


def _after(old: list[str], new: list[str]) -> list[str]:
    """The lines that are new. The API gives only the log's tail, which overlaps the last one."""
    for start, line in enumerate(old):
        if line == new[0] and old[start:] == new[: len(old) - start]:
            return new[len(old) - start :]
    return new
