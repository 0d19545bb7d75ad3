"""Build one of the pipelines that transformers 5 removed, from `pipeline()`'s own arguments."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from moorage.artifact.model import Model, Weights
from moorage.core.options import ModelOptions
from moorage.engines.text.processors import ImagesOnly, Processors
from moorage.engines.transformers.adapters import Adapters
from moorage.engines.transformers.engine import create_engine
from moorage.engines.transformers.load import LoadedModel, auto_class
from moorage.handlers.task_pipeline import TaskPipeline
from moorage.planning.plan import Plan
from moorage.planning.task import choose_task

_HUB_OPTIONS = ("revision", "token", "trust_remote_code", "local_files_only")
_MODEL_OPTIONS = ("dtype", "torch_dtype", "device_map")
_WITHOUT_EFFECT = ("framework", "use_fast", "num_workers", "use_auth_token")


def adopt(task_name: str, model: Any, options: dict[str, Any]) -> TaskPipeline:
    """What is left of `options` becomes the parameters of every call."""
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    loading = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
    loading |= options.pop("model_kwargs", None) or {}
    for name in _WITHOUT_EFFECT:
        options.pop(name, None)
    named = isinstance(model, str | os.PathLike)
    source = os.fspath(model) if named else model.config.name_or_path
    config = options.pop("config", None) or (source if named else model.config)
    if isinstance(config, str):
        config = transformers.AutoConfig.from_pretrained(config, **hub)

    described = Model(source, Path(source), config.to_dict(), Weights(0, None, None))
    model_options = ModelOptions(source, trust_remote_code=bool(hub.get("trust_remote_code")))
    plan = Plan(model_options, described, choose_task(described, task_name))
    first_device = 0 if torch.cuda.is_available() else -1
    device = options.pop("device", first_device if named and "device_map" not in loading else None)
    if named:
        # transformers 4 loaded in float32 unless told otherwise.
        dtype = {} if loading.keys() & {"dtype", "torch_dtype"} else {"dtype": torch.float32}
        model = auto_class(plan, config).from_pretrained(
            source, config=config, **dtype, **hub, **loading
        )
    if device is not None:
        model.to("cpu" if device == -1 else device)
    # A PEFT wrapper has changed the model inside it in place.
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    processors = _processors(plan, source, options, hub)
    loaded = LoadedModel(plan, inner.eval(), Adapters(inner, (), {}), {None: processors})
    return TaskPipeline(create_engine(loaded), options)


def _processors(
    plan: Plan, source: str, options: dict[str, Any], hub: dict[str, Any]
) -> Processors:
    tokenizer, processor = options.pop("tokenizer", None) or source, options.pop("processor", None)
    images = options.pop("image_processor", None) or options.pop("feature_extractor", None)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, **hub)
    if plan.task.medium != "image":
        return Processors(tokenizer)
    if processor is None or isinstance(processor, str):
        processor = transformers.AutoProcessor.from_pretrained(processor or source, **hub)
    given = images is not None and not isinstance(images, str)
    # For a captioner such as ViT-GPT2, AutoProcessor gives only the tokenizer.
    if not hasattr(processor, "image_processor"):
        images = images if given else AutoImageProcessor.from_pretrained(images or source, **hub)
        processor = ImagesOnly(images, tokenizer)
    elif given:
        processor.image_processor = images
    return Processors(tokenizer, processor)
