"""The table of roles. A role is a kind of actor that a run has, such as its samplers.

To add a role:

1. Write its actor class in `actors/roles/`, and give it seats in `Plan.roles`.
2. Add its setup to `Setups`, fill that in in `paceline/driver/setups.py`, and add its row to the table in `roles_for`.
   The team then starts its actors, replaces those that are lost, and shows them in `paceline status`.
3. In `actors/pipeline.py`, hand its pool to the part that gives it work.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from actors.roles.environment import EnvironmentActor
from actors.roles.fused import FusedActor, FusedSetup
from actors.roles.learner import LearnerActor
from actors.roles.sampler import SamplerActor
from actors.roles.scorer import ScorerActor
from actors.roles.teacher import TeacherActor
from cluster.plan.layout import Seat
from cluster.plan.planner import Plan
from learner.setup import LearnerSetup, TeacherSetup
from rollout.environments.setup import EnvironmentSetup
from rollout.setup import SamplerSetup, ScorerSetup

type ActorClasses = Mapping[str, type]
"""Classes to use in place of the usual ones, by role name. The doctor and the tests hand in their own."""


@dataclass(frozen=True)
class Setups:
    """What the actors of each role are told when they start."""

    learner: LearnerSetup
    sampler: SamplerSetup
    scorer: ScorerSetup | None
    """It is None for the doctor, which scores nothing."""
    environment: EnvironmentSetup | None = None
    teacher: TeacherSetup | None = None


@dataclass(frozen=True)
class Role:
    name: str
    actor_class: type
    setup: Any
    actor_name: str
    """What messages call one of the role's actors. It may hold `{index}`."""
    seats: tuple[Seat, ...] = ()
    """The host and the chips of each actor, as the run starts."""
    is_gang: bool = False
    """Whether the actors work as one, so that losing any ends the attempt. Otherwise each is replaced by itself."""
    needs_weights: bool = False
    """Whether an actor is ready only once the publisher has given it weights."""


def roles_for(plan: Plan, setups: Setups, actor_classes: ActorClasses) -> list[Role]:
    """Returns the roles that have seats in the plan and have a setup."""
    learner = replace(setups.learner, device_slice=slice(plan.learner_devices))
    sampler = replace(setups.sampler, device_slice=_sampler_devices(plan))
    table = [
        Role("learner", LearnerActor, learner, "learner rank {index}", is_gang=True),
        Role("fused", FusedActor, FusedSetup(learner, sampler), "learner and sampler", is_gang=True),
        Role("sampler", SamplerActor, sampler, "sampler {index}", needs_weights=True),
        Role("scorer", ScorerActor, setups.scorer, "scorer {index}"),
        Role("environment", EnvironmentActor, setups.environment, "environment {index}"),
        Role("teacher", TeacherActor, setups.teacher, "teacher"),
    ]
    seats = plan.roles
    return [
        replace(role, seats=seats[role.name], actor_class=actor_classes.get(role.name, role.actor_class))
        for role in table
        if role.name in seats and role.setup
    ]


def _sampler_devices(plan: Plan) -> slice:
    """Returns which of its process's devices a sampler uses. In a fused actor, the learner's may come first."""
    first = 0
    if plan.layout.placement == "fused":
        first = plan.layout.samplers[0].chips.start * plan.chip.devices
    return slice(first, first + plan.layout.sampler_devices)
