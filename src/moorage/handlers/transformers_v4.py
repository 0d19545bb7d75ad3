"""Restore the parts of transformers 4 that scripts often use and transformers 5 removed.

Nothing here imports transformers, because a script may bring any version of it, or none.
"""

import functools
import shutil
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The tasks that transformers 5 removed, with the model that each had by default.
REMOVED = {
    "summarization": "sshleifer/distilbart-cnn-12-6",
    "translation": "google-t5/t5-base",
    "text2text-generation": "google-t5/t5-base",
    "question-answering": "distilbert/distilbert-base-cased-distilled-squad",
    "image-to-text": "ydshieh/vit-gpt2-coco-en",
    "visual-question-answering": "dandelin/vilt-b32-finetuned-vqa",
    "vqa": "dandelin/vilt-b32-finetuned-vqa",
}


def supply_old_pipelines() -> None:
    sys.meta_path[:0] = [
        _PatchOnImport("transformers.pipelines", _patch_pipelines),
        _PatchOnImport("transformers.utils.import_utils", add_removed_classes),
        _PatchOnImport("transformers.tokenization_utils_base", add_tokenizer_methods),
    ]


class _PatchOnImport(MetaPathFinder):
    def __init__(self, module: str, patch: Callable[[Any], None]) -> None:
        self._module, self._patch = module, patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._module else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patch(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def _patch_pipelines(module: Any) -> None:
    if "summarization" not in module.SUPPORTED_TASKS:
        module.pipeline = _with_removed_tasks(module.pipeline)


def _with_removed_tasks(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def pipeline(task: str | None = None, model: Any = None, *more: Any, **options: Any) -> Any:
        default = REMOVED.get(str(task).partition("_")[0])
        if default is None or task is None:
            made = stock(task, model, *more, **_renamed(options))
            return _hearing_without_ffmpeg(with_old_keywords(made))
        from moorage.handlers.adoption import adopt

        options |= dict(zip(("config", "tokenizer"), more, strict=False))
        return adopt(task, default if model is None else model, options)

    return pipeline


def _hearing_without_ffmpeg(pipeline: Any) -> Any:
    """The toolkit's image has ffmpeg, with which these pipelines read an audio file's bytes."""
    hears = str(pipeline.task).endswith(("speech-recognition", "audio-classification"))
    if not hears or shutil.which("ffmpeg"):
        return pipeline
    from moorage.handlers.stock_pipelines import samples

    stock = type(pipeline)

    def preprocess(self: Any, item: Any, **options: Any) -> Any:
        item = samples(self, item) if isinstance(item, str | bytes | bytearray) else item
        return stock.preprocess(self, item, **options)

    pipeline.__class__ = type(stock.__name__, (stock,), {"preprocess": preprocess})
    return pipeline


def _renamed(options: dict[str, Any]) -> dict[str, Any]:
    if options.pop("return_all_scores", False):
        options["top_k"] = None
    if options.pop("grouped_entities", False):
        options.setdefault("aggregation_strategy", "simple")
    if options.get("framework") == "pt":
        del options["framework"]
    if "use_auth_token" in options:
        options["token"] = options.pop("use_auth_token")
    return options


def with_old_keywords(pipeline: Any) -> Any:
    """transformers 5 would take `return_all_scores` silently, and give one score."""
    if pipeline.task not in (
        "text-classification",
        "sentiment-analysis",
        "token-classification",
        "ner",
    ):
        return pipeline
    stock = type(pipeline)

    def call(self: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        if options.get("return_all_scores") and isinstance(inputs, str):
            inputs = [inputs]
        return stock.__call__(self, inputs, *more, **_renamed(options))

    pipeline.__class__ = type(stock.__name__, (stock,), {"__call__": call})
    return pipeline


_RENAMED = {"AutoModelForVision2Seq": "AutoModelForImageTextToText"}
_PIPELINE_TASKS = {
    "SummarizationPipeline": "summarization",
    "TranslationPipeline": "translation",
    "Text2TextGenerationPipeline": "text2text-generation",
    "QuestionAnsweringPipeline": "question-answering",
    "ImageToTextPipeline": "image-to-text",
    "VisualQuestionAnsweringPipeline": "visual-question-answering",
}


def add_removed_classes(import_utils: Any) -> None:
    """On the package's class, since transformers replaces its own module object as it loads."""
    stock = import_utils._LazyModule.__getattr__

    def find(package: Any, name: str) -> Any:
        try:
            return stock(package, name)
        except AttributeError:
            if package.__name__ == "transformers" and name in _RENAMED:
                return stock(package, _RENAMED[name])
            if package.__name__ == "transformers" and name in _PIPELINE_TASKS:
                return _pipeline_class(name)
            raise

    import_utils._LazyModule.__getattr__ = find


def _pipeline_class(name: str) -> type:
    def build(_: type, model: Any, tokenizer: Any = None, task: str = "", **options: Any) -> Any:
        from moorage.handlers.adoption import adopt

        return adopt(task or _PIPELINE_TASKS[name], model, options | {"tokenizer": tokenizer})

    return type(name, (), {"__new__": build, "__init_subclass__": classmethod(_refuse_subclass)})


def _refuse_subclass(subclass: type) -> None:
    """Its methods would never be called."""
    raise TypeError(
        f"{subclass.__name__} extends a pipeline that transformers 5 removed: "
        "put transformers<5 in code/requirements.txt"
    )


def add_tokenizer_methods(module: Any) -> None:
    base = module.PreTrainedTokenizerBase
    for method in (encode_plus, batch_encode_plus):
        if not hasattr(base, method.__name__):
            setattr(base, method.__name__, method)


def encode_plus(tokenizer: Any, text: Any, text_pair: Any = None, **options: Any) -> Any:
    if options.pop("pad_to_max_length", False):
        options.setdefault("padding", "max_length" if options.get("max_length") else True)
        options.setdefault("truncation", bool(options.get("max_length")))
    return tokenizer(text, text_pair, **options)


def batch_encode_plus(tokenizer: Any, batch_text_or_text_pairs: Any, **options: Any) -> Any:
    return encode_plus(tokenizer, list(batch_text_or_text_pairs), **options)
