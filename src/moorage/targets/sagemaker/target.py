"""The declaration of the SageMaker target."""

from pathlib import Path
from typing import TYPE_CHECKING

from moorage.artifact.package import RUNTIME
from moorage.catalog import limits
from moorage.catalog.platforms import SAGEMAKER
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.core.options import ModelOptions
from moorage.engines.vllm.spec import SPEC as VLLM
from moorage.targets.base import Target, asks_for
from moorage.targets.packing.contents import PackageContents

if TYPE_CHECKING:
    from moorage.targets.deployment import DeploymentClient
    from moorage.targets.rehearsal.launch import LaunchSpec, RehearsalConfig

# The stock image that packages are made for, by its transformers version.
CONTAINER = "5.5.3"
# With this, the image's entry point starts Moorage instead of its own server.
ENVIRONMENT = {"PYTHONPATH": f"/opt/ml/model/{RUNTIME}/entry"}


class SageMakerTarget(Target):
    name = SAGEMAKER.name
    environment = ENVIRONMENT
    startup_timeout = 480
    request_timeout = limits.REQUEST_SECONDS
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
            raise INVALID_OPTION.error(option="--engine vllm", reason=reason, hint=hint)

    def package(
        self, model: PackageContents, scratch: Path, *, bundle_wheels: bool
    ) -> PackageContents:
        from moorage.targets.sagemaker.package import build_package

        return build_package(model, scratch, bundle_wheels=bundle_wheels)

    def launch(self, config: "RehearsalConfig") -> "LaunchSpec":
        from moorage.targets.sagemaker.rehearsal import launch_spec

        return launch_spec(config)

    def client(self, region: str | None, profile: str | None) -> "DeploymentClient":
        from moorage.targets.sagemaker.client import SageMakerClient

        return SageMakerClient(region, profile)


TARGET = SageMakerTarget()
