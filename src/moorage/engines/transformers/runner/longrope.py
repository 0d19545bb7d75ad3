"""LongRoPE, which gives a sequence other frequencies once it is longer than the trained length.

transformers chooses them once for a whole batch, by its largest position. Here each sequence gets
its own, as if it were computed alone and in one piece.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moorage.engines.continuous_batching.scheduler import Chunk

TRAINED_LENGTH = "original_max_position_embeddings"


def trained_length(model: Any) -> int | None:
    """None for a model without LongRoPE."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return int(rope[TRAINED_LENGTH]) if rope.get("rope_type") == "longrope" else None


class LongRope:
    def __init__(self, model: Any, trained: int) -> None:
        self._trained = trained
        self._modules = [m for m in model.modules() if getattr(m, "rope_type", "") == "longrope"]

    @contextmanager
    def applied_to(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        trained = self._trained
        is_long = [len(c.sequence.tokens) > trained for c in chunks for _ in range(c.count)]

        def choose(module: Any, arguments: Any, keywords: Any, _: Any) -> tuple[Tensor, ...]:
            x, positions = chain(arguments, keywords.values())
            short = module.forward(x, positions.clamp(max=trained - 1))
            # One more position, past the trained length, makes it take the long frequencies.
            long = module.forward(x, pad(positions, (0, 1), value=trained))
            rows = torch.tensor(is_long, device=short[0].device)[:, None]
            return tuple(a[..., :-1, :].where(rows, b) for a, b in zip(long, short, strict=True))

        with ExitStack() as hooks:
            for module in self._modules if any(is_long) else ():
                hooks.enter_context(module.register_forward_hook(choose, with_kwargs=True))
            yield
