"""`checkpoint.best` chooses the version that earned the highest score, whatever interrupts the run."""

import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file, save_file

from paceline import PacelineError, load_config
from paceline.driver.best import check_stored_best, describe_best
from paceline.driver.best_metric import check_best_metric
from paceline.driver.inputs import load_inputs
from paceline.metrics.figures import evaluation_metrics, score_metrics
from paceline.runs.best_model import BestModel
from paceline.runs.folder import RunFolder
from policy.base.episodes import Episode, Group
from tests.fakes.in_process import Fused, Learner, Scorer
from tests.runs import metrics, toy_task

EVALUATED = "checkpoint.best=eval/reward", "eval.prompts=2", "eval.every=1"


class Exporting(Learner):
    """Its one tensor is the number of its version."""

    async def export(self, folder):
        await asyncio.sleep(0.3)
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file({"version": np.array([self.learned])}, Path(folder, "model.safetensors"))
        if "best" in Path(folder).parent.name:
            self.notes["exported"].append(self.learned)


class ExportingFused(Exporting, Fused):
    pass


def scoring(*by_version):
    """Returns a scorer whose reward depends only on the version that sampled the answer."""

    class ByVersion(Scorer):
        def rewarded(self, group):
            return tuple(replace(episode, reward=by_version[episode.version]) for episode in group.episodes)

    return ByVersion


def dying(method, version):
    """Returns a learner that dies the first time that it has done this at that version."""

    async def do_and_die(self, *arguments):
        result = await getattr(Exporting, method)(self, *arguments)
        if self.learned == version and not self.notes["deaths"]:
            await asyncio.sleep(1)
            self.notes["deaths"].append(version)
            self.die()
        return result

    return type("Dying", (Exporting,), {method: do_and_die})


def best_of(simulation):
    """Returns the record of best/, once the weights have shown it to be true."""
    best = BestModel(epath.Path(simulation.folder)).read()
    (file,) = (simulation.folder / "best").glob("*.safetensors")
    assert load_file(file)["version"] == best.version and not (simulation.folder / ".next-best").exists()
    return best


@pytest.mark.parametrize("settings", [(), ("rl.max_lag=2",), ("cluster.placement=fused",)])
def test_an_evaluation_chooses_its_own_version_and_neither_a_tie_nor_a_null_wins(simulation, settings):
    scorer = scoring(0.2, 0.1, 0.6, None, 0.6, 0.3)
    simulation.run(*EVALUATED, *settings, "steps=5", scorer=scorer, learner=Exporting, fused=ExportingFused)
    assert [row["eval/reward"] for row in metrics(simulation.folder)] == [0.2, 0.1, 0.6, None, 0.6, 0.3]
    assert simulation.notes["exported"] == [0, 2]
    assert (best_of(simulation).version, best_of(simulation).value) == (2, 0.6)


@pytest.mark.parametrize(("rewards", "version"), [((0.5, 0.25, 0), 0), ((0, 0.25, 0.5), 2)])
def test_the_first_and_the_last_version_count(simulation, rewards, version):
    simulation.run(*EVALUATED, "steps=2", scorer=scoring(*rewards), learner=Exporting)
    assert best_of(simulation).version == version


def test_a_steps_reward_chooses_the_version_that_sampled_it(simulation):
    simulation.run("checkpoint.best=reward/mean", "steps=4", scorer=scoring(0, 0.25, 0.75, 0.5), learner=Exporting)
    assert max(simulation.steps, key=lambda row: row["reward/mean"])["step"] == 3
    assert best_of(simulation).version == 2


@pytest.mark.parametrize("every", [0, 1])
def test_a_learner_that_dies_in_the_export_makes_it_again(simulation, every):
    """With a checkpoint of that very step, the resume finds the evaluation recorded, and best/ behind it."""
    scorer = scoring(0, 0.25, 0.75, 0.5)
    simulation.run(*EVALUATED, "steps=3", f"checkpoint.every={every}", scorer=scorer, learner=dying("export", 2))
    assert simulation.notes["learned"] == ([1, 2, 3] if every else [1, 2, 1, 2, 3])
    assert (best_of(simulation).version, best_of(simulation).attempt) == (2, 2)


@pytest.mark.parametrize(("again", "expected"), [(0.5, (3, 1)), (0.75, (3, 1)), (1, (3, 2))])
def test_a_resume_from_before_the_best_keeps_it_until_it_is_beaten(simulation, again, expected):
    class Unrepeatable(Scorer):
        def rewarded(self, group):
            return scoring(0, 0.25, 0.25, again if self.notes["deaths"] else 0.75, 0).rewarded(self, group)

    simulation.run(*EVALUATED, "steps=4", "checkpoint.every=2", scorer=Unrepeatable, learner=dying("learn", 4))
    assert simulation.notes["learned"] == [1, 2, 3, 4, 3, 4]
    assert (best_of(simulation).version, best_of(simulation).attempt) == expected


def test_an_export_that_fails_leaves_the_last_best_and_saves_the_step(simulation):
    class Failing(Exporting):
        async def export(self, folder):
            await super().export(folder)
            if self.learned == 2:
                raise PacelineError("There is no room.")

    with pytest.raises(PacelineError, match="no room"):
        simulation.run(*EVALUATED, "steps=3", scorer=scoring(0, 0.25, 0.5, 0), learner=Failing)
    assert best_of(simulation).version == 1 and simulation.notes["saves"] == [2]


def test_a_resume_that_adds_the_setting_begins_at_its_checkpoint_and_names_a_better_version(simulation, caplog):
    roles = {"scorer": scoring(0, 0.75, 0.5, 0.25), "learner": Exporting}
    simulation.run(*EVALUATED[1:], "steps=2", **roles)
    simulation.run(*EVALUATED, "steps=3", **roles)
    assert best_of(simulation).version == 2
    describe_best(RunFolder(load_config(str(simulation.folder / "config.yaml"))))
    assert "Version 1 has the highest eval/reward in metrics.jsonl" in caplog.text


def test_a_resume_whose_scores_cannot_be_compared_with_the_best_is_refused(simulation):
    simulation.run(*EVALUATED, "eval.prompts=6", "steps=1", scorer=scoring(0, 0.5), learner=Exporting)

    def check(*changes):
        config = load_config(str(simulation.folder / "config.yaml"), *changes)
        check_stored_best(load_inputs(config), RunFolder(config))

    check("eval.every=5", "steps=9", "rollout.temperature=0.5")
    for change in ("eval.prompts=3", "eval.temperature=0.5", "checkpoint.best=reward/mean", "rollout.stop_strings=END"):
        with pytest.raises(PacelineError, match=f"holds version 1, .* another {change.partition('=')[0]}"):
            check(change)

    # transformers would load this file, and not those that the index lists.
    (simulation.folder / "best" / "model.safetensors").touch()
    with pytest.raises(PacelineError, match=r"holds model\.safetensors, which checkpoint\.best did not write"):
        check()


def test_a_run_that_starts_over_keeps_nothing_of_its_earlier_starting_model(simulation):
    class OutOfMemory(Exporting):
        async def export(self, folder):
            await super().export(folder)
            Path(folder, "adapter").mkdir()
            Path(folder, "adapter", "adapter_config.json").touch()

        async def learn(self, groups):
            raise PacelineError("There is no memory.")

    with pytest.raises(PacelineError, match="no memory"):
        simulation.run(*EVALUATED, "steps=1", "model.lora_rank=4", scorer=scoring(0.75), learner=OutOfMemory)
    assert (simulation.folder / "best" / "adapter").exists()
    simulation.run(*EVALUATED, "steps=1", scorer=scoring(0.25, 0.5), learner=Exporting)
    assert best_of(simulation).version == 1 and not (simulation.folder / "best" / "adapter").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["checkpoint.best=eval/rewrad"], r"Did you mean eval/reward\?"),
        (["checkpoint.best=rewards/digit"], r"Did you mean rewards/digits\?"),
        (["checkpoint.best=eval/accuracy"], "Set rewards.correctness"),
        (["checkpoint.best=eval/pass@4", "rewards.correctness=digits"], "eval.samples above 1"),
        (["checkpoint.best=eval/reward", "eval.prompts=0"], "needs evaluations"),
        (["checkpoint.best=loss"], "highest value. Name one such as: eval/reward, "),
        (["checkpoint.best=teacher_kl"], "the one with the highest value"),
        (["checkpoint.best=reward/first_draw"], "not a score that this run measures"),
        (["checkpoint.best=reward/mean", "rl.max_lag=1"], "no single version at rl.max_lag=1"),
    ],
)
def test_a_metric_that_cannot_choose_a_version_is_refused_at_the_start(tiny, tmp_path, settings, message):
    with pytest.raises(PacelineError, match=message):
        load_inputs(load_config(*toy_task(tmp_path, tiny()), *settings))


@pytest.mark.parametrize("metric", ["eval/pass@3", "eval/accuracy_low", "eval/rewards/digits", "logged/anything"])
def test_a_score_that_the_run_measures_is_accepted(tiny, tmp_path, metric, caplog):
    sampled = "rewards.correctness=digits", "eval.samples=3", "eval.temperature=1"
    load_inputs(load_config(*toy_task(tmp_path, tiny()), *sampled, f"checkpoint.best={metric}"))
    assert ("only the first and the last version" in caplog.text) == metric.startswith("eval/")


def test_each_named_source_offers_the_scores_that_it_will_have(tiny, tmp_path):
    rows, rewards = tmp_path / "rows.jsonl", tmp_path / "rewards.py"
    task = [setting for setting in toy_task(tmp_path, tiny()) if not setting.startswith("data.")]
    task += [f"data.{setting}.{name}={rows}" for setting in ("train", "eval") for name in ("sums", "chat")]
    task += [f"rewards.functions={rewards}:digits,{rewards}:starts_with_digit", "rewards.correctness=starts_with_digit"]
    task += ["rewards.sources.starts_with_digit=sums"]
    inputs = load_inputs(load_config(*task))
    episode = Episode((5,), (-1.0,), 0, "stop", reward=1.0, rewards={"digits": 1.0, "starts_with_digit": 1.0})
    groups = [Group(ticket, prompt, (episode,)) for ticket, prompt in enumerate(inputs.held_out)]
    measured = score_metrics(groups) | evaluation_metrics(groups, inputs.config.rewards)

    def check(metric):
        config = load_config(*task, f"checkpoint.best={metric}")
        check_best_metric(config, {"data.train": inputs.train, "data.eval": inputs.held_out}, [])

    for metric in ("eval/sums/accuracy", "eval/chat/reward", "eval/accuracy", "reward/chat/mean"):
        assert measured[metric] == 1
        check(metric)
    refused = {
        "eval/chat/accuracy": "or use eval/chat/reward",
        "eval/sum/accuracy": "Did you mean eval/sums/accuracy",
        "eval/chat/rewards/starts_with_digit": "not a score",
    }
    for metric, message in refused.items():
        assert metric not in measured
        with pytest.raises(PacelineError, match=message):
            check(metric)
