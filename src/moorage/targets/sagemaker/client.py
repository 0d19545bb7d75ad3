"""Deploy to SageMaker, and manage its endpoints."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from moorage.artifact.package import Manifest
from moorage.catalog.instances import find_instance
from moorage.catalog.platforms import SAGEMAKER
from moorage.catalog.problems.deploying import BUCKET_ELSEWHERE, QUOTA_TOO_LOW
from moorage.catalog.problems.files import PATH_NOT_FOUND
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.checks.context import CheckContext
from moorage.engines.vllm.spec import SPEC as VLLM
from moorage.targets.base import asks_for
from moorage.targets.deployment import (
    DRY_RUN_DIGEST,
    TASK_TAG,
    DeploymentClient,
    DeploymentSpec,
    ModelArtifact,
    Status,
    is_secret,
    propose_instance,
    redact_variables,
)
from moorage.targets.sagemaker import endpoint as endpoints
from moorage.targets.sagemaker import resources, vllm_image
from moorage.targets.sagemaker.aws import Aws, AwsError, DryAws
from moorage.targets.sagemaker.endpoint import LogTail, SageMakerEndpoint
from moorage.targets.sagemaker.invoke import send
from moorage.targets.sagemaker.rollout import Rollout

_RECENT_SECONDS = 3600
_SERVERLESS_MEGABYTES = 6144


class SageMakerClient(DeploymentClient):
    def __init__(self, region: str | None, profile: str | None) -> None:
        self._aws = Aws(region, profile)
        self._bucket_is_new = False

    def resolve(self, spec: DeploymentSpec, context: CheckContext) -> DeploymentSpec:
        settings = spec.settings
        context.deployment.settings["mode"] = settings.get("mode")
        if serverless := settings.get("mode") == "serverless":
            settings["memory"] = settings.get("memory") or _SERVERLESS_MEGABYTES
            context.deployment.settings["memory_size_in_mb"] = settings["memory"]
        # vLLM's image is never chosen unasked, since it takes other bodies than Moorage does.
        if asks_for(VLLM, context.options):
            return vllm_image.resolve(spec, context)
        # A serverless start has only three minutes, and a VPC often has no route to an index.
        if serverless and not spec.instance:
            note = f"Serverless, with {settings['memory']} MB; billed by use"
            return replace(spec, bundle_wheels=True, notes=(note,))
        offline = bool(settings.keys() & {"subnet", "network_isolation"})
        instance = spec.instance or propose_instance(context)
        return replace(spec, instance=instance, bundle_wheels=offline)

    def plan(self, spec: DeploymentSpec) -> list[str]:
        resources.validate(spec)
        endpoint, bucket = SageMakerEndpoint(self._aws, spec.name), self._bucket(spec)
        if found := endpoint.describe():
            endpoint.own_tags(found["EndpointArn"], f"The endpoint {spec.name}")
        image = resources.image_uri(spec, self._aws.region)
        lines = [f"{'Update' if found else 'Create'} it in {self._aws.region}", f"Image: {image}"]
        if found and spec.instance:
            lines.append("An update runs the old and the new instances at once: both use quota")
        if any(is_secret(*pair) for pair in spec.environment.items()):
            lines.append("Whoever may describe the model can read its variables, secrets too")
        if found and endpoint.scales_by_other_rules():
            lines.append("Its autoscaling has rules that are not Moorage's, and stays as it is")
        elif "max_instances" in spec.settings:
            lines.append(
                f"Scale up to {spec.settings['max_instances']} instances, each at that price"
            )
        checks = {"The bucket's region": self._check_bucket, "The quota": self._check_quota}
        for what, check in checks.items():
            try:
                check(spec)
            except AwsError as error:
                if not error.is_denial:
                    raise
                lines.append(f"{what} was not checked: there is no permission to look")
        new = ", a new bucket" * self._bucket_is_new
        return [*lines, f"Files: s3://{bucket}/moorage/{spec.name}/{new}"]

    def dry_run(self, spec: DeploymentSpec) -> list[dict[str, Any]]:
        resources.validate(spec)
        aws = DryAws(self._aws.region)
        spec = replace(spec, environment=redact_variables(spec.environment))
        artifact = ModelArtifact(
            Path(), Manifest(spec.name, SAGEMAKER.name, ""), DRY_RUN_DIGEST, Path()
        )
        Rollout(aws, spec, self._bucket(spec), artifact).run(lambda: None)
        return aws.calls

    def deploy(
        self, spec: DeploymentSpec, artifact: ModelArtifact, smoke_test: Callable[[], None]
    ) -> bool:
        bucket, region = self._bucket(spec), self._aws.region
        if spec.image_engine:
            spec, artifact = vllm_image.prepare(spec, artifact)
        if self._bucket_is_new:
            # S3 refuses a location constraint of us-east-1.
            located = {"CreateBucketConfiguration": {"LocationConstraint": region}}
            place = {} if region == "us-east-1" else located
            self._aws.call("s3", "CreateBucket", Bucket=bucket, **place)
        return Rollout(self._aws, spec, bucket, artifact).run(smoke_test)

    def status(self, name: str) -> Status:
        endpoint = SageMakerEndpoint(self._aws, name)
        found = endpoint.require()
        configured = endpoint.config_of(found).get("ProductionVariants", [{}])[0]
        running = (found.get("ProductionVariants") or [{}])[0]
        count = running.get("CurrentInstanceCount", configured.get("InitialInstanceCount"))
        known = find_instance(configured.get("InstanceType", ""))
        billed = count if found["EndpointStatus"] != "Failed" else None
        return Status(
            name,
            found["EndpointStatus"],
            found["EndpointStatus"] in ("InService", "Updating", "SystemUpdating", "RollingBack"),
            found["EndpointConfigName"],
            configured.get("InstanceType"),
            count,
            known.price * billed if billed and known and known.price else None,
            endpoint.tags(found["EndpointArn"]).get(TASK_TAG) or None,
            found.get("FailureReason"),
        )

    def logs(self, name: str, follow: bool) -> Iterator[str]:
        """A failed endpoint's log outlives it."""
        tail = LogTail(self._aws, name, time.time() - _RECENT_SECONDS)
        if not (lines := list(tail.new_lines())):
            SageMakerEndpoint(self._aws, name).require()
        yield from lines
        while follow:
            time.sleep(endpoints.POLL_SECONDS / 5)
            yield from tail.new_lines()

    def invoke(self, name: str, body: bytes, content_type: str, stream: bool) -> Iterator[bytes]:
        return send(SageMakerEndpoint(self._aws, name), body, content_type, stream)

    def delete(self, name: str) -> list[str]:
        endpoint = SageMakerEndpoint(self._aws, name)
        return [*endpoint.remove(), *endpoint.prune()]

    def _bucket(self, spec: DeploymentSpec) -> str:
        """The default is the one that the SageMaker SDK uses."""
        if named := spec.settings.get("bucket"):
            return str(named).removeprefix("s3://").rstrip("/")
        return f"sagemaker-{self._aws.region}-{_account(spec)}"

    def _check_bucket(self, spec: DeploymentSpec) -> None:
        bucket, is_default = self._bucket(spec), "bucket" not in spec.settings
        # Anyone may have taken a name that can be guessed.
        owner = {"ExpectedBucketOwner": _account(spec)} if is_default else {}
        try:
            found = self._aws.find("s3", "GetBucketLocation", Bucket=bucket, **owner)
        except AwsError as error:
            if is_default and error.is_denial:
                reason = f"{bucket} is not known to be this account's."
                raise INVALID_OPTION.error(
                    option="--bucket", reason=reason, hint="Name one."
                ) from error
            raise
        self._bucket_is_new = found is None
        if found is None and not is_default:
            raise PATH_NOT_FOUND.error(
                what=f"The bucket {bucket}", hint="Create it, or leave --bucket out."
            )
        # S3 has older spellings for two regions.
        place = (found["LocationConstraint"] or "us-east-1") if found else None
        region = "eu-west-1" if place == "EU" else place
        if region and region != self._aws.region:
            raise BUCKET_ELSEWHERE.error(bucket=bucket, found=region, region=self._aws.region)

    def _check_quota(self, spec: DeploymentSpec) -> None:
        if not spec.instance:
            return
        wanted = f"{spec.instance.name} for endpoint usage"
        needed = spec.settings.get("instances", 1)
        quotas = self._aws.items(
            "service-quotas", "ListServiceQuotas", "Quotas", ServiceCode="sagemaker", MaxResults=100
        )
        quota = next((quota for quota in quotas if quota["QuotaName"] == wanted), None)
        if quota and quota["Value"] < needed:
            facts = {"instance": spec.instance.name, "region": self._aws.region}
            raise QUOTA_TOO_LOW.error(allowed=quota["Value"], needed=needed, **facts)


def _account(spec: DeploymentSpec) -> str:
    return str(spec.settings["role"].split(":")[4])
