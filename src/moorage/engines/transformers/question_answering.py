"""Extractive and visual question answering, whose pipelines transformers 5 removed.

Both are called with a list, and answer in the shapes of transformers 4.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moorage.catalog.problems.payload import INVALID_PAYLOAD
from moorage.engines.media import decode_image
from moorage.engines.text.processors import Processors

_WINDOWS_AT_ONCE = 16


class QuestionAnsweringPipeline:
    def __init__(self, model: Any, processors: Processors, context: int) -> None:
        self.model, self.tokenizer, self._context = model, processors.tokenizer, context

    def __call__(
        self,
        pairs: list[dict[str, str]],
        *,
        top_k: int | None = 1,
        doc_stride: int | None = None,
        max_answer_len: int = 15,
        max_seq_len: int = 384,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
        batch_size: int = 1,
    ) -> list[Any]:
        top_k, width = top_k or 1, min(max_seq_len, self._context)
        stride = min(width // 2, 128) if doc_stride is None else doc_stride
        windows = self._windows(pairs, width, stride)
        found: list[list[dict[str, Any]]] = [[] for _ in pairs]
        no_answer = [1.0] * len(pairs)
        for index, (starts, ends) in enumerate(self._probabilities(windows)):
            sample = windows["overflow_to_sample_mapping"][index]
            no_answer[sample] = min(no_answer[sample], float(starts[0] * ends[0]))
            starts[0] = ends[0] = 0
            scores = torch.outer(starts, ends).triu().tril(max_answer_len - 1).flatten()
            for score, place in zip(*scores.topk(min(top_k, len(scores))), strict=True):
                if score > 0:
                    first, last = divmod(int(place), len(starts))
                    start, end = _character_span(windows[index], first, last, align_to_words)
                    text = pairs[sample]["context"][start:end]
                    found[sample].append(
                        {"score": float(score), "start": start, "end": end, "answer": text}
                    )
        for answers, score in zip(found, no_answer, strict=True):
            if handle_impossible_answer or not answers:
                answers.append({"score": score, "start": 0, "end": 0, "answer": ""})
            answers.sort(key=lambda answer: -answer["score"])
        return [answers[0] if top_k == 1 else answers[:top_k] for answers in found]

    def _windows(self, pairs: list[dict[str, str]], width: int, stride: int) -> Any:
        questions = [pair["question"] for pair in pairs]
        question_tokens = max(len(self.tokenizer.encode(question, "a")) for question in questions)
        if question_tokens + stride >= width:
            raise INVALID_PAYLOAD.error(
                reason=f"A question of {question_tokens} tokens and a doc_stride of {stride} "
                f"leave no room for the context in a window of {width}.",
                hint="Shorten the question, lower doc_stride or raise max_seq_len.",
            )
        return self.tokenizer(
            questions,
            [pair["context"] for pair in pairs],
            truncation="only_second",
            max_length=width,
            stride=stride,
            return_overflowing_tokens=True,
            padding=True,
            padding_side="right",
        )

    def _probabilities(self, windows: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """For each window, how likely each token starts and ends the answer."""
        names = [name for name in self.tokenizer.model_input_names if name in windows]
        for first in range(0, len(windows["input_ids"]), _WINDOWS_AT_ONCE):
            rows = slice(first, first + _WINDOWS_AT_ONCE)
            device = self.model.device
            output = self.model(**{n: torch.tensor(windows[n][rows], device=device) for n in names})
            both = torch.stack([output.start_logits, output.end_logits], 1).float().cpu()
            for index, logits in enumerate(both, first):
                outside = torch.tensor([part != 1 for part in windows[index].sequence_ids])
                outside[0] = False  # The first token stands for "no answer".
                starts, ends = logits.masked_fill(outside, float("-inf")).softmax(-1)
                yield starts, ends


def _character_span(window: Any, first: int, last: int, whole_words: bool) -> tuple[int, int]:
    if not whole_words:
        return window.offsets[first][0], window.offsets[last][1]
    start, end = (window.word_to_chars(window.token_to_word(t), 1) for t in (first, last))
    return start[0], end[1]


class VisualQAPipeline:
    """For ViLT, which chooses among labels, and BLIP, which generates its answer."""

    def __init__(self, model: Any, processors: Processors, context: None) -> None:
        self.model, self.processor = model, processors.processor

    def __call__(
        self,
        items: list[dict[str, Any]],
        *,
        top_k: int | None = 5,
        max_new_tokens: int = 20,
        batch_size: int = 1,
    ) -> list[Any]:
        return [self._answer(item, top_k or 5, max_new_tokens) for item in items]

    def _answer(self, item: dict[str, Any], top_k: int, max_new_tokens: int) -> list[Any]:
        model, image = self.model, decode_image(item["image"])
        inputs = self.processor(images=image, text=item["question"], return_tensors="pt")
        inputs = inputs.to(device=model.device, dtype=model.dtype)
        if hasattr(model, "classifier"):
            scores = model(**inputs).logits[0].float().sigmoid()
            best = scores.topk(min(top_k, len(scores)))
            return [
                {"score": score, "answer": model.config.id2label[index]}
                for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True)
            ]
        (ids,) = model.generate(**inputs, max_new_tokens=max_new_tokens)
        return [{"answer": self.processor.decode(ids, skip_special_tokens=True).strip()}]
