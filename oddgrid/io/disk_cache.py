"""Results that are costly to make, kept as files for later runs. Losing one costs only the time to make it again."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from oddgrid.io import terminal

_CHECKSUM_BYTES = 32
_KEPT_SHARE = 0.9  # Of the limit, after pruning. So the folder is listed only now and then.


class DiskCache:
    """Bytes by name, in one folder that several processes may share. The least recently used go first."""

    def __init__(self, folder: Path, limit: int) -> None:
        """`limit` is in bytes. The folder also leaves the disk as much free room as it takes itself.

        One that a process with a higher limit has filled keeps its size.
        """
        self._folder, self._limit = folder, limit
        self._room: int | None = None  # Until the next pruning.

    def get(self, name: str) -> bytes | None:
        """None if it is absent, half written or damaged."""
        try:
            stored = (self._folder / name).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._folder / name)
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if hashlib.sha256(content).digest() == checksum else None

    def put(self, name: str, content: bytes) -> None:
        stored = hashlib.sha256(content).digest() + content
        if len(stored) > self._limit:
            return
        try:
            if self._room is None or self._room < len(stored):
                self._room = self._prune()
            if self._room >= len(stored):
                (self._folder / name).write_bytes(stored)
                self._room -= len(stored)
        except OSError as error:
            terminal.warn(f"Nothing more is kept in {self._folder} ({error.strerror}).")
            self._limit = 0

    def _prune(self) -> int:
        """The room that is left."""
        self._folder.mkdir(parents=True, exist_ok=True)
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process may be pruning too.
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        taken = sum(size for _, size, _ in entries)
        if self._room is None:
            self._limit = max(self._limit, taken)
        limit = min(self._limit, (taken + shutil.disk_usage(self._folder).free) // 2)
        for _, size, path in sorted(entries):
            if taken <= _KEPT_SHARE * limit:
                break
            path.unlink(missing_ok=True)
            taken -= size
        return limit - taken
