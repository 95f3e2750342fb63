"""Whole runs whose episodes have several turns, on one real Ray head."""

import pytest

from paceline import PacelineError
from tests.agents import lookup_task
from tests.runs import episodes, weights
from tests.tiny import assert_trees_close


@pytest.mark.faults
def test_with_a_deterministic_environment_a_resumed_run_equals_an_unbroken_one(ray_head, tool_caller, tmp_path):
    # There are four times as many episodes as slots, so histories leave the engine and come back.
    task = *lookup_task(tmp_path, tool_caller), "rollout.concurrent_episodes=4", "eval.temperature=1", "eval.every=2"
    task = *task, f"teacher.name={tool_caller}"
    unbroken = ray_head.train(*task, "steps=4", "run_name=unbroken")
    assert all(row["turns"] > 2 and row["grad_norm"] > 0 for row in unbroken.metrics[1:])
    # The teacher is the starting model, so at first it agrees with every sampled token, on both sides of a reply.
    for episode in episodes(unbroken.folder, "episodes/1"):
        assert episode["teacher_logprobs"] == pytest.approx(episode["logprobs"], abs=1e-4)

    ray_head.train(*task, "steps=2")
    resumed = ray_head.train(*task, "steps=4", "cluster.environments=2", "cluster.placement=fused")
    assert_trees_close(weights(resumed.folder), weights(unbroken.folder), 0)
    for name in [*(f"episodes/{step}" for step in range(1, 5)), "eval/4"]:
        assert episodes(resumed.folder, name) == episodes(unbroken.folder, name)

    with (tmp_path / "directory.py").open("a") as file:
        file.write("NUMBERS['Ann'] = 4\n")
    with pytest.raises(PacelineError, match=r"other code in env\.factory"):
        ray_head.train(*task, "steps=5")


@pytest.mark.vllm
def test_on_vllm_later_turns_agree_with_the_learner_across_a_swap(ray_head, tool_caller, tmp_path):
    settings = "rollout.engine=vllm", "rl.max_lag=1", "steps=6", "eval.prompts=0", "rl.max_policy_gap=1e-3"
    result = ray_head.train(
        *lookup_task(tmp_path, tool_caller), *settings, "rollout.concurrent_episodes=4", patches="vllm_on_cpu"
    )
    assert all(row["turns"] > 2 and row["policy_gap/checked"] < 1e-4 for row in result.metrics)
    recorded = [episode for step in range(1, 7) for episode in episodes(result.folder, f"episodes/{step}")]
    assert any(len({version for _, version in episode["segments"]} - {None}) > 1 for episode in recorded)
