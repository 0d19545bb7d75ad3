"""Order an endpoint that runs vLLM itself, refusing early what it cannot serve."""

from dataclasses import replace

from moorage.artifact.resolve import named_adapter
from moorage.catalog.instances import Instance
from moorage.catalog.problems.loading import ENGINE_UNSUITED, INVALID_OPTION
from moorage.checks.context import CheckContext
from moorage.checks.footprint import footprint_of, text_config
from moorage.checks.hosting import hooks_of, task_of
from moorage.core.findings import MoorageError
from moorage.engines.vllm.spec import divides
from moorage.targets.deploying.platform import Order
from moorage.targets.sagemaker import vllm_image


def asks_for_vllm(context: CheckContext) -> bool:
    """Never unasked, since its image takes other bodies."""
    options = context.options
    return options.engine == "vllm" or bool(options.tensor_parallel or options.vllm)


def require_deployable(context: CheckContext) -> None:
    """As far as the checks have read the model. Packing finds the rest."""
    options, task, model = context.options, task_of(context), context.model
    if context.deployment.target != "sagemaker":
        raise _invalid("--engine vllm", "it runs in AWS's image, and so only on SageMaker.")
    if options.vllm:
        raise _invalid("--vllm", "the endpoint runs the vLLM of AWS's image.")
    if options.engine not in ("auto", "vllm"):
        raise _invalid("--tensor-parallel", f"it is for vLLM, not {options.engine}.")
    if context.deployment.settings.get("mode") == "serverless":
        raise _invalid("--mode serverless", "it has no GPU, which AWS's vLLM image needs.")
    if hooks_of(context):
        raise _invalid("--engine vllm", "AWS's vLLM image runs no inference.py.")
    ways, is_gguf = options.tensor_parallel or 1, bool(model and model.whole.gguf)
    obstacles = {
        "is not given GGUF files here": is_gguf,
        f"serves text generation here, not {task and task.name}": task and task.family != "decoder",
        "has no bitsandbytes, which --quantize needs": options.quantize,
        f"cannot divide this model's attention heads among {ways} devices": not divides(
            _config(context), ways
        ),
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        general = "llama.cpp" if is_gguf else "transformers"
        raise ENGINE_UNSUITED.error(engine="vLLM", obstacle=obstacle, general=general)


def suits_vllm(context: CheckContext, instance: Instance) -> bool:
    sized = footprint_of(context)
    return bool(sized and vllm_image.suits(sized[0], context.options, _config(context), instance))


def with_vllm(order: Order, context: CheckContext) -> Order:
    options, instance, sized = context.options, order.instance, footprint_of(context)
    assert instance
    gpu, hint = instance.gpu, "Leave it out, and one is proposed."
    too_old = gpu and gpu.capability < vllm_image.LEAST_CAPABILITY
    if "image_uri" not in order.settings and (
        too_old or not instance.family.startswith(("g", "p"))
    ):
        reason = f"AWS's vLLM image needs a T4 or a newer GPU, and {instance.name} has none."
        raise INVALID_OPTION.error(option="--instance", reason=reason, hint=hint)
    if gpu and (options.tensor_parallel or 1) > instance.gpus:
        reason = f"--tensor-parallel is {options.tensor_parallel}, and it has {instance.gpus} GPU."
        raise INVALID_OPTION.error(option="--instance", reason=reason, hint=hint)
    model = sized[0] if sized else None
    own = vllm_image.variables(order.name, options, _config(context), model, instance)
    if any(not named_adapter(option, "", (), None)[2] for option in options.adapter):
        own |= vllm_image.ADAPTER_VARIABLES
    return replace(order, environment=own | order.environment, runs_vllm=True)


def _config(context: CheckContext) -> dict[str, object]:
    return text_config(context.model.whole) if context.model else {}


def _invalid(option: str, reason: str) -> MoorageError:
    return INVALID_OPTION.error(option=option, reason=reason, hint="Leave it out.")
