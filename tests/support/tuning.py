"""Adapters and output folders as tutorials and Trainer make them."""

import json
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


def trainer_output(saved, steps, best=None, home="/opt/ml/output/run"):
    """The files of a run whose checkpoints each hold the folder `saved`, by their paths."""
    files = {"runs/today/events.out.tfevents.1": b"events", "README.md": b"A run."}
    for step in steps:
        named = f"{home}/checkpoint-{min(best, step)}" if best else None
        state = {"best_model_checkpoint": named, "global_step": step, "log_history": []}
        own = {path.name: path.read_bytes() for path in saved.iterdir()}
        own |= dict.fromkeys(("optimizer.pt", "rng_state.pth", "training_args.bin"), b"state")
        own["trainer_state.json"] = json.dumps(state).encode()
        files |= {f"checkpoint-{step}/{name}": content for name, content in own.items()}
    return files
