"""The OpenVINO engine. A step holds the GIL, so one thread both takes requests and computes."""

import itertools
import logging
from collections import deque
from contextlib import suppress
from dataclasses import replace

from moorage.artifact.model import BASE
from moorage.catalog.problems.gguf import ENGINE_FAILED, ENGINE_REFUSED_MODEL
from moorage.catalog.problems.running import NON_FINITE_LOGITS, OUT_OF_MEMORY
from moorage.core.findings import MoorageError
from moorage.core.requests import Chat, Generate, Message, ModelRequest
from moorage.core.wording import cause
from moorage.engines.openvino.convert import convert_model
from moorage.engines.openvino.pipeline import PipelineFactory
from moorage.engines.openvino.request import PipelineRequest, generation_config, prefill_only_config
from moorage.engines.openvino.spec import SPEC
from moorage.engines.protocol import RequestHandle, WorkerEngine
from moorage.engines.text.grammar import GrammarCompiler
from moorage.engines.text.input_processor import InputProcessor
from moorage.engines.text.sampling_params import model_defaults
from moorage.engines.text.vocabulary import Vocabulary
from moorage.planning.plan import GgufPlan, Plan

_REMEMBERED_GRAMMARS = 256
# Prompts that begin with this many tokens alike are worth reading once.
_SHARED_PREFIX = 128

log = logging.getLogger(__name__)


class OpenVinoEngine(WorkerEngine[Plan | GgufPlan]):
    non_finite = NON_FINITE_LOGITS.finding(
        dtype=SPEC.title,
        hint="Check that the config belongs to the weights, or try --engine transformers.",
    )

    def __init__(self, plan: Plan | GgufPlan) -> None:
        super().__init__(SPEC, plan)
        self._ids = itertools.count()
        self._waiting: list[PipelineRequest] = []
        self._running: list[PipelineRequest] = []
        # Whether the pipeline can compile a grammar shows only in a step.
        self._good_grammars: deque[str] = deque(maxlen=_REMEMBERED_GRAMMARS)
        self._bad_grammars: deque[str] = deque(maxlen=_REMEMBERED_GRAMMARS)
        try:
            model = convert_model(plan)
            self._factory = PipelineFactory(plan, model)
            self._pipeline = self._factory.build()
        except MoorageError:
            raise
        except Exception as error:
            log.debug("Loading failed", exc_info=error)
            raise _load_error(error) from error
        self.context, configs = self._factory.context, (model.config, model.generation_config)
        vocabulary = Vocabulary(model.tokenizer, *configs, model.config.vocab_size)
        self._inputs = InputProcessor(self, vocabulary, model_defaults(*configs, plan.task.name))
        self._grammars = GrammarCompiler(vocabulary, free_whitespace=True)
        self._eos_id = min(vocabulary.eos_ids, default=0)

    def summary(self) -> str:
        return self._factory.summary

    def warm_up_request(self) -> ModelRequest:
        request = super().warm_up_request()
        assert isinstance(request, Generate)
        if self.plan.format != "gguf":
            return request
        # A GGUF file's template was written for llama.cpp, which may read what Jinja does not.
        return replace(request, prompt=Chat((Message("user", ("Hello",)),)), truncate=True)

    def add_request(self, request: ModelRequest, handle: RequestHandle) -> None:
        assert isinstance(request, Generate)
        if request.adapter == BASE and self.plan.model.default_adapter:
            raise SPEC.unsupported("a request for the base model, as its adapter is merged")
        prompt, params, output = self._inputs.process(request, handle)
        matcher = self._grammars.compile(request.grammar) if request.grammar else None
        config = generation_config(request, params, self._eos_id)
        grammar = repr(request.grammar) if request.grammar else None
        seeded = config.do_sample and request.sampling.seed is not None
        prefill = prefill_only_config(self._eos_id) if seeded else None
        self._waiting.append(PipelineRequest(prompt.ids, config, output, matcher, grammar, prefill))

    def step(self) -> bool:
        self._drop_finished()
        if not self._waiting and not self._running:
            return False
        self._schedule()
        try:
            self._pipeline.step()
        except RuntimeError as error:
            self._recover(error)
            return True
        for state in self._running:
            state.output.batch_size = max(state.output.batch_size, len(self._running))
            try:
                if state.prefill_config:
                    state.start_if_prefilled(self._pipeline, self._ids)
                else:
                    state.read()
            except Exception as error:
                state.output.fail(self.explain_error(error))
            if state.generated and self._is_untested(state) and state.grammar:
                self._good_grammars.append(state.grammar)
        self._drop_finished()
        return True

    def _is_untested(self, state: PipelineRequest) -> bool:
        """Whether it has a grammar that no step has compiled yet."""
        return state.grammar is not None and state.grammar not in self._good_grammars

    def _awaits_shared_prefix(self, state: PipelineRequest) -> bool:
        """The pipeline reuses only what it had computed when a request was added."""
        if len(state.prompt) <= _SHARED_PREFIX:
            return False
        prefix = state.prompt[:_SHARED_PREFIX]
        alike = [other for other in self._running if other.prompt[:_SHARED_PREFIX] == prefix]
        return bool(alike) and not any(other.generated for other in alike)

    def _must_wait(self, state: PipelineRequest) -> bool:
        if len(self._running) >= self.plan.options.max_batch or self._awaits_shared_prefix(state):
            return True
        # Only one untested grammar runs at a time, so that a step which raises has one suspect.
        return self._is_untested(state) and any(map(self._is_untested, self._running))

    def _schedule(self) -> None:
        waiting, self._waiting = self._waiting, []
        for state in waiting:
            if state.grammar in self._bad_grammars:
                state.output.fail(SPEC.unsupported("this schema or pattern").finding)
            elif self._must_wait(state):
                self._waiting.append(state)
            else:
                try:
                    state.start(self._pipeline, next(self._ids))
                except RuntimeError as error:
                    state.output.fail(self.explain_error(error))
                else:
                    self._running.append(state)

    def _drop_finished(self) -> None:
        for state in self._running:
            if state.output.finished:
                state.stop()
        self._running = [state for state in self._running if not state.output.finished]
        self._waiting = [state for state in self._waiting if not state.output.finished]

    def _recover(self, error: RuntimeError) -> None:
        """After a step has raised, every later one would."""
        log.warning("OpenVINO failed in a step, and is built anew: %s", cause(error))
        suspects = [s.grammar for s in self._running if s.grammar and self._is_untested(s)]
        self._bad_grammars += suspects
        for state in self._running:
            with suppress(RuntimeError):
                state.stop()
            state.interruptions += not suspects
            # With no suspect, each gets one more try.
            if state.interruptions > 1:
                hint = "Try --engine transformers."
                state.output.fail(
                    ENGINE_FAILED.finding(engine="OpenVINO", cause=cause(error), hint=hint)
                )
        self._waiting, self._running = self._running + self._waiting, []
        # The old one goes first: there may be no room for two.
        self._pipeline = None
        self._pipeline = self._factory.build()


def _load_error(error: Exception) -> MoorageError:
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY.error(detail=cause(error))
    hint = "Use another --engine, or set MOORAGE_DEBUG=1 to see where it failed."
    return ENGINE_REFUSED_MODEL.error(engine="OpenVINO", cause=cause(error), hint=hint)
