"""The packages and journals that each release wrote work with today's code."""

import csv
import gc
import json
import sqlite3
import sys
from contextlib import closing

import httpx
import pytest
from compatibility import stored

import moorage


@pytest.mark.parametrize("target", stored.PACKAGES)
def test_a_package_is_checked_and_found_sound(release, target, tmp_path):
    package = stored.restore_package(release / target, tmp_path / "package")
    findings = moorage.check(package, target=target).findings
    assert [finding for finding in findings if finding.severity in ("error", "warning")] == []


@pytest.mark.parametrize("target", stored.PACKAGES)
def test_a_new_package_has_all_that_the_release_wrote(release, target, generated):
    released = stored.read_manifest(release / target)
    current = json.loads((stored.pack(generated, target) / "moorage.json").read_bytes())
    assert released.pop("files").keys() <= current["files"].keys()
    assert released.pop("options").items() <= current["options"].items()
    del released["moorage_version"]
    assert {key: current.get(key, "missing") for key in released} == released


@pytest.mark.slow
def test_a_sagemaker_package_is_served_with_its_options_and_adapter(release, tmp_path):
    package = stored.restore_package(release / "sagemaker", tmp_path / "package")
    with (
        moorage.serve(package, port=0, background=True) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):

        def complete(model):
            body = {"model": model, "prompt": "abc", "max_tokens": 4, "temperature": 0}
            return client.post("/v1/completions", json=body).json()["choices"][0]["text"]

        listed = {model["id"]: model for model in client.get("/v1/models").json()["data"]}
        assert listed.keys() == {"alphabet", "base", "tuned"}
        base = listed["alphabet"]
        assert base["max_model_len"] == 128
        assert "float32" in base["engine"] and "16.0 MB of cache" in base["engine"]
        assert complete("alphabet") == "defg"
        assert complete("tuned") != "defg"


def test_mlflow_loads_a_package(release, tmp_path, monkeypatch):
    import mlflow.pyfunc

    # MLflow puts the package's code folder on the path.
    monkeypatch.setattr(sys, "path", list(sys.path))
    package = stored.restore_package(release / "databricks", tmp_path / "package")
    model = mlflow.pyfunc.load_model(str(package))
    try:
        assert model.metadata.flavors["python_function"]["loader_module"] in sys.modules
        chat = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 4, "temperature": 0}
        assert model.predict(chat)["choices"][0]["message"]["content"] == "defg"
    finally:
        # The engine's process ends when the model is collected.
        del model
        gc.collect()


@pytest.mark.parametrize("kind", ["gguf", pytest.param("folder", marks=pytest.mark.slow)])
def test_a_batch_resumes_from_a_journal(release, kind, generated):
    journal = generated / f"{kind}.csv.journal"
    stored.restore_journal(release / f"journal-{kind}.sql", journal)
    # The model would never give this answer, so it can only come from the journal.
    with closing(sqlite3.connect(journal)) as database, database:
        database.execute("""UPDATE rows SET outcome = replace(outcome, '"def"', '"kept"')""")

    result = stored.run_batch(generated, kind)

    with result.output.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    up_to_stop = "y" if "parameters" in stored.JOURNALS[kind][1] else "yza"
    assert [row["output"] for row in rows] == ["kept", "", "", "nop", up_to_stop, "lmn", "rst"]
    assert rows[2]["error"].startswith("context-exceeded")
    # The row that failed is tried again.
    assert (result.resumed, result.skipped, result.failed) == (stored.FINISHED_ROWS - 1, 1, 1)
