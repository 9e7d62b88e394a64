import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oddgrid.vlm.sampling import Draws, _least_in_nucleus, choose

least_in_nucleus = jax.jit(_least_in_nucleus)


def test_tokens_are_those_that_jax_would_draw_and_a_greedy_row_ignores_its_neighbours():
    logp, keys = (
        jnp.log(jnp.array([0, 0.3, 0.01, 0.09, 0, 0.2, 0.15, 0.05, 0.2])),
        jax.random.split(jax.random.key(0), 500),
    )
    expected = jax.vmap(lambda key: jax.random.categorical(jax.random.fold_in(key, 5), logp))(keys)
    samples = np.arange(500) % 5 > 0
    draws = Draws(jax.random.key_data(keys), np.float32(samples), np.ones(500, np.float32))
    found = jax.jit(choose)(jnp.tile(logp, (500, 1)), draws, np.full(500, 5))
    np.testing.assert_array_equal(found, np.where(samples, expected, 1))


@given(st.lists(st.integers(0, 50), min_size=8, max_size=8).filter(any), st.integers(0, 99))
def test_the_nucleus_is_the_fewest_likeliest_tokens_that_reach_top_p(counts, percent):
    ranked = np.sort(counts)[::-1]
    top_p = (percent * sum(counts) // 100 + 0.5) / sum(counts)  # Halfway between two sums, where no rounding decides.
    last = ranked[np.searchsorted(ranked.cumsum() / sum(counts), top_p)]
    logp = jnp.log(np.float32(counts) / sum(counts))
    least, none = least_in_nucleus(jnp.stack([logp, logp]), np.float32([top_p, 1]))
    assert (logp >= least).tolist() == [count >= last for count in counts] and none == -np.inf
