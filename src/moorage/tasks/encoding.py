"""Encode an answer in the content type that the client accepts."""

import base64
import csv
import datetime
import io
import json
import re
import wave
from collections.abc import Mapping
from typing import Any

from moorage.catalog.problems.payload import NOT_ACCEPTABLE
from moorage.catalog.tasks import ANSWER_KEYS
from moorage.core.wording import shorten
from moorage.tasks.media_types import JSON, MediaType, accepted

_ANYTHING = ("*/*", "application/*", "text/event-stream", "")
_IMAGE_FORMATS = {"jpeg": "JPEG", "jpg": "JPEG", "x-image": "PNG"} | {
    name: name.upper() for name in ("png", "tiff", "bmp", "gif", "webp")
}
_WAV = ("audio/wav", "audio/wave", "audio/x-wav")
_TEXT_KEYS = (*ANSWER_KEYS, "text", "answer", "label")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@](?![\d.,]*\s*$)")
_HINT = "Accept application/json, application/jsonlines, text/csv, text/plain or application/x-npy."


def negotiate(header: str | None, default: str = JSON) -> MediaType:
    for kind in accepted(header):
        if kind.name in _ANYTHING:
            return MediaType(default)
        is_image = kind.format == "image" and kind.name.partition("/")[2] in _IMAGE_FORMATS
        is_data = kind.format in ("lines", "csv", "text", "npy") or kind.name == JSON
        if is_data or is_image or kind.name in _WAV:
            return kind
    raise NOT_ACCEPTABLE.error(
        accept=shorten(str(header), 100), reason="Moorage does not write", hint=_HINT
    )


def encode(value: Any, kind: MediaType) -> str | bytes:
    match kind.format:
        case "lines":
            items = value if isinstance(value, list | tuple) else [value]
            return "".join(write_json(item) + "\n" for item in items)
        case "csv":
            return write_csv(value)
        case "text":
            items = value if isinstance(value, list) else [value]
            return "\n".join(map(_text_of, items))
        case "npy":
            return _write_npy(value, kind)
        case "image":
            return write_image(value, kind)
        case "audio":
            return _write_wav(value, kind)
    return write_json(value)


def _json_default(value: Any) -> Any:
    if hasattr(value, "tolist"):  # Tensors, and NumPy's arrays and numbers.
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "getbands"):
        return base64.b64encode(write_image(value, MediaType("image/png"))).decode()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def write_json(value: Any, indent: int | None = None) -> str:
    separators = None if indent else (",", ":")
    return json.dumps(
        value,
        ensure_ascii=False,
        allow_nan=False,
        indent=indent,
        separators=separators,
        default=_json_default,
    )


def write_csv(value: Any) -> str:
    """Write a row for each object. If inputs have several each, add an `input_index` column."""
    items = json.loads(write_json(value))
    items = items if isinstance(items, list) else [items]
    if items and all(isinstance(i, list) and all(isinstance(r, dict) for r in i) for i in items):
        single = all(len(item) == 1 for item in items)
        items = [
            row if single else {"input_index": i} | row
            for i, rows in enumerate(items)
            for row in rows
        ]
    file = io.StringIO()
    writer = csv.writer(file)
    if all(isinstance(item, dict) for item in items):
        header = list(dict.fromkeys(name for row in items for name in row))
        items = [header, *([row.get(name) for name in header] for row in items)] if items else []
    writer.writerows(map(_cell, item if isinstance(item, list) else [item]) for item in items)
    return file.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    if isinstance(value, dict | list):
        return write_json(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _text_of(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _text_of(value[0])
    if isinstance(value, dict):
        value = next((value[key] for key in _TEXT_KEYS if isinstance(value.get(key), str)), value)
    return value if isinstance(value, str) else write_json(value)


def _not_acceptable(kind: MediaType) -> Exception:
    return NOT_ACCEPTABLE.error(
        accept=kind.name, reason="this answer does not fit", hint=f"Accept {JSON}."
    )


def _write_npy(value: Any, kind: MediaType) -> bytes:
    import numpy as np

    file = io.BytesIO()
    try:
        array = value if isinstance(value, np.ndarray) else np.array(json.loads(write_json(value)))
        np.save(file, array, allow_pickle=False)
    except ValueError:
        raise _not_acceptable(kind) from None
    return file.getvalue()


def write_image(value: Any, kind: MediaType) -> bytes:
    import PIL.Image

    if isinstance(value, dict) and isinstance(value.get("depth"), str):
        value = PIL.Image.open(io.BytesIO(base64.b64decode(value["depth"])))
    if not isinstance(value, PIL.Image.Image):
        raise _not_acceptable(kind)
    name, file = _IMAGE_FORMATS[kind.name.partition("/")[2]], io.BytesIO()
    (value.convert("RGB") if name == "JPEG" else value).save(file, name)
    return file.getvalue()


def _write_wav(value: Any, kind: MediaType) -> bytes:
    import numpy as np

    if not isinstance(value, Mapping) or not {"audio", "sampling_rate"} <= value.keys():
        raise _not_acceptable(kind)
    channels = np.atleast_2d(np.squeeze(value["audio"]))
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((len(channels), 2, value["sampling_rate"], 0, "NONE", ""))
        sound.writeframes((channels.T.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()
