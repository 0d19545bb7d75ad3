"""Refusals by the Hugging Face Hub, AWS and Databricks."""

from moorage.catalog.problem import Problem
from moorage.checks.logs.rule import LogRule, Rank, Signature

HUB_ACCESS_DENIED = LogRule(
    "hub-access-denied",
    Signature(
        "You are trying to access a gated repo",
        "Cannot access gated repo",
        "GatedRepoError",
        "Access to model * is restricted",
        "is a gated repository",
        "RepositoryNotFoundError",
        "Repository Not Found for url",
        "is not a local folder and is not a valid model identifier",
        "401 Client Error: **huggingface.co",
        "403 Client Error: **huggingface.co",
        "401 Unauthorized **huggingface.co",
        "Invalid user token",
        "Invalid credentials in Authorization header",
        "Token is required *, but no token found",
        "Please enable access to public gated repositories",
    ),
)
HUB_UNREACHABLE = LogRule(
    "hub-unreachable",
    Signature(
        "We couldn't connect to 'https://huggingface.co'",
        "LocalEntryNotFoundError",
        "OfflineModeIsEnabled",
        "outgoing traffic has been disabled",
        "HTTPSConnectionPool(host='huggingface.co'",
        "error sending request for url (https://huggingface.co",
        "Too Many Requests for url: https://huggingface.co",
        fix="Pack every file with the model, or give the endpoint a route to the Hub. If the "
        "weights are packed, look for an adapter_config.json beside them: it sends transformers "
        "to the Hub for the base.",
    ),
)
NETWORK_UNREACHABLE = LogRule(
    Problem(
        "network-unreachable",
        "access",
        "A host could not be reached or trusted.",
        "Check the VPC's routes, network isolation, proxy and region, or pack what is downloaded.",
    ),
    Signature(
        "Temporary failure in name resolution",
        "Name or service not known",
        "Network is unreachable",
        "Could not connect to the endpoint URL",
        "Connect timeout on endpoint URL",
        "CERTIFICATE_VERIFY_FAILED",
        rank=Rank.LIKELY,
    ),
)
PERMISSION_DENIED = LogRule(
    Problem(
        "permission-denied",
        "access",
        "The caller or the execution role lacks a permission.",
        "Grant the action on the resource that is named. ARNs of endpoints are in lower case.",
    ),
    Signature(
        "is not authorized to perform: {}",
        "is not authorized to perform",
        "An error occurred (AccessDenied)",
        "AccessDeniedException",
        "Could not assume role",
        "The execution role ARN * invalid",
        "cannot be assumed by SageMaker",
        "Cross-account pass role is not allowed",
        "The current AWS identity is not a role",
        "Role * cannot pull",
        "does not have * permission for * image",
        "pull access denied",
        "no basic auth credentials",
        "PERMISSION_DENIED: *",
        "errors.platform.PermissionDenied",
        "User does not have ** on",
        "An error occurred (403) when calling",
        "is not subscribed to the marketplace offering",
        "need to set accept_eula",
    ),
)
CREDENTIALS_MISSING = LogRule(
    Problem(
        "credentials-missing",
        "access",
        "The credentials are absent, wrong or expired.",
        "Log in again. An endpoint needs its own, in its role or its variables.",
    ),
    Signature(
        "Unable to locate credentials",
        "The security token included in the request is *",
        "An error occurred (ExpiredToken)",
        "InvalidAccessKeyId",
        "SignatureDoesNotMatch",
        "The request signature we calculated does not match",
        "Missing Authentication Token",
        "cannot configure default credentials",
        "Invalid access token",
        "Credential was not sent or was of an unsupported type",
        "Reading Databricks credential configuration *",
    ),
    Signature(
        "401 Client Error",
        "403 Client Error",
        "401 Unauthorized",
        "403 Forbidden",
        rank=Rank.LIKELY,
    ),
)
WRONG_REGION = LogRule(
    Problem(
        "wrong-region",
        "access",
        "The region is not set, or a resource is in another one.",
        "Set AWS_DEFAULT_REGION, and keep the bucket, the image and the endpoint in that region.",
    ),
    Signature(
        "You must specify a region",
        "Must setup local AWS configuration with a region",
        "Cross region ECR image pulls are not allowed",
        "Unsupported region: *",
        "is not in the same region as",
        "The bucket you are attempting to access must be addressed using the specified endpoint",
    ),
)
S3_UNREADABLE = LogRule(
    "s3-unreadable",
    Signature(
        "Failed to download model data",
        "Could not access model data at",
        "Could not find model data at",
        "The specified bucket does not exist",
        "The specified key does not exist",
        "No S3 objects found under S3 URL",
        fix="Check that the object exists, that its bucket is in the endpoint's region, and that "
        "the execution role may read it (s3:GetObject, and kms:Decrypt if it is encrypted).",
    ),
)
FILE_UNREADABLE = LogRule(
    "file-unreadable",
    Signature(
        "[Errno 13] Permission denied",
        "Permission denied (os error 13)",
        "PermissionError at * when downloading",
    ),
)
QUOTA_EXCEEDED = LogRule(
    Problem(
        "quota-exceeded",
        "access",
        "The account's quota or rate limit is used up.",
        "Delete unused endpoints, or ask for a higher quota.",
    ),
    Signature(
        "ResourceLimitExceeded",
        "The account-level service limit",
        "ServiceQuotaExceededException",
        "QUOTA_EXCEEDED",
        "Quota Exceeded",
        "ThrottlingException",
        "REQUEST_LIMIT_EXCEEDED",
    ),
)
INSTANCE_UNAVAILABLE = LogRule(
    Problem(
        "instance-unavailable",
        "capacity",
        "The region has no free instance of this type now.",
        "Try later, or choose another type or region.",
    ),
    Signature(
        "InsufficientInstanceCapacity",
        "Unable to provision requested ML compute capacity",
    ),
)
ENDPOINT_NOT_FOUND = LogRule(
    Problem(
        "endpoint-not-found",
        "access",
        "The endpoint or model does not exist for this account, region or workspace.",
        "Check its name and the region, and that its creation succeeded.",
    ),
    Signature(
        "Endpoint * of account * not found",
        "Could not find endpoint",
        "The given endpoint does not exist",
        "Endpoint with name * does not exist",
        "Registered Model with name* not found",
    ),
)
NAME_TAKEN = LogRule(
    Problem(
        "name-taken",
        "settings",
        "A resource of this name exists, or is still being changed.",
        "Wait, delete it, or choose another name.",
    ),
    Signature(
        "Cannot create already existing *",
        "Endpoint with name * already exists",
        "Cannot update in-progress endpoint",
    ),
)
UNKNOWN_INSTANCE = LogRule(
    "unknown-instance",
    Signature(
        "instanceType' failed to satisfy constraint",
        "instanceType' failed to satisfy constraint: Member must",
        "Workload type * is not supported",
    ),
)
PLATFORM_LIMIT = LogRule(
    "platform-limit",
    Signature(
        "failed to satisfy constraint: Member must",
        "VolumeSize parameter is not allowed",
        "Invalid type for parameter *.Environment",
        "not supported for serverless endpoint",
        "MultiModel mode is not supported for instance type",
    ),
)
