"""The base of our TFDS builders."""

import contextlib
import io
from typing import Any

import filelock
import tensorflow_datasets as tfds

from oddgrid.runtime.files import is_remote


class LocalBuilder(tfds.core.dataset_builder.ShardBasedBuilder):
    """Needs no TensorFlow at any size, unlike `GeneratorBasedBuilder`, and never asks TFDS's public bucket."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"file_format": "array_record", **options})

    def download_and_prepare(self, **options: Any) -> None:
        options.setdefault("download_config", tfds.download.DownloadConfig(try_download_gcs=False))
        if self.is_prepared():
            return
        lock = contextlib.nullcontext() if is_remote(self.data_dir) else filelock.FileLock(f"{self.data_dir}.lock")
        # TFDS announces a download of unknown size, which is not what happens here.
        with lock, contextlib.redirect_stdout(io.StringIO()):
            super().download_and_prepare(**options)
            # If another process built it while this one waited, its description has not been read yet.
            self.info.read_from_directory(self.data_dir)
