"""Describes a step's estimated time and the faster layouts, as text for people and as a record for `--json`."""

from collections.abc import Sequence
from typing import Any

from cluster.chips import counted
from cluster.plan.planner import Plan
from cluster.plan.search import NARROW_MARGIN_USABLE, NOTICEABLE, Option, with_larger_cache
from cluster.plan.timing.step import SECONDS_PER_HOUR, StepTime, step_time
from cluster.plan.workload import Workload

SECONDS_PER_MINUTE = 60
EXAMPLE_STEPS = 100
"""If the run's length is unknown, the text gives the chip-hours of this many steps."""


def speed_record(
    plan: Plan | None, time: StepTime | None, faster: Sequence[Option], steps: int | None
) -> dict[str, Any]:
    """`plan` is None if the run does not fit, and `steps` if the run's length is unknown."""
    record: dict[str, Any] = {"step_seconds": None, "chip_hours": None, "estimate": None}
    if plan and time and plan.hardware.rates:
        record["step_seconds"] = time.seconds
        record["chip_hours"] = time.chip_hours(steps) if steps else None
        record["estimate"] = {
            "chip": plan.hardware.rates.name,
            "sampling_seconds": time.sampling,
            "teacher_seconds": time.teaching,
            "learning_seconds": time.learning,
            "sync_seconds": time.sync,
            "samplers": time.samplers,
            "answers_at_once": time.answers_at_once,
        }
    return record | {"faster": [{"settings": one.settings, "step_seconds": one.step_seconds} for one in faster]}


def speed_text(
    workload: Workload, plan: Plan, time: StepTime | None, faster: Sequence[Option], steps: int | None
) -> str:
    rates = plan.hardware.rates
    if not time or not rates:
        return f"\nA step's time is not estimated, since the speed of this {plan.chip.name.upper()} is unknown."
    on_gpus = f" on the {rates.name}" if plan.chip.platform == "gpu" else ""
    overlap = ", which overlap" if workload.rl.max_lag else ""
    teacher = f"the teacher {about(time.teaching)}; " if workload.teacher else ""
    steps = steps or EXAMPLE_STEPS
    lines = [
        f"\nBy estimate, a step takes {about(time.seconds)}{on_gpus}, with prompts and answers of full length.",
        f"Sampling takes {about(time.sampling)}, with {counted(time.answers_at_once, 'answer')} at once on a sampler; "
        f"{teacher}learning {about(time.learning)}; and the weight sync {about(time.sync)}{overlap}.",
        f"A run of {counted(steps, 'step')} takes {about(steps * time.seconds)}, or "
        f"{_rounded(time.chip_hours(steps))} chip-hours.",
    ]
    least = len(plan.layout.samplers)
    if time.samplers > least and (at_first := step_time(workload.changed({"cluster.max_samplers": None}), plan)):
        lines.append(
            f"That is with all {time.samplers} samplers. With the {least} that the run starts with, a step takes "
            f"{about(at_first.seconds)}, and the run {_rounded(at_first.chip_hours(steps))} chip-hours."
        )
    larger = with_larger_cache(workload, plan)
    if larger and NOTICEABLE * larger.step_seconds <= time.seconds:
        lines.append(
            f"Answers wait for room in the KV cache. With {' '.join(larger.settings)} a step would take "
            f"{about(larger.step_seconds)}, but only about {1 - NARROW_MARGIN_USABLE:.0%} of a device's memory would "
            "stay free."
        )
    if workload.env:
        lines.append("The time in tools, environments and the sandbox comes on top.")
    if faster:
        lines.append("\nThese layouts of the same chips would be faster:")
    for option in faster:
        speedup = f"{time.seconds / option.step_seconds:.1f}×"
        lines.append(f"{about(option.step_seconds):>10}{speedup:>8}   {' '.join(option.settings)}")
    return "\n".join(lines)


def about(seconds: float) -> str:
    """Formats an estimated time, in a unit that keeps the number short."""
    if seconds < 2 * SECONDS_PER_MINUTE:
        return f"{_rounded(seconds)} s"
    if seconds < 2 * SECONDS_PER_HOUR:
        return f"{_rounded(seconds / SECONDS_PER_MINUTE)} min"
    return f"{_rounded(seconds / SECONDS_PER_HOUR)} h"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"
