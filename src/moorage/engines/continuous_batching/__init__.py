"""Continuous batching and speculative decoding, for any engine that can run a model's step."""
