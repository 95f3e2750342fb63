"""Runs `train`'s own checks on a copy of the job's files, as far as this machine can.

A part that cannot be reached from here gets a warning, and the other checks go on without it.
"""

import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import chdir, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cluster.manifests.options import Options
from paceline.deploy.bundle import Bundle
from paceline.driver.input_checks import CheckedInputs, check_inputs
from paceline.driver.inputs import scorer_setup
from paceline.driver.named_sources import trial_prompts
from paceline.driver.script_objects import ScriptObjects
from paceline.runs.folder import RunFolder, output_root
from paceline.settings.config import Config
from policy.base.environment import keep_off_accelerators, temporary_environment
from policy.base.episodes import Prompt
from policy.base.errors import PacelineError, Unreachable
from policy.base.storage import open_path
from rollout.config import UNIT_TESTS
from rollout.rewards.functions import parameters_of, takes_environments
from rollout.rewards.scorer import Scorer
from rollout.rewards.trial import judge_trial, trial_groups
from rollout.user_code import UserCode

log = logging.getLogger("paceline")


def check_job(bundle: Bundle, options: Options) -> None:
    """Raises the error that the job would meet at its start, if this machine can find one."""
    users_folder = Path.cwd()
    with tempfile.TemporaryDirectory() as copy, chdir(copy), temporary_environment():
        keep_off_accelerators()
        bundle.write(Path(copy))
        try:
            _check(bundle, options)
        except PacelineError as error:
            # The message must name the user's files, and not their temporary copies.
            message = str(error).replace(f"{Path.cwd()}/", "").replace(str(Path.cwd()), str(users_folder))
            if "FileNotFoundError" in message:
                message += " A file that a reward or a tool reads must be given with --include."
            raise PacelineError(message) from None


@dataclass(frozen=True)
class _LoadIfReachable:
    """Loads a part of the job. If only the job can reach that part, this warns and returns None."""

    options: Options
    has_requirements: bool

    def __call__[T](self, what: str, paths: Sequence[str], load: Callable[[], T]) -> T | None:
        try:
            for path in paths:
                if self.options.out_of_sight(path):
                    raise Unreachable(f"{path} is on the --volume.")
            return load()
        except PacelineError as error:
            # Tools are imported in another process, from which an error comes without its cause.
            is_missing = isinstance(error.__cause__, ModuleNotFoundError) or "ModuleNotFoundError" in str(error)
            will_be_installed = self.has_requirements and is_missing
            if not (isinstance(error, Unreachable) or will_be_installed):
                raise
            log.warning(f"{what} cannot be checked from here. {error}")
            return None


def _check(bundle: Bundle, options: Options) -> None:
    config, has_requirements = bundle.config, bool(bundle.requirements)
    try_load = _LoadIfReachable(options, has_requirements)
    run = open_path(output_root(config)) / config.run_name if config.model.weights else None
    checked = check_inputs(config, ScriptObjects(), run=run, try_load=try_load, missing_packages=has_requirements)
    of_scorers = []
    for code in checked.functions:
        if _runs_in_environments(config, code):
            bundle.check_environments_can_read(code)
        else:
            of_scorers.append(code)
    if of_scorers:
        _try_rewards(config, checked, of_scorers, has_requirements)
    if options.doctor:
        # The doctor resumes nothing, so a run of the same name is no obstacle.
        return
    # The number of steps in an epoch depends on the rows that the model's own tokenizer keeps.
    train = checked.prompts.get("data.train")
    config = config.for_rows(len(train) if train and checked.model else sys.maxsize)
    paths = [options.mount] if options.on_volume(config.output_dir or "") else []
    try_load("output_dir", paths, partial(_check_resume, config))


def _runs_in_environments(config: Config, reward: UserCode) -> bool:
    """This asks the function itself, since the environment may not have been within reach."""
    return str(reward) == UNIT_TESTS or bool(config.env.factory and takes_environments(reward))


def _try_rewards(config: Config, checked: CheckedInputs, functions: Sequence[UserCode], has_requirements: bool) -> None:
    """Calls each of the functions on a made-up answer, as a scorer would."""
    # Some functions may have been skipped, and then the weights no longer match them.
    changes: dict[str, object] = {"functions": list(map(str, functions)), "weights": None}
    # Without data.train, an environment makes each prompt, and the one row that stands for them all is empty.
    train = checked.prompts.get("data.train") if config.data.train else None
    if not train:
        # A made-up row has no source, and stands for them all.
        changes["sources"] = {}
    rewards = config.rewards.model_copy(update=changes)
    tokenizer = checked.tokenizer.backend_tokenizer.to_str()
    setup = scorer_setup(config.model_copy(update={"rewards": rewards}), tokenizer, functions)
    prompts = trial_prompts(checked.prompts) if train else [_made_up_prompt(functions)]
    with closing(Scorer(setup)) as scorer:
        for scored in scorer.score(trial_groups(prompts, tokenizer, config.env.has_turns), step=0, at_once=1):
            judge_trial(scored, real_row=bool(train), missing_packages=has_requirements)


def _made_up_prompt(functions: Sequence[UserCode]) -> Prompt:
    """Returns a prompt that has every column that one of the functions names."""
    question, answer = "What is 6 × 7?", "42"
    columns = {parameter.name: answer for code in functions for parameter in parameters_of(code)}
    return Prompt((0,), question, question, answer, columns | {"answer": answer})


def _check_resume(config: Config) -> None:
    with closing(RunFolder(config)) as folder:
        if start := folder.resume_step():
            log.warning(f"{folder.path} is at step {start}, and the job will go on from there.")
