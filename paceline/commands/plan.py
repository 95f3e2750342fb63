"""`paceline plan`: shows what would run where, whether it fits, how long a step takes, and what is faster."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cluster.plan.compile import check_compiler, compile_step
from cluster.plan.description import as_record, as_text, compiled_text
from cluster.plan.planner import gib, make_plan
from cluster.plan.remedy import checked_plan
from cluster.plan.search import NOTICEABLE, faster_layouts
from cluster.plan.speed_description import speed_record, speed_text
from cluster.plan.timing.step import step_time
from paceline.driver.planning import paper_hardware, paper_workload
from paceline.recipe import load_config
from policy.base.errors import PacelineError


def show_plan(arguments: Sequence[str], *, with_compiler: bool, as_json: bool) -> None:
    """Prints the plan. If it does not fit, it is printed all the same, and then the error is raised."""
    record: dict[str, Any] = {}
    speed = speed_record(None, None, [], steps=None)
    try:
        config = load_config(*arguments)
        workload, hardware = paper_workload(config), paper_hardware(config)
        # If no plan can be made, `checked_plan` below says why.
        with suppress(PacelineError):
            plan = make_plan(workload, hardware)
            record = as_record(workload, plan, None)
            if not as_json:
                print(as_text(workload, plan), flush=True)
        # With --compile and cluster.check_memory=false, the compiler alone decides whether the plan fits.
        check = config.cluster.check_memory or not with_compiler
        try:
            plan = checked_plan(workload.changed({"cluster.check_memory": check}), hardware)
        except PacelineError:
            if as_json:
                speed = speed_record(None, None, faster_layouts(workload, hardware), steps=None)
            raise
        time = step_time(workload, plan)
        faster = faster_layouts(workload, hardware, time.seconds / NOTICEABLE) if time else []
        # With `epochs`, the number of steps depends on the data.
        steps = None if config.epochs else config.steps
        speed = speed_record(plan, time, faster, steps)
        if not as_json:
            print(speed_text(workload, plan, time, faster, steps), flush=True)
        if with_compiler:
            check_compiler(plan)
            print("Compiling the training step. That takes minutes.", file=sys.stderr)
            compiled = compile_step(workload, plan, config.optimizer)
            record = as_record(workload, plan, compiled)
            if not as_json:
                print(compiled_text(plan, compiled))
            assert hardware.device_bytes
            if compiled.peak > hardware.device_bytes:
                raise PacelineError(
                    f"The compiled step needs {gib(compiled.peak)} on each device, which has "
                    f"{gib(hardware.device_bytes)}. Lower learner.micro_batch_tokens, or give the learner more chips."
                )
    except PacelineError as error:
        if as_json:
            print(json.dumps({"fits": False, "error": str(error)} | record | speed, indent=2))
        raise
    if as_json:
        print(json.dumps({"fits": True, "error": None} | record | speed, indent=2))
    elif hardware.device_bytes or not hardware.slice:
        # Nothing is promised for a GPU of unknown size.
        print("\nIt fits.")
