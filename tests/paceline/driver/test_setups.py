import pytest

from paceline import load_config
from paceline.driver.inputs import load_inputs
from paceline.driver.setups import evaluation_setups, training_setups
from tests.plans import LAPTOP, plan
from tests.runs import toy_task

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("has_experts", "arguments", "replays"),
    [(True, [], True), (True, ["learner.replay_routing=false"], False), (False, [], False)],
)
def test_samplers_report_their_experts_only_if_the_learner_replays_them(
    tiny, tmp_path, has_experts, arguments, replays
):
    folder = tiny("qwen3_moe", **EXPERTS) if has_experts else tiny()
    inputs = load_inputs(load_config(*toy_task(tmp_path, folder), *arguments))
    planned = plan(LAPTOP, arch=inputs.model.architecture)
    setups = training_setups(inputs, planned, str(tmp_path), start=0, attempt=0)
    assert setups.learner.replays == setups.sampler.returns_routing == replays
    assert not evaluation_setups(inputs, planned, None, version=0).sampler.returns_routing
