"""How llama-server is started, and what its last words mean."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from moorage.catalog.problems.gguf import ENGINE_REFUSED_MODEL, UNKNOWN_GGUF_ARCHITECTURE
from moorage.catalog.problems.running import CUDA_FAULT, OUT_OF_MEMORY
from moorage.core.findings import Finding
from moorage.core.wording import shorten
from moorage.engines.llama_cpp.build import missing_library, server_command
from moorage.engines.llama_cpp.engine import LlamaCpp
from moorage.engines.remote.client import Client
from moorage.planning.gguf import size_engine
from moorage.planning.machine import free_memory, usable_cores, visible_gpus
from moorage.planning.plan import GgufPlan

_LOAD_ERROR = (
    r"error loading model.*|failed to (?:apply lora|load multimodal).*|.*: invalid argument.*"
    r"|error: (?:invalid|unknown) argument.*|.*GLIBC\w*_[\d.]+' not found"
)
# A cancellation waits for the step that is running. Every slot needs a token of it.
_CPU_STEP_TOKENS = 256


class LlamaServer:
    def __init__(self, plan: GgufPlan) -> None:
        self._plan = plan
        self._program = server_command(plan.options.llama_server)
        self._sizes = size_engine(plan, free_memory())

    def command(self, socket: Path) -> list[str]:
        model, sizes = self._plan.model, self._sizes
        threads = os.environ.get("OMP_NUM_THREADS", "")
        flags: dict[str, object] = {
            "model": _spellable(model.parts, socket.parent / "model"),
            "host": socket,
            "ctx-size": sizes.cache_tokens,
            "parallel": sizes.slots,
            "threads": threads if threads.isdecimal() else usable_cores(),
            "cache-ram": sizes.prompt_cache_bytes // 2**20,
        }
        switches = [
            "jinja",
            "no-prefill-assistant",
            "no-webui",
            "no-slots",
            "offline",
        ]
        if sizes.shares_cache:
            switches.append("kv-unified")
        if model.projector and self._plan.task.generates:
            flags["mmproj"] = _spellable([model.projector], socket.parent / "projector")
        if model.adapters:
            # Through links, since a comma in a path would end it.
            links = [socket.with_name(f"adapter-{n}.gguf") for n in range(len(model.adapters))]
            for link, path in zip(links, model.adapters.values(), strict=True):
                link.symlink_to(path)
            flags["lora"] = ",".join(map(str, links))
            switches.append("lora-init-without-apply")
        if not self._plan.task.generates:
            switches.append("embedding")
            flags |= {"batch-size": sizes.context, "ubatch-size": sizes.context}
            if not model.header.number("{}.pooling_type"):
                flags["pooling"] = "mean"
        elif not model.projector and not visible_gpus():
            # Some projectors need a whole image in one step.
            flags["batch-size"] = _CPU_STEP_TOKENS
        words = (word for name, value in flags.items() for word in (f"--{name}", str(value)))
        return [*self._program, *words, *(f"--{name}" for name in switches)]

    def environment(self, folder: Path) -> dict[str, str]:
        """It takes flags from these variables, and from a file in the user's own folder."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("LLAMA_", "AIP_"))}
        # An abort would run gdb, whose frames push the cause out of the last words.
        quiet = {} if os.environ.get("MOORAGE_DEBUG") else {"GGML_NO_BACKTRACE": "1"}
        return kept | quiet | {"XDG_CONFIG_HOME": str(folder)}

    async def connect(self, client: Client) -> LlamaCpp:
        engine = LlamaCpp(self._plan, self._sizes, client, await client.get("/props"))
        await engine.warm_up()
        return engine

    def explain(self, last_words: str, *, started: bool) -> Finding | None:
        def said(pattern: str) -> str:
            return shorten(found[0].strip()) if (found := re.search(pattern, last_words)) else ""

        if library := said(r"lib[\w.+-]+(?=: cannot open shared object file)"):
            return missing_library(library)
        if line := said(r"(?i).*(failed to allocate|out of memory|std::bad_alloc).*"):
            return OUT_OF_MEMORY.finding(detail=line)
        if line := said(r"CUDA error.*"):
            return CUDA_FAULT.finding(cause=line)
        if started:
            return None
        if line := said(r"unknown (model architecture|pre-tokenizer type|projector type).*"):
            return UNKNOWN_GGUF_ARCHITECTURE.finding(cause=line)
        if line := said(r"(?<=chat_templates_init: error:).*|chat template parsing error.*"):
            hint = "Take a newer conversion of the model, or try another build with --llama-server."
            line = f"its chat template cannot be read ({line})"
            return ENGINE_REFUSED_MODEL.finding(engine="llama.cpp", cause=line, hint=hint)
        if line := said(_LOAD_ERROR):
            hint = "Check that the files belong together, or try another build with --llama-server."
            return ENGINE_REFUSED_MODEL.finding(engine="llama.cpp", cause=line, hint=hint)
        return None


def _spellable(parts: Sequence[Path], folder: Path) -> Path:
    """The first part, through links if its path is not UTF-8: the bundled build takes no other."""
    if str(parts[0]).isprintable():
        return parts[0]
    folder.mkdir()
    links = [folder / part.name.encode("ascii", "replace").decode() for part in parts]
    for link, part in zip(links, parts, strict=True):
        link.symlink_to(part)
    return links[0]
