"""Load the tokenizer or processor that goes with a model, and with each of its adapters."""

from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers

from moorage.artifact.configs import loadable, read_json
from moorage.catalog.problems.loading import MISSING_TOKENIZER, NEEDS_TORCHVISION
from moorage.core.findings import MoorageError
from moorage.core.wording import cause
from moorage.engines.text.video_processor import optional_video_processor
from moorage.planning.plan import Plan

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "*.tiktoken", "tekken.json")
# These work on bytes or characters, so they have no vocabulary file.
_SELF_CONTAINED = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")


@dataclass(frozen=True)
class Processors:
    """The preprocessors, as `transformers.pipeline` names them. Any that is not needed is None."""

    tokenizer: Any = None
    processor: Any = None
    image_processor: Any = None
    feature_extractor: Any = None


@dataclass(slots=True)
class ImagesOnly:
    """The processor of a captioner that was saved without one."""

    image_processor: Any
    tokenizer: Any

    def __call__(self, **arguments: Any) -> Any:
        return self.image_processor(**arguments)


def load_processors(plan: Plan, base_folder: Path, config: Any) -> dict[str | None, Processors]:
    """An adapter that was saved with a tokenizer uses its own: it may have added tokens."""
    own = {
        adapter.name: adapter.folder
        for adapter in plan.model.adapters
        if adapter.folder != plan.model.folder and _has_vocabulary(adapter.folder)
    }
    tokenizer_folder = base_folder
    if own and not _has_vocabulary(base_folder):
        tokenizer_folder = next(iter(own.values()))
    base = _load(plan, base_folder, tokenizer_folder, config)
    loaded: dict[str | None, Processors] = {None: base}
    for adapter in plan.model.adapters:
        loaded[adapter.name] = base
        if adapter.name in own and base.tokenizer:
            with loadable(own[adapter.name]) as folder:
                loaded[adapter.name] = tuned = _load(plan, base_folder, folder, config)
            tuned.tokenizer.chat_template = (
                tuned.tokenizer.chat_template or base.tokenizer.chat_template
            )
    return loaded


def load_without_weights(plan: Plan) -> tuple[Any, Any, dict[str | None, Processors]]:
    """The config, the generation config and the processors, for an engine other than torch."""
    with loadable(plan.model.folder) as folder:
        trusted = plan.options.trust_remote_code
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        processors = load_processors(plan, folder, config)
        generation_config = (
            transformers.GenerationConfig.from_pretrained(folder)
            if (folder / "generation_config.json").is_file()
            else transformers.GenerationConfig.from_model_config(plan.model.config)
        )
    return config, generation_config, processors


def _has_vocabulary(folder: Path) -> bool:
    kind = read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    return kind in _SELF_CONTAINED or any(any(folder.glob(name)) for name in _VOCABULARIES)


def _load(plan: Plan, folder: Path, tokenizer_folder: Path, config: Any) -> Processors:
    task = plan.task

    def part(name: str, auto: Any, source: Path, **options: Any) -> Any:
        try:
            return auto.from_pretrained(
                source, trust_remote_code=plan.options.trust_remote_code, **options
            )
        except Exception as error:
            if "torchvision" in str(error).lower() and not find_spec("torchvision"):
                torch = metadata.version("torch").partition("+")[0]
                raise NEEDS_TORCHVISION.error(plan.model.folder, torch=torch) from error
            if isinstance(error, ImportError | MoorageError):
                raise
            raise MISSING_TOKENIZER.error(
                plan.model.folder, part=name, cause=cause(error)
            ) from error

    tokenizer = None
    if task.needs_tokenizer:
        # Without its files, transformers makes a tokenizer with an empty vocabulary.
        if not _has_vocabulary(tokenizer_folder):
            absent = "there is no tokenizer.json, tokenizer.model or vocabulary file."
            raise MISSING_TOKENIZER.error(plan.model.folder, part="tokenizer", cause=absent)
        tokenizer = part("tokenizer", transformers.AutoTokenizer, tokenizer_folder, config=config)
    if task.asks_about_image:
        with optional_video_processor():
            processor = part("processor", transformers.AutoProcessor, folder)
        if not hasattr(processor, "image_processor"):
            processor = ImagesOnly(part("image processor", _auto_image(), folder), tokenizer)
        if tokenizer_folder != folder:
            processor.tokenizer = tokenizer
        return Processors(getattr(processor, "tokenizer", tokenizer), processor)
    if task.medium == "image":
        return Processors(tokenizer, image_processor=part("image processor", _auto_image(), folder))
    if task.medium == "audio":
        extractor = part("feature extractor", transformers.AutoFeatureExtractor, folder)
        return Processors(tokenizer, feature_extractor=extractor)
    return Processors(tokenizer)


def _auto_image() -> Any:
    # The top-level name asks for torchvision in some versions, although Pillow is enough.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor
