"""Estimates how long a step takes. Start with `step.py`."""
