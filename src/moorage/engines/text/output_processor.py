"""Turn what an engine generates for one request into its events, and decide when it is over."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from moorage.core.events import Delta, Failed, Finished, StopReason, Token
from moorage.core.findings import Finding
from moorage.core.requests import Chat, Generate, ToolCall
from moorage.engines.protocol import RequestHandle
from moorage.engines.text.sampling_params import SamplingParams
from moorage.engines.text.stop import StopFilter
from moorage.engines.text.tool_calls import ToolCallFilter
from moorage.engines.text.vocabulary import Vocabulary

_INCOMPLETE = "\ufffd"
# Bytes that have formed no character after this many tokens never will.
_MOST_PENDING = 64


class OutputProcessor:
    """Takes text in pieces, finds stop strings and tool calls in it, and streams the rest."""

    def __init__(
        self,
        request: Generate,
        handle: RequestHandle,
        stop: Collection[str] = (),
        *,
        parse_tool_calls: bool = True,
    ) -> None:
        self._request, self._handle = request, handle
        self._stops = StopFilter(stop)
        tools = request.prompt.tools if isinstance(request.prompt, Chat) else ()
        self._tool_calls = ToolCallFilter(tools) if tools and parse_tool_calls else None
        self._pieces: list[str] = []
        self._tokens: list[Token] = []
        self._unsent_text = ""
        self._unsent_tokens: tuple[Token, ...] = ()
        self._created = time.monotonic()
        self._ended = False
        # The engine fills these in, for the last event.
        self.prompt_tokens = 0
        self.new_tokens = 0
        self.cached_tokens = 0
        self.batch_size = 1
        self.seed: int | None = None
        self.first_token_seconds: float | None = None
        self.other_texts: tuple[str, ...] = ()
        self.notices: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        """Whether the request has had its last event, or has been cancelled."""
        return self._ended or self._handle.cancelled

    @property
    def stopped(self) -> bool:
        """Whether a stop string has been found, so that the engine should call `finish`."""
        return self._stops.matched

    def add_text(self, piece: str, tokens: tuple[Token, ...] = (), *, hold: bool = False) -> None:
        """With `hold`, keep the piece for `finish`, which sends it in the delta marked `last`."""
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self._created
        text = self._stops.feed(piece)
        if self._tool_calls:
            text = self._tool_calls.feed(text)
        self._pieces.append(text)
        self._tokens += tokens
        if self._request.stream and (text or tokens):
            self._unsent_text += text
            self._unsent_tokens += tokens
            if not hold and not self.stopped:
                self._handle.emit(Delta(self._unsent_text, self._unsent_tokens))
                self._unsent_text, self._unsent_tokens = "", ()

    def finish(self, reason: StopReason, tool_calls: tuple[ToolCall, ...] = ()) -> None:
        """`tool_calls` are those that the engine has parsed by itself."""
        rest = self._stops.flush()
        if self._tool_calls:
            rest = self._tool_calls.feed(rest)
            prose, parsed = self._tool_calls.finish()
            rest, tool_calls = rest + prose, tool_calls + parsed
        if self._request.stream:
            self._handle.emit(Delta(self._unsent_text + rest, self._unsent_tokens, last=True))
        self._ended = True
        self._handle.emit(
            Finished(
                text="".join(self._pieces) + rest,
                reason="tool_calls" if tool_calls else "stop" if self._stops.matched else reason,
                prompt_tokens=self.prompt_tokens,
                new_tokens=self.new_tokens,
                cached_tokens=self.cached_tokens,
                tokens=tuple(self._tokens),
                tool_calls=tool_calls,
                other_texts=self.other_texts,
                seed=self.seed,
                batch_size=self.batch_size,
                first_token_seconds=self.first_token_seconds,
                notices=self.notices,
            )
        )

    def fail(self, finding: Finding) -> None:
        if not self._ended:
            self._ended = True
            self._handle.emit(Failed(finding))


@dataclass(frozen=True, slots=True)
class SampledToken:
    id: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()
    # Whether the request's grammar allows nothing after it.
    completes_grammar: bool = False


class TokenOutputProcessor(OutputProcessor):
    """For an engine that generates token ids. It finishes the request when a token ends it."""

    def __init__(
        self,
        request: Generate,
        handle: RequestHandle,
        params: SamplingParams,
        vocabulary: Vocabulary,
        preceding: Sequence[int] = (),
    ) -> None:
        """`preceding` is the prompt, when the answer continues its text."""
        super().__init__(request, handle, params.stop)
        self._params, self._vocabulary = params, vocabulary
        self._detokenizer = Detokenizer(vocabulary.decode, preceding)

    def add_token(self, token: SampledToken) -> None:
        self.new_tokens += 1
        is_eos = token.id in self._params.eos_token_id
        special = is_eos or token.id in self._vocabulary.special_ids
        piece = "" if special else self._detokenizer.add(token.id)
        tokens = () if self._request.logprobs is None else (self._report(token, piece, special),)
        complete = is_eos or token.completes_grammar
        last = complete or self.new_tokens >= self._params.max_new_tokens
        self.add_text(piece, tokens, hold=last)
        if last or self.stopped:
            self.finish("eos" if complete else "length")

    def finish(self, reason: StopReason, tool_calls: tuple[ToolCall, ...] = ()) -> None:
        if rest := self._detokenizer.flush():
            self.add_text(rest, hold=True)
        super().finish(reason, tool_calls)

    def _report(self, token: SampledToken, piece: str, special: bool) -> Token:
        text = self._vocabulary.decode([token.id]) if special else piece
        alternatives = tuple(
            Token(other, text if other == token.id else self._token_text(other), logprob)
            for other, logprob in token.alternatives
        )
        return Token(token.id, text, token.logprob, special, alternatives)

    def _token_text(self, token: int) -> str:
        # Decoded alone, a SentencePiece token would lose its leading space.
        decode = self._vocabulary.decode
        return decode([token, token])[len(decode([token])) :]


class Detokenizer:
    """Decodes tokens one at a time into the text that decoding them all at once would give."""

    def __init__(self, decode: Callable[[list[int]], str], preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []
        for length in range(1, min(len(preceding), 8) + 1):
            text = decode(list(preceding[-length:]))
            if text and _INCOMPLETE not in text:
                self._context, self._context_text = list(preceding[-length:]), text
                break

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        # Some tokenizers strip a trailing space, which shows only once a word follows it.
        unfinished = text.endswith(_INCOMPLETE) or len(text) <= len(self._context_text)
        if unfinished and len(self._pending) < _MOST_PENDING:
            return ""
        return self._advance(text)

    def flush(self) -> str:
        return self._advance(self._decode(self._context + self._pending)) if self._pending else ""

    def _advance(self, text: str) -> str:
        new = text[len(self._context_text) :]
        self._context, self._pending = self._pending, []
        self._context_text = self._decode(self._context)
        return new
