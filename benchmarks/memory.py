"""The peak memory of a server with four clients, beside what `check` expects.

Usage: PYTHONPATH=tests python benchmarks/memory.py [WORD ...]

Words choose among the cases. The 7B model is generated in build/, and takes 13.5 GB of disk.
"""

import json
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from harness import Served, verdict, write_weights
from pydantic import ByteSize, TypeAdapter
from workload import LARGE_MODEL, MODEL

import moorage
from moorage.core.wording import flag
from moorage.planning.machine import cpu_has_bfloat16
from support import headers, tiny

BUILD = Path(__file__).parents[1] / "build/llama-7b"
LLAMA_2 = {"layers": 32, "hidden": 4096, "intermediate": 11008, "heads": 32, "kv_heads": 32}
# One whose CPU is of the same kind as this machine's.
INSTANCE = "ml.c7i.4xlarge" if cpu_has_bfloat16() else "ml.m5.4xlarge"
CLIENTS = 4


def generated() -> tuple[Path, Path]:
    """A model of Llama 2 7B's shapes, and a LoRA of rank 64 on all its projections, as in QLoRA."""
    base, adapter = BUILD / "base", BUILD / "adapter"
    if not (config := adapter / "adapter_config.json").exists():
        write_weights(headers.sparse_llama(base, shards=4, **LLAMA_2))
        tiny.tokenizer().save_pretrained(base)
        shapes = {}
        for name, shape in headers.llama_shapes(**LLAMA_2).items():
            if (module := f"base_model.model.{name.removesuffix('.weight')}").endswith("_proj"):
                shapes[f"{module}.lora_A.weight"] = [64, shape[1]]
                shapes[f"{module}.lora_B.weight"] = [shape[0], 64]
        headers.sparse_safetensors(adapter / "adapter_model.safetensors", shapes)
        write_weights(adapter)
        settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 64, "lora_alpha": 16}
        settings |= {"target_modules": "all-linear", "base_model_name_or_path": str(base)}
        config.write_text(json.dumps(settings))
    return base, adapter


def estimate(model: str, options: dict[str, str]) -> int:
    report = moorage.check(model, target="sagemaker", instance=INSTANCE, **options)
    (message,) = (each.message for each in report.findings if each.code == "memory-estimate")
    return TypeAdapter(ByteSize).validate_python(re.search(r"= ([\d.]+ .B)", message)[1])


def measure(name: str, model: object, target: float | None, **options: str) -> None:
    # The 7B model is slow here, so it gets less work.
    requests, prompt_tokens, new_tokens = (12, 270, 16) if model == LARGE_MODEL else (4, 64, 4)
    flags = [word for key, value in options.items() for word in (flag(key), value)]
    with Served(str(model), *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:

        def ask(seed: int) -> int:
            prompt = random.Random(seed).choices(range(100, 30_000), k=prompt_tokens)
            body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}
            answer = httpx.post(f"{server.url}/v1/completions", json=body, timeout=None)
            return answer.raise_for_status().json()["usage"]["completion_tokens"]

        started = time.perf_counter()
        assert sum(pool.map(ask, range(requests))) == requests * new_tokens
        seconds, peak = time.perf_counter() - started, server.memory.anonymous
    expected = estimate(str(model), options)
    aim = f" (target {target} GB {verdict(peak <= target * 1e9)})" if target else ""
    print(
        f"{name}: {peak / 1e9:.2f} GB{aim}; check expects {expected / 1e9:.1f} GB, "
        f"{expected / peak - 1:+.0%} (target 15% {verdict(abs(expected / peak - 1) <= 0.15)}); "
        f"start-up {server.start_seconds:.0f} s, answers {seconds:.0f} s",
        flush=True,
    )


def main() -> None:
    cases = {
        "1.7B, no flags": lambda name: measure(name, LARGE_MODEL, 6),
        "1.7B, --draft": lambda name: measure(name, LARGE_MODEL, None, draft=MODEL),
        "7B, 16 bits": lambda name: measure(name, generated()[0], None),
        "7B, nf4 and a LoRA": lambda name: measure(name, generated()[1], 8, quantize="nf4"),
    }
    for name, case in cases.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            case(name)


if __name__ == "__main__":
    main()
