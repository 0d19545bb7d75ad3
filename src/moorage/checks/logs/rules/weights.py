"""Damaged or absent weights, as transformers, safetensors, torch and llama.cpp report them."""

from moorage.checks.logs.rule import LogRule, Rank, Signature

LFS_POINTER = LogRule(
    "lfs-pointer",
    Signature(
        "You seem to have cloned a repository without having git-lfs installed",
        "invalid load key, 'v'",
        "Unsupported operand 118",
        "invalid magic characters 'vers'",
        "version https://git-lfs.github.com/spec/v1",
    ),
    Signature(
        "deserializing header: HeaderTooLarge",
        "deserializing header: header too large",
        "Error while deserializing: header too large",
        "SafeTensor(HeaderTooLarge)",
        caveat="No header is really too large: the file is not safetensors at all. A saved error "
        "page reads the same.",
    ),
)
TRUNCATED_WEIGHTS = LogRule(
    "truncated-weights",
    Signature(
        "MetadataIncompleteBuffer",
        "incomplete metadata, file not fully covered",
        "Error while deserializing header: *",
        "Error while deserializing: *",
        "InvalidHeaderLength",
        "PytorchStreamReader failed *",
        "failed finding central directory",
        "unexpected EOF, expected * more bytes",
        "pickle data was truncated",
        "UnpicklingError: invalid load key",
        "Invalid magic number; corrupt file",
        "Unable to load weights from pytorch checkpoint file",
        "The state dictionary of the model you are trying to load is corrupted",
        "data is not within the file bounds",
        "unexpectedly reached end of file",
        "Consistency check failed: file should be of size",
        "INVALID_PROTOBUF",
        "Unable to open file (* file",
    ),
    Signature(
        "EOFError: Ran out of input",
        "BadZipFile: File is not a zip file",
        rank=Rank.LIKELY,
    ),
)
MISSING_SHARD = LogRule(
    "missing-shard",
    Signature(
        "No such file or directory: *00001-of-*",
        "No such file or directory: *-of-*.safetensors",
        "No such file or directory: *-of-*.bin",
        "does not appear to have a file named *-of-*",
        "does not appear to have files named *-of-*",
        "Can't find a checkpoint index",
    ),
)
MISSING_WEIGHTS = LogRule(
    "missing-weights",
    Signature(
        "no file named * found in directory",
        "no file named pytorch_model.bin",
        "no file named model.safetensors",
        "no file named diffusion_pytorch_model",
        "does not appear to have a file named pytorch_model.bin",
        "does not appear to have a file named model.safetensors",
        "No such file or directory: *.safetensors",
        "No such file or directory: *pytorch_model.bin",
        "No * weights found for model",
        "No local weights found in",
        "Cannot find any model weights with",
        "Can't load weights for",
        "Could not start backend: * does not exist",
        "there is a file for * weights",
    ),
)
WRONG_WEIGHT_FORMAT = LogRule(
    "wrong-weight-format",
    Signature(
        "The safetensors archive passed at * does not contain the valid metadata",
        "Incompatible safetensors file. File metadata is not",
        "Unknown quantization type, got",
        "Unknown quantization method",
        "Cannot find the config file for *",
        "Cannot load * weight, make sure the model is already quantized",
        "Supplied state dict for * does not contain `bitsandbytes__",
        "The input size is not aligned with the quantized weight shape",
        "Unsupported model IR version",
        "GGUF model with architecture * is not supported yet",
    ),
)
UNINITIALISED_WEIGHTS = LogRule(
    "uninitialised-weights",
    Signature(
        "Missing key(s) in state_dict",
        "Error(s) in loading state_dict for * Missing key(s) in state_dict",
        "weight * does not exist",
        "Following weights were not initialized from checkpoint",
        "missing tensor 'blk",
        "missing tensor 'token_embd",
        "missing tensor 'output",
        "cannot find tensor *",
        "check_tensor_dims: tensor * not found",
    ),
    Signature(
        "were not initialized from the model checkpoint",
        "newly initialized because missing from the checkpoint",
        rank=Rank.WARNING,
    ),
)
WEIGHT_SHAPE_MISMATCH = LogRule(
    "weight-shape-mismatch",
    Signature(
        "size mismatch for *: copying a param",
        "Trying to set a tensor of shape ** in",
        "Unexpected key(s) in state_dict",
        "There is no module or parameter named",
        "You may consider adding `ignore_mismatched_sizes=True`",
        "You set `ignore_mismatched_sizes` to `False`",
        "Attempted to load weight * into parameter",
        "has wrong shape; expected",
        "wrong number of tensors; expected",
        "doesn't match with shape of tensor",
    ),
    Signature(
        "KeyError: *layers.*.weight",
        "KeyError: *layers.*.qweight",
        "KeyError: 'lm_head",
        "Error(s) in loading state_dict for",
        rank=Rank.LIKELY,
    ),
)
EMPTY_TENSORS = LogRule(
    "empty-tensors",
    Signature("size mismatch for *: copying a param with shape torch.Size([0]) from checkpoint"),
)
UNSAFE_PICKLE = LogRule(
    "unsafe-pickle",
    Signature(
        "Weights only load failed",
        "Unsupported global: GLOBAL",
    ),
)
OLD_GGML_FORMAT = LogRule(
    "old-ggml-format",
    Signature(
        "invalid magic characters 'tjgg'",
        "invalid magic characters 'lmgg'",
        "invalid magic number 67676a74",
        "GGUFv1 is no longer supported",
        "unknown (magic, version) combination",
        "too old, regenerate your model files",
        "this format is no longer supported",
        "REMOVED, use Q4_0 with runtime repacking",
    ),
)
NOT_GGUF = LogRule(
    "not-gguf",
    Signature(
        "invalid magic characters",
        "invalid magic number",
        "invalid model file * (bad magic)",
        "failed to read magic",
        "GGUF magic invalid",
    ),
)
MISSING_GGUF_PART = LogRule(
    "missing-gguf-part",
    Signature(
        "failed to load GGUF split from",
        "illegal split file",
        "invalid split count",
    ),
)
PROJECTOR_MISMATCH = LogRule(
    "projector-mismatch", Signature("mismatch between text model ** and mmproj")
)
WRONG_GGUF_ROLE = LogRule(
    "wrong-gguf-role",
    Signature(
        "CLIP cannot be used as main model",
        "unknown model architecture: 'clip'",
    ),
)
LOAD_FAILED = LogRule(
    "load-failed",
    Signature(
        "Could not load model * with any of the following classes",
        fix="Run `moorage check` on the archive, or call the model class's from_pretrained on the "
        "folder to see the real exception.",
        caveat="This message misleads: pipeline() hides the real exception behind it, often a "
        "missing shard or a transformers that is too old. If your model_fn does not call "
        "pipeline(), your script was not in effect.",
        rank=Rank.LIKELY,
    ),
    Signature(
        "error loading model: *",
        "Failed to load model from file",
        "llama_model_load_from_file_impl: failed to load model",
        "Can't load the model for",
        "Could not load Llama model from path",
        "null result from llama cpp",
        fix="Run `moorage check` on the model. With llama-cpp-python, pass verbose=True to see "
        "the reason.",
        rank=Rank.LIKELY,
    ),
)
