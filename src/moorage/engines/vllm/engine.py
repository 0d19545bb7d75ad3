"""Answer Moorage's requests with a running vLLM. Text, in and out, is handled as in any engine."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import aclosing

import httpx

from moorage.artifact.model import BASE
from moorage.catalog.problems.gguf import ENGINE_FAILED
from moorage.catalog.problems.payload import INVALID_GRAMMAR, INVALID_PAYLOAD, UNKNOWN_ADAPTER
from moorage.catalog.problems.running import NON_FINITE_LOGITS
from moorage.core.events import Event, Finished
from moorage.core.requests import Generate, Request, Sampling
from moorage.core.wording import choices
from moorage.engines.protocol import Emit, EngineInfo, RequestHandle
from moorage.engines.remote.client import Client, Json, RefusedError
from moorage.engines.text.transcript import Choice, Transcript
from moorage.engines.transformers.reception import receive
from moorage.engines.vllm.language import Language
from moorage.engines.vllm.parameters import completion_body
from moorage.planning.plan import Plan

# JSON has neither -inf nor NaN.
_LEAST_LOGPROB = -9999.0
_SEE_LOG = "Set MOORAGE_DEBUG=1 to see its log."


def served_names(plan: Plan) -> dict[str | None, str]:
    """vLLM's names for the base and the adapters, since the user's may be any text."""
    adapters = enumerate(plan.model.adapters)
    return {None: BASE, **{adapter.name: f"adapter-{n}" for n, adapter in adapters}}


class Vllm:
    def __init__(
        self, plan: Plan, language: Language, client: Client, context: int, how: str
    ) -> None:
        self._plan, self._language, self._client = plan, language, client
        self._names = served_names(plan)
        for prompts in language.prompts.values():
            prompts.context = context
        adapters = [adapter.name for adapter in plan.model.adapters]
        self.info = EngineInfo(
            name=plan.model.name,
            task=plan.task,
            adapters=(*adapters, BASE) if adapters else (),
            aliases=(plan.options.model,),
            context=context,
            summary=f"{plan.task.name}, {how}, context {context}",
        )

    async def warm_up(self, dtype: str) -> None:
        hint = "Try --dtype float32, and check that the config belongs to the weights."
        sampling = Sampling(max_new_tokens=2, do_sample=False)
        for adapter in self.info.adapters or (BASE,):
            events: list[Event] = []
            await self.answer(Generate("Hello", sampling, adapter, logprobs=0), events.append)
            last = events[-1]
            assert isinstance(last, Finished)
            if any(token.logprob == _LEAST_LOGPROB for token in last.tokens):
                raise NON_FINITE_LOGITS.error(dtype=dtype, hint=hint)

    async def answer(self, request: Request, emit: Emit) -> None:
        assert isinstance(request, Generate)
        body, transcript = await asyncio.to_thread(self._prepare, request, emit)
        try:
            await self._read(body, transcript, request.logprobs or 0)
        except RefusedError as error:
            if error.status >= 500:
                await self._require_alive()
            raise _explained(error, request) from error

    def _prepare(self, request: Generate, emit: Emit) -> tuple[Json, Transcript]:
        name = request.adapter or self._plan.model.default_adapter
        name = None if name == BASE else name
        if name not in self._names:
            hint = choices(str(name), self.info.adapters or [BASE])
            raise UNKNOWN_ADAPTER.error(name=name, hint=hint)
        prompts = self._language.prompts[name]
        prompt, settings, transcript = receive(
            request, RequestHandle(emit), self._plan, prompts, self._language.defaults
        )
        body = completion_body(request, settings, prompts.vocabulary.size)
        return body | {"model": self._names[name], "prompt": prompt.ids}, transcript

    async def _read(self, body: Json, transcript: Transcript, alternatives: int) -> None:
        last: list[Choice] = []
        reason = None
        async with aclosing(self._client.chunks("/v1/completions", body)) as chunks:
            async for chunk in chunks:
                if usage := chunk.get("usage"):
                    details = usage.get("prompt_tokens_details") or {}
                    transcript.cached_tokens = details.get("cached_tokens") or 0
                for part in chunk.get("choices") or ():
                    # The counts come after the last tokens, and the last event needs them.
                    if reason := part.get("finish_reason"):
                        last = [*_choices(part, alternatives)]
                    elif _ends(transcript, _choices(part, alternatives)):
                        return
        if _ends(transcript, iter(last)):
            return
        if reason not in ("stop", "length"):
            raise RefusedError(500, f"it ended the answer with '{reason}'")
        transcript.finish("eos" if reason == "stop" else "length")

    async def _require_alive(self) -> None:
        """When its engine dies, vLLM's server fails each request before it ends too."""
        try:
            await self._client.get("/health")
        except RefusedError as error:
            raise httpx.ConnectError("vLLM's engine has ended") from error


def _ends(transcript: Transcript, chosen: Iterator[Choice]) -> bool:
    while not transcript.over and (choice := next(chosen, None)):
        transcript.add(choice)
    return transcript.over


def _choices(part: Json, alternatives: int) -> Iterator[Choice]:
    scores = part.get("logprobs")
    for position, token in enumerate(part.get("token_ids") or ()):
        if not scores:
            yield Choice(token)
            continue
        listed = (scores["top_logprobs"][position] or {}).items()
        others = [(int(name.removeprefix("token_id:")), _finite(each)) for name, each in listed]
        likeliest = sorted(others, key=lambda other: -other[1])[:alternatives]
        yield Choice(token, _finite(scores["token_logprobs"][position]), tuple(likeliest))


def _finite(logprob: float | None) -> float:
    broken = logprob is None or not math.isfinite(logprob)
    return _LEAST_LOGPROB if broken else max(_LEAST_LOGPROB, logprob or 0.0)


def _explained(error: RefusedError, request: Generate) -> Exception:
    if error.status >= 500:
        return ENGINE_FAILED.error(engine="vLLM", cause=error.message, hint=_SEE_LOG)
    if request.grammar and any(w in error.message.lower() for w in ("grammar", "schema", "regex")):
        return INVALID_GRAMMAR.error(cause=error.message)
    reason = f"vLLM refuses the request: {error.message}"
    return INVALID_PAYLOAD.error(reason=reason, hint="Correct it.")
