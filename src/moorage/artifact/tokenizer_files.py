"""The tokenizer that goes with a model once its adapter is merged."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from moorage.artifact.configs import has_chat_template, read_json
from moorage.artifact.model import Adapter, Model

TOKENIZER_FILE = re.compile(
    r"tokenizer.*|vocab\..*|merges\.txt|.*_tokens(_map)?\.json|chat_template.*|.*\.model"
)
_CONFIG = "tokenizer_config.json"


def with_tokenizer_of(
    adapter: Adapter, model: Model, files: Mapping[str, Path | bytes]
) -> dict[str, Path | bytes]:
    """An adapter that was saved with a tokenizer uses that one, as it does when it is served."""
    own: dict[str, Path | bytes] = {
        path.name: path
        for path in sorted(adapter.folder.iterdir())
        if path.is_file() and TOKENIZER_FILE.fullmatch(path.name)
    }
    if adapter.folder == model.folder or _CONFIG not in own or len(own) < 2:
        return dict(files)
    if not has_chat_template(adapter.folder):
        own |= {name: file for name, file in files.items() if name.startswith("chat_template.")}
        if template := read_json(model.folder / _CONFIG).get("chat_template"):
            config = read_json(adapter.folder / _CONFIG) | {"chat_template": template}
            own[_CONFIG] = json.dumps(config, indent=2).encode()
    return {name: file for name, file in files.items() if not TOKENIZER_FILE.fullmatch(name)} | own
