"""What one replica prefills and decodes next. It never reads a clock, so the same requests give the same batches.

A sequence is waiting until its prompt is in the cache, then ready until a row is free, and then running.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from oddgrid.rollout.engine.pages import FeatureSlots, Pages
from oddgrid.rollout.engine.sequences import Sequence
from oddgrid.rollout.engine.sizes import STEPS, Sizes, sequences_in
from oddgrid.vlm.prompts import Tile

# A prompt is admitted only if every sequence could then grow by this many tokens, which keeps preemption rare.
_HEADROOM = 192

Slots = Int[np.ndarray, " tokens"]


class Stretch(NamedTuple):
    sequence: Sequence
    start: int
    stop: int
    pages: list[int]  # The sequence's, up to `stop`.


@dataclass
class Prefill:
    """One chunk."""

    stretches: list[Stretch] = field(default_factory=list)
    context: dict[int, int] = field(default_factory=dict)  # The place of each page that it attends to.
    slots: dict[bytes, Slots] = field(default_factory=dict)  # Of each tile that it shows.
    unencoded: list[Tile] = field(default_factory=list)
    tokens: int = 0
    is_cramped: bool = False  # Whether a sequence had to wait for pages.


@dataclass
class Decode:
    sequences: list[Sequence] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # Pages, from and to, which are copied first.
    preemptions: int = 0


class Scheduler:
    def __init__(self, sizes: Sizes, most_idle_pages: int) -> None:
        self._sizes, self.pages = sizes, Pages(sizes.pages, most_idle_pages)
        self._features = FeatureSlots(sizes.feature_slots)
        self.waiting: deque[Sequence] = deque()
        self._ready: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self._prefilled)

    def is_hungry(self, rows: int) -> bool:
        """Whether more requests now would help to fill its next chunk or its rows."""
        count = self._prefilled + sum(1 + len(one.forks) for one in self.waiting)
        return count < 2 * rows and self.waiting_tokens < 2 * self._sizes.chunks[-1]

    def needs_prefill(self, rows: int) -> bool:
        return bool(self.waiting) and self._prefilled < rows

    @property
    def waiting_tokens(self) -> int:
        return sum(len(one) - one.cached for one in self.waiting)

    @property
    def decoded_tokens(self) -> int:
        """Those that a step attends to, once every sequence has a row."""
        return sum(len(one) * (1 + len(one.forks)) for one in self._all())

    def known_tokens(self, sequence: Sequence) -> int:
        return len(self.pages.find(self._keys(sequence))) * self._sizes.page_tokens

    def next_prefill(self, rows: int) -> Prefill:
        """Fills a chunk from the waiting sequences, in order. It may run ahead of the rows, by as many again."""
        sizes, chunk, written, later = self._sizes, Prefill(), set[bytes](), []
        spare = self.pages.available - sum(map(self._promised, self._all_admitted()))
        while self.waiting and len(self._ready) < rows and len(chunk.stretches) < sequences_in(sizes.chunks[-1]):
            sequence = self.waiting[0]
            if not sequence.pages:
                known = self.pages.find(keys := self._keys(sequence))
                if written.intersection(keys[len(known) : len(known) + 1]):
                    later.append(self.waiting.popleft())  # By the next chunk, more of it will be in the cache.
                    continue
                if (taken := self._admit(sequence, known, spare)) is None:
                    chunk.is_cramped = True
                    break
                spare -= taken
            self._add_stretch(chunk, sequence)
            written.update(sequence.page_keys(sequence.cached, sizes.page_tokens))
            if sequence.cached < len(sequence) - 1:
                break
            self._fork(self.waiting.popleft())
        is_begun = bool(self.waiting and self.waiting[0].pages)
        for sequence in reversed(later):
            self.waiting.insert(int(is_begun), sequence)
        for sequence, _, stop, pages in chunk.stretches:
            self.pages.remember(sequence.page_keys(stop, sizes.page_tokens), pages)
        return chunk

    def next_decode(self, rows: int) -> Decode:
        """Gives free rows to ready sequences, and each row the pages for its next tokens, the oldest first."""
        while self._ready and len(self._running) < rows:
            self._running.append(self._ready.popleft())
        batch = Decode()
        for sequence in self._running:  # Preemption shortens the list from its end.
            place = sequence.cached // self._sizes.page_tokens
            more = self._sizes.pages_for(sequence.cached + min(sequence.left, STEPS)) - len(sequence.pages)
            while sequence.pages and self.pages.available < more + self._shares(sequence, place):
                self._preempt_newest()
                batch.preemptions += 1
            if sequence.pages:
                if self._shares(sequence, place):
                    shared, (own,) = sequence.pages[place], self.pages.allocate(1)
                    self.pages.release([shared])
                    sequence.pages[place] = own
                    batch.copies.append((shared, own))
                sequence.pages += self.pages.allocate(more)
                batch.sequences.append(sequence)
        return batch

    def retire(self) -> list[Sequence]:
        """Takes the finished sequences out of their rows. Their pages stay findable, for a next turn."""
        finished = [one for one in self._running if one.is_finished]
        self._running = [one for one in self._running if not one.is_finished]
        for sequence in finished:
            self._release(sequence)
        return finished

    def drain(self) -> list[Sequence]:
        """Gives up every sequence, in order, with its tokens and without its pages."""
        while self._all_admitted():
            self._preempt_newest()
        sequences, self.waiting = list(self.waiting), deque()
        return sequences

    @property
    def _prefilled(self) -> int:
        return len(self._ready) + len(self._running)

    def _all(self) -> Iterable[Sequence]:
        return itertools.chain(self._running, self._ready, self.waiting)

    def _all_admitted(self) -> list[Sequence]:
        """Of the waiting ones, only the first can have pages."""
        return [one for one in (*self._running, *self._ready, *itertools.islice(self.waiting, 1)) if one.pages]

    def _keys(self, sequence: Sequence) -> list[bytes]:
        return sequence.page_keys(len(sequence) - 1, self._sizes.page_tokens)

    def _shares(self, sequence: Sequence, place: int) -> bool:
        return place < len(sequence.pages) and self.pages.holders(sequence.pages[place]) > 1

    def _promised(self, sequence: Sequence) -> int:
        """The pages that it and its forks would take for their headroom, a copy of a shared page included."""
        sizes = self._sizes
        growth = sizes.pages_for(len(sequence) + min(sequence.left, _HEADROOM)) - sizes.pages_for(len(sequence))
        return (growth + (not sequence.tokens)) * (1 + len(sequence.forks))

    def _admit(self, sequence: Sequence, known: list[int], spare: int) -> int | None:
        """Gives it the pages of all its tokens. Returns what that takes of `spare`, or None if it must wait."""
        new = self._sizes.pages_for(len(sequence)) - len(known)
        needed = new + sum(not self.pages.holders(page) for page in known)
        wanted = needed + self._promised(sequence)
        if needed > self.pages.available or (self._prefilled and wanted > spare):
            return None
        sequence.pages = self.pages.share(known)
        sequence.pages += self.pages.allocate(new)
        sequence.cached = len(known) * self._sizes.page_tokens
        return wanted

    def _add_stretch(self, chunk: Prefill, sequence: Sequence) -> None:
        """As much of the sequence as the chunk's tokens, its context and the feature slots have room for."""
        sizes, start = self._sizes, sequence.cached
        stop = min(len(sequence) - 1, start + sizes.chunks[-1] - chunk.tokens)
        unseen = {page for page in sequence.pages[: sizes.pages_for(stop)] if page not in chunk.context}
        if chunk.stretches and len(chunk.context) + len(unseen) > sizes.context(len(chunk.context)):
            return
        for span in sequence.opening.spans:
            if span.start < stop and start < span.stop and not self._show(chunk, span.tile, span.stop - span.start):
                stop = max(span.start, start)
        if stop > start:
            pages = sequence.pages[: sizes.pages_for(stop)]
            chunk.stretches.append(Stretch(sequence, start, stop, pages))
            for page in pages:
                chunk.context.setdefault(page, len(chunk.context))
            chunk.tokens += stop - start
            sequence.cached = stop

    def _show(self, chunk: Prefill, tile: Tile, tokens: int) -> bool:
        if (slots := self._features.find(tile.key)) is None:
            if (slots := self._features.allocate(tile.key, tokens, needed=chunk.slots)) is None:
                return False
            chunk.unencoded.append(tile)
        chunk.slots[tile.key] = slots
        return True

    def _fork(self, sequence: Sequence) -> None:
        for fork in sequence.forks:
            fork.pages, fork.cached = self.pages.share(sequence.pages), sequence.cached
        self._ready += [sequence, *sequence.forks]
        sequence.forks = []

    def _preempt_newest(self) -> None:
        """It waits again, at the front. What the pool has not kept of it by then is computed again."""
        if self.waiting and self.waiting[0].pages:
            sequence = self.waiting.popleft()
        else:
            sequence = (self._ready or self._running).pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pages.remember(sequence.page_keys(sequence.cached, self._sizes.page_tokens), sequence.pages)
        self.pages.release(sequence.pages)
        sequence.pages, sequence.cached = [], 0
