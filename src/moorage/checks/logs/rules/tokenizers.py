"""Tokenizers, chat templates and padding, as transformers and the servers report them."""

from moorage.catalog.problem import Problem
from moorage.checks.logs.rule import LogRule, Rank, Signature

MISSING_TOKENIZER = LogRule(
    "missing-tokenizer",
    Signature(
        "Can't load tokenizer for",
        "Unable to load vocabulary from file",
        "Couldn't instantiate the backend tokenizer",
        "Impossible to guess which tokenizer to use",
        "Impossible to guess which * processor to use",
        "Can't load * processor for",
        "Can't load feature extractor for",
        "Unrecognized processing class in",
        "does not appear to have a file named preprocessor_config.json",
        "does not appear to have a file named tokenizer",
        "No such file or directory: *tokenizer.json",
        "No such file or directory: *tokenizer.model",
        "No such file or directory: *vocab",
        "Not found: *tokenizer.model",
        'Not found: "None": No such file or directory',
        "tokenizer.json not found",
        "Could not find tokenizer.model",
        "Could not find a tokenizer matching",
        "sentencepiece_processor.cc* ParseFromArray",
        "could not parse ModelProto from",
        "cannot find tokenizer merges in model file",
        "Error while initializing *: No such file",
        "Converting from ** Tiktoken failed",
        "We were not able to get the tokenizer using `AutoTokenizer.from_pretrained`",
        "BPE pre-tokenizer was not recognized",
    ),
    Signature(
        "TypeError: not a string",
        "Failed to load the tokenizer",
        "Failed to load tokenizer",
        "to build an AutoTokenizer",
        "object has no attribute 'sp_model'",
        "vocab_file * NoneType",
        "createTokenizerFromString",
        rank=Rank.LIKELY,
    ),
    Signature(
        raised_in=("/tiktoken/load.py", "/sentencepiece/", "/convert_slow_tokenizer.py"),
        caveat="The exception was raised in the reading of a vocabulary.",
        rank=Rank.LIKELY,
    ),
)
UNKNOWN_TOKENIZER_CLASS = LogRule(
    Problem(
        "unknown-tokenizer-class",
        "tokenizer",
        "The installed transformers has no tokenizer class of the name in tokenizer_config.json.",
        "Correct tokenizer_class (LlamaTokenizer, not LLaMATokenizer), or upgrade transformers.",
    ),
    Signature(
        "Tokenizer class * does not exist or is not currently imported",
        "Tokenizer class * is not currently imported",
        "Tokenizer class * specified in the tokenizer config was not found",
    ),
)
TOKENIZER_EXCEEDS_EMBEDDINGS = LogRule(
    "tokenizer-exceeds-embeddings",
    Signature(
        "piece id is out of range",
        "Vocab size mismatch (model has",
        "Token id * is out of vocabulary",
        "Padding_idx must be within num_embeddings",
    ),
)
MISSING_CHAT_TEMPLATE = LogRule(
    "missing-chat-template",
    Signature(
        "chat_template is not set",
        "template not found",
        "Template error: template not found",
        "default chat template is no longer allowed",
        "does not have a chat template",
        "No chat template is set for this processor",
        "Cannot use apply_chat_template because",
    ),
    Signature("No chat template is defined for this tokenizer", rank=Rank.WARNING),
)
CHAT_REFUSED = LogRule(
    "chat-refused",
    Signature(
        "Conversation roles must alternate",
        "System role not supported",
        "Only user and assistant roles are supported",
        "Expected last role User or Tool",
        "System message must be at the beginning",
    ),
    Signature("jinja2.exceptions.TemplateError", rank=Rank.LIKELY),
)
INVALID_CHAT_TEMPLATE = LogRule(
    "invalid-chat-template",
    Signature(
        "Template error: *",
        "TemplateSyntaxError: *",
        "jinja2.exceptions.UndefinedError",
        "failed to parse chat template",
        "this custom template is not supported",
    ),
    Signature(
        raised_in=("<template>", "/jinja2/"),
        caveat="The exception was raised in the chat template.",
        rank=Rank.LIKELY,
    ),
)
MISSING_PAD_TOKEN = LogRule(
    "missing-pad-token",
    Signature(
        "Asking to pad but the tokenizer does not have a padding token",
        "tokenizer without pad_token cannot do batching",
        "Cannot handle batch sizes > 1 if no padding token is defined",
        "make sure that `pad_token_id` is defined",
    ),
)
RIGHT_PADDING = LogRule(
    Problem(
        "right-padding",
        "prompt",
        "Prompts are padded on the right, so a decoder continues from the padding.",
        "Set tokenizer.padding_side = 'left'.",
        "warning",
    ),
    Signature("You are attempting to perform batched generation with padding_side='right'"),
    Signature("right-padding was detected", rank=Rank.WARNING),
)
MISSING_ATTENTION_MASK = LogRule(
    Problem(
        "missing-attention-mask",
        "prompt",
        "generate() was called without an attention mask.",
        "Tokenize with return_dict=True, and call model.generate(**inputs).",
        "warning",
    ),
    Signature(
        "The attention mask ** not set",
        "We strongly recommend passing in an `attention_mask`",
        caveat="This warning misleads: one unpadded prompt gets a correct mask, so it is not the "
        "cause of a crash. It matters once prompts are batched.",
        rank=Rank.WARNING,
    ),
)
UNPADDED_BATCH = LogRule(
    Problem(
        "unpadded-batch",
        "prompt",
        "Inputs of different lengths were batched without padding.",
        "Call the tokenizer with padding=True and truncation=True.",
    ),
    Signature("Unable to create tensor, you should probably activate truncation and/or padding"),
)
MISSING_IMAGE_TOKEN = LogRule(
    "missing-image-token",
    Signature(
        "Image features and image tokens do not match",
        "Video features and video tokens do not match",
        "The number of image tokens is * while the number of image",
        "Number of image tokens in input_ids * different from",
        "Number of images does not match number of special image tokens",
        "Prompt contained * image tokens but received",
        "The number of image token * should be the same as",
        "number of images in the text * and images",
        "Attempted to assign * multimodal tokens to * placeholders",
        "Expected there to be * prompt * corresponding to",
        "number of bitmaps * does not match number of markers",
        "Failed to apply prompt replacement for",
        "images were provided than image tokens",
        "image tokens than * images",
        "number of image tokens * does not match",
        "Mismatch in `image` token count",
        "number of * placeholders * does not match",
    ),
)
