"""Plans for nodes that exist only as Ray would describe them."""

from dataclasses import replace

from cluster.chips import CHIPS, slice_of
from cluster.plan.hardware import find_hardware
from cluster.plan.remedy import checked_plan
from paceline import load_config
from paceline.driver.planning import workload_for
from policy.families.llama import Llama
from policy.families.qwen2 import Qwen2
from policy.families.qwen3 import Qwen3
from policy.families.rope import Rope

LLAMA, QWEN2, QWEN3 = (
    family(2, 64, 32, 8, 2, 64, 128, 4096, False, 1e-6, Rope(1e4)) for family in (Llama, Qwen2, Qwen3)
)
SMOL = replace(LLAMA, heads=9, kv_heads=3)
LAPTOP = [{"Resources": {"CPU": 2}, "Labels": {}}]


def tpus(accelerator, topology, name="a", role=None, chips=None):
    whole = slice_of(CHIPS[accelerator], topology)
    labels = {"accelerator-type": whole.chip.ray_label, "tpu-topology": topology, "tpu-slice-name": name}
    labels = {f"ray.io/{key}": value for key, value in labels.items()}
    if role:
        labels["paceline/role"] = role
    chips = chips or whole.chips_per_host
    return [{"Resources": {"TPU": chips}, "Labels": labels}] * (whole.chips // chips)


def gpus(*hosts, kind="A100"):
    return [{"Resources": {"GPU": count}, "Labels": {"ray.io/accelerator-type": kind}} for count in hosts]


def workload(*arguments, arch=LLAMA, longest_prompt=512):
    return workload_for(load_config("model.name=m", "data.train=d", *arguments), arch, longest_prompt)


def plan(nodes, *arguments, **options):
    asked = workload(*arguments, **options)
    return checked_plan(asked, find_hardware(asked.cluster, nodes))
