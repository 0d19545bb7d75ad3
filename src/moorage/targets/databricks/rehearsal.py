"""Start an MLflow model under MLflow's own server, with as many workers as Databricks has."""

import re
from dataclasses import replace
from pathlib import Path

from moorage.catalog.instances import DATABRICKS_WORKERS
from moorage.checks.programs.mlflow import INVALID_MLMODEL
from moorage.targets.rehearsal.environment import Environment, Listing, build, python_for, torch_in
from moorage.targets.rehearsal.interpreters import OWN_PYTHON
from moorage.targets.rehearsal.stage import Body, Launch, Scene

# What the platform adds to a model's requirements. MLflow 2 serves with the first two.
_SERVER = ("flask", "gunicorn", "fastapi", "uvicorn", "mlflow-skinny", "pandas", "setuptools<82")
_COMPILED_WHEEL = re.compile(r"^\S*?(\w+)-([\w.+]+)-(?:\d+-)?cp3\d+-\S+\.whl\s*?$", re.M)
_WORKER_DIED = (
    r"Process SpawnProcess-\d+:|Fatal Python error|Child process \[\d+\] died"
    r"|Worker \(pid:\d+\) was sent"
)
# Its server starts workers natively, so for --cpu one process does both, with the same app.
_ONE_PROCESS = """
import sys
from mlflow import pyfunc
from mlflow.pyfunc import scoring_server
app, port = scoring_server.init(pyfunc.load_model(sys.argv[1])), int(sys.argv[2])
if hasattr(app, "wsgi_app"):
    app.run("127.0.0.1", port)
else:
    import uvicorn
    uvicorn.run(app, host="127.0.0.1", port=port)
"""


def launch_of(scene: Scene) -> Launch:
    environment, model, port = _environment(scene), str(scene.sandbox.model), str(scene.port)
    serve = ["models", "serve", "--model-uri", model, "--env-manager", "local"]
    address = ["--host", "127.0.0.1", "--port", port, "--workers", str(DATABRICKS_WORKERS)]
    launch = Launch(
        f"mlflow models serve, with {DATABRICKS_WORKERS} workers",
        environment,
        [environment.python, "-m", "mlflow", *serve, *address],
        {
            "IS_IN_DB_MODEL_SERVING_ENV": "true",
            "MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT": "900",
            # Otherwise uvicorn kills a worker that is busy loading for five seconds.
            "UVICORN_TIMEOUT_WORKER_HEALTHCHECK": "120",
        },
        differences=["Databricks has a closed server of its own, for which MLflow's stood in."],
        workers=DATABRICKS_WORKERS,
        fatal=_WORKER_DIED,
        is_moorage=bool(scene.manifest),
    )
    if scene.emulator and not scene.manifest:
        launch.server, launch.workers = "MLflow's scoring server, in one process", 1
        launch.command = [*scene.emulator, environment.python, "-c", _ONE_PROCESS, model, port]
        launch.differences.append(f"One worker ran, not {DATABRICKS_WORKERS}, because of --cpu.")
    return launch


def logged_example(scene: Scene) -> Body | None:
    path = scene.top / "serving_input_example.json"
    return Body(path.read_bytes()) if path.is_file() else None


def _environment(scene: Scene) -> Environment:
    python, file = _python(scene.top / "MLmodel"), scene.top / "requirements.txt"
    listing = Listing.read(file, scene.top) if file.is_file() else Listing("")
    torch = torch_in(listing, python)
    if python_for(python, torch) != python:
        # A bundled wheel suits only the target's Python, so its version is fetched instead.
        listing = replace(listing, text=_COMPILED_WHEEL.sub(r"\1==\2", listing.text))
    return build(python, torch, [listing, Listing.of(*_SERVER)])


def _python(description: Path) -> str:
    if not description.is_file():
        raise INVALID_MLMODEL.error(description, reason="it does not exist.")
    text = description.read_text("utf-8", errors="replace")
    found = re.search(r"python_version\W+(3\.\d+)", text)
    return found[1] if found else OWN_PYTHON
