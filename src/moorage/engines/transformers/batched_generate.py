"""Serve requests in padded batches through transformers' `generate`.

Unless `generate` must choose (beams), each row is sampled by its own request's sampler and
`generate` is left only that token. So rows stream, stop and take seeds as on the tuned path.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from moorage.catalog.problems.payload import INVALID_PAYLOAD
from moorage.core.wording import shorten
from moorage.engines.text.stop import StopFilter
from moorage.engines.text.transcript import Choice
from moorage.engines.transformers.batches import BatchQueue
from moorage.engines.transformers.faults import failure_of
from moorage.engines.transformers.job import Job, advance, why_not_finite
from moorage.engines.transformers.loaded import Loaded
from moorage.engines.transformers.settings import NEUTRAL_OPTIONS

# Padded prompt tokens in one batch, which bounds the memory of its prefill.
_BATCH_TOKENS = 16_384
_BATCH_IMAGES = 8
# The model's own defaults are in each job's settings, and must not be applied twice.
_NEUTRAL = NEUTRAL_OPTIONS | {
    "do_sample": False,
    "repetition_penalty": 1.0,
    "min_length": 0,
    "min_new_tokens": None,
    "max_length": None,
    "eos_token_id": None,
    "stop_strings": None,
    "cache_implementation": None,
    "use_cache": True,
    "return_dict_in_generate": False,
}


@contextmanager
def _without_length_warnings() -> Iterator[None]:
    """They would be about lengths that are set here. A script's own calls keep theirs."""

    def wanted(record: logging.LogRecord) -> bool:
        return "seem to have been set" not in record.getMessage()

    logger = logging.getLogger("transformers.generation.utils")
    logger.addFilter(wanted)
    try:
        yield
    finally:
        logger.removeFilter(wanted)


class BatchedGenerate:
    def __init__(self, loaded: Loaded, between_tokens: Callable[[], object]) -> None:
        """`between_tokens` lets other work go on during a batch; it may change the adapter."""
        self._loaded, self._between_tokens = loaded, between_tokens
        self.queue: BatchQueue[Job] = BatchQueue(lambda job: job.transcript.over, self._fits)
        config = loaded.model.config
        self._has_position_table = not config.is_encoder_decoder and not hasattr(
            config.get_text_config(), "rope_parameters"
        )

    def step(self) -> bool:
        """Run one batch to its end; False when there is nothing to do."""
        jobs = self.queue.take()
        if jobs:
            self._run(jobs)
        return bool(jobs)

    def _fits(self, batch: list[Job], job: Job) -> bool:
        jobs = [*batch, job]
        rows = len(jobs) * job.settings.generate_options.get("num_beams", 1)
        longest = max(len(each.prompt.ids) for each in jobs)
        # A finished row keeps counting positions until the whole batch is done.
        reach = longest + max(each.settings.ending.max_new_tokens for each in jobs)
        return (
            _shared(batch[0]) == _shared(job)
            and rows <= self._loaded.plan.options.max_batch
            and rows * longest <= _BATCH_TOKENS
            and sum(len(each.prompt.images) for each in jobs) <= _BATCH_IMAGES
            and not (self._has_position_table and reach > self._loaded.context)
        )

    def _run(self, jobs: list[Job]) -> None:
        try:
            for job in jobs:
                job.transcript.batch_size = len(jobs)
            (self._search if jobs[0].settings.generate_chooses else self._sample)(jobs)
        except Exception as error:
            if isinstance(error, ValueError) and jobs[0].settings.generate_options:
                reason = f"generate refuses these options: {shorten(str(error))}"
                error = INVALID_PAYLOAD.error(reason=reason, hint="Change the one that it names.")
            finding = failure_of(error)
            for job in jobs:
                # Alone, the request that caused it fails again, and the others get their answers.
                if len(jobs) > 1 and not job.transcript.new_tokens and not job.transcript.over:
                    self._run([job])
                else:
                    job.fail(finding)
        for job in jobs:
            if not job.transcript.over:
                job.transcript.finish("length")

    def _sample(self, jobs: list[Job]) -> None:
        pad = jobs[0].prompts.vocabulary.pad_id

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            tokens = [
                pad if token is None else token for token in advance(jobs, scores, self._loaded)
            ]
            only = torch.full_like(scores, float("-inf"))
            only[range(len(jobs)), tokens] = 0
            return only

        self._generate(jobs, choose, lambda: [job.transcript.over for job in jobs], {})

    def _search(self, jobs: list[Job]) -> None:
        settings, vocabulary = jobs[0].settings, jobs[0].prompts.vocabulary
        widths = []

        def watch(ids: Tensor, scores: Tensor) -> Tensor:
            widths.append(ids.shape[1])
            for job, best in zip(jobs, scores.reshape(len(jobs), -1).amax(1).tolist(), strict=True):
                if not math.isfinite(best):
                    job.fail(why_not_finite(best, self._loaded))
            # Something to draw from, so that a failed row cannot raise for the whole batch.
            scores = scores.where(scores.amax(1, keepdim=True).isfinite(), 0)
            scores[:, vocabulary.size :] = float("-inf")
            return scores

        if settings.do_sample:
            torch.manual_seed(settings.seed % 2**63)
        sequences = self._generate(
            jobs,
            watch,
            lambda: [all(job.transcript.over for job in jobs)],
            _search_options(jobs[0]),
        )
        for job, rows in zip(jobs, sequences[:, widths[0] :].chunk(len(jobs)), strict=True):
            best, *others = rows.tolist()
            job.transcript.other_texts = tuple(_text(job, ids) for ids in others)
            for token in best:
                if not job.transcript.over:
                    job.transcript.add(Choice(token))

    @_without_length_warnings()
    def _generate(
        self,
        jobs: list[Job],
        process: Callable[[Tensor, Tensor], Tensor],
        done: Callable[[], list[bool]],
        options: dict[str, Any],
    ) -> Tensor:
        first, model = jobs[0], self._loaded.model

        def after_token(ids: Tensor, _: Any, **__: Any) -> Tensor:
            self._between_tokens()
            self._loaded.adapters.activate(first.adapter)
            return torch.tensor(done(), device=ids.device).expand(len(ids))

        inputs = first.prompts.collate([job.prompt for job in jobs])
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[name] = value.to(
                    model.device, model.dtype if value.is_floating_point() else None
                )
        self._loaded.adapters.activate(first.adapter)
        options = _NEUTRAL | first.settings.generate_options | options
        options["pad_token_id"] = first.prompts.vocabulary.pad_id
        if model.config.model_type == "blip":  # Its own generate passes these two on.
            del options["eos_token_id"], options["pad_token_id"]
        sequences: Tensor = model.generate(
            **inputs,
            **options,
            max_new_tokens=max(job.settings.ending.max_new_tokens for job in jobs),
            logits_processor=LogitsProcessorList([process]),
            stopping_criteria=StoppingCriteriaList([after_token]),
        )
        return sequences


def _search_options(job: Job) -> dict[str, Any]:
    settings = job.settings
    options = {
        "min_new_tokens": settings.min_new_tokens or None,
        "repetition_penalty": settings.repetition_penalty,
        "eos_token_id": sorted(settings.ending.eos_ids) or None,
    }
    if settings.do_sample:
        names = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
        options |= {name: getattr(settings, name) for name in names}
        # `generate` divides in float32, where a smaller one overflows.
        options["temperature"] = max(settings.temperature, 1e-4)
    return options


def _shared(job: Job) -> Hashable:
    """What every request of a batch must agree on."""
    settings = job.settings
    options = settings.generate_options
    if settings.generate_chooses and settings.do_sample:
        return job  # It draws from torch's one random stream, so it runs alone.
    if settings.generate_chooses:
        options = options | _search_options(job)
    if settings.generate_chooses or "forced_eos_token_id" in options:
        options = options | {"max_new_tokens": settings.ending.max_new_tokens}
    return job.adapter, job.prompt.kind, repr(sorted(options.items()))


def _text(job: Job, ids: list[int]) -> str:
    vocabulary = job.prompts.vocabulary
    answer = takewhile(lambda token: token not in job.settings.ending.eos_ids, ids)
    text = vocabulary.decode([token for token in answer if token not in vocabulary.special_ids])
    stops = StopFilter(job.settings.ending.stop)
    return stops.feed(text) + stops.flush()
