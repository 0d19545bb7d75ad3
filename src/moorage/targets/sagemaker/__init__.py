"""SageMaker. Start at `target.py`."""
