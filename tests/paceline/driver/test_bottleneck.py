import pytest

from paceline import load_config
from paceline.driver.bottleneck import PHASES, bottleneck


@pytest.mark.parametrize(
    ("slowest", "fused", "samplers", "advice"),
    [
        ("sample", False, 1, "sampling, 64% of a step. Add samplers: paceline scale quickstart samplers=2"),
        ("sample", False, 3, "samplers=4"),
        ("sample", False, 4, "rl.max_lag=1"),
        ("sample", True, 1, "cluster.placement=split"),
        ("score", True, 1, "paceline scale quickstart scorers=2"),
        ("teacher", False, 1, "cluster.teacher_chips"),
        ("learn", False, 1, "cluster.learner_chips"),
        ("sync", False, 1, "rl.max_lag=1"),
    ],
)
def test_the_bottleneck_comes_with_the_setting_to_change(slowest, fused, samplers, advice):
    row = {phase: 7 if phase == f"time/{slowest}" else 1 for phase in PHASES}
    counts = {"samplers": samplers, "scorers": 1}
    assert advice in bottleneck(load_config("quickstart"), [row], fused, counts, lambda *_: True)


@pytest.mark.parametrize(("most", "advice"), [(3, "samplers=3"), (2, "cluster.sampler_topology")])
def test_no_count_is_advised_that_would_be_refused(most, advice):
    row, counts = {phase: phase == "time/sample" for phase in PHASES}, {"samplers": 2, "scorers": 1}
    assert advice in bottleneck(load_config("quickstart"), [row], False, counts, lambda _, count: count <= most)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["env.concurrent_episodes=16"], ["Episodes wait for env.concurrent_episodes=16. Resume with up to 32"]),
        (["rl.prompts_per_step=192"], ["wait for room in an environment", "quickstart-tools environments=3"]),
        ([], ["samplers=2", "rl.max_lag=1, so that more episodes are open", "environments=2"]),
        (["env.concurrent_episodes=32"], ["rl.max_lag=1 and more env.concurrent_episodes"]),
    ],
)
def test_with_environments_slow_sampling_may_be_slow_tools(settings, advice):
    row, counts = {phase: phase == "time/sample" for phase in PHASES}, {"samplers": 1, "scorers": 1, "environments": 1}
    text = bottleneck(load_config("quickstart-tools", *settings), [row], False, counts, lambda *_: True)
    assert [part for part in advice if part not in text] == []
