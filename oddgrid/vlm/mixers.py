"""Mixers: how a layer's tokens see earlier ones, in a prompt, in a decoding step and in a tree.

A mixer owns its kind of cache, and lays it out in pages. The engine only hands out the pages' numbers, and promises:

- a sequence's tokens fill its pages in order, and a page is written by one sequence at a time;
- a sequence goes on from a page that others hold only at the last token that was written there, and from a copy if
  that page is not full;
- page `SCRATCH` takes the writes of padding, and no real token reads it.

So a page may hold a key and a value for each of its tokens, or a recurrent state as it was after its last token.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from oddgrid.vlm.attention import masked_attention, tree_attention
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.layers import Rotation, kept
from oddgrid.vlm.paged import Pages, paged_attention

KERNEL_PAGE = 64  # The tokens of a page, as the attention kernels want it.
SCRATCH = 0
ABSENT = 2**30  # In `Chunk.starts`, for a page that is not one of the sequence's.

Hidden = Float[Array, "batch length width"]
Cache = Any  # A pytree.


@struct.dataclass
class Trees:
    """Rows that each hold a padded prompt, and then the nodes of its `TokenTree`."""

    prompt_visible: Bool[Array, "prompts length"]
    ends: Int[Array, "prompts nodes"]
    depths: Int[Array, "prompts nodes"]
    depth: int = struct.field(pytree_node=False)  # No branch has more nodes...
    branches: int = struct.field(pytree_node=False)  # ...and no tree has more leaves.


@struct.dataclass
class Chunk:
    """One row that holds a stretch of each of several sequences, end to end."""

    sequences: Int[Array, " tokens"]  # Whose each token is.
    indices: Int[Array, " tokens"]  # Its place in that sequence.
    pages: Int[Array, " tokens"]  # Where it is written.
    context: Int[Array, " context"]  # The pages of all the sequences up to here. One that they share is listed once.
    starts: Int[Array, "sequences context"]  # The index of each page's first token in each sequence, or `ABSENT`.


@struct.dataclass
class Rows:
    """One new token of each sequence."""

    tables: Int[Array, "rows table"]  # Each sequence's pages, in order.
    indices: Int[Array, " rows"]  # The new token's place in its sequence.


class Mixer(Protocol):
    """Each method takes a layer's weights and its normalised input. `number` counts its own layers from 0."""

    @property
    def page_tokens(self) -> int:
        """A power of two."""

    def empty_cache(self, pages: int) -> Cache:
        """For all the layers, on one device."""

    def copy_page(self, cache: Cache, source: Int[Array, ""], target: Int[Array, ""]) -> Cache: ...

    def in_trees(self, layer: Any, x: Hidden, rotation: Rotation, trees: Trees) -> Hidden: ...

    def in_chunk(
        self, layer: Any, x: Hidden, rotation: Rotation, chunk: Chunk, cache: Cache, number: Array
    ) -> tuple[Hidden, Cache]: ...

    def in_rows(
        self, layer: Any, x: Hidden, rotation: Rotation, rows: Rows, cache: Cache, number: Array
    ) -> tuple[Hidden, Cache]: ...


KeysAndValues = tuple[Pages, Pages]  # One layer's pages follow another's, so that no program slices a layer out.


@dataclass(frozen=True)
class Attention:
    """Grouped-query softmax attention with rotary positions. A long page is stored as several of the kernels'."""

    config: ModelConfig
    page_tokens: int

    def empty_cache(self, pages: int) -> KeysAndValues:
        decoder, compute = self.config.decoder, self.config.compute
        pieces = decoder.attention_layers * pages * self._pieces
        shape = decoder.key_heads // compute.shards, pieces, self._piece_tokens, decoder.head_width
        return jnp.zeros(shape, compute.dtype), jnp.zeros(shape, compute.dtype)

    def copy_page(self, cache: KeysAndValues, source: Int[Array, ""], target: Int[Array, ""]) -> KeysAndValues:
        firsts = self._first_page(cache, jnp.arange(self.config.decoder.attention_layers))
        old, new = ((_heads(cache), self._pieces_of(firsts + page)) for page in (source, target))
        keys, values = (x.at[new].set(x[old]) for x in cache)
        return keys, values

    def in_trees(self, layer: Any, x: Hidden, rotation: Rotation, trees: Trees) -> Hidden:
        q, k, v, gate = layer.qkv(x, rotation)
        attended = tree_attention(q, k, v, trees.prompt_visible, trees.ends, self._kernel, trees.depth)
        return layer.output(kept(attended.reshape(*x.shape[:2], -1)), gate)

    def in_chunk(
        self, layer: Any, x: Hidden, rotation: Rotation, chunk: Chunk, cache: KeysAndValues, number: Array
    ) -> tuple[Hidden, KeysAndValues]:
        q, k, v, gate = layer.qkv(x, rotation)
        first = self._first_page(cache, number)
        cache = self._write(cache, first + chunk.pages, chunk.indices, k[0], v[0])
        with jax.named_scope("prompt_attention"):
            context = _heads(cache), self._pieces_of(first + chunk.context)
            k, v = (jax.lax.collapse(pages[context], 1, 3).swapaxes(0, 1) for pages in cache)
            key_indices = chunk.starts[chunk.sequences][..., None] + jnp.arange(self.page_tokens)
            visible = jax.lax.collapse(key_indices, 1, 3) <= chunk.indices[:, None]
            attended = masked_attention(q, k[None], v[None], visible[None], self._kernel)
        return layer.output(attended.reshape(*x.shape[:2], -1), gate), cache

    def in_rows(
        self, layer: Any, x: Hidden, rotation: Rotation, rows: Rows, cache: KeysAndValues, number: Array
    ) -> tuple[Hidden, KeysAndValues]:
        q, k, v, gate = layer.qkv(x, rotation)
        tables = self._first_page(cache, number) + rows.tables
        written = tables[jnp.arange(len(x)), rows.indices // self.page_tokens]
        cache = self._write(cache, written, rows.indices, k[:, 0], v[:, 0])
        with jax.named_scope("decoding_attention"):
            attended = paged_attention(q[:, 0], *cache, self._pieces_of(tables), rows.indices + 1, self._kernel)
        return layer.output(attended.reshape(len(x), 1, -1), gate), cache

    @property
    def _kernel(self) -> str:
        return self.config.compute.attention

    @property
    def _piece_tokens(self) -> int:
        return min(self.page_tokens, KERNEL_PAGE)

    @property
    def _pieces(self) -> int:
        return self.page_tokens // self._piece_tokens

    def _pieces_of(self, pages: Int[Array, "*batch pages"]) -> Int[Array, "*batch pieces"]:
        return (pages[..., None] * self._pieces + jnp.arange(self._pieces)).reshape(*pages.shape[:-1], -1)

    def _first_page(self, cache: KeysAndValues, layer: Array) -> Array:
        return layer * (cache[0].shape[1] // self._pieces // self.config.decoder.attention_layers)

    def _write(
        self,
        cache: KeysAndValues,
        pages: Int[Array, " tokens"],
        indices: Int[Array, " tokens"],
        *new: Float[Array, "tokens key_heads width"],
    ) -> KeysAndValues:
        piece, place = jnp.divmod(indices % self.page_tokens, self._piece_tokens)
        at = _heads(cache), pages * self._pieces + piece, place
        keys, values = (old.at[at].set(own.swapaxes(0, 1)) for old, own in zip(cache, new, strict=True))
        return keys, values


def _heads(cache: KeysAndValues) -> Int[Array, "key_heads 1"]:
    """An index in place of a slice. With a slice before the pages' axis, XLA would transpose the whole pool."""
    return jnp.arange(len(cache[0]))[:, None]
