"""Bring pictures into the continuous batch, through what a vision model gives its own decoder.

A prompt with pictures runs through the model up to the decoder, where its inputs are kept. In each
step the model then runs on token ids as for text, and the kept inputs replace those of the
pictures' tokens. So every model encodes and places its pictures with its own code.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from moorage.engines.continuous_batching.scheduler import Chunk
from moorage.engines.text.input_processor import Prompt
from moorage.engines.transformers.inputs import TensorInputProcessor, for_model
from moorage.engines.transformers.load import LoadedModel
from moorage.engines.transformers.runner.attention import without_masks

# Deepstack adds features to the pictures' tokens after each of the first layers.
_DEEPSTACK, _DEEPSTACK_TOKENS = "deepstack_visual_embeds", "visual_pos_masks"


@dataclass(frozen=True, slots=True)
class EncoderOutput:
    """The decoder's inputs for a prompt, up to the first token after its pictures."""

    length: int
    # `inputs_embeds`, and any other input of [1, tokens, ...].
    per_token: dict[str, Tensor]
    # For M-RoPE, [axes, 1, tokens].
    positions: Tensor | None
    deepstack: list[Tensor]
    deepstack_tokens: Tensor | None

    @classmethod
    def of(cls, prompt: Prompt, inputs: Mapping[str, Any]) -> "EncoderOutput":
        length = min(prompt.placeholders[-1].end + 1, len(prompt.ids))
        per_token = {}
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                if value.shape[:2] == (1, len(prompt.ids)):
                    per_token[name] = value[:, :length].clone()
                elif name not in ("attention_mask", "position_ids"):
                    raise ValueError(f"its decoder takes {name}")
        positions = inputs.get("position_ids")
        positions = (
            positions[..., :length] if positions is not None and positions.ndim == 3 else None
        )
        deepstack = list(inputs.get(_DEEPSTACK) or ())
        return cls(length, per_token, positions, deepstack, inputs.get(_DEEPSTACK_TOKENS))

    def positions_of(self, chunk: Chunk) -> Tensor:
        """The text after the pictures counts on from its first token."""
        assert self.positions is not None
        indices = torch.arange(chunk.offset, chunk.end, device=self.positions.device)
        known = indices.clamp(max=self.length - 1)
        return self.positions[..., known] + (indices - known)


class _ReachedDecoderError(Exception):
    """Ends a forward pass early."""


@contextmanager
def before_forward(module: Any, hook: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Within the block, `hook` may read and change the module's keyword arguments."""

    def call(_: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        hook(keywords)
        return arguments, keywords

    with module.register_forward_pre_hook(call, with_kwargs=True):
        yield


class PictureEncoder:
    def __init__(
        self, loaded: LoadedModel, inputs: Mapping[str | None, TensorInputProcessor], mrope: bool
    ) -> None:
        self._loaded, self._inputs, self._mrope = loaded, inputs, mrope

    def __call__(self, chunk: Chunk, prompt: Prompt) -> None:
        sequence, model = chunk.sequence, self._loaded.model
        # Pictures in a cached prefix are not encoded, unless they move the later positions.
        if sequence.encoder_output or (
            chunk.offset >= prompt.placeholders[-1].end and not self._mrope
        ):
            return

        def keep(inputs: dict[str, Any]) -> None:
            sequence.encoder_output = EncoderOutput.of(prompt, inputs)
            raise _ReachedDecoderError

        inputs = for_model(self._inputs[sequence.adapter].collate([prompt]), model)
        self._loaded.adapters.activate(sequence.adapter)
        with (
            suppress(_ReachedDecoderError),
            without_masks(model),
            before_forward(model.get_decoder(), keep),
        ):
            model(**inputs, use_cache=False)


def insert_pictures(chunks: Sequence[Chunk], inputs: dict[str, Any]) -> None:
    """Change the decoder's inputs for a step, which were made as if it had only text."""
    starts = accumulate((chunk.count for chunk in chunks), initial=0)
    deepstack: list[list[Tensor]] = []
    for chunk, start in zip(chunks, starts, strict=False):
        encoded: EncoderOutput | None = chunk.sequence.encoder_output
        if encoded is None:
            continue
        if encoded.positions is not None:
            if inputs["position_ids"].ndim == 2:
                inputs["position_ids"] = inputs["position_ids"].repeat(len(encoded.positions), 1, 1)
            inputs["position_ids"][..., start : start + chunk.count] = encoded.positions_of(chunk)
        own = slice(chunk.offset, min(chunk.end, encoded.length))
        if own.start >= own.stop:
            continue
        rows = slice(start, start + own.stop - own.start)
        for name, value in encoded.per_token.items():
            inputs[name][:, rows] = value[:, own]
        if (marked := encoded.deepstack_tokens) is not None:
            if not deepstack:
                inputs[_DEEPSTACK_TOKENS] = marked.new_zeros(inputs["inputs_embeds"].shape[:2])
            inputs[_DEEPSTACK_TOKENS][:, rows] = marked[:, own]
            first, end = (int(marked[:, :at].sum()) for at in (own.start, own.stop))
            deepstack.append([features[first:end] for features in encoded.deepstack])
    if deepstack:
        inputs[_DEEPSTACK] = [torch.cat(parts) for parts in zip(*deepstack, strict=True)]
