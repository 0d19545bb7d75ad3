"""What Moorage's own engines need of a checkpoint, and of the machine that they run on."""

from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from moorage.catalog.features import PROCESSOR_CONFIGS, needs_torchvision
from moorage.catalog.problems.loading import (
    ENGINE_UNSUITED,
    MISSING_EXTRA,
    NEEDS_TORCHVISION,
    UNSUPPORTED_QUANTIZATION,
)
from moorage.checks.environment import has_loader
from moorage.checks.loads import names_vllm
from moorage.checks.rules import CheckContext, Finding, rule
from moorage.planning.quantization import has_library, quant_method, unreadable_format


def loads_with_moorage(context: CheckContext) -> bool:
    return context.server == "moorage" and not has_loader(context)


@rule
def quantization_can_be_loaded(context: CheckContext) -> Iterator[Finding]:
    for model in context.loaded_models if loads_with_moorage(context) else ():
        method, at = quant_method(model.config), model.where("config.json")
        is_installed = context.deployment.is_assumed and has_library(method)
        if names_vllm(context):
            if method == "bitsandbytes":
                obstacle = "has no bitsandbytes, which this checkpoint needs"
                yield ENGINE_UNSUITED.finding(
                    at, engine="vLLM", obstacle=obstacle, general="transformers"
                )
        elif (name := unreadable_format(model.config)) and not is_installed:
            yield UNSUPPORTED_QUANTIZATION.finding(at, format=name)


@rule
def this_machine_has_the_libraries(context: CheckContext) -> Iterator[Finding]:
    """A package installs these, or finds them in SageMaker's image."""
    is_here = context.deployment.is_assumed
    for model in context.loaded_models if is_here and loads_with_moorage(context) else ():
        if quant_method(model.config) == "bitsandbytes" and not find_spec("bitsandbytes"):
            at = model.where("config.json")
            yield MISSING_EXTRA.finding(at, feature="This checkpoint", package="bitsandbytes")
        if needs_torchvision(map(model.json, PROCESSOR_CONFIGS)) and not find_spec("torchvision"):
            torch = metadata.version("torch").partition("+")[0]
            yield NEEDS_TORCHVISION.finding(model.where(), torch=torch)
