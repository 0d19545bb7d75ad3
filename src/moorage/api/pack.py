"""`moorage.pack`: a model as the package that a platform needs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from moorage.api.check import check
from moorage.api.options import (
    ModelKeywords,
    PathLike,
    command_with_base,
    model_options,
)
from moorage.api.report import ignored_codes, require_no_error
from moorage.catalog.instances import Instance, find_instance
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.core.findings import Finding
from moorage.core.options import ModelOptions
from moorage.targets.base import get_target
from moorage.targets.packing import sources
from moorage.targets.packing.contents import is_archive
from moorage.targets.packing.model_files import Choices, model_contents
from moorage.targets.packing.output import require_apart, staging, write_package
from moorage.targets.packing.weights import Weights


@dataclass(frozen=True, slots=True)
class Package:
    """`environment` holds the variables that the endpoint must be given."""

    path: Path
    target: str
    size: int
    repairs: tuple[str, ...]
    findings: tuple[Finding, ...]
    environment: dict[str, str]
    # The one that was chosen for the target; None if a script decides.
    engine: str | None = None

    def __fspath__(self) -> str:
        return str(self.path)


def pack(
    model: PathLike,
    *,
    target: str,
    output: PathLike,
    instance: str | None = None,
    keep_adapters: bool = False,
    bundle_wheels: bool = False,
    force: bool = False,
    ignore: str | Sequence[str] = (),
    on_progress: Callable[[int, int], object] | None = None,
    **keywords: Unpack[ModelKeywords],
) -> Package:
    """Check `model`, and write it to `output`. `on_progress` gets bytes done and in all."""
    options, path = model_options(model, keywords), Path(output).expanduser().resolve()
    _require_suitable(target, path, options)
    if options.engine == "vllm" or options.tensor_parallel:
        reason = "vLLM runs in AWS's image for it, which takes no package."
        hint = "Leave it out, or use `moorage deploy MODEL --target sagemaker --engine vllm`."
        raise INVALID_OPTION.error(option="--engine vllm", reason=reason, hint=hint)
    own = {"target": target, "output": os.fspath(output), "instance": instance}
    flags = {"keep_adapters": keep_adapters, "bundle_wheels": bundle_wheels, "force": force}
    command = command_with_base(
        ["pack", options.model], options, own | {k: v or None for k, v in flags.items()}
    )
    report = check(
        model, target=target, instance=instance, runtime="moorage", ignore=ignore, **keywords
    )
    if not force:
        require_no_error(report.findings)

    hardware = find_instance(instance) if instance else None
    progress = on_progress or (lambda *_: None)
    package = _write(
        options, command, target, path, hardware, keep_adapters, bundle_wheels, progress
    )
    said = {finding.code for finding in report.findings} | ignored_codes(ignore)
    further = (finding for finding in package.findings if finding.code not in said)
    return replace(package, findings=(*report.findings, *further))


def pack_for_deployment(
    options: ModelOptions, target: str, path: Path, instance: Instance | None, bundle_wheels: bool
) -> Package:
    """The model has been checked already, against more than `pack` knows."""
    _require_suitable(target, path, options)
    command = command_with_base(["pack", options.model], options, {"target": target})
    return _write(options, command, target, path, instance, False, bundle_wheels, lambda *_: None)


def _write(
    options: ModelOptions,
    command: Callable[[str], str],
    target: str,
    path: Path,
    hardware: Instance | None,
    keep_adapters: bool,
    bundle_wheels: bool,
    on_progress: Callable[[int, int], object],
) -> Package:
    with staging(path, _local_sources(options)) as scratch:
        contents = model_contents(
            Choices(options, command, target, keep_adapters, Weights(scratch, path), hardware)
        )
        require_apart(contents, path)
        contents = get_target(target).package(contents, scratch, bundle_wheels=bundle_wheels)
        findings = tuple(sources.faults(contents.files))
        manifest = write_package(contents, path, scratch, on_progress)
    size = sum(stored.size for stored in manifest.files.values())
    environment = dict(get_target(target).environment)
    return Package(path, target, size, manifest.repairs, findings, environment, manifest.engine)


def _require_suitable(target: str, output: Path, options: ModelOptions) -> None:
    declared = get_target(target)
    if output.suffix in (".zip", ".tar", ".gz", ".bz2", ".xz", ".zst") and not is_archive(output):
        reason, hint = f"a package is no {output.suffix} file.", "Name a folder, or a .tar.gz."
        raise INVALID_OPTION.error(option="--output", reason=reason, hint=hint)
    for option, given in (("--llama-server", options.llama_server), ("--vllm", options.vllm)):
        if given:
            reason = "a package cannot run a program of this machine."
            raise INVALID_OPTION.error(option=option, reason=reason, hint="Leave it out.")
    declared.validate_package(options, output)


def _local_sources(options: ModelOptions) -> list[Path]:
    adapters = (part for option in options.adapter for part in (option, option.partition("=")[2]))
    named = (options.model, options.base, options.mmproj, *adapters)
    paths = (Path(name).expanduser() for name in named if name)
    return [path.resolve() for path in paths if path.exists()]
