"""The model against the instance's memory, cores and disk."""

from collections.abc import Iterator
from dataclasses import replace

from moorage.catalog import platforms
from moorage.catalog.instances import INSTANCES, Instance
from moorage.catalog.platforms import PLATFORMS, SAGEMAKER
from moorage.catalog.problems.files import DISK_FULL
from moorage.catalog.problems.running import OUT_OF_MEMORY
from moorage.checks.footprint import footprint_of
from moorage.checks.loads import LoadSite, loading_of, names_cpu_engine, toolkit_loading
from moorage.checks.rules import NOT_CHECKED, CheckContext, Finding, Problem, as_warning, rule
from moorage.core.wording import size
from moorage.planning.fit import (
    Footprint,
    LoadConfig,
    MemoryEstimate,
    cheapest_that_fits,
    memory_needed,
)
from moorage.planning.quantization import KERNEL_CAPABILITY

# A size that is read from a name may be off by this much.
_GUESS_MARGIN = 1.25
# Beyond this size, the toolkit's default workers were reported to exhaust a serverless endpoint.
_SERVERLESS_WEIGHTS = 512_000_000
# Databricks does not publish its count of cores. It is taken to be no more than this.
_MOST_WORKLOAD_CORES = 8
_HOW_TO_QUANTIZE = {"moorage": "--quantize nf4", "tgi": "HF_MODEL_QUANTIZE=bitsandbytes-nf4"}


DOES_NOT_FIT = OUT_OF_MEMORY.variant(
    message="The model does not fit {instance}: {account}", fix="{hint}"
)
MAY_NOT_FIT = DOES_NOT_FIT.variant(
    message="The model may not fit {instance}: {account}", severity="warning"
)
TOO_MANY_WORKERS = Problem(
    "too-many-workers",
    "capacity",
    "Every worker loads its own copy of the model, which is too many for {instance}: {account}",
    "Set SAGEMAKER_MODEL_SERVER_WORKERS=1 and MMS_DEFAULT_WORKERS_PER_MODEL=1.",
    "warning",
    about="Every worker process loads its own copy of the model, and together they need more "
    "memory than there is.",
    remedy="Run one worker, or pack the model with Moorage, which loads it once.",
)
TOO_MANY_MLFLOW_WORKERS = TOO_MANY_WORKERS.variant(
    fix="Use `moorage pack MODEL --target databricks`, which loads it once for all workers."
)
FITS = Problem(
    "memory-estimate",
    "capacity",
    "The model fits {instance}: {account}",
    "Nothing to change.",
    "note",
    about="The memory that the model is expected to need, against what the instance has.",
    remedy="Nothing needs to change. Leave room for longer requests, and for several at once.",
)
FITS_CHEAPER = FITS.variant(fix="{offer} would hold it too.")
FIT_UNKNOWN = NOT_CHECKED.variant(
    message="Whether the model fits {instance} could not be checked: {reason}.",
    fix="Name the model and the script that loads it, or try `moorage rehearse`.",
)


@rule
def model_fits(context: CheckContext) -> Iterator[Finding]:
    instance, sized, loading = context.instance, footprint_of(context), loading_of(context)
    if not instance and context.server == "mlflow" and loading and loading.load.gpus == 0:
        instance = None if context.deployment.instance else INSTANCES["CPU"]
    if instance and sized and loading:
        yield _fit_finding(context, instance, *sized, loading)
    elif instance:
        reason = "the code that loads it could not be followed" if sized else "its size is unknown"
        yield FIT_UNKNOWN.finding(instance=instance, reason=reason)


def _fit_finding(
    context: CheckContext, instance: Instance, model: Footprint, name: str | None, loading: LoadSite
) -> Finding:
    load, need = loading.load, memory_needed(model, loading.load, instance)
    at = context.location_of("instance", "memory_size_in_mb") or (
        loading.call and loading.call.location
    )
    facts = {"instance": instance.name, "account": _account(need, name) + loading.remark}
    if need.per_copy > need.available:
        # With a device map the layers that do not fit go to RAM, and run slowly.
        spills = loading.call and instance.gpu and load.gpus is None and not load.quantize
        room = need.available + (instance.ram if spills else 0)
        certain = need.weights > room * (_GUESS_MARGIN if name else 1)
        problem = DOES_NOT_FIT if certain else MAY_NOT_FIT
        return problem.finding(at, **facts, hint=_alternatives(context, model, loading, instance))
    if context.is_serverless and load.workers is None and need.weights > _SERVERLESS_WEIGHTS:
        facts["account"] += " The toolkit starts a worker for each core."
        return TOO_MANY_WORKERS.finding(at, **facts)
    if not need.fits:
        by_mlflow = PLATFORMS[instance.platform].serves_mlflow
        return (TOO_MANY_MLFLOW_WORKERS if by_mlflow else TOO_MANY_WORKERS).finding(at, **facts)
    cheapest = _cheapest(model, load, instance)
    if cheapest and instance.price and (cheapest.price or 0) < instance.price:
        return FITS_CHEAPER.finding(at, **facts, offer=cheapest.offer)
    return FITS.finding(at, **facts)


def _account(need: MemoryEstimate, name: str | None) -> str:
    guess = f" The size is estimated from the name {name}." if name else ""
    return f"{need}, against {need.capacity}.{guess}"


def _cheapest(model: Footprint, load: LoadConfig, like: Instance) -> Instance | None:
    """A GPU is never given up for a CPU, nor taken for a load that would not use it."""

    def suits(other: Instance) -> bool:
        if not other.gpu:
            return not like.gpu or load.gpus == 0
        wants_bfloat16 = "bfloat16" in (load.dtype, model.saved_dtype) and not model.is_gguf
        return load.gpus != 0 and other.gpu.capability >= (8 if wants_bfloat16 else 7.5)

    alone = load if PLATFORMS[like.platform].serves_mlflow else replace(load, workers=1)
    return cheapest_that_fits(model, alone, like.platform, suits)


def _alternatives(
    context: CheckContext, model: Footprint, loading: LoadSite, instance: Instance
) -> str:
    load, server, ways = loading.load, context.server, []
    if cheapest := _cheapest(model, load, instance):
        crowded = not memory_needed(model, load, cheapest).fits
        ways.append(f"use {cheapest.offer}{' with one worker' if crowded else ''}")
    if model.fixed_bytes is None and not load.quantize and not names_cpu_engine(context):
        half = "bfloat16" if model.saved_dtype == "bfloat16" else "float16"
        halved, quantized = replace(load, dtype=half), replace(load, dtype=half, quantize="nf4")
        changes = [
            (f"torch_dtype=torch.{half} in the code that loads it", halved),
            ("BitsAndBytesConfig(load_in_4bit=True) in the code that loads it", quantized),
        ]
        if not loading.call and server in _HOW_TO_QUANTIZE:
            changes = [(_HOW_TO_QUANTIZE[server], quantized)]
        for change, other in changes:
            stays = instance.gpu and instance.gpu.capability >= 7.5
            if stays and memory_needed(model, other, instance).fits:
                ways.append(f"stay on {instance.name} with {change}")
                break
        else:
            offered = [cheapest]
            for change, other in changes:
                if (small := _cheapest(model, other, instance)) and small not in offered:
                    offered.append(small)
                    ways.append(f"use {small.offer} with {change}")
    if server == "moorage" and not context.hooks and instance.platform == SAGEMAKER.name:
        ways += _with_vllm(context, model, load, instance)
    if server == "mlflow":
        ways.append("use `moorage pack`, which loads it once for all workers")
    text = ", or ".join(ways) or "use a smaller or a quantised model, or a shorter context"
    return f"{text[0].upper()}{text[1:]}."


def _with_vllm(
    context: CheckContext, model: Footprint, load: LoadConfig, instance: Instance
) -> list[str]:
    """vLLM keeps the weights packed that the transformers engine would dequantise."""
    is_decoder = context.task and context.task.family == "decoder"
    if model.quant_method not in KERNEL_CAPABILITY or load.kernels is None or not is_decoder:
        return []
    packed = replace(load, kernels=None)

    def suits(each: Instance) -> bool:
        least = 7.5 if model.quant_method in ("awq", "gptq") else 8
        return bool(each.gpu and each.gpu.capability >= least)

    stays = suits(instance) and memory_needed(model, packed, instance).fits
    found = instance if stays else cheapest_that_fits(model, packed, instance.platform, suits)
    command = "moorage deploy MODEL --target sagemaker --name NAME --engine vllm --instance"
    return [f"keep the weights quantised with `{command} {found.name}`"] if found else []


DEFAULT_LOAD_TOO_LARGE = Problem(
    "default-load-too-large",
    "capacity",
    "If the script is not in effect, the toolkit's own load will not fit {instance}: {account}",
    "Keep the script at code/inference.py in the archive's top folder. 'Could not load model' in "
    "the log means that the toolkit loaded the model without it.",
    "note",
    about="The model fits only as its script loads it. When the toolkit does not find the script "
    "it loads the model by itself, and runs out of memory.",
)


@rule
def default_load_fits(context: CheckContext) -> Iterator[Finding]:
    instance, sized = context.instance, footprint_of(context)
    if instance and sized and context.server == "toolkit" and "model_fn" in context.hooks:
        need = memory_needed(sized[0], toolkit_loading(context).load, instance)
        if need.weights > need.available and not sized[0].is_gguf:
            at, account = context.location_of("instance"), _account(need, sized[1])
            yield DEFAULT_LOAD_TOO_LARGE.finding(at, instance=instance, account=account)


TOO_MANY_THREADS = Problem(
    "too-many-threads",
    "capacity",
    "{workers} workers with {threads} threads each make {total} threads, on {cores}. They will "
    "slow each other down.",
    "Set n_threads={fewer}, or use `moorage pack`, which runs one engine for all workers.",
    "warning",
    about="Each worker starts its own threads, and together they are more than the cores.",
    remedy="Divide the cores among the workers, or run one engine for all of them.",
)


@rule
def threads_fit(context: CheckContext) -> Iterator[Finding]:
    loading, instance = loading_of(context), context.instance
    if not (loading and loading.call and loading.load.gpus == 0):
        return
    threads, vcpus = loading.call.keywords.get("n_threads"), instance and instance.vcpus
    workers = loading.load.workers or (instance and (instance.gpus or vcpus)) or 1
    cores = vcpus or _MOST_WORKLOAD_CORES
    if isinstance(threads, int) and workers > 1 and workers * threads > cores:
        yield TOO_MANY_THREADS.finding(
            loading.call.location,
            workers=workers,
            threads=threads,
            total=workers * threads,
            cores=f"{vcpus} vCPUs" if vcpus else "a replica with few cores",
            fewer=max(1, cores // workers),
        )


DISK_TOO_SMALL = DISK_FULL.variant(
    message="The weights take {needed}, and the disk of {instance} holds {free}.",
    fix="Deploy with volume_size={enough}.",
)
SERVERLESS_DISK_TOO_SMALL = DISK_TOO_SMALL.variant(
    fix="Use a real-time endpoint, or a smaller model."
)


@rule
def weights_fit_disk(context: CheckContext) -> Iterator[Finding]:
    instance, stored = context.instance, context.model and context.model.stored_bytes
    if not (instance and stored) or instance.platform != SAGEMAKER.name or instance.has_local_disk:
        return
    volume = context.deployment.settings.get("volume_size", platforms.DEFAULT_VOLUME_GB)
    if context.is_serverless:
        free, problem = platforms.SERVERLESS_DISK, SERVERLESS_DISK_TOO_SMALL
    elif isinstance(volume, int):
        free, problem = volume * 2**30, DISK_TOO_SMALL
    else:
        return
    if stored > free:
        at = context.location_of("volume_size", "instance")
        enough = min(512, 2 * stored // 10**9 + 1)
        finding = problem.finding(
            at, needed=size(stored), instance=instance, free=size(free), enough=enough
        )
        certain = context.is_serverless or "volume_size" in context.deployment.settings
        yield as_warning(finding, when=not certain)
