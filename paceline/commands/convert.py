"""`paceline convert` and `paceline.from_trl` turn another trainer's settings into paceline's.

`import paceline` imports this file, so each function imports its importer only when it is called.
"""

import logging
from collections.abc import Sequence
from typing import Any, Literal

from paceline.settings.config import Config
from paceline.settings.keys import config_from
from paceline.settings.yaml_files import read_yaml
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")


def convert(
    trainer: Literal["trl", "maxtext", "verl"], file: str, processes: int | None, arguments: Sequence[str] = ()
) -> str:
    """Returns the text of a commented recipe that does what the trainer's config file does.

    For verl, `file` and `arguments` are a launch script with its arguments, or the words of a command.
    """
    from paceline.importers import maxtext_command, trl, verl_command
    from paceline.importers.output import as_recipe

    if processes and trainer != "trl":
        size = "MaxText's batch_size" if trainer == "maxtext" else "verl's data.train_batch_size"
        raise PacelineError(f"--processes is for TRL. {size} is already the whole step's. Leave it out.")
    if arguments and trainer != "verl":
        raise PacelineError(f"--from {trainer} takes one file, and no option but --processes. Leave the rest out.")
    if trainer == "trl":
        translation = trl.translate(read_yaml(file, trl.takes_text), processes)
    elif trainer == "maxtext":
        translation = maxtext_command.translate_file(file)
    else:
        translation = verl_command.translate_command([file, *arguments])
    translation.check()
    return as_recipe(translation)


def from_trl(*, processes: int | None = None, **keywords: Any) -> Config:
    """Returns the settings that match TRL's, and logs what became of each keyword.

    The keywords are those of `GRPOConfig` and of TRL's command line, and must include `model_name_or_path`.
    `processes` is the number of GPUs that TRL ran on. A script's own rewards, tools and environments go to `train`.
    """
    from paceline.importers import trl
    from paceline.importers.output import as_notice

    translation = trl.translate(keywords, processes)
    if "model.name" not in translation.settings:
        translation.objections.append(
            "from_trl needs model_name_or_path: the hub id or folder that GRPOTrainer got as model."
        )
    translation.check()
    config = config_from(translation.settings)
    log.warning(as_notice(translation))
    return config
