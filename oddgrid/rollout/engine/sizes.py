"""How large the engine's arrays are, from the model's shapes and the device. Each size of a launch is compiled once."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from oddgrid.distributed import chips
from oddgrid.vlm import ModelConfig
from oddgrid.vlm.memory import Memory

STEPS = 16  # The most tokens that a row gains between two visits to the host.

_LEAST_TABLE, _SHORT_PROMPT = 4096, 128  # Tokens.
USABLE = 0.95  # Of a device's memory. The rest is for programs' code, and for gaps between arrays.
_ROOM_FOR_WEIGHTS = 0.6
_FEATURE_SHARE = 1 / 16  # Of the cache memory.
_HOST_ROW_TOKENS = 384  # A host's memory is not ours alone, so there the pool has this many for each row.
_FIRST_POOL = 2**31  # Bytes. A model that is asked little leaves the rest of its device to others.
_SMALL_MODEL = 5_000_000  # With fewer parameters, a launch takes less time than its dispatch, on any device.


@dataclass(frozen=True)
class Sizes:
    """For one replica."""

    rows: tuple[int, ...]  # Of a decoding step, rising.
    chunks: tuple[int, ...]  # The tokens of a prefill, rising.
    patches: int  # Of one pass of the vision tower, unless a tile has more.
    page_tokens: int
    pages: int  # Of the pool at first, the scratch page included.
    busy_pages: int  # It grows to this when requests have to wait for pages,
    most_pages: int  # and up to this for a sequence that needs it.
    feature_slots: int

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence that fits."""
        return max(self.most_pages - 1, 0) * self.page_tokens

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def context(self, pages: int) -> int:
        """The padded count of the pages that a chunk attends to."""
        short_prompts = self.chunks[-1] // _SHORT_PROMPT  # Each takes a page, however long pages are.
        return _grown(max(self.pages_for(self.chunks[-1] * 3 // 2), short_prompts), pages, factor=2)

    def table(self, pages: int) -> int:
        """The padded length of a row's page table. Decoding does not read the padding, so there are few."""
        return _grown(self.pages_for(_LEAST_TABLE), pages, factor=4)


def sequences_in(chunk: int) -> int:
    """The most that a chunk of so many tokens holds stretches of."""
    return max(chunk // 8, 1)


class Demand(NamedTuple):
    """What is known of the requests to come."""

    largest_tile: int  # In tokens.
    rows: int | None = None  # The most that are to be decoded at a time.
    row_tokens: int | None = None  # The most that a sequence is expected to have.


def choose_sizes(memory: Memory, platform: str, limit: int | None, held: int, demand: Demand) -> Sizes:
    """Of a device's `limit` in bytes, `held` are taken."""
    rows, chunks, patches = chips.busy_sizes(platform)
    if memory.values() < _SMALL_MODEL:
        rows, chunks = (32, 256), chunks[-1:]
    sizes, row_tokens = Sizes(rows, chunks, patches, memory.page_tokens, 0, 0, 0, 0), demand.row_tokens
    if limit is None:
        room, row_tokens = chips.host_memory() // 4, min(row_tokens or _HOST_ROW_TOKENS, _HOST_ROW_TOKENS)
    else:
        room = int(USABLE * limit) - held - working_bytes(memory, sizes, demand.largest_tile)
    busy_rows = min(demand.rows or rows[-1], rows[-1])
    wanted = room // memory.page if row_tokens is None else 1 + busy_rows * (sizes.pages_for(row_tokens) + 1)
    share = int(_FEATURE_SHARE * min(room, wanted * memory.page)) // memory.features(1)
    slots = 1 + max(demand.largest_tile + chunks[-1], share)
    most_pages = max((room - memory.features(slots)) // memory.page, 0)
    busy_pages = min(wanted, most_pages)
    return dataclasses.replace(
        sizes,
        rows=tuple(count for count in rows if count <= max(most_pages, rows[0])),
        pages=busy_pages if demand.row_tokens else min(busy_pages, _FIRST_POOL // memory.page),
        busy_pages=busy_pages,
        most_pages=most_pages,
        feature_slots=slots,
    )


def working_bytes(memory: Memory, sizes: Sizes, largest_tile: int) -> int:
    """The activations of the largest launch."""
    context = sizes.context(sizes.pages_for(largest_tile + sizes.chunks[-1])) * sizes.page_tokens
    image_tokens = max(largest_tile, sizes.patches // memory.config.vision.merge**2)
    return max(
        memory.encoding(image_tokens), memory.prefill(sizes.chunks[-1], context), memory.decoding(sizes.rows[-1])
    )


def sharded(config: ModelConfig, shards: int) -> ModelConfig:
    return dataclasses.replace(config, compute=dataclasses.replace(config.compute, shards=shards))


def choose_shards(config: ModelConfig, devices: int, room: float | None) -> int:
    """The fewest devices over which the weights leave enough of `room` for a cache, or else the most that divide."""
    options = list(_dividing(math.gcd(devices, config.decoder.key_heads, config.decoder.mlp_width)))
    fitting = (n for n in options if room is None or Memory(sharded(config, n)).weights <= _ROOM_FOR_WEIGHTS * room)
    return next(fitting, options[-1])


def _dividing(whole: int) -> Iterator[int]:
    return (count for count in range(1, whole + 1) if whole % count == 0)


def _grown(size: int, needed: int, factor: int) -> int:
    while size < needed:
        size *= factor
    return size
