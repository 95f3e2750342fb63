import jax
import numpy as np
import pytest
import torch

from learner.config import RLConfig
from learner.loss import policy_loss


@pytest.mark.parametrize("bound", [None, 1.1, 3.0])
def test_the_dual_clip_is_that_of_its_paper(bound):
    random = np.random.default_rng(0)
    log_ratio, advantages = random.normal(size=(2, 200)).astype(np.float32)
    objective = RLConfig(dual_clip=bound).objective

    def total(log_ratio):
        return policy_loss(objective, log_ratio, jax.numpy.exp(log_ratio), advantages)[0].sum()

    loss, gradient = jax.jit(jax.value_and_grad(total))(log_ratio)

    # Ye et al. 2020, equation 5.
    theirs, advantage = torch.tensor(log_ratio, requires_grad=True), torch.tensor(advantages)
    gain = torch.minimum(theirs.exp() * advantage, theirs.exp().clamp(0.8, 1.2) * advantage)
    if bound:
        gain = torch.where(advantage < 0, torch.maximum(gain, bound * advantage), gain)
    (-gain.sum()).backward()
    assert float(loss) == pytest.approx(-gain.sum().item(), rel=1e-5)
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-5)


def test_a_dual_clip_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match=r"rl\.dual_clip is for"):
        RLConfig(algorithm="cispo", dual_clip=3)
