"""Run a transformers model on the steps of continuous batching."""
