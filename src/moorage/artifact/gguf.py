"""A GGUF model with its parts, its projector and its adapters, all checked from their headers."""

import logging
from dataclasses import replace
from pathlib import Path

from moorage.artifact.gguf_header import GgufHeader, join_parts
from moorage.artifact.layout import MODEL_WEIGHTS, choose_gguf, is_gguf, parts_of, projectors
from moorage.artifact.locate import model_name
from moorage.artifact.model import GgufModel
from moorage.artifact.reader import ModelReader
from moorage.artifact.resolve import named_adapter
from moorage.catalog.problems.gguf import MISSING_GGUF_PART, PROJECTOR_MISMATCH, WRONG_GGUF_ROLE
from moorage.catalog.problems.loading import ADAPTER_MISMATCH, UNSUPPORTED_ADAPTER
from moorage.core.findings import MoorageError
from moorage.core.options import ModelOptions
from moorage.core.wording import some

# For each role of a GGUF file: what to call it, and how to use such a file.
_ROLES = {
    "model": ("a model", "Give it as MODEL."),
    "adapter": ("a LoRA adapter", "Name its base model, and add --adapter {}"),
    "mmproj": (
        "a vision projector",
        "Name the language model that goes with it, and add --mmproj {}",
    ),
    "imatrix": ("an importance matrix", "It serves only for quantising. Name the model itself."),
}

log = logging.getLogger(__name__)


def find_gguf(found: Path, reader: ModelReader, *, preferred: bool = False) -> Path | None:
    """The GGUF file that a fetched model stands for. Beside other weights, only if `preferred`."""
    if found.is_file():
        return found
    if not preferred and any((found / name).is_file() for name in MODEL_WEIGHTS):
        return None
    for pattern in ("*", "*/*"):
        if names := [str(p.relative_to(found)) for p in found.glob(pattern) if is_gguf(p.name)]:
            # Only its header tells an adapter from a model.
            headers = {name: reader.entry(found / name, gguf=True).gguf for name in names}
            adapters = {name for name, each in headers.items() if each and each.role == "adapter"}
            models = {*names} - adapters or names
            return found / choose_gguf(models, None, found.name, f"{found}/{{}}")
    return None


def resolve_gguf(path: Path, options: ModelOptions, reader: ModelReader) -> GgufModel:
    if options.base and reader.gguf_header(path).role == "adapter":
        swapped = replace(options, base=None, adapter=(str(path), *options.adapter))
        return resolve_gguf(_fetch_gguf(options.base, reader), swapped, reader)
    model = _read_model(path, model_name(options.model), reader)
    model = replace(model, projector=_find_projector(model, options.mmproj, reader))
    for option in options.adapter:
        name, source, is_default = named_adapter(
            option, model.name, model.adapters, model.default_adapter
        )
        adapters = model.adapters | {name: _read_adapter(name, source, model.header, reader)}
        model = replace(
            model, adapters=adapters, default_adapter=name if is_default else model.default_adapter
        )
    return model


def _read_model(path: Path, name: str, reader: ModelReader) -> GgufModel:
    parts = tuple(path.with_name(part) for part in parts_of(path.name))
    if missing := [part.name for part in parts if not part.is_file()]:
        raise MISSING_GGUF_PART.error(
            path, total=len(parts), count=len(missing), names=some(missing)
        )
    header = join_parts([reader.gguf_header(part) for part in parts], len(parts))
    require_complete(header, len(parts), path)
    return GgufModel(name, parts, header)


def require_complete(first: GgufHeader, parts: int, where: object) -> None:
    if (total := first.number("split.count")) > parts:
        names = "this part was renamed, so the others cannot be found"
        raise MISSING_GGUF_PART.error(where, total=total, count=total - parts, names=names)
    require_role(first, "model", where)


def require_role(header: GgufHeader, wanted: str, where: object) -> None:
    if header.role != wanted:
        actual, hint = _ROLES.get(header.role, (f"of type '{header.role}'", "Name another file."))
        name = str(where).rpartition("/")[2]
        facts = {"actual": actual, "wanted": _ROLES[wanted][0], "hint": hint.format(name)}
        raise WRONG_GGUF_ROLE.error(where, name=name, **facts)


def _fetch_gguf(name: str, reader: ModelReader) -> Path:
    found = reader.fetch(name)
    if path := find_gguf(found, reader, preferred=True):
        return path
    raise UNSUPPORTED_ADAPTER.error(
        found,
        name=model_name(name),
        reason="is not a GGUF file, and llama.cpp reads no other",
        hint="Convert it with llama.cpp's convert_lora_to_gguf.py, or serve its transformers base.",
    )


def _read_adapter(name: str, source: str, base: GgufHeader, reader: ModelReader) -> Path:
    header = reader.gguf_header(path := _fetch_gguf(source, reader))
    require_role(header, "adapter", path)
    if header.architecture != base.architecture:
        detail = f"it is for {header.architecture}, and the model is {base.architecture}."
        raise ADAPTER_MISMATCH.error(path, name=name, detail=detail, base=header.architecture)
    return path


def _find_projector(model: GgufModel, named: str | None, reader: ModelReader) -> Path | None:
    """A projector that only lies beside the model may be another model's, and is then skipped."""
    folder, wanted = model.parts[0].parent, model.header.number("{}.embedding_length")
    beside = [folder / name for name in projectors(path.name for path in folder.iterdir())]
    for path in [_fetch_gguf(named, reader)] if named else beside:
        try:
            header = reader.gguf_header(path)
            require_role(header, "mmproj", path)
            if (found := header.number("clip.vision.projection_dim")) not in (0, wanted):
                raise PROJECTOR_MISMATCH.error(path, name=path.name, found=found, wanted=wanted)
        except MoorageError as error:
            if named:
                raise
            log.info("Not using the projector beside the model: %s", error.finding.message)
        else:
            return path
    return None
