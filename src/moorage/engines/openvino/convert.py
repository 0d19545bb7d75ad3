"""Convert a model into OpenVINO's format, and keep the result in the cache."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import openvino

from moorage.artifact.cache import cache_root, cached_folder, require_space
from moorage.artifact.gguf_header import read_all_keys
from moorage.catalog.ggml import FILE_TYPES
from moorage.catalog.problems.files import FILE_UNREADABLE
from moorage.core.wording import cause
from moorage.engines.openvino.gguf_tensors import GgufTensors, config_of
from moorage.engines.openvino.gguf_tokenizer import generation_config_of, tokenizer_of
from moorage.engines.openvino.graph import DecoderGraph
from moorage.engines.openvino.tensors import Tensors
from moorage.engines.text.processors import load_without_weights
from moorage.engines.text.vocabulary import Vocabulary
from moorage.planning.placement import kv_values_per_token, saved_dtype
from moorage.planning.plan import GgufPlan, Plan

# Each is as large as its model, and takes seconds to make again.
_KEPT_CONVERSIONS = 4
_GRAPH = "openvino_model.xml"
# Room for the graph.
_BESIDE_WEIGHTS = 50_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ConvertedModel:
    # Named as on a transformers model.
    config: Any
    generation_config: Any
    vocabulary: Vocabulary
    path: Path
    weight_type: str
    # How many numbers the cache holds for a token.
    cache_width: int


def convert_model(plan: Plan | GgufPlan) -> ConvertedModel:
    return _from_gguf(plan) if isinstance(plan, GgufPlan) else _from_checkpoint(plan)


def _from_checkpoint(plan: Plan) -> ConvertedModel:
    model, int8 = plan.model, plan.options.quantize == "int8"
    config, generation, processors = load_without_weights(plan)
    tokenizer = processors[model.default_adapter].tokenizer

    def tensors() -> Tensors:
        return Tensors(model, int8=int8)

    folders = model.folder, *(adapter.folder for adapter in model.adapters)
    files = [*model.weights.files, *(f for each in folders for f in _own_files(each))]
    path = _converted(model.name, config, tensors, files, int8, model.weights.stored_bytes)
    vocabulary = Vocabulary(tokenizer, config, generation, config.vocab_size)
    weight_type = "int8" if int8 else saved_dtype(model)
    width = kv_values_per_token(config.to_dict())
    return ConvertedModel(config, generation, vocabulary, path, weight_type, width)


def _from_gguf(plan: GgufPlan) -> ConvertedModel:
    header, file = plan.model.header, plan.model.parts[0]
    keys, config = read_all_keys(file), config_of(header)
    tokenizer, generation = tokenizer_of(keys), generation_config_of(keys)
    tensors = partial(GgufTensors, file, config)
    path = _converted(plan.model.name, config, tensors, [file], None, header.stored_bytes)
    vocabulary = Vocabulary(tokenizer, config, generation, config.vocab_size)
    weight_type = FILE_TYPES[header.number("general.file_type")]
    width = kv_values_per_token(header)
    return ConvertedModel(config, generation, vocabulary, path, weight_type, width)


def _converted(
    name: str,
    config: Any,
    read: Callable[[], Tensors | GgufTensors],
    files: Iterable[Path],
    form: object,
    stored_bytes: int,
) -> Path:
    """`files` and `form` identify the result in the cache."""

    def convert(into: Path) -> None:
        log.info("Converting %s for OpenVINO, once", name)
        require_space(into, stored_bytes + _BESIDE_WEIGHTS, "The converted model")
        # The graph borrows their memory, so they must outlive the saving.
        tensors = read()
        graph = DecoderGraph(config, tensors).model()
        openvino.save_model(graph, into / _GRAPH, compress_to_fp16=False)

    return _cached(files, form, convert) / _GRAPH


def _own_files(folder: Path) -> list[Path]:
    suffixes = (".json", ".model", ".safetensors")
    return sorted(path for path in folder.iterdir() if path.suffix in suffixes)


def _cached(files: Iterable[Path], form: object, fill: Callable[[Path], None]) -> Path:
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    converter = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    try:
        folder = cached_folder("openvino", (stamps, form, converter, version("openvino")), fill)
    except OSError as error:
        raise FILE_UNREADABLE.error(cache_root(), cause=cause(error)) from error
    # A cache that was filled when an image was built may be read-only.
    with suppress(OSError):
        os.utime(folder)
    # Another engine that still runs on one of these keeps the file that it has mapped.
    others = [path for path in folder.parent.iterdir() if path.is_dir() and not path.suffix]
    for stale in sorted(others, key=os.path.getmtime)[:-_KEPT_CONVERSIONS]:
        shutil.rmtree(stale, ignore_errors=True)
    return folder
