"""Read scripts, notebooks and MLflow folders without running them."""

from moorage.checks.programs.deployment import deployment_of
from moorage.checks.programs.mlflow import read_mlflow, requirements_in
from moorage.checks.programs.reading import read_program

__all__ = ["deployment_of", "read_mlflow", "read_program", "requirements_in"]
