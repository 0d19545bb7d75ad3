"""The SageMaker target, whose package runs in AWS's stock Hugging Face image."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from moorage.artifact.package import RUNTIME
from moorage.catalog import platforms
from moorage.catalog.platforms import SAGEMAKER
from moorage.catalog.problems.loading import invalid_option
from moorage.core.options import ModelOptions
from moorage.engines.vllm.spec import SPEC as VLLM
from moorage.targets.base import Target, asks_for
from moorage.targets.packing import requirements
from moorage.targets.packing.contents import Files, PackageContents, own_code, under
from moorage.targets.packing.requirements import PYTHON

if TYPE_CHECKING:
    from moorage.targets.deployment import DeploymentClient
    from moorage.targets.rehearsal.launch import LaunchSpec, RehearsalConfig

# The stock image that packages are made for, by its transformers version.
CONTAINER = "5.5.3"
# With this, the image's entry point starts Moorage instead of its own server.
ENVIRONMENT = {"PYTHONPATH": f"/opt/ml/model/{RUNTIME}/entry"}

_HERE = Path(__file__).parent
_ENTRY = "entry/sagemaker_huggingface_inference_toolkit"
_REQUIREMENTS = "code/requirements.txt"
# These are left to the image, whose CUDA and compiled packages match its own versions.
_SUPPLIED = ("torch", "numpy")


class SageMakerTarget(Target):
    name = SAGEMAKER.name
    environment = ENVIRONMENT
    startup_timeout = 480
    request_timeout = platforms.REQUEST_SECONDS
    deploy_options = (
        *("region", "profile", "role", "bucket", "kms_key", "image_uri", "mode", "memory"),
        *("instances", "max_instances", "subnet", "security_group", "network_isolation"),
    )
    endpoint_name_pattern = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    endpoint_name_hint = "Use at most 63 letters, digits and inner hyphens."

    def validate_package(self, options: ModelOptions, output: Path) -> None:
        if asks_for(VLLM, options):
            reason = "vLLM runs in AWS's image for it, which takes no package."
            hint = "Leave it out, or use `moorage deploy MODEL --target sagemaker --engine vllm`."
            raise invalid_option("--engine vllm", reason, hint)

    def package(
        self, model: PackageContents, scratch: Path, *, bundle_wheels: bool
    ) -> PackageContents:
        """The model stays at the top, with two ways for the image to start Moorage beside it."""
        files, manifest = dict(model.files), model.manifest
        pins = requirements.package_requirements(manifest)
        runtime: Files = {
            f"{_ENTRY}/__init__.py": b"",
            f"{_ENTRY}/serving.py": _HERE / "bootstrap.py",
            "requirements.txt": requirements.as_file(pins),
            **under("site-packages", own_code()),
        }
        if not manifest.has_script:
            files["code/inference.py"] = _HERE / "fallback.py"
        to_bundle = [(requirements.as_file(pins), scratch)]
        if isinstance(written := files.get(_REQUIREMENTS), Path):
            locked = requirements.lock(written, pins, _SUPPLIED, scratch)
            sourced = requirements.with_sources(locked, written)
            to_bundle.append((sourced, written.parent))
            bundled = requirements.from_folder(locked, f"../{RUNTIME}/wheels")
            files[_REQUIREMENTS] = bundled if bundle_wheels else sourced
            repair = f"Locked {_REQUIREMENTS} for Python {PYTHON}, but for torch and NumPy."
            manifest = replace(manifest, repairs=(*manifest.repairs, repair))
        for content, beside in to_bundle if bundle_wheels else ():
            runtime |= requirements.download_wheels(content, beside, scratch)
        return PackageContents(files | under(RUNTIME, runtime), manifest)

    def launch(self, config: "RehearsalConfig") -> "LaunchSpec":
        from moorage.targets.sagemaker.rehearsal import launch_spec

        return launch_spec(config)

    def client(self, region: str | None, profile: str | None) -> "DeploymentClient":
        from moorage.targets.sagemaker.client import SageMakerClient

        return SageMakerClient(region, profile)


TARGET = SageMakerTarget()
