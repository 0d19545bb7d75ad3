"""Tasks, options and limits, as transformers, TGI, vLLM and SageMaker report them."""

from moorage.catalog.problem import Problem
from moorage.checks.logs.rule import LogRule, Rank, Signature

TASK_NOT_INFERRED = LogRule(
    "task-not-inferred",
    Signature(
        "You need to define one of the following * as env",
        "You need to define one of the following ['",
        "Task couldn't be inferenced from",
        "Use env `HF_TASK` to define your task",
        "Inferring the task automatically requires to check the hub",
        "Instantiating a pipeline without a task set",
        "does not seem to have a correct `pipeline_tag`",
        "The task for this model is not set",
        "The task could not be inferred from the model",
        fix="Set HF_TASK. If the archive has a model_fn, or a config.json, the toolkit did not "
        "find it: both code/inference.py and config.json belong at the top.",
    ),
)
UNKNOWN_TASK = LogRule(
    "unknown-task",
    Signature(
        "Unknown task *, available tasks are",
        "The task * has been removed from transformers",
        "The task provided is invalid",
        "Invalid translation task",
        "task * is not supported by the pipeline",
        "task * is not supported. Supported tasks",
        "is not a supported task",
        fix="Set HF_TASK to one of the container's tasks, load the model in a model_fn, or serve "
        "it with Moorage, which keeps the tasks that transformers 5 dropped.",
    ),
)
TASK_MISMATCH = LogRule(
    "task-mismatch",
    Signature(
        "Unrecognized configuration class * for this kind of AutoModel",
        "is not compatible with `.generate()`",
        "Pipeline cannot infer suitable model classes",
        "The model does not support * API",
        "Model is not * embedding model",
        "Model is not a * model",
        "is not a multimodal model",
        "This server does not support embeddings",
        "does not support `rerank`",
        "cannot fullyfill *",
        "is not supported for task * and provider",
    ),
    Signature(
        "You have to specify either decoder_input_ids or decoder_inputs_embeds",
        "You have to specify pixel_values",
        "The model * is not supported for *. Supported models are",
        rank=Rank.LIKELY,
    ),
)
PIPELINE_UNSUPPORTED = LogRule(
    Problem(
        "pipeline-unsupported",
        "task",
        "The default loader gave the pipeline a path in place of its tokenizer, as the toolkit "
        "does for image-text-to-text.",
        "Load the model and its processor in a model_fn, or serve it with Moorage.",
    ),
    Signature("'str' object has no attribute 'pad_token_id'"),
)
CONTEXT_EXCEEDED = LogRule(
    "context-exceeded",
    Signature(
        "maximum context length is",
        "`inputs` tokens + `max_new_tokens` must be",
        "`inputs` must have less than * tokens",
        "`max_new_tokens` must be <= *. Given",
        "is longer than the maximum model length",
        "is longer than the model's context length",
        "is too long and exceeds limit of",
        "Requested tokens * exceed context window",
        "exceeds the available context size",
        "input is too large to process",
        "Input is too long",
        "prompt is too long",
        "Input length ** exceeds the maximum",
        "exceeds the model's maximum context length",
        "input length exceeds the context length",
        "is longer than max_model_len",
        "'max_tokens' or 'max_completion_tokens' is too large",
        "Input length of input_ids is *, but `max_length` is set to",
        "must match the size of tensor b (512)",
        "must match the existing size (512)",
        "must match the existing size (514)",
        "You have passed more than 3000 mel input features",
        fix="Shorten or truncate the input, ask for fewer new tokens, or raise the server's limit "
        "as far as the model's context.",
    ),
    Signature(
        "index out of range in self",
        "srcIndex < srcSelectDimSize",
        "Token indices sequence length is longer than the specified maximum",
        fix="Truncate the input to the model's length. If it is short already, the tokenizer has "
        "more tokens than the model's embeddings.",
        rank=Rank.LIKELY,
    ),
)
CONFLICTING_TOKEN_LIMITS = LogRule(
    "conflicting-token-limits",
    Signature(
        "is greater than the derived max_model_len",
        "max_num_batched_tokens * is smaller than max_model_len",
        "`max_batch_prefill_tokens` must be",
        "`max_input_length` must be ** `max_total_tokens`",
        "`max_input_tokens` * must be ** `max_total_tokens`",
        "`max_total_tokens` must be ** `max_batch_total_tokens`",
    ),
)
BODY_TOO_LARGE = LogRule(
    "body-too-large",
    Signature(
        "length limit exceeded",
        "Request Entity Too Large",
        "Payload Too Large",
        "Received client error (413)",
        "at 'body' failed to satisfy constraint",
        "Request size cannot exceed",
        "Too much data for max payload size",
        "exceeds maximum * payload size",
        "TooLongFrameException",
        "Message size exceed limit",
        "message larger than max",
        "Request payload * exceeds",
        "payload is too large",
        "maximum allowed batch size",
        "response * size exceeds",
        "Request * has oversized body",
        fix="Send less at a time, or pass an S3 location to an asynchronous endpoint. SageMaker "
        "takes 6 MB, and a container may have a lower limit of its own.",
    ),
)
REQUEST_TIMEOUT = LogRule(
    "request-timeout",
    Signature(
        "Your invocation timed out while waiting for a response",
        "ModelInvocationTimeExceeded",
        "Read timeout on endpoint URL",
        "Timed out while evaluating the model",
        "Model server did not respond to /invocations request within",
        "Backend worker did not respond in given time",
        "WORKER TIMEOUT",
        "Endpoint request timed out",
        "Task timed out after",
    ),
    Signature(
        "504 Gateway Time-out",
        "504 Gateway Timeout",
        "504 Server Error: Gateway Timeout",
        "504 Server Error: Gateway Time-out",
        "upstream request timeout",
        rank=Rank.LIKELY,
    ),
)
START_TIMEOUT = LogRule(
    Problem(
        "start-timeout",
        "limits",
        "The model took longer to download or start than was allowed.",
        "Raise model_data_download_timeout and container_startup_health_check_timeout, or the "
        "waiter's timeout.",
    ),
    Signature(
        "Failed to download model data ** timeout",
        "did not finish within the * timeout",
        "TimeoutError: timed out after * current status",
        "Timed out waiting for engine * to start",
    ),
)
RESPONSE_HEADER_MISSING = LogRule(
    Problem(
        "response-header-missing",
        "limits",
        "The endpoint needs a Content-Length, and the container streamed its answer.",
        "Turn streaming off, or use a container that supports asynchronous inference.",
    ),
    Signature("did not specify the required Content-Length header"),
)
REMOTE_CODE_NEEDED = LogRule(
    "remote-code-needed",
    Signature(
        "set the option `trust_remote_code=True`",
        "pass the argument `trust_remote_code=True`",
        "requires you to execute the * file in that repo",
        "contains custom code which must be executed",
        "consider setting `trust_remote_code=True`",
        fix="Read the model's code and, if you trust it, set HF_TRUST_REMOTE_CODE=true "
        "(TRUST_REMOTE_CODE for TGI) or pass trust_remote_code=True.",
    ),
)
PLACED_MODEL_MOVED = LogRule(
    Problem(
        "placed-model-moved",
        "settings",
        "A model that device_map or quantisation has already placed is moved or cast again.",
        "Remove the `device` argument, and any .to(), .cuda() or .half().",
    ),
    Signature(
        "has been loaded with `accelerate` and therefore cannot be moved",
        "`.to` is not supported for `4-bit`",
        "`.to` is not supported for `8-bit`",
        "Calling `cuda()` is not supported for",
        "You can't move a model that has some modules offloaded",
        "`.half()` is not supported for quantized model",
    ),
)
INVALID_OPTION = LogRule(
    "invalid-option",
    Signature(
        "error: unrecognized arguments",
        "error: invalid value * for",
        "error: unexpected argument * found",
        "error: argument *: invalid",
        "error while handling argument",
        "error: invalid argument: *",
        "error: unknown argument",
        "error: the following arguments are required",
        "You can't pass `load_in_4bit`",
        "You can't pass `load_in_8bit`",
        "Quantization method specified in the model config * does not match",
        "quantization is not supported for AutoModel",
        "does not support `device_map='auto'`",
        "tool choice requires --enable-auto-tool-choice",
        "image(s) may be provided in one *",
        "does not support Flash Attention 2",
        "HF_MODEL_ID must be set",
        "is not a valid git identifier",
        fix="Correct or remove the option that is named, or the variable that sets it.",
    ),
)
ADDRESS_UNAVAILABLE = LogRule("address-unavailable", Signature("Address already in use"))
