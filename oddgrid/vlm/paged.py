"""Attention from each row's newest token to its keys and values, which lie in pages: JAX's kernels, and a plain one."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from oddgrid.vlm.attention import HIDDEN
from oddgrid.vlm.products import float32_product

Queries = Float[Array, "rows heads width"]
Pages = Float[Array, "key_heads pages page_tokens width"]
Tables = Int[Array, "rows table"]
Lengths = Int[Array, " rows"]

_TPU_LANES, _TPU_BLOCK = 128, 512
_GPU_BLOCK, _GPU_PROGRAMS, _GPU_SPLITS = 64, 1024, 16
# A CPU gathers this many tokens of a few rows at a time, so that they are still in its cache when they are used.
_CPU_BLOCK, _CPU_GATHERED = 64, 2**18
_PLAIN_BLOCK = 512


def paged_attention(q: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, kernel: str) -> Queries:
    """Row r sees the first `lengths[r]` tokens of the pages `tables[r]`. A table's length is a power of two."""
    width = q.shape[-1]
    inputs = q * width**-0.5, keys, values, tables, lengths
    if kernel == "cudnn" and q.dtype != jnp.float32 and width >= 16 and width.bit_count() == 1:
        return on_gpu(*inputs)
    if kernel in ("splash", "interpret") and width % _TPU_LANES == 0:
        return on_tpu(*inputs, interpret=kernel == "interpret")
    with jax.named_scope("plain"):
        return jax.lax.platform_dependent(*inputs, cpu=_on_cpu, default=functools.partial(_plain, block=_PLAIN_BLOCK))


def on_gpu(
    q: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, *, interpret: bool = False
) -> Queries:
    from jax.experimental.pallas.ops.gpu import paged_attention as kernels

    key_heads, _, page_tokens, _ = keys.shape
    # Few rows would leave most of the card idle, so each row's pages are then divided among several programs.
    wanted = max(_GPU_PROGRAMS // (len(q) * key_heads), 1)
    return kernels.paged_attention(
        q,
        keys,
        values,
        tables,
        lengths,
        pages_per_compute_block=max(_GPU_BLOCK // page_tokens, 1),
        k_splits=min(1 << (wanted.bit_length() - 1), _GPU_SPLITS, tables.shape[1]),
        num_warps=4,
        interpret=interpret,
    )


def on_tpu(
    q: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, *, interpret: bool = False
) -> Queries:
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.tpu import paged_attention as kernels

    block = min(max(_TPU_BLOCK // keys.shape[2], 1), tables.shape[1])
    with tpu.force_tpu_interpret_mode() if interpret else contextlib.nullcontext():
        return kernels.paged_attention(q, keys, values, lengths, tables, pages_per_compute_block=block)


def _on_cpu(q: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths) -> Queries:
    """Rows of like lengths go together, so that few tokens are read for nothing."""
    most = max(_CPU_GATHERED // (_CPU_BLOCK * len(keys) * q.shape[-1]), 1)
    order = jnp.argsort(lengths).reshape(-1, math.gcd(len(q), 1 << (most.bit_length() - 1)))

    def attend(rows: Int[Array, " some"]) -> Queries:
        return _plain(q[rows], keys, values, tables[rows], lengths[rows], block=_CPU_BLOCK)

    return jax.lax.map(attend, order).reshape(q.shape)[jnp.argsort(order.ravel())]


def _plain(q: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, *, block: int) -> Queries:
    """An online softmax over `block` tokens at a time, which stops at the end of the longest row."""
    key_heads, _, page_tokens, width = keys.shape
    pages = min(max(block // page_tokens, 1), tables.shape[1])
    block, grouped = pages * page_tokens, q.reshape(len(q), key_heads, -1, width)

    def add_block(number: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, out = so_far
        own = jax.lax.dynamic_slice_in_dim(tables, number * pages, pages, axis=1)
        k, v = (
            x[jnp.arange(key_heads)[:, None], own[:, None]].reshape(-1, key_heads, block, width) for x in (keys, values)
        )
        visible = number * block + jnp.arange(block) < lengths[:, None]
        scores = jnp.where(visible[:, None, None], float32_product("rhgd,rhkd->rhgk", grouped, k), HIDDEN)
        peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        attended = float32_product("rhgk,rhkd->rhgd", weights.astype(v.dtype), v)
        return peak, fade * total + weights.sum(axis=-1, keepdims=True), fade * out + attended

    zeros = jnp.zeros(grouped.shape, jnp.float32)
    nothing = zeros[..., :1] + HIDDEN, zeros[..., :1], zeros
    _, total, out = jax.lax.fori_loop(0, -(-lengths.max() // block), add_block, nothing)
    return (out / total).astype(q.dtype).reshape(q.shape)
