"""llama.cpp runs every GGUF file, in its own server."""

from moorage.core.options import ModelOptions
from moorage.engines.protocol import ServerEngine
from moorage.engines.spec import TEXT_FIELDS, ServerSpec
from moorage.planning.plan import GgufPlan

# The cut-offs in transformers' order, each with its name in llama.cpp's chain of samplers.
CUTOFFS = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "typical_p": "typ_p"}
# The penalties, each with its key in a request to llama.cpp.
PENALTIES = {
    "repetition_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


class LlamaCppSpec(ServerSpec):
    name = title = "llama.cpp"
    formats = ("gguf",)
    default_for = "gguf"
    request_fields = TEXT_FIELDS | {
        *("do_sample", "temperature", "seed", *CUTOFFS, *PENALTIES),
        *("logit_bias", "suppress_tokens", "min_new_tokens", "min_length", "ignore_eos"),
        *("logprobs", "grammar", "pooled"),
    }
    takes_draft = True
    module: str = "xllamacpp"
    # The wheel's fields follow llama.cpp's C++, and change with it.
    package = "xllamacpp==2026.10.11549"

    def selected_reason(self, options: ModelOptions) -> str | None:
        return "since --llama-server names a build" if options.llama_server else None

    def lock_groups(self, *, quantized: bool = False) -> tuple[str, ...]:
        return ("gguf",)

    def load(self, plan: GgufPlan) -> ServerEngine[GgufPlan]:
        from moorage.engines.llama_cpp.engine import LlamaCppEngine

        return LlamaCppEngine(plan)


SPEC = LlamaCppSpec()
