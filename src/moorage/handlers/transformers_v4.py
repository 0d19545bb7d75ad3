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

from moorage.catalog.tasks import TASKS, get_task

_RENAMED = {"AutoModelForVision2Seq": "AutoModelForImageTextToText"}
_PIPELINE_TASKS = {
    task.removed_pipeline: task.name for task in TASKS.values() if task.removed_pipeline
}
_OLD_KEYWORDS = {"return_all_scores", "grouped_entities"}


def patch_transformers_on_import() -> None:
    sys.meta_path[:0] = [
        _PatchOnImport("transformers.pipelines", _patch_pipelines),
        _PatchOnImport("transformers.utils.import_utils", _add_removed_classes),
        _PatchOnImport("transformers.tokenization_utils_base", _add_tokenizer_methods),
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
    if not hasattr(module, "SummarizationPipeline"):  # transformers 4 needs no patch.
        module.pipeline = _with_removed_tasks(module.pipeline)


def _with_removed_tasks(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def pipeline(task: str | None = None, model: Any = None, *more: Any, **options: Any) -> Any:
        known = get_task(str(task).partition("_")[0])
        if not (task and known and known.removed_pipeline):
            made = stock(task, model, *more, **_modern_keywords(options))
            return _with_audio_decoding(with_old_keywords(made))
        from moorage.handlers.adoption import adopt

        options |= dict(zip(("config", "tokenizer"), more, strict=False))
        return adopt(task, known.default_model if model is None else model, options)

    return pipeline


def _with_audio_decoding(pipeline: Any) -> Any:
    """Audio pipelines decode files with ffmpeg, which the toolkit's image has and ours may lack."""
    task = get_task(pipeline.task)
    if not (task and task.medium == "audio") or shutil.which("ffmpeg"):
        return pipeline
    from moorage.handlers.stock_pipelines import load_audio

    stock = type(pipeline)

    def preprocess(self: Any, item: Any, **options: Any) -> Any:
        item = load_audio(self, item) if isinstance(item, str | bytes | bytearray) else item
        return stock.preprocess(self, item, **options)

    pipeline.__class__ = type(stock.__name__, (stock,), {"preprocess": preprocess})
    return pipeline


def _modern_keywords(options: dict[str, Any]) -> dict[str, Any]:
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
    """transformers 5 would ignore `return_all_scores` and `grouped_entities` silently."""
    task = get_task(pipeline.task)
    if not (task and _OLD_KEYWORDS.intersection(task.parameters)):
        return pipeline
    stock = type(pipeline)

    def call(self: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        if options.get("return_all_scores") and isinstance(inputs, str):
            inputs = [inputs]
        return stock.__call__(self, inputs, *more, **_modern_keywords(options))

    pipeline.__class__ = type(stock.__name__, (stock,), {"__call__": call})
    return pipeline


def _add_removed_classes(import_utils: Any) -> None:
    """Patch the module's class, because transformers replaces its module object as it loads."""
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
    """The stand-in is no real pipeline, so a subclass's methods would never be called."""
    raise TypeError(
        f"{subclass.__name__} extends a pipeline that transformers 5 removed: "
        "put transformers<5 in code/requirements.txt"
    )


def _add_tokenizer_methods(module: Any) -> None:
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
