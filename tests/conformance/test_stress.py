"""A real server under crowds, abandonment and nonsense. benchmarks/stress.py has the timings."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from support.processes import eventually, metric, server_process

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer sesame"}
ROUTES = ["/invocations", "/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
POISON = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    for schema in (
        {"type": "nope"},
        {"$ref": "#"},
        {"$ref": "#/$defs/missing"},
        {"type": "string", "pattern": "(?<=a)b["},
        {"type": "string", "pattern": r"^\p{Greek}\x{1F600}$"},
        {"type": "string", "minLength": 5, "maxLength": 2},
        {"type": "string", "maxLength": 10**9},
        {"type": "integer", "minimum": -1e300},
        {"type": "array", "items": False, "minItems": 1},
        {"anyOf": [False, {"const": "\0"}]},
        {"enum": []},
    )
] + [
    {"prompt": "boat " * 50_000},
    {"prompt": [2**31 - 1]},
    {"prompt": ""},
    {"temperature": 1e-45, "top_p": 1e-45, "min_p": 1},
    {"temperature": 100, "top_k": 2**31 - 1, "seed": -(2**63)},
    {"repetition_penalty": 0.01, "frequency_penalty": -2},
    {"min_tokens": 2**31 - 1, "stop_token_ids": list(range(400))},
    {"logit_bias": dict.fromkeys(range(400), -100)},
]


@pytest.fixture(scope="module")
def server(engine, tiny_model):
    with server_process(tiny_model, *engine.flags, "--api-key", "sesame") as server:
        server.client.headers.update(KEY)
        yield server
        assert metric(server.client, "moorage_worker_restarts") == 0, server.log


def is_object(value):
    return isinstance(value, dict)


def crowd(server):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=server.url, headers=KEY, limits=limits, timeout=300)


@pytest.mark.extended
def test_500_clients_each_get_an_answer_or_a_429(server):
    async def storm():
        async with crowd(server) as client:
            body = {"prompt": "Hi", "max_tokens": 20, "ignore_eos": True}
            calls = [client.post("/v1/completions", json=body) for _ in range(500)]
            return await asyncio.gather(*calls, client.get("/ping"))

    *responses, ping = asyncio.run(storm())
    statuses = Counter(response.status_code for response in responses)
    assert statuses.keys() <= {200, 429} and statuses[200] >= 128 and ping.status_code == 200
    assert {r.json()["usage"]["completion_tokens"] for r in responses if r.is_success} == {20}


def test_100_abandoned_requests_free_the_engine(server):
    async def abandon():
        async with crowd(server) as client:
            body = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "n": 4}
            calls = [
                asyncio.create_task(client.post("/v1/completions", json=body | {"stream": n < 50}))
                for n in range(100)
            ]
            await asyncio.to_thread(
                eventually, lambda: metric(server.client, "moorage_engine_requests") == 400
            )
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(abandon())
    eventually(lambda: not metric(server.client, "moorage_engine_requests"))
    # They asked for 800,000 tokens, so an engine that went on with them would never come to rest.
    workers = psutil.Process(server.process.pid).children(recursive=True)
    eventually(lambda: all(worker.cpu_percent(0.3) < 5 for worker in workers), 30)
    assert server.client.post("/v1/completions", json={"prompt": "Hi"}).is_success


def test_every_route_but_the_probes_needs_the_key(server):
    paths = server.client.get("/openapi.json").json()["paths"]
    answered = {
        path
        for path, methods in paths.items()
        for method in methods
        if httpx.request(method, server.url + path.format(name="x")).status_code != 401
    }
    assert paths.keys() > {*ROUTES, "/v1/models/{name}"}
    assert answered == {"/ping", "/health", "/metrics", "/execution-parameters"}


def test_a_poisoned_request_harms_no_neighbour(server):
    def ask(**more):
        body = {"prompt": "The boat", "max_tokens": 8} | more
        return server.client.post("/v1/completions", json=body)

    form = {"schema": {"const": "harbour " * 20}}
    plain = {"max_tokens": 300, "ignore_eos": True}
    held = {"max_tokens": 1500, "response_format": {"type": "json_schema", "json_schema": form}}
    with ThreadPoolExecutor(2) as pool:
        for poison in POISON:
            neighbours = pool.submit(ask, **plain), pool.submit(ask, **held)
            response = ask(**poison)
            assert response.status_code in (200, 400), (poison, response.text)
            first, second = (neighbour.result().json() for neighbour in neighbours)
            assert first["usage"]["completion_tokens"] == 300, poison
            assert json.loads(second["choices"][0]["text"]) == "harbour " * 20, poison


@pytest.mark.extended
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("route", ROUTES)
def test_schemathesis_finds_no_5xx(short_server, route, mode):
    document = schemathesis.openapi.from_url(f"{short_server.url}/openapi.json")
    statuses = set()

    @given(document[route]["POST"].as_strategy(generation_mode=mode))
    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    def ask(case):
        # Nearly every body would else stop at a name that the server does not know.
        for part in filter(
            is_object, [case.body, is_object(case.body) and case.body.get("parameters")]
        ):
            for name in ("model", "adapter_id", "src_lang", "tgt_lang"):
                part.pop(name, None)
        statuses.add((response := case.call()).status_code)
        assert response.status_code < 500 and "internal-error" not in response.text, response.text

    ask()
    reaches_engine = mode is schemathesis.GenerationMode.POSITIVE and route != "/v1/embeddings"
    assert (200 if reaches_engine else 400) in statuses


@pytest.fixture(scope="module")
def short_server(engine, tiny_model):
    """A short context keeps the answers to generated bodies short."""
    with server_process(tiny_model, *engine.flags, "--max-context", 96) as server:
        yield server
