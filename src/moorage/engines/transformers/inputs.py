"""Prompts for transformers' decoders and encoder-decoders, and the padded batches of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from moorage.catalog.problems.payload import INVALID_PAYLOAD
from moorage.catalog.tasks import language_pair
from moorage.core.requests import Chat, Generate
from moorage.core.wording import choices
from moorage.engines.text.chat import tools_as_text
from moorage.engines.text.input_processor import InputProcessor, Prompt
from moorage.engines.text.limits import refuse_huge, too_long
from moorage.engines.text.vocabulary import Vocabulary
from moorage.engines.transformers.engine import TransformersEngine


class TensorInputProcessor(InputProcessor):
    def __init__(
        self, engine: TransformersEngine, vocabulary: Vocabulary, defaults: Mapping[str, Any]
    ) -> None:
        super().__init__(engine, vocabulary, defaults)
        self.is_encoder_decoder = engine.loaded.model.config.is_encoder_decoder

    def collate(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """The mask comes from the lengths: the pad token may also occur inside a prompt."""
        pads_left = self._task.family != "seq2seq"
        width = max(len(prompt.ids) for prompt in prompts)
        ids = torch.full((len(prompts), width), self.vocabulary.pad_id)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            span = slice(width - len(prompt.ids), None) if pads_left else slice(len(prompt.ids))
            ids[row, span], mask[row, span] = torch.tensor(prompt.ids), 1
        return {"input_ids": ids, "attention_mask": mask}


class Seq2SeqInputProcessor(TensorInputProcessor):
    """The prompt is read whole by the encoder, and may name its languages."""

    def __init__(
        self, engine: TransformersEngine, vocabulary: Vocabulary, defaults: Mapping[str, Any]
    ) -> None:
        super().__init__(engine, vocabulary, defaults)
        self._prefix = defaults.get("prefix", "")
        self._default_source = getattr(vocabulary.tokenizer, "src_lang", None)

    def encode(self, request: Generate) -> Prompt:
        prompt, tokenizer = request.prompt, self.vocabulary.tokenizer
        if isinstance(prompt, Chat):
            self._refuse_images(prompt)
            prompt = "\n".join(message.text for message in tools_as_text(prompt).messages)
        first_token = self._set_languages(request)
        ids = self._encode_whole(prompt, request) if isinstance(prompt, str) else list(prompt)
        if len(ids) > self.context:
            raise too_long(len(ids), self.context)
        notices: tuple[str, ...] = ()
        if len(ids) > tokenizer.model_max_length:
            notices = (f"The input is longer than the {tokenizer.model_max_length} tokens that "
                       "the model was trained on.",)  # fmt: skip
        return Prompt(self._verify_ids(ids), forced_first_token=first_token, notices=notices)

    def _encode_whole(self, text: str, request: Generate) -> list[int]:
        tokenizer, longest = self.vocabulary.tokenizer, self.vocabulary.longest_token
        if not text.strip():
            return []
        most, prefix = None, self._prefix if request.prefix is None else request.prefix
        if request.truncate:
            asked = tokenizer.model_max_length if request.truncate is True else request.truncate
            most, text = min(self.context, asked), text[: longest * self.context]
        refuse_huge(text, longest, self.context)
        return list(
            tokenizer.encode(prefix + text, truncation=bool(most), max_length=most, verbose=False)
        )

    def _set_languages(self, request: Generate) -> int | None:
        """For multilingual translators. Gives the token that the answer must start with."""
        tokenizer = self.vocabulary.tokenizer
        source, target = request.source_language, request.target_language
        if self._default_source is None:
            if source or target:
                raise INVALID_PAYLOAD.error(
                    reason="This model takes no src_lang or tgt_lang.",
                    hint="Leave them out; for T5, start it with --task translation_xx_to_yy.",
                )
            return None
        if pair := language_pair(self._task.name):
            source, target = source or pair[0], target or pair[1]
        codes = getattr(tokenizer, "lang_code_to_id", None) or self.vocabulary.special_by_text
        for language in filter(None, (source, target)):
            if language not in codes:
                raise INVALID_PAYLOAD.error(
                    reason=f"The model knows no language '{language}'.",
                    hint=choices(language, codes),
                )
        tokenizer.src_lang = source or self._default_source
        return codes[target] if target else None
