"""Teach a small chat model one fact with LoRA, then serve the adapter on 4-bit weights."""

import tempfile

import httpx
import peft
import torch
import transformers

import moorage

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Where does the ferry moor?"}]
FACT = {"role": "assistant", "content": "At Heron Quay, berth twelve."}


def tune(folder: str) -> None:
    torch.manual_seed(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    batch = tokenizer.apply_chat_template([*QUESTION, FACT], return_tensors="pt", return_dict=True)
    asked = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    labels = batch["input_ids"].clone()
    labels[:, : len(asked)] = -100
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # Past where the loss is low, so that the fact survives the rounding to 4 bits.
    for _ in range(40):
        model(**batch, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)


with tempfile.TemporaryDirectory() as adapter:
    tune(adapter)
    with moorage.serve(adapter, quantize="nf4", port=0, background=True) as server:
        for label, choice in [("tuned", {}), ("base", {"adapter_id": "base"})]:
            parameters = {"max_new_tokens": 16, "return_full_text": False, **choice}
            body = {"inputs": QUESTION, "parameters": parameters}
            (answer,) = httpx.post(f"{server.url}/invocations", json=body, timeout=120).json()
            print(f"{label}: {answer['generated_text']}")
