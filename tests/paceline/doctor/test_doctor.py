"""`paceline doctor` as a user runs it, on a Ray cluster of simulated hosts."""

import json
import subprocess
import sys

import pytest

from paceline.doctor.findings import CHECKS, FOR_SOME_MODELS
from tests.fakes import driver
from tests.families import MODELS
from tests.hosts import Machines, tpu_variables
from tests.paceline.doctor.faults import Broken

SHORT = "data.max_prompt_tokens=64", "rollout.max_new_tokens=64"
FUSED = "cluster.accelerator=cpu", "cluster.placement=fused"
V7X = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1", "rollout.engine=jax"


@pytest.fixture(scope="module")
def machines():
    with Machines() as machines:
        machines.head()
        machines.tpu_host(**tpu_variables("tpu7x", "2x2x1", "whole"), TEST_REFUSED_BOUNDS="1,2,1")
        for worker in range(2):
            machines.tpu_host(**tpu_variables("v5p", "2x2x2", "gang", worker))
        machines.tpu_host(**tpu_variables("v5p", "2x2x1", "samplers"))
        yield machines
        assert not (machines.folder / "outside-hosts").exists()


def model_without_weights(folder, tiny_model, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(json.loads((tiny_model / "config.json").read_text()) | changes))
    return f"model.name={folder}"


def run_doctor(environment, folder, *arguments, before="", faults=""):
    settings = f"output_dir={folder}/runs", *SHORT, *arguments
    if faults:
        main = driver.program(driver.doctor, {"fused": type("Broken", (Broken,), {"faults": faults.split()})})
    else:
        main, settings = "from paceline.cli import app\napp()", ("doctor", *settings, "--json")
    command = [sys.executable, "-c", f"{before}\n{main}", *settings]
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.stdout, result.stderr
    record = json.loads(result.stdout)
    always_listed = [check["name"] for check in record["checks"] if check["name"] not in FOR_SOME_MODELS]
    assert always_listed == [name for name in CHECKS if name not in FOR_SOME_MODELS]
    assert result.returncode == (0 if record["ok"] else 1)
    assert not list(folder.glob("runs/.doctor*"))
    record["printed"] = result.stderr
    return record


@pytest.fixture
def doctor(machines, tiny, tmp_path):
    def run(*arguments, faults="", config=(), before="", **variables):
        model = model_without_weights(tmp_path / "model", tiny(), **dict(config))
        environment = machines.environment | {"RAY_ADDRESS": machines.address} | variables
        return run_doctor(environment, tmp_path, model, *arguments, before=before, faults=faults)

    return run


def failures(record):
    failed = {check["name"]: check for check in record["checks"] if check["ok"] is False}
    assert not record["ok"] and all(check["advice"] in record["printed"] for check in failed.values())
    return {name: check["figure"] for name, check in failed.items()}


def assert_passed(record, checks=18):
    assert record["ok"] and f"All {checks} checks passed" in record["printed"], record["printed"]
    assert all(check["figure"] for check in record["checks"]) and min(record["rates"].values()) > 0


@pytest.mark.cluster
def test_it_passes_on_a_divided_host_in_bfloat16_with_lora_and_a_teacher(doctor, machines, tiny):
    machines.take_records()
    settings = *V7X, "model.lora_rank=4", f"teacher.name={tiny('qwen3')}", "rl.group_size=1"
    assert_passed(record := doctor(*settings, config={"num_hidden_layers": 6}), checks=19)
    assert sorted(one["chips"] for one in machines.take_records()) == [[0, 1], [2], [3]]
    assert (record["layers_tried"], record["layers"]) == (2, 6) and "4 + 2 + 2 devices" in record["printed"]


@pytest.mark.cluster
def test_it_passes_with_a_gang_and_a_host_for_samplers(doctor):
    shape = "cluster.accelerator=v5p", "cluster.topology=2x2x2", "cluster.sampler_topology=2x2x1"
    layout = "rollout.engine=jax", "rollout.tensor_parallel=4", "learner.tensor_parallel=2", "rl.kl_weight=0.1"
    assert_passed(record := doctor(*shape, *layout))
    assert "over the learner's 8 devices" in record["printed"]


@pytest.mark.cluster
def test_it_passes_with_experts_and_with_attention_that_comes_only_in_the_fourth_layer(doctor):
    config = MODELS["qwen3.5-moe"] | {"num_hidden_layers": 8, "layer_types": None, "architectures": None}
    assert_passed(record := doctor(*FUSED, config=config), checks=19)
    assert (record["layers_tried"], record["layers"]) == (2, 8)
    assert "xla is 0.0e+00 from" not in record["printed"]


@pytest.mark.vllm
def test_it_passes_on_vllm(ray_head, tiny, tmp_path):
    before = "import ray; ray.init(runtime_env={'env_vars': {'TEST_PATCHES': 'vllm_on_cpu'}}, logging_level='ERROR')"
    model = model_without_weights(tmp_path / "model", tiny())
    environment = ray_head.environment | {"RAY_ADDRESS": ray_head.address}
    assert_passed(
        run_doctor(environment, tmp_path, model, "cluster.accelerator=cpu", "rollout.engine=vllm", before=before)
    )


@pytest.mark.cluster
def test_faults_that_leave_the_rest_working_each_fail_their_own_check(doctor, tmp_path):
    (old := tmp_path / "packages" / "flax-0.1.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Name: flax\nVersion: 0.1\n")
    faults = "a_link_corrupts_a_sum a_swap_loses_the_answer_so_far the_disk_alters_a_checkpoint"
    before = f"import sys; sys.path.insert(0, {str(old.parent)!r})"
    record = doctor(*FUSED, "wandb_project=p", faults=faults, before=before, HF_TOKEN="hf_not_to_be_shown")
    failed = failures(record)
    assert failed.keys() == {"versions", "tokens", "host versions", "collectives", "engine after a swap", "checkpoint"}
    assert "flax is 0.1, and paceline needs ==" in failed["versions"] and "WANDB_API_KEY" in failed["tokens"]
    assert "came back changed" in failed["checkpoint"] and "not_to_be_shown" not in json.dumps(record)


@pytest.mark.cluster
def test_a_folder_a_preemption_and_a_full_batch_that_fail(doctor, tmp_path):
    (tmp_path / "runs").write_text("a file")
    record = doctor(*FUSED, faults="a_preemption_loses_the_answer_so_far a_full_batch_does_not_fit")
    assert failures(record).keys() == {"output folder", "engine after a preemption", "full batches"}
    assert "Not tried, because of a failure above: checkpoint." in record["printed"]


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("faults", "failing"),
    [
        ("attention_is_slightly_wrong_late", {"engine", "engine after a swap", "engine after a preemption"}),
        ("answers_see_each_other the_engine_has_no_room", {"attention kernel", "start"}),
        ("a_tensor_is_altered_on_its_way", {"weight sync"}),
    ],
    ids=["engine", "kernel and start", "sync"],
)
def test_faults_in_the_roles(doctor, faults, failing):
    assert failures(doctor(*FUSED, faults=faults)).keys() == failing


@pytest.mark.cluster
def test_a_small_object_store_and_chips_that_do_not_open(doctor):
    # Two snapshots of so many layers are more than the hosts' 100 MB.
    deep = {"num_hidden_layers": 500, "intermediate_size": 1024}
    failed = failures(doctor(*V7X, "cluster.chip_bounds=1,2,1", config=deep))
    assert failed.keys() == {"object store", "chips"}
    assert "--object-store-memory" in failed["object store"] and "cluster.placement=fused" in failed["chips"]


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("check", "settings", "variables"),
    [
        ("cluster", [], {"RAY_ADDRESS": "127.0.0.1:no-port"}),
        ("plan", ["cluster.accelerator=v6e", "cluster.topology=2x4", "rollout.engine=jax"], {}),
        ("hosts", [*V7X, "cluster.sampler_topology=2x2x1", "cluster.wait_minutes=0.01"], {}),
    ],
    ids=["cluster", "plan", "hosts"],
)
def test_what_is_not_there_fails_before_any_chip_is_opened(doctor, machines, check, settings, variables):
    machines.take_records()
    assert failures(doctor(*settings, **variables)).keys() == {check}
    assert not machines.take_records()
