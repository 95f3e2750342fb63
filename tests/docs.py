"""Generates the tables in docs/ that come from the code. `make generated` writes them again."""

import re
from functools import partial
from itertools import groupby
from typing import Literal, TypeAliasType, get_args, get_origin

from paceline.importers import maxtext_keys, trl_keys, verl_keys
from paceline.settings.keys import SETTINGS
from tests.runs import ROOT


def choices(kind):
    kind = kind.__value__ if isinstance(kind, TypeAliasType) else kind
    return get_args(kind) if get_origin(kind) is Literal else [one for part in get_args(kind) for one in choices(part)]


def shown(value):
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def settings():
    yield "Key", "Default", "Meaning"
    for key, field in SETTINGS.items():
        if field.is_required():
            default = "required"
        elif field.default is None:
            default = "unset"
        else:
            default = f"`{shown(field.default)}`"
        # A docstring may have several lines, and a row of the table must have one.
        meaning = " ".join(field.description.split())
        listed = [f"`{choice}`" for choice in choices(field.annotation)]
        if len(listed) > 1:
            meaning += f" One of {', '.join(listed)}."
        yield f"`{key}`", default, meaning


def mapping(table):
    def with_default(key):
        default = table[key].default
        if type(default) in (bool, int, float, str) and default != "":
            return f"`{key}` (`{shown(default)}`)"
        return f"`{key}`"

    yield "Keys, with their defaults", "In paceline", "How, or why"
    for (fate, fatal, note), keys in groupby(table, lambda key: (table[key].fate, table[key].fatal, table[key].note)):
        yield ", ".join(map(with_default, keys)), "refused" if fatal else fate, note


TABLES = {
    "settings.md": settings,
    "from-maxtext.md": partial(mapping, maxtext_keys.KEYS),
    "from-trl.md": partial(mapping, trl_keys.KEYS),
    "from-verl.md": partial(
        mapping, {key.removeprefix("actor_rollout_ref."): rule for key, rule in verl_keys.KEYS.items()}
    ),
}


def page(name):
    """Returns the page's text, with its last table generated anew."""
    header, *rows = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in TABLES[name]())
    text = (ROOT / "docs" / name).read_text()
    *_, last = re.finditer(r"(?m)(^\|.*\n)+", text)
    return text[: last.start()] + header + "|---" * (header.count("|") - 1) + "|\n" + "".join(rows) + text[last.end() :]


if __name__ == "__main__":
    for name in TABLES:
        (ROOT / "docs" / name).write_text(page(name))
