"""`best/` loads in transformers, and says truly which version it holds, wherever its replacement is cut off."""

import itertools
from contextlib import suppress

import pytest
import torch

from paceline.runs import best_model
from paceline.runs.best_model import Best, BestModel
from policy.base.storage import Mirror, file_sizes, open_path
from policy.files.source import find_model
from tests.tiny import perturb, reference_model


class Killed(Exception):
    pass


def stage(best, version, model, local, shard_size):
    """Leaves an export with an adapter where the learner would, and returns its record."""
    record = Best(version, 1, "eval/reward", version / 10, {})
    model.save_pretrained(local, max_shard_size=shard_size)
    staged = best.staging_for(record)
    (staged / "adapter").mkdir(parents=True, exist_ok=True)
    (staged / "adapter" / "adapter_model.safetensors").write_text(str(version))
    for file in local.iterdir():
        (staged / file.name).write_bytes(file.read_bytes())
    return record


def assert_holds(best, model):
    folder = Mirror("", str(best.path)).fetch() if str(best.path).startswith("gs://") else best.path
    torch.testing.assert_close(reference_model(str(folder)).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_kill_after_any_write_leaves_a_whole_version_and_a_resume_tidies_up(
    place, tiny, tmp_path, request, monkeypatch
):
    root = open_path(request.getfixturevalue("bucket") if place == "bucket" else str(tmp_path))
    models = {1: reference_model(tiny()), 2: perturb(reference_model(tiny()))}
    writes_left = [-1]

    def until_killed(write):
        def write_and_count(*arguments):
            write(*arguments)
            writes_left[0] -= 1
            if not writes_left[0]:
                raise Killed

        return write_and_count

    for name in ("move_file", "write_whole"):
        monkeypatch.setattr(best_model, name, until_killed(getattr(best_model, name)))

    held = []
    for writes in itertools.count(1):
        best = BestModel(root / f"run-{writes}")
        best.replace_with(stage(best, 1, models[1], tmp_path / "first", "1GB"))
        second = stage(best, 2, models[2], tmp_path / "second", "60KB")
        writes_left[0] = writes
        with suppress(Killed):
            best.replace_with(second)
        was_killed, writes_left[0] = not writes_left[0], -1
        version = best.read().version
        held.append(version)
        assert_holds(best, models[version])
        adapter = best.path / "adapter" / "adapter_model.safetensors"
        assert not adapter.exists() or adapter.read_text() == str(version)

        best.tidy()
        assert adapter.read_text() == str(version)
        files = list(file_sizes(best.path.parent))
        assert all(name.startswith("best/") for name in files)
        assert sum("model-version-" in name for name in files) == version, "Version 2 has two files of weights."
        if not was_killed:
            break
    assert held == [1, 1, 1, 1, 1, 2, 2, 2]
    assert find_model(str(best.path)).tensors().keys() == models[2].state_dict().keys()


@pytest.mark.parametrize("lost", ["model-*", "*.index.json"])
def test_a_damaged_one_counts_as_none_and_is_replaced(tiny, tmp_path, lost):
    best, model = BestModel(open_path(str(tmp_path / "run"))), reference_model(tiny())
    best.replace_with(stage(best, 5, model, tmp_path / "out", "1GB"))
    (file,) = best.path.glob(lost)
    if lost == "model-*":
        file.unlink()
    else:
        file.write_text("{")
    assert best.is_damaged() and best.read() is None
    best.replace_with(stage(best, 2, model, tmp_path / "out", "1GB"))
    assert best.read().version == 2 and len(list(best.path.glob("model-*"))) == 1
