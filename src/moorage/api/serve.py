"""`moorage.serve`: a model behind HTTP."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, Unpack

from moorage.api.options import (
    ModelKeywords,
    PathLike,
    byte_count,
    checked,
    command_with_base,
    model_options,
)
from moorage.api.variables import Variables
from moorage.api.workers import WORKERS, Workers
from moorage.artifact.locate import is_hub_id, model_name
from moorage.catalog.problems.files import PATH_NOT_FOUND
from moorage.catalog.servers import BOOLEANS
from moorage.core.findings import MoorageError
from moorage.core.options import ModelOptions
from moorage.server.admission import Limits
from moorage.server.app import create_app
from moorage.server.listener import Listener, runs_as_container
from moorage.tasks.media import Fetcher
from moorage.worker.pool import Pool

log = logging.getLogger(__name__)


class Server:
    """A running server, as `serve` returns it. As a context manager, it stops on leaving."""

    def __init__(self, listener: Listener, engine: Pool, clean_up: Callable[[], None]) -> None:
        self._listener, self._engine, self._clean_up = listener, engine, clean_up
        self.url: str = listener.url

    def stop(self) -> None:
        """Finish the requests in flight, then unload the model."""
        try:
            self._listener.drain()
        finally:
            self._engine.stop()
            self._clean_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(
    model: PathLike | None = None,
    *,
    host: str | None = None,
    port: int | None = None,
    api_key: str | None = None,
    max_requests: int | None = None,
    max_body: int | str | None = None,
    allow_host: str | Sequence[str] = (),
    background: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> Server:
    """Serve until SIGTERM or Ctrl-C. With `background`, return as soon as the model answers."""
    variables = Variables(os.environ)
    variables.apply()
    options = _options(_default_model(variables) if model is None else model, keywords, variables)
    hosts = tuple(map(str.lower, [allow_host] if isinstance(allow_host, str) else allow_host))
    flags = {"host": host, "port": port, "max_requests": max_requests, "max_body": max_body}
    command = command_with_base(["serve", options.model], options, {**flags, "allow_host": hosts})
    limits = _limits(api_key, max_requests, max_body, variables)
    chosen_port = variables.text("SAGEMAKER_BIND_TO_PORT") or 8080 if port is None else port
    as_container = runs_as_container(model is not None)
    installs = variables.choice(BOOLEANS, "MOORAGE_INSTALL_REQUIREMENTS")

    engine = Pool(variables.number(WORKERS) or 1)
    app = create_app(engine, limits, Fetcher(hosts), lambda: engine.restarts)
    # Listen first, so that a port in use fails at once and /ping says 503 while the model loads.
    listener = Listener(
        app,
        host or ("0.0.0.0" if as_container else "127.0.0.1"),
        checked("port", chosen_port, int, ge=0, le=65535),
    )
    scratch = TemporaryDirectory(prefix="moorage-")
    server = Server(listener, engine, scratch.cleanup)
    workers = Workers(
        options,
        command,
        variables,
        hosts,
        Path(scratch.name) if (as_container if installs is None else installs) else None,
        variables.model_dir if model is None and variables.model_dir.is_dir() else None,
    )

    def start() -> None:
        launches = workers.launches()
        log.info("Loading %s", model_name(options.model))
        engine.start(launches)
        log.info("%s: %s", engine.info.name, engine.info.summary)
        log.info("Ready at %s", server.url)

    if background:
        try:
            start()
        except BaseException:
            server.stop()
            raise
        return server
    with _sigterm_interrupts(), suppress(KeyboardInterrupt), server:
        start()
        engine.ended.wait()
    if engine.failure:
        raise MoorageError(engine.failure)
    return server


def _default_model(variables: Variables) -> str:
    if named := variables.text("HF_MODEL_ID"):
        return named
    if not variables.model_dir.is_dir():
        what = f"No model was named, and {variables.model_dir}"
        hint = "Name a model: moorage serve MODEL. Or set HF_MODEL_ID."
        raise PATH_NOT_FOUND.error(what=what, hint=hint)
    return str(variables.model_dir)


def _options(model: PathLike, keywords: ModelKeywords, variables: Variables) -> ModelOptions:
    given: Any = variables.model_keywords(keywords, is_hub_id(os.fspath(model)))
    return replace(
        model_options(model, given),
        max_input=variables.number("MAX_INPUT_TOKENS", "MAX_INPUT_LENGTH"),
        max_gpus=variables.number("SM_NUM_GPUS", least=0),
    )


def _limits(
    api_key: str | None, max_requests: int | None, max_body: int | str | None, variables: Variables
) -> Limits:
    key = os.environ.get("MOORAGE_API_KEY") if api_key is None else api_key
    defaults = Limits()
    return Limits(
        # An unset shell variable must not turn into a server without a key.
        api_key=None if key is None else checked("api_key", key.strip(), str, min_length=1),
        max_requests=checked("max_requests", max_requests, int | None, ge=1)
        or variables.number("MAX_CONCURRENT_REQUESTS")
        or defaults.max_requests,
        max_body=(variables.max_body or defaults.max_body)
        if max_body is None
        else byte_count("max_body", max_body),
        concurrent_transforms=variables.number("SAGEMAKER_MAX_CONCURRENT_TRANSFORMS", least=0)
        or variables.number(WORKERS)
        or defaults.concurrent_transforms,
    )


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Make SIGTERM start the drain as Ctrl-C does. Only a further Ctrl-C cuts the drain short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        log.info("Finishing the requests in flight")
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
