"""Turn one request's tokens into its events, and decide when it is over."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from moorage.core.events import Delta, Failed, Finished, StopReason, Token
from moorage.core.findings import Finding
from moorage.core.requests import Chat, Generate, ToolCall
from moorage.engines.protocol import RequestHandle
from moorage.engines.text.detokenizer import Decode, Detokenizer
from moorage.engines.text.stop import StopFilter
from moorage.engines.text.tool_calls import ToolCallFilter


@dataclass(frozen=True, slots=True)
class Choice:
    """A chosen token. `completes` means that a grammar allows nothing after it."""

    id: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()
    completes: bool = False


@dataclass(frozen=True, slots=True)
class Ending:
    max_new_tokens: int
    eos_ids: frozenset[int]
    stop: tuple[str, ...]


class Transcript:
    def __init__(
        self,
        request: Generate,
        handle: RequestHandle,
        ending: Ending,
        decode: Decode,
        special_ids: Collection[int],
        continues: Sequence[int] = (),
    ) -> None:
        """`continues` is the prompt, when the answer carries on its text."""
        self._request, self._handle, self._ending = request, handle, ending
        self._decode, self._special_ids = decode, special_ids
        self._detokenizer = Detokenizer(decode, continues)
        self._stops = StopFilter(ending.stop)
        tools = request.prompt.tools if isinstance(request.prompt, Chat) else ()
        self._tool_calls = ToolCallFilter(tools) if tools else None
        self._pieces: list[str] = []
        self._tokens: list[Token] = []
        self._created = time.monotonic()
        self._first_token_seconds: float | None = None
        self._ended = False
        self.new_tokens = 0
        # The engine fills these in, for the last event.
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.batch_size = 1
        self.seed: int | None = None
        self.other_texts: tuple[str, ...] = ()
        self.notices: tuple[str, ...] = ()

    @property
    def over(self) -> bool:
        return self._ended or self._handle.cancelled

    def add(self, choice: Choice) -> None:
        if not self.new_tokens:
            self._first_token_seconds = time.monotonic() - self._created
        self.new_tokens += 1
        is_eos = choice.id in self._ending.eos_ids
        special = is_eos or choice.id in self._special_ids
        piece = "" if special else self._detokenizer.add(choice.id)
        tokens = () if self._request.logprobs is None else (self._token(choice, piece, special),)
        self._tokens += tokens
        text = self._stops.feed(piece)
        if self._stops.matched:
            self.finish("stop", text, tokens)
        elif is_eos or choice.completes:
            self.finish("eos", text, tokens)
        elif self.new_tokens >= self._ending.max_new_tokens:
            self.finish("length", text, tokens)
        else:
            self._show(self._tool_calls.feed(text) if self._tool_calls else text, tokens)

    def finish(self, reason: StopReason, text: str = "", tokens: tuple[Token, ...] = ()) -> None:
        text += self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
        calls: tuple[ToolCall, ...] = ()
        if self._tool_calls:
            text = self._tool_calls.feed(text)
            rest, calls = self._tool_calls.finish()
            text += rest
        self._show(text, tokens, last=True)
        self._ended = True
        self._handle.emit(
            Finished(
                text="".join(self._pieces),
                reason="tool_calls" if calls else reason,
                prompt_tokens=self.prompt_tokens,
                new_tokens=self.new_tokens,
                cached_tokens=self.cached_tokens,
                tokens=tuple(self._tokens),
                tool_calls=calls,
                other_texts=self.other_texts,
                seed=self.seed,
                batch_size=self.batch_size,
                first_token_seconds=self._first_token_seconds,
                notices=self.notices,
            )
        )

    def fail(self, finding: Finding) -> None:
        if not self._ended:
            self._ended = True
            self._handle.emit(Failed(finding))

    def _show(self, text: str, tokens: tuple[Token, ...], last: bool = False) -> None:
        self._pieces.append(text)
        if self._request.stream and (text or tokens or last):
            self._handle.emit(Delta(text, tokens, last))

    def _token(self, choice: Choice, piece: str, special: bool) -> Token:
        text = self._decode([choice.id]) if special else piece
        alternatives = tuple(
            Token(other, text if other == choice.id else self._spelling(other), logprob)
            for other, logprob in choice.alternatives
        )
        return Token(choice.id, text, choice.logprob, special, alternatives)

    def _spelling(self, token: int) -> str:
        # Decoded alone, a SentencePiece token would lose its leading space.
        alone = self._decode([token])
        return self._decode([token, token])[len(alone) :]
