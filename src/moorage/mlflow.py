"""`moorage.mlflow.log_model`: pack a model for Databricks and log it, from a notebook."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from moorage.api.options import PathLike
from moorage.api.pack import pack
from moorage.catalog.platforms import DATABRICKS
from moorage.catalog.problems.loading import MISSING_EXTRA

__all__ = ["log_model"]


def log_model(
    model: PathLike,
    *,
    name: str = "model",
    registered_model_name: str | None = None,
    **options: Any,
) -> Any:
    """Log `model` to the active run, and give MLflow's `ModelInfo`. `options` are `pack`'s."""
    try:
        import mlflow
    except ImportError:
        raise MISSING_EXTRA.error(feature="moorage.mlflow", package="mlflow") from None

    def save_model(path: str, mlflow_model: Any) -> None:
        """MLflow's description names the run, so the package's fields are copied into it."""
        shutil.move(package, path)
        packed = mlflow.models.Model.load(path)
        mlflow_model.flavors, mlflow_model.signature = packed.flavors, packed.signature
        mlflow_model.metadata = packed.metadata
        mlflow_model.save(str(Path(path, "MLmodel")))

    older = mlflow.__version__.startswith("2.")
    naming = {"artifact_path": name} if older else {"artifact_path": None, "name": name}
    with TemporaryDirectory(prefix="moorage-") as scratch:
        # Packed first, so that a refusal leaves nothing in the run.
        output = Path(scratch, "model")
        package = pack(model, target=DATABRICKS.name, output=output, **options).path
        return mlflow.models.Model.log(
            flavor=SimpleNamespace(__name__=__name__, save_model=save_model),
            registered_model_name=registered_model_name,
            **naming,
        )
