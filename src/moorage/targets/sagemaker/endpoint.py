"""One SageMaker endpoint: its requests and log, and the models and configs made for it."""

import logging
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress

from moorage.catalog.problems.deploying import (
    CLOUD_REFUSED,
    NO_SUCH_ENDPOINT,
    NOT_OURS,
    REQUEST_FAILED,
)
from moorage.core.findings import MoorageError, StatusError
from moorage.core.wording import shorten
from moorage.targets.deployment import OWNER_TAG, diagnose, redact
from moorage.targets.sagemaker import resources
from moorage.targets.sagemaker.aws import (
    Aws,
    AwsAccessDeniedError,
    AwsError,
    AwsNotFoundError,
    Json,
    translating_errors,
)
from moorage.targets.sagemaker.storage import S3Storage, split_uri

POLL_SECONDS = 10.0
_SETTLED = ("InService", "Failed", "OutOfService", "UpdateRollbackFailed")
# CloudWatch may take this long to show a line.
_LATE_MILLISECONDS = 60_000
_POLLS_AFTER_DELETING = 6
_KINDS = {"EndpointConfig": "endpoint config", "Model": "model"}
_RUNTIME = "sagemaker-runtime"
# The longest that SageMaker lets an asynchronous request run.
_ASYNC_SECONDS = 3600
# These errors come before the model sees the request, so it is safe to retry.
_NOT_YET, _RETRIES = ("ModelNotReadyException", "ThrottlingException"), 18

log = logging.getLogger(__name__)


class LogTail:
    """Gives each line of an endpoint's log once."""

    def __init__(self, aws: Aws, name: str, since: float) -> None:
        self._aws, self._group = aws, f"/aws/sagemaker/Endpoints/{name}"
        self._start = int(since * 1000)
        self._seen: dict[str, int] = {}

    def new_lines(self) -> Iterator[str]:
        asked = {"logGroupName": self._group, "startTime": self._start}
        with suppress(AwsNotFoundError):
            for event in self._aws.items("logs", "FilterLogEvents", "events", **asked):
                if event["eventId"] not in self._seen:
                    self._seen[event["eventId"]] = event["timestamp"]
                    yield event["message"].rstrip()
        self._start = max(self._start, max(self._seen.values(), default=0) - _LATE_MILLISECONDS)
        self._seen = {key: at for key, at in self._seen.items() if at >= self._start}


class SageMakerEndpoint:
    def __init__(self, aws: Aws, name: str) -> None:
        self.aws, self.name = aws, name

    def describe(self) -> Json | None:
        return self.aws.find("sagemaker", "DescribeEndpoint", EndpointName=self.name)

    def require(self) -> Json:
        if found := self.describe():
            return found
        raise NO_SUCH_ENDPOINT.error(name=self.name, place=self.aws.region)

    def config_of(self, found: Json) -> Json:
        name = found["EndpointConfigName"]
        return self.aws.find("sagemaker", "DescribeEndpointConfig", EndpointConfigName=name) or {}

    def tags(self, arn: str) -> dict[str, str]:
        listed = self.aws.items("sagemaker", "ListTags", "Tags", ResourceArn=arn)
        return {tag["Key"]: tag["Value"] for tag in listed}

    def own_tags(self, arn: str, what: str) -> dict[str, str]:
        if (tags := self.tags(arn)).get(OWNER_TAG) != self.name:
            raise NOT_OURS.error(what=what)
        return tags

    def wait(
        self, log_lines: list[str] | None = None, secrets: Mapping[str, str] | None = None
    ) -> Json | None:
        """Wait until it is steady or gone. With `log_lines`, its log is shown and kept there."""
        started, state = time.time(), None
        tail = None if log_lines is None else LogTail(self.aws, self.name, started - 5)
        while True:
            found = self.describe()
            try:
                lines = [redact(line, secrets or {}) for line in (tail.new_lines() if tail else ())]
            except AwsError as error:
                log.warning("The log cannot be shown: %s", error.finding.message)
                tail, lines = None, []
            for line in lines:
                log.info("  | %s", line)
            if log_lines is not None:
                log_lines += lines
            if not found or found["EndpointStatus"] in _SETTLED:
                return found
            if state != (state := (found["EndpointStatus"], int(time.time() - started) // 60)):
                log.info("%s is %s (%d min)", self.name, *state)
            time.sleep(POLL_SECONDS)

    def create_once(self, kind: str, params: Json) -> None:
        """Its name is a hash of its content, so one that exists is the same."""
        named = {f"{kind}Name": params[f"{kind}Name"]}
        if found := self.aws.find("sagemaker", f"Describe{kind}", **named):
            self.own_tags(found[f"{kind}Arn"], f"The {_KINDS[kind]} {params[f'{kind}Name']}")
        else:
            self.change(f"Create{kind}", params)

    def change(self, operation: str, params: Json) -> None:
        try:
            self.aws.call("sagemaker", operation, **params)
        except AwsError as error:
            # The first try may have got through, with only its answer lost.
            repeated = error.response.get("ResponseMetadata", {}).get("RetryAttempts")
            if not (repeated and re.search("already exist|in-progress", error.aws_message)):
                raise

    def scaling(self) -> tuple[int, int] | None:
        """The minimum and maximum counts, or None if it does not scale or access is denied."""
        own = resources.scaling_target(self.name)["ResourceId"]
        listed = self._scaling_list("ScalableTargets", ResourceIds=[own])
        return next(((each["MinCapacity"], each["MaxCapacity"]) for each in listed), None)

    def scales_by_other_rules(self) -> bool:
        """Deregistering would delete a user's own policies and schedules with Moorage's."""
        target = resources.scaling_target(self.name)
        policies = self._scaling_list("ScalingPolicies", **target)
        others = [policy for policy in policies if policy["PolicyName"] != resources.POLICY]
        return bool(others or self._scaling_list("ScheduledActions", **target))

    def _scaling_list(self, kind: str, **params: object) -> list[Json]:
        asked = {"ServiceNamespace": "sagemaker"} | params
        try:
            return [*self.aws.items("application-autoscaling", f"Describe{kind}", kind, **asked)]
        except AwsAccessDeniedError:
            return []

    def scale(self, counts: tuple[int, int] | None, is_async: bool = False) -> None:
        target, service = resources.scaling_target(self.name), "application-autoscaling"
        if self.scales_by_other_rules():
            return
        if counts:
            capacity = {"MinCapacity": counts[0], "MaxCapacity": counts[1]}
            self.aws.call(service, "RegisterScalableTarget", **target, **capacity)
            self.aws.call(
                service, "PutScalingPolicy", **resources.scaling_policy(self.name, is_async)
            )
        elif self.scaling():
            self.aws.call(service, "DeregisterScalableTarget", **target)

    def remove(self) -> list[str]:
        if not (found := self.describe()):
            return []
        self.own_tags(found["EndpointArn"], f"The endpoint {self.name}")
        if self.wait():
            try:
                self.scale(None)
            except AwsError as error:  # Carry on, since the instances are what is billed.
                log.warning("Its autoscaling was not removed: %s", error.finding.message)
            self.aws.find("sagemaker", "DeleteEndpoint", EndpointName=self.name)
            self._require_gone()
        return [f"the endpoint {self.name}"]

    def _require_gone(self) -> None:
        """DeleteEndpoint is asynchronous, so its result may be slow to show, and it may fail."""
        reason = ""
        for _ in range(_POLLS_AFTER_DELETING):
            if not (found := self.wait()):
                return
            reason = found.get("FailureReason", "")
            time.sleep(POLL_SECONDS)
        raise CLOUD_REFUSED.error(
            call="sagemaker:DeleteEndpoint",
            cause=f"{self.name} is still there. {reason}".strip(),
            hint="See that its execution role still exists, and run the command again.",
        )

    def prune(self, kept: str | None = None) -> list[str]:
        """Remove every version but `kept`. Files go first, since only their model names them."""
        removed = []
        in_use = self.model_uri(kept) if kept else None
        for kind, noun in _KINDS.items():
            listed = self.aws.items(
                "sagemaker", f"List{kind}s", f"{kind}s", NameContains=resources.stem(self.name)
            )
            for entry in list(listed):
                name = entry[f"{kind}Name"]
                if name == kept or self.tags(entry[f"{kind}Arn"]).get(OWNER_TAG) != self.name:
                    continue
                if kind == "Model" and (uri := self.model_uri(name)):
                    removed += self.clear(split_uri(uri)[0], in_use)
                self.aws.find("sagemaker", f"Delete{kind}", **{f"{kind}Name": name})
                removed.append(f"the {noun} {name}")
        return removed

    def clear(self, bucket: str, in_use: str | None) -> list[str]:
        """Remove this endpoint's files from a bucket, but for the package that is in use."""
        storage, (its_bucket, key) = S3Storage(self.aws, bucket, self.name), split_uri(in_use or "")
        count = storage.remove(storage.packages, key if its_bucket == bucket else None)
        # Answers to a user's own asynchronous requests are theirs, and stay.
        count += 0 if in_use else storage.remove(storage.inputs)
        return [f"{count} files under s3://{bucket}/moorage/{self.name}/"] if count else []

    def model_uri(self, model: str) -> str | None:
        found = self.aws.find("sagemaker", "DescribeModel", ModelName=model) or {}
        container = found.get("PrimaryContainer", {})
        source = container.get("ModelDataSource", {}).get("S3DataSource", {})
        uri: str | None = source.get("S3Uri") or container.get("ModelDataUrl")
        return uri


def send(
    endpoint: SageMakerEndpoint, body: bytes, content_type: str, stream: bool
) -> Iterator[bytes]:
    """Send one request: whole, streamed, or through S3."""
    config, aws = endpoint.config_of(endpoint.require()), endpoint.aws
    asked = {"EndpointName": endpoint.name, "ContentType": content_type}
    serverless = any("ServerlessConfig" in each for each in config.get("ProductionVariants", ()))
    try:
        with translating_errors("Reading the answer"):
            if "AsyncInferenceConfig" in config:
                yield _through_s3(
                    endpoint, config["AsyncInferenceConfig"]["OutputConfig"], asked, body
                )
            elif stream and not serverless:
                events = _invoke(aws, "InvokeEndpointWithResponseStream", **asked, Body=body)
                yield from (event["PayloadPart"]["Bytes"] for event in events["Body"])
            else:
                yield _invoke(aws, "InvokeEndpoint", **asked, Body=body)["Body"].read()
    except AwsError as error:
        if error.code != "ModelError":
            raise
        status = error.response.get("OriginalStatusCode") or 500
        raise _failed(status, error.response.get("OriginalMessage") or error.aws_message) from error


def _invoke(aws: Aws, operation: str, **params: object) -> Json:
    for _ in range(_RETRIES):
        try:
            return aws.call(_RUNTIME, operation, **params)
        except AwsError as error:
            if error.code not in _NOT_YET:
                raise
        time.sleep(POLL_SECONDS)
    return aws.call(_RUNTIME, operation, **params)


def _failed(status: int, answer: str) -> MoorageError:
    finding = REQUEST_FAILED.finding(status=status, answer=shorten(answer, 2000))
    # Moorage's own errors already name their cause.
    return StatusError(
        finding if '"problem"' in answer else diagnose(answer, "the answer", finding), status
    )


def _through_s3(endpoint: SageMakerEndpoint, output: Json, asked: Json, body: bytes) -> bytes:
    aws, bucket = endpoint.aws, split_uri(output["S3OutputPath"])[0]
    storage = S3Storage(aws, bucket, endpoint.name, output.get("KmsKeyId"))
    key = f"{storage.inputs}{uuid.uuid4().hex}"
    aws.call("s3", "PutObject", Bucket=bucket, Key=key, Body=body, **storage.encryption)
    queued = {"InputLocation": storage.uri(key), "InvocationTimeoutSeconds": _ASYNC_SECONDS}
    places = _invoke(aws, "InvokeEndpointAsync", **asked, **queued)
    deadline = time.monotonic() + _ASYNC_SECONDS
    while time.monotonic() < deadline:
        for kind in places.keys() & {"OutputLocation", "FailureLocation"}:
            its_bucket, its_key = split_uri(places[kind])
            if found := aws.find("s3", "GetObject", Bucket=its_bucket, Key=its_key):
                content: bytes = found["Body"].read()
                aws.call("s3", "DeleteObject", Bucket=bucket, Key=key)
                aws.call("s3", "DeleteObject", Bucket=its_bucket, Key=its_key)
                if kind == "OutputLocation":
                    return content
                text = content.decode(errors="replace")
                raise _failed(400 if "BadRequestException" in text else 500, text)
        time.sleep(POLL_SECONDS / 5)
    raise _failed(
        504, f"nothing, within an hour. It may still appear at {places['OutputLocation']}"
    )
