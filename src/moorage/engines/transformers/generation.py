"""The engine for tasks that write text, by continuous batching wherever that is possible."""

import torch

from moorage.artifact.lora import change_to_base
from moorage.core.requests import Generate, ModelRequest
from moorage.core.wording import size
from moorage.engines.continuous_batching.batcher import ContinuousBatcher
from moorage.engines.continuous_batching.scheduler import Scheduler
from moorage.engines.protocol import RequestHandle
from moorage.engines.text.grammar import GrammarCompiler
from moorage.engines.text.sampler import request_state
from moorage.engines.text.sampling_params import model_defaults
from moorage.engines.text.vocabulary import Vocabulary
from moorage.engines.transformers.batched_generate import BatchedGenerate
from moorage.engines.transformers.engine import TransformersEngine
from moorage.engines.transformers.inputs import (
    Seq2SeqInputProcessor,
    TensorInputProcessor,
    VisionInputProcessor,
)
from moorage.engines.transformers.load import LoadedModel
from moorage.engines.transformers.prepack import prepack_for_cpu
from moorage.engines.transformers.runner.contiguous_cache import ContiguousKVCache
from moorage.engines.transformers.runner.eligibility import (
    IneligibleError,
    cache_class,
    check_eligibility,
    fastest_forward,
)
from moorage.engines.transformers.runner.model_runner import TransformersRunner, model_forward
from moorage.planning.machine import free_memory
from moorage.planning.placement import cache_tokens, context_in_cache

_PROBE = "The harbour was calm, and every boat came safely home before the light went."
# The most prompt tokens in one step, much like vLLM's max_num_batched_tokens.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
# Up to this many tokens a step is bound by memory bandwidth, so draft tokens are nearly free.
_CHEAP_STEP_TOKENS = 8


class GenerationEngine(TransformersEngine):
    batching = "batched generate"

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded)
        self._family, model = loaded.plan.task.family, loaded.model
        configs = model.config, model.generation_config
        self._defaults = model_defaults(*configs, loaded.plan.task.name)
        self.default_beams = int(self._defaults.get("num_beams", 1))
        self.context = loaded.context
        self._base_notices = tuple(
            f"This is not the base model: {adapter.name} {change}."
            for adapter in loaded.plan.model.adapters
            if (change := change_to_base(adapter.config))
        )
        vocabularies = {
            name: Vocabulary(parts.tokenizer, *configs, loaded.adapters.vocabulary_size(name))
            for name, parts in loaded.processors.items()
        }
        if self._family == "seq2seq":
            prepack_for_cpu(loaded, fuse=False)
        self._continuous = (
            self._continuous_batcher(vocabularies[None]) if self._family == "decoder" else None
        )
        self._inputs = {
            name: self._input_processor(name, each) for name, each in vocabularies.items()
        }
        self._grammars = {name: GrammarCompiler(each) for name, each in vocabularies.items()}
        self._batched = BatchedGenerate(
            self, self._inputs, self._continuous.step if self._continuous else lambda: None
        )

    def add_request(self, request: ModelRequest, handle: RequestHandle) -> None:
        assert isinstance(request, Generate)
        adapter = self.adapter_for(request)
        state = request_state(
            request, handle, adapter, self._inputs[adapter], self._grammars[adapter]
        )
        params, output = state.params, state.output
        if adapter is None:
            output.notices += self._base_notices
        if self._continuous and not params.generate_options:
            self._continuous.add(state)
            return
        if self._continuous:
            lacking = ", ".join(params.generate_options)
            output.notices += (f"Served by batched generate, which alone has {lacking}.",)
        self._batched.queue.add(state)

    def should_wait_for_batch(self) -> bool:
        return bool(self._batched.queue)

    @torch.inference_mode()
    def step(self) -> bool:
        stepped = self._continuous.step() if self._continuous else False
        return self._batched.step() or stepped

    def _input_processor(self, adapter: str | None, vocabulary: Vocabulary) -> TensorInputProcessor:
        if self._family == "vision":
            processor = self.loaded.processors[adapter].processor
            return VisionInputProcessor(self, vocabulary, self._defaults, processor)
        kind = Seq2SeqInputProcessor if self._family == "seq2seq" else TensorInputProcessor
        return kind(self, vocabulary, self._defaults)

    def _continuous_batcher(self, vocabulary: Vocabulary) -> ContinuousBatcher | None:
        """Prepack a decoder's weights, and allocate the KV cache if the model is eligible."""
        loaded, options = self.loaded, self.loaded.plan.options
        probe = [token % vocabulary.size for token in (vocabulary.encode(_PROBE) * 12)[:12]]
        try:
            samples = check_eligibility(loaded, probe)
        except IneligibleError as reason:
            self.batching = f"batched generate, not continuous batching: this model {reason}"
            prepack_for_cpu(loaded, fuse=False)
            return None
        prepack_for_cpu(loaded, fuse=True)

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
        self.context = context_in_cache(loaded.context, options.max_context, capacity, token_bytes)
        self.batching = f"continuous batching, {size(capacity * token_bytes)} of cache"
        scheduler = Scheduler(
            capacity,
            options.max_batch,
            _PREFILL_TOKENS["cuda" if gpus else "cpu"],
            # bitsandbytes is fast only for one token at a time.
            draft_token_budget=0 if options.quantize else _CHEAP_STEP_TOKENS,
        )
        forward_fn = (
            model_forward(loaded.model)
            if loaded.scripted
            else fastest_forward(loaded.model, samples, probe)
        )
        runner = TransformersRunner(forward_fn, kind(samples, capacity), loaded.adapters)
        return ContinuousBatcher(self, runner, scheduler)
