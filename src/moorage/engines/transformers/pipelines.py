"""The backend for transformers' pipeline tasks on text, images and speech."""

import base64
import io
from copy import deepcopy
from dataclasses import fields
from typing import Any

import PIL.Image
import soundfile
import transformers

from moorage.catalog.problems.payload import INVALID_PAYLOAD
from moorage.core.requests import Audio, Image, ModelRequest, Predict, Request
from moorage.core.wording import shorten
from moorage.engines.media import blank_image, decode_audio, decode_image, silence
from moorage.engines.protocol import Ticket
from moorage.engines.text.limits import refuse_huge, too_long
from moorage.engines.transformers.faults import is_out_of_memory
from moorage.engines.transformers.loaded import Loaded
from moorage.engines.transformers.processors import Processors
from moorage.engines.transformers.question_answering import QuestionAnswering, VisualQuestions
from moorage.engines.transformers.single_pass import Item, SinglePass

# These cut a long text by themselves, without a word.
_CUT_SILENTLY = ("token-classification", "zero-shot-classification")
# Their models' outputs depend on padding, or cannot be split by row.
_UNBATCHED = (
    "text-to-audio",
    "visual-question-answering",
    "zero-shot-object-detection",
    "zero-shot-audio-classification",
)
_WINDOW_SECONDS = 30


class Pipelines(SinglePass):
    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        self._task = loaded.plan.task
        self._pipelines = {name: self._build(parts) for name, parts in loaded.processors.items()}
        # The intake thread counts tokens while a pipeline changes its tokenizer's settings.
        self._counter = deepcopy(loaded.processors[None].tokenizer)
        self._longest_token = max(map(len, self._counter.get_vocab())) if self._counter else 0

    def warm_up_request(self) -> ModelRequest:
        name = self._task.name
        item: Any = "Hello"
        if self._task.medium != "text":
            item = blank_image() if self._task.medium == "image" else silence()
        if name == "fill-mask":
            item = f"Hello {self._counter.mask_token}"
        elif name == "question-answering":
            item = {"question": "Who?", "context": "Anna"}
        elif name == "visual-question-answering":
            item = {"image": item, "question": "What?"}
        parameters: dict[str, Any] = {"candidate_labels": ["a"]} if "zero-shot" in name else {}
        if name == "automatic-speech-recognition" and self.loaded.model.can_generate():
            parameters["generate_kwargs"] = {"max_new_tokens": 2}
        return Predict(item, parameters)

    def accept(self, request: Request, adapter: str | None, ticket: Ticket) -> None:
        assert isinstance(request, Predict)
        item = Item(ticket, adapter, request.item, dict(request.parameters))
        if self._task.medium == "text" and self._task.name != "question-answering":
            self._measure(item)
        elif isinstance(item.value, Image):
            # Only classifiers resize every image to one shape.
            size = decode_image(item.value).size
            item.kind = None if self._task.name.endswith("classification") else size
        elif self._task.medium == "audio":
            self._fit_to_length(item)
        if self._task.name in _UNBATCHED:
            item.kind = item.ticket
        self.queue.add(item)

    def compute(self, items: list[Item]) -> list[Any]:
        pipeline, options = self._pipelines[items[0].adapter], deepcopy(items[0].options)
        inputs = [self._decoded(item.value) for item in items]
        if self._task.name == "zero-shot-object-detection":
            inputs = [{"image": inputs[0], "candidate_labels": options.pop("candidate_labels")}]
        padded = not (self._counter and self._counter.pad_token is None)
        try:
            answers = pipeline(inputs, batch_size=len(inputs) if padded else 1, **options)
        # The warm-up passed, so it is this input that the model cannot take.
        except (ValueError, RuntimeError, transformers.pipelines.PipelineException) as error:
            if is_out_of_memory(error) or "CUDA" in str(error):
                raise
            raise INVALID_PAYLOAD.error(
                reason=f"The model cannot take this input: {shorten(str(error))}",
                hint="Check that it is neither empty nor too long, and check the parameters.",
            ) from error
        # This one pipeline unwraps a list of one.
        if self._task.name == "fill-mask" and len(inputs) == 1:
            answers = [answers]
        return [plain(answer) for answer in answers]

    def _build(self, parts: Processors) -> Any:
        model = self.loaded.model
        if self._task.name == "question-answering":
            return QuestionAnswering(model, parts.tokenizer, self.loaded.context)
        if self._task.name == "visual-question-answering":
            return VisualQuestions(model, parts.processor)
        if parts.tokenizer and self.context:
            parts.tokenizer.model_max_length = min(parts.tokenizer.model_max_length, self.context)
        return stock_pipeline(self.loaded, parts)

    def _measure(self, item: Item) -> None:
        context, options = self.loaded.context, item.options
        cuts = options.get("truncation") or self._task.name in _CUT_SILENTLY
        if options.get("stride", 0) > context // 2:
            raise INVALID_PAYLOAD.error(
                reason=f"'parameters.stride' cannot be {options['stride']}.",
                hint=f"It is the overlap of windows of {context} tokens: at most {context // 2}.",
            )
        pair = item.value if isinstance(item.value, dict) else {"text": item.value}
        if cuts and "stride" not in options:
            pair = {key: text[: self._longest_token * context] for key, text in pair.items()}
            item.value = pair if isinstance(item.value, dict) else pair["text"]
        if "stride" not in options:
            refuse_huge("".join(pair.values()), self._longest_token, context)
        tokens = len(self._counter(**pair, verbose=False)["input_ids"])
        if tokens > context and not cuts:
            raise too_long(tokens, context)
        if tokens > context and not (options.get("truncation") or "stride" in options):
            item.notices = (f"Only the first {context} tokens of the input were read.",)
        if "max_length" in options:
            options["max_length"] = min(options["max_length"], context)
        item.tokens = min(tokens, context)

    def _decoded(self, value: Any) -> Any:
        if isinstance(value, Audio):
            return decode_audio(value, self.loaded.processors[None].feature_extractor.sampling_rate)
        return decode_image(value) if isinstance(value, Image) else value

    def _fit_to_length(self, item: Item) -> None:
        """Long speech is transcribed in windows, which the caller need not ask for."""
        model, options = self.loaded.model, item.options
        seconds = soundfile.info(io.BytesIO(item.value.data)).duration
        whisper = model.config.model_type == "whisper"
        # Padding changes what the others hear.
        item.kind = seconds > _WINDOW_SECONDS if whisper else seconds
        if self._task.name != "automatic-speech-recognition":
            return
        if not model.can_generate() and options.keys() & {"generate_kwargs", "max_new_tokens"}:
            item.notices = ("This model does not generate, so generation options have no effect.",)
        if seconds > _WINDOW_SECONDS and "chunk_length_s" not in options:
            if whisper:
                options["return_timestamps"] = options.get("return_timestamps") or True
            else:
                options["chunk_length_s"] = _WINDOW_SECONDS


def stock_pipeline(loaded: Loaded, parts: Processors) -> Any:
    """transformers' own pipeline for the task, around a model that is already placed."""
    model, task = loaded.model, loaded.plan.task.name
    given = {field.name: value for field in fields(parts) if (value := getattr(parts, field.name))}
    # Given no device, a pipeline moves the model to GPU 0.
    if not hasattr(model, "hf_device_map"):
        given["device"] = model.device
    kind = transformers.pipelines.check_task(task)[1]["impl"]
    kind = getattr(transformers, kind.rpartition(".")[2]) if isinstance(kind, str) else kind
    return kind(model=model, task=task, **given)


def plain(value: Any) -> Any:
    """JSON-like data, since the front has no torch. A picture becomes a base64 PNG."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, PIL.Image.Image):
        file = io.BytesIO()
        value.save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
