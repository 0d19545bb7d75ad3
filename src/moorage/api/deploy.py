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
from moorage.api.endpoints import connect
from moorage.api.options import ModelKeywords, PathLike, checked, command_with_base, model_options
from moorage.api.pack import build, validate
from moorage.api.report import ignored_codes, require_no_error, without
from moorage.artifact.cache import cache_root
from moorage.artifact.package import MANIFEST, RUNTIME, read_manifest, require_intact, sha256_of
from moorage.artifact.reader import ModelReader
from moorage.catalog.instances import Instance, find_instance
from moorage.catalog.problems.deploying import NOT_CONFIRMED
from moorage.catalog.tasks import get_task
from moorage.checks.context import CheckContext
from moorage.checks.gather import gather
from moorage.checks.run import run_rules
from moorage.core.findings import MoorageError, StatusError
from moorage.core.options import ModelOptions
from moorage.targets.base import get_target
from moorage.targets.deployment import (
    DeploymentClient,
    DeploymentSpec,
    ModelArtifact,
    Status,
    redact_variables,
)
from moorage.targets.packing.model_files import PackConfig
from moorage.targets.payloads import RequestBody, SampleBodies, answer_faults, given_body, json_body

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
    offered = {
        "mode": mode,
        "memory": memory and checked("memory", memory, int),
        "instances": instances,
        "max_instances": max_instances,
        "subnet": [subnet] if isinstance(subnet, str) else subnet,
        "security_group": [security_group] if isinstance(security_group, str) else security_group,
        "network_isolation": network_isolation,
        "role": role,
        "bucket": bucket,
        "kms_key": kms_key,
        "image_uri": image_uri,
        "uc_model": uc_model,
        "workload_size": workload_size,
        "scale_to_zero": scale_to_zero,
    }
    settings = {k: v for k, v in offered.items() if v not in (None, (), []) and v is not False}
    client = connect(target, name, region, profile, **settings)

    given = given_deployment(target, instance, runtime="moorage", env=env, payload=payload)
    options, ignored = model_options(model, keywords), ignored_codes(ignore)
    reader = ModelReader()
    context = gather([options.model], given, options, reader)
    try:
        spec = client.resolve(_requested(name, target, context, settings), context)
    except MoorageError:
        # A broken model has no size, and naming an instance would not mend it.
        require_no_error(without(ignored, run_rules(context)))
        raise
    require_no_error(without(ignored, run_rules(context)))
    summary = _summary(spec, proposed=not instance)
    if dry_run:
        return Deployed(summary, tuple(client.dry_run(spec)))

    plan = (*summary, *client.plan(spec))
    _confirm(plan, yes)
    cache_root().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="deploy-", dir=cache_root()) as scratch:
        artifact = _artifact(options, reader, target, spec, Path(scratch))
        samples = SampleBodies(context, artifact.manifest)
        body = given_body(given) or json_body(spec.smoke_body or samples.toolkit())
        # Only the user knows what their script takes.
        guessed = payload is None and bool(context.hooks)
        changed = client.deploy(spec, artifact, partial(_smoke_test, client, spec, body, guessed))
    where = {"--target": target, "--region": region, "--profile": profile}
    flags = [str(word) for pair in where.items() if pair[1] for word in pair]
    request = shlex.join(["moorage", "invoke", name, *flags, *_example(spec, payload, body)])
    return Deployed(plan, (), client.status(name), changed, request)


def _requested(
    name: str, target: str, context: CheckContext, settings: dict[str, Any]
) -> DeploymentSpec:
    deployment, task, instance = context.deployment, context.task, None
    if named := deployment.instance:
        instance = find_instance(named) or Instance(named, target, None, 0)
    environment = {key: str(value) for key, value in deployment.env.items()}
    size = sum(each.stored_bytes or 0 for each in (context.full_model, context.draft) if each)
    return DeploymentSpec(name, instance, environment, task.name if task else None, size, settings)


def _summary(spec: DeploymentSpec, *, proposed: bool) -> tuple[str, ...]:
    lines = [f"Endpoint: {spec.name}"]
    if instance := spec.instance:
        count = spec.settings.get("instances", 1)
        cost = f"about ${instance.price * count:.2f} an hour" if instance.price else "price unknown"
        lines.append(
            f"Instance: {count} x {instance.name}{', the cheapest that fits' * proposed}; {cost}"
        )
    variables = redact_variables(spec.environment).items()
    return (*lines, *spec.notes, *(f"Variable: {key}={value}" for key, value in variables))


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


def _artifact(
    options: ModelOptions, reader: ModelReader, target: str, spec: DeploymentSpec, scratch: Path
) -> ModelArtifact:
    """Pack the model, unless it is a package that already suits."""
    folder = reader.fetch(options.model, options.revision, code=options.trust_remote_code)
    manifest = read_manifest(folder)
    unchanged = options == ModelOptions(options.model, revision=options.revision)
    lacks_wheels = spec.bundle_wheels and not (folder / RUNTIME / "wheels").is_dir()
    if manifest and manifest.target == target and unchanged and not lacks_wheels:
        require_intact(folder, manifest, thorough=True)
    else:
        log.info("Packing")
        options = replace(options, engine=spec.image_engine or options.engine)
        command = command_with_base(["pack", options.model], options, {"target": target})
        config = PackConfig(
            target=get_target(target),
            options=options,
            reader=reader,
            output=(scratch / "package").resolve(),
            command_with_base=command,
            instance=find_instance(spec.instance.name) if spec.instance else None,
            bundle_wheels=spec.bundle_wheels,
        )
        if not spec.image_engine:
            validate(config)
        package = build(config)
        for repair in package.repairs:
            log.info("%s", repair)
        folder, manifest = package.path, read_manifest(package.path)
    assert manifest
    return ModelArtifact(folder, manifest, sha256_of(folder / MANIFEST), scratch)


def _smoke_test(
    client: DeploymentClient, spec: DeploymentSpec, body: RequestBody, guessed: bool
) -> None:
    log.info("Sending a request")
    try:
        content = b"".join(client.invoke(spec.name, body.content, body.content_type, False))
    except StatusError as error:
        if not guessed or error.status >= 500:
            raise
        log.warning("The script refused a made-up request. With --payload, its answer is proved.")
        return
    for finding in answer_faults(content, body, get_task(spec.task or "")):
        raise MoorageError(finding)


def _example(spec: DeploymentSpec, payload: object, body: RequestBody) -> list[str]:
    """The arguments with which `moorage invoke` gets an answer."""
    if isinstance(payload, str | os.PathLike):
        return ["--payload", os.fspath(payload)]
    sent = json.loads(body.content) if payload is None else {}
    inputs = sent["messages"][0]["content"] if "messages" in sent else sent.get("inputs")
    medium = task.medium if (task := get_task(spec.task or "")) else "text"
    if not isinstance(inputs, str) or medium == "audio":
        return ["--payload", "BODY.json"]
    return ["--image", "PICTURE.png"] if medium == "image" or len(inputs) > 200 else [inputs]
