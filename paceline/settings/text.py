"""Notices text in a setting that is probably not what its author meant."""

import logging
import re
from collections.abc import Mapping
from typing import Any

log = logging.getLogger("paceline")

PLACES = (
    "run_name",
    "output_dir",
    "wandb_project",
    "model.name",
    "model.weights",
    "teacher.name",
    "data.train",
    "data.eval",
)
"""These settings name a place. In all others, such as a prompt, `${` is ordinary text."""
PROSE = "data.system_prompt", "data.template", "rewards.format_pattern"
VARIABLE = re.compile(r"\$\{[A-Za-z_][\w.]*[:}]")
"""Matches the beginning of `${HOME}` or `${oc.env:HOME}`, which a shell or OmegaConf would expand."""
LOST_BACKSLASH = re.compile(r"[\a\b\f\v]|\t(?=imes|ext|heta)")
"""Matches what double quotes make of LaTeX such as `\\approx`, `\\boxed`, `\\frac`, `\\vec` and `\\times`."""


def objection_to_place(key: str, value: Any) -> str | None:
    """Returns why a setting's value cannot name a place, as the end of a sentence, or None if it may."""
    if key not in PLACES:
        return None
    if isinstance(value, dict):
        return next(filter(None, (objection_to_place(key, places) for places in value.values())), None)
    for name in map(str, value if isinstance(value, list) else [value]):
        if VARIABLE.search(name):
            return "holds '${', but settings are not expanded. Write the value itself."
        if "\0" in name:
            return "holds a null character. If it has backslashes, put it in single quotes."
    return None


def warn_of_lost_text(values: Mapping[str, Any], source: str, file: str) -> None:
    """Warns where YAML has read a part of a prompt as its own syntax. `source` is the file's text.

    These are not errors, because the file is valid, and may be the saved config of a run that was trained this way.
    """
    for key in PROSE:
        value = values.get(key)
        if not isinstance(value, str):
            continue
        if LOST_BACKSLASH.search(value):
            log.warning(
                f"{key} in {file} has a control character: in double quotes, YAML reads the start of \\boxed or "
                "\\frac as one. Use single quotes."
            )
        # GSM8K's prompts ask for the answer after this mark.
        if f"{value} ####" in source:
            log.warning(f"{key} in {file} ends before '####', where YAML starts a comment. Put it in single quotes.")
