"""An endpoint's files in S3: each package under its own hash, and asynchronous requests."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from moorage.artifact.package import MANIFEST, parse_manifest
from moorage.catalog.problems.deploying import CLOUD_REFUSED
from moorage.core.wording import size
from moorage.targets.deployment import ModelArtifact
from moorage.targets.sagemaker.aws import Aws, AwsNotFoundError, Json

ARCHIVE = "model.tar.gz"
_UPLOAD_THREADS = 8


@dataclass(frozen=True, slots=True)
class S3Storage:
    aws: Aws
    bucket: str
    name: str
    kms_key: str | None = None

    @property
    def packages(self) -> str:
        return f"moorage/{self.name}/packages/"

    @property
    def requests(self) -> str:
        return f"moorage/{self.name}/async/"

    @property
    def inputs(self) -> str:
        return f"{self.requests}input/"

    @property
    def encryption(self) -> Json:
        return (
            {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": self.kms_key} if self.kms_key else {}
        )

    def prefix(self, digest: str) -> str:
        """Each KMS key gets its own prefix, so that a new key encrypts the files again."""
        keyed = f"-{hashlib.sha256(self.kms_key.encode()).hexdigest()[:8]}" if self.kms_key else ""
        return f"{self.packages}{digest}{keyed}/"

    def uri(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    def keys(self, prefix: str) -> set[str]:
        listed = self.aws.items(
            "s3", "ListObjectsV2", "Contents", Bucket=self.bucket, Prefix=prefix
        )
        return {entry["Key"] for entry in listed}

    def put(self, artifact: ModelArtifact) -> None:
        """Upload the files that S3 lacks, and copy those that an earlier package has."""
        prefix, present = self.prefix(artifact.digest), self.keys(self.packages)
        missing = {
            n: stored for n, stored in artifact.manifest.files.items() if prefix + n not in present
        }
        known = self._by_hash(present)
        new = sum(stored.size for stored in missing.values() if stored.sha256 not in known)
        self.aws.announce(f"Uploading {size(new)} to {self.uri(prefix)}")

        def put_one(name: str) -> None:
            if name in missing and (source := known.get(missing[name].sha256)):
                self.aws.copy(source, self.bucket, prefix + name, self.encryption)
            else:
                self.aws.upload(artifact.folder / name, self.bucket, prefix + name, self.encryption)

        # The manifest goes first, so that the next run can reuse an interrupted upload's files.
        put_one(MANIFEST)
        pool = ThreadPoolExecutor(_UPLOAD_THREADS)
        try:
            list(pool.map(put_one, missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self.aws.cancel_transfers()
            pool.shutdown()

    def remove(self, prefix: str, but: str | None = None) -> int:
        try:
            keys = sorted(key for key in self.keys(prefix) if not (but and key.startswith(but)))
        except AwsNotFoundError:
            return 0
        for start in range(0, len(keys), 1000):
            objects = [{"Key": key} for key in keys[start : start + 1000]]
            answer = self.aws.call(
                "s3", "DeleteObjects", Bucket=self.bucket, Delete={"Objects": objects}
            )
            for kept in answer.get("Errors", ())[:1]:
                raise CLOUD_REFUSED.error(
                    call="s3:DeleteObjects", cause=kept["Message"], hint="Grant s3:DeleteObject."
                )
        return len(keys)

    def _by_hash(self, present: set[str]) -> dict[str, str]:
        known: dict[str, str] = {}
        for key in present:
            if key.removeprefix(self.packages).partition("/")[2] == MANIFEST:
                body = self.aws.call("s3", "GetObject", Bucket=self.bucket, Key=key)["Body"]
                files = parse_manifest(json.loads(body.read()), self.uri(key)).files
                places = {
                    stored.sha256: key.removesuffix(MANIFEST) + n for n, stored in files.items()
                }
                known |= {digest: place for digest, place in places.items() if place in present}
        return known


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key
