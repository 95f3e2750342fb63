"""Which nodes the environment actors get, and that nothing else gets theirs."""

import asyncio
import logging
import time

import pytest

from cluster.hosts.environment_hosts import EnvironmentHosts
from cluster.plan.layout import AWAY_FROM_CHIPS
from tests.hosts import Machines, tpu_variables
from tests.manifests import objects, unchecked
from tests.plans import LAPTOP, plan, tpus, workload

RESOURCES = {
    "head": {},
    "learner": {"CPU": 100, "TPU": 4},
    "sampler": {"CPU": 100, "TPU": 4},
    "cpu 1": {"CPU": 8},
    "cpu 2": {"CPU": 8},
}


def node(name, resources=None, labels=None):
    names = {"NodeID": name.encode().hex().ljust(56, "0"), "NodeManagerHostname": name, "NodeManagerAddress": "::1"}
    return names | {"Resources": resources or RESOURCES[name], "Labels": labels or {}}


@pytest.mark.parametrize(
    ("present", "chosen", "note"),
    [
        (list(RESOURCES), ["cpu 1", "cpu 2", "cpu 1"], None),
        (["head", "learner", "sampler"], ["sampler"] * 3, "share a host with chips, sampler"),
        (["learner", "head"], ["head"] * 3, None),
        (["learner"], ["learner"] * 3, "share the learner's host, learner"),
    ],
)
def test_without_labels_they_keep_as_far_from_the_learner_as_they_can(present, chosen, note, caplog):
    hosts, nodes = EnvironmentHosts(), list(map(node, present))
    with caplog.at_level(logging.INFO, "paceline"):
        claims = [hosts.claim(nodes, [node("learner")["NodeID"]], grows=False) for _ in chosen]
    assert [claim["scheduling_strategy"].node_id for claim in claims] == [node(name)["NodeID"] for name in chosen]
    assert [note in message for message in caplog.messages] == ([True] if note else [])


@pytest.mark.parametrize(("grows", "cpus"), [(False, 0), (True, 2)])
def test_labelled_nodes_take_them_all_and_cpus_are_claimed_only_to_add_nodes(grows, cpus):
    nodes = [node("cpu 1"), node("small", {"CPU": 2}, {"paceline/role": "environments"})]
    claim = EnvironmentHosts().claim(nodes, [], grows)
    assert (claim["label_selector"], claim["num_cpus"]) == ({"paceline/role": "environments"}, cpus)


@pytest.mark.cluster
def test_on_a_real_cluster_they_have_their_pods_to_themselves_and_one_more_adds_a_pod():
    import ray
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    from actors.runtime import Runtime
    from actors.trial import score_once
    from cluster.hosts.reservation import Reservation

    class Probe:
        # Without `async`, Ray would start a thread for each of the many calls that our actors may have open.
        async def node(self):
            return ray.get_runtime_context().get_node_id()

    class Launched(Exception):
        pass

    class TellsItsOptions(Runtime):
        def launch(self, actor_class, options):
            raise Launched(options)

    probes = []

    def launch(options):
        probes.append(Runtime().launch(Probe, options))
        return probes[-1].node.remote()

    def node_for(options):
        return ray.get(launch(options), timeout=120)

    settings = "env.tools=python", "cluster.check_memory=false", "rollout.engine=jax"
    on_tpus = Reservation(plan(tpus("tpu7x", "2x2x1"), *settings), workload(*settings).cluster)
    on_cpus = plan(LAPTOP, *settings)
    with pytest.raises(Launched) as trial:
        asyncio.run(score_once(TellsItsOptions(), None, None, 1))
    manifest = objects(unchecked("llama3.1-8b-v7x", "env.tools=python", kind="raycluster", namespace="rl"))[-1]
    group = manifest["spec"]["workerGroupSpecs"][-1]

    with Machines(RAY_raylet_start_wait_time_s="120") as machines:
        machines.head("--include-dashboard=false")
        machines.tpu_host(**tpu_variables("tpu7x", "2x2x1", "own"))
        with ray.init(machines.address, logging_level="ERROR"):
            (head,) = (node["NodeID"] for node in ray.nodes() if "TPU" not in node["Resources"])
            asyncio.run(on_tpus.reserve())
            assert node_for(on_tpus.claim(AWAY_FROM_CHIPS, in_gang=False)) == head

            # The head's labels count on whichever node they stand.
            labels = group["labels"] | manifest["spec"]["headGroupSpec"]["labels"]
            cpus = f"--num-cpus={group['rayStartParams']['num-cpus']}"
            machines.ray_start(f"--address={machines.address}", cpus, labels=labels)
            (pod,) = (node["NodeID"] for node in ray.nodes() if "paceline/role" in node["Labels"])
            elsewhere = Reservation(on_cpus, workload().cluster)
            sampler = elsewhere.claim(on_cpus.layout.samplers[0], in_gang=False)
            scorer = elsewhere.claim(on_cpus.roles["scorer"][0], in_gang=False)
            # Only the pod has so many CPUs, so it is not chance that keeps these off it.
            others = [launch(options | {"num_cpus": 2}) for options in (sampler, scorer, trial.value.args[0])]
            assert ray.wait(others, timeout=3)[0] == []
            for probe in probes[-3:]:
                ray.kill(probe)
            assert node_for(scorer) != pod
            assert node_for(on_tpus.claim(AWAY_FROM_CHIPS, in_gang=False)) == pod

            launch(on_tpus.claim(AWAY_FROM_CHIPS, in_gang=False))
            client, deadline = ray._raylet.GcsClient(machines.address), time.monotonic() + 60
            pending = []
            while [asked.request.resources_bundle["CPU"] for asked in pending] != [4]:
                assert time.monotonic() < deadline, pending
                time.sleep(0.2)
                pending = get_cluster_resource_state(client).pending_resource_requests
    groups = AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(manifest), skip_content_hash=True)
    request = SchedulingRequest(True, groups.get_node_type_configs(), 50, resource_requests=pending)
    launched = ResourceDemandScheduler().schedule(request).to_launch
    assert [(launch.instance_type, launch.count) for launch in launched] == [("environments", 1)]
