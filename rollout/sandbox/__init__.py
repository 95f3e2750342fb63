"""Runs the code that a model writes, in CPython compiled to WebAssembly. This needs the `sandbox` extra."""
