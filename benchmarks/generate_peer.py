"""The baseline: transformers' `generate` in float32, one request at a time.

It runs in a process of its own, which reads a line of work and prints how many tokens it wrote.
"""

import json
import sys

import torch
import transformers
from workload import NEW_TOKENS


def main() -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    print("ready", flush=True)
    for line in sys.stdin:
        tokens = 0
        for messages in json.loads(line)[0]:
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            written = model.generate(
                **inputs, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
            )
            tokens += written.shape[1] - inputs["input_ids"].shape[1]
        print(tokens, flush=True)


if __name__ == "__main__":
    main()
