"""Builds the settings: typed defaults, then a recipe, then `key=value` overrides."""

import os
import re
from pathlib import Path
from typing import Any

from paceline.settings.config import Config
from paceline.settings.detect_maxtext import is_maxtext_command
from paceline.settings.keys import check_keys, flatten, setting_of, takes_text, validate
from paceline.settings.messages import one_line
from paceline.settings.overrides import apply_overrides, read_overrides
from paceline.settings.text import warn_of_lost_text
from paceline.settings.yaml_files import parse_yaml, read_text
from policy.base.errors import PacelineError
from policy.base.storage import is_remote

RECIPES = Path(__file__).parent / "recipes"


def load_config(*arguments: str, default_recipe: str | None = None) -> Config:
    """Returns the settings that a command line's arguments give, as in `load_config("gsm8k", "steps=20")`.

    `default_recipe` is used if the arguments name no recipe. The arguments may also be those of a MaxText command,
    whose `hf_access_token` then becomes HF_TOKEN in this process.
    """
    recipe, typed = _split_arguments(arguments)
    if is_maxtext_command(recipe, typed):
        from paceline.importers.maxtext_command import load_maxtext_command

        return load_maxtext_command(recipe, typed)

    overrides = read_overrides(typed)
    recipe = recipe or default_recipe
    if not recipe and "model.name" not in overrides:
        recipe = "quickstart"
    values = _read_recipe(recipe) if recipe else {}
    return validate(apply_overrides(values, overrides))


def names_a_recipe(argument: str) -> bool:
    """Returns whether the argument is anything other than `key=value`."""
    key, equals, _ = argument.partition("=")
    # A source's name may have a slash, as in data.weights.openai/gsm8k=3.
    return not (equals and re.fullmatch(r"[\w.-]+", setting_of(key)))


def _split_arguments(arguments: tuple[str, ...]) -> tuple[str | None, dict[str, str]]:
    """Returns the recipe, if one is named, and the text that was typed for each key."""
    recipes = [argument for argument in arguments if names_a_recipe(argument)]
    if len(recipes) > 1 or (recipes and recipes[0] != arguments[0]):
        place = arguments.index(recipes[-1]) + 1
        raise PacelineError(f"Argument {place} is not key=value. Give one recipe first, and no spaces around '='.")
    typed = {}
    for argument in arguments[len(recipes) :]:
        key, _, text = argument.partition("=")
        # Python turns each byte of an argument that is not UTF-8 into one of these characters.
        if re.search("[\ud800-\udfff]", text):
            raise PacelineError(one_line(f"The value of {key} is not UTF-8. Type it again."))
        typed[key] = text
    return (recipes[0] if recipes else None), typed


def _read_recipe(name: str) -> dict[str, Any]:
    """Returns the settings of a file, or else of the shipped recipe with this name, by dotted key."""
    shipped = {file.stem: str(file) for file in sorted(RECIPES.glob("*.yaml"))}
    if is_remote(name) or os.path.isfile(os.path.expanduser(name)):
        file = name
    elif name in shipped:
        file = shipped[name]
    else:
        raise PacelineError(one_line(f"There is no recipe {name}. Name a YAML file, or one of: {', '.join(shipped)}."))
    source = read_text(file)
    values = check_keys(flatten(parse_yaml(source, file, takes_text)), name)
    warn_of_lost_text(values, source, name)
    return values
