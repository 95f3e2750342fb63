import atexit
import gc
import os
import secrets
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.offline import OFFLINE

# Short, since Ray's sockets lie in it.
SCRATCH = Path(tempfile.mkdtemp(prefix="paceline-", dir="/tmp"))
COMPILED = os.environ.get("TEST_COMPILED") or str(SCRATCH / "jax")
"""JAX's compilation cache. `.ci/run` gives all its suites the same one."""
USERS_ENVIRONMENT = dict(os.environ)
SUITES = "browser", "cluster", "downloads", "families", "faults", "runs", "vllm"
QUICK_RUN = "test_fused_learns"
"""This one whole run stays in `make test`, so that the main suite too shows that a model learns."""

# Before JAX, Ray or the hub's client is imported. Nothing may leave the machine.
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("PACELINE_OUTPUT_DIR", None)
os.environ.pop("KUBERNETES_SERVICE_HOST", None)
os.environ.update(
    OFFLINE,
    HF_DATASETS_CACHE=str(SCRATCH / "datasets"),
    JAX_COMPILATION_CACHE_DIR=COMPILED,
    VLLM_XLA_CACHE_PATH=COMPILED,
    # Even the smallest program loads ten times as fast as it compiles.
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    # JAX warns, and compiles again, if another process is still writing the entry or was killed while it did.
    PYTHONWARNINGS="ignore:Error reading persistent compilation cache entry",
    # Tiny models spend their time compiling, which these make cheaper. Tests of exact bits switch them back.
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    XLA_FLAGS=(
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true --xla_cpu_parallel_codegen_split_count=1"
    ),
    # The threads of NumPy and PyTorch spin while they wait for each other, and on busy cores they mostly wait.
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    TF_CPP_MIN_LOG_LEVEL="3",
    TPU_LOG_DIR=str(SCRATCH / "libtpu"),
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    RAY_AUTH_TOKEN=secrets.token_hex(16),
    RAY_worker_niceness="0",
    TRL_EXPERIMENTAL_SILENCE="1",
)


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=8, help="How many the chaos test causes.")
    parser.addoption("--chaos-seed", type=int, default=0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Puts every test that trains on the shared Ray head into the suite `runs`, unless it is in another."""
    for item in items:
        has_suite = any(map(item.get_closest_marker, SUITES))
        if "ray_head" in item.fixturenames and not has_suite and item.name != QUICK_RUN:
            item.add_marker("runs")


def pytest_configure():
    gc.set_threshold(50_000)
    import jax
    from hypothesis import settings

    jax.config.update("jax_num_cpu_devices", 4)
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


def pytest_collection_finish():
    # The libraries that have been imported stay for good, so the garbage collector need not go through them again.
    gc.freeze()


def pytest_sessionfinish(exitstatus):
    def leave():
        sys.stdout.flush()
        os._exit(exitstatus)

    # Once vLLM has run, a native thread now and then crashes in the teardown. Ray kills a sampler, so no run has one.
    if "vllm" in sys.modules:
        atexit.register(leave)


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny():
    """Makes a tiny random model's folder, once for each set of options."""
    from tests.tiny import write_model

    @cache
    def make(family="llama", tied=False, **config):
        return write_model(Path(tempfile.mkdtemp(dir=SCRATCH)), family, tied, **config)

    return make


@pytest.fixture(scope="session")
def tool_caller():
    """The folder of a tiny model that calls `tests.agents.lookup`."""
    from tests.agents import tool_calling_model

    return tool_calling_model(Path(tempfile.mkdtemp(dir=SCRATCH)))


@pytest.fixture(scope="session")
def storage():
    """The variables that lead Google's clients to a local emulator."""
    from tests.storage import emulator

    with emulator() as variables:
        yield variables


@pytest.fixture
def bucket(storage, tmp_path, monkeypatch):
    from tests.storage import new_bucket

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return new_bucket()


@pytest.fixture(scope="session")
def ray_head():
    from tests.runs import head_node

    with head_node(SCRATCH) as head:
        yield head


@pytest.fixture(scope="session")
def toy_inputs(tiny, tmp_path_factory):
    """The toy task's arguments, and what the driver makes of them."""
    from paceline import load_config
    from paceline.driver.inputs import load_inputs
    from tests.runs import toy_task

    task = toy_task(tmp_path_factory.mktemp("toy"), tiny())
    return task, load_inputs(load_config(*task))


@pytest.fixture
def simulation(toy_inputs, tmp_path):
    from tests.fakes.simulation import Simulation

    return Simulation(*toy_inputs, tmp_path)


@pytest.fixture
def users_environment():
    """As it was before the tests switched the network off."""
    return USERS_ENVIRONMENT
