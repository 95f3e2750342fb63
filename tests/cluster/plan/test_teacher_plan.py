"""Where the plan seats a teacher, and what it counts for it."""

from dataclasses import replace

import jax
import pytest

from cluster.plan.hardware import declared_hardware
from cluster.plan.layout import Seat
from cluster.plan.memory import teacher_memory
from cluster.plan.remedy import checked_plan
from cluster.plan.timing.step import step_time
from learner.gradient import Program
from learner.objective import Objective
from learner.programs import Programs
from paceline import PacelineError
from policy.attention import row_shape
from policy.families.known import KNOWN
from policy.parameters import elements
from policy.sharding import make_mesh
from tests import manifests
from tests.plans import LLAMA, workload

STUDENT, LARGE = "meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-70B-Instruct"
HOST = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1"
TWO_HOSTS = "cluster.accelerator=tpu7x", "cluster.topology=2x2x2"
GROUP = *HOST, "cluster.sampler_topology=2x2x1"


def planned(*settings, teacher=KNOWN[STUDENT]):
    asked = replace(workload("teacher.name=t", *settings, arch=KNOWN["Qwen/Qwen3-0.6B"]), teacher=teacher)
    return asked, checked_plan(asked, declared_hardware(asked.cluster))


@pytest.mark.parametrize(
    ("settings", "seat", "samplers", "chips"),
    [
        ((), Seat(0, range(2, 3)), 1, 3),
        (("cluster.placement=fused",), Seat(0, range(1, 2)), 1, 2),
        (HOST, Seat(0, range(3, 4)), 1, 4),
        ((*HOST, "cluster.learner_chips=1", "cluster.teacher_chips=2"), Seat(0, range(2, 4)), 1, 4),
        ((*HOST, "cluster.placement=fused"), Seat(0, range(3, 4)), 1, 4),
        (TWO_HOSTS, Seat(1, range(3, 4)), 3, 8),
        ((*TWO_HOSTS, "cluster.placement=fused", "cluster.teacher_chips=4"), Seat(1, range(4)), 1, 8),
        (GROUP, Seat(1, range(4)), 4, 12),
        ((*GROUP, "cluster.learner_chips=2"), Seat(0, range(3, 4)), 4, 8),
        (("cluster.accelerator=gpu", "cluster.topology=1x2"), Seat(0, range(1, 2)), 1, 2),
        (("cluster.accelerator=gpu", "cluster.topology=1x8", "cluster.samplers=2"), Seat(0, range(7, 8)), 2, 7),
    ],
    ids=str,
)
def test_the_teacher_has_chips_of_its_own(settings, seat, samplers, chips):
    _, plan = planned(*settings)
    assert (plan.roles["teacher"], len(plan.layout.samplers), plan.chips_held) == ((seat,), samplers, chips)
    used = [(one.host, chip) for seats in plan.roles.values() for one in seats for chip in one.chips]
    assert len(used) == len(set(used))


@pytest.mark.parametrize("hardware", [TWO_HOSTS, GROUP])
def test_scaling_does_not_move_it(hardware):
    assert len({planned(*hardware, f"cluster.samplers={count}")[1].layout.teacher for count in (1, 2, 3)}) == 1


def test_it_gets_the_fewest_chips_that_hold_it_and_its_host_gets_room_for_its_files():
    v5p = "cluster.accelerator=v5p", "cluster.topology=2x2x2"
    _, plan = planned(*v5p, teacher=KNOWN[LARGE])
    assert plan.layout.teacher == Seat(1, range(2, 4))
    assert plan.needs[1].disk > 2 * elements(KNOWN[LARGE]) > plan.needs[0].disk
    with pytest.raises(PacelineError, match=r"(?s)The teacher needs 1\d\d.\d GiB.*works: .*cluster.teacher_chips=[24]"):
        planned(*v5p, "cluster.teacher_chips=1", teacher=KNOWN[LARGE])


def test_one_chip_is_refused_with_a_larger_slice():
    with pytest.raises(PacelineError, match=r"(?s)The teacher needs 1 chip of its own.*works: cluster.topology=2x2"):
        planned("cluster.accelerator=v6e", "cluster.topology=1x1")


def test_its_time_adds_to_a_step_and_falls_with_its_chips():
    batch = *TWO_HOSTS, "rl.prompts_per_step=64", "cluster.samplers=2"
    on_one, on_two = (step_time(*planned(*batch, f"cluster.teacher_chips={chips}")) for chips in (1, 2))
    assert on_one.seconds == pytest.approx(on_one.sampling + on_one.teaching + on_one.learning + on_one.sync)
    asked, plan = planned(*batch)
    at_peak_s = 2 * elements(asked.teacher) * asked.episodes * asked.rollout.max_new_tokens / (plan.chip.tflops * 1e12)
    assert at_peak_s < on_one.teaching < 5 * at_peak_s
    assert 0.5 * on_one.teaching <= on_two.teaching < on_one.teaching


def test_the_memory_estimate_covers_the_compiled_program():
    arch, tokens = replace(LLAMA, hidden=256, mlp=1024, vocab=4096, layers=4), 512
    mesh = make_mesh(jax.devices()[:1], 1)
    program = Program(arch, mesh, "float32", row_shape("xla", tokens, 256, 256), 1.0, Objective(), remat=False)
    compiled = Programs(arch, mesh, "float32", None, None).lower_measure(program).compile().memory_analysis()
    real = compiled.argument_size_in_bytes + compiled.temp_size_in_bytes
    assert real <= teacher_memory(arch, "cpu", "float32", devices=1, tokens=tokens, rows=1).peak < 2 * real


def test_manifests_ask_for_its_host_and_refuse_a_folder_that_the_pods_cannot_see(tiny):
    def sampler_hosts(*settings):
        layout = *GROUP, "cluster.samplers=4", "cluster.max_samplers=8", "rollout.tensor_parallel=2"
        *_, job = manifests.objects(manifests.unchecked("llama3.1-8b-v7x", *layout, *settings))
        (group,) = (one for one in manifests.cluster_spec(job)["workerGroupSpecs"] if one["groupName"] == "samplers")
        return group["replicas"], group["maxReplicas"]

    assert sampler_hosts(f"teacher.name={LARGE}") == tuple(hosts + 1 for hosts in sampler_hosts())
    with pytest.raises(PacelineError, match=r"teacher.name=.* is a folder of this machine"):
        sampler_hosts(f"teacher.name={tiny()}")
