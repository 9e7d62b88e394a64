import dataclasses
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oddgrid.vlm import VLM, Bucket, Compute, Prompt, TokenTree, collate, generate, score, score_tree
from oddgrid.vlm.attention import masked_attention, self_attention, tree_attention
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.flash import flash_attention, kernel_for
from tests.helpers import noise_image

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs an accelerator")
KERNELS = [("interpret", jnp.float32, 1e-4), pytest.param("cudnn", jnp.bfloat16, 0.1, marks=on_gpu)]

_SEGMENTS = np.arange(150) // np.array([[70], [200]])
_VISIBLE = np.arange(102) < np.array([[102], [40]])
_REAL = np.pad(_VISIBLE, ((0, 0), (0, 48)), constant_values=True)[..., None, None]
_ENDS = np.array([np.arange(48) // 16 * 16 + 16, np.full(48, 48)])
_MASK = (np.random.default_rng(0).random((2, 37, 150)) < 0.5) & (np.arange(150) < 131)
CASES = {
    "tower": lambda *qkv, kernel: self_attention(*qkv, segments=_SEGMENTS, kernel=kernel),
    "tiles": lambda *qkv, kernel: self_attention(*qkv, kernel=kernel),
    "prefill": lambda *qkv, kernel: self_attention(*qkv, causal=True, kernel=kernel),
    "chunk": lambda q, *kv, kernel: masked_attention(q[:, :37], *kv, jnp.asarray(_MASK), kernel),
    "tree": lambda *qkv, kernel: tree_attention(*qkv, _VISIBLE, _ENDS, kernel) * _REAL,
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
        return out, *back(weights[:, : out.shape[1]].astype(out.dtype))

    for found, expected in zip(jax.jit(lambda: run(kernel))(), jax.jit(lambda: run("plain"))(), strict=True):
        np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=tolerance, rtol=tolerance)


@pytest.fixture
def emulated_cudnn(monkeypatch):
    """Runs the calls that cuDNN would get with JAX's reference for it. What lies past the lengths is made NaN."""
    real, calls = jax.nn.dot_product_attention, []

    def emulate(q, k, v, *, implementation, query_seq_lengths, **options):
        calls.append(implementation)
        out = real(q, k, v, query_seq_lengths=query_seq_lengths, **options)
        past = False if query_seq_lengths is None else jnp.arange(q.shape[1]) >= query_seq_lengths[:, None]
        return jnp.where(jnp.asarray(past)[..., None, None], jnp.nan, out)

    monkeypatch.setattr(jax.nn, "dot_product_attention", emulate)
    yield
    assert set(calls) == {"cudnn"}


@pytest.mark.parametrize("case", ["tower", "chunk", "tree"])
def test_the_calls_for_cudnn_give_plain_attentions_values_and_gradients(emulated_cudnn, case):
    test_values_and_gradients_match_plain_attention(case, "cudnn", jnp.float32, 1e-4)


def test_a_kernel_that_refuses_leaves_the_work_to_plain_attention():
    assert flash_attention(*jnp.ones((3, 1, 8, 2, 64)), False, None, "cudnn") is None  # It takes no float32.


@pytest.mark.parametrize(
    ("card", "kernel"), [("7.0", "plain"), ("7.5", "plain"), ("gfx942", "plain"), ("12.0", "cudnn")]
)
def test_cudnn_is_only_for_cards_that_have_it(card, kernel):
    assert kernel_for([types.SimpleNamespace(platform="gpu", compute_capability=card)]) == kernel


def test_splash_skips_the_blocks_between_images_and_gives_the_same(monkeypatch):
    monkeypatch.setattr("oddgrid.vlm.flash._BLOCKS", (128,))
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 384, 1, 64))
    segments = np.arange(384)[None] // np.array([[100]])

    def run(kernel, v):
        return jax.vjp(lambda *qkv: self_attention(*qkv, segments=segments, kernel=kernel), q, k, v)

    (found, back), (expected, true_back) = run("interpret", v), run("plain", v)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), (found, back(q)), (expected, true_back(q)))
    # A block that is only masked still multiplies its values by 0.
    assert np.isfinite(run("interpret", v.at[:, 256:].set(jnp.nan))[0][:, :128]).all()


def test_the_largest_overview_lowers_for_cuda_with_nothing_as_large_as_its_patches_square(monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_000)
    config = dataclasses.replace(known_config("Qwen/Qwen3-VL-8B-Instruct"), compute=Compute("bfloat16", True, "cudnn"))
    batch = collate([Prompt(np.zeros(2, np.int32), (), Bucket(0, 2))], config, Bucket(16_384, 16_641))
    tree = TokenTree.of([[(5, 6), (5, 7)]], nodes=1024, replies=3, tokens=512)
    gradient = jax.jit(jax.grad(lambda model, *inputs: score_tree(model, *inputs)[0].sum()))
    program = gradient.trace(VLM(config), batch, tree).lower(lowering_platforms=("cuda",)).as_text()
    sides = [sorted(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<(\d+(?:x\d+)+)x", program))]
    assert "fmhaSoftmaxBackward" in program and any(own[-1] == 65_536 for own in sides)
    assert max(own[-2] for own in sides) < 16_384


@pytest.mark.parametrize("kernel", ["interpret", "cudnn"])
def test_a_model_scores_alike_with_a_kernel(tiny, kernel, request):
    if kernel == "cudnn":
        request.getfixturevalue("emulated_cudnn")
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


def test_the_engines_programs_lower_for_a_tpu_with_kernels_and_float32_keeps_its_precision():
    config = dataclasses.replace(known_config("Qwen/Qwen3-VL-2B-Instruct"), compute=Compute(attention="splash"))
    config = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, layers=2))
    batch = collate([Prompt(np.zeros(2, np.int32), (), Bucket(0, 2))], config, Bucket(64, 300))
    with jax.default_matmul_precision(None):
        program = generate.trace(VLM(config), batch, max_tokens=8).lower(lowering_platforms=("tpu",)).as_text()
    assert "paged_flash_attention" in program and program.count("splash_mha") >= 2
    products = re.findall(r"stablehlo.dot_general.*", program)
    assert products and all("precision = [HIGHEST, HIGHEST]" in product for product in products)
