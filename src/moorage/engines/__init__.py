"""The engines, each in a folder with a `spec.py`, and the code that they share.

`spec` says what an engine declares, and `protocol` what it implements.
"""
