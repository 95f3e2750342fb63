import json
import subprocess
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

from paceline.cli import app
from paceline.recipe import RECIPES
from policy.families.known import KNOWN
from policy.parameters import elements
from tests.plans import gpus
from tests.runs import BIN, toy_task

TOO_SMALL = "llama3.1-8b-v7x", "cluster.accelerator=v5e", "cluster.topology=2x2"


def run(*arguments):
    return CliRunner().invoke(app, list(arguments))


@pytest.mark.parametrize("recipe", sorted(file.stem for file in RECIPES.glob("*.yaml")))
def test_every_shipped_recipe_fits_and_needs_no_hub(recipe, monkeypatch):
    monkeypatch.setattr("policy.files.location.download", None)
    # This one names no hardware, and is meant for more than a laptop.
    hardware = ["cluster.accelerator=v6e", "cluster.topology=2x2"] if recipe == "gsm8k" else []
    result = run("plan", recipe, *hardware)
    assert (result.exit_code, result.stdout[-9:]) == (0, "It fits.\n"), result.output
    assert "idle" not in result.stdout


def test_the_known_models_have_their_published_sizes():
    assert [elements(arch) for arch in KNOWN.values()] == [
        8_030_261_248,
        70_553_706_496,
        596_049_920,
        1_720_574_976,
        4_022_468_096,
        134_515_008,
        30_532_122_624,
        # These two are the language models alone.
        4_205_751_296,
        3_880_263_168,
        8_190_735_360,
    ]


def test_the_reference_job_as_json_and_as_text():
    plan = json.loads(run("plan", "llama3.1-8b-v7x", "--json").stdout)
    assert (plan["fits"], plan["error"], plan["compiled"]) == (True, None, None)
    assert plan["learner"]["ranks"] == [{"host": 0, "chips": [0, 1]}]
    assert plan["step"] == {
        "prompts": 64,
        "episodes": 512,
        "most_prompt_tokens": 64 * 256,
        "most_generated_tokens": 512 * 768,
    }
    assert plan["memory_bytes"]["learner"]["weights"] == pytest.approx(8.03e9, rel=1e-3)
    assert plan["hosts"][0]["object_store_bytes"] > 2 * 2 * 8.03e9
    text = run("plan", "llama3.1-8b-v7x").stdout
    assert "learner on chips 0-1" in text and "vllm samplers 0-1 on chips 2-3" in text
    assert f"{plan['memory_bytes']['learner']['peak'] / 2**30:.1f}" in text
    assert "2 of the 8 devices stay idle" in run("plan", "llama3.1-8b-v7x", "cluster.samplers=1").stdout


def test_what_does_not_fit_is_refused_with_the_numbers_and_a_change_that_works():
    result = subprocess.run([BIN / "paceline", "plan", *TOO_SMALL], capture_output=True, text=True)
    assert result.returncode == 1
    assert "needs 84.9 GiB on each device (weights 15.0, optimizer 29.9" in result.stderr
    assert "a v5e device has 15.8 GiB" in result.stderr and "It fits" not in result.stdout
    assert run("plan", *TOO_SMALL, *result.stderr.rpartition("works: ")[2].split()).exit_code == 0

    as_json = run("plan", *TOO_SMALL, "--json")
    plan = json.loads(as_json.stdout)
    assert (as_json.exit_code, plan["fits"]) == (1, False)
    assert plan["memory_bytes"]["learner"]["peak"] > plan["device_bytes"]
    for mistake in ("cluster.samplers=9", "no_such=setting"):
        assert json.loads(run("plan", "llama3.1-8b-v7x", mistake, "--json").stdout)["fits"] is False


def test_train_makes_the_same_check_before_it_reads_anything(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.driver.launch.load_inputs", None)
    result = run("train", *TOO_SMALL, f"output_dir={tmp_path}")
    assert (result.exit_code, result.stderr) == (1, run("plan", *TOO_SMALL).stderr)
    assert not list(tmp_path.iterdir())


def test_a_folders_config_is_enough(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny() / "config.json").read_bytes())
    assert run("plan", f"model.name={tmp_path}", "data.train=absent").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cluster.accelerator=v6e"], "needs a slice. Set cluster.topology"),
        (["--compile"], "--compile is for TPUs"),
        (["rollout.max_new_tokens=4096"], "fills the model's context"),
    ],
)
def test_bad_input(tiny, tmp_path, arguments, message):
    result = run("plan", *toy_task(tmp_path, tiny()), *arguments)
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.vllm
@pytest.mark.libtpu
@pytest.mark.parametrize(
    "hardware",
    [
        ["cluster.accelerator=tpu7x", "cluster.topology=2x2x4", "learner.tensor_parallel=2"],
        ["cluster.accelerator=v6e", "cluster.topology=2x2", "rl.kl_weight=0.1"],
    ],
    ids=["v7x", "v6e"],
)
def test_the_step_compiles_with_splash_attention(tiny, tmp_path, hardware, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    monkeypatch.delenv("XLA_FLAGS")
    model = tiny("qwen3", hidden_size=256, head_dim=128, intermediate_size=512)
    result = run("plan", *toy_task(tmp_path, model), "data.max_prompt_tokens=120", *hardware, "--compile", "--json")
    plan = json.loads(result.stdout)
    assert plan["fits"], plan["error"]
    assert plan["compiled"]["splash"]
    state = sum(plan["memory_bytes"]["learner"][part] for part in ("weights", "optimizer", "reference"))
    assert min(plan["compiled"]["programs"].values()) > state


def test_each_faster_layout_gives_its_estimate_as_typed():
    job = "qwen3-4b-v6e", "model.name=Qwen/Qwen3-8B", "rollout.max_new_tokens=8192"
    slow = *job, "cluster.placement=fused", "rl.max_lag=0"
    plan = json.loads(run("plan", *slow, "--json").stdout)
    assert plan["estimate"]["answers_at_once"] == 1
    assert plan["chip_hours"] == pytest.approx(200 * 8 * plan["step_seconds"] / 3600)
    times = [option["step_seconds"] for option in plan["faster"]]
    assert times and times == sorted(times) and times[-1] < plan["step_seconds"]
    text = run("plan", *slow).stdout
    for option in plan["faster"]:
        changed = json.loads(run("plan", *slow, *option["settings"], "--json").stdout)
        assert (changed["fits"], changed["step_seconds"]) == (True, option["step_seconds"])
        assert (changed["faster"] == []) == (option == plan["faster"][0])
        assert " ".join(option["settings"]) in text

    refused = json.loads(run("plan", *job, "--json").stdout)
    assert refused["step_seconds"] is None
    assert refused["error"].endswith(" ".join(refused["faster"][0]["settings"]))


def test_what_cannot_be_estimated_is_null():
    on_cpu = json.loads(run("plan", "quickstart", "--json").stdout)
    assert (on_cpu["step_seconds"], on_cpu["faster"]) == (None, [])
    by_epochs = json.loads(run("plan", "llama3.1-8b-v7x", "epochs=2", "--json").stdout)
    assert by_epochs["step_seconds"] > 0 and by_epochs["chip_hours"] is None


def test_train_warns_of_a_slow_layout_before_it_starts_an_actor(tiny, tmp_path, monkeypatch):
    class Started(Exception):
        pass

    def start(*_):
        raise Started

    nodes = gpus(8, kind="H100")
    monkeypatch.setattr("paceline.driver.launch.connect", lambda: nullcontext(nodes))
    monkeypatch.setattr("paceline.driver.launch.autoscaled", lambda: False)
    monkeypatch.setattr("paceline.driver.planning.check_object_store", lambda *_, **__: None)
    monkeypatch.setattr("paceline.driver.run.Driver", start)
    slow = "cluster.accelerator=gpu", "cluster.samplers=1", "rollout.concurrent_episodes=1"
    result = run("train", *toy_task(tmp_path, tiny()), *slow)
    assert isinstance(result.exception, Started), result.output
    assert "On the same chips it would take" in result.output
