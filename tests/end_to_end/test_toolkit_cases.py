"""Requests that sagemaker-huggingface-inference-toolkit 2.6.0 answered, in float32 on a CPU."""

import csv
import io
import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from support.processes import server_process
from support.scripts import with_script

CASES = Path(__file__).with_name("toolkit")
# What the message of each refusal names, or each new answer holds.
SAYS = {
    "text-generation-top-level-keys-dropped": '"generated_tokens":2',
    "error-top-level-messages": "Paris",
    "error-unknown-parameter": "finish_reason",
    "error-bad-json": "not valid JSON",
    "error-unknown-content-type": "application/xml",
    "error-json-with-charset": "POSITIVE",
    "error-csv-without-header": "no header",
    "error-input-too-long": "512",
    "error-question-answering-csv-one-row": "Lisbon",
    "error-image-text-to-text-default-load": "blue",
    "image-text-to-text-chat-in-parameters": "blue",
    "image-text-to-text-text-parameter": "blue",
    "image-text-to-text-top-level-prompt-dropped": "blue",
    "error-hook-raises": "code/text_rules.py:8",
    "error-hook-raises-prediction-exception": "inputs must be a string",
}
SERVERS = defaultdict(list)
for line in (CASES / "cases.jsonl").read_text("utf-8").splitlines():
    recorded = json.loads(line)
    SERVERS[recorded["model"], json.dumps(recorded["env"]), recorded["handler"]].append(recorded)


def near(value):
    if isinstance(value, dict):
        return {key: near(each) for key, each in value.items()}
    if isinstance(value, list):
        return [near(each) for each in value]
    return pytest.approx(value, abs=0.002) if isinstance(value, float) else value


def parsed(text, content_type):
    if content_type == "text/csv":
        return [
            [float(c) if c[0].isdigit() else c for c in r] for r in csv.reader(io.StringIO(text))
        ]
    return json.loads(text) if content_type == "application/json" else text


def replay(client, case):
    body = (
        (CASES / "bodies" / case["body_file"]).read_bytes() if "body_file" in case else case["body"]
    )
    headers = {"Content-Type": case["content_type"], **case.get("headers", {})}
    request = client.build_request("POST", "/invocations", content=body, headers=headers)
    del request.headers["Accept"]
    if case["accept"]:
        request.headers["Accept"] = case["accept"]
    response = client.send(request)
    shown = (case["id"], response.text[:600])
    if case["expect"] != "same":
        assert response.status_code // 100 == (2 if case["expect"] == "answer" else 4), shown
        assert SAYS[case["id"]].lower() in response.text.lower(), shown
        return
    kind = case["response_content_type"]
    assert (response.status_code, response.headers["content-type"]) == (200, kind), shown
    assert parsed(response.text, kind) == near(parsed(case["response"], kind)), shown
    for name, value in case.get("response_headers", {}).items():
        assert response.headers[name] == value


@pytest.mark.slow
@pytest.mark.parametrize("cases", SERVERS.values(), ids=lambda cases: cases[0]["id"])
@pytest.mark.extended
def test_each_recorded_request_meets_what_is_expected_of_it(cases, tmp_path):
    model, handler = cases[0]["model"], cases[0]["handler"]
    if handler:
        source = CASES / "handlers" / handler
        model = with_script(tmp_path, source.read_text() if source.is_file() else "", model)
        if source.is_dir():
            shutil.copytree(source, tmp_path / "code", dirs_exist_ok=True)
    with server_process(model, "--dtype", "float32", env=cases[0]["env"]) as server:
        for case in cases:
            replay(server.client, case)
