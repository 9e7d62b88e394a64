"""The paged kernels, in interpret mode, and the plain paged attention, each beside attention over whole arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oddgrid.vlm import paged

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="Triton needs an accelerator")
LENGTHS, HEADS, KEY_HEADS, WIDTH, PAGE = np.int32([1, 64, 65, 700]), 4, 2, 128, 64


def scaled(kernel):
    return lambda q, *others: kernel(q * WIDTH**-0.5, *others, interpret=True)


@pytest.mark.parametrize(
    ("attend", "dtype", "tolerance"),
    [
        pytest.param(functools.partial(paged.paged_attention, kernel="plain"), jnp.float32, 1e-5, id="plain"),
        pytest.param(functools.partial(paged.paged_attention, kernel="plain"), jnp.bfloat16, 0.03, id="plain-bfloat16"),
        # It keeps the cache in bfloat16, whatever it is given.
        pytest.param(functools.partial(paged.paged_attention, kernel="interpret"), jnp.bfloat16, 0.03, id="tpu"),
        pytest.param(scaled(paged.on_gpu), jnp.float32, 1e-5, id="gpu"),
        pytest.param(functools.partial(paged.paged_attention, kernel="cudnn"), jnp.bfloat16, 0.03, marks=on_gpu),
    ],
)
def test_rows_see_their_own_pages_up_to_their_lengths(attend, dtype, tolerance):
    random = np.random.default_rng(0)
    q = jnp.asarray(random.normal(size=(len(LENGTHS), HEADS, WIDTH)), dtype)
    keys, values = jnp.asarray(random.normal(size=(2, KEY_HEADS, 40, PAGE, WIDTH)), dtype)
    tables = random.integers(0, 40, (len(LENGTHS), 16), np.int32)
    k, v = (
        np.float32(x)[:, tables].reshape(KEY_HEADS, len(q), -1, WIDTH).transpose(1, 2, 0, 3) for x in (keys, values)
    )
    expected = jax.nn.dot_product_attention(np.float32(q)[:, None], k, v, key_value_seq_lengths=LENGTHS)[:, 0]
    np.testing.assert_allclose(np.float32(jax.jit(attend)(q, keys, values, tables, LENGTHS)), expected, atol=tolerance)
