"""A short process that reads a model's tokenizers with transformers, which the front cannot import.

It takes a pickled plan in the file that it is given, and leaves the result or a finding there.
"""

import pickle
import sys
from pathlib import Path
from typing import Any

from moorage.core.findings import MoorageError
from moorage.core.wording import cause
from moorage.engines.text.processors import load_without_weights
from moorage.engines.text.sampling_params import model_defaults
from moorage.engines.text.vocabulary import Vocabulary
from moorage.engines.vllm.tokenizer import PortableTokenizer, Tokenizers, unreadable
from moorage.planning.plan import Plan


def read_tokenizers(plan: Plan) -> Tokenizers:
    config, generation_config, processors = load_without_weights(plan)
    distinct = {id(each): each.tokenizer for each in processors.values()}
    made = {key: _portable(each, config, generation_config) for key, each in distinct.items()}
    vocabularies = {adapter: made[id(each)] for adapter, each in processors.items()}
    return Tokenizers(vocabularies, model_defaults(config, generation_config, plan.task.name))


def _portable(tokenizer: Any, config: Any, generation_config: Any) -> Vocabulary:
    size = config.get_text_config(decoder=True).vocab_size
    vocabulary = Vocabulary(tokenizer, config, generation_config, size)
    _ = vocabulary.opening_ids  # This caches it while the whole tokenizer is still at hand.
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    backend.no_truncation()
    backend.no_padding()
    special = dict(tokenizer.special_tokens_map)
    vocabulary.tokenizer = PortableTokenizer(backend, tokenizer.chat_template, special)
    return vocabulary


def main(file: Path) -> None:
    result: object
    try:
        result = read_tokenizers(pickle.loads(file.read_bytes()))
    except MoorageError as error:
        result = error.finding
    except Exception as error:
        result = unreadable(cause(error))
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
