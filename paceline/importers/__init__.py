"""Translates other trainers' settings into paceline's. Nothing here is imported for one of paceline's own recipes.

Each trainer has a table of all its keys (`trl_keys.py`, `verl_keys.py`, `maxtext_keys.py`), and a `translate` function
for the settings that must be computed (`trl.py`, `verl.py`, `maxtext.py`). `table.py` defines such tables and collects
the objections, and `output.py` prints the result. `shell/` reads a launch script, and `hydra.py` the overrides in it.
"""
