import os
import shutil
from pathlib import Path
from typing import Any

from moorage.artifact.configs import read_json
from moorage.catalog.tasks import infer_task


def get_pipeline(task: str, device: int, model_dir: Any, **kwargs: Any) -> Any:
    import transformers

    from moorage.handlers.stock_pipelines import guard_media

    if not task:
        raise OSError("The task is not set: define HF_TASK.")
    made = transformers.pipeline(task, os.fspath(model_dir), device=device, **kwargs)
    return guard_media(made) if hasattr(made, "preprocess") else made


def infer_task_from_model_architecture(model_config_path: str, architecture_index: int = 0) -> str:
    config = read_json(Path(model_config_path))
    config["architectures"] = (config.get("architectures") or [])[architecture_index:]
    task = os.environ["HF_TASK"] = infer_task(config)
    return task


def infer_task_from_hub(
    model_id: str, revision: str | None = None, use_auth_token: str | None = None
) -> str:
    from huggingface_hub import model_info

    task = model_info(model_id, revision=revision, token=use_auth_token).pipeline_tag
    if not task:
        raise ValueError(f"The Hub names no task for {model_id}: define HF_TASK.")
    os.environ["HF_TASK"] = task
    return task


def _load_model_from_hub(
    model_id: str, model_dir: Any, revision: str | None = None, use_auth_token: str | None = None
) -> str:
    from moorage.artifact.hub import fetch_from_hub

    if use_auth_token:
        os.environ["HF_TOKEN"] = use_auth_token
    target = Path(model_dir) / model_id.replace("/", "__")
    shutil.copytree(fetch_from_hub(model_id, revision, code=True), target, dirs_exist_ok=True)
    return str(target)


def _is_gpu_available() -> bool:
    import torch

    return torch.cuda.is_available()
