"""The options that go with a model, wherever one is named."""

from dataclasses import dataclass
from typing import Literal

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["nf4", "int8"]


@dataclass(frozen=True, slots=True)
class ModelOptions:
    model: str
    adapter: tuple[str, ...] = ()
    base: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    task: str | None = None
    dtype: DType = "auto"
    quantize: Quantization | None = None
    max_context: int | None = None
    engine: str = "auto"
    max_batch: int = 32
    cache_memory: int | None = None
    mmproj: str | None = None
    llama_server: str | None = None
    vllm: str | None = None
    tensor_parallel: int | None = None
    draft: str | None = None
    # These two have no flag: they come from TGI's variables.
    max_input: int | None = None
    max_gpus: int | None = None
