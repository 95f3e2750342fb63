"""`paceline convert` and `paceline.from_trl` turn another trainer's settings into paceline's.

`import paceline` imports this file, so each function imports its importer only when it is called.
"""

import logging
from typing import Any, Literal

from paceline.settings.config import Config
from paceline.settings.keys import config_from
from paceline.settings.yaml_files import read_yaml
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")


def convert(trainer: Literal["trl", "maxtext"], file: str, processes: int | None) -> str:
    """Returns the text of a commented recipe that does what the trainer's config file does."""
    from paceline.importers import maxtext_command, trl
    from paceline.importers.output import as_recipe

    if trainer == "trl":
        translation = trl.translate(read_yaml(file, trl.takes_text), processes)
    elif processes:
        raise PacelineError("--processes is for TRL. MaxText's batch_size is already the whole step's. Leave it out.")
    else:
        translation = maxtext_command.translate_file(file)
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
