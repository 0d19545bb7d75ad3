"""Databricks. Start at `target.py`."""
