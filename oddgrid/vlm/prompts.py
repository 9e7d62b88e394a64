"""Prompts as arrays: one at a time on the host, and padded into batches for the device."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, UInt8

from oddgrid.vlm.config import ModelConfig


class Bucket(NamedTuple):
    """The size of a prompt, or the size to which prompts are padded. Each bucket is one compilation."""

    image_tokens: int
    tokens: int  # Image tokens included.

    def holds(self, other: "Bucket") -> bool:
        return self.image_tokens >= other.image_tokens and self.tokens >= other.tokens

    @classmethod
    def around(cls, sizes: Iterable["Bucket"]) -> "Bucket":
        """The smallest bucket that holds them all."""
        return cls(*map(max, zip(*sizes, strict=True)))


def round_up(count: int, least: int, steps: int = 2) -> int:
    """To a multiple of `least`, with `steps` sizes to each doubling. With two, those are 1, 2, 3, 4, 6, 8, 12, ..."""
    units = max(-(-count // least), 1)
    step = 2 ** max(units.bit_length() - steps.bit_length(), 0)
    return -(-units // step) * step * least


def bucket_for(size: Bucket, buckets: Sequence[Bucket], padded: Callable[[int], int]) -> Bucket:
    """The first of `buckets` that holds the size, or else one of few others. `padded` rounds up image tokens."""
    image_tokens = padded(size.image_tokens)
    usual = Bucket(image_tokens, image_tokens + round_up(size.tokens - size.image_tokens, least=64))
    return next((bucket for bucket in buckets if bucket.holds(size)), usual)


def tile_size(tokens: int, buckets: Sequence[Bucket], padded: Callable[[int], int]) -> int:
    """What the tokens of one tile are padded to, for a pass of the vision tower."""
    return min([padded(tokens), *(bucket.image_tokens for bucket in buckets if bucket.image_tokens >= tokens)])


@dataclass(frozen=True, eq=False)
class Tile:
    """A resized image, or a piece of one."""

    pixels: UInt8[np.ndarray, "height width 3"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape

    @functools.cached_property
    def key(self) -> bytes:
        """Equal for equal tiles."""
        return hashlib.sha256(str(self.shape).encode() + self.pixels.tobytes()).digest()


@dataclass(frozen=True)
class Prompt:
    tokens: Int[np.ndarray, " tokens"]
    tiles: tuple[Tile, ...]  # In order.
    size: Bucket

    @property
    def tile_keys(self) -> tuple[bytes, ...]:
        return tuple(tile.key for tile in self.tiles)


@struct.dataclass
class Patches:
    """Each prompt's tiles in one sequence, ordered so that the patches of one token are consecutive."""

    pixels: UInt8[Array, "prompts patches values"]
    cells: Int[Array, "prompts patches 2"]  # Row and column within the tile.
    extents: Int[Array, "prompts patches 2"]  # Rows and columns of the tile.
    tiles: Int[Array, "prompts patches"]  # Which tile, from 1; 0 is padding.


@struct.dataclass
class Encoded:
    """The vision encoder's output, for the connector. The patches of one token lie side by side."""

    levels: Float[Array, "prompts levels image_tokens joined"]


@struct.dataclass
class Features:
    """The connector's output: level 0 replaces image tokens, and the others are DeepStack's."""

    levels: Float[Array, "prompts levels image_tokens width"]


@struct.dataclass
class PromptBatch:
    """Right-padded prompts, each without its last token.

    That token is the first input of every reply, so that a reply's first token is predicted like its others.
    """

    tokens: Int[Array, "prompts length"]
    positions: Int[Array, "prompts length 3"]
    slots: Int[Array, "prompts length"]  # The image feature that goes here, or -1.
    lengths: Int[Array, " prompts"]
    last_token: Int[Array, " prompts"]
    last_position: Int[Array, " prompts"]
    images: Patches | Encoded | Features


def token_positions(prompt: Prompt, config: ModelConfig) -> Int[np.ndarray, "tokens 3"]:
    """Time, row and column of each token. The sampler and the trainer both take theirs from here."""
    positions = np.repeat(np.arange(len(prompt.tokens))[:, None], 3, axis=1)
    if not config.decoder.mrope_sections:
        return positions
    side = config.vision.token_side
    image_tokens = np.flatnonzero(prompt.tokens == config.placeholders[0])
    for tile in prompt.tiles:
        if not image_tokens.size:  # The others are shown in the prompt's tree.
            break
        rows, columns = tile.shape[0] // side, tile.shape[1] // side
        start, count = image_tokens[0], rows * columns
        positions[start : start + count] = positions[start] + np.indices((1, rows, columns)).reshape(3, -1).T
        # Text resumes after the image's largest position, which is less than its token count.
        positions[start + count :] -= count - max(rows, columns)
        image_tokens = image_tokens[count:]
    return positions


def collate(
    prompts: Sequence[Prompt],
    config: ModelConfig,
    bucket: Bucket | None = None,
    images: Encoded | Features | None = None,
) -> PromptBatch:
    """Pads prompts to the bucket, by default the smallest that holds them. `images` stand in for their pixels."""
    needed = Bucket.around(prompt.size for prompt in prompts)
    bucket = bucket or needed
    if not bucket.holds(needed):
        raise ValueError(f"Prompts are never truncated, and {bucket} does not hold {needed}.")
    count, length = len(prompts), bucket.tokens - 1
    tokens = np.zeros((count, length), np.int32)
    positions = np.zeros((count, length, 3), np.int32)
    last_position = np.zeros(count, np.int32)
    for row, prompt in enumerate(prompts):
        end, own = len(prompt.tokens) - 1, token_positions(prompt, config)
        tokens[row, :end], positions[row, :end], last_position[row] = prompt.tokens[:-1], own[:-1], own[-1, 0]
    lengths = np.array([len(prompt.tokens) - 1 for prompt in prompts], np.int32)
    is_image = (tokens == config.placeholders[0]) & (np.arange(length) < lengths[:, None])
    slots = np.where(is_image, is_image.cumsum(axis=1) - 1, -1).astype(np.int32)
    last_token = np.array([prompt.tokens[-1] for prompt in prompts], np.int32)
    shown = images or collate_patches([prompt.tiles for prompt in prompts], config, bucket.image_tokens)
    return PromptBatch(tokens, positions, slots, lengths, last_token, last_position, shown)  # type: ignore[arg-type]


def collate_patches(rows_of_tiles: Sequence[Sequence[Tile]], config: ModelConfig, image_tokens: int) -> Patches:
    patch, merge = config.vision.patch, config.vision.merge
    shape = (len(rows_of_tiles), image_tokens * merge**2)
    pixels = np.zeros((*shape, patch * patch * 3), np.uint8)
    cells, extents = np.zeros((*shape, 2), np.int32), np.ones((*shape, 2), np.int32)
    tiles = np.zeros(shape, np.int32)

    def in_token_order(grid: np.ndarray, cell: int) -> np.ndarray:
        blocks = grid.reshape(-1, merge, cell, grid.shape[1] // (merge * cell), merge, cell * grid.shape[2])
        return blocks.transpose(0, 3, 1, 4, 2, 5).reshape(-1, cell * cell * grid.shape[2])

    for row, own in enumerate(rows_of_tiles):
        start = 0
        for number, tile in enumerate(own, 1):
            rows, columns = tile.shape[0] // patch, tile.shape[1] // patch
            span = row, slice(start, start + rows * columns)
            pixels[span] = in_token_order(tile.pixels, patch)
            cells[span] = in_token_order(np.indices((rows, columns)).transpose(1, 2, 0), 1)
            extents[span], tiles[span] = (rows, columns), number
            start += rows * columns
    return Patches(pixels, cells, extents, tiles)  # type: ignore[arg-type]
