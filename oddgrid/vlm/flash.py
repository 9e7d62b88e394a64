"""Flash attention: splash on TPU and cuDNN on GPU. Neither ever holds a sequence's scores."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from oddgrid.vlm.segments import ranks, segment_by_segment

KERNELS = ("plain", "splash", "cudnn", "interpret")

_BLOCKS = (512, 256, 128)  # Larger ones are faster, and may need more padding.
_MOST_PADDING = 0.125
_CUDNN_MULTIPLE = 8  # Of a length. cuDNN has no gradient at odd ones, and reads a mask in rows of 16 bytes.
_AMPERE = 8.0  # On older cards, such as the T4 and the V100, cuDNN's attention fails while it is compiled.


def kernel_for(devices: Sequence[jax.Device]) -> str:
    """Give it the devices that the program is for, which under `--plan` are not this machine's."""
    platform = devices[0].platform
    if platform == "gpu" and min(map(_compute_capability, devices)) < _AMPERE:
        return "plain"
    return {"tpu": "splash", "gpu": "cudnn"}.get(platform, "plain")


def _compute_capability(device: jax.Device) -> float:
    """An AMD card gives a name such as gfx942, and has no cuDNN."""
    named = str(getattr(device, "compute_capability", ""))
    return float(named) if named[:1].isdecimal() else 0.0


def flash_attention(
    q: Float[Array, "batch length heads width"],
    k: Float[Array, "batch length key_heads width"],
    v: Float[Array, "batch length key_heads width"],
    causal: bool,
    segments: Int[Array, "batch length"] | None,
    kernel: str,
) -> Float[Array, "batch length heads width"] | None:
    """None if there is no kernel, or it refuses these shapes or this dtype."""
    if kernel == "plain":
        return None
    batch, length = q.shape[:2]
    block = _block(length, kernel)
    extra = -length % block
    q, k, v = (_padded(x, block) for x in (q, k, v))
    if segments is None and extra and not causal:  # Causal attention hides the padding by itself.
        segments = jnp.zeros((batch, length), jnp.int32)
    if segments is not None:
        segments = jnp.pad(segments, ((0, 0), (0, extra)), constant_values=-1)
    if kernel == "cudnn":
        out = _cudnn(q, k, v, causal, segments)
    else:
        out = _splash(q, k, v, causal, segments, block, interpret=kernel == "interpret")
    return None if out is None else out[:, :length]


def masked_flash_attention(
    q: Float[Array, "batch queries heads width"],
    k: Float[Array, "batch keys key_heads width"],
    v: Float[Array, "batch keys key_heads width"],
    visible: Bool[Array, "batch queries keys"],
    kernel: str,
) -> Float[Array, "batch queries heads width"] | None:
    """As `flash_attention`. One mask serves all the heads, and splash skips the blocks that it hides."""
    if kernel == "plain":
        return None
    _, queries, keys = visible.shape
    blocks = _block(queries, kernel), _block(keys, kernel)
    visible = jnp.pad(visible, ((0, 0), (0, 0), (0, -keys % blocks[1])))
    visible = jnp.pad(visible, ((0, 0), (0, -queries % blocks[0]), (0, 0)), mode="edge")  # No query may see nothing.
    q, k, v = _padded(q, blocks[0]), _padded(k, blocks[1]), _padded(v, blocks[1])

    def by_cudnn(q: Array, k: Array, v: Array) -> Array:
        # cuDNN skips the keys past a length, but none that only the mask hides.
        seen = jnp.max(visible.any(axis=1) * jnp.arange(1, k.shape[1] + 1), axis=1)
        lengths = jnp.full_like(seen, q.shape[1])
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=visible[:, None],
            query_seq_lengths=lengths,
            key_value_seq_lengths=seen,
            implementation="cudnn",
        )

    def by_splash(row: tuple[Array, ...]) -> Array:
        *qkv, mask = row
        return _splash_row(_splash_kernel(mask[None], *blocks, interpret=kernel == "interpret"), *qkv)

    out = _unless_refused(by_cudnn, q, k, v) if kernel == "cudnn" else jax.lax.map(by_splash, (q, k, v, visible))
    return None if out is None else out[:, :queries]


def _block(length: int, kernel: str) -> int:
    """What the kernel needs a length to be a multiple of."""
    if kernel == "cudnn":
        return _CUDNN_MULTIPLE
    return next((size for size in _BLOCKS if -length % size <= _MOST_PADDING * length), _BLOCKS[-1])


def _padded(x: Float[Array, "batch length heads width"], block: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % block), (0, 0), (0, 0)))


def _splash(
    q: Array, k: Array, v: Array, causal: bool, segments: Array | None, block: int, *, interpret: bool
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    mask: Any = splash.CausalMask((length, length)) if causal else splash.FullMask((length, length))
    kernel = _splash_kernel(splash.MultiHeadMask([mask] * heads), block, block, interpret=interpret)
    if segments is None:
        return jax.vmap(lambda *qkv: _splash_row(kernel, *qkv))(q, k, v)

    def attend(row: tuple[Array, ...]) -> Array:
        q, k, v, own = row
        skipping = kernel if causal else _within_segments(kernel, own, block)
        return _splash_row(skipping, q, k, v, splash.SegmentIds(own, own))

    return jax.lax.map(attend, (q, k, v, segments))


def _splash_kernel(mask: Any, query_block: int, key_block: int, *, interpret: bool) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    blocks: dict[str, Any] = {f"block_{size}": query_block for size in ("q", "q_dkv", "q_dq")}
    blocks |= {f"block_{size}": key_block for size in ("kv", "kv_compute", "kv_dkv", "kv_dkv_compute", "kv_dq")}
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=splash.BlockSizes(**blocks), interpret=interpret)
    # Under `jit` this flag is traced, which the kernel cannot take. All that it does with it is to name a scope.
    return _with_plans(kernel, lambda plan: plan._replace(is_dynamic_mask=None))


def _with_plans(kernel: Any, change: Callable[[Any], Any]) -> Any:
    """A plan says which blocks one of the kernel's three passes visits."""
    plans = kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info
    return type(kernel)(*map(change, plans), **kernel.kwargs)


def _splash_row(kernel: Any, q: Array, k: Array, v: Array, segment_ids: Any = None) -> Array:
    return kernel(*(x.swapaxes(0, 1) for x in (q * q.shape[-1] ** -0.5, k, v)), segment_ids).swapaxes(0, 1)


def _within_segments(kernel: Any, segments: Int[Array, " length"], block: int) -> Any:
    """Makes a kernel with a full mask skip the pairs of blocks that share no segment. By itself it only masks them."""
    by_block = ranks(segments[None]).reshape(-1, block)
    first, last = by_block[:, 0], by_block[:, -1]
    overlap = (first[:, None] <= last) & (first <= last[:, None])
    return _with_plans(kernel, lambda plan: plan._replace(block_mask=plan.block_mask * overlap))


def _cudnn(q: Array, k: Array, v: Array, causal: bool, segments: Array | None) -> Array | None:
    def kernel(q: Array, k: Array, v: Array, lengths: Array | None = None) -> Array:
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=causal, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation="cudnn"
        )

    def attend(q: Array, k: Array, v: Array) -> Array:
        return kernel(q, k, v) if segments is None else segment_by_segment(kernel, q, k, v, segments)

    return _unless_refused(attend, q, k, v)


def _unless_refused(attend: Callable[[Array, Array, Array], Array], q: Array, k: Array, v: Array) -> Array | None:
    try:
        return attend(q, k, v)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        if jax.default_backend() == "gpu":
            warnings.warn(f"cuDNN refuses this attention, so the plain one runs: {error}", stacklevel=1)
        return None
