"""The platforms that a model is packed for, rehearsed as and deployed to. Start at `base.py`."""
