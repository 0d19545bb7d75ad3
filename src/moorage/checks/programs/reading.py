"""From the bytes of a script or a notebook to a `Program`."""

import ast
import textwrap
import warnings
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

from moorage.catalog.hooks import HOOKS
from moorage.catalog.problem import Problem
from moorage.checks.context import Program
from moorage.checks.programs.cells import SCRIPT_SYNTAX, Cell, cells_of
from moorage.checks.programs.flow import Flow, Function
from moorage.core.findings import Finding

_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(slots=True)
class Source(Program):
    """A program with what only the rules on code need."""

    is_notebook: bool = False
    # Whether code that was not read, such as that of `%run`, may define names.
    is_partial: bool = False
    # What each function returns.
    results: dict[str, Any] = field(default_factory=dict)
    # The cells that could not be parsed.
    faults: list[Finding] = field(default_factory=list)
    # What `%%writefile` cells hold.
    written: list["Source"] = field(default_factory=list)
    written_requirements: list[Cell] = field(default_factory=list)


def read_program(content: bytes, where: str, role: str | None) -> Program:
    cells, is_notebook = cells_of(content, where)
    if not is_notebook:
        text = "\n".join(cells[0].lines)
        try:
            return _program(where, role, cells, parse(text).body)
        except _UNPARSABLE as error:
            # Cells are often pasted into a file with their magics, which no endpoint would run.
            is_served = role or PurePath(where).name == "inference.py"
            if is_served or cells[0].python() == text:
                raise _syntax_fault(SCRIPT_SYNTAX.error, cells[0], error) from error
    return _notebook(where, cells)


def with_written(programs: Iterable[Program]) -> list[Source]:
    """Each once, with the files that notebooks write."""
    read = [program for program in programs if isinstance(program, Source)]
    return list({id(each): each for one in read for each in (one, *one.written)}.values())


def parse(source: str | bytes) -> ast.Module:
    """Parse the user's code without printing Python's warnings about it."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _parse_cell(cell: Cell) -> ast.Module:
    # As it is first, since a line of a long string may look like a magic.
    try:
        return parse("\n".join(cell.lines))
    except SyntaxError:
        return parse(textwrap.dedent(cell.python()))


def _syntax_fault(report: Any, cell: Cell, error: Exception) -> Any:
    where = cell.locate((getattr(error, "lineno", None) or 1) - 1)
    return report(where, cause=getattr(error, "msg", error))


CELL_SYNTAX = Problem(
    "cell-syntax",
    "handler",
    "This cell is not valid Python, and was not checked: {cause}",
    "Correct that line, or delete the cell.",
    "warning",
    about="A cell of a notebook cannot be parsed. The other cells were still checked.",
)


def _notebook(where: str, cells: list[Cell]) -> Source:
    body, faults, offset = [], [], 0
    for cell in cells:
        if not cell.magic[0]:
            try:
                body += ast.increment_lineno(_parse_cell(cell), offset).body
            except _UNPARSABLE as error:
                faults.append(_syntax_fault(CELL_SYNTAX.finding, cell, error))
        offset += len(cell.lines)
    program = _program(where, "script", cells, body)
    lines = [line.lstrip() for cell in cells for line in cell.lines]
    program.is_notebook, program.faults = True, faults
    program.is_partial = bool(faults) or any(
        line.startswith(("%run", "%store", "%load ", "%%capture ", "%pylab")) for line in lines
    )
    for cell in cells:
        if cell.magic[0] in ("writefile", "file"):
            _add_written(program, cell)
        elif cell.magic[0] in ("", "sh", "bash"):
            program.installs += cell.installs()
    return program


def _add_written(notebook: Source, cell: Cell) -> None:
    _, arguments, index = cell.magic
    *options, name = arguments.split() or [""]
    path = PurePath(name.strip("'\""))
    content = Cell(cell.place, cell.first + index + 1, cell.lines[index + 1 :])
    if path.name == "requirements.txt":
        notebook.written_requirements.append(content)
    # What is appended is only a part of its file.
    elif path.suffix == ".py" and not options:
        try:
            body = parse("\n".join(content.lines)).body
        except _UNPARSABLE as error:
            notebook.faults.append(_syntax_fault(SCRIPT_SYNTAX.finding, content, error))
        else:
            notebook.written.append(_program(f"{cell.place}:/{path}", None, [content], body))


def _program(where: str, role: str | None, cells: list[Cell], body: list[ast.stmt]) -> Source:
    starts = [1]
    for cell in cells[:-1]:
        starts.append(starts[-1] + len(cell.lines))

    def locate(line: int) -> str:
        index = max(bisect_right(starts, line) - 1, 0)
        return cells[index].locate(line - starts[index]) if cells else where

    tree, flow = ast.Module(body, []), Flow(locate)
    flow.follow(tree)
    imports = list(dict.fromkeys(flow.imports))
    its_role = _role(where, role, body)
    return Source(where, its_role, tree, locate, flow.calls, imports, results=flow.results)


def _role(
    where: str, given: str | None, body: list[ast.stmt]
) -> Literal["handler", "helper", "script"]:
    if given:
        return "handler" if given == "handler" else "helper" if given == "helper" else "script"
    has_hooks = any(isinstance(node, Function) and node.name in HOOKS for node in body)
    return "handler" if has_hooks or PurePath(where).name == "inference.py" else "script"
