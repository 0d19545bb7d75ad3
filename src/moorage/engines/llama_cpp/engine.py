"""Answer Moorage's requests with a running llama-server."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from moorage.artifact.model import BASE
from moorage.catalog.ggml import FILE_TYPES
from moorage.catalog.problems.gguf import CACHE_FULL, ENGINE_FAILED
from moorage.catalog.problems.payload import INPUT_TOO_LONG, INVALID_GRAMMAR, INVALID_PAYLOAD
from moorage.catalog.problems.running import NON_FINITE_LOGITS
from moorage.core.events import Delta, Event, Result
from moorage.core.requests import Chat, Embed, Generate, Message, Request, Sampling
from moorage.core.wording import size
from moorage.engines.llama_cpp.parameters import grammar_body, sampling_body
from moorage.engines.llama_cpp.prompts import CHAT, Prompts
from moorage.engines.llama_cpp.room import Room
from moorage.engines.media import blank_image
from moorage.engines.protocol import Emit, EngineInfo
from moorage.engines.remote.client import Client, Json, RefusedError
from moorage.engines.remote.reading import Exchange, Reading
from moorage.engines.text.limits import max_new_tokens, too_long
from moorage.planning.gguf import Sizes
from moorage.planning.placement import kv_bytes_per_token
from moorage.planning.plan import GgufPlan

# Room is first kept for an answer of usual length: most end long before their limit.
_USUAL_ANSWER = 256
_USUAL_IMAGE = 1024


class LlamaCpp:
    def __init__(self, plan: GgufPlan, sizes: Sizes, client: Client, properties: Json) -> None:
        self._plan, self._client, model = plan, client, plan.model
        self._context = min(sizes.context, properties["default_generation_settings"]["n_ctx"])
        self._prompts = Prompts(plan, client, self._context)
        self._slots, self._room = asyncio.Semaphore(sizes.slots), Room(sizes.cache_tokens)
        precision = FILE_TYPES.get(model.header.number("general.file_type"), "quantised")
        cache = size(sizes.cache_tokens * kv_bytes_per_token(model.header, "float16"))
        self.info = EngineInfo(
            name=model.name,
            task=plan.task,
            adapters=(*model.adapters, BASE) if model.adapters else (),
            aliases=(plan.options.model,),
            context=self._context,
            summary=f"{plan.task.name}, {precision} in llama.cpp, context {self._context}, "
            f"{sizes.slots} slots, {cache} of cache",
        )

    async def warm_up(self) -> None:
        hint = "The file is damaged, or was converted wrongly: take it again from its source."
        for adapter in (BASE, *self._plan.model.adapters):
            if not self._plan.task.generates:
                await self.answer(Embed("Hello", adapter=adapter), lambda _: None)
                continue
            body = {"prompt": "Hello", "n_predict": 1, "n_probs": 1, "temperature": 0}
            answer = await self._client.post("/completion", body | self._adapter(adapter))
            if any(t["logprob"] is None for t in answer.get("completion_probabilities", ())):
                raise NON_FINITE_LOGITS.error(dtype="llama.cpp", hint=hint)
        if self._plan.task.family == "vision":
            chat = Chat((Message("user", (blank_image(), "What is this?")),))
            await self.answer(Generate(chat, Sampling(max_new_tokens=1)), lambda _: None)

    async def answer(self, request: Request, emit: Emit) -> None:
        try:
            async with self._slots:
                if isinstance(request, Embed):
                    emit(await self._embed(request))
                else:
                    assert isinstance(request, Generate)
                    await self._generate(request, emit)
        except RefusedError as error:
            raise self._explained(error) from error

    async def _generate(self, request: Generate, emit: Emit) -> None:
        exchange, shown = await self._exchange(request), _Shown(emit)
        images = len(request.prompt.images) if isinstance(request.prompt, Chat) else 0
        usual = images * _USUAL_IMAGE + min(exchange.max_new_tokens, _USUAL_ANSWER)
        most = self._context if images else exchange.max_new_tokens
        # An overflow ends all requests. Each starts again with room for its longest answer, and
        # then alone; the same seed gives the same text, of which the known part is not shown twice.
        for answer in (usual, most, 2**31):
            shown.rewind()
            try:
                async with self._room.reserved(exchange.prompt_tokens + answer):
                    await self._read(exchange, Reading(request, exchange, shown.emit))
                return
            except RefusedError as error:
                if "Context size has been exceeded" not in error.message:
                    raise
        raise CACHE_FULL.error()

    async def _read(self, exchange: Exchange, reading: Reading) -> None:
        async with aclosing(self._client.chunks(exchange.path, exchange.body)) as chunks:
            async for chunk in chunks:
                reading.add(chunk)
                if reading.stopped:
                    break
        reading.finish()

    async def _exchange(self, request: Generate) -> Exchange:
        asked, prompt = request.sampling, await self._prompts.prepare(request)
        if (limit := self._plan.options.max_input) and prompt.tokens > limit:
            raise INPUT_TOO_LONG.error(tokens=prompt.tokens, limit=limit)
        most = max_new_tokens(request, {}, prompt.tokens, self._context)
        self._prompts.require_known((*asked.eos_token_id, *(asked.logit_bias or ())))
        body = sampling_body(request, self._plan.model.header, most, self._context)
        notices = prompt.notices
        if request.grammar:
            form, loose = await asyncio.to_thread(grammar_body, request.grammar)
            body, notices = body | form, notices + loose
        ends = [await self._spelling(token) for token in asked.eos_token_id]
        stop = (*asked.stop, *prompt.stop)
        # A special token is written out only if it is preserved, and could else stop nothing.
        watched = (*stop, *ends)
        body |= prompt.body | self._adapter(request.adapter) | {"preserved_tokens": watched}
        if request.stream or watched:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            body["timings_per_token"] = bool(watched)
        if request.logprobs is not None:
            count = max(1, request.logprobs)
            body |= (
                {"logprobs": True, "top_logprobs": count}
                if prompt.path == CHAT
                else {"n_probs": count}
            )
        seed = (
            None if not body["temperature"] else body["seed"] if asked.seed is None else asked.seed
        )
        tools = prompt.written_tools
        return Exchange(prompt.path, body, prompt.tokens, most, stop, tools, seed, notices, ends)

    async def _spelling(self, token: int) -> str:
        return str((await self._client.post("/detokenize", {"tokens": [token]}))["content"])

    async def _embed(self, request: Embed) -> Result:
        text = request.text[: 256 * self._context] if request.truncate else request.text
        ids = await self._prompts.encode(text, request.truncate)
        if not ids:
            raise INVALID_PAYLOAD.error(reason="The text is empty.", hint="Send some text.")
        # llama.cpp keeps one place of the context free.
        if len(ids) >= self._context:
            if not request.truncate:
                raise too_long(len(ids), self._context - 1)
            ids = ids[: self._context - 2] + ids[-1:]
        async with self._room.reserved(len(ids)):
            body = {"input": [ids]} | self._adapter(request.adapter)
            vector = (await self._client.post("/v1/embeddings", body))["data"][0]["embedding"]
        if None in vector:
            raise NON_FINITE_LOGITS.error(
                dtype="llama.cpp", hint="Take the file again from its source."
            )
        if request.pooled:
            return Result(vector, len(ids))
        notice = (
            "llama.cpp pools by itself: this is one vector for the text, not one for each token."
        )
        return Result([vector], len(ids), notices=(notice,))

    def _adapter(self, name: str | None) -> Json:
        model = self._plan.model
        chosen = name or model.default_adapter
        scales = [
            {"id": n, "scale": float(each == chosen)} for n, each in enumerate(model.adapters)
        ]
        return {"lora": scales} if scales else {}

    def _explained(self, error: RefusedError) -> Exception:
        if error.facts.get("type") == "exceed_context_size_error":
            return too_long(error.facts.get("n_prompt_tokens"), self._context)
        if any(word in error.message.lower() for word in ("grammar", "schema")):
            return INVALID_GRAMMAR.error(cause=error.message)
        if error.status == 400:
            reason = f"llama.cpp refuses the request: {error.message}"
            return INVALID_PAYLOAD.error(reason=reason, hint="Correct it.")
        hint = "Set MOORAGE_DEBUG=1 to see its log."
        return ENGINE_FAILED.error(engine="llama.cpp", cause=error.message, hint=hint)


class _Shown:
    """Passes on the events of an answer that may be written more than once."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._shown: list[str] = []
        self._again = ""

    def rewind(self) -> None:
        self._again = "".join(self._shown)

    def emit(self, event: Event) -> None:
        if self._again:
            text = event.text if isinstance(event, Delta) else None
            if text is None or text[: len(self._again)] != self._again[: len(text)]:
                raise CACHE_FULL.error()
            assert isinstance(event, Delta)
            event, self._again = (
                replace(event, text=text[len(self._again) :]),
                self._again[len(text) :],
            )
            if not event.text and not event.last:
                return
        if isinstance(event, Delta):
            self._shown.append(event.text)
        self._emit(event)
