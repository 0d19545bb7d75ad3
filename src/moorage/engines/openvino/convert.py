"""Convert a model into OpenVINO's format, and keep the result in the cache."""

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import openvino

from moorage.artifact.cache import derived_folder, require_space
from moorage.artifact.gguf_header import read_all_keys
from moorage.artifact.merge import LoraMerge
from moorage.catalog.ggml import FILE_TYPES
from moorage.engines.openvino.gguf_tensors import GgufTensors, config_of
from moorage.engines.openvino.gguf_tokenizer import generation_config_of, tokenizer_of
from moorage.engines.openvino.graph import DecoderGraph
from moorage.engines.openvino.tensors import Tensors
from moorage.engines.text.processors import load_without_weights
from moorage.engines.text.vocabulary import Vocabulary
from moorage.planning.placement import kv_values_per_token, saved_dtype
from moorage.planning.plan import GgufPlan, Plan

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
    merge = LoraMerge.of(model) if model.adapters else None
    config.update(merge.config_changes if merge else {})
    tensors = partial(Tensors, model, int8=int8, merge=merge)
    # Merged matrices wait in temporary files until the graph is saved.
    waiting = sum(tensor.nbytes for tensor in merge.tensors.values()) if merge else 0
    folders = model.folder, *(adapter.folder for adapter in model.adapters)
    files = [*model.weights.files, *(f for each in folders for f in _own_files(each))]
    path = _converted(
        model.name, config, tensors, files, int8, model.weights.stored_bytes + waiting
    )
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

    code = *sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(LoraMerge))
    converter = [path.read_bytes() for path in code], version("openvino")
    return derived_folder("openvino", files, (form, converter), convert) / _GRAPH


def _own_files(folder: Path) -> list[Path]:
    suffixes = (".json", ".model", ".safetensors")
    return sorted(path for path in folder.iterdir() if path.suffix in suffixes)
