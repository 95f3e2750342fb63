"""The start-up checks of the rewards, the data and the model, which `train`, `eval` and `manifests` all run.

A run needs every part. `manifests` runs on a machine that may not reach them all, so it passes a `try_load` that skips
such a part, and the other checks go on without it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from etils import epath

from cluster.hosts.connect import for_actors
from paceline.driver.best_metric import check_best_metric
from paceline.driver.data import open_rows, read_prompts, show_first_prompt, sources
from paceline.driver.environment_checks import CheckedEnvironments, check_environments, try_environment
from paceline.driver.named_sources import trial_prompts
from paceline.driver.planning import workload_for
from paceline.driver.script_objects import ScriptObjects
from paceline.runs.parent import refuse_checkpoint_as_name, with_starting_weights
from paceline.settings.config import Config
from policy.base.environment import keep_off_accelerators, temporary_environment
from policy.base.errors import PacelineError
from policy.base.output import redacting
from policy.families.architecture import Architecture
from policy.files.source import ModelSource, find_model
from policy.files.teacher import check_same_tokenizer, find_teacher
from policy.files.tokenizer import check_tokenizer, prepare_tokenizer, stop_tokens
from policy.parameters import check_lora_targets
from rollout.data.chat import Chat
from rollout.data.formats import Row
from rollout.data.prompts import Prompts
from rollout.data.sources import numbered
from rollout.environments.dialect import Dialect
from rollout.environments.rewards import names_given_here
from rollout.environments.setup import EnvironmentSetup
from rollout.rewards.functions import load_reward
from rollout.user_code import UserCode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("paceline")


class TryLoad(Protocol):
    def __call__[T](self, what: str, paths: Sequence[str], load: Callable[[], T]) -> T | None:
        """Returns `load()`, or None to skip the part. `what` names it in messages, and `paths` are what it reads."""


@dataclass(frozen=True)
class CheckedInputs:
    """The parts that were loaded and have passed. Those that `try_load` skipped are missing."""

    functions: tuple[UserCode, ...]
    """The reward functions, each with the text or the pickle that was checked."""
    model: ModelSource | None
    tokenizer: "PreTrainedTokenizerBase"
    """The model's tokenizer, or a stand-in if the model was skipped."""
    prompts: dict[str, Prompts]
    """The prompts of `data.train` and `data.eval`, by setting."""
    environments: EnvironmentSetup | None = None
    """What the environment role needs, if the run has one."""
    stop_tokens: tuple[int, ...] = ()
    longest_prompt: int = 0
    """The most tokens that a prompt has, or may have once an environment's `reset` has added to it."""
    teacher: ModelSource | None = None


def _always_load[T](what: str, paths: Sequence[str], load: Callable[[], T]) -> T:
    return load()


def check_inputs(
    config: Config,
    objects: ScriptObjects,
    *,
    revision: str | None = None,
    teacher_revision: str | None = None,
    run: epath.Path | None = None,
    training: bool = True,
    try_load: TryLoad = _always_load,
    missing_packages: bool = False,
) -> CheckedInputs:
    """Loads and checks each part, the quickest first. `revision` is the model's commit on the hub, if it is fixed.

    `teacher_revision` is the same for the teacher. `run` is the run's folder, in which a branch keeps its starting
    weights. `missing_packages` says that the run will have packages which this machine lacks.
    """
    config.check_complete()
    functions = _import_rewards(config, objects, try_load)
    rows = _open_sources(config, objects, training, try_load)
    environments = _load_environments(config, objects, functions, try_load)
    model = _find_model(config, revision, run, try_load)
    model, tokenizer = _with_tokenizer(config, model) if model else (None, _stand_in_tokenizer())
    chat = Chat(tokenizer, config.data, environments.offered if environments and config.env.has_turns else None)
    stops = stop_tokens(model, tokenizer) if model else ()
    dialect = _dialect(config, chat, stops) if model and chat.offered else None
    teacher = _find_teacher(config, teacher_revision, try_load) if training else None
    if model and teacher:
        check_same_tokenizer(teacher, tokenizer, stops)
    prompts = read_prompts(config, rows, chat, functions, training)
    if not (model and prompts):
        return CheckedInputs(functions, model, tokenizer, prompts)

    show_first_prompt(prompts)
    longest = _longest_prompt(config, model.architecture, max(table.longest for table in prompts.values()), training)
    if teacher:
        _check_teachers_context(config, teacher.architecture, longest)
    if dialect:
        stops = tuple(sorted({*stops, *dialect.extra_stop_tokens}))
    setup = None
    if environments:
        setup = EnvironmentSetup(
            env=config.env,
            rewards=config.rewards,
            compat=config.compat,
            code=environments.code,
            kinds=environments.kinds,
            dialect=dialect,
            tokenizer=tokenizer.backend_tokenizer.to_str(),
            longest_prompt=longest,
            steps=config.steps,
            group_size=config.rl.group_size,
            eval_samples=config.eval.samples,
            open_episodes=max(workload_for(config, model.architecture, longest).open_episodes, config.eval.samples),
        )
        try_environment(setup, trial_prompts(prompts), missing_packages)
    # A part that was skipped may have more names of rewards or sources.
    has_all_rows = rows.keys() == sources(config, training).keys()
    if training and has_all_rows and (setup or not config.has_environments):
        check_best_metric(config, prompts, names_given_here(setup) if setup else [])
    return CheckedInputs(functions, model, tokenizer, prompts, setup, stops, longest, teacher)


def _load_environments(
    config: Config, objects: ScriptObjects, functions: Sequence[UserCode], try_load: TryLoad
) -> CheckedEnvironments | None:
    if not config.has_environments:
        return None
    paths = [code.place for code in (*config.env.parsed_tools, config.env.parsed_factory) if code]
    return try_load("The tools or the environment", paths, partial(check_environments, config, objects, functions))


def _dialect(config: Config, chat: Chat, stops: tuple[int, ...]) -> Dialect:
    tools = [schema for offered in (chat.offered or {}).values() for schema in offered]
    dialect = Dialect(chat, config.env.call_format, stops, tools)
    if tools and not dialect.shows_tools:
        log.info("The chat template does not list the tools, so the model knows only what the prompts say of them.")
    return dialect


def _import_rewards(config: Config, objects: ScriptObjects, try_load: TryLoad) -> tuple[UserCode, ...]:
    functions = []
    for code in config.rewards.parsed_functions:
        if imported := try_load("A reward", [code.place], partial(_import_reward, objects.fill_in(code))):
            functions.append(imported)
    return tuple(functions)


def _import_reward(code: UserCode) -> UserCode:
    """Imports a reward as a check, and returns its record with the very text that was imported."""
    code = code.pinned()
    with temporary_environment(), redacting():
        keep_off_accelerators()
        load_reward(code)
    return code


def _open_sources(
    config: Config, objects: ScriptObjects, training: bool, try_load: TryLoad
) -> dict[str, Iterator[Row]]:
    rows = {}
    transform = config.data.parsed_transform
    for key, places in sources(config, training).items():
        paths = [*places, transform.place] if transform else places
        if key in objects.rows:
            rows[key] = numbered(objects.rows[key], "the data set")
        elif opened := try_load(key, paths, partial(open_rows, config, key)):
            rows[key] = opened
    return rows


def _find_model(config: Config, revision: str | None, run: epath.Path | None, try_load: TryLoad) -> ModelSource | None:
    name = config.model.name
    weights = config.model.weights
    refuse_checkpoint_as_name(name)
    model = try_load("The model", [name], partial(find_model, name, revision, has_weights=not weights))
    if not model:
        return None
    check_lora_targets(model.architecture, config.model.lora)
    if not weights:
        return model
    any_base = "model.name" in config.allow_changes
    load = partial(with_starting_weights, model, weights, run, is_pinned=bool(revision), any_base=any_base)
    return try_load("model.weights", [for_actors(weights)], load) or replace(model, weights=for_actors(weights))


def _find_teacher(config: Config, revision: str | None, try_load: TryLoad) -> ModelSource | None:
    name = config.teacher.name
    return try_load("The teacher", [name], partial(find_teacher, name, revision)) if name else None


def _check_teachers_context(config: Config, teacher: Architecture, longest_prompt: int) -> None:
    if longest_prompt + config.rollout.max_new_tokens > teacher.context:
        raise PacelineError(
            f"The longest prompt ({longest_prompt} tokens) and rollout.max_new_tokens={config.rollout.max_new_tokens} "
            f"exceed the context of teacher.name={config.teacher.name}, which is {teacher.context}. Lower "
            "rollout.max_new_tokens or data.max_prompt_tokens."
        )


def _with_tokenizer(config: Config, model: ModelSource) -> tuple[ModelSource, "PreTrainedTokenizerBase"]:
    model, tokenizer = prepare_tokenizer(model, config.data.chat_template)
    check_tokenizer(model, tokenizer)
    Chat(tokenizer, config.data).check_kwargs()
    return model, tokenizer


def _stand_in_tokenizer() -> "PreTrainedTokenizerBase":
    """Returns a tokenizer with one token for each word.

    No real tokenizer makes fewer, so this one drops no row that the run would keep.
    """
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"42": 0}, unk_token="42"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def _longest_prompt(config: Config, arch: Architecture, longest_prompt: int, training: bool) -> int:
    """Returns the length of prompt that engines and learner must have room for, given the longest among the rows."""
    setting, answer = config.longest_answer(training)
    if longest_prompt + answer > arch.context:
        raise PacelineError(
            f"The longest prompt ({longest_prompt} tokens) and {setting}={answer} exceed the model's context of "
            f"{arch.context}. Lower {setting} or data.max_prompt_tokens."
        )
    if config.env.factory:
        return min(config.data.max_prompt_tokens, arch.context - answer)
    return longest_prompt
