"""What MLflow loads from a package. It passes each request on to the engine that workers share."""

import base64
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import ErrorCode

from moorage.catalog.problems.payload import INVALID_PAYLOAD
from moorage.core.findings import MoorageError
from moorage.server.errors import error_body, mlflow_code
from moorage.targets.databricks.shared_engine import SharedEngine
from moorage.tasks.generation import is_chat

Json = dict[Any, Any]


class PyfuncModel:
    def __init__(self, engine: SharedEngine) -> None:
        self._engine = engine

    def predict(self, model_input: Any, params: Json | None = None) -> Any:
        with self._post(model_input, params, stream=False) as response:
            return json.loads(response.read())["predictions"]

    def predict_stream(self, model_input: Any, params: Json | None = None) -> Iterator[Any]:
        with self._post(model_input, params, stream=True) as response:
            if not response.headers["content-type"].startswith("text/event-stream"):
                whole = json.loads(response.read())["predictions"]
                yield from whole if isinstance(whole, list) else [whole]
                return
            for line in response.iter_lines():
                if not (data := line.removeprefix("data:")):
                    continue
                if "error_code" in (event := json.loads(data)):
                    raise _failure(event)
                yield event

    @contextmanager
    def _post(self, data: Any, params: Json | None, stream: bool) -> Iterator[httpx.Response]:
        # MLflow fills in every default of the signature.
        given = {name: value for name, value in _to_json(params or {}).items() if value != []}
        try:
            body = {"instances": _rows(data), "params": given | {"stream": stream}}
            with self._engine.post(json.dumps(body, default=str).encode()) as response:
                if response.is_error:
                    raise _failure(json.loads(response.read()), response.status_code)
                yield response
        except MoorageError as error:
            raise _failure(error_body(error.finding, "mlflow")) from None


def _load_pyfunc(path: str) -> PyfuncModel:
    """Returns once the model has answered a warm-up request."""
    engine = SharedEngine(Path(path))
    try:
        engine.wait_until_ready()
    except MoorageError as error:
        raise MlflowException(str(error.finding)) from None
    return PyfuncModel(engine)


def _failure(body: Json, status: int = 500) -> Exception:
    """A body that is refused before it is parsed has no MLflow code, so the status gives one."""
    code = ErrorCode.Value(body.get("error_code") or mlflow_code(status))
    failure: Exception = MlflowException(f"error[{body['problem']}]: {body['message']}", code)
    return failure


def _rows(data: Any) -> list[Json]:
    """`predict` gets a table, and `predict_stream` its one row or cell."""
    if isinstance(data, pd.DataFrame):
        rows = data.to_dict("records")
    else:
        rows = [data if isinstance(data, dict) else {0: data}]
    if len(rows) == 1 and _holds_columns(rows[0]):
        rows = [
            dict(zip(rows[0], cells, strict=True)) for cells in zip(*rows[0].values(), strict=True)
        ]
    rows = _to_json(rows)
    if any(1 in row or isinstance(row.get(0), dict) for row in rows):
        raise INVALID_PAYLOAD.error(
            reason="MLflow takes a list of lists apart.",
            hint='Send a row for each: {"inputs": [{"messages": [...]}, {"messages": [...]}]}.',
        )
    return [{"inputs" if key == 0 else key: cell for key, cell in row.items()} for row in rows]


def _holds_columns(row: Json) -> bool:
    """MLflow turns the rows of `instances` into one, with an array in each cell."""
    if not all(isinstance(cell, np.ndarray) and cell.ndim for cell in row.values()):
        return False
    one_chat = any(is_chat(cell.tolist()) for cell in row.values())
    return len({len(cell) for cell in row.values()}) == 1 and not one_chat


def _to_json(value: Any) -> Any:
    """Convert NumPy values and bytes to JSON's types, and drop the empty cells."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items() if not _is_missing(item)}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return base64.b64encode(value).decode() if isinstance(value, bytes | bytearray) else value


def _is_missing(value: Any) -> bool:
    """None does not count as missing, since a JSON schema may hold it on purpose."""
    return value is pd.NA or (isinstance(value, float | np.floating) and math.isnan(value))
