"""What any engine with a transformers tokenizer settles about a request before it computes."""

from collections.abc import Mapping
from typing import Any

from moorage.catalog.problems.payload import INPUT_TOO_LONG, UNSUPPORTED_REQUEST
from moorage.core.requests import Generate
from moorage.engines.protocol import RequestHandle
from moorage.engines.text.transcript import Transcript
from moorage.engines.transformers.prompts import DecoderPrompts, Prompt
from moorage.engines.transformers.settings import Settings, settle
from moorage.planning.plan import GgufPlan, Plan


def receive(
    request: Generate,
    handle: RequestHandle,
    plan: Plan | GgufPlan,
    prompts: DecoderPrompts,
    defaults: Mapping[str, Any],
    *,
    encoder_decoder: bool = False,
) -> tuple[Prompt, Settings, Transcript]:
    _require_supported(request, plan)
    prompt, vocabulary, most = prompts.prepare(request), prompts.vocabulary, plan.options.max_input
    if most and len(prompt.ids) > most:
        raise INPUT_TOO_LONG.error(tokens=len(prompt.ids), limit=most)
    # An encoder-decoder's answer starts from one token of its own.
    taken = 1 if encoder_decoder else len(prompt.ids)
    settings = settle(request, prompt, defaults, vocabulary, taken, prompts.context)
    transcript = Transcript(
        request,
        handle,
        settings.ending,
        vocabulary.decode,
        vocabulary.special_ids,
        prompt.ids if prompt.continues else (),
    )
    transcript.prompt_tokens = len(prompt.ids)
    transcript.seed = settings.seed if settings.do_sample else None
    transcript.notices = prompt.notices
    return prompt, settings, transcript


def _require_supported(request: Generate, plan: Plan | GgufPlan) -> None:
    task, translates = plan.task.name, plan.task.family == "seq2seq"
    if request.grammar and translates:
        hint = "Use a decoder, or leave the schema out."
        raise UNSUPPORTED_REQUEST.error(task=task, action="follow a schema or pattern", hint=hint)
    if (request.source_language or request.target_language) and not translates:
        hint = "Name the language in the prompt."
        raise UNSUPPORTED_REQUEST.error(task=task, action="take src_lang or tgt_lang", hint=hint)
