"""What a chat model expects in a prompt that is written by hand."""

import re

from moorage.catalog.servers import IMAGE_TOKENS, PROMPT_MARKERS
from moorage.checks.context import CheckContext
from moorage.checks.footprint import text_config
from moorage.checks.hosting import model_names


def image_token(context: CheckContext) -> str | None:
    """None unless the model is known to need one."""
    identity = _identity(context)
    return next((token for key, token in IMAGE_TOKENS.items() if re.search(key, identity)), None)


def own_markers(context: CheckContext) -> list[str]:
    model = context.model
    if template := model and (model.chat_template or model.whole.chat_template):
        return [marker for marker in PROMPT_MARKERS if marker in template]
    return ["ASSISTANT:"] if re.search(r"vicuna|llava-1\.5", _identity(context)) else []


def _identity(context: CheckContext) -> str:
    if not context.model:
        return " ".join(model_names(context)).lower()
    model = context.model.whole
    parts = (model.config, model.config.get("vision_config"))
    kinds = [str(part.get("model_type")) for part in parts if isinstance(part, dict)]
    return " ".join([*kinds, str(text_config(model).get("_name_or_path"))]).lower()
