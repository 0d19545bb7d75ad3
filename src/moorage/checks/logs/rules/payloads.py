"""Requests that are refused, as the toolkit, TGI, vLLM and MLflow report them."""

from moorage.catalog.problem import Problem
from moorage.checks.logs.rule import LogRule, Rank, Signature

DROPPED_KEYS = LogRule(
    "dropped-keys",
    Signature(
        "KeyError: 'input_ids'",
        "PredictionException: 'input_ids'",
        "message: 'input_ids'",
        fix="Send the prompt under `parameters`, with the model's image token in it, or serve the "
        "model with Moorage, which takes both forms.",
        caveat="No text reached the model: the toolkit drops a top-level `prompt`.",
    ),
)
INVALID_PAYLOAD = LogRule(
    "invalid-payload",
    Signature(
        "text input must be of type `str`",
        "You need to specify either `text` or `text_target`",
        "TextEncodeInput must be Union",
        "TextInputSequence must be str",
        "Failed to deserialize the JSON body into the target type",
        "Failed to parse the request body as JSON",
        "missing field `inputs`",
        "KeyError: 'inputs'",
        "PredictionException: 'inputs'",
        "message: 'inputs'",
        "'list' object has no attribute 'pop'",
        "'str' object has no attribute 'pop'",
        "missing 1 required positional argument: 'candidate_labels'",
        "missing 1 required positional argument: 'sentences'",
        "You must include at least one label and at least one sequence",
        "You need to provide a dictionary with keys *",
        "argument needs to be of type (SquadExample, dict)",
        "You need to provide the correct CSV with Header columns",
        "`inputs` cannot be empty",
        "No mask_token * found on the input",
        "have the wrong format. The should be either of type",
        "We expect a numpy ndarray ** as input",
        "Input payload must contain ** key",
        "Input Parsing failed",
        "type: missing, loc: *",
        "Input should be a valid *",
        fix='Send JSON of the shape that the task takes, such as {"inputs": "text", '
        '"parameters": {"max_new_tokens": 64}}, encoded once.',
    ),
    Signature(
        "The input must be a JSON dictionary with exactly one of the input fields",
        "MLflow Model scoring protocol has changed",
        "Failed to parse input from JSON",
        "Ensure that input is a valid JSON formatted string",
        "Request payload must be a dictionary with 'inputs' key",
        "Failed to parse input as a Pandas DataFrame",
        "is not a valid dataframe representation",
        "Failed to parse data as TF serving input",
        fix="Send JSON with one of the keys dataframe_split, dataframe_records, instances and "
        "inputs.",
    ),
    Signature(
        "Input validation error",
        "Unable to evaluate payload provided",
        "Unable to parse payload",
        'Received client error (400) from * with message "Invalid JSON',
        "JSONDecodeError: *",
        "Expecting value: line 1 column 1",
        "Extra data: line 2 column 1",
        "Expecting property name enclosed in double quotes",
        "Invalid type for parameter Body",
        "Verify that the serialized input Dataframe is compatible with the model",
        "string indices must be integers",
        "422 Unprocessable Entity",
        "Received client error (422)",
        fix="Compare the body with what the container's task takes: `moorage check MODEL "
        "--payload FILE`.",
        rank=Rank.LIKELY,
    ),
)
SIGNATURE_MISMATCH = LogRule(
    "signature-mismatch",
    Signature(
        "Failed to enforce schema",
        "Model is missing inputs",
        "Incompatible input types for column",
        "Can not safely convert * to",
        "does not match expected shape",
        "does not match expected dtype",
        "is required by the model signature but missing",
        "This model contains a ** signature",
        "Invalid properties not defined in the schema found",
        "Input example does not match the model signature",
        "was not logged with a params schema",
        "Failed to convert column * from type",
        fix="Send the names and types that the signature in MLmodel has, or log the model again "
        "with a signature that fits the body. For chat, declare `messages` as Array(AnyType).",
    ),
)
MISSING_SIGNATURE = LogRule(
    "missing-signature",
    Signature(
        "did not contain any signature metadata",
        "contained a signature that includes only inputs",
        "Unity Catalog must be logged with a model signature",
    ),
)
UNKNOWN_PARAMETER = LogRule(
    "unknown-parameter",
    Signature(
        "The following `model_kwargs` are not used by the model: ['token_type_ids']",
        fix="Call the tokenizer with return_token_type_ids=False.",
        caveat="It comes from the tokenizer, and not from the request.",
    ),
    Signature(
        "The following `model_kwargs` are not used by the model",
        "_sanitize_parameters() got an unexpected keyword argument",
        "_batch_encode_plus() got an unexpected keyword argument",
        "create_chat_completion() got an unexpected keyword argument",
        "Extra inputs are not permitted",
        "json: unknown field",
        fix="Remove or rename the parameter that is named.",
    ),
)
INVALID_PARAMETER = LogRule(
    Problem(
        "invalid-parameter",
        "payload",
        "A generation parameter is out of range.",
        "Keep temperature above 0 and top_p below 1. For greedy output, leave both out and set "
        "do_sample to false.",
    ),
    Signature(
        "`temperature` * has to be a strictly positive float",
        "`temperature` must be strictly positive",
        "`top_p` must be > 0.0 and < 1.0",
        "`top_k` must be strictly positive",
        "`top_k` has to be a strictly positive integer",
        "`repetition_penalty` must be strictly positive",
        "`penalty` has to be a strictly positive float",
        "Greedy methods without beam search do not support `num_return_sequences`",
    ),
)
UNSUPPORTED_CONTENT_TYPE = LogRule(
    "unsupported-content-type",
    Signature(
        "Content type * is not supported",
        "content type * not support with",
        "Accept type * is not supported",
        "Unsupported content type",
        "Unsupported Media Type",
        "Expected request with `Content-Type: application/json`",
        "This predictor only supports the following content types",
        "Unrecognized content type parameters",
        "Received client error (415)",
        fix="Send application/json, or decode the type in input_fn. If your input_fn does, the "
        "script was not loaded: it belongs at code/inference.py.",
    ),
)
INVALID_IMAGE = LogRule(
    "invalid-image",
    Signature(
        "cannot identify image file",
        "Incorrect image source",
        "Incorrect format used for image",
        "Invalid base64-encoded string",
        "Invalid image type. Expected either",
    ),
)
INVALID_AUDIO = LogRule(
    "invalid-audio",
    Signature(
        "Malformed soundfile",
        "Soundfile is either not in the correct format or is malformed",
    ),
)
