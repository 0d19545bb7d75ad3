"""An endpoint's registered model in Unity Catalog, with a version for each package."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from moorage.catalog.problems.deploying import MODEL_TAKEN
from moorage.targets.databricks import resources
from moorage.targets.databricks.workspace import AbsentError, Json, Workspace
from moorage.targets.deployment import DeploymentSpec, ModelArtifact, is_secret

_REPLACES = "\n\nReplaces: "

log = logging.getLogger(__name__)


class ModelRegistry:
    def __init__(self, workspace: Workspace, endpoint: str) -> None:
        self._call = workspace.registry
        self._host = workspace.host
        self._ownership = resources.ownership(endpoint, workspace.host)

    def exists(self, model: str) -> bool:
        """Refuses a model that is not this endpoint's."""
        found = self._find(model)
        if found and not self._is_ours(found):
            raise MODEL_TAKEN.error(model=model)
        return found is not None

    def register(self, spec: DeploymentSpec, artifact: ModelArtifact) -> str:
        """Return the version that holds the package, which is uploaded only if there is none."""
        model = resources.model_name(spec)
        if not self.exists(model):
            self._call("create_registered_model", **resources.registered_model(spec, self._host))
        wanted = resources.model_version(spec, str(artifact.folder.resolve()), artifact.digest)
        for version in self._versions(model):
            if not (version.description or "").startswith(wanted["description"]):
                continue
            if version.status == "READY":
                log.info("Version %s of %s holds this package already", version.version, model)
                return str(version.version)
            # An upload that was cut off cannot be taken up again.
            self._call("delete_model_version", name=model, version=version.version)
        log.info("Uploading the package to %s", model)
        return str(self._call("create_model_version", **wanted).version)

    def remember(self, entity: Json, digest: str, previous: Json) -> None:
        """Databricks forgets what an update replaced, which a later run may have to restore."""
        variables = previous.get("environment_vars", {}).items()
        kept = {name: value for name, value in variables if not is_secret(name, value)}
        note = _REPLACES + json.dumps(previous | {"environment_vars": kept})
        description = resources.VERSION_MARK + digest + note
        self._call("update_model_version", **_version_of(entity), description=description)

    def replaced_by(self, entity: Json) -> Json | None:
        with suppress(AbsentError, ValueError):
            description = self._call("get_model_version", **_version_of(entity)).description
            previous: Json = json.loads((description or "").partition(_REPLACES)[2])
            return previous
        return None

    def delete(self, served: set[str]) -> Iterator[str]:
        """The search finds the models of earlier and of failed deployments."""
        described = {
            model.name
            for model in self._all("search_registered_models")
            if model.description == self._ownership["description"]
        }
        for model in sorted(served | described):
            if not (found := self._find(model)) or not self._is_ours(found):
                continue
            versions = self._versions(model)
            ours = [v for v in versions if (v.description or "").startswith(resources.VERSION_MARK)]
            for version in ours:
                self._call("delete_model_version", name=model, version=version.version)
                yield f"version {version.version} of {model}"
            if len(ours) == len(versions):
                self._call("delete_registered_model", name=model)
                yield f"registered model {model}"

    def _find(self, model: str) -> Any:
        try:
            return self._call("get_registered_model", name=model)
        except AbsentError:
            return None

    def _is_ours(self, model: Any) -> bool:
        return bool(self._ownership["tags"].items() <= model.tags.items())

    def _versions(self, model: str) -> list[Any]:
        return self._all("search_model_versions", filter_string=f"name='{model}'")

    def _all(self, search: str, **params: Any) -> list[Any]:
        found = list(page := self._call(search, **params))
        while page.token:
            found += (page := self._call(search, **params, page_token=page.token))
        return found


def _version_of(entity: Json) -> Json:
    return {"name": entity["entity_name"], "version": entity["entity_version"]}
