"""Whatever ends a run, its last good step is saved, and the last line says what to do."""

import asyncio
import errno
import os
import re
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
from etils import epath

from learner.saves import MARKER, whole_steps
from paceline import PacelineError, load_config
from paceline.commands.terminal import errors_as_messages
from paceline.driver.endings import add_advice
from paceline.driver.inputs import Inputs
from paceline.report.page import render
from paceline.runs.retention import TOMBSTONE
from policy.base.errors import DiskFull
from tests.fakes.in_process import Fused, InProcessRuntime, Learner, Sampler, Scorer

REFUSAL = PacelineError("It is refused.")


def checkpoints(simulation):
    return sorted(int(path.name) for path in simulation.folder.glob("checkpoints/*"))


def failing(actor_class, method, when, error=REFUSAL):
    async def fail(self, *arguments):
        if when(self, *arguments):
            raise error
        return await getattr(actor_class, method)(self, *arguments)

    return type("Failing", (actor_class,), {method: fail})


@pytest.mark.parametrize("steps", [3, 6])
@pytest.mark.parametrize(
    ("role", "actor_class"),
    [
        ("scorer", failing(Scorer, "score", lambda self, groups, steps_done, _: steps_done == 3)),
        ("sampler", failing(Sampler, "load", lambda self, parts: parts[0][0] == 3)),
        ("fused", failing(Fused, "hand_over", lambda self: self.learned == 3)),
    ],
    ids=["a reward", "a swap", "a fused swap"],
)
def test_an_error_in_any_role_comes_after_a_save_and_before_any_export(simulation, role, actor_class, steps):
    placement = "fused" if role == "fused" else "split"
    evaluated = 2 if role == "scorer" else 0
    settings = f"steps={steps}", f"cluster.placement={placement}", f"eval.prompts={evaluated}"
    with pytest.raises(PacelineError, match="It is refused"):
        simulation.run(*settings, **{role: actor_class})
    assert checkpoints(simulation) == [3] and len(simulation.steps) == 3
    assert not simulation.notes["samplers at the export"]


def test_a_step_that_the_learner_refuses_leaves_the_one_before_saved(simulation):
    with pytest.raises(PacelineError, match="It is refused"):
        simulation.run("steps=6", learner=failing(Learner, "learn", lambda self, _: self.learned == 3))
    assert checkpoints(simulation) == [3]


def test_an_error_beside_the_loop_lets_the_update_in_progress_end(simulation):
    slow = type("Slow", (Learner,), {"learn_s": 5})
    scorer = failing(Scorer, "score", lambda self, groups, steps_done, _: steps_done == 3)
    with pytest.raises(PacelineError, match="It is refused"):
        simulation.run("steps=6", "rl.max_lag=1", learner=slow, scorer=scorer)
    assert checkpoints(simulation) == [3] and len(simulation.steps) == 3


def test_an_unforeseen_error_in_the_driver_comes_after_a_save(simulation, monkeypatch):
    order_for = Inputs.order_for
    monkeypatch.setattr(
        Inputs, "order_for", lambda self, ticket, draw: order_for(self, ticket, draw // (4 - ticket.number))
    )
    with pytest.raises(ZeroDivisionError):
        simulation.run("steps=6")
    assert checkpoints(simulation) == [2]


def test_an_unforeseen_error_between_the_update_and_its_record_loses_no_step(simulation, monkeypatch):
    put_aside = InProcessRuntime.wait_for_results

    async def fail_in_step_three(runtime, references):
        assert runtime.notes["learned"][-1:] != [3]
        await put_aside(runtime, references)

    monkeypatch.setattr(InProcessRuntime, "wait_for_results", fail_in_step_three)
    with pytest.raises(AssertionError):
        simulation.run("steps=6")
    assert checkpoints(simulation) == [3]


def test_a_full_disk_elsewhere_does_not_keep_the_run_from_saving(simulation):
    no_room = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    sampler = failing(Sampler, "sample", lambda self, order: order.ticket == 6, no_room)
    with pytest.raises(DiskFull, match="sampler 0"):
        simulation.run("steps=6", sampler=sampler)
    assert checkpoints(simulation) == [3]


def test_a_checkpoint_that_cannot_be_removed_ends_nothing(simulation, monkeypatch, capsys):
    def refuse(folder, steps):
        raise PermissionError("A retention policy holds it.")

    monkeypatch.setattr("paceline.runs.folder.remove_checkpoints", refuse)
    simulation.run("steps=4", "checkpoint.every=1")
    assert checkpoints(simulation) == [1, 2, 3, 4] and "could not be removed" in capsys.readouterr().out


def test_a_checkpoint_that_is_a_link_loses_only_the_link(simulation, tmp_path):
    simulation.run("steps=4", "checkpoint.every=2")
    archived = (simulation.folder / "checkpoints" / "2").rename(tmp_path / "archive")
    (simulation.folder / "checkpoints" / "2").symlink_to(archived)
    simulation.run("steps=6", "checkpoint.every=2")
    assert checkpoints(simulation) == [4, 6] and [file.name for file in archived.iterdir()] == [MARKER]


def test_a_save_that_fails_does_not_hide_why_the_run_ended(simulation, capsys):
    scorer = failing(Scorer, "score", lambda self, groups, steps_done, _: steps_done == 3)
    learner = failing(Learner, "finish_saving", lambda self: True, PacelineError("The bucket is gone."))
    with pytest.raises(PacelineError, match="It is refused"):
        simulation.run("steps=6", scorer=scorer, learner=learner)
    assert "Step 3 could not be saved: The bucket is gone." in capsys.readouterr().out


def test_a_report_that_cannot_be_made_ends_nothing(simulation, capsys):
    simulation.render_report = lambda runs: 1 / 0
    simulation.run("steps=3")
    assert capsys.readouterr().out.count("Writing the report failed") == 1 and checkpoints(simulation) == [3]


@pytest.mark.parametrize(("before", "saved"), [(signal.SIG_DFL, 2), (signal.SIG_IGN, 4)], ids=["terminal", "nohup"])
def test_a_closed_terminal_saves_and_stops_the_run_unless_it_was_told_not_to(simulation, before, saved):
    async def hang_up():
        await simulation.until_step(2)
        signal.raise_signal(signal.SIGHUP)

    earlier = signal.signal(signal.SIGHUP, before)
    try:
        simulation.run("steps=4", beside=hang_up)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert checkpoints(simulation) == [saved]


def skipping(*steps):
    class Skipping(Learner):
        async def learn(self, groups):
            update = await super().learn(groups)
            return replace(update, metrics=update.metrics | {"update_skipped": int(self.learned in steps)})

    return Skipping


@pytest.mark.parametrize("keep", [1, 2])
@pytest.mark.parametrize(("every", "kept"), [(1, 4), (2, 4), (3, 3)])
def test_a_run_that_diverges_stops_and_keeps_the_newest_checkpoint_that_gave_a_finite_gradient(
    simulation, keep, every, kept
):
    simulation.render_report = render
    settings = "steps=20", f"checkpoint.every={every}", f"checkpoint.keep={keep}"
    with pytest.raises(PacelineError, match=rf"diverged: .* steps 6 to 8 .* step {kept} is the newest.*allow_changes"):
        simulation.run(*settings, learner=skipping(*range(6, 21)))
    assert checkpoints(simulation)[-1] == kept and not simulation.notes["samplers at the export"]
    assert "updates were skipped" in (simulation.folder / "report.html").read_text()

    simulation.notes.clear()
    simulation.run(*settings, "optimizer.learning_rate=1e-9", "allow_changes=optimizer.learning_rate")
    assert simulation.notes["learned"] == list(range(kept + 1, 21)) and len(checkpoints(simulation)) == keep


def test_a_run_without_a_sound_checkpoint_says_so_and_deletes_nothing(simulation):
    with pytest.raises(PacelineError, match="No checkpoint is known to be sound"):
        simulation.run("steps=20", "checkpoint.every=3", learner=skipping(*range(3, 21)))
    assert checkpoints(simulation) == [3]


def test_a_short_run_does_not_finish_on_dead_weights(simulation):
    with pytest.raises(PacelineError, match="diverged"):
        simulation.run("steps=4", learner=skipping(3, 4))


def test_a_run_that_is_resumed_only_to_export_dead_weights_is_stopped_too(simulation):
    async def stop_after_step_four():
        await simulation.until_step(4)
        signal.raise_signal(signal.SIGTERM)

    simulation.run("steps=9", learner=skipping(3, 4), beside=stop_after_step_four)
    with pytest.raises(PacelineError, match="diverged"):
        simulation.run("steps=4")


def test_a_last_step_that_was_skipped_gets_a_warning_at_the_export(simulation, capsys):
    simulation.run("steps=3", learner=skipping(3))
    assert "the model that is exported may be broken" in capsys.readouterr().out


def test_skipped_steps_here_and_there_end_nothing(simulation):
    simulation.run("steps=9", "checkpoint.every=1", "checkpoint.keep=1", learner=skipping(2, 3, 5, 6))
    assert checkpoints(simulation) == [9]


def test_a_run_can_keep_all_its_checkpoints(simulation):
    simulation.run("steps=7", "checkpoint.every=2", "checkpoint.keep=all")
    assert checkpoints(simulation) == [2, 4, 6, 7]


def with_room_for(count):
    class Cramped(Learner):
        async def finish_saving(self):
            if len(whole_steps(epath.Path(self.checkpoints))) + 1 > count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            await super().finish_saving()

    return Cramped


@pytest.mark.parametrize("every", [1, 2])
def test_on_a_disk_with_room_for_two_checkpoints_the_advice_to_keep_fewer_works(simulation, every):
    with pytest.raises(DiskFull):
        simulation.run("steps=12", f"checkpoint.every={every}", learner=with_room_for(2))
    assert checkpoints(simulation) == [every, 2 * every]
    simulation.run("steps=12", f"checkpoint.every={every}", "checkpoint.keep=1", learner=with_room_for(2))
    assert checkpoints(simulation) == [12]


def test_a_spare_checkpoint_goes_as_soon_as_the_newer_one_has_given_a_finite_gradient(simulation):
    async def look():
        for step in (6, 7):
            await simulation.until_step(step)
            await asyncio.sleep(0.5)
            simulation.notes["kept"].append(checkpoints(simulation))

    simulation.run("steps=9", "checkpoint.every=3", "checkpoint.keep=1", beside=look)
    assert simulation.notes["kept"] == [[3, 6], [6]]


def test_a_removal_that_was_interrupted_is_finished_and_a_copy_is_left_alone(simulation):
    simulation.run("steps=4", "checkpoint.every=2")
    for step, files in [(1, [TOMBSTONE, "data"]), (3, ["data"])]:
        (simulation.folder / "checkpoints" / str(step)).mkdir()
        for file in files:
            (simulation.folder / "checkpoints" / str(step) / file).touch()
    simulation.run("steps=6", "checkpoint.every=2")
    assert checkpoints(simulation) == [3, 4, 6]


@pytest.mark.parametrize(
    ("error", "saved", "keep", "said", "unsaid"),
    [
        (DiskFull("It is full."), 7, "all", "room for all its checkpoints.*lower checkpoint.keep=all", "No"),
        (DiskFull("It is full."), 7, 2, "step 7 is safe.*lower checkpoint.keep=2, and the same command resumes", "No"),
        (DiskFull("It is full."), 7, 1, "room for 2 checkpoints. Free some space, and", "lower"),
        (DiskFull("It is full."), 0, 2, "No step has been saved.*the same command starts again", "safe"),
        (PacelineError("A reward returned text."), 9, 2, "returned text. The checkpoint of step 9 is safe", "space"),
    ],
)
def test_the_last_line_says_what_is_saved_and_what_to_do(tmp_path, capsys, error, saved, keep, said, unsaid):
    if saved:
        (tmp_path / str(saved)).mkdir()
        (tmp_path / str(saved) / MARKER).touch()
    path = epath.Path(tmp_path)
    config = load_config(f"checkpoint.keep={keep}")
    add_advice(error, SimpleNamespace(path=path, checkpoints=path, config=config, is_saving=True))
    with pytest.raises(SystemExit), errors_as_messages():
        raise error
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(said, line) and unsaid not in line
