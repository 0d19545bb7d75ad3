"""Read a model's JSON files, and present them to transformers in a form that it reads."""

import codecs
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moorage.catalog.problems.files import INVALID_CONFIG, LFS_POINTER
from moorage.core.wording import cause

LFS_PREFIX = b"version https://git-lfs"
# People edit these by hand, and some editors add a byte order mark.
_EDITED = ("*config.json", "*.index.json", "special_tokens_map.json", "chat_template.json")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_json(path: Path, expected: type = dict) -> Any:
    """The file's contents, or an empty `expected` if there is no such file."""
    return parse_json(path.read_bytes(), path, expected) if path.is_file() else expected()


def parse_json(content: bytes, where: object, expected: type = dict) -> Any:
    name = str(where).rpartition("/")[2]
    if content.startswith(LFS_PREFIX):
        raise LFS_POINTER.error(where, name=name)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        line = f":{error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise INVALID_CONFIG.error(f"{where}{line}", name=name, cause=cause(error)) from error
    if not isinstance(value, expected):
        found = f"it holds a {type(value).__name__}, not a {expected.__name__}"
        raise INVALID_CONFIG.error(where, name=name, cause=found)
    return value


def declared_dtype(config: Mapping[str, Any]) -> str | None:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if dtype in ("float32", "bfloat16", "float16") else None


def has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return any(folder.glob("chat_template.*")) or bool(read_json(config).get("chat_template"))


@contextmanager
def loadable(folder: Path) -> Iterator[Path]:
    """The folder itself or, if transformers would misread it, a temporary one of links to it.

    Beside an adapter's config, transformers ignores the local weights and asks the Hub. It also
    takes a byte order mark for a broken file.
    """
    # Reading them also names a broken generation config, which transformers would skip.
    edited = {path: json.dumps(read_json(path)) for name in _EDITED for path in folder.glob(name)}
    edited |= {path: path.read_text("utf-8-sig") for path in folder.glob("*.jinja")}
    marked = any(path.read_bytes().startswith(_BYTE_ORDER_MARKS) for path in edited)
    if not marked and not (folder / "adapter_config.json").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="moorage-") as scratch:
        view = Path(scratch, "model")
        view.mkdir()
        for path in folder.iterdir():
            if path.name.startswith("adapter_"):
                continue
            if path in edited:
                (view / path.name).write_text(edited[path], "utf-8")
            else:
                (view / path.name).symlink_to(path)
        yield view
