"""Attention within a sequence, and from many replies to the one prompt that they share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from oddgrid.vlm.flash import Pattern, flash_attention

# Finite, so that a row of padding, which may see nothing, gives no NaN.
_HIDDEN = -1e30
# Queries are attended this many at a time, which keeps memory linear in the sequence's length.
_QUERY_BLOCK = 1024
# With more scores than this per head, a CPU is several times faster on one head at a time: they stay in cache.
_CACHED_SCORES = 256 * 256


def self_attention(
    q: Float[Array, "batch length heads width"],
    k: Float[Array, "batch length key_heads width"],
    v: Float[Array, "batch length key_heads width"],
    *,
    causal: bool = False,
    segments: Int[Array, "batch length"] | None = None,
    kernel: str = "plain",
) -> Float[Array, "batch length heads width"]:
    """Grouped-query attention. With `segments`, a position sees only those of its own segment."""
    if (out := flash_attention(q, k, v, Pattern(causal), segments, kernel)) is not None:
        return out
    batch, length, key_heads, width = k.shape
    # One row per key head of each sequence, with the queries of its group end to end.
    queries, keys, values = (x.swapaxes(1, 2).reshape(batch * key_heads, -1, width) for x in (q * width**-0.5, k, v))
    heads = queries, keys, values, None if segments is None else jnp.repeat(segments, key_heads, axis=0)

    def attend(head: tuple[Any, ...]) -> Array:
        return _one_head(*head, causal=causal)

    if queries.shape[1] * length <= _CACHED_SCORES:
        out = jax.vmap(attend)(heads)
    else:
        in_turn = functools.partial(jax.lax.map, jax.checkpoint(attend))
        out = jax.lax.platform_dependent(heads, cpu=in_turn, default=jax.vmap(attend))
    return out.reshape(batch, -1, length, width).swapaxes(1, 2)


def _one_head(
    q: Float[Array, "queries width"],
    k: Float[Array, "length width"],
    v: Float[Array, "length width"],
    segments: Int[Array, " length"] | None,
    *,
    causal: bool,
) -> Float[Array, "queries width"]:
    def attend(queries: Array, places: Array) -> Array:
        scores = jnp.einsum("qd,kd->qk", queries, k, preferred_element_type=jnp.float32)
        if causal:
            scores = jnp.where(places[:, None] >= jnp.arange(len(k)), scores, _HIDDEN)
        if segments is not None:
            scores = jnp.where(segments[places, None] == segments, scores, _HIDDEN)
        return jax.nn.softmax(scores).astype(v.dtype) @ v

    if len(q) <= _QUERY_BLOCK:
        return attend(q, jnp.arange(len(q)) % len(k))
    count = -(-len(q) // _QUERY_BLOCK)
    blocks = jnp.minimum(jnp.arange(count * -(-len(q) // count)), len(q) - 1).reshape(count, -1)
    out = jax.lax.map(jax.checkpoint(lambda rows: attend(q[rows], rows % len(k))), blocks)
    return out.reshape(-1, v.shape[1])[: len(q)]


PromptKV = tuple[Float[Array, "prompts key_heads width length"], Float[Array, "prompts key_heads length width"]]


def as_prompt_kv(
    k: Float[Array, "prompts length key_heads width"], v: Float[Array, "prompts length key_heads width"]
) -> PromptKV:
    """In the order that the products read them, so that decoding does not transpose them at every token."""
    return k.transpose(0, 2, 3, 1), v.swapaxes(1, 2)


def reply_attention(
    q: Float[Array, "prompts replies new heads width"],
    prompt_kv: PromptKV,
    prompt_visible: Bool[Array, "prompts length"],
    reply_kv: tuple[Float[Array, "prompts replies tokens key_heads width"], ...],
    reply_visible: Bool[Array, "new tokens"],
) -> Float[Array, "prompts replies new heads width"]:
    """Each reply sees its own tokens and its prompt, whose keys and values are not copied per reply."""
    (prompt_k, prompt_v), (reply_k, reply_v) = prompt_kv, reply_kv
    key_heads, width, length = prompt_k.shape[1:]
    grouped = q.reshape(*q.shape[:3], key_heads, -1, width) * width**-0.5
    to_prompt = jnp.einsum("prqhgd,phdk->phrgqk", grouped, prompt_k, preferred_element_type=jnp.float32)
    to_reply = jnp.einsum("prqhgd,prkhd->phrgqk", grouped, reply_k, preferred_element_type=jnp.float32)
    scores = jnp.concatenate(
        [
            jnp.where(prompt_visible[:, None, None, None, None], to_prompt, _HIDDEN),
            jnp.where(reply_visible, to_reply, _HIDDEN),
        ],
        axis=-1,
    )
    weights = jax.nn.softmax(scores).astype(q.dtype)
    out = jnp.einsum("phrgqk,phkd->prqhgd", weights[..., :length], prompt_v)
    out += jnp.einsum("phrgqk,prkhd->prqhgd", weights[..., length:], reply_v)
    return out.reshape(q.shape)


def shared_prompt_attention(
    q: Float[Array, "prompts row heads width"],
    k: Float[Array, "prompts row key_heads width"],
    v: Float[Array, "prompts row key_heads width"],
    prompt_visible: Bool[Array, "prompts length"],
    tokens: int,
    kernel: str = "plain",
) -> Float[Array, "prompts row heads width"]:
    """Causal attention over rows that each hold a padded prompt, and then its replies of `tokens` tokens."""
    count, length = prompt_visible.shape
    real = jnp.pad(prompt_visible, ((0, 0), (0, q.shape[1] - length)), constant_values=True).astype(jnp.int32)
    if (out := flash_attention(q, k, v, Pattern(causal=True, prompt=length, reply=tokens), real, kernel)) is not None:
        return out
    prompt_q, prompt_k, prompt_v = (x[:, :length] for x in (q, k, v))
    own_q, own_k, own_v = (x[:, length:].reshape(count, -1, tokens, *x.shape[2:]) for x in (q, k, v))
    within = self_attention(prompt_q, prompt_k, prompt_v, causal=True)
    after = reply_attention(
        own_q, as_prompt_kv(prompt_k, prompt_v), prompt_visible, (own_k, own_v), jnp.tri(tokens, dtype=bool)
    )
    return jnp.concatenate([within, after.reshape(count, -1, *q.shape[2:])], axis=1)
