"""Which prompts are prefilled together, and which are decoded together.

Prefill costs in proportion to a prompt's padded size, so only prompts of similar sizes share that pass. A step of
decoding mostly waits for the weights, so it takes as many prompts as it can, whatever their sizes.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oddgrid.distributed.placement import Placement
from oddgrid.io.threads import in_groups
from oddgrid.rollout.prefixes import Piece
from oddgrid.vlm import Bucket, Prompt

# A batch holds `size` prompts with this many patches (a megapixel), and fewer of larger ones.
_USUAL_PATCHES = 4096
# Likewise for the tokens of prompts that were read apart and are decoded together.
_USUAL_TOKENS = 1536
# A CPU gains nothing from reading more tokens than this at once, and pays in full for the padding of a larger batch.
_CPU_TOKENS = 5120


class Row(NamedTuple):
    """One prompt of a batch, and the requests that it answers: several, if they sample."""

    prompt: Prompt
    bucket: Bucket
    requests: Sequence[int]
    pieces: Sequence[Piece]  # If there are any, it is read a piece at a time.


class Batch(NamedTuple):
    rows: list[Row]
    size: int  # On all the devices together.

    @property
    def padded(self) -> list[Row]:
        return [*self.rows, *[self.rows[-1]] * (self.size - len(self.rows))]

    @property
    def bucket(self) -> Bucket:
        return Bucket.around(row.bucket for row in self.rows)


@dataclass(frozen=True)
class Batcher:
    """Sizes are powers of two, which keeps the compiled shapes few."""

    placement: Placement
    size: int  # The most rows on a device.
    merge: int  # Patches along a token's side.
    buckets: Sequence[Bucket]
    is_padded: bool  # Whether every batch is padded to the most rows.

    def batches(self, rows: Iterable[Row]) -> Iterator[Batch]:
        """The batches for prefill, smallest prompts first."""
        alike = collections.defaultdict(list)
        for row in sorted(rows, key=lambda row: row.prompt.size):
            # The given buckets are nested, so the largest in a batch holds all. Others would make new sizes.
            image_tokens = None if row.bucket in self.buckets else row.bucket.image_tokens
            alike[image_tokens, *(piece.bucket for piece in row.pieces[:-1])].append(row)
        for waiting in alike.values():
            while waiting:
                each = 1 if waiting[0].pieces else self._rows_on_a_device([row.bucket for row in waiting])
                yield Batch(waiting[: (size := each * self._devices)], size)
                waiting = waiting[size:]

    def decoded_together(self, batches: Iterable[Batch]) -> Iterator[list[Batch]]:
        together: list[Batch] = []
        for batch in batches:
            rows = sum(one.size for one in [*together, batch]) // self._devices
            fits = rows <= self._most_decoded([*together, batch])
            is_whole = any(self.is_padded and not one.rows[0].pieces for one in [*together, batch])
            if together and (is_whole or not fits):
                yield together
                together = []
            together.append(batch)
        if together:
            yield together

    def joined_rows(self, batches: Sequence[Batch]) -> list[Row]:
        """In the order of `Prefixes.join`, one device after another."""
        count, rows = self._rounded(sum(batch.size for batch in batches) // self._devices), []
        if self.is_padded and batches[0].rows[0].pieces:
            count = max(count, self._most_decoded(batches))
        elif len(batches) == 1:
            return batches[0].padded
        for parts in zip(*(in_groups(batch.padded, batch.size // self._devices) for batch in batches), strict=True):
            own = [row for part in parts for row in part]
            rows += [*own, *[parts[0][-1]] * (count - len(own))]
        return rows

    @property
    def _devices(self) -> int:
        return len(self.placement.devices)

    def _rounded(self, rows: int) -> int:
        return min(1 << (rows - 1).bit_length(), self.size)

    def _most_decoded(self, batches: Sequence[Batch]) -> int:
        """The rows that a device may decode at once, if each is as long as the longest of these."""
        tokens = max(bucket.tokens for bucket in [*self.buckets, *(batch.bucket for batch in batches)])
        room = max(self.size * _USUAL_TOKENS // tokens, 1)
        return self.size if room >= self.size else 1 << (room.bit_length() - 1)

    def _rows_on_a_device(self, waiting: Sequence[Bucket]) -> int:
        """In the next batch, given the sizes in rising order."""
        devices = self._devices
        patches = max(waiting[: self.size * devices][-1].image_tokens * self.merge**2, _USUAL_PATCHES)
        most = max(self.size * _USUAL_PATCHES // patches, 1)
        if self.is_padded:
            return most
        each = min(most, self._rounded(-(-len(waiting) // devices)))
        while self.placement.devices[0].platform == "cpu" and each > 1:
            taken = waiting[: each * devices]
            padded, real = each * taken[-1].tokens, sum(size.tokens for size in taken) / devices
            if padded <= _CPU_TOKENS and padded - real <= _CPU_TOKENS / 8:
                break
            each //= 2
        return each
