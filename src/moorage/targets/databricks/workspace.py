"""The clients of one workspace, and their errors as Moorage's."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

from moorage.catalog.problems.deploying import CLOUD_REFUSED, GRANT_MISSING, WORKSPACE_LOGIN
from moorage.catalog.problems.loading import MISSING_EXTRA
from moorage.core.findings import MoorageError
from moorage.core.wording import cause

Json = dict[str, Any]

_ABSENT = ("NOT_FOUND", "DOES_NOT_EXIST")
# Otherwise MLflow uploads with the SDK of the workspace's cloud, which may not be installed.
_UPLOAD_BY_SDK = "MLFLOW_USE_DATABRICKS_SDK_MODEL_ARTIFACTS_REPO_FOR_UC"
_STORE_LOGGER = "mlflow.store._unity_catalog.registry.rest_store"


class AbsentError(MoorageError):
    """What a call names does not exist."""


class Workspace:
    def __init__(self, profile: str | None) -> None:
        self._profile = profile

    @property
    def host(self) -> str:
        return str(self._client.config.host)

    def credentials(self) -> dict[str, str]:
        """The headers for one request. They are not cached, since a token may be renewed."""
        config = self._client.config
        with _signing_in():
            return {**config.authenticate(), **self._routing()}

    def rest(self, method: str, path: str, body: Json | None = None) -> Json:
        """Call the REST API, since the SDK's classes drop a workload type that they do not list."""
        headers = {"Accept": "application/json", **self._routing()}
        with _translating_errors(f"{method} {path}"):
            answer: Json = self._client.api_client.do(method, path, body=body, headers=headers)
        return answer

    def registry(self, operation: str, **params: Any) -> Any:
        """Call a method of MLflow's client."""
        settings = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            _UPLOAD_BY_SDK: os.environ.get(_UPLOAD_BY_SDK, "true"),
            # With OAuth, MLflow's uploader forgets the profile in the URI.
            **({"DATABRICKS_CONFIG_PROFILE": self._profile} if self._profile else {}),
        }
        with _variables(settings), _translating_errors(operation):
            return getattr(self._mlflow, operation)(**params)

    def _routing(self) -> dict[str, str]:
        """One host may stand for several workspaces."""
        found = getattr(self._client.config, "workspace_id", None)
        return {"X-Databricks-Workspace-Id": str(found)} if found else {}

    @cached_property
    def _client(self) -> Any:
        sdk = _imported("databricks.sdk", "databricks-sdk")
        with _signing_in():
            return sdk.WorkspaceClient(profile=self._profile)

    @cached_property
    def _mlflow(self) -> Any:
        profile = f"://{self._profile}" if self._profile else ""
        mlflow = _imported("mlflow", "mlflow-skinny")
        # MLflow reads a signature with it, and the skinny one does not bring it.
        _imported("pandas", "pandas")
        # A package comes from no run, which MLflow warns of.
        logging.getLogger(_STORE_LOGGER).addFilter(lambda r: "No run link" not in r.getMessage())
        # Without a tracking URI it would make a store in the working directory.
        return mlflow.MlflowClient(
            tracking_uri=f"databricks{profile}", registry_uri=f"databricks-uc{profile}"
        )


def _imported(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise MISSING_EXTRA.error(feature="--target databricks", package=package) from None


@contextmanager
def _signing_in() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise WORKSPACE_LOGIN.error(cause=cause(error)) from error


@contextmanager
def _translating_errors(call: str) -> Iterator[None]:
    """The two clients share no class of error, but they do share the workspace's codes."""
    try:
        yield
    except MoorageError:
        raise
    except Exception as error:
        code, kind = str(getattr(error, "error_code", "")), type(error).__name__
        if code == "UNAUTHENTICATED" or kind == "Unauthenticated":
            raise WORKSPACE_LOGIN.error(cause=cause(error)) from error
        if code == "PERMISSION_DENIED" or kind == "PermissionDenied":
            raise GRANT_MISSING.error(call=call, cause=cause(error)) from error
        finding = CLOUD_REFUSED.finding(
            call=call, cause=cause(error), hint=CLOUD_REFUSED.general_fix
        )
        absent = code.endswith(_ABSENT) or kind == "NotFound"
        raise (AbsentError if absent else MoorageError)(finding) from error


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
