"""Flash attention: splash on TPU and cuDNN on GPU. Neither ever holds a sequence's scores."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from oddgrid.vlm.segments import segment_by_segment

KERNELS = ("plain", "splash", "cudnn", "interpret")

_BLOCKS = (512, 256, 128)  # Larger ones are faster, and may need more padding.
_MOST_PADDING = 0.125
_AMPERE = 8.0  # On older cards, such as the T4 and the V100, cuDNN's attention fails while it is compiled.


def kernel_for(platform: str) -> str:
    """Give it the platform that the program is for, which under `--plan` is not this machine's."""
    if platform == "gpu" and min(map(_compute_capability, jax.local_devices())) < _AMPERE:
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
    if kernel == "cudnn":
        return _cudnn(q, k, v, causal, segments)
    batch, length = q.shape[:2]
    block = next((size for size in _BLOCKS if -length % size <= _MOST_PADDING * length), _BLOCKS[-1])
    extra = -length % block
    q, k, v = (jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))) for x in (q, k, v))
    if segments is None and not causal:  # Causal attention hides the padding by itself.
        segments = jnp.zeros((batch, length), jnp.int32)
    if segments is not None:
        segments = jnp.pad(segments, ((0, 0), (0, extra)), constant_values=-1)
    return _splash(q, k, v, causal, segments, block, interpret=kernel == "interpret")[:, :length]


def _splash(
    q: Array, k: Array, v: Array, causal: bool, segments: Array | None, block: int, *, interpret: bool
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = q.shape
    mask: Any = splash.CausalMask((length, length)) if causal else splash.FullMask((length, length))
    sizes = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{size}": block for size in sizes}
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=splash.BlockSizes(**blocks), interpret=interpret
    )
    ids = None if segments is None else splash.SegmentIds(segments, segments)
    return jax.vmap(attend)(*(x.swapaxes(1, 2) for x in (q * width**-0.5, k, v)), ids).swapaxes(1, 2)


def _cudnn(q: Array, k: Array, v: Array, causal: bool, segments: Array | None) -> Array | None:
    def kernel(q: Array, k: Array, v: Array, lengths: Array | None = None) -> Array:
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=causal, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation="cudnn"
        )

    def attend(q: Array, k: Array, v: Array) -> Array:
        return kernel(q, k, v) if segments is None else segment_by_segment(kernel, q, k, v, segments)

    try:
        # Its backward pass has limits of its own, which would otherwise show only once it is too late to fall back.
        jax.eval_shape(jax.grad(lambda *qkv: attend(*qkv).sum(), argnums=(0, 1, 2)), q, k, v)
        return attend(q, k, v)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        if jax.default_backend() == "gpu":
            warnings.warn(f"cuDNN refuses this attention, so the plain one runs: {error}", stacklevel=1)
        return None
