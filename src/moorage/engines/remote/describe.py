"""A short process that reads a model's tokenizers with transformers, which the front cannot.

It takes a pickled plan in the file that it is given, and leaves the result or a finding there.
"""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers

from moorage.artifact.configs import loadable
from moorage.catalog.problems.gguf import ENGINE_REFUSED_MODEL
from moorage.core.findings import MoorageError
from moorage.core.wording import cause
from moorage.engines.remote.tokenizer import PortableTokenizer
from moorage.engines.transformers.processors import load_processors
from moorage.engines.transformers.prompts import DecoderPrompts
from moorage.engines.transformers.settings import model_defaults
from moorage.engines.transformers.vocabulary import Vocabulary
from moorage.planning.plan import Plan


def describe(plan: Plan) -> tuple[dict[str | None, DecoderPrompts], dict[str, Any]]:
    """How prompts are read for each adapter, still without a context, and the model's settings."""
    with loadable(plan.model.folder) as folder:
        trusts = plan.options.trust_remote_code
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts)
        loaded = load_processors(plan, folder, config)
        generation = (
            transformers.GenerationConfig.from_pretrained(folder)
            if (folder / "generation_config.json").is_file()
            else transformers.GenerationConfig.from_model_config(plan.model.config)
        )
    model = SimpleNamespace(config=config, generation_config=generation)
    distinct = {id(each): each.tokenizer for each in loaded.values()}
    made = {key: _prompts(tokenizer, model, plan) for key, tokenizer in distinct.items()}
    prompts = {name: made[id(each)] for name, each in loaded.items()}
    return prompts, model_defaults(model, plan.task.name)


def _prompts(tokenizer: Any, model: Any, plan: Plan) -> DecoderPrompts:
    vocabulary = Vocabulary(tokenizer, model, model.config.get_text_config(decoder=True).vocab_size)
    prompts = DecoderPrompts(vocabulary, plan.task.name, 0)
    _ = vocabulary.opening_ids  # Kept from now on.
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    backend.no_truncation()
    backend.no_padding()
    special = dict(tokenizer.special_tokens_map)
    vocabulary.tokenizer = PortableTokenizer(backend, tokenizer.chat_template, special)
    return prompts


def main(file: Path) -> None:
    result: object
    try:
        result = describe(pickle.loads(file.read_bytes()))
    except MoorageError as error:
        result = error.finding
    except Exception as error:
        hint = "Use --engine transformers."
        result = ENGINE_REFUSED_MODEL.finding(engine="vLLM", cause=cause(error), hint=hint)
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
