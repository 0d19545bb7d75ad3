"""One suite that every engine passes. Each test is given its models in that engine's format."""

import os

import pytest

from support import ggufs, real, tiny, vllm
from support.engines import QUICK_TO_START
from support.scripts import serving

# To try another build of llama.cpp, name its llama-server here.
BUILD = os.environ.get("MOORAGE_TEST_LLAMA_SERVER")


class Engine:
    def __init__(self, name):
        self.name, self.reads_gguf = name, name == "llama.cpp"
        self.flags = vllm.FLAGS if name == "vllm" else ("--engine", name)
        # Of a prompt of 37 tokens that comes again. vLLM reuses blocks of 128.
        self.reports_cached = 0 if name == "vllm" else 36

    def serve(self, model, **keywords):
        if self.reads_gguf:
            return serving(ggufs.of(model), engine=self.name, llama_server=BUILD, **keywords)
        chosen = vllm.KEYWORDS if self.name == "vllm" else {"engine": self.name}
        return serving(model, dtype="float32", **chosen, **keywords)


@pytest.fixture(
    scope="session",
    params=[*QUICK_TO_START, pytest.param("vllm", marks=[pytest.mark.extended, pytest.mark.vllm])],
)
def engine(request):
    return Engine(request.param)


@pytest.fixture(scope="session")
def chat_server(engine):
    with engine.serve(real.CHAT, max_context=512) as http:
        yield http


@pytest.fixture(scope="session")
def tiny_model(engine, tiny_llama, tiny_gguf, tmp_path_factory):
    if engine.name == "vllm":
        return tiny.save_decoder(tmp_path_factory.mktemp("vllm") / "tiny", **vllm.SHAPE)
    return tiny_gguf if engine.reads_gguf else tiny_llama
