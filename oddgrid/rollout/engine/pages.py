"""Who holds what on a replica: the pages of the cache, and the slots of image features. All on the host."""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable

import numpy as np
from jaxtyping import Int

from oddgrid.vlm.mixers import SCRATCH


class Pages:
    """Pages with reference counts. A full page that nobody holds stays findable by its key until it is needed."""

    def __init__(self, count: int, most_idle: int) -> None:
        self._free = list(range(count - 1, SCRATCH, -1))
        self._holders = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used first.
        self._most_idle = most_idle

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of as many of the first keys as are known."""
        return [self._by_key[key] for key in itertools.takewhile(self._by_key.__contains__, keys)]

    def remember(self, keys: Iterable[bytes], pages: Iterable[int]) -> None:
        for key, page in zip(keys, pages, strict=False):
            if key not in self._by_key:
                self._by_key[key], self._keys[page] = page, key

    def allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._evict()
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return list(pages)

    def release(self, pages: list[int]) -> None:
        """A sequence's last pages are evicted before its first, which more sequences share."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
        while len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        self._free.append(page)


class FeatureSlots:
    """Where each tile's features lie, a slot for each token. When it is full, the least recently used tiles go."""

    def __init__(self, count: int) -> None:
        self._free = list(range(count - 1, SCRATCH, -1))
        self._slots: OrderedDict[bytes, Int[np.ndarray, " tokens"]] = OrderedDict()

    def find(self, key: bytes) -> Int[np.ndarray, " tokens"] | None:
        if key in self._slots:
            self._slots.move_to_end(key)
        return self._slots.get(key)

    def allocate(self, key: bytes, count: int, needed: Collection[bytes]) -> Int[np.ndarray, " tokens"] | None:
        """None if there is no room beside the tiles that are `needed`, which must be the most recently used."""
        while len(self._free) < count:
            if (oldest := next(iter(self._slots))) in needed:
                return None
            self._free += self._slots.pop(oldest).tolist()
        self._slots[key] = np.array(self._free[-count:], np.int32)
        del self._free[-count:]
        return self._slots[key]
