"""Adapters, tokenizers and prompts, as peft, tokenizers, transformers and servers report them."""

from moorage.catalog.signature import Rank, Signature

SIGNATURES = (
    Signature(
        "adapter-mismatch",
        """
        size mismatch for base_model.model
        Error(s) in loading state_dict for PeftModel
        Error(s) in loading state_dict for PeftModelForCausalLM
        Error(s) in loading state_dict for PeftModelForSequenceClassification
        Error(s) in loading state_dict for PeftModelForSeq2SeqLM
        size mismatch for <layers.0.q_proj>.lora_A
        size mismatch for <layers.0.q_proj>.lora_B
        Target modules <['q_proj']> not found in the base model
        expected target modules in <['q_proj']> but received
        KeyError: 'base_model.model
        There is no module or parameter named 'base_model'
        """,
    ),
    Signature(
        "adapter-mismatch",
        """
        Found missing adapter keys while loading the checkpoint
        Loading adapter weights from <a> led to <unexpected> keys
        """,
        rank=Rank.WARNING,
    ),
    Signature(
        "missing-adapter-files",
        """
        Can't find 'adapter_config.json'
        No such file or directory: <'/a/>adapter_config.json
        No such file or directory: <'/a/>adapter_model
        Can't find weights for <a> in <a> or in the Hugging Face Hub
        adapter model file not found in
        No adapter weights found
        No adapter found for
        doesn't contain tensors
        """,
    ),
    Signature(
        "unknown-adapter-base",
        """
        base_model_name_or_path <is> None
        None is not a local folder and is not a valid model identifier
        """,
    ),
    Signature(
        "unsupported-adapter",
        """
        LoRA rank <64> is greater than max_lora_rank
        is greater than lora_extra_vocab_size
        does not support LoRA
        is unsupported LoRA weight
        only supports modules_to_save being None
        does not yet support DoRA
        Target module <Conv1d()> is not supported
        Cannot merge LORA layers when the model is
        but LoRA is not enabled
        """,
    ),
    Signature(
        "unknown-adapter",
        """
        Adapter with name <a> not found
        Requested adapter <a> is not loaded
        No adapter loaded. Please load an adapter first
        """,
    ),
    Signature(
        "adapter-mismatch",
        """
        Loading lora <a> failed
        object has no attribute 'merge_and_unload'
        object has no attribute 'load_lora'
        object has no attribute 'load_adapter'
        object has no attribute 'peft_config'
        object has no attribute 'active_adapter'
        """,
        rank=Rank.LIKELY,
    ),
    Signature(
        "missing-tokenizer",
        """
        Can't load tokenizer for
        Unable to load vocabulary from file
        Couldn't instantiate the backend tokenizer
        Impossible to guess which tokenizer to use
        Impossible to guess which <image> processor to use
        Can't load <image> processor for
        Can't load feature extractor for
        Unrecognized processing class in
        does not appear to have a file named preprocessor_config.json
        does not appear to have a file named tokenizer
        No such file or directory: <'/m/>tokenizer.json
        No such file or directory: <'/m/>tokenizer.model
        No such file or directory: <'/m/>vocab
        Not found: <"/m/>tokenizer.model
        Not found: "None": No such file or directory
        tokenizer.json not found
        Could not find tokenizer.model
        Could not find a tokenizer matching
        sentencepiece_processor.cc<(1101)> ParseFromArray
        could not parse ModelProto from
        cannot find tokenizer merges in model file
        Error while initializing <BPE>: No such file
        Converting from <SentencePiece and> Tiktoken failed
        We were not able to get the tokenizer using `AutoTokenizer.from_pretrained`
        BPE pre-tokenizer was not recognized
        """,
    ),
    Signature(
        "missing-tokenizer",
        """
        TypeError: not a string
        Failed to load the tokenizer
        Failed to load tokenizer
        to build an AutoTokenizer
        object has no attribute 'sp_model'
        vocab_file <is> NoneType
        createTokenizerFromString
        """,
        rank=Rank.LIKELY,
    ),
    Signature(
        "unknown-tokenizer-class",
        """
        Tokenizer class <LLaMATokenizer> does not exist or is not currently imported
        Tokenizer class <LLaMATokenizer> is not currently imported
        Tokenizer class <'Qwen2'> specified in the tokenizer config was not found
        """,
    ),
    Signature(
        "tokenizer-exceeds-embeddings",
        """
        piece id is out of range
        Vocab size mismatch (model has
        Token id <128256> is out of vocabulary
        Padding_idx must be within num_embeddings
        """,
    ),
    Signature(
        "missing-chat-template",
        """
        chat_template is not set
        template not found
        Template error: template not found
        default chat template is no longer allowed
        does not have a chat template
        No chat template is set for this processor
        Cannot use apply_chat_template because
        """,
    ),
    Signature(
        "missing-chat-template",
        "No chat template is defined for this tokenizer",
        rank=Rank.WARNING,
    ),
    Signature(
        "chat-refused",
        """
        Conversation roles must alternate
        System role not supported
        Only user and assistant roles are supported
        Expected last role User or Tool
        System message must be at the beginning
        """,
    ),
    Signature("chat-refused", "jinja2.exceptions.TemplateError", rank=Rank.LIKELY),
    Signature(
        "invalid-chat-template",
        """
        Template error: <syntax error>
        TemplateSyntaxError: <unexpected>
        jinja2.exceptions.UndefinedError
        failed to parse chat template
        this custom template is not supported
        """,
    ),
    Signature(
        "missing-pad-token",
        """
        Asking to pad but the tokenizer does not have a padding token
        tokenizer without pad_token cannot do batching
        Cannot handle batch sizes > 1 if no padding token is defined
        make sure that `pad_token_id` is defined
        """,
    ),
    Signature(
        "right-padding",
        "You are attempting to perform batched generation with padding_side='right'",
    ),
    Signature(
        "right-padding",
        "right-padding was detected",
        rank=Rank.WARNING,
    ),
    Signature(
        "missing-attention-mask",
        """
        The attention mask <and the pad token id were> not set
        We strongly recommend passing in an `attention_mask`
        """,
        caveat="This warning misleads: one unpadded prompt gets a correct mask, so it is not the"
        " cause of a crash. It matters once prompts are batched.",
        rank=Rank.WARNING,
    ),
    Signature(
        "unpadded-batch",
        "Unable to create tensor, you should probably activate truncation and/or padding",
    ),
    Signature(
        "missing-image-token",
        """
        Image features and image tokens do not match
        Video features and video tokens do not match
        The number of image tokens is <0> while the number of image
        Number of image tokens in input_ids <(0)> different from
        Number of images does not match number of special image tokens
        Prompt contained <0> image tokens but received
        The number of image token <(0)> should be the same as
        number of images in the text <[0]> and images
        Attempted to assign <576> multimodal tokens to <0> placeholders
        Expected there to be <1> prompt <updates> corresponding to
        number of bitmaps <(1)> does not match number of markers
        Failed to apply prompt replacement for
        images were provided than image tokens
        image tokens than <provided> images
        number of image tokens <(0)> does not match
        Mismatch in `image` token count
        number of <image> placeholders <(0)> does not match
        """,
    ),
)
