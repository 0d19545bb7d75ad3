"""Libraries that are absent or do not agree, as Python, pip, conda and the libraries report it."""

from moorage.catalog.problems.versions import RELATIVE_IMPORT
from moorage.catalog.signature import Rank, Signature

SIGNATURES = (
    Signature(
        "missing-library",
        """
        No module named {peft}
        No package metadata was found for {bitsandbytes}
        packages that were not found in your environment: {einops}
        requires the {SentencePiece} library but it was not found
        """,
        fix="Add the package that provides `{}` to code/requirements.txt, or to pip_requirements"
        " for MLflow. If it is your own module, pack it with the model; if it is part of a "
        "package, pin a version that has it.",
    ),
    Signature(
        "missing-library",
        """
        requires Accelerate
        requires the latest version of bitsandbytes
        quantization requires <optimum>
        quantized model requires <auto-awq>
        the package flash_attn seems to be not installed
        Make sure you have sentencepiece installed
        You need to have sentencepiece <or tiktoken> installed
        is required to read a tiktoken file
        At least one of TensorFlow 2.0 or PyTorch should be installed
        PyTorch should be installed
        PyTorch is not installed
        PEFT is not installed
        PEFT backend is required
        ffmpeg was not found
        ffmpeg is not installed
        tesseract is not installed
        but 'hf_transfer' package is not available
        name 'init_empty_weights' is not defined
        Failed to find C compiler
        """,
    ),
    Signature(
        "missing-library",
        "ImportError: <Please> install",
        rank=Rank.LIKELY,
    ),
    Signature(
        "version-conflict",
        """
        numpy.dtype size changed, may indicate binary incompatibility
        A module that was compiled using NumPy 1.x cannot be run in
        numpy.core.multiarray failed to import
        RuntimeError: Numpy is not available
        """,
        fix="Pin numpy<2, or take releases of the compiled packages that were built for NumPy 2.",
    ),
    Signature(
        "version-conflict",
        "operator torchvision::nms does not exist",
        fix="Pin the torchvision that belongs to this torch, or leave both to the container.",
    ),
    Signature(
        "version-conflict",
        "Your currently installed version of Keras is Keras 3",
        fix="Add tf-keras to the requirements. If the model is for PyTorch, set USE_TF=0 instead.",
    ),
    Signature(
        "version-conflict",
        "`rope_scaling` must be a dictionary with",
        fix="Take a newer transformers: Llama 3.1's position scaling needs transformers>=4.43.",
    ),
    Signature(
        "version-conflict",
        "Descriptors cannot <not> be created directly",
        fix="Pin protobuf<3.21, or upgrade the package in the traceback.",
    ),
    Signature(
        "version-conflict",
        "cannot import name 'cached_download' from 'huggingface_hub'",
        fix="Upgrade the package that imports it, or pin huggingface_hub<0.26.",
    ),
    Signature(
        "version-conflict",
        "No module named 'sagemaker.huggingface'",
        fix="Install 'sagemaker<3' where this script runs: the SDK's version 3 lacks that module.",
    ),
    Signature(
        "missing-system-library",
        "ImportError: libGL.so.1: cannot open shared object file",
        fix="Require opencv-python-headless in place of opencv-python, which needs a desktop.",
    ),
    Signature(
        "script-import",
        "attempted relative import with no known parent package",
        fix=RELATIVE_IMPORT.general_fix,
    ),
    Signature(
        "version-conflict",
        "cannot import name {top_k_top_p_filtering} from",
        fix="The installed version has no `{}`. Pin the importing package and the imported one "
        "to the versions with which the model worked (pip freeze there).",
    ),
    Signature(
        "version-conflict",
        """
        module 'transformers<.utils>' has no attribute
        module 'torch<.library>' has no attribute
        module 'huggingface_hub<.constants>' has no attribute
        module 'numpy' has no attribute
        module 'mlflow<.pyfunc>' has no attribute
        is required for a normal functioning of this module
        we now require users to upgrade torch to at least
        You have a version of `bitsandbytes` that is not compatible
        Found an incompatible version of
        apply_chat_template requires jinja2
        were compiled with different CUDA <major> versions
        undefined symbol: <_ZN2at4_ops>
        `rope_scaling`'s <type> field must be
        Unknown RoPE scaling type
        rope scaling type <llama3> is not implemented
        'DynamicCache' object has no attribute
        object has no attribute 'apply_chat_template'
        object has no attribute 'all_tied_weights_keys'
        object has no attribute 'all_special_tokens_extended'
        is already used by a Transformers <config>
        urllib3 v2<.0> only supports OpenSSL
        unsupported pickle protocol
        code() takes at most <16> arguments
        code expected at <least 16> arguments
        code() argument <13> must be str
        SystemError: unknown opcode
        Can't get attribute <'_unpickle_block'> on <module> from
        unsupported operand type(s) for |: 'type' and
        'type' object is not subscriptable
        requires a newer version of Ollama
        You tried to use a model that was created with version
        """,
    ),
    Signature(
        "version-conflict",
        """
        AttributeError: module <'openai'> has no attribute
        __init__() got an unexpected keyword argument
        got an unexpected keyword argument 'use_auth_token'
        got an unexpected keyword argument 'cache_position'
        Failed to import transformers.<models>
        Could not import module <'LlamaModel'>. Are this object's requirements defined correctly
        ImportError: <bad magic number>
        KeyError: 'rope_type'
        cannot be called on meta tensors
        got an unexpected keyword argument 'num_logits_to_keep'
        got an unexpected keyword argument 'logits_to_keep'
        got an unexpected keyword argument 'padding_side'
        got an unexpected keyword argument 'position_embeddings'
        """,
        rank=Rank.LIKELY,
    ),
    Signature(
        "version-conflict",
        """
        mismatches between the model's dependencies and the current Python environment
        dependency resolver does not currently take into account
        Trying to unpickle estimator
        """,
        rank=Rank.WARNING,
    ),
    Signature(
        "library-too-old",
        """
        LoraConfig.__init__() got an unexpected keyword argument
        __init__() got an unexpected keyword argument 'enable_lora'
        __init__() got an unexpected keyword argument 'loftq_config'
        __init__() got an unexpected keyword argument 'layer_replication'
        __init__() got an unexpected keyword argument 'eva_config'
        """,
    ),
    Signature(
        "library-too-old",
        """
        did not match any variant of untagged enum <ModelWrapper>
        unknown pre-tokenizer type
        """,
    ),
    Signature(
        "unknown-architecture",
        "has model type {qwen3} but Transformers does not recognize this architecture",
        fix="Pin a transformers that knows `{}` in the requirements, or take a newer container.",
    ),
    Signature(
        "unknown-architecture",
        """
        Transformers does not recognize this architecture
        Unsupported model type <gemma2>
        Model architectures <['Qwen3ForCausalLM']> are not supported for now
        has no vLLM implementation
        has no SGLang implementation
        unknown model architecture
        Could not start backend: Model is not supported
        has invalid type <39> (NONE)
        unknown projector type
        """,
        fix="Take a newer release of the engine or its container: this one is older than the "
        "model.",
    ),
    Signature(
        "missing-system-library",
        """
        error while loading shared libraries
        cannot open shared object file
        ImportError: <libsndfile.so> cannot open shared object file
        Failed to load shared library
        Shared library with base name <llama> not found
        DLL load failed while importing
        """,
    ),
    Signature(
        "requirements-failed",
        """
        No matching distribution found for {torch==2.1.0+cu118}
        Could not find a version that satisfies the requirement {torch==2.1.0+cu118}
        """,
        fix="No release matches `{}` for this Python and platform. Correct the name or the "
        "version, drop any +cu suffix, or remove the line.",
    ),
    Signature(
        "conflicting-requirements",
        """
        ResolutionImpossible
        have conflicting dependencies
        """,
    ),
    Signature(
        "requirements-failed",
        """
        No solution found when resolving
        ResolvePackageNotFound
        PackagesNotFoundError
        UnsatisfiableError
        ERROR: Invalid requirement
        Could not open requirements file
        requires a different Python
        is not a supported wheel on this platform
        THESE PACKAGES DO NOT MATCH THE HASHES
        Cannot find command 'git'
        """,
        fix="Correct the requirement that is named. `moorage check requirements.txt` finds most "
        "such faults.",
    ),
    Signature(
        "requirements-failed",
        """
        Failed building wheel for
        Could not build wheels for
        Failed to build installable wheels
        metadata-generation-failed
        subprocess-exited-with-error
        failed to install required packages
        CondaEnvException: Pip failed
        Could not install packages due to an
        pip install <requirements> failed
        """,
        fix="Pin a version that has a wheel for the container's Python, so that nothing is "
        "compiled. pip's own error is earlier in the log.",
        rank=Rank.LIKELY,
    ),
    Signature(
        "unknown-container",
        """
        The image <'1.dkr.ecr.us-east-1.amazonaws.com/a:b'> does not exist
        Requested image <a:b> not found
        manifest for <a:b> not found
        Unsupported <huggingface> version: <4.99> You may need to upgrade your SDK
        Unsupported base framework
        Unsupported Python version: <py36> You may need to upgrade your SDK
        Unsupported processor: <cpu> You may need to upgrade your SDK
        Unsupported manifest media type
        exec: "serve": executable file not found
        serve: command not found
        """,
    ),
)
