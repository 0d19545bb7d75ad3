"""A merged copy of a model, for an adapter that vLLM cannot load."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from moorage.artifact import merge
from moorage.artifact.cache import derived_folder, require_space
from moorage.artifact.configs import loadable, read_json
from moorage.artifact.layout import is_checkpoint, needed_files
from moorage.artifact.model import Model
from moorage.artifact.stored_tensors import open_safetensors
from moorage.artifact.tokenizer_files import with_tokenizer_of

log = logging.getLogger(__name__)


def merged_model(model: Model) -> Model:
    """The model with its one adapter merged. It is written to the cache once."""
    (adapter,) = model.adapters

    def fill(into: Path) -> None:
        log.info("Merging the adapter %s for vLLM, once", adapter.name)
        merged = merge.LoraMerge.of(model)
        shards = [open_safetensors(file) for file in model.weights.files]
        sizes = {name: tensor.nbytes for shard in shards for name, tensor in shard.items()}
        sizes |= {name: tensor.nbytes for name, tensor in merged.tensors.items()}
        require_space(into, sum(sizes.values()), "The merged model")
        with loadable(model.folder) as view:
            files = {name: view / name for name in _other_files(view)}
            for name, source in with_tokenizer_of(adapter, model, files).items():
                if isinstance(source, Path):
                    shutil.copyfile(source, into / name)
                else:
                    (into / name).write_bytes(source)
        merged.write(shards, into)

    sources = [
        each / name for each in (model.folder, adapter.folder) for name in _other_files(each)
    ]
    sources += [*model.weights.files, adapter.weights, Path(merge.__file__)]
    folder = derived_folder("merged", sources, None, fill)
    return replace(
        model,
        folder=folder,
        config=read_json(folder / "config.json"),
        weights=replace(model.weights, files=tuple(sorted(folder.glob("*.safetensors")))),
        adapters=(),
        default_adapter=None,
    )


def _other_files(folder: Path) -> list[str]:
    """The configs, the tokenizer and any remote code."""
    names = needed_files((path.name for path in folder.iterdir() if path.is_file()), code=True)
    return [name for name in names if not is_checkpoint(name) and not name.endswith(".index.json")]
