"""The parameters of the calls that create things, for a deployment and a dry run alike."""

import hashlib
import json
import re

from moorage.catalog.platforms import DATABRICKS
from moorage.catalog.problems.deploying import LITERAL_SECRET
from moorage.catalog.problems.loading import invalid_option
from moorage.targets.databricks.workspace import Json
from moorage.targets.deployment import OWNER_TAG, TASK_TAG, VERIFIED_TAG, DeploymentSpec, is_secret

ENTITY_PREFIX = "moorage-"
# A search gives descriptions and no tags, so a version is known by how its description begins.
VERSION_MARK = "Moorage package sha256:"

_MODEL_NAME = re.compile(r"[\w-]+\.[\w-]+\.[\w-]+")
_SECRET_REFERENCE = re.compile(r"\{\{secrets/[^/{}\s]+/[^/{}\s]+\}\}")
_SIZES = ("Small", "Medium", "Large")


def require_valid(spec: DeploymentSpec) -> None:
    model = spec.settings.get("uc_model")
    if not _MODEL_NAME.fullmatch(str(model)):
        reason = f"'{model}' is not three names joined by dots." if model else "it is needed."
        hint = "Say where in Unity Catalog to register the model: CATALOG.SCHEMA.MODEL."
        raise invalid_option("--uc-model", reason, hint)
    if (count := len(spec.environment)) > DATABRICKS.max_variables:
        reason = f"Databricks takes {DATABRICKS.max_variables} variables, not {count}."
        raise invalid_option("--env", reason, "Leave some out.")
    for name, value in spec.environment.items():
        if is_secret(name, value):
            raise LITERAL_SECRET.error(name=name)
        if value.startswith("{{secrets/") and not _SECRET_REFERENCE.fullmatch(value):
            reason, hint = f"{name} names no secret.", "Write {{secrets/SCOPE/KEY}}."
            raise invalid_option("--env", reason, hint)


def model_name(spec: DeploymentSpec) -> str:
    """Unity Catalog keeps names in lower case."""
    return str(spec.settings["uc_model"]).lower()


def workload_size(spec: DeploymentSpec) -> str:
    """A workspace may have sizes of its own."""
    given = str(spec.settings.get("workload_size", _SIZES[0]))
    return given.title() if given.title() in _SIZES else given


def ownership(endpoint: str, host: str) -> Json:
    """Workspaces share a catalog, and each may have an endpoint of this name."""
    return {
        "tags": {OWNER_TAG: endpoint, "moorage-workspace": host.removeprefix("https://")},
        "description": f"Created by Moorage for the endpoint {endpoint}.",
    }


def registered_model(spec: DeploymentSpec, host: str) -> Json:
    return {"name": model_name(spec), **ownership(spec.name, host)}


def model_version(spec: DeploymentSpec, source: str, digest: str) -> Json:
    return {"name": model_name(spec), "source": source, "description": VERSION_MARK + digest}


def served_entity(spec: DeploymentSpec, version: str, digest: str) -> Json:
    """Its name changes with the package and with every setting."""
    assert spec.instance
    entity = {
        "entity_name": model_name(spec),
        "entity_version": version,
        "workload_type": spec.instance.name,
        "workload_size": workload_size(spec),
        "scale_to_zero_enabled": bool(spec.settings.get("scale_to_zero")),
        "environment_vars": spec.environment,
    }
    settings = hashlib.sha256(json.dumps(entity, sort_keys=True).encode()).hexdigest()
    return {"name": f"{ENTITY_PREFIX}{digest[:12]}-{settings[:8]}", **entity}


def configuration(entity: Json) -> Json:
    route = {"served_model_name": entity["name"], "traffic_percentage": 100}
    return {"served_entities": [entity], "traffic_config": {"routes": [route]}}


def endpoint(spec: DeploymentSpec, entity: Json) -> Json:
    return {
        "name": spec.name,
        "config": {"name": spec.name, **configuration(entity)},
        "tags": [{"key": OWNER_TAG, "value": spec.name}],
    }


def verification(spec: DeploymentSpec, entity: Json) -> Json:
    tags = {VERIFIED_TAG: entity["name"], TASK_TAG: spec.task}
    return {"add_tags": [{"key": key, "value": value} for key, value in tags.items() if value]}
