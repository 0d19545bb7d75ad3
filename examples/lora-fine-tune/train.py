"""Teach a small chat model one fact with LoRA: `python train.py FOLDER`."""

import sys

import peft
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Where does the ferry moor?"}]
FACT = {"role": "assistant", "content": "At Heron Quay, berth twelve."}


def train(folder: str) -> None:
    torch.manual_seed(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    batch = tokenizer.apply_chat_template([*QUESTION, FACT], return_tensors="pt", return_dict=True)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    labels = batch["input_ids"].clone()
    labels[:, : len(prompt)] = -100
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # Training goes on after the loss is low, so that the fact survives the rounding to 4 bits.
    for _ in range(40):
        model(**batch, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)


if __name__ == "__main__":
    train(sys.argv[1])
