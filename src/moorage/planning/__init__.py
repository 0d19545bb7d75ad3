"""What is decided without loading a model: its task, dtype, devices and memory."""
