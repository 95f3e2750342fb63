"""Runs the sides one after another on this machine, and prints a table that compares their steps.

A side is one trainer in one configuration, such as paceline in `fused` placement, its first release, or TRL.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import psutil
import typer

from benchmarks.release import ROOT, unpack_first_release
from benchmarks.workloads import WORKLOADS, Workload, prepare

SIDES = {
    "cpu": ["fused", "released", "split", "trl"],
    "gpu": ["fused", "trl", "trl-compiled", "tunix"],
    "tiny": ["fused", "trl", "tunix"],
}
PHASES = "step", "sample", "learn", "optimizer"
VARIANTS = ["x10", "even", "tail"]
"""These sides run paceline in `fused` on other work. `x10` has ten times the prompts, `tail` has answers with a long
tail of lengths, and `even` has answers that all have that tail's mean length."""
MEMORY_EVERY_S = 1.5
SHOWN_LOG_CHARACTERS = 4000
GIB = 2**30
GIGA = 1e9


def main(
    workload: Annotated[str, typer.Argument(help="cpu, gpu or tiny. tiny is gpu at a size for a CPU.")] = "cpu",
    steps: int = 5,
    warm_up: Annotated[int, typer.Option(min=0, help="How many first steps to leave out, since they compile.")] = 2,
    side: Annotated[list[str] | None, typer.Option(help=f"Run only these sides, or variants: {VARIANTS}.")] = None,
) -> None:
    if workload not in SIDES or not set(side or []) <= {*SIDES[workload], *VARIANTS}:
        raise typer.BadParameter(f"The workloads and their sides are {SIDES}. Each also has {VARIANTS}.")
    if steps <= warm_up:
        raise typer.BadParameter("--steps must be more than --warm-up.")
    work = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as scratch:
        prepare(work, Path(scratch), steps)
        results = {name: _run(name, workload, Path(scratch), steps, warm_up) for name in side or SIDES[workload]}
    print(f"\nMedians of steps {warm_up + 1} to {steps}, and the programs compiled in them")
    _print_table(work, results)
    if "fused" in results and not work.on_gpu:
        _print_floor(results["fused"])


def _print_floor(fused: dict[str, Any]) -> None:
    """Prints how long the step's arithmetic would take at the rate of one large matrix product."""
    measuring = [sys.executable, "-m", "benchmarks.plan_rates"]
    rate = json.loads(subprocess.run(measuring, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)["product_flops"]
    floor_s = fused["flops"] / rate
    print(f"\nA step needs {fused['flops'] / GIGA:.0f} GFLOP, which take {floor_s:.2f} s at {rate / GIGA:.0f} GFLOP/s.")
    print(f"fused takes {fused['step'] / floor_s:.2f} times as long as that floor.")


def _print_table(work: Workload, results: dict[str, dict[str, Any]]) -> None:
    first = next(iter(results.values()))
    titles = "step, s", "sample", "learn", "optimizer", "the rest", "tokens/s", "host GiB", "device GiB", "compiled"
    print(f"{'':<13}" + "".join(f"{title:>11}" for title in (*titles, "× first")))
    for name, result in results.items():
        tokens = sum(work.for_side(name).lengths)
        if result["tokens"] != {tokens}:
            raise SystemExit(f"{name} made {result['tokens']} tokens in a step, and should have made {tokens}.")
        cells = [f"{result[phase]:.2f}" if result[phase] else "-" for phase in PHASES]
        cells += [f"{result['rest']:.1%}", f"{tokens / result['step']:.1f}"]
        cells += [f"{size / GIB:.1f}" if size else "-" for size in (result["host"], result["device"])]
        cells += [str(result["compiled"]), f"{result['step'] / first['step']:.2f}"]
        print(f"{name:<13}" + "".join(f"{cell:>11}" for cell in cells))


def _run(side: str, workload: str, folder: Path, steps: int, warm_up: int) -> dict[str, Any]:
    """Runs one side in its own environment, and returns its figures for the steps after the warm-up."""
    print(f"Running {side}", flush=True)
    ours = side in ("fused", "split", *VARIANTS)
    python = sys.executable if ours else ROOT / f".venv-{side.partition('-')[0]}/bin/python"
    # The first release runs its own copy of benchmarks/sides.py, which takes an unknown side for `fused`.
    code = unpack_first_release(folder) if side == "released" else ROOT
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TPU_SKIP_MDS_QUERY": "1"}
    variables = os.environ | quiet | {"PYTHONPATH": str(code)}
    command = [str(python), "-m", "benchmarks.sides", side, workload, str(folder), str(steps)]
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, cwd=code, env=variables, stdout=log, stderr=subprocess.STDOUT)
        peak = 0
        while process.poll() is None:
            peak = max(peak, _memory(process))
            time.sleep(MEMORY_EVERY_S)
    if process.returncode:
        raise SystemExit(f"{side} failed:\n{(folder / 'log').read_text()[-SHOWN_LOG_CHARACTERS:]}")
    rows = json.loads((folder / f"{side}.json").read_text())[warm_up:]
    return {phase: median(row.get(phase, 0) for row in rows) for phase in PHASES} | {
        "rest": median(1 - (row["sample"] + row["learn"]) / row["step"] for row in rows),
        "tokens": {row["tokens"] for row in rows},
        "compiled": sum(row["compiled"] for row in rows) if "compiled" in rows[0] else "-",
        "flops": median(row.get("flops", 0) for row in rows),
        "host": peak,
        "device": rows[-1].get("device_bytes"),
    }


def _memory(process: psutil.Process) -> int:
    """Returns the bytes that a process and its descendants hold. On Linux, pages that they share count once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                about = member.memory_full_info()
                total += getattr(about, "pss", about.uss)
    return total


typer.run(main)
