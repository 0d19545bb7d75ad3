"""The Databricks target, whose package is an MLflow model that is written without MLflow."""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from moorage.artifact.package import Manifest
from moorage.catalog.platforms import DATABRICKS
from moorage.catalog.problems.loading import invalid_option
from moorage.catalog.problems.packages import SCRIPT_NOT_PORTABLE
from moorage.catalog.tasks import Task, find_task
from moorage.core.options import ModelOptions
from moorage.engines.vllm.spec import SPEC as VLLM
from moorage.targets.base import Target, asks_for
from moorage.targets.packing.contents import PackageContents, is_archive, own_code, under
from moorage.targets.packing.requirements import (
    PYTHON,
    as_file,
    download_wheels,
    lock,
    package_requirements,
    torchvision_for,
)

if TYPE_CHECKING:
    from moorage.targets.deployment import DeploymentClient
    from moorage.targets.rehearsal.launch import LaunchSpec, RehearsalConfig

OLDEST_MLFLOW = "2.20.1"

# MLflow 2.20 cannot check strings under pandas 3.
_FOR_MLFLOW = (f"mlflow>={OLDEST_MLFLOW},<4", "pandas==2.3.3")
# Each MLflow has bounds of its own for these, which no one version meets.
_LEFT_TO_MLFLOW = ("opentelemetry-api", "packaging", "protobuf")


class DatabricksTarget(Target):
    name = DATABRICKS.name
    # Databricks publishes no limit on start-up.
    request_timeout: int = 597
    default_instance = "CPU"
    deploy_options = ("profile", "uc_model", "workload_size", "scale_to_zero")

    def validate_package(self, options: ModelOptions, output: Path) -> None:
        if is_archive(output):
            reason, hint = "an MLflow model is a folder.", "Leave out the .tar.gz."
            raise invalid_option("--output", reason, hint)
        if asks_for(VLLM, options):
            reason = "vLLM is deployed in AWS's image for it, and only to SageMaker."
            raise invalid_option("--engine vllm", reason)

    def package(
        self, model: PackageContents, scratch: Path, *, bundle_wheels: bool
    ) -> PackageContents:
        import yaml

        if model.manifest.has_script or not model.manifest.task:
            raise SCRIPT_NOT_PORTABLE.error()
        files = under("data", model.files) | under("code", own_code())
        lines = package_requirements(model.manifest, with_torch=True) + torchvision_for(model.files)
        pinned = (line for line in lines if line.partition("==")[0] not in _LEFT_TO_MLFLOW)
        # What is compiled where the image is built may not run where it is served.
        requirements = ["--only-binary=:all:", *_FOR_MLFLOW, *pinned]
        if bundle_wheels:
            # The lock adds all that MLflow needs.
            (listed := scratch / "wheels.txt").write_bytes(as_file(requirements))
            wheels = download_wheels(lock(listed, (), (), scratch), scratch, scratch)
            files, requirements = files | wheels, list(wheels)
        conda = [f"python={PYTHON}", "pip", {"pip": requirements}]
        descriptions = {
            "MLmodel": _description(find_task(model.manifest.task)),
            "conda.yaml": {
                "name": "mlflow-env",
                "channels": ["conda-forge"],
                "dependencies": conda,
            },
            "python_env.yaml": {
                "python": PYTHON,
                "build_dependencies": ["pip"],
                "dependencies": ["-r requirements.txt"],
            },
        }
        files |= {name: yaml.safe_dump(content).encode() for name, content in descriptions.items()}
        files["requirements.txt"] = as_file(requirements)
        return PackageContents(files, _moved_into_data(model.manifest))

    def launch(self, config: "RehearsalConfig") -> "LaunchSpec":
        from moorage.targets.databricks.rehearsal import launch_spec

        return launch_spec(config)

    def client(self, region: str | None, profile: str | None) -> "DeploymentClient":
        from moorage.targets.databricks.client import DatabricksClient

        return DatabricksClient(profile)


def _description(task: Task) -> dict[str, Any]:
    # It imports the server's schemas, which no other command should wait for.
    from moorage.targets.databricks.signature import signature

    flavor = {
        "loader_module": "moorage.targets.databricks.pyfunc",
        "code": "code",
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "python_version": PYTHON,
        "streamable": True,
    }
    return {
        "flavors": {"python_function": flavor},
        "mlflow_version": OLDEST_MLFLOW,
        "signature": signature(task),
        **({"metadata": {"task": "llm/v1/chat"}} if task.generates else {}),
    }


def _moved_into_data(manifest: Manifest) -> Manifest:
    return replace(
        manifest,
        model=str(PurePosixPath("data", manifest.model)),
        adapters={name: f"data/{path}" for name, path in manifest.adapters.items()},
        draft=manifest.draft and f"data/{manifest.draft}",
        mmproj=manifest.mmproj and f"data/{manifest.mmproj}",
    )


TARGET = DatabricksTarget()
