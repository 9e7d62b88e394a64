"""An image that a record refers to. Its header is checked when the data is read, and its pixels wait until needed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from oddgrid.io import store
from oddgrid.io.contents import file_digest
from oddgrid.io.errors import UserError, require
from oddgrid.io.image_file import ImageFile, decode_image
from oddgrid.io.images import Size
from oddgrid.io.paths import digest
from oddgrid.vqa.tables import Blob


class Inspected(NamedTuple):
    size: Size
    digest: str
    sampled_digest: str


@dataclass(frozen=True, slots=True)
class Picture:
    stored: str | Blob | bytes  # A path, or the file's content.
    name: str  # For messages.

    @classmethod
    def of(cls, cell: Any, folder: Path, place: str) -> "Picture":
        """From a path, an embedded file, or `datasets`' pair of `bytes` and `path`."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path") or cell.get("image")
        if isinstance(cell, Blob | bytes):
            return cls(cell, f"{place}, its image")
        if not isinstance(cell, str) or not cell.strip() or len(cell) > 4096 or "\0" in cell:
            raise UserError(f"an image must be a path or an embedded file, not {str(cell)[:60]!r}.")
        path = cell.strip().removeprefix("file://")
        require(
            not path.lower().startswith(("http:", "https:")), f"{path} is a web address. Download the images first."
        )
        path = str(Path.home()) + path[1:] if path.startswith("~/") else path
        path = path if path.startswith("gs://") else str(folder / path.replace("\\", "/"))
        return cls(path, path)

    @property
    def source(self) -> str | bytes:
        return self.stored.read() if isinstance(self.stored, Blob) else self.stored

    @property
    def key(self) -> str:
        """Equal for records that name one file, or embed the same bytes."""
        if isinstance(self.stored, Blob):
            return self.stored.digest
        return digest(self.stored) if isinstance(self.stored, bytes) else self.stored

    def inspect(self) -> Inspected:
        """Refuses a file that is missing, no image, or cut short."""
        file = ImageFile(self.source, name=self.name)
        file.check_end()
        if isinstance(self.stored, str):
            return Inspected(file.size, file_digest(store.local_file(self.stored)), file.sampled_digest())
        return Inspected(file.size, self.key, self.key)

    def __call__(self) -> Image.Image:
        return decode_image(self.source, self.name)
