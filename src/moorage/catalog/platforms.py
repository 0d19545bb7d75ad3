"""The platforms that the rules know. A target from a plug-in is none of them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Platform:
    # As `--target` and `Instance.platform` spell it.
    name: str
    title: str
    max_variables: int
    # The rest complete a finding's sentences.
    instance_noun: str
    smallest_gpu: str
    bfloat16_gpus: str


SAGEMAKER = Platform(
    "sagemaker",
    "SageMaker",
    max_variables=100,
    instance_noun="a SageMaker instance type",
    smallest_gpu="ml.g5.xlarge",
    bfloat16_gpus="an ml.g5, ml.g6 or ml.g6e instance",
)
DATABRICKS = Platform(
    "databricks",
    "Databricks",
    max_variables=30,
    instance_noun="a Databricks workload type",
    smallest_gpu="GPU_SMALL",
    bfloat16_gpus="GPU_MEDIUM or larger",
)
PLATFORMS = {platform.name: platform for platform in (SAGEMAKER, DATABRICKS)}
