"""A batch job: its prompt template, the input that it takes from a row, and a row's result."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from moorage.catalog.tasks import Task
from moorage.core.findings import Finding
from moorage.tables.formats.cells import ErrorValue
from moorage.tables.formats.delimited import row_fault
from moorage.tables.table import AddedColumn, Row, find_column

_KINDS: dict[str, Any] = {"string": "text", **{k: k for k in ("integer", "number", "boolean")}}
_MARK = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True, slots=True)
class InputRow:
    """One row's cells, by the names that the job calls them. `number` counts from 1."""

    number: int
    cells: Mapping[str, Any]
    # Why those cells cannot be trusted.
    fault: Finding | None = None


@dataclass(frozen=True, slots=True)
class RowResult:
    output: Any = None
    finish_reason: Literal["stop", "length", "skipped", "error"] = "stop"
    error: str | None = None
    # The values of the columns beyond the usual three, by their names.
    fields: Mapping[str, Any] = field(default_factory=dict)
    truncated: bool = False
    new_tokens: int = 0
    notices: Sequence[str] = ()

    @classmethod
    def failed(cls, finding: Finding, output: str | None = None) -> "RowResult":
        return cls(output, "error", f"{finding.code}: {finding.message} {finding.fix}")

    def cells(self, added: Sequence[AddedColumn]) -> list[Any]:
        """`added` is `Job.added`, before any renaming."""
        own = [self.fields.get(column.name) for column in added[3:]]
        return [self.output, self.finish_reason, self.error, *own]


@dataclass(frozen=True, slots=True)
class BatchJob:
    prompt: str = ""
    system: str | None = None
    image_column: str | None = None
    schema: Mapping[str, Any] | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    seed: int = 0
    truncate: bool = False
    # As /invocations takes them. A value that is text is a template, too.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # Where the relative paths of images and recordings start.
    folder: Path = Path()

    @property
    def names(self) -> list[str]:
        """The columns that a row needs."""
        texts = (self.prompt, self.system, *self.parameters.values())
        names = [name for text in texts if isinstance(text, str) for name in template_fields(text)]
        return list(dict.fromkeys([*names, *filter(None, [self.image_column])]))

    def column_indices(self, columns: Sequence[str]) -> dict[str, int]:
        return {name: find_column(name, columns) for name in self.names}

    def input_rows(self, columns: Sequence[str], records: Iterator[Row]) -> Iterator[InputRow]:
        column_indices = self.column_indices(columns).items()
        for number, cells in enumerate(records, 1):
            used = {name: cells[index] for name, index in column_indices}
            yield InputRow(number, used, row_fault(cells))

    def row_seed(self, row: InputRow) -> int:
        """The same for a row whatever ran before it, beside it, or on which machine."""
        digest = hashlib.sha256(f"{self.seed} {row.number}".encode()).digest()
        return int.from_bytes(digest[:4]) >> 1

    def added(self, task: Task) -> list[AddedColumn]:
        vectors = task.family == "embedding"
        usual = AddedColumn("output", "vector" if vectors else "text"), AddedColumn("finish_reason")
        own = [AddedColumn("score", "number")] if task.scored and not task.generates else []
        for name, part in (self.schema or {}).get("properties", {}).items():
            own.append(AddedColumn(name, _kind(part)))
        return [*usual, AddedColumn("error"), *own]


def _kind(part: Any) -> Any:
    if not isinstance(part, dict):
        return "json"
    values = part.get("enum")
    if isinstance(values, list) and all(isinstance(value, str | None) for value in values):
        return "text"
    options = [option for option in part.get("anyOf", [part]) if isinstance(option, dict)]
    listed = [o["type"] if isinstance(o.get("type"), list) else [o.get("type")] for o in options]
    types = {str(name) for names in listed for name in names} - {"null"}
    return _KINDS.get(types.pop(), "json") if len(types) == 1 else "json"


def template_fields(template: str) -> list[str]:
    return [mark[1] for mark in _MARK.finditer(template) if mark[1]]


def render(template: str, cells: Mapping[str, str]) -> str:
    """In one pass, so that a cell's braces are only text."""
    return _MARK.sub(lambda mark: cells[mark[1]] if mark[1] else mark[0][0], template)


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str | bytes):
        return not cell.strip() or isinstance(cell, ErrorValue)
    return cell is None or (isinstance(cell, float) and cell != cell)


def prompt_text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    # pandas turns a column of whole numbers into floats as soon as one cell is empty.
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return str(int(cell) if whole else cell)
