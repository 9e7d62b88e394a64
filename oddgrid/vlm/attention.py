"""Attention within a sequence, and from many replies to the one prompt that they share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Finite, so that a row of padding, which may see nothing, gives no NaN.
_HIDDEN = -1e30
# Longer sequences are attended a block of queries at a time, which keeps memory linear in their length.
_QUERY_BLOCK = 1024


def self_attention(
    q: Float[Array, "batch length heads width"],
    k: Float[Array, "batch length key_heads width"],
    v: Float[Array, "batch length key_heads width"],
    *,
    causal: bool = False,
    segments: Int[Array, "batch length"] | None = None,
) -> Float[Array, "batch length heads width"]:
    """Grouped-query attention. With `segments`, a position sees only those of its own segment."""
    batch, length, _, width = q.shape
    grouped = q.reshape(batch, length, k.shape[2], -1, width) * width**-0.5

    def attend(queries: Array, rows: Array) -> Array:
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", queries, k, preferred_element_type=jnp.float32)
        if causal:
            scores = jnp.where(rows[:, None] >= jnp.arange(length), scores, _HIDDEN)
        if segments is not None:
            same = segments[:, rows, None] == segments[:, None, :]
            scores = jnp.where(same[:, None, None], scores, _HIDDEN)
        return jnp.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores).astype(v.dtype), v)

    if length <= _QUERY_BLOCK:
        return attend(grouped, jnp.arange(length)).reshape(q.shape)
    count = -(-length // _QUERY_BLOCK)
    blocks = jnp.minimum(jnp.arange(count * -(-length // count)), length - 1).reshape(count, -1)
    out = jax.lax.map(jax.checkpoint(lambda rows: attend(grouped[:, rows], rows)), blocks)
    return jnp.moveaxis(out, 0, 1).reshape(batch, -1, *q.shape[2:])[:, :length]


def reply_attention(
    q: Float[Array, "prompts replies new heads width"],
    prompt_kv: tuple[Float[Array, "prompts length key_heads width"], ...],
    prompt_visible: Bool[Array, "prompts length"],
    reply_kv: tuple[Float[Array, "prompts replies tokens key_heads width"], ...],
    reply_visible: Bool[Array, "new tokens"],
) -> Float[Array, "prompts replies new heads width"]:
    """Each reply sees its own tokens and its prompt, whose keys and values are not copied per reply."""
    (prompt_k, prompt_v), (reply_k, reply_v) = prompt_kv, reply_kv
    length, key_heads, width = prompt_k.shape[1:]
    grouped = q.reshape(*q.shape[:3], key_heads, -1, width) * width**-0.5
    to_prompt = jnp.einsum("prqhgd,pkhd->phrgqk", grouped, prompt_k, preferred_element_type=jnp.float32)
    to_reply = jnp.einsum("prqhgd,prkhd->phrgqk", grouped, reply_k, preferred_element_type=jnp.float32)
    scores = jnp.concatenate(
        [
            jnp.where(prompt_visible[:, None, None, None, None], to_prompt, _HIDDEN),
            jnp.where(reply_visible, to_reply, _HIDDEN),
        ],
        axis=-1,
    )
    weights = jax.nn.softmax(scores).astype(q.dtype)
    out = jnp.einsum("phrgqk,pkhd->prqhgd", weights[..., :length], prompt_v)
    out += jnp.einsum("phrgqk,prkhd->prqhgd", weights[..., length:], reply_v)
    return out.reshape(q.shape)
