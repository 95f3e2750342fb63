"""Samplers that scale by themselves against fixed numbers of them, while answers grow fourfold and shrink again.

The samplers and the learner sleep instead of computing. The driver, Ray and the start of each new sampler are real.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from io import StringIO
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer

import paceline
from benchmarks import workloads
from cluster.hosts.connect import connect
from paceline.commands.train import run_training
from paceline.driver.script_objects import ScriptObjects
from policy.base.metric_names import Metric

PROMPTS, GROUP, SLOTS = 16, 8, 16
TOKEN_S, LEARN_S = 0.004, 0.5
SHORT, LONG = 12, 48
"""With short answers one sampler keeps up with the learner, and with long ones it takes four."""
STEPS, GROWN_BY, SHRINKS_FROM = 60, 20, 35
FIXED, MOST = (1, 2, 3, 4, 8), 8
AS_FAST = 1.02
"""The best fixed number is the smallest that takes at most this many times as long as the fastest."""


@dataclass
class _Timeline:
    step_ends: list[float] = field(default_factory=list)
    launched: dict[Any, float] = field(default_factory=dict)
    killed: dict[Any, float] = field(default_factory=dict)

    def sampler_seconds(self, began: float, ended: float) -> float:
        """A sampler counts from when it is asked for until it is killed, so its start and its leaving are paid for."""
        return sum(max(0, min(self.killed[actor], ended) - max(at, began)) for actor, at in self.launched.items())


@dataclass(frozen=True)
class Result:
    seconds: float
    sampler_seconds: float
    tokens_thrown_away: int
    counts: list[int]
    log: list[str]


@contextmanager
def _timeline() -> Iterator[_Timeline]:
    from actors.launcher import Launcher
    from actors.supervised import SupervisedActor
    from paceline.driver.recorder import Recorder

    timeline = _Timeline()
    launch, end, record = Launcher.launch, SupervisedActor.end, Recorder.step

    def note_launch(launcher: Launcher, role: Any, *rest: Any) -> Any:
        actor = launch(launcher, role, *rest)
        if role.name == "sampler":
            timeline.launched[actor] = time.monotonic()
        return actor

    def note_end(actor: Any, *rest: Any) -> None:
        timeline.killed.setdefault(actor, time.monotonic())
        end(actor, *rest)

    async def note_step(*arguments: Any, **keywords: Any) -> None:
        # Training begins with the first sampler that is ready, which would count against the larger fixed numbers.
        while not timeline.step_ends and not all(sampler.is_ready for sampler in timeline.launched):
            await asyncio.sleep(0.05)
        timeline.step_ends.append(time.monotonic())
        await record(*arguments, **keywords)

    with (
        mock.patch.object(Launcher, "launch", note_launch),
        mock.patch.object(SupervisedActor, "end", note_end),
        mock.patch.object(Recorder, "step", note_step),
    ):
        yield timeline


def train(folder: Path, setting: str, lengths: list[int], max_lag: int) -> Result:
    from tests.fakes.growing import growing_sampler, tokens_drawn
    from tests.fakes.sleeping import fixed_latency

    config = paceline.load_config(
        f"model.name={folder / 'model'}",
        f"data.train={folder / 'rows.jsonl'}",
        "data.raw_prompts=true",
        f"rewards.functions={workloads.__file__}:noise",
        f"output_dir={folder}",
        f"run_name={setting}",
        f"steps={len(lengths)}",
        f"rl.prompts_per_step={PROMPTS}",
        f"rl.group_size={GROUP}",
        f"rl.max_lag={max_lag}",
        f"rollout.concurrent_episodes={SLOTS}",
        f"rollout.max_new_tokens={2 * LONG}",
        "cluster.accelerator=cpu",
        "cluster.placement=split",
        "cluster.check_memory=false",
        setting,
    )
    counters = folder / f"tokens of {setting}"
    actor_classes = fixed_latency(TOKEN_S, LEARN_S, sampler=growing_sampler(lengths, PROMPTS, counters))
    with _timeline() as timeline, redirect_stdout(StringIO()) as output:
        rows = run_training(config, ScriptObjects(), actor_classes).metrics
    # The first step waits for the actors to start, so the clock runs from its end.
    began, ended = timeline.step_ends[0], timeline.step_ends[-1]
    return Result(
        seconds=ended - began,
        sampler_seconds=timeline.sampler_seconds(began, ended),
        tokens_thrown_away=tokens_drawn(counters) - sum(row[Metric.GENERATED_TOKENS] for row in rows),
        counts=[count for count, _ in groupby(row[Metric.SAMPLERS] for row in rows)],
        log=[line for line in output.getvalue().splitlines() if "Scaling" in line],
    )


def main(
    fixed: Annotated[list[int] | None, typer.Option(help=f"Compare with only these numbers, not {FIXED}.")] = None,
    ramp: Annotated[int, typer.Option(min=1, max=GROWN_BY, help="The steps over which answers grow, and shrink.")] = 10,
    max_lag: int = 1,
) -> None:
    corners = [GROWN_BY - ramp, GROWN_BY, SHRINKS_FROM, SHRINKS_FROM + ramp]
    lengths = [round(length) for length in np.interp(range(STEPS), corners, [SHORT, LONG, LONG, SHORT])]
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as scratch, connect():
        folder = Path(scratch)
        workloads.prepare(workloads.WORKLOADS["tiny"], folder, steps=30)

        def measure(setting: str) -> Result:
            result = train(folder, setting, lengths, max_lag)
            print(
                f"{setting}: {result.seconds:.1f} s, {result.sampler_seconds:.0f} sampler-seconds, "
                f"{result.tokens_thrown_away} tokens thrown away, samplers {result.counts}",
                *result.log,
                sep="\n  ",
                flush=True,
            )
            return result

        results = {count: measure(f"cluster.samplers={count}") for count in fixed or FIXED}
        scaled = measure(f"cluster.max_samplers={MOST}")
    fastest_s = min(result.seconds for result in results.values())
    best = min(count for count, result in results.items() if result.seconds <= AS_FAST * fastest_s)
    print(
        f"Self-scaling takes {scaled.seconds / fastest_s:.2f} times the shortest time of a fixed number, and "
        f"{scaled.sampler_seconds / results[best].sampler_seconds:.2f} times the sampler-seconds of {best} samplers, "
        "the fewest that are as fast."
    )


if __name__ == "__main__":
    typer.run(main)
