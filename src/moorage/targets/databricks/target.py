"""The declaration of the Databricks target."""

from pathlib import Path
from typing import TYPE_CHECKING

from moorage.catalog.platforms import DATABRICKS
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.core.options import ModelOptions
from moorage.engines.vllm.spec import SPEC as VLLM
from moorage.targets.base import Target, asks_for
from moorage.targets.packing.contents import PackageContents, is_archive

if TYPE_CHECKING:
    from moorage.targets.deployment import DeploymentClient
    from moorage.targets.rehearsal.launch import LaunchSpec, RehearsalConfig

# Databricks publishes this limit on a request, and none on start-up.
REQUEST_SECONDS = 597


class DatabricksTarget(Target):
    name = DATABRICKS.name
    request_timeout = REQUEST_SECONDS
    default_instance = "CPU"
    deploy_options = ("profile", "uc_model", "workload_size", "scale_to_zero")

    def validate_package(self, options: ModelOptions, output: Path) -> None:
        if is_archive(output):
            reason, hint = "an MLflow model is a folder.", "Leave out the .tar.gz."
            raise INVALID_OPTION.error(option="--output", reason=reason, hint=hint)
        if asks_for(VLLM, options):
            reason = "vLLM is deployed in AWS's image for it, and only to SageMaker."
            raise INVALID_OPTION.error(option="--engine vllm", reason=reason, hint="Leave it out.")

    def package(
        self, model: PackageContents, scratch: Path, *, bundle_wheels: bool
    ) -> PackageContents:
        from moorage.targets.databricks.package import build_package

        return build_package(model, scratch, bundle_wheels=bundle_wheels)

    def launch(self, config: "RehearsalConfig") -> "LaunchSpec":
        from moorage.targets.databricks.rehearsal import launch_spec

        return launch_spec(config)

    def client(self, region: str | None, profile: str | None) -> "DeploymentClient":
        from moorage.targets.databricks.client import DatabricksClient

        return DatabricksClient(profile)


TARGET = DatabricksTarget()
