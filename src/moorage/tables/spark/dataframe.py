"""A Spark DataFrame with the answers added, by calls that Spark Connect has too."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from moorage.tables.job import InputRow, RowResult
from moorage.tables.spark.executor import ExecutorConfig, remote_results
from moorage.tables.table import AddedColumn, with_unique_names

# Spark's own batches have 10,000 rows, for all of which `show()` would have to wait.
_ROWS = 128


def with_results(
    frame: Any, config: ExecutorConfig, added: Sequence[AddedColumn], id_index: int | None
) -> Any:
    from pyspark.sql import types

    kinds = {
        "integer": types.LongType(),
        "number": types.DoubleType(),
        "boolean": types.BooleanType(),
        "vector": types.ArrayType(types.DoubleType()),
    }
    columns = list(frame.columns)
    column_indices = config.job.column_indices(columns)
    # `mapInArrow` looks columns up by name, and fails on one that repeats or has a dot.
    plain = frame.toDF(*(f"given_{index}" for index in range(len(columns))))
    own = [
        types.StructField(f"added_{index}", kinds.get(column.kind, types.StringType()))
        for index, column in enumerate(added)
    ]
    answered = plain.mapInArrow(
        partial(_task, config, added, column_indices, id_index),
        types.StructType([*plain.schema.fields, *own]),
    )
    return answered.toDF(*columns, *(column.name for column in with_unique_names(added, columns)))


def _task(
    config: ExecutorConfig,
    added: Sequence[AddedColumn],
    column_indices: Mapping[str, int],
    id_index: int | None,
    batches: Iterator[Any],
) -> Iterator[Any]:
    """One stream of questions for all batches, so that the engine does not run dry between them."""
    asked: deque[Any] = deque()

    def rows() -> Iterator[InputRow]:
        for batch in batches:
            for start in range(0, batch.num_rows, _ROWS):
                asked.append(part := batch.slice(start, _ROWS))
                yield from _input_rows(part, column_indices, id_index)

    finished: list[RowResult] = []
    for result in remote_results(config, rows()):
        finished.append(result)
        if len(finished) == asked[0].num_rows:
            yield _extended(asked.popleft(), added, finished)
            finished = []


def _input_rows(
    batch: Any, column_indices: Mapping[str, int], id_index: int | None
) -> Iterator[InputRow]:
    columns = {name: batch.column(index).to_pylist() for name, index in column_indices.items()}
    for offset in range(batch.num_rows):
        cells = {name: column[offset] for name, column in columns.items()}
        key = None if id_index is None else batch.column(id_index)[offset].as_py()
        yield InputRow(_number(list(cells.values()) if key is None else key), cells)


def _number(key: Any) -> int:
    """It gives the seed. An id that is a file's row number gives the seed of that row."""
    if isinstance(key, int):
        return key
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest())


def _extended(batch: Any, added: Sequence[AddedColumn], finished: Sequence[RowResult]) -> Any:
    import pyarrow

    kinds = {
        "integer": pyarrow.int64(),
        "number": pyarrow.float64(),
        "boolean": pyarrow.bool_(),
        "vector": pyarrow.list_(pyarrow.float64()),
    }
    columns = zip(*(result.cells(added) for result in finished), strict=True)
    for index, (column, cells) in enumerate(zip(added, columns, strict=True)):
        values = [_stored(cell, column) for cell in cells]
        array = pyarrow.array(values, kinds.get(column.kind, pyarrow.string()))
        batch = batch.append_column(f"added_{index}", array)
    return batch


def _stored(cell: Any, column: AddedColumn) -> Any:
    if cell is None:
        return None
    if column.kind == "json":
        return json.dumps(cell, ensure_ascii=False)
    if column.kind == "integer":
        # One that no long holds is still in the answer's own column.
        return int(cell) if -(2**63) <= cell < 2**63 else None
    # By way of text, a whole number that is too large becomes infinity, and no error.
    return float(str(cell)) if column.kind == "number" else cell
