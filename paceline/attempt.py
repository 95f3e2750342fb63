"""One attempt at a run: wires inputs, plan, actors and the run folder together, and enters the loop."""

import asyncio
import logging
import time
from contextlib import closing, suppress

import numpy as np

from actors.ledger import Ledger
from cluster.chips import find_hardware
from cluster.connect import connect, has_cluster
from cluster.plan import Plan, make_plan
from learner.setup import LearnerSetup
from paceline.config import Config
from paceline.inputs import Inputs, load_inputs
from paceline.runs.folder import RunFolder
from paceline.runs.log import RunLog
from paceline.runs.recorder import Recorder
from policy.errors import PacelineError
from rollout.setup import SamplerSetup, ScorerSetup

log = logging.getLogger("paceline")


def run_attempt(config: Config, folder: RunFolder, start: int, run_log: RunLog) -> None:
    began = time.monotonic()
    inputs = load_inputs(config, folder.revision if start else None)
    if start:
        folder.check_same_prompts(inputs.train.digest)
    folder.check_writable()
    can_grow = has_cluster()
    with connect() as nodes:
        plan = make_plan(
            find_hardware(config.cluster, nodes, can_grow),
            inputs.model.architecture,
            model=config.model,
            cluster=config.cluster,
            rl=config.rl,
            learner=config.learner,
            rollout=config.rollout,
        )
        folder.begin_attempt(start, inputs.model.revision, inputs.train.digest)
        run_log.write_to(folder.log_file)
        _announce(config, plan, folder, start)
        with closing(Recorder(config, folder, run_log, start, plan.layout.samplers)) as recorder:
            asyncio.run(_run_actors(inputs, plan, folder, recorder, start))
    recorder.summarise(time.monotonic() - began)


async def _run_actors(inputs: Inputs, plan: Plan, folder: RunFolder, recorder: Recorder, start: int) -> None:
    # These import Ray, which reads its settings when it is first imported: `connect` must be first.
    from ray.exceptions import RayError

    from actors.dispatch import Dispatcher
    from actors.team import Team
    from paceline.loop import run_loop

    config, team = inputs.config, Team(plan)
    rl = config.rl
    ledger = Ledger(start=start, steps=config.steps, prompts_per_step=rl.prompts_per_step, max_lag=rl.max_lag)
    try:
        async with asyncio.TaskGroup() as tasks:
            await team.start(*_setups(inputs, plan, folder, start))
            dispatcher = Dispatcher(tasks, team, ledger, inputs.order_for, plan.concurrent_episodes)
            await run_loop(config, team, dispatcher, recorder, start, len(inputs.held_out or ()))
            await team.close_scorers()
    except ExceptionGroup as faults:
        # A checkpoint that is being written is good, whatever went wrong after it.
        with suppress(RayError):
            await team.finish_saving()
        fault = faults.exceptions[0]
        if isinstance(fault, RayError):
            raise _explain(fault, folder) from fault
        raise fault from None
    finally:
        team.stop()


def _setups(
    inputs: Inputs, plan: Plan, folder: RunFolder, start: int
) -> tuple[LearnerSetup, SamplerSetup, ScorerSetup]:
    config = inputs.config
    learner = LearnerSetup(
        model=inputs.model,
        dtype=plan.dtype,
        rl=config.rl,
        optimizer=config.optimizer,
        steps=config.steps,
        temperature=config.rollout.temperature,
        longest_episode=inputs.longest_episode,
        micro_batch_tokens=plan.micro_batch_tokens,
        tensor_parallel=config.learner.tensor_parallel,
        remat=config.learner.remat,
        checkpoints=str(folder.checkpoints),
        keep=config.checkpoint.keep,
        start=start,
    )
    sampler = SamplerSetup(
        engine=plan.engine,
        model=inputs.model,
        dtype=plan.dtype,
        stop_tokens=inputs.stop_tokens,
        longest_prompt=inputs.longest_prompt,
        max_new_tokens=config.rollout.max_new_tokens,
        concurrent_episodes=plan.concurrent_episodes,
        vllm_memory_fraction=plan.vllm_memory_fraction,
        seed=int(np.random.default_rng([config.seed, 3, folder.attempt]).integers(1 << 30)),
    )
    return learner, sampler, ScorerSetup(inputs.rewards, inputs.tokenizer, config.steps)


def _announce(config: Config, plan: Plan, folder: RunFolder, start: int) -> None:
    rl, layout = config.rl, plan.layout
    log.info(f"Resuming {folder.path} after step {start}" if start else f"Writing to {folder.path}")
    log.info(
        f"{config.steps} steps of {rl.prompts_per_step} prompts × {rl.group_size} answers = "
        f"{rl.prompts_per_step * rl.group_size} episodes"
    )
    log.info(
        f"Starting {config.model.name} in {plan.dtype} on {plan.chip.name}, {layout.placement}: a learner on "
        f"{_count(plan.learner_devices, 'device')}, {_count(layout.samplers, f'{plan.engine} sampler')} on "
        f"{_count(layout.sampler_devices, 'device')}, {_count(plan.scorers, 'scorer')}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _explain(fault: Exception, folder: RunFolder) -> PacelineError:
    cause: object = fault
    while inner := getattr(cause, "cause", None):
        cause = inner
    if isinstance(cause, PacelineError):
        return PacelineError(*cause.args)
    summary = " ".join(str(cause).split())[:600]
    return PacelineError(
        f"An actor failed: {type(cause).__name__}: {summary}\n"
        f"The traceback is in {folder.log_file}. The same command resumes from the last checkpoint."
    )
