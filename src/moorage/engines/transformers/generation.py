"""The backend for tasks that write text: sends each request down the path that can serve it."""

import logging

import torch

from moorage.artifact.lora import change_to_base
from moorage.catalog.problems.running import OUT_OF_MEMORY
from moorage.core.requests import Chat, Generate, Message, ModelRequest, Request, Sampling
from moorage.core.wording import size
from moorage.engines.media import blank_image
from moorage.engines.protocol import RequestHandle
from moorage.engines.transformers.batched_generate import BatchedGenerate
from moorage.engines.transformers.continuous_batching.batcher import ContinuousBatcher
from moorage.engines.transformers.continuous_batching.contiguous_cache import ContiguousKVCache
from moorage.engines.transformers.continuous_batching.eligibility import (
    IneligibleError,
    cache_class,
    check_eligibility,
    fastest_forward,
)
from moorage.engines.transformers.continuous_batching.model_runner import model_forward
from moorage.engines.transformers.continuous_batching.scheduler import Scheduler
from moorage.engines.transformers.grammar import Grammars
from moorage.engines.transformers.job import Job
from moorage.engines.transformers.loaded import Loaded
from moorage.engines.transformers.packing import pack_for_cpu
from moorage.engines.transformers.prompts import DecoderPrompts, Seq2SeqPrompts
from moorage.engines.transformers.reception import receive
from moorage.engines.transformers.sampler import Sampler
from moorage.engines.transformers.settings import model_defaults
from moorage.engines.transformers.vision import VisionPrompts
from moorage.engines.transformers.vocabulary import Vocabulary
from moorage.planning.machine import free_memory
from moorage.planning.placement import cache_tokens

_PROBE = "The harbour was calm, and every boat came safely home before the light went."
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
# Up to here a step waits on memory, so further tokens cost little.
_CHEAP_STEP_TOKENS = 8
_LEAST_CONTEXT = 64

log = logging.getLogger(__name__)


class Generation:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._family = loaded.plan.task.family
        self._defaults = model_defaults(loaded.model, loaded.plan.task.name)
        self.default_beams = int(self._defaults.get("num_beams", 1))
        self.context: int | None = loaded.context
        self.batching = "batched generate"
        self._base_notices = tuple(
            f"This is not the base model: {adapter.name} {change}."
            for adapter in loaded.plan.model.adapters
            if (change := change_to_base(adapter.config))
        )
        vocabularies = {
            name: Vocabulary(parts.tokenizer, loaded.model, loaded.adapters.vocabulary_size(name))
            for name, parts in loaded.processors.items()
        }
        if self._family == "seq2seq":
            pack_for_cpu(loaded, fuse=False)
        self._tuned = self._tune(vocabularies[None]) if self._family == "decoder" else None
        self._batched = BatchedGenerate(loaded, self._tuned.step if self._tuned else lambda: None)
        self._prompts = {name: self._prompts_for(name, each) for name, each in vocabularies.items()}
        self._grammars = {name: Grammars(each) for name, each in vocabularies.items()}

    def warm_up_request(self) -> ModelRequest:
        prompt = Chat((Message("user", (blank_image(),)),)) if self._family == "vision" else "Hello"
        return Generate(prompt, Sampling(max_new_tokens=2, do_sample=False))

    def accept(self, request: Request, adapter: str | None, handle: RequestHandle) -> None:
        assert isinstance(request, Generate)
        job = self._job(request, adapter, handle)
        if adapter is None:
            job.transcript.notices += self._base_notices
        if self._tuned and not job.settings.generate_options:
            self._tuned.add(job)
            return
        if self._tuned:
            lacking = ", ".join(job.settings.generate_options)
            job.transcript.notices += (f"Served by batched generate, which alone has {lacking}.",)
        self._batched.queue.add(job)

    def wants_company(self) -> bool:
        return bool(self._batched.queue)

    def step(self) -> bool:
        stepped = self._tuned.step() if self._tuned else False
        return self._batched.step() or stepped

    def _job(self, request: Generate, adapter: str | None, handle: RequestHandle) -> Job:
        prompts, separate = self._prompts[adapter], self._loaded.model.config.is_encoder_decoder
        prompt, settings, transcript = receive(
            request, handle, self._loaded.plan, prompts, self._defaults, encoder_decoder=separate
        )
        constraint = self._grammars[adapter].constrain(request.grammar) if request.grammar else None
        sampler = Sampler(settings, () if separate else prompt.ids, request.logprobs, constraint)
        return Job(adapter, prompts, prompt, settings, sampler, transcript)

    def _prompts_for(self, adapter: str | None, vocabulary: Vocabulary) -> DecoderPrompts:
        assert self.context
        shared = (vocabulary, self._loaded.plan.task.name, self.context)
        if self._family == "vision":
            reads_text = self._loaded.model.config.model_type != "vision-encoder-decoder"
            return VisionPrompts(*shared, self._loaded.processors[adapter].processor, reads_text)
        if self._family == "seq2seq":
            return Seq2SeqPrompts(*shared, self._defaults.get("prefix", ""))
        return DecoderPrompts(*shared)

    def _tune(self, vocabulary: Vocabulary) -> ContinuousBatcher | None:
        loaded, options = self._loaded, self._loaded.plan.options
        probe = [token % vocabulary.size for token in (vocabulary.encode(_PROBE) * 12)[:12]]
        try:
            samples = check_eligibility(loaded, probe)
        except IneligibleError as reason:
            self.batching = f"batched generate, not continuous batching: this model {reason}"
            pack_for_cpu(loaded, fuse=False)
            return None
        pack_for_cpu(loaded, fuse=True)

        gpus = {key.device for key, _ in samples if key.is_cuda}
        free = (
            len(gpus) * min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
            if gpus
            else free_memory()
        )
        limits = free, loaded.context, options.max_batch, bool(gpus), options.cache_memory
        kind = cache_class(samples)
        if cache_tokens(kind.token_bytes(samples), *limits) < loaded.context:
            kind = ContiguousKVCache  # The whole context is worth more than speed.
        token_bytes = kind.token_bytes(samples)
        capacity = cache_tokens(token_bytes, *limits)
        needed = options.max_context or min(_LEAST_CONTEXT, loaded.context)
        if capacity < needed:
            raise OUT_OF_MEMORY.error(
                detail=f"a context of {needed} tokens needs {size(needed * token_bytes)} of "
                f"cache, and there is room for {size(capacity * token_bytes)}."
            )
        if capacity < loaded.context:
            log.warning("The cache limits the context to %d of %d tokens", capacity, loaded.context)
            self.context = capacity
        self.batching = f"continuous batching, {size(capacity * token_bytes)} of cache"
        scheduler = Scheduler(
            capacity,
            options.max_batch,
            _PREFILL_TOKENS["cuda" if gpus else "cpu"],
            # bitsandbytes is fast only for one token at a time.
            draft_token_budget=0 if options.quantize else _CHEAP_STEP_TOKENS,
        )
        network = (
            model_forward(loaded.model)
            if loaded.scripted
            else fastest_forward(loaded.model, samples, probe)
        )
        return ContinuousBatcher(loaded, network, kind(samples, capacity), scheduler)
