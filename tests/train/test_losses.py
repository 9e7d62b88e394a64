import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddgrid.train import Objective, Scores, group_advantages
from oddgrid.train.step import loss_sums
from tests.helpers import vectors


def means(name, logp, old_logp, reference_logp, advantages, lengths, **keys):
    mask, objective = jnp.arange(logp.shape[-1]) < lengths[..., None], Objective(name, **keys).resolved()
    per_token = (jnp.where(mask, own, 0) for own in (logp, old_logp, reference_logp, jnp.ones_like(logp)))
    scores = Scores(*per_token, advantages[..., None], mask, advantages, 0 * logp)
    return {
        key: total / divisor for key, (total, divisor) in loss_sums(scores, objective.algorithm(), objective).items()
    }


@pytest.mark.parametrize("vector", vectors("oddgrid_grpo", "loss"), ids=lambda vector: vector["id"])
def test_conformance(vector):
    advantages = group_advantages(jnp.array(vector["rewards"]))
    logps = (jnp.array(vector[key]) for key in ("logp", "old_logp", "ref_logp"))
    sums = means(vector["objective"], *logps, advantages, jnp.array(vector["lengths"]), kl_weight=0)
    expected = vector["expected"]
    np.testing.assert_allclose(advantages, expected["advantages"], atol=1e-5)
    assert sums["loss"] == pytest.approx(expected["policy_loss"], abs=1e-5)
    assert sums["kl"] == pytest.approx(expected["kl"], abs=1e-5)


@given(st.floats(0, 1, width=32), st.sampled_from([3, 7]))
def test_a_flat_group_gets_exactly_zero(reward, replies):
    assert not group_advantages(jnp.full((1, replies), reward)).any()


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_extremes_and_padding_leave_the_gradient_finite(name):
    logp = jnp.array([[[-300.0, -0.1, -jnp.inf], [-0.1, jnp.nan, -1e9]]])
    other = jnp.array([[[-0.1, -300.0, 0.0], [-400.0, 0.0, jnp.inf]]])

    def loss(logp):
        return means(name, logp, other, other, jnp.array([[1.0, -1.0]]), jnp.array([[2, 1]]))["loss"]

    value, gradient = jax.value_and_grad(loss)(logp)
    assert np.isfinite(value) and np.isfinite(gradient).all()


def test_dr_grpo_divides_by_the_limit_and_an_entropy_bonus_lowers_the_loss():
    logp, advantages, lengths = jnp.zeros((1, 3, 10)), jnp.array([[1.0, -1.0, 5.0]]), jnp.array([[2, 6, 0]])
    assert means("dr_grpo", logp, logp, logp, advantages, lengths)["loss"] == pytest.approx((6 - 2) / 20)
    assert means("grpo", logp, logp, logp, advantages, lengths, entropy_weight=0.1)["loss"] == pytest.approx(0.5 - 0.1)
