"""The OpenVINO engine. A step holds the GIL, so one thread both takes requests and computes."""

import itertools
import logging
from collections import deque
from contextlib import suppress

from moorage.artifact.model import BASE
from moorage.catalog.problems.gguf import ENGINE_FAILED, ENGINE_REFUSED_MODEL
from moorage.catalog.problems.payload import UNKNOWN_ADAPTER
from moorage.catalog.problems.running import INTERNAL_ERROR, NON_FINITE_LOGITS, OUT_OF_MEMORY
from moorage.core.events import Event, Failed, Finished
from moorage.core.findings import Finding, MoorageError
from moorage.core.requests import Chat, Generate, Message, Request, Sampling
from moorage.core.wording import cause, choices
from moorage.engines.openvino.job import LEAST_LOGPROB, Job
from moorage.engines.openvino.parameters import generation_config, lacking, priming_config
from moorage.engines.openvino.pipeline import Pipelines
from moorage.engines.openvino.source import read_source
from moorage.engines.protocol import Cancel, Emit, EngineInfo, RequestHandle
from moorage.engines.transformers.grammar import Grammars
from moorage.engines.transformers.prompts import DecoderPrompts
from moorage.engines.transformers.reception import receive
from moorage.engines.transformers.settings import model_defaults
from moorage.engines.transformers.vocabulary import Vocabulary
from moorage.planning.plan import GgufPlan, Plan

_REMEMBERED_GRAMMARS = 256
# Prompts that begin with this many tokens alike are worth reading once.
_SHARED_OPENING = 128

log = logging.getLogger(__name__)


class OpenVinoEngine:
    def __init__(self, plan: Plan | GgufPlan) -> None:
        self._plan, self._ids = plan, itertools.count()
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        # Whether the pipeline can compile a grammar shows only in a step.
        self._proven: deque[str] = deque(maxlen=_REMEMBERED_GRAMMARS)
        self._broken: deque[str] = deque(maxlen=_REMEMBERED_GRAMMARS)
        try:
            source = read_source(plan)
            self._pipelines = Pipelines(plan, source)
            self._pipeline = self._pipelines.build()
        except MoorageError:
            raise
        except Exception as error:
            log.debug("Loading failed", exc_info=error)
            raise _refusal(error) from error
        vocabulary = Vocabulary(source.tokenizer, source, source.config.vocab_size)
        self._prompts = DecoderPrompts(vocabulary, plan.task.name, self._pipelines.context)
        self._defaults = model_defaults(source, plan.task.name)
        self._grammars = Grammars(vocabulary, free_whitespace=True)
        self._eos_id = min(vocabulary.eos_ids, default=0)
        merged = plan.model.default_adapter
        self.info = EngineInfo(
            name=plan.model.name,
            task=plan.task,
            adapters=(merged, BASE) if merged else (),
            aliases=(plan.options.model,),
            context=self._pipelines.context,
            summary=f"{plan.task.name}, {self._pipelines.summary}",
        )
        self._warm_up()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request, emit: Emit) -> Cancel:
        assert isinstance(request, Generate)
        handle = RequestHandle(emit)
        try:
            self._waiting.append(self._job(request, handle))
        except BaseException as error:  # A panic in tokenizers' Rust is no `Exception`.
            emit(Failed(_failure_of(error)))
        return handle.cancel

    def step(self) -> None:
        self._drop_ended()
        self._admit()
        try:
            self._pipeline.step()
        except RuntimeError as error:
            self._recover(error)
            return
        for job in self._running:
            job.transcript.batch_size = max(job.transcript.batch_size, len(self._running))
            try:
                if job.primer:
                    job.go_on_if_primed(self._pipeline, self._ids)
                else:
                    job.read()
            except Exception as error:
                job.transcript.fail(_failure_of(error))
            if job.written and self._is_unproven(job) and job.grammar:
                self._proven.append(job.grammar)
        self._drop_ended()

    def _job(self, request: Generate, handle: RequestHandle) -> Job:
        merged = self._plan.model.default_adapter
        if request.adapter == BASE and merged:
            raise lacking("a request for the base model, as its adapter is merged")
        if request.adapter not in (None, BASE, merged):
            hint = choices(str(request.adapter), self.info.adapters or [BASE])
            raise UNKNOWN_ADAPTER.error(name=request.adapter, hint=hint)
        prompt, settings, transcript = receive(
            request, handle, self._plan, self._prompts, self._defaults
        )
        constraint = self._grammars.constrain(request.grammar) if request.grammar else None
        config = generation_config(request, settings, self._eos_id)
        grammar = repr(request.grammar) if request.grammar else None
        seeded = config.do_sample and request.sampling.seed is not None
        primer = priming_config(self._eos_id) if seeded else None
        return Job(prompt.ids, config, transcript, constraint, grammar, primer)

    def _is_unproven(self, job: Job) -> bool:
        return job.grammar is not None and job.grammar not in self._proven

    def _follows_another(self, job: Job) -> bool:
        """The pipeline reuses only what it had computed when a request was added."""
        if len(job.prompt) <= _SHARED_OPENING:
            return False
        opening = job.prompt[:_SHARED_OPENING]
        alike = [other for other in self._running if other.prompt[:_SHARED_OPENING] == opening]
        return bool(alike) and not any(other.written for other in alike)

    def _admit(self) -> None:
        """One unproven grammar at a time, so that a step which raises has one suspect."""
        waiting, self._waiting = self._waiting, []
        for job in waiting:
            full = len(self._running) >= self._plan.options.max_batch
            if job.grammar in self._broken:
                job.transcript.fail(lacking("this schema or pattern").finding)
            elif (
                full
                or self._follows_another(job)
                or (self._is_unproven(job) and any(map(self._is_unproven, self._running)))
            ):
                self._waiting.append(job)
            else:
                try:
                    job.start(self._pipeline, next(self._ids))
                except RuntimeError as error:
                    job.transcript.fail(_failure_of(error))
                else:
                    self._running.append(job)

    def _drop_ended(self) -> None:
        for job in self._running:
            if job.transcript.over:
                job.stop()
        self._running = [job for job in self._running if not job.transcript.over]
        self._waiting = [job for job in self._waiting if not job.transcript.over]

    def _recover(self, error: RuntimeError) -> None:
        """After a step has raised, every later one would."""
        log.warning("OpenVINO failed in a step, and is built anew: %s", cause(error))
        suspects = [job.grammar for job in self._running if job.grammar and self._is_unproven(job)]
        self._broken += suspects
        for job in self._running:
            with suppress(RuntimeError):
                job.stop()
            job.interruptions += not suspects
            # With no suspect, each gets one more try.
            if job.interruptions > 1:
                hint = "Try --engine transformers."
                job.transcript.fail(
                    ENGINE_FAILED.finding(engine="OpenVINO", cause=cause(error), hint=hint)
                )
        self._waiting, self._running = self._running + self._waiting, []
        # The old one goes first: there may be no room for two.
        self._pipeline = None
        self._pipeline = self._pipelines.build()

    def _warm_up(self) -> None:
        events: list[Event] = []
        # A GGUF file's template was written for llama.cpp, which may read what Jinja does not.
        prompt = (
            Chat((Message("user", ("Hello",)),)) if isinstance(self._plan, GgufPlan) else "Hello"
        )
        sampling = Sampling(max_new_tokens=2, do_sample=False)
        self.submit(Generate(prompt, sampling, logprobs=0, truncate=True), events.append)
        while self.busy:
            self.step()
        if isinstance(last := events[-1], Failed):
            raise MoorageError(last.finding)
        assert isinstance(last, Finished)
        if any(token.logprob == LEAST_LOGPROB for token in last.tokens):
            hint = "Check that the config belongs to the weights, or try --engine transformers."
            raise NON_FINITE_LOGITS.error(dtype="OpenVINO", hint=hint)


def _refusal(error: Exception) -> MoorageError:
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY.error(detail=cause(error))
    hint = "Use another --engine, or set MOORAGE_DEBUG=1 to see where it failed."
    return ENGINE_REFUSED_MODEL.error(engine="OpenVINO", cause=cause(error), hint=hint)


def _failure_of(error: BaseException) -> Finding:
    if isinstance(error, MoorageError):
        return error.finding
    log.error("A request failed", exc_info=error)
    return INTERNAL_ERROR.finding(cause=cause(error))
