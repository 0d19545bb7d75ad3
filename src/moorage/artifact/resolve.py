"""Work out which base and which adapters the options stand for, and require them to be whole."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from moorage.artifact.layout import WEIGHT_SUFFIXES
from moorage.artifact.locate import is_hub_id, model_name
from moorage.artifact.model import BASE, Adapter, Model, Weights
from moorage.artifact.model_files import ModelFiles
from moorage.artifact.reader import ModelReader
from moorage.artifact.weights import measure
from moorage.catalog.problems.files import (
    MISSING_ADAPTER_FILES,
    MISSING_WEIGHTS,
    NOT_A_MODEL,
    UNKNOWN_ADAPTER_BASE,
)
from moorage.catalog.problems.loading import BASE_OF_WHOLE_MODEL, INVALID_OPTION
from moorage.core.findings import MoorageError
from moorage.core.options import ModelOptions
from moorage.core.wording import some

_NAMED = re.compile(r"([\w.:/-]+)=(.+)")
_PLACEHOLDER = "BASE_MODEL"

log = logging.getLogger(__name__)


def resolve(
    top: Path, options: ModelOptions, command_with_base: Callable[[str], str], reader: ModelReader
) -> Model:
    """`top` is MODEL, fetched. `command_with_base` gives the user's command, with that `--base`."""
    files, name = reader.model_in(top, options.model), model_name(options.model)
    if files.adapter_config is not None:
        adapter = _read_adapter(name, files)
        model = _base_of(name, files, options, command_with_base, reader)
        model = replace(model, adapters=(adapter,), default_adapter=name)
    elif options.base:
        raise BASE_OF_WHOLE_MODEL.error(source=options.model)
    else:
        model = _read_model(name, files)
    for option in options.adapter:
        others = (adapter.name for adapter in model.adapters)
        name, source, is_default = named_adapter(option, model.name, others, model.default_adapter)
        model = replace(
            model,
            adapters=(*model.adapters, _read_adapter(name, reader.model(source))),
            default_adapter=name if is_default else model.default_adapter,
        )
    return model


def named_adapter(
    option: str, model: str, others: Iterable[str], default: str | None
) -> tuple[str, str, bool]:
    """The name and the source in an --adapter option, and whether it is to answer by default."""
    named = None if Path(option).exists() else _NAMED.fullmatch(option)
    name, source = named.groups() if named else (model_name(option), option)
    if not named and default:
        raise INVALID_OPTION.error(
            option="--adapter",
            reason=f"'{default}' already answers requests that name no adapter.",
            hint=f"Give this one a name to be asked for by: --adapter NAME={option}",
        )
    if name in {BASE, *others, *([model] if named else [])}:
        raise INVALID_OPTION.error(
            option="--adapter",
            reason=f"the name '{name}' is taken.",
            hint=f"Choose another: --adapter NAME={source}",
        )
    return name, source, not named


def _read_model(name: str, files: ModelFiles) -> Model:
    folder = Path(files.where())
    if not files.file("config.json"):
        hint = "Name the whole model that the adapter was tuned from."
        raise NOT_A_MODEL.error(folder, found="The base is itself an adapter.", hint=hint)
    config = files.json("config.json", strict=True)
    if not (shards := files.shard_names(strict=True)):
        others = sorted(path.name for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES)
        found = f", and found only {some(others)}" if others else ""
        raise MISSING_WEIGHTS.error(folder, found=found)
    for fault in files.weight_faults():
        raise MoorageError(fault)
    parameters, dtype = measure(files.tensors.values())
    paths = tuple(folder / shard for shard in shards)
    return Model(name, folder, config, Weights(files.stored_bytes or 0, parameters, dtype, paths))


def _read_adapter(name: str, files: ModelFiles) -> Adapter:
    folder, weights = Path(files.where()), files.adapter_weights_name
    if files.adapter_config is None:
        raise MISSING_ADAPTER_FILES.error(folder, name="adapter_config.json")
    if not weights or not (entry := files.file(weights)):
        raise MISSING_ADAPTER_FILES.error(folder, name="weights")
    if entry.fault:
        raise MoorageError(entry.fault)
    config = files.json("adapter_config.json", strict=True)
    return Adapter(name, folder, config, folder / weights, entry.tensors)


def _base_of(
    name: str,
    adapter: ModelFiles,
    options: ModelOptions,
    command: Callable[[str], str],
    reader: ModelReader,
) -> Model:
    code, config = options.trust_remote_code, adapter.adapter_config or {}
    if options.base:
        return _read_model(name, reader.model(options.base, code=code))
    # This config may name the base, so damage to it must not pass for a missing name.
    adapter.json("config.json", strict=True)
    if adapter.has_own_base:
        return _base_beside(name, adapter, command)
    if base := adapter.named_base:
        log.info("%s is an adapter for %s", name, base)
        revision = config.get("revision") if is_hub_id(base) else None
        try:
            return _read_model(name, reader.model(base, revision, code=code))
        except MoorageError as error:
            if error.finding.code != "path-not-found":
                raise
            reason = error.finding.message
    else:
        written = config.get("base_model_name_or_path")
        reason = f"it names '{written}', which is not here." if written else "it names none."
    where = adapter.where("adapter_config.json")
    raise UNKNOWN_ADAPTER_BASE.error(where, reason=reason, command=command(_PLACEHOLDER))


def _base_beside(name: str, adapter: ModelFiles, command: Callable[[str], str]) -> Model:
    fix = "The adapter is whole, so take its base from elsewhere"
    if not adapter.named_base:
        fix += f" ({_PLACEHOLDER} is the Hub id or folder that it was tuned from)"
    fix += f": {command(adapter.named_base or _PLACEHOLDER)}"
    try:
        model = _read_model(name, adapter)
    except MoorageError as error:
        raise MoorageError(replace(error.finding, fix=fix)) from error
    log.info("Applying the adapter that lies beside the model's weights")
    return replace(model, base_fix=fix)
