"""Whole runs of a tiny model on real Ray."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgpack
import psutil
from safetensors.numpy import load_file

import paceline
from paceline.commands.train import run_training
from paceline.driver.script_objects import ScriptObjects

ROOT = Path(__file__).parents[1]
HOOKS = ROOT / "tests" / "hooks"
PYTHON_PATH = f"{HOOKS}{os.pathsep}{ROOT}"
"""Every process of a test's run gets the hooks, and can import the fakes."""
BIN = Path(sys.executable).parent

REWARDS = '''
import os, signal, time
from pathlib import Path

def digits(completions, completion_ids, **columns):
    """The toy task: write digits."""
    return [sum(map(str.isdigit, text)) / len(ids) for text, ids in zip(completions, completion_ids)]

def starts_with_digit(completions):
    return [float(text[:1].isdigit()) for text in completions]

def digits_until_broken(completions, completion_ids, trainer_state):
    if trainer_state.global_step == 4 and Path(__file__).with_name("broken").exists():
        raise ConnectionError("the judge at http://localhost/?key=" + os.environ["JUDGE_API_KEY"] + " is down")
    return digits(completions, completion_ids)

def gated(completions, completion_ids, trainer_state):
    """Holds the run after as many steps as the file `allowed` says."""
    file = Path(__file__).with_name("allowed")
    while file.exists() and trainer_state.global_step >= int(file.read_text() or 0):
        time.sleep(0.02)
    return digits(completions, completion_ids)
'''


def toy_task(folder, model):
    """The arguments of a small run, whose files are written to `folder`."""
    folder.mkdir(exist_ok=True)
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"question": f"row {'x' * n}"}) + "\n" for n in range(6)))
    return [
        f"model.name={model}",
        f"data.train={folder / 'rows.jsonl'}",
        f"data.eval={folder / 'rows.jsonl'}",
        f"rewards.functions={folder / 'rewards.py'}:digits",
        f"output_dir={folder}",
        "cluster.accelerator=cpu",
        "rl.prompts_per_step=2",
        "rollout.max_new_tokens=8",
        "optimizer.learning_rate=0.01",
    ]


def gate(folder, steps):
    """Lets a toy task go as far as `steps`. Returns the arguments that make it heed that."""
    (folder / "allowed").write_text(str(steps))
    return f"rewards.functions={folder / 'rewards.py'}:gated", "rewards.timeout_s=600"


def episodes(run, name):
    return msgpack.unpackb((Path(run) / f"{name}.msgpack").read_bytes())


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return load_file(Path(run, "model", "model.safetensors"))


def assert_each_step_has_its_own_tickets(run, steps, max_lag, prompts=2, group_size=8):
    assert [row["step"] for row in metrics(run) if row["step"]] == list(range(1, steps + 1))
    for step in range(1, steps + 1):
        recorded = episodes(run, f"episodes/{step}")
        tickets = range((step - 1) * prompts, step * prompts)
        assert [e["ticket"] for e in recorded] == [ticket for ticket in tickets for _ in range(group_size)]
        assert all(0 <= step - 1 - e["version"] <= max_lag and e["reward"] is not None for e in recorded)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Head:
    address: str
    dashboard: str
    environment: dict

    def train(self, *arguments, patches="", actor_classes=None, **environment):
        import ray

        variables = {"TEST_PATCHES": patches, **environment}
        ray.init(self.address, runtime_env={"env_vars": variables}, logging_level="ERROR")
        try:
            if actor_classes:
                return run_training(paceline.load_config(*arguments), ScriptObjects(), actor_classes)
            return paceline.train(paceline.load_config(*arguments))
        finally:
            ray.shutdown()


@contextmanager
def head_node(scratch):
    """`ray start --head`, as a user would run it."""
    home = scratch / "home"
    home.mkdir()
    # With this file present, Ray's API server does not ask the clouds' metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(home),
        # A job joins the newest cluster that is noted there, which must not be another test run's.
        "RAY_TMPDIR": str(scratch),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": PYTHON_PATH,
        "TEST_OUTSIDE_HOSTS": str(scratch / "outside-hosts"),
        # A worker that starts ahead of need lacks the run's environment, so no actor could use it.
        "RAY_enable_worker_prestart": "0",
    }
    port, dashboard = free_port(), free_port()
    command = [BIN / "ray", "start", "--head", "--block", f"--port={port}", f"--dashboard-port={dashboard}"]
    command += [f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}"]
    command += [
        "--num-cpus=1",
        "--num-gpus=0",
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--include-dashboard=true",
    ]
    with (scratch / "head.log").open("w") as log:
        process = psutil.Popen(command, env=environment, cwd=home, stdout=log, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 180
        while "Ray runtime started" not in (output := (scratch / "head.log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, output
            time.sleep(0.2)
        yield Head(f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}", environment)
    finally:
        # By process: `ray stop` would end every Ray on the machine.
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
