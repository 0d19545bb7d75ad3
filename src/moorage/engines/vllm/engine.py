"""Answer Moorage's requests with a running vLLM, which is given token ids and returns token ids."""

import asyncio
import logging
import math
import secrets
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import httpx

from moorage.artifact.model import BASE
from moorage.catalog.problems.gguf import ENGINE_FAILED
from moorage.catalog.problems.payload import INVALID_GRAMMAR, INVALID_PAYLOAD
from moorage.catalog.problems.running import NON_FINITE_LOGITS
from moorage.core.events import MIN_LOGPROB
from moorage.core.requests import Generate, ModelRequest
from moorage.engines.protocol import Emit, RequestHandle, ServerEngine
from moorage.engines.remote.client import Client, Json, RefusedError
from moorage.engines.text.grammar import JSON_STYLE, validate_grammar
from moorage.engines.text.input_processor import InputProcessor
from moorage.engines.text.output_processor import SampledToken, TokenOutputProcessor
from moorage.engines.text.sampling_params import SamplingParams
from moorage.engines.vllm import server
from moorage.engines.vllm.spec import PENALTIES, SAMPLING_FIELDS, SPEC, needs_merging
from moorage.engines.vllm.tokenizer import load_tokenizers
from moorage.planning.placement import max_model_len
from moorage.planning.plan import Plan

# vLLM raises a lower one to this.
_LEAST_TEMPERATURE = 0.01
# The tokens in a chunk, where nobody waits for each.
_STREAM_INTERVAL = 16

log = logging.getLogger(__name__)


class VllmEngine(ServerEngine[Plan]):
    context: int
    # The watchdog catches this, and ends all of vLLM's processes.
    stop_signal = signal.SIGTERM
    # Each of those processes adds a traceback of its own to the one that matters.
    crash_log_lines = 600
    explain_crash = staticmethod(server.explain_crash)

    def __init__(self, plan: Plan) -> None:
        super().__init__(SPEC, plan)
        self._program = server.find_program(plan.options.vllm)
        self._is_merged = needs_merging(plan.model)
        if self._is_merged:
            # It imports NumPy, which the front otherwise does without.
            from moorage.engines.vllm.merged import merged_model

            plan = replace(plan, model=merged_model(plan.model))
        # `self.plan` has the names that clients use, and this has the model as vLLM is given it.
        self._served = plan
        self._sizes = server.size_engine(plan, server.detect_resources())
        self._served_names = server.served_names(plan)
        hint = "Try --dtype float32, and check that the config belongs to the weights."
        self.non_finite = NON_FINITE_LOGITS.finding(dtype=self._sizes.dtype, hint=hint)
        # They are read once, while vLLM starts.
        reader = ThreadPoolExecutor(1, "tokenizer")
        self._tokenizers = reader.submit(load_tokenizers, plan)
        reader.shutdown(wait=False)

    def summary(self) -> str:
        return f"{self._sizes}, context {self.context}"

    def command(self, socket: Path) -> list[str]:
        return server.server_command(self._program, self._served, self._sizes, socket)

    def environment(self, folder: Path) -> dict[str, str]:
        return server.server_environment(self._program, self._sizes, folder)

    async def connect(self, client: Client) -> None:
        tokenizers = await asyncio.wrap_future(self._tokenizers)
        self._client = client
        self.context = (await client.get("/v1/models"))["data"][0]["max_model_len"]
        whole = self.plan.options.max_context or max_model_len(self.plan.model.config) or 0
        if self.context < whole:
            log.warning("vLLM limits the context to %d of %d tokens", self.context, whole)
        self._inputs = {
            adapter: InputProcessor(self, vocabulary, tokenizers.defaults)
            for adapter, vocabulary in tokenizers.vocabularies.items()
        }

    async def answer(self, request: ModelRequest, emit: Emit) -> None:
        assert isinstance(request, Generate)
        body, output = await asyncio.to_thread(self._prepare, request, emit)
        try:
            await self._read(body, output, request.logprobs or 0)
        except RefusedError as error:
            if error.status >= 500:
                await self._require_alive()
            raise _explain_refusal(error, request) from error

    def _prepare(self, request: Generate, emit: Emit) -> tuple[Json, TokenOutputProcessor]:
        if self._is_merged and request.adapter == BASE:
            raise SPEC.unsupported("a request for the base model, as its adapter is merged")
        adapter = None if self._is_merged else self.adapter_for(request)
        inputs = self._inputs[adapter]
        prompt, params, output = inputs.process(request, RequestHandle(emit))
        body = completion_body(request, params, inputs.vocabulary.size)
        return body | {"model": self._served_names[adapter], "prompt": prompt.ids}, output

    async def _read(self, body: Json, output: TokenOutputProcessor, alternatives: int) -> None:
        last: list[SampledToken] = []
        reason = None
        async with aclosing(self._client.chunks("/v1/completions", body)) as chunks:
            async for chunk in chunks:
                if usage := chunk.get("usage"):
                    details = usage.get("prompt_tokens_details") or {}
                    output.cached_tokens = details.get("cached_tokens") or 0
                for part in chunk.get("choices") or ():
                    # The counts come after the last tokens, and the last event needs them.
                    if reason := part.get("finish_reason"):
                        last = [*_sampled_tokens(part, alternatives)]
                    elif _add_tokens(output, _sampled_tokens(part, alternatives)):
                        return
        if _add_tokens(output, iter(last)):
            return
        if reason not in ("stop", "length"):
            raise RefusedError(500, f"it ended the answer with '{reason}'")
        output.finish("eos" if reason == "stop" else "length")

    async def _require_alive(self) -> None:
        """When its engine dies, vLLM's server fails each request before it ends too."""
        try:
            await self._client.get("/health")
        except RefusedError as error:
            raise httpx.ConnectError("vLLM's engine has ended") from error


def completion_body(request: Generate, params: SamplingParams, vocabulary_size: int) -> Json:
    body: Json = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "stream_interval": 1 if request.stream or params.stop else _STREAM_INTERVAL,
        "return_token_ids": True,
        "max_tokens": params.max_new_tokens,
        "stop_token_ids": sorted(params.eos_token_id),
        # Those ids are all that ends an answer, but a finished grammar needs vLLM's own.
        "ignore_eos": not request.grammar,
        "min_tokens": 0 if request.grammar else params.min_new_tokens,
        "temperature": 0,
        **{name: getattr(params, name) for name in PENALTIES},
    }
    if params.do_sample and params.temperature >= _LEAST_TEMPERATURE and params.top_p:
        body |= {
            **{name: getattr(params, name) for name in SAMPLING_FIELDS},
            "top_k": params.top_k if params.top_k < vocabulary_size else 0,
            "seed": params.seed % 2**63,
        }
        if request.sampling.seed is not None:
            # A reused prefix changes the rounding, and with it what a seed draws.
            body["cache_salt"] = secrets.token_hex(16)
    if params.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if request.logprobs is not None:
        body |= {"logprobs": request.logprobs, "return_tokens_as_token_ids": True}
    if grammar := request.grammar:
        # vLLM is told to use llguidance too, so what passes here is enforced in full.
        value = validate_grammar(grammar, JSON_STYLE)
        if grammar.kind == "json":
            value = {"x-guidance": JSON_STYLE} | ({} if value is True else value)
        body["structured_outputs"] = {grammar.kind: value}
    return body


def _add_tokens(output: TokenOutputProcessor, tokens: Iterator[SampledToken]) -> bool:
    """Whether the request is now finished."""
    while not output.finished and (sampled := next(tokens, None)):
        output.add_token(sampled)
    return output.finished


def _sampled_tokens(part: Json, alternatives: int) -> Iterator[SampledToken]:
    scores = part.get("logprobs")
    for position, token in enumerate(part.get("token_ids") or ()):
        if not scores:
            yield SampledToken(token)
            continue
        listed = (scores["top_logprobs"][position] or {}).items()
        others = [(int(name.removeprefix("token_id:")), _finite(each)) for name, each in listed]
        likeliest = sorted(others, key=lambda other: -other[1])[:alternatives]
        yield SampledToken(token, _finite(scores["token_logprobs"][position]), tuple(likeliest))


def _finite(logprob: float | None) -> float:
    broken = logprob is None or not math.isfinite(logprob)
    return MIN_LOGPROB if broken else max(MIN_LOGPROB, logprob or 0.0)


def _explain_refusal(error: RefusedError, request: Generate) -> Exception:
    if error.status >= 500:
        hint = "Set MOORAGE_DEBUG=1 to see its log."
        return ENGINE_FAILED.error(engine="vLLM", cause=error.message, hint=hint)
    if request.grammar and any(w in error.message.lower() for w in ("grammar", "schema", "regex")):
        return INVALID_GRAMMAR.error(cause=error.message)
    reason = f"vLLM refuses the request: {error.message}"
    return INVALID_PAYLOAD.error(reason=reason, hint="Correct it.")
