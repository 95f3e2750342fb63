"""A run whose `model.weights` is another run's checkpoint starts from exactly that version, and needs it only once."""

import json
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest
from peft import PeftModel
from safetensors.numpy import load_file

from learner.saves import MARKER, DamagedCheckpoint
from paceline import PacelineError, load_config
from paceline.commands.export import export_checkpoint
from paceline.driver.inputs import load_inputs
from paceline.runs.folder import RunFolder
from paceline.runs.start import as_copied, copy_start
from policy.base.storage import file_sizes, open_path
from tests.families import write_family
from tests.runs import toy_task, weights
from tests.tiny import assert_trees_close, make_learner, perturb, reference_model

LORA = "model.lora_rank=4", "model.lora_alpha=6", "model.lora_targets=q_proj,v_proj"


@pytest.fixture
def begin(tiny, tmp_path):
    """Returns a function that does what the driver does before a run's first step, and returns the run's learner."""

    def begin(name, *settings, devices=1, **changes):
        config = load_config(*toy_task(tmp_path, tiny()), f"run_name={name}", *settings)
        with closing(RunFolder(config)) as folder:
            folder.hold()
            start = folder.resume_step()
            inputs = load_inputs(config, folder.revision, run=folder.path)
            folder.check_same_origin(inputs.origin)
            folder.begin_attempt(start, inputs.origin)
            folder.mark(dtype="float32")
            if inputs.model.saved:
                copy_start(config, inputs.model, folder.path)
        model = as_copied(inputs.model, folder.path)
        options = {"model": model, "lora": config.model.lora, "start": start} | changes
        return make_learner(tiny(), folder.checkpoints, devices, {"kl_weight": config.rl.kl_weight}, **options)

    return begin


def step(learner):
    """Changes every weight, and saves that as the next step. Returns the setting that branches from it."""
    learner.version += 1
    noise = np.random.default_rng(learner.version).standard_normal
    learner.state["weights"] = {
        key: jax.device_put(np.asarray(value) + 0.05 * noise(value.shape, np.float32), value.sharding)
        for key, value in learner.state["weights"].items()
    }
    learner.save()
    learner.checkpoints.wait()
    return f"model.weights={learner.setup.checkpoints}/{learner.version}"


def tensors(learner):
    return {name: np.asarray(tensor) for name, tensor in learner.snapshot().tensors.items()}


def test_a_branch_on_another_mesh_has_its_start_as_the_reference_after_the_parent_is_gone(begin, tmp_path):
    parent = begin("a")
    parent.state["mu"]["q"] += 1
    settings = step(parent), "rl.kl_weight=0.3"
    branch = begin("b", *settings, devices=4, tensor_parallel=2)
    assert_trees_close(tensors(branch), tensors(parent), 0)
    assert branch.version == branch.state["count"] == 0 and not np.any(branch.state["mu"]["q"])
    assert not [name for name in file_sizes(open_path(str(tmp_path / "b/start"))) if "/mu." in name or "/nu." in name]

    shutil.rmtree(tmp_path / "a")
    assert_trees_close(tensors(begin("b", *settings)), tensors(parent), 0)
    step(branch)
    (tmp_path / "b").rename(tmp_path / "moved")
    resumed = begin("moved", *settings)
    assert resumed.version == 1
    assert_trees_close(resumed.reference, parent.state["weights"], 0)


def test_adapters_are_merged_along_a_line_of_branches_and_each_run_can_be_exported_alone(begin, tmp_path):
    first = begin("a")
    second = begin("b", step(first), *LORA)
    third = begin("c", step(second), *LORA)
    assert_trees_close(tensors(third), tensors(second), 1e-6)
    last = step(third)
    assert np.abs(third.reference["q"] - second.reference["q"]).max() > 1e-3

    base = reference_model(export_checkpoint(str(tmp_path / "b"), 1, None, []))
    shutil.rmtree(tmp_path / "a")
    shutil.rmtree(tmp_path / "b")
    assert_trees_close(tensors(begin("d", last, devices=2)), tensors(third), 1e-6)
    exported = Path(export_checkpoint(str(tmp_path / "c"), 1, None, []))
    assert_trees_close(load_file(exported / "model.safetensors"), tensors(third), 0)
    merged = PeftModel.from_pretrained(base, exported / "adapter").merge_and_unload()
    assert_trees_close({name: value.numpy() for name, value in merged.state_dict().items()}, tensors(third), 1e-6)
    # The adapter must not claim to belong on the first model.
    assert "/c/start/" in json.loads((exported / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]


def test_adapters_go_on_the_weights_that_the_parent_had_and_on_no_others(begin, tiny, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other")
    perturb(reference_model(tiny())).save_pretrained(other)
    parent = begin("a", *LORA, f"model.weights={other}")
    assert_trees_close(tensors(begin("b", step(parent))), tensors(parent), 1e-6)

    checkpoint = step(begin("c", *LORA))
    with pytest.raises(PacelineError, match=f"trained on other weights .* model.name={tiny()}, so name that"):
        begin("d", checkpoint, f"model.name={other}")
    assert begin("d", checkpoint, f"model.name={other}", "allow_changes=model.name").version == 0
    alone = shutil.copytree(tmp_path / "c/checkpoints/1", tmp_path / "1")
    with pytest.raises(PacelineError, match="only LoRA's adapters"):
        begin("e", f"model.weights={alone}")


def test_an_adapter_that_the_parent_started_from_stays_in_a_resume_and_an_export(begin, tmp_path):
    tuned = begin("tuned", *LORA)
    step(tuned)
    tuned.export(str(tmp_path / "export"))
    settings = step(begin("a", *LORA, f"model.weights={tmp_path}/export/adapter")), *LORA
    branch = begin("b", *settings)
    step(branch)
    exported = export_checkpoint(str(tmp_path / "b"), 1, None, [])
    assert_trees_close(load_file(f"{exported}/model.safetensors"), tensors(branch), 0)
    assert_trees_close(tensors(begin("b", *settings)), tensors(branch), 0)


@pytest.mark.parametrize(("parent_in_bucket", "branch_in_bucket"), [(True, True), (True, False), (False, True)])
def test_the_parent_and_the_branch_may_each_lie_in_a_bucket(begin, bucket, parent_in_bucket, branch_in_bucket):
    there = [f"output_dir={bucket}/runs"]
    parent = begin("a", *there * parent_in_bucket)
    settings = step(parent), *there * branch_in_bucket
    begin("b", *settings)
    open_path(parent.setup.checkpoints).rmtree()
    assert_trees_close(tensors(begin("b", *settings)), tensors(parent), 0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_of_each_format_can_be_branched(begin, tmp_path, version):
    with tarfile.open(Path(__file__).parents[2] / "released" / f"format-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / "task/run"
    branch = begin("b", f"model.name={run}/model", f"model.weights={run}/checkpoints/2/")
    assert_trees_close(tensors(branch), weights(run), 0)


def test_the_checkpoint_decides_whether_the_head_is_tied_and_the_model_needs_no_weights(begin, tiny, tmp_path):
    parent = begin("a")
    described = shutil.copytree(tiny("llama", True), tmp_path / "tied", ignore=shutil.ignore_patterns("*.safetensors"))
    assert_trees_close(tensors(begin("b", step(parent), f"model.name={described}")), tensors(parent), 0)


@pytest.mark.families
def test_the_export_of_a_multimodal_branch_keeps_the_encoder(begin, tmp_path):
    name = f"model.name={write_family(tmp_path / 'start', 'gemma3-multimodal')}"
    parent = begin("a", name)
    begin("b", name, step(parent)).export(str(tmp_path / "b/model"))
    parent.export(str(tmp_path / "a/model"))
    exports = [
        {key: value for file in tmp_path.glob(f"{run}/model/*.safetensors") for key, value in load_file(file).items()}
        for run in "ab"
    ]
    assert any("vision" in key for key in exports[1])
    assert_trees_close(*exports, 0)


def test_what_cannot_be_branched_from_is_refused_before_a_folder_is_made(begin, tiny, tmp_path):
    parent, run = begin("a"), tmp_path / "a"
    first, _ = step(parent), step(parent)
    shutil.copytree(run / "checkpoints/2", run / "checkpoints/3", ignore=shutil.ignore_patterns(MARKER))
    renamed = shutil.copytree(run / "checkpoints/2", tmp_path / "good")
    (run / "checkpoints/2/default/weights.q/0.0.0").write_bytes(b"")
    cases = {
        (f"model.weights={run}/checkpoints/7",): "does not exist.* STEP is 1 or 2",
        (f"model.weights={run}/checkpoints/3",): "is unfinished.* STEP is 1 or 2",
        (f"model.weights={run}/checkpoints/2",): r"weights\.q/0\.0\.0 has 0 bytes",
        (f"model.weights={run}/checkpoints",): "names no step.* STEP is 1 or 2",
        (f"model.weights={run}",): "is a run's folder.* STEP is 1 or 2",
        (f"model.weights={renamed}",): "number of its step as its name",
        (f"model.name={run}/checkpoints/1",): "Name it in model.weights",
        (first, f"model.name={tiny(intermediate_size=64)}"): rf"gate is \(2, 48, 32\) .* model.name={tiny()}",
        (first, f"model.name={tiny('qwen2')}"): "q_bias is absent in the checkpoint",
    }
    for settings, message in cases.items():
        with pytest.raises(PacelineError, match=message):
            begin("b", *settings)
    assert not (tmp_path / "b").exists()
    shutil.rmtree(run / "checkpoints/3")
    with pytest.raises(PacelineError, match="another run_name"):
        begin("a", first)


def test_a_resume_refuses_another_step_and_takes_the_same_one_from_another_place(begin, tmp_path):
    parent = begin("a")
    first, second = step(parent), step(parent)
    step(begin("b", first))
    with pytest.raises(PacelineError, match="trained with another model"):
        begin("b", second)
    archived = shutil.copytree(tmp_path / "a/checkpoints/1", tmp_path / "archive/1")
    assert begin("b", f"model.weights={archived}").version == 1


def test_weights_with_other_values_are_not_taken_for_damage_to_the_branchs_own_checkpoint(begin, tmp_path):
    parent = begin("a")
    checkpoint = step(parent)
    step(parent)
    branch = begin("b", checkpoint)
    shutil.copy(tmp_path / "a/checkpoints/2/default/weights.q/0.0.0", tmp_path / "b/start/0/1/default/weights.q")
    with pytest.raises(PacelineError, match="does not hold the values that were saved") as raised:
        type(branch)(branch.setup, branch.mesh.devices.flatten())
    assert not isinstance(raised.value, DamagedCheckpoint)


def test_a_resume_refuses_other_targets_even_with_as_many_parameters(begin):
    step(begin("a", *LORA))
    assert begin("a", *LORA, "model.lora_targets=v_proj,q_proj").version == 1
    with pytest.raises(PacelineError, match="its LoRA adapter, has another shape"):
        begin("a", *LORA, "model.lora_targets=q_proj,k_proj", "allow_changes=model.lora_targets")
