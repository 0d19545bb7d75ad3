"""Bring an endpoint to one version, or leave it as it was."""

import logging
from collections.abc import Callable
from dataclasses import replace

from moorage.catalog.platforms import SAGEMAKER
from moorage.catalog.problems.deploying import DEPLOYMENT_FAILED
from moorage.core.findings import MoorageError
from moorage.targets.deployment import (
    TASK_TAG,
    VERIFIED_TAG,
    DeploymentSpec,
    ModelArtifact,
    diagnose,
    redact,
    redacting_errors,
    rollback_on_failure,
)
from moorage.targets.packing.contents import PackageContents, write_package
from moorage.targets.sagemaker import resources
from moorage.targets.sagemaker.aws import Aws, Json
from moorage.targets.sagemaker.endpoint import SageMakerEndpoint
from moorage.targets.sagemaker.storage import ARCHIVE, S3Storage

log = logging.getLogger(__name__)


class Rollout:
    def __init__(
        self, aws: Aws, spec: DeploymentSpec, bucket: str, artifact: ModelArtifact
    ) -> None:
        self._spec, self._artifact, self._endpoint = (
            spec,
            artifact,
            SageMakerEndpoint(aws, spec.name),
        )
        self._storage = storage = S3Storage(aws, bucket, spec.name, spec.settings.get("kms_key"))
        self._key = storage.prefix(artifact.digest) + ARCHIVE * resources.is_serverless(spec)
        self.version = resources.version_of(
            spec, aws.region, storage.uri(self._key), storage.uri(storage.requests)
        )
        # The last version that answered, with how it scaled.
        self._earlier: str | None = None
        self._earlier_scaling: tuple[int, int] | None = None

    def run(self, smoke_test: Callable[[], None]) -> bool:
        endpoint, found = self._endpoint, self._current()
        if found and found["EndpointConfigName"] == self._earlier == self.version.name:
            endpoint.prune(self._earlier)
            return False
        # Errors are redacted first, since a failed rollback logs the error that led to it.
        with (
            rollback_on_failure(self._roll_back, endpoint.name, SAGEMAKER.name),
            redacting_errors(self._spec.environment),
        ):
            try:
                self._upload()
            except KeyboardInterrupt:
                # No model records them yet, so `delete` cannot find them.
                log.warning("What was sent so far stays at %s", self._storage.uri(self._key))
                raise
            endpoint.create_once("Model", self.version.model)
            endpoint.create_once("EndpointConfig", self.version.config)
            arn = self._switch(found)["EndpointArn"]
            smoke_test()
            settings = self._spec.settings
            if "max_instances" in settings:
                counts = settings.get("instances", 1), settings["max_instances"]
                endpoint.scale(counts, settings.get("mode") == "async")
            marks = {VERIFIED_TAG: self.version.name, TASK_TAG: self._spec.task or ""}
            tags = [{"Key": key, "Value": value} for key, value in marks.items()]
            endpoint.change("AddTags", {"ResourceArn": arn, "Tags": tags})
        try:
            endpoint.prune(self.version.name)
        except MoorageError as error:
            log.warning("The earlier version was not removed: %s", error.finding.message)
        return True

    def _current(self) -> Json | None:
        """Wait until the endpoint is steady, and describe it if it exists and can be updated."""
        endpoint = self._endpoint
        if not (found := endpoint.describe()):
            return None
        tags = endpoint.own_tags(found["EndpointArn"], f"The endpoint {endpoint.name}")
        verified = tags.get(VERIFIED_TAG)
        if not (found := endpoint.wait()) or found["EndpointStatus"] == "Failed":
            endpoint.remove()
            return None
        # A version that came up after Ctrl-C had no smoke test, but may be in use all the same.
        running = found["EndpointConfigName"]
        self._earlier = verified or (running if running != self.version.name else None)
        self._earlier_scaling = endpoint.scaling()
        return found

    def _upload(self) -> None:
        storage, artifact = self._storage, self._artifact
        if not resources.is_serverless(self._spec):
            storage.put(artifact)
        elif self._key not in storage.keys(self._key):
            if artifact.manifest.files:
                files = {name: artifact.folder / name for name in artifact.manifest.files}
                contents = PackageContents(dict(files), replace(artifact.manifest, files={}))
                (scratch := artifact.scratch / "archive").mkdir()
                write_package(contents, artifact.scratch / ARCHIVE, scratch)
            storage.aws.announce(f"Uploading to {storage.uri(self._key)}")
            storage.aws.upload(
                artifact.scratch / ARCHIVE, storage.bucket, self._key, storage.encryption
            )

    def _switch(self, found: Json | None) -> Json:
        endpoint, wanted = self._endpoint, self.version.name
        names = {"EndpointName": endpoint.name, "EndpointConfigName": wanted}
        if not found:
            endpoint.change("CreateEndpoint", names | {"Tags": resources.tags(endpoint.name)})
        elif found["EndpointConfigName"] != wanted:
            # SageMaker refuses many changes to a variant that scales.
            endpoint.scale(None)
            endpoint.change("UpdateEndpoint", names)
        lines: list[str] = []
        now = endpoint.wait(lines, self._spec.environment) or {}
        # After a failed update it is in service too, with the old config.
        if (now.get("EndpointStatus"), now.get("EndpointConfigName")) == ("InService", wanted):
            return now
        reason = redact(now.get("FailureReason", "it was deleted."), self._spec.environment)
        otherwise = DEPLOYMENT_FAILED.finding(name=endpoint.name, reason=reason)
        raise MoorageError(
            diagnose("\n".join([*lines, reason]), f"the log of {endpoint.name}", otherwise)
        )

    def _roll_back(self) -> None:
        endpoint, earlier, bucket = self._endpoint, self._earlier, self._storage.bucket
        if earlier is None:
            log.warning("It failed. Removing what was created")
            endpoint.remove()
        else:
            log.warning("It failed. Keeping %s", earlier)
            if (found := endpoint.wait()) and found["EndpointConfigName"] != earlier:
                endpoint.scale(None)
                endpoint.change(
                    "UpdateEndpoint", {"EndpointName": endpoint.name, "EndpointConfigName": earlier}
                )
                found = endpoint.wait()
            if not found or found["EndpointConfigName"] != earlier:
                raise DEPLOYMENT_FAILED.error(
                    name=endpoint.name, reason=f"going back to {earlier} failed too."
                )
            if self._earlier_scaling != endpoint.scaling():
                endpoint.scale(
                    self._earlier_scaling, "AsyncInferenceConfig" in endpoint.config_of(found)
                )
        in_use = endpoint.model_uri(earlier) if earlier else None
        # A config of the user's own does not say which of the files it needs.
        if in_use or not earlier:
            endpoint.prune(earlier)
            endpoint.clear(bucket, in_use)
