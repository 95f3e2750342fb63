"""The checked inputs of a run: the model's description, the prompts and the rewards. No chip is claimed for them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from etils import epath

from actors.ledger import Ticket
from cluster.hosts.connect import for_actors
from learner.config import RLConfig
from paceline.driver.input_checks import CheckedInputs, check_inputs
from paceline.driver.named_sources import trial_prompts
from paceline.driver.script_objects import ScriptObjects
from paceline.metrics.wandb import check_wandb
from paceline.runs.folder import Origin
from paceline.runs.identity import code_digest, environment_digests, model_digest, prompts_digest
from paceline.settings.config import Config
from policy.base.episodes import Prompt
from policy.base.errors import GivenUp
from policy.base.random_streams import Stream
from policy.files.source import ModelSource
from policy.parameters import elements
from rollout.data.mixture import Mixture
from rollout.data.prompts import Prompts
from rollout.environments.kinds import EnvironmentCode
from rollout.environments.rewards import names_given_here
from rollout.environments.setup import EnvironmentSetup
from rollout.rewards.functions import is_async
from rollout.setup import Order, Sampling, ScorerSetup
from rollout.user_code import Kind, UserCode

log = logging.getLogger("paceline")


@dataclass(frozen=True)
class Inputs:
    config: Config
    """The settings, with `epochs` converted to `steps`."""
    model: ModelSource
    tokenizer: str
    """The tokenizer as JSON."""
    stop_tokens: tuple[int, ...]
    scorer_setup: ScorerSetup
    train: Prompts
    held_out: Prompts | None
    origin: Origin
    longest_prompt: int
    environment_setup: EnvironmentSetup | None = None
    mixture: Mixture | None = None
    """It draws the prompts of `train` in a run with `data.weights`."""
    trial_prompts: Sequence[Prompt] = ()
    """The prompts on which start-up tries the rewards."""
    teacher: ModelSource | None = None
    """It is None without `teacher.name`, and in an evaluation by itself."""

    @property
    def longest_episode(self) -> int:
        return self.longest_prompt + self.config.rollout.max_new_tokens

    def check_teacher_is_unchanged(self) -> None:
        """Raises if the teacher's files have changed since the start, as an export does when its run goes on."""
        if self.teacher and model_digest(self.teacher) != self.origin.contents["teacher.name"]:
            raise GivenUp(
                f"teacher.name={self.config.teacher.name} has changed since the run began. Put the earlier model back "
                "and resume, or resume with allow_changes=teacher.name."
            )

    def order_for(self, ticket: Ticket, draw: int = 0) -> Order:
        """Returns what a sampler needs to make the ticket's group."""
        if ticket.evaluates is None:
            return self._training_order(ticket.number, draw)
        return self._evaluation_order(ticket.number)

    def _training_order(self, number: int, draw: int) -> Order:
        config = self.config
        prompt = (self.mixture or self.train).for_ticket(number, config.seed, draw)
        sampling = Sampling(config.rollout.max_new_tokens, config.rollout.temperature)
        seed: tuple[int, ...] = (config.seed, Stream.TRAINING_ANSWERS, number)
        if draw:
            seed = (config.seed, Stream.REDRAWN_ANSWERS, number, draw)
        return Order(number, prompt, config.rl.group_size, sampling, seed)

    def _evaluation_order(self, number: int) -> Order:
        assert self.held_out
        config = self.config
        sampling = Sampling(config.eval_new_tokens, config.eval.temperature, config.eval.top_k, config.eval.top_p)
        # Every version gets the same random numbers, so that a difference between two evaluations is the model's.
        seed = (config.seed, Stream.EVALUATION_ANSWERS, number)
        return Order(number, self.held_out[number], config.eval.samples, sampling, seed)


def scorer_setup(
    config: Config, tokenizer: str | None, functions: Sequence[UserCode], environments: EnvironmentSetup | None = None
) -> ScorerSetup:
    """Returns what a scorer is told at its start. This imports the functions, unless this process has done so."""
    elsewhere = names_given_here(environments) if environments else []
    return ScorerSetup(
        rewards=config.rewards,
        tokenizer=tokenizer,
        steps=config.steps,
        max_new_tokens=config.rollout.max_new_tokens,
        eval_max_new_tokens=config.eval.max_new_tokens,
        compat=config.compat,
        functions=tuple(functions),
        has_async=any(is_async(code) for code in functions if code.name not in elsewhere),
        given_by_environment=tuple(elsewhere),
        code_timeout_s=config.env.timeout_s,
    )


def load_inputs(
    config: Config,
    revision: str | None = None,
    objects: ScriptObjects | None = None,
    training: bool = True,
    teacher_revision: str | None = None,
    run: epath.Path | None = None,
) -> Inputs:
    """Loads and checks all inputs. `revision` is the model's commit on the hub, if the run has one already.

    `teacher_revision` is the same for the teacher. `run` is the run's folder, which need not exist.
    """
    if training:
        check_wandb(config)
        _warn_of_idle_clipping(config.rl)
        _warn_of_idle_rewards(config)
    checked = check_inputs(
        config,
        objects or ScriptObjects(),
        revision=revision,
        teacher_revision=teacher_revision,
        run=run,
        training=training,
    )
    model = checked.model
    assert model
    train = checked.prompts.get("data.train") or checked.prompts["data.eval"]
    config = config.for_rows(len(train))
    tokenizer = checked.tokenizer.backend_tokenizer.to_str()
    functions = [_with_path_for_actors(code) for code in checked.functions]
    return Inputs(
        config=config,
        model=model.with_paths(for_actors),
        tokenizer=tokenizer,
        stop_tokens=checked.stop_tokens,
        scorer_setup=scorer_setup(config, tokenizer, functions, checked.environments),
        train=train,
        held_out=checked.prompts.get("data.eval"),
        origin=_origin(config, model, train, checked),
        longest_prompt=checked.longest_prompt,
        environment_setup=checked.environments and _for_environment_actors(checked.environments, config.steps),
        mixture=_mixture(config, train) if training else None,
        trial_prompts=trial_prompts(checked.prompts),
        teacher=checked.teacher and checked.teacher.with_paths(for_actors),
    )


def _mixture(config: Config, train: Prompts) -> Mixture | None:
    if not config.data.weights:
        return None
    return Mixture(train, {name: config.data.weight_of(name) for name in train.names})


def _with_path_for_actors(code: UserCode) -> UserCode:
    return code.moved_to(for_actors(code.place)) if code.kind is Kind.FILE else code


def _for_environment_actors(setup: EnvironmentSetup, steps: int) -> EnvironmentSetup:
    code = EnvironmentCode(
        tools=tuple(map(_with_path_for_actors, setup.code.tools)),
        factory=setup.code.factory and _with_path_for_actors(setup.code.factory),
        rewards=tuple(map(_with_path_for_actors, setup.code.rewards)),
    )
    return replace(setup, code=code, steps=steps)


def _origin(config: Config, model: ModelSource, train: Prompts, checked: CheckedInputs) -> Origin:
    contents = {
        "model.name": model_digest(model),
        "data.train": prompts_digest(train.digest, model),
        "rewards.functions": code_digest(checked.functions),
    }
    if checked.environments:
        contents |= environment_digests(checked.environments.code)
    if checked.teacher:
        contents["teacher.name"] = model_digest(checked.teacher)
    parameters = elements(model.architecture, lora=config.model.lora)
    return Origin(contents, model.commits, parameters, checked.teacher.commits if checked.teacher else None)


def _warn_of_idle_clipping(rl: RLConfig) -> None:
    if rl.passes * rl.mini_batches > 1:
        return
    chosen = [f"rl.{name}" for name in ("clip_low", "clip_high", "clipping") if getattr(rl, name) != "auto"]
    if rl.algorithm in ("gspo", "cispo"):
        chosen.append(f"rl.algorithm={rl.algorithm}")
    if chosen:
        log.warning(
            f"{chosen[0]} will never clip: with one update a step, π / π_old is always 1. "
            "Raise rl.mini_batches or rl.passes."
        )


def _warn_of_idle_rewards(config: Config) -> None:
    if config.rl.group_size == 1 and config.rewards.has_weight:
        log.warning(
            "With rl.group_size=1 the rewards are only measured, and the model learns from the teacher alone. To learn "
            "from both, raise rl.group_size. Otherwise, give each of rewards.weights a 0."
        )
