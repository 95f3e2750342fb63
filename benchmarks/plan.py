"""Times `paceline plan`, and compares its estimate of a step with real runs on this machine's CPU.

The estimator gets this machine's measured rates in place of a chip's. They are measured before and after each run,
since a shared machine's speed drifts.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Annotated

import typer

from benchmarks import workloads
from benchmarks.workloads import Workload, prepare
from cluster.plan.planner import make_plan
from cluster.plan.rates import GIGA, Rates
from cluster.plan.timing.step import StepTime, step_time
from paceline.driver.planning import paper_hardware, paper_workload
from paceline.recipe import load_config
from policy.base.metric_names import Metric

ROOT = Path(__file__).parents[1]
PACELINE = [sys.executable, "-c", "from paceline.cli import app; app()"]
ENVIRONMENT = os.environ | {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
WARM_UP_STEPS = 2
COMMAND_REPEATS = 3
MOST_COMMAND_S = 3
MOST_ERROR = 0.3
SHOWN_LOG_CHARACTERS = 4000
LONG_ANSWERS = [
    "gsm8k",
    "model.name=Qwen/Qwen3-8B",
    "rollout.max_new_tokens=8192",
    "cluster.accelerator=v6e",
    "cluster.topology=2x4",
]
COMMANDS = {
    "Qwen3-8B on v6e-8, refused with advice": LONG_ANSWERS,
    "the same in fused, with faster layouts": [*LONG_ANSWERS, "cluster.placement=fused"],
    "llama3.1-70b-v7x": ["llama3.1-70b-v7x"],
    "qwen3-30b-a3b-v7x": ["qwen3-30b-a3b-v7x"],
}


@dataclass(frozen=True)
class Job:
    workload: Workload
    settings: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    rates: Rates
    estimated: StepTime
    measured: dict[str, float]
    """The medians of the run's times, by the names of their metrics."""

    @property
    def error(self) -> float:
        return self.estimated.seconds / self.measured[Metric.STEP_TIME] - 1


def _model(layers: int, hidden: int, mlp: int, vocab: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocab}
    return sizes | {"num_attention_heads": hidden // 64, "num_key_value_heads": 2}


JOBS = {
    "short answers": Job(
        Workload(False, prompts=4, group_size=8, new_tokens=24, prompt_tokens=32, shape=_model(12, 768, 2048, 16384)),
        ("cluster.placement=split",),
    ),
    "long answers": Job(
        Workload(False, prompts=2, group_size=8, new_tokens=192, prompt_tokens=16, shape=_model(4, 384, 1024, 8192)),
        ("cluster.placement=fused",),
    ),
    "long prompts": Job(
        Workload(False, prompts=8, group_size=4, new_tokens=16, prompt_tokens=384, shape=_model(8, 512, 2048, 4096)),
        ("cluster.placement=fused", "learner.remat=true", "rl.kl_weight=0.01"),
    ),
}


def main(
    steps: Annotated[int, typer.Option(min=WARM_UP_STEPS + 1, help="The steps of each run. Two are left out.")] = 5,
) -> None:
    command_s = {name: _time_command(arguments) for name, arguments in COMMANDS.items()}
    print(f"Seconds of the whole `paceline plan` command, the slowest of {COMMAND_REPEATS} calls")
    for name, seconds in command_s.items():
        print(f"  {name:<42}{seconds:.2f}", flush=True)

    results = compare(JOBS, steps)
    print_table(results)
    by_estimate = sorted(results, key=lambda name: results[name].estimated.seconds)
    by_measure = sorted(results, key=lambda name: results[name].measured[Metric.STEP_TIME])
    verdicts = {
        f"Every command answers within {MOST_COMMAND_S} s": max(command_s.values()) < MOST_COMMAND_S,
        f"Every estimate is within {MOST_ERROR:.0%}": all(abs(one.error) <= MOST_ERROR for one in results.values()),
        "The estimate ranks the workloads as they were measured": by_estimate == by_measure,
    }
    for claim, holds in verdicts.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    raise typer.Exit(0 if all(verdicts.values()) else 1)


def compare(jobs: dict[str, Job], steps: int) -> dict[str, Comparison]:
    results = {}
    before = _measure_rates()
    for name, job in jobs.items():
        print(f"Running {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            prepare(job.workload, folder, steps)
            settings = _settings(job, folder, steps)
            measured = _train(settings, folder)
            after = _measure_rates()
            rates = _as_a_chip({key: fmean((before[key], after[key])) for key in before})
            results[name] = Comparison(rates, _estimate(settings, rates), measured)
        before = after
    return results


def print_table(results: dict[str, Comparison]) -> None:
    print("\nSeconds, as estimated / as measured")
    titles = "step", "error", "sampling", "learning", "GFLOP/s", "in attention", "memory, GB/s", "new memory"
    print(f"{'':<15}" + "".join(f"{title:>14}" for title in titles))
    for name, result in results.items():
        estimated, measured, rates = result.estimated, result.measured, result.rates
        cells = [
            f"{estimated.seconds:.2f} / {measured[Metric.STEP_TIME]:.2f}",
            f"{result.error:+.0%}",
            f"{estimated.sampling:.2f} / {measured[Metric.SAMPLE_TIME]:.2f}",
            f"{estimated.learning:.2f} / {measured[Metric.LEARN_TIME]:.2f}",
            *(f"{rate / GIGA:.0f}" for rate in (rates.product_flops, rates.attention_flops, rates.memory)),
            f"{rates.new_memory / GIGA:.1f}",
        ]
        print(f"{name:<15}" + "".join(f"{cell:>14}" for cell in cells))


def _time_command(arguments: list[str]) -> float:
    times = []
    for _ in range(COMMAND_REPEATS):
        began = time.perf_counter()
        result = subprocess.run(
            [*PACELINE, "plan", *arguments], cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True
        )
        times.append(time.perf_counter() - began)
        if "By estimate" not in result.stdout and "This change works" not in result.stderr:
            raise SystemExit(f"paceline plan gave neither an estimate nor advice:\n{result.stderr}")
    return max(times)


def _measure_rates() -> dict[str, float]:
    # A run gives this variable to its actors on a CPU.
    environment = ENVIRONMENT | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.plan_rates"], cwd=ROOT, env=environment)
    return dict(json.loads(output))


def _as_a_chip(measured: dict[str, float]) -> Rates:
    """On a CPU, every transfer between devices or processes is a copy in the same memory."""
    copy = measured["host_copy"]
    return Rates(
        "cpu",
        product_flops=measured["product_flops"],
        attention_flops=measured["attention_flops"],
        memory=measured["memory"],
        link=copy,
        host_link=copy,
        host_copy=copy,
        new_memory=measured["new_memory"],
        overlaps=False,
    )


def _settings(job: Job, folder: Path, steps: int) -> list[str]:
    work = job.workload
    return [
        f"model.name={folder / 'model'}",
        f"data.train={folder / 'rows.jsonl'}",
        "data.raw_prompts=true",
        f"data.max_prompt_tokens={work.prompt_tokens}",
        f"rewards.functions={workloads.__file__}:noise",
        f"output_dir={folder}",
        "run_name=run",
        f"steps={steps}",
        f"rl.prompts_per_step={work.prompts}",
        f"rl.group_size={work.group_size}",
        f"rollout.max_new_tokens={work.new_tokens}",
        "cluster.accelerator=cpu",
        *job.settings,
    ]


def _train(settings: list[str], folder: Path) -> dict[str, float]:
    result = subprocess.run([*PACELINE, "train", *settings], cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"The run failed:\n{result.stderr[-SHOWN_LOG_CHARACTERS:]}")
    rows = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["step"] > WARM_UP_STEPS]
    return {
        name: median(row[name] for row in rows) for name in (Metric.STEP_TIME, Metric.SAMPLE_TIME, Metric.LEARN_TIME)
    }


def _estimate(settings: list[str], rates: Rates) -> StepTime:
    config = load_config(*settings)
    workload = paper_workload(config)
    estimate = step_time(workload, make_plan(workload, replace(paper_hardware(config), rates=rates)))
    assert estimate
    return estimate


if __name__ == "__main__":
    typer.run(main)
