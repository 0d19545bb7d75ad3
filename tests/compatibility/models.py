"""A tiny Llama that continues the alphabet: it answers "abc" with "defg...".

The stored packages hold hashes of these files, and the stored journals their sizes and times, so
every byte must stay as it is. That is why they are written with the standard library alone. The
next letter wins by a wide margin, so the answers do not depend on the CPU or on any library.
"""

import hashlib
import json
import os
import struct
from string import ascii_lowercase

WIDTH = 64
CONTEXT = 256
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
_MODIFIED_NS = 1_700_000_000 * 10**9
# The projections of the one layer, by their names in transformers and in GGUF.
_PROJECTIONS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def _byte_tokens():
    """Byte-level BPE gives each unprintable byte a character from U+0100 on."""
    spare = iter(range(256, 512))
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


# llama.cpp wants at least one merge.
TOKENS = [*_byte_tokens(), "##", "<s>", "</s>"]
BOS, EOS = len(TOKENS) - 2, len(TOKENS) - 1


def _signs(seed, scale, count=WIDTH):
    return [
        scale if byte & 1 else -scale for byte in hashlib.shake_256(seed.encode()).digest(count)
    ]


def _matrix(rows):
    cells = [cell for row in rows for cell in row]
    return (len(rows), len(rows[0])), struct.pack(f"<{len(cells)}f", *cells)


def _noise(name, scale, height=WIDTH, width=WIDTH):
    return _matrix([_signs(f"{name} {row}", scale, width) for row in range(height)])


def _tensors():
    """The name in transformers, the name in GGUF, the shape and the float32 data of each."""
    # A letter's row in the head is the embedding of the letter before it.
    before = dict(zip(ascii_lowercase, "z" + ascii_lowercase, strict=False))
    head = [_signs(before[t], 0.5) if t in before else _signs(f"head {t}", 2**-8) for t in TOKENS]
    ones = (WIDTH,), struct.pack("<f", 1) * WIDTH
    yield "model.embed_tokens", "token_embd", *_matrix([_signs(token, 1) for token in TOKENS])
    yield "model.layers.0.input_layernorm", "blk.0.attn_norm", *ones
    yield "model.layers.0.post_attention_layernorm", "blk.0.ffn_norm", *ones
    for name, in_gguf in _PROJECTIONS.items():
        yield f"model.layers.0.{name}", f"blk.0.{in_gguf}", *_noise(name, 2**-6)
    yield "model.norm", "output_norm", *ones
    yield "lm_head", "output", *_matrix(head)


def _json(value):
    return json.dumps(value, indent=1).encode()


def _safetensors(tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, shape, content in tensors:
        offsets = len(data), len(data) + len(content)
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += content
    text = _json(header)
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


def _transformers_files():
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(TOKENS),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": TOKENS[index], "special": True} | flags for index in (BOS, EOS)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["# #"]},
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "chat_template": TEMPLATE,
    }
    return {
        "config.json": _json(config),
        "tokenizer.json": _json(tokenizer),
        "tokenizer_config.json": _json(tokenizer_config),
        "model.safetensors": _safetensors((name, *rest) for name, _, *rest in _tensors()),
    }


def _adapter_files():
    """A LoRA that is strong enough to change the answer."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": "alphabet",
        "target_modules": ["down_proj"],
        "r": 2,
        "lora_alpha": 2,
    }
    layer = "base_model.model.model.layers.0.mlp.down_proj"
    tensors = [
        (f"{layer}.lora_A", *_noise("A", 64, height=2)),
        (f"{layer}.lora_B", *_noise("B", 64, width=2)),
    ]
    return {
        "adapter_config.json": _json(config),
        "adapter_model.safetensors": _safetensors(tensors),
    }


def _gguf_value(value):
    """Its type's number in GGUF, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        kinds, items = zip(*map(_gguf_value, value), strict=True)
        # llama.cpp takes only signed integers in an array.
        return 9, struct.pack("<IQ", 5 if kinds[0] == 4 else kinds[0], len(value)) + b"".join(items)
    if isinstance(value, float):
        return 6, struct.pack("<f", value)
    return 4, struct.pack("<I", value)


def _gguf():
    normal, control = 1, 3
    metadata = {
        "general.architecture": "llama",
        "general.file_type": 0,
        "llama.context_length": CONTEXT,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.block_count": 1,
        "llama.attention.head_count": 2,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [normal] * BOS + [control] * 2,
        "tokenizer.ggml.merges": ["# #"],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": TEMPLATE,
    }
    tensors, data = list(_tensors()), b""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        kind, content = _gguf_value(value)
        header += _gguf_value(key)[1] + struct.pack("<I", kind) + content
    for _, name, shape, content in tensors:
        header += _gguf_value(f"{name}.weight")[1]
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), 0, len(data))
        data += content
    return header + bytes(-len(header) % 32) + data


def files():
    """The model for transformers, a LoRA for it, and the model as a GGUF file, by path."""
    return {
        **{f"alphabet/{name}": content for name, content in _transformers_files().items()},
        **{f"lora/{name}": content for name, content in _adapter_files().items()},
        "alphabet.gguf": _gguf(),
    }


def write(folder, contents):
    for name, content in contents.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.utime(path, ns=(_MODIFIED_NS, _MODIFIED_NS))
    return folder
