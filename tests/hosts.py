"""A Ray cluster of simulated TPU hosts: real nodes with a TPU resource and GKE's variables, whose chips are CPUs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from cluster.chips import CHIPS, slice_of
from paceline import PacelineError
from paceline.control.channel import ask
from tests.fakes import driver as driver_with_fakes
from tests.runs import BIN, HOOKS, PYTHON_PATH, free_port


def tpu_variables(accelerator, topology, name, worker=0):
    whole = slice_of(CHIPS[accelerator], topology)
    kind = f"{accelerator}-{whole.chips * whole.chip.cores}"
    variables = {"TPU_ACCELERATOR_TYPE": kind, "TPU_TOPOLOGY": topology, "TPU_NAME": name, "TPU_WORKER_ID": str(worker)}
    return variables | {"TEST_HOST": f"{name}-{worker}"}


class Machines:
    """Starts processes as the hosts of one cluster would, and ends them all, by their ids."""

    def __init__(self, **variables):
        # Short, since Ray's sockets lie in it.
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self.records, self.port, self.dashboard = self.folder / "records", free_port(), free_port()
        self.records.mkdir()
        # With this file present, Ray's API server does not ask the clouds' metadata addresses.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.address = f"127.0.0.1:{self.port}"
        self.environment = os.environ | variables
        self.environment |= {
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "PATH": os.pathsep.join([str(HOOKS / "bin"), str(BIN), os.environ["PATH"]]),
            "PYTHONPATH": PYTHON_PATH,
            "TEST_OUTSIDE_HOSTS": str(self.folder / "outside-hosts"),
            "TEST_TPU_RECORDS": str(self.records),
            "TEST_DASHBOARD_PORT": str(self.dashboard),
            # Six nodes on two cores answer slowly.
            "RAY_agent_register_timeout_ms": "300000",
            "RAY_enable_worker_prestart": "0",
            # A killed node is noticed in two seconds, not fifteen.
            "RAY_health_check_period_ms": "400",
        }
        self._count = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # `ray start` leaves processes behind that are no longer our descendants.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("RAY_TMPDIR") == str(self.folder):
                    kill_with_descendants(process)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, command, cwd=None, **variables):
        self._count += 1
        log = self.folder / f"{self._count}.log"
        with log.open("w") as file:
            process = psutil.Popen(
                command, cwd=cwd or self.folder, env=self.environment | variables, stdout=file, stderr=file
            )
        process.log = log
        return process

    def ray_start(self, *flags, labels=None, cwd=None, **variables):
        """A node runs its part of the dashboard, which `ray job` needs, only if a flag begins with `--dashboard`."""
        if not any(flag.startswith("--dashboard") for flag in flags):
            variables["TEST_WITHOUT_DASHBOARD"] = "1"
        listed = [f"--labels={','.join(f'{key}={value}' for key, value in labels.items())}"] if labels else []
        command = ["ray", "start", "--block", "--object-store-memory=100000000", *listed, *flags]
        node = self.start(command, cwd, **variables)
        wait_for(node, "Ray runtime started")
        return node

    def head(self, *flags, **options):
        return self.ray_start("--head", f"--port={self.port}", "--num-cpus=0", *flags, **options)

    def tpu_host(self, *flags, tpus=4, **options):
        resources = f"--resources={json.dumps({'TPU': tpus})}"
        return self.ray_start(f"--address={self.address}", resources, "--num-cpus=1", *flags, **options)

    def train(self, *arguments, before="", actor_classes=None, **variables):
        """A driver in a process of its own, as on a head."""
        main = driver_with_fakes.program(driver_with_fakes.train, actor_classes) if actor_classes else "paceline.main()"
        program = f"import paceline\n{before}\n{main}"
        return self.start([sys.executable, "-c", program, *arguments], RAY_ADDRESS=self.address, **variables)

    def take_records(self):
        files = list(self.records.iterdir())
        records = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return records


def wait_for(process, text, seconds=300):
    deadline = time.monotonic() + seconds
    while True:
        ended = process.poll() is not None
        if text in (output := process.log.read_text()):
            return
        assert not ended and time.monotonic() < deadline, output
        time.sleep(0.2)


def status_when(driver, run, condition, seconds=300):
    """Asks the live run until its answer meets the condition."""
    deadline, status = time.monotonic() + seconds, None
    while True:
        with suppress(PacelineError):
            if condition(status := ask(str(run), {})):
                return status
        assert driver.poll() is None and time.monotonic() < deadline, f"{status}\n{driver.log.read_text()}"
        time.sleep(0.1)


def ready(status, role):
    return [actor for actor in status["actors"] if actor["name"].startswith(role) and actor["state"] == "ready"]


def kill_with_descendants(process):
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                member.kill()


def finish(process, status=0):
    with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
        process.wait(400)
    output = process.log.read_text()
    assert process.poll() == status, output
    return output
