"""The problems that Moorage raises while it runs, grouped by where they are met.

A problem that a rule of `check` detects stands above that rule instead, unless the code that
loads or serves a model raises it too.
"""
