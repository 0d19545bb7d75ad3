"""`moorage.deploy`: from a model to an endpoint that has answered."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from moorage.api.check import given_deployment
from moorage.api.options import ModelKeywords, PathLike, checked, model_options
from moorage.api.pack import pack_for_deployment
from moorage.api.platforms import own_settings, platform_for
from moorage.api.report import ignored_codes, require_no_error, without
from moorage.artifact.cache import cache_root
from moorage.artifact.locate import fetch
from moorage.artifact.package import MANIFEST, RUNTIME, read_manifest, require_intact, sha256_of
from moorage.catalog.instances import Instance, find_instance
from moorage.catalog.problems.deploying import NOT_CONFIRMED
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.checks.context import CheckContext
from moorage.checks.footprint import footprint_of
from moorage.checks.gather import gather
from moorage.checks.hosting import hooks_of, task_of
from moorage.checks.run import run_rules
from moorage.core.findings import MoorageError, StatusError
from moorage.planning.fit import Load, cheapest_that_fits
from moorage.targets.deploying.failures import without_secrets
from moorage.targets.deploying.platform import Order, Packed, Platform, Status
from moorage.targets.rehearsal.answers import answer_faults
from moorage.targets.rehearsal.bodies import Described, as_body, given_body, toolkit_body
from moorage.targets.rehearsal.stage import Body, Reply
from moorage.targets.sagemaker import vllm_image
from moorage.targets.sagemaker.vllm_order import (
    asks_for_vllm,
    require_deployable,
    suits_vllm,
    with_vllm,
)

# Past this size a generating model is too slow on a CPU to answer within a minute.
_MOST_ON_A_CPU = 1_000_000_000
_SERVERLESS_MEGABYTES = 6144

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Deployed:
    """A dry run has only `plan` and `calls`. `request` is a command that gets an answer."""

    plan: tuple[str, ...]
    calls: tuple[dict[str, Any], ...] = ()
    status: Status | None = None
    changed: bool = False
    request: str | None = None


def deploy(
    model: PathLike,
    *,
    target: str,
    name: str,
    instance: str | None = None,
    env: Mapping[str, str] | Sequence[str] = (),
    payload: PathLike | Mapping[str, Any] | None = None,
    ignore: str | Sequence[str] = (),
    dry_run: bool = False,
    yes: bool = False,
    profile: str | None = None,
    region: str | None = None,
    role: str | None = None,
    bucket: str | None = None,
    mode: str | None = None,
    memory: int | None = None,
    instances: int | None = None,
    max_instances: int | None = None,
    subnet: Sequence[str] = (),
    security_group: Sequence[str] = (),
    kms_key: str | None = None,
    network_isolation: bool = False,
    image_uri: str | None = None,
    uc_model: str | None = None,
    workload_size: str | None = None,
    scale_to_zero: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> Deployed:
    """Check, pack, create or update, wait, and send one request. Without `yes` it asks first."""
    platform = platform_for(target, name, region, profile)
    if mode == "serverless":
        memory = checked("memory", memory or _SERVERLESS_MEGABYTES, int)
    scale = {"mode": mode, "memory": memory, "instances": instances, "max_instances": max_instances}
    network = {
        "subnet": [subnet] if isinstance(subnet, str) else subnet,
        "security_group": [security_group] if isinstance(security_group, str) else security_group,
        "network_isolation": network_isolation,
    }
    sagemaker = {"role": role, "bucket": bucket, "kms_key": kms_key, "image_uri": image_uri}
    databricks = {
        "uc_model": uc_model,
        "workload_size": workload_size,
        "scale_to_zero": scale_to_zero,
    }
    settings = own_settings(target, {**scale, **network, **sagemaker, **databricks})

    given = given_deployment(target, instance, None, "moorage", env, payload)
    given.settings = {"mode": mode} | (
        {"memory_size_in_mb": memory} if mode == "serverless" else {}
    )
    context = gather([os.fspath(model)], given, model_options(model, keywords))
    ignored = ignored_codes(ignore)
    try:
        order = _order(name, context, settings)
    except MoorageError:
        # A broken model has no size, and naming an instance would not mend it.
        require_no_error(without(ignored, run_rules(context)))
        raise
    require_no_error(without(ignored, run_rules(context)))
    if dry_run:
        calls = platform.dry_run(order)
        return Deployed(tuple(_summary(order, proposed=not instance)), tuple(calls))

    plan = (*_summary(order, proposed=not instance), *platform.plan(order))
    _confirm(plan, yes)
    cache_root().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="deploy-", dir=cache_root()) as scratch:
        wheels = platform.needs_wheels(order)
        packed = _packed(model, target, order, wheels, Path(scratch), keywords)
        if order.runs_vllm:
            packed, order = _for_vllm(packed, order)
        body = given_body(given) or as_body(
            vllm_image.SMOKE_BODY
            if order.runs_vllm
            else toolkit_body(Described(context, packed.manifest))
        )
        # Only the user knows what their script takes.
        guessed = payload is None and bool(hooks_of(context))
        changed = platform.deploy(order, packed, partial(_smoke, platform, order, body, guessed))
    where = {"--target": target, "--region": region, "--profile": profile}
    options = [word for pair in where.items() if pair[1] for word in pair]
    request = shlex.join(
        ["moorage", "invoke", name, *map(str, options), *_example(order, payload, body)]
    )
    return Deployed(plan, (), platform.status(name), changed, request)


def _order(name: str, context: CheckContext, settings: dict[str, Any]) -> Order:
    deployment, task = context.deployment, task_of(context)
    assert deployment.target
    if asks_for_vllm(context):
        require_deployable(context)
    instance = None
    if deployment.instance:
        unlisted = Instance(deployment.instance, deployment.target, None, 0)
        instance = find_instance(deployment.instance) or unlisted
    elif settings.get("mode") != "serverless":
        instance = _proposed(context)
        deployment.instance = instance.name
    environment = {key: str(value) for key, value in deployment.env.items()}
    size = context.model.whole.stored_bytes if context.model else None
    order = Order(name, instance, environment, task.name if task else None, size or 0, settings)
    return with_vllm(order, context) if asks_for_vllm(context) else order


def _proposed(context: CheckContext) -> Instance:
    sized, task, options = footprint_of(context), task_of(context), context.options
    found = None
    if sized and context.deployment.target:
        model = sized[0]
        large = bool(task and task.generates and model.parameters > _MOST_ON_A_CPU)

        def suits(instance: Instance) -> bool:
            if asks_for_vllm(context):
                return suits_vllm(context, instance)
            if not instance.gpu:
                return not instance.is_arm and (model.is_gguf or not large)
            # The bundled llama.cpp uses no GPU.
            return not model.is_gguf and instance.gpu.capability >= 7.5

        load = Load(options.dtype, options.quantize, tokens=options.max_context)
        found = cheapest_that_fits(model, load, context.deployment.target, suits)
    if not found:
        reason = "none with a known price fits." if sized else "the model's size is unknown."
        raise INVALID_OPTION.error(option="--instance", reason=reason, hint="Name one.")
    return found


def _summary(order: Order, *, proposed: bool) -> list[str]:
    lines = [f"Endpoint: {order.name}"]
    if instance := order.instance:
        count = order.settings.get("instances", 1)
        cost = f"about ${instance.price * count:.2f} an hour" if instance.price else "price unknown"
        lines.append(
            f"Instance: {count} x {instance.name}{', the cheapest that fits' * proposed}; {cost}"
        )
    else:
        lines.append(f"Serverless, with {order.settings['memory']} MB; billed by use")
    lines += [vllm_image.BODIES] * order.runs_vllm
    return lines + [
        f"Variable: {k}={value}" for k, value in without_secrets(order.environment).items()
    ]


def _confirm(plan: Sequence[str], yes: bool) -> None:
    if yes:
        log.info("%s", "\n  ".join(plan))
        return
    print(*plan, "Deploy it? [y/N] ", sep="\n", end="", file=sys.stderr, flush=True)
    try:
        answer = input()
    except EOFError:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise NOT_CONFIRMED.error()


def _packed(
    model: PathLike, target: str, order: Order, wheels: bool, scratch: Path, keywords: ModelKeywords
) -> Packed:
    """A package that already suits is deployed as it is."""
    options = model_options(model, keywords)
    folder = fetch(options.model, options.revision, code=options.trust_remote_code)
    manifest = read_manifest(folder)
    unchanged = options == replace(model_options(model, {}), revision=options.revision)
    suits = manifest and manifest.target == target and unchanged
    if manifest and suits and (not wheels or (folder / RUNTIME / "wheels").is_dir()):
        require_intact(folder, manifest, thorough=True)
    else:
        log.info("Packing")
        known = find_instance(order.instance.name) if order.instance else None
        options = replace(options, engine="vllm") if order.runs_vllm else options
        package = pack_for_deployment(
            options, target, (scratch / "package").resolve(), known, wheels
        )
        for repair in package.repairs:
            log.info("%s", repair)
        folder, manifest = package.path, read_manifest(package.path)
    assert manifest
    return Packed(folder, manifest, sha256_of(folder / MANIFEST), scratch)


def _for_vllm(packed: Packed, order: Order) -> tuple[Packed, Order]:
    packed = vllm_image.for_image(packed)
    if not (adapters := packed.manifest.adapters):
        return packed, order
    log.info('A request chooses an adapter with "model": %s', ", ".join(adapters))
    return packed, replace(order, environment=vllm_image.ADAPTER_VARIABLES | order.environment)


def _smoke(platform: Platform, order: Order, body: Body, guessed: bool) -> None:
    log.info("Sending a request")
    try:
        content = b"".join(platform.send(order.name, body.content, body.content_type, False))
    except StatusError as error:
        if not guessed or error.status >= 500:
            raise
        log.warning("The script refused a made-up request. With --payload, its answer is proved.")
        return
    for finding in answer_faults(Reply(200, 0, content), body, order.task or ""):
        raise MoorageError(finding)


def _example(order: Order, payload: object, body: Body) -> list[str]:
    if isinstance(payload, str | os.PathLike):
        return ["--payload", os.fspath(payload)]
    if order.runs_vllm and payload is None:
        return ["Hello"]
    inputs = json.loads(body.content).get("inputs") if payload is None else None
    if not isinstance(inputs, str) or "audio" in str(order.task) or "speech" in str(order.task):
        return ["--payload", "BODY.json"]
    return (
        ["--image", "PICTURE.png"] if "image" in str(order.task) or len(inputs) > 200 else [inputs]
    )
