"""Send one request to a SageMaker endpoint: whole, streamed, or through S3."""

import time
import uuid
from collections.abc import Iterator

from moorage.catalog.problems.deploying import REQUEST_FAILED
from moorage.core.findings import MoorageError, StatusError
from moorage.core.wording import shorten
from moorage.targets.deployment import diagnose
from moorage.targets.sagemaker import endpoint as endpoints
from moorage.targets.sagemaker.aws import Aws, AwsError, Json, translating_errors
from moorage.targets.sagemaker.storage import S3Storage, split_uri

_RUNTIME = "sagemaker-runtime"
# The longest that SageMaker lets an asynchronous request run.
_ASYNC_SECONDS = 3600
# These errors come before the model sees the request, so it is safe to retry.
_NOT_YET, _RETRIES = ("ModelNotReadyException", "ThrottlingException"), 18


def send(
    endpoint: endpoints.SageMakerEndpoint, body: bytes, content_type: str, stream: bool
) -> Iterator[bytes]:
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
        time.sleep(endpoints.POLL_SECONDS)
    return aws.call(_RUNTIME, operation, **params)


def _failed(status: int, answer: str) -> MoorageError:
    finding = REQUEST_FAILED.finding(status=status, answer=shorten(answer, 2000))
    # Moorage's own errors already name their cause.
    return StatusError(
        finding if '"problem"' in answer else diagnose(answer, "the answer", finding), status
    )


def _through_s3(
    endpoint: endpoints.SageMakerEndpoint, output: Json, asked: Json, body: bytes
) -> bytes:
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
        time.sleep(endpoints.POLL_SECONDS / 5)
    raise _failed(
        504, f"nothing, within an hour. It may still appear at {places['OutputLocation']}"
    )
