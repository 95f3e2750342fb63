"""Runs one side, in that side's own environment: `python -m benchmarks.sides SIDE WORKLOAD FOLDER STEPS`.

It writes `SIDE.json` into the folder. For each step, that holds the seconds in all, the seconds spent sampling and
learning, and the number of new tokens.
"""

import json
import os
import sys
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, Workload, noise

type Step = dict[str, Any]


def run_paceline(workload: Workload, folder: Path, steps: int, side: str) -> list[Step]:
    import paceline
    from paceline.commands.train import keep_quiet, run_training
    from paceline.driver.script_objects import ScriptObjects
    from policy.base.metric_names import Metric

    keep_quiet()
    # Every program leaves a file in the cache, whose time says when it was compiled.
    compiled = folder / f"{side}-compiled"
    os.environ.update(JAX_COMPILATION_CACHE_DIR=str(compiled), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    settings = {
        "model.name": folder / "model",
        "data.train": folder / "rows.jsonl",
        "data.raw_prompts": bool(workload.shape),
        "rewards.functions": f"{workloads.__file__}:noise",
        "output_dir": folder,
        "run_name": side,
        "steps": steps,
        "rl.prompts_per_step": workload.prompts,
        "rl.group_size": workload.group_size,
        "rollout.max_new_tokens": workload.new_tokens,
        "cluster.accelerator": "gpu" if workload.on_gpu else "cpu",
        "cluster.placement": "split" if side == "split" else "fused",
    }
    config = paceline.load_config(*(f"{key}={value}" for key, value in settings.items()))
    actor_classes = {"fused": _cutting_actor(workload)} if workload.long_tailed else {}
    rows = run_training(config, ScriptObjects(), actor_classes).metrics
    ends = [0, *((folder / side / "episodes" / f"{row['step']}.msgpack").stat().st_mtime for row in rows)]
    compiled_at = [file.stat().st_mtime for file in compiled.iterdir()]
    return [
        {
            "step": row[Metric.STEP_TIME],
            "sample": row[Metric.SAMPLE_TIME],
            "learn": row[Metric.LEARN_TIME],
            "optimizer": row[Metric.OPTIMIZER_TIME],
            "tokens": row[Metric.GENERATED_TOKENS],
            "flops": row[Metric.SAMPLE_FLOPS] + row[Metric.LEARN_FLOPS],
            "device_bytes": row.get(Metric.LEARNER_MEMORY),
            "compiled": len([at for at in compiled_at if began < at <= ended]),
        }
        for row, (began, ended) in zip(rows, pairwise(ends), strict=True)
    ]


def _cutting_actor(workload: Workload) -> type:
    """Returns an actor that cuts each answer at the workload's length, since random weights cannot choose an end."""
    from actors.roles import fused

    lengths = workload.lengths

    class Cutting(fused.FusedActor):
        async def start(self, *arguments: Any, **options: Any) -> None:
            await super().start(*arguments, **options)
            engine: Any = self._sampler._engine
            add = engine.add

            def add_cut(request: Any) -> None:
                *_, ticket, index = request.seed
                length = lengths[(ticket * workload.group_size + index) % len(lengths)]
                add(replace(request, sampling=replace(request.sampling, max_new_tokens=length)))

            engine.add = add_cut

    return Cutting


def run_trl(workload: Workload, folder: Path, steps: int, compiled: bool) -> list[Step]:
    import torch
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    # TRL insists on a token that ends an answer. min_new_tokens keeps it from being drawn.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "model", padding_side="left")
    tokenizer.eos_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    rows: list[Step] = []
    began = time.perf_counter()

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        rows.append({"sample": time.perf_counter() - began, "tokens": sum(map(len, completion_ids))})
        return noise(completions)

    class Timer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            nonlocal began
            if workload.on_gpu:
                torch.cuda.synchronize()
                rows[-1]["device_bytes"] = torch.cuda.max_memory_allocated()
            seconds = time.perf_counter() - began
            began = time.perf_counter()
            rows[-1] |= {"step": seconds, "learn": seconds - rows[-1]["sample"]}

    episodes = workload.prompts * workload.group_size
    at_once = min(episodes, 64 if compiled else 32)
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=episodes // at_once,
        num_generations=workload.group_size,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        cache_implementation="static" if compiled else None,
        beta=0.0,
        gradient_checkpointing=False,
        use_cpu=not workload.on_gpu,
        bf16=workload.on_gpu,
        model_init_kwargs={"dtype": torch.bfloat16 if workload.on_gpu else torch.float32},
        report_to="none",
        save_strategy="no",
    )
    data = Dataset.from_list([json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()])
    trainer = GRPOTrainer(str(folder / "model"), reward, config, data, processing_class=tokenizer, callbacks=[Timer()])
    # Compiling is TRL's fastest way to generate on a GPU, but GRPOConfig has no option for it.
    trainer.generation_config.disable_compile = not compiled
    trainer.train()
    return rows


def run_tunix(workload: Workload, folder: Path, steps: int) -> list[Step]:
    import jax
    import numpy as np
    import optax
    from flax import nnx
    from transformers import PreTrainedTokenizerFast
    from tunix.models.qwen2 import model as qwen2
    from tunix.models.qwen2.params import create_model_from_safe_tensors
    from tunix.rl import rl_cluster as rl
    from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
    from tunix.rl.rollout.base_rollout import RolloutConfig

    shape = workload.shape
    length = workload.prompt_tokens
    prompts = workload.prompts
    assert shape and length
    # Both are new tokens, beyond the model's vocabulary.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "model", eos_token="<end>", pad_token="<pad>")
    mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))
    sizes = qwen2.ModelConfig(
        num_layers=shape["num_hidden_layers"],
        vocab_size=shape["vocab_size"],
        embed_dim=shape["hidden_size"],
        hidden_dim=shape["intermediate_size"],
        num_heads=shape["num_attention_heads"],
        head_dim=shape["hidden_size"] // shape["num_attention_heads"],
        num_kv_heads=shape["num_key_value_heads"],
        rope_theta=10_000,
        norm_eps=1e-6,
        use_tied_embedding=True,
        dtype=jax.numpy.bfloat16,
        param_dtype=jax.numpy.bfloat16,
    )
    training = rl.RLTrainingConfig(
        actor_optimizer=optax.adamw(1e-6),
        max_steps=steps,
        eval_every_n_steps=steps + 1,
        mini_batch_size=prompts,
        rollout_micro_batch_size=prompts,
        train_micro_batch_size=4,
        compute_logps_micro_batch_size=4,
    )
    sampling = RolloutConfig(
        max_prompt_length=length,
        max_tokens_to_generate=workload.new_tokens,
        kv_cache_size=length + workload.new_tokens,
        temperature=1.0,
        top_k=None,
    )
    roles = dict.fromkeys((rl.Role.ACTOR, rl.Role.REFERENCE, rl.Role.ROLLOUT), mesh)
    config = rl.ClusterConfig(
        role_to_mesh=roles, rollout_engine="vanilla", training_config=training, rollout_config=sampling
    )
    rows: list[Step] = []

    class TimedCluster(rl.RLCluster):
        """Times each step, from one call of the sampler to the next."""

        def generate(self, *arguments: Any, **options: Any) -> Any:
            self._end_step()
            self._began = time.perf_counter()
            answers = super().generate(*arguments, **options)
            rows.append({"sample": time.perf_counter() - self._began, "tokens": sum(map(len, answers.tokens))})
            return answers

        def close(self) -> None:
            self._end_step()
            super().close()

        def _end_step(self) -> None:
            jax.block_until_ready(nnx.state(self.actor_trainer.model))
            if rows:
                seconds = time.perf_counter() - self._began
                memory = jax.devices()[0].memory_stats() or {}
                rows[-1] |= {"step": seconds, "learn": seconds - rows[-1]["sample"]}
                rows[-1]["device_bytes"] = memory.get("peak_bytes_in_use")

    texts = [json.loads(line)["prompt"] for line in (folder / "rows.jsonl").read_text().splitlines()]
    with mesh:
        model = create_model_from_safe_tensors(str(folder / "model"), sizes, mesh)
        cluster = TimedCluster(actor=model, reference=None, tokenizer=tokenizer, cluster_config=config)
        algorithm = GRPOConfig(num_generations=workload.group_size, num_iterations=1, beta=0.0)
        batches = [{"prompts": np.array(texts[step * prompts :][:prompts])} for step in range(steps)]
        GRPOLearner(cluster, algo_config=algorithm, reward_fns=noise).train(batches)
    return rows


if __name__ == "__main__":
    side, name, folder, steps = sys.argv[1:]
    work = WORKLOADS[name].for_side(side), Path(folder), int(steps)
    if side.startswith("trl"):
        result = run_trl(*work, compiled=side == "trl-compiled")
    elif side == "tunix":
        result = run_tunix(*work)
    else:
        result = run_paceline(*work, side=side)
    Path(folder, f"{side}.json").write_text(json.dumps(result))
