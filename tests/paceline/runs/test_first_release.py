"""A run that began in format 1 is told which correction stands between it and its command."""

import json
import tarfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import paceline
from paceline import PacelineError, load_config
from paceline.driver import launch
from paceline.runs.folder import Origin, RunFolder
from policy.base.corrections import note_correction

ORIGIN = Origin({"model.name": "m", "data.train": "d", "rewards.functions": "r"}, None, parameters=7)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begin(*settings, version=1):
    with closing(RunFolder(load_config(*settings))) as run:
        run.begin_attempt(0, ORIGIN)
        run.add_metrics(1, {})
    record = json.loads((run.path / "run.json").read_text())
    del record["first_format"]
    (run.path / "run.json").write_text(json.dumps(record | {"format": version}))


def opened(*settings):
    return RunFolder(load_config(*settings))


@pytest.mark.parametrize(
    ("key", "typed", "read"),
    [
        ("run_name", "007", "7"),
        ("run_name", "010", "8"),
        ("run_name", "1.10", "1.1"),
        ("run_name", "12:30", "750"),
        ("run_name", "no", "False"),
        ("run_name", "1e-5", "1e-05"),
        ("run_name", "2025_01", "202501"),
        ("output_dir", "2025.10", "2025.1"),
    ],
)
def test_a_run_under_the_name_that_the_first_release_made_is_not_started_over(key, typed, read):
    begin(f"{key}={read}")
    with pytest.raises(PacelineError, match=f"read `{key}: {typed}` as {read}, .* add {key}={read},"):
        opened(f"{key}={typed}").resume_step()


def test_the_name_is_still_guarded_after_a_resume_and_not_for_a_run_that_began_later():
    begin("run_name=7")
    with closing(opened("run_name=7")) as run:
        run.begin_attempt(run.resume_step(), ORIGIN)
    with pytest.raises(PacelineError, match="add run_name=7"):
        opened("run_name=007").resume_step()
    begin("run_name=8", version=2)
    assert opened("run_name=010").resume_step() == opened("run_name=0x_").resume_step() == 0


def test_a_setting_that_was_misread_is_explained_and_one_that_was_changed_is_not():
    begin("data.subset=7")
    with pytest.raises(PacelineError, match=r"`data\.subset: 007` used to be read as 7.*allow_changes=data\.subset"):
        opened("data.subset=007").resume_step()
    with pytest.raises(PacelineError, match=r"not 8\. For a new run"):
        opened("data.subset=8").resume_step()


def test_corrections_are_shown_for_another_shape_and_where_nothing_that_is_compared_has_changed(caplog):
    corrections = {"model.name": ["The head is kept."], "data.eval": ["Held-out rows differ."]}
    begin()
    with pytest.raises(PacelineError, match=r"another shape\. .*The head is kept\. Finish the run"):
        opened().check_same_origin(replace(ORIGIN, parameters=8), corrections)
    opened().check_same_origin(ORIGIN, corrections)
    assert "The head is kept. Any further steps" in caplog.text

    begin("run_name=later", version=2)
    with pytest.raises(PacelineError, match=r"another shape\. Use another run_name"):
        opened("run_name=later").check_same_origin(replace(ORIGIN, parameters=8), corrections)


def test_a_stored_run_whose_rows_a_correction_changes_is_told_which(monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / "released/format-1.tar.gz") as archive:
        archive.extractall(filter="data")
    Path("task/rows.jsonl").write_text('{"question": "another row"}\n' * 2)
    load_inputs = launch.load_inputs

    def corrected(*arguments, **keywords):
        note_correction("data.train", "A second file is read too.")
        return load_inputs(*arguments, **keywords)

    monkeypatch.setattr(launch, "load_inputs", corrected)
    with pytest.raises(PacelineError, match=r"A second file is read too\. To go on .* allow_changes=data\.train"):
        paceline.train(load_config("task/run/config.yaml", "steps=3"))
