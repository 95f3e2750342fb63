"""How busy slow tools leave the engines, and how much of a conversation's history an engine computes again."""

import json
import os
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import typer

import paceline
from benchmarks import workloads
from cluster.hosts.connect import connect
from paceline.commands.train import run_training
from paceline.driver.script_objects import ScriptObjects

SAMPLERS, SLOTS, TURNS = 2, 16, 8
PROMPTS, GROUP = 16, 8
STEPS, LEARN_S = 5, 5


def slots(folder: Path, max_lag: int) -> None:
    """Prints the share of slot-seconds in use, from the end of step 1 until no later step is left to sample ahead."""
    from paceline.driver.recorder import Recorder
    from tests.fakes import slow_tools
    from tests.fakes.sleeping import fixed_latency
    from tests.templates import template_tokenizer
    from tests.tiny import write_model

    model = write_model(folder / "model", "qwen2", tied=True, vocab_size=320)
    template_tokenizer("qwen2_5").save_pretrained(model)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Task {n}."}) + "\n" for n in range(PROMPTS)))
    config = paceline.load_config(
        f"model.name={model}",
        f"data.train={folder / 'rows.jsonl'}",
        f"rewards.functions={workloads.__file__}:noise",
        "env.tools=tests.fakes.slow_tools:ask",
        f"env.max_turns={TURNS}",
        f"output_dir={folder}",
        f"steps={STEPS}",
        f"rl.prompts_per_step={PROMPTS}",
        f"rl.group_size={GROUP}",
        f"rl.max_lag={max_lag}",
        "rollout.max_new_tokens=2048",
        f"rollout.concurrent_episodes={SLOTS}",
        f"cluster.samplers={SAMPLERS}",
        "cluster.accelerator=cpu",
        "cluster.placement=split",
    )
    record, ended_at = Recorder.step, {}

    async def record_and_note(recorder: Recorder, step: int, *rest: Any) -> None:
        ended_at[step] = time.time()
        await record(recorder, step, *rest)

    classes = fixed_latency(0, LEARN_S, sampler=slow_tools.CallingSampler)
    with connect(), mock.patch.object(Recorder, "step", record_and_note), redirect_stdout(StringIO()):
        run_training(config, ScriptObjects(), classes)
    began, ended = ended_at[1], ended_at[STEPS - 1]
    engine_steps = [json.loads(line) for file in folder.glob("slots-*") for line in file.read_text().splitlines()]
    in_use = sum((stop - start) * used for start, stop, used in engine_steps if began <= start < ended)
    print(
        f"At rl.max_lag={max_lag}, {in_use / (SAMPLERS * SLOTS * (ended - began)):.1%} of the slots were in use, and a "
        f"step took {(ended - began) / (STEPS - 2):.1f} s."
    )


def history(folder: Path, engine_name: str) -> None:
    """Prints how many tokens a real engine prefills, with twice as many conversations open as it has slots."""
    import tests

    # One of vLLM's dependencies installs a package called tests, which would hide the folder in this checkout.
    tests.__path__ = [str(Path(__file__).parents[1] / "tests")]
    from tests.offline import OFFLINE

    os.environ.update(OFFLINE)
    from tests.hooks import patches

    if engine_name == "vllm":
        patches.VLLM_BYTES = 64 << 20
        patches.vllm_on_cpu()
    import jax

    from rollout.engines.registry import make_engine
    from rollout.sampler import Sampler
    from tests.rollout.engines.turns import converse
    from tests.tiny import reference_model, sampler_setup, snapshot_of, write_model

    model = write_model(folder / "model", "llama", tied=True)
    shape = {"longest_prompt": 128, "max_new_tokens": 896, "concurrent_episodes": 8, "group_size": 4}
    setup = sampler_setup(model, engine_name, stop_tokens=(2, 40, 70, 100), has_turns=True, **shape)
    engine = make_engine(setup, jax.devices()[:1])
    sampler = Sampler(engine, setup.concurrent_episodes)
    sampler.load(snapshot_of(reference_model(model)))
    prompts = [(number, *range(5, 104)) for number in range(4)]
    groups = converse(sampler, prompts, group_size=4, turns=TURNS, budget=896, reply_tokens=40, wait=16)
    finished = sum(len(group.prompt.tokens) + len(episode.tokens) for group in groups for episode in group.episodes)
    print(f"{engine_name} prefilled {engine.prefilled_tokens / finished:.2f} times the finished episodes' tokens.")


def main(
    engine: Annotated[str | None, typer.Option(help="Measure this engine's prefill, and not the slots.")] = None,
    max_lag: Annotated[int, typer.Option(help="rl.max_lag, for the slots.")] = 1,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(PYTHONPATH=str(Path(__file__).parents[1]), TEST_NOTES=scratch)
        if engine:
            history(Path(scratch), engine)
        else:
            slots(Path(scratch), max_lag)


if __name__ == "__main__":
    typer.run(main)
