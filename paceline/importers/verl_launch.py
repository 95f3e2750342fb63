"""Finds the arguments that verl's trainer gets, in a launch script or in a pasted command."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.importers.hydra import as_override
from paceline.importers.shell import gaps
from paceline.importers.shell.tracer import SHELLS, Call, trace
from paceline.settings.yaml_files import read_text
from paceline.settings.yaml_limits import MAX_CHARACTERS
from policy.base.errors import PacelineError

TRAINER = re.compile(r"(^|[./])main_(ppo|ppo_v0|ppo_sync|dapo)(\.py)?$")
"""Matches the modules whose keys the table describes, such as `verl.trainer.main_ppo`."""
STANDARD_INPUT = "-"


@dataclass
class Launch:
    arguments: list[str]
    """The trainer's arguments. They may hold gaps."""
    notes: list[str] = field(default_factory=list)
    """Sentences about what the script does besides, which may matter."""


def find_launch(words: Sequence[str]) -> Launch:
    """`words` are a script and its arguments, a whole command as one word or as several, or only overrides."""
    if len(words) > 1 and words[0] in SHELLS:
        words = words[1:]
    first, *rest = words
    if first == STANDARD_INPUT:
        return _in_script(sys.stdin.read(MAX_CHARACTERS).removeprefix("\ufeff"), "The input", rest)
    if not os.path.isfile(first):
        if any(map(str.isspace, first)) and "=" in first and not rest:
            return _in_script(first, "The command", rest)
        if _is_setting(first) or _names_trainer(words):
            return Launch(_trainers_arguments(words))
    elif TRAINER.search(first):
        return Launch(rest)
    return _in_script(read_text(first), first, rest)


def _in_script(text: str, name: str, arguments: Sequence[str]) -> Launch:
    traced = trace(text, name, arguments)
    bare = [call for call in traced.calls if _is_setting(call.words[0])]
    launches = [call for call in traced.calls if not _is_setting(call.words[0]) and _starts_trainer(call)]
    if launches and bare:
        raise PacelineError(
            f"{name}, line {bare[0].line}, begins with a setting, so verl would never get it. Put a backslash at the "
            "end of the line before it, and move any comment out of the command."
        )
    if not launches and not bare:
        raise PacelineError(
            f"{name} ends in line {traced.last_line} without starting verl.trainer.main_ppo. If it needs arguments, "
            "put them after its name, and export any variables that it needs. If it starts another, convert that."
        )
    found = [_trainers_arguments(call.words) for call in launches] or [[word for call in bare for word in call.words]]
    if any(other != found[0] for other in found):
        lines = ", ".join(dict.fromkeys(str(call.line) for call in launches))
        raise PacelineError(
            f"{name} may start verl {len(found)} times, with different settings (line {lines}). A recipe is one run, "
            "so give one of those commands."
        )

    # Overrides that follow the script's name apply even if the script does not pass its arguments on.
    launch = Launch(found[0] + [word for word in arguments if _is_setting(word)])
    for file in traced.unread_files:
        launch.notes.append(f"The script sources {file}, which is not here. Any variables that it sets were not read.")
    if traced.changes_folder:
        launch.notes.append("The script changes its folder, and a recipe's relative paths start where you run it.")
    return launch


def _starts_trainer(call: Call) -> bool:
    # A command such as `pkill -f main_ppo` names the trainer too, but passes it nothing.
    if _names_trainer(call.words):
        return bool(_trainers_arguments(call.words))
    return any(word.lstrip("+").startswith("actor_rollout_ref.") for word in call.words)


def _names_trainer(words: Sequence[str]) -> bool:
    return any(_is_trainer(word) for word in words) or ("-m" in words and any(map(_is_setting, words)))


def _trainers_arguments(words: Sequence[str]) -> list[str]:
    """Returns the words after the trainer's module, and so leaves out launchers such as `ray job submit`."""
    for position, word in enumerate(words):
        if _is_trainer(word):
            return list(words[position + 1 :])
    if _is_setting(words[0]):
        return list(words)
    if not any("actor_rollout_ref." in word for word in words):
        return []
    program = next((word for word in reversed(words) if re.fullmatch(r"[\w/-]+(\.\w+)+", word)), words[0])
    raise PacelineError(
        f"The command starts {gaps.without_gaps(program)}, and not verl.trainer.main_ppo. That program may train in a "
        "way of its own, which paceline cannot read. If it does not, give the command with verl.trainer.main_ppo."
    )


def _is_trainer(word: str) -> bool:
    return "=" not in word and bool(TRAINER.search(word))


def _is_setting(word: str) -> bool:
    override = as_override(word)
    return override is not None and ("." in override.key or override.key == "model_engine")
