"""Hold an answer to a JSON schema or a regular expression, with llguidance."""

import json
from typing import Any

from moorage.catalog.problems.payload import INVALID_GRAMMAR
from moorage.core.requests import Grammar
from moorage.core.wording import shorten
from moorage.engines.text.vocabulary import Vocabulary

# Small models that are free to write whitespace often write nothing else.
JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
# For checking what another engine has written.
_FREE_STYLE = {"whitespace_pattern": r"[ \t\r\n]{1,64}", "coerce_one_of": True}


class GrammarMatcher:
    """One answer's progress through its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    def allowed(self) -> bytearray:
        """A byte for each token, which is 0 if it cannot come next."""
        allowed = bytearray(self._matcher.compute_logit_bias())
        self._check()
        return allowed

    def consume(self, token: int) -> bool:
        """Whether the answer is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise INVALID_GRAMMAR.error(cause=_one_line(self._matcher.get_error()))


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which is indexed when the first one comes."""

    def __init__(self, vocabulary: Vocabulary, *, free_whitespace: bool = False) -> None:
        self._vocabulary = vocabulary
        self._style = _FREE_STYLE if free_whitespace else JSON_STYLE
        self._index: Any = None

    def compile(self, grammar: Grammar) -> GrammarMatcher:
        from llguidance import LLMatcher, hf

        vocabulary = self._vocabulary
        try:
            if self._index is None:
                size = max(vocabulary.size, len(vocabulary.tokenizer))
                self._index = hf.from_tokenizer(
                    vocabulary.tokenizer, size, sorted(vocabulary.eos_ids)
                )
            if grammar.kind == "regex":
                compiled = LLMatcher.grammar_from_regex(grammar.value)
            else:
                compiled = LLMatcher.grammar_from_json_schema(grammar.value, defaults=self._style)
        except ValueError as error:
            raise INVALID_GRAMMAR.error(cause=shorten(str(error))) from error
        return GrammarMatcher(LLMatcher(self._index, compiled, log_level=0))


def validate_grammar(grammar: Grammar, style: dict[str, Any]) -> Any:
    """Check a grammar that a server will enforce, and return its pattern or its parsed schema."""
    from llguidance import LLMatcher

    value = grammar.value
    try:
        if grammar.kind == "regex":
            compiled = LLMatcher.grammar_from_regex(value)
        else:
            value = json.loads(value) if isinstance(value, str) else value
            compiled = LLMatcher.grammar_from_json_schema(value, defaults=style)
        fault = LLMatcher.validate_grammar(compiled)
    except (ValueError, TypeError, RecursionError) as error:
        fault = str(error)
    if fault:
        raise INVALID_GRAMMAR.error(cause=_one_line(fault))
    return value


def _one_line(message: str) -> str:
    return shorten(" ".join(message.split()))
