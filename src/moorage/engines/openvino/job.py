"""One request in the pipeline: its tokens are checked here, and go on to its transcript."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import openvino
from openvino_genai import GenerationStatus

from moorage.catalog.problems.gguf import CACHE_FULL, ENGINE_FAILED
from moorage.core.findings import MoorageError
from moorage.engines.openvino.parameters import lacking
from moorage.engines.text.transcript import Choice, Transcript
from moorage.engines.transformers.grammar import Constraint

# JSON has neither -inf nor NaN.
LEAST_LOGPROB = -9999.0


@dataclass(eq=False, slots=True)
class Job:
    prompt: list[int]
    config: Any
    transcript: Transcript
    # The pipeline passes over parts of a schema in silence, so another matcher follows it.
    constraint: Constraint | None
    # Names its grammar, if it has one.
    grammar: str | None
    # A first pass that only fills the cache. See `priming_config`.
    primer: Any = None
    written: list[int] = field(default_factory=list)
    # How often a step has failed around it, for no known reason.
    interruptions: int = 0
    _handle: Any = None
    _to_repeat: deque[int] = field(default_factory=deque)

    def start(self, pipeline: Any, id_: int) -> None:
        """Also in a new pipeline, after some tokens. A grammar can only begin again."""
        self._to_repeat = deque(self.written if self.grammar else ())
        ids = self.prompt if self.grammar else self.prompt + self.written
        if not self.grammar:
            self.config.min_new_tokens = max(0, self.config.min_new_tokens - len(self.written))
        tensor = openvino.Tensor(numpy.array([ids], numpy.int64))
        self._handle = pipeline.add_request(id_, tensor, self.primer or self.config)

    def go_on_if_primed(self, pipeline: Any, ids: Iterator[int]) -> None:
        if self._handle.get_status() != GenerationStatus.RUNNING:
            self.primer = None
            self.start(pipeline, next(ids))

    def stop(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = None

    def read(self) -> None:
        """Takes what the last step wrote."""
        while not self.transcript.over and self._handle.can_read():
            for output in self._handle.read().values():
                for token, logprob in zip(
                    output.generated_ids, output.generated_log_probs, strict=True
                ):
                    if not self.transcript.over:
                        self._take(token, logprob)
        status = self._handle.get_status()
        if not self.transcript.over and status == GenerationStatus.FINISHED:
            self.transcript.finish("eos")
        elif not self.transcript.over and status != GenerationStatus.RUNNING:
            raise CACHE_FULL.error()

    def _take(self, token: int, logprob: float) -> None:
        if self._to_repeat:
            if token != self._to_repeat.popleft():
                cause = "it was built anew, and the answer did not repeat."
                raise ENGINE_FAILED.error(engine="OpenVINO", cause=cause, hint="Send it again.")
            return
        try:
            completes = self.constraint.consume(token) if self.constraint else False
        except MoorageError as error:
            raise lacking("all of this schema or pattern") from error
        self.written.append(token)
        self.transcript.add(Choice(token, max(LEAST_LOGPROB, logprob), completes=completes))
