"""Continuous batching of transformers' own decoder classes, over one KV cache of fixed size."""
