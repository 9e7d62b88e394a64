"""Attention within a sequence, under a mask, and from a tree of replies to the one prompt that they share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from oddgrid.vlm.flash import flash_attention, masked_flash_attention
from oddgrid.vlm.products import float32_product, matmul, transposed
from oddgrid.vlm.trees import ancestors, sees

# Finite, so that a row of padding, which may see nothing, gives no NaN.
HIDDEN = -1e30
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

    def visible(own: Int[Array, " some"], segments: Array | None) -> Array:
        seen = own[:, None] >= jnp.arange(k.shape[1]) if causal else jnp.bool(True)
        return seen if segments is None else seen & (segments[own, None] == segments)

    return _plain(q, k, v, visible, segments)


def masked_attention(
    q: Float[Array, "batch queries heads width"],
    k: Float[Array, "batch keys key_heads width"],
    v: Float[Array, "batch keys key_heads width"],
    visible: Bool[Array, "batch queries keys"],
    kernel: str = "plain",
) -> Float[Array, "batch queries heads width"]:
    """Every query must see some key."""
    if (out := masked_flash_attention(q, k, v, visible, kernel)) is not None:
        return out
    return _plain(q, k, v, lambda own, row: visible[row, own], jnp.arange(len(q)))


@jax.named_scope("plain")
def _plain(q: Array, k: Array, v: Array, visible: Callable[[Array, Any], Array], of_rows: Array | None) -> Array:
    """`visible` gives the mask of some queries, from their places and their row of `of_rows`."""
    (batch, length, heads, width), key_heads = q.shape, k.shape[2]
    group = heads // key_heads

    def attend(q: Array, k: Array, v: Array, of_row: Array | None) -> Array:
        def block(queries: Float[Array, "group some width"], own: Int[Array, " some"]) -> Array:
            return _attend(queries, transposed(k), v, visible(own, of_row))

        return _in_blocks(block, q, _blocks(length, max(_QUERY_BLOCK // group, 1)))

    by_head = _by_key_head(q * width**-0.5, key_heads), *(_by_key_head(x, key_heads)[:, 0] for x in (k, v))
    repeated = None if of_rows is None else jnp.repeat(of_rows, key_heads, axis=0)
    out = _each_head(attend, (*by_head, repeated), group * length * k.shape[1])
    return out.reshape(batch, -1, length, width).swapaxes(1, 2)


def tree_attention(
    q: Float[Array, "prompts row heads width"],
    k: Float[Array, "prompts row key_heads width"],
    v: Float[Array, "prompts row key_heads width"],
    prompt_visible: Bool[Array, "prompts length"],
    ends: Int[Array, "prompts nodes"],
    kernel: str = "plain",
    depth: int | None = None,
) -> Float[Array, "prompts row heads width"]:
    """Over rows that each hold a padded prompt and then its `TokenTree`. This is how a branch sees its ancestors.

    The prompt is plainly causal, so it takes the flash kernel and no mask grows with its square.
    """
    length = prompt_visible.shape[1]
    with jax.named_scope("prompt_attention"):
        within = self_attention(q[:, :length], k[:, :length], v[:, :length], causal=True, kernel=kernel)
    with jax.named_scope("node_attention"):
        numbers = jnp.arange(ends.shape[1])
        among = jax.vmap(sees, (None, None, 0))(numbers[:, None], numbers, ends)
        visible = jnp.concatenate([jnp.repeat(prompt_visible[:, None], len(numbers), axis=1), among], axis=2)
        if (nodes := masked_flash_attention(q[:, length:], k, v, visible, kernel)) is None:
            nodes = _plain_among_nodes(q[:, length:], k, v, prompt_visible, ends, depth)
    return jnp.concatenate([within, nodes], axis=1)


@jax.named_scope("plain")
def _plain_among_nodes(
    q: Float[Array, "prompts nodes heads width"],
    k: Float[Array, "prompts row key_heads width"],
    v: Float[Array, "prompts row key_heads width"],
    prompt_visible: Bool[Array, "prompts length"],
    ends: Int[Array, "prompts nodes"],
    depth: int | None,
) -> Float[Array, "prompts nodes heads width"]:
    """Each node of a tree sees the prompt, its ancestors and itself. No node may have more than `depth` ancestors.

    In depth-first order, whatever a run of nodes sees before itself is an ancestor of its first node. So the work
    grows with the nodes times the depth, and not with the square of the nodes.
    """
    length = prompt_visible.shape[1]
    prompt_kv = k[:, :length].transpose(0, 2, 3, 1), v[:, :length].swapaxes(1, 2)
    k, v = k[:, length:], v[:, length:]
    prompts, nodes, key_heads, width = k.shape
    blocks = _blocks(nodes, _NODE_BLOCK)
    most = min(depth or nodes, blocks.size - blocks.shape[1])  # The second is where the last block starts.
    above = jax.vmap(lambda ends: jax.vmap(lambda first: ancestors(first, ends, most))(blocks[:, 0]))(ends)

    def attend(q: Array, k: Array, v: Array, prompt_k: Array, prompt_v: Array, *of_tree: Array) -> Array:
        shown, ends, above = of_tree

        def block(queries: Float[Array, "group some width"], own: Int[Array, " some"]) -> Array:
            near = jnp.concatenate([above[own[0] // len(own)], own])  # Numbers past the end read the last node.
            visible = jnp.concatenate([jnp.tile(shown, (len(own), 1)), sees(own[:, None], near, ends)], axis=1)
            keys, values = jnp.concatenate([prompt_k, k[near].T], axis=1), jnp.concatenate([prompt_v, v[near]])
            return _attend(queries, keys, values, visible)

        return _in_blocks(block, q, blocks)

    heads = _by_key_head(q * width**-0.5, key_heads), *(_by_key_head(x, key_heads)[:, 0] for x in (k, v))
    shared = *map(_merge_heads, prompt_kv), *(jnp.repeat(x, key_heads, axis=0) for x in (prompt_visible, ends, above))
    scores = q.shape[2] // key_heads * nodes * (length + most + blocks.shape[1])
    return _each_head(attend, (*heads, *shared), scores).reshape(prompts, -1, nodes, width).swapaxes(1, 2)


def _by_key_head(
    x: Float[Array, "batch length heads width"], key_heads: int
) -> Float[Array, "rows group length width"]:
    """One row for each key head of each sequence."""
    return x.swapaxes(1, 2).reshape(len(x) * key_heads, -1, x.shape[1], x.shape[3])


def _merge_heads(x: Float[Array, "batch key_heads *rest"]) -> Float[Array, "rows *rest"]:
    return jax.lax.collapse(x, 0, 2)


def _each_head(attend: Callable[..., Array], rows: tuple[Array | None, ...], scores: int) -> Array:
    """Calls `attend` with each row of the arrays. `scores` is how many one call makes."""
    if scores <= _CACHED_SCORES:
        return jax.vmap(attend)(*rows)

    def in_turn(*rows: Array | None) -> Array:
        return jax.lax.map(jax.checkpoint(lambda row: attend(*row)), rows)

    return jax.lax.platform_dependent(*rows, cpu=in_turn, default=jax.vmap(attend))


def _blocks(count: int, most: int) -> Int[Array, "blocks size"]:
    """The numbers from 0 in equal rows of at most `most`. The last row may run past `count`."""
    blocks = -(-count // most)
    return jnp.arange(blocks * -(-count // blocks)).reshape(blocks, -1)


def _in_blocks(
    attend: Callable[[Array, Array], Array], q: Float[Array, "group length width"], blocks: Int[Array, "blocks size"]
) -> Float[Array, "group length width"]:
    """Calls `attend` with each block's queries and their places. The backward pass makes its scores again."""
    if len(blocks) == 1:
        return attend(q, blocks[0])
    group, length, width = q.shape
    padded = jnp.pad(q, ((0, 0), (0, blocks.size - length), (0, 0))).reshape(group, *blocks.shape, width)
    out = jax.lax.map(jax.checkpoint(lambda each: attend(*each)), (padded.swapaxes(0, 1), blocks))
    return out.swapaxes(0, 1).reshape(group, -1, width)[:, :length]


def _attend(
    q: Float[Array, "group queries width"],
    k: Float[Array, "width keys"],
    v: Float[Array, "keys width"],
    visible: Bool[Array, "#queries #keys"],
) -> Float[Array, "group queries width"]:
    rows = jax.lax.collapse(q, 0, 2)
    scores = matmul(rows, k) if k.dtype == jnp.float32 else float32_product("qd,dk->qk", rows, k)
    scores = jnp.where(jnp.tile(visible, (len(q), 1)) if visible.ndim else visible, scores, HIDDEN)
    return matmul(jax.nn.softmax(scores).astype(v.dtype), v).reshape(q.shape)
