"""What tools and environments change in a plan."""

import re
from dataclasses import replace

import pytest

from actors.role_table import roles_for
from cluster.plan.description import as_record, as_text
from paceline import PacelineError, load_config
from paceline.doctor.setups import setups_for
from paceline.driver.planning import paper_workload, plan_for_chips, rescaled
from tests.families import family_shape
from tests.plans import LAPTOP, LLAMA, plan, tpus, workload

TOOLS = "env.tools=python"
BATCH = "rl.prompts_per_step=64", "rl.group_size=8", "rl.max_lag=1"
V7X = tpus("tpu7x", "2x2x1")
TOKEN_BYTES = 2 * LLAMA.layers * LLAMA.kv_heads * LLAMA.head_size * 2
"""The keys and values of one token, in bfloat16."""


def test_the_plan_shows_its_environments():
    settings = TOOLS, *BATCH, "cluster.environments=2"
    asked, planned = workload(*settings), plan(V7X, *settings)
    record = as_record(asked, planned, None)["environments"]
    assert (record["actors"], record["open_episodes"]) == (2, 512)
    assert "2 environments on CPUs" in as_text(asked, planned) and "Up to 512 episodes" in as_text(asked, planned)
    assert plan(V7X, TOOLS, *BATCH).environments == 4
    assert as_record(workload(), plan(V7X), None)["environments"] is None


@pytest.mark.parametrize(
    ("nodes", "engine", "tokens"),
    [
        # Each of two samplers keeps two caches of 16 answers. On a CPU, all episodes and their prompts are kept.
        (V7X, "jax", 2 * 2 * 16 * 256),
        (LAPTOP, "jax", 1024 * 256 + 128 * 512),
        (V7X, "vllm", 0),
    ],
)
def test_paused_conversations_count_as_host_memory(nodes, engine, tokens):
    sizes = "rollout.concurrent_episodes=16", "rollout.max_new_tokens=256", "model.dtype=bfloat16"
    settings = *BATCH, *sizes, f"rollout.engine={engine}"
    added = plan(nodes, TOOLS, *settings).needs[0].memory - plan(nodes, *settings).needs[0].memory
    assert added == tokens * TOKEN_BYTES


@pytest.mark.parametrize(
    ("nodes", "tokens", "sequences"), [(V7X, 2 * 2 * 16 * 256, 2 * 2 * 34), (LAPTOP, 327_680, 1152)]
)
def test_a_paused_conversation_has_keys_in_some_layers_and_memories_in_the_others(nodes, tokens, sequences):
    sizes = "rollout.concurrent_episodes=16", "rollout.max_new_tokens=256", "model.dtype=bfloat16"
    settings, arch = (*BATCH, *sizes, "rollout.engine=jax"), family_shape("qwen3.5-multimodal")
    with_tools, without = (plan(nodes, *settings, *tools, arch=arch).needs[0].memory for tools in ([TOOLS], []))
    keys_and_values, convolution, state = 2 * 2 * 16 * 2, 3 * 80 * 2, 4 * 8 * 12 * 4
    assert with_tools - without == 2 * (tokens * keys_and_values + sequences * (convolution + state))


def test_with_a_factory_the_remedy_may_be_shorter_prompts():
    nodes, arch = tpus("v5e", "2x2"), replace(LLAMA, layers=64, context=1 << 20)
    settings = "rollout.engine=jax", "rollout.concurrent_episodes=64"
    with pytest.raises(PacelineError) as refusal:
        plan(nodes, *settings, "env.factory=game.py:Game", arch=arch, longest_prompt=1 << 18)
    tokens = int(re.search(r"works: data.max_prompt_tokens=(\d+)", str(refusal.value))[1])
    assert plan(nodes, *settings, "env.factory=game.py:Game", arch=arch, longest_prompt=tokens).environments == 1
    with pytest.raises(PacelineError) as refusal:
        plan(nodes, *settings, TOOLS, arch=arch, longest_prompt=1 << 18)
    assert "max_prompt_tokens" not in str(refusal.value)


def test_no_more_environments_are_accepted_than_the_cluster_can_have_pods_for():
    offers = {"paceline/accelerator": "tpu7x", "paceline/topology": "2x2x1", "paceline/environments": "4"}
    nodes = [{"Resources": {}, "Labels": offers}]

    def asking_for(count):
        return workload(TOOLS, "rollout.engine=jax", f"cluster.environments={count}")

    old = plan_for_chips(asking_for(1), nodes, private=False, grows=True)
    assert rescaled(asking_for(4), old, nodes, grows=True).environments == 4
    with pytest.raises(PacelineError, match="can have 4 such pods"):
        rescaled(asking_for(5), old, nodes, grows=True)
    with pytest.raises(PacelineError, match="can have 4 such pods"):
        plan_for_chips(asking_for(5), nodes, private=False, grows=True)


def test_the_doctor_starts_an_engine_that_keeps_conversations_and_no_environment():
    config = load_config("quickstart-tools")
    asked = paper_workload(config)
    planned = plan_for_chips(asked, LAPTOP, private=False, grows=False)
    setups = setups_for(config, asked, planned)
    assert [role.name for role in roles_for(planned, setups, {})] == ["learner", "sampler"]
    assert planned.environments == 1 and setups.sampler.has_turns
