from dataclasses import replace

import pytest

from cluster.manifests.job import Job, worker_groups
from cluster.manifests.options import Options
from paceline.driver.planning import plan_for_nodes
from policy.base.errors import PacelineError
from tests.plans import LAPTOP, gpus, plan, tpus, workload

pytestmark = pytest.mark.usefixtures("installed")

V7X = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1"
GROUP = *V7X, "cluster.sampler_topology=2x2x1"


def joined(nodes, *arguments):
    return plan_for_nodes(workload(*arguments), LAPTOP + nodes, private=False)


@pytest.mark.parametrize(
    ("nodes", "arguments", "message"),
    [
        (
            tpus("v6e", "2x4", chips=4),
            ["cluster.accelerator=v6e", "cluster.topology=2x4"],
            r"asks for a v6e 2x4 slice \(1 host of 8 chips\), and the cluster has 2 hosts with TPU: 4 ",
        ),
        (tpus("v6e", "2x4"), ["cluster.accelerator=v6e", "cluster.topology=2x2"], "of 4 chips.* 1 host with TPU: 8"),
        (tpus("tpu7x", "2x2x2"), V7X, "of a 2x2x2 slice"),
        (tpus("v5p", "2x2x1"), V7X, "TPU-V5P"),
        (gpus(2), ["cluster.topology=1x4"], "1 host of 4 GPUs, and the cluster has 1 host with GPU: 2"),
    ],
)
def test_hosts_of_another_kind_are_refused_even_where_more_may_join(nodes, arguments, message):
    with pytest.raises(PacelineError, match=message):
        joined(nodes, *arguments, "cluster.wait_minutes=5")


@pytest.mark.parametrize(
    ("nodes", "arguments"),
    [
        ([], V7X),
        (tpus("tpu7x", "2x2x2")[:1], ["cluster.topology=2x2x2"]),
        (tpus("tpu7x", "2x2x1"), GROUP),
        (tpus("tpu7x", "2x2x1"), [*GROUP, "cluster.topology=2x2x2"]),
        (tpus("tpu7x", "2x2x1", role="samplers"), V7X),
    ],
)
def test_missing_hosts_are_waited_for_only_where_they_can_come(nodes, arguments, monkeypatch):
    with pytest.raises(PacelineError, match=r"set cluster\.wait_minutes if hosts are still to join"):
        joined(nodes, *arguments)
    with pytest.raises(PacelineError, match="asks for"):
        plan_for_nodes(workload(*arguments, "cluster.wait_minutes=5"), LAPTOP + nodes, private=True)
    patient = joined(nodes, *arguments, "cluster.wait_minutes=5")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    assert joined(nodes, *arguments) == patient


def test_a_cluster_from_our_manifests_is_known_before_it_has_a_tpu():
    meant, options = plan(LAPTOP, *GROUP), Options(image="image", max_samplers=8)
    job = Job("job", options, tuple(worker_groups(meant.hardware, meant.layout, meant.needs, options, scales_to=4)))
    head = [{"Resources": {}, "Labels": job.head_labels}]
    assert joined(head) == meant
    assert joined(head, "cluster.samplers=8").layout.sampler_hosts == 2
    assert joined(head, "cluster.placement=fused").hardware == replace(meant.hardware, sampler_host=None)
    assert joined(head, "cluster.accelerator=cpu").chip.name == "cpu"
    for more in (["cluster.samplers=9"], ["cluster.topology=2x2x2"]):
        with pytest.raises(PacelineError, match=r"can grow to no more than .* for samplers, 2 × "):
            joined(head, *more)


def test_what_is_not_installed_is_said(installed, caplog):
    installed.clear()
    assert joined(gpus(1)).chip.name == "cpu"
    assert "cuda extra" in caplog.text
    with pytest.raises(PacelineError, match="Install the tpu extra"):
        joined(tpus("tpu7x", "2x2x1"))
