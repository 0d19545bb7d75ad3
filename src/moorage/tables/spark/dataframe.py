"""Add the results to a Spark DataFrame, using only calls that Spark Connect supports too."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from moorage.tables.job import InputRow, RowResult
from moorage.tables.spark.executor import ExecutorConfig, remote_results
from moorage.tables.table import AddedColumn, with_unique_names

# Spark's batches have 10,000 rows, and `show()` would have to wait for all of them.
_ROWS_PER_BATCH = 128


def with_results(
    frame: Any, config: ExecutorConfig, added: Sequence[AddedColumn], id_index: int | None
) -> Any:
    from pyspark.sql import types
    from pyspark.sql.pandas.types import from_arrow_type

    from moorage.tables.formats.parquet import ARROW_TYPES

    columns = list(frame.columns)
    indices = config.job.column_indices(columns)
    # `mapInArrow` looks columns up by name, and fails on one that repeats or has a dot.
    plain = frame.toDF(*(f"given_{index}" for index in range(len(columns))))
    added_fields = [
        types.StructField(f"added_{index}", from_arrow_type(ARROW_TYPES[column.kind]))
        for index, column in enumerate(added)
    ]
    answered = plain.mapInArrow(
        partial(_task, config, added, indices, id_index),
        types.StructType([*plain.schema.fields, *added_fields]),
    )
    return answered.toDF(*columns, *(column.name for column in with_unique_names(added, columns)))


def _task(
    config: ExecutorConfig,
    added: Sequence[AddedColumn],
    indices: Mapping[str, int],
    id_index: int | None,
    batches: Iterator[Any],
) -> Iterator[Any]:
    """Send all batches as one stream of rows, so that the engine is not idle between them."""
    pending: deque[Any] = deque()

    def rows() -> Iterator[InputRow]:
        for batch in batches:
            for start in range(0, batch.num_rows, _ROWS_PER_BATCH):
                pending.append(part := batch.slice(start, _ROWS_PER_BATCH))
                yield from _input_rows(part, indices, id_index)

    finished: list[RowResult] = []
    for result in remote_results(config, rows()):
        finished.append(result)
        if len(finished) == pending[0].num_rows:
            yield _append_results(pending.popleft(), added, finished)
            finished = []


def _input_rows(batch: Any, indices: Mapping[str, int], id_index: int | None) -> Iterator[InputRow]:
    columns = {name: batch.column(index).to_pylist() for name, index in indices.items()}
    for offset in range(batch.num_rows):
        cells = {name: column[offset] for name, column in columns.items()}
        key = None if id_index is None else batch.column(id_index)[offset].as_py()
        yield InputRow(_row_number(list(cells.values()) if key is None else key), cells)


def _row_number(key: Any) -> int:
    """The number decides the seed. An integer id samples like that row of a file."""
    if isinstance(key, int):
        return key
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest())


def _append_results(batch: Any, added: Sequence[AddedColumn], finished: Sequence[RowResult]) -> Any:
    import pyarrow

    from moorage.tables.formats.parquet import ARROW_TYPES

    columns = zip(*(result.cells(added) for result in finished), strict=True)
    for index, (column, cells) in enumerate(zip(added, columns, strict=True)):
        values = [_spark_value(cell, column) for cell in cells]
        array = pyarrow.array(values, ARROW_TYPES[column.kind])
        batch = batch.append_column(f"added_{index}", array)
    return batch


def _spark_value(cell: Any, column: AddedColumn) -> Any:
    if cell is None:
        return None
    if column.kind == "json":
        return json.dumps(cell, ensure_ascii=False)
    if column.kind == "integer":
        # A number too large for a long can still be read in the output column.
        return int(cell) if -(2**63) <= cell < 2**63 else None
    # Going through text turns a huge integer into infinity instead of raising.
    return float(str(cell)) if column.kind == "number" else cell
