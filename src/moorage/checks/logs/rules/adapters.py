"""Adapters that do not load, as PEFT, vLLM and TGI report them."""

from moorage.checks.logs.rule import LogRule, Rank, Signature

ADAPTER_MISMATCH = LogRule(
    "adapter-mismatch",
    Signature(
        "size mismatch for base_model.model",
        "size mismatch for base_model.model *: copying a param",
        "Error(s) in loading state_dict for PeftModel",
        "Error(s) in loading state_dict for PeftModelForCausalLM",
        "Error(s) in loading state_dict for PeftModelForSequenceClassification",
        "Error(s) in loading state_dict for PeftModelForSeq2SeqLM",
        "size mismatch for *.lora_A",
        "size mismatch for *.lora_B",
        "Target modules * not found in the base model",
        "expected target modules in * but received",
        "KeyError: 'base_model.model",
        "There is no module or parameter named 'base_model'",
    ),
    Signature(
        "Found missing adapter keys",
        "Loading adapter weights from * led to * keys",
        rank=Rank.WARNING,
    ),
    Signature(
        "Loading lora * failed",
        "object has no attribute 'merge_and_unload'",
        "object has no attribute 'load_lora'",
        "object has no attribute 'load_adapter'",
        "object has no attribute 'peft_config'",
        "object has no attribute 'active_adapter'",
        rank=Rank.LIKELY,
    ),
    Signature(
        raised_in=("/peft/", "/vllm/lora/"),
        caveat="The exception was raised in PEFT.",
        rank=Rank.LIKELY,
    ),
)
MISSING_ADAPTER_FILES = LogRule(
    "missing-adapter-files",
    Signature(
        "Can't find 'adapter_config.json'",
        "No such file or directory: *adapter_config.json",
        "No such file or directory: *adapter_model",
        "Can't find weights for * in * or in the Hugging Face Hub",
        "adapter model file not found in",
        "No adapter weights found",
        "No adapter found for",
        "doesn't contain tensors",
    ),
)
UNKNOWN_ADAPTER_BASE = LogRule(
    "unknown-adapter-base",
    Signature(
        "base_model_name_or_path * None",
        "None is not a local folder and is not a valid model identifier",
    ),
)
UNSUPPORTED_ADAPTER = LogRule(
    "unsupported-adapter",
    Signature(
        "LoRA rank * is greater than max_lora_rank",
        "is greater than lora_extra_vocab_size",
        "does not support LoRA",
        "is unsupported LoRA weight",
        "only supports modules_to_save being None",
        "does not yet support DoRA",
        "Target module ** is not supported",
        "Cannot merge LORA layers when the model is",
        "but LoRA is not enabled",
    ),
)
UNKNOWN_ADAPTER = LogRule(
    "unknown-adapter",
    Signature(
        "Adapter with name * not found",
        "Requested adapter * is not loaded",
        "No adapter loaded. Please load an adapter first",
    ),
)
