"""What was written against a release, or stored by one, keeps working."""

import tarfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import paceline
from paceline.commands.export import export_checkpoint
from paceline.commands.report import write_report
from paceline.runs.stored import FORMAT
from tests.released.names import FILE, public_names
from tests.runs import assert_each_step_has_its_own_tickets, metrics, weights
from tests.tiny import assert_trees_close


def test_no_public_name_is_gone_or_unlisted():
    listed = set(FILE.read_text().splitlines())
    assert listed - public_names() == set(), "These must keep working."
    assert public_names() - listed == set(), "Run make generated."


def test_a_renamed_property_warns_and_works():
    with pytest.warns(FutureWarning, match="correctness_names"):
        assert paceline.load_config("quickstart").rewards.correctness_name == "json"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_is_reported_exported_and_resumed(version, ray_head, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    run, stored = "task/run", metrics("task/run")

    assert "row xxx" in Path(write_report([run], None)).read_text()
    assert_trees_close(load_file(f"{export_checkpoint(run, 2, None, [])}/model.safetensors"), weights(run), 0)
    *kept, new = ray_head.train(f"{run}/config.yaml", "steps=3").metrics
    assert kept == stored and new["step"] == 3
    assert_each_step_has_its_own_tickets(run, 3, max_lag=0, group_size=4)
