"""Infer a model's task from its config, by what each task declares."""

import re
from dataclasses import replace
from typing import Any

from moorage.artifact.model import Model
from moorage.catalog.problems.loading import TASK_NOT_INFERRED
from moorage.catalog.tasks import TASKS, Task, find_task
from moorage.core.wording import choices


def choose_task(model: Model, requested: str | None) -> Task:
    if requested:
        return _for_model(find_task(requested), model.config)
    for adapter in model.adapters:
        for task in TASKS.values():
            if task.peft_task_type == str(adapter.config.get("task_type")):
                return task
    return TASKS[infer_task(model.config, (model.folder / "modules.json").is_file())]


def _for_model(task: Task, config: dict[str, Any]) -> Task:
    """A vision-language model also generates text, but only its own class loads all of it."""
    vision_chat = TASKS["image-text-to-text"]
    if "vision_config" not in config:
        return task
    if task.model_types and config.get("model_type") not in task.model_types:
        return replace(
            vision_chat, name=task.name, input_keys=task.input_keys, answer_key=task.answer_key
        )
    return vision_chat if task.family == "decoder" else task


def infer_task(config: dict[str, Any], is_sentence_transformer: bool = False) -> str:
    names, auto_map = config.get("architectures"), config.get("auto_map")
    architecture = str(names[0]) if names and isinstance(names, list) else ""
    keys = {*config, *(auto_map if isinstance(auto_map, dict) else ())}
    if not config.get("is_encoder_decoder"):
        keys.discard("is_encoder_decoder")
    if is_sentence_transformer:
        keys.add("modules.json")
    matches = [
        (match.priority, task.name)
        for task in TASKS.values()
        for match in task.inferred_from
        if re.search(match.architecture, architecture) and (not match.keys or keys & {*match.keys})
    ]
    if not matches:
        raise TASK_NOT_INFERRED.error(
            architecture=architecture or "(config.json names none)", hint=choices("", TASKS)
        )
    return max(matches, key=lambda match: match[0])[1]
