"""Apply a different LoRA to each token of one forward pass.

A run of many tokens with one adapter, such as a prompt, is multiplied by that adapter's matrices.
The other tokens are multiplied together by the stacked matrices of all their adapters, and a mask
between the two products leaves each token the ranks of its own. So a decoding step costs a layer
three calls, however many adapters it has, and adapters without a request cost nothing.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

# From this many tokens on, two calls of their own cost less than the other adapters' ranks do.
_LONG_RUN = 24
_PROBE_TOKENS = 7


class _Stack(NamedTuple):
    # The shapes are (ranks, inputs) and (ranks, outputs). The scalings are in `lora_b`.
    lora_a: Tensor
    lora_b: Tensor
    # The rank of each stacked adapter in this layer, which is 0 if it does not target the layer.
    ranks: tuple[int, ...]


class _Batch:
    """Which tokens of a forward pass belong to which adapter. None stands for the base model."""

    def __init__(self, keys: Sequence[str | None], stacked: tuple[str, ...]) -> None:
        runs, start = [], 0
        for key, tokens in groupby(keys):
            end = start + len(list(tokens))
            if key:
                runs.append((key, slice(start, end)))
            start = end
        short = [(key, span) for key, span in runs if span.stop - span.start < _LONG_RUN]
        short = short if len(short) > 1 else []
        self.segments = [run for run in runs if run not in short]
        self.masked = slice(short[0][1].start, short[-1][1].stop) if short else None
        self.stacked = _keys_to_stack({key for key, _ in short}, stacked)
        self._slots = [-1] * len(keys)
        for key, span in short:
            self._slots[span] = [self.stacked.index(key)] * (span.stop - span.start)
        self._masks: dict[tuple[tuple[int, ...], torch.device], Tensor] = {}

    def foreign_ranks(self, stack: _Stack) -> Tensor:
        """For each masked token, the stack's ranks that belong to other adapters."""
        assert self.masked
        layout = stack.ranks, stack.lora_a.device
        if layout not in self._masks:
            owners = torch.repeat_interleave(torch.tensor(stack.ranks))
            slots = torch.tensor(self._slots[self.masked])
            self._masks[layout] = (slots[:, None] != owners).to(stack.lora_a.device)
        return self._masks[layout]


def _keys_to_stack(needed: set[str], stacked: tuple[str, ...]) -> tuple[str, ...]:
    """Stacking copies the matrices, so idle adapters stay until they outnumber the busy ones."""
    kept = {*stacked, *needed}
    return tuple(sorted(needed if needed and len(kept) > 2 * len(needed) else kept))


class _Layer:
    """One of PEFT's LoRA layers, whose matrices this reads in place."""

    def __init__(self, layer: Any, keys: Collection[str]) -> None:
        self._base_layer = layer.base_layer
        self._weights = {
            key: (layer.lora_A[key].weight.data, layer.lora_B[key].weight.data.T, scaling)
            for key, scaling in layer.scaling.items()
            if key in keys
        }
        self._dtype = next(iter(self._weights.values()))[0].dtype
        self._stacked: tuple[str, ...] = ()
        self._stack: _Stack | None = None

    def forward(self, batch: _Batch, x: Tensor) -> Tensor:
        result: Tensor = self._base_layer(x).contiguous()
        inputs, outputs = x.flatten(0, -2).to(self._dtype), result.flatten(0, -2)
        for key, span in batch.segments:
            if key in self._weights:
                lora_a, lora_b, scaling = self._weights[key]
                _add_product(outputs[span], linear(inputs[span], lora_a), lora_b, scaling)
        if batch.masked and (stack := self._stack_of(batch.stacked)):
            # Multiplying by zero would let one adapter's NaN reach the others' tokens.
            shrunk = linear(inputs[batch.masked], stack.lora_a)
            shrunk.masked_fill_(batch.foreign_ranks(stack), 0)
            _add_product(outputs[batch.masked], shrunk, stack.lora_b, 1)
        return result

    def _stack_of(self, keys: tuple[str, ...]) -> _Stack | None:
        if keys != self._stacked:
            self._stack, self._stacked = None, ()
            if weights := [self._weights[key] for key in keys if key in self._weights]:
                self._stack = _Stack(
                    torch.cat([lora_a for lora_a, _, _ in weights]),
                    torch.cat([lora_b * scaling for _, lora_b, scaling in weights]),
                    tuple(len(self._weights[k][0]) if k in self._weights else 0 for k in keys),
                )
            self._stacked = keys
        return self._stack


def _add_product(outputs: Tensor, shrunk: Tensor, lora_b: Tensor, scaling: float) -> None:
    """As in PEFT, the update keeps the adapter's precision until it is added."""
    if outputs.dtype == shrunk.dtype:
        outputs.addmm_(shrunk, lora_b, alpha=scaling)
    else:
        outputs.add_(shrunk @ lora_b, alpha=scaling)


class MultiLora:
    """Takes over PEFT's layers for the length of `route`, and leaves them to PEFT otherwise."""

    def __init__(self, model: Any, candidates: Collection[str]) -> None:
        """`candidates` are PEFT's keys of the adapters that consist of LoRA matrices alone."""
        from peft.tuners.lora import LoraLayer

        layers: list[Any] = [each for each in model.modules() if isinstance(each, LoraLayer)]
        rows = _rows_seen(model, layers)
        # A head or an expert is given only some of the tokens, and cannot tell which.
        per_token = [each for each in layers if _is_linear(each) and rows[each] <= {_PROBE_TOKENS}]
        apart = {key for layer in {*layers} - {*per_token} for key in layer.scaling}
        self.keys = {*candidates} - apart
        self._batch: _Batch | None = None
        self._stacked: tuple[str, ...] = ()
        for layer in per_token:
            if rows[layer] and self.keys & layer.scaling.keys():
                layer.forward = partial(self._forward, _Layer(layer, self.keys), layer.forward)

    @contextmanager
    def route(self, keys: Sequence[str | None]) -> Iterator[None]:
        """`keys` has the adapter of each token of the forward pass."""
        self._batch = _Batch(keys, self._stacked)
        self._stacked = self._batch.stacked
        try:
            yield
        finally:
            self._batch = None

    def _forward(self, layer: _Layer, peft_forward: Any, *args: Any, **kwargs: Any) -> Any:
        return layer.forward(self._batch, *args) if self._batch else peft_forward(*args, **kwargs)


def _is_linear(layer: Any) -> bool:
    """PEFT's classes for plain and quantised matrices all have this word in their names."""
    return "Linear" in type(layer).__name__


def _rows_seen(model: Any, layers: Sequence[Any]) -> dict[Any, set[int]]:
    """How many rows each layer is given in a pass over a few tokens. A vision tower gets none."""
    rows: dict[Any, set[int]] = {layer: set() for layer in layers}

    def record(layer: Any, args: tuple[Any, ...]) -> None:
        rows[layer].add(args[0].shape[:-1].numel() if len(args) == 1 else 0)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record))
        ids = torch.arange(_PROBE_TOKENS, device=model.device)[None]
        model(input_ids=ids, use_cache=False, logits_to_keep=1)
    return rows
