"""Continuous batching: a row that finishes gives its place to a waiting sequence, while the others go on."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oddgrid.io.errors import require
from oddgrid.rollout.engine.runner import Runner
from oddgrid.rollout.engine.scheduler import Decode, Scheduler
from oddgrid.rollout.engine.sequences import Opening, Sequence
from oddgrid.rollout.engine.sizes import STEPS, Sizes

# Prefilling a token takes about as long as attending to this many, over all the steps of a reply.
_PREFILL_COST = 16
_REFILL_SHARE = 16  # Decoding returns to the host when one row in this many has finished.


@dataclass
class Usage:
    """What the engine has done so far. Steps and chunks are serial; the others add up over the replicas."""

    steps: int = 0
    rows: int = 0  # Over all steps, padding included.
    tokens: int = 0  # Decoded.
    attended: int = 0  # The cached tokens that those saw.
    distinct: int = 0  # The same, with a page that several rows share counted once.
    chunks: int = 0
    prefilled: int = 0
    preemptions: int = 0

    @property
    def occupancy(self) -> float:
        """The share of the decoded rows that were in use."""
        return self.tokens / self.rows if self.rows else 0.0


class Engine:
    """`add` sequences while it `is_hungry`, and `step` until it `is_idle`. It takes its memory at the first `add`."""

    def __init__(
        self,
        runner: Runner,
        sizes: Sizes,
        replicas: int,
        stop_tokens: tuple[int, ...],
        most_idle_pages: int | None = None,
        spare_pages: Callable[[], int] = lambda: sys.maxsize,
    ) -> None:
        """`most_idle_pages` limits what a replica keeps of finished sequences.

        `spare_pages` says by how many the pool could grow now, since others may have taken memory meanwhile.
        """
        self.sizes, self.usage, self.rows = sizes, Usage(), sizes.rows[-1]
        self._runner, self._replicas, self._stop_tokens, self._spare_pages = runner, replicas, stop_tokens, spare_pages
        self._most_idle_pages = sizes.most_pages if most_idle_pages is None else most_idle_pages
        self.reset()

    def reset(self) -> None:
        """Drops every sequence, and frees the pool."""
        self._schedulers: list[Scheduler] = []
        self._pages = self.sizes.pages
        self._runner.free()

    def replace_weights(self, weights: Mapping[str, Any]) -> None:
        self.reset()
        self._runner.replace_weights(weights)

    @property
    def is_idle(self) -> bool:
        return all(scheduler.is_idle for scheduler in self._schedulers)

    @property
    def is_hungry(self) -> bool:
        return not self._schedulers or any(scheduler.is_hungry(self.rows) for scheduler in self._schedulers)

    def check(self, opening: Opening) -> None:
        """Refuses a prompt that can never fit."""
        tokens, tile = len(opening.content), max((span.stop - span.start for span in opening.spans), default=0)
        longest, slots = self.sizes.longest, self.sizes.feature_slots - 1
        remedy = "Lower --max_pixels, or model.max_pixels in training."
        require(
            tokens < longest,
            f"The prompt has {tokens:,} tokens, and a device's cache has room for {longest:,}. {remedy}",
        )
        require(tile <= slots, f"An image has {tile:,} tokens, and a device has room for {slots:,}. {remedy}")

    def add(self, sequences: list[Sequence]) -> None:
        """Sequences with one opening, which has passed `check`. A reply is cut off where it would outgrow the pool."""
        first, *forks = sequences
        for sequence in sequences:
            sequence.limit = min(sequence.limit, self.sizes.longest - len(sequence))
        first.forks = forks
        if not self._schedulers:
            self._allocate()
        self._assign(first)

    def step(self) -> list[Sequence]:
        """One launch on every replica: a chunk of prefill if some row lacks a sequence, and else a few tokens."""
        if any(scheduler.needs_prefill(self.rows) for scheduler in self._schedulers):
            chunks = [scheduler.next_prefill(self.rows) for scheduler in self._schedulers]
            if any(chunk.is_cramped for chunk in chunks) and self._grow(self.sizes.busy_pages):
                return []
            if tokens := sum(chunk.tokens for chunk in chunks):
                self._runner.prefill(chunks)
                self.usage.chunks += 1
                self.usage.prefilled += tokens
                return []
        batches = [scheduler.next_decode(self.rows) for scheduler in self._schedulers]
        if any(batch.preemptions for batch in batches) and self._grow(self.sizes.busy_pages):
            return []
        self.usage.preemptions += sum(batch.preemptions for batch in batches)
        if any(batch.sequences for batch in batches):
            self._decode(batches)
        elif not self.is_idle:
            has_grown = self._grow(min(2 * self._pages, self.sizes.most_pages))
            require(has_grown, "Other arrays have taken the device memory that this prompt's cache needs.")
        return [sequence for scheduler in self._schedulers for sequence in scheduler.retire()]

    def _allocate(self) -> None:
        sizes = dataclasses.replace(self.sizes, pages=self._pages)
        self._runner.allocate(sizes)
        self._schedulers = [Scheduler(sizes, self._most_idle_pages) for _ in range(self._replicas)]

    def _grow(self, pages: int) -> bool:
        """Starts again in a larger pool, if that can be had. Sequences keep their tokens, and are prefilled anew."""
        if pages <= self._pages or (spare := self._spare_pages()) < min(pages - self._pages, self._pages // 2):
            return False
        sequences = [sequence for scheduler in self._schedulers for sequence in scheduler.drain()]
        self._pages = min(pages, self._pages + spare)
        self._allocate()
        for sequence in sequences:
            self._assign(sequence)
        return True

    def _assign(self, sequence: Sequence) -> None:
        """To the replica that has least to do, counting what it would not have to prefill."""

        def work(scheduler: Scheduler) -> int:
            to_prefill = scheduler.waiting_tokens - scheduler.known_tokens(sequence)
            return _PREFILL_COST * to_prefill + scheduler.decoded_tokens

        chosen = min(self._schedulers, key=work) if self._replicas > 1 else self._schedulers[0]
        chosen.waiting.append(sequence)

    def _decode(self, batches: list[Decode]) -> None:
        counts = [len(batch.sequences) for batch in batches]
        rows = next(size for size in self.sizes.rows if size >= max(counts))
        fewest = [max(count - count // _REFILL_SHARE, 1) for count in counts]
        decoded = self._runner.decode(batches, rows, fewest)
        wants_likeliest = any(one.wants_likeliest for batch in batches for one in batch.sequences)
        likeliest = self._runner.likeliest() if wants_likeliest else None
        steps = 0
        for replica, batch in enumerate(batches):
            pages, attended = [page for one in batch.sequences for page in one.pages], self.usage.attended
            own = (x[replica].tolist() for x in (decoded.lengths, decoded.tokens, decoded.logp))
            for row, (sequence, length, tokens, logp) in enumerate(zip(batch.sequences, *own, strict=False)):
                length = min(length, sequence.left, STEPS)
                self._extend(sequence, tokens[:length], logp[:length])
                steps = max(steps, length)
                if likeliest and sequence.wants_likeliest:
                    sequence.likeliest = list(
                        zip(*(np.ravel(x[replica, row]).tolist() for x in likeliest), strict=True)
                    )
            self.usage.distinct += (self.usage.attended - attended) * len(set(pages)) // max(len(pages), 1)
        self.usage.steps += steps
        self.usage.rows += steps * rows * self._replicas

    def _extend(self, sequence: Sequence, tokens: list[int], logp: list[float]) -> None:
        count = len(tokens)
        self.usage.tokens += count
        self.usage.attended += count * len(sequence) + count * (count - 1) // 2
        sequence.tokens += tokens
        sequence.logp += logp
        sequence.cached += count
        sequence.has_stopped = tokens[-1] in self._stop_tokens and not sequence.forced
