"""Trains SmolLM2-135M in bfloat16 on two Ray nodes with a slow link, and compares syncs of changes with whole ones.

It runs in a network namespace of its own, whose loopback device `tc` holds to 100 MB/s. So it needs Linux, with
`unshare`, `ip` and `tc`.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer
from ray.cluster_utils import Cluster

import paceline
from actors.roles.sampler import SamplerActor
from actors.roles.sync import Loaded, SnapshotPart
from actors.runtime import Runtime
from benchmarks import workloads
from benchmarks.release import ROOT
from cluster.hosts.connect import PRIVATE_ENVIRONMENT
from paceline.commands.train import run_training
from paceline.driver.script_objects import ScriptObjects
from policy.base.errors import PacelineError
from policy.base.metric_names import Metric
from policy.files.source import find_model

FIRST_STEP, LAST_STEP = 10, 30
WHOLE_STEPS = range(LAST_STEP + 2, LAST_STEP + 5)
"""In these steps the sampler takes its weights whole. The step before them compares the two kinds of sync."""
SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 100mbps burst 1mb limit 64mb"
"""In `tc`, mbps are megabytes a second."""
STORE_BYTES = 2 << 30


class ComparingSampler(SamplerActor):
    """Takes changes up to `LAST_STEP`. It then loads that version whole, compares, and goes on with whole ones."""

    _last_parts: list[SnapshotPart]

    async def load(self, parts: list[SnapshotPart]) -> Loaded:
        whole = [part._replace(changes=None) for part in parts]
        if self._sampler.version < LAST_STEP:
            if self._sampler.version == LAST_STEP - 1:
                self._last_parts = whole
            return await super().load(parts)
        if self._sampler.version == LAST_STEP:
            from_changes = self._digest()
            await super().load(self._last_parts)
            del self._last_parts
            if self._digest() != from_changes:
                raise PacelineError(f"After {LAST_STEP} syncs of changes, the weights are not those of a whole sync.")
        return await super().load(whole)

    def _digest(self) -> bytes:
        engine: Any = self._sampler._engine
        digest = hashlib.sha256()
        for tensor in engine._weights.values():
            digest.update(np.asarray(tensor).tobytes())
        return digest.digest()


def train_on_two_nodes(folder: Path) -> list[dict[str, Any]]:
    workloads.prepare(workloads.WORKLOADS["cpu"], folder, steps=WHOLE_STEPS.stop)
    config = paceline.load_config(
        f"model.name={folder / 'model'}",
        "model.dtype=bfloat16",
        f"data.train={folder / 'rows.jsonl'}",
        f"rewards.functions={workloads.__file__}:noise",
        f"output_dir={folder}",
        f"steps={WHOLE_STEPS[-1]}",
        "optimizer.learning_rate=1e-6",
        "optimizer.schedule=constant",
        "rl.prompts_per_step=2",
        "rl.group_size=4",
        "rollout.max_new_tokens=8",
        "cluster.accelerator=cpu",
        "cluster.placement=split",
        "cluster.check_memory=false",
    )
    launch = Runtime.launch

    def launch_apart(runtime: Runtime, actor_class: type, options: dict[str, Any]) -> Any:
        node = "samplers" if issubclass(actor_class, SamplerActor) else "learner"
        return launch(runtime, actor_class, options | {"resources": {node: 0.01}})

    cluster = Cluster()
    try:
        for node in ("learner", "samplers"):
            cluster.add_node(resources={node: 1}, object_store_memory=STORE_BYTES, include_dashboard=False)
        os.environ["RAY_ADDRESS"] = cluster.address
        with mock.patch.object(Runtime, "launch", launch_apart):
            return run_training(config, ScriptObjects(), {"sampler": ComparingSampler}).metrics
    finally:
        cluster.shutdown()


def report(rows: list[dict[str, Any]]) -> None:
    changed = [row for row in rows if FIRST_STEP <= row["step"] <= LAST_STEP]
    whole = [row for row in rows if row["step"] in WHOLE_STEPS]
    whole_bytes = whole[0][Metric.SYNC_BYTES]
    shares = [row[Metric.SYNC_BYTES] / whole_bytes for row in changed]
    changed_s, whole_s = (median(row[Metric.SYNC_TIME] for row in part) for part in (changed, whole))
    print(f"\nA whole sync sends {whole_bytes / 1e6:.0f} MB, and takes {whole_s:.2f} s.")
    print(f"Steps {FIRST_STEP} to {LAST_STEP} send {min(shares):.2%} to {max(shares):.2%} of that.")
    print(f"Their median sync takes {changed_s:.2f} s, which is {changed_s / whole_s:.2f} of a whole one's time.")
    print(f"After step {LAST_STEP}, the sampler's weights equal a whole sync's bit for bit.")


def main(inside: Annotated[bool, typer.Option(hidden=True)] = False) -> None:
    if inside:
        with tempfile.TemporaryDirectory() as folder:
            report(train_on_two_nodes(Path(folder)))
        return
    # Nothing can be downloaded from inside the namespace.
    find_model(workloads.SMOL).folder(weights=True)
    variables = os.environ | PRIVATE_ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
    script = f'{SLOW_LINK} && exec "$0" -m benchmarks.slow_link --inside'
    command = ["unshare", "--net", "--map-root-user", "sh", "-c", script, sys.executable]
    raise typer.Exit(subprocess.run(command, env=variables).returncode)


if __name__ == "__main__":
    typer.run(main)
