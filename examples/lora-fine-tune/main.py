"""Serve a LoRA adapter on 4-bit weights, and ask one question with and without it.

Give it the folder that train.py wrote. Without a folder, it trains an adapter first.
"""

import sys
import tempfile

import httpx
from train import QUESTION, train

import moorage

with tempfile.TemporaryDirectory() as adapter:
    if sys.argv[1:]:
        adapter = sys.argv[1]
    else:
        train(adapter)
    with moorage.serve(adapter, quantize="nf4", port=0, background=True) as server:
        for label, choice in [("tuned", {}), ("base", {"adapter_id": "base"})]:
            parameters = {"max_new_tokens": 16, "return_full_text": False, **choice}
            body = {"inputs": QUESTION, "parameters": parameters}
            (answer,) = httpx.post(f"{server.url}/invocations", json=body, timeout=120).json()
            print(f"{label}: {answer['generated_text']}")
