"""What the engine needs from each family of tasks."""

from typing import Protocol

from moorage.core.requests import ModelRequest, Request
from moorage.engines.protocol import RequestHandle


class Backend(Protocol):
    context: int | None
    default_beams: int
    # How it batches, for the log.
    batching: str

    def warm_up_request(self) -> ModelRequest: ...

    def accept(self, request: Request, adapter: str | None, handle: RequestHandle) -> None:
        """Check and queue a request, on the intake thread. Raises `MoorageError` to refuse it."""

    def wants_company(self) -> bool:
        """Whether the next step starts a batch that later arrivals could not join."""

    def step(self) -> bool:
        """Do some work, on the engine's thread; False when there is none."""
