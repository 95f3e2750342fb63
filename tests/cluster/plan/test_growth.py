"""The numbers of samplers that `cluster.max_samplers` allows."""

from dataclasses import replace

import pytest

from cluster.plan.description import as_record, as_text
from cluster.plan.growth import sampler_counts
from cluster.plan.hardware import declared_hardware
from cluster.plan.planner import make_plan
from policy.base.errors import PacelineError
from tests.plans import LAPTOP, plan, workload

pytestmark = pytest.mark.usefixtures("installed")

V7X = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1"
GROUP = *V7X, "cluster.sampler_topology=2x2x1"
GPUS = "cluster.accelerator=gpu", "cluster.topology=1x8"


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ([], (1,)),
        (["cluster.samplers=2", "cluster.max_samplers=4"], (2, 3, 4)),
        ([*GPUS, "cluster.samplers=2", "cluster.max_samplers=4"], (2, 3, 4)),
        ([*GROUP, "cluster.max_samplers=12"], (4, 8, 12)),
        ([*GROUP, "cluster.samplers=3", "cluster.max_samplers=8"], (3, 4, 8)),
        ([*GROUP, "rollout.tensor_parallel=8", "cluster.max_samplers=3"], (1, 2, 3)),
        ([*GROUP, "cluster.samplers=3", "cluster.max_samplers=3"], (3,)),
    ],
)
def test_tpus_come_in_whole_hosts_and_other_samplers_one_by_one(settings, counts):
    planned = plan(LAPTOP, *settings)
    assert sampler_counts(planned.hardware, workload(*settings).cluster, planned.layout) == counts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["cluster.placement=fused", "cluster.max_samplers=2"], "needs cluster.placement=split"),
        (["cluster.samplers=3", "cluster.max_samplers=2"], "is below cluster.samplers=3"),
        ([*GROUP, "cluster.max_samplers=2"], "cluster.samplers=auto, which comes to 4 here"),
        ([*GROUP, "cluster.max_samplers=10"], "each holds 4 samplers. Use 8 or 12"),
        ([*GROUP, "cluster.max_samplers=6"], r"Use 8\."),
        ([*V7X, "cluster.samplers=1", "cluster.max_samplers=2"], "Set cluster.sampler_topology"),
        ([*GPUS, "cluster.samplers=1", "cluster.max_samplers=5"], "more than fit beside the learner"),
    ],
)
def test_a_maximum_that_cannot_work_is_refused_with_a_change_that_does(settings, message):
    with pytest.raises(PacelineError, match=f"(?s)cluster.max_samplers=.*{message}.*\nThis change works: cluster."):
        plan(LAPTOP, *settings)


def test_an_evaluation_ignores_the_maximum():
    evaluation = replace(workload("cluster.placement=fused", "cluster.max_samplers=2"), learner_holds="model")
    assert make_plan(evaluation, declared_hardware(evaluation.cluster)).layout.placement == "fused"


def test_the_plan_says_how_far_the_run_may_grow():
    settings = *GROUP, "cluster.max_samplers=12"
    asked, planned = workload(*settings), plan(LAPTOP, *settings)
    assert "from 4 to 12, in whole hosts. The run then holds up to 16 chips" in as_text(asked, planned)
    assert as_record(asked, planned, None)["samplers"]["max_samplers"] == 12
