"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from moorage.catalog.problems.payload import UNKNOWN_ROUTE
from moorage.core.findings import MoorageError
from moorage.core.wording import choices, shorten
from moorage.engines.protocol import Engine
from moorage.server.admission import AdmissionMiddleware, Limits
from moorage.server.errors import WireFormat, error_response, failure_response, wire_format_of
from moorage.server.invocations import (
    BodyHandler,
    accept_of,
    handler_for,
    read_body,
    through_hooks,
    toolkit,
)
from moorage.server.metrics import MeteredEngine, Metrics
from moorage.server.mlflow import is_mlflow
from moorage.server.openai import chat, completions, embeddings
from moorage.server.openapi import describe
from moorage.server.responses import respond
from moorage.tasks.decoding import as_text, read_json
from moorage.tasks.media import Fetcher, MediaLoader
from moorage.tasks.media_types import JSON, MediaType
from moorage.tasks.request import RequestContext

_OPENAI_ROUTES = {
    "/v1/chat/completions": chat,
    "/v1/completions": completions,
    "/v1/embeddings": embeddings,
}


class Routes:
    def __init__(
        self, engine: Engine, limits: Limits, fetcher: Fetcher, restarts: Callable[[], int]
    ) -> None:
        self._limits = limits
        self.metrics = Metrics(self._ready, restarts)
        self._engine, self._fetcher = MeteredEngine(engine, self.metrics), fetcher
        self._started = int(time.time())

    async def ping(self) -> dict[str, str]:
        _ = self._engine.info  # Raises until the model has answered.
        return {"status": "Healthy"}

    async def scrape(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> dict[str, Any]:
        info = self._engine.info
        common = {"object": "model", "created": self._started, "owned_by": "moorage"}
        facts = {"task": info.task.name, "max_model_len": info.context, "engine": info.summary}
        names = dict.fromkeys([info.name, *info.adapters])
        return {"object": "list", "data": [{"id": name} | common | facts for name in names]}

    async def model(self, name: str) -> dict[str, Any]:
        chosen = RequestContext(self._engine, MediaLoader(self._fetcher)).adapter(None, name)
        listed: list[dict[str, Any]] = (await self.models())["data"]
        return next((entry for entry in listed if entry["id"] == chosen), listed[0])

    async def execution_parameters(self) -> dict[str, Any]:
        _ = self._engine.info
        megabytes = min(max(self._limits.max_body // 2**20, 1), 6)
        return {
            # SageMaker refuses a job whose product of the two passes 100.
            "MaxConcurrentTransforms": min(self._limits.concurrent_transforms, 100 // megabytes),
            "BatchStrategy": "MULTI_RECORD",
            "MaxPayloadInMB": megabytes,
        }

    async def invocations(self, request: Request) -> Response:
        headers, content = request.headers, await request.body()
        if self._engine.info.has_script:
            return await self._answer(partial(through_hooks, headers=headers), content, "toolkit")
        # SageMaker passes on no query, and of the client's own headers only this one.
        attributes = dict(parse_qsl(headers.get("x-amzn-sagemaker-custom-attributes", "")))
        prompt = request.query_params.get("prompt") or attributes.get("prompt")
        body = read_body(content, headers.get("content-type"), prompt)
        handler = handler_for(body, self._engine.info.task)
        if handler is toolkit:
            return await self._answer(partial(toolkit, accept=accept_of(headers)), body, "toolkit")
        return await self._answer(handler, body, "mlflow" if is_mlflow(body) else "openai")

    def openai(self, handler: BodyHandler) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            body = read_json(as_text(await request.body(), MediaType(JSON)))
            return await self._answer(handler, body, "openai")

        return route

    async def _answer(self, handler: BodyHandler, body: Any, wire_format: WireFormat) -> Response:
        ctx = RequestContext(self._engine, MediaLoader(self._fetcher))
        try:
            return await respond(await handler(ctx, body), ctx, wire_format)
        except Exception as error:
            return failure_response(error, wire_format)

    def _ready(self) -> bool:
        try:
            return bool(self._engine.info)
        except MoorageError:
            return False


def create_app(
    engine: Engine, limits: Limits, fetcher: Fetcher, restarts: Callable[[], int] = lambda: 0
) -> ASGIApp:
    routes = Routes(engine, limits, fetcher, restarts)
    table: dict[str, tuple[Callable[..., Any], list[str]]] = {
        "/ping": (routes.ping, ["GET", "HEAD", "POST"]),
        "/health": (routes.ping, ["GET", "HEAD"]),
        "/metrics": (routes.scrape, ["GET"]),
        "/execution-parameters": (routes.execution_parameters, ["GET"]),
        "/invocations": (routes.invocations, ["POST"]),
        "/v1/models": (routes.models, ["GET"]),
        "/v1/models/{name:path}": (routes.model, ["GET"]),
        **{path: (routes.openai(handler), ["POST"]) for path, handler in _OPENAI_ROUTES.items()},
    }

    async def document() -> dict[str, Any]:
        return describe({path: methods for path, (_, methods) in table.items()})

    table["/openapi.json"] = document, ["GET"]

    async def refused(request: Request, error: Exception) -> Response:
        return failure_response(error, wire_format_of(request.url.path))

    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.url.path
        hint = f"Use {table[path][1][0]}." if path in table else choices(path, table)
        finding = UNKNOWN_ROUTE.finding(method=request.method, path=shorten(path, 100), hint=hint)
        response = error_response(finding, wire_format_of(path), error.status_code)
        response.headers.update(error.headers or {})
        return response

    app = FastAPI(
        openapi_url=None, exception_handlers={MoorageError: refused, HTTPException: no_route}
    )
    for path, (endpoint, methods) in table.items():
        app.add_api_route(path, endpoint, methods=methods)
    return AdmissionMiddleware(
        app, limits, routes.metrics, table, require_ready=lambda: engine.info
    )
