"""`Config` holds all settings. Each group of them is defined in the package that uses it."""

import math
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from cluster.config import ClusterConfig
from learner.config import CheckpointConfig, LearnerConfig, OptimizerConfig, RLConfig, TeacherConfig
from policy.base.config import MAX_COUNT, MAX_ENTRIES, Count, ModelConfig, Section, as_list, unless_auto
from policy.base.errors import PacelineError
from rollout.config import UNIT_TESTS, CompatConfig, DataConfig, EnvConfig, EvalConfig, RewardsConfig, RolloutConfig

MAX_SEED = 2**128 - 1
"""NumPy's generators keep no more bits than this of a seed."""


class Config(Section):
    run_name: str = "run"
    """The name of the run's folder within `output_dir`. If that run exists, it is resumed."""
    output_dir: str | None = Field(None, min_length=1)
    """The folder or `gs://` path that holds the runs. If this is unset, `$PACELINE_OUTPUT_DIR` is used. If that is
    unset too, it is `runs`, or `~/paceline-runs` in a Ray job."""
    steps: int = Field(100, ge=1, le=MAX_COUNT)
    """The number of steps in the run. Each samples `rl.prompts_per_step` groups and learns from them."""
    epochs: float | None = Field(None, gt=0, le=1e9)
    """Set this in place of `steps` to go through `data.train` this many times."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """The seed decides the order of the prompts, and the answers that are sampled."""
    trace_steps: list[Count] = Field([], max_length=MAX_ENTRIES)
    """The JAX profiler traces these steps, in each learner rank and the first sampler."""
    wandb_project: str | None = Field(None, min_length=1)
    """Also send the metrics to this project in Weights & Biases. It needs the `wandb` extra."""
    allow_changes: list[str] = []
    """Settings that may differ from the run's own in this resume, such as `optimizer.learning_rate`."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: RewardsConfig = RewardsConfig()
    env: EnvConfig = EnvConfig()
    teacher: TeacherConfig = TeacherConfig()
    rl: RLConfig = RLConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    rollout: RolloutConfig = RolloutConfig()
    learner: LearnerConfig = LearnerConfig()
    cluster: ClusterConfig = ClusterConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    compat: CompatConfig = CompatConfig()

    @field_validator("run_name")
    @classmethod
    def _is_one_folder(cls, name: str) -> str:
        if name.strip() in ("", ".", "..") or "/" in name or len(name.encode()) > 200:
            raise ValueError(f"run_name={name} cannot name a folder. Use a short name without '/', and output_dir.")
        return name

    @field_validator("trace_steps", "allow_changes", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return as_list(value)

    @model_validator(mode="before")
    @classmethod
    def _no_default_reward_beside_a_factory(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        env, rewards = values.get("env"), values.get("rewards", {})
        factory = env.get("factory") if isinstance(env, dict) else getattr(env, "factory", None)
        if factory and isinstance(rewards, dict):
            return values | {"rewards": {"functions": []} | rewards}
        return values

    @model_validator(mode="after")
    def _suits_environments(self) -> Self:
        group_size = max(self.rl.group_size, self.eval.samples)
        if unless_auto(self.env.concurrent_episodes, group_size) < group_size:
            raise ValueError(
                f"env.concurrent_episodes={self.env.concurrent_episodes} is less than one group of {group_size}. "
                "Raise it, or lower rl.group_size and eval.samples."
            )
        return self

    @field_validator("rl")
    @classmethod
    def _has_answers_to_compare(cls, rl: RLConfig, info: ValidationInfo) -> RLConfig:
        """This validates the one group, so that its objection is listed together with those to other settings."""
        teacher = info.data.get("teacher")
        if rl.group_size == 1 and teacher and not teacher.name:
            raise ValueError(
                "rl.group_size=1 is not allowed without a teacher, since an answer's advantage compares it with the "
                "others in its group. Use 2 or more, or set teacher.name."
            )
        return rl

    @model_validator(mode="after")
    def _suits_the_teacher(self) -> Self:
        if not self.teacher.name and self.cluster.teacher_chips != "auto":
            raise ValueError("cluster.teacher_chips does nothing without a teacher. Set teacher.name too.")
        if self.teacher.name and self.max_draws > 1 and not self.learns_from_rewards:
            raise ValueError(
                f"rl.max_draws={self.max_draws} draws again when a group's rewards are equal, and this run learns "
                "from its teacher alone. Use 1."
            )
        return self

    @property
    def learns_from_rewards(self) -> bool:
        """Whether rewards can make an advantage. If not, they are only measured."""
        return self.rl.group_size > 1 and bool(self.rewards.has_weight or self.env.factory)

    @property
    def max_draws(self) -> int:
        """`rl.max_draws` as a number. With a teacher, no preset discards a group for having equal rewards."""
        return unless_auto(self.rl.max_draws, 1) if self.teacher.name else self.rl.objective.max_draws

    def check_complete(self) -> None:
        """Refuses settings that need tools or a factory, and have none.

        This is no validator, since a script makes its settings first, and then passes its tools to `train`.
        """
        env = self.env
        if not (self.rewards.functions or env.factory or self.teacher.name):
            raise PacelineError(
                "rewards.functions is empty. Name a reward, or an env.factory that gives one, or set teacher.name."
            )
        # Whether an environment gives a reward, and under which name, is known only once it has been loaded.
        names = self.rewards.names
        unknown = [name for name in self.rewards.chosen_correctness if name not in names]
        if unknown and not env.factory:
            advice = f"Use {' or '.join(names)}" if names else "Add it to rewards.functions, with rewards.weights=0"
            raise PacelineError(f"rewards.correctness={unknown[0]} names no function. {advice}.")
        self.rewards.check_sources()
        idle = [f"env.{name}" for name, value in env if value != EnvConfig.model_fields[name].default]
        # Episodes of one turn keep to any limit. TRL's settings may have one whether or not the script has tools.
        idle = [key for key in idle if key != "env.max_turns"]
        if self.cluster.environments != "auto":
            idle.append("cluster.environments")
        if self.has_environments:
            # `unit_tests` runs in the environment role, but its episodes have one turn.
            idle = [] if env.has_turns else [key for key in idle if key == "env.call_format"]
        if idle:
            raise PacelineError(f"{idle[0]} does nothing in this run. Set env.tools or env.factory too.")

    @property
    def has_environments(self) -> bool:
        """Whether episodes run in the environment role."""
        return self.env.has_turns or UNIT_TESTS in self.rewards.functions

    @property
    def evaluates(self) -> bool:
        return bool(self.eval.prompts and (self.data.eval or self.data.eval_fraction))

    @property
    def eval_new_tokens(self) -> int:
        """The length at which an evaluation's answers are cut off."""
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    def longest_answer(self, training: bool = True) -> tuple[str, int]:
        """Returns the setting that limits the longest answer which a sampler may be asked for, and its value."""
        own_limit = self.eval.max_new_tokens if self.evaluates else None
        if own_limit and (own_limit > self.rollout.max_new_tokens or not training):
            return "eval.max_new_tokens", own_limit
        return "rollout.max_new_tokens", self.rollout.max_new_tokens

    @model_validator(mode="after")
    def _traces_steps_that_come(self) -> Self:
        if not self.epochs and max(self.trace_steps, default=0) > self.steps:
            raise ValueError(f"trace_steps has step {max(self.trace_steps)}, after steps={self.steps}. Lower it.")
        return self

    @model_validator(mode="after")
    def _has_room_for_the_length_penalty(self) -> Self:
        buffer = unless_auto(self.rewards.length_buffer, 0)
        limit = self.rollout.max_new_tokens
        if buffer > limit:
            raise ValueError(f"rewards.length_buffer={buffer} is over rollout.max_new_tokens={limit}. Lower it.")
        return self

    def for_rows(self, rows: int) -> Self:
        """Returns these settings with `epochs` replaced by the `steps` that it comes to on this many rows."""
        if not self.epochs:
            return self
        steps = max(1, math.ceil(self.epochs * rows / self.rl.prompts_per_step))
        return self.model_copy(update={"epochs": None, "steps": steps})
