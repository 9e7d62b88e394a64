import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oddgrid.vlm.products import matmul

SHAPES = [((2, 5, 3), (3, 7)), ((5, 7), (7, 3)), ((4,), (4, 4))]


def gradients(product, argnums=(0, 1)):
    return jax.jit(jax.grad(lambda x, kernel: jnp.sin(product(x, kernel)).sum(), argnums))


def operands(shapes):
    return tuple(np.random.default_rng(seed).normal(size=shape).astype(np.float32) for seed, shape in enumerate(shapes))


@pytest.mark.parametrize("shapes", SHAPES)
def test_matmul_has_the_derivatives_of_a_plain_product_in_both_modes(shapes):
    given = operands(shapes)
    ours, plain = ([*gradients(one)(*given), *jax.jvp(one, given, given)] for one in (matmul, jnp.matmul))
    for own, wanted in zip(ours, plain, strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-5)


@pytest.mark.parametrize("shapes", SHAPES[:2])
def test_only_a_cpu_transposes_a_factor_in_memory(shapes):
    traced = gradients(matmul).trace(*operands(shapes))
    has_barrier = {
        platform: "optimization_barrier" in traced.lower(lowering_platforms=(platform,)).as_text()
        for platform in ("cpu", "cuda", "tpu")
    }
    assert has_barrier == {"cpu": True, "cuda": False, "tpu": False}


@pytest.mark.parametrize("shapes", SHAPES[:2])
def test_a_frozen_kernel_costs_no_product(shapes):
    assert len(re.findall("dot_general", gradients(matmul, 0).lower(*operands(shapes)).as_text())) == 2
