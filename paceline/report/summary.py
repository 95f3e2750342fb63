"""Writes what stands at the top of the report: what a run was trained on, and what came of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from paceline.metrics.formatting import duration
from paceline.metrics.warnings import FEW_STEPS, RunWarnings
from paceline.report.run_settings import Settings, as_text, judges_of
from paceline.report.series import Row, Rows, learns_only_from_teacher, rows_with
from paceline.runs.best_model import BestModel
from paceline.runs.stored import StoredRun
from policy.base.metric_names import Metric, figures_of_set, of_source, separate_sets

MOST_HELD_OUT_SETS = 24


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    notes: list[str] = field(default_factory=list)


def inputs(settings: Settings) -> dict[str, str]:
    """Returns the names of the model, the data and the rewards, by their labels."""
    held_out = settings["data.eval"]
    if not held_out and settings["data.eval_fraction"]:
        held_out = f"{settings['data.eval_fraction'] * 100:g}% of the training data"
    described = {
        "Model": settings["model.name"],
        "Starting weights": settings["model.weights"],
        "Teacher": settings["teacher.name"],
        "Training data": settings["data.train"],
        "Sources' weights": settings["data.weights"],
        "Subset": settings["data.subset"],
        "Held-out data": held_out,
        "Rewards": settings["rewards.functions"],
        "Judged right by": judges_of(settings),
    }
    return {label: as_text(value) for label, value in described.items() if value}


def results(run: StoredRun) -> list[Fact]:
    """Returns what the run has learned: on each held-out set, on its training prompts, and at its best."""
    last_step = _last_step(run.metrics)
    evaluations = rows_with(run.metrics, Metric.EVAL_PROMPTS)
    sets = separate_sets(evaluations[-1]) if evaluations else []
    facts = []
    for name in sets[:MOST_HELD_OUT_SETS]:
        measured = rows_with(evaluations, of_source(Metric.EVAL_PROMPTS, name))
        rows = [figures_of_set(row, name) | {"step": row["step"]} for row in (measured[0], measured[-1])]
        facts.append(_held_out(rows, f", {name}", last_step))
    together = f", all {len(sets):,} sets together" if len(sets) > 1 else ""
    facts.append(_held_out(run.metrics, together, last_step))
    if not learns_only_from_teacher(run.metrics):
        facts.append(_in_training(run.metrics, Metric.REWARD, "Training reward"))
    facts.append(_in_training(run.metrics, Metric.TEACHER_KL, "KL from the teacher"))
    if best := BestModel(run.path).read():
        which = f"Step {best.version:,}" if best.version else "The starting model"
        facts.append(Fact("Best version", which, [f"{best.metric} was {best.value:.3g}", "It is in best/"]))
    return [fact for fact in facts if fact]


def progress(run: StoredRun) -> list[Fact]:
    """Returns how far the run is, and how long that took."""
    facts = [Fact("Steps", f"{_last_step(run.metrics):,} of {run.record['steps']:,}")]
    if seconds := [row[Metric.STEP_TIME] for row in rows_with(run.metrics, Metric.STEP_TIME)]:
        notes = [f"Median step: {median(seconds):,.2f} s"]
        if evaluations := rows_with(run.metrics, Metric.EVAL_TIME):
            notes.append(f"In evaluations: {duration(sum(row[Metric.EVAL_TIME] for row in evaluations))} more")
        facts.append(Fact("Time in steps", duration(sum(seconds)), notes))
    return facts


def warnings(run: StoredRun) -> list[str]:
    """Returns the run's warnings. Call it after reading the episodes, so that it names their damaged files too."""
    found = RunWarnings(run.record["steps"])
    for row in run.metrics:
        found.add(row["step"], row)
    return [*run.losses(), *found.found.values()]


def _last_step(rows: Rows) -> int:
    return max((row["step"] for row in rows), default=0)


def _held_out(rows: Rows, which: str, last_step: int) -> Fact | None:
    """Describes a held-out set's accuracy, or its reward if nothing judges its answers right or wrong."""
    label, metric = "Held-out accuracy", Metric.EVAL_ACCURACY
    if not rows_with(rows, metric):
        label, metric = "Held-out reward", Metric.EVAL_REWARD
    measured = rows_with(rows, metric)
    if not measured:
        return None
    first, last = measured[0], measured[-1]
    if first["step"] == last["step"]:
        value = f"{first[metric]:.2f} {_when(first)}"
        if first["step"] == 0 or first["step"] < last_step:
            value += "; not measured since"
        notes = [_with_interval(first, metric)]
    else:
        value = f"{first[metric]:.2f} → {last[metric]:.2f}"
        if last["step"] < last_step:
            value += f" {_when(last)}; not measured since"
        notes = [_with_interval(first, metric), _with_interval(last, metric)]
    if Metric.EVAL_PROMPTS in last:
        notes.append(_prompts_measured(last, metric))
    return Fact(label + which, value, notes)


def _when(row: Row) -> str:
    return f"after step {row['step']:,}" if row["step"] else "before training"


def _with_interval(row: Row, metric: Metric) -> str:
    text = f"{_when(row).capitalize()}: {row[metric]:.2f}"
    if metric == Metric.EVAL_ACCURACY and row.get(Metric.EVAL_ACCURACY_LOW) is not None:
        text += f" (95% interval {row[Metric.EVAL_ACCURACY_LOW]:.2f} to {row[Metric.EVAL_ACCURACY_HIGH]:.2f})"
    return text


def _prompts_measured(row: Row, metric: Metric) -> str:
    prompts, unjudged = row[Metric.EVAL_PROMPTS], row.get(Metric.EVAL_UNJUDGED)
    if metric == Metric.EVAL_ACCURACY and unjudged:
        return f"On {prompts - unjudged:,} of {prompts:,} prompts. The correctness reward does not apply to the rest."
    return f"On {prompts:,} prompts" if prompts != 1 else "On 1 prompt"


def _in_training(rows: Rows, metric: str, label: str) -> Fact | None:
    """Compares the first steps with the latest. One step's mean is noisy, so each figure is the mean of a few."""
    measured = rows_with(rows, metric)
    if not measured:
        return None
    window = max(1, min(FEW_STEPS, len(measured) // 2))
    ends = [measured[:window], measured[-window:]] if len(measured) > 1 else [measured]
    value = " → ".join(f"{fmean(row[metric] for row in end):.2f}" for end in ends)
    return Fact(label, value, [", then ".join(map(_steps_of, ends)).capitalize()])


def _steps_of(rows: Sequence[Row]) -> str:
    first, last = rows[0]["step"], rows[-1]["step"]
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
