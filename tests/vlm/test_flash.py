import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oddgrid.vlm import VLM, Bucket, Compute, Prompt, TokenTree, collate, score, score_tree
from oddgrid.vlm.attention import self_attention, tree_attention
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.flash import flash_attention
from tests.helpers import noise_image

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs an accelerator")
KERNELS = [("interpret", jnp.float32, 1e-4), pytest.param("cudnn", jnp.bfloat16, 0.1, marks=on_gpu)]

_SEGMENTS = np.arange(150) // np.array([[70], [200]])
_VISIBLE = np.arange(102) < np.array([[102], [40]])
_REAL = np.pad(_VISIBLE, ((0, 0), (0, 48)), constant_values=True)[..., None, None]
CASES = {
    "tower": lambda *qkv, kernel: self_attention(*qkv, segments=_SEGMENTS, kernel=kernel),
    "tiles": lambda *qkv, kernel: self_attention(*qkv, kernel=kernel),
    "prefill": lambda *qkv, kernel: self_attention(*qkv, causal=True, kernel=kernel),
    "tree": lambda *qkv, kernel: tree_attention(*qkv, _VISIBLE, np.full((2, 48), 48), kernel) * _REAL,
}


@pytest.mark.filterwarnings("error:cuDNN refuses")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("kernel", "dtype", "tolerance"), KERNELS)
def test_values_and_gradients_match_plain_attention(case, kernel, dtype, tolerance):
    q, weights = jax.random.normal(jax.random.key(0), (2, 2, 150, 4, 64), dtype)
    k, v = jax.random.normal(jax.random.key(1), (2, 2, 150, 2, 64), dtype)
    assert flash_attention(q, k, v, False, None, kernel) is not None, "the kernel must be what runs"

    def run(kernel):
        out, back = jax.vjp(lambda *qkv: CASES[case](*qkv, kernel=kernel), q, k, v)
        return out, *back(weights.astype(out.dtype))

    for found, expected in zip(jax.jit(lambda: run(kernel))(), jax.jit(lambda: run("plain"))(), strict=True):
        np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("kernel", ["interpret", "cudnn"])
def test_a_model_scores_alike_with_a_kernel_or_where_it_is_refused(tiny, kernel):
    """cuDNN refuses float32, and any CPU."""
    model, replies = tiny.model(), np.random.default_rng(0).integers(7, 200, (2, 3, 4))
    images = [noise_image(40, 16)], [noise_image(16, 24, 1), noise_image(8, 8, 2)]
    batch = collate([tiny.processor.encode("Which?", own) for own in images], tiny.config)
    flash = VLM.with_weights(dataclasses.replace(model.config, compute=Compute(attention=kernel)), model.weights())
    np.testing.assert_allclose(jax.jit(score)(flash, batch, replies), jax.jit(score)(model, batch, replies), atol=1e-4)


def test_a_trees_gradient_lowers_for_a_tpu_with_kernels_and_nothing_as_large_as_the_prompts_square():
    config = dataclasses.replace(known_config("Qwen/Qwen3-VL-2B-Instruct"), compute=Compute("bfloat16", True, "splash"))
    batch = collate([Prompt(np.zeros(2, np.int32), (), Bucket(0, 2))], config, Bucket(64, 7001))
    tree = TokenTree.of([[(5, 6), (5, 7)]], nodes=1024, replies=3, tokens=512)
    gradient = jax.jit(jax.grad(lambda model: score_tree(model, batch, tree)[0].sum()))
    program = gradient.trace(VLM(config)).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in program and not re.search(r"[<x][78]\d{3}x[78]\d{3}x", program)
