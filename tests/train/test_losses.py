import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddgrid.train import Objective, group_advantages, loss_sums
from tests.helpers import vectors


@pytest.mark.parametrize("vector", vectors("oddgrid_grpo", "loss"), ids=lambda vector: vector["id"])
def test_conformance(vector):
    advantages = group_advantages(jnp.array(vector["rewards"]))
    logps = (jnp.array(vector[key]) for key in ("logp", "old_logp", "ref_logp"))
    sums = loss_sums(*logps, advantages, jnp.array(vector["lengths"]), Objective(vector["objective"]))
    expected = vector["expected"]
    np.testing.assert_allclose(advantages, expected["advantages"], atol=1e-5)
    assert sums.policy / sums.weight == pytest.approx(expected["policy_loss"], abs=1e-5)
    assert sums.kl / sums.weight == pytest.approx(expected["kl"], abs=1e-5)


@given(st.floats(0, 1, width=32), st.sampled_from([3, 7]))
def test_a_flat_group_gets_exactly_zero(reward, replies):
    assert not group_advantages(jnp.full((1, replies), reward)).any()


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_extremes_and_padding_leave_the_gradient_finite(name):
    logp = jnp.array([[[-300.0, -0.1, -jnp.inf], [-0.1, jnp.nan, -1e9]]])
    other = jnp.array([[[-0.1, -300.0, 0.0], [-400.0, 0.0, jnp.inf]]])

    def loss(logp):
        sums = loss_sums(logp, other, other, jnp.array([[1.0, -1.0]]), jnp.array([[2, 1]]), Objective(name))
        return sums.policy + sums.kl

    value, gradient = jax.value_and_grad(loss)(logp)
    assert np.isfinite(value) and np.isfinite(gradient).all()
