"""Attention within a sequence, and from replies, or a tree of them, to the one prompt that they share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from oddgrid.vlm.flash import flash_attention
from oddgrid.vlm.products import float32_product, matmul, transposed
from oddgrid.vlm.trees import sees

# Finite, so that a row of padding, which may see nothing, gives no NaN.
_HIDDEN = -1e30
# Queries are attended this many at a time, which keeps memory linear in the sequence's length.
_QUERY_BLOCK = 1024
_NODE_BLOCK = 256  # Likewise for the nodes of a tree.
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
    """Grouped-query attention. With `segments`, a position sees only its own segment, which must be contiguous."""
    if (out := flash_attention(q, k, v, causal, segments, kernel)) is not None:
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
        scores = matmul(queries, transposed(k)) if k.dtype == jnp.float32 else float32_product("qd,kd->qk", queries, k)
        if causal:
            scores = jnp.where(places[:, None] >= jnp.arange(len(k)), scores, _HIDDEN)
        if segments is not None:
            scores = jnp.where(segments[places, None] == segments, scores, _HIDDEN)
        return matmul(jax.nn.softmax(scores).astype(v.dtype), v)

    if len(q) <= _QUERY_BLOCK:
        return attend(q, jnp.arange(len(q)) % len(k))
    out = jax.lax.map(jax.checkpoint(lambda rows: attend(q[rows], rows % len(k))), _blocks(len(q), _QUERY_BLOCK))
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
    reply_visible: Bool[Array, "#prompts new tokens"],
) -> Float[Array, "prompts replies new heads width"]:
    """Each reply sees its own tokens and its prompt, whose keys and values are not copied per reply."""
    (prompt_k, prompt_v), (reply_k, reply_v) = prompt_kv, reply_kv
    key_heads, width, length = prompt_k.shape[1:]
    grouped = q.reshape(*q.shape[:3], key_heads, -1, width) * width**-0.5
    to_prompt = float32_product("prqhgd,phdk->phrgqk", grouped, prompt_k)
    to_reply = float32_product("prqhgd,prkhd->phrgqk", grouped, reply_k)
    scores = jnp.concatenate(
        [
            jnp.where(prompt_visible[:, None, None, None, None], to_prompt, _HIDDEN),
            jnp.where(reply_visible[:, None, None, None], to_reply, _HIDDEN),
        ],
        axis=-1,
    )
    weights = jax.nn.softmax(scores).astype(q.dtype)
    out = jnp.einsum("phrgqk,phkd->prqhgd", weights[..., :length], prompt_v)
    out += jnp.einsum("phrgqk,prkhd->prqhgd", weights[..., length:], reply_v)
    return out.reshape(q.shape)


def tree_attention(
    q: Float[Array, "prompts row heads width"],
    k: Float[Array, "prompts row key_heads width"],
    v: Float[Array, "prompts row key_heads width"],
    prompt_visible: Bool[Array, "prompts length"],
    ends: Int[Array, "prompts nodes"],
    kernel: str = "plain",
) -> Float[Array, "prompts row heads width"]:
    """Over rows that each hold a padded prompt and then its `TokenTree`. This is how a branch sees its ancestors.

    The prompt is plainly causal, so it takes the flash kernel and no mask grows with its square.
    """
    length = prompt_visible.shape[1]
    within = self_attention(q[:, :length], k[:, :length], v[:, :length], causal=True, kernel=kernel)
    prompt_kv = as_prompt_kv(k[:, :length], v[:, :length])
    nodes = node_attention(q[:, length:], k[:, length:], v[:, length:], prompt_kv, prompt_visible, ends)
    return jnp.concatenate([within, nodes], axis=1)


def node_attention(
    q: Float[Array, "prompts nodes heads width"],
    k: Float[Array, "prompts nodes key_heads width"],
    v: Float[Array, "prompts nodes key_heads width"],
    prompt_kv: PromptKV,
    prompt_visible: Bool[Array, "prompts length"],
    ends: Int[Array, "prompts nodes"],
) -> Float[Array, "prompts nodes heads width"]:
    """Each node of a tree sees the prompt, its ancestors and itself."""

    def attend(queries: Float[Array, "prompts some heads width"], own: Int[Array, " some"]) -> Array:
        visible = jax.vmap(sees, (0, None), 1)(own, ends)
        return reply_attention(queries[:, None], prompt_kv, prompt_visible, (k[:, None], v[:, None]), visible)[:, 0]

    if (nodes := ends.shape[1]) <= _NODE_BLOCK:
        return attend(q, jnp.arange(nodes))
    blocks = jax.lax.map(jax.checkpoint(lambda own: attend(q[:, own], own)), _blocks(nodes, _NODE_BLOCK))
    return blocks.swapaxes(0, 1).reshape(len(q), -1, *q.shape[2:])[:, :nodes]


def _blocks(count: int, most: int) -> Int[Array, "blocks size"]:
    """The numbers below `count` in equal rows of at most `most`. The last number fills the last row."""
    blocks = -(-count // most)
    return jnp.minimum(jnp.arange(blocks * -(-count // blocks)), count - 1).reshape(blocks, -1)
