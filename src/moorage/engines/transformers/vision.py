"""Prompts for vision-language models and captioners, through the model's own processor."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from moorage.catalog.problems.payload import INVALID_IMAGE, INVALID_PAYLOAD
from moorage.core.requests import Chat, Generate, Image, Message
from moorage.core.wording import cause
from moorage.engines.media import decode_image
from moorage.engines.text.chat import apply_template
from moorage.engines.text.handwritten import DEFAULT_QUESTION, IMAGE_MARKERS, messages_about
from moorage.engines.text.input_processor import Prompt
from moorage.engines.text.limits import refuse_huge, too_long
from moorage.engines.text.vocabulary import Vocabulary
from moorage.engines.transformers.engine import TransformersEngine
from moorage.engines.transformers.inputs import TensorInputProcessor


class VisionInputProcessor(TensorInputProcessor):
    def __init__(
        self,
        engine: TransformersEngine,
        vocabulary: Vocabulary,
        defaults: Mapping[str, Any],
        processor: Any,
    ) -> None:
        super().__init__(engine, vocabulary, defaults)
        self._processor = processor
        self._reads_text = engine.loaded.model.config.model_type != "vision-encoder-decoder"
        self._has_template = bool(getattr(processor, "chat_template", None))
        self._image_token = str(getattr(processor, "image_token", "") or "")
        self._markers = re.compile(
            "|".join(filter(None, (re.escape(self._image_token), IMAGE_MARKERS.pattern)))
        )
        self._end_of_turn = vocabulary.find_end_of_turn(processor, typed_parts=True)
        # Padding is a setting of the shared tokenizer, and two threads call the processor.
        self._lock = threading.Lock()
        vocabulary.tokenizer.padding_side = "left"
        if vocabulary.tokenizer.pad_token is None:
            vocabulary.tokenizer.pad_token_id = vocabulary.pad_id

    def encode(self, request: Generate) -> Prompt:
        chat = request.prompt
        if isinstance(chat, tuple) or request.truncate:
            raise INVALID_PAYLOAD.error(
                reason="A vision model takes neither token ids nor truncation.",
                hint="Send the whole question as text.",
            )
        if isinstance(chat, str):
            chat = Chat(messages_about((), chat))
        chat = replace(chat, messages=tuple(self._cleaned(chat)))
        text, images = self._text(chat), tuple(chat.images)
        notices: tuple[str, ...] = ()
        if text is not None and not self._reads_text:
            text = None
            notices = ("This model only describes images, and was not given the prompt.",)
        refuse_huge(text or "", self.vocabulary.longest_token, self.context)
        # Captioners, which have no template, cannot be given a padded prompt.
        kind = (bool(images), self._splits(images), None if self._has_template else text)
        prompt = Prompt(
            [], chat.continue_final_message, self._end_of_turn, text=text, images=images, kind=kind
        )
        try:
            inputs = self.collate([prompt])
        except ValueError as error:
            raise INVALID_IMAGE.error(reason=f"is refused by the model ({cause(error)})") from error
        ids = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
        if len(ids) >= self.context:
            raise too_long(len(ids), self.context)
        return replace(prompt, ids=ids, notices=notices)

    def collate(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        first = prompts[0]
        arguments: dict[str, Any] = {"return_tensors": "pt"}
        if first.images:
            pictures = [[decode_image(image) for image in prompt.images] for prompt in prompts]
            arguments["images"] = pictures if self._has_template else [each[0] for each in pictures]
            if not self._splits(first.images):
                arguments["do_image_splitting"] = False
        if first.text is not None:
            bos = self.vocabulary.tokenizer.bos_token
            arguments["text"] = [prompt.text for prompt in prompts]
            arguments["padding"] = True
            arguments["add_special_tokens"] = not (bos and first.text.startswith(bos))
        with self._lock:
            return dict(self._processor(**arguments))

    def _cleaned(self, chat: Chat) -> list[Message]:
        """The template places the image tokens itself; any in the text would have no image."""
        cleaned: list[Message] = []
        for message in chat.messages:
            parts = [self._markers.sub("", p) if isinstance(p, str) else p for p in message.parts]
            message = replace(message, parts=tuple(parts))
            images = Chat((message,)).images
            if message.role == "user" and images:
                unwrapped = messages_about(images, message.text)
                # Without markup to remove, text and images keep the order that they came in.
                if len(unwrapped) > 1 or unwrapped[0].text != message.text.strip():
                    cleaned += unwrapped
                    continue
            cleaned.append(message)
        return cleaned

    def _text(self, chat: Chat) -> str | None:
        if self._has_template:
            return apply_template(self._processor, chat, typed_parts=True)
        if len(chat.images) != 1:
            raise INVALID_PAYLOAD.error(
                reason=f"This model describes one image at a time, and {len(chat.images)} came.",
                hint="Send exactly one.",
            )
        question = "\n".join(message.text for message in chat.messages)
        if self._image_token:
            return f"{self._image_token}{question}"
        return None if question == DEFAULT_QUESTION else question

    def _splits(self, images: Sequence[Image]) -> bool:
        """SmolVLM's family would enlarge even a thumbnail into 17 tiles, and gain no detail."""
        image_processor = getattr(self._processor, "image_processor", None)
        tile = getattr(image_processor, "max_image_size", None)
        if not getattr(image_processor, "do_image_splitting", False) or not tile:
            return True

        def needs_tiles(image: Image) -> bool:
            short, long = sorted(decode_image(image).size)
            # One tile is square, and would squash a strip.
            return bool(long > tile["longest_edge"] or long > 2 * short)

        return any(
            image.detail == "high" or (image.detail == "auto" and needs_tiles(image))
            for image in images
        )
