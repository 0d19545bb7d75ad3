"""How fast this machine could be on a workload, if only its hardware set the pace."""

import time
from collections.abc import Callable

import torch
import transformers
from workload import NEW_TOKENS, Conversation

from moorage.engines.transformers import prepack
from moorage.planning.machine import cpu_has_bfloat16


def _best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(12):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def measure() -> tuple[float, float]:
    """Operations a second in a product of the engines' dtype, and bytes read a second."""
    dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    square, long = torch.randn(2048, 2048).to(dtype), torch.ones(2**28)
    # Which of torch's libraries is the fastest depends on the maker of the CPU.
    kernel = prepack.choose_kernel(weight := square.bfloat16().to(dtype))
    packed = kernel(weight, None)
    product = min(map(_best_seconds, (lambda: square @ square, lambda: packed.multiply(square))))
    return 2 * 2048**3 / product, long.nbytes / _best_seconds(long.sum)


def tokens_per_second(
    name: str, work: list[Conversation], clients: int, operations: float, bandwidth: float
) -> float:
    """Prompts are matrix work alone. A step reads the 16-bit weights and the caches once."""
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoded = tokenizer.apply_chat_template(work, add_generation_prompt=True)["input_ids"]
    prompt = sum(map(len, encoded)) / len(work)
    in_layers = sum(weight.numel() for weight in model.model.layers.parameters())
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    token_bytes = cached * (2 if cpu_has_bfloat16() else 4)
    step_bytes = 2 * model.num_parameters() + clients * (prompt + NEW_TOKENS / 2) * token_bytes
    seconds = clients * prompt * 2 * in_layers / operations + NEW_TOKENS * step_bytes / bandwidth
    return clients * NEW_TOKENS / seconds
