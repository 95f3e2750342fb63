"""Defines the model families that paceline can train. Nothing here imports JAX.

A family is one file, with a subclass of `Architecture` that reads the config.json, gives each layer its kind, and lists
the rows of parameters. `registry.py` lists the families. CONTRIBUTING.md walks through adding one.
"""
