"""Memory, processors and dtypes, as torch, CUDA, the engines and the kernel report them."""

from moorage.catalog.problem import Problem
from moorage.checks.logs.rule import LogRule, Rank, Signature

OUT_OF_MEMORY = LogRule(
    "out-of-memory",
    Signature(
        "CUDA out of memory",
        "HIP out of memory",
        "MPS backend out of memory",
        "CUDA error: out of memory",
        "OutOfMemoryError",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "ErrorOutOfDeviceMemory",
        "cudaMalloc failed",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "OOM when allocating tensor",
        "DefaultCPUAllocator: ** memory",
        "Cannot allocate memory",
        "std::bad_alloc",
        "MemoryError: *",
        "Out of memory: Killed process",
        "Reason: OOMKilled",
        "ran out of memory",
        "due to insufficient memory",
        "due to memory * exceeded",
        "Please use an instance type with more memory",
        "Some modules are dispatched on the CPU or the disk",
        "You are trying to offload the whole model to the disk",
        "had weights offloaded to the disk",
        "We need an `offload_dir` to dispatch this model",
        "failed to allocate * buffer",
        "unable to allocate * buffer",
        "not enough space in the context's memory pool",
        "model requires more system memory",
        "Free memory on device ** on startup is less than desired",
        "The paging file is too small",
        "Exceeded * memory limit",
        fix="Load the model in 16 bits or quantised, run one worker, or take an instance with "
        "more memory. `moorage check MODEL --instance TYPE` shows the sum.",
    ),
    Signature(
        "Not enough memory to handle * tokens",
        "No available memory for the cache blocks",
        "is larger than the maximum number of tokens that can be stored in KV cache",
        "KV cache is needed, which is larger than the available",
        "Not enough memory. Please try to increase --mem-fraction-static",
        "failed to allocate * for kv cache",
        fix="Lower the token limits (MAX_BATCH_PREFILL_TOKENS and MAX_TOTAL_TOKENS for TGI, "
        "--max-model-len for vLLM), or take a larger GPU.",
    ),
    Signature(
        "out of memory",
        "not enough memory",
        "insufficient memory",
        "The Python kernel is unresponsive",
        "Your session crashed after using all available RAM",
        "Failed to create llama_context",
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "Cannot copy out of meta tensor",
        fix="Load the model in 16 bits or quantised, or take a machine with more memory.",
        rank=Rank.LIKELY,
    ),
)
WORKER_KILLED = LogRule(
    "worker-killed",
    Signature(
        "was sent SIGKILL! Perhaps out of memory",
        "was sent SIGKILL",
        "was sent code 137",
        "signaled to shutdown with signal 9",
        "terminated due to signal 9",
        "exit code * 137",
        "exited with * 137",
        "exit status 137",
        "Signals.SIGKILL: 9",
        "signal: killed",
        "Killed ** python",
        fix="Run one worker, load the model in 16 bits or quantised, or take a machine with more "
        "memory.",
    ),
)
SHARED_MEMORY_SMALL = LogRule(
    Problem(
        "shared-memory-small",
        "capacity",
        "The container's shared memory is too small.",
        "Start it with --shm-size 1g or more.",
    ),
    Signature(
        "insufficient shared memory",
        "Error while creating shared memory segment",
        "Bus error (core dumped)",
    ),
)
DISK_FULL = LogRule(
    "disk-full",
    Signature(
        "No space left on device",
        "Disk quota exceeded",
        "Not enough * disk space",
        "due to insufficient disk",
        "Model size ** exceeds",
        "Image size * is greater than supported size",
        fix="Give the endpoint a larger volume or an instance with local NVMe, keep HF_HOME under "
        "/tmp, or pack only one format of the weights.",
    ),
)
OVERLOADED = LogRule(
    "overloaded",
    Signature(
        "Model is overloaded",
        "Too many concurrent requests",
        "maximum pending requests exceeded",
        "No worker is available to serve request",
        fix="Send fewer requests at once, or add instances.",
    ),
)
ILLEGAL_INSTRUCTION = LogRule(
    "illegal-instruction",
    Signature(
        "Illegal instruction",
        "was sent code 132",
        "was sent SIGILL",
        "signaled to shutdown with signal 4",
        "terminated due to signal 4",
        "exit code * 132",
        "exited with * 132",
        "exit status 132",
        "Signals.SIGILL",
        "0xc000001d",
        "Windows Error -1073741795",
        "compiled to use * instructions, but these aren't available",
        fix="Install a build that suits any CPU: for llama-cpp-python, "
        "CMAKE_ARGS=-DGGML_NATIVE=OFF. For a GGUF file, `moorage pack` compiles nothing.",
    ),
)
GLIBC_TOO_OLD = LogRule(
    Problem(
        "glibc-too-old",
        "hardware",
        "A binary was built for another C or C++ library than the system has.",
        "Use a newer base image, or a wheel built for this one.",
    ),
    Signature(
        "version `GLIBC_2.*' not found",
        "version `GLIBCXX_3.*' not found",
        "version `CXXABI_1.*' not found",
        "libc.musl-x86_64.so.1: cannot open shared object file",
    ),
)
WRONG_PROCESSOR = LogRule(
    "wrong-processor",
    Signature(
        "exec format error",
        "but is an incompatible architecture",
        "wrong ELF class",
        "invalid ELF header",
    ),
)
GPU_TOO_OLD = LogRule(
    "gpu-too-old",
    Signature(
        "only supports Ampere GPUs or newer",
        "is not supported for the current GPU",
        "only supported on GPUs with compute capability",
        "only supported on devices with compute capability",
        "GPU with CUDA capability ** is not supported",
        "no kernel image is available for execution on the device",
        "PyTorch no longer supports this GPU because it is too old",
        "Runtime compute cap * is not compatible with compile time compute cap",
        "Current CUDA Device does not support bfloat16",
        "requires .target sm_80 or higher",
        "CUDA error: invalid device function",
        "requires Flash Attention enabled models",
        "requires flash attn v2",
        "Expected is_sm90",
        "Expected is_sm80",
        "fp8e4nv ** not supported",
        "out of resource: shared memory",
        "cublasLt ran into an error",
    ),
)
GPU_TOO_NEW = LogRule(
    "gpu-too-new", Signature("is not compatible with the current PyTorch installation")
)
DRIVER_TOO_OLD = LogRule(
    "driver-too-old",
    Signature(
        "The NVIDIA driver on your system is too old",
        "CUDA driver version is insufficient for CUDA runtime version",
        "unsupported display driver / cuda driver combination",
        "forward compatibility was attempted on non supported HW",
        "the provided PTX was compiled with an unsupported toolchain",
        "unsatisfied condition: cuda",
        "Driver/library version mismatch",
        "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    ),
)
NO_GPU = LogRule(
    "no-gpu",
    Signature(
        "Found no NVIDIA driver on your system",
        "No CUDA GPUs are available",
        "no CUDA-capable device is detected",
        "Torch not compiled with CUDA enabled",
        "Attempting to deserialize object on a CUDA device",
        "No GPU found. A GPU is needed",
        "GPU is required to *",
        "CUDA is required but not available for bitsandbytes",
        "CUDA Setup failed despite GPU being available",
        "libcuda.so.1: cannot open shared object file",
        "could not select device driver",
        "Failed to infer device type",
        "quantization is not available on CPU",
        "Flash Attention 2 is not available on CPU",
    ),
    Signature("bitsandbytes was compiled without GPU support", rank=Rank.WARNING),
)
GPU_COUNT = LogRule(
    Problem(
        "gpu-count",
        "settings",
        "The number of GPUs asked for suits neither the machine nor the model.",
        "Set SM_NUM_GPUS or the tensor parallel size to a count that exists and divides the "
        "attention heads; 1 if the model cannot be sharded.",
    ),
    Signature(
        "CUDA error: invalid device ordinal",
        "The number of required GPUs exceeds the total number of available GPUs",
        "is larger than the number of available GPUs",
        "must be divisible by tensor parallel size",
        "must be divisible by `num_shards`",
        "sharded is not supported for",
        "`sharded` is true but ** CUDA devices",
        "GPU devices are not enough to run",
    ),
)
CUDA_FAULT = LogRule(
    "cuda-fault",
    Signature("CUDA error: an illegal instruction was encountered"),
    Signature(
        "an illegal memory access was encountered",
        "uncorrectable ECC error",
        "CUDA error: unspecified launch failure",
        "NCCL error",
        "CUDA unknown error",
        "was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm",
        "cuDNN error: *",
        "CUDA error: operation not supported",
        "peer access is not supported between these two devices",
        rank=Rank.LIKELY,
    ),
)
NON_FINITE_LOGITS = LogRule(
    "non-finite-logits",
    Signature(
        "probability tensor contains either `inf`, `nan` or element < 0",
        "invalid multinomial distribution",
        "Out of range float values are not JSON compliant",
        "NaN * in * logits",
        "cannot be converted to type at::Half without overflow",
        "cannot be converted to type c10::Half without overflow",
        fix="Load the model in its own dtype (bfloat16) or float32, not float16, and keep "
        "temperature above 0. If it is spread over several GPUs, try one: copies between them may "
        "be corrupt.",
    ),
)
DTYPE_MISMATCH = LogRule(
    Problem(
        "dtype-mismatch",
        "numerics",
        "An operation met a dtype that it does not support, or two different ones.",
        "Use float32 on a CPU, and cast the inputs and any adapter to the model's dtype.",
    ),
    Signature(
        "not implemented for 'Half'",
        "not implemented for 'BFloat16'",
        "expected scalar type * but found",
        "mat1 and mat2 * have the same dtype",
        "expected m1 and m2 to have the same dtype",
        "Input type * and * type * should be the same",
        "Expected query, key, and value to have the same dtype",
        "FlashAttention only support fp16 and bf16",
        "Got unsupported ScalarType BFloat16",
        "is not supported for quantization method",
        "does not support float16",
        "must have the same dtype, but got",
    ),
)
