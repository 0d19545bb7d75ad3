"""Name what went wrong inside the engine."""

from typing import Any

import torch

from moorage.catalog.problems.running import (
    CUDA_FAULT,
    FLOAT16_OVERFLOW,
    NON_FINITE_LOGITS,
    NON_FINITE_WEIGHTS,
    OUT_OF_MEMORY,
)
from moorage.core.findings import EngineLostError, Finding, MoorageError
from moorage.core.wording import cause, some
from moorage.engines.protocol import finding_of


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)


def explain_error(error: BaseException) -> Finding:
    """The finding for requests that `error` has ended. Raises if it has ended the engine too."""
    if isinstance(error, EngineLostError):
        raise error
    if isinstance(error, MoorageError):
        return error.finding
    if is_out_of_memory(error):
        return OUT_OF_MEMORY.finding(detail=cause(error))
    if isinstance(error, RuntimeError) and "CUDA error" in str(error):
        raise EngineLostError(CUDA_FAULT.finding(cause=cause(error))) from error
    return finding_of(error)


def explain_non_finite(model: Any, saved_dtype: str) -> Finding:
    dtype = str(model.dtype).removeprefix("torch.")
    broken = [
        name
        for name, weight in model.named_parameters()
        if weight.is_floating_point() and not weight.isfinite().all()
    ]
    if broken:
        hint = "Training diverged or the file is damaged: use an earlier checkpoint."
        if dtype == "float16" and saved_dtype != "float16":
            hint = f"They may have overflowed in the cast: use --dtype {saved_dtype}. Else: {hint}"
        return NON_FINITE_WEIGHTS.finding(dtype=dtype, names=some(broken), hint=hint)
    if dtype == "float16":
        return FLOAT16_OVERFLOW.finding(saved=saved_dtype)
    if getattr(model, "is_quantized", False):
        hint = "Try it without quantisation."
    elif dtype != "float32":
        hint = "Try --dtype float32."
    else:
        hint = "Check that config.json (its norm epsilon and rope settings) belongs to the weights."
    return NON_FINITE_LOGITS.finding(dtype=dtype, hint=f"The weights are finite. {hint}")
