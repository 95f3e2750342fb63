"""`paceline mfu` shows the model FLOPs utilisation of a run's steps, or of one step that flags describe."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from cluster.chips import CHIPS, GPU_TFLOPS, counted
from paceline.metrics.utilisation import TERA, FlopsMeter, Lengths, forward_passes_of_update, utilisation
from paceline.runs.stored import open_run
from policy.base.errors import PacelineError
from policy.base.metric_names import Metric
from policy.files.source import find_architecture

type Row = dict[str, Any]

PEAKS = {chip.name: chip.tflops for chip in CHIPS.values() if chip.tflops} | GPU_TFLOPS
"""The peak of each known chip, in TFLOP/s."""


@dataclass(frozen=True)
class Numbers:
    """A step as the flags describe it. Each field has the name of its flag, and is None if that was left out."""

    model: str | None
    prompts: int | None
    group_size: int | None
    prompt_tokens: int | None
    answer_tokens: int | None
    step_time: float | None
    chips: int | None

    def by_flag(self) -> dict[str, Any]:
        return {f"--{name.replace('_', '-')}": value for name, value in vars(self).items()}


def show_mfu(
    folder: str | None, numbers: Numbers, reference: bool, accelerator: str | None, tflops: float | None
) -> None:
    """Prints the utilisation of the run in `folder`, or without one that of the step that `numbers` describes."""
    peak = _peak(accelerator, tflops)
    if folder:
        _refuse_numbers(numbers, reference)
        rows = _read_steps(folder)
        print(f"The median of steps {rows[0]['step']} to {rows[-1]['step']}")
    else:
        _require_numbers(numbers, peak)
        rows = [_from_numbers(numbers, reference)]
    if peak:
        rows = [row | {Metric.CHIP_TFLOPS: peak} for row in rows]
    _print_table(rows)


def _peak(accelerator: str | None, tflops: float | None) -> float | None:
    """Returns the peak of one chip as the flags give it, or None if they do not."""
    if not accelerator:
        return tflops
    if tflops:
        raise PacelineError("--accelerator and --chip-tflops both give a chip's peak. Leave one out.")
    by_name = {name.lower(): value for name, value in PEAKS.items()} | {"v7x": PEAKS["tpu7x"]}
    if accelerator.lower() not in by_name:
        raise PacelineError(f"--accelerator {accelerator} is none of {', '.join(PEAKS)}. Use --chip-tflops.")
    return by_name[accelerator.lower()]


def _refuse_numbers(numbers: Numbers, reference: bool) -> None:
    given = [flag for flag, value in numbers.by_flag().items() if value is not None]
    if reference:
        given.append("--reference")
    if given:
        raise PacelineError(
            f"{given[0]} describes a step by hand, but a run folder has its own steps. Leave one of the two out."
        )


def _require_numbers(numbers: Numbers, peak: float | None) -> None:
    missing = [flag for flag, value in numbers.by_flag().items() if not value]
    if not peak:
        missing.append("--accelerator")
    if missing:
        raise PacelineError(
            f"Give a run folder, or describe a step with flags. The description still lacks {', '.join(missing)}."
        )


def _read_steps(folder: str) -> list[Row]:
    """Returns the rows of a run's steps. The first step also compiles, so it is left out if there are others."""
    rows = [row for row in open_run(folder).metrics if Metric.LEARN_FLOPS in row]
    if not rows:
        raise PacelineError(f"{folder} has no finished step. Wait for one, or describe a step with flags.")
    return rows[1:] or rows


def _from_numbers(numbers: Any, reference: bool) -> Row:
    """Returns the row that a run would record for the step. No field of `numbers` may be None."""
    meter = FlopsMeter(
        find_architecture(numbers.model),
        forward_passes_of_update(lora=False, reference=reference),
        chips=numbers.chips,
        learner_chips=numbers.chips,
        chip_tflops=None,
    )
    answers = [numbers.answer_tokens] * numbers.group_size
    row: Row = {Metric.STEP_TIME: numbers.step_time}
    row |= meter.of_lengths([Lengths(numbers.prompt_tokens, answers, computed=answers)], row)
    # The meter has counted one group, and the others are like it.
    for name in (Metric.SAMPLE_FLOPS, Metric.LEARN_FLOPS, Metric.TEN_N_T_FLOPS):
        row[name] *= numbers.prompts
    return row


def _print_table(rows: list[Row]) -> None:
    last = rows[-1]
    step_s = median(row[Metric.STEP_TIME] for row in rows)
    tflops = last[Metric.CHIP_TFLOPS]
    peak = f"of {tflops:g} TFLOP/s" if tflops else "of unknown peak; --chip-tflops gives it"
    print(f"{step_s:.4g} s a step, on {counted(last[Metric.CHIPS], 'chip')} {peak}")
    of_roles = [Metric.SAMPLE_FLOPS, Metric.TEACHER_FLOPS, Metric.LEARN_FLOPS]
    _print_line("MFU", rows, of_roles, Metric.STEP_TIME, Metric.CHIPS)
    if Metric.LEARN_TIME in last:
        _print_line("The learner, while it learns", rows, [Metric.LEARN_FLOPS], Metric.LEARN_TIME, Metric.LEARNER_CHIPS)
    _print_line("By the GKE sample's 10·N·tokens", rows, [Metric.TEN_N_T_FLOPS], Metric.STEP_TIME, Metric.CHIPS)


def _print_line(title: str, rows: list[Row], flops: list[Metric], time: Metric, chips: Metric) -> None:
    """Prints the median rate and the median utilisation of the sum of the `flops` metrics."""
    rates, utilisations = [], []
    for row in rows:
        total = sum(row.get(name, 0) for name in flops)
        rates.append(total / row[time])
        if known := utilisation(total, row[time], row[chips], row[Metric.CHIP_TFLOPS]):
            utilisations.append(known)
    percent = f"{median(utilisations):.2%}" if utilisations else "-"
    print(f"  {title:<34}{median(rates) / TERA:>10.4g} TFLOP/s  {percent:>8}")
