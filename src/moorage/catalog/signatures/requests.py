"""Hooks, bodies, tasks and their limits, as the toolkit, TGI, vLLM and MLflow report them."""

from moorage.catalog.signature import Rank, Signature

SIGNATURES = (
    Signature(
        "hook-signature",
        """
        'SummarizationPipeline' object has no attribute 'pop'
        'TextGenerationPipeline' object has no attribute 'pop'
        'TextClassificationPipeline' object has no attribute 'pop'
        'dict' object has no attribute 'model'
        """,
        fix="Hooks are functions, not methods: write `def predict_fn(data, model)`. With `self` "
        "first, the body arrives as self and the model as data.",
    ),
    Signature(
        "hook-signature",
        """
        predict_fn() <takes 1 positional> argument
        predict_fn() <takes 3 positional> arguments
        input_fn() <takes 1 positional> argument
        input_fn() <takes 3 positional> arguments
        output_fn() <takes 1 positional> argument
        output_fn() <takes 3 positional> arguments
        transform_fn() <takes 3 positional> arguments
        model_fn() missing
        definition takes <2 or 3> arguments but
        """,
    ),
    Signature(
        "hook-signature",
        """
        predict() takes <2> positional arguments but
        predict() missing <1> required positional argument
        predict() got an unexpected keyword argument
        load_context() takes <1> positional
        """,
        fix="Write `def predict(self, context, model_input, params=None)` and `def "
        "load_context(self, context)`.",
    ),
    Signature(
        "load-error-hidden",
        """
        model_fn() takes 1 positional argument but 2 were given
        load() takes <1> positional <arguments> but <3> were given
        """,
        caveat="This message misleads: the signature is right.",
        rank=Rank.LIKELY,
    ),
    Signature(
        "conflicting-hooks",
        "Cannot use transform_fn implementation in conjunction with",
    ),
    Signature(
        "undefined-name",
        """
        NameError: name {torch} is not defined
        PredictionException: name {torch} is not defined
        message: name {torch} is not defined
        """,
        fix="Import or define `{}` in the script. `moorage check inference.py` lists every such "
        "name.",
    ),
    Signature(
        "script-syntax",
        """
        SyntaxError: invalid syntax
        IndentationError: <unexpected indent>
        TabError: inconsistent use of tabs
        invalid syntax (inference.py
        """,
    ),
    Signature(
        "unserialisable-answer",
        """
        is not JSON serializable
        Invalid model predict output
        Unsupported model output data type
        can't convert cuda:0 device type tensor to numpy
        Can't call numpy() on Tensor that requires grad
        number of batch response mismatched
        did not produce any values compatible with the requested type
        """,
    ),
    Signature(
        "unpicklable-model",
        """
        cannot pickle <'_thread.RLock'> object
        Can't pickle <local object>
        ctypes objects containing pointers cannot be pickled
        Failed to serialize Python model
        attempting to reference SparkContext from a broadcast variable
        Can't get attribute <'Model'> on <module> '__main__'
        """,
    ),
    Signature(
        "device-mismatch",
        """
        Expected all tensors to be on the same device
        Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor)
        Cannot re-initialize CUDA in forked subprocess
        """,
    ),
    Signature(
        "hook-failed",
        """
        ensure the model is set using mlflow.models.set_model
        name 'dbutils' is not defined
        name 'spark' is not defined
        JAVA_GATEWAY_EXITED
        object has no attribute 'predict'
        Model implementation is missing required
        UnboundLocalError: <local variable>
        'tuple' object is not callable
        'dict' object is not callable
        """,
        fix="Run the model's code outside the notebook, in a fresh process, as the endpoint does.",
        rank=Rank.LIKELY,
    ),
    Signature(
        "dropped-keys",
        """
        KeyError: 'input_ids'
        PredictionException: 'input_ids'
        message: 'input_ids'
        """,
        caveat="No text reached the model: the toolkit drops a top-level `prompt`.",
        fix="Send the prompt under `parameters`, with the model's image token in it, or serve "
        "the model with Moorage, which takes both forms.",
    ),
    Signature(
        "invalid-payload",
        """
        text input must be of type `str`
        You need to specify either `text` or `text_target`
        TextEncodeInput must be Union
        TextInputSequence must be str
        Failed to deserialize the JSON body into the target type
        Failed to parse the request body as JSON
        missing field `inputs`
        KeyError: 'inputs'
        PredictionException: 'inputs'
        message: 'inputs'
        'list' object has no attribute 'pop'
        'str' object has no attribute 'pop'
        missing 1 required positional argument: 'candidate_labels'
        missing 1 required positional argument: 'sentences'
        You must include at least one label and at least one sequence
        You need to provide a dictionary with keys <question>
        argument needs to be of type (SquadExample, dict)
        You need to provide the correct CSV with Header columns
        `inputs` cannot be empty
        No mask_token <([MASK])> found on the input
        have the wrong format. The should be either of type
        We expect a numpy ndarray <or torch tensor> as input
        Input payload must contain <a 'inputs'> key
        Input Parsing failed
        type: missing, loc: <body>
        Input should be a valid <string>
        """,
        fix='Send JSON of the shape that the task takes, such as {"inputs": "text", '
        '"parameters": {"max_new_tokens": 64}}, encoded once.',
    ),
    Signature(
        "invalid-payload",
        """
        The input must be a JSON dictionary with exactly one of the input fields
        MLflow Model scoring protocol has changed
        Failed to parse input from JSON
        Ensure that input is a valid JSON formatted string
        Request payload must be a dictionary with 'inputs' key
        Failed to parse input as a Pandas DataFrame
        is not a valid dataframe representation
        Failed to parse data as TF serving input
        """,
        fix="Send JSON with one of the keys dataframe_split, dataframe_records, instances and "
        "inputs.",
    ),
    Signature(
        "invalid-payload",
        """
        Input validation error
        Unable to evaluate payload provided
        Unable to parse payload
        Received client error (400) from <primary> with message "Invalid JSON
        JSONDecodeError: <Expecting value>
        Expecting value: line 1 column 1
        Extra data: line 2 column 1
        Expecting property name enclosed in double quotes
        Invalid type for parameter Body
        Verify that the serialized input Dataframe is compatible with the model
        string indices must be integers
        422 Unprocessable Entity
        Received client error (422)
        """,
        fix="Compare the body with what the container's task takes: `moorage check MODEL "
        "--payload FILE`.",
        rank=Rank.LIKELY,
    ),
    Signature(
        "signature-mismatch",
        """
        Failed to enforce schema
        Model is missing inputs
        Incompatible input types for column
        Can not safely convert <int64> to
        does not match expected shape
        does not match expected dtype
        is required by the model signature but missing
        This model contains a <tensor-based model> signature
        Invalid properties not defined in the schema found
        Input example does not match the model signature
        was not logged with a params schema
        Failed to convert column <a> from type
        """,
        fix="Send the names and types that the signature in MLmodel has, or log the model again "
        "with a signature that fits the body. For chat, declare `messages` as Array(AnyType).",
    ),
    Signature(
        "missing-signature",
        """
        did not contain any signature metadata
        contained a signature that includes only inputs
        Unity Catalog must be logged with a model signature
        """,
    ),
    Signature(
        "unknown-parameter",
        "The following `model_kwargs` are not used by the model: ['token_type_ids']",
        fix="Call the tokenizer with return_token_type_ids=False.",
        caveat="It comes from the tokenizer, and not from the request.",
    ),
    Signature(
        "unknown-parameter",
        """
        The following `model_kwargs` are not used by the model
        _sanitize_parameters() got an unexpected keyword argument
        _batch_encode_plus() got an unexpected keyword argument
        create_chat_completion() got an unexpected keyword argument
        Extra inputs are not permitted
        json: unknown field
        """,
        fix="Remove or rename the parameter that is named.",
    ),
    Signature(
        "invalid-parameter",
        """
        `temperature` <(=0.0)> has to be a strictly positive float
        `temperature` must be strictly positive
        `top_p` must be > 0.0 and < 1.0
        `top_k` must be strictly positive
        `top_k` has to be a strictly positive integer
        `repetition_penalty` must be strictly positive
        `penalty` has to be a strictly positive float
        Greedy methods without beam search do not support `num_return_sequences`
        """,
    ),
    Signature(
        "unsupported-content-type",
        """
        Content type <application/jsonlines> is not supported
        content type <text/csv> not support with
        Accept type <text/html> is not supported
        Unsupported content type
        Unsupported Media Type
        Expected request with `Content-Type: application/json`
        This predictor only supports the following content types
        Unrecognized content type parameters
        Received client error (415)
        """,
        fix="Send application/json, or decode the type in input_fn. If your input_fn does, the "
        "script was not loaded: it belongs at code/inference.py.",
    ),
    Signature(
        "invalid-image",
        """
        cannot identify image file
        Incorrect image source
        Incorrect format used for image
        Invalid base64-encoded string
        Invalid image type. Expected either
        """,
    ),
    Signature(
        "invalid-audio",
        """
        Malformed soundfile
        Soundfile is either not in the correct format or is malformed
        """,
    ),
)
