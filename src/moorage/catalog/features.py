"""Which version of a library first has, or last has, what models and scripts use.

These are general knowledge of the release notes of transformers, peft, tokenizers, TGI, torch and
numpy, not each confirmed against its release. Model types, tasks and class names are generated from
the wheels, in `releases`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from moorage.catalog.tasks import TASKS

# The minimum version of each package, which is empty if any version will do.
MinVersions = dict[str, str]

FOUR_BIT = {"transformers": "4.30", "bitsandbytes": "0.39", "accelerate": "0.20.2"}
EIGHT_BIT = {"transformers": "4.22", "bitsandbytes": "", "accelerate": ""}
ADAPTER = {"transformers": "4.33", "peft": "0.5"}
GROUPED_QUERY = {"transformers": "4.31", "tgi": "0.9.3"}
SAFETENSORS = {"transformers": "4.23", "safetensors": ""}
# By the type in rope_scaling. Older versions accept only `type` and `factor`.
ROPE_TYPES: dict[str, MinVersions] = {
    "llama3": {"transformers": "4.43", "tgi": "2.2"},
    "yarn": {"transformers": "4.43"},
    "longrope": {"transformers": "4.43"},
}
# Version 4 reads rope_theta and rope_scaling only, and silently takes their defaults.
ROPE_PARAMETERS = {"transformers": "5.0"}
# Each transformers pins tokenizers to one minor version, so transformers is what to upgrade.
MERGES_AS_PAIRS = {"transformers": "4.45", "tgi": "2.3"}
METASPACE_SCHEME = {"transformers": "4.40", "tgi": "2.0.2"}

QUANTIZATIONS: dict[str, MinVersions] = {
    "aqlm": {"transformers": "4.38", "aqlm": ""},
    "awq": {"transformers": "4.35", "autoawq": "", "accelerate": "", "tgi": "1.1"},
    "compressed-tensors": {"transformers": "4.45", "compressed-tensors": "", "tgi": "2.4.1"},
    "eetq": {"transformers": "4.41", "eetq": ""},
    "fbgemm_fp8": {"transformers": "4.43", "fbgemm-gpu": ""},
    "fp8": {"transformers": "4.49", "accelerate": ""},
    "gptq": {"transformers": "4.32", "optimum": "", "gptqmodel": ""},
    "hqq": {"transformers": "4.41", "hqq": ""},
    "mxfp4": {"transformers": "4.55", "accelerate": ""},
    "torchao": {"transformers": "4.45", "torchao": ""},
}
# Packages that serve in place of another.
ALTERNATIVES = {"gptqmodel": "auto-gptq", "autoawq": "gptqmodel"}
NEED_TIMM = ("timm_wrapper", "timm_backbone", "gemma3n")
# The image processors that have no Pillow backend. Pixtral has one, but imports torchvision too.
_NEED_TORCHVISION = (
    "Apertus1p5 CHMv2 Cohere2Vision DINOv3ViT DepthPro Gemma4Unified Inkling Inkling2 Kimi_K25 "
    "Lfm2Vl Llama4 MiniCPMOcr MiniMaxM3VL Molmo2 MuseGlimmer NemotronH_Omni_Reasoning_V3 NeoMME "
    "PI0 PPDocLayoutV2 PPDocLayoutV3 PPDocLayoutV4 PPFormulaNet PPLCNet PPOCRV5ServerDet "
    "PPOCRV5ServerRec PPOCRV6SmallRec PerceptionLM Phi4Multimodal Pixtral RfDetr SLANeXt Sam2 "
    "Sam3 Sapiens2 Step3p7 Tipsv2 Tipsv2Dpt UVDoc UltraVBert UnlimitedOcr Vivit "
)
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")

TGI_MODEL_TYPES = {
    "mistral": "1.1",
    "mixtral": "1.3",
    "gemma": "1.4.2",
    "qwen2": "1.4.3",
    "starcoder2": "1.4.3",
    "llava_next": "2.0",
    "phi3": "2.0.2",
    "gemma2": "2.1.1",
    "mllama": "2.3.1",
    "qwen2_vl": "2.4.1",
    "gemma3": "3.2",
    "gemma3_text": "3.2",
    "llama4": "3.2.2",
    "qwen3": "3.3",
}

# By general.architecture, the first llama-cpp-python whose llama.cpp has it.
LLAMA_CPP_PYTHON = {
    "gemma2": "0.2.80",
    "gemma3": "0.3.8",
    "llama4": "0.3.9",
    "qwen3": "0.3.9",
    "qwen3moe": "0.3.9",
    "gemma3n": "0.3.10",
    "gpt-oss": "0.3.15",
}

# peft refuses a key of adapter_config.json that it does not know, from the first of these
# versions until the second. Keys that came later still are not listed.
STRICT_PEFT = ("0.6", "0.14")
LORA_KEYS = {
    "0.6": "peft_type auto_mapping base_model_name_or_path revision task_type inference_mode r "
    "target_modules lora_alpha lora_dropout fan_in_fan_out bias modules_to_save "
    "init_lora_weights layers_to_transform layers_pattern rank_pattern alpha_pattern",
    "0.7": "megatron_config megatron_core loftq_config",
    "0.8": "use_rslora",
    "0.9": "use_dora",
    "0.10": "layer_replication",
    "0.12": "runtime_config",
}

# Keywords of from_pretrained and pipeline.
LOADING_KEYWORDS: dict[str, MinVersions] = {
    "attn_implementation": {"transformers": "4.36"},
    "device_map": {"transformers": "4.20", "accelerate": ""},
    "gguf_file": {"transformers": "4.41", "gguf": ""},
    "use_flash_attention_2": {"transformers": "4.34", "flash-attn": ""},
}
DTYPE_KEYWORD = {"transformers": "4.56"}
METHODS: dict[str, MinVersions] = {
    "apply_chat_template": {"transformers": "4.34"},
    "merge_and_unload": {"peft": "0.3"},
    "torch.compile": {"torch": "2.0"},
    "torch.inference_mode": {"torch": "1.9"},
}
KEYWORDS_REMOVED_IN_5 = {
    "load_in_4bit": "Pass quantization_config=BitsAndBytesConfig(load_in_4bit=True) instead.",
    "load_in_8bit": "Pass quantization_config=BitsAndBytesConfig(load_in_8bit=True) instead.",
    "use_auth_token": "Rename it to token.",
    "use_flash_attention_2": "Pass attn_implementation='flash_attention_2' instead.",
    "from_tf": "Load the model once with transformers 4, and save it as safetensors.",
}
METHODS_REMOVED_IN_5 = dict.fromkeys(
    ("encode_plus", "batch_encode_plus"), "Call the tokenizer itself, with the same arguments."
)
REPLACEMENTS = {
    "AdamW": "torch.optim.AdamW",
    "AutoModelForVision2Seq": "AutoModelForImageTextToText",
    "AutoModelWithLMHead": "AutoModelForCausalLM or AutoModelForSeq2SeqLM",
    "Conversation": "a list of messages",
}
# Moorage puts these back for a script.
RESTORED_NAMES = (
    "AutoModelForVision2Seq",
    *(task.removed_pipeline for task in TASKS.values() if task.removed_pipeline),
)

# For each package, the minimum Python from each of its versions on.
LEAST_PYTHON = {
    "accelerate": {"0.10": "3.7", "0.21": "3.8", "1.1": "3.9", "1.11": "3.10"},
    "numpy": {"1.20": "3.7", "1.22": "3.8", "1.25": "3.9", "2.1": "3.10", "2.3": "3.11"},
    "pandas": {"1.2": "3.7", "1.4": "3.8", "2.1": "3.9", "3.0": "3.11"},
    "peft": {"0.1": "3.7", "0.4": "3.8", "0.14": "3.9", "0.18": "3.10"},
    "scikit-learn": {"1.0": "3.7", "1.1": "3.8", "1.4": "3.9", "1.7": "3.10"},
    "scipy": {"1.6": "3.7", "1.8": "3.8", "1.11": "3.9", "1.14": "3.10", "1.16": "3.11"},
    "torch": {"1.11": "3.7", "2.0": "3.8", "2.5": "3.9", "2.9": "3.10"},
}
# For each Python, the first version with a wheel. For transformers, tokenizers decides.
FIRST_WHEELS = {
    "3.10": {"torch": "1.11", "transformers": "4.16"},
    "3.11": {"torch": "1.13", "transformers": "4.16"},
    "3.12": {"torch": "2.2", "numpy": "1.26", "tokenizers": "0.14", "transformers": "4.34"},
}


class Conflict(NamedTuple):
    """Two packages that pip installs together, and that then fail."""

    one: str
    other: str
    reason: str
    remedy: str


_NO_CACHED_DOWNLOAD = "it imports cached_download, which huggingface-hub 0.26 removed"
CONFLICTS = (
    Conflict("numpy>=2", "torch<2.3", "that torch was built for numpy 1", "numpy<2"),
    Conflict(
        "sentence-transformers<2.3",
        "huggingface-hub>=0.26",
        _NO_CACHED_DOWNLOAD,
        "sentence-transformers>=3",
    ),
    Conflict("diffusers<0.29", "huggingface-hub>=0.26", _NO_CACHED_DOWNLOAD, "diffusers>=0.29"),
    Conflict("peft>=0.14", "transformers<4.43", "it imports EncoderDecoderCache", "peft<0.14"),
    Conflict("peft>=0.18", "transformers<4.52", "it imports modeling_layers", "peft<0.18"),
    Conflict("peft>=0.15,<0.18", "transformers>=5", "it imports HybridCache", "peft>=0.18"),
)
# MLflow's transformers flavor names pipelines that transformers 5 removed, before this version.
MLFLOW_FOR_TRANSFORMERS_5 = "3.10"


def needs_torchvision(processor_configs: Iterable[Mapping[str, Any]]) -> bool:
    parts = (each.get("image_processor") or each for each in processor_configs)
    kinds = (str(each.get("image_processor_type")) for each in parts if isinstance(each, dict))
    return any(kind.partition("ImageProcessor")[0] in _NEED_TORCHVISION.split() for kind in kinds)
