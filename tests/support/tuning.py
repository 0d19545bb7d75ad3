"""Adapters that are made as tutorials make them."""

import warnings

import peft
import torch
import transformers


def save_resized(folder, base, rows, **options):
    """Add a pad token, resize the embeddings, and move whatever PEFT would train."""
    torch.manual_seed(rows)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if rows > len(tokenizer):
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    model.resize_token_embeddings(rows, mean_resizing=False)
    settings = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        tuned.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tuned
