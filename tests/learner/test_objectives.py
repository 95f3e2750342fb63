"""Compares each objective with real TRL's. Two updates on the same episodes make the ratio, clip and KL all act."""

import numpy as np
import pytest

from tests.tiny import assert_trees_close, by_name, make_learner, note_gradients
from tests.trl_peer import LONGEST, on_policy_groups, tool_groups, train_trl

RATE, EPSILON = 3e-3, 1e-4
"""With its usual epsilon, Adam turns a gradient's last bit into a whole step where it is near 0."""
CASES = {
    "grpo": ({}, {"loss_type": "dapo"}),
    "dapo": ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True}),
    "dr_grpo": ({"algorithm": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        {"algorithm": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ({"algorithm": "cispo", "clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
    "rloo": ({"algorithm": "rloo"}, {"kind": "RLOO"}),
    "TRL's grpo": (
        {"aggregation": "sequence_mean", "kl_weight": 0.3, "mask_cut_off": True, "clip_low": 0.1, "clip_high": 0.1},
        {
            "loss_type": "grpo",
            "beta": 0.3,
            "use_bias_correction_kl": False,
            "mask_truncated_completions": True,
            "epsilon": 0.1,
        },
    ),
    "batch scaling and a weighted KL": (
        {"advantage_scaling": "batch", "kl_weight": 0.3, "kl_times_ratio": True, "ratio_level": "sequence"},
        {
            "scale_rewards": "batch",
            "beta": 0.3,
            "use_bias_correction_kl": True,
            "importance_sampling_level": "sequence",
        },
    ),
}


@pytest.fixture(scope="module", params=[on_policy_groups, tool_groups], ids=["one turn", "tools"])
def groups(tiny, request):
    return request.param(tiny())


@pytest.mark.parametrize(("ours", "theirs"), CASES.values(), ids=CASES)
def test_loss_and_gradient_are_trls(tiny, tmp_path, groups, ours, theirs):
    optimizer = {"learning_rate": RATE, "max_grad_norm": 1e6}
    common = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "num_generations": 4, "beta": 0}
    common |= {"num_iterations": 2, "max_steps": 2, "temperature": 0.7, "max_completion_length": LONGEST}
    common |= {"adam_epsilon": EPSILON, "lr_scheduler_type": "constant"}
    losses, expected, _ = train_trl(tiny(), groups, tmp_path / "trl", **common | optimizer | theirs)

    optimizer |= {"epsilon": EPSILON}
    learner = make_learner(
        tiny(), tmp_path / "ours", 2, ours | {"passes": 2}, optimizer, max_new_tokens=LONGEST, micro_batch_tokens=40
    )
    gradients = note_gradients(learner)
    metrics = learner.learn(groups).metrics
    assert metrics["clipped"] > 0
    assert metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-3, abs=1e-5)
    for gradient, wanted, tolerance in zip(gradients, expected, (1e-5, 1e-4), strict=True):
        assert_trees_close(
            by_name(learner, gradient), wanted, tolerance * max(np.abs(x).max() for x in wanted.values())
        )
