"""Packages under the real MLflow, in environments built from their own requirements."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import pytest
import uv

import moorage
from support import ggufs, real, tiny
from support.processes import eventually, is_gone

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Qual é a capital da França?"}]
SAMPLING = {"temperature": 0, "top_p": 0.9, "top_k": 40, "repeat_penalty": 1.1, "max_tokens": 32}
# Moorage and all that it needs, as a notebook has them.
INSTALLED = [str(Path(moorage.__file__).parents[1]), sysconfig.get_path("purelib")]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("databricks")
    source = Path(shutil.copy(ggufs.of(real.CHAT), folder))
    package = moorage.pack(source, target="databricks", output=folder / "package").path
    source.unlink()
    return package


@pytest.fixture(
    scope="module", params=["mlflow>=3", pytest.param("mlflow==2.20.1", marks=pytest.mark.extended)]
)
def environment(request, package, tmp_path_factory):
    """The variables of a clean one."""
    folder = tmp_path_factory.mktemp("environment")
    install = ["pip", "install", "--system-certs", "--python", folder]
    for command in (
        ["venv", "--python", sys.executable, folder],
        [*install, "-r", package / "requirements.txt", request.param],
    ):
        subprocess.run([uv.find_uv_bin(), "--quiet", *command], check=True)
    yield {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "OMP_NUM_THREADS": "1",
    }
    shutil.rmtree(folder)


def run(environment, code, *arguments):
    """What the code prints last, as JSON."""
    command = ["python", "-P", "-c", textwrap.dedent(code), *map(str, arguments)]
    # MLflow leaves its own files in the working directory.
    with TemporaryDirectory() as folder:
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def mlflow_server(package, environment, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", package, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "4", "--timeout", "300"]
    with log.open("w") as file:
        server = psutil.Popen(command, env=environment, cwd=log.parent, stdout=file, stderr=file)

    def is_up():
        assert server.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return client.get("/ping").is_success

    # A connection of its own for each request, so that every worker gets some.
    limits = httpx.Limits(max_keepalive_connections=0)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=200, limits=limits
        ) as client:
            eventually(is_up, 300)
            yield server, client
    finally:
        started = [server, *server.children(recursive=True)]
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        for process in psutil.wait_procs(started, 20)[1]:
            process.kill()


def mapping(server, part):
    """The server's processes that have a file with this in its path in their memory."""
    found = []
    for process in server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * any(part in area.path for area in process.memory_maps())
    return found


def content(response):
    assert response.status_code == 200, response.text
    answer = response.json()
    return answer.get("predictions", answer)["choices"][0]["message"]["content"]


@pytest.mark.extended
def test_four_workers_share_one_model_and_outlive_its_owner(package, environment, tmp_path):
    idle = """
        import psutil, mlflow.pyfunc.scoring_server, fastapi
        print(psutil.Process().memory_info().rss)
    """
    without_a_model, weights = run(environment, idle), package / "data/model.gguf"
    with (
        mlflow_server(package, environment, tmp_path / "log") as (server, client),
        ThreadPoolExecutor(8) as threads,
    ):

        def ask(body):
            return client.post("/invocations", json=body)

        bodies = [{"messages": QUESTION} | SAMPLING, {"inputs": QUESTION, "params": SAMPLING}]
        assert all("Paris" in content(answer) for answer in threads.map(ask, bodies * 4))

        (engine,) = mapping(server, str(weights))
        host, owner = engine.parents()[:2]
        workers = [each for each in owner.parent().children() if each in mapping(server, "pandas")]
        assert len(workers) == 4
        size = weights.stat().st_size
        assert engine.memory_info().rss > size
        assert all(each.memory_info().rss < without_a_model + size / 2 for each in [host, *workers])

        long = {"messages": QUESTION, "max_tokens": 100, "ignore_eos": True}
        in_flight, spent = [threads.submit(ask, long) for _ in range(6)], engine.cpu_times().user
        eventually(lambda: engine.cpu_times().user > spent + 0.5)
        owner.kill()
        for request in in_flight:
            # Only the dead worker's own connections may be lost.
            with suppress(httpx.TransportError):
                assert content(request.result())
        assert all("Paris" in content(answer) for answer in threads.map(ask, bodies * 2))
        assert is_gone(engine)
        assert len(mapping(server, str(weights))) == 1

        for wrong in ({"inputs": []}, {"inputs": {"a": 1}}, {"messages": QUESTION, "top_p": 7}):
            refused = ask(wrong)
            assert refused.status_code == 400
            assert "error[invalid-payload]" in refused.json()["message"]


def test_the_signature_suits_unity_catalog_and_keeps_every_form(package, environment):
    code = """
        import importlib.util, json, sys, mlflow, psutil
        from mlflow.pyfunc.scoring_server import invocations
        from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore

        assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("moorage")
        UcModelRegistryStore._validate_model_signature(None, sys.argv[1])
        model, (chat, forms) = mlflow.pyfunc.load_model(sys.argv[1]), json.loads(sys.argv[2])
        schema, params = model.metadata.get_input_schema(), {"max_tokens": 3}

        def ask(form):
            body = json.dumps(form | {"params": params})
            try:
                answer = invocations(body, "application/json", model, schema)
            except mlflow.MlflowException as error:
                return error.error_code
            return json.loads(answer.response)["predictions"]

        answers = [ask(form) for form in forms]
        chunks = list(model.predict_stream({"messages": chat}, params=params))
        stream = model.predict_stream({"messages": chat, "ignore_eos": True, "max_tokens": 4000})
        next(stream)
        psutil.Process().children()[0].kill()
        try:
            list(stream)
        except mlflow.MlflowException as error:
            print(json.dumps([answers, chunks, error.error_code]))
    """
    rows = [{"prompt": "One", "max_tokens": 2}, {"prompt": "Two", "max_tokens": 1}]
    forms = [
        {"instances": QUESTION},
        {"dataframe_split": {"columns": ["messages"], "data": [[QUESTION]]}},
        {"dataframe_records": [rows[0], {"prompt": "Two"}]},
        {"instances": rows},
        {"inputs": "One"},
        {"inputs": ["One", "Two"]},
        {"inputs": [QUESTION, QUESTION]},
    ]
    answers, chunks, broken = run(environment, code, package, json.dumps([QUESTION, forms]))
    bare, split, records, instances, text, texts, nested = answers
    streamed = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert [each["choices"][0]["message"]["content"] for each in (bare, split)] == [streamed] * 2
    assert [each["usage"]["completion_tokens"] for each in records + instances] == [2, 3, 2, 1]
    assert [each["generated_text"][:3] for each in text + texts] == ["One", "One", "Two"]
    assert (nested, broken) == ("INVALID_PARAMETER_VALUE", "TEMPORARILY_UNAVAILABLE")


def test_a_notebook_logs_and_registers_a_model(environment, tiny_gguf):
    code = """
        import json, sys, mlflow
        sys.path += sys.argv[2:]
        import moorage.mlflow

        # MLflow 2.20 cannot use today's SQLAlchemy, and the current one wants a database.
        mlflow.set_tracking_uri("mlruns" if mlflow.__version__ < "3" else "sqlite:///runs.db")
        with mlflow.start_run() as run:
            logged = moorage.mlflow.log_model(
                sys.argv[1], name="chat", registered_model_name="tiny", max_context=64
            )
        model = mlflow.pyfunc.load_model(f"models:/tiny/{logged.registered_model_version}")
        assert model.metadata.run_id == run.info.run_id
        answer = model.predict({"prompt": "Hi"}, params={"max_tokens": 2, "ignore_eos": True})
        print(json.dumps([model.metadata.metadata, answer["usage"]["completion_tokens"]]))
    """
    assert run(environment, code, tiny_gguf, *INSTALLED) == [{"task": "llm/v1/chat"}, 2]


@pytest.mark.parametrize("environment", ["mlflow>=3"], indirect=True)
@pytest.mark.extended
def test_other_tasks_keep_their_inputs_and_parameters(environment, tmp_path):
    """These take torch from the tests' own environment, since it is a large download."""
    code = """
        import json, sys, mlflow, pandas
        model = mlflow.pyfunc.load_model(sys.argv[1])
        rows, params = json.loads(sys.argv[2])
        print(json.dumps(model.predict(pandas.DataFrame(rows), params=params)))
    """

    def predict(model, rows, **params):
        package = moorage.pack(model, target="databricks", output=tmp_path / "out").path
        borrowing = environment | {"PYTHONPATH": INSTALLED[1]}
        return run(borrowing, code, package, json.dumps([rows, params]))

    good, bad = predict(real.SENTIMENT, [{"text": "Lovely!"}, {"text": "Awful."}], top_k=2)
    assert [each["label"] for each in good] == [each["label"] for each in reversed(bad)]
    assert (len(good), good[0]["label"]) == (2, "POSITIVE")
    vectors = predict(ggufs.of(real.EMBEDDER), ["a boat", "a ship"])
    assert [len(vector) for vector in vectors] == [384, 384]

    picture = "data:image/png;base64," + base64.b64encode(tiny.picture()).decode()
    parts = [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": picture}},
    ]
    rows = [{"messages": [{"role": "user", "content": parts[:count]}]} for count in (1, 2)]
    blind, seeing = predict(tiny.save_llava_next(tmp_path / "llava"), rows, max_tokens=2)
    assert seeing["usage"]["prompt_tokens"] > blind["usage"]["prompt_tokens"] + 10
