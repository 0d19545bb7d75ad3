"""Cell types and conversions that move a value between formats without changing it."""

import base64
import json
import math
import re
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any, Self

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGN_OR_NUMBER = re.compile(r"[+-](?:[.,]?[0-9][0-9.,]*+(?:[eE][+-]?[0-9]+)?%?)?")
_quoted = json.JSONEncoder(ensure_ascii=False).encode


class FloatLiteral(float):
    """A float that keeps its source text, such as 1.10 or more digits than a float holds."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number

    def __getnewargs__(self) -> tuple[Any]:
        return (self.literal,)

    def __repr__(self) -> str:
        return self.literal


class FormattedInteger(int):
    number_format: str


class FormattedFloat(float):
    number_format: str


class PaddedNumber(str):
    """Text such as 007, which the workbook stores as a number with a format."""

    number: int
    number_format: str


class UncalculatedFormula(str):
    """The text of a formula whose result the workbook does not hold."""


class ErrorValue(str):
    """A spreadsheet's error value, such as #N/A."""


def fits_float(number: float | Decimal) -> bool:
    return Decimal(str(number)) == Decimal(repr(float(number)))


def looks_like_formula(text: str) -> bool:
    return text.startswith(_FORMULA_STARTS) and not _SIGN_OR_NUMBER.fullmatch(text)


def to_python(cell: Any) -> Any:
    """Convert a NumPy scalar or array to Python's own types."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def escape_surrogates(text: str) -> str:
    """UTF-8 has no lone surrogates, so each is spelled out as \\udXXX."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def cell_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    match cell := to_python(cell):
        case None:
            return ""
        case bool() | list() | tuple() | Mapping():
            return cell_json(cell)
        case date() | time():
            return cell.isoformat()
        case bytes() | bytearray():
            return base64.b64encode(cell).decode()
        case Decimal():
            return f"{cell:f}"
    return str(cell)


def cell_json(cell: Any) -> str:
    """Unlike json.dumps, this keeps every digit of a decimal and the spelling of a number."""
    match cell := to_python(cell):
        case str() | bool() | None:
            return _quoted(cell)
        case FloatLiteral() | int():
            return str(cell)
        case float() | Decimal() if math.isfinite(cell):
            return cell_text(cell)
        case float() | Decimal() if math.isnan(cell):
            return "null"
        case list() | tuple():
            return f"[{', '.join(map(cell_json, cell))}]"
        case Mapping():
            pairs = (f"{_quoted(cell_text(key))}: {cell_json(cell[key])}" for key in cell)
            return f"{{{', '.join(pairs)}}}"
    return _quoted(cell_text(cell))


def unique_names(names: Sequence[str]) -> list[str]:
    """Rename a repeated `note` to `note_2`, for formats that look cells up by name."""
    taken = set(names)
    counts: dict[str, int] = {}
    result = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        if counts[name] > 1:
            while (renamed := f"{name}_{counts[name]}") in taken:
                counts[name] += 1
            taken.add(name := renamed)
        result.append(name)
    return result
