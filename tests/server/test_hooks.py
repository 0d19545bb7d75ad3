"""Scripts that bring their own model, behind a real worker process."""

import io
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

import moorage
from support.processes import eventually, is_gone, server_process
from support.running import refusal
from support.scripts import post, serving, with_script

SCRIPT = """
    import json, os, pathlib, subprocess, sys, time
    import numpy as np
    from mms.service import PredictionException

    def model_fn(model_dir):
        return pathlib.Path(model_dir)

    def count(data):
        for number in range(3):
            yield f"{number};"
            while not os.path.exists(data["gate"]):
                time.sleep(0.01)
            if data.get("fail"):
                raise RuntimeError("half way")

    def predict_fn(data, model, context):
        if isinstance(data, np.ndarray):
            return data * 2
        if data == ["bug"]:
            return {}.get("absent")["labels"]
        match data["inputs"]:
            case "pieces":
                return iter(["x", "y"])
            case "stream":
                return count(data)
            case "wait":
                pathlib.Path(data["gate"] + str(os.getpid())).touch()
                while not os.path.exists(data["gate"]):
                    time.sleep(0.01)
                return os.getpid()
            case "bug":
                return undefined_name
            case "long":
                raise RuntimeError('"é' * 5000)
            case "teapot":
                raise PredictionException("no coffee", 418)
            case "header":
                context.set_response_header(0, "X-Echo", data["text"])
                return context.get_all_request_header(0)
            case "modules":
                return sorted({"torch", "transformers", "moorage.checks"} & sys.modules.keys())
            case "child":
                return [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]
        return {"got": data["inputs"]}
"""
OUTPUT_FN = """
    def output_fn(prediction, accept):
        own = {"own": prediction["got"]} if isinstance(prediction, dict) else prediction
        return json.dumps(own, indent=2)
"""
LINES, TWO_RECORDS = "application/jsonlines", '{"inputs": "a"}\n{"inputs": "b"}\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_script(tmp_path_factory.mktemp("scripted"), SCRIPT)


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as client:
        yield client


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """A server that only SageMaker's variables configure: two workers, and its own output_fn."""
    base = tmp_path_factory.mktemp("container")
    with_script(base / "model", SCRIPT + OUTPUT_FN, name="code/handler.py")
    env = {
        "SAGEMAKER_BASE_DIR": str(base),
        "SAGEMAKER_PROGRAM": "handler.py",
        "SAGEMAKER_MODEL_SERVER_WORKERS": "2",
        "HF_MODEL_ID": "",
    }
    with server_process(env=env) as server:
        yield server.client


def ask(client, inputs, **more):
    return client.post("/invocations", json={"inputs": inputs, **more})


def test_a_script_with_its_own_model_runs_without_transformers_and_writes_nothing(client, folder):
    assert ask(client, "modules").json() == []
    assert [path.name for path in folder.rglob("*")] == ["code", "inference.py"]


def test_the_supplied_names_reach_no_other_program(client):
    done = subprocess.run([sys.executable, "-c", "import moorage, mms"], capture_output=True)
    assert b"No module named 'mms'" in done.stderr


@pytest.mark.parametrize(
    ("content", "content_type", "got"),
    [
        ('{"inputs": "é"}'.encode("latin-1"), "application/json; charset=ISO-8859-1", "é"),
        ("é", "text/plain", "é"),
        ("inputs\r\na\r\nb\r\n", "text/csv", ["a", "b"]),
    ],
)
def test_the_default_input_fn_decodes(client, content, content_type, got):
    assert post(client, content, content_type).json() == {"got": got}


def test_each_record_gets_its_own_line(client):
    response = post(client, TWO_RECORDS, LINES)
    assert response.text == '{"got":"a"}\n{"got":"b"}\n'
    assert response.headers["content-type"] == "application/jsonlines"
    assert response.headers["content-length"] == str(len(response.content))


def test_records_share_one_csv_header(client):
    assert post(client, TWO_RECORDS, LINES, Accept="text/csv").text == "got\r\na\r\nb\r\n"


def test_what_a_hook_yields_for_a_record_is_joined(client):
    assert post(client, '{"inputs": "pieces"}\n' * 2, LINES).text == '"xy"\n"xy"\n'


def test_a_scripts_output_fn_gets_one_record_and_fills_one_line(container):
    assert post(container, TWO_RECORDS, LINES).text == '{"own":"a"}\n{"own":"b"}\n'
    array = post(container, TWO_RECORDS, LINES, Accept="application/json")
    assert array.json() == [{"own": "a"}, {"own": "b"}]


@pytest.mark.parametrize(("body", "status"), [('["a"]', 400), ('"a"', 400), ('["bug"]', 500)])
def test_a_body_that_is_not_an_object_is_the_clients_fault(client, body, status):
    assert post(client, body).status_code == status


def test_arrays_go_in_and_out_and_objects_are_never_unpickled(client):
    def saved(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    npy = "application/x-npy"
    assert post(client, saved(np.arange(3)), npy).json() == [0, 2, 4]
    assert post(client, saved(np.arange(3)), npy, Accept=npy).content == saved(np.arange(3) * 2)
    refused = post(client, saved(np.array([{}])), npy)
    assert (refused.status_code, "never unpickled" in refused.text) == (400, True)


def test_a_hook_that_yields_is_streamed(client, tmp_path):
    body = {"inputs": "stream", "gate": str(tmp_path / "gate")}
    with client.stream("POST", "/invocations", json=body) as response:
        chunks = response.iter_text()
        assert next(chunks) == "0;"
        (tmp_path / "gate").touch()
        assert "".join(chunks) == "1;2;"


def test_a_stream_that_fails_does_not_look_finished(client, tmp_path):
    with pytest.raises(httpx.RemoteProtocolError):
        ask(client, "stream", gate=str(tmp_path), fail=True)
    assert ask(client, "next").status_code == 200


def test_a_fault_is_the_servers_or_the_clients_and_names_its_line(client):
    bug, teapot = ask(client, "bug"), ask(client, "teapot")
    line = 1 + next(n for n, text in enumerate(SCRIPT.split("\n")) if "undefined_name" in text)
    assert (bug.status_code, bug.json()["code"]) == (500, 500)
    assert f"predict_fn (code/inference.py:{line}: return undefined_name)" in bug.json()["message"]
    assert (teapot.status_code, teapot.json()["code"]) == (418, 418)
    assert client.post("/invocations", json={}).status_code == 400
    assert len(ask(client, "long").content) <= 2048


def test_a_hooks_header_stays_one_header_and_it_never_sees_the_key(client):
    body = json.dumps({"inputs": "header", "text": "é\r\nSet-Cookie: a"})
    response = post(client, body, Authorization="Bearer secret")
    assert response.headers["x-echo"] == "%C3%A9%0D%0ASet-Cookie: a"
    assert "secret" not in response.text


def test_openai_routes_say_where_to_go_instead(client):
    response = client.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, "/invocations" in response.text) == (400, True)


def test_each_worker_takes_one_call_at_a_time_and_ping_still_answers(container, tmp_path):
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(ask, container, "wait", gate=str(tmp_path / "gate")) for _ in range(5)]
        eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        assert container.get("/ping").status_code == 200
        assert container.get("/execution-parameters").json() == {
            "MaxConcurrentTransforms": 2,
            "BatchStrategy": "MULTI_RECORD",
            "MaxPayloadInMB": 6,
        }
        (tmp_path / "gate").touch()
        assert len({call.result().json() for call in calls}) == 2


def test_a_hook_that_never_returns_costs_only_its_request(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS", "1")
    with serving(folder) as client:
        _, child = ask(client, "child").json()
        child = psutil.Process(child)
        stuck = ask(client, "wait", gate=str(tmp_path / "never"))
        assert (stuck.status_code, stuck.json()["problem"]) == (503, "hook-timeout")
        eventually(lambda: ask(client, "again").status_code == 200)
        eventually(lambda: is_gone(child))


@pytest.mark.parametrize(
    ("source", "code", "says"),
    [
        ("def model_fn(d):\n    open('absent.bin')", "hook-failed", "code/inference.py:2"),
        ("import absent_library", "script-import", "absent_library"),
        ("def predict_fun(data, model): ...", "misspelt-hook", "predict_fn"),
        ("def model_fn(): ...", "hook-signature", "takes 0"),
        ("def model_fn(d) ...", "script-syntax", "not valid Python"),
        ("class H:\n    def model_fn(self, d): ...", "hook-in-class", "method of H"),
        (
            "transform_fn = lambda a, b, c, d: 1\ninput_fn = lambda a, b: 1",
            "conflicting-hooks",
            "input_fn",
        ),
    ],
)
def test_a_script_that_cannot_work_ends_the_start(tmp_path, source, code, says):
    finding = refusal(moorage.serve, with_script(tmp_path, source), port=0, background=True)
    assert (finding.code, says in finding.message) == (code, True)


@pytest.mark.parametrize("name", ["inference.py", "code/code/inference.py", "code/handler.py"])
def test_a_script_in_the_wrong_place_is_named(tmp_path, tiny_llama, name):
    folder = with_script(tmp_path, "def predict_fn(data, model): ...", tiny_llama, name)
    finding = refusal(moorage.serve, folder, port=0, background=True)
    assert (finding.code, name in finding.message) == ("misplaced-script", True)


def test_the_containers_folder_and_program_are_read_from_the_environment(container):
    assert ask(container, "a").json() == {"own": "a"}


def test_requirements_are_installed_only_on_request_and_never_into_this_environment(
    tmp_path, monkeypatch
):
    source = "import tide\nmodel_fn = lambda d: lambda inputs: tide.HEIGHT"
    code = with_script(tmp_path, source) / "code"
    with zipfile.ZipFile(code / "tide-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tide.py", "HEIGHT = 7")
        wheel.writestr("tide-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tide\nVersion: 1")
        wheel.writestr("tide-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tide-1.dist-info/RECORD", "")
    (code / "requirements.txt").write_text("--no-index\n./tide-1-py3-none-any.whl\n")
    assert "pip install -r" in refusal(moorage.serve, tmp_path, port=0, background=True).fix
    monkeypatch.setenv("MOORAGE_INSTALL_REQUIREMENTS", "1")
    with serving(tmp_path) as client:
        assert ask(client, "a").json() == 7
    assert subprocess.run(
        [sys.executable, "-c", "import tide"], stderr=subprocess.DEVNULL
    ).returncode


def test_the_default_model_serves_the_hooks_and_openais_routes_alike(tmp_path, tiny_llama):
    source = """
        def predict_fn(data, model):
            ids = model.tokenizer(data["inputs"], return_tensors="pt")
            by_hand = model.model.generate(**ids, max_new_tokens=5, do_sample=False)[0]
            calls = []
            model.model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
            (answer,) = model(data["inputs"], max_new_tokens=5, do_sample=False)
            text = model.tokenizer.decode(by_hand, skip_special_tokens=True)
            return [answer["generated_text"], text, len(calls)]
    """
    with serving(with_script(tmp_path, source, tiny_llama)) as client:
        called, by_hand, hooked = ask(client, "The harbour").json()
        body = {"prompt": "The harbour", "max_tokens": 5, "temperature": 0, "echo": True}
        assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == called
    assert called == by_hand
    assert hooked


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("from .helpers import clean", "Leave out the dots"),
        ("from transformers import TFAutoModel", "transformers<5"),
    ],
)
def test_a_failed_import_gets_the_fix_for_its_cause(tmp_path, source, fix):
    assert fix in refusal(moorage.serve, with_script(tmp_path, source), port=0, background=True).fix
