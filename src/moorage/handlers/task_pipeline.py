"""The `model` of a script's hooks: Moorage's engine, behaving as transformers 4's pipeline did."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import transformers

from moorage.core.wording import some
from moorage.engines.transformers.engine import TransformersEngine
from moorage.handlers.inline import InlineEngine
from moorage.handlers.script_media import current_request

# Python objects, which only transformers' own pipeline can pass on to `generate`.
_OBJECT_PARAMETERS = {
    *("streamer", "stopping_criteria", "logits_processor", "generation_config", "tokenizer"),
    *("prefix_allowed_tokens_fn", "assistant_model", "return_tensors", "handle_long_generation"),
    "add_special_tokens",
}
_TOKENIZER_KEYWORDS = ("truncation", "padding", "max_length")


def _as_list(value: Any) -> Any:
    texts = getattr(getattr(value, "dtype", None), "kind", None) in ("U", "O")  # NumPy or pandas.
    if texts:
        return value.tolist()
    return list(value) if isinstance(value, tuple | Iterator) else value


class TaskPipeline:
    def __init__(self, engine: TransformersEngine, defaults: dict[str, Any] | None = None) -> None:
        self._engine, self._defaults = InlineEngine(engine), defaults or {}
        loaded = engine.loaded
        parts = loaded.processors[loaded.plan.model.default_adapter]
        self.task, self.framework = loaded.plan.task.name, "pt"
        self._task = loaded.plan.task
        self.model, self.device = loaded.model, loaded.model.device
        self.tokenizer, self.processor = parts.tokenizer, parts.processor
        self.image_processor = getattr(parts.processor, "image_processor", None)
        self.generation_config = getattr(loaded.model, "generation_config", None)

    def __call__(self, *inputs: Any, **parameters: Any) -> Any:
        if self._task.family == "decoder" and parameters.keys() & _OBJECT_PARAMETERS:
            return self._stock(*inputs, **self._defaults | parameters)
        if self._task.family == "seq2seq" and parameters.keys() & _OBJECT_PARAMETERS:
            body = self._body(inputs, parameters)
            return self._generate(body["inputs"], self._defaults | body["parameters"])
        return self.answer(self._body(inputs, parameters))

    def answer(self, body: dict[str, Any]) -> Any:
        """Answer a whole toolkit body, as the server would without a script."""
        if isinstance(given := body.get("parameters") or {}, dict):
            body = body | {"parameters": self._without_legacy_keywords(self._defaults | given)}
        return self._engine.answer(body)

    def _without_legacy_keywords(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Drop or rename the keywords that transformers 4 accepted and Moorage would refuse."""
        task = self._task
        if task.family == "decoder":
            parameters.pop("padding", None)
        for old, new in task.parameter_aliases.items():
            if old in parameters:
                parameters.setdefault(new, parameters.pop(old))
        if task.long_input == "window":
            if ignored := [name for name in _TOKENIZER_KEYWORDS if name in parameters]:
                current_request.notices[f"Ignored parameters: {some(ignored)}"] = None
            return {name: value for name, value in parameters.items() if name not in ignored}
        return parameters

    def _generate(self, inputs: Any, options: dict[str, Any]) -> Any:
        """Imitate transformers 4's text-to-text pipelines, for options that are Python objects."""
        by_task = getattr(self.model.config, "task_specific_params", None) or {}
        own = dict(by_task.get(self.task, {}))
        prefix = options.pop("prefix", own.pop("prefix", None)) or ""
        as_ids, cut = options.pop("return_tensors", False), options.pop("truncation", False)
        clean = {"clean_up_tokenization_spaces": options.pop("clean_up_tokenization_spaces", False)}
        for name in ("batch_size", "return_text", "tokenizer", "add_special_tokens"):
            options.pop(name, None)
        options |= options.pop("generate_kwargs", None) or {}
        if "generation_config" not in options:
            options = own | options
        key = self._task.answer_key.removesuffix("_text")
        answers = []
        for text in inputs if isinstance(inputs, list) else [inputs]:
            ids = self.tokenizer(prefix + text, truncation=cut, return_tensors="pt").to(self.device)
            rows = self.model.generate(ids.input_ids, attention_mask=ids.attention_mask, **options)
            texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True, **clean)
            name, values = (f"{key}_token_ids", rows) if as_ids else (f"{key}_text", texts)
            answers.append([{name: value} for value in values])
        if not isinstance(inputs, list):
            return answers[0]
        return [each[0] if len(each) == 1 else each for each in answers]

    @cached_property
    def _stock(self) -> Any:
        return transformers.TextGenerationPipeline(self.model, self.tokenizer)

    def _body(self, arguments: tuple[Any, ...], parameters: dict[str, Any]) -> dict[str, Any]:
        captions = self._task.family == "vision" and not self._task.chat
        names = ("inputs", "images" if captions else "text_inputs")
        named = [parameters.pop(name) for name in names if name in parameters]
        values = [_as_list(value) for value in (*arguments, *named)]
        # The question answering pipelines also took each part of the input as an argument.
        keys = self._task.input_keys
        if "question" in keys and not (values and isinstance(values[0], dict | list)):
            given = dict(zip(keys, values, strict=False))
            values = [given | {name: parameters.pop(name) for name in keys if name in parameters}]
        return {"inputs": values[0] if values else None, "parameters": parameters}
