"""OpenVINO GenAI as one sets it up by hand: Intel's exporter, and a cache that reuses prefixes.

It runs in a process of its own, which reads a line of work and prints how many tokens it wrote.
"""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

from workload import NEW_TOKENS

BUILD = Path(__file__).parents[1] / "build"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def exported(model: str) -> Path:
    """The exporter pins an older transformers, so its environment lies over this one."""
    folder = BUILD / "openvino-export" / model
    if (folder / "openvino_detokenizer.xml").exists():
        return folder
    home = BUILD / "optimum"
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    next(home.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(
        site.getsitepackages()[0]
    )
    install = [home / "bin/pip", "install", "--quiet"]
    subprocess.run([*install, "transformers<5.6", "huggingface-hub<1.22", "nncf"], check=True)
    # Without its dependencies, one of which is torchvision.
    subprocess.run([*install, "--no-deps", "optimum-intel==2.2.0", "optimum~=2.3.0"], check=True)
    words = "export openvino --task text-generation-with-past --weight-format fp16 --model"
    subprocess.run([home / "bin/optimum-cli", *words.split(), model, folder], check=True)
    return folder


def main() -> None:
    import openvino_genai

    schedule, config = openvino_genai.SchedulerConfig(), openvino_genai.GenerationConfig()
    schedule.cache_size, schedule.enable_prefix_caching = 1, True
    config.max_new_tokens, config.ignore_eos, config.apply_chat_template = NEW_TOKENS, True, False
    pipeline = openvino_genai.ContinuousBatchingPipeline(sys.argv[1], schedule, "CPU")
    tokenizer = pipeline.get_tokenizer()
    print("ready", flush=True)
    for line in sys.stdin:
        work, clients = json.loads(line)
        tokens = 0
        for first in range(0, len(work), clients):
            texts = [tokenizer.apply_chat_template(chat, True) for chat in work[first:][:clients]]
            prompts = [tokenizer.encode(text, False).input_ids for text in texts]
            results = pipeline.generate(prompts, [config] * len(prompts))
            tokens += sum(len(result.m_generation_ids[0]) for result in results)
        print(tokens, flush=True)


if __name__ == "__main__":
    main()
