"""Read a GGUF file's header, forwards only, and check that the file is as long as it says."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from moorage.artifact.configs import LFS_PREFIX
from moorage.catalog import ggml
from moorage.catalog.problems.files import LFS_POINTER, TRUNCATED_WEIGHTS
from moorage.catalog.problems.gguf import NOT_GGUF, OLD_GGML
from moorage.core.wording import size

# Real headers reach 16 MB, with a few hundred keys and a few thousand tensors.
_MAX_HEADER = 100_000_000
_MAX_ENTRIES = 100_000
_MAX_STRINGS = 4_000_000
_KEPT_NUMBERS = 1024
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class GgufHeader:
    # A long array, or one of strings, is kept only as a range of its length.
    keys: dict[str, Any]
    parameters: int
    stored_bytes: int
    # Llama 3.1 and later keep their position scaling in a tensor, and in no key.
    has_rope_factors: bool = False

    @property
    def architecture(self) -> str:
        return str(self.keys.get("general.architecture", ""))

    @property
    def role(self) -> str:
        """model, adapter, mmproj or imatrix. Older files do not say so themselves."""
        if self.architecture == "clip":
            return "mmproj"
        if "adapter.type" in self.keys:
            return "adapter"
        return str(self.keys.get("general.type", "model"))

    @property
    def vocabulary_size(self) -> int:
        tokens = self.keys.get("tokenizer.ggml.tokens")
        return len(tokens) if isinstance(tokens, range) else 0

    @property
    def is_encoder(self) -> bool:
        return self.keys.get(f"{self.architecture}.attention.causal") is False

    @property
    def is_embedding_model(self) -> bool:
        return self.is_encoder or bool(self.number("{}.pooling_type"))

    def number(self, key: str) -> int:
        """The value of a key, in which `{}` stands for the architecture; 0 if there is none.

        If each layer has its own value, this is the largest.
        """
        value = self.keys.get(key.replace("{}", self.architecture))
        value = max(value, default=0) if isinstance(value, tuple) else value
        return max(value, 0) if isinstance(value, int) else 0


def looks_like_gguf(path: Path) -> bool:
    """Ollama's files have no suffix, and the older formats were called .bin."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) in (b"GGUF", *ggml.OLD_MAGICS)


def join_parts(headers: Sequence[GgufHeader], count: int) -> GgufHeader:
    """The header of a model in `count` parts, from those at hand. The first one has the keys."""
    # Parts are of about one size, so those that are here stand for any that are missing.
    parameters = sum(header.parameters for header in headers) * count // len(headers)
    stored_bytes = sum(header.stored_bytes for header in headers) * count // len(headers)
    return replace(headers[0], parameters=parameters, stored_bytes=stored_bytes)


def read_all_keys(path: Path) -> dict[str, Any]:
    """The header's keys including the long arrays, which hold the vocabulary."""
    with path.open("rb") as file:
        return _HeaderParser(file, path.stat().st_size, path, keep_arrays=True).header().keys


def read_header(file: IO[bytes], length: int, where: object) -> GgufHeader:
    return _HeaderParser(file, length, where).header()


class _HeaderParser:
    def __init__(
        self, file: IO[bytes], length: int, where: object, *, keep_arrays: bool = False
    ) -> None:
        self._file, self._length, self._where, self._keep_arrays = file, length, where, keep_arrays
        self._name = str(where).rpartition("/")[2]
        self._buffer, self._offset, self._passed = b"", 0, 0
        self._strings = 0

    def header(self) -> GgufHeader:
        self._check_format()
        tensor_count, key_count = self._unpack("QQ")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._damaged(f"it claims more than {_MAX_ENTRIES:,} keys or tensors")
        keys = {self._string(): self._value(*self._unpack("I")) for _ in range(key_count)}
        parameters, end, has_rope_factors = 0, 0, False
        for _ in range(tensor_count):
            has_rope_factors |= self._string().startswith("rope_")
            (dimensions,) = self._unpack("I")
            if dimensions > 4:
                raise self._damaged(f"a tensor has {dimensions} dimensions")
            *shape, kind, offset = self._unpack(f"{dimensions}QIQ")
            numbers, block_bytes = ggml.BLOCKS.get(kind, (1, 0))
            parameters += math.prod(shape)
            end = max(end, offset + math.prod(shape) // numbers * block_bytes)
        alignment = keys.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        position = self._passed + self._offset
        if tensor_count and (expected := position + -position % alignment + end) > self._length:
            raise self._damaged(
                f"it has {self._length:,} bytes, and its header describes {expected:,}"
            )
        return GgufHeader(keys, parameters, self._length, has_rope_factors)

    def _check_format(self) -> None:
        magic = self._take(4)
        if magic == LFS_PREFIX[:4]:
            raise LFS_POINTER.error(self._where, name=self._name)
        if magic in ggml.OLD_MAGICS:
            raise OLD_GGML.error(self._where, name=self._name, form="the old GGML format")
        if magic != b"GGUF":
            detail = "it is a web page" if b"<" in magic else f"it starts with {magic!r}"
            raise NOT_GGUF.error(self._where, name=self._name, detail=detail)
        (version,) = self._unpack("I")
        if version == 1:
            raise OLD_GGML.error(self._where, name=self._name, form="version 1 of GGUF")
        if version not in (2, 3):
            detail = f"its version is {version}" if version & 0xFFFF else "it is big-endian"
            raise NOT_GGUF.error(self._where, name=self._name, detail=detail)

    def _value(self, kind: int) -> Any:
        if kind == ggml.STRING:
            return self._string()
        if kind != ggml.ARRAY:
            return self._unpack(self._code(kind))[0]
        kind, count = self._unpack("IQ")
        if kind == ggml.STRING and self._keep_arrays:
            return [self._string() for _ in range(count)]
        if kind == ggml.STRING:
            self._skip_strings(count)
        elif count <= _KEPT_NUMBERS or self._keep_arrays:
            return self._unpack(f"{count}{self._code(kind)}")
        else:
            self._take(count * struct.calcsize(self._code(kind)))
        return range(count)

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > _MAX_STRINGS:
            raise self._damaged(f"it claims more than {_MAX_STRINGS:,} strings")
        while count:
            # A vocabulary is 400,000 strings, so most are skipped without a function call.
            buffer, offset, length_at = self._buffer, self._offset, _LENGTH.unpack_from
            last = len(buffer) - 8
            while (
                count
                and offset <= last
                and (after := offset + 8 + length_at(buffer, offset)[0]) <= last
            ):
                offset, count = after, count - 1
            self._offset = offset
            if count:
                self._string()
                count -= 1

    def _code(self, kind: int) -> str:
        if kind not in ggml.SCALARS:
            raise self._damaged(f"a value has the unknown type {kind}")
        return ggml.SCALARS[kind]

    def _string(self) -> str:
        return self._take(*self._unpack("Q")).decode(errors="replace")

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, count: int) -> bytes:
        end = self._passed + self._offset + count
        if end > _MAX_HEADER and end <= self._length:
            raise self._damaged(f"its header is larger than {size(_MAX_HEADER)}")
        if end <= self._length and self._offset + count > len(self._buffer):
            self._passed += self._offset
            self._buffer = self._buffer[self._offset :] + self._file.read(max(count, 1 << 20))
            self._offset = 0
        if self._offset + count > len(self._buffer):
            raise self._damaged(f"it ends after {size(self._length)}, inside its header")
        self._offset += count
        return self._buffer[self._offset - count : self._offset]

    def _damaged(self, detail: str) -> Exception:
        return TRUNCATED_WEIGHTS.error(self._where, name=self._name, detail=detail)
