"""Digests of whole files and of pixels, by which results are named and copies are found."""

import collections
import contextlib
import hashlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np

from oddgrid.io import files, store
from oddgrid.io.errors import UserError
from oddgrid.io.image_file import ImageFile
from oddgrid.io.images import Size
from oddgrid.io.paths import PathLike, cache_folder, digest
from oddgrid.io.threads import cores, map_ahead

# Settings hold, under this key, digests of the code, columns and files that they only name.
CONTENTS = "contents"
UNREADABLE = "unreadable"

_REMEMBERED_BYTES = 2**24  # A larger file is read only once for as long as it is not written to.
_STRIP_ROWS = 256


def file_digest(path: PathLike) -> str:
    """Of all its bytes. A file in a bucket that this host has not fetched goes by its size and its generation."""
    try:
        status = (path := Path(path)).stat()
        if store.is_stand_in(path):
            return digest([status.st_size, int(status.st_mtime)])
        if status.st_size < _REMEMBERED_BYTES:
            return digest(path.read_bytes())
        stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        if (remembered := cache_folder("digests") / digest(stamp)).exists():
            return remembered.read_text()
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    except OSError:
        return UNREADABLE  # Whatever uses the file says why.
    with contextlib.suppress(UserError, OSError):
        files.write_atomically(remembered, found)
    return found


def file_digests(paths: Sequence[PathLike]) -> list[str]:
    distinct = list(dict.fromkeys(paths))
    found = dict(zip(distinct, map_ahead(file_digest, distinct, workers=cores(), ahead=4 * cores()), strict=True))
    return [found[path] for path in paths]


def same_pixels(sizes: Sequence[Size], open_image: Callable[[int], ImageFile]) -> list[Hashable]:
    """A key for each image, equal for those that look the same in any file format. Only equal sizes are decoded."""
    counts = collections.Counter(sizes)

    def key(index: int) -> Hashable:
        if counts[sizes[index]] == 1:
            return sizes[index]
        pixels, hashed = open_image(index).pixels(), hashlib.sha256()
        for top in range(0, len(pixels), _STRIP_ROWS):
            hashed.update(np.ascontiguousarray(pixels[top : top + _STRIP_ROWS]).data)
        return sizes[index], hashed.digest()

    return list(map_ahead(key, range(len(sizes)), workers=cores(), ahead=4 * cores()))
