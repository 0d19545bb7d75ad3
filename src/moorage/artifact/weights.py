"""Read the header of a safetensors file, and check that it or a pickle is whole."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

from moorage.artifact.configs import LFS_PREFIX
from moorage.catalog.problems.files import LFS_POINTER, TRUNCATED_WEIGHTS
from moorage.core.wording import size

_MAX_HEADER = 100_000_000  # safetensors' own limit
_ZIP_END, _ZIP_TAIL = b"PK\x05\x06", 66_000  # The last record, and how far from the end it may be.
_FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True, slots=True)
class TensorInfo:
    # The dtype is in safetensors' spelling, such as BF16 or U8.
    dtype: str
    shape: tuple[int, ...]


def measure(tensors: Iterable[TensorInfo]) -> tuple[int | None, str | None]:
    """How many numbers there are, and the float type that most of them have."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += math.prod(tensor.shape)
    dtypes = (_FLOATS[code] for code, _ in counts.most_common() if code in _FLOATS)
    return counts.total() or None, next(dtypes, None)


def read_tensors(file: IO[bytes], length: int, where: object) -> dict[str, TensorInfo] | None:
    """None for a pickle, of which only both ends are checked. The file is read forwards only."""
    name = str(where).rpartition("/")[2]

    def damaged(detail: str) -> Exception:
        return TRUNCATED_WEIGHTS.error(where, name=name, detail=detail)

    start = file.read(8)
    if start == LFS_PREFIX[:8]:
        raise LFS_POINTER.error(where, name=name)
    if length < 8:
        raise damaged(f"it has only {length} bytes")
    if start.lower().startswith((b"<!doc", b"<html", b"<?xml")):
        raise damaged("it is a web page")
    if not name.endswith(".safetensors"):
        if start.startswith(b"PK"):
            file.seek(max(8, length - _ZIP_TAIL))
            if _ZIP_END not in file.read(_ZIP_TAIL):
                raise damaged(f"it ends after {size(length)}, before its table of contents")
        return None
    header_length = int.from_bytes(start, "little")
    if header_length > min(length - 8, _MAX_HEADER):
        raise damaged("it does not start with a whole safetensors header")
    try:
        tensors, end = _parse_header(file.read(header_length))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise damaged("its header cannot be read") from None
    if (expected := 8 + header_length + end) != length:
        raise damaged(f"it has {length:,} bytes, and its header describes {expected:,}")
    return tensors


def _parse_header(header: bytes) -> tuple[dict[str, TensorInfo], int]:
    tensors, end = {}, 0
    for name, tensor in json.loads(header).items():
        if name != "__metadata__":
            tensors[name] = TensorInfo(str(tensor["dtype"]), tuple(map(int, tensor["shape"])))
            end = max(end, int(tensor["data_offsets"][1]))
    return tensors, end
